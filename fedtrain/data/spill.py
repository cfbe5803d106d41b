"""Decides where the arrays with an entry for each row live: in memory, or mapped from disk.

Either way they are NumPy arrays, so no other code needs to know. They stay in memory until those
that are alive fill a fixed allowance, and further ones go to a file that vanishes with them.
"""

from __future__ import annotations

import gc
import math
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from fedtrain.errors import UserError
from fedtrain.system import memory

MOST_BYTES_IN_MEMORY = 2**27
_SMALL_BYTES = 2**14  # A smaller array is never worth a file.
ROWS_PER_SLICE = 2**18
_VALUES_PER_SLICE = 2**23
_BYTES_PER_COPY = 2**26

_bytes_in_memory = 0


def cache_folder() -> Path:
    """Returns the user's cache folder. The temporary folder would often be in memory too."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("FEDTRAIN_CACHE") or home / "fedtrain")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def unwritable(error: Exception) -> UserError:
    return UserError(f"Cannot write the cache ({error}); set FEDTRAIN_CACHE to a folder with room.")


def scratch_folder() -> Path | None:
    """Returns the folder for large files, or None for the temporary one if there is no cache."""
    try:
        return cache_folder()
    except OSError:
        if os.environ.get("FEDTRAIN_CACHE"):
            raise
        return None


def has_room(size: int) -> bool:
    """Whether an array of so many bytes would stay in memory."""
    return (
        size <= min(_SMALL_BYTES, MOST_BYTES_IN_MEMORY)
        or _bytes_in_memory + size <= MOST_BYTES_IN_MEMORY
    )


def _count(size: int) -> None:
    global _bytes_in_memory
    _bytes_in_memory += size


def gathered(parts: Iterable[np.ndarray], shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Joins consecutive slices into one array, which must not be written to."""
    if not has_room(math.prod(shape) * np.dtype(dtype).itemsize):
        pieces = (
            np.ascontiguousarray(part, dtype).reshape(-1).view(np.uint8).data for part in parts
        )
        return np.frombuffer(mapped(lambda file: file.writelines(pieces)), dtype).reshape(shape)
    whole, start = np.empty(shape, dtype), 0
    for part in parts:
        whole[start : start + len(part)] = part
        start += len(part)
    _count(whole.nbytes)
    weakref.finalize(whole, _count, -whole.nbytes)
    return whole


def by_row(values: np.ndarray) -> np.ndarray:
    """Like `gathered`, for an array that is whole already and is going to be kept."""
    return gathered([values], values.shape, values.dtype)


def mapped(write: Callable[[IO[bytes]], object]) -> pa.Buffer:
    """Lets `write` fill a temporary file, and returns that file mapped into memory.

    Unlike NumPy's map, Arrow's keeps no file open, so there can be many.
    """
    try:
        with tempfile.TemporaryFile(dir=scratch_folder()) as file:
            write(file)
            file.flush()
            file.seek(0)
            with pa.memory_map(f"/dev/fd/{file.fileno()}") as source:  # The file has no name.
                return source.read_buffer()
    except OSError as error:
        if error.errno is None:  # This came from what was being read.
            raise
        raise unwritable(error) from None
    finally:
        pa.default_memory_pool().release_unused()
        memory.give_back()


def slices(rows: int, width: int = 1) -> Iterator[slice]:
    """Cuts so many rows, of `width` values each, into pieces that take little memory."""
    size = max(1, min(ROWS_PER_SLICE, _VALUES_PER_SLICE // width))
    for start in range(0, rows or 1, size):
        if start:
            # A Series and its `.str` refer to each other, so only the collector frees a slice.
            gc.collect(1)
        yield slice(start, start + size)


def in_slices(array: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """`array[rows]`, a bounded piece at a time."""
    for part in np.array_split(rows, 1 + array[:1].nbytes * len(rows) // _BYTES_PER_COPY):
        yield array[part]
