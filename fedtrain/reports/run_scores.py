"""The figures by which runs are compared: their metrics, their costs, and their way to a target."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedtrain.errors import UserError
from fedtrain.reports.names import main_spread
from fedtrain.runs.result import Result
from fedtrain.tasks.metrics import BUILT_IN, Selection

AXES = ("rounds", "bytes", "clock")
_METRICS = (
    "accuracy", "rmse", "loss", "f1", "auc", "mae", "r2", "micro_f1", "perplexity", "precision",
    "recall", "pr_auc", "brier", "ece", "last_value_rmse", "c_index", "deviance", "specificity",
    "npv", "calibration_slope", "calibration_intercept", "dice", "iou",
)  # fmt: skip


class Target(NamedTuple):
    """A value that a validation metric is to reach."""

    selection: Selection
    value: float

    @classmethod
    def of(cls, text: str) -> Target:
        metric, _, value = text.rpartition(":")
        try:
            target = cls(Selection.of(metric), float(value))
        except (UserError, ValueError):
            target = None
        if target is None or not math.isfinite(target.value):
            raise UserError(
                "--target must be METRIC:VALUE, as in accuracy:0.8, or NAME:max:VALUE or "
                f"NAME:min:VALUE for one from --metrics, not {text!r}."
            )
        return target


def costs(result: Result) -> pd.DataFrame:
    """Returns, for each record's step, what the run has used up to there. NaN is unknown."""
    steps = [record["step"] for record in result.history]
    trains = [record["train"] for record in result.history]
    # At real sites an algorithm's stated size stands beside that of the uncompressed messages.
    up = np.array([each.get("stated_bytes_up", each.get("bytes_up")) for each in trains], float)
    down, clock = (
        np.array([each.get(n) for each in trains], float) for n in ("bytes_down", "clock")
    )
    unit = "rounds" if result.summary["engine"] else "steps"
    sums = {"bytes": np.cumsum(up + down), "bytes_up": np.cumsum(up), "bytes_down": np.cumsum(down)}
    return pd.DataFrame({unit: steps, **sums, "clock": clock}, steps, dtype=float)


def _to_target(result: Result, target: Target) -> dict[str, float]:
    metric, higher_is_better = target.selection
    for record in result.history:
        value = record.get("validation", {}).get(metric)
        if value is not None and (
            value >= target.value if higher_is_better else value <= target.value
        ):
            used = costs(result).loc[record["step"]].drop(["bytes_up", "bytes_down"])
            return {f"{name}_to_target": amount for name, amount in used.items()}
    return {}


def _figures(result: Result, target: Target | None) -> dict[str, float | None]:
    summary = result.summary
    splits = ((split, summary[split] or {}) for split in ("validation", "test"))
    totals = costs(result).drop(columns=["rounds", "steps"], errors="ignore")[-1:]
    return {
        **{
            f"{split}_{name}": found.get(name)
            for split, found in splits
            for name in (*_METRICS, *(name for name in found if name not in BUILT_IN))
        },
        "worst_tenth": summary["per_client"] and main_spread(summary["per_client"])["worst_tenth"],
        "epsilon": (summary["privacy"] or {}).get("epsilon"),
        **{name: total for row in totals.to_dict("records") for name, total in row.items()},
        **(_to_target(result, target) if target else {}),
        "train_seconds": summary["timings"]["train_seconds"],
    }


def scores_of(results: Sequence[Result], target: Target | None) -> dict[str, object]:
    """Returns each figure's mean and standard deviation over runs that repeat one another."""
    figures = pd.DataFrame([_figures(result, target) for result in results], dtype=float)
    scores: dict[str, object] = {"runs": len(results)}
    if target:
        scores["reached"] = sum(bool(_to_target(result, target)) for result in results)
    # A seed whose figure is undefined makes the mean undefined: leaving it out would flatter.
    for name, values in figures.items():
        scores |= {str(name): values.mean(skipna=False), f"{name}_std": values.std(skipna=False)}
    parts = {part for r in results for part in r.summary["data"].get("on_training_rows", ())}
    return scores | {"on_training_rows": " and ".join(sorted(parts)) or None}
