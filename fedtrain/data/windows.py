"""Forecasting: puts each client's rows in order of time, and finds the windows among them.

A row stands for the window that ends with it. So the rows are kept once, and `Schema.take` gathers
a batch's windows when they are needed.
"""

from __future__ import annotations

import dataclasses
import logging
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedtrain.data import differences
from fedtrain.data.examples import Examples
from fedtrain.data.labels import lacks_label
from fedtrain.data.reading import Reading
from fedtrain.data.tables import times
from fedtrain.errors import UserError, listing

log = logging.getLogger(__name__)

# A pause of more than this many steps is a gap. That leaves room for months and for summer time.
LONGEST_PAUSE = 1.5
_MONTH = 30.44 * 86400


class Timeline(NamedTuple):
    """Rows in order of their client and time.

    Attributes:
      order: where each was before.
      step: the usual time from one row to the next.
      places: each row's place within its stretch, which ends at a gap or with its client.
      targets: the row that each one's window forecasts, or -1 if its stretch ends before that.
    """

    examples: Examples
    order: np.ndarray
    step: float
    places: np.ndarray
    targets: np.ndarray


def series_of(examples: Examples, settings: Reading) -> pd.Categorical | None:
    """Returns the time series that each row belongs to: its client or its file."""
    return examples.files if settings.partition == "files" else examples.clients


def rows_with_a_time(examples: Examples) -> np.ndarray:
    assert examples.times is not None
    is_missing = np.isnan(examples.times)
    if is_missing.all():
        raise UserError("No row has a time; check --time_column.")
    examples.warn_of_rows_without("time", is_missing)
    return np.flatnonzero(~is_missing)


def timeline(examples: Examples, settings: Reading, step: float | None) -> Timeline:
    """Sorts rows by client and time, and finds the gaps. `step` is a trained model's, if any."""
    assert examples.times is not None
    rows, series = rows_with_a_time(examples), series_of(examples, settings)
    codes = np.zeros(len(examples), np.int8) if series is None else series.codes
    order = rows[np.lexsort((examples.times[rows], codes[rows]))]
    pauses, is_same_client = np.diff(examples.times[order]), np.diff(codes[order]) == 0
    for row in np.flatnonzero(is_same_client & (pauses == 0))[:1]:
        hint = (
            "--client_column" if examples.files is None else "--client_column or --partition=files"
        )
        raise UserError(
            f"{examples.locate(int(order[row]))} and {examples.locate(int(order[row + 1]))} have "
            f"the same time. Remove one, or if they belong to different series, set {hint}."
        )
    own = (
        float(np.quantile(pauses[is_same_client], 0.5, method="lower"))
        if is_same_client.any()
        else 0
    )
    if step and own and not 1 / LONGEST_PAUSE <= own / step <= LONGEST_PAUSE:
        here, then = (format_step(s, times.are_dates(examples.time_formats)) for s in (own, step))
        differences.refuse_unless_accepted(
            settings.time_column[0],
            f"These rows are mostly {here} apart, but those of training were {then} apart; "
            "resample them",
            settings.accept_differences,
        )
    step = step or own or 1.0
    begins = np.append(True, ~is_same_client | (pauses > LONGEST_PAUSE * step))
    numbers, stretches = np.arange(len(order)), np.cumsum(begins) - 1
    ends = np.append(np.flatnonzero(begins)[1:], len(order))
    ahead = numbers + min(settings.ahead, len(order))
    targets = np.where(ahead < ends[stretches], ahead, -1)
    places = numbers - np.flatnonzero(begins)[stretches]
    return Timeline(examples.take(order), order, step, places, targets)


def format_step(step: float, is_dated: bool) -> str:
    return str(pd.Timedelta(seconds=step).to_pytimedelta()) if is_dated else f"{step:g}"


def for_forecasts(line: Timeline, settings: Reading) -> Examples:
    """Gives each row the label and the weight of the row that its window forecasts.

    The labels must be typed. An example needs a whole window with a label in it, and a label to
    forecast.
    """
    assert settings.window is not None
    examples, numbers = line.examples, np.arange(len(line.order))
    has_label = ~lacks_label(examples.labels)
    last = np.maximum.accumulate(np.where(has_label, numbers, -settings.window))
    is_whole = (line.places >= settings.window - 1) & (line.targets >= 0)
    is_example = is_whole & has_label[line.targets] & (numbers - last < settings.window)
    step = format_step(line.step, times.are_dates(examples.time_formats))
    if not is_example.any():
        raise UserError(
            "There is nothing to forecast: --window and --ahead need "
            f"{settings.window + settings.ahead} rows in a row, with a label in the last. The rows "
            f"are mostly {step} apart, and at most {line.places.max() + 1} follow each other "
            "without a gap. Lower --window, or if the pauses do not matter, number the rows and "
            "give that as --time_column."
        )
    series = series_of(examples, settings)
    clients = 1 if series is None else len(series.unique())
    log.info(
        "The rows are mostly %s apart, with %d gap(s). They give %s forecast(s), and %s more lack "
        "a label.",
        step, (line.places == 0).sum() - clients, f"{is_example.sum():,}",
        f"{(is_whole & ~is_example).sum():,}",
    )  # fmt: skip
    if series is not None and (idle := set(series.unique()) - set(series[is_example].unique())):
        log.warning("No whole window is among the rows of %s.", listing(sorted(idle)))
    return dataclasses.replace(
        examples,
        labels=examples.labels.take(line.targets, axis=0),
        last_labels=examples.labels.take(last.clip(0), axis=0),
        weights=None if examples.weights is None else examples.weights[line.targets],
        is_example=is_example,
    )


def times_ahead(line: Timeline, ahead: int) -> np.ndarray:
    """The time that each row's window forecasts, also where the data has no row for it."""
    known = line.examples.times
    assert known is not None
    months = round(line.step / _MONTH)
    if (
        times.are_dates(line.examples.time_formats)
        and months
        and abs(line.step / months - _MONTH) < 3 * 86400
    ):
        moments = pd.to_datetime(known, unit="s")
        later = moments + pd.DateOffset(months=months * ahead)
        if moments.is_month_end.all():
            later += pd.offsets.MonthEnd(0)
        beyond = (later - pd.Timestamp(0)).total_seconds().to_numpy()
    else:
        beyond = known + ahead * line.step
    return np.where(line.targets >= 0, known[line.targets], beyond)
