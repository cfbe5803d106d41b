"""Reads a site's own files, and types, splits and encodes their rows as all sites have agreed."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from fedtrain import tasks
from fedtrain.config import Config
from fedtrain.data import builtin, dataset, defaults, differences, loading, readers, rows
from fedtrain.data.clients import Clients
from fedtrain.data.dataset import Dataset
from fedtrain.data.examples import Examples, Table
from fedtrain.data.frequencies import Frequency
from fedtrain.data.labelling import Labelled, labelled
from fedtrain.data.readers import libsvm
from fedtrain.data.reading import ColumnFormat, Reading
from fedtrain.data.rows import PARTS, Part, Rows
from fedtrain.data.schema import Schema
from fedtrain.data.splits import Split
from fedtrain.data.statistics import SCALAR_KINDS
from fedtrain.data.tables import data_warnings, texts
from fedtrain.errors import UserError, listing
from fedtrain.federation import column_types
from fedtrain.federation.base import DataTypes, Refused
from fedtrain.federation.client import Client
from fedtrain.federation.private import profile
from fedtrain.federation.private.public import AskKinds
from fedtrain.sites.messages import Encoding
from fedtrain.system import kernels
from fedtrain.tasks import small_counts
from fedtrain.tasks.label_statistics import are_numeric

log = logging.getLogger(__name__)

Source = Examples | Table


@dataclasses.dataclass(frozen=True)
class Files:
    """A site's files as they were read, without the columns that the site itself ignores."""

    source: Source
    test: Source | None
    validation: Source | None

    @classmethod
    def read(cls, config: Config, ignored: tuple[str, ...]) -> Files:
        reading = config.select(Reading)
        source = readers.read_training(
            config.data, config.test_data, reading, config.validation_data
        )
        test, validation = source.test if config.purpose == "train" else None, None
        if config.validation_data is not None:
            validation = _without(readers.read_test(config.validation_data, reading), ignored)
        if config.test_data is not None:
            test = readers.read_test(config.test_data, reading)
        if isinstance(source, Table):
            loading.require(source.named_like(ignored), ignored, "--ignore_columns")
        elif ignored:
            raise UserError(
                "--ignore_columns would be ignored: the data is not a table. Remove it."
            )
        return cls(
            _without(source, ignored), None if test is None else _without(test, ignored), validation
        )

    def reading(self, config: Config) -> Reading:
        """Returns how the run reads this site's table, and refuses one that lacks a column."""
        reading, source = config.select(Reading), self.source
        if not isinstance(source, Table):
            return reading
        own_label = builtin.LABELS.get(config.data) if isinstance(config.data, str) else None
        label = reading.label or (libsvm.LABEL if source.absent_is_zero else own_label)
        if reading.reconstructs and label:  # The data's own label is no feature.
            reading, label = (
                dataclasses.replace(reading, ignore_columns=(*reading.ignore_columns, label)),
                None,
            )
        if label is None and reading.has_labels:
            raise Refused("The coordinator has not set --label; ask it to.", "no_column")
        reading = dataclasses.replace(reading, label=label)
        _require(source, list(reading.labels_among(source.frame.columns)), "the run's --label")
        named = [
            *reading.categorical_columns,
            *reading.numeric_columns,
            *reading.text_columns,
            *reading.time_column,
        ]
        _require(
            source,
            [
                *named,
                *filter(
                    None,
                    [
                        reading.weight_column,
                        reading.group_by,
                        reading.second_label,
                        label if not reading.has_labels else None,
                    ],
                ),
            ],
            "the run names it",
        )
        _require(source, [*filter(None, [reading.subject_column])], "--subject_column")
        return _ignoring_what_there_is(source, reading)


def _ignoring_what_there_is(source: Source, reading: Reading) -> Reading:
    if not isinstance(source, Table):
        return reading
    present = source.named_like(reading.ignore_columns).frame
    ignored = tuple(name for name in reading.ignore_columns if name in present)
    return dataclasses.replace(reading, ignore_columns=ignored)


def _without(source: Source, columns: tuple[str, ...]) -> Source:
    """Drops these columns, and a format's own column of clients, since a site is one client."""
    if isinstance(source, Table) and "client_column" in source.defaults:
        columns += (str(source.defaults["client_column"]),)
    if not isinstance(source, Table) or not columns:
        return source
    frame = source.named_like(columns).frame.drop(columns=list(columns), errors="ignore")
    return dataclasses.replace(source, frame=frame)


def _require(table: Table, names: list[str], role: str) -> None:
    table = table.named_like(names)
    for name in names:
        try:
            loading.require(table, [name], role)
        except UserError as error:
            raise Refused(str(error), "no_column", name) from None


def _typed(
    source: Source,
    formats: Mapping[str, ColumnFormat],
    reading: Reading,
    frequency: Frequency | None = None,
) -> Labelled:
    examples = loading.for_training(source, _ignoring_what_there_is(source, reading), dict(formats))
    return labelled(dataclasses.replace(examples, clients=None, files=None), reading, frequency)


def type_rows(client: Client, files: Files, types: DataTypes, part: Part) -> None:
    """Gives the client its `rows`. They are all in one `part` if the site is held out."""
    reading = dataclasses.replace(client.reading, task=types.task)
    # Sites in other countries write 1,250 or 01/02/2024 for other values, so a site goes by its own
    # cells and flags here, and never by the other sites'.
    formats = {
        n: dataclasses.replace(f, decimal="", date_order="yw" * (f.date_order == "yw"))
        for n, f in types.columns.items()
    }
    examples, _, frequency = _typed(files.source, formats, reading)
    has_classes = bool(types.classes) and not types.mask_shape
    examples = _with_known_labels(examples, types) if has_classes else examples
    examples = _with_named_levels(examples, types)
    holds_sites_out = client.config.test_clients or client.config.split == "clients"
    if files.test is not None and (client.config.folds or holds_sites_out):
        raise UserError(
            "The study chooses its test by --folds or by site, so this site's test set would be "
            "ignored. Leave that out."
        )
    config = defaults.with_task(client.config, types.task, files.test is not None)
    config = config if files.test is None else dataclasses.replace(config, test_fraction=0.0)
    client.rows = Rows(reading, examples, _split(examples, config, part), examples, frequency)
    _check_size(client)
    data_warnings.warn_of_doubtful_columns(examples)
    client.rows = client.rows.with_held_out(
        _held_out(client, files.validation, "--validation_data"),
        _held_out(client, files.test, "--test_data"),
    )
    if has_classes:
        task = tasks.of_classes(types.classes)
        client.rows.report_unseen_labels(task, files.validation is not None)
    for scored in PARTS[1:]:
        if 0 < (count := client.count_subjects(part=scored)) < client.min_count:
            log.warning(
                "The %d subject(s) of the %s go unscored, as they are fewer than --min_count=%d.",
                count, scored, client.min_count,
            )  # fmt: skip
            split = dataclasses.replace(client.rows.split, **{str(scored): np.zeros(0, np.int64)})
            client.rows = dataclasses.replace(client.rows, split=split)
    for each in () if config.protects_rows else PARTS:
        _hide_rare_labels(client, each)


def try_out(client: Client, files: Files, share_values: Collection[str]) -> None:
    """Makes every check that reads the rows, before a private study gets its first answer.

    A refusal that came later would tell the coordinator something without noise.
    """
    own = AskKinds().answer(client).types
    config = dataclasses.replace(client.config, ignore_columns=own.ignored)
    types = column_types.agreed({"this site": own}, config, None)
    type_rows(client, files, types, "train")
    for name, known in types.columns.items():
        if known.kind == "tokens" and name not in share_values:
            problem = f"Column {name!r} is read as tokens. To name them, join with --share_values."
            raise Refused(problem, "values", name)


def _split(examples: Examples, config: Config, part: Part) -> Split:
    if part == "train" and config.split != "clients":
        return rows.split(examples, dataclasses.replace(config, test_clients=()))
    held_out = (examples.rows if part == name else np.zeros(0, np.int64) for name in PARTS[1:])
    return Split(examples.rows, *held_out)


def _check_size(client: Client) -> None:
    if client.count_subjects() < client.min_count:
        raise Refused(
            f"The site has {client.count_subjects()} subject(s) for the study, which is fewer than "
            f"--min_count={client.min_count}.",
            "few_rows",
        )


def _with_named_levels(examples: Examples, types: DataTypes) -> Examples:
    is_rare = {name: ~examples.features[name].isin(named) for name, named in types.levels.items()}
    if not (columns := [name for name, marks in is_rare.items() if marks.any()]):
        return examples
    is_left_out = np.any([is_rare[name] for name in columns], axis=0)
    log.warning(
        "%d row(s) are left out, because no site has enough rows of their value of %s to name it.",
        is_left_out.sum(), listing(columns),
    )  # fmt: skip
    return examples.without(is_left_out, "rare_level")


def read_for_model(client: Client, files: Files, sent: Encoding) -> None:
    """Gives the client its rows as the test of a model that it need not have trained."""
    schema = _with_own_encoder(Schema.from_dict(sent.encoding), client.config)
    if isinstance(files.source, Table) and not files.source.absent_is_zero:
        names = [column.name for column in schema.given_columns]
        _require(files.source, names, "a feature of the model")
    try:
        client.rows = rows.for_testing(files.source, schema, client.reading)
    except differences.UnlikeTraining as error:
        raise Refused(str(error), "unlike", error.columns) from None
    _check_size(client)
    _hide_rare_labels(client, "test")
    owners = pd.Categorical(np.zeros(len(client.rows.split.test), int))
    client.schema, client.data = schema, dataset.for_testing(client.rows, schema, owners)


def _hide_rare_labels(client: Client, part: Part) -> None:
    """Makes one of several labels unknown in a part where too few subjects have it."""
    examples, own = client.rows.part(part)
    if not are_numeric(examples.labels):
        return
    counts = [client.count_subjects(~np.isnan(each), part) for each in examples.labels[own].T]
    if not (is_rare := small_counts.are_small(counts, client.min_count)).any():
        return
    names = np.array(examples.label_names or range(len(counts)))[is_rare]
    log.warning("Too few %s rows have the label %s, so it counts as unknown.", part, listing(names))
    labels = examples.labels.copy()
    labels[np.ix_(own, is_rare)] = np.nan
    changed = dataclasses.replace(examples, labels=labels)
    holders = [
        name for name in ("examples", "test_examples") if getattr(client.rows, name) is examples
    ]
    client.rows = dataclasses.replace(client.rows, **dict.fromkeys(holders, changed))  # type: ignore[arg-type]


def _held_out(client: Client, source: Source | None, flag: str) -> Examples | None:
    """Types a validation or test file, and refuses it if it is unlike the training rows.

    Other sites' patients may well differ, so the file is held against this site's own rows.
    """
    if source is None:
        return None
    own, train = client.rows.part("train")
    reading = dataclasses.replace(client.rows.reading, weight_column=None)
    found = _typed(source, own.formats, reading, client.rows.frequency).examples
    ours, its = own.features, found.features
    are_arrays = isinstance(ours, np.ndarray) and isinstance(its, np.ndarray)
    differ = are_arrays and (ours.dtype, own.inputs) != (its.dtype, found.inputs)
    if ours.shape[1:] != its.shape[1:] or differ:
        raise UserError(f"{flag} has another shape or type than --data; make them alike.")
    judged = tuple(n for n, f in own.formats.items() if f.kind in (*SCALAR_KINDS, "category"))
    if not reading.window and (judged or are_arrays):
        schema = Schema.fit(
            client.statistics(judged), tasks.of_classes("01"), None
        )  # Any task does.
        schema = dataclasses.replace(schema, time_formats=dict(own.time_formats), inputs=own.inputs)
        schema = differences.with_reference(schema, own, train, is_private=False)
        differences.check(its, schema, reading.accept_differences)
    return found


def _with_known_labels(examples: Examples, types: DataTypes) -> Examples:
    task = tasks.of_classes(types.classes)
    is_known = task.is_known(task.encode(examples.labels))
    if examples.is_example is not None:
        is_known |= ~examples.is_example
    if is_known.all():
        return examples
    log.warning(
        "%d row(s) are left out, because no site has enough rows of their label to name it: %s.",
        (~is_known).sum(), listing(examples.labels[~is_known].unique()),
    )  # fmt: skip
    return examples.without(~is_known, "rare_label")


def digest_of(typed: Rows) -> str:
    """Returns a digest of the typed values, which ignores the files' place and format."""
    parts = (typed.examples.fingerprint(), typed.test_examples.fingerprint())
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def encode_rows(client: Client, agreed: Encoding) -> None:
    """Gives the client its `schema` and `data`: those of a federation whose others are empty."""
    if agreed.scores_training_rows:
        client.rows = client.rows.tested_on_training_rows()
    population = agreed.population
    typed, split, number = client.rows, client.rows.split, agreed.number
    schema = _own_schema(Schema.from_dict(agreed.encoding), typed, client.config)
    texts.warn_of_cut_texts(typed.examples.features, schema)
    starts = np.where(np.arange(population + 1) > number, len(split.train), 0)
    if client.config.protects_rows:
        schema = profile.without_quoted_cells(schema)
        _warn_of_other_units(schema, client)
    client.schema, client.number = schema, number
    kernels.choose_kernels(
        client.config.model, schema.input_shape
    )  # The labels may need TensorFlow.
    if schema.task.label_kind == "mask":
        typed.report_unseen_labels(schema.task, has_validation_file=True)
    client.data = Dataset(
        schema,
        typed.examples,
        dataset.encoded_labels(schema, typed.examples),
        split.train,
        split.validation,
        split.test,
        typed.test_examples,
        Clients(np.arange(population), split.train.astype(np.int32), starts),
        pd.Categorical(np.full(len(split.test), number)),
        pd.Categorical(np.full(len(split.validation), number)),
        np.array(agreed.class_weights, np.float32),
        np.repeat(agreed.mean_weights, population),
    )


def _warn_of_other_units(schema: Schema, client: Client) -> None:
    """Warns of numbers in another unit than the others'. Only this site's own screen may tell."""
    try:
        differences.check(client.rows.examples.features, schema, client.reading.accept_differences)
    except differences.UnlikeTraining as error:
        log.warning("This site's %s lies far from the other sites'; check its unit.", error.columns)


def _with_own_encoder(sent: Schema, config: Config) -> Schema:
    """Returns the schema with this site's own copy of the text encoder. It loads no other."""
    encoder, columns = defaults.text_encoder_of(config), []
    for column in sent.columns:
        if column.encoder or column.encoder_is_exported:
            if encoder is None:
                raise Refused("The run needs a --text_encoder.", "code", "text_encoder")
            column = column.embedded_by(encoder)
        columns.append(column)
    return dataclasses.replace(sent, columns=tuple(columns))


def _own_schema(agreed: Schema, typed: Rows, config: Config) -> Schema:
    """Returns the agreed schema, with the way in which this site's own files are read."""
    formats, columns = typed.examples.formats, _with_own_encoder(agreed, config).columns
    return dataclasses.replace(
        agreed,
        columns=tuple(dataclasses.replace(c, format=formats[c.name]) for c in columns),
        had_query=bool(config.query),
        reading=loading.remembered(typed.reading),
        label_format=typed.examples.label_format,
        time_formats=dict(typed.examples.time_formats),
    )
