"""The data of one run, ready to train on."""

from __future__ import annotations

import dataclasses
import functools
import logging
from typing import Any

import numpy as np
import pandas as pd

from fedtrain.config import Config
from fedtrain.data import defaults, differences, limits, loading, partitions, readers, spill, splits
from fedtrain.data.clients import ClientData, Clients
from fedtrain.data.examples import Examples, Table
from fedtrain.data.labelling import Labelled, labelled
from fedtrain.data.profile import Profile
from fedtrain.data.reading import Reading
from fedtrain.data.schema import Schema, TextEncoder
from fedtrain.data.tables import sentences, suspicions, texts
from fedtrain.data.tables.hub import HubEncoder
from fedtrain.errors import UserError, listing
from fedtrain.system import reuse
from fedtrain.tasks import TASKS, NextToken, Task, thresholds
from fedtrain.tasks.base import LabelProfile, with_row_weights

log = logging.getLogger(__name__)

_DEFAULT_CLIENTS = 10
_TRIAL_ROWS = 8


@dataclasses.dataclass(frozen=True)
class Dataset:
    """All rows are kept once; the splits and the clients are row numbers.

    Attributes:
      y: encoded labels of all rows.
      test: the test set's rows in `test_examples`.
      test_examples: `examples`, unless the test set came separately.
      clients: the clients, or None under a central backend.
      test_owners: the client of each row of `test`.
      class_weights: each class's weight in the loss, or empty if they count alike.
    """

    schema: Schema
    examples: Examples
    y: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    test_examples: Examples
    clients: Clients | None
    fingerprint: str
    test_owners: pd.Categorical | None
    validation_owners: pd.Categorical | None
    class_weights: np.ndarray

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
        return self.schema.task.encode(self.test_examples.labels.take(self.test, axis=0))

    @property
    def test_last_y(self) -> np.ndarray | None:
        """For a forecast, the last label that each window of `test` knows, encoded."""
        last = self.test_examples.last_labels
        return None if last is None else self.schema.task.encode(last.take(self.test, axis=0))

    @functools.cached_property
    def targets(self) -> np.ndarray:
        """What the loss takes for each row. The weights have a mean of 1 over the training rows."""
        weights = self.examples.weights
        return with_row_weights(
            self.y, None if weights is None else weights / self.schema.mean_weight
        )

    def trial_batch(self) -> tuple[np.ndarray, np.ndarray]:
        """A few training rows from all over the data as the model gets them, and their targets."""
        from fedtrain.bridge import tf
        from fedtrain.data.tables.encoding import expand

        count = min(_TRIAL_ROWS, len(self.train))
        rows = self.train[np.linspace(0, len(self.train) - 1, count, dtype=int)]
        stored = self._stored(
            self.examples.features.take(self.schema.rows_of(rows).ravel(), axis=0)
        )
        stored = stored.reshape(count, *self.schema.stored_shape)
        return expand(self.schema, tf.constant(stored)).numpy(), self.targets[rows]

    def _stored(self, features: pd.DataFrame | np.ndarray) -> np.ndarray:
        if isinstance(features, np.ndarray):
            return features
        from fedtrain.data.tables.encoding import Encoder

        encoder, shape = Encoder(self.schema), (len(features), *self.schema.row_shape)
        parts = (
            encoder.store(loading.raw_inputs(features.iloc[rows], self.schema))
            for rows in spill.slices(*shape)
        )
        return spill.gathered(parts, shape, self.schema.dtype, among=4)

    def _all_stored(self, examples: Examples) -> np.ndarray:
        inputs = (examples.features, self.schema.columns)
        return reuse.once("stored", inputs, lambda: self._stored(examples.features))

    def client_numbers(self, owners: pd.Categorical | None, count: int) -> np.ndarray:
        """The number of the client of each of `count` held-out rows, or -1 where there is none."""
        if owners is None or self.clients is None:
            return np.full(count, -1, np.int32)
        return self.clients.numbers(owners)

    def describe(self) -> dict[str, Any]:
        """What was understood of the data, as plain values."""
        rows = {name: len(getattr(self, name)) for name in ("train", "validation", "test")}
        counts = self.schema.task.class_counts(self.y[self.train])
        sizes = None if self.clients is None else self.clients.sizes
        return describe(self.schema, rows, counts, sizes)


def describe(
    schema: Schema, rows: dict[str, int], class_counts: np.ndarray, client_sizes: np.ndarray | None
) -> dict[str, Any]:
    """`rows` has the size of each split."""
    task = schema.task
    return {
        "rows": rows,
        "input_shape": list(schema.input_shape),
        "columns": [
            {"name": c.name, "kind": c.kind, "missing": c.missing, "inputs": c.width,
             "read_as": c.format.description}
            for c in schema.columns
        ],
        "task": task.name,
        **({"vocabulary": len(schema.tokenizer.vocabulary)} if schema.tokenizer else {}),
        "class_counts": {str(c): int(n) for c, n in zip(task.classes, class_counts, strict=False)},
        "clients": None if client_sizes is None else {
            "count": len(client_sizes),
            "smallest": int(client_sizes.min()),
            "median": float(np.median(client_sizes)),
            "largest": int(client_sizes.max()),
        },
    }  # fmt: skip


def prepare(
    config: Config, schema: Schema | None = None, of_format_1: bool = False
) -> tuple[Dataset, Config]:
    """Reads, splits and partitions. Returns the data, and `config` with every default settled.

    With `schema`, as for a warm start, the data is encoded as an earlier run's was. `of_format_1`
    says that the first release began this run, which must get the same rows and values again.
    """

    def reading_of(config: Config) -> Reading:
        reading = dataclasses.replace(
            config.select(Reading), rows_of_format_1=of_format_1, values_of_format_1=of_format_1
        )
        return loading.settings_for(earlier, reading) if earlier else reading

    config, earlier = defaults.before_reading(config, schema), schema
    source = readers.read_training(
        config.data, config.test_data, reading_of(config.resolved()), config.validation_data
    )
    config = defaults.after_reading(config, source, earlier).resolved()
    reading = reading_of(config)
    if schema:
        (examples, task, step), schema = _for_warm_start(source, schema, reading)
    else:
        examples, task, step = _typed(source, reading)
    test_source = examples.test if config.test_data is None else config.test_data
    if task == "classification" and config.task == "auto" and not schema:
        suspicions.refuse_similar_classes(examples.labels)
    config = defaults.after_typing(config, examples, task, has_test_set=test_source is not None)

    reading, split = dataclasses.replace(reading, task=task), _split(examples, config)
    if not schema and not of_format_1:
        config = with_settled_encoder(config)
    rows, formats = ClientData(examples, split.train), {} if schema else examples.formats
    profile = reuse.once("profile", (*rows, not formats), lambda: rows.profile(formats))
    if schema:
        schema = _with_task_for(examples, split.train, profile, schema, config)
    else:
        schema = _fit_schema(examples, profile, split.train, step, config, of_format_1)
    schema = with_weights_and_threshold(schema, profile, config)
    schema = dataclasses.replace(
        schema,
        reading=loading.remembered(reading),
        label_format=examples.label_format,
        time_formats={**schema.time_formats, **examples.time_formats},
    )

    loading.check_accepted_names(schema, reading)

    def held_out(source: object) -> Examples:
        settings = loading.settings_for(schema, reading)
        inputs = (source, examples, settings, schema.columns, schema.task)
        return reuse.once(
            "held out",
            inputs,
            lambda: labelled(loading.for_model(source, schema, settings, True), settings, step),
        ).examples

    if config.validation_data is not None:
        examples, split = with_validation(examples, split, held_out(config.validation_data))
        schema.task.report_unseen(
            examples.labels.take(split.validation, axis=0), "the validation set"
        )
    y = spill.by_row(schema.task.encode(examples.labels))
    test_examples, test = examples, split.test
    fingerprint = reuse.once("fingerprint", (examples,), examples.fingerprint)
    if encoder := text_encoder_of(config):
        fingerprint += sentences.load(*encoder).digest
    if test_source is not None:
        test_examples = held_out(test_source)
        test = test_examples.rows
        fingerprint += test_examples.fingerprint()
    schema.task.report_unseen(test_examples.labels.take(test, axis=0), "the test set")

    clients, strata = None, schema.task.strata(y)
    if config.federated:
        clients, config = _clients(examples, strata, split.train, config)

    def owners(source: Examples, rows: np.ndarray) -> pd.Categorical | None:
        """The clients of held-out rows."""
        if clients is not None and config.partition in partitions.PARTITIONS:
            held_out = schema.task.strata(schema.task.encode(source.labels.take(rows, axis=0)))
            return partitions.deal_held_out(held_out, strata, clients, config.data_seed)
        named = source.files if config.partition == "files" else source.clients
        if named is None and config.test_clients:
            named = source.files
        return None if named is None else named[rows]

    test_owners, validation_owners = owners(test_examples, test), owners(examples, split.validation)
    dataset = Dataset(
        schema,
        examples,
        y,
        split.train,
        split.validation,
        test,
        test_examples,
        clients,
        fingerprint,
        test_owners,
        validation_owners,
        schema.task.class_weights(config.class_weights, y[split.train]),
    )
    suspicions.warn_of_weak_columns(schema)
    return dataset, defaults.with_step_size(config, schema)


def _typed(source: Examples | Table, reading: Reading) -> Labelled:
    # The seeds of a sweep's runs differ, but they bear only on how the synthetic set is drawn.
    settings = (value for name, value in vars(reading).items() if name != "synthetic")
    return reuse.once(
        "typed",
        (source, *settings),
        lambda: labelled(loading.for_training(source, reading)[0], reading),
    )


def with_validation(
    examples: Examples, split: splits.Split, validation: Examples
) -> tuple[Examples, splits.Split]:
    """Appends the rows of --validation_data, so that the backends find them like any others."""
    rows = len(examples) + validation.rows
    return examples.followed_by(validation), dataclasses.replace(split, validation=rows)


def with_weights_and_threshold(schema: Schema, profile: Profile, config: Config) -> Schema:
    """These belong to this run, even if its encoding is that of an earlier one."""
    mean_weight = profile.weights.mean.item() if profile.weights.count else 0.0
    if profile.weights.count and not mean_weight:
        raise UserError("Every training row has the weight 0; check the weights.")
    task = thresholds.before_training(schema.task, config.threshold)
    return dataclasses.replace(schema, task=task, mean_weight=mean_weight)


def text_encoder_of(config: Config) -> TextEncoder | None:
    if config.text_encoder is None:
        return None
    return TextEncoder(config.text_encoder, config.text_revision or "", config.text_pooling or "")


def with_settled_encoder(config: Config) -> Config:
    """Pins a Hugging Face model to its present commit and its own pooling."""
    if config.text_encoder is None:
        return config
    encoder = sentences.load(
        config.text_encoder, config.text_revision or "", config.text_pooling or "auto"
    )
    if isinstance(encoder, HubEncoder):
        return dataclasses.replace(
            config, text_revision=encoder.revision or None, text_pooling=encoder.pooling
        )
    if config.text_revision or config.text_pooling:
        raise UserError(
            "--text_revision and --text_pooling would be ignored: a SavedModel has neither."
        )
    return config


def _for_warm_start(
    source: Examples | Table, earlier: Schema, reading: Reading
) -> tuple[Labelled, Schema]:
    """The encoding is the earlier run's, but this run's flags say how its cells are spelled."""
    if reading.label != earlier.reading["label"]:
        earlier = dataclasses.replace(earlier, label_format=None)
    examples = loading.for_model(source, earlier, reading, labelled=True, trains=True)
    columns = tuple(
        dataclasses.replace(c, format=examples.formats[c.name], words=0) for c in earlier.columns
    )
    schema, step = (
        dataclasses.replace(earlier, columns=columns),
        earlier.step,
    )
    # The earlier run's task holds, unless --task or the labels themselves say otherwise.
    is_as_wide = np.shape(examples.labels)[1:] == (earlier.task.num_outputs,)
    fits = {"next_token": False, "multilabel": is_as_wide}.get(earlier.task.name, True)
    if reading.task == "auto" and fits:
        found = labelled(examples, dataclasses.replace(reading, task=earlier.task.name), step)
        if earlier.task.can_predict(found.examples.labels.take(found.examples.rows, axis=0)):
            return found, schema
    return labelled(examples, reading, step), schema


def _with_task_for(
    examples: Examples, train: np.ndarray, profile: Profile, earlier: Schema, config: Config
) -> Schema:
    """The earlier run's schema, with a new task if the training labels do not fit its own."""
    labels, task = examples.labels.take(train, axis=0), earlier.task
    if (
        config.task == task.name
        and task.can_predict(labels)
        and task.label_names == examples.label_names
    ):
        return dataclasses.replace(earlier, task=task.with_positive_class(config.positive_class))
    new = fit_task(profile.labels, config, standardise=earlier.is_table)
    if isinstance(new, NextToken):
        new = new.reading(earlier.columns[0].tokenizer)
    warn_of_a_new_head(task, new)
    return dataclasses.replace(earlier, task=new)


def warn_of_a_new_head(earlier: Task, new: Task) -> None:
    was, now = (listing(t.classes) or f"{t.num_outputs} number(s)" for t in (earlier, new))
    log.warning(
        "The --warm_start run predicts %s, and this one %s. So its body is kept, under a new head. "
        "If the classes are only spelt differently, match them with --label_map.",
        was, now,
    )  # fmt: skip


def _owners(examples: Examples, config: Config) -> pd.Categorical | None:
    """The clients that the data itself names."""
    if config.partition == "files":
        if examples.files is None:
            raise UserError("--partition=files needs several files; give --data a folder or glob.")
        return examples.files
    return examples.clients


def _split(examples: Examples, config: Config) -> splits.Split:
    owners = examples.clients
    if config.split != "rows" or config.test_clients:
        owners = _owners(examples, config)
    if config.split == "clients" or config.test_clients:
        owners = examples.files if owners is None else owners
        if owners is None:
            flag = "--test_clients" if config.test_clients else "--split=clients"
            raise UserError(f"{flag} needs data that names clients; set --client_column.")
    _owners(examples, config)  # This refuses --partition=files without files.
    classes = examples.labels.cat.codes.to_numpy() if config.task == "classification" else None
    if classes is not None and config.split == "rows":
        # Where the label is unfit to train on, that is the cause to name, and not the split.
        labels = (
            examples.labels if examples.is_example is None else examples.labels.take(examples.rows)
        )
        fit_task(LabelProfile.of(labels), config, standardise=False)
    settings = config.select(splits.SplitSettings)
    return reuse.once(
        "split",
        (examples, owners, settings),
        lambda: splits.split(settings, examples.rows, classes, owners, examples.times),
    )


def fit_task(labels: LabelProfile, config: Config, standardise: bool) -> Task:
    if config.task == "classification":
        limits.CLASSES.check(len(labels.counts), "The label")
    return TASKS[config.task].fit(labels, standardise).with_positive_class(config.positive_class)


def _fit_schema(
    examples: Examples,
    profile: Profile,
    train: np.ndarray,
    step: float,
    config: Config,
    of_format_1: bool,
) -> Schema:
    formats = examples.formats
    task = fit_task(profile.labels, config, standardise=bool(formats))
    for name in (name for name, known in formats.items() if known.kind == "category"):
        suspicions.warn_of_similar_categories(examples.features[name], f"Column {name!r}")
    if formats:
        suspicions.warn_of_identifiers(examples.features, formats)
    schema = schema_of(profile, task, step, config)
    schema = schema.as_of_format_1() if of_format_1 else schema
    texts.warn_of_cut_texts(examples.features, schema)
    if formats:
        return schema.with_quantiles(examples.features, train)
    if config.private or schema.dtype == "uint8":
        return schema  # No noise would cover the magnitude, and bytes have but one scale.
    return dataclasses.replace(schema, magnitude=differences.magnitude(examples.features, train))


def schema_of(profile: Profile, task: Task, step: float, config: Config) -> Schema:
    """`step` is the usual time between two rows of a forecast."""
    schema = Schema.fit(profile, task, text_encoder_of(config))
    if not config.window:
        return schema
    labels = config.select(Reading).labels_among(profile.columns)
    return schema.with_window(config.window, step, profile, labels)


def _clients(
    examples: Examples, strata: np.ndarray, train: np.ndarray, config: Config
) -> tuple[Clients, Config]:
    owners = _owners(examples, config)
    if owners is None or config.partition in partitions.PARTITIONS:
        config = config.with_defaults(
            partition="iid", num_clients=min(_DEFAULT_CLIENTS, len(train))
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
            config.test_clients or config.folds or config.window
        )
        if is_plain and config.validation_data is None and len(clients) < len(owners.unique()):
            raise UserError(
                "A file has no row left to train on; lower --validation_fraction and "
                "--test_fraction, or leave the smallest files out."
            )
    return clients, with_cohort_size(config, len(clients))


def with_cohort_size(config: Config, population: int) -> Config:
    config = config.with_defaults(clients_per_round=min(_DEFAULT_CLIENTS, population))
    if config.clients_per_round > population:
        raise UserError(
            f"--clients_per_round is {config.clients_per_round}, but there are only "
            f"{population} clients; lower it."
        )
    return config
