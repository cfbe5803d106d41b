"""Has the files of a stored run or export read as its own release read them.

Its weights fit those values, and a run is known by their digest. Each table below names functions
that are marked `overridable`, and gives the version that takes the place of today's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import inspect
import marshal
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np
from PIL import Image, ImageOps

from fedtrain.config import Config
from fedtrain.data.examples import Examples, Table
from fedtrain.data.readers import arrays
from fedtrain.data.reading import Reading
from fedtrain.data.schema import Column, Schema
from fedtrain.migrations import format_1_columns
from fedtrain.migrations.exports import FORMAT_1
from fedtrain.system import overrides, references
from fedtrain.system.overrides import Overrides

if TYPE_CHECKING:
    from fedtrain.bridge import tf

_Value = TypeVar("_Value")
_WORDS_OF_FORMAT_2 = 256  # It read no more of a text.


def for_model(schema: Schema | None) -> contextlib.AbstractContextManager[None]:
    """Returns the context in which data is read for an exported model, or its export is written."""
    return overrides.applied(_VALUES if schema and schema.conventions == FORMAT_1 else {})


def for_run(manifest: Mapping[str, object]) -> contextlib.AbstractContextManager[None]:
    """Returns the context in which a stored run is resumed."""
    of_format_2 = _of_format_2(str(manifest["data"]))
    by_version = {1: {**of_format_2, **_VALUES, **_ROWS}, 2: of_format_2}
    return overrides.applied(by_version.get(cast(int, manifest["format_version"]), {}))


def options_of_run(config: Config, manifest: Mapping[str, object]) -> Config:
    """Gives a run's command the defaults that only its own release had."""
    if manifest["format_version"] != 1:
        return config
    stored = cast(Mapping[str, object], manifest["settings"])
    return dataclasses.replace(
        config.with_defaults(clip_norm=stored["clip_norm"]),  # It clipped on a table by default.
        # It guessed the task from the numbers even where folders or one-hot rows name classes.
        task=str(stored["task"]) if config.task == "auto" else config.task,
        # Its sweeps left --partition out of a central backend's runs.
        partition=config.partition if config.federated else None,
    )


def _of_format_2(digest: str) -> Overrides:
    def with_few_words(today: Callable[..., Column], *arguments: object) -> Column:
        column = today(*arguments)
        is_text = column.kind == "text"
        return dataclasses.replace(column, words=_WORDS_OF_FORMAT_2) if is_text else column

    def fingerprint(today: Callable[[Examples], str], examples: Examples) -> str:
        """Falls back on the digest that pandas 2 gave, which told -0.0 from 0.0."""
        if (found := today(examples)) in digest:
            return found
        with overrides.applied({"_without_signed_zeros": _unchanged}):
            return today(examples)

    return {
        "_fit_column": with_few_words,
        "Column.continued": with_few_words,
        "Examples.fingerprint": fingerprint,
    }


def _unchanged(today: object, first: _Value, *others: object) -> _Value:
    return first


def _nothing(today: object, *arguments: object) -> None:
    return None


def _schema(today: Callable[..., Schema], *arguments: object) -> Schema:
    schema = today(*arguments)
    columns = tuple(
        dataclasses.replace(column, is_constant=False, origin=0.0, has_pairs=False)
        for column in schema.columns
    )
    return dataclasses.replace(schema, columns=columns, conventions=FORMAT_1)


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
_VALUES: Overrides = {
    "column_reader": lambda today, *arguments: format_1_columns.ColumnReader(*arguments),
    "tidied": _unchanged,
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
_ROWS: Overrides = {
    "Schema.fit": _schema,
    "read_npz": _npz_without_weights,
    "_is_hidden": _nothing,
    "_without_repeats": _unchanged,
    "_without_test_files": _unchanged,
    "_with_partition_columns": _unchanged,
    "_best_separator": _unchanged,
    "_refuse_repeated_header": _nothing,
    "refuse_in_training": _nothing,
    "refuse_for_model": _nothing,
    "with_pinned_encoder": _unchanged,
    "fingerprint": _digest_of_source,
}
