"""The statistics of the training rows from which a schema is fitted, in two questions.

The first finds out what may be asked about: the values that enough subjects share, and the columns
in which enough of them differ. The second asks for the counts and sums of just those.
"""

from __future__ import annotations

import collections
import dataclasses
from typing import Annotated

import numpy as np
import pandas as pd

from fedtrain import tasks
from fedtrain.answers import Counts, Sums, Values
from fedtrain.data import defaults, limits
from fedtrain.data.reading import ColumnFormat
from fedtrain.data.statistics import SCALAR_KINDS, ColumnStatistics, DataStatistics
from fedtrain.data.tables import sentences
from fedtrain.federation.base import DataTypes, Federation, Party, Question
from fedtrain.federation.client import Client
from fedtrain.tasks import TASKS, small_counts, tokens
from fedtrain.tasks.label_statistics import LabelStatistics
from fedtrain.tasks.moments import Moments

# A record number looks like any other category, so a column with more values needs --share_values.
MOST_CATEGORIES = 12

SubjectsByValue = dict[str, dict[str, int]]


@dataclasses.dataclass(frozen=True)
class ValuesInCommon:
    """What many of a client's subjects have in common.

    Attributes:
      calendar: the hours, weekdays and months of --calendar, which cannot be record numbers.
      varying: how many subjects differ from the commonest value, for each of the "columns", for
        each number of the "labels", and for the "weights".
    """

    categories: Annotated[SubjectsByValue, Values(most=MOST_CATEGORIES)]
    calendar: Annotated[SubjectsByValue, Values()]
    tokens: Annotated[SubjectsByValue, Values(most=0)]
    varying: Annotated[SubjectsByValue, Values()]


@dataclasses.dataclass(frozen=True)
class CommonValues(Question[ValuesInCommon]):
    columns: tuple[str, ...]
    purpose = "to name its common values"

    def empty(self, party: Party) -> ValuesInCommon:
        return ValuesInCommon({}, {}, {}, {})

    def answer(self, client: Client) -> ValuesInCommon:
        statistics, found = client.statistics(self.columns), self.empty(client)
        varying = found.varying.setdefault("columns", {})
        for name, column in statistics.columns.items():
            if column.format.kind == "category":
                group = found.calendar if column.format.source else found.categories
                group[name] = _subjects_by_category(client, name, column)
            elif column.format.kind == "tokens":
                found.tokens[name] = _subjects_by_token(client, name, column)
            elif column.format.kind in SCALAR_KINDS and column.moments.variance > 0:
                is_any_enough = client.min_count == 1  # That saves a simulation the counting.
                varying[name] = 1 if is_any_enough else _differing(client, client.numbers(name))
        for role, values in _other_numbers(client).items():
            found.varying[role] = {str(n): _differing(client, v) for n, v in enumerate(values.T)}
        return found


def _subjects_by_category(client: Client, name: str, column: ColumnStatistics) -> dict[str, int]:
    if not client.has_subjects:
        return column.counts
    return client.subjects_by_value(client.values(name)).drop("", errors="ignore").to_dict()


def _subjects_by_token(client: Client, name: str, column: ColumnStatistics) -> dict[str, int]:
    """Counts the subjects with each token. The pieces of one long text count as one."""
    examples, rows = client.rows.part("train")
    origins = None if examples.origins is None else examples.origins[rows]
    owners = client.subjects() if client.has_subjects else origins
    if client.min_count == 1 or owners is None:
        return column.counts
    unit, pieces = column.format.tokens, client.values(name).astype(object)
    texts = pieces.groupby(owners).agg(lambda each: tokens.joined(each, unit))
    return tokens.counts_of(collections.Counter(texts), unit)


def _other_numbers(client: Client) -> dict[str, np.ndarray]:
    """Returns a real site's numeric targets and weights, as columns of a matrix each."""
    examples, rows = client.rows.part("train")
    found = {}
    if client.min_count > 1 and TASKS[client.config.task].label_kind == "numbers":
        found["labels"] = examples.labels[rows]
    if client.min_count > 1 and examples.weights is not None:
        found["weights"] = examples.weights[rows, None]
    return found


def _commonest(values: np.ndarray) -> float:
    return pd.Series(values).mode().min()


def _differing(client: Client, values: np.ndarray) -> int:
    return client.count_subjects(~np.isnan(values) & (values != _commonest(values)))


@dataclasses.dataclass(frozen=True)
class TrainingSums:
    """The counts and sums of a client's training rows. The tuples have an entry for each column.

    Attributes:
      subjects_with_value: for each column, the subjects that have a value in it.
      subjects_without_value: for each column, the others, whose rows have `missing_weights`.
      class_counts: the rows of each class, those in which each of several labels is 1, or the
        masks in which each class occurs.
      filled: for each column, the rows that have a value in it.
      value_counts: the rows with each of the values that the question names.
      characters: for each column of text, its characters, and those of scripts without spaces.
    """

    subjects: Annotated[np.ndarray, Counts()]
    subjects_with_value: Annotated[np.ndarray, Counts()]
    subjects_without_value: Annotated[np.ndarray, Counts()]
    missing_weights: Annotated[np.ndarray, Sums(over="subjects_without_value")]
    rows: Annotated[int, Sums(over="subjects")]
    filled: Annotated[np.ndarray, Sums(over="subjects_with_value")]
    value_counts: Annotated[tuple[np.ndarray, ...], Sums(over="subjects_with_value")]
    moments: Annotated[tuple[Moments, ...], Sums(over="subjects_with_value")]
    characters: Annotated[np.ndarray, Sums(over="subjects_with_value")]
    class_counts: Annotated[np.ndarray, Sums(over="subjects")]
    class_weights: Annotated[np.ndarray, Sums(over="subjects")]
    labels: Annotated[Moments, Sums(over="subjects")]
    weights: Annotated[Moments, Sums(over="subjects")]
    changes: Annotated[Moments, Sums(over="subjects")]
    inverse_spreads: Annotated[Moments, Sums(over="subjects")]


@dataclasses.dataclass(frozen=True)
class ColumnSums(Question[TrainingSums]):
    """Asks for the statistics of the training rows.

    Attributes:
      values: for each column, the categories or tokens to count.
      varying: the keys of `ValuesInCommon.varying`. For any other column a site gives its commonest
        value in place of each row's, since the sum would give away the few rows that differ.
    """

    values: dict[str, tuple[str, ...]]
    varying: dict[str, tuple[str, ...]]
    classes: tuple[str, ...]
    label_width: int
    purpose = "to add up its training rows"

    def empty(self, party: Party) -> TrainingSums:
        columns, nothing = len(self.values), Moments.of(np.zeros(0))
        labels = Moments.of(np.zeros((0, self.label_width))) if self.label_width else nothing
        return TrainingSums(
            subjects=np.array(0),
            subjects_with_value=np.zeros(columns, int),
            subjects_without_value=np.zeros(columns, int),
            missing_weights=np.zeros(columns),
            rows=0,
            filled=np.zeros(columns, int),
            value_counts=tuple(np.zeros(len(each), int) for each in self.values.values()),
            moments=(nothing,) * columns,
            characters=np.zeros((columns, 2), int),
            class_counts=np.zeros(len(self.classes) or self.label_width, int),
            class_weights=np.zeros(len(self.classes)),
            labels=labels,
            weights=nothing,
            changes=labels,
            inverse_spreads=labels,
        )

    def answer(self, client: Client) -> TrainingSums:
        statistics, empty = client.statistics(tuple(self.values)), self.empty(client)
        columns, others = statistics.columns, self._other_moments(client)
        filled = np.array([statistics.rows - column.missing for column in columns.values()], int)
        subjects = [_subjects_with_value(client, name) for name in columns if client.has_subjects]
        characters = [(column.characters, column.unspaced) for column in columns.values()]
        labels, kind = statistics.labels, TASKS[client.config.task].label_kind
        task = tasks.of_classes(self.classes) if self.classes and kind == "class" else None
        ones = labels.ones if kind == "marks" else empty.class_counts
        if kind == "mask":
            ones = np.array([labels.counts[name] for name in self.classes], int)
        with_value = np.array(subjects or filled, int)
        return TrainingSums(
            subjects=np.array(client.count_subjects()),
            subjects_with_value=with_value,
            subjects_without_value=client.count_subjects() - with_value,
            missing_weights=np.array([column.missing_weight for column in columns.values()], float),
            rows=statistics.rows,
            filled=filled,
            value_counts=tuple(
                np.array([columns[name].counts[value] for value in values], int)
                for name, values in self.values.items()
            ),
            moments=tuple(self._moments(client, name, each) for name, each in columns.items()),
            characters=np.array(characters, int).reshape(-1, 2),
            class_counts=task.class_counts(statistics.labels) if task else ones,
            class_weights=task.weighted_counts(statistics.labels) if task else empty.class_weights,
            labels=others.get("labels", statistics.labels.moments),
            weights=others.get("weights", statistics.weights),
            changes=statistics.changes if statistics.changes.count else empty.changes,
            inverse_spreads=statistics.inverse_spreads
            if statistics.changes.count
            else empty.changes,
        )

    def _moments(self, client: Client, name: str, column: ColumnStatistics) -> Moments:
        varying = self.varying.get("columns", ())
        if column.format.kind == "embedding" and column.counts:
            encoder = defaults.text_encoder_of(client.config)
            assert encoder is not None
            vectors = sentences.embed(encoder.name, sorted(column.counts), *encoder[1:])
            return Moments(len(vectors), np.mean(vectors**2), np.zeros(()))
        if not column.moments.count or client.min_count == 1 or name in varying:
            return column.moments
        values = client.numbers(name)
        commonest = _commonest(values)
        is_common = client.count_subjects(values == commonest) >= client.min_count
        alike = dataclasses.replace(
            column.moments, mean=np.array(commonest), squared_deviations=np.zeros(())
        )
        return alike if is_common else Moments.of(np.zeros(0))

    def _other_moments(self, client: Client) -> dict[str, Moments]:
        found = {}
        for role, values in _other_numbers(client).items():
            varies = [str(n) in self.varying.get(role, ()) for n in range(values.shape[1])]
            values = np.where(varies | np.isnan(values), values, [*map(_commonest, values.T)])
            copies = client.rows.examples.copies(client.rows.split.train)
            found[role] = (
                Moments.of(values[:, 0]) if role == "weights" else Moments.of_known(values, copies)
            )
        return found


def _subjects_with_value(client: Client, name: str) -> int:
    values = client.values(name)
    return client.count_subjects((values.notna() & (values != "")).to_numpy())


def pooled_statistics(
    federation: Federation, types: DataTypes, columns: tuple[str, ...]
) -> DataStatistics:
    """Returns the statistics of all clients' training rows, for the labels and these columns."""
    common = federation.ask(CommonValues(columns))
    # A column with more categories than a vocabulary holds is hashed, whatever their counts are.
    values = {
        name: tuple(each)[: limits.VOCABULARY + 1] for name, each in common.categories.items()
    }
    values |= {name: tuple(each) for name, each in (common.calendar | common.tokens).items()}
    classes = tuple(map(str, tasks.of_classes(types.classes).classes)) if types.classes else ()
    question = ColumnSums(
        {name: values.get(name, ()) for name in columns},
        {role: tuple(names) for role, names in common.varying.items()},
        classes,
        types.label_width,
    )
    sums = federation.ask(question)
    each = {
        name: _column_statistics(types.columns[name], named, sums, place, federation.min_count)
        for place, (name, named) in enumerate(question.values.items())
    }
    class_counts = collections.Counter(dict(zip(classes, sums.class_counts.tolist())))
    weights = collections.Counter(dict(zip(classes, sums.class_weights.tolist())))
    labels = LabelStatistics(
        class_counts,
        sums.labels,
        types.label_names,
        weights,
        sums.class_counts,
        shape=types.mask_shape,
    )
    return DataStatistics(
        sums.rows,
        labels,
        each,
        types.shape,
        types.dtype,
        sums.weights,
        sums.changes,
        sums.inverse_spreads,
    )


def _column_statistics(
    known: ColumnFormat, values: tuple[str, ...], sums: TrainingSums, place: int, min_count: int
) -> ColumnStatistics:
    """Returns one column's total. It hides that a few rows differ, since the schema is stored."""
    moments, counts = sums.moments[place], dict(zip(values, sums.value_counts[place].tolist()))
    filled = moments.count if known.kind in SCALAR_KINDS else int(sums.filled[place])
    if known.kind == "category":
        filled *= bool(counts)
        if len(counts) == 1 and small_counts.are_small(sums.rows - sum(counts.values()), min_count):
            counts = dict.fromkeys(counts, sums.rows)
    missing = 0 if small_counts.are_small(sums.rows - filled, min_count) else sums.rows - filled
    characters, unspaced = sums.characters[place].tolist()
    return ColumnStatistics(
        known,
        missing,
        moments,
        collections.Counter(counts),
        characters,
        unspaced,
        sums.missing_weights[place].item(),
    )
