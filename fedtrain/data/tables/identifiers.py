"""Finds the columns that name a row or a patient. A model could only learn those by heart."""

from __future__ import annotations

import logging
import re
import shlex
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from fedtrain.config.options import flag_text
from fedtrain.data import spill
from fedtrain.data.examples import Table
from fedtrain.data.readers import arrays
from fedtrain.data.reading import ColumnFormat, Reading, loosely
from fedtrain.data.tables import cells
from fedtrain.data.tables.cells import Cells
from fedtrain.data.tables.columns import ColumnReader
from fedtrain.errors import UserError, listing
from fedtrain.system.overrides import overridable
from fedtrain.system.refusals import refuse_in_a_new_run

log = logging.getLogger(__name__)

_FEWEST_ROWS = 20
_MOST_CODES = 12  # With so few values, a column such as ward_id is a code and no identifier.
_WHO = "patient|pat|pt|subject|subj|usubj|participant|person|individual|record|case|user|customer"
_NUMBER = "id|identifier|no|nr|nbr|num|number|code|key|name"
_OF_A_PERSON = re.compile(
    rf"(.+ )?(({_WHO}) ?({_NUMBER})|mrn|ssn|seqn|nhs (no|number)|surname|(last|full) ?name)"
    rf"|id ?({_WHO})"
)
_OF_ANYTHING = re.compile(
    rf"{_WHO}|name|[ep]id|(.+ )?(id|identifier|uid|uuid|guid)|id .+"
    r"|(.+ )?(row|visit|encounter|admission|stay|sample|study|accession) ?(id|uid)"
)


def _words(name: str) -> str:
    return loosely(re.sub(r"(?<=[a-z])(?=[A-Z])|[^\w#]", " ", name).replace("#", " no"))


def _undeclared(names: Iterable[str], table: Table, settings: Reading) -> list[str]:
    declared = {*settings.categorical_columns, *settings.numeric_columns, *settings.text_columns}
    declared |= {*settings.time_column, *filter(None, [settings.label])}
    declared |= {*settings.labels_among(table.frame.columns)}
    return [name for name in names if name not in declared]


def refuse_repeated(table: Table, names: Iterable[str], settings: Reading) -> list[str]:
    """Refuses a column whose name says that it is an identifier, if one has several rows.

    Those rows would be in training and in the test, which flatters the results.

    Returns:
      The columns with such a name that differ in each row.
    """
    unique = []
    for name in _undeclared(names, table, settings):
        is_of_a_person = bool(_OF_A_PERSON.fullmatch(_words(name)))
        if not (is_of_a_person or _OF_ANYTHING.fullmatch(_words(name))):
            continue
        column = Cells.of(name, table.frame[name], table.locate).without(settings.missing_values)
        values = column.distinct[~column.blank]
        is_measured = cells.matching(values, r"-?\d*[.,]\d*[1-9]\d*").any()
        if is_measured or len(values) <= (2 if is_of_a_person else _MOST_CODES):
            continue
        # Each client may count from 1, and so may each file, unless it is people that it counts.
        groups = arrays.clients_in(table, settings)
        if groups is None and (settings.partition == "files" or not is_of_a_person):
            groups = table.files
        keys = column.codes + len(column.distinct) * np.int64(0 if groups is None else groups.codes)
        if pd.Index(keys[~column.blank[column.codes]]).is_unique:
            unique.append(name)
            continue
        flag = shlex.quote(flag_text((name,)))
        refuse_in_a_new_run(
            f"Column {name!r} looks like an identifier, and some of its {len(values):,} values "
            "have several rows. A model could learn them by heart, which flatters the test. If it "
            f"says who a row is about, set --subject_column={flag}. Otherwise name it in "
            f"--ignore_columns={flag} or --categorical_columns={flag}."
        )
    return unique


@overridable
def to_leave_out(
    table: Table, reader: ColumnReader, formats: Mapping[str, ColumnFormat], settings: Reading
) -> tuple[str, ...]:
    """Returns the features that only name the rows, and refuses those that name a patient."""
    names = [name for name, known in formats.items() if known.kind in ("number", "category")]
    named = refuse_repeated(table, names, settings)
    found = tuple(
        name
        for name in _undeclared(names, table, settings)
        if name in named or _differs_in_each_row(reader, name, formats[name])
    )
    remedy = "name it in --numeric_columns, --categorical_columns or --text_columns"
    if found and len(found) == len(formats):
        raise UserError(
            f"No column is left as a feature, since {listing(found)} only name(s) the rows. To "
            f"train on one, {remedy}."
        )
    for name in found:
        log.warning("Column %r is an identifier, and is left out. To keep it, %s.", name, remedy)
    return found


def _differs_in_each_row(reader: ColumnReader, name: str, known: ColumnFormat) -> bool:
    """Whether a column has a word for each row, or whole numbers that count the rows."""
    if known.kind == "category":
        counts = reader.cell_counts(name)
        is_measured = counts.numbers.total() + counts.dates > counts.filled / 2
        distinct = (~reader.cells(name).blank).sum()
        return not is_measured and distinct >= max(_FEWEST_ROWS, 0.95 * counts.filled)
    numbers = reader.plain_numbers(name)
    if numbers is None or len(numbers) < _FEWEST_ROWS:
        return False
    if any((numbers[part] % 1 != 0).any() for part in spill.slices(len(numbers))):
        return False
    is_dense = 0.95 * len(numbers) - 1 <= np.ptp(numbers) < 2 * len(numbers)
    return bool(is_dense) and len(pd.unique(numbers)) > 0.95 * len(numbers)
