"""Everything random about a round, decided in NumPy from (seed, round, client) alone.

Only the samples of a private run are not: they come from the run's secret key.
"""

from __future__ import annotations

import dataclasses
import heapq
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from fedtrain.algorithms.schedules import Schedule
from fedtrain.data.clients import Batches, Clients, draw_batches
from fedtrain.errors import UserError
from fedtrain.system import memory, seeds
from fedtrain.system.secret_draws import SecretDraws

_MOST_STEPS = 2**31 - 1

# An algorithm's own `sample`.
Sampler = Callable[[int, np.ndarray, int, np.random.Generator], list[int]]
# Gives the shuffled batches of several clients' epochs, for a batch size and a round's number.
EpochDrawer = Callable[["PlanSettings", Clients, int, int, list[int]], list[Batches]]


@dataclasses.dataclass(frozen=True)
class PlanSettings:
    seed: int
    clients_per_round: int
    protects_clients: bool
    local_epochs: int
    local_steps: int | None
    batch_size: int
    shuffle: bool
    weighting: str
    stragglers: float
    straggler_policy: str
    faulty_clients: float
    buffer_size: int | None
    speed_spread: float | None
    schedule: Schedule


@dataclasses.dataclass(frozen=True)
class Work:
    """What one client does in one round.

    Attributes:
      staleness: how many steps the server has taken since the client got its weights.
    """

    client: int
    batches: Batches
    straggles: bool = False
    staleness: int = 0


@dataclasses.dataclass(frozen=True)
class Round:
    """The plan of one round.

    Attributes:
      number: the round's number, from 1.
      work: the work of each client, apart from stragglers that are dropped.
      sampled: how many clients are sent the weights.
      duration: the simulated time that the round takes, if the run has a clock.
      held_versions: the rounds after which the clients that are still training got their weights.
    """

    number: int
    learning_rate: float
    work: list[Work]
    sampled: int
    stragglers: int
    duration: float | None = None
    held_versions: frozenset[int] = frozenset()

    def rehearsal(self, clients: int) -> Round:
        """Returns a round in which a few of the clients take only their first step."""

        def first_step(work: Work) -> Work:
            rows, positions, sizes = work.batches
            visited, places = np.unique(positions[:1], return_inverse=True)
            batches = Batches(rows[visited], places.reshape(positions[:1].shape), sizes[:1])
            return Work(work.client, batches)

        return dataclasses.replace(self, work=list(map(first_step, self.work[:clients])))


class Planner:
    """Draws each round's clients, stragglers and batches.

    Attributes:
      draw_epochs: a faster way to the batches that `work` draws for clients that take whole epochs.
    """

    draw_epochs: EpochDrawer | None = None

    def __init__(
        self,
        settings: PlanSettings,
        clients: Clients | np.ndarray,
        secret_draws: SecretDraws,
        sample: Sampler | None = None,
        mean_weights: ArrayLike = (),
    ) -> None:
        """`clients` is just an array of sizes at a coordinator, whose sites draw the batches.

        If the rows have weights, a client counts as its size times its one of `mean_weights`.
        """
        self.settings = settings
        self._clients = clients
        self._secret_draws = secret_draws
        self._sample = sample
        self._streams = seeds.ClientStreams(settings.seed)
        self.sizes = clients.sizes if isinstance(clients, Clients) else clients.copy()
        self.sizes.flags.writeable = False  # An algorithm's `sample` gets this array.
        by_size = settings.weighting == "examples"
        copies = self.sizes * mean_weights if np.size(mean_weights) else self.sizes
        self.weights = (copies if by_size else np.ones(len(clients))).astype(np.float32)
        order = seeds.generator(settings.seed, seeds.FAULTS).permutation(len(clients))
        self.faulty = order < round(settings.faulty_clients * len(clients))
        self._speeds: np.ndarray | None = None
        if settings.buffer_size or settings.speed_spread is not None:
            draws = seeds.generator(settings.seed, seeds.SPEEDS).normal(size=len(clients))
            self._speeds = np.exp((settings.speed_spread or 0) * draws)
        # None stands for full batches, whose size differs from client to client.
        self.batch_size = min(settings.batch_size or 0, int(self.sizes.max())) or None
        # A real site knows the other clients' numbers, but has none of their rows.
        self.typical_steps = self._steps(int(np.median(self.sizes[self.sizes > 0])))

    def plan(self, number: int) -> Round:
        cohort, late = self.cohort(number)
        reporting = self._reporting(cohort, late)
        drawn = self._drawn_at_once(
            number, [client for client, is_late in reporting if not is_late]
        )
        work = [
            Work(client, drawn[client]) if client in drawn else self.work(number, client, is_late)
            for client, is_late in reporting
        ]
        duration = None
        if self._speeds is not None:  # The round waits for the slowest client that reports.
            times = (self.time_for(each.client, len(each.batches.sizes)) for each in work)
            duration = max(times, default=0.0)
        return Round(number, self.rate(number), work, len(cohort), late, duration)

    def _drawn_at_once(self, number: int, cohort: list[int]) -> dict[int, Batches]:
        settings, clients = self.settings, self._clients
        in_epochs = settings.shuffle and not settings.local_steps and isinstance(clients, Clients)
        if not (self.draw_epochs and self.batch_size and in_epochs):
            return {}
        batches = self.draw_epochs(
            settings, cast(Clients, clients), self.batch_size, number, cohort
        )
        return dict(zip(cohort, batches, strict=True))

    def time_for(self, client: int, steps: int) -> float:
        """Returns the simulated time of some steps. At speed 1, each place in a batch takes 1."""
        assert self._speeds is not None
        return self._visits(int(self.sizes[client]), steps) / float(self._speeds[client])

    def rate(self, number: int) -> float:
        return float(self.settings.schedule.rate(number - 1))

    def _reporting(self, cohort: list[int], late: int) -> list[tuple[int, bool]]:
        """Returns the clients whose work counts, each with whether it straggles."""
        stragglers, keeps = set(cohort[:late]), self.settings.straggler_policy == "keep"
        return [(c, c in stragglers) for c in sorted(cohort) if keeps or c not in stragglers]

    def steps_in(self, number: int) -> dict[int, int]:
        """Returns the steps of each client that reports in a round, without drawing its batches."""
        reporting = self._reporting(*self.cohort(number))
        return {each[0]: self.steps_of(number, *each)[0] for each in reporting}

    def alone(self, number: int, client: int) -> Round:
        """Returns a round in which only this client trains."""
        return Round(number, self.rate(number), [self.work(number, client, False)], 1, 0)

    def cohort(self, number: int) -> tuple[list[int], int]:
        """Returns a round's clients, and how many of the first ones straggle."""
        settings, population = self.settings, len(self._clients)
        if settings.protects_clients:
            return self._private_cohort(number)
        rng = seeds.generator(settings.seed, seeds.COHORT, number)
        count = settings.clients_per_round
        if self._sample:
            cohort = rng.permutation(self._sample(number, self.sizes, count, rng)).tolist()
            return cohort, round(settings.stragglers * len(cohort))
        late = round(settings.stragglers * count)
        return rng.choice(population, count, replace=False).tolist(), late

    def _private_cohort(self, number: int) -> tuple[list[int], int]:
        """Draws a Poisson sample: each client joins, and straggles, independently of the others."""
        settings, population, draws = self.settings, len(self._clients), self._secret_draws
        chances = draws.uniform("sample", number, population)
        cohort = np.flatnonzero(chances < settings.clients_per_round / population)
        straggles = draws.uniform("stragglers", number, population)[cohort] < settings.stragglers
        return [*cohort[straggles].tolist(), *cohort[~straggles].tolist()], int(straggles.sum())

    def check_size(self, flag: str, local_epochs: int | None = None) -> None:
        """Refuses a round too large to plan. `local_epochs` overrides the run's own."""
        size = int(self.sizes.max())
        per_epoch = -(-size // (self.batch_size or size))
        steps = local_epochs * per_epoch if local_epochs else self._steps(size)
        if steps > _MOST_STEPS:
            raise UserError(
                f"The largest client would take {steps:,} steps in a round, and {_MOST_STEPS:,} "
                f"can be counted; lower {flag}."
            )
        # Each visit of an example is a position of 8 bytes in the plan, and of 4 in a block.
        needed = 12 * self._visits(size, steps)
        memory.check_fits(needed, f"The plan of {steps:,} steps", f"lower {flag}")

    def _visits(self, size: int, steps: int) -> int:
        return steps * (self.batch_size or size)

    def _steps(self, size: int) -> int:
        """Returns how many steps a client of this size takes, unless it straggles."""
        per_epoch = -(-size // (self.batch_size or size))
        return self.settings.local_steps or self.settings.local_epochs * per_epoch

    def work(self, number: int, client: int, straggles: bool) -> Work:
        if not isinstance(self._clients, Clients):
            return Work(client, Batches(*[np.zeros(0, np.int32)] * 3), straggles)
        steps, rng = self.steps_of(number, client, straggles)
        batches = self._batches(number, client, self._clients[client], steps, rng)
        return Work(client, batches, straggles)

    def steps_of(
        self, number: int, client: int, straggles: bool
    ) -> tuple[int, np.random.Generator]:
        """Returns a client's steps in a round, and the generator that then shuffles its rows."""
        rng, steps = self._streams.at(number, client), self._steps(int(self.sizes[client]))
        epochs = self.settings.local_epochs
        if straggles and epochs > 1:
            steps = int(rng.integers(1, epochs)) * (steps // epochs)
        elif straggles and steps > 1:
            steps = int(rng.integers(1, steps))
        return steps, rng

    def _batches(
        self, number: int, client: int, rows: np.ndarray, steps: int, rng: np.random.Generator
    ) -> Batches:
        batch_size = self.batch_size or len(rows)
        return draw_batches(rows, steps, batch_size, rng if self.settings.shuffle else None)


def balance(work: Sequence[Work], lanes: int) -> list[list[Work]]:
    """Shares the work among at most `lanes` lists: longest first, each to the least loaded."""
    assigned: list[list[Work]] = [[] for _ in range(max(1, min(lanes, len(work))))]
    loads = [(0, lane) for lane in range(len(assigned))]
    for each in sorted(work, key=lambda each: -each.batches.positions.size):
        load, lane = loads[0]
        assigned[lane].append(each)
        heapq.heapreplace(loads, (load + each.batches.positions.size, lane))
    return assigned
