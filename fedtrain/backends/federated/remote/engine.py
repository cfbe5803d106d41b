"""The `sites` engine: it asks the federation for the total of a round, and for each validation."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import zipfile

import numpy as np

from fedtrain.backends.federated.engines.base import RoundResult
from fedtrain.backends.federated.engines.compiled import runner_for
from fedtrain.backends.federated.exchange import Exchange
from fedtrain.backends.federated.learner import Learner
from fedtrain.backends.federated.messages import BlockResult, Broadcast, Outcome, Totals
from fedtrain.backends.federated.plans import Round
from fedtrain.backends.federated.remote.questions import (
    RoundSums,
    SharedWeights,
    TrainRound,
    UpdateRules,
)
from fedtrain.backends.federated.server import ServerState
from fedtrain.errors import RunError
from fedtrain.federation import client_results
from fedtrain.federation.base import Collected, Federation
from fedtrain.federation.evaluation import Evaluation
from fedtrain.runs.callbacks import Record
from fedtrain.runs.checkpoints import Checkpoint
from fedtrain.runs.client_states import ClientStates
from fedtrain.runs.directory import RunDirectory

log = logging.getLogger(__name__)

_MOST_EMPTY_ROUNDS = 10
_COARSE_WEIGHT = 1e-4  # Below this many units, masking rounds a mean by more than 1e-5.


def state_rounds(states: ClientStates, population: int) -> tuple[int, ...]:
    """Returns the round after which each site's state stands, or 0 if it is still at its first."""
    stored = states.read(np.arange(population))
    return tuple(stored[0].tolist()) if stored else (0,) * population


def shared_weights(
    learner: Learner, number: int, broadcast: Broadcast, states: ClientStates
) -> SharedWeights:
    """Returns the model after a round, as the sites get it for a validation or the test."""
    rounds = state_rounds(states, learner.population)
    if not learner.has_personal_models:
        return SharedWeights(number, broadcast.weights, rounds)
    return SharedWeights(
        number, broadcast.weights, rounds, True, float(broadcast.mu), broadcast.shared
    )


class RemoteEngine:
    """Runs each round by asking the sites. It is also the `Observer` that validates them."""

    def __init__(self, learner: Learner, federation: Federation, run: RunDirectory) -> None:
        self._learner, self._federation, self._run = learner, federation, run
        self._names, self._empty_rounds = federation.training_clients, 0
        self._figures: Record = {}
        server, blocks, setup = learner.server, learner.blocks, learner.setup
        self._specs = (*blocks.totals_spec.update, *blocks.totals_spec.extra)
        self._sizes = sizes = [spec.shape.num_elements() for spec in self._specs]
        # An algorithm's `report` may enlarge the clipped update, except under differential privacy.
        stays_clipped = (
            setup.settings.protects_clients or "report" not in setup.properties.overridden
        )
        self._rules = UpdateRules(
            sum(sizes),
            sum(sizes[: len(setup.variables.shared)]),
            setup.settings.update_clip_norm * stays_clipped,
            None if setup.properties.reports_weight else tuple(learner.planner.weights.tolist()),
            float(learner.planner.weights.max()),
            learner.aggregator is not None,
            len(setup.properties.logs),
        )
        runner = runner_for(blocks, lanes=1)
        self._update = runner.compile(server.update, server.state_spec, blocks.totals_spec)

    def initial_state(self) -> ServerState:
        return self._learner.server.initial_state

    def warm_up(self, state: ServerState, exchange: Exchange) -> None:
        """Does nothing, because a site answers only what the study needs."""

    def close(self) -> None:
        """Does nothing, because the federation is still needed for the test and the final model."""

    def train_round(self, state: ServerState, exchange: Exchange) -> RoundResult:
        plan = exchange.plan
        question = TrainRound(
            plan.number,
            plan.learning_rate,
            float(state.mu),
            tuple(state.weights),
            tuple(state.shared),
            tuple(work.client for work in plan.work if work.straggles),
            state_rounds(exchange.new_states, len(self._names)),
            self._kept_rounds(),
            self._rules,
        )
        found = self._collect(question, plan)
        sums = found.total or question.empty(self._federation)
        diverged = [client for client, fault in found.faults.items() if fault == "diverged"]
        self._account_for(found, question, plan, len(diverged))
        took_part = [work for work in plan.work if work.client in (*found.counted, *diverged)]
        exchange.plan = dataclasses.replace(plan, work=took_part)
        totals = self._totals(sums, list(found.counted), len(diverged))
        for work in (work for work in took_part if work.client in found.counted):
            outcome = self._outcome(found.answers.get(work.client), plan.number)
            exchange.receive([work], BlockResult(totals, outcome))
        if self._learner.privacy:
            self._learner.privacy.spend()
        state, metrics = self._update(state, exchange.aggregated(totals))
        return state, {name: float(value) for name, value in metrics.items()}

    def _collect(self, question: TrainRound, plan: Round) -> Collected[RoundSums]:
        return self._federation.collect(question, [work.client for work in plan.work])

    def figures_of(self, plan: Round, stated_bytes: int | None) -> Record:
        """Returns the round's figures, whose `bytes_up` is what the sites have really sent."""
        stated = {} if stated_bytes is None else {"stated_bytes_up": stated_bytes}
        return self._figures | {"train": self._figures["train"] | stated}

    def validation_of(self, number: int, broadcast: Broadcast, states: ClientStates) -> Record:
        federation, record, task = self._federation, {}, self._federation.schema.task
        model = shared_weights(self._learner, number, broadcast, states)
        evaluation = Evaluation(federation, model)
        if federation.study.rows["validation"]:
            own = client_results.own_metrics_by_site(federation, model, task)
            record["validation"] = evaluation.metrics("validation", task) | own
        if federation.config.track_global_loss:
            record["global"] = {"loss": evaluation.training_loss()}
        return record

    def _kept_rounds(self) -> tuple[tuple[int, ...], ...]:
        """Returns for each site the rounds whose states some checkpoint refers to."""
        learner, kept = self._learner, [(0,) * len(self._names)]
        # The best model refers to the sites' states only if each site has a model of its own.
        pattern = "*.npz" if learner.has_personal_models else "step-*.npz"
        for path in self._run.checkpoints.glob(pattern) if learner.clients_keep_states else ():
            with contextlib.closing(learner.client_states()) as states:
                with contextlib.suppress(zipfile.BadZipFile):  # Nothing can resume from that one.
                    Checkpoint(0, {}, path).load_client_states(states)
                kept.append(state_rounds(states, len(self._names)))
        return tuple(zip(*kept, strict=True))

    def _account_for(
        self, found: Collected[RoundSums], question: TrainRound, plan: Round, diverged: int
    ) -> None:
        """Notes what the round's record says, and ends a run that no longer trains."""
        planned, sums = [work.client for work in plan.work], found.total
        train: Record = {"bytes_down": found.bytes_down, "bytes_up": found.bytes_up}
        if sums and self._learner.setup.settings.stability_guard:
            factor = sums.guard_factors / sums.examples
            train |= {"guard_factor": factor, "learning_rate": factor * plan.learning_rate}
        sites = {
            "reported": [self._names[site] for site in planned if site in found.counted],
            "left_out": [self._names[site] for site in planned if site not in found.counted],
        }
        self._figures = {"train": train, "sites": sites}
        if sums and self._federation.is_masked and sums.weight < _COARSE_WEIGHT * question.unit:
            log.warning(
                "The weights that --algorithm reported in round %d are so small that masking has "
                "rounded the update noticeably; scale them up.",
                plan.number,
            )
        if sums:
            self._empty_rounds = 0
        # The loop has its own message for a run in which everyone diverges.
        if sums or diverged == len(planned):
            return
        log.warning("Round %d has too few usable updates, and trains nothing.", plan.number)
        self._empty_rounds += (
            bool(found.faults) or not self._learner.privacy
        )  # Its sample may be small.
        if self._empty_rounds >= min(_MOST_EMPTY_ROUNDS, self._federation.config.rounds):
            raise RunError(
                f"{self._empty_rounds} round(s) in a row had too few usable updates, for the "
                "reasons above; --min_sites lets a round go without some. The last good "
                "checkpoint is kept."
            )

    def _totals(self, sums: RoundSums, counted: list[int], diverged: int) -> Totals:
        flat = np.split(sums.values, np.cumsum(self._sizes)[:-1])
        parts = tuple(
            each.reshape(spec.shape) for each, spec in zip(flat, self._specs, strict=True)
        )
        count, sampled = len(self._learner.blocks.totals_spec.update), self._learner.planner.weights
        scalars = (sums.weight, math.fsum(sampled[counted]), sums.loss, sums.examples, diverged)
        logs = () if sums.logs is None else tuple(np.split(sums.logs, 2))
        return Totals._make((parts[:count], parts[count:], *map(np.float32, scalars), logs))

    def _outcome(self, own: RoundSums | None, number: int) -> Outcome:
        """Returns a site's own update for an aggregator, and the round of its new state."""
        weight, update = np.float32(own.weight if own else 0), list[np.ndarray]()
        if own and weight:
            size = sum(self._sizes[: len(self._learner.blocks.totals_spec.update)])
            update = [own.values[None, :size] / weight]
        kept = (np.array([number], np.int32),) * self._learner.clients_keep_states
        return Outcome(np.array([True]), np.array([weight]), tuple(update), kept)
