"""Measures calibration: whether a probability of 0.8 comes true eight times in ten."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from fedtrain.tasks.metrics import mean

BINS = 10
_MOST_STEPS, _TOLERANCE, _LONGEST_STEP, _SUREST = 60, 1e-7, 4, 1e-15
_ALONE, _JOINT = slice(0, 1), slice(1, 3)  # These are the coefficients of the two regressions.
_FITS = {"calibration_slope": _JOINT, "calibration_intercept": _ALONE}


class Estimate(NamedTuple):
    """A figure and its standard error. Both are NaN where the figure is undefined."""

    value: float = np.nan
    error: float = np.nan


UNDEFINED = dict.fromkeys(_FITS, Estimate())


def binned(probabilities: np.ndarray, summed: Sequence[np.ndarray | None]) -> np.ndarray:
    """Returns for each tenth of probability its rows, their probabilities' sum and their hits.

    Args:
      probabilities: that of each row, or the mean of each group of rows.
      summed: those three figures for each row or group. None stands for ones.
    """
    places = np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], probabilities)
    return np.column_stack([np.bincount(places, values, BINS) for values in summed]).astype(float)


def expected_error(bins: np.ndarray) -> float | None:
    """The ECE: the mean distance between a bin's probability and its share of hits."""
    rows, expected, hits = np.moveaxis(bins, -1, 0)
    return mean(np.abs(expected - hits).sum(axis=1) / rows.sum(axis=1)) if rows.any() else None


def sums_of(
    is_positive: np.ndarray, probabilities: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function that gives some rows' part in a step of `slope_and_intercept`.

    It takes the intercept beside a slope of 1, and then the intercept and the slope that are fitted
    together. It gives the summed loss of both regressions, its gradient, and its flattened Hessian.
    """
    log_odds = special.logit(probabilities.clip(_SUREST, 1 - _SUREST))
    x, sign = np.column_stack([np.ones(len(log_odds)), log_odds]), np.where(is_positive, -1, 1)

    def at(coefficients: np.ndarray) -> np.ndarray:
        margins = sign * np.array([coefficients[0] + log_odds, x @ coefficients[1:]])
        wrong, hessian = special.expit(margins), np.zeros((3, 3))
        first, second = sign * wrong, wrong * (1 - wrong)
        hessian[0, 0], hessian[1:, 1:] = second[0].sum(), (x.T * second[1]) @ x
        with np.errstate(invalid="ignore"):
            loss = np.logaddexp(0, margins).sum()
        return np.concatenate([[loss, first[0].sum()], first[1] @ x, hessian.ravel()])

    return at


def slope_and_intercept(sums_at: Callable[[np.ndarray], np.ndarray]) -> dict[str, Estimate]:
    """Regresses the outcomes on the log odds that were predicted (Cox, 1958), by Newton's method.

    The slope is 1 for a model that is as sure as it should be, and below 1 for one that is too
    sure. The intercept is fitted with the slope held at 1. It is 0 for a model that is right on
    average, and below 0 for one whose risks are too high. `sums_at` comes from `sums_of`, for rows
    of both classes.
    """
    found = dict(UNDEFINED)
    sums = sums_at(coefficients := np.zeros(3))
    for _ in range(_MOST_STEPS * bool(np.isfinite(sums).all())):
        gradient, hessian = sums[1:4], sums[4:].reshape(3, 3)
        covariance = linalg.block_diag(*(np.linalg.pinv(hessian[p, p]) for p in (_ALONE, _JOINT)))
        if (step := covariance @ gradient) @ gradient < _TOLERANCE:
            for name, part in _FITS.items():
                # If the scores separate the classes, the slope grows on although the loss is flat.
                value, last = (coefficients - step)[part][-1], step[part][-1]
                is_unique = np.linalg.matrix_rank(hessian[part, part]) == len(step[part])
                if is_unique and abs(last) < 1e-3 * max(1, abs(value)):
                    found[name] = Estimate(
                        float(value), float(covariance[part, part][-1, -1] ** 0.5)
                    )
            break
        step[0] = np.clip(step[0], -_LONGEST_STEP, _LONGEST_STEP)
        while not (tried := sums_at(coefficients - step))[0] <= sums[0] * (1 + 1e-12):
            step /= 2
        coefficients, sums = coefficients - step, tried
    return found
