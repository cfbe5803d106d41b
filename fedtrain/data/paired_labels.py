"""Reads a label of two columns: a time with its event, or a count with its exposure."""

from __future__ import annotations

import dataclasses
import shlex

import numpy as np
import pandas as pd

from fedtrain.data.examples import Examples, Table
from fedtrain.data.reading import ColumnFormat, Reading
from fedtrain.data.tables import cells
from fedtrain.data.tables.cells import Cells
from fedtrain.data.tables.columns import ColumnReader
from fedtrain.errors import UserError, listing
from fedtrain.tasks import TASKS
from fedtrain.tasks.classification import class_keys


def read(examples: Examples, settings: Reading, known: ColumnFormat) -> np.ndarray:
    """Returns the labels as the task completes them. A row that lacks a part of its own is NaN."""
    kind, given = TASKS[settings.task], examples.labels
    if settings.label_map:
        raise UserError(f"--label_map would be ignored by --task={kind.name}; use --query.")
    frame = pd.DataFrame(given).reset_index(drop=True).rename(columns=str)
    if len(frame.columns) > 2 or (isinstance(given, pd.DataFrame) and not settings.second_label):
        raise UserError(f"--task={kind.name} takes one --label, with its --{kind.second_column}.")
    reader, columns = ColumnReader(Table(frame, examples.locate), settings), []
    for name in frame:
        if name == settings.event_column:
            columns.append(events(reader.cells(name), settings))
            continue
        if dataclasses.replace(reader.cell_counts(name), is_declared=False).kind == "date":
            raise UserError(
                f"--task={kind.name} needs numbers, but {name!r} holds dates. A --query can take "
                "one date from another, as in date_diff('day', admitted, last_seen)."
            )
        own = reader.formats([name])[name]
        own = dataclasses.replace(own, kind="number", decimal=own.decimal or known.decimal)
        columns.append(reader.numbers(name, own))
    labels = np.column_stack(columns)
    labels[np.isnan(labels).any(axis=1)] = np.nan
    named = examples.files if settings.partition == "files" else examples.clients
    clients = np.zeros(len(labels)) if named is None else named.codes
    return kind.completed_labels(labels, clients, examples.locate)


def events(column: Cells, settings: Reading) -> np.ndarray:
    """Returns 1 for each row that ended in the event, 0 for a censored one, and otherwise NaN."""
    is_filled, named = ~column.blank & (column.rows > 0), settings.event_value
    values = column.distinct[is_filled]
    is_true, is_false = (
        column.among((*w, n, f"{n}.0")) for w, n in ((cells.TRUE, "1"), (cells.FALSE, "0"))
    )
    if named is None and not (is_true | is_false)[is_filled].all():
        raise UserError(
            f"--event_column {column.name!r} holds {listing(sorted(values), 4)}, and not 0 and 1. "
            f"Say which is the event, as in --event_value={shlex.quote(max(values))}. All others "
            "then count as censored."
        )
    if named is not None:
        keys = [class_keys([text.casefold()])[0] for text in (named, *column.distinct)]
        is_named = np.array([key == keys[0] for key in keys[1:]])
        # A typed column has "true" for each of the words that mean it.
        for words, are_alike in ((cells.TRUE, is_true), (cells.FALSE, is_false)):
            is_named |= are_alike & (named.casefold() in words)
        is_true = is_named
        if not is_true[is_filled].any() and values.nunique() > 1:
            raise UserError(
                f"--event_value is {named!r}, but {column.name!r} holds "
                f"{listing(sorted(values), 4)}."
            )
    return column.numbers(np.where(column.blank, np.nan, is_true))
