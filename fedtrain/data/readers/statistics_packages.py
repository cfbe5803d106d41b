"""The files of Stata, SPSS and SAS, read by pyreadstat. Their missing codes count as missing."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from fedtrain.data import limits
from fedtrain.data.examples import Table
from fedtrain.data.readers import files, frames
from fedtrain.data.reading import Reading
from fedtrain.errors import UserError, first_line, listing

log = logging.getLogger(__name__)

# For each ending, this has the name of pyreadstat's function.
FUNCTIONS = {
    ".dta": "read_dta", ".sav": "read_sav", ".zsav": "read_sav", ".por": "read_por",
    ".sas7bdat": "read_sas7bdat", ".xpt": "read_xport",
}  # fmt: skip
# Stata counts months, quarters and half-years from 1960, and pyreadstat leaves those as numbers.
_MONTHS_IN_A_PERIOD = {"m": 1, "q": 3, "h": 6}


def read_package(path: Path, settings: Reading) -> Table:
    import pyreadstat

    ending, catalog = files.suffix(path), path.with_suffix(".sas7bcat")
    if ending != path.suffix.lower():
        raise UserError(f"{path} is compressed; unpack it first.")
    read = getattr(pyreadstat, FUNCTIONS[ending])
    options = (
        {} if settings.encoding == "utf-8" or ending == ".por" else {"encoding": settings.encoding}
    )
    try:
        about = read(str(path), metadataonly=True, **options)[1]
        limits.COLUMNS.check(about.number_columns, path)
        limits.UNPACKED_BYTES.check(8 * about.number_columns * (about.number_rows or 0), path)
        frame, about = read(str(path), **options)
        labels = dict(about.variable_value_labels)
        # SAS keeps its value labels in a catalog, which goes by the formats of the columns.
        for found in filter(Path.is_file, (catalog.with_stem("formats"), catalog)):
            formats = pyreadstat.read_sas7bcat(str(found))[1].value_labels
            labels |= {n: formats[f] for n, f in about.variable_to_label.items() if f in formats}
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Check the file.") from None
    columns = {
        name: _as_shown(column, labels.get(name, {}), about.original_variable_types.get(name) or "")
        for name, column in frame.items()
    }
    return frames.from_frame(pd.DataFrame(columns), path)


def _as_shown(column: pd.Series, labels: Mapping[object, str], display: str) -> pd.Series:
    """Returns a column as its own program shows it.

    Value labels take the place of the codes if every code has one. Otherwise the column is a
    quantity with a few notes, such as a scale with words at its ends.
    """
    present = column[column.notna() & (column != "")]
    noted = [value for value in present.unique() if value in labels]
    if noted and len(noted) == present.nunique():
        return column.map(labels).astype(object)
    if noted:
        log.warning(
            "Only some values of column %r have a label (%s), so all count as they are. If they "
            "mean no value, name them in --missing_values.",
            column.name, listing(f"{value}: {labels[value]}" for value in noted),
        )  # fmt: skip
    if period := re.match(r"%-?t([mqh])", display):
        months = (present.astype(int) * _MONTHS_IN_A_PERIOD[period[1]]).map(
            pd.Period("1960-01").__add__
        )
        return months.astype(str).reindex(column.index)
    if re.match(r"%-?tw", display):
        year, week = divmod(present.astype(int), 52)
        return ((1960 + year).astype(str) + "w" + (week + 1).astype(str)).reindex(column.index)
    # These programs store whole numbers as floats, and a class must be called 1 and not 1.0.
    is_whole = pd.api.types.infer_dtype(present) in ("floating", "integer", "mixed-integer-float")
    is_whole = is_whole and ((present % 1 == 0) & (present.abs() < 2**53)).all()
    return column.astype(float).astype("Int64") if is_whole else column
