"""Splits a CSV file of thousands of columns, for which DuckDB would set gigabytes aside."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from fedtrain.data import limits
from fedtrain.errors import UserError

FEWEST_COLUMNS = 2_000


def batches_of(
    copy: Path, path: Path, separator: str, quoting: bool, names: list[str], at_once: int
) -> Iterator[pa.Table]:
    """Yields the rows of a copy of `path` that are not blank. A short row ends in nulls.

    Raises:
      csv.Error: a quote is not closed at the end of its cell.
    """
    csv.field_size_limit(limits.LINE_CHARACTERS.most)
    style, width = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE, len(names)
    with copy.open(encoding="utf-8") as text:
        reader = csv.reader(
            text, delimiter=separator, quoting=style, skipinitialspace=True, strict=True
        )

        def padded(row: list[str]) -> list[str | None]:
            if any(map(str.strip, row[width:])):
                raise UserError(
                    f"{path}, line {reader.line_num} has {len(row)} cells where the table has "
                    f"{width} columns; correct the line, or set --separator."
                )
            return [*row[:width], *[None] * (width - len(row))]

        rows = map(padded, filter(None, reader))
        while batch := list(itertools.islice(rows, at_once)):
            yield pa.table([pa.array(cells, pa.large_string()) for cells in zip(*batch)], names)
