"""CSV output in which users' text cannot become a spreadsheet formula."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from fedtrain.errors import UserError
from fedtrain.runs import storage

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def _escaped(cell: object) -> object:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def as_csv(frame: pd.DataFrame) -> str:
    safe = frame.apply(
        lambda c: c if pd.api.types.is_numeric_dtype(c) else c.astype(object).map(_escaped)
    )
    return safe.rename(columns=_escaped).to_csv(index=False, lineterminator="\n")


def write_csv(path: Path, frame: pd.DataFrame) -> None:
    if path.exists() and not path.is_file():  # A device such as /dev/stdout must not be replaced.
        path.write_text(as_csv(frame), encoding="utf-8")
    else:
        storage.write_text(path, as_csv(frame))


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes the folder of an --output, and explains a failure to write there."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Choose another --output."
        ) from None
