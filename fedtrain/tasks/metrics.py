"""How a figure is stored and shown. An undefined figure is None."""

from __future__ import annotations

from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from fedtrain.errors import UserError, suggestion

# Metrics are JSON: figures, and tables of them such as the confusion matrix.
Metrics = dict[str, Any]

# What the tasks report. Any other metric comes from a user's function.
BUILT_IN = (
    "num_examples", "loss", "accuracy", "precision", "recall", "f1", "auc", "positive_class",
    "per_class", "confusion_matrix", "rmse", "mae", "r2", "model_fn", "pr_auc", "brier", "ece",
    "intervals", "threshold", "micro_f1", "perplexity", "num_tokens", "per_target",
    "last_value_rmse", "last_value_accuracy", "last_value_micro_f1", "rounded_to", "specificity",
    "npv", "calibration_slope", "calibration_intercept", "c_index", "num_events", "deviance",
    "groups", "dice", "iou",
)  # fmt: skip
# A user's --metrics function may return these names too, and its own figure then wins.
YIELDING = (
    "pr_auc", "brier", "ece", "threshold", "micro_f1", "perplexity", "num_tokens", "specificity",
    "npv", "calibration_slope", "calibration_intercept", "dice", "iou",
)  # fmt: skip
CUSTOM_LOSS = "custom_loss"  # The mean of --loss. `loss` stays the task's, so that runs compare.


def objective(metrics: Metrics) -> float | None:
    """The loss that the run is trained on."""
    return metrics.get(CUSTOM_LOSS, metrics["loss"])


_HIGHER_IS_BETTER = (
    "accuracy", "precision", "recall", "f1", "auc", "pr_auc", "micro_f1", "r2", "specificity",
    "npv", "c_index", "dice", "iou",
)  # fmt: skip
_LOWER_IS_BETTER = ("loss", CUSTOM_LOSS, "rmse", "mae", "brier", "ece", "perplexity", "deviance")


class Selection(NamedTuple):
    """The metric that --select_by names, and its direction."""

    metric: str
    higher_is_better: bool

    @classmethod
    def of(cls, select_by: str) -> Selection:
        metric, _, direction = select_by.rpartition(":")
        if metric and direction in ("max", "min"):
            return cls(metric, direction == "max")
        if select_by not in (known := (*_HIGHER_IS_BETTER, *_LOWER_IS_BETTER)):
            raise UserError(
                f"--select_by must be one of {', '.join(known)}, or NAME:max or NAME:min for one "
                f"from --metrics, not {select_by!r}.{suggestion(select_by, known)}"
            )
        return cls(select_by, select_by in _HIGHER_IS_BETTER)

    def check(self, validation: Metrics) -> None:
        """Refuses a metric that is not in `validation`, a sample of the run's metrics."""
        figures = [
            n
            for n, v in validation.items()
            if isinstance(v, float | None) and n != "positive_class"
        ]
        if self.metric not in figures:
            raise UserError(
                f"--select_by names {self.metric!r}, which this run's validation does not have; it "
                f"has {', '.join(figures)}."
            )


def badness(validation: Metrics, select_by: str | None) -> float:
    """What early stopping minimises. It is infinite where the figure is undefined."""
    selection = Selection.of(select_by) if select_by else None
    value = validation.get(selection.metric) if selection else objective(validation)
    if value is None:
        return np.inf
    return -value if selection and selection.higher_is_better else value


def finite(value: SupportsFloat) -> float | None:
    """Returns a float, or None for NaN and infinity, which strict JSON lacks."""
    return float(value) if np.isfinite(float(value)) else None


def mean(values: np.ndarray | list[float]) -> float | None:
    return finite(np.mean(values)) if len(values) else None


def figure(value: object) -> str:
    """Formats a value for display."""
    if isinstance(value, float):
        return f"{value:.4f}" if 1e-3 <= abs(value) < 1e6 or not value else f"{value:.4g}"
    return "-" if value is None else str(value)
