"""The `compiled` engine on a cluster: ClusterCoordinator deals blocks of clients to the workers."""

from __future__ import annotations

import functools
import math
from itertools import zip_longest

import numpy as np

from fedtrain.backends.cluster.job import Job, mapped_in_graph
from fedtrain.backends.cluster.shared_files import Connection
from fedtrain.backends.cluster.spec import CHIEF, EVALUATOR
from fedtrain.backends.cluster.task import serve
from fedtrain.backends.federated import fast, plans
from fedtrain.backends.federated.engines.base import RoundResult
from fedtrain.backends.federated.engines.compiled import CompiledEngine
from fedtrain.backends.federated.exchange import Exchange
from fedtrain.backends.federated.learner import FederatedData, Learner
from fedtrain.backends.federated.loop import LoopSettings, RoundLoop
from fedtrain.backends.federated.messages import BlockResult, Broadcast, Totals, add_totals
from fedtrain.backends.federated.server import ServerState
from fedtrain.bridge import distribution, tf
from fedtrain.runs import noise_key
from fedtrain.system import clock

_STATUS_SECONDS = 0.2  # Writing the status after each small round would add a twentieth to it.


def run_task(job: Job, connection: Connection) -> None:
    if connection.cluster.task == CHIEF:
        connection.wait_for_servers()
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
        strategy = distribution.WorkersOnlyStrategy(resolver)
        coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        learner = Learner(job.config, job.schema, FederatedData(**job.arrays), True)
        if job.config.private:
            noise_key.load_or_store(job.run, learner.secret_draws)
        engine = _ClusterEngine(learner, coordinator, job, connection)
        RoundLoop(
            learner, engine, job.config.select(LoopSettings), job.run, job.start, connection
        ).run()
    elif connection.cluster.task != EVALUATOR:
        fast.offer_native_steps(job.schema, job.arrays["x"], job.arrays["targets"])
        serve(connection)


class _ClusterEngine(CompiledEngine):
    """Trains blocks on workers. A block is a pure function, so a lost one is simply run again."""

    def __init__(
        self,
        learner: Learner,
        coordinator: tf.distribute.coordinator.ClusterCoordinator,
        job: Job,
        connection: Connection,
    ) -> None:
        super().__init__(learner)
        self._coordinator, self._connection = coordinator, connection
        self._workers = len(connection.cluster.addresses["worker"])
        # A graph cannot gather windows from their rows, so the chief sends each block's examples.
        self._sends_examples = job.schema.window is not None and not learner.blocks.reads_in_place
        spec = learner.blocks.block_spec
        resident = tf.function(functools.partial(_whole_data, job), autograph=False)
        self._data = iter(coordinator.create_per_worker_dataset(resident))
        self._sent = (
            learner.blocks.broadcast_spec,
            spec if self._sends_examples else spec._replace(x=(), y=()),
        )
        outcomes = tf.nest.map_structure(
            lambda one: tf.TensorSpec([None, *one.shape], one.dtype), learner.blocks.outcome_spec
        )
        self._returned = BlockResult(learner.blocks.totals_spec, outcomes)
        signature = [distribution.iterator_spec(self._data), tf.TensorSpec([None], tf.string)]
        self._remote_train = tf.function(self._train_on_worker, signature, autograph=False)
        self._last_status = -math.inf

    def _train_on_worker(self, data: tf.data.Iterator, sent: tf.Tensor) -> tf.Tensor:
        broadcast, block = distribution.unpacked(sent, self._sent)
        blocks = self._learner.blocks
        if blocks.reads_in_place:  # The worker's own Python has the rows.
            specs = (blocks.block_spec.x, blocks.block_spec.y)
            x, y = (tf.zeros([0, *spec.shape[1:]], spec.dtype) for spec in specs)
        else:
            x, y = (block.x, block.y) if self._sends_examples else next(data)
        return distribution.packed(blocks.train(broadcast, block._replace(x=x, y=y)))

    def _train_clients(self, broadcast: Broadcast, exchange: Exchange) -> Totals:
        """Gives each worker one block at a time, which bounds the states in transit."""
        lanes = plans.balance(exchange.plan.work, self._workers)
        parts = (exchange.in_parts(lane, self._sends_examples) for lane in lanes)
        waves = ([work for work in wave if work is not None] for wave in zip_longest(*parts))
        each = (totals for wave in waves for totals in self._train_wave(broadcast, exchange, wave))
        return functools.reduce(add_totals, each)

    def train_round(self, state: ServerState, exchange: Exchange) -> RoundResult:
        result = super().train_round(state, exchange)
        if clock.now() - self._last_status > _STATUS_SECONDS:
            self._connection.files.write_status(CHIEF, "training", str(exchange.plan.number))
            self._last_status = clock.now()
        return result

    def _train_wave(
        self, broadcast: Broadcast, exchange: Exchange, wave: list[list[plans.Work]]
    ) -> list[Totals]:
        pending = []
        pack = exchange.block if self._sends_examples else exchange.block_of_row_numbers
        for work in wave:
            sent = distribution.packed((exchange.sent_to(work, broadcast), pack(work)))
            pending.append(self._coordinator.schedule(self._remote_train, (self._data, sent)))
        self._coordinator.join()
        results = [
            distribution.unpacked(s, self._returned) for s in self._coordinator.fetch(pending)
        ]
        return list(map(exchange.receive, wave, tf.nest.map_structure(np.asarray, results)))


def _whole_data(job: Job) -> tf.data.Dataset:
    """Repeats the whole data set, which each worker maps once and then uses without a copy."""

    def load(_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return mapped_in_graph(job.arrays["x"]), mapped_in_graph(job.arrays["targets"])

    return tf.data.Dataset.range(1).map(load).cache().repeat()
