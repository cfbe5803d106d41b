"""One call of train_and_evaluate, in whichever role this process has."""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path

from fedtrain.backends import central
from fedtrain.backends.cluster.job import Job
from fedtrain.backends.cluster.shared_files import Connection
from fedtrain.backends.cluster.spec import CHIEF, EVALUATOR
from fedtrain.backends.cluster.task import serve
from fedtrain.backends.estimator import hooks
from fedtrain.backends.estimator.inputs import Inputs
from fedtrain.backends.estimator.model import ModelFn, ModelFnSettings, warm_start_columns
from fedtrain.backends.estimator.serving import PredictionGraph
from fedtrain.bridge import tf
from fedtrain.runs.archives import from_groups
from fedtrain.runs.checkpoints import Checkpoints
from fedtrain.runs.monitor import Intervals, Monitor
from fedtrain.runs.recorder import Reporter

v1 = tf.compat.v1
_LOGICAL_CPUS = 2


def run_task(job: Job, connection: Connection) -> None:
    """Runs one task of a cluster, or the process of a mirrored run."""
    task, files = connection.cluster.task, connection.files
    if task.type == "ps":  # In this role, train_and_evaluate would only start a server too.
        return serve(connection)
    model_fn = ModelFn(job.config.select(ModelFnSettings), job.schema, job.arrays["class_weights"])
    training = Training(
        job, connection, model_fn, files.folder / "estimator", lambda: connection.stop_requested
    )

    def wait_for_chief() -> None:
        # A worker that finds the variables uninitialised sleeps for 30 s before it looks again.
        files.write_status(task, "up")
        connection.wait(lambda: files.read_status(CHIEF, "training"), "the chief")

    if task == EVALUATOR:
        connection.wait(lambda: files.read_status(CHIEF, "training"), "the chief")
    training.chief.on_loaded = lambda: files.write_status(CHIEF, "training")
    training.run(
        hooks.BeforeSession(connection.wait_for_servers if task == CHIEF else wait_for_chief)
    )
    if task != CHIEF:
        threading.Event().wait()  # The chief may still be talking to this task's server.


class Training:
    def __init__(
        self,
        job: Job,
        reporter: Reporter,
        model_fn: ModelFn,
        scratch: Path,
        should_stop: Callable[[], bool],
    ) -> None:
        self._job, self._model_fn, self._scratch = job, model_fn, scratch
        self._monitor = Monitor(job.config.select(Intervals), job.run, job.start, reporter)
        self._inputs = Inputs(job)
        stored = from_groups(Checkpoints(job.run.checkpoints).read(job.start).groups)
        start = stored or {
            **model_fn.initial_weights,
            **warm_start_columns(job.config.warm_start, job.schema),
        }
        self.chief = hooks.ChiefHook(
            job, self._monitor, str(scratch), start, model_fn.loss.scale, should_stop
        )

    def run(self, *extra_hooks: tf.estimator.SessionRunHook) -> None:
        job, run_config = self._job, self._run_config()
        strategy = run_config.train_distribute
        stream = run_config.global_id_in_cluster or 0
        replicas = strategy.num_replicas_in_sync if strategy else 1
        training = lambda: self._inputs.training(stream, replicas)  # noqa: E731
        validates = run_config.task_type == "evaluator" or not run_config.cluster_spec
        exporters = []
        if validates and len(job.arrays["validation"]):
            graph = PredictionGraph(self._model_fn, job.schema)
            exporters.append(hooks.Validation(job, self._monitor, self._inputs, graph))
        train_hooks = [*extra_hooks, *[self.chief] * run_config.is_chief]
        try:
            tf.estimator.train_and_evaluate(
                tf.estimator.Estimator(self._model_fn.spec, config=run_config),
                tf.estimator.TrainSpec(training, job.config.steps, train_hooks),
                tf.estimator.EvalSpec(
                    lambda: self._inputs.validation(),
                    steps=None,  # The default would stop after 100 batches.
                    exporters=exporters,
                    start_delay_secs=0,
                    throttle_secs=0.1 if run_config.task_type == "evaluator" else 0,
                ),
            )
        except tf.estimator.NanLossDuringTrainingError:
            raise central.diverged(self._monitor.step) from None
        finally:
            v1.summary.FileWriterCache.clear()

    def _run_config(self) -> tf.estimator.RunConfig:
        config, role = self._job.config, tf.estimator.RunConfig()
        session = v1.ConfigProto(allow_soft_placement=True)
        session.gpu_options.allow_growth = True
        # The filters keep a task from waiting for another worker, or failing with it.
        if role.cluster_spec:
            session.device_filters.extend(["/job:ps", f"/job:{role.task_type}/task:{role.task_id}"])
        # In a small step, handing operations to a thread pool takes longest.
        elif not config.mirrored:
            session.inter_op_parallelism_threads = -1
        strategy = None
        if config.mirrored:
            devices = [gpu.name for gpu in tf.config.list_logical_devices("GPU")]
            session.device_count["CPU"] = 1 if devices else _LOGICAL_CPUS
            strategy = tf.distribute.MirroredStrategy(
                devices or [f"/cpu:{index}" for index in range(_LOGICAL_CPUS)],
                tf.distribute.ReductionToOneDevice(),
            )
        return tf.estimator.RunConfig(
            model_dir=str(self._scratch),
            tf_random_seed=config.seed + self._job.start,
            save_summary_steps=0,
            save_checkpoints_secs=None,
            save_checkpoints_steps=2**62,  # `ChiefHook` decides when to save.
            log_step_count_steps=None,
            session_config=session,
            train_distribute=strategy,
            experimental_max_worker_delay_secs=0,
            session_creation_timeout_secs=config.cluster_timeout,
            checkpoint_save_graph_def=False,
        )
