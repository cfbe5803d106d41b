"""The groups of --group_by, into which a description or an evaluation divides the rows."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterable
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd

from fedtrain.answers import Counts, Values
from fedtrain.data.rows import Part
from fedtrain.errors import UserError
from fedtrain.federation.base import Federation, Party, Question
from fedtrain.federation.client import Client
from fedtrain.federation.statistics import MOST_CATEGORIES, SubjectsByValue
from fedtrain.tasks.classification import class_keys

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Groups:
    """Each name is a group, and the rows that have none of them make a last one, the rest.

    Attributes:
      keeps_rest: false if the rest is so small that the total less the groups would give its rows
        away. They are then in no figure at all.
    """

    names: tuple[str, ...] = ()
    keeps_rest: bool = True

    @property
    def count(self) -> int:
        return len(self.names) + 1

    def numbers(self, client: Client, part: Part = "train") -> np.ndarray:
        """Returns the number of each row's group, or -1 for a row that is left out."""
        examples, rows = client.rows.part(part)
        if examples.groups is None or not self.names:
            return np.zeros(len(rows), int)
        found = pd.Index(self.names).get_indexer(examples.groups.categories)
        rest = len(self.names) if self.keeps_rest else -1
        return np.where(found < 0, rest, found)[examples.groups.codes[rows]]

    def rows_of(self, group: int | None, client: Client, part: Part = "train") -> np.ndarray:
        """Marks the rows of one group, or with None those of all."""
        numbers = self.numbers(client, part)
        return numbers >= 0 if group is None else numbers == group


@dataclasses.dataclass(frozen=True)
class GroupNames:
    names: Annotated[SubjectsByValue, Values(most=MOST_CATEGORIES)]


@dataclasses.dataclass(frozen=True)
class NameGroups(Question[GroupNames]):
    part: Part
    purpose = "to name its groups"

    def empty(self, party: Party) -> GroupNames:
        return GroupNames({})

    def answer(self, client: Client) -> GroupNames:
        examples, rows = client.rows.part(self.part)
        assert examples.groups is not None
        pairs = {"name": np.asarray(examples.groups[rows]), "subject": client.subjects(self.part)}
        counts = pd.DataFrame(pairs).drop_duplicates().name.value_counts()
        return GroupNames({str(client.config.group_by): counts.drop("", errors="ignore").to_dict()})


@dataclasses.dataclass(frozen=True)
class GroupSizes:
    subjects: Annotated[np.ndarray, Counts()]
    rows: Annotated[np.ndarray, Counts()]


@dataclasses.dataclass(frozen=True)
class CountGroups(Question[GroupSizes]):
    part: Part = "train"
    groups: Groups = Groups()
    purpose = "to count its rows"

    def empty(self, party: Party) -> GroupSizes:
        return GroupSizes(np.zeros(self.groups.count, int), np.zeros(self.groups.count, int))

    def answer(self, client: Client) -> GroupSizes:
        each = [self.groups.rows_of(n, client, self.part) for n in range(self.groups.count)]
        subjects = [client.count_subjects(rows, self.part) for rows in each]
        return GroupSizes(np.array(subjects), np.sum(each, axis=1))


class Found(NamedTuple):
    """The groups with their sizes. Where the rest is left out, its size is 0."""

    groups: Groups
    sizes: GroupSizes


def find(federation: Federation, part: Part) -> Found:
    """Asks for the groups of --group_by. Without that flag, all rows are the rest."""
    names: Iterable[str] = ()
    if column := federation.config.group_by:
        names = federation.ask(NameGroups(part)).names.get(column, ())
        if not names:
            raise UserError(
                f"--group_by names {column!r}, which has no value that enough rows share."
            )
    groups = Groups(in_order(names))
    sizes = federation.ask(CountGroups(part, groups))
    if column and 0 < sizes.subjects[-1] < federation.min_count:
        log.warning("A few rows are in no group of %r, and are left out of all figures.", column)
        groups = Groups(groups.names, keeps_rest=False)
        sizes.subjects[-1] = sizes.rows[-1] = 0
    return Found(groups, sizes)


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Sorts a category's values, as numbers if all are."""
    names = sorted(names)
    return tuple(name for _, name in sorted(zip(class_keys(names), names))) if names else ()
