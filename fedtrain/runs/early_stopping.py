"""When to stop, and the best weights so far. Both go by the validation loss."""

from __future__ import annotations

import itertools
import math
from pathlib import Path

from fedtrain.runs import checkpoints
from fedtrain.runs.callbacks import Record
from fedtrain.runs.checkpoints import Checkpoint, Snapshot
from fedtrain.tasks.metrics import Metrics, objective


def _loss(validation: Metrics) -> float:
    loss = objective(validation)
    return math.inf if loss is None else loss


def patience_ran_out(history: list[Record], patience: int) -> bool:
    if not patience:
        return False
    losses = [_loss(record["validation"]) for record in history if "validation" in record]
    return bool(losses) and len(losses) - 1 - losses.index(min(losses)) >= patience


def best_validation(history: list[Record]) -> tuple[float, int]:
    """The lowest validation loss and its step. The loss is infinite if there is none."""
    found = [(_loss(each["validation"]), each["step"]) for each in history if "validation" in each]
    return min(found, default=(math.inf, 0))


class BestModel:
    """Keeps checkpoints/best.npz. Without --early_stopping it keeps nothing.

    A run may fall back to any of its checkpoints. So a model that has been beaten stays, as
    best-STEP.npz, for as long as there is a checkpoint at which it was the best.
    """

    def __init__(self, folder: Path, patience: int) -> None:
        self._folder = folder
        self._path = folder / "best.npz"
        self._is_wanted = bool(patience)

    def offer(self, step: int, validation: Metrics, model: Snapshot) -> None:
        best = self.read()
        if not self._is_wanted or _loss(validation) >= loss_of(best):
            return
        if best:
            self._path.replace(self._beaten_path(best.step))
        groups = {**model.groups, "step": [step], "loss": [_loss(validation)]}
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


def loss_of(best: Checkpoint | None) -> float:
    return float(best.groups["loss"][0]) if best else math.inf
