"""How format 1 read files, where it differs from format 2. `reading.py` applies these."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import marshal
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps

from fedtrain.data.examples import Examples, Table
from fedtrain.data.readers import arrays
from fedtrain.data.reading import Reading
from fedtrain.data.schema import Column, Schema
from fedtrain.migrations import format_1_columns
from fedtrain.migrations.exports import FORMAT_1
from fedtrain.migrations.format_2 import nothing, unchanged
from fedtrain.system import references
from fedtrain.system.overrides import Overrides

if TYPE_CHECKING:
    from fedtrain.bridge import tf


def _schema(today: Callable[..., Schema], *arguments: object) -> Schema:
    schema = today(*arguments)
    columns = tuple(
        dataclasses.replace(column, is_constant=False, origin=0.0, has_pairs=False)
        for column in schema.columns
    )
    return dataclasses.replace(schema, columns=columns)


def _npz_without_weights(today: object, path: Path, settings: Reading) -> Examples | Table:
    with np.load(path, allow_pickle=False) as archive:
        return arrays.from_arrays({n: archive[n] for n in archive.files if n != "w"}, str(path))


def _pixels(today: object, image: Image.Image, in_colour: bool) -> np.ndarray:
    """Reads pixels as format 1 did, which ignored transparency and did not scale a 16-bit PGM."""
    upright = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        return np.asarray(upright) / 65535
    is_wide = image.mode in ("I", "F")
    return np.asarray(upright if is_wide else upright.convert("RGB" if in_colour else "L"))


def _cell_text(today: object, value: object) -> str:
    """Gives a number with three decimals a fourth, as format 1 did to tell it from thousands."""
    text = str(value)
    return text + "0" if isinstance(value, float) and text[-4:-3] == "." else text


def _typed_in_export(
    today: Callable[..., tf.Tensor], column: Column, values: tf.Tensor
) -> tf.Tensor:
    """Keeps a text that means "missing", and accepts an unreadable date, as format 1 did."""
    if column.kind in ("text", "embedding"):
        return values
    return today(dataclasses.replace(column, is_constant=True), values)


def _stripped_in_export(today: object, values: tf.Tensor) -> tf.Tensor:
    from fedtrain.bridge import tf

    return tf.strings.regex_replace(values, r"^[\s\pZ]+|[\s\pZ]+$", "")


def _digest_of_source(today: Callable[[object, str], str], code: object, flag: str) -> str:
    """Hashes a function's source without the values that it reads, as format 1 did."""
    if isinstance(code, str) and references.file_of(code, flag):
        return today(code, flag)
    if isinstance(code, str) or callable(code):
        function = references.load(code, flag)
        try:
            content = inspect.getsource(function).encode()
        except (OSError, TypeError):  # It was typed at a prompt, or is not a plain function.
            content = marshal.dumps(getattr(getattr(function, "__code__", None), "co_code", b""))
    else:
        content = re.sub(" at 0x[0-9a-f]+", "", repr(code)).encode()
    return hashlib.sha256(content).hexdigest()


# These give the values of format 1's cells and pixels.
VALUES: Overrides = {
    "conventions_in_force": lambda today: FORMAT_1,
    "column_reader": lambda today, *arguments: format_1_columns.ColumnReader(*arguments),
    "tidied": unchanged,
    "_pixels": _pixels,
    "_cell_text": _cell_text,
    # A workbook's cells were all text, and a merged range filled only its first.
    "table_in": lambda today, grid, locate, settings, source, typed=None: today(
        grid, locate, settings, source
    ),
    "remembered": lambda today, settings: {
        **today(settings), "decimal": settings.decimal, "date_order": settings.date_order
    },
    "_typed_strings": _typed_in_export,
    "_normalised": _stripped_in_export,
}  # fmt: skip

# These find the files and rows that a run of format 1 began with, and know its code.
ROWS: Overrides = {
    "Schema.fit": _schema,
    "read_npz": _npz_without_weights,
    "_is_hidden": nothing,
    "_without_repeats": unchanged,
    "_without_test_files": unchanged,
    "_with_partition_columns": unchanged,
    "_best_separator": unchanged,
    "_refuse_repeated_header": nothing,
    "refuse_in_training": nothing,
    "refuse_for_model": nothing,
    "with_pinned_encoder": unchanged,
    "fingerprint": _digest_of_source,
}
