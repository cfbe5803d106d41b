"""Rolls a run directory back to a checkpoint, and warns of files that it has lost."""

from __future__ import annotations

import contextlib
import logging

from fedtrain.errors import UserError
from fedtrain.runs import storage
from fedtrain.runs.callbacks import Record
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.early_stopping import BestModel, Stopping, badness_of
from fedtrain.runs.recorder import read_history

log = logging.getLogger(__name__)


def roll_back(
    run: RunDirectory, start: int, step_name: str, stopping: Stopping, may_repeat: bool
) -> None:
    """Prepares a run directory to resume from a checkpoint.

    Args:
      start: the checkpoint's step, or 0 to start afresh.
      step_name: "round" or "step", for the messages.
      may_repeat: false if training a round again would spend privacy that epsilon does not count.
    """
    history = read_history(run.metrics)
    reached = max((record["step"] for record in history), default=0)
    with contextlib.suppress(storage.Damaged):
        reached = max(reached, run.read_summary()["step"] if run.summary.exists() else 0)
    if reached > start and not may_repeat:
        raise UserError(
            f"{run.checkpoints} lacks the checkpoint of round {reached}, and the key of the noise "
            "is gone. New noise for the same rounds would spend more than epsilon states; restore "
            "the checkpoint, or choose a new --run_dir."
        )
    if reached > start:
        log.warning(
            "%s holds no checkpoint%s, although the run had reached %s %d. That part is trained "
            "again.",
            run.checkpoints, f" after {step_name} {start}" if start else "", step_name, reached,
        )  # fmt: skip
    history = [record for record in history if record["step"] <= start]
    _warn_of_lost_records(run, history, start, step_name)

    best = BestModel(run.checkpoints, stopping).roll_back(start)
    badness, step = stopping.best_validation(history)
    if stopping.early_stopping and badness < badness_of(best):
        log.warning(
            "The best model so far, of %s %d, is missing from %s, so a worse one may be exported.",
            step_name, step, run.checkpoints,
        )  # fmt: skip


def history_of_finished(run: RunDirectory, step: int, step_name: str) -> list[Record]:
    """Returns the records of a run that has finished at `step`."""
    history = read_history(run.metrics)
    _warn_of_lost_records(run, history, step, step_name)
    return history


def _warn_of_lost_records(
    run: RunDirectory, history: list[Record], step: int, step_name: str
) -> None:
    """Warns if the records do not reach `step`. They are written before its checkpoint."""
    last = history[-1]["step"] if history else 0
    if last < step:
        lost = f"after {step_name} {last}, up to {step}"
    elif step_name == "round" and len(history) < step:  # Only rounds have a record each.
        lost = f"of {step - len(history)} earlier round(s)"
    else:
        return
    log.warning(
        "%s lacks the records %s. The model is whole, but the curves, the summary and early "
        "stopping go without them.",
        run.metrics, lost,
    )  # fmt: skip
