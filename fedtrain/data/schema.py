"""What training learnt about its data's form. With it, a run directory can read new data."""

from __future__ import annotations

import dataclasses
import keyword
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedtrain import tasks
from fedtrain.data import limits
from fedtrain.data.profile import SCALAR_KINDS, ColumnProfile, Profile, present_numbers
from fedtrain.data.tables import sentences
from fedtrain.tasks import Task

ARRAY_KEY = "x"  # A model on arrays has one input, of this name.
_VALUES_PER_BATCH = 2**19
_QUANTILES = np.linspace(0, 1, 101)


@dataclasses.dataclass(frozen=True)
class Column:
    """One feature column of a table, with statistics of the training split.

    Attributes:
      key: the name of its tensor: TensorFlow allows fewer characters than tables do.
      kind: number, boolean, date, category, hashed, text or embedding.
      missing: the share of the rows that have no value.
      size: the number of hash buckets, or an embedding's width.
      words: the most words that are kept of a text.
      encoder: the --text_encoder of an embedding.
      encoder_is_exported: whether the export holds the encoder. It can hold a SavedModel, but no
        Hugging Face model.
    """

    name: str
    key: str
    kind: str
    missing: float = 0.0
    mean: float = 0.0
    scale: float = 1.0
    quantiles: tuple[float, ...] = ()
    vocabulary: tuple[str, ...] = ()
    size: int = 0
    words: int = 0
    encoder: str = ""
    encoder_is_exported: bool = False

    @property
    def is_scalar(self) -> bool:
        return self.kind in SCALAR_KINDS

    @property
    def width(self) -> int:
        """Model inputs that the column fills. A scalar with gaps gets a second one to mark them."""
        if self.is_scalar:
            return 2 if self.missing else 1
        return self.size or len(self.vocabulary)

    @property
    def stored_width(self) -> int:
        """Values that are kept per row: categories and words stay indices until they are used."""
        if self.kind in ("category", "hashed"):
            return 1
        return self.words or self.width


@dataclasses.dataclass(frozen=True)
class Schema:
    """Either a table's columns or an array's shape, and the task.

    Attributes:
      reading: the options with which new data must be read.
    """

    task: Task
    columns: tuple[Column, ...] = ()
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_table(self) -> bool:
        return bool(self.columns)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """One example, as the model gets it."""
        return self.shape or (sum(column.width for column in self.columns),)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """One example, as it is kept between steps."""
        return self.shape or (sum(column.stored_width for column in self.columns),)

    @property
    def batch_rows(self) -> int:
        """How many examples to evaluate at once."""
        return max(1, _VALUES_PER_BATCH // max(128, math.prod(self.input_shape)))

    @classmethod
    def fit(cls, profile: Profile, task: Task, text_encoder: str | None) -> Schema:
        """Takes the profile of the training split."""
        keys = _tensor_names(list(profile.columns))
        columns = tuple(
            _fit_column(name, key, column, profile.rows, text_encoder)
            for (name, column), key in zip(profile.columns.items(), keys, strict=True)
        )
        return cls(task, columns, profile.shape, profile.dtype)

    def with_quantiles(self, features: pd.DataFrame, rows: np.ndarray) -> Schema:
        """Adds what Estimator's buckets need. Quantiles do not merge, so this takes pooled rows."""

        def completed(column: Column) -> Column:
            numbers = present_numbers(features[column.name].take(rows), column.kind)
            sample = numbers[:: 1 + len(numbers) // 100_000] if len(numbers) else np.zeros(1)
            return dataclasses.replace(column, quantiles=tuple(np.quantile(sample, _QUANTILES)))

        columns = tuple(completed(c) if c.is_scalar else c for c in self.columns)
        return dataclasses.replace(self, columns=columns)

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        del fields["task"]
        return {"target": tasks.to_dict(self.task), **fields}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Schema:
        def frozen(fields: dict[str, Any]) -> dict[str, Any]:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}

        return cls(
            tasks.from_dict(frozen(stored["target"])),
            tuple(Column(**frozen(column)) for column in stored["columns"]),
            tuple(stored["shape"]),
            stored["dtype"],
            stored["reading"],
        )


def _fit_column(
    name: str, key: str, profile: ColumnProfile, rows: int, encoder: str | None
) -> Column:
    column = Column(name, key, profile.kind, missing=profile.missing / rows)
    if column.is_scalar:
        mean, deviation = float(profile.moments.mean), float(np.sqrt(profile.moments.variance))
        return dataclasses.replace(column, mean=mean, scale=deviation or 1.0)
    if column.kind == "text":
        # No text has more words than characters that are not spaces.
        words = min(profile.longest or 1, limits.TEXT_WORDS)
        return dataclasses.replace(column, size=limits.TEXT_BUCKETS, words=words)
    if column.kind == "embedding":
        assert encoder is not None
        vectors = sentences.embed(encoder, sorted(profile.counts) or [""])
        is_local = sentences.is_saved_model(encoder)
        return dataclasses.replace(
            column,
            size=vectors.shape[1],
            scale=float(f"{np.sqrt(np.mean(vectors**2)):.3g}") or 1.0,
            encoder=str(Path(encoder).expanduser().resolve()) if is_local else encoder,
            encoder_is_exported=is_local,
        )
    if 0 < len(profile.counts) <= limits.VOCABULARY:
        return dataclasses.replace(column, vocabulary=tuple(sorted(profile.counts)))
    return dataclasses.replace(column, kind="hashed", size=limits.HASH_BUCKETS)


def _tensor_names(names: list[str]) -> list[str]:
    """Plain names stay; others lose their odd characters and get a suffix if they then clash.

    A signature's inputs become the arguments of a Python method, and SavedModel lowers their case.
    """
    keys: dict[str, str] = {}
    taken: set[str] = set()
    plain = {name for name in names if re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name)}
    plain -= {*keyword.kwlist, "self"}
    # Plain names choose first, and among them those in lower case.
    for name in sorted(
        names, key=lambda name: (name not in plain, name in plain and not name.islower())
    ):
        key = name if name in plain else re.sub("[^A-Za-z0-9]+", "_", name).strip("_")
        key = key if key[:1].isalpha() else f"column_{key}"
        while key.lower() in taken or key == "self" or keyword.iskeyword(key):
            key += "_"
        taken.add(key.lower())
        keys[name] = key
    return [keys[name] for name in names]
