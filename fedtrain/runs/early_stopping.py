"""When to stop, and the best weights so far. Both go by the validation loss."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from fedtrain.runs import checkpoints
from fedtrain.tasks.metrics import Metrics


def _loss(validation: Metrics) -> float:
    return math.inf if validation["loss"] is None else validation["loss"]


def patience_ran_out(history: list[dict[str, Any]], patience: int) -> bool:
    if not patience:
        return False
    losses = [_loss(record["validation"]) for record in history if "validation" in record]
    return bool(losses) and len(losses) - 1 - losses.index(min(losses)) >= patience


class BestModel:
    """checkpoints/best.npz. Without --early_stopping it keeps nothing."""

    def __init__(self, folder: Path, patience: int) -> None:
        self._path = folder / "best.npz" if patience else None

    def offer(self, step: int, validation: Metrics, groups: dict[str, Any]) -> None:
        best = self.read()
        if self._path and _loss(validation) < (float(best["loss"][0]) if best else math.inf):
            checkpoints.write_arrays(
                self._path, {**groups, "step": [step], "loss": [_loss(validation)]}
            )

    def read(self) -> checkpoints.Groups | None:
        if not self._path or not self._path.exists():
            return None
        return checkpoints.read_or_set_aside(self._path)

    def chosen(self, last: dict[str, Any]) -> tuple[dict[str, Any], int | None]:
        """What to export: the best groups and their step, or else `last`."""
        best = self.read()
        return (best, int(best["step"][0])) if best else (last, None)
