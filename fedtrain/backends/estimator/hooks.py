"""Hooks into Estimator's own loop, to load, record, save and validate."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

from fedtrain.algorithms.schedules import Schedule
from fedtrain.backends import central
from fedtrain.backends.cluster.job import Job
from fedtrain.backends.estimator.inputs import Inputs
from fedtrain.backends.estimator.model import BATCH_NORMS, BATCH_SUMS
from fedtrain.backends.estimator.serving import PredictionGraph
from fedtrain.backends.estimator.variables import GraphVariables, Values
from fedtrain.bridge import tf
from fedtrain.bridge.estimator import SaverHook
from fedtrain.runs.archives import as_groups
from fedtrain.runs.checkpoints import Snapshot
from fedtrain.runs.monitor import Monitor
from fedtrain.serving.batches import in_batches
from fedtrain.tasks.metrics import finite
from fedtrain.tasks.scoring import Scoring, ScoringSettings

v1 = tf.compat.v1


class BeforeSession(tf.estimator.SessionRunHook):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def begin(self) -> None:
        self._action()


class ChiefHook(SaverHook):
    """Loads the first weights, and records and saves at each of the monitor's pauses.

    Estimator evaluates whenever its saver hook saves, so this takes that hook's place. Its own
    checkpoints are scratch, for the evaluator; the run's are in the format that all backends share.
    """

    def __init__(
        self,
        job: Job,
        monitor: Monitor,
        folder: str,
        start: Values,
        loss_scale: float,
        should_stop: Callable[[], bool],
    ) -> None:
        super().__init__(folder)
        self._job = job
        self._monitor = monitor
        self._start = start
        self._loss_scale = loss_scale
        self._should_stop = should_stop
        self._sums = np.zeros(2)
        self._norms: list[float] = []
        self._clock = 0.0
        self.on_loaded: Callable[[], None] = lambda: None

    def begin(self) -> None:
        super().begin()
        self._variables = GraphVariables()
        sums, norms = tf.add_n(v1.get_collection(BATCH_SUMS)), v1.get_collection(BATCH_NORMS)
        self._fetches = tf.estimator.SessionRunArgs((self.global_step, sums, norms))

    def after_create_session(
        self, session: tf.compat.v1.Session, coord: tf.train.Coordinator
    ) -> None:
        step = self._monitor.step
        if step == self._job.start:  # Later sessions recover from Estimator's own checkpoint.
            self._variables.write(session, self._start)
        self.save_for_evaluator(session, step)  # Estimator expects this first save, and skips it.
        self._pause = self._monitor.next_pause
        self.on_loaded()
        self._clock = time.perf_counter()

    def before_run(
        self, run_context: tf.estimator.SessionRunContext
    ) -> tf.estimator.SessionRunArgs:
        return self._fetches

    def after_run(
        self, run_context: tf.estimator.SessionRunContext, run_values: tf.estimator.SessionRunValues
    ) -> None:
        stale_step, sums, norms = run_values.results
        self._sums += sums
        if norms:
            self._norms.append(np.mean(norms))
        if not self._should_stop() and stale_step + 1 >= self._pause:
            step = int(run_context.session.run(self.global_step))
            if self._pause <= step < self._job.config.steps:
                self._record(run_context.session, step)
        if self._should_stop():
            run_context.request_stop()

    def end(self, session: tf.compat.v1.Session) -> None:
        # Workers that were in mid-step carry the count a little past the target.
        step = min(int(session.run(self.global_step)), self._job.config.steps)
        if step > self._monitor.step:
            self._record(session, step)
        self._monitor.save()

    def _record(self, session: tf.compat.v1.Session, step: int) -> None:
        monitor, seconds = self._monitor, time.perf_counter() - self._clock
        values, (total, examples) = self._variables.read(session), self._sums
        if not all(np.isfinite(v).all() for v in values.values() if v.dtype.kind == "f"):
            raise central.diverged(monitor.step)
        loss = finite(total / examples * self._loss_scale) if examples else None
        train = {"loss": loss, "examples": int(examples)}
        if self._norms:
            train |= central.guard_record(self._job.config.select(Schedule), step, self._norms)
        is_validated = monitor.validation_is_due(step) and len(self._job.arrays["validation"])
        validate = (lambda: self.save_for_evaluator(session, step)) if is_validated else None
        record = {"step": step, "seconds": seconds, "train": train}
        monitor.record(record, Snapshot(as_groups(values)), start_validation=validate)
        self._pause = monitor.next_pause
        self._sums, self._norms, self._clock = np.zeros(2), [], time.perf_counter()


class Validation(tf.estimator.Exporter):
    """After Estimator's evaluation of a checkpoint, scores it with the metrics of every backend."""

    def __init__(self, job: Job, monitor: Monitor, inputs: Inputs, graph: PredictionGraph) -> None:
        self._job, self._monitor, self._inputs, self._graph = job, monitor, inputs, graph
        self._scoring = Scoring(job.schema.task, job.config.select(ScoringSettings))

    @property
    def name(self) -> str:
        return "validation"

    def export(
        self,
        estimator: tf.estimator.Estimator,
        export_path: str,
        checkpoint_path: str,
        eval_result: dict[str, object],
        is_the_final_export: bool,
    ) -> None:
        job, step = self._job, int(checkpoint_path.rpartition("-")[2])
        if step == job.start:
            return
        reader = tf.train.load_checkpoint(checkpoint_path)
        values = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
        self._graph.load(values)
        rows = np.asarray(job.arrays["validation"])
        logits = in_batches(
            lambda batch: self._graph.logits(self._inputs.raw(batch)), rows, job.schema
        )
        metrics = self._scoring.score(job.arrays["y"][rows], logits)
        if job.config.model_fn:
            own = {name: v for name, v in eval_result.items() if name != "global_step"}
            metrics["model_fn"] = {n: finite(v) for n, v in own.items() if isinstance(v, np.number)}
        self._monitor.add_validation(step, metrics, Snapshot(as_groups(values)))
