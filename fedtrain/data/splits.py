"""Divides the rows into train, validation and test."""

from __future__ import annotations

import dataclasses

import numpy as np

from fedtrain.errors import UserError
from fedtrain.system import seeds


@dataclasses.dataclass(frozen=True)
class Split:
    """Disjoint, ascending row numbers that together cover the data."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def split_rows(
    count: int,
    validation: float,
    test: float,
    seed: int,
    classes: np.ndarray | None = None,
    clients: np.ndarray | None = None,
) -> Split:
    """Holds out each class in proportion. Every class and client keeps a row to train on."""
    rng = seeds.generator(seed, seeds.SPLIT)
    strata = np.zeros(count, np.int64) if classes is None else classes.astype(np.int64)
    shuffled = rng.permutation(count)
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    sizes = np.bincount(strata)
    rank = np.arange(count) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    # A row's position within its class, from 0 to 1: any range of positions is stratified.
    position = np.empty(count)
    position[order] = (rank + rng.random(len(sizes))[strata[order]]) / sizes[strata[order]]
    queue = np.argsort(position, kind="stable")

    kept = np.zeros(count, bool)
    for groups in (strata, clients):
        if groups is not None:
            _, last = np.unique(groups[queue[::-1]], return_index=True)
            kept[queue[::-1][last]] = True
    queue = queue[~kept[queue]]
    tested, validated = _share(test, count), _share(validation, count)
    if tested + validated > len(queue):
        raise UserError(
            f"{count} row(s) are too few to hold any out and keep one per class and client for "
            "training; lower --validation_fraction and --test_fraction (0 is allowed)."
        )
    role = np.zeros(count, np.int8)
    role[queue[:tested]], role[queue[tested : tested + validated]] = 2, 1
    return _by_role(role)


def split_clients(clients: np.ndarray, validation: float, test: float, seed: int) -> Split:
    """Holds out whole clients; the fractions count clients, not rows."""
    names, owner = np.unique(clients, return_inverse=True)
    tested, validated = _share(test, len(names)), _share(validation, len(names))
    if tested + validated >= len(names):
        raise UserError(
            f"--split=clients leaves none of the {len(names)} client(s) to train on; set "
            "--validation_fraction=0, or use --split=rows."
        )
    role = np.repeat([2, 1, 0], [tested, validated, len(names) - tested - validated])
    return _by_role(seeds.generator(seed, seeds.SPLIT).permutation(role)[owner])


def _share(fraction: float, count: int) -> int:
    return max(1, round(fraction * count)) if fraction else 0


def _by_role(role: np.ndarray) -> Split:
    return Split(*(np.flatnonzero(role == index) for index in range(3)))
