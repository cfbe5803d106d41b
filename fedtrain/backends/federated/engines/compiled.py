"""The `compiled` engine, which trains blocks of clients on threads, called lanes."""

from __future__ import annotations

import concurrent.futures
import functools
from collections.abc import Callable

from fedtrain.backends.federated import plans
from fedtrain.backends.federated.blocks import BlockTraining
from fedtrain.backends.federated.engines.base import RoundResult
from fedtrain.backends.federated.exchange import Exchange
from fedtrain.backends.federated.learner import Learner
from fedtrain.backends.federated.messages import Block, BlockResult, Broadcast, Totals, add_totals
from fedtrain.backends.federated.server import ServerState
from fedtrain.bridge import Arrays, xla
from fedtrain.bridge.graphs import InlineRunner
from fedtrain.runs.client_states import ClientStates
from fedtrain.system import kernels


def runner_for(blocks: BlockTraining, lanes: int) -> InlineRunner:
    """Returns a runner for `lanes` threads that train blocks at once."""
    cores, shares_a_pool = kernels.cores(), xla.USES_THE_POOL and "xla" in blocks.fast_paths
    threads = cores if shares_a_pool else max(1, cores // lanes)
    # Grappler speeds up Keras' own loops over time, and only delays the start of ours.
    return InlineRunner(threads, _is_heavy(blocks) and "native_lstm" not in blocks.fast_paths)


def _is_heavy(blocks: BlockTraining) -> bool:
    """Returns whether the steps run one operation at a time, where Grappler can help."""
    return not blocks.fast_paths & {"xla", "native"}


class CompiledEngine:
    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        blocks, cores, cohort = learner.blocks, kernels.cores(), learner.clients_per_round
        # Five heavy clients in two lanes would leave a core idle for a third of the round. With a
        # thread for each, the system shares the cores out evenly.
        self._lanes = cohort if cohort < 3 * cores and _is_heavy(blocks) else min(cores, cohort)
        self._pool = concurrent.futures.ThreadPoolExecutor(self._lanes)
        self._no_states = ClientStates((), 0)  # A client that trains alone keeps no state.
        self._runner = runner_for(blocks, self._lanes)
        server = learner.server
        self._update = self._runner.compile(server.update, server.state_spec, blocks.totals_spec)

    @functools.cached_property
    def _train_block(self) -> Callable[[Broadcast, Block], BlockResult]:
        return self._learner.blocks.on_arrays(self._runner)

    def warm_up(self, state: ServerState, exchange: Exchange) -> None:
        self._train_clients(self._learner.server.broadcast(state), exchange)

    def initial_state(self) -> ServerState:
        return self._learner.server.initial_state

    def train_round(self, state: ServerState, exchange: Exchange) -> RoundResult:
        totals = self._train_clients(self._learner.server.broadcast(state), exchange)
        state, metrics = self._update(state, exchange.aggregated(totals))
        return state, {name: float(value) for name, value in metrics.items()}

    def train_alone(self, number: int, client: int, weights: Arrays) -> Arrays | None:
        """Returns a client's weights after a round on its own, or None if it has diverged."""
        learner = self._learner
        plan = learner.planner.alone(number, client)
        block = Exchange(learner, plan, self._no_states).block(plan.work)
        broadcast = learner.server.broadcast(self.initial_state()._replace(weights=weights))
        totals = self._train_block(broadcast, block).totals
        if not totals.weight:
            return None
        return tuple(w + u / totals.weight for w, u in zip(weights, totals.update, strict=True))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._no_states.close()

    def _train_clients(self, broadcast: Broadcast, exchange: Exchange) -> Totals:
        train = self._train_block

        def train_lane(lane: list[plans.Work]) -> Totals:
            each = (
                exchange.receive(
                    work, train(exchange.sent_to(work, broadcast), exchange.block(work))
                )
                for work in exchange.in_parts(lane)
            )
            return functools.reduce(add_totals, each)

        # The lanes are fixed in advance and summed in order, so a run repeats bit for bit.
        lanes = plans.balance(exchange.plan.work, self._lanes)
        return functools.reduce(add_totals, self._pool.map(train_lane, lanes))
