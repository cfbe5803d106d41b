"""Permutation importance (Breiman, 2001): how much worse a model gets when a column is shuffled."""

from __future__ import annotations

import numpy as np
import pandas as pd

from fedtrain.data.dataset import Dataset
from fedtrain.serving.batches import in_batches
from fedtrain.serving.predictor import ExportedModel

MOST_COLUMNS = 200
_MOST_ROWS, _MOST_CELLS, _MOST_BATCHES = 2000, 4_000_000, 16


def by_column(model: ExportedModel, data: Dataset) -> pd.Series | None:
    """Returns how much shuffling each column raises the loss on sampled test rows, worst first.

    It is None for a model with fewer than two columns, or with so many that this would take long.
    """
    schema, names, rng = data.schema, data.schema.input_names, np.random.default_rng(0)
    if not 2 <= len(names) <= MOST_COLUMNS or len(data.test) < 2:
        return None
    cells = len(names) ** 2 * (schema.window.length if schema.window else 1)
    count = min(_MOST_ROWS, max(200, _MOST_CELLS // cells), len(data.test))
    count = min(count, _MOST_BATCHES * schema.batch_rows) if schema.inputs else count
    chosen = rng.choice(len(data.test), count, replace=False)
    y, given = data.test_y[chosen], model.inputs(data.test_examples, data.test[chosen])

    def loss(inputs: dict[str, np.ndarray]) -> float | None:
        def serve(batch: np.ndarray) -> np.ndarray:
            return model.serve({key: values[batch] for key, values in inputs.items()})["logits"]

        return schema.task.score(y, in_batches(serve, np.arange(count), schema))["loss"]

    order = rng.permutation(count)
    losses = {name: loss(given | {key: given[key][order]}) for key, name in names.items()}
    rises = pd.Series(losses, dtype=float) - np.array(loss(given), float)
    return rises.sort_values(ascending=False) if rises.notna().all() else None
