"""Advises a stable learning rate for a run that has diverged."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator

import numpy as np

from fedtrain.algorithms import stability
from fedtrain.config import Config
from fedtrain.data.dataset import Dataset
from fedtrain.errors import Diverged
from fedtrain.runs.callbacks import Record

log = logging.getLogger(__name__)

Advice = Callable[[], str]  # It is called only if needed, since it may read all the rows.

_MOMENTUM_GAIN = 10  # Momentum 0.9 lengthens a steady step this many times.
_BLOWN_UP = 1000  # A training loss that has grown by this factor has diverged, although finite.


def advice(config: Config, squared_norm: float) -> str:
    """Returns what to change. `squared_norm` bounds the weighted mean squared norm of a batch."""
    if config.faulty_clients:
        return "--faulty_clients can do that at any learning rate; use a robust --aggregator."
    if (config.server_learning_rate or 0) > 1:
        return "Lower --server_learning_rate to 1, and use a new --run_dir."
    curvature = 2 * (squared_norm + 1) + config.weight_decay  # The bias has an input of 1.
    curvature += config.proximal_strength * config.proximal
    curvature *= _MOMENTUM_GAIN if config.optimizer == "momentum" else 1
    if not np.isfinite(curvature):
        return "The features are too large for any learning rate; scale them."
    rate = stability.stable_rate(curvature, config.learning_rate)
    return f"Use --learning_rate={rate:g}, which suits the size of these rows, in a new --run_dir."


def advice_for_rows(config: Config, data: Dataset) -> str:
    """Returns the advice for the worst batch, which is the one with the largest training rows."""
    rows = data.train
    norms = stability.squared_norms_of_rows(data.schema, data.x, rows).astype(float)
    norms = stability.curvatures(data.schema, norms, data.targets[rows])
    worst = np.sort(norms)[-config.batch_size :].mean()
    return advice(config, worst * max(data.class_weights, default=1))


def warn_if_any_diverged(history: list[Record], get_advice: Advice) -> None:
    """Warns if clients diverged or the loss blew up, although the weights stayed finite."""
    left_out = sum(record["train"].get("diverged", 0) for record in history)
    losses = [record["train"]["loss"] for record in history if record["train"]["loss"]]
    if left_out:
        log.warning("%d update(s) diverged, and were left out. %s", left_out, get_advice())
    elif losses and losses[-1] > _BLOWN_UP * min(map(abs, losses)) and losses[-1] >= losses[0]:
        log.warning("The training loss has grown to %.3g. %s", losses[-1], get_advice())


@contextlib.contextmanager
def advising(get_advice: Advice) -> Iterator[None]:
    """Adds the advice to the message of a run that ends by diverging."""
    try:
        yield
    except Diverged as error:
        raise Diverged(f"{error} {get_advice()} The last good checkpoint is kept.") from None
