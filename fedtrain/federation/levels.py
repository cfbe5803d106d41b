"""Agrees on the levels that an exact fit has terms for. Rows of any other level are left out."""

from __future__ import annotations

import dataclasses
from typing import Annotated

from fedtrain.answers import Values
from fedtrain.federation.base import Party, Question
from fedtrain.federation.client import Client
from fedtrain.federation.statistics import MOST_CATEGORIES, SubjectsByValue


@dataclasses.dataclass(frozen=True)
class Levels:
    """The subjects with each value of each category, and under "" those with none."""

    values: Annotated[SubjectsByValue, Values(most=MOST_CATEGORIES)]
    missing: Annotated[SubjectsByValue, Values()]

    def of(self, column: str) -> set[str]:
        return {*self.values.get(column, ()), *self.missing.get(column, ())}


@dataclasses.dataclass(frozen=True)
class NameLevels(Question[Levels]):
    columns: tuple[str, ...]
    purpose = "to name the levels of its categories"

    def empty(self, party: Party) -> Levels:
        return Levels({}, {})

    def answer(self, client: Client) -> Levels:
        found = self.empty(client)
        for name in () if client.is_held_out else self.columns:
            found.values[name] = client.subjects_by_value(client.values(name)).to_dict()
            found.missing[name] = {"": found.values[name].pop("", 0)}
        return found
