"""Gives typed rows what they are to predict: a label, a later label, or their own next tokens."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fedtrain.data import windows
from fedtrain.data.examples import Examples
from fedtrain.data.labels import read_labels, with_typed_labels
from fedtrain.data.reading import Reading
from fedtrain.data.tables import texts
from fedtrain.errors import UserError


class Labelled(NamedTuple):
    """The examples with typed labels, the task, and for a forecast the usual time between rows."""

    examples: Examples
    task: str
    step: float = 0.0


def labelled(examples: Examples, settings: Reading, step: float | None = None) -> Labelled:
    """Returns the examples with typed labels. `step` is a trained forecast's time step."""
    if settings.window:
        examples, task = with_typed_labels(examples, settings)
        line = windows.timeline(examples, settings, step)
        result = Labelled(windows.for_forecasts(line, settings), task, line.step)
    else:
        if examples.times is not None and settings.time_column:
            examples = examples.take(windows.rows_with_a_time(examples))
        if settings.continues_text:
            result = Labelled(texts.in_pieces(examples), settings.task)
        else:
            result = Labelled(*read_labels(examples, settings))
    _check_weights(result.examples, settings.ahead if settings.window else 0)
    return result


def _check_weights(examples: Examples, ahead: int) -> None:
    if examples.weights is None:
        return
    rows = examples.rows
    weights = examples.weights[rows]
    for row in rows[~(np.isfinite(weights) & (weights >= 0))][:1]:
        weight = examples.weights[row]
        found = "no weight" if np.isnan(weight) else f"the weight {weight:g}"
        raise UserError(f"{examples.locate(int(row) + ahead)} has {found}; give it 0 or more.")
