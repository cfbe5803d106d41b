"""When to stop, and the best weights so far. Both go by the validation loss."""

from __future__ import annotations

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


class BestModel:
    """checkpoints/best.npz. Without --early_stopping it keeps nothing."""

    def __init__(self, folder: Path, patience: int) -> None:
        self._path = folder / "best.npz" if patience else None

    def offer(self, step: int, validation: Metrics, model: Snapshot) -> None:
        best = self.read()
        if self._path and _loss(validation) < (float(best.groups["loss"][0]) if best else math.inf):
            groups = {**model.groups, "step": [step], "loss": [_loss(validation)]}
            model._replace(groups=groups).write(self._path)

    def read(self) -> Checkpoint | None:
        if not self._path or not self._path.exists():
            return None
        groups = checkpoints.read_or_set_aside(self._path)
        return Checkpoint(int(groups["step"][0]), groups, self._path) if groups else None
