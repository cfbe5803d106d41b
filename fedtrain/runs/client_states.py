"""Stores the clients' states between rounds: in memory while they are small, and then on disk."""

from __future__ import annotations

import copy
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

Arrays = tuple[np.ndarray, ...]

MOST_BYTES_IN_MEMORY = 2**25
_BYTES_PER_PIECE = 2**22


class ClientStates:
    """One version of all clients' states. A client that has not written one has the initial state.

    A round reads one version and writes its `successor`. Both share a file of records, but the
    successor writes only to records that the earlier version does not use. So a round that is
    interrupted leaves the earlier version whole, and that can still be saved.
    """

    def __init__(self, initial: Arrays, population: int, folder: Path | None = None) -> None:
        """Starts every client at `initial`. Large states spill to a nameless file in `folder`."""
        self._initial = initial
        parts = [(f"part_{i}", part.dtype, part.shape) for i, part in enumerate(initial)]
        self._dtype = np.dtype([("client", np.int32), *parts])
        place = None if folder is None else str(folder)
        self._file = tempfile.SpooledTemporaryFile(MOST_BYTES_IN_MEMORY, dir=place)  # noqa: SIM115
        self._lock = threading.Lock()
        # This has the number of each client's record in the file, or -1.
        self._records = np.full(population if initial else 0, -1, np.int32)
        # This has the number of the state file that holds each client's present state, or -1.
        self.saved_in = self._records.copy()
        self._length = 0  # The file holds this many records.
        self._free: list[int] = []  # Neither this version nor the earlier one uses these records.
        self._replaced: list[int] = []  # Only the earlier version uses these.

    @property
    def bytes_per_client(self) -> int:
        return self._dtype.itemsize if self._initial else 0

    @property
    def clients(self) -> np.ndarray:
        """The clients that have a state of their own, in ascending order."""
        return np.flatnonzero(self._records >= 0)

    def successor(self) -> ClientStates:
        """Returns the next version. The version before this one must no longer be read."""
        successor = copy.copy(self)
        successor._records, successor.saved_in = self._records.copy(), self.saved_in.copy()
        successor._free, successor._replaced = self._free + self._replaced, []
        return successor

    def read(self, clients: Sequence[int] | np.ndarray) -> Arrays:
        """Returns each part of the state, with the clients stacked on a first axis."""
        return self._parts(self._read_records(clients)) if self._initial else ()

    def write(self, clients: Sequence[int] | np.ndarray, parts: Arrays) -> None:
        records = np.empty(len(clients), self._dtype)
        records["client"] = clients
        for index, part in enumerate(parts):
            records[f"part_{index}"] = part
        self._write_records(records)

    def pieces(self) -> Iterator[tuple[np.ndarray, Arrays]]:
        """Yields some of `clients` at a time, with their states."""
        for clients in self._in_pieces(self.clients):
            yield clients, self.read(clients)

    def save(self, stream: IO[bytes], clients: np.ndarray | None = None) -> None:
        """Writes a .npy file with a record for each of `clients`, a piece at a time."""
        clients = self.clients if clients is None else clients
        description = np.lib.format.dtype_to_descr(self._dtype)
        header = {"descr": description, "fortran_order": False, "shape": (len(clients),)}
        np.lib.format.write_array_header_2_0(stream, header)
        for piece in self._in_pieces(clients):
            stream.write(self._read_records(piece).view(np.uint8).data)

    def load(self, stream: IO[bytes], is_wanted: np.ndarray | None = None) -> None:
        """Reads what `save` wrote. With `is_wanted`, it reads only the clients marked there."""
        np.lib.format.read_magic(stream)
        (count,), _, dtype = np.lib.format.read_array_header_2_0(stream, 2**24)  # type: ignore[call-arg]
        if dtype != self._dtype:
            raise ValueError("the clients' states have other shapes")
        for piece in self._in_pieces(np.arange(count)):
            records = np.frombuffer(stream.read(len(piece) * dtype.itemsize), dtype)
            self._write_records(
                records if is_wanted is None else records[is_wanted[records["client"]]]
            )

    def close(self) -> None:
        self._file.close()

    def _in_pieces(self, clients: np.ndarray) -> Iterable[np.ndarray]:
        size = max(1, _BYTES_PER_PIECE // self._dtype.itemsize)
        return (clients[first : first + size] for first in range(0, len(clients), size))

    def _parts(self, records: np.ndarray) -> Arrays:
        return tuple(np.array(records[f"part_{i}"]) for i in range(len(self._initial)))

    def _read_records(self, clients: Sequence[int] | np.ndarray) -> np.ndarray:
        records, size = np.empty(len(clients), self._dtype), self._dtype.itemsize
        with self._lock:
            for index, client in enumerate(clients):
                if self._records[client] < 0:
                    records[index] = (client, *self._initial)
                else:
                    self._file.seek(int(self._records[client]) * size)
                    self._file.readinto(records[index : index + 1].view(np.uint8).data)
        return records

    def _write_records(self, records: np.ndarray) -> None:
        with self._lock:
            self.saved_in[records["client"]] = -1
            for index, client in enumerate(records["client"].tolist()):
                if self._records[client] >= 0:
                    self._replaced.append(int(self._records[client]))
                if not self._free:
                    self._free.append(self._length)
                    self._length += 1
                self._records[client] = record = self._free.pop()
                self._file.seek(record * self._dtype.itemsize)
                self._file.write(records[index : index + 1].view(np.uint8).data)
