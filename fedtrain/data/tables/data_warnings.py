"""Points out typed columns and rows that are probably not what the user meant."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedtrain.data import limits
from fedtrain.data.examples import Examples, Table
from fedtrain.data.schema import Schema
from fedtrain.data.statistics import are_missing, present_numbers
from fedtrain.data.tables import cells
from fedtrain.data.tables.cells import Cells
from fedtrain.errors import listing
from fedtrain.system.refusals import refuse_in_a_new_run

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


def _similar_categories(values: pd.Series) -> list[str]:
    """Some categories that differ only in case or a final full stop, and so are probably one."""
    names = pd.Series(values.cat.categories, dtype=cells.TEXT)
    loose = names.str.normalize("NFKC").str.lower().str.rstrip(".")
    similar = loose[loose.duplicated()]
    is_judged = len(names) <= limits.CLASSES.most and similar.size
    return list(names[loose == similar.iloc[0]]) if is_judged else []


def warn_of_doubtful_columns(examples: Examples) -> None:
    for name in (name for name, known in examples.formats.items() if known.kind == "category"):
        if similar := _similar_categories(examples.features[name]):
            log.warning("Column %r has %s, which count as different.", name, listing(similar))
    for name in identifiers(examples):
        log.warning("Column %r looks like an identifier; leave it out with --ignore_columns.", name)


def refuse_similar_classes(labels: pd.Series) -> None:
    if similar := _similar_categories(labels):
        refuse_in_a_new_run(
            f"The label has {listing(similar)}. If they are one class, merge them with "
            "--label_map; if not, confirm that with --task=classification."
        )


def identifiers(examples: Examples) -> Iterator[str]:
    """Yields the categories that differ in most rows, although not in all."""
    for name in (name for name, known in examples.formats.items() if known.kind == "category"):
        if 10 < 0.5 * len(examples) < len(examples.features[name].cat.categories):
            yield name


def warn_of_weak_columns(schema: Schema) -> None:
    """Warns of columns that are constant, and of those that need more digits than float32 has."""
    constant = [c.name for c in schema.given_columns if c.is_constant and c.missing in (0, 1)]
    if constant and not schema.is_noisy:
        log.warning("The model ignores %s: in training it is empty or constant.", listing(constant))
    if coarse := [c.name for c in schema.columns if c.origin and c.kind == "number"]:
        log.warning(
            "float32 is too coarse for %s. fedtrain keeps the digits; callers of the export should "
            "use its signature float64.",
            listing(coarse),
        )


def without_untaught_columns(table: Table, schema: Schema) -> Table:
    """Empties the columns that were empty in training. What they hold now may be of any kind."""
    names = [c.name for c in schema.given_columns if c.is_constant and c.missing == 1]
    if not names:
        return table
    for name in names:
        column = Cells.of(name, table.frame[name], table.locate)
        if column.count(~column.blank):
            log.warning("Column %r was empty in training, so the model ignores its values.", name)
    frame = table.frame.copy(deep=False)
    frame[names] = np.nan
    return dataclasses.replace(table, frame=frame)


def warn_of_unseen_values(features: pd.DataFrame, schema: Schema) -> None:
    names = [column.name for column in schema.given_columns] * schema.had_complete_rows
    if lacking := [name for name in names if are_missing(features[name]).any()]:
        log.warning(
            "%d row(s) lack a value in %s. The model was fitted without such rows, and takes the "
            "average effect in its place.",
            np.any([are_missing(features[name]) for name in lacking], axis=0).sum(),
            listing(lacking, 4),
        )
    # Under privacy per row, rare values and whole columns were hidden in training too.
    for column in () if schema.is_noisy else schema.columns:
        values = features[column.name]
        if column.is_constant and column.is_scalar:
            if (present_numbers(values, column.kind) != column.mean).any():
                log.warning(
                    "Column %r was constant in training, so its values are ignored.", column.name
                )
        elif column.kind == "category" and (
            unseen := {*values.cat.categories} - {"", *column.vocabulary}
        ):
            log.warning(
                "Training never saw %s in column %r; that %s.",
                listing(sorted(unseen), 3), column.name,
                "is ignored" if column.is_constant else "counts as missing",
            )  # fmt: skip
