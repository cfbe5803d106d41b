"""Survival curves from the numbers at risk and of events in intervals of time.

With all rows at hand each interval is one time of an event, which gives the Kaplan-Meier curve.
Across sites each holds at least k events, and a row that is censored within one counts half.
"""

from __future__ import annotations

import dataclasses
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd

from fedtrain.answers import Counts
from fedtrain.errors import UserError
from fedtrain.federation import histograms
from fedtrain.federation.base import Federation, Party, Question
from fedtrain.federation.client import Client
from fedtrain.federation.groups import Groups
from fedtrain.federation.histograms import Histogram, Variable
from fedtrain.tasks import intervals, small_counts

COLUMNS = ("group", "time", "at_risk", "events", "survival", "low", "high")


class Intervals(NamedTuple):
    """Each has the times above its low and up to its high. No event lies between two of them."""

    lows: np.ndarray
    highs: np.ndarray

    def sums(self, times: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Adds up the weights of the rows that enter each, end before its end, and end in it."""
        order = np.argsort(times)
        later = np.append(np.cumsum(weights[order][::-1])[::-1], 0)
        sides = ((self.lows, "right"), (self.highs, "left"), (self.highs, "right"))
        entering, reaching, passing = (later[times[order].searchsorted(*each)] for each in sides)  # type: ignore[call-overload]
        return np.array([entering, entering - reaching, entering - passing])


def event_intervals(
    federation: Federation, typical_time: float, groups: Groups, most: float = np.inf
) -> Intervals:
    """Returns the intervals, of which there are none if the events are too few.

    Args:
      federation: its clients have typed their rows.
      typical_time: roughly how large the times are.
      groups: those of the rows that count.
      most: where the rows at hand have more different times of events, they are binned too.
    """
    if federation.has_rows:
        times, is_event = federation.pooled.times_and_events()
        if len(distinct := np.unique(times[is_event & ~np.isnan(times)])) <= most:
            return Intervals(histograms.just_below(distinct), distinct)
    [found] = histograms.find(federation, [Variable(0, typical_time, "events")], groups)
    found = Histogram(*(each[np.isfinite(found.highs)] for each in found))
    if found.subjects.sum() < federation.min_count:
        return Intervals(np.zeros(0), np.zeros(0))
    found = found.merged(federation.min_count)
    return Intervals(np.maximum(found.lows, histograms.just_below(0.0)), found.highs)


@dataclasses.dataclass(frozen=True)
class LifeTable:
    """The counts of each group in each interval.

    Attributes:
      censored: the rows that are censored before the interval's end.
      subjects: those with an event in it. Each is counted once.
      negative_times: the rows with a time below 0.
    """

    at_risk: Annotated[np.ndarray, Counts()]
    events: Annotated[np.ndarray, Counts()]
    censored: Annotated[np.ndarray, Counts()]
    subjects: Annotated[np.ndarray, Counts()]
    negative_times: Annotated[np.ndarray, Counts()]


@dataclasses.dataclass(frozen=True)
class CountEvents(Question[LifeTable]):
    lows: np.ndarray
    highs: np.ndarray
    groups: Groups
    purpose = "to count its events"

    def empty(self, party: Party) -> LifeTable:
        at_risk, events, censored, subjects = np.zeros((4, self.groups.count, len(self.lows)), int)
        return LifeTable(at_risk, events, censored, subjects, np.array(0))

    def answer(self, client: Client) -> LifeTable:
        (times, is_event), found = client.times_and_events(), self.empty(client)
        spans, is_first = Intervals(self.lows, self.highs), np.zeros(len(times), bool)
        is_first[is_event] = client.first_rows("train", is_event)
        for group in range(self.groups.count):
            own = self.groups.rows_of(group, client) & ~np.isnan(times)
            of_events, of_others, of_firsts = (
                spans.sums(times[own], marks[own].astype(int))
                for marks in (is_event, ~is_event, is_first)
            )
            found.at_risk[group] = of_events[0] + of_others[0]
            found.events[group], found.censored[group] = of_events[2], of_others[1]
            found.subjects[group] = of_firsts[2]
        return dataclasses.replace(found, negative_times=np.array((times < 0).sum()))


def survival_curves(federation: Federation, typical_time: float, groups: Groups) -> pd.DataFrame:
    """Returns the table of survival.csv: the curve of all rows, and then that of each group."""
    spans, k = event_intervals(federation, typical_time, groups), federation.min_count
    table = federation.ask(CountEvents(*spans, groups))
    if table.negative_times:
        raise UserError(f"--label {federation.config.label!r} has times below 0; correct them.")
    curves = [_curve("", spans, table, slice(None))]
    events = table.subjects.sum(axis=1)
    is_drawn = events >= k
    if groups.names and is_drawn.any() and k > 1:
        # The groups share their intervals, so that no curve less the others has fewer events.
        rest = table.subjects[~is_drawn].sum(axis=0, keepdims=True)
        is_hidden = bool(small_counts.are_small(rest.sum(), k))
        counts = np.vstack([table.subjects[is_drawn], rest[: int(rest.sum() >= k)]])
        starts = small_counts.first_bins(counts, k, allows_none=False)
        ends = np.append(starts[1:], len(spans.highs)) - 1
        spans, curves = Intervals(spans.lows[starts], spans.highs[ends]), curves[is_hidden:]
        table = federation.ask(CountEvents(*spans, groups))
    for group, name in enumerate(groups.names):
        curves += [_curve(name, spans, table, slice(group, group + 1))] * int(is_drawn[group])
    return pd.concat(curves, ignore_index=True) if curves else pd.DataFrame(columns=COLUMNS)


def _curve(name: str, spans: Intervals, table: LifeTable, groups: slice) -> pd.DataFrame:
    """Returns a curve with Greenwood's 95% interval, on the scale of log(-log(survival)).

    A row may have been censored before or after the events of its interval. The curve takes the
    middle, and its 95% interval allows for both.
    """
    has_events = table.events[groups].any(axis=0)
    at_risk, events, censored = (
        counts[groups].sum(axis=0)[has_events]
        for counts in (table.at_risk, table.events, table.censored)
    )

    def estimate(share_censored_first: float, deviations: float) -> np.ndarray:
        exposed = at_risk - share_censored_first * censored
        survival = np.cumprod(1 - events / exposed)
        with np.errstate(all="ignore"):
            error = np.sqrt(np.cumsum(events / (exposed * (exposed - events)))) / -np.log(survival)
            return np.where(survival > 0, survival ** np.exp(-deviations * error), 0)

    survival, *ends = estimate(0.5, 0), estimate(1, -intervals.Z), estimate(0, intervals.Z)
    values = (name, histograms.rounded(spans.highs[has_events]), at_risk, events, survival, *ends)
    return pd.DataFrame(dict(zip(COLUMNS, values, strict=True)))
