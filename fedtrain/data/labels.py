"""Types the label column, and decides whether it holds classes or numeric targets."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable

import numpy as np
import pandas as pd

from fedtrain import tasks
from fedtrain.config.options import as_mapping
from fedtrain.data import limits, masks, paired_labels, spill
from fedtrain.data.examples import Examples, Table
from fedtrain.data.reading import ColumnFormat, Reading
from fedtrain.data.statistics import as_numbers
from fedtrain.data.tables import cells
from fedtrain.data.tables.columns import ColumnReader, column_reader
from fedtrain.errors import UserError, listing
from fedtrain.system.overrides import overridable
from fedtrain.system.refusals import refuse_in_a_new_run
from fedtrain.tasks.base import LabelKind
from fedtrain.tasks.classification import class_keys
from fedtrain.tasks.label_statistics import Labels, are_numeric

log = logging.getLogger(__name__)

MOST_WHOLE_CLASSES = 100
_PLAINLY_CLASSES = 10

Guess = Callable[[np.ndarray, ColumnFormat], bool]


def with_typed_labels(
    examples: Examples, settings: Reading, are_classes: Guess | None = None
) -> tuple[Examples, str]:
    """Types the labels, and returns them with the task. A missing label becomes NaN or "".

    `are_classes` takes the place of the guess that --task=auto makes about numbers.
    """
    if examples.labels is None:
        raise UserError(
            "The data has no labels; name their column with --label, or store `y`. "
            "--task=reconstruction needs none."
        )
    labels, kind = _typed_labels(examples, settings, are_classes or _are_classes)
    task = tasks.USUAL[kind] if settings.task == "auto" else settings.task
    are_several = isinstance(examples.labels, pd.DataFrame) and kind != "class"
    names = tuple(examples.labels.columns) if are_several else ()
    return dataclasses.replace(examples, labels=labels, label_names=names), task


@overridable
def lacks_label(labels: Labels) -> np.ndarray:
    """Marks the rows that have no label at all. Of several labels, some may be unknown."""
    if are_numeric(labels):
        return np.isnan(labels).all(axis=1)
    if isinstance(labels, np.ndarray):
        return labels.reshape(len(labels), -1).max(axis=1) < 0
    return (labels == "").to_numpy()


def read_labels(examples: Examples, settings: Reading) -> tuple[Examples, str]:
    """Like `with_typed_labels`, but rows without a label are left out, with a warning.

    Under privacy per row they stay as blanks, since the other rows must keep their places.
    """
    examples, task = with_typed_labels(examples, settings)
    missing = lacks_label(examples.labels)
    if missing.all():
        raise UserError("No row has a label; check --label.")
    if missing.any():
        examples.warn_of_rows_without("label", missing)
        examples = examples if settings.protects_rows else examples.without(missing, "no_label")
    return examples, task


def _typed_labels(
    examples: Examples, settings: Reading, are_classes: Guess
) -> tuple[Labels, LabelKind]:
    labels, wanted = examples.labels, tasks.label_kind(settings.task)
    known_format = examples.label_format or ColumnFormat("")
    settings = dataclasses.replace(
        settings, missing_values=known_format.missing_values or settings.missing_values
    )
    if wanted == "mask":
        return masks.typed(examples, settings), wanted
    if isinstance(labels, np.ndarray):
        labels = labels.reshape(len(labels), -1)
        examples = dataclasses.replace(examples, labels=labels)
    if wanted and tasks.TASKS[settings.task].second_column:
        return paired_labels.read(examples, settings, known_format), wanted
    if isinstance(labels, pd.DataFrame):
        return _several(examples, settings, known_format.decimal)
    if wanted == "marks":
        if not isinstance(labels, np.ndarray):
            raise UserError("--task=multilabel needs several label columns, as in --label=a,b,c.")
        if labels.dtype.kind not in "biuf" or not _are_binary(labels.astype(np.float64)).all():
            raise UserError("--task=multilabel needs a y of zeros and ones.")
        return labels.astype(np.float64), wanted
    if isinstance(labels, np.ndarray):
        if not _are_one_hot(labels, wanted):
            return labels.astype(np.float64), "numbers"
        labels = pd.Series(labels.argmax(axis=1), dtype="category")

    name = settings.label or "y"
    if settings.label_map:
        labels = _renamed(name, labels, examples, settings)
    table = Table(pd.DataFrame({name: labels}, copy=False), examples.locate)
    reader = column_reader(table, settings)
    own = reader.formats([name])[name]
    are_numbers = own.kind == "number" and not (own.limits and _are_grades(reader.cells(name)))
    if wanted == "numbers" or (wanted is None and are_numbers):
        # Training, or the label's neighbours, may have shown the format of its numbers.
        numbers = reader.numbers(name, known_format if known_format.kind == "number" else own)
        if (
            wanted == "numbers"
            or settings.window
            or not are_classes(numbers[~np.isnan(numbers)], own)
        ):
            return numbers[:, None], "numbers"
    return pd.Series(reader.cells(name).texts(), copy=False), "class"


def _are_grades(column: cells.Cells) -> bool:
    """Whether the cells are a few whole numbers, as the classes 0, 1, 2 and 3+ are."""
    distinct = column.distinct[~column.blank]
    return len(distinct) <= _PLAINLY_CLASSES and not cells.matching(distinct, ".*[.,].*").any()


def _several(examples: Examples, settings: Reading, decimal: str) -> tuple[Labels, LabelKind]:
    """Types several label columns. Each must hold numbers, or such words as yes and no."""
    frame, wanted = examples.labels.reset_index(drop=True), tasks.label_kind(settings.task)
    if settings.label_map:
        renamed = {name: _renamed(name, frame[name], examples, settings) for name in frame}
        frame = pd.DataFrame({name: column.array for name, column in renamed.items()})
    reader, columns = ColumnReader(Table(frame, examples.locate), settings), []
    for name in frame:
        # A DataFrame may hold its zeros and ones as categories.
        kind = dataclasses.replace(reader.cell_counts(name), is_declared=False).kind
        if kind not in ("number", "boolean"):
            raise UserError(
                f"With several labels, each must hold numbers or yes and no, but {name!r} holds "
                f"{listing(reader.cells(name).texts().categories, 3)}. Use "
                "--label_map=WORD:1,WORD:0."
            )
        own = reader.formats([name])[name]
        own = dataclasses.replace(own, kind=kind, decimal=own.decimal or decimal)
        columns.append(as_numbers(pd.Series(reader.read(name, own)), kind))
    labels = np.stack(columns, axis=1)
    are_binary = _are_binary(labels)
    if wanted == "numbers" or (wanted is None and not are_binary.all()):
        return labels, "numbers"
    if not are_binary.all():
        name = frame.columns[are_binary.argmin()]
        raise UserError(
            f"--task={settings.task} needs zeros and ones in each label, but {name!r} has others."
        )
    if wanted != "class":
        return labels, "marks"
    is_unknown = np.isnan(labels).any(axis=1)
    if (labels.sum(axis=1)[~is_unknown] != 1).any():
        raise UserError("A label with several columns must be one-hot to be classified.")
    classes = np.where(is_unknown, "", frame.columns[labels.argmax(axis=1)])
    return pd.Series(classes, dtype=object).astype("category"), wanted


def _are_binary(labels: np.ndarray) -> np.ndarray:
    return (np.isin(labels, (0, 1)) | np.isnan(labels)).all(axis=0)


def _are_one_hot(labels: np.ndarray, wanted: LabelKind | None) -> bool:
    if labels.dtype.kind not in "biuf" or np.isinf(labels).any():
        raise UserError("A label with several columns must hold finite numbers.")
    are_binary = np.isin(labels, (0, 1)).all()
    one_hot = bool(are_binary and (labels.sum(axis=1) == 1).all())
    if wanted == "class" and not one_hot:
        raise UserError("A label with several columns must be one-hot to be classified.")
    are_shares = (labels >= 0).all() and np.allclose(labels.sum(axis=1), 1)
    if wanted is None and not one_hot and (are_binary or are_shares):
        choices = (
            "--task=segmentation, --task=multilabel or " * bool(are_binary) + "--task=regression"
        )
        refuse_in_a_new_run(
            f"Not every row of y holds a single 1, so its {labels.shape[1]} columns are no "
            f"classes; correct it, or set {choices}."
        )
    return one_hot and wanted != "numbers"


def _are_classes(numbers: np.ndarray, known: ColumnFormat) -> bool:
    """Guesses for --task=auto whether numeric labels are classes, and reports a close call."""
    has_fractions = any((numbers[part] % 1 != 0).any() for part in spill.slices(len(numbers)))
    if known.is_duration or has_fractions or len(distinct := pd.unique(numbers)) >= len(numbers):
        return False
    if len(distinct) <= MOST_WHOLE_CLASSES:
        if len(distinct) > _PLAINLY_CLASSES:
            log.info(
                "The label's %d whole numbers are taken for classes; see --task.", len(distinct)
            )
        return True
    if distinct.min() in (0, 1) and np.ptp(distinct) + 1 == len(distinct) <= limits.CLASSES.most:
        refuse_in_a_new_run(
            f"The label holds each whole number from {distinct.min():g} to {distinct.max():g}, "
            "which may be classes or a quantity; set --task=classification or --task=regression."
        )
    return False


def _are_codes(column: cells.Cells) -> bool:
    """Whether some of the cells are one number, but are written with other zeros."""
    numbers = list(column.distinct[cells.matching(column.distinct, r"[-+]?[\d.]*\d")])
    return bool(numbers) and isinstance(class_keys(numbers)[0], str)


def _renamed(name: str, labels: pd.Series, examples: Examples, settings: Reading) -> pd.Series:
    """Applies --label_map to one label column."""
    column = cells.Cells.of(name, labels, examples.locate)
    pairs = as_mapping(settings.label_map)
    olds = cells.Cells.of(name, pd.Series([*pairs]), examples.locate)
    mapping = {class_keys([old])[0]: new for old, new in zip(olds.distinct, pairs.values())}
    limits.CLASSES.check(len(column.distinct), "A label that --label_map renames")
    are_codes = _are_codes(column)  # Then 042:x must leave 0042 as it is.
    if are_codes:
        mapping = dict(zip(olds.distinct, pairs.values()))
    renamed = [mapping.get(t if are_codes else class_keys([t])[0], t) for t in column.distinct]
    are_classes = isinstance(labels.dtype, pd.CategoricalDtype)
    return pd.Series(renamed, dtype="category" if are_classes else cells.TEXT).take(column.codes)
