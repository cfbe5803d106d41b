"""Chooses a reader for whatever `--data` names, and joins several files into one set."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from fedtrain.data import builtin
from fedtrain.data.examples import Examples, Table
from fedtrain.data.readers import (
    arrays,
    example_files,
    files,
    frames,
    idx,
    joining,
    layouts,
    leaf,
    parquet,
    similar_files,
    statistics_packages,
    text_files,
    typed_tables,
    workbooks,
)
from fedtrain.data.readers.layouts import Layout
from fedtrain.data.reading import Reading
from fedtrain.data.tables.cells import TEXT
from fedtrain.errors import UserError, listing
from fedtrain.system import reuse
from fedtrain.system.overrides import overridable

log = logging.getLogger(__name__)

# A file with any other ending is read as a table in text.
READERS: dict[str, Callable[[Path, Reading], Examples | Table]] = {
    ".parquet": parquet.read_parquet,
    ".xlsx": workbooks.read_workbook,
    ".xlsm": workbooks.read_workbook,
    ".jsonl": typed_tables.read_json_lines,
    ".ndjson": typed_tables.read_json_lines,
    ".npz": arrays.read_npz,
    ".npy": arrays.read_npy,
    ".json": leaf.read_leaf,
    **dict.fromkeys(statistics_packages.FUNCTIONS, statistics_packages.read_package),
}
_NOT_READ = (
    ".pkl", ".pickle", ".xls", ".xlsb", ".ods", ".rds", ".rda", ".rdata", ".mat", ".mdb", ".accdb",
    ".sqlite", ".feather", ".h5", ".sas7bcat", ".jmp", ".pdf", ".docx",
)  # fmt: skip

# The settings that a reader of files may look at. The others are applied to what it returns.
_OPTIONS = (
    "label", "column_names", "encoding", "separator", "sheet", "input_shape", "test_files",
    "expected_columns", "usual_separator", "task",
    "text_columns",
)  # fmt: skip


def read_training(
    source: object, test: object, settings: Reading, validation: object = None
) -> Examples | Table:
    """Reads --data without the files of --test_data and --validation_data."""
    given = {"--test_data": test, "--validation_data": validation}
    held_out = {flag: str(each) for flag, each in given.items() if _names_files(each)}
    if not _names_files(source) or not held_out:
        return read(source, settings)
    found = [layouts.find(os.path.expanduser(s)) for s in held_out.values()]
    test_files = frozenset(path.resolve() for each in found for path in (each.test or each).paths)
    training = read(
        source,
        dataclasses.replace(settings, test_files=test_files, held_out_by=" or ".join(held_out)),
    )
    if training.test is not None and _names_files(test) and source != test:
        log.info("--test_data takes the place of the test set that %s brings.", source)
    return training


def read_test(source: object, settings: Reading) -> Examples | Table:
    """Reads data for a trained model. Of a folder that brings a test set, that is taken."""
    whole = read(source, settings)
    if whole.test is not None:
        log.info("Of %s, only the test set is taken.", source)
    return whole if whole.test is None else whole.test


def files_of(source: object) -> set[Path]:
    """The files that reading `source` opens, resolved, apart from those that a manifest lists."""
    if not _names_files(source):
        return set()
    layout = layouts.find(os.path.expanduser(str(source)))
    return {path.resolve() for part in (layout, layout.test) if part for path in part.paths}


def _names_files(source: object) -> bool:
    return isinstance(source, str) and source not in builtin.NAMES


def read(source: object, settings: Reading) -> Examples | Table:
    """Reads a built-in set, a file, a folder, a glob, a DataFrame or arrays, and runs --query."""
    if not settings.query:
        return _as_stored(source, settings)
    from fedtrain.data.readers import query  # Other data need not wait for DuckDB's import.

    # The columns that a model expects are those of the query's result.
    stored = _as_stored(source, dataclasses.replace(settings, expected_columns=()))
    others = (value for name, value in vars(settings).items() if name != "synthetic")
    return reuse.once("query", (stored, *others), lambda: query.result_of(stored, settings))


def _as_stored(source: object, settings: Reading) -> Examples | Table:
    if isinstance(source, os.PathLike):
        source = os.fspath(source)
    elif isinstance(source, str) and source in builtin.NAMES:
        return builtin.load(source, settings.synthetic)
    if isinstance(source, str):
        inputs = (source, *(getattr(settings, name) for name in _OPTIONS))
        path = os.path.expanduser(source)
        return reuse.once("files", inputs, lambda: _read_path(path, settings))
    if isinstance(source, pd.DataFrame):
        frame = source
        return reuse.once("frame", (frame,), lambda: frames.from_frame(frame, "the DataFrame"))
    if isinstance(source, np.ndarray):
        source = {"x": source}
    elif isinstance(source, tuple) and len(source) <= 3:
        source = dict(zip(("x", "y", "client"), source, strict=False))
        if "client" in source:
            log.info("The data is taken for (x, y, client).")
    if isinstance(source, Mapping):
        return arrays.from_arrays(source, "the data")
    raise UserError(
        f"Data must be a path, a DataFrame or (x, y[, client]), not a {type(source).__name__}."
    )


def _read_path(name: str, settings: Reading) -> Examples | Table:
    layout = layouts.find(name)
    layouts.name_the_unread(name, layout)
    whole = _read_layout(_without_test_files(layout, settings), settings)
    if layout.test is None:
        return whole
    return dataclasses.replace(whole, test=_read_layout(layout.test, settings))


@overridable
def _without_test_files(layout: Layout, settings: Reading) -> Layout:
    rest = layout.without(settings.test_files) if settings.test_files else layout
    shared = listing(map(str, sorted({*layout.paths} - {*rest.paths})))
    flags = settings.held_out_by
    if shared and not rest.paths:
        log.warning("--data and %s both hold %s, so the test is not a fair one.", flags, shared)
        return layout
    if shared:
        log.warning("--data also matches %s of %s, which is left out of training.", shared, flags)
    return rest


def _are_single_examples(paths: list[Path]) -> bool:
    """Whether each file is one example. A lone .npy file is a batch instead."""
    if not all(map(example_files.is_example, paths)):
        return False
    if paths[0].suffix.lower() != ".npy":
        return True
    with files.reading(paths[0]):
        return len(paths) > 1 and not np.load(paths[0], mmap_mode="r").dtype.names


def _read_layout(layout: Layout, settings: Reading) -> Examples | Table:
    if layout.classes or _are_single_examples(layout.paths):
        return example_files.from_files(layout.paths, layout.classes, settings)
    settings = dataclasses.replace(settings, is_large=files.are_large(layout.paths))
    parts = _read_files(layout.paths, settings)
    parts = list(map(_with_partition_columns, parts, map(layout.partition_of, layout.paths)))
    separators = {part.separator for part in parts if isinstance(part, Table) and part.separator}
    if separators:
        log.info(
            "The cells are taken to be apart by %s; see --separator.", listing(sorted(separators))
        )
    return joining.joined(parts, layout.paths)


def _read_files(paths: list[Path], settings: Reading) -> list[Examples | Table]:
    first, endings = _read_file(paths[0], settings), set(map(files.suffix, paths))
    are_texts = len(endings) == 1 and not endings & READERS.keys()
    if are_texts and (tables := similar_files.read_like(first, paths, settings)):
        return [*tables]
    return [first, *(_read_file(path, settings) for path in paths[1:])]


def _read_file(path: Path, settings: Reading) -> Examples | Table:
    if idx.is_images(path):
        return idx.read_pair(path, settings)
    if files.suffix(path) in _NOT_READ:
        raise UserError(f"{path} is of a kind that is not read; save it as CSV, Parquet or .xlsx.")
    with files.reading(path):
        return READERS.get(files.suffix(path), text_files.read_text)(path, settings)


@overridable
def _with_partition_columns(part: Examples | Table, values: dict[str, str]) -> Examples | Table:
    if not isinstance(part, Table) or not (new := [n for n in values if n not in part.frame]):
        return part
    columns = dict(part.frame.items()) | {
        n: pd.Series(values[n], part.frame.index, TEXT) for n in new
    }
    return dataclasses.replace(part, frame=pd.DataFrame(columns, copy=False))
