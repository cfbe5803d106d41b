"""Aggregators that withstand faulty clients. Each takes (clients, weights) and how many may be."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np


def median(updates: np.ndarray, faulty: int) -> np.ndarray:
    """Each coordinate's median (Yin et al., "Byzantine-Robust Distributed Learning", 2018)."""
    return np.median(updates, axis=0)


def trimmed_mean(updates: np.ndarray, faulty: int) -> np.ndarray:
    """Each coordinate's mean without its f largest and f smallest values (Yin et al., 2018)."""
    return np.sort(updates, axis=0)[faulty : len(updates) - faulty].mean(axis=0)


def krum(updates: np.ndarray, faulty: int) -> np.ndarray:
    """The update with the least sum of squared distances to its n - f - 2 nearest others.

    Blanchard et al., "Machine Learning with Adversaries", 2017. Its guarantee needs n > 2 f + 2.
    """
    products = updates.astype(np.float64) @ updates.T
    distances = products.diagonal() + products.diagonal()[:, None] - 2 * products
    nearest = np.sort(distances, axis=1)[:, 1 : 1 + max(1, len(updates) - faulty - 2)]
    return updates[nearest.sum(axis=1).argmin()]


AGGREGATORS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "median": median,
    "trimmed_mean": trimmed_mean,
    "krum": krum,
}


def aggregate(
    name: str, updates: list[tuple[np.ndarray, ...]], share: float
) -> tuple[np.ndarray, ...]:
    rows = np.stack([np.concatenate([part.ravel() for part in update]) for update in updates])
    result = AGGREGATORS[name](rows, int(share * len(rows) + 1e-9))
    parts = np.split(result, np.cumsum([part.size for part in updates[0]])[:-1])
    return tuple(part.reshape(like.shape) for part, like in zip(parts, updates[0], strict=True))
