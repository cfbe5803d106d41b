"""Predicts and evaluates with an export. A run's test metrics come from here too."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedtrain.data import loading
from fedtrain.data.examples import Examples
from fedtrain.data.schema import Schema
from fedtrain.data.target import read_labels
from fedtrain.errors import UserError, first_line
from fedtrain.serving import exported
from fedtrain.tasks import metrics

_VALUES_PER_BATCH = 2**19


def batch_rows(schema: Schema) -> int:
    """How many examples to evaluate at once."""
    return max(1, _VALUES_PER_BATCH // max(128, math.prod(schema.input_shape)))


def in_batches(
    function: Callable[[np.ndarray], Any], rows: np.ndarray, schema: Schema
) -> np.ndarray:
    """Joins the model outputs that `function` gives for slices of `rows` of a bounded size."""
    size = batch_rows(schema)
    outputs = np.empty((len(rows), schema.target.num_outputs), np.float32)
    for start in range(0, len(rows), size):
        outputs[start : start + size] = function(rows[start : start + size])
    return outputs


class Predictor:
    """A trained model that takes data in any form that training does."""

    def __init__(self, run_dir: str | Path) -> None:
        """Takes a run directory, or its export folder alone."""
        self._folder = exported.find(run_dir)
        self._schema = exported.read_schema(self._folder)

    @property
    def classes(self) -> list[Any]:
        """In the order of the probabilities; empty for a regression."""
        return list(self._schema.target.classes)

    def predict(self, data: Any, **reading: Any) -> pd.DataFrame:
        """One row per row of `data`: `prediction`, and `probability_<class>` for a classifier.

        Args:
          data: a DataFrame, an array, a file, a folder or a glob.
          **reading: options for reading a file, such as `encoding` or `column_names`.
        """
        config = loading.reading_config(self._schema, **reading)
        examples = loading.for_model(data, self._schema, config, labelled=False)
        logits, target = self.logits(examples, np.arange(len(examples))), self._schema.target
        if target.classifies:
            columns = {"prediction": pd.Series(target.classes).to_numpy()[logits.argmax(axis=1)]}
            names = [f"probability_{name}" for name in target.classes]
            columns.update(zip(names, metrics.probabilities(logits).T, strict=True))
        else:
            names = [f"prediction_{i}" for i in range(target.width)]
            names = names if target.width > 1 else ["prediction"]
            columns = dict(zip(names, target.unscaled(logits).T, strict=True))
        return pd.DataFrame(columns, index=data.index if isinstance(data, pd.DataFrame) else None)

    def evaluate(self, data: Any, **reading: Any) -> metrics.Metrics:
        """The metrics of `summary.json`, on labelled `data`."""
        config, target = loading.reading_config(self._schema, **reading), self._schema.target
        examples = loading.for_model(data, self._schema, config, labelled=True)
        examples, _ = read_labels(examples, config)
        target.report_unseen(examples.labels, "the data")
        logits = self.logits(examples, np.arange(len(examples)))
        return target.score(target.encode(examples.labels), logits)

    def logits(self, examples: Examples, rows: np.ndarray) -> np.ndarray:
        """The model's outputs for examples that are already typed. For fedtrain's own use."""
        from fedtrain.bridge import tf

        serve = self._saved_model.signatures["serving_default"]

        def run(batch: np.ndarray) -> Any:
            raw = loading.raw_inputs(
                examples.features.take(batch, axis=0), self._schema, for_export=True
            )
            inputs = {key: tf.constant(np.asarray(values)) for key, values in raw.items()}
            return serve(**inputs)["logits"]

        return in_batches(run, rows, self._schema)

    @functools.cached_property
    def _saved_model(self) -> Any:
        from fedtrain.bridge import tf

        try:
            return tf.saved_model.load(str(self._folder))
        except (OSError, ValueError, RuntimeError, IndexError, tf.errors.OpError) as error:
            raise UserError(
                f"{self._folder} is damaged ({first_line(error)}); delete the run's summary.json "
                "and repeat the training command to export again."
            ) from None
