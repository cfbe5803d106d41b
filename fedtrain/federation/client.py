"""One party's rows, as a question's `answer` method gets them."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np
import pandas as pd

from fedtrain.config import Config
from fedtrain.data import paired_labels
from fedtrain.data.dataset import Dataset
from fedtrain.data.examples import Examples, Table
from fedtrain.data.reading import Reading
from fedtrain.data.rows import Part, Rows
from fedtrain.data.schema import Schema
from fedtrain.data.statistics import DataStatistics, as_numbers
from fedtrain.data.tables.cells import Cells
from fedtrain.system import reuse


class Client:
    """A real site, or any number of simulated clients taken together.

    Its attributes are set one after another as the run is prepared.

    Attributes:
      min_count: the fewest subjects of which it tells anything.
      source: its file as it was read, with the `reading` that applies to it.
      rows: the same rows typed and split.
      data: the same rows encoded by the `schema`.
      number: its place among the run's clients.
      is_held_out: whether it is a site that is only validated or tested. It keeps its rows in the
        training part too, where they serve to check the model.
      folder: where it keeps its states and the model.
      account: under privacy per row, the `Account` from which it pays for noisy answers.
    """

    source: Examples | Table
    reading: Reading
    rows: Rows
    schema: Schema
    data: Dataset
    number: int
    folder: Path
    is_held_out = False
    account: object = None

    def __init__(self, config: Config, min_count: int = 1) -> None:
        self.config, self.min_count = config, min_count
        self._statistics: dict[tuple[str, ...], DataStatistics] = {}

    def values(self, column: str, part: Part = "train") -> pd.Series:
        """Returns a typed feature column of a table, for the rows of one part."""
        examples, rows = self.rows.part(part)
        return examples.features[column].take(rows)

    def numbers(self, column: str, part: Part = "train") -> np.ndarray:
        """Returns a column of numbers, dates or booleans as floats, with NaN for missing ones."""
        return as_numbers(self.values(column, part), self.rows.examples.formats[column].kind)

    def subjects(self, part: Part = "train") -> np.ndarray:
        """Returns a number for each row of a part, which the rows of one subject share."""
        examples, rows = self.rows.part(part)
        return rows if examples.subjects is None else examples.subjects.codes[rows]

    @property
    def has_subjects(self) -> bool:
        return self.rows.examples.subjects is not None

    def count_subjects(self, which: np.ndarray | slice = slice(None), part: Part = "train") -> int:
        """Returns how many subjects there are among these rows of a part."""
        subjects = self.subjects(part)[which]
        return len(pd.unique(subjects) if self.has_subjects else subjects)

    def first_rows(self, part: Part, which: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Marks one row of each subject. A group with k of these holds k subjects or more."""
        return ~pd.Index(self.subjects(part)[which]).duplicated()

    def named_clients(self, part: Part) -> pd.Categorical:
        """Returns the client of each row of a part, which is missing unless the data names it."""
        examples, rows = self.rows.part(part)
        named = examples.files if self.config.partition == "files" else examples.clients
        if named is None:
            return pd.Categorical.from_codes(np.full(len(rows), -1, np.int8), [])
        return named[rows].remove_unused_categories().rename_categories(str)

    def times_and_events(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns those of the training rows. Where a row lacks either, its time is NaN."""
        (examples, rows), reading = self.rows.part("train"), self.rows.reading
        if reading.has_labels:
            return examples.labels[rows, 0], examples.labels[rows, 1] == 1
        name = str(reading.event_column)
        cells = Cells.of(name, examples.features[name], examples.locate)
        events = paired_labels.events(cells, reading)[rows]
        return np.where(np.isnan(events), np.nan, self.numbers(str(reading.label))), events == 1

    def subjects_by_value(self, values: pd.Series | np.ndarray) -> pd.Series:
        """Takes a value for each training row, and returns how many subjects hold each."""
        pairs = pd.DataFrame({"value": np.asarray(values), "subject": self.subjects()})
        return pairs.drop_duplicates().value.value_counts()

    def statistics(self, columns: tuple[str, ...]) -> DataStatistics:
        """Returns the statistics of the training rows: those of the labels and of these columns."""
        examples, rows = self.rows.part("train")
        formats = {name: examples.formats[name] for name in columns}
        compute = functools.partial(DataStatistics.of, examples, rows, formats)
        if columns not in self._statistics:
            self._statistics[columns] = reuse.once("statistics", (examples, rows, columns), compute)
        return self._statistics[columns]
