"""What must be known of some rows in order to encode them: types, counts, sums and categories.

Profiles merge. The merge of the clients' profiles is the profile of their pooled rows, so a
`Schema` can be made without pooling them.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping

import numpy as np
import pandas as pd

from fedtrain.errors import UserError
from fedtrain.tasks.base import LabelProfile, Labels, value_counts
from fedtrain.tasks.moments import Moments

SCALAR_KINDS = ("number", "boolean", "date")


@dataclasses.dataclass(frozen=True)
class ColumnProfile:
    """What is known of one column's values.

    Attributes:
      missing: how many rows have no value.
      moments: the moments of a scalar column's values.
      counts: how often each value occurs, in a column of categories or embedded texts.
      longest: the most characters other than spaces in a value of a text column.
    """

    kind: str
    missing: int
    moments: Moments
    counts: collections.Counter[str]
    longest: int

    @classmethod
    def of(cls, values: pd.Series, kind: str) -> ColumnProfile:
        is_scalar = kind in SCALAR_KINDS
        counts = collections.Counter() if is_scalar else value_counts(values[values != ""])
        longest = 0
        if kind == "text":
            longest = max((len(text) - text.count(" ") for text in counts), default=0)
            counts.clear()
        return cls(
            kind,
            missing=int((values.isna() if kind == "number" else values == "").sum()),
            moments=Moments.of(present_numbers(values, kind) if is_scalar else np.zeros(0)),
            counts=counts,
            longest=longest,
        )

    def merge(self, other: ColumnProfile) -> ColumnProfile:
        return ColumnProfile(
            self.kind,
            self.missing + other.missing,
            self.moments.merge(other.moments),
            self.counts + other.counts,
            max(self.longest, other.longest),
        )


def present_numbers(values: pd.Series, kind: str) -> np.ndarray:
    """A scalar column without its gaps, as float64. A date counts in days since 1970."""
    if kind == "number":
        return values.dropna().to_numpy(np.float64)
    values = values[values != ""]
    if kind == "boolean":
        return (values == "true").to_numpy(np.float64)
    moments = np.array(values.cat.categories, "datetime64[s]")
    return moments.astype(np.float64)[values.cat.codes] / 86400


@dataclasses.dataclass(frozen=True)
class Profile:
    """Describes a table, which has `columns`, or arrays, which have a `shape` and a `dtype`."""

    rows: int
    labels: LabelProfile
    columns: Mapping[str, ColumnProfile] = dataclasses.field(default_factory=dict)
    shape: tuple[int, ...] = ()
    dtype: str = "float32"

    @classmethod
    def of_table(cls, features: pd.DataFrame, kinds: Mapping[str, str], labels: Labels) -> Profile:
        columns = {name: ColumnProfile.of(features[name], kind) for name, kind in kinds.items()}
        return cls(len(features), LabelProfile.of(labels), columns)

    @classmethod
    def of_arrays(cls, shape: tuple[int, ...], dtype: np.dtype, labels: Labels) -> Profile:
        return cls(len(labels), LabelProfile.of(labels), shape=shape, dtype=dtype.name)

    def merge(self, other: Profile) -> Profile:
        """The columns keep this profile's order."""
        if odd := sorted(self._form() ^ other._form()):
            raise UserError(f"Two parts of the data differ in {', '.join(odd)}; they must agree.")
        columns = {name: column.merge(other.columns[name]) for name, column in self.columns.items()}
        labels = self.labels.merge(other.labels)
        return Profile(self.rows + other.rows, labels, columns, self.shape, self.dtype)

    def _form(self) -> set[str]:
        columns = {f"{column.kind} column {name!r}" for name, column in self.columns.items()}
        return columns or {f"{self.dtype} of shape {self.shape}"}
