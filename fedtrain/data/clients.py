"""Clients and their rows."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedtrain.data import spill


class Batches(NamedTuple):
    """The examples of a client's steps in one round.

    Attributes:
      rows: the rows of the data set that are visited.
      positions: a row of positions in `rows` for each step. A short batch repeats its last
        position.
      sizes: the number of real examples in each step's batch.
    """

    rows: np.ndarray
    positions: np.ndarray
    sizes: np.ndarray

    def means_of(self, values: np.ndarray) -> np.ndarray:
        """Returns each batch's mean of `values`, which has an entry for each row of the data."""
        is_real = np.arange(self.positions.shape[1]) < self.sizes[:, None]
        return values[self.rows[self.positions]].sum(axis=1, where=is_real) / self.sizes


def draw_batches(
    rows: np.ndarray, steps: int, batch_size: int, rng: np.random.Generator | None
) -> Batches:
    """Returns the batches of one client's steps. The last batch of an epoch may be short.

    Args:
      rows: the client's rows.
      steps: how many batches to draw. They may span several epochs.
      batch_size: the number of rows in a full batch.
      rng: shuffles the rows for each epoch. With None they keep their order.
    """
    per_epoch = -(-len(rows) // batch_size)
    if steps < per_epoch:  # The rows that no step visits need not be copied.
        used, per_epoch = steps * batch_size, steps
        rows = rng.choice(rows, used, replace=False) if rng else rows[:used]
    count, epochs = len(rows), -(-steps // per_epoch)
    order = np.empty((epochs, per_epoch * batch_size), np.intp)  # NumPy shuffles these fastest.
    visited, sizes = order[:, :count], np.full(steps, batch_size, np.int32)
    visited[:] = np.arange(count)
    if rng:
        rng.permuted(visited, axis=1, out=visited)
    if count % batch_size:
        order[:, count:] = visited[:, -1:]
        sizes[per_epoch - 1 :: per_epoch] = count % batch_size
    return Batches(rows, order.reshape(-1, batch_size)[:steps], sizes)


@dataclasses.dataclass(frozen=True)
class Clients:
    """The rows of every client, laid end to end, so that a million clients are three arrays."""

    names: np.ndarray
    rows: np.ndarray
    starts: np.ndarray

    @classmethod
    def from_owners(cls, rows: np.ndarray, owners: pd.Categorical) -> Clients:
        """Groups `rows` by the client that owns each. Clients without rows are left out."""
        sizes = np.bincount(owners.codes, minlength=len(owners.categories))
        starts = np.concatenate([[0], np.cumsum(sizes[sizes > 0])])
        rows = spill.by_row(rows.astype(np.int32)[np.argsort(owners.codes, kind="stable")])
        return cls(owners.categories.to_numpy()[sizes > 0], rows, starts)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, client: int) -> np.ndarray:
        return self.rows[self.starts[client] : self.starts[client + 1]]

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    def numbers(self, owners: pd.Categorical) -> np.ndarray:
        """Returns each owner's index among the clients, or -1 if it has no training rows."""
        return owners.set_categories(self.names).codes.astype(np.int32)
