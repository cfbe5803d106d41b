"""Finds the step from which a run goes on, and says what its folder has lost."""

from __future__ import annotations

import logging

from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.early_stopping import BestModel, best_validation, loss_of
from fedtrain.runs.recorder import read_history

log = logging.getLogger(__name__)


def roll_back(run: RunDirectory, start: int, step_name: str, patience: int) -> None:
    """Makes the best model that of the checkpoint of step `start`."""
    history = read_history(run.metrics)
    best = BestModel(run.checkpoints, patience).roll_back(start)
    loss, step = best_validation([record for record in history if record["step"] <= start])
    if patience and loss < loss_of(best):
        log.warning(
            "The best model so far, of %s %d, is missing from %s, so a worse one may be exported.",
            step_name, step, run.checkpoints,
        )  # fmt: skip
