"""--finetune_epochs: each client trains the final model alone, and is then tested again."""

from __future__ import annotations

import contextlib

import numpy as np

from fedtrain.backends.federated import personal
from fedtrain.backends.federated.engines.compiled import CompiledEngine
from fedtrain.backends.federated.exchange import Exchange
from fedtrain.backends.federated.learner import Learner
from fedtrain.data.dataset import Dataset


def outputs(learner: Learner, data: Dataset, models: personal.Models) -> np.ndarray:
    """The outputs for the test rows. A row whose client has no such model gets NaN."""
    clients, local = (
        data.client_numbers(data.test_owners, len(data.test)),
        learner.for_finetuning(),
    )
    broadcast = local.server.broadcast(local.server.initial_state)
    results = np.full((len(data.test), *data.schema.task.output_shape), np.nan, np.float32)
    engine, states = CompiledEngine(local), local.client_states()
    with contextlib.closing(engine), contextlib.closing(states):
        for client, positions in personal.by_client(clients).items():
            if client < 0:
                continue
            plan, weights = local.planner.full_work([client]), models.of(client)
            block = Exchange(local, plan, states).block(plan.work)
            totals = engine.train_block(broadcast._replace(weights=weights), block).totals
            if totals.weight:
                moved = zip(weights, totals.update, strict=True)
                local.network.set_weights(tuple(w + u / totals.weight for w, u in moved))
                results[positions] = local.forward.outputs(data.test_x, data.test[positions])
    return results
