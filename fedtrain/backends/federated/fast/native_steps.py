"""Calls `dense_sgd` for a block. It needs no model and no user's code, so a worker can do it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedtrain.backends.federated.fast import dense_sgd, packing
from fedtrain.backends.federated.messages import Block, Broadcast, Totals
from fedtrain.bridge import Arrays
from fedtrain.bridge.chains import DenseLayer
from fedtrain.data.schema import Schema


@dataclasses.dataclass(frozen=True)
class NativeSettings:
    """All that the steps need of a run beside its schema, as values that JSON can hold.

    Attributes:
      chain: the fields of each `DenseLayer`.
      shapes: the shape of each weight.
      flips_labels: whether that is what a faulty client does.
    """

    chain: Sequence[tuple[int, int | None, str]]
    shapes: Sequence[Sequence[int]]
    class_weights: Sequence[float]
    has_row_weights: bool
    stability_guard: bool
    clip_norm: float
    weight_decay: float
    proximal: bool
    flips_labels: bool


class Trained(NamedTuple):
    """A block after its steps. All but `update` have an entry for each client.

    Attributes:
      update: the weighted sum of the finite updates.
      weights: the clients' own weights, if those were asked for.
    """

    update: Arrays
    weights: Arrays
    losses: np.ndarray
    examples: np.ndarray
    is_finite: np.ndarray

    def totals(self, block: Block) -> Totals:
        """Returns the block's sums, where each client reports its plain update."""
        weight, loss, examples = (
            values[self.is_finite].sum()
            for values in (block.client_weights, self.losses, self.examples)
        )
        diverged = np.float32(len(self.is_finite) - np.count_nonzero(self.is_finite))
        return Totals(self.update, (), weight, weight, loss, examples, diverged)


class NativeSteps:
    def __init__(self, settings: NativeSettings, schema: Schema) -> None:
        self.settings = settings
        chain = [DenseLayer(*layer) for layer in settings.chain]
        self.layout = packing.WeightLayout(chain, [tuple(shape) for shape in settings.shapes])
        self._rows = packing.RowLayout(schema)
        self._rule = dense_sgd.Rule(
            dense_sgd.TASKS.index(schema.task.name),
            np.array(settings.class_weights, np.float32),
            settings.has_row_weights,
            np.float32(0),
            settings.stability_guard,
            np.float32(settings.clip_norm),
            np.float32(settings.weight_decay),
        )

    def totals(self, broadcast: Broadcast, block: Block) -> Totals:
        """Trains clients that have nothing of their own, and whose updates are only summed."""
        shape = (len(block.clients), len(broadcast.weights))
        slopes = np.full(shape, broadcast.mu * self.settings.proximal)
        return self.train(block, self.layout.packed(broadcast.weights, 1), slopes).totals(block)

    def train(
        self,
        block: Block,
        starts: np.ndarray,
        slopes: np.ndarray,
        offsets: np.ndarray | None = None,
        keeps_each: bool = False,
    ) -> Trained:
        """Takes all the steps of a block.

        Args:
          starts: the packed weights from which each client starts, or one row for all.
          slopes: for each client and weight, the factor of (weight - start) in the gradient.
          offsets: the packed values that are added to each client's gradients.
          keeps_each: whether each client's weights are needed.
        """
        layout, count = self.layout, len(block.clients)
        clients = dense_sgd.Clients(
            block.batches,
            block.batch_sizes,
            block.first_steps,
            block.client_weights,
            flips_labels=block.faulty & self.settings.flips_labels,
            starts=starts,
            slopes=layout.by_layer(slopes),
            offsets=np.zeros((0, layout.size), np.float32) if offsets is None else offsets,
            ends=np.empty((count * keeps_each, layout.size), np.float32),
        )
        rule = self._rule._replace(rate=np.float32(block.learning_rate))
        workspace = layout.workspace(count, block.batches.shape[1], clips=bool(rule.clip_norm))
        dense_sgd.train(self._rows.rows(block.x, block.y), layout.layers, rule, clients, workspace)
        return Trained(
            tuple(part[0] for part in layout.unpacked(workspace.total[None])),
            layout.unpacked(clients.ends) if keeps_each else (),
            workspace.losses,
            workspace.examples,
            workspace.is_finite,
        )
