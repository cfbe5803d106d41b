"""Adds up the clients' flow of participants: the rows that were read, and those left out."""

from __future__ import annotations

import dataclasses
from typing import Annotated

import numpy as np

from fedtrain.answers import Counts
from fedtrain.data.flow import REASONS, Flow
from fedtrain.federation.base import Federation, Party, Question
from fedtrain.federation.client import Client
from fedtrain.federation.groups import Groups


@dataclasses.dataclass(frozen=True)
class FlowCounts:
    """The rows that were read, and for each of the `REASONS` the rows and subjects left out."""

    read: Annotated[np.ndarray, Counts()]
    rows: Annotated[np.ndarray, Counts()]
    subjects: Annotated[np.ndarray, Counts()]


@dataclasses.dataclass(frozen=True)
class CountFlow(Question[FlowCounts]):
    groups: Groups
    purpose = "to count the rows that it has left out"
    part = "test"  # A site that is only tested has read rows too.

    def empty(self, party: Party) -> FlowCounts:
        return FlowCounts(np.array(0), np.zeros(len(REASONS), int), np.zeros(len(REASONS), int))

    def answer(self, client: Client) -> FlowCounts:
        examples, test = client.rows.examples, client.rows.test_examples
        flow = examples.flow or Flow(len(examples))
        flow += Flow(0) if test is examples else test.flow or Flow(len(test))
        if not self.groups.keeps_rest:
            is_left_out = self.groups.numbers(client) < 0
            flow = flow.without("no_group", is_left_out.sum(), client.count_subjects(is_left_out))
        rows, subjects = ([each.get(r, 0) for r in REASONS] for each in (flow.rows, flow.subjects))
        return FlowCounts(np.array(flow.read), np.array(rows), np.array(subjects))


def count(federation: Federation, groups: Groups | None = None) -> dict[str, object]:
    """Returns the rows `read`, those left `after_query`, and those `left_out` by reason.

    A count of too few subjects is None. The first two are then `rounded_to` multiples of k, since
    the rows in each part are known exactly.
    """
    total, k = federation.ask(CountFlow(groups or Groups())), federation.min_count
    rows = {reason: int(n) for reason, n in zip(REASONS, total.rows) if n}
    small = {reason for reason, n in zip(REASONS, total.subjects) if reason in rows and n < k}
    read, unit = int(total.read), k if small else 1
    after_query = unit * round((read - rows["query"]) / unit) if "query" in rows else None
    return {
        "read": unit * round(read / unit),
        "after_query": after_query,
        "left_out": {r: None if r in small else n for r, n in rows.items() if r != "query"},
        "rounded_to": unit,
    }
