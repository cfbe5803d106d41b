"""The questions of `describe`: each column's counts, mean and quartiles, by group and client.

A total is exact or withheld, and so is whatever would give a withheld one away by subtraction. A
site's own figures are coarse, as its gate makes them.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Annotated

import numpy as np
import pandas as pd

from fedtrain.answers import Counts, Figures, Stays, Sums
from fedtrain.data.statistics import are_missing
from fedtrain.federation import histograms
from fedtrain.federation.base import DataTypes, Federation, Party, Question
from fedtrain.federation.client import Client
from fedtrain.federation.groups import Groups, in_order
from fedtrain.federation.histograms import Variable
from fedtrain.federation.statistics import CommonValues
from fedtrain.tasks import small_counts
from fedtrain.tasks.metrics import finite
from fedtrain.tasks.moments import Moments

KEYS = ("column", "level", "client", "group")
FIGURES = ("count", "missing", "mean", "sd", "q1", "median", "q3")
RARE = "(rare values)"  # This level has the values that no site may name.
_QUARTILES = {"q1": 0.25, "median": 0.5, "q3": 0.75}

# This has the figures of one client, or of all, by column, level and group.
Cells = dict[tuple[str, str, str], dict[str, float | None]]
# This has the number of values in some columns, by name and group. None stands for all groups.
Wanted = dict[tuple[str, int | None], int]


@dataclasses.dataclass(frozen=True)
class Described:
    """A column. Its slots are its `levels`, then its other values, and last the missing ones."""

    name: str
    is_number: bool
    levels: tuple[str, ...] | None = None

    @property
    def slot_names(self) -> tuple[str, ...]:
        """The `level` of each slot but the last, in description.csv."""
        return ("",) if self.levels is None else (*self.levels, RARE)

    def slots(self, client: Client) -> np.ndarray:
        values, others = client.values(self.name), len(self.levels or ())
        found = np.full(len(values), -1)
        if self.levels:
            found = pd.Index(self.levels).get_indexer(values.cat.categories)[values.cat.codes]
        return np.where(are_missing(values), others + 1, np.where(found < 0, others, found))


def _commonest(values: np.ndarray) -> float:
    return pd.Series(values).mode().min()


def _differing(client: Client, values: np.ndarray, is_counted: np.ndarray) -> list[int]:
    """Counts the subjects that differ from the column's commonest value, and from the group's.

    Where only a few do, a mean would give their values away.
    """
    found = []
    for among in (~np.isnan(values), is_counted):
        is_usual = values == _commonest(values[among])
        is_shared = client.count_subjects(is_usual & among) >= client.min_count
        found.append(client.count_subjects(is_counted & ~(is_usual & is_shared)))
    return found


@dataclasses.dataclass(frozen=True)
class SlotCounts:
    """The arrays have a row for each group.

    Attributes:
      rows: those in the slots of one column after another.
      subjects: the same in subjects, each of which counts in one group only.
      differing: for each column, what `_differing` gives.
    """

    rows: Annotated[np.ndarray, Counts()]
    subjects: Annotated[np.ndarray, Counts()]
    differing: Annotated[np.ndarray, Counts()]


@dataclasses.dataclass(frozen=True)
class CountSlots(Question[SlotCounts]):
    columns: tuple[Described, ...]
    groups: Groups
    purpose = "to count the values of its columns"

    def empty(self, party: Party) -> SlotCounts:
        shape = (self.groups.count, sum(len(column.slot_names) + 1 for column in self.columns))
        differing = np.zeros((self.groups.count, len(self.columns), 2), int)
        return SlotCounts(np.zeros(shape, int), np.zeros(shape, int), differing)

    def answer(self, client: Client) -> SlotCounts:
        found, groups, start = self.empty(client), self.groups.numbers(client), 0
        for place, column in enumerate(self.columns):
            each = {"group": groups, "slot": start + column.slots(client), "who": client.subjects()}
            table = pd.DataFrame(each)[groups >= 0]
            firsts = table.drop_duplicates(["slot", "who"]) if client.has_subjects else table
            np.add.at(found.rows, (table.group, table.slot), 1)
            np.add.at(found.subjects, (firsts.group, firsts.slot), 1)
            start += len(column.slot_names) + 1
            for group in range(self.groups.count * (column.is_number and client.min_count > 1)):
                values = client.numbers(column.name)
                is_counted = (groups == group) & ~np.isnan(values)
                found.differing[group, place] = _differing(client, values, is_counted)
        return found


@dataclasses.dataclass(frozen=True)
class ColumnMoments:
    subjects: Annotated[np.ndarray, Counts()]
    moments: Annotated[tuple[Moments, ...], Sums(over="subjects")]


@dataclasses.dataclass(frozen=True)
class AddUpColumns(Question[ColumnMoments]):
    """Asks for the moments of some columns, each over one group or with None over all."""

    wanted: tuple[tuple[str, int | None], ...]
    groups: Groups
    purpose = "to add up its columns"

    def empty(self, party: Party) -> ColumnMoments:
        count = len(self.wanted)
        return ColumnMoments(np.zeros(count, int), (Moments.of(np.zeros(0)),) * count)

    def answer(self, client: Client) -> ColumnMoments:
        subjects, moments = [], []
        for name, group in self.wanted:
            values = client.numbers(name)
            is_counted = self.groups.rows_of(group, client) & ~np.isnan(values)
            subjects.append(client.count_subjects(is_counted))
            moments.append(Moments.of(values[is_counted]))
        return ColumnMoments(np.array(subjects, int), tuple(moments))


@dataclasses.dataclass(frozen=True)
class OwnFigures:
    """A client's figures. Each key is the JSON of its column, level, group and name."""

    figures: Annotated[dict[str, int | float | None], Figures(over="subjects")]
    subjects: Annotated[dict[str, int], Stays()]

    def cells(self) -> Cells:
        found: Cells = {}
        for key, value in self.figures.items():
            column, level, group, name = json.loads(key)
            found.setdefault((column, level, group), {})[name] = value
        return found


@dataclasses.dataclass(frozen=True)
class DescribeOwnRows(Question[OwnFigures]):
    columns: tuple[Described, ...]
    groups: Groups
    purpose = "to describe its own rows"

    def empty(self, party: Party) -> OwnFigures:
        return OwnFigures({}, {})

    def answer(self, client: Client) -> OwnFigures:
        found = self.empty(client)
        for group, name in _named(self.groups):
            is_in_group = self.groups.rows_of(group, client)
            for column in self.columns:
                for level, figure, value, subjects in _figures(client, column, is_in_group):
                    key = json.dumps([column.name, level, name, figure])
                    found.figures[key], found.subjects[key] = value, subjects
        return found


def _named(groups: Groups) -> list[tuple[int | None, str]]:
    return [(None, ""), *enumerate(groups.names)]


def _figures(
    client: Client, column: Described, is_in_group: np.ndarray
) -> Iterator[tuple[str, str, int | float | None, int]]:
    """Yields the level and name of each figure, its value, and how many subjects it rests on."""
    slots = np.where(is_in_group, column.slots(client), -1)
    rows = np.bincount(slots[is_in_group], minlength=len(column.slot_names) + 1).tolist()
    subjects = rows
    if client.has_subjects:
        subjects = [client.count_subjects(slots == slot) for slot in range(len(rows))]
    for slot, level in enumerate(column.slot_names):
        yield level, "count", rows[slot], subjects[slot]
        yield level, "missing", rows[-1], subjects[-1]
    if column.is_number and rows[0]:
        numbers = client.numbers(column.name)
        values = pd.Series(numbers[slots == 0])
        differing = _differing(client, numbers, slots == 0) if client.min_count > 1 else []
        behind = min([subjects[0], *filter(None, differing)])
        yield "", "mean", finite(values.mean()), behind
        yield "", "sd", finite(values.std()), behind
        for name, value in zip(_QUARTILES, values.quantile(list(_QUARTILES.values()))):
            yield "", name, finite(value), subjects[0] // 4  # Each quarter needs k of its own.


def describe(federation: Federation, types: DataTypes, groups: Groups) -> pd.DataFrame:
    """Returns the table of description.csv."""
    common, columns = federation.ask(CommonValues(tuple(types.columns))), []
    for name, known in types.columns.items():
        levels = {
            "category": in_order(common.categories.get(name, ())),
            "boolean": ("false", "true"),
        }
        columns.append(Described(name, known.kind == "number", levels.get(known.kind)))
    total, wanted = _counts(federation, tuple(columns), groups, common.varying.get("columns", {}))
    variables = _add_moments(federation, total, wanted, groups)
    own = DescribeOwnRows(tuple(columns), groups)
    if federation.has_rows:
        for key, figures in federation.ask(own).cells().items():
            total.get(key, {}).update({name: figures.get(name) for name in _QUARTILES})
    else:
        names = dict(_named(groups))
        for variable, found in zip(variables, histograms.find(federation, variables, groups)):
            total[variable.column, "", names[variable.group]] |= {
                name: found.quantile(level, federation.min_count)
                for name, level in _QUARTILES.items()
            }
    by_client = {"": total} | {n: each.cells() for n, each in federation.ask_each(own).items()}
    records = [
        {"column": column, "level": level, "client": client, "group": group}
        | cells.get((column, level, group), {})
        for client, cells in by_client.items()
        for column, level, group in total
    ]
    table = pd.DataFrame(records, columns=[*KEYS, *FIGURES]).astype(dict.fromkeys(FIGURES, float))
    return table.astype({"count": "Int64", "missing": "Int64"})


def _counts(
    federation: Federation,
    columns: tuple[Described, ...],
    groups: Groups,
    varying: Mapping[str, int],
) -> tuple[Cells, Wanted]:
    """Returns the total's counts, and the sums that may be asked for."""
    found, k = federation.ask(CountSlots(columns, groups)), federation.min_count
    ends = np.cumsum([len(column.slot_names) + 1 for column in columns])[:-1]
    tables = zip(np.split(found.rows, ends, 1), np.split(found.subjects, ends, 1), strict=True)
    cells: Cells = {}
    wanted: Wanted = {}
    for place, (column, (rows, subjects)) in enumerate(zip(columns, tables, strict=True)):
        of_all = small_counts.to_withhold(rows.sum(axis=0), subjects.sum(axis=0), k)
        # What one group withholds, all do. Otherwise the total less the others would give it.
        of_groups = of_all | np.any(
            [small_counts.to_withhold(*g, k) for g in zip(rows, subjects)], 0
        )
        for group, name in _named(groups):
            own, is_withheld = (rows.sum(0), of_all) if group is None else (rows[group], of_groups)
            shown = [None if hidden else n for n, hidden in zip(own.tolist(), is_withheld)]
            for slot, level in enumerate(column.slot_names):
                if level != RARE or rows[:, slot].any():
                    cells[column.name, level, name] = {"count": shown[slot], "missing": shown[-1]}
        differing = found.differing[:, place]
        if column.is_number and (k == 1 or column.name in varying or not differing.any()):
            behind = np.where(differing > 0, differing, subjects[:, :1]).min(axis=1)
            is_hidden = small_counts.to_withhold(rows[:, 0], np.minimum(behind, subjects[:, 0]), k)
            if subjects[:, 0].sum() >= k:
                wanted[column.name, None] = rows[:, 0].sum()
            for group in np.flatnonzero(rows[:-1, 0] * ~is_hidden[:-1]).tolist():
                wanted[column.name, group] = int(rows[group, 0])
    return cells, wanted


def _add_moments(
    federation: Federation, total: Cells, wanted: Wanted, groups: Groups
) -> list[Variable]:
    """Fills in the means and standard deviations, and returns what they are of."""
    variables, names = [], dict(_named(groups))
    found = federation.ask(AddUpColumns(tuple(wanted), groups)).moments if wanted else ()
    for (column, group), moments in zip(wanted, found, strict=True):
        figures = total[column, "", names[group]]
        # Without masks a site leaves out a sum over few rows, and the total is then not whole.
        if moments.count == wanted[column, group]:
            variance = moments.squared_deviations / (moments.count - 1 or np.nan)
            figures |= {"mean": finite(moments.mean), "sd": finite(np.sqrt(variance))}
            variables.append(
                Variable(float(moments.mean), figures["sd"] or 0, column=column, group=group)
            )
    return variables
