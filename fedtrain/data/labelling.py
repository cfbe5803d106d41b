"""Gives typed rows what they are to predict: a label, a later label, or their own next tokens."""

from __future__ import annotations

import dataclasses
import logging
from typing import NamedTuple

import numpy as np

from fedtrain.data import windows
from fedtrain.data.examples import Examples
from fedtrain.data.flow import Flow
from fedtrain.data.frequencies import Frequency
from fedtrain.data.labels import read_labels, with_typed_labels
from fedtrain.data.reading import Reading
from fedtrain.data.statistics import are_missing
from fedtrain.data.tables import texts
from fedtrain.errors import UserError
from fedtrain.system.overrides import overridable

log = logging.getLogger(__name__)

_MOST_NAMED = 4


class Labelled(NamedTuple):
    """The examples with typed labels, the task, and for a forecast the rows' frequency."""

    examples: Examples
    task: str
    frequency: Frequency | None = None


def labelled(examples: Examples, settings: Reading, frequency: Frequency | None = None) -> Labelled:
    """Returns the examples with typed labels. `frequency` is that of a trained forecast."""
    examples = dataclasses.replace(examples, flow=examples.flow or Flow(len(examples)))
    if settings.protects_rows:
        _check_one_row_each(examples)
    no_labels = np.zeros((len(examples), 0))
    if settings.purpose == "describe":
        return Labelled(dataclasses.replace(examples, labels=no_labels), settings.task)
    if settings.window:
        examples, task = with_typed_labels(examples, settings)
        line = windows.timeline(examples, settings, frequency)
        result = Labelled(windows.for_forecasts(line, settings), task, line.frequency)
    else:
        if examples.times is not None and settings.time_column:
            timed = windows.rows_with_a_time(examples)
            examples = examples.without(~np.isin(np.arange(len(examples)), timed), "no_time")
        if settings.continues_text:
            result = Labelled(texts.in_pieces(examples), settings.task)
        elif settings.reconstructs:
            if examples.labels is not None:
                log.info("The data's labels are not used: the model gives back its input.")
            result = Labelled(
                dataclasses.replace(examples, labels=no_labels[: len(examples)]), settings.task
            )
        else:
            result = Labelled(*read_labels(examples, settings))
    _check_weights(result.examples, settings.ahead if settings.window else 0)
    examples = _without_weightless_rows(result.examples)
    return result._replace(
        examples=_complete(examples) if settings.needs_complete_rows else examples
    )


def _check_one_row_each(examples: Examples) -> None:
    """Refuses data in which a row does not stand for exactly one person."""
    if examples.weights is not None:
        raise UserError(
            "Cannot combine --privacy_unit=row with the data's weights w: clipping gives every row "
            "the same bound. Remove them."
        )
    if examples.subjects is not None and len(examples.subjects.unique()) < len(examples):
        raise UserError(
            "Cannot combine --privacy_unit=row with a --subject_column in which a subject has "
            "several rows: epsilon would not hold for that person. A --query can keep one of each."
        )


def _complete(examples: Examples) -> Examples:
    """Leaves out the rows that lack a feature."""
    is_incomplete, counts = np.zeros(len(examples), bool), {}
    for name, known in examples.formats.items():
        if (lacking := are_missing(examples.features[name])).any() and not known.source:
            is_incomplete, counts[name] = is_incomplete | lacking, lacking.sum()
    if not counts:
        return examples
    most = sorted(counts, key=counts.__getitem__, reverse=True)[:_MOST_NAMED]
    named = ", ".join(f"{name!r} in {counts[name]:,}" for name in most)
    remedy = "--missing=indicator keeps them, and so does leaving out such columns."
    if is_incomplete.all():
        raise UserError(f"All {len(examples):,} rows lack some feature ({named}). {remedy}")
    log.warning(
        "%d of %d rows lack some feature (%s), and are left out. %s",
        is_incomplete.sum(), len(examples), named, remedy,
    )  # fmt: skip
    return examples.without(is_incomplete, "missing_feature")


@overridable
def _without_weightless_rows(examples: Examples) -> Examples:
    """A weight of 0 is no copy of the row, so the run is the one without such rows."""
    if examples.weights is None or (examples.weights[examples.rows] > 0).all():
        return examples
    is_weightless = np.isin(np.arange(len(examples)), examples.rows) & (examples.weights == 0)
    if is_weightless.sum() == len(examples.rows):
        raise UserError("Every training row has the weight 0; check the weights.")
    examples.warn_of_rows_without("weight above 0", is_weightless)
    return examples.without(is_weightless, "zero_weight")


def _check_weights(examples: Examples, ahead: int) -> None:
    if examples.weights is None:
        return
    rows = examples.rows
    weights = examples.weights[rows]
    for row in rows[~(np.isfinite(weights) & (weights >= 0))][:1]:
        weight = examples.weights[row]
        found = "no weight" if np.isnan(weight) else f"the weight {weight:g}"
        raise UserError(f"{examples.locate(int(row) + ahead)} has {found}; give it 0 or more.")
