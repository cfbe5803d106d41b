"""The one definition of each reported metric, in NumPy. An undefined figure is None."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

Metrics = dict[str, Any]


def finite(value: Any) -> float | None:
    """Strict JSON has neither NaN nor infinity."""
    return float(value) if np.isfinite(value) else None


def figure(value: Any) -> str:
    """A value as people are shown it."""
    if isinstance(value, float):
        return f"{value:.4f}" if 1e-3 <= abs(value) < 1e6 or not value else f"{value:.4g}"
    return "-" if value is None else str(value)


def classification_metrics(
    labels: np.ndarray, logits: np.ndarray, classes: Sequence[object], positive: int | None
) -> Metrics:
    """Scores logits against class indices.

    An index past the last class stands for a label that training never saw. Such an example
    counts as wrong, but has no term in the loss and no row in the confusion matrix.

    Args:
      labels: (examples,) class indices.
      logits: (examples, classes).
      classes: the classes' names.
      positive: the class that precision, recall, F1 and AUC describe; None for the macro mean
        over the classes that are present among the labels or the predictions.
    """
    count, known = len(labels), len(classes)
    size = max(known, int(labels.max(initial=0)) + 1)
    predicted = logits.argmax(axis=1)
    support = np.bincount(labels, minlength=size)
    claimed = np.bincount(predicted, minlength=size)
    hits = np.bincount(labels[labels == predicted], minlength=size)
    scores = {
        "precision": _ratio(hits, claimed),
        "recall": _ratio(hits, support),
        "f1": _ratio(2 * hits, support + claimed),
    }
    reported = np.flatnonzero(support + claimed) if positive is None else np.array([positive])

    seen = labels < known
    log_probabilities = _log_softmax(logits)
    confusion = np.bincount(labels[seen] * known + predicted[seen], minlength=known * known)
    areas = [_auc(labels == k, log_probabilities[:, k]) for k in reported if k < known]
    return {
        "num_examples": count,
        "loss": _mean(-log_probabilities[seen, labels[seen]]),
        "accuracy": _mean(labels == predicted),
        **{name: _mean(values[reported]) if count else None for name, values in scores.items()},
        "auc": _mean([area for area in areas if area is not None]),
        "positive_class": None if positive is None else classes[positive],
        "per_class": {
            str(name): {
                **{score: float(values[k]) for score, values in scores.items()},
                "support": int(support[k]),
                "tp": int(hits[k]),
                "fp": int(claimed[k] - hits[k]),
                "tn": int(count - support[k] - claimed[k] + hits[k]),
                "fn": int(support[k] - hits[k]),
            }
            for k, name in enumerate(classes)
        },
        "confusion_matrix": confusion.reshape(known, known).tolist(),
    }


def regression_metrics(targets: np.ndarray, predictions: np.ndarray) -> Metrics:
    """Scores (examples, outputs) predictions; each figure is the mean over the outputs."""
    if not len(targets):
        return {"num_examples": 0, "loss": None, "rmse": None, "mae": None, "r2": None}
    targets = targets.astype(np.float64)
    with np.errstate(all="ignore"):
        errors = predictions - targets
        squared = np.mean(errors**2, axis=0)
        return {
            "num_examples": len(targets),
            "loss": _mean(squared),
            "rmse": _mean(np.sqrt(squared)),
            "mae": _mean(np.abs(errors)),
            "r2": _mean(1 - squared / targets.var(axis=0)),
        }


def _mean(values: Any) -> float | None:
    return finite(np.mean(values)) if len(values) else None


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.maximum(denominator, 1)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def probabilities(logits: np.ndarray) -> np.ndarray:
    """Softmax in double precision, so that confident predictions keep their order."""
    return np.exp(_log_softmax(logits))


def _auc(is_positive: np.ndarray, log_probability: np.ndarray) -> float | None:
    """The chance that a positive example outscores a negative one; a tie counts half."""
    scores = np.exp(log_probability)
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    if not len(positives) or not len(negatives) or np.isnan(scores).any():
        return None
    below = np.searchsorted(negatives, positives, "left")
    not_above = np.searchsorted(negatives, positives, "right")
    return float((below + not_above).sum() / (2 * len(positives) * len(negatives)))
