"""The federated loop: plan a round, run it on an engine, record, validate, save."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, Protocol

from fedtrain.backends.federated.diagnostics import Diagnostics, traffic
from fedtrain.backends.federated.federation import Federation
from fedtrain.backends.federated.plans import Round
from fedtrain.backends.federated.server import ServerState
from fedtrain.bridge import tf
from fedtrain.errors import Interrupted, RunError
from fedtrain.runs.callbacks import Record
from fedtrain.runs.checkpoints import Checkpoints, check_shapes, is_due
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.early_stopping import BestModel
from fedtrain.runs.recorder import Reporter
from fedtrain.tasks.metrics import finite

log = logging.getLogger(__name__)


class Engine(Protocol):
    def initial_state(self) -> ServerState: ...

    def run_round(
        self, state: ServerState, plan: Round
    ) -> tuple[ServerState, dict[str, float]]: ...

    def close(self) -> None: ...


class RoundLoop:
    """Trains from the checkpoint of round `start`, and leaves one of the last round that it ran."""

    def __init__(
        self,
        federation: Federation,
        engine: Engine,
        run: RunDirectory,
        start: int,
        reporter: Reporter,
    ) -> None:
        self._federation, self._engine, self._reporter = federation, engine, reporter
        self._config = federation.config
        self._checkpoints = Checkpoints(run.checkpoints)
        self._best = BestModel(run.checkpoints, self._config.early_stopping)
        self._diagnostics = Diagnostics(federation)
        self._step = self._saved_step = start
        self._warned_of_divergence = False
        self._state = engine.initial_state()
        if stored := self._checkpoints.read(start):
            check_shapes(stored["weights"], self._state.weights, run.checkpoints)
            parts = self._state._asdict().items()
            self._state = ServerState(
                *(tf.nest.pack_sequence_as(p, stored.get(n, [])) for n, p in parts)
            )
            if federation.scaffold:
                federation.scaffold.load(stored)

    def run(self, uninterrupted: Callable[[], Any] = contextlib.nullcontext) -> None:
        """`uninterrupted` makes the context in which a round is written down."""
        try:
            while self._step < self._config.rounds and not self._reporter.stop_requested:
                state, record = self._next_round()
                with uninterrupted():
                    self._adopt(state, record)
        except (Interrupted, RunError):
            self._save()  # a state is never changed in place, so the last one is whole
            raise
        self._save()

    def _next_round(self) -> tuple[ServerState, Record]:
        config, federation, number = self._config, self._federation, self._step + 1
        started = time.perf_counter()
        plan = federation.planner.plan(number)
        state, metrics = self._engine.run_round(self._state, plan)
        seconds = time.perf_counter() - started
        record: Record = {
            "step": number,
            "seconds": seconds,
            "train": self._train_metrics(plan, metrics),
        }
        if federation.privacy:
            record["privacy"] = federation.privacy.record(number)
        if is_due(number, config.eval_every) or number == config.rounds:
            if len(federation.data.validation):
                record["validation"] = federation.evaluate(
                    state.weights, federation.data.validation
                )
                self._best.offer(number, record["validation"], {"weights": state.weights})
            if tracked := self._diagnostics.of(state.weights):
                record["global"] = tracked
        return state, record

    def _adopt(self, state: ServerState, record: Record) -> None:
        self._state, self._step = state, record["step"]
        if self._federation.scaffold:
            self._federation.scaffold.commit()
        self._reporter.record(record)
        if is_due(self._step, self._config.checkpoint_every):
            self._save()
        elif "validation" in record:
            self._reporter.flush()  # a request to stop early then arrives before the next round

    def _train_metrics(self, plan: Round, metrics: dict[str, float]) -> dict[str, Any]:
        diverged = int(metrics["diverged"])
        if diverged and diverged == len(plan.work):
            raise RunError(
                f"Every client of round {plan.number} diverged. Lower --learning_rate, set "
                "--clip_norm, or scale the features. The last good checkpoint is kept."
            )
        if diverged and not self._warned_of_divergence:
            self._warned_of_divergence = True
            log.warning(
                "%d client(s) diverged in round %d and were left out; `diverged` in metrics.jsonl "
                "counts them in each round. A lower --learning_rate may help.",
                diverged, plan.number,
            )  # fmt: skip
        return {
            "loss": finite(metrics["loss"] * self._federation.schema.task.loss_scale),
            "examples": int(metrics["examples"]),
            "clients": len(plan.work) - diverged,
            "stragglers": plan.stragglers,
            "diverged": diverged,
            "learning_rate": plan.learning_rate,
            **({"mu": metrics["mu"]} if self._config.adaptive_mu else {}),
            **traffic(self._federation, plan),
        }

    def _save(self) -> None:
        if self._step > self._saved_step:
            groups = {name: tf.nest.flatten(part) for name, part in self._state._asdict().items()}
            if self._federation.scaffold:
                groups.update(self._federation.scaffold.to_groups())
            self._reporter.flush()
            self._checkpoints.save(self._step, groups)
            self._saved_step = self._step
