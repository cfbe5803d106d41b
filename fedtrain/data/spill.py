"""Where data goes that should not stay in memory."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from fedtrain.errors import UserError

MOST_BYTES_IN_MEMORY = 2**29
_BYTES_PER_COPY = 2**26


def cache_folder() -> Path:
    """Returns the user's cache folder. The temporary folder would often be in memory too."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("FEDTRAIN_CACHE") or home / "fedtrain")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def unwritable(error: Exception) -> UserError:
    return UserError(f"Cannot write the cache ({error}); set FEDTRAIN_CACHE to a folder with room.")


def gathered(parts: Iterable[np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Joins consecutive slices. A large result is mapped from a file that vanishes with it."""
    if math.prod(shape) * dtype.itemsize <= MOST_BYTES_IN_MEMORY:
        whole, start = np.empty(shape, dtype), 0
        for part in parts:
            whole[start : start + len(part)] = part
            start += len(part)
        return whole
    try:
        with tempfile.TemporaryFile(dir=cache_folder()) as file:
            file.writelines(part.tobytes() for part in parts)
            file.flush()
            return np.memmap(file, dtype, "r", shape=shape)
    except OSError as error:
        raise unwritable(error) from None


def in_slices(array: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """`array[rows]`, a bounded piece at a time."""
    for part in np.array_split(rows, 1 + array[:1].nbytes * len(rows) // _BYTES_PER_COPY):
        yield array[part]
