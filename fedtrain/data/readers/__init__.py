"""Chooses a reader for whatever `--data` names, and joins several files into one set."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import glob
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedtrain.data import builtin
from fedtrain.data.examples import Examples, Table, joined_locator, repeated
from fedtrain.data.readers import (
    arrays,
    delimited,
    example_files,
    files,
    frames,
    idx,
    leaf,
    typed_tables,
)
from fedtrain.data.reading import Reading
from fedtrain.errors import UserError, listing, suggestion

log = logging.getLogger(__name__)

# A file with any other ending is read as delimited text.
READERS: dict[str, Callable[[Path, Reading], Examples | Table]] = {
    ".csv": delimited.read_delimited,
    ".tsv": delimited.read_delimited,
    ".data": delimited.read_delimited,
    ".parquet": typed_tables.read_parquet,
    ".xlsx": typed_tables.read_excel,
    ".xlsm": typed_tables.read_excel,
    ".jsonl": typed_tables.read_json_lines,
    ".ndjson": typed_tables.read_json_lines,
    ".npz": arrays.read_npz,
    ".npy": arrays.read_npy,
    ".json": leaf.read_leaf,
}

# The settings that a reader of files may look at. The others are applied to what it returns.
_OPTIONS = (
    "label", "client_column", "ignore_columns", "column_names", "categorical_columns",
    "text_columns", "encoding", "sheet", "input_shape",
)  # fmt: skip
_MOST_KEPT = 4
_kept: contextvars.ContextVar[dict[tuple, Examples | Table]] = contextvars.ContextVar("kept")


@contextlib.contextmanager
def reading_once() -> Iterator[None]:
    """Within this block, runs that read the same files in the same way share what was read."""
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def read(source: object, settings: Reading) -> Examples | Table:
    """Reads a built-in set, a file, a folder, a glob, a DataFrame or arrays."""
    if isinstance(source, os.PathLike):
        source = os.fspath(source)
    elif isinstance(source, str) and source in builtin.NAMES:
        return builtin.load(source, settings.synthetic)
    if isinstance(source, str):
        kept, key = _kept.get({}), (source, *(getattr(settings, name) for name in _OPTIONS))
        if key not in kept:
            if len(kept) == _MOST_KEPT:
                del kept[next(iter(kept))]
            kept[key] = _read_path(os.path.expanduser(source), settings)
        return kept[key]
    if isinstance(source, pd.DataFrame):
        return frames.from_frame(source, "the DataFrame")
    if isinstance(source, np.ndarray):
        source = {"x": source}
    elif isinstance(source, tuple) and len(source) <= 3:
        source = dict(zip(("x", "y", "client"), source, strict=False))
    if isinstance(source, Mapping):
        return arrays.from_arrays(source, "the data")
    raise UserError(
        f"Data must be a path, a DataFrame or (x, y[, client]), not a {type(source).__name__}."
    )


def _read_path(name: str, settings: Reading) -> Examples | Table:
    path = Path(name)
    if name and path.is_dir():
        with files.reading(path):
            return _read_folder(path, settings)
    matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
    paths = [Path(match) for match in matches if not os.path.isdir(match)]
    if not paths:
        raise UserError(
            f"No file matches {name!r}; give a file, a folder, a glob or one of "
            f"{', '.join(builtin.NAMES)}.{suggestion(name, builtin.NAMES)}"
        )
    return _read_files(paths, settings)


def _read_folder(folder: Path, settings: Reading) -> Examples | Table:
    entries = [path for path in sorted(folder.iterdir()) if not re.match("[._~]", path.name)]
    if any(idx.is_images(path) for path in entries):
        return idx.read_folder(folder)
    folders = [path for path in entries if path.is_dir()]
    if parts := [folder / part for part in ("train", "test") if folder / part in folders]:
        if others := [path.name for path in folders if path not in parts]:
            log.warning("Of %s, only train and test are read, not %s.", folder, listing(others))
        train, *test = (_read_folder(part, settings) for part in parts)
        return dataclasses.replace(train, test=test[0]) if test else train
    paths = [path for path in entries if path.is_file() and files.suffix(path) in READERS]
    paths = paths or [path for path in entries if example_files.is_example(path)]
    if not paths and (tree := example_files.from_class_folders(folders, settings)):
        return tree
    if not paths:
        raise UserError(f"{folder} holds no {listing(READERS, 20)} file; name the files by a glob.")
    if others := [path.name for path in entries if path not in paths and path not in folders]:
        log.info("In %s, these are not read: %s.", folder, listing(others, 5))
    return _read_files(paths, settings)


def _are_single_examples(paths: list[Path]) -> bool:
    """One plain .npy is a batch; each of several is an example."""
    if not all(map(example_files.is_example, paths)):
        return False
    if paths[0].suffix.lower() != ".npy":
        return True
    with files.reading(paths[0]):
        return len(paths) > 1 and not np.load(paths[0], mmap_mode="r").dtype.names


def _read_files(paths: list[Path], settings: Reading) -> Examples | Table:
    if _are_single_examples(paths):
        return example_files.from_files(paths, settings)
    parts = [_read_file(path, settings) for path in paths]
    if len(parts) == 1:
        [part] = parts
        return (
            dataclasses.replace(part, folder=paths[0].parent) if isinstance(part, Table) else part
        )
    root = os.path.commonpath([path.absolute() for path in paths])
    lengths = [len(part) for part in parts]
    origin = repeated([os.path.relpath(path, root) for path in paths], lengths)
    locate = joined_locator([part.locate for part in parts], lengths)
    for path, part in zip(paths, parts, strict=True):
        if _form(part) != _form(parts[0]):
            odd = listing(sorted(_form(part) ^ _form(parts[0])))
            raise UserError(f"{path} and {paths[0]} differ in {odd}; files of one set must agree.")
    if isinstance(parts[0], Table):
        frame = pd.concat([part.frame for part in parts], ignore_index=True)
        return Table(frame, locate, origin, folder=Path(root))
    return dataclasses.replace(_joined(parts), files=origin, locate=locate)


def _read_file(path: Path, settings: Reading) -> Any:
    if idx.is_images(path):
        return idx.read_pair(path)
    if files.suffix(path) in (".pkl", ".pickle", ".xls", ".ods"):
        raise UserError(f"{path} is of a kind that is not read; save it as CSV, Parquet or .xlsx.")
    with files.reading(path):
        return READERS.get(files.suffix(path), delimited.read_delimited)(path, settings)


def _form(part: Examples | Table) -> set[str]:
    if isinstance(part, Table):
        return {f"column {name}" for name in part.frame.columns}
    return {
        f"{part.features.dtype} of shape {part.features.shape[1:]}",
        "no y" if part.labels is None else f"y of shape {part.labels.shape[1:]}",
        "no client" if part.clients is None else "client",
    }


def _joined(parts: list[Examples]) -> Examples:
    first, labels, clients = parts[0], None, None
    if first.labels is not None:
        join = np.concatenate if isinstance(first.labels, np.ndarray) else pd.concat
        labels = join([part.labels for part in parts])
    if first.clients is not None:
        clients = pd.api.types.union_categoricals([part.clients for part in parts])
    return Examples(np.concatenate([part.features for part in parts]), labels, clients)
