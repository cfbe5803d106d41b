"""Excel's workbooks. A cell keeps its type, so a number is never read by a decimal mark."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import statistics
from pathlib import Path
from typing import IO, TYPE_CHECKING
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from fedtrain.data import limits
from fedtrain.data.examples import Table
from fedtrain.data.readers import files, frames, grid
from fedtrain.data.reading import Reading
from fedtrain.data.tables.cells import TEXT
from fedtrain.errors import UserError, listing
from fedtrain.system.overrides import overridable
from fedtrain.system.refusals import refuse_in_a_new_run

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.worksheet.worksheet import Worksheet

log = logging.getLogger(__name__)

_TOP_ROWS = 50


def read_workbook(path: Path, settings: Reading) -> Table:
    from openpyxl.reader.excel import ExcelReader  # It is slow to import.

    files.check_archive(path)
    with path.open("rb") as file:
        reader = ExcelReader(file, read_only=True, data_only=True)
        reader.read()
        sheet = _sheet(reader.wb, path, settings)
        source, values = f"{path}, sheet {sheet.title!r}", _values(sheet, path)
        parts = {about.name: part.target for about, part in reader.parser.find_sheets()}
        with reader.archive.open(parts[sheet.title]) as xml:
            markup = _Markup.of(xml)
    markup.check_formulas(source)

    filled = np.flatnonzero(pd.notna(values).any(axis=1))
    if not len(filled):
        raise UserError(f"{source} is empty; check --data.")
    first, end = filled[0], filled[-1] + 1
    texts = pd.DataFrame(values[first:end], dtype=object).map(_cell_text, na_action="ignore")

    def typed(start: int) -> pd.DataFrame:
        markup.fill_merged(values, first + start)
        values[: first + start] = None  # The header's text is no part of a column's type.
        return frames.with_text_columns(pd.DataFrame(values[first:end], dtype=object))

    return grid.table_in(
        texts.astype(TEXT).fillna(""),
        lambda row: f"{source}, row {first + row + 1}",
        settings,
        source,
        typed,
    )


def _sheet(book: Workbook, path: Path, settings: Reading) -> Worksheet:
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs state a wrong size, which would cut rows off.
    filled = {
        s.title: s for s in book.worksheets if any(v is not None for r in s.values for v in r)
    }
    if settings.sheet in filled:
        return filled[settings.sheet]
    if settings.sheet is None and len(filled) <= 1:
        return next(iter(filled.values()), book.worksheets[0])
    fitting = [s for s in filled.values() if settings.are_wanted_among(_header(s))]
    if settings.sheet is None and len(fitting) == 1:
        log.info("Of %s, the sheet %r is read; see --sheet.", path, fitting[0].title)
        return fitting[0]
    raise UserError(f"{path} has the sheets {listing(filled)}; choose one with --sheet.")


def _header(sheet: Worksheet) -> list[str]:
    """Returns the first row that is no title. A list of variables has their names in a column."""
    rows = ([str(v) for v in row if v is not None] for row in sheet.values)
    top = list(itertools.islice(filter(None, rows), _TOP_ROWS))
    most_in_a_title = min(statistics.median(map(len, top)) / 2, 2)
    return next(row for row in top if len(row) > most_in_a_title)


def _values(sheet: Worksheet, path: Path) -> np.ndarray:
    """A matrix of Python objects, with None for an empty cell."""
    rows: list[list[object]] = []
    width = 1
    for row in sheet.values:
        width = max(width, len(row))
        limits.UNPACKED_BYTES.check(8 * width * len(rows), path)
        rows.append([None if isinstance(v, str) and not v.strip() else v for v in row])
    values = np.full((len(rows), width), None, object)
    for index, row in enumerate(rows):
        values[index, : len(row)] = row
    return values


@overridable
def _cell_text(value: object) -> str:
    return str(value)


@dataclasses.dataclass(frozen=True)
class _Markup:
    """A sheet's merged ranges and formulas, which openpyxl omits in its read-only mode.

    Attributes:
      merged: ranges such as A2:A5.
      formulas: by cell, the value that was saved with its formula, or None.
    """

    merged: list[str]
    formulas: dict[str, str | None]

    @classmethod
    def of(cls, xml: IO[bytes]) -> _Markup:
        markup = cls([], {})
        for _, element in ElementTree.iterparse(xml):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                markup.merged.append(element.attrib["ref"])
            elif tag == "c" and element.find("{*}f") is not None:
                nothing = "" if element.get("t") == "str" else None
                markup.formulas[element.get("r", "?")] = element.findtext("{*}v") or nothing
            elif tag == "row":
                element.clear()
        return markup

    def fill_merged(self, values: np.ndarray, first_row: int) -> None:
        """Gives each cell of a merged range the value that it shows. Titles stay as they are."""
        from openpyxl.utils import range_boundaries

        for left, top, right, bottom in map(range_boundaries, self.merged):
            cells = values[top - 1 : bottom, left - 1 : right]
            if top > first_row and cells.size:
                cells[:] = cells[0, 0]

    def check_formulas(self, source: str) -> None:
        """Refuses formulas that have no saved value, and warns if all their values are 0.

        A library that writes formulas cannot work them out, so it saves one or the other.
        """
        remedy = "Open the workbook in a spreadsheet program, and save it."
        if unsaved := [cell for cell, value in self.formulas.items() if value is None]:
            refuse_in_a_new_run(
                f"{source} has formulas without a saved value: {listing(unsaved, 5)}. {remedy}"
            )
        elif len(self.formulas) > 1 and set(self.formulas.values()) == {"0"}:
            log.warning(
                "%s has formulas whose saved values are all 0: %s. %s",
                source, listing(self.formulas, 5), remedy,
            )  # fmt: skip
