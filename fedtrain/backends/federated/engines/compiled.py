"""The `compiled` engine: blocks of clients on this process's cores."""

from __future__ import annotations

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fedtrain.algorithms import aggregators
from fedtrain.backends.federated import plans
from fedtrain.backends.federated.blocks import Totals
from fedtrain.backends.federated.client import Broadcast
from fedtrain.backends.federated.federation import Federation
from fedtrain.backends.federated.server import ServerState
from fedtrain.bridge import config_pb2, tf
from fedtrain.system import kernels


class _Runner:
    """Runs TensorFlow functions of NumPy arrays on the calling thread.

    Eager functions hand each operation to a shared pool, and for small steps the hand-overs cost
    more than the arithmetic. A session can be told not to.
    """

    def __init__(self, threads_per_operation: int) -> None:
        config = tf.compat.v1.ConfigProto(
            inter_op_parallelism_threads=-1,
            intra_op_parallelism_threads=threads_per_operation,
            allow_soft_placement=True,
        )
        config.gpu_options.allow_growth = True
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)

    def compile(self, function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
        """`examples` are the arguments' TensorSpecs, or arrays like them."""
        with self._session.graph.as_default():
            inputs = tf.nest.map_structure(
                lambda like: tf.compat.v1.placeholder(like.dtype, like.shape), examples
            )
            outputs = tf.nest.map_structure(tf.identity, function(*inputs))
        feeds, fetches = tf.nest.flatten(inputs), tf.nest.flatten(outputs)
        types = [feed.dtype.as_numpy_dtype for feed in feeds]
        # The public `make_callable` checks every feed anew, which takes a tenth of a small round.
        run = self._session._make_callable_from_options(
            config_pb2.CallableOptions(
                feed=[t.name for t in feeds], fetch=[t.name for t in fetches]
            )
        )
        return lambda *arguments: tf.nest.pack_sequence_as(
            outputs, run(*map(np.asarray, tf.nest.flatten(arguments), types))
        )


class CompiledEngine:
    def __init__(self, federation: Federation) -> None:
        self._federation = federation
        client, server = federation.client, federation.server
        cores, cohort = kernels.cores(), federation.config.clients_per_round
        # Five heavy clients in two lanes leave a core idle for a third of the round. With a thread
        # each, the system shares the cores out evenly.
        self._lanes = cohort if cohort < 3 * cores and not client.xla else min(cores, cohort)
        self._pool = concurrent.futures.ThreadPoolExecutor(self._lanes)
        runner = _Runner(threads_per_operation=max(1, cores // self._lanes))
        self._train = runner.compile(client.train_block, *client.specs)
        self._update = runner.compile(server.update, server.initial_state(), client.totals_spec)

    def initial_state(self) -> ServerState:
        return self._federation.server.initial_state()

    def run_round(
        self, state: ServerState, plan: plans.Round
    ) -> tuple[ServerState, dict[str, float]]:
        state, metrics = self._update(state, self._totals(state, plan))
        return state, {name: float(value) for name, value in metrics.items()}

    def train_alone(self, state: ServerState, plan: plans.Round, work: plans.Work | None) -> Totals:
        """One client's totals; for None, zeros."""
        federation, broadcast = self._federation, self._federation.server.broadcast(state)
        if federation.scaffold:
            broadcast = broadcast._replace(
                correction=federation.scaffold.correction(work.client if work else 0)
            )
        return self._train(broadcast, federation.block(plan, [work] if work else []))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _totals(self, state: ServerState, plan: plans.Round) -> Totals:
        federation = self._federation
        if federation.scaffold or federation.config.aggregator != "mean":
            return self._totals_client_by_client(state, plan)
        train = functools.partial(self._train_lane, federation.server.broadcast(state), plan)
        # Lanes are fixed in advance and summed in order, so a run repeats bit for bit.
        return functools.reduce(
            add_totals, self._pool.map(train, plans.deal(plan.work, self._lanes))
        )

    def _train_lane(
        self, broadcast: Broadcast, plan: plans.Round, work: list[plans.Work]
    ) -> Totals:
        federation = self._federation
        blocks = (federation.block(plan, part) for part in plans.in_parts(work, federation.data.x))
        return functools.reduce(add_totals, (self._train(broadcast, block) for block in blocks))

    def _totals_client_by_client(self, state: ServerState, plan: plans.Round) -> Totals:
        """For the algorithms that must see each update, and so hold a model per sampled client."""
        config, scaffold = self._federation.config, self._federation.scaffold
        alone = functools.partial(self.train_alone, state, plan)
        each = list(self._pool.map(alone, plan.work)) or [alone(None)]
        totals = functools.reduce(add_totals, each)
        updates = [
            (work, tuple(part / one.weight for part in one.update))
            for work, one in zip(plan.work, each)
            if one.weight
        ]
        if scaffold:
            scaffold.observe(plan, updates)
        if config.aggregator == "mean" or not updates:
            return totals
        chosen = aggregators.aggregate(
            config.aggregator, [u for _, u in updates], config.assumed_faulty
        )
        return totals._replace(
            update=chosen, weight=np.float32(1), effort=totals.effort / totals.weight
        )


def add_totals(first: Totals, second: Totals) -> Totals:
    return tf.nest.map_structure(np.add, first, second)
