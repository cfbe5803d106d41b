"""Turns the export's inputs into raw columns in its graph, by the readers' rules for files."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable

import numpy as np

from fedtrain.bridge import tf
from fedtrain.data.schema import ARRAY_KEY, Column, Schema
from fedtrain.data.tables import cells, dates, numerals, times
from fedtrain.data.tables.encoding import column_specs, raw_specs
from fedtrain.data.tables.texts import END_MARK
from fedtrain.serving.composition import composed
from fedtrain.system.overrides import overridable

Tensors = dict[str, tf.Tensor]

MOST_DEVIATIONS = 1e12  # A number is held within these, so that the model cannot overflow.


def input_specs(schema: Schema, numbers: tf.DType) -> dict[str, tf.TensorSpec]:
    """Returns the specs of the export's inputs. A forecast takes a window of each column."""
    if schema.inputs:
        pairs = zip(schema.input_names, schema.inputs, strict=True)
        return {key: tf.TensorSpec([None, *each.shape], each.dtype, key) for key, each in pairs}
    if not schema.is_table:
        return raw_specs(schema)
    shape = [None, schema.window.length] if schema.window else [None]
    typed, specs = column_specs(schema), {}
    for column in schema.columns:
        key, dtype = column.input_key, numbers if column.kind == "number" else tf.string
        is_vector = column.kind == "embedding" and not column.encoder_is_exported
        specs[key] = typed[key] if is_vector else tf.TensorSpec(shape, dtype, key)
    return specs


def raw_columns(schema: Schema, given: Tensors) -> Tensors:
    """Turns the tensors of `input_specs` into those of `column_specs`, or checks an array.

    Windows come out end to end. A text that the export embeds itself is left as text.
    """
    if schema.inputs:
        pairs = zip(schema.input_names, schema.inputs, strict=True)
        parts = [
            tf.reshape(tf.cast(_finite(given[key], key), tf.float32), [-1, each.size]) * each.scale
            for key, each in pairs
        ]
        return {ARRAY_KEY: tf.concat(parts, axis=1)}
    if not schema.is_table:
        return {ARRAY_KEY: _finite(given[ARRAY_KEY], ARRAY_KEY)}
    if schema.window:
        given = {key: tf.reshape(values, [-1]) for key, values in given.items()}
    if schema.task.continues_text:
        [(key, texts)] = given.items()
        marked = _normalised(texts + END_MARK)
        lengths = tf.strings.length(marked) - len(END_MARK)
        return {key: tf.strings.substr(marked, tf.zeros_like(lengths), lengths)}
    # Like columns go together: operations for each would make a wide table's graph huge.
    numbers = [column for column in schema.columns if column.kind == "number"]
    keys = [key for key, values in given.items() if values.dtype == tf.string]
    raw = {key: _finite(values, key) for key, values in given.items() if values.shape.rank == 2}
    if numbers:
        matrix = _numbers(numbers, tf.stack([given[column.key] for column in numbers]))
        raw.update(zip((column.key for column in numbers), tf.unstack(matrix), strict=True))
    if keys:
        raw |= _from_texts(schema, {key: given[key] for key in keys})
    return raw


def _from_texts(schema: Schema, given: Tensors) -> Tensors:
    """Turns text inputs into raw columns. The patterns are slow, so each text is parsed once."""
    matrix, positions = tf.stack(list(given.values())), {key: n for n, key in enumerate(given)}
    distinct, indices = tf.unique(tf.reshape(matrix, [-1]))
    normal, indices = _normalised(distinct), tf.reshape(indices, tf.shape(matrix))

    def converted(keys: list[str], convert: Callable[[tf.Tensor], tf.Tensor]) -> list[tf.Tensor]:
        own = tf.gather(indices, [positions[key] for key in keys])
        used, places = tf.unique(tf.reshape(own, [-1]))
        values = tf.gather(convert(tf.gather(normal, used)), tf.reshape(places, tf.shape(own)))
        return tf.unstack(values, len(keys))

    alike: dict[object, list[Column]] = collections.defaultdict(list)
    for column in (column for column in schema.columns if column.key in given):
        is_date = column.kind == "date"  # It has an origin of its own, and is named in an error.
        alike[column.key if is_date else (column.kind, column.format)].append(column)
    raw: Tensors = {}
    seconds: Tensors = {}
    for columns in alike.values():
        keys = [column.key for column in columns]
        typed = functools.partial(_typed_strings, columns[0])
        raw.update(zip(keys, converted(keys, typed), strict=True))
    for column in (column for column in schema.columns if column.source_key):
        if (source := column.source_key) not in seconds:
            [seconds[source]] = converted([source], functools.partial(_own_clock, column))
        raw[column.key] = _calendar(times.part_of(column.name), seconds[source])
    return raw


def _own_clock(column: Column, values: tf.Tensor) -> tf.Tensor:
    """Parses dates as seconds since 1970 on their own clock, from which --calendar counts."""
    seconds, offsets = _seconds(column, _blank_if_missing(column, values), is_strict=True)
    offsets = dates.own_offsets(offsets)
    return tf.where(tf.math.is_nan(offsets), seconds, seconds + offsets)


def _calendar(part: str, seconds: tf.Tensor) -> tf.Tensor:
    indices = tf.where(
        tf.math.is_nan(seconds), np.float64(-1), times.calendar_indices(part, seconds)
    )
    return tf.gather(["", *times.CALENDAR[part]], tf.cast(indices, tf.int32) + 1)


def _finite(values: tf.Tensor, key: str) -> tf.Tensor:
    if not values.dtype.is_floating:
        return values
    return tf.debugging.check_numerics(values, f"{key} must be finite")


def _numbers(columns: list[Column], values: tf.Tensor) -> tf.Tensor:
    """Bounds and centres numbers, with NaN for missing ones. `values` has a row for each column."""
    named = [numerals.named_numbers(column.format.missing_values) for column in columns]
    is_missing = ~tf.math.is_finite(tf.cast(values, tf.float32))
    for number in sorted(
        {number for numbers in named for number in numbers if np.isfinite(number)}
    ):
        applies = np.array([[number in numbers] for numbers in named])
        is_missing |= tf.equal(values, tf.cast(np.float64(number), values.dtype)) & applies
    origin, mean, scale = np.array(
        [[(c.origin,), (c.mean,), (c.scale,)] for c in columns]
    ).swapaxes(0, 1)
    bounds = (mean - MOST_DEVIATIONS * scale, mean + MOST_DEVIATIONS * scale)
    centred = tf.clip_by_value(tf.cast(values, tf.float64), *bounds) - origin
    return tf.where(is_missing, np.nan, tf.cast(centred, tf.float32))


@overridable
def _normalised(values: tf.Tensor) -> tf.Tensor:
    # Plain ASCII without a space at either end, as most cells are, is normal already.
    unusual = tf.where(~tf.strings.regex_full_match(values, "([!-~]([ -~]*[!-~])?)?"))
    normal = composed(_rewritten(tf.gather_nd(values, unusual), cells.INVISIBLE))
    return tf.tensor_scatter_nd_update(values, unusual, normal)


def _blank_if_missing(column: Column, values: tf.Tensor) -> tf.Tensor:
    if not (named := cells.as_compared(column.format.missing_values)):
        return values
    return tf.where(_among(_rewritten(values, [cells.WHOLE_NUMBER]), named), "", values)


@overridable
def _typed_strings(column: Column, values: tf.Tensor) -> tf.Tensor:
    values = _blank_if_missing(column, values)
    whole = _rewritten(values, [cells.WHOLE_NUMBER])
    if column.kind == "boolean":
        otherwise = tf.where(_among(whole, (*cells.FALSE, "0")), 0.0, np.nan)
        return tf.where(_among(whole, (*cells.TRUE, "1")), 1.0, otherwise)
    if column.kind == "date":
        seconds, _ = _seconds(column, values, is_strict=not column.is_constant)
        return tf.cast(seconds / 86400 - np.float64(column.origin), tf.float32)
    if column.kind in ("category", "hashed"):
        return tf.where(
            _among(values, cells.missing_words()),
            "",
            values if column.format.keeps_zeros else whole,
        )
    return tf.where(_among(values, cells.missing_words()), "", values)


def _seconds(column: Column, values: tf.Tensor, is_strict: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """Parses dates as seconds since 1970 in UTC, with NaN for missing ones, and their offsets.

    The export cannot warn, so with `is_strict` any other text is an error.
    """
    known = column.format
    text = _rewritten(tf.strings.lower(values, "utf-8"), dates.rules(known.date_order))
    words = tf.where(tf.strings.regex_full_match(text, dates.EIGHT_NUMBERS), text, "0 " * 7 + "0")
    fields = tf.strings.to_number(
        tf.reshape(tf.strings.split(words).flat_values, [-1, 8]), tf.float64
    )
    offsets, first_year = dates.offset_seconds(fields[:, -1], tf.where), known.first_year
    clock = dates.seconds_since_1970(
        tf.unstack(fields, axis=1), first_year or dates.FIRST_YEAR, tf.where
    )
    seconds = clock - offsets
    checks = []
    if is_strict:
        markers = [*cells.blank_words(), *(word.lower() for word in known.stray_words)]
        is_missing = _among(values, markers) | tf.equal(text, dates.PLACEHOLDER)
        is_wrong = tf.math.is_nan(seconds) & ~is_missing
        if not first_year:
            is_wrong |= (fields[:, 0] < 100) & dates.lie_years_ahead(seconds, tf.timestamp())
        unreadable = tf.boolean_mask(values, is_wrong)
        message = f"{column.input_key} must be a date such as 2024-12-31T23:59:00Z, not"
        checks.append(tf.debugging.Assert(tf.equal(tf.size(unreadable), 0), [message, unreadable]))
    for named in dates.named_dates(known.missing_values, known.date_order, known.first_year):
        seconds = tf.where(tf.equal(seconds, np.float64(named)), np.float64(np.nan), seconds)
    with tf.control_dependencies(checks):
        return tf.identity(seconds), offsets


def _rewritten(values: tf.Tensor, rules: Iterable[tuple[str, str]]) -> tf.Tensor:
    for pattern, replacement in rules:
        values = tf.strings.regex_replace(values, pattern, replacement)
    return values


def _among(values: tf.Tensor, texts: Iterable[str]) -> tf.Tensor:
    lowered = tf.strings.lower(values, "utf-8")
    return tf.reduce_any(tf.equal(lowered[..., None], list(texts)), axis=-1)
