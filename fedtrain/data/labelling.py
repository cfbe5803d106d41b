"""Gives typed rows what they are to predict: a label, a later label, or their own next tokens."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from fedtrain.data import windows
from fedtrain.data.examples import Examples
from fedtrain.data.frequencies import Frequency
from fedtrain.data.labels import read_labels, with_typed_labels
from fedtrain.data.reading import Reading
from fedtrain.data.tables import texts
from fedtrain.errors import UserError
from fedtrain.system.overrides import overridable


class Labelled(NamedTuple):
    """The examples with typed labels, the task, and for a forecast the rows' frequency."""

    examples: Examples
    task: str
    frequency: Frequency | None = None


def labelled(examples: Examples, settings: Reading, frequency: Frequency | None = None) -> Labelled:
    """Returns the examples with typed labels. `frequency` is that of a trained forecast."""
    if settings.window:
        examples, task = with_typed_labels(examples, settings)
        line = windows.timeline(examples, settings, frequency)
        result = Labelled(windows.for_forecasts(line, settings), task, line.frequency)
    else:
        if examples.times is not None and settings.time_column:
            examples = examples.take(windows.rows_with_a_time(examples))
        if settings.continues_text:
            result = Labelled(texts.in_pieces(examples), settings.task)
        else:
            result = Labelled(*read_labels(examples, settings))
    _check_weights(result.examples, settings.ahead if settings.window else 0)
    return result._replace(examples=_without_weightless_rows(result.examples))


@overridable
def _without_weightless_rows(examples: Examples) -> Examples:
    """A weight of 0 is no copy of the row, so the run is the one without such rows."""
    if examples.weights is None or (examples.weights[examples.rows] > 0).all():
        return examples
    is_weightless = np.isin(np.arange(len(examples)), examples.rows) & (examples.weights == 0)
    if is_weightless.sum() == len(examples.rows):
        raise UserError("Every training row has the weight 0; check the weights.")
    examples.warn_of_rows_without("weight above 0", is_weightless)
    if examples.is_example is not None:  # Such a row is still part of other rows' windows.
        return dataclasses.replace(examples, is_example=examples.is_example & ~is_weightless)
    return examples.take(np.flatnonzero(~is_weightless))


def _check_weights(examples: Examples, ahead: int) -> None:
    if examples.weights is None:
        return
    rows = examples.rows
    weights = examples.weights[rows]
    for row in rows[~(np.isfinite(weights) & (weights >= 0))][:1]:
        weight = examples.weights[row]
        found = "no weight" if np.isnan(weight) else f"the weight {weight:g}"
        raise UserError(f"{examples.locate(int(row) + ahead)} has {found}; give it 0 or more.")
