"""The chief's loop: schedule steps on the workers, then record, validate and save."""

from __future__ import annotations

import time

import numpy as np

from fedtrain.backends import central
from fedtrain.backends.cluster.board import Link
from fedtrain.backends.cluster.job import Job
from fedtrain.backends.cluster.spec import CHIEF, EVALUATOR
from fedtrain.backends.cluster.task import serve
from fedtrain.backends.parameter_server import steps
from fedtrain.backends.parameter_server.sharding import MatrixPartitioner, ShardedModel
from fedtrain.bridge import tf
from fedtrain.models import build_model
from fedtrain.models.scoring import Scorer
from fedtrain.runs import step_outputs
from fedtrain.runs.checkpoints import Checkpoints, is_due
from fedtrain.runs.early_stopping import BestModel

_CALLS_PER_WAVE = 8  # for each worker; between waves the chief looks for a request to stop
Outputs = dict[str, np.ndarray]


def run_task(job: Job, link: Link) -> None:
    if link.cluster.task == CHIEF:
        _Coordinator(job, link).train()
    elif link.cluster.task != EVALUATOR:  # the chief validates
        serve(link)


class _Coordinator:
    def __init__(self, job: Job, link: Link) -> None:
        self._job, self._link = job, link
        addresses = link.cluster.addresses
        self._workers = len(addresses["worker"])
        link.wait_for_servers()
        partitioner = MatrixPartitioner(len(addresses["ps"]))
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
        strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)

        self._local = build_model(job.config, job.schema)
        self._scorer = Scorer(self._local, job.schema)
        self._sharded = ShardedModel(job, strategy, partitioner, self._local)
        self._checkpoints = Checkpoints(job.run.checkpoints)
        self._sharded.write(
            self._checkpoints.read(job.start) or {"weights": self._local.get_weights()}
        )
        self._steps = steps.several_steps(job, strategy, self._sharded)
        dataset = tf.function(lambda: steps.worker_dataset(job, self._workers), autograph=False)
        self._iterator = iter(self._coordinator.create_per_worker_dataset(dataset))

    def train(self) -> None:
        job, link = self._job, self._link
        step, is_last = job.start, False
        while not is_last:
            started, previous, pause = time.perf_counter(), step, central.next_pause(job, step)
            parts: list[Outputs] = []
            while step < pause and not (parts and link.stop_requested):
                count = min(
                    pause - step, self._workers * _CALLS_PER_WAVE * job.config.steps_per_call
                )
                parts += self._wave(count)
                step += count
                link.board.mark(CHIEF, "training", str(step))
            outputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            is_last = self._pause(previous, step, outputs, time.perf_counter() - started)

    def _wave(self, count: int) -> list[Outputs]:
        """Shares `count` steps evenly among the calls, of which each worker can have one."""
        calls = max(-(-count // self._job.config.steps_per_call), min(count, self._workers))
        counts = [count // calls + (call < count % calls) for call in range(calls)]
        schedule = self._coordinator.schedule
        results = [schedule(self._steps, (self._iterator, tf.constant(n))) for n in counts]
        # This has no deadline of its own: the supervisor ends the task if the workers are lost.
        self._coordinator.join()
        return self._coordinator.fetch(results)

    def _pause(self, previous: int, step: int, outputs: Outputs, seconds: float) -> bool:
        """Returns whether training is over."""
        job, link, config = self._job, self._link, self._job.config
        groups, sizes = self._sharded.read(), outputs.pop(steps.EXAMPLES)
        loss = float(np.average(outputs["loss"], weights=sizes)) * job.schema.task.loss_scale
        if not np.isfinite(loss) or not all(np.isfinite(w).all() for w in groups["weights"]):
            raise central.diverged(previous)
        record = {
            "step": step,
            "seconds": seconds,
            "train": {"loss": loss, "examples": int(sizes.sum())},
        }
        x, y = job.arrays["validation_x"], job.arrays["validation_y"]
        if len(y) and (is_due(step, config.eval_every) or step == config.steps):
            self._local.set_weights(groups["weights"])
            record["validation"] = validation = self._scorer.metrics(x, y, np.arange(len(y)))
            BestModel(job.run.checkpoints, config.early_stopping).offer(step, validation, groups)
        link.record(record)
        link.flush()
        if config.step_fn:
            step_outputs.write(job.run.path, step, outputs)
        is_last = step == config.steps or link.stop_requested
        if is_last or is_due(step, config.checkpoint_every):
            self._checkpoints.save(step, groups)
        return is_last
