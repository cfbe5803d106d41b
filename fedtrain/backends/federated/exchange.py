"""Packs a round's work into blocks for an engine, and takes their results back."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fedtrain.backends.federated import fedbuff, plans
from fedtrain.backends.federated.learner import Learner
from fedtrain.backends.federated.messages import Block, BlockResult, Broadcast, Totals
from fedtrain.bridge import Arrays
from fedtrain.runs.client_states import ClientStates

_NO_ROWS = np.zeros(0, np.int32)
_MOST_BYTES_PER_BLOCK = 2**24


class Exchange:
    """Gives each block its clients' states, stores their new ones, and runs the aggregator.

    Several threads may pack and receive blocks at once.
    """

    def __init__(
        self,
        learner: Learner,
        plan: plans.Round,
        states: ClientStates,
        versions: Mapping[int, Broadcast] | None = None,
    ) -> None:
        """`versions` has what the server sent after each round, as far as stale work needs it."""
        self.plan, self._versions = plan, versions or {}
        self.new_states = states.successor()
        self._learner = learner
        self._states = states
        # Each entry has a client's number, its flat update and its weight.
        self._updates: list[tuple[int, np.ndarray, float]] = []

    def in_parts(
        self, work: Sequence[plans.Work], with_examples: bool = True
    ) -> list[list[plans.Work]]:
        """Cuts work into blocks whose examples and clients' states take bounded memory.

        The clients of one block all have the same staleness.
        """
        learner, blocks = self._learner, self._learner.blocks
        row_bytes = math.prod(learner.schema.stored_shape) * learner.data.x.itemsize
        if blocks.reads_in_place or not with_examples:
            row_bytes = 8
        parts: list[list[plans.Work]] = [[]]
        total = 0
        for each in sorted(work, key=lambda each: each.staleness):
            size = len(each.batches.rows) * row_bytes + blocks.bytes_per_client
            if parts[-1] and (
                total + size > _MOST_BYTES_PER_BLOCK or each.staleness != _staleness(parts[-1])
            ):
                parts.append([])
                total = 0
            parts[-1].append(each)
            total += size
        return parts

    def sent_to(self, work: Sequence[plans.Work], latest: Broadcast) -> Broadcast:
        """Returns the broadcast from which the clients of a block began."""
        staleness = _staleness(work)
        return self._versions[self.plan.number - 1 - staleness] if staleness else latest

    def block(self, work: Sequence[plans.Work]) -> Block:
        """Packs `work`, which may be empty, with the examples that it needs."""
        learner = self._learner
        if learner.blocks.reads_in_place:
            data = learner.data
            return self.block_of_row_numbers(work)._replace(x=data.x, y=data.targets)
        rows = [_NO_ROWS, *(each.batches.rows for each in work)]
        offsets = np.cumsum([len(part) for part in rows]).tolist()
        block = self._without_examples(
            work, [each.batches.positions + offset for each, offset in zip(work, offsets)]
        )
        if learner.blocks.needs_all_rows:
            rows.append(block.all_rows)
            positions = offsets[-1] + np.arange(len(block.all_rows), dtype=np.int32)
            block = block._replace(all_rows=positions)
        x, y = learner.examples(np.concatenate(rows))
        return block._replace(x=x, y=y)

    def block_of_row_numbers(self, work: Sequence[plans.Work]) -> Block:
        """Packs `work` without examples, for a worker that holds the whole data set."""
        batches = [each.batches.rows.take(each.batches.positions) for each in work]
        return self._without_examples(work, batches)

    def _without_examples(self, work: Sequence[plans.Work], batches: list[np.ndarray]) -> Block:
        """Packs `work` with each client's `batches`. `all_rows` then indexes the data set."""
        learner, planner = self._learner, self._learner.planner
        width = planner.batch_size or max([1, *(each.shape[1] for each in batches)])
        if not planner.batch_size:
            batches = [np.pad(each, ((0, 0), (0, width - each.shape[1]))) for each in batches]
        clients = np.array([each.client for each in work], np.int32)
        all_rows: np.ndarray | tuple[()] = ()
        if learner.blocks.needs_all_rows:
            all_rows = np.concatenate([_NO_ROWS, *(learner.clients[c] for c in clients)])
        sizes = planner.sizes[clients].astype(np.int32) if learner.blocks.needs_sizes else ()
        rate = (
            planner.rate(self.plan.number - stale)
            if (stale := _staleness(work))
            else self.plan.learning_rate
        )
        return Block(
            x=(),
            y=(),
            batches=np.concatenate([_NO_ROWS.reshape(0, width), *batches], dtype=np.int32),
            batch_sizes=np.concatenate([_NO_ROWS, *(each.batches.sizes for each in work)]),
            first_steps=np.cumsum([0, *map(len, batches)], dtype=np.int32),
            clients=clients,
            client_weights=planner.weights[clients],
            faulty=planner.faulty[clients],
            round=np.int32(self.plan.number),
            learning_rate=np.float32(rate),
            client_sizes=sizes,
            all_rows=all_rows,
            kept=self._states.read(clients),
        )

    def receive(self, work: Sequence[plans.Work], result: BlockResult) -> Totals:
        """Keeps what is needed of each client of a block, and returns the block's sums."""
        if result.outcomes:
            is_finite, weights, updates, kept = result.outcomes
            clients = np.array([each.client for each in work], np.int32)
            if kept:  # A client that diverged stays as it was before the round.
                self.new_states.write(clients[is_finite], tuple(part[is_finite] for part in kept))
            for index in np.flatnonzero(is_finite & (weights > 0) & bool(updates)):
                flat = np.concatenate([part[index].ravel() for part in updates])
                self._updates.append((clients[index], flat, weights[index]))
        if not (staleness := _staleness(work)):
            return result.totals
        now, variables = self._versions[self.plan.number - 1], self._learner.setup.variables
        return fedbuff.discounted(result.totals, staleness, self.sent_to(work, now), now, variables)

    def noise(self) -> Arrays:
        """Returns this round's noise for each part of the summed update, or () without privacy."""
        privacy, update = self._learner.privacy, self._learner.blocks.totals_spec.update
        return privacy.noise(update, self.plan.number) if privacy else ()

    def aggregated(self, totals: Totals) -> Totals:
        """Returns the totals for the server, with privacy noise or an aggregator applied."""
        if noise := self.noise():
            return totals._replace(update=tuple(map(np.add, totals.update, noise)))
        aggregator = self._learner.aggregator
        if not aggregator or not self._updates:
            return totals
        _, updates, weights = zip(*sorted(self._updates, key=lambda entry: entry[0]), strict=True)
        # The server divides by the weight, as it does for a sum.
        row = aggregator(np.stack(updates), np.array(weights)) * totals.weight
        parts = np.split(row, np.cumsum([part.size for part in totals.update])[:-1])
        update = tuple(part.reshape(like.shape) for part, like in zip(parts, totals.update))
        return totals._replace(update=update)


def _staleness(work: Sequence[plans.Work]) -> int:
    return work[0].staleness if work else 0
