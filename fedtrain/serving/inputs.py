"""Does for a caller of the export what the readers do for a file: makes its values raw columns."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from fedtrain.bridge import tf
from fedtrain.data.schema import ARRAY_KEY, Column, Schema
from fedtrain.data.tables import cells, dates, numerals
from fedtrain.data.tables.encoding import raw_specs
from fedtrain.serving.composition import composed

Tensors = dict[str, tf.Tensor]

_MOST_DEVIATIONS = 1e12  # A number is held within these, so that the model cannot overflow.


def input_specs(schema: Schema, numbers: tf.DType) -> dict[str, tf.TensorSpec]:
    """The tensors that the export takes, by name."""
    specs = raw_specs(schema)
    for column in schema.columns:
        if column.kind != "embedding" or column.encoder_is_exported:
            dtype = numbers if column.kind == "number" else tf.string
            specs[column.key] = tf.TensorSpec([None], dtype, column.key)
    return specs


def raw_columns(schema: Schema, given: Tensors) -> Tensors:
    """Takes the tensors of `input_specs`. A text that the export embeds itself is left as text."""
    if not schema.is_table:
        return {ARRAY_KEY: _finite(given[ARRAY_KEY], ARRAY_KEY)}
    # Like columns go together: operations for each would make a wide table's graph huge.
    numbers = [column for column in schema.columns if column.kind == "number"]
    texts = [column for column in schema.columns if given[column.key].dtype == tf.string]
    raw = {
        c.key: _finite(given[c.key], c.key) for c in schema.columns if given[c.key].shape.rank == 2
    }
    if numbers:
        matrix = _numbers(numbers, tf.stack([given[column.key] for column in numbers]))
        raw.update(zip((column.key for column in numbers), tf.unstack(matrix), strict=True))
    if texts:
        matrix = _tidied(schema, tf.stack([given[column.key] for column in texts]))
        for column, values in zip(texts, tf.unstack(matrix, len(texts)), strict=True):
            raw[column.key] = _typed(column, values, schema.is_of_format_1)
    return raw


def _finite(values: tf.Tensor, key: str) -> tf.Tensor:
    if not values.dtype.is_floating:
        return values
    return tf.debugging.check_numerics(values, f"{key} must be finite")


def _numbers(columns: list[Column], values: tf.Tensor) -> tf.Tensor:
    """`values` has a row for each column."""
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
    bounds = (mean - _MOST_DEVIATIONS * scale, mean + _MOST_DEVIATIONS * scale)
    centred = tf.clip_by_value(tf.cast(values, tf.float64), *bounds) - origin
    return tf.where(is_missing, np.nan, tf.cast(centred, tf.float32))


def _tidied(schema: Schema, values: tf.Tensor) -> tf.Tensor:
    if schema.is_of_format_1:
        return _rewritten(values, [(r"^[\s\pZ]+|[\s\pZ]+$", "")])
    flat = composed(_rewritten(tf.reshape(values, [-1]), cells.INVISIBLE))
    return tf.reshape(flat, [values.shape[0], tf.shape(values)[1]])


def _typed(column: Column, values: tf.Tensor, is_of_format_1: bool) -> tf.Tensor:
    whole = _rewritten(values, [cells.WHOLE_NUMBER])
    if named := cells.as_compared(column.format.missing_values):
        is_named = _among(whole, named)
        values, whole = tf.where(is_named, "", values), tf.where(is_named, "", whole)
    if column.kind == "boolean":
        otherwise = tf.where(_among(whole, (*cells.FALSE, "0")), 0.0, np.nan)
        return tf.where(_among(whole, (*cells.TRUE, "1")), 1.0, otherwise)
    if column.kind == "date":
        return _days(column, values, is_strict=not (is_of_format_1 or column.is_constant))
    if column.kind in ("category", "hashed"):
        return tf.where(_among(values, cells.MISSING), "", whole)
    return values if is_of_format_1 else tf.where(_among(values, cells.MISSING), "", values)


def _days(column: Column, values: tf.Tensor, is_strict: bool) -> tf.Tensor:
    """The export cannot warn, so a text that is neither a date nor a known gap is an error."""
    known = column.format
    text = _rewritten(tf.strings.lower(values, "utf-8"), dates.rules(known.date_order))
    words = tf.where(tf.strings.regex_full_match(text, dates.EIGHT_NUMBERS), text, "0 " * 7 + "0")
    fields = tf.strings.to_number(
        tf.reshape(tf.strings.split(words).flat_values, [-1, 8]), tf.float64
    )
    seconds = dates.seconds_since_1970(
        tf.unstack(fields, axis=1), known.first_year or dates.FIRST_YEAR, tf.where
    )
    checks = []
    if is_strict:
        gaps = [*cells.BLANKS, *(word.lower() for word in known.stray_words)]
        is_gap = _among(values, gaps) | tf.equal(text, dates.PLACEHOLDER)
        unreadable = tf.boolean_mask(values, tf.math.is_nan(seconds) & ~is_gap)
        message = f"{column.key} must be a date such as 2024-12-31T23:59:00Z, not"
        checks.append(tf.debugging.Assert(tf.equal(tf.size(unreadable), 0), [message, unreadable]))
    for named in dates.named_dates(known.missing_values, known.date_order, known.first_year):
        seconds = tf.where(tf.equal(seconds, np.float64(named)), np.float64(np.nan), seconds)
    with tf.control_dependencies(checks):
        return tf.cast(seconds / 86400 - np.float64(column.origin), tf.float32)


def _rewritten(values: tf.Tensor, rules: Iterable[tuple[str, str]]) -> tf.Tensor:
    for pattern, replacement in rules:
        values = tf.strings.regex_replace(values, pattern, replacement)
    return values


def _among(values: tf.Tensor, spellings: Iterable[str]) -> tf.Tensor:
    lowered = tf.strings.lower(values, "utf-8")
    return tf.reduce_any(tf.equal(lowered[..., None], list(spellings)), axis=-1)
