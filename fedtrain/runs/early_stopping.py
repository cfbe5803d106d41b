"""Decides when to stop early, and keeps the best model, by --select_by or the validation loss."""

from __future__ import annotations

import dataclasses
import itertools
import math
from pathlib import Path

from fedtrain.runs import checkpoints
from fedtrain.runs.callbacks import Record
from fedtrain.runs.checkpoints import Checkpoint, Snapshot
from fedtrain.tasks import metrics
from fedtrain.tasks.metrics import Metrics


@dataclasses.dataclass(frozen=True)
class Stopping:
    """The rule for early stopping. `early_stopping` is the patience, or 0 to never stop."""

    early_stopping: int
    select_by: str | None

    def badness(self, validation: Metrics) -> float:
        """Returns the selected metric, with its sign chosen so that lower is better."""
        return metrics.badness(validation, self.select_by)

    def patience_ran_out(self, history: list[Record]) -> bool:
        if not self.early_stopping:
            return False
        found = [self.badness(record["validation"]) for record in history if "validation" in record]
        return bool(found) and len(found) - 1 - found.index(min(found)) >= self.early_stopping

    def best_validation(self, history: list[Record]) -> tuple[float, int]:
        """Returns the lowest badness and its step, or infinity and 0 without a validation."""
        validated = (record for record in history if "validation" in record)
        found = [(self.badness(record["validation"]), record["step"]) for record in validated]
        return min(found, default=(math.inf, 0))


class BestModel:
    """Keeps checkpoints/best.npz. Without --early_stopping it keeps nothing.

    A run may fall back to any of its checkpoints. So a model that has been beaten stays, as
    best-STEP.npz, for as long as there is a checkpoint at which it was the best.
    """

    def __init__(self, folder: Path, stopping: Stopping) -> None:
        self._folder = folder
        self._path = folder / "best.npz"
        self._stopping = stopping
        self._is_wanted = bool(stopping.early_stopping)

    def offer(self, step: int, validation: Metrics, model: Snapshot) -> None:
        best, badness = self.read(), self._stopping.badness(validation)
        if not self._is_wanted or badness >= badness_of(best):
            return
        if best:
            self._path.replace(self._beaten_path(best.step))
        groups = {**model.groups, "step": [step], "loss": [badness]}
        model._replace(groups=groups).write(self._path)
        saved = checkpoints.Checkpoints(self._folder).steps()
        for first, end in itertools.pairwise([*self._beaten_steps(), step]):
            if not any(first <= checkpoint < end for checkpoint in saved):
                self._beaten_path(first).unlink()

    def roll_back(self, step: int) -> Checkpoint | None:
        """Forgets the models after `step`, and returns the best of the others."""
        beaten, best = self._beaten_steps(), self.read()
        while (best is None or best.step > step) and beaten:
            self._beaten_path(beaten.pop()).replace(self._path)
            best = self.read()
        if best and best.step > step:
            self._path.unlink()
            return None
        return best

    def read(self) -> Checkpoint | None:
        if not self._is_wanted or not self._path.exists():
            return None
        groups = checkpoints.read_or_set_aside(self._path)
        return Checkpoint(int(groups["step"][0]), groups, self._path) if groups else None

    def _beaten_steps(self) -> list[int]:
        return checkpoints.numbered(self._folder, "best")

    def _beaten_path(self, step: int) -> Path:
        return self._folder / f"best-{step:08d}.npz"


def badness_of(best: Checkpoint | None) -> float:
    return float(best.groups["loss"][0]) if best else math.inf
