"""Deals the training rows to clients: each row once, and no client left empty."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import pandas as pd

from fedtrain.data import limits
from fedtrain.data.clients import Clients
from fedtrain.errors import UserError
from fedtrain.system import seeds


@dataclasses.dataclass(frozen=True)
class PartitionSettings:
    partition: str
    num_clients: int
    dirichlet_alpha: float
    shards_per_client: int
    data_seed: int


def _evenly(count: int, parts: int) -> np.ndarray:
    return np.arange(count) * parts // count


def _iid(
    labels: np.ndarray, clients: int, settings: PartitionSettings, rng: np.random.Generator
) -> np.ndarray:
    return rng.permutation(_evenly(len(labels), clients))


def _dirichlet(
    labels: np.ndarray, clients: int, settings: PartitionSettings, rng: np.random.Generator
) -> np.ndarray:
    """Each class is shared out in proportions drawn from Dirichlet(alpha)."""
    if labels.dtype.kind == "f":  # In a regression, the label's deciles stand in for classes.
        labels = _evenly(len(labels), 10)[np.argsort(np.argsort(labels))]
    owners = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        # Gamma(a) is Gamma(a + 1) * U ** (1 / a); in logarithms a tiny alpha cannot underflow.
        alpha = settings.dirichlet_alpha
        logs = np.log(rng.gamma(alpha + 1, size=clients)) - rng.exponential(size=clients) / alpha
        shares = np.cumsum(np.exp(logs - logs.max()))
        owners[rows] = np.searchsorted(
            shares / shares[-1], (np.arange(len(rows)) + 0.5) / len(rows)
        )

    # Drawing again until no client is empty may never end, so an empty one takes a spare row.
    empty = np.flatnonzero(np.bincount(owners, minlength=clients) == 0)
    spare = np.delete(np.arange(len(owners)), np.unique(owners, return_index=True)[1])
    owners[rng.choice(spare, len(empty), replace=False)] = empty
    return owners


def _shards(
    labels: np.ndarray, clients: int, settings: PartitionSettings, rng: np.random.Generator
) -> np.ndarray:
    """Rows sorted by label are cut into equal shards, and each client draws some."""
    shards = clients * settings.shards_per_client
    if shards > len(labels):
        raise UserError(
            f"{len(labels)} training rows cannot fill {shards} shards; lower --num_clients or "
            "--shards_per_client."
        )
    shuffled = rng.permutation(len(labels))
    owners = np.empty(len(labels), np.int64)
    by_label = shuffled[np.argsort(labels[shuffled], kind="stable")]
    owners[by_label] = (rng.permutation(shards) % clients)[_evenly(len(labels), shards)]
    return owners


PARTITIONS: dict[
    str, Callable[[np.ndarray, int, PartitionSettings, np.random.Generator], np.ndarray]
] = {
    "iid": _iid,
    "dirichlet": _dirichlet,
    "shards": _shards,
}


def deal(labels: np.ndarray, settings: PartitionSettings) -> pd.Categorical:
    """Returns each training row's client under --partition. `labels` are from `Task.strata`."""
    clients = settings.num_clients
    limits.CLIENTS.check(clients, "The run")
    if clients > len(labels):
        raise UserError(
            f"{len(labels)} training rows cannot fill {clients} clients; lower --num_clients."
        )
    rng = seeds.generator(settings.data_seed, seeds.PARTITION)
    owners = PARTITIONS[settings.partition](labels.reshape(len(labels)), clients, settings, rng)
    return pd.Categorical.from_codes(owners, np.arange(clients))


def deal_held_out(
    held_out: np.ndarray, strata: np.ndarray, clients: Clients, seed: int
) -> pd.Categorical:
    """Gives each held-out row the client of a training row with the same or the nearest label.

    So each client's held-out rows have its own mix of labels.

    Args:
      held_out: the `Task.strata` of the held-out rows.
      strata: those of all rows of the training data.
      clients: the clients' training rows.
      seed: the run's --data_seed.
    """
    rng = seeds.generator(seed, seeds.HELD_OUT)
    trained = strata[clients.rows]
    order = np.arange(len(trained), dtype=np.int32)
    rng.shuffle(order)
    order = order[np.argsort(trained[order], kind="stable")]
    trained = trained[order]
    low, high = (trained.searchsorted(held_out, side) for side in ("left", "right"))
    picked = rng.integers(low, np.maximum(high, low + 1)).clip(max=len(order) - 1)
    owners = clients.starts.searchsorted(order[picked], "right") - 1
    return pd.Categorical.from_codes(owners, clients.names)
