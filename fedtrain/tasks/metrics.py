"""How a figure is stored and shown. An undefined figure is None."""

from __future__ import annotations

from typing import Any, SupportsFloat

import numpy as np

# Metrics are JSON: figures, and tables of them such as the confusion matrix.
Metrics = dict[str, Any]

# What the tasks report. Any other metric comes from a user's function.
BUILT_IN = (
    "num_examples", "loss", "accuracy", "precision", "recall", "f1", "auc", "positive_class",
    "per_class", "confusion_matrix", "rmse", "mae", "r2", "model_fn",
)  # fmt: skip
CUSTOM_LOSS = "custom_loss"  # The mean of --loss. `loss` stays the task's, so that runs compare.


def objective(metrics: Metrics) -> float | None:
    """The loss that the run is trained on."""
    return metrics.get(CUSTOM_LOSS, metrics["loss"])


def finite(value: SupportsFloat) -> float | None:
    """Strict JSON has neither NaN nor infinity."""
    return float(value) if np.isfinite(float(value)) else None


def mean(values: np.ndarray | list[float]) -> float | None:
    return finite(np.mean(values)) if len(values) else None


def figure(value: object) -> str:
    """A value as people are shown it."""
    if isinstance(value, float):
        return f"{value:.4f}" if 1e-3 <= abs(value) < 1e6 or not value else f"{value:.4g}"
    return "-" if value is None else str(value)
