"""Reads and writes groups of arrays as .npz files, which have checksums and hold no code."""

from __future__ import annotations

import lzma
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from fedtrain.runs import storage

Groups = dict[str, list[np.ndarray]]  # An example is {"weights": [...], "slots": [...]}.
GivenGroups = Mapping[str, Iterable[ArrayLike]]
# Reading a damaged file raises one of these.
DAMAGE = (OSError, ValueError, KeyError, EOFError, RuntimeError, SyntaxError, zipfile.BadZipFile,
          tokenize.TokenError, zlib.error, lzma.LZMAError)  # fmt: skip


def as_groups(named: Mapping[str, ArrayLike]) -> GivenGroups:
    """Turns arrays by name into the two groups `names` and `values`."""
    return {"names": list(named), "values": list(named.values())}


def from_groups(groups: Groups) -> dict[str, np.ndarray]:
    return dict(zip(map(str, groups.get("names", ())), groups.get("values", ()), strict=True))


def write_arrays(
    path: Path,
    groups: GivenGroups,
    version: int = storage.RESULT_FORMAT,
    streamed: Mapping[str, Callable[[IO[bytes]], None]] | None = None,
) -> None:
    """Writes an archive atomically. `streamed` has a writer for each array too large for memory."""
    arrays = {
        f"{name}/{index}": array
        for name, group in groups.items()
        for index, array in enumerate(group)
    }
    with storage.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in {"format_version": version, **arrays}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
        for name, write in (streamed or {}).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write(member)


def read_arrays(path: Path, newest: int = storage.RESULT_FORMAT) -> Groups:
    """Verifies an archive's checksums, and returns all its arrays but the streamed ones."""
    groups: Groups = {}
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        if archive.zip.testzip():  # NumPy stops at an array's end, where no checksum is compared.
            raise ValueError("a checksum does not match")
        storage.check_version(int(archive["format_version"]), newest, path)
        for key in archive.files:
            if "/" in key:
                groups.setdefault(key.partition("/")[0], []).append(archive[key])
    return groups
