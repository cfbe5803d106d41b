"""Which of a model's variables the clients share, and which each client keeps for itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import TypeVar

from fedtrain.bridge.network import Network

_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True)
class Subset:
    """Some of a `Network`'s weights, by their indices."""

    indices: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.indices)

    def of(self, weights: Sequence[_Item]) -> tuple[_Item, ...]:
        return tuple(weights[index] for index in self.indices)

    def replaced(self, weights: Sequence[_Item], values: Sequence[_Item]) -> tuple[_Item, ...]:
        """Returns `weights`, with `values` at this subset's indices."""
        by_index = dict(zip(self.indices, values, strict=True))
        return tuple(by_index.get(index, weight) for index, weight in enumerate(weights))


@dataclasses.dataclass(frozen=True)
class Variables:
    """Divides a model's variables into three groups.

    Attributes:
      shared: the trainable variables that an algorithm sees.
      statistics: the shared variables that no optimiser trains, such as BatchNorm's averages.
      local: the variables of --local_layers, trainable or not.
    """

    shared: Subset
    statistics: Subset
    local: Subset

    @classmethod
    def of(cls, network: Network, local: Collection[int]) -> Variables:
        trainable = range(network.num_trainable)
        others = range(network.num_trainable, len(network.variables))
        return cls(
            Subset(tuple(index for index in trainable if index not in local)),
            Subset(tuple(index for index in others if index not in local)),
            Subset(tuple(sorted(local))),
        )
