"""MNIST's format: a folder with *-images-idx3-ubyte and *-labels-idx1-ubyte files."""

from __future__ import annotations

import dataclasses
import math
import re
import struct
from pathlib import Path

import numpy as np

from fedtrain.data import limits
from fedtrain.data.examples import Examples
from fedtrain.data.readers import arrays, files
from fedtrain.data.reading import Reading
from fedtrain.errors import UserError

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IMAGES = re.compile(r"images([-.])idx\d")


def is_images(path: Path) -> bool:
    return path.is_file() and bool(_IMAGES.search(path.name))


def sets_in(folder: Path) -> list[Path]:
    """The images for training, and then those for the test if there are any."""
    # A file beside its own .gz is the same file.
    found = {p.name.removesuffix(".gz"): p for p in sorted(folder.iterdir()) if is_images(p)}
    tests = [path for name, path in found.items() if re.search("t10k|test", name)]
    trains = [path for path in found.values() if path not in tests]
    if len(trains) > 1 or len(tests) > 1:
        raise UserError(f"{folder} holds several IDX sets; keep one training and one test set.")
    return trains + tests


def labels_of(images: Path) -> Path:
    return images.with_name(_IMAGES.sub(r"labels\1idx1", images.name))


def read_pair(images: Path, settings: Reading) -> Examples:
    x, y = _read(images), _read(labels_of(images))
    examples = arrays.from_arrays({"x": x, "y": y}, str(images))
    assert isinstance(examples, Examples)
    if y.dtype.kind == "f" or y.size != len(y):
        return examples
    return dataclasses.replace(examples, labels=examples.labels.astype("category"))


def _read(path: Path) -> np.ndarray:
    with files.reading(path), files.open_bytes(path) as stream:
        zero, kind, rank = struct.unpack(">HBB", stream.read(4).ljust(4, b"\xff"))
        if zero or kind not in _DTYPES:
            raise UserError(f"{path} is not in IDX format; check the file.")
        shape = tuple(int(size) for size in np.frombuffer(stream.read(4 * rank), ">u4", rank))
        size = math.prod(shape) * np.dtype(_DTYPES[kind]).itemsize
        limits.UNPACKED_BYTES.check(size, path)
        content = stream.read(size)
        if len(content) < size:
            raise UserError(f"{path} is shorter than its header says; fetch it again.")
        return np.frombuffer(content, _DTYPES[kind]).reshape(shape)
