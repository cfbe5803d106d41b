"""Reads many small CSV files of one layout at once, since each query has a cost of its own."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

from fedtrain.data.examples import Examples, Table
from fedtrain.data.readers import files, text_files
from fedtrain.data.reading import Reading

_FEWEST_FILES = 10


def read_like(
    first: Examples | Table, paths: Sequence[Path], settings: Reading
) -> list[Table] | None:
    """Returns a table for each text file in `paths`, of which the first has been read alone.

    The result is None unless each is that file's header followed by whole rows. Reading them one by
    one then makes sense of titles, other orders of columns and mistakes.
    """
    if len(paths) < _FEWEST_FILES or settings.is_large:
        return None
    if not isinstance(first, Table) or not first.spans or first.frame.shape[1] < 2:
        return None
    usual = "\t" if files.suffix(paths[0]) == ".tsv" else ","
    grids = text_files.read_together(
        paths, first.separator or settings.separator or usual, settings
    )
    if not grids:
        return None
    header, names = grids[0].iloc[0].tolist(), list(first.frame.columns)
    has_header = [cell.strip() for cell in header] == names
    if len(header) != len(names) or len(grids[0]) - has_header != len(first):
        return None
    for grid in grids:
        # The header stands at the top and nowhere else, or the files have none at all.
        cells = grid.iloc[:, 0].tolist()
        is_name = [cell.strip().lstrip("\ufeff") == names[0] for cell in cells]
        if sum(is_name) != has_header or (has_header and grid.iloc[0].tolist() != header):
            return None

    read_alone = functools.cache(lambda path: text_files.read_text(path, settings))

    def locate(path: Path, row: int) -> str:
        return read_alone(path).locate(row)

    tables = []
    for path, grid in zip(paths, grids, strict=True):
        frame = grid.iloc[int(has_header) :]
        frame.columns, frame.index = first.frame.columns, range(len(frame))
        spans, where = (range(len(frame)),), functools.partial(locate, path)
        tables.append(Table(frame, where, spans=spans, separator=first.separator))
    return tables
