"""Warns of a model whose test shows that it is of little use."""

from __future__ import annotations

import logging

import numpy as np

from fedtrain.config import Config
from fedtrain.data.dataset import Dataset
from fedtrain.tasks import Task, thresholds
from fedtrain.tasks.metrics import CUSTOM_LOSS, Metrics
from fedtrain.tasks.scoring import Scoring, ScoringSettings

log = logging.getLogger(__name__)


def compare_with_a_constant(
    data: Dataset, outputs: np.ndarray, test: Metrics, config: Config
) -> None:
    """Warns of a model that loses to a constant, also by what it was trained to minimise."""
    task, labels = data.schema.task, data.test_y
    # A threshold gives accuracy away on purpose, and so may the rows' weights.
    if not len(labels) or config.is_exact_fit or data.schema.mean_weight or "threshold" in test:
        return

    def constant(class_weights: np.ndarray) -> np.ndarray:
        output = task.constant_output(data.y[data.train], class_weights)
        return np.broadcast_to(output.astype(np.float32), outputs.shape)

    weights, sign = data.class_weights, 1 if task.higher_is_better else -1
    ours = task.headline_and_loss(labels, outputs, weights)
    theirs = task.headline_and_loss(labels, constant(weights), weights)
    # A classifier that is right more often is of use even if it is too sure of itself.
    margin = sign * (ours[0] - theirs[0]) if np.isfinite(ours[1]) else np.nan
    if np.isnan(theirs[1]) or margin > 0 or (margin == 0 and ours[1] <= theirs[1]):
        return
    if (own_loss := test.get(CUSTOM_LOSS)) is not None:
        scoring = Scoring(task, config.select(ScoringSettings))
        to_beat = scoring.objective(labels, constant(np.zeros(0)))
        if to_beat is None or own_loss <= to_beat:
            return
    log.warning(
        "The model is worse than a constant prediction (%stest %s %.4g against %.4g, loss %.4g "
        "against %.4g); try another --learning_rate, or train for longer.",
        "with the class weights, " * bool(len(weights)),
        task.headline, ours[0], theirs[0], ours[1], theirs[1],
    )  # fmt: skip


def warn(task: Task, test: Metrics) -> None:
    """Warns of what the metrics alone show: a neglected class, or a forecast that loses."""
    thresholds.warn_of_neglected_classes(task, test)
    ours, to_beat = test[task.headline], test.get(f"last_value_{task.headline}")
    if None not in (ours, to_beat) and (
        ours < to_beat if task.higher_is_better else ours > to_beat
    ):
        log.warning(
            "The forecast is worse than repeating the last value (test %s %.4g against %.4g); try "
            "a lower --learning_rate, a --schedule or --early_stopping.",
            task.headline, ours, to_beat,
        )  # fmt: skip
