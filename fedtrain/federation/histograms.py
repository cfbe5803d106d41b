"""Finds out where a column's values lie, from nothing but counts in bins.

It starts from bins that are at least a standard deviation wide, and divides only the crowded ones.
So a value that stands alone is never located closely. The edges are round decimal numbers, and a
bin includes its upper edge. A crowded bin first has that edge split off as a bin of its own, which
finds the values that many rows share, such as 0.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, NamedTuple

import numpy as np

from fedtrain.answers import Counts
from fedtrain.federation.base import Federation, Party, Question
from fedtrain.federation.client import Client
from fedtrain.federation.groups import Groups
from fedtrain.tasks import small_counts

_FIRST_BINS, _MOST_REFINEMENTS = 10, 12
_CROWDED = 0.005  # A bin with a smaller share of the subjects is fine enough.


@dataclasses.dataclass(frozen=True)
class Variable:
    """Some numbers of the training rows, with their mean and standard deviation over all clients.

    Attributes:
      source: a feature `column`, the first number of the label, or the times of the events.
      group: the group whose rows count, or None for all.
    """

    mean: float
    deviation: float
    source: Literal["feature", "label", "events"] = "feature"
    column: str = ""
    group: int | None = None

    def values(self, client: Client) -> np.ndarray:
        if self.source == "feature":
            return client.numbers(self.column)
        if self.source == "label":
            return client.rows.examples.labels[client.rows.split.train, 0]
        times, is_event = client.times_and_events()
        return np.where(is_event, times, np.nan)


@dataclasses.dataclass(frozen=True)
class BinCounts:
    """The counts in the bins of one variable after another. Each subject is counted once."""

    subjects: Annotated[np.ndarray, Counts()]
    rows: Annotated[np.ndarray, Counts()]


@dataclasses.dataclass(frozen=True)
class CountValues(Question[BinCounts]):
    variables: tuple[Variable, ...]
    edges: tuple[np.ndarray, ...]
    groups: Groups
    purpose = "to count its values in bins"

    def empty(self, party: Party) -> BinCounts:
        size = sum(len(edges) + 1 for edges in self.edges)
        return BinCounts(np.zeros(size, int), np.zeros(size, int))

    def answer(self, client: Client) -> BinCounts:
        subjects, rows = [], []
        for variable, edges in zip(self.variables, self.edges, strict=True):
            values = variable.values(client)
            is_counted = self.groups.rows_of(variable.group, client) & ~np.isnan(values)
            places = edges.searchsorted(values[is_counted])
            firsts = (
                places[client.first_rows("train", is_counted)] if client.has_subjects else places
            )
            subjects.append(np.bincount(firsts, minlength=len(edges) + 1))
            rows.append(np.bincount(places, minlength=len(edges) + 1))
        return BinCounts(np.concatenate(subjects), np.concatenate(rows))


class Histogram(NamedTuple):
    """The bins that hold any rows. A bin has the values above its low and up to its high."""

    lows: np.ndarray
    highs: np.ndarray
    subjects: np.ndarray
    rows: np.ndarray

    def merged(self, min_count: int) -> Histogram:
        """Returns fewer bins, each of which holds `min_count` subjects."""
        return self.joined(small_counts.first_bins(self.subjects, min_count))

    def joined(self, starts: np.ndarray) -> Histogram:
        """Returns the bins that begin at these places, and each reach to the next."""
        ends = np.append(starts[1:], len(self.rows)) - 1
        subjects, rows = (np.add.reduceat(counts, starts) for counts in (self.subjects, self.rows))
        return Histogram(self.lows[starts], self.highs[ends], subjects, rows)

    def _place_of(self, level: float) -> int:
        return int(np.searchsorted(np.cumsum(self.rows), level * self.rows.sum() * (1 - 1e-12)))

    def quantile(self, level: float, min_count: int) -> float | None:
        """Interpolates within a bin of `min_count` subjects, unless that has the extreme values."""
        is_full = self.subjects[self._place_of(level)] >= min_count
        bins = self if is_full else self.merged(min_count)
        place = bins._place_of(level)
        low, high = bins.lows[place], bins.highs[place]
        if not np.isfinite(high - low) or (not is_full and place in (0, len(bins.rows) - 1)):
            return None
        share = (level * bins.rows.sum() - bins.rows[:place].sum()) / bins.rows[place]
        return float(rounded(low + share * (high - low)))

    def cuts(self, levels: Iterable[float], min_count: int) -> tuple[float, ...]:
        """Returns round numbers at these quantiles, with `min_count` subjects between each two."""
        highs = rounded(self.highs)
        whole = self.joined(np.unique(highs, return_index=True)[1])
        bins = whole.merged(min_count)
        last = len(bins.rows) - (1 if whole.subjects[-1] >= min_count else 2)
        places = {min(bins._place_of(level), last) for level in levels} - {-1}
        found = rounded(bins.highs[sorted(places)])
        return tuple(found[np.isfinite(found)].tolist())

    def steps(self, buckets: int, min_count: int) -> tuple[float, ...]:
        """Returns cuts into buckets. Together with a slope, the steps at them are not collinear.

        A value that would fill several buckets, such as a dose of 0, fills one. The others are left
        for the remaining values.
        """
        largest_first = np.sort(self.rows)[::-1][:buckets]
        others = self.rows.sum() - np.cumsum(largest_first) + largest_first
        size = (others / (buckets - np.arange(len(others)))).min()
        capped = self._replace(rows=np.minimum(self.rows, size))
        highs, top = np.unique(rounded(self.highs)), rounded(self.merged(min_count).lows[-1])
        cuts = capped.cuts(np.arange(1, buckets) / buckets, min_count)
        kept = [cut for cut in cuts if cut < highs[-1] and (cut <= top or min_count == 1)]
        return tuple(kept[len(kept) == len(highs) - 1 :])


def rounded(edges: np.ndarray) -> np.ndarray:
    """Returns the round numbers that edges stand for. Some lie just below theirs."""
    to_digits = np.vectorize(lambda edge: float(f"{edge:.14g}"), [float])
    return np.where(np.abs(edges) < 1e-300, 0.0, to_digits(edges))


def just_below(values: np.ndarray | float) -> np.ndarray:
    """Returns the next smaller numbers. That of 0 is one that no CPU rounds back to 0."""
    return np.where(values == 0, -1e-305, np.nextafter(values, -np.inf))


def find(
    federation: Federation, variables: Sequence[Variable], groups: Groups | None = None
) -> list[Histogram]:
    """Returns each variable's histogram. Its bins have yet to be merged before any is shown."""
    edges, found = dict(enumerate(map(_first_edges, variables))), {}
    for _ in range(_MOST_REFINEMENTS + 1):
        if not edges:
            break
        asked = tuple(variables[number] for number in edges)
        total = federation.ask(CountValues(asked, tuple(edges.values()), groups or Groups()))
        ends = np.cumsum([len(each) + 1 for each in edges.values()])[:-1]
        counts = zip(np.split(total.subjects, ends), np.split(total.rows, ends), strict=True)
        for (number, own), (subjects, rows) in zip(list(edges.items()), counts, strict=True):
            every = (np.append(-np.inf, own), np.append(own, np.inf), subjects, rows)
            found[number] = Histogram(*(each[rows > 0] for each in every))
            edges[number] = _refined(own, subjects, federation.min_count)
            if len(edges[number]) == len(own):
                del edges[number]
    return [found[number] for number in range(len(variables))]


def _first_edges(variable: Variable) -> np.ndarray:
    step = 10.0 ** math.ceil(math.log10(variable.deviation or abs(variable.mean) or 1))
    places = round(variable.mean / step) + np.arange(-_FIRST_BINS, _FIRST_BINS + 1.0)
    return np.unique(rounded(step * places))


def _refined(edges: np.ndarray, subjects: np.ndarray, min_count: int) -> np.ndarray:
    is_crowded = subjects[1:-1] >= max(2 * min_count, _CROWDED * subjects.sum())
    added = [edges]
    for low, high in zip(edges[:-1][is_crowded], edges[1:][is_crowded], strict=True):
        start, end = rounded(np.array([low, high]))
        if start == end:  # The bin is a single value.
            continue
        if high == end:
            added.append(just_below(np.array([end])))
        else:
            step = 10.0 ** round(math.log10((end - start) / 10))
            added.append(rounded(step * (round(start / step) + np.arange(1.0, 10))))
    return np.unique(np.concatenate(added))
