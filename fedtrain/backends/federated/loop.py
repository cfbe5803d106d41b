"""The federated loop: plan a round, run it on an engine, and hand its record to the monitor."""

from __future__ import annotations

import dataclasses
import logging
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Protocol

from fedtrain.algorithms.checked import BYTES_UP
from fedtrain.backends.federated import stored
from fedtrain.backends.federated.diagnostics import Diagnostics, DiagnosticsSettings
from fedtrain.backends.federated.divergence import Divergence
from fedtrain.backends.federated.engines.base import Engine
from fedtrain.backends.federated.exchange import Exchange
from fedtrain.backends.federated.learner import Learner
from fedtrain.backends.federated.messages import Broadcast
from fedtrain.backends.federated.plans import Round
from fedtrain.backends.federated.server import ServerState
from fedtrain.errors import Interrupted, RunError, UserError
from fedtrain.runs.callbacks import Record
from fedtrain.runs.checkpoints import Checkpoints, check_shapes
from fedtrain.runs.client_states import ClientStates
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.monitor import Intervals, Monitor
from fedtrain.runs.recorder import Reporter
from fedtrain.system import kernels
from fedtrain.tasks.metrics import Metrics, finite

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class LoopSettings:
    adaptive_mu: bool
    buffer_size: int | None
    intervals: Intervals
    diagnostics: DiagnosticsSettings


class Observer(Protocol):
    """Supplies the parts of a round's record that differ between a simulation and real sites."""

    def figures_of(self, plan: Round, stated_bytes: int | None) -> Record:
        """Returns further entries for the round that has just run. Its `train` is merged in.

        `stated_bytes` is the sum of the sizes that the algorithm's reports state, if they do.
        """

    def validation_of(self, number: int, broadcast: Broadcast, states: ClientStates) -> Record:
        """Returns the entries `validation` and `global`, as far as the run has them."""


class RoundLoop:
    """Trains from the checkpoint of round `start`, and leaves one of the last round that it ran."""

    def __init__(
        self,
        learner: Learner,
        engine: Engine,
        settings: LoopSettings,
        run: RunDirectory,
        start: int,
        reporter: Reporter,
        observer: Observer | None = None,
    ) -> None:
        self._learner, self._engine, self._settings = learner, engine, settings
        self._reporter = reporter
        self._monitor = Monitor(settings.intervals, run, start, reporter)
        self._observer = observer or Diagnostics(learner, settings.diagnostics)
        self._divergence = Divergence(learner.population, start, settings.intervals.target_step)
        self._warned: set[str] = set()
        self._state = engine.initial_state()
        checkpoint = Checkpoints(run.checkpoints).read(start)
        if start:
            check_shapes(checkpoint.groups["weights"], self._state.weights, checkpoint.path)
        # The other stack may have begun this run, from other first values of the local layers.
        self._states = learner.client_states(run.checkpoints, checkpoint.groups.get("weights"))
        if start:
            self._state = stored.restore(checkpoint, self._state, self._states, learner)
        self._timeline = stored.timeline_in(checkpoint, learner.server.broadcast(self._state))

    def run(self, uninterrupted: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        """Trains to the end. Each round is recorded and saved within `uninterrupted()`."""
        monitor, privacy = self._monitor, self._learner.privacy
        with closing(self._states):
            try:
                if not monitor.is_finished:
                    self._warm_up(monitor.step + 1)
                while not monitor.is_finished and not (privacy and privacy.is_exhausted):
                    state, states, timeline, record = self._next_round(monitor.step + 1)
                    model = stored.model_snapshot(state, states, self._learner)
                    with uninterrupted():
                        self._state, self._states, self._timeline = state, states, timeline
                        monitor.record(record, stored.snapshot(state, states, timeline), model)
            except (Interrupted, RunError, UserError) as error:
                monitor.save()  # No state is changed in place, so the last round's is whole.
                if isinstance(error, UserError):  # A user's function has failed in a round.
                    raise RunError(str(error)) from error
                raise
            monitor.save()

    def _warm_up(self, number: int) -> None:
        """Has the steps compiled, and reports the time of that apart from any round's."""
        started, plan = time.perf_counter(), self._learner.planner.plan(number)
        exchange = Exchange(self._learner, plan.rehearsal(3 * kernels.cores()), self._states)
        self._engine.warm_up(self._state, exchange)
        self._reporter.add_compile_seconds(time.perf_counter() - started)

    def _next_round(self, number: int) -> tuple[ServerState, ClientStates, stored.Timeline, Record]:
        learner, started = self._learner, time.perf_counter()
        versions = {**self._timeline.versions, number - 1: learner.server.broadcast(self._state)}
        exchange = Exchange(learner, learner.planner.plan(number), self._states, versions)
        state, metrics = self._engine.train_round(self._state, exchange)
        seconds, states = time.perf_counter() - started, exchange.new_states
        self._divergence.check(exchange.plan, int(metrics["diverged"]), state.weights)
        names = learner.setup.properties.logs
        logs = {name: finite(metrics[f"log_{index}"]) for index, name in enumerate(names)}
        stated = logs.pop(BYTES_UP, None)
        figures = self._observer.figures_of(
            exchange.plan, None if stated is None else round(stated)
        )
        train = self._train_metrics(exchange.plan, metrics) | figures["train"] | logs
        plan, clock = exchange.plan, None
        if plan.duration is not None:
            train["clock"] = clock = (self._timeline.clock or 0.0) + plan.duration
        if self._settings.buffer_size:
            train["staleness"] = statistics.fmean(work.staleness for work in plan.work)
        timeline = stored.Timeline(clock, {n: versions[n] for n in sorted(plan.held_versions)})
        record: Record = {"step": number, "seconds": seconds, **figures, "train": train}
        if learner.privacy:
            record["privacy"] = learner.privacy.record(number)
        if self._monitor.validation_is_due(number):
            record |= self._observer.validation_of(number, learner.server.broadcast(state), states)
        return state, states, timeline, record

    def _train_metrics(self, plan: Round, metrics: dict[str, float]) -> Metrics:
        diverged = int(metrics["diverged"])
        if diverged:
            self._warn_once(
                "%d client(s) diverged in round %d and were left out; `diverged` in metrics.jsonl "
                "counts them in each round.",
                diverged, plan.number,
            )  # fmt: skip
        if metrics.get("clipped"):
            self._warn_once(
                "The secure sum of --tff_aggregator clipped the updates of %d client(s) in round "
                "%d; widen its range, or use --tff_aggregator=secure_sum.",
                metrics["clipped"], plan.number,
            )  # fmt: skip
        return {
            "loss": finite(metrics["loss"] * self._learner.setup.loss.scale),
            "examples": int(metrics["examples"]),
            "clients": len(plan.work) - diverged,
            "stragglers": plan.stragglers,
            "diverged": diverged,
            "learning_rate": plan.learning_rate,
            **({"mu": metrics["mu"]} if self._settings.adaptive_mu else {}),
        }

    def _warn_once(self, message: str, *values: float) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, *values)
