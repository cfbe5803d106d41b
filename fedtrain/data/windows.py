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

from fedtrain.data import differences, frequencies
from fedtrain.data.examples import Examples
from fedtrain.data.frequencies import Frequency
from fedtrain.data.labels import lacks_label
from fedtrain.data.reading import Reading
from fedtrain.data.tables import times
from fedtrain.errors import UserError, listing
from fedtrain.system.overrides import overridable
from fedtrain.tasks.label_statistics import Labels

log = logging.getLogger(__name__)

# A pause of more than this many steps is a gap. That leaves room for months and for summer time.
LONGEST_PAUSE = 1.5
_FEWEST_PAUSES = 5  # So many show that a series, or a stretch of one, has a step of its own.


class Timeline(NamedTuple):
    """Rows in order of their client and time.

    Attributes:
      order: where each was before.
      steps: for each row, the usual time from one row of its series to the next.
      places: each row's place within its stretch, which ends at a gap or with its client.
      targets: the row that each one's window forecasts, or -1 if its stretch ends before that.
    """

    examples: Examples
    order: np.ndarray
    frequency: Frequency
    steps: np.ndarray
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


def timeline(examples: Examples, settings: Reading, trained: Frequency | None) -> Timeline:
    """Sorts rows by client and time, and finds the gaps. A model's `trained` frequency holds."""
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
    ordered, is_dated = examples.take(order), times.are_dates(examples.time_formats)
    seconds, offsets = examples.times[order], ordered.clock_offsets
    frequency = trained or Frequency()
    if is_dated and not trained:
        frequency = frequencies.with_open_times(
            frequencies.usual(pauses[is_same_client]), seconds + offsets
        )
    pauses = np.where(is_same_client, frequency.pauses(seconds, offsets), np.nan)
    own = frequencies.usual(pauses[is_same_client])
    if not trained:
        frequency = dataclasses.replace(frequency, step=own or 1.0)
    elif own and not _are_alike(own, trained.step):
        here, then = (format_step(step, is_dated) for step in (own, trained.step))
        problem = f"These rows are mostly {here} apart, but those of training were {then} apart"
        _refuse_other_step(problem, settings)
    steps = _steps_of_series(ordered, pauses, frequency.step, settings)
    begins = np.append(True, ~is_same_client | (pauses > LONGEST_PAUSE * steps[1:]))
    numbers, stretches = np.arange(len(order)), np.cumsum(begins) - 1
    ends = np.append(np.flatnonzero(begins)[1:], len(order))
    ahead = numbers + min(settings.ahead, len(order))
    targets = np.where(ahead < ends[stretches], ahead, -1)
    places = numbers - np.flatnonzero(begins)[stretches]
    return Timeline(ordered, order, frequency, steps, places, targets)


def _are_alike(ours: np.ndarray | float, theirs: float) -> np.ndarray | bool:
    return (ours <= LONGEST_PAUSE * theirs) & (theirs <= LONGEST_PAUSE * ours)


def _refuse_other_step(problem: str, settings: Reading) -> None:
    accepted = settings.accept_differences
    differences.refuse_unless_accepted(
        settings.time_column[0], f"{problem}; resample them", accepted
    )


@overridable
def _steps_of_series(
    examples: Examples, pauses: np.ndarray, step: float, settings: Reading
) -> np.ndarray:
    """Refuses a series, or a stretch of one, at another step. Returns each row's own step.

    `pauses` has the time from each row to the next, with NaN where a series ends.
    """
    is_dated, series = times.are_dates(examples.time_formats), series_of(examples, settings)
    usual, steps = format_step(step, is_dated), np.full(len(examples), step)
    if series is not None:
        by_series = pd.Series(pauses).groupby(series.codes[1:])
        own, count = by_series.quantile(0.5, interpolation="lower"), by_series.count()
        # A few long pauses are gaps, but a window of short ones would be taken for a whole one.
        fewest = np.where(own < step, min(_FEWEST_PAUSES, settings.window or 1) - 1, _FEWEST_PAUSES)
        odd = own[(count >= fewest.clip(1)) & ~_are_alike(own, step)]
        if len(odd):
            names, first = listing(series.categories[odd.index]), format_step(odd.iloc[0], is_dated)
            problem = f"The rows of {names} are not {usual} apart as usual, but {first}"
            _refuse_other_step(problem, settings)
            steps = odd.reindex(series.codes, fill_value=step).to_numpy()
    length = max(_FEWEST_PAUSES, settings.window or 1)
    are_short = pd.Series(pauses * LONGEST_PAUSE < steps[1:]).rolling(length).sum() == length
    for row in np.flatnonzero(are_short)[:1] - length + 1:
        apart, place = format_step(pauses[row], is_dated), examples.locate(int(row))
        _refuse_other_step(
            f"From {place} on, the rows are {apart} apart, and not {usual}", settings
        )
    return steps


def format_step(step: float, is_dated: bool) -> str:
    return str(pd.Timedelta(seconds=step).to_pytimedelta()) if is_dated else f"{step:g}"


def for_forecasts(line: Timeline, settings: Reading) -> Examples:
    """Gives each row the label and the weight of the row that its window forecasts.

    The labels must be typed. An example needs a whole window with a label in it, and a label to
    forecast.
    """
    assert settings.window is not None
    examples = line.examples
    labels, last = (
        examples.labels.take(line.targets, axis=0),
        _last_known(examples.labels, settings.window),
    )
    if isinstance(labels, np.ndarray):  # Of several labels, only those with a last value count.
        labels = np.where(np.isnan(last), np.nan, labels) if labels.shape[1] > 1 else labels
    is_whole = (line.places >= settings.window - 1) & (line.targets >= 0)
    is_example = is_whole & ~lacks_label(labels) & ~lacks_label(last)
    step = format_step(line.frequency.step, times.are_dates(examples.time_formats))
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
        labels=labels,
        last_labels=last,
        weights=None if examples.weights is None else examples.weights[line.targets],
        is_example=is_example,
    )


def _last_known(labels: Labels, length: int) -> Labels:
    """Returns the latest label in each row's window, which is missing if the window has none."""
    if isinstance(labels, np.ndarray):
        frame = pd.DataFrame(labels)
        return frame.ffill(limit=length - 1).to_numpy() if length > 1 else labels
    known = labels.where(labels != "")
    last = known.ffill(limit=length - 1) if length > 1 else known
    return last.fillna("") if last.isna().any() else last


def have_a_label(line: Timeline, names: list[str], length: int) -> np.ndarray:
    """Marks the rows whose window has a value in one of the label columns `names`."""
    columns = (line.examples.features[name] for name in names)
    is_known = np.any([column.notna() & (column != "") for column in columns], axis=0)
    return pd.Series(is_known).rolling(length, min_periods=1).sum().to_numpy() > 0


def times_ahead(line: Timeline, ahead: int) -> times.Times:
    """Returns the time that each row's window forecasts, also where the data has no row for it."""
    known, offsets = line.examples.times, line.examples.clock_offsets
    assert known is not None
    beyond = known + ahead * line.steps
    if times.are_dates(line.examples.time_formats):
        for step in pd.unique(line.steps):
            rows, frequency = line.steps == step, dataclasses.replace(line.frequency, step=step)
            beyond[rows] = frequency.later((known + offsets)[rows], ahead) - offsets[rows]
    has_row, own = line.targets >= 0, line.examples.offsets
    return times.Times(
        np.where(has_row, known[line.targets], beyond),
        None if own is None else np.where(has_row, own[line.targets], own),
    )
