"""The flow of participants: how many rows were read, and why some of them were left out."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Mapping
from typing import Literal

Reason = Literal[
    "query", "no_time", "no_label", "rare_label", "zero_weight", "missing_feature", "rare_level",
    "no_group",
]  # fmt: skip
REASONS: tuple[Reason, ...] = typing.get_args(Reason)


@dataclasses.dataclass(frozen=True)
class Flow:
    """The rows of a file, apart from empty lines.

    Attributes:
      rows: those that were left out, by reason. A --query that adds rows has a negative number.
      subjects: how many subjects those rows were about.
    """

    read: int
    rows: Mapping[Reason, int] = dataclasses.field(default_factory=dict)
    subjects: Mapping[Reason, int] = dataclasses.field(default_factory=dict)

    def without(self, reason: Reason, rows: int, subjects: int) -> Flow:
        return self + Flow(0, {reason: rows}, {reason: subjects})

    def __add__(self, other: Flow) -> Flow:
        def added(ours: Mapping[Reason, int], theirs: Mapping[Reason, int]) -> dict[Reason, int]:
            return {key: ours.get(key, 0) + theirs.get(key, 0) for key in {*ours, *theirs}}

        rows, subjects = added(self.rows, other.rows), added(self.subjects, other.subjects)
        return Flow(self.read + other.read, rows, subjects)
