"""Weka's ARFF. SciPy reads the attributes, and the rows are typed like those of any text file.

SciPy's own reading of rows takes ASCII only, drops extra cells in silence, and knows of quotes only
if the first row has some.
"""

from __future__ import annotations

import csv
import io
import re
from pathlib import Path

import pandas as pd

from fedtrain.data.examples import Table
from fedtrain.data.readers import grid
from fedtrain.data.tables.cells import TEXT
from fedtrain.errors import UserError

# Only whether an attribute is nominal matters here, and SciPy refuses strings and most dates.
_OTHER_TYPE = re.compile(r"""(?i)^(@attribute\s+('.*?'|\S+))\s+(string|date)\b.*""")


def is_arff(copy: Path) -> bool:
    with copy.open(encoding="utf-8") as text:
        return next(filter(_is_content, text), "").lstrip().lower().startswith("@relation")


def _is_content(line: str) -> bool:
    return line.strip()[:1] not in ("", "%")


def read_arff(copy: Path, path: Path) -> Table:
    with copy.open(encoding="utf-8") as text:
        lines = [(number, line.strip()) for number, line in enumerate(text, 1) if _is_content(line)]
    start = next(
        (i + 1 for i, (_, line) in enumerate(lines) if line.lower().startswith("@data")), 0
    )
    if not start:
        raise UserError(f"{path} has no line @data; check the file.")
    names, types = _attributes([line for _, line in lines[:start]], path)
    rows = [_cells(line, len(names), f"{path}, line {number}") for number, line in lines[start:]]
    frame = pd.DataFrame(rows, columns=grid.unique_names(names, path), dtype=TEXT)
    frame = frame.astype({n: "category" for n, kind in zip(frame, types) if kind == "nominal"})
    return Table(frame, lambda row: f"{path}, line {lines[start + row][0]}")


def _attributes(header: list[str], path: Path) -> tuple[list[str], list[str]]:
    from scipy.io import arff

    text = "\n".join(_OTHER_TYPE.sub(r"\1 numeric", line.replace('"', "'")) for line in header)
    try:
        _, about = arff.loadarff(io.StringIO(text + "\n"))
    except (OSError, ValueError, StopIteration, AttributeError) as error:
        raise UserError(f"Cannot read the attributes of {path}: {error}. Check them.") from None
    if "relational" in about.types() or not about.names():
        raise UserError(f"{path} has no attributes, or relational ones; flatten it.")
    return [name.strip("'") for name in about.names()], about.types()


def _cells(line: str, width: int, place: str) -> list[str]:
    if line.startswith("{"):
        raise UserError(f"{place} is a sparse row; save the file with all its cells, or as LibSVM.")
    quote = re.search(r"""(?:^|,)\s*(['"])""", line)
    separator = "," if "," in line else "\t"
    [cells] = csv.reader(
        [line],
        delimiter=separator,
        quotechar=quote[1] if quote else "'",
        escapechar="\\",
        skipinitialspace=True,
    )
    if len(cells) == width + 1 and not cells[-1]:
        cells.pop()
    if len(cells) != width:
        raise UserError(f"{place} has {len(cells)} cells for {width} attributes; correct it.")
    return cells
