"""The label: which task it sets, its classes or scale, and how predictions of it are scored."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

import numpy as np
import pandas as pd

from fedtrain.config import Config
from fedtrain.config.options import as_mapping
from fedtrain.data import limits
from fedtrain.data.examples import Examples, Table
from fedtrain.data.tables import cells
from fedtrain.data.tables.columns import ColumnReader
from fedtrain.errors import UserError, listing
from fedtrain.tasks import metrics

log = logging.getLogger(__name__)

_MOST_WHOLE_CLASSES = 100


@dataclasses.dataclass(frozen=True)
class Target:
    """A classifier's classes, or the scale on which a regression is trained."""

    task: str
    classes: tuple[Any, ...] = ()
    positive: int | None = None
    width: int = 1
    mean: float = 0.0
    scale: float = 1.0

    @classmethod
    def fit(cls, labels: Any, config: Config, standardise: bool) -> Target:
        """Takes the training split's labels, as `read_labels` returns them."""
        if config.task == "regression":
            for name in ("positive_class", "class_weights"):
                if getattr(config, name):
                    raise UserError(f"--{name} needs classes, but this is a regression. Remove it.")
            if not standardise:
                return cls("regression", width=labels.shape[1])
            return cls("regression", mean=float(labels.mean()), scale=float(labels.std()) or 1.0)

        spellings = list(labels.cat.remove_unused_categories().cat.categories)
        limits.CLASSES.check(len(spellings), "The label")
        by_key = dict(zip(reversed(_keys(spellings)), reversed(spellings), strict=True))
        if len(by_key) < 2:
            raise UserError(
                f"The label has only one class in the training data ({listing(spellings)}); "
                "check --label, or add examples of another class."
            )
        target = cls("classification", _typed([by_key[key] for key in sorted(by_key)]))
        if len(by_key) > 2:
            if config.positive_class is not None:
                raise UserError("--positive_class needs a label with two classes. Remove it.")
            return target
        named = config.positive_class
        positive = 1 if named is None else target.index(named, "--positive_class")
        return dataclasses.replace(target, positive=positive)

    @property
    def classifies(self) -> bool:
        return self.task == "classification"

    @property
    def num_outputs(self) -> int:
        return len(self.classes) or self.width

    def index(self, spelling: str, flag: str) -> int:
        index = int(self._indices([spelling])[0])
        if index >= len(self.classes):
            raise UserError(f"{flag} names {spelling!r}; the classes are {listing(self.classes)}.")
        return index

    def encode(self, labels: Any) -> np.ndarray:
        """Class indices, past the last class for unseen labels; or standardised targets."""
        if self.classifies:
            return self._indices(list(labels.cat.categories))[labels.cat.codes.to_numpy()]
        if labels.shape[1] != self.width:
            raise UserError(f"The target has {labels.shape[1]} columns; expected {self.width}.")
        return ((labels - self.mean) / self.scale).astype(np.float32)

    def report_unseen(self, labels: Any, subject: str) -> None:
        if not self.classifies:
            return
        unseen = self.encode(labels) >= len(self.classes)
        if not unseen.any():
            return
        message = (
            f"{unseen.sum()} of the {len(unseen)} labels in {subject} were never seen in training: "
            f"{listing(labels[unseen].unique())}"
        )
        if unseen.mean() > 0.5:
            raise UserError(
                f"{message}. The classes are {listing(self.classes)}; match them with "
                "--label_map=OLD:NEW,OLD:NEW."
            )
        log.warning("%s. They count as wrong.", message)

    def score(self, encoded: np.ndarray, outputs: np.ndarray) -> metrics.Metrics:
        """Compares a model's outputs with what `encode` returned."""
        if self.classifies:
            return metrics.classification_metrics(encoded, outputs, self.classes, self.positive)
        return metrics.regression_metrics(self.unscaled(encoded), self.unscaled(outputs))

    def unscaled(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float64) * self.scale + self.mean

    def constant_output(self, encoded: np.ndarray) -> np.ndarray:
        """The best output for a model that cannot see the features."""
        if self.classifies:
            return np.log(np.bincount(encoded, minlength=len(self.classes)).clip(1e-9))
        return encoded.mean(axis=0)

    def class_weights(self, setting: tuple[str, ...], encoded: np.ndarray) -> np.ndarray:
        if not setting:
            return np.zeros(0, np.float32)
        if setting == ("balanced",):
            counts = np.bincount(encoded, minlength=len(self.classes)).clip(1)
            return (len(encoded) / (len(counts) * counts)).astype(np.float32)
        weights = np.ones(len(self.classes), np.float32)
        for name, text in as_mapping(setting).items():
            weight = pd.to_numeric(text, errors="coerce")
            if not name or not 0 <= weight < np.inf:
                raise UserError("--class_weights must be balanced, or CLASS:WEIGHT,CLASS:WEIGHT.")
            weights[self.index(name, "--class_weights")] = weight
        return weights

    def _indices(self, spellings: list[str]) -> np.ndarray:
        known = _keys([str(name) for name in self.classes])
        indices = {key: index for index, key in enumerate(known)}
        numeric = isinstance(known[0], float)
        booleans = set(known) == {"false", "true"}
        keys = [_keys([text])[0] if numeric or booleans else text for text in spellings]
        return np.array([indices.setdefault(key, len(indices)) for key in keys], np.int32)


def _keys(spellings: list[str]) -> list[Any]:
    """What labels are sorted and compared by: 1 and 1.0 are one class, as are TRUE and True."""
    numbers = pd.to_numeric(pd.Series(spellings, dtype=object), errors="coerce")
    if (numbers.abs() < 2**53).all():
        return numbers.astype(float).tolist()
    lowered = [text.lower() for text in spellings]
    return lowered if set(lowered) <= {"true", "false"} else spellings


def _typed(spellings: list[str]) -> tuple[Any, ...]:
    """Classes are numbers or booleans wherever that keeps their spelling."""
    if spellings == ["False", "True"]:
        return (False, True)
    for kind in (int, float):
        try:
            values = tuple(kind(text) for text in spellings)
        except ValueError:
            continue
        if (
            all(abs(value) < np.inf for value in values)
            and [str(value) for value in values] == spellings
        ):
            return values
    return tuple(spellings)


def read_labels(examples: Examples, config: Config) -> tuple[Examples, str]:
    """Types the labels and settles the task. Rows without a label are left out, with a warning.

    Classes come back as a categorical Series of text, and regression targets as a
    (rows, outputs) float64 array.
    """
    if examples.labels is None:
        raise UserError("The data has no labels; name their column with --label, or store `y`.")
    labels, task = _typed_labels(examples, config)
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


def _typed_labels(examples: Examples, config: Config) -> tuple[Any, str]:
    labels, task = examples.labels, config.task
    if isinstance(labels, np.ndarray):
        if labels.dtype.kind not in "biuf" or np.isinf(labels).any():
            raise UserError("A label with several columns must hold finite numbers.")
        one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()
        if task == "classification" and not one_hot:
            raise UserError("A label with several columns must be one-hot to be classified.")
        if task == "regression" or not one_hot:
            return labels.astype(np.float64), "regression"
        labels = pd.Series(labels.argmax(axis=1))

    name = config.label or "y"
    if config.label_map:
        labels = _renamed(cells.Cells.of(name, labels, examples.locate), config.label_map)
    reader = ColumnReader(Table(pd.DataFrame({name: labels}), examples.locate), config)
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
    mapping = {_keys([old])[0]: new for old, new in as_mapping(label_map).items()}
    limits.CLASSES.check(len(column.distinct), "A label that --label_map renames")
    renamed = [mapping.get(_keys([text])[0], text) for text in column.distinct]
    return pd.Series(renamed, dtype=cells.TEXT).take(column.codes)
