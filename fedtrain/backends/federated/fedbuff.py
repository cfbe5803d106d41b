"""FedBuff (Nguyen et al., "Federated Learning with Buffered Asynchronous Aggregation", 2022).

A fixed number of clients train at once, each from the weights that the server had when it began.
After every B reports the server takes a step, which is a round:

    update = (sum of weight_i * update_i / sqrt(1 + staleness_i)) / (sum of weight_i)

A client's staleness is the number of steps that the server took while it trained.
"""

from __future__ import annotations

import dataclasses
import heapq
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedtrain.backends.federated.messages import Broadcast, Totals
from fedtrain.backends.federated.plans import Planner, Round
from fedtrain.backends.federated.variables import Variables
from fedtrain.system import seeds


def discounted(
    totals: Totals, staleness: int, then: Broadcast, now: Broadcast, variables: Variables
) -> Totals:
    """Weighs down the summed update of clients that began from `then`."""
    count, statistics = len(variables.shared), variables.statistics
    # BatchNorm's statistics move towards the clients' own. To add an old change to today's variance
    # could make that negative.
    parts = zip(totals.update[count:], statistics.of(then.weights), statistics.of(now.weights))
    moves = (change + totals.weight * (old - new) for change, old, new in parts)
    factor = np.float32(1 / math.sqrt(1 + staleness))
    return totals._replace(update=tuple(factor * u for u in (*totals.update[:count], *moves)))


class _Job(NamedTuple):
    """A client in training, which got its weights after round `version`."""

    end: float
    client: int
    version: int


class _Step(NamedTuple):
    """One step of the server, with the jobs that it takes in and the number that were started."""

    number: int
    jobs: list[_Job]
    started: int
    duration: float
    held_versions: frozenset[int]


class BufferedPlanner(Planner):
    """Plans asynchronous rounds. Who reports when follows from the seed, so a resume replays it."""

    _timeline: Iterator[_Step] | None = None
    _planned = 0

    def plan(self, number: int) -> Round:
        if self._timeline is None or number <= self._planned:
            self._timeline = self._server_steps()
        step = next(step for step in self._timeline if step.number == number)
        self._planned = number
        work = [
            dataclasses.replace(
                self.work(number, job.client, False), staleness=number - 1 - job.version
            )
            for job in sorted(step.jobs, key=lambda job: job.client)
        ]
        return Round(
            number, self.rate(number), work, step.started, 0, step.duration, step.held_versions
        )

    def _server_steps(self) -> Iterator[_Step]:
        """Yields the server's steps without end.

        When a client reports, an idle one takes its place at once. The one that has reported is
        idle again after the server's next step, so that no step has it twice.
        """
        settings, rng = self.settings, seeds.generator(self.settings.seed, seeds.COHORT)
        idle, running, now, version = list(range(len(self.sizes))), list[_Job](), 0.0, 0
        while True:
            began, started, buffer = now, 0, list[_Job]()
            while len(buffer) < (settings.buffer_size or 0):
                while idle and len(running) < settings.clients_per_round:
                    drawn = rng.integers(len(idle))
                    idle[drawn], idle[-1] = idle[-1], idle[drawn]
                    client, started = idle.pop(), started + 1
                    time = self.time_for(client, self.steps_of(version, client, False)[0])
                    heapq.heappush(running, _Job(now + time, client, version))
                buffer.append(heapq.heappop(running))
                now = buffer[-1].end
            idle += [job.client for job in buffer]
            version += 1
            held = frozenset(job.version for job in running)
            yield _Step(version, buffer, started, now - began, held)
