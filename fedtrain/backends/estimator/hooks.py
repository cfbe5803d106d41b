"""What happens around Estimator's own loop: starting, recording, saving and validating."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from fedtrain.backends import central
from fedtrain.backends.cluster.job import Job
from fedtrain.backends.estimator.inputs import Inputs
from fedtrain.backends.estimator.model import BATCH_SUMS
from fedtrain.backends.estimator.serving import PredictionGraph
from fedtrain.backends.estimator.variables import GraphVariables, Values, as_groups
from fedtrain.bridge import tf
from fedtrain.runs.checkpoints import Checkpoints, is_due
from fedtrain.runs.early_stopping import BestModel
from fedtrain.runs.recorder import Reporter
from fedtrain.serving.predictor import in_batches
from fedtrain.tasks.metrics import finite

v1 = tf.compat.v1


class BeforeSession(tf.estimator.SessionRunHook):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def begin(self) -> None:
        self._action()


class ChiefHook(tf.estimator.CheckpointSaverHook):
    """Loads the start, and at each pause records and saves.

    Estimator evaluates whenever its saver hook saves, so this takes that hook's place. Its own
    checkpoints are scratch, for the evaluator; the run's are in the format that all backends share.
    """

    def __init__(
        self,
        job: Job,
        reporter: Reporter,
        folder: str,
        start: Values,
        should_stop: Callable[[], bool],
    ) -> None:
        super().__init__(folder, save_steps=1, save_graph_def=False)
        self._job, self._reporter, self._start, self._should_stop = (
            job,
            reporter,
            start,
            should_stop,
        )
        self._step = job.start  # of the last record
        self._sums = np.zeros(2)
        self._clock = 0.0
        self.on_loaded: Callable[[], None] = lambda: None

    @property
    def step(self) -> int:
        return self._step

    def begin(self) -> None:
        super().begin()
        self._variables = GraphVariables()
        self._fetches = tf.estimator.SessionRunArgs(
            (self._global_step_tensor, tf.add_n(v1.get_collection(BATCH_SUMS)))
        )

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self._step == self._job.start:  # later sessions recover from Estimator's checkpoint
            self._variables.write(session, self._start)
        self._save(session, self._step)  # Estimator's listener expects, and skips, this first save
        self._pause = central.next_pause(self._job, self._step)
        self.on_loaded()
        self._clock = time.perf_counter()

    def before_run(self, run_context: Any) -> Any:
        return self._fetches

    def after_run(self, run_context: Any, run_values: Any) -> None:
        stale_step, sums = run_values.results
        self._sums += sums
        if self._should_stop():
            run_context.request_stop()
        elif stale_step + 1 >= self._pause:
            step = int(run_context.session.run(self._global_step_tensor))
            if self._pause <= step < self._job.config.steps:
                self._record_and_save(run_context.session, step, is_last=False)
                if self._should_stop():
                    run_context.request_stop()

    def end(self, session: Any) -> None:
        # Workers that were in mid-step carry the count a little past the target.
        step = min(int(session.run(self._global_step_tensor)), self._job.config.steps)
        if step > self._step:
            self._record_and_save(session, step, is_last=True)
        else:
            self._keep(self._variables.read(session))

    def _record_and_save(self, session: Any, step: int, is_last: bool) -> None:
        job, config, seconds = self._job, self._job.config, time.perf_counter() - self._clock
        values, (total, examples) = self._variables.read(session), self._sums
        if not all(np.isfinite(v).all() for v in values.values() if v.dtype.kind == "f"):
            raise central.diverged(self._step)
        loss = finite(total / examples * job.schema.task.loss_scale) if examples else None
        record = {
            "step": step,
            "seconds": seconds,
            "train": {"loss": loss, "examples": int(examples)},
        }
        is_validated = is_due(step, config.eval_every, self._step) or step == config.steps
        is_validated &= bool(len(job.arrays["validation"]))
        is_kept = is_last or is_due(step, config.checkpoint_every, self._step)
        self._reporter.record(record, validation_follows=is_validated)
        self._step = step
        if is_validated:
            self._save(session, step)  # in one process, this also evaluates
        if is_kept:
            self._keep(values)
        self._pause = central.next_pause(job, step)
        self._sums, self._clock = np.zeros(2), time.perf_counter()

    def _keep(self, values: Values) -> None:
        self._reporter.flush()
        Checkpoints(self._job.run.checkpoints).save(self._step, as_groups(values))


class Validation(tf.estimator.Exporter):
    """After Estimator's evaluation of a checkpoint, scores it with the metrics of every backend."""

    def __init__(
        self, job: Job, reporter: Reporter, inputs: Inputs, graph: PredictionGraph
    ) -> None:
        self._job, self._reporter, self._inputs, self._graph = job, reporter, inputs, graph

    @property
    def name(self) -> str:
        return "validation"

    def export(
        self,
        estimator: Any,
        export_path: str,
        checkpoint_path: str,
        eval_result: dict,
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
        metrics = job.schema.task.score(job.arrays["y"][rows], logits)
        if job.config.model_fn:
            own = {name: v for name, v in eval_result.items() if name != "global_step"}
            metrics["model_fn"] = {n: finite(v) for n, v in own.items() if isinstance(v, np.number)}
        BestModel(job.run.checkpoints, job.config.early_stopping).offer(
            step, metrics, as_groups(values)
        )
        self._reporter.add_validation(step, metrics)
