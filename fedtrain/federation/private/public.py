"""What a real site tells without noise under privacy per row: its columns' kinds, and its sizes."""

from __future__ import annotations

import dataclasses
from typing import Annotated

from fedtrain.answers import Public
from fedtrain.data import labels, loading
from fedtrain.data.examples import Examples
from fedtrain.data.reading import ColumnFormat
from fedtrain.data.rows import PARTS
from fedtrain.federation.base import Party, Question
from fedtrain.federation.client import Client
from fedtrain.federation.column_types import ColumnTypes, OwnColumn, OwnTypes
from fedtrain.federation.part_sizes import OwnSizes


@dataclasses.dataclass(frozen=True)
class PublicTypes:
    types: Annotated[OwnTypes, Public()]


@dataclasses.dataclass(frozen=True)
class AskKinds(Question[PublicTypes]):
    """Like `ColumnTypes`, but a site names no class and counts no cells."""

    kind = ColumnTypes.kind
    purpose = "to say which columns it has"

    def empty(self, party: Party) -> PublicTypes:
        return PublicTypes(ColumnTypes().empty(party))

    def answer(self, client: Client) -> PublicTypes:
        own = ColumnTypes().answer(client)
        columns = {
            name: OwnColumn(_kind_of(column.format), True, "", column.is_declared)
            for name, column in own.columns.items()
        }
        own = dataclasses.replace(own, columns=columns, labels={}, has_common_labels=False)
        if client.reading.has_labels:
            typed = loading.for_training(client.source, client.reading)
            own = _with_kind_of_label(own, *labels.with_typed_labels(typed, client.reading))
        return PublicTypes(own)


def _kind_of(known: ColumnFormat) -> ColumnFormat:
    return ColumnFormat(known.kind, unit=known.unit, is_duration=known.is_duration)


def _with_kind_of_label(own: OwnTypes, typed: Examples, task: str) -> OwnTypes:
    width = typed.labels.shape[1] if typed.labels.ndim > 1 else 0
    return dataclasses.replace(own, task=task, label_width=width, has_numeric_labels=bool(width))


@dataclasses.dataclass(frozen=True)
class PublicSizes:
    rows: Annotated[dict[str, int], Public()]
    has_test_set: Annotated[bool, Public()] = False

    @property
    def sizes(self) -> OwnSizes:
        return OwnSizes(dict(self.rows), {}, {}, self.has_test_set)


@dataclasses.dataclass(frozen=True)
class AskSizes(Question[PublicSizes]):
    purpose = "to split its rows"

    def empty(self, party: Party) -> PublicSizes:
        return PublicSizes({})

    def answer(self, client: Client) -> PublicSizes:
        rows = client.rows
        sizes: dict[str, int] = {part: len(rows.part(part)[1]) for part in PARTS}
        sizes["train"] *= not client.is_held_out
        return PublicSizes(sizes, rows.test_examples is not rows.examples)
