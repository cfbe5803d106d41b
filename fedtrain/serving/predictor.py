"""Predicts and evaluates with an export. A run's test metrics come from here too."""

from __future__ import annotations

import functools
import logging
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fedtrain.config import Config
from fedtrain.config.options import AT_TIMES, names
from fedtrain.data import loading, model_inputs, spill
from fedtrain.data.dataset import encoded_labels
from fedtrain.data.examples import Examples
from fedtrain.data.named_inputs import flat_parts
from fedtrain.data.reading import Reading
from fedtrain.data.rows import for_testing
from fedtrain.data.schema import ARRAY_KEY
from fedtrain.errors import UserError, first_line, listing
from fedtrain.migrations.reading import for_model
from fedtrain.runs import storage
from fedtrain.serving import exported
from fedtrain.serving.batches import in_batches
from fedtrain.serving.requests import Request, as_table
from fedtrain.system import paths
from fedtrain.tasks import metrics
from fedtrain.tasks.metric_sums import ClassName, NamedArrays
from fedtrain.tasks.scoring import Scoring, ScoringSettings

if TYPE_CHECKING:
    from fedtrain.bridge import tf

log = logging.getLogger(__name__)

Times = str | float | Sequence[float]


class ExportedModel:
    """A trained model that takes data in any form that training does."""

    def __init__(self, run_dir: str | Path) -> None:
        """Opens the export of a run directory, or an export folder alone."""
        self.folder = exported.find(run_dir)
        self.schema = exported.read_schema(self.folder)

    @property
    def classes(self) -> list[ClassName]:
        """The classes or labels, in the order of their probabilities. Other tasks have none."""
        return list(self.schema.task.classes)

    def predict(
        self,
        data: object,
        keep_columns: str | Sequence[str] = (),
        at_times: Times = (),
        **reading: object,
    ) -> pd.DataFrame:
        """One row per row of `data`: `prediction`, and `probability_<class>` for a classifier.

        A segmentation's `prediction` is an array, and a reconstruction has only each row's `error`.
        A forecast has a row for each whole window, with its client and the time that it
        forecasts. The last of a client lie after its last row.

        Args:
          data: a DataFrame, an array, a file, a folder, a glob, or a list of texts.
          keep_columns: columns of `data` to copy in front of the predictions.
          at_times: for a survival model, the times at which to give the chance of survival.
          **reading: options for reading a file, such as `encoding` or `column_names`.
        """
        request = self._request(data, reading)
        self.note_local_layers()
        table = self._predictions(request, names(keep_columns), at_times, slice(None))
        has_index = isinstance(data, pd.DataFrame | pd.Series) and not self.schema.window
        has_index &= not reading.get("query")
        return table.set_axis(data.index) if has_index else table  # type: ignore[attr-defined]

    def predict_in_parts(
        self,
        data: object,
        keep_columns: str | Sequence[str] = (),
        at_times: Times = (),
        **reading: object,
    ) -> Iterator[pd.DataFrame]:
        """Yields what `predict` returns, some rows at a time, for results that outgrow memory."""
        request = self._request(data, reading)
        self.note_local_layers()
        for part in spill.slices(
            len(request.rows), 4 * math.prod(self.schema.task.predicted_from[1])
        ):
            table = self._predictions(request, names(keep_columns), at_times, part)
            yield table.set_axis(table.index + part.start)

    def _predictions(
        self, request: Request, kept: tuple[str, ...], at_times: Times, part: slice
    ) -> pd.DataFrame:
        schema, columns = self.schema, request.leading_columns(kept, part)
        name, shape = schema.task.predicted_from

        def run(batch: np.ndarray) -> np.ndarray:
            return self.serve(self.inputs(request.examples, batch))[name].reshape(-1, *shape)

        outputs = in_batches(run, request.rows[part], schema, shape, self._batch_rows)
        predictions = schema.task.prediction_columns(outputs)
        times = cast(tuple[float, ...], AT_TIMES.checked("at_times", at_times))
        exposure = None if request.exposure is None else request.exposure[part]
        predictions |= schema.task.further_columns(outputs, times, exposure)
        if taken := columns.keys() & predictions.keys():
            raise UserError(f"The predictions have {listing(taken)} too; rename it in the data.")
        return pd.DataFrame(columns | predictions)

    def encode(self, data: object, **reading: object) -> np.ndarray | NamedArrays:
        """The input of `keras_model` and of a TFLite file, for each row that `predict` gives."""
        from fedtrain.bridge import tf
        from fedtrain.data.tables.encoding import Encoder, expand

        schema, request = self.schema, self._request(data, reading)
        stored = request.examples.features
        if schema.task.continues_text and schema.tokenizer:
            stored = schema.tokenizer.sequences(stored.iloc[:, 0], last=True)
        elif schema.is_table:
            stored = Encoder(schema).store(model_inputs.raw_inputs(stored, schema))
        rows = in_batches(
            lambda batch: expand(schema, tf.constant(schema.take(stored, batch))),
            request.rows, schema, schema.input_shape,
        )  # fmt: skip
        parts = zip(schema.inputs, flat_parts(schema.inputs, rows).values(), strict=True)
        return {each.name: values.reshape(-1, *each.shape) for each, values in parts} or rows

    def evaluate(self, data: object, **reading: object) -> metrics.Metrics:
        """The metrics of `summary.json`, on labelled `data`.

        It takes the options of `predict`, and also `label`, `loss` and `metrics`.
        """
        config, schema, task = self.config_for(reading), self.schema, self.schema.task
        scoring = Scoring(task, config.select(ScoringSettings))
        self.note_local_layers()
        with for_model(schema):
            typed = for_testing(as_table(data, schema), schema, config.select(Reading))
        examples, rows = typed.part("test")
        y, last = encoded_labels(schema, examples, rows), examples.last_labels
        last_y = None if last is None else task.encode(last.take(rows, axis=0))
        results = scoring.results(y, self.logits(examples, rows), last_y)
        return results.metrics(with_intervals=True)

    def _request(self, data: object, reading: dict[str, object]) -> Request:
        settings = loading.settings_for(self.schema, self.config_for(reading).select(Reading))
        with for_model(self.schema):
            return Request.of(data, self.schema, settings)

    @property
    def _batch_rows(self) -> int:
        """The batch size. It is larger for a table, where each call costs milliseconds."""
        rows = self.schema.batch_rows
        return max(rows, min(16 * rows, 8192)) if self.schema.is_flat_table else rows

    def note_local_layers(self) -> None:
        if local := exported.read_notes(self.folder).local_layers:
            names = listing(local["names"])
            log.info("The export holds the clients' mean of the local layers %s.", names)

    def config_for(self, options: dict[str, object]) -> Config:
        """Returns the options for reading new data: the run's own, overridden by `options`."""
        given = {name: value for name, value in options.items() if value is not None}
        if self.schema.had_query and "query" not in given:
            raise UserError(
                "This model was trained on the result of a --query. Give one that puts this data "
                "into the same form, or --query='' if it is in that form already."
            )
        remembered = {**self.schema.reading, "input_shape": self.schema.shape}
        remembered.pop("separator", None)  # That is only the likeliest, as `settings_for` says.
        return Config.from_applicable(**{**remembered, **given})

    # The methods below are for fedtrain's own use.

    def logits(self, examples: Examples, rows: np.ndarray) -> np.ndarray:
        """The model's outputs for labelled examples that are already typed."""
        schema = self.schema

        def run(batch: np.ndarray) -> ArrayLike:
            if not (schema.task.continues_text and schema.tokenizer):
                return self.serve(self.inputs(examples, batch))["logits"]
            sequences = schema.tokenizer.sequences(examples.labels.take(batch))
            return self.serve({ARRAY_KEY: sequences}, exported.TOKENS_SIGNATURE)["logits"]

        return in_batches(run, rows, schema, size=self._batch_rows)

    def inputs(self, examples: Examples, rows: np.ndarray) -> NamedArrays:
        """Returns the export's inputs for some rows of typed examples."""
        places = self.schema.rows_of(rows)
        given = model_inputs.export_inputs(
            examples.features.take(places.ravel(), axis=0), self.schema
        )
        return {key: v.reshape(*places.shape, *v.shape[1:]) for key, v in given.items()}

    def serve(self, given: NamedArrays, name: str = exported.PRECISE_SIGNATURE) -> NamedArrays:
        """Calls the signature `name`, or the default one if the export has no such signature."""
        from fedtrain.bridge import tf

        signatures = self.saved_model.signatures
        signature = signatures.get(name) or signatures["serving_default"]
        specs = signature.structured_input_signature[1]
        inputs = {key: tf.constant(values, specs[key].dtype) for key, values in given.items()}
        return {key: values.numpy() for key, values in signature(**inputs).items()}

    @functools.cached_property
    def saved_model(self) -> tf.Module:
        from fedtrain.bridge import tf

        try:
            return tf.saved_model.load(paths.for_tensorflow(self.folder))
        except (OSError, ValueError, RuntimeError, IndexError, tf.errors.OpError) as error:
            if unknown := re.search("Op type not registered '.*?'", str(error)):
                raise UserError(
                    f"{self.folder} was made by a newer TensorFlow than {tf.__version__} "
                    f"({unknown[0]}); predict under the Python that trained it."
                ) from None
            raise storage.Damaged(self.folder, first_line(error), storage.WRITE_AGAIN) from None
