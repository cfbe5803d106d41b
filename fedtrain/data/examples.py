"""What the readers return: a table of cells, or examples as arrays."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedtrain.data import large_frames, spill
from fedtrain.data.flow import Flow, Reason
from fedtrain.data.named_inputs import NamedInput
from fedtrain.data.reading import ColumnFormat, loosely
from fedtrain.system.overrides import overridable
from fedtrain.tasks.label_statistics import Labels

log = logging.getLogger(__name__)

_BY_ROW = (
    "features", "labels", "clients", "files", "weights", "times", "is_example", "last_labels",
    "origins", "subjects", "offsets", "groups",
)  # fmt: skip

# A locator turns a row's position into "FILE, line N", for messages.
Locator = Callable[[int], str]


@dataclasses.dataclass(frozen=True)
class Table:
    """A table as it was read, before its columns are typed. Cells of text files are strings.

    Attributes:
      files: each row's file, where there were several.
      test: a test set that the data brings.
      folder: where the files are, for the paths in a manifest.
      spans: the rows of each sheet or text file, which may begin with units or end with totals.
      separator: what was found to separate the cells, where the file's ending suggests another.
      absent_is_zero: whether the format leaves out the columns that are all zero.
      defaults: options that the format implies, such as which column is the label.
      flow: how many rows were read and left out before these, if any were.
    """

    frame: pd.DataFrame
    locate: Locator
    files: pd.Categorical | None = None
    test: Examples | Table | None = None
    folder: Path = Path()
    spans: tuple[range, ...] = ()
    separator: str | None = None
    absent_is_zero: bool = False
    defaults: Mapping[str, object] = dataclasses.field(default_factory=dict)
    flow: Flow | None = None

    def __len__(self) -> int:
        return len(self.frame)

    def take(self, rows: np.ndarray) -> Table:
        return dataclasses.replace(
            self,
            frame=large_frames.take(self.frame, rows),
            locate=lambda row: self.locate(int(rows[row])),
            files=None if self.files is None else self.files[rows],
            spans=tuple(range(*rows.searchsorted([s.start, s.stop])) for s in self.spans),
        )

    def labels(self, names: tuple[str, ...]) -> pd.Series | pd.DataFrame | None:
        """The cells of the label's columns, if the table has them."""
        if not names or any(name not in self.frame for name in names):
            return None
        return self.frame[list(names)] if len(names) > 1 else self.frame[names[0]]

    def with_zeros_for(self, wanted: Iterable[str]) -> Table:
        """Adds a column of zeros for each `wanted` name that the table lacks."""
        names = list(dict.fromkeys([*wanted, *self.frame.columns]))
        return dataclasses.replace(self, frame=self.frame.reindex(columns=names, fill_value=0.0))

    def named_like(self, wanted: Iterable[str | None]) -> Table:
        """Renames a column such as "Body Mass" to a wanted body_mass, if it alone matches."""
        names = {name for name in wanted if name is not None}
        spare = collections.defaultdict(list)
        for name in set(self.frame.columns) - names:
            spare[loosely(name)].append(name)
        absent = (name for name in names if name not in self.frame)
        renames = {spare[loosely(n)][0]: n for n in absent if len(spare[loosely(n)]) == 1}
        frame = self.frame.copy(deep=False)  # Under pandas 2, `rename` would copy the cells too.
        frame.columns = [renames.get(name, name) for name in frame.columns]
        return dataclasses.replace(self, frame=frame)


@dataclasses.dataclass(frozen=True)
class Examples:
    """Features with their labels and owners, one row each.

    Attributes:
      features: a DataFrame, or an array.
      labels: a Series, or an array if it has several columns. Those of a table are a DataFrame
        until they are typed.
      test: a test set that the data brings.
      label_format: the format of a table's label cells.
      formats: how its features were read, by name.
      label_names: the label columns of a table, where there are several.
      weights: each row's weight in the loss.
      times: each row's time, in seconds if that is a date.
      offsets: how far each time's own clock is ahead of UTC, or NaN if it does not say.
      time_formats: how the time columns were read, by name.
      is_example: which rows are examples, where the others are only part of their windows.
      last_labels: for a forecast, the last label that each row's window knows.
      origins: for pieces of texts, the row from which each was cut.
      subjects: who each row is about, by --subject_column.
      identifiers: the columns that were left out, because they only name the rows.
      is_of_single_files: whether each example came from a file of its own.
      groups: each row's value of --group_by, or "".
      flow: how many rows were read and left out before these, if any were.
      inputs: the named inputs that lie end to end in each row of `features`, if it has any.
    """

    features: Any
    labels: Any = None
    clients: pd.Categorical | None = None
    files: pd.Categorical | None = None
    locate: Locator = lambda row: f"example {row + 1}"
    test: Examples | Table | None = None
    label_format: ColumnFormat | None = None
    formats: Mapping[str, ColumnFormat] = dataclasses.field(default_factory=dict)
    label_names: tuple[str, ...] = ()
    weights: np.ndarray | None = None
    times: np.ndarray | None = None
    time_formats: Mapping[str, ColumnFormat] = dataclasses.field(default_factory=dict)
    is_example: np.ndarray | None = None
    last_labels: Labels | None = None
    origins: np.ndarray | None = None
    subjects: pd.Categorical | None = None
    offsets: np.ndarray | None = None
    identifiers: tuple[str, ...] = ()
    is_of_single_files: bool = False
    groups: pd.Categorical | None = None
    flow: Flow | None = None
    inputs: tuple[NamedInput, ...] = ()

    def __len__(self) -> int:
        return len(self.features)

    @property
    def rows(self) -> np.ndarray:
        """The rows that are examples."""
        return np.arange(len(self)) if self.is_example is None else np.flatnonzero(self.is_example)

    @property
    def clock_offsets(self) -> np.ndarray:
        """What takes `times` to each row's own clock."""
        return np.zeros(len(self)) if self.offsets is None else np.nan_to_num(self.offsets)

    @overridable
    def copies(self, rows: np.ndarray) -> np.ndarray | None:
        """Returns how many copies each of the rows counts as in training, if they have weights."""
        return None if self.weights is None else self.weights[rows]

    def warn_of_rows_without(self, what: str, is_missing: np.ndarray) -> None:
        if count := is_missing.sum():
            first = self.locate(int(is_missing.argmax()))
            log.warning("%d row(s) have no %s and are left out; the first: %s.", count, what, first)

    def without(self, is_left_out: np.ndarray, reason: Reason) -> Examples:
        """Leaves some rows out, and counts them in the `flow`."""
        if not (rows := int(is_left_out.sum())):
            return self
        subjects = rows if self.subjects is None else len(self.subjects[is_left_out].unique())
        flow = (self.flow or Flow(len(self))).without(reason, rows, subjects)
        if self.is_example is not None:  # Such a row is still part of other rows' windows.
            return dataclasses.replace(self, is_example=self.is_example & ~is_left_out, flow=flow)
        kept = self.take(spill.by_row(np.flatnonzero(~is_left_out)))
        return dataclasses.replace(kept, flow=flow)

    def take(self, rows: np.ndarray) -> Examples:
        """A copy of some rows."""

        def pick(values: Any) -> Any:
            if isinstance(values, np.ndarray):
                shape = (len(rows), *values.shape[1:])
                return spill.gathered(spill.in_slices(values, rows), shape, values.dtype)
            if isinstance(values, pd.DataFrame):
                return large_frames.take(values, rows)
            return None if values is None else values.take(rows)

        picked = {name: pick(getattr(self, name)) for name in _BY_ROW}
        return dataclasses.replace(self, locate=lambda row: self.locate(int(rows[row])), **picked)

    def followed_by(self, other: Examples) -> Examples:
        """Concatenates two sets of typed rows. `other` need not have clients or weights."""
        if self.weights is not None:
            other = dataclasses.replace(other, weights=np.ones(len(other)))
        lengths = [len(self), len(other)]

        def join(ours: Any, theirs: Any) -> Any:
            if isinstance(ours, pd.DataFrame):
                columns = {name: join(ours[name], theirs[name]) for name in ours}
                return pd.DataFrame(columns, copy=False)
            if isinstance(ours, pd.Series):
                is_text = isinstance(ours.dtype, pd.CategoricalDtype)
                parts = (v.array if is_text else v.to_numpy() for v in (ours, theirs))
                return pd.Series(join(*parts), copy=False)
            if isinstance(ours, pd.Categorical):
                theirs = repeated([""], lengths[1:]) if theirs is None else theirs
                return pd.api.types.union_categoricals(
                    [v.rename_categories(v.categories.astype(object)) for v in (ours, theirs)]
                )
            if ours is None or theirs is None:
                return None
            shape = (sum(lengths), *ours.shape[1:])
            return spill.gathered([ours, theirs], shape, ours.dtype)

        joined = {name: join(getattr(self, name), getattr(other, name)) for name in _BY_ROW}
        locate = joined_locator([self.locate, other.locate], lengths)
        flow = (self.flow or Flow(len(self))) + (other.flow or Flow(len(other)))
        return dataclasses.replace(self, locate=locate, flow=flow, **joined)

    @overridable
    def fingerprint(self) -> str:
        """Returns a digest of the content, which does not depend on where the files lie."""
        digest = hashlib.sha256("".join(map(str, self.inputs)).encode())
        named = (self.clients, self.files, self.subjects)
        owners = [None if part is None else part.codes for part in named]
        for part in (self.features, self.labels, *owners, self.weights, self.times):
            if isinstance(part, pd.DataFrame):
                digest.update(repr(list(part.columns)).encode())
            if isinstance(part, pd.DataFrame | pd.Series):
                digest.update(f"uint64{(len(part),)}".encode())
                for rows in spill.slices(len(part)):
                    values = _with_floats_as_bits(part.iloc[rows])
                    hashes = pd.util.hash_pandas_object(values, index=False)
                    digest.update(hashes.to_numpy().data)
            elif part is not None:
                digest.update(f"{part.dtype}{part.shape}".encode())
                digest.update(np.ascontiguousarray(part).reshape(-1).data)
        return digest.hexdigest()


def _with_floats_as_bits(values: pd.DataFrame | pd.Series) -> pd.DataFrame | pd.Series:
    """Views floats as integers, since versions of pandas differ in how they hash -0.0."""
    if isinstance(values, pd.DataFrame):
        columns = (_with_floats_as_bits(column) for _, column in values.items())
        return pd.DataFrame(dict(enumerate(columns)), index=values.index)
    if values.dtype.kind != "f":
        return values
    numbers = _without_signed_zeros(values.to_numpy())
    return pd.Series(numbers.view(f"u{numbers.itemsize}"), values.index)


@overridable
def _without_signed_zeros(numbers: np.ndarray) -> np.ndarray:
    """Turns -0.0 into 0.0, and clears the sign bit of NaN too."""
    return np.where(np.isnan(numbers), np.nan, numbers + 0.0).astype(numbers.dtype)


def joined_locator(locators: list[Locator], lengths: list[int]) -> Locator:
    """The locator of several parts laid end to end."""
    starts = np.cumsum([0, *lengths])

    def locate(row: int) -> str:
        part = int(np.searchsorted(starts, row, "right")) - 1
        return locators[part](row - int(starts[part]))

    return locate


def repeated(names: list[str], lengths: list[int]) -> pd.Categorical:
    """Returns a Categorical in which `names[i]` is repeated `lengths[i]` times."""
    codes, unique = pd.factorize(np.array(names, dtype=object))
    return pd.Categorical.from_codes(np.repeat(codes, lengths), unique)
