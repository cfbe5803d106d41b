"""The data of one run, ready to train on."""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np
import pandas as pd

from fedtrain.config import Config
from fedtrain.data import defaults, model_inputs, partitions, spill
from fedtrain.data.clients import Clients
from fedtrain.data.examples import Examples
from fedtrain.data.rows import Rows, named_clients
from fedtrain.data.schema import Schema
from fedtrain.errors import UserError
from fedtrain.system import reuse
from fedtrain.tasks.base import Task, with_row_weights

_TRIAL_ROWS = 8


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A run's encoded data. The rows are kept once, and splits and clients are row numbers.

    Attributes:
      y: encoded labels of all rows.
      test: the test set's rows in `test_examples`.
      test_examples: `examples`, unless the test set came separately.
      clients: the clients, or None under a central backend.
      test_owners: the client of each row of `test`.
      class_weights: each class's weight in the loss, or empty if they count alike.
      mean_weights: each client's mean row weight over that of all, or empty without weights.
    """

    schema: Schema
    examples: Examples
    y: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    test_examples: Examples
    clients: Clients | None
    test_owners: pd.Categorical | None
    validation_owners: pd.Categorical | None
    class_weights: np.ndarray
    mean_weights: np.ndarray

    @functools.cached_property
    def x(self) -> np.ndarray:
        """All rows in stored form (see `encoding`). For a table this loads TensorFlow."""
        return self._all_stored(self.examples)

    @functools.cached_property
    def test_x(self) -> np.ndarray:
        is_apart = self.test_examples is not self.examples
        return self._all_stored(self.test_examples) if is_apart else self.x

    @property
    def test_y(self) -> np.ndarray:
        """The encoded labels of `test`."""
        return encoded_labels(self.schema, self.test_examples, self.test)

    @property
    def test_last_y(self) -> np.ndarray | None:
        """For a forecast, the last label that each window of `test` knows, encoded."""
        last = self.test_examples.last_labels
        return None if last is None else self.schema.task.encode(last.take(self.test, axis=0))

    @functools.cached_property
    def targets(self) -> np.ndarray:
        """The encoded labels, with the rows' weights if any. Those average 1 in training."""
        weights = self.examples.weights
        weights = None if weights is None else weights / self.schema.mean_weight
        if self.schema.has_relative_errors:
            weights = self._inverse_squared_spreads() * (1 if weights is None else weights)
        return with_row_weights(self.y, weights)

    def _inverse_squared_spreads(self) -> np.ndarray:
        """Returns the weights under which each error counts in the scale of its own window.

        After a quiet window, a jump counts as ten of its spreads at most.
        """
        schema, examples = self.schema, self.examples
        assert schema.window is not None and examples.last_labels is not None
        names = schema.task.label_names or [c.name for c in schema.columns if c.is_label]
        known = pd.DataFrame(schema.task.encode(examples.features[list(names)].to_numpy(float)))
        variances = known.rolling(schema.window.length, min_periods=1).var(ddof=0).fillna(0)
        jumps = np.nan_to_num(self.y - schema.task.encode(examples.last_labels))
        return 1 / (variances.to_numpy() + (jumps / 10) ** 2 + 1e-14).mean(axis=1)

    def trial_batch(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the model inputs and the targets of a few evenly spaced training rows."""
        from fedtrain.bridge import tf
        from fedtrain.data.tables.encoding import expand

        count = min(_TRIAL_ROWS, len(self.train))
        rows = self.train[np.linspace(0, len(self.train) - 1, count, dtype=int)]
        stored = _stored(
            self.schema, self.examples.features.take(self.schema.rows_of(rows).ravel(), axis=0)
        )
        stored = stored.reshape(count, *self.schema.stored_shape)
        return expand(self.schema, tf.constant(stored)).numpy(), self.targets[rows]

    def _all_stored(self, examples: Examples) -> np.ndarray:
        inputs = (examples.features, self.schema.columns)
        return reuse.once("stored", inputs, lambda: _stored(self.schema, examples.features))

    def client_numbers(self, owners: pd.Categorical | None, count: int) -> np.ndarray:
        """Returns the client index of each of `count` held-out rows, or -1 if it has none."""
        if owners is None or self.clients is None:
            return np.full(count, -1, np.int32)
        return self.clients.numbers(owners)


def _stored(schema: Schema, features: pd.DataFrame | np.ndarray) -> np.ndarray:
    if isinstance(features, np.ndarray):
        return features
    from fedtrain.data.tables.encoding import Encoder

    encoder, shape = Encoder(schema), (len(features), *schema.row_shape)
    parts = (
        encoder.store(model_inputs.raw_inputs(features.iloc[rows], schema))
        for rows in spill.slices(*shape)
    )
    return spill.gathered(parts, shape, schema.dtype)


def encoded_labels(
    schema: Schema, examples: Examples, rows: np.ndarray | None = None
) -> np.ndarray:
    """Returns the labels of some rows, or of all, as the loss takes them."""
    if not schema.task.reconstructs:
        labels = examples.labels if rows is None else examples.labels.take(rows, axis=0)
        return (
            spill.by_row(schema.task.encode(labels)) if rows is None else schema.task.encode(labels)
        )
    from fedtrain.bridge import tf
    from fedtrain.data.tables.encoding import expand

    rows = np.arange(len(examples)) if rows is None else rows
    slices = spill.slices(len(rows), math.prod(schema.input_shape)) if len(rows) else ()
    stored = (_stored(schema, examples.features.take(rows[part], axis=0)) for part in slices)
    inputs = (expand(schema, tf.constant(each)).numpy() for each in stored)
    return spill.gathered(inputs, (len(rows), *schema.input_shape), np.float32)


def encoded(
    rows: Rows, schema: Schema, config: Config, class_weights: np.ndarray
) -> tuple[Dataset, Config]:
    """Encodes the labels, and deals the rows to the clients of a simulation.

    Returns:
      The data, and `config` with the defaults that follow from the number of clients.
    """
    examples, split, task = rows.examples, rows.split, schema.task
    y = encoded_labels(schema, examples)
    clients, strata = None, _strata(task, y, config)
    if config.federated:
        clients, config = dealt(examples, strata, split.train, config)

    def owners(source: Examples, held_out: np.ndarray) -> pd.Categorical | None:
        """Returns the clients of some held-out rows."""
        if clients is not None and config.partition in partitions.PARTITIONS:
            own = _strata(task, encoded_labels(schema, source, held_out), config)
            return partitions.deal_held_out(own, strata, clients, config.data_seed)
        named = source.files if config.partition == "files" else source.clients
        if named is None and config.test_clients:
            named = source.files
        return None if named is None else named[held_out]

    data = Dataset(
        schema,
        examples,
        y,
        split.train,
        split.validation,
        split.test,
        rows.test_examples,
        clients,
        owners(*rows.part("test")),
        owners(*rows.part("validation")),
        class_weights,
        np.zeros(0)
        if clients is None
        else _mean_weights(examples, clients) / (schema.mean_weight or 1),
    )
    return data, config


def for_testing(rows: Rows, schema: Schema, owners: pd.Categorical) -> Dataset:
    """Returns the data for rows that are only scored. `owners` has the client of each."""
    examples, split, nothing = rows.examples, rows.split, np.zeros(0)
    y = encoded_labels(schema, examples)
    parts = (split.train, split.validation, split.test)
    return Dataset(schema, examples, y, *parts, examples, None, owners, None, nothing, nothing)


def _mean_weights(examples: Examples, clients: Clients) -> np.ndarray:
    if (weights := examples.copies(clients.rows)) is None:
        return np.zeros(0)
    return np.add.reduceat(weights, clients.starts[:-1]) / clients.sizes


def _strata(task: Task, y: np.ndarray, config: Config) -> np.ndarray:
    """Under privacy per row, no row's label may decide which client gets another row."""
    return np.zeros(len(y), np.int8) if config.protects_rows else task.strata(y)


def dealt(
    examples: Examples, strata: np.ndarray, train: np.ndarray, config: Config
) -> tuple[Clients, Config]:
    """Returns a simulation's clients, and `config` with the defaults that follow from them."""
    owners = named_clients(examples, config)
    if owners is None or config.partition in partitions.PARTITIONS:
        config = config.with_defaults(
            partition="iid", num_clients=min(defaults.CLIENTS, len(train))
        )
        clients = Clients.from_owners(
            train, partitions.deal(strata[train], config.select(partitions.PartitionSettings))
        )
    else:
        clients = Clients.from_owners(train, owners[train])
        is_drawn = isinstance(config.data, str) and config.data == "synthetic"
        if config.num_clients is not None and not is_drawn:
            raise UserError(
                f"--num_clients would be ignored: the data has {len(clients)} clients of its own. "
                "Remove it, or deal the rows anew with --partition=iid."
            )
        is_plain = config.split == "rows" and not (
            config.test_clients or config.folds or config.window or config.subject_column
        )
        if is_plain and config.validation_data is None and len(clients) < len(owners.unique()):
            raise UserError(
                "A file has no row left to train on; lower --validation_fraction and "
                "--test_fraction, or leave the smallest files out."
            )
    return clients, defaults.with_cohort_size(config, len(clients))
