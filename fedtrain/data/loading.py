"""Turns what a reader returned into typed examples, for training or for a trained model."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedtrain.data import differences, limits, named_inputs, readers, repeats
from fedtrain.data.examples import Examples, Table
from fedtrain.data.readers import arrays, example_files
from fedtrain.data.reading import ColumnFormat, Reading
from fedtrain.data.schema import ARRAY_KEY, Schema
from fedtrain.data.tables import data_warnings, identifiers, lines, texts, times
from fedtrain.data.tables.cells import Cells
from fedtrain.data.tables.columns import ColumnReader, column_reader
from fedtrain.errors import UserError, listing, suggestion
from fedtrain.system.overrides import overridable

_TABLE_OPTIONS = (
    "label", "client_column", "ignore_columns", "categorical_columns", "text_columns",
    "numeric_columns", "weight_column", "time_column", "subject_column", "event_column",
    "exposure_column", "group_by",
)  # fmt: skip
_CELL_OPTIONS = ("missing_values", "first_year")
_SEQUENCE_OPTIONS = ("window", "calendar", "tokens", "sequence_length")
_ARRAY_NAMES = (("label", "y"), ("client_column", "client"), ("weight_column", "w"))
# What a run remembers of how its files were read, beside each column's format.
_READING_OPTIONS = ("label", "task", "label_map", "column_names", "client_column", "separator")

Formats = dict[str, ColumnFormat]


def for_training(
    source: Examples | Table, settings: Reading, agreed: Formats | None = None
) -> Examples:
    """Types the features. `agreed` has the column formats, if sites have agreed on them."""
    source = fit_to_train_on(source, settings)
    if isinstance(source, Examples):
        repeats.refuse_copied_files(source)
        return source
    names = list(given(agreed)) if agreed else feature_names(source, settings)
    if agreed:
        source = source.with_zeros_for(names) if source.absent_is_zero else source
        source = source.named_like(names)
        require(source, names, "a feature of the run")
    reader = column_reader(source, settings, given(agreed or {}))
    resolved = reader.formats([*names, *settings.labels_among(source.frame.columns)])
    formats = {name: resolved[name] for name in names}
    left_out = () if agreed else identifiers.to_leave_out(source, reader, formats, settings)
    formats = {name: known for name, known in formats.items() if name not in left_out}
    time_formats = reader.formats(settings.time_column) if settings.time_column else {}
    if not agreed:
        formats = as_the_model_takes(formats, time_formats, settings)
    elif given(agreed) != agreed:
        formats = times.with_calendar(formats, time_formats)
    examples = from_table(source, reader, formats, settings, time_formats=time_formats)
    examples = dataclasses.replace(examples, identifiers=left_out)
    repeats.refuse_copied_files(examples)
    return with_weights(examples, source, reader, settings)


def as_the_model_takes(formats: Formats, time_formats: Formats, settings: Reading) -> Formats:
    """Applies --text_encoder, --tokens and --calendar to the formats that the cells have."""
    formats = with_embeddings(formats) if settings.text_encoder else formats
    formats = times.with_calendar(formats, time_formats) if settings.calendar else formats
    return texts.with_tokens(formats, settings) if settings.tokens else formats


def fit_to_train_on(source: Examples | Table, settings: Reading) -> Examples | Table:
    """Checks the data against the flags. Returns arrays, or a table that is yet to be typed."""
    if isinstance(source, Examples):
        if settings.continues_text:
            raise UserError("--task=next_token needs a table with a column of text, not arrays.")
        if settings.purpose == "describe":
            raise UserError("describe needs a table, but the data is arrays.")
        others = (*_CELL_OPTIONS, *_SEQUENCE_OPTIONS, "text_encoder", "separator")
        _refuse_for_arrays((*_TABLE_OPTIONS, *others), settings)
        if settings.weight_column and source.weights is None:
            raise UserError("--weight_column names w, which the data does not have. Remove it.")
        if source.is_of_single_files:
            repeats.refuse_copied_examples(source)
        return _shaped(source, settings)

    source = lines.without_empty_rows(source)
    if not len(source):
        raise UserError("The data has a header but no rows; check --data.")
    columns = source.frame.columns
    if settings.continues_text and len(settings.text_columns) != 1:
        raise UserError(f"--task=next_token needs one of {listing(columns)} as --text_columns.")
    if settings.label is None and settings.has_labels:
        raise UserError(f"Set --label to the column to predict: {listing(columns)}.")
    roles = {name: _as_tuple(getattr(settings, name)) for name in _TABLE_OPTIONS}
    if not settings.second_label and settings.has_labels:
        roles["label"] = settings.labels_among(columns)
    source = source.named_like(name for names in roles.values() for name in names)
    for flag, named in roles.items():
        require(source, named, f"--{flag}")
    _refuse_double_roles(roles)
    lines.refuse_in_training(source, settings)
    if (settings.has_labels or settings.reconstructs) and (
        manifest := example_files.from_manifest(source, settings)
    ):
        _refuse_for_arrays((*_CELL_OPTIONS, *_SEQUENCE_OPTIONS), settings)
        identifiers.refuse_repeated(source, feature_names(source, settings), settings)
        repeats.refuse_copied_examples(manifest)
        return _shaped(_with_weights_and_times(manifest, source, settings), settings)
    if settings.has_masks:
        raise UserError(
            f"--task={settings.task} needs arrays, or a table with one column that names the "
            "images' files and a --label that names the masks'."
        )
    if not feature_names(source, settings):
        raise UserError("No column is left as a feature; check --data and --ignore_columns.")
    if settings.input_shape:
        raise UserError("--input_shape would be ignored: it is for arrays, not tables. Remove it.")
    return source


def _refuse_double_roles(roles: Mapping[str, tuple[str, ...]]) -> None:
    flags: dict[str, str] = {}
    for flag in ("label", "event_column", "exposure_column", "client_column", "weight_column",
                 "time_column"):  # fmt: skip
        for name in roles[flag]:
            if name in flags:
                raise UserError(f"--{flags[name]} and --{flag} both name {name!r}; change one.")
            flags[name] = flag
    for name in {*roles["numeric_columns"]} & {
        *roles["categorical_columns"],
        *roles["text_columns"],
    }:
        raise UserError(
            f"--numeric_columns names {name!r}, which is also declared as words; change one."
        )
    # A subject may well be a client.
    for name in roles["subject_column"]:
        if flags.get(name, "client_column") != "client_column":
            raise UserError(f"--{flags[name]} and --subject_column both name {name!r}; change one.")


def _with_weights_and_times(manifest: Examples, table: Table, settings: Reading) -> Examples:
    reader = column_reader(table, settings)
    manifest = dataclasses.replace(manifest, flow=table.flow)
    if settings.time_column:
        found = times.read(reader, reader.formats(settings.time_column), table.locate)
        manifest = dataclasses.replace(manifest, times=found.seconds)
    return with_weights(manifest, table, reader, settings)


def feature_names(table: Table, settings: Reading) -> list[str]:
    """Returns the feature columns. A forecast's include its labels, but not its time."""
    if settings.continues_text:
        return list(settings.text_columns)
    labels = settings.labels_among(table.frame.columns)
    roles = {settings.client_column, settings.subject_column, settings.weight_column}
    left_out = {*roles, *settings.ignore_columns}
    left_out = (
        left_out - {*labels} | {*settings.time_column} if settings.window else left_out | {*labels}
    )
    return [name for name in table.frame.columns if name not in left_out]


def with_embeddings(formats: Formats) -> Formats:
    """Under --text_encoder, the text columns become embeddings."""
    prose = [name for name, known in formats.items() if known.kind == "text"]
    if not prose:
        raise UserError("--text_encoder would be ignored: no column is text. Set --text_columns.")
    return formats | {name: dataclasses.replace(formats[name], kind="embedding") for name in prose}


def _refuse_for_arrays(options: Iterable[str], settings: Reading) -> None:
    for name in options:
        if getattr(settings, name) and (name, getattr(settings, name)) not in _ARRAY_NAMES:
            raise UserError(f"--{name} would be ignored: the data is not a table. Remove it.")


def _as_tuple(value: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value or ()


def _shaped(examples: Examples, settings: Reading) -> Examples:
    x = examples.features
    if examples.inputs:
        if settings.reconstructs:
            raise UserError(f"--task={settings.task} needs one input, but the data has several.")
        if settings.input_shape and settings.purpose == "train":
            raise UserError("--input_shape is for one input, but the data has several. Remove it.")
        return examples
    shape = settings.input_shape or arrays.natural_shape(x.shape[1:])
    return dataclasses.replace(examples, features=arrays.reshaped(x, shape, "--input_shape"))


def require(table: Table, names: Iterable[str], role: str) -> None:
    """Refuses a table that lacks one of these columns. `role` says why they are needed."""
    present = list(table.frame.columns)
    for name in (name for name in names if name not in table.frame):
        hint = suggestion(name, present) or " If it has no header, set --column_names."
        if table.spans and (len(present) == 1 or any(name in other for other in present)):
            hint += " If its cells were not told apart, set --separator."
        raise UserError(
            f"The data has no column {name!r} ({role}); it has {listing(present)}.{hint}"
        )


def from_table(
    table: Table,
    reader: ColumnReader,
    formats: Formats,
    settings: Reading,
    owned: bool = True,
    time_formats: Formats | None = None,
) -> Examples:
    """Types a table's features and times. The labels stay as raw cells.

    Args:
      table: the table as it was read.
      reader: the reader of its columns.
      formats: the format of each feature, including those that --calendar derives.
      settings: the options for reading.
      owned: whether to read the clients and the label's format. Prediction needs neither.
      time_formats: the format of each time column.
    """
    columns, found = {}, None
    for name, known in given(formats).items():
        keeps_ends = settings.continues_text
        columns[name] = (
            texts.with_their_ends(table, name) if keeps_ends else reader.read(name, known)
        )
    if not settings.continues_text and not settings.window:
        data_warnings.warn_of_empty_rows(pd.DataFrame(columns, copy=False), table)
    if time_formats:
        found = times.read(reader, time_formats, table.locate)
    for name, known in formats.items():
        if known.source:
            if known.source not in columns:
                assert found is not None
                columns[known.source] = found.as_dates()
            columns[name] = times.calendar_column(name, columns[known.source])
    clients = arrays.clients_in(table, settings) if owned or settings.window else None
    labels = table.labels(settings.labels_among(table.frame.columns))
    return Examples(
        pd.DataFrame(columns, copy=False),
        labels,
        clients,
        table.files,
        table.locate,
        table.test,
        label_format(table, reader, given(formats), settings)
        if owned and labels is not None
        else None,
        formats,
        times=found and found.seconds,
        offsets=found and found.offsets,
        time_formats=time_formats or {},
        subjects=arrays.subjects_in(table, settings),
        groups=groups_in(table, settings),
        flow=table.flow,
    )


def groups_in(table: Table, settings: Reading) -> pd.Categorical | None:
    """Returns each row's value of --group_by, whatever else that column is used for."""
    if (name := settings.group_by) is None:
        return None
    table = table.named_like([name])
    require(table, [name], "--group_by")
    column = Cells.of(name, table.frame[name], table.locate).without(settings.missing_values)
    groups = column.categories(column.differ_in_final_zeros())
    if (count := len({*groups.categories} - {""})) > limits.GROUPS:
        raise UserError(
            f"--group_by names {name!r}, which has {count:,} values; the limit is {limits.GROUPS}. "
            f"A --query can make bands of it, as in SELECT *, age >= 65 AS older FROM data."
        )
    return groups


def given(formats: Mapping[str, ColumnFormat]) -> Formats:
    """Returns the columns that a file must have, leaving out those that --calendar derives."""
    return {name: known for name, known in formats.items() if not known.source}


def label_format(
    table: Table, reader: ColumnReader, features: Iterable[str], settings: Reading
) -> ColumnFormat:
    """Returns the label's format. The `features` may reveal its decimal mark.

    Of several labels, only the decimal mark and the missing values are kept.
    """
    labels = settings.labels_among(table.frame.columns)
    formats = reader.formats([*features, *labels])
    if len(labels) == 1 or settings.second_label:
        return formats[labels[0]]
    decimal = max(formats[name].decimal for name in labels)
    return ColumnFormat("number", decimal, missing_values=formats[labels[0]].missing_values)


def with_weights(
    examples: Examples, table: Table, reader: ColumnReader, settings: Reading
) -> Examples:
    if (name := settings.weight_column) is None:
        return examples
    require(table, [name], "--weight_column")
    known = reader.formats([name])[name]
    if known.kind != "number":
        raise UserError(f"--weight_column must hold numbers, but {name!r} holds {known.kind}.")
    return dataclasses.replace(examples, weights=reader.numbers(name, known))


@overridable
def remembered(settings: Reading) -> dict[str, Any]:
    """Returns the reading options that a schema stores, so that later data is read alike."""
    more: tuple[str, ...] = ()
    if settings.second_label:
        more += ("event_column", "event_value", "exposure_column")
    if settings.second_label and settings.partition == "files":
        more += ("partition",)
    if settings.window:
        more += ("time_column", "window", "ahead", *["partition"] * (settings.partition == "files"))
    if settings.tokens:
        more += ("tokens", "sequence_length", *["text_columns"] * settings.continues_text)
    return {name: getattr(settings, name) for name in (*_READING_OPTIONS, *more)}


def settings_for(schema: Schema, settings: Reading) -> Reading:
    """Adds a trained model's columns, shape and separator, which help to parse its later files."""
    return dataclasses.replace(
        settings,
        expected_columns=tuple(column.name for column in schema.given_columns),
        input_shape=settings.input_shape or (() if schema.inputs else schema.shape),
        usual_separator=schema.reading.get("separator"),
    )


def for_model(
    data: object, schema: Schema, settings: Reading, labelled: bool, trains: bool = False
) -> Examples:
    """Reads data for a trained model, with the formats and the shape that training found.

    Args:
      data: anything that --data takes. If it brings a test set, only that is read.
      schema: the model's schema.
      settings: the options for reading.
      labelled: whether the data must have labels.
      trains: whether to read the weights and the split's times too, as a warm start needs.
    """
    source = data if isinstance(data, Examples | Table) else readers.read_test(data, settings)
    if isinstance(source, Table):
        names = [column.name for column in schema.given_columns]
        names += [*settings.labels_among(source.frame.columns), *schema.time_formats]
        roles = [settings.client_column, settings.weight_column, *settings.time_column]
        source = source.named_like([*names, *roles, settings.subject_column])
        if labelled or not schema.is_table:
            source = lines.without_empty_rows(source)
    if isinstance(source, Examples):
        _refuse_for_arrays(("group_by",), settings)
    if isinstance(source, Table) and not schema.is_table:
        if manifest := example_files.from_manifest(source, settings, labelled):
            groups = groups_in(source, settings)
            manifest = dataclasses.replace(manifest, groups=groups, flow=source.flow)
        source = (
            _with_weights_and_times(manifest, source, settings)
            if manifest and trains
            else manifest or source
        )
    if isinstance(source, Table) != schema.is_table:
        trained_on = "a table" if schema.is_table else "arrays"
        raise UserError(f"The model was trained on {trained_on}; give it data of that kind.")
    if isinstance(source, Examples):
        _refuse_for_arrays(_CELL_OPTIONS, settings)
        examples = _like_training_arrays(source, schema)
    else:
        examples = _like_training_table(source, schema, settings, labelled, trains)
    check_accepted_names(schema, settings)
    differences.check(examples.features, schema, settings.accept_differences)
    data_warnings.warn_of_unseen_values(examples.features, schema)
    texts.warn_of_cut_texts(examples.features, schema)
    return examples


def check_accepted_names(schema: Schema, settings: Reading) -> None:
    features = [each.name for each in schema.given_columns or schema.inputs] or [ARRAY_KEY]
    others = [*schema.time_formats, *settings.time_column, *schema.task.label_names]
    others += filter(None, [settings.label, settings.weight_column])
    differences.check_names(settings.accept_differences, list(dict.fromkeys(features + others)))


def _like_training_table(
    table: Table, schema: Schema, settings: Reading, labelled: bool, trains: bool
) -> Examples:
    features = {column.name: column.format for column in schema.columns}
    trained = given(features)
    if table.absent_is_zero:
        table = table.with_zeros_for(trained)
    require(table, trained, "a feature of the model")
    needs_time = schema.window or {known.source for known in features.values()} - {"", *trained}
    time_columns = tuple(schema.time_formats) if needs_time else settings.time_column * trains
    require(table, time_columns, "the time")
    if (
        labelled
        and settings.label is None
        and not (settings.continues_text or settings.reconstructs)
    ):
        raise UserError("Set --label to the column that holds the labels.")
    labels = settings.labels_among(table.frame.columns) if labelled else ()
    require(table, labels, "the label")
    lines.refuse_for_model(table, schema, settings)
    table = data_warnings.without_untaught_columns(table, schema)
    if schema.label_format and len(labels) == 1:
        trained = dict.fromkeys(labels, schema.label_format) | trained
    reader = column_reader(table, settings, {**schema.time_formats, **trained})
    formats = reader.formats([*given(features), *labels, *time_columns])
    features |= {name: formats[name] for name in given(features)}
    time_formats = {name: formats[name] for name in time_columns}
    examples = from_table(table, reader, features, settings, labelled, time_formats)
    return with_weights(examples, table, reader, settings) if trains else examples


def _like_training_arrays(examples: Examples, schema: Schema) -> Examples:
    x = examples.features
    if examples.inputs != schema.inputs:
        raise UserError(
            f"The model takes {named_inputs.described(schema.inputs)}, but the data has "
            f"{named_inputs.described(examples.inputs)}; give it the same."
        )
    if (
        examples.labels is None
        and x.shape[1:] != schema.shape
        and x.size == math.prod(schema.shape)
    ):
        x = x[None]  # This is one example without a batch axis.
    x = arrays.reshaped(x, schema.shape, "the model")
    if x.dtype != schema.dtype:
        # uint8 is scaled by 1/255 and floats are not, so which was meant is a guess.
        raise UserError(
            f"The model was trained on {schema.dtype} values, but these are not; convert them "
            f"with astype({np.dtype(schema.dtype).name!r}), on the training data's scale."
        )
    return dataclasses.replace(examples, features=x)
