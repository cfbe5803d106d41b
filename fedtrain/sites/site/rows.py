"""Reads a site's own files, and types and splits their rows as all sites have agreed."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
from collections.abc import Mapping

import numpy as np
import pandas as pd

from fedtrain.config import Config
from fedtrain.data import builtin, defaults, loading, readers, splits
from fedtrain.data.clients import Clients
from fedtrain.data.dataset import Dataset, text_encoder_of, with_validation
from fedtrain.data.examples import Examples, Table
from fedtrain.data.labelling import labelled
from fedtrain.data.readers import libsvm
from fedtrain.data.reading import ColumnFormat, Reading
from fedtrain.data.schema import Schema
from fedtrain.data.tables import texts, times
from fedtrain.data.tables.columns import ColumnReader
from fedtrain.errors import UserError, listing
from fedtrain.sites.messages import Setup, Typing
from fedtrain.sites.site.policy import Refused
from fedtrain.tasks import Classification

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
        test, validation = source.test, None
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
        """The coordinator's --ignore_columns need not all be at every site."""
        reading, source = config.select(Reading), self.source
        if not isinstance(source, Table):
            return reading
        own_label = builtin.LABELS.get(config.data) if isinstance(config.data, str) else None
        label = reading.label or (libsvm.LABEL if source.absent_is_zero else own_label)
        if label is None and reading.task != "next_token":
            raise Refused("The coordinator has not set --label; ask it to.", "no_column")
        reading = dataclasses.replace(reading, label=label)
        _require(source, list(reading.labels_among(source.frame.columns)), "the run's --label")
        named = [*reading.categorical_columns, *reading.text_columns, *reading.time_column]
        _require(source, [*named, *filter(None, [reading.weight_column])], "the run names it")
        present = source.named_like(reading.ignore_columns).frame
        ignored = tuple(name for name in reading.ignore_columns if name in present)
        return dataclasses.replace(reading, ignore_columns=ignored)


def _without(source: Source, columns: tuple[str, ...]) -> Source:
    """A format's own column of clients goes too, since the whole site is one client."""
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


def typed(source: Source, formats: Mapping[str, ColumnFormat], reading: Reading) -> Examples:
    """The columns of `formats` in that order, beside the labels as they are spelt."""
    if isinstance(source, Table):
        present = source.named_like(reading.ignore_columns).frame
        ignored = tuple(name for name in reading.ignore_columns if name in present)
        reading = dataclasses.replace(reading, ignore_columns=ignored)
    source = loading.fit_to_train_on(source, reading)
    if isinstance(source, Examples):
        return dataclasses.replace(source, clients=None, files=None)
    given = loading.given(formats)
    table = source.with_zeros_for(given) if source.absent_is_zero else source
    _require(table, list(given), "a feature of the run")
    table = table.named_like(given)
    reader = ColumnReader(table, reading, given)
    settled = reader.formats([*given, *reading.labels_among(table.frame.columns)])
    own = {name: settled[name] for name in given}
    time_formats = reader.formats(reading.time_column) if reading.time_column else {}
    own = times.with_calendar(own, time_formats) if given != formats else own
    examples = loading.from_table(table, reader, own, reading, time_formats=time_formats)
    examples = loading.with_weights(examples, table, reader, reading)
    return dataclasses.replace(examples, files=None)


@dataclasses.dataclass(frozen=True)
class Rows:
    """A site's typed rows.

    Attributes:
      test_examples: `examples`, unless the site has its own test set.
      left_out: how many rows have a label that is none of the run's classes.
      step: for a forecast, the usual time from one row to the next.
    """

    reading: Reading
    examples: Examples
    split: splits.Split
    test_examples: Examples
    left_out: int
    step: float

    @classmethod
    def of(cls, files: Files, config: Config, typing: Typing, min_count: int) -> Rows:
        reading = dataclasses.replace(files.reading(config), task=typing.task)
        # Sites in other countries write 1,250 or 01/02/2024 for other values, so a site goes by
        # its own cells and flags here, and never by the other sites'.
        formats = {
            name: dataclasses.replace(known, decimal="", date_order="")
            for name, known in typing.columns.items()
        }
        examples, _, step = labelled(typed(files.source, formats, reading), reading)
        count, classes = len(examples.rows), None
        if typing.classes:
            examples = _with_known_labels(examples, typing)
            classes = examples.labels.cat.codes.to_numpy()
        if files.test is not None and config.folds:
            raise UserError("--folds would be ignored: this site has a test set. Leave that out.")
        config = defaults.with_task(config, typing.task, files.test is not None)
        settings = config.select(splits.SplitSettings)
        if files.test is not None:
            settings = dataclasses.replace(settings, test_fraction=0.0)
        split = splits.split(settings, examples.rows, classes, None, examples.times)
        if len(split.train) < min_count:
            raise Refused(
                f"The site has {len(split.train)} row(s) to train on, which is fewer than "
                f"--min_count={min_count}.",
                "few_rows",
            )

        def held_out(source: Source, flag: str) -> Examples:
            settings = dataclasses.replace(reading, weight_column=None)
            found = labelled(typed(source, examples.formats, settings), settings, step).examples
            _check_alike(examples, found, flag)
            if typing.classes:
                labels = found.labels.take(found.rows)
                Classification.of(typing.classes).report_unseen(labels, flag)
            return found

        left_out = count - len(examples.rows)
        if files.validation is not None:
            validation = held_out(files.validation, "--validation_data")
            examples, split = with_validation(examples, split, validation)
        test_examples = examples
        if files.test is not None:
            test_examples = held_out(files.test, "--test_data")
            split = dataclasses.replace(split, test=test_examples.rows)
        return cls(reading, examples, split, test_examples, left_out, step)

    @property
    def digest(self) -> str:
        """It depends on the values, and not on where the files lie or how they are spelt."""
        parts = (self.examples.fingerprint(), self.test_examples.fingerprint())
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def dataset(self, setup: Setup, config: Config) -> Dataset:
        """The data of a federation in which every client but this one is empty."""
        schema, split = self._schema(setup, config), self.split
        texts.warn_of_cut_texts(self.examples.features, schema)
        starts = np.where(np.arange(setup.population + 1) > setup.number, len(split.train), 0)
        clients = Clients(np.arange(setup.population), split.train.astype(np.int32), starts)
        return Dataset(
            schema,
            self.examples,
            schema.task.encode(self.examples.labels),
            split.train,
            split.validation,
            split.test,
            self.test_examples,
            clients,
            setup.digest,
            pd.Categorical(np.full(len(split.test), setup.number)),
            pd.Categorical(np.full(len(split.validation), setup.number)),
            np.array(setup.class_weights, np.float32),
        )

    def _schema(self, setup: Setup, config: Config) -> Schema:
        """The agreed encoding, with this site's own spelling and its own copy of the encoder."""
        agreed, encoder = Schema.from_dict(setup.encoding), text_encoder_of(config)
        columns = []
        for column in agreed.columns:
            column = dataclasses.replace(column, format=self.examples.formats[column.name])
            if column.encoder or column.encoder_is_exported:
                if encoder is None:
                    raise Refused("The run needs a --text_encoder.", "code", "text_encoder")
                column = column.embedded_by(encoder)
            columns.append(column)
        return dataclasses.replace(
            agreed,
            columns=tuple(columns),
            reading=loading.remembered(self.reading),
            label_format=self.examples.label_format,
            time_formats=dict(self.examples.time_formats),
        )


def _with_known_labels(examples: Examples, typing: Typing) -> Examples:
    task = Classification.of(typing.classes)
    is_known = task.is_known(task.encode(examples.labels))
    if examples.is_example is not None:
        is_known |= ~examples.is_example
    if is_known.all():
        return examples
    log.warning(
        "%d row(s) are left out, because no site has enough rows of their label to name it: %s.",
        (~is_known).sum(), listing(examples.labels[~is_known].unique()),
    )  # fmt: skip
    if examples.is_example is not None:  # Such a row is still part of other rows' windows.
        return dataclasses.replace(examples, is_example=examples.is_example & is_known)
    return examples.take(np.flatnonzero(is_known))


def _check_alike(examples: Examples, test: Examples, flag: str) -> None:
    ours, its = examples.features, test.features
    are_arrays = isinstance(ours, np.ndarray) and isinstance(its, np.ndarray)
    if ours.shape[1:] != its.shape[1:] or (are_arrays and ours.dtype != its.dtype):
        raise UserError(f"{flag} has another shape or type than --data; make them alike.")
