"""The chief's loop: schedule steps on the workers, then record, validate and save."""

from __future__ import annotations

import time

import numpy as np

from fedtrain.algorithms.schedules import Schedule
from fedtrain.backends import central
from fedtrain.backends.cluster.job import Job
from fedtrain.backends.cluster.shared_files import Connection
from fedtrain.backends.cluster.spec import CHIEF, EVALUATOR
from fedtrain.backends.cluster.task import serve
from fedtrain.backends.parameter_server import steps
from fedtrain.backends.parameter_server.sharding import MatrixPartitioner, ShardedModel
from fedtrain.bridge import layers, tf
from fedtrain.models import ModelSettings, build_model, new_model
from fedtrain.models.forward import Forward
from fedtrain.runs import step_outputs
from fedtrain.runs.checkpoints import Checkpoints, Snapshot
from fedtrain.runs.monitor import Intervals, Monitor
from fedtrain.tasks.losses import Loss
from fedtrain.tasks.scoring import Scoring, ScoringSettings

# Each worker gets this many calls before the chief looks for a request to stop.
_CALLS_PER_WAVE = 8
Outputs = dict[str, np.ndarray]


def run_task(job: Job, connection: Connection) -> None:
    if connection.cluster.task == CHIEF:
        _Coordinator(job, connection).train()
    # An evaluator has nothing to do, since the chief validates.
    elif connection.cluster.task != EVALUATOR:
        serve(connection)


class _Coordinator:
    def __init__(self, job: Job, connection: Connection) -> None:
        self._job, self._connection = job, connection
        addresses = connection.cluster.addresses
        self._workers = len(addresses["worker"])
        connection.wait_for_servers()
        config, model = job.config, job.config.select(ModelSettings)
        partitioner = MatrixPartitioner(len(addresses["ps"]))
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
        strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        # Connecting to the cluster destroys the variables that exist, so this model comes after it.
        self._local = build_model(model, job.schema)

        self._monitor = Monitor(config.select(Intervals), job.run, job.start, connection)
        self._forward = Forward(self._local, job.schema)
        self._scoring = Scoring(job.schema.task, config.select(ScoringSettings))
        self._loss = Loss(
            job.schema.task, job.arrays["class_weights"], config.loss, job.schema.weighs_rows
        )
        with strategy.scope():
            optimizer = central.make_optimizer(config.select(central.OptimizerSettings))
        self._sharded = ShardedModel(
            lambda: new_model(model, job.schema), optimizer, strategy, partitioner, self._local
        )
        stored = Checkpoints(job.run.checkpoints).read(job.start).groups
        self._sharded.write(stored or {"weights": layers.get_weights(self._local)})
        self._steps = steps.several_steps(job, strategy, self._sharded, self._loss)
        dataset = tf.function(lambda: steps.worker_dataset(job, self._workers), autograph=False)
        self._iterator = iter(self._coordinator.create_per_worker_dataset(dataset))

    def train(self) -> None:
        connection, monitor = self._connection, self._monitor
        most = self._workers * _CALLS_PER_WAVE * self._job.config.steps_per_call
        while not monitor.is_finished:
            started, step, pause = time.perf_counter(), monitor.step, monitor.next_pause
            parts: list[Outputs] = []
            while step < pause and not (parts and connection.stop_requested):
                count = min(pause - step, most)
                parts += self._wave(count)
                step += count
                connection.files.write_status(CHIEF, "training", str(step))
            outputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            self._record(step, outputs, time.perf_counter() - started)
        monitor.save()

    def _wave(self, count: int) -> list[Outputs]:
        """Shares `count` steps evenly among the calls, of which each worker can have one."""
        calls = max(-(-count // self._job.config.steps_per_call), min(count, self._workers))
        counts = [count // calls + (call < count % calls) for call in range(calls)]
        schedule = self._coordinator.schedule
        results = [schedule(self._steps, (self._iterator, tf.constant(n))) for n in counts]
        # This has no deadline of its own: the supervisor ends the task if the workers are lost.
        self._coordinator.join()
        return self._coordinator.fetch(results)

    def _record(self, step: int, outputs: Outputs, seconds: float) -> None:
        job, monitor = self._job, self._monitor
        groups, sizes = self._sharded.read(), outputs.pop(steps.EXAMPLES)
        loss = float(np.average(outputs["loss"], weights=sizes)) * self._loss.scale
        if not np.isfinite(loss) or not all(np.isfinite(w).all() for w in groups["weights"]):
            raise central.diverged(monitor.step)
        train = {"loss": loss, "examples": int(sizes.sum())}
        if job.config.stability_guard:
            norms = outputs.pop(steps.SQUARED_NORM)
            train |= central.guard_record(job.config.select(Schedule), step, norms)
        record = {"step": step, "seconds": seconds, "train": train}
        x, y = job.arrays["rows"], job.arrays["validation_y"]
        if len(y) and monitor.validation_is_due(step):
            layers.set_weights(self._local, groups["weights"])
            record["validation"] = self._scoring.score(
                y, self._forward.outputs(x, job.arrays["validation"])
            )
        if job.config.step_fn:
            step_outputs.write(job.run.path, step, outputs)
        monitor.record(record, Snapshot(groups))
        self._connection.flush()  # A callback's request to stop then arrives before the next steps.
