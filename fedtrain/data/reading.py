"""The settings that say how files are read and their columns are typed."""

from __future__ import annotations

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from fedtrain import tasks
from fedtrain.config.options import names


@dataclasses.dataclass(frozen=True)
class SyntheticSettings:
    """How the built-in synthetic set is drawn."""

    seed: int
    data_seed: int | None
    partition: str | None
    num_clients: int | None
    synthetic_alpha: float
    synthetic_beta: float
    synthetic_iid: bool


@dataclasses.dataclass(frozen=True)
class Reading:
    """The options for reading data. Each field without a default is the flag of that name.

    Attributes:
      purpose, group_by, needs_complete_rows, protects_rows: as in `Config`.
      test_files: the files of --test_data and --validation_data, which must not be trained on.
      held_out_by: the flags that name those files.
      expected_columns: the columns of a trained model, which show how its files are separated.
      usual_separator: the --separator that a trained model was given.
      is_large: whether the files are so large together that their cells should stay on disk.
    """

    label: str | None
    task: str
    label_map: tuple[str, ...]
    event_column: str | None
    event_value: str | None
    exposure_column: str | None
    query: str | None
    client_column: str | None
    subject_column: str | None
    ignore_columns: tuple[str, ...]
    column_names: tuple[str, ...]
    categorical_columns: tuple[str, ...]
    numeric_columns: tuple[str, ...]
    text_columns: tuple[str, ...]
    encoding: str
    separator: str | None
    decimal: str
    date_order: str
    first_year: int | None
    missing_values: tuple[str, ...]
    accept_differences: tuple[str, ...]
    sheet: str | None
    input_shape: tuple[int, ...]
    text_encoder: str | None
    weight_column: str | None
    time_column: tuple[str, ...]
    window: int | None
    ahead: int
    calendar: bool
    tokens: str | None
    sequence_length: int | None
    partition: str | None
    synthetic: SyntheticSettings
    purpose: str = "train"
    group_by: str | None = None
    needs_complete_rows: bool = False
    protects_rows: bool = False
    test_files: frozenset[Path] = frozenset()
    held_out_by: str = ""
    expected_columns: tuple[str, ...] = ()
    usual_separator: str | None = None
    is_large: bool = False

    @property
    def continues_text(self) -> bool:
        """Whether each text is its own label, so that no column holds one."""
        return tasks.label_kind(self.task) == "text"

    @property
    def reconstructs(self) -> bool:
        """Whether each example is its own label."""
        return tasks.label_kind(self.task) == "input"

    @property
    def has_masks(self) -> bool:
        return tasks.label_kind(self.task) == "mask"

    @property
    def has_labels(self) -> bool:
        """Whether some column must hold the labels. A description takes all columns alike."""
        return not (self.continues_text or self.reconstructs or self.purpose == "describe")

    @property
    def second_label(self) -> str | None:
        """The column that completes the label: a time's event, or a count's exposure."""
        return self.event_column or self.exposure_column

    @property
    def wanted_columns(self) -> tuple[str, ...]:
        """The names that a header is known to hold."""
        return self.expected_columns or ((self.label,) if self.label else self.text_columns)

    def labels_among(self, columns: Iterable[str]) -> tuple[str, ...]:
        """Returns the columns of the label, given the data's `columns`.

        A comma separates two names, unless a column has the whole text as its name.
        """
        if self.label is None or self.purpose == "describe" or self.reconstructs:
            return ()
        if self.second_label:
            return (self.label, self.second_label)
        present, parts = set(map(loosely, columns)), names(self.label)
        is_one = loosely(self.label) in present or not present & set(map(loosely, parts))
        return (self.label,) if is_one or len(parts) < 2 else parts

    def are_wanted_among(self, row: Sequence[str]) -> bool:
        """Whether a row holds all the names that the header is known to have."""
        wanted = self.expected_columns or self.labels_among(row) or self.wanted_columns
        return set(map(loosely, wanted)) <= set(map(loosely, row))


@dataclasses.dataclass(frozen=True)
class ColumnFormat:
    """How a column's cells are parsed. Training decides it, and the run stores it.

    A field is empty where no flag or cell has decided it.

    Attributes:
      kind: number, boolean, date, category, text, tokens or embedding.
      decimal: point or comma.
      unit: what stands beside the numbers, such as kg, $ or %.
      is_duration: whether the numbers are lengths of time, which count in seconds.
      date_order: dmy, mdy or ymd, for dates that do not start with a year of four digits. With yw,
        201952 is a year and a week.
      first_year: the first of the hundred years that two digits can mean.
      missing_values: the cells that --missing_values named.
      stray_words: the words that stood among training's numbers or dates, and counted as missing.
      limits: the commonest cells such as <2.5, of which training had `at_limits` in all.
      keeps_zeros: whether categories such as 250.0 and 250.00 are different codes.
      tokens: chars or words, of which an example holds `length`.
      source: the date whose hour, weekday or month this column is. No file holds such a column.
    """

    kind: str
    decimal: str = ""
    unit: str = ""
    is_duration: bool = False
    date_order: str = ""
    first_year: int = 0
    missing_values: tuple[str, ...] = ()
    stray_words: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()
    at_limits: int = 0
    keeps_zeros: bool = False
    tokens: str = ""
    length: int = 0
    source: str = ""

    @property
    def description(self) -> str:
        """The format's details in words, such as "in kg, decimal comma"."""
        parts = [
            "seconds" * self.is_duration,
            {"": "", "%": "% as a fraction"}.get(self.unit, f"in {self.unit}"),
            "decimal comma" * (self.decimal == "comma"),
            f"{self.at_limits:,} at a limit: {' '.join(self.limits)}" * bool(self.limits),
            self.date_order * (not self.source),
            f"{self.length} {self.tokens}" * bool(self.tokens),
        ]
        return ", ".join(filter(None, parts))


def loosely(name: str) -> str:
    """Normalises a column's name, so that case, spaces and underscores make no difference."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
