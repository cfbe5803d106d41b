"""The `compiled` engine on a cluster: ClusterCoordinator deals blocks of clients to the workers."""

from __future__ import annotations

import functools
from typing import Any

from fedtrain.backends.cluster.board import Link
from fedtrain.backends.cluster.job import Job, file_of
from fedtrain.backends.cluster.spec import CHIEF, EVALUATOR
from fedtrain.backends.cluster.task import serve
from fedtrain.backends.federated import plans
from fedtrain.backends.federated.blocks import Totals
from fedtrain.backends.federated.client import Broadcast
from fedtrain.backends.federated.engines.compiled import CompiledEngine, add_totals
from fedtrain.backends.federated.federation import Arrays, Federation
from fedtrain.backends.federated.loop import RoundLoop
from fedtrain.backends.federated.server import ServerState
from fedtrain.bridge import tf


def run_task(job: Job, link: Link) -> None:
    if link.cluster.task == CHIEF:
        link.wait_for_servers()
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
        coordinator = tf.distribute.coordinator.ClusterCoordinator(_WorkersOnly(resolver))
        federation = Federation(job.config, job.schema, Arrays(**job.arrays))
        RoundLoop(
            federation, _ClusterEngine(federation, coordinator, job, link), job.run, job.start, link
        ).run()
    elif link.cluster.task != EVALUATOR:
        serve(link)


class _WorkersOnly(tf.distribute.ParameterServerStrategy):
    """The coordinator needs this strategy, which insists on a ps. Here the chief has none."""

    def _verify_args_and_config(self, cluster_resolver: Any) -> None:
        pass


class _ClusterEngine(CompiledEngine):
    """Training a block is a pure function, so a lost worker's block is just run again."""

    def __init__(self, federation: Federation, coordinator: Any, job: Job, link: Link) -> None:
        super().__init__(federation)
        self._coordinator, self._link = coordinator, link
        self._workers = len(link.cluster.addresses["worker"])
        resident = tf.function(functools.partial(_whole_data, job), autograph=False)
        self._data = iter(coordinator.create_per_worker_dataset(resident))
        broadcast, block = federation.client.specs
        signature = [self._data._values[0]._type_spec, broadcast, block._replace(x=(), y=())]
        self._remote_train = tf.function(self._train_on_worker, signature, autograph=False)

    def _train_on_worker(self, data: Any, broadcast: Broadcast, block: plans.Block) -> Totals:
        x, y = next(data)
        return self._federation.client.train_block(broadcast, block._replace(x=x, y=y))

    def _totals(self, state: ServerState, plan: plans.Round) -> Totals:
        federation, results = self._federation, []
        for work in plans.deal(plan.work, self._workers):
            block, rows = federation.planner.block(plan, work)
            block = block._replace(batches=rows[block.batches])  # row numbers travel, not examples
            arguments = tf.nest.map_structure(
                tf.constant, (federation.server.broadcast(state), block)
            )
            results.append(self._coordinator.schedule(self._remote_train, (self._data, *arguments)))
        self._coordinator.join()
        self._link.board.mark(CHIEF, "training", str(plan.number))
        return functools.reduce(add_totals, self._coordinator.fetch(results))


def _whole_data(job: Job) -> tf.data.Dataset:
    """Read once by each worker, and then handed out without a copy."""

    def load(_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        tensors = []
        for array in (job.arrays["x"], job.arrays["y"]):
            path, header = file_of(array)
            values = tf.io.decode_raw(tf.io.read_file(path), array.dtype)[
                header // array.itemsize :
            ]
            tensors.append(tf.reshape(values, array.shape))
        return tuple(tensors)

    return tf.data.Dataset.range(1).map(load).cache().repeat()
