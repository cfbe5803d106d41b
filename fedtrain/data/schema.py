"""What training learnt about its data's form. With it, a run directory can read new data."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedtrain.data import limits
from fedtrain.data.tables import sentences
from fedtrain.data.target import Target

ARRAY_KEY = "x"  # the name of the one input of a model on arrays
_QUANTILES = np.linspace(0, 1, 101)


@dataclasses.dataclass(frozen=True)
class Column:
    """One feature column of a table, with statistics of the training split."""

    name: str
    key: str  # the name of its tensor: TensorFlow allows fewer characters than tables do
    kind: str  # number, boolean, date, category, hashed, text or embedding
    missing: float = 0.0  # share of the rows
    mean: float = 0.0
    scale: float = 1.0
    quantiles: tuple[float, ...] = ()
    vocabulary: tuple[str, ...] = ()
    size: int = 0  # hash buckets, or an embedding's width
    words: int = 0  # the most words that are kept of a text
    encoder: str = ""  # the --text_encoder of an embedding
    encoder_is_exported: bool = False  # a SavedModel is; a Hugging Face model cannot be

    @property
    def is_scalar(self) -> bool:
        return self.kind in ("number", "boolean", "date")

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
    """Either a table's columns or an array's shape, and the target."""

    target: Target
    columns: tuple[Column, ...] = ()
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)  # options that new data needs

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

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Schema:
        def frozen(fields: dict[str, Any]) -> dict[str, Any]:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}

        target = Target(**frozen(stored["target"]))
        columns = [Column(**frozen(column)) for column in stored["columns"]]
        return cls(**frozen({**stored, "target": target, "columns": columns}))


def fit_columns(
    train: pd.DataFrame, kinds: dict[str, str], encoder: str | None
) -> tuple[Column, ...]:
    """Describes each typed column of the training split."""
    keys = _tensor_names(list(train.columns))
    return tuple(
        _fit_column(Column(name, key, kinds[name]), train[name], encoder)
        for name, key in zip(train.columns, keys, strict=True)
    )


def _fit_column(column: Column, values: pd.Series, encoder: str | None) -> Column:
    missing = values.isna() if column.kind == "number" else values == ""
    column = dataclasses.replace(column, missing=float(missing.mean()))
    present = values[~missing]
    if column.is_scalar:
        numbers = _as_numbers(present, column.kind) if len(present) else np.zeros(1)
        return dataclasses.replace(
            column,
            mean=float(numbers.mean()),
            scale=float(numbers.std()) if numbers.min() < numbers.max() else 1.0,
            quantiles=tuple(np.quantile(numbers[:: 1 + len(numbers) // 100_000], _QUANTILES)),
        )
    distinct = present.cat.remove_unused_categories().cat.categories
    if column.kind == "embedding":
        assert encoder is not None
        vectors = sentences.embed(encoder, list(distinct) or [""])
        is_local = sentences.is_saved_model(encoder)
        return dataclasses.replace(
            column,
            size=vectors.shape[1],
            scale=float(f"{np.sqrt(np.mean(vectors**2)):.3g}") or 1.0,
            encoder=str(Path(encoder).expanduser().resolve()) if is_local else encoder,
            encoder_is_exported=is_local,
        )
    if column.kind == "text":
        # No text has more words than characters that are not spaces.
        longest = max((len(text) - text.count(" ") for text in distinct), default=1)
        words = min(longest, limits.TEXT_WORDS)
        return dataclasses.replace(column, size=limits.TEXT_BUCKETS, words=words)
    if 0 < len(distinct) <= limits.VOCABULARY:
        return dataclasses.replace(column, vocabulary=tuple(distinct))
    return dataclasses.replace(column, kind="hashed", size=limits.HASH_BUCKETS)


def _as_numbers(values: pd.Series, kind: str) -> np.ndarray:
    if kind == "boolean":
        return (values == "true").to_numpy(np.float64)
    if kind == "date":
        moments = np.array(values.cat.categories, "datetime64[s]")
        return moments.astype(np.float64)[values.cat.codes] / 86400
    return values.to_numpy(np.float64)


def _tensor_names(names: list[str]) -> list[str]:
    """Plain names stay; others lose their odd characters and get a suffix if they then clash."""
    plain = {name for name in names if re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name)}
    taken, keys = set(plain), []
    for name in names:
        key = name
        if name not in plain:
            key = re.sub("[^A-Za-z0-9]+", "_", name).strip("_")
            key = key if key[:1].isalpha() else f"column_{key}"
            while key in taken:
                key += "_"
        taken.add(key)
        keys.append(key)
    return keys
