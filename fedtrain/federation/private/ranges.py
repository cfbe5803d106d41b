"""Finds a number's range, mean and spread from noisy sums, with no bounds from the user.

A histogram over the powers of two shows where the values lie. Sums of the values, clipped to that
range, then give their mean and variance. Years and other values that lie close together, far from
zero, get a second histogram around their rough mean.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedtrain.federation.private.measures import Asker, Bins, ClippedMoments, Noisy, Variable

_POWERS = 2.0 ** np.arange(-40, 65)
# Up to these edges lie the negative octaves, the values that are all but zero, and the positive.
_EDGES = np.concatenate([-_POWERS[-2::-1], _POWERS[:-1]])
_OCTAVES = len(_POWERS) - 1
# A first bin counts as filled from so many standard deviations of its noise on. Most measurements
# lie between 1/4 and 1024, so less is asked there. A bin next to a filled one needs still less.
_SURE, _LIKELY, _ADJOINING = 4.5, 3.0, 2.5
_USUAL_OCTAVES, _LONGEST_GAP = slice(38, 50), 4
_MOST_NOISE_TO_NARROW = 0.004  # This is a share of the rows.


class Range(NamedTuple):
    """Where a variable's values lie.

    Attributes:
      is_narrowed: whether a second histogram has found it.
    """

    low: float
    high: float
    is_narrowed: bool = False

    def from_zero(self, factor: float) -> Range:
        """Returns a range that holds zero, and reaches so many times as far from it."""
        return Range(factor * min(0, self.low), factor * max(0, self.high))

    def measure(self, variable: Variable) -> ClippedMoments:
        return ClippedMoments(variable, self.low, self.high)


class Estimate(NamedTuple):
    """What some noisy `ClippedMoments` say. An error is the standard deviation from the noise."""

    rows: float
    mean: float
    variance: float
    rows_error: float
    mean_error: float
    variance_error: float

    @classmethod
    def of(cls, found: Noisy, within: Range) -> Estimate:
        count, first, second = found.values / ClippedMoments.WEIGHTS
        errors = found.noise / ClippedMoments.WEIGHTS
        divisor = min(max(count, 2 * errors[0], 1), max(found.rows, 1))
        mean, square = float(np.clip(first / divisor, -1, 1)), second / divisor + 0.5
        mean_error = math.hypot(errors[1], mean * errors[0]) / divisor
        square_error = math.hypot(errors[2], (square - 0.5) * errors[0]) / divisor
        radius = (within.high - within.low) / 2
        return cls(
            float(np.clip(count, 0, found.rows)),
            within.low + radius * (1 + mean),
            radius**2 * float(np.clip(square - mean**2, 0, 1)),
            float(errors[0]),
            radius * mean_error,
            radius**2 * math.hypot(square_error, 2 * mean * mean_error),
        )

    @property
    def has_spread(self) -> bool:
        """Whether the variance stands out from its noise."""
        return self.variance > 3 * self.variance_error

    @property
    def scale(self) -> float:
        """A standard deviation to divide by. The noise cannot make it much too small."""
        return math.sqrt(max(self.variance, self.variance_error))


def quantiles(histogram: Noisy, edges: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """Interpolates within noisy `Bins`. `edges` has their outer ends too."""
    below = np.maximum.accumulate(np.append(0, histogram.values.cumsum()))
    # Of several edges with as many rows below them, the last level takes the first.
    return np.interp(np.array(levels) * below[-1] * (1 - 1e-9), below, edges)


def locate(asker: Asker, variables: Sequence[Variable]) -> dict[Variable, Range]:
    """Returns the range of each variable that shows through the noise. It spends under a half."""
    return _ranges(asker, "octaves", 0.45, dict.fromkeys(variables, 0.0))[0]


def locate_closely(asker: Asker, variables: Sequence[Variable]) -> dict[Variable, Range]:
    """Like `locate`, but it narrows the ranges that are far too wide, if the budget allows that."""
    ranges, noise = _ranges(asker, "octaves", 0.45, dict.fromkeys(variables, 0.0))
    if noise > _MOST_NOISE_TO_NARROW:
        return ranges
    measures = [(within.measure(variable), 1) for variable, within in ranges.items()]
    rough = map(Estimate.of, asker.ask("rough means", 0.3, measures), ranges.values())
    centres = {variable: own.mean for variable, own in zip(ranges, rough) if not own.has_spread}
    share = 0.4 * len(centres) / max(len(ranges), 1)
    for variable, around in _ranges(asker, "close octaves", share, centres)[0].items():
        centre, wide, radius = centres[variable], ranges[variable], 2 * max(-around[0], around[1])
        low, high = max(wide.low, centre - radius), min(wide.high, centre + radius)
        if 0 < high - low < (wide.high - wide.low) / 4:
            ranges[variable] = Range(low, high, is_narrowed=True)
    return ranges


def _ranges(
    asker: Asker, stage: str, share: float, centres: Mapping[Variable, float]
) -> tuple[dict[Variable, Range], float]:
    """Returns the ranges of the values less their centres, and the noise as a share of the rows."""
    measures = [(Bins(variable, centre + _EDGES), 1) for variable, centre in centres.items()]
    totals = asker.ask(stage, share, measures)
    found = {variable: _filled_range(total) for variable, total in zip(centres, totals)}
    noise = totals[0].noise / max(totals[0].rows, 1) if totals else math.inf
    return {variable: within for variable, within in found.items() if within}, noise


def _filled_range(histogram: Noisy) -> Range | None:
    """Returns the range of the bins that hold more than noise, unless that is zero alone."""
    counts = histogram.values / histogram.noise
    sides = {-1: counts[_OCTAVES - 1 :: -1], 1: counts[_OCTAVES + 1 :]}
    needed = np.full(_OCTAVES, _SURE)
    needed[_USUAL_OCTAVES] = _LIKELY
    filled = {-1: _filled_octaves(sides[-1], _SURE), 1: _filled_octaves(sides[1], needed)}
    for sign in (-1, 1):  # Values on one side of zero make as large ones likely on the other.
        if (other := filled[-sign]) and not filled[sign]:
            top, needed = other[1], np.full(_OCTAVES, np.inf)
            needed[max(top - 2, 0) : top + 1] = _LIKELY
            filled[sign] = _filled_octaves(sides[sign], needed)
    ends = [sign * _POWERS[end] for sign, octaves in filled.items() for end in octaves or ()]
    if not ends:
        return None
    ends += [0.0] * bool(counts[_OCTAVES] > _ADJOINING)
    return Range(float(min(ends)), float(max(ends)))


def _filled_octaves(counts: np.ndarray, needed: np.ndarray | float) -> tuple[int, int] | None:
    """Returns the first filled octave, and the one after the last. The counts have noise 1."""
    pairs = np.append((counts[:-1] + counts[1:]) / math.sqrt(2), -np.inf)
    excess = np.maximum(counts, pairs) - needed
    if excess.max() <= 0:
        return None
    best, beyond_doubt = int(excess.argmax()), np.flatnonzero(counts > _SURE + 1)
    last = best + int(pairs[best] > counts[best])
    low, high = beyond_doubt.min(initial=best), beyond_doubt.max(initial=last) + 1
    return int(low - _reach(counts[:low][::-1])), int(high + _reach(counts[high:]))


def _reach(counts: np.ndarray) -> int:
    """Returns how many of the first bins continue a filled range."""
    reach = 0
    while len(ahead := counts[reach : reach + _LONGEST_GAP]):
        lengths = np.arange(1, len(ahead) + 1)  # A longer leap costs more if it is a wrong one.
        is_filled = ahead.cumsum() > (_ADJOINING + (lengths - 1) / 3) * np.sqrt(lengths)
        if not is_filled.any():
            break
        reach += 1 + int(is_filled.argmax())
    return reach
