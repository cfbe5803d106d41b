"""The one encoding of raw columns, as TensorFlow operations that training and the export share.

    raw columns --store--> a narrow float32 matrix --expand--> the model's input

Training stores all rows once and expands a batch at a time, so a column with many categories costs
one value per row, and a text of any length one bit for each hash bucket. A reader makes the raw
columns from a file, and `serving/inputs.py` from what a caller hands to the export.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from fedtrain.bridge import tf
from fedtrain.data.schema import ARRAY_KEY, BITS_PER_VALUE, Column, Schema
from fedtrain.tasks import tokens

_WORD = r"([\pL\pM]+|\pN+|\S)"
VALUES, INDEX, BITS = range(3)  # These are the forms in which a column can be stored.
_MOST_RUNS = 16
_VALUES_PER_SLICE = 4_000_000


def raw_specs(schema: Schema) -> dict[str, tf.TensorSpec]:
    """Returns the specs of a trained model's inputs: typed columns, or else stored examples."""
    if not schema.is_flat_table:
        return {ARRAY_KEY: tf.TensorSpec([None, *schema.stored_shape], schema.dtype, ARRAY_KEY)}
    return column_specs(schema)


def column_specs(schema: Schema) -> dict[str, tf.TensorSpec]:
    """Returns each typed column's spec. A scalar is a number less its column's `origin`, or NaN."""
    return {
        column.key: tf.TensorSpec(
            [None, column.size] if column.kind == "embedding" else [None],
            tf.float32 if is_dense(column) else tf.string,
            column.key,
        )
        for column in schema.columns
    }


def expand(schema: Schema, stored: tf.Tensor) -> tf.Tensor:
    """Turns a batch of stored examples into the model's input."""
    if schema.window:
        rows = _expand_rows(schema, tf.reshape(stored, [-1, *schema.row_shape]))
        return with_last_known_labels(schema, tf.reshape(rows, [-1, *schema.input_shape]))
    if not schema.is_flat_table:
        is_scaled = stored.dtype == tf.uint8 and schema.scales_bytes
        return tf.cast(stored, tf.float32) * (1 / 255) if is_scaled else tf.cast(stored, tf.float32)
    return _expand_rows(schema, stored)


def label_inputs(schema: Schema) -> dict[str, int]:
    """Returns each numeric label's index in a window's row. Its missing indicator comes next."""
    starts = itertools.accumulate((column.width for column in schema.columns), initial=0)
    return {c.name: at for c, at in zip(schema.columns, starts) if c.is_label and c.is_scalar}


def with_last_known_labels(schema: Schema, windows: tf.Tensor) -> tf.Tensor:
    """Fills a label that is missing from a window's last row with its latest known value.

    That is the input on which a forecast leans most.
    """
    length, width = schema.input_shape
    places = np.arange(1, length + 1, dtype=np.float32)
    for at in label_inputs(schema).values():
        known = (1 - windows[:, :, at + 1]) * places
        is_latest = tf.cast(tf.equal(known, tf.reduce_max(known, 1, keepdims=True)), tf.float32)
        latest = tf.reduce_sum(windows[:, :, at] * is_latest, axis=1)
        here = np.zeros((length, width), np.float32)
        here[-1, at] = 1
        windows += (latest * windows[:, -1, at + 1])[:, None, None] * here
    return windows


def _expand_rows(schema: Schema, stored: tf.Tensor) -> tf.Tensor:
    columns = list(schema.columns)
    if len(list(itertools.groupby(columns, stored_form))) <= _MOST_RUNS:
        return _expand_runs(columns, stored)
    # Operations for each run of like columns would make a wide table's graph huge.
    grouped = sorted(columns, key=stored_form)
    stored = _rearranged(stored, columns, grouped, lambda column: column.stored_width)
    return _rearranged(_expand_runs(grouped, stored), grouped, columns, lambda column: column.width)


def _expand_runs(all_columns: list[Column], stored: tf.Tensor) -> tf.Tensor:
    parts, start = [], 0
    for form, run in itertools.groupby(all_columns, stored_form):
        columns = list(run)
        end = start + sum(column.stored_width for column in columns)
        part = stored[:, start:end]
        if form != VALUES:
            part = (_scatter if form == INDEX else _unpack)(columns, tf.cast(part, tf.int32))
        parts.append(part)
        start = end
    return tf.concat(parts, axis=1)


def _rearranged(
    rows: tf.Tensor,
    order: Sequence[Column],
    wanted: Sequence[Column],
    width: Callable[[Column], int],
) -> tf.Tensor:
    """Reorders the values of rows, from their columns' `order` to the `wanted` one."""
    starts = dict(zip((c.key for c in order), itertools.accumulate(map(width, order), initial=0)))
    places = [starts[column.key] + i for column in wanted for i in range(width(column))]
    return rows if places == sorted(places) else tf.gather(rows, np.array(places), axis=1)


def is_dense(column: Column) -> bool:
    return column.is_scalar or column.kind == "embedding"


def stored_form(column: Column) -> int:
    return VALUES if is_dense(column) else BITS if column.kind == "text" else INDEX


def _unpack(columns: list[Column], packed: tf.Tensor) -> tf.Tensor:
    """Turns each bit of adjacent text columns, which all have one size, into an input."""
    size, padded = columns[0].size, columns[0].stored_width * BITS_PER_VALUE
    bits = tf.bitwise.bitwise_and(packed[..., None], 1 << np.arange(BITS_PER_VALUE, dtype=np.int32))
    bits = tf.reshape(tf.cast(bits > 0, tf.float32), [-1, len(columns), padded])
    return tf.reshape(bits[..., :size], [-1, len(columns) * size])


def _scatter(columns: list[Column], indices: tf.Tensor) -> tf.Tensor:
    """Puts a 1 at each index of adjacent columns in one operation; -1 puts nothing."""
    widths = [column.width for column in columns]
    offsets = np.cumsum([0, *widths[:-1]])
    rows, width = tf.shape(indices)[0], sum(widths)
    flat = tf.where(indices < 0, -1, indices + offsets + width * tf.range(rows)[:, None])
    ones = tf.ones_like(flat, tf.float32)
    return tf.reshape(tf.math.unsorted_segment_sum(ones, flat, rows * width), [rows, width])


class Encoder(tf.Module):
    """Encodes raw columns as a model's input. It is a module, since it holds a lookup table."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        # The function hides the schema from tf.Module, which would try to save it.
        self._schema = functools.partial(lambda: schema)
        # One table serves all columns: each one adds several functions to an export.
        indices = {
            _prefix(column) + word: index
            for column in schema.columns
            if column.kind in ("category", "tokens")
            for index, word in enumerate(column.vocabulary)
        }
        self._table = None
        if indices:
            values = np.array([*indices.values()], np.int64)
            entries = tf.lookup.KeyValueTensorInitializer(list(indices), values)
            self._table = tf.lookup.StaticHashTable(entries, default_value=-1)

    def __call__(self, raw: dict[str, tf.Tensor]) -> tf.Tensor:
        """Turns the tensors of `raw_specs` into the model's input."""
        schema = self._schema()
        return expand(schema, self.stored(raw) if schema.is_flat_table else raw[ARRAY_KEY])

    def stored(self, raw: dict[str, tf.Tensor]) -> tf.Tensor:
        """Turns the tensors of `column_specs` into a matrix of stored rows."""
        columns = self._schema().columns
        # Like columns go together: operations for each would make a wide table's graph huge.
        scalars = [column for column in columns if column.is_scalar]
        categories = [column for column in columns if column.kind == "category"]
        others = [c for c in columns if not c.is_scalar and c.kind != "category"]
        parts = [
            store(group, [raw[column.key] for column in group])
            for store, group in ((_stored_scalars, scalars), (self._indices, categories))
            if group
        ]
        parts += [self._store(column, raw[column.key]) for column in others]
        grouped = [*scalars, *categories, *others]
        return _rearranged(tf.concat(parts, axis=1), grouped, columns, lambda c: c.stored_width)

    def store(self, raw: dict[str, np.ndarray | pd.Categorical]) -> np.ndarray:
        """Returns all rows of a table in stored form. Each distinct text is encoded once."""
        schema = self._schema()
        if schema.tokenizer:
            return schema.tokenizer.sequences(raw[schema.columns[0].key])
        parts = []
        for are_scalars, run in itertools.groupby(schema.columns, lambda c: c.is_scalar):
            columns = list(run)
            if are_scalars:
                parts.append(_stored_scalars(columns, [raw[c.key] for c in columns]).numpy())
            else:
                parts += [self._store_distinct(column, raw[column.key]) for column in columns]
        return np.concatenate(parts, axis=1)

    def _store_distinct(self, column: Column, values: np.ndarray | pd.Categorical) -> np.ndarray:
        distinct, codes = values, slice(None)
        if isinstance(values, pd.Categorical):
            codes, used = pd.factorize(values.codes)
            distinct = values.categories[used].to_numpy(object)
        count = 1 + len(distinct) * column.stored_width // _VALUES_PER_SLICE
        parts = (self._store(column, tf.constant(part)) for part in np.array_split(distinct, count))
        return np.concatenate(list(parts))[codes]

    def _indices(self, columns: list[Column], values: list[tf.Tensor]) -> tf.Tensor:
        """The place of each category in its column's vocabulary, or -1."""
        assert self._table is not None
        words = tf.stack(list(map(as_in_training, columns, values)), axis=1)
        return tf.cast(self._table.lookup(tf.add(list(map(_prefix, columns)), words)), tf.float32)

    def _store(self, column: Column, values: tf.Tensor) -> tf.Tensor:
        if column.kind == "tokens":
            continues = self._schema().task.continues_text
            return column.tokenizer.sequences_in_graph(values, self._table, continues)
        if column.kind == "category":
            return self._indices([column], [values])
        if column.kind != "hashed":
            return store_without_vocabulary(column, values)
        values = as_in_training(column, values)
        buckets = tf.strings.to_hash_bucket_fast(values, column.size)
        indices = tf.where(tf.equal(values, ""), tf.constant(-1, tf.int64), buckets)
        return tf.cast(indices, tf.float32)[:, None]


def _prefix(column: Column) -> str:
    """Returns the prefix of a column's keys in the shared lookup table. Tokens need none."""
    return "" if column.kind == "tokens" else f"{column.key}="


def store_without_vocabulary(column: Column, values: tf.Tensor) -> tf.Tensor:
    """Returns the stored form of a raw scalar, text or embedding."""
    if column.kind == "embedding":
        return as_in_training(column, values) / column.scale
    if column.kind == "text":
        return _word_bits(column, as_in_training(column, values))
    return _stored_scalars([column], [values])


def _stored_scalars(columns: list[Column], values: list[tf.Tensor]) -> tf.Tensor:
    """Returns each scalar standardised, followed by its missing indicator and steps, if any."""
    numbers, missing = imputed(columns, tf.stack(list(map(as_in_training, columns, values)), 1))
    parts, order, next_step = [standardised(columns, numbers), missing], [], 2 * len(columns)
    for place, column in enumerate(columns):
        order += [place, *[len(columns) + place] * column.has_indicator]
        order += range(next_step, next_step := next_step + len(column.steps))
    if cuts := [cut - column.origin for column in columns for cut in column.steps]:
        owners = np.repeat(range(len(columns)), [len(column.steps) for column in columns])
        is_above = tf.gather(numbers, owners, axis=1) > np.array(cuts, np.float32)
        parts.append(tf.cast(is_above, tf.float32))
    return tf.gather(tf.concat(parts, axis=1), np.array(order), axis=1)


def imputed(columns: list[Column], numbers: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the numbers with the mean in place of each missing one, and 1 where that was so.

    `numbers` has the raw values of the scalar `columns` along its last axis, or is one such column.
    """
    missing = tf.math.is_nan(numbers)
    return tf.where(missing, _means(columns), numbers), tf.cast(missing, tf.float32)


def standardised(columns: list[Column], numbers: tf.Tensor) -> tf.Tensor:
    """Returns (number - mean) / deviation for the numbers that `imputed` gives."""
    return (numbers - _means(columns)) / np.array([c.scale for c in columns], np.float32)


def _means(columns: list[Column]) -> np.ndarray:
    return np.array([column.mean - column.origin for column in columns], np.float32)


def as_in_training(column: Column, values: tf.Tensor) -> tf.Tensor:
    """Replaces a constant column's values by its constant, as no weight was trained for others."""
    if not column.is_constant:
        return values
    if column.kind == "embedding":
        return tf.zeros_like(values)
    if not column.is_scalar:
        return tf.fill(tf.shape(values), column.vocabulary[0] if column.vocabulary else "")
    only = tf.fill(tf.shape(values), np.float32(np.nan if column.missing == 1 else column.mean))
    return tf.where(tf.math.is_nan(values), values, only) if column.missing else only


def _word_bits(column: Column, text: tf.Tensor) -> tf.Tensor:
    """Sets a bit for the hash of each lower-cased word and sign, however many a text has.

    Numbers count by their number of digits.
    """
    text = tf.strings.regex_replace(tf.strings.lower(text, "utf-8"), r"\pZ", " ")
    text = tf.strings.regex_replace(text, r"\d", "0")
    if column.has_pairs:
        text = tf.strings.regex_replace(text, f"({tokens.UNSPACED})", r" \1 ")
    words = tf.strings.split(tf.strings.regex_replace(text, _WORD, r" \1 "))
    kept = words[:, : column.words] if column.words else words
    hashed, rows = kept.values, kept.value_rowids()
    if column.has_pairs:
        # Without spaces the words are not known, but most are one or two characters long.
        words = words[:, : column.words + 1] if column.words else words
        flat, owners = words.values, words.value_rowids()
        is_unspaced = tf.strings.regex_full_match(flat, tokens.UNSPACED)
        are_pairs = is_unspaced[:-1] & is_unspaced[1:] & tf.equal(owners[:-1], owners[1:])
        hashed = tf.concat([hashed, tf.boolean_mask(flat[:-1] + flat[1:], are_pairs)], 0)
        rows = tf.concat([rows, tf.boolean_mask(owners[1:], are_pairs)], 0)
    buckets = tf.strings.to_hash_bucket_fast(hashed, column.size)
    places, _ = tf.unique(rows * (column.stored_width * BITS_PER_VALUE) + buckets)
    bits = tf.gather(2 ** np.arange(BITS_PER_VALUE, dtype=np.float32), places % BITS_PER_VALUE)
    count = tf.size(text) * column.stored_width
    packed = tf.math.unsorted_segment_sum(bits, places // BITS_PER_VALUE, count)
    return tf.reshape(packed, [-1, column.stored_width])
