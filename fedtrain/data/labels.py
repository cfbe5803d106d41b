"""Types the label column, and settles whether it holds classes or numeric targets."""

from __future__ import annotations

import dataclasses
import logging

import numpy as np
import pandas as pd

from fedtrain.config.options import as_mapping
from fedtrain.data import limits
from fedtrain.data.examples import Examples, Table
from fedtrain.data.reading import Reading
from fedtrain.data.tables import cells
from fedtrain.data.tables.format_1 import ColumnReader
from fedtrain.errors import UserError
from fedtrain.tasks.base import Labels
from fedtrain.tasks.classification import class_keys

log = logging.getLogger(__name__)

_MOST_WHOLE_CLASSES = 100


def read_labels(examples: Examples, settings: Reading) -> tuple[Examples, str]:
    """Types the labels and settles the task. Rows without a label are left out, with a warning."""
    if examples.labels is None:
        raise UserError("The data has no labels; name their column with --label, or store `y`.")
    labels, task = _typed_labels(examples, settings)
    missing = np.isnan(labels).any(axis=1) if task == "regression" else (labels == "").to_numpy()
    examples = dataclasses.replace(examples, labels=labels)
    if missing.all():
        raise UserError("No row has a label; check --label.")
    if missing.any():
        first = examples.locate(int(missing.argmax()))
        log.warning(
            "%d row(s) have no label and are left out; the first: %s.", missing.sum(), first
        )
        examples = examples.take(np.flatnonzero(~missing))
    return examples, task


def _typed_labels(examples: Examples, settings: Reading) -> tuple[Labels, str]:
    labels, task = examples.labels, settings.task
    if isinstance(labels, np.ndarray):
        if labels.dtype.kind not in "biuf" or np.isinf(labels).any():
            raise UserError("A label with several columns must hold finite numbers.")
        one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()
        if task == "classification" and not one_hot:
            raise UserError("A label with several columns must be one-hot to be classified.")
        if task == "regression" or not one_hot:
            return labels.astype(np.float64), "regression"
        labels = pd.Series(labels.argmax(axis=1))

    name = settings.label or "y"
    if settings.label_map:
        labels = _renamed(cells.Cells.of(name, labels, examples.locate), settings.label_map)
    reader = ColumnReader(Table(pd.DataFrame({name: labels}), examples.locate), settings)
    if task == "regression" or (task == "auto" and reader.kind(name) == "number"):
        numbers = reader.numbers(name)
        present = numbers[~np.isnan(numbers)]
        distinct = len(pd.unique(present))
        repeats = distinct <= min(_MOST_WHOLE_CLASSES, len(present) - 1)
        if task == "regression" or not (repeats and (present % 1 == 0).all()):
            return numbers[:, None], "regression"
    column = reader.cells(name)
    spelled = column.distinct.mask(column.among(cells.MISSING), "")
    return pd.Series(column.categorical(spelled)), "classification"


def _renamed(column: cells.Cells, label_map: tuple[str, ...]) -> pd.Series:
    mapping = {class_keys([old])[0]: new for old, new in as_mapping(label_map).items()}
    limits.CLASSES.check(len(column.distinct), "A label that --label_map renames")
    renamed = [mapping.get(class_keys([text])[0], text) for text in column.distinct]
    return pd.Series(renamed, dtype=cells.TEXT).take(column.codes)
