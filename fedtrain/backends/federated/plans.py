"""Everything random about a round, decided in NumPy from (seed, round, client) alone."""

from __future__ import annotations

import dataclasses
import heapq
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fedtrain.algorithms import schedules
from fedtrain.config import Config
from fedtrain.data.clients import Clients
from fedtrain.system import seeds


@dataclasses.dataclass(frozen=True)
class Work:
    """What one client does in one round."""

    client: int
    rows: np.ndarray  # of the data set
    batches: np.ndarray  # (steps, batch size) positions in `rows`; a short batch repeats its last
    sizes: np.ndarray  # (steps,) the real examples in each batch
    weight: float  # in the server's mean


@dataclasses.dataclass(frozen=True)
class Round:
    number: int  # from 1
    learning_rate: float
    work: list[Work]  # without the stragglers that are dropped
    sampled: int
    stragglers: int


class Block(NamedTuple):
    """Several clients' work as tensors. One call trains them in turn and sums their updates."""

    x: Any  # the clients' examples, end to end
    y: Any
    batches: Any  # (steps, batch size) positions in x, for all the clients end to end
    sizes: Any  # (steps,)
    starts: Any  # (clients + 1,) each client's first step
    clients: Any  # (clients,) their numbers, which key the dropout masks
    weights: Any  # (clients,)
    faulty: Any  # (clients,) booleans
    round: Any
    learning_rate: Any


class Planner:
    def __init__(self, config: Config, clients: Clients) -> None:
        self._config = config
        self._clients = clients
        self._streams = seeds.ClientStreams(config.seed)
        order = seeds.generator(config.seed, seeds.FAULTS).permutation(len(clients))
        self.faulty = order < round(config.faulty_clients * len(clients))
        # None stands for full batches, whose size differs from client to client.
        self.batch_size = min(config.batch_size, int(clients.sizes.max())) or None
        size = int(np.median(clients.sizes))
        per_epoch = -(-size // (self.batch_size or size))
        self.typical_steps = config.local_steps or config.local_epochs * per_epoch

    def plan(self, number: int) -> Round:
        config, population = self._config, len(self._clients)
        rng = seeds.generator(config.seed, seeds.COHORT, number)
        size = config.clients_per_round
        late = round(config.stragglers * size)
        if config.private:  # each client joins, and straggles, independently of the others
            size = int(rng.binomial(population, size / population))
            late = int(rng.binomial(size, config.stragglers))
        cohort = rng.choice(population, size, replace=False).tolist()
        stragglers = set(cohort[:late])  # the order is random
        work = [
            self._work(number, client, client in stragglers)
            for client in sorted(cohort)
            if config.straggler_policy == "keep" or client not in stragglers
        ]
        return Round(number, float(schedules.learning_rate(config, number - 1)), work, size, late)

    def everyone(self, clients: Sequence[int]) -> Round:
        """Full work for each of `clients`, as a round 0 that training does not have."""
        work = [self._work(0, client, False) for client in clients]
        return Round(0, self._config.learning_rate, work, len(work), 0)

    def _work(self, number: int, client: int, straggles: bool) -> Work:
        config, rows = self._config, self._clients[client]
        rng = self._streams.at(number, client)
        weight = len(rows) if config.weighting == "examples" else 1
        batch = self.batch_size or len(rows)
        per_epoch = -(-len(rows) // batch)
        steps = config.local_steps or config.local_epochs * per_epoch
        if straggles and config.local_epochs > 1:
            steps = int(rng.integers(1, config.local_epochs)) * per_epoch
        elif straggles and steps > 1:
            steps = int(rng.integers(1, steps))
        if steps < per_epoch:  # the rest of its examples need not travel
            used = steps * batch
            rows = rng.choice(rows, used, replace=False) if config.shuffle else rows[:used]
            per_epoch = steps

        count, epochs = len(rows), -(-steps // per_epoch)
        order = np.empty((epochs, per_epoch * batch), np.int32)
        order[:, :count] = np.arange(count)
        if config.shuffle:
            rng.permuted(order[:, :count], axis=1, out=order[:, :count])
        order[:, count:] = order[:, count - 1 : count]
        sizes = np.full(steps, batch, np.int32)
        sizes[per_epoch - 1 :: per_epoch] = count - (per_epoch - 1) * batch
        return Work(client, rows, order.reshape(-1, batch)[:steps], sizes, weight)

    def block(self, plan: Round, work: Sequence[Work]) -> tuple[Block, np.ndarray]:
        """A block without examples, and the rows that belong there. `work` may be empty."""
        starts = np.cumsum([0, *(len(each.sizes) for each in work)], dtype=np.int32)
        width = self.batch_size or max([1, *(len(each.rows) for each in work)])
        batches, offset = np.zeros((starts[-1], width), np.int32), 0
        for each, start in zip(work, starts.tolist(), strict=False):
            steps, batch = each.batches.shape
            np.add(each.batches, offset, out=batches[start : start + steps, :batch])
            offset += len(each.rows)
        nothing = np.zeros(0, np.int32)
        rows = np.concatenate([nothing, *(each.rows for each in work)])
        clients = np.array([each.client for each in work], np.int32)
        block = Block(
            x=(),
            y=(),
            batches=batches,
            sizes=np.concatenate([nothing, *(each.sizes for each in work)]),
            starts=starts,
            clients=clients,
            weights=np.array([each.weight for each in work], np.float32),
            faulty=self.faulty[clients],
            round=np.int32(plan.number),
            learning_rate=np.float32(plan.learning_rate),
        )
        return block, rows


def deal(work: Sequence[Work], lanes: int) -> list[list[Work]]:
    """Shares the work among at most `lanes` lists: longest first, each to the least loaded."""
    dealt: list[list[Work]] = [[] for _ in range(max(1, min(lanes, len(work))))]
    loads = [(0, lane) for lane in range(len(dealt))]
    for each in sorted(work, key=lambda each: -each.batches.size):
        load, lane = loads[0]
        dealt[lane].append(each)
        heapq.heapreplace(loads, (load + each.batches.size, lane))
    return dealt


def in_parts(work: Sequence[Work], x: np.ndarray, most_bytes: int = 2**24) -> list[list[Work]]:
    """Cuts a list of work so that each part's examples are a bounded copy."""
    most_rows = most_bytes // (math.prod(x.shape[1:]) * x.itemsize)
    parts: list[list[Work]] = [[]]
    rows = 0
    for each in work:
        if parts[-1] and rows + len(each.rows) > most_rows:
            parts.append([])
            rows = 0
        parts[-1].append(each)
        rows += len(each.rows)
    return parts
