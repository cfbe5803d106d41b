"""Warns of typed columns and rows that are probably not what the user meant."""

from __future__ import annotations

import logging

import numpy as np
import pandas as pd

from fedtrain.data import limits
from fedtrain.data.examples import Table
from fedtrain.data.tables import cells
from fedtrain.errors import listing

log = logging.getLogger(__name__)


def warn_of_empty_rows(features: pd.DataFrame, table: Table) -> None:
    """Warns of rows without a value, such as a line of dashes: they are seldom examples."""
    empty = np.ones(len(features), bool)
    for _, column in features.items():
        empty &= (column.isna() if column.dtype.kind == "f" else column == "").to_numpy()
        if not empty.any():
            return
    first = table.locate(int(empty.argmax()))
    log.warning("%d row(s) have no value for any feature; the first: %s.", empty.sum(), first)


def warn_of_similar_categories(values: pd.Series, subject: str) -> None:
    """Categories that differ only in case or a final full stop are probably one."""
    names = pd.Series(values.cat.categories, dtype=cells.TEXT)
    loose = names.str.normalize("NFKC").str.lower().str.rstrip(".")
    if len(names) <= limits.CLASSES.most and (similar := loose[loose.duplicated()]).size:
        log.warning(
            "%s has %s, which count as different.",
            subject,
            listing(names[loose == similar.iloc[0]]),
        )


def warn_of_identifiers(features: pd.DataFrame, kinds: dict[str, str]) -> None:
    """A column that numbers or names the rows teaches nothing, or gives the label away."""
    if len(features) < 20:
        return
    for name, column in features.items():
        if kinds[name] == "category":
            suspect = len(column.cat.categories) > 0.5 * len(column)
        else:
            is_whole = kinds[name] == "number" and (column % 1 == 0).all()
            is_dense = is_whole and column.max() - column.min() < 2 * len(column)
            suspect = is_dense and column.nunique() > 0.95 * len(column)
        if suspect:
            log.warning(
                "Column %r looks like an identifier; leave it out with --ignore_columns.", name
            )
