"""Aggregators that see each client's update: the robust ones, and a user's own."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from fedtrain.system import mistakes, references

# From a matrix with a flat update in each row, and the rows' weights, to one row.
Aggregator = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class AggregatorSettings:
    aggregator: str | Aggregator
    assumed_faulty: float


def median(updates: np.ndarray, assumed_faulty: float) -> np.ndarray:
    """Returns each coordinate's median (Yin et al., "Byzantine-Robust Distributed Learning")."""
    return np.median(updates, axis=0)


def trimmed_mean(updates: np.ndarray, assumed_faulty: float) -> np.ndarray:
    """Returns each coordinate's mean without its f largest and f smallest (Yin et al., 2018).

    f is at least 1 unless no client is assumed faulty, and always leaves a value.
    """
    faulty = max(_faulty(updates, assumed_faulty), int(assumed_faulty > 0))
    faulty = min(faulty, (len(updates) - 1) // 2)
    return np.sort(updates, axis=0)[faulty : len(updates) - faulty].mean(axis=0)


def krum(updates: np.ndarray, assumed_faulty: float) -> np.ndarray:
    """Returns the update with the least sum of squared distances to its n - f - 2 nearest others.

    Blanchard et al., "Machine Learning with Adversaries", 2017. Its guarantee needs n > 2 f + 2.
    """
    faulty = _faulty(updates, assumed_faulty)
    products = updates.astype(np.float64) @ updates.T
    distances = products.diagonal() + products.diagonal()[:, None] - 2 * products
    nearest = np.sort(distances, axis=1)[:, 1 : 1 + max(1, len(updates) - faulty - 2)]
    return updates[nearest.sum(axis=1).argmin()]


def _faulty(updates: np.ndarray, share: float) -> int:
    return int(share * len(updates) + 1e-9)


# Each takes the updates and the share of them that may be faulty, and counts the clients alike.
ROBUST: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "median": median,
    "trimmed_mean": trimmed_mean,
    "krum": krum,
}


def create(settings: AggregatorSettings) -> Aggregator | None:
    """Returns the aggregator, or None for the weighted mean, which needs only the updates' sum."""
    name = settings.aggregator
    if name == "mean":
        return None
    if isinstance(name, str) and name in ROBUST:
        return lambda updates, _: ROBUST[name](updates, settings.assumed_faulty)
    return _checked(references.load(name, "--aggregator"))


def try_out(aggregator: Aggregator, count: int, size: int) -> None:
    """Calls an aggregator on random updates, so that a mistake in it shows before any training."""
    updates = np.random.default_rng(0).standard_normal((count, size), np.float32)
    aggregator(updates, np.ones(count, np.float32))


def _checked(function: Aggregator) -> Aggregator:
    def aggregate(updates: np.ndarray, weights: np.ndarray) -> np.ndarray:
        with mistakes.explaining_errors(function, "--aggregator"):
            result = function(updates, weights)
            row = np.asarray(result, np.float32)
        if row.shape not in ((updates.shape[1],), (1, updates.shape[1])):
            found = "nothing" if result is None else f"an array of shape {row.shape}"
            raise mistakes.wrong_result(
                function, "--aggregator", f"returned {found}, not one row of {updates.shape[1]}"
            )
        return row.reshape(-1)

    return aggregate
