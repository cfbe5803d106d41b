"""--finetune_epochs: each client trains the final model alone, and is then tested again."""

from __future__ import annotations

import contextlib

import numpy as np

from fedtrain.backends.federated import personal
from fedtrain.backends.federated.engines.compiled import CompiledEngine
from fedtrain.backends.federated.learner import Learner
from fedtrain.data.dataset import Dataset


def outputs(learner: Learner, data: Dataset, models: personal.Models) -> np.ndarray:
    """Returns the fine-tuned models' outputs for the test rows, or NaN where there is none."""
    clients, local = data.client_numbers(data.test_owners, len(data.test)), learner.for_finetuning()
    results = np.full((len(data.test), *data.schema.task.output_shape), np.nan, np.float32)
    with contextlib.closing(CompiledEngine(local)) as engine:
        for client, positions in personal.by_client(clients).items():
            # Round 0 is no round of training, so its batches are drawn anew.
            if client >= 0 and (weights := engine.train_alone(0, client, models.of(client))):
                local.network.set_weights(weights)
                results[positions] = local.forward.outputs(data.test_x, data.test[positions])
    return results
