"""Turns the keys of a summary into readable names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

from fedtrain.tasks import TASKS
from fedtrain.tasks.metrics import Metrics

_WORDS = {
    "num_examples": "examples",
    "num_tokens": "tokens",
    "f1": "F1",
    "dice": "Dice",
    "iou": "IoU",
    "micro_f1": "micro-F1",
    "auc": "AUC",
    "pr_auc": "average precision",
    "brier": "Brier score",
    "ece": "calibration error",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "npv": "negative predictive value",
    "c_index": "C-index",
    "num_events": "events",
    "deviance": "Poisson deviance",
    "std": "standard deviation",
    "support": "examples",
    **{name: task.title for name, task in TASKS.items()},
    "train_seconds": "seconds of training",
}
# These are the models that a client can be tested with, in the order in which they are shown.
MODELS = {
    "last_value": "last value",
    "local": "alone",
    "global": "federated",
    "personal": "personal",
    "shared": "shared",
    "finetuned": "fine-tuned",
    "pooled": "pooled",
}


def in_words(key: str) -> str:
    """Returns a summary's key in words: last_value_rmse becomes "last value RMSE"."""
    for prefix in ("validation", "test", *MODELS):
        if key not in _WORDS and key.startswith(f"{prefix}_"):
            return f"{MODELS.get(prefix, prefix)} {in_words(key.removeprefix(f'{prefix}_'))}"
    return _WORDS.get(key, key.replace("_", " "))


def heading(key: str) -> str:
    words = in_words(key)
    return words[:1].upper() + words[1:]


def by_model(per_client: Metrics) -> dict[str, Metrics]:
    """Returns the statistics of the clients' scores, by the model that they describe."""
    return {name: figures for name, figures in per_client.items() if name != "metric"}


def main_spread(per_client: Metrics) -> Metrics:
    """Returns the statistics of the clients' scores under the models that the test has used."""
    return per_client["personal" if "personal" in per_client else "global"]


def model_names(summary: Metrics) -> dict[str, str]:
    """Returns the display name of each model. Under a central backend, none is "federated"."""
    return (
        MODELS
        if summary["engine"] or (summary.get("sites") and "step" in summary)
        else MODELS | {"global": "model"}
    )


def client_columns(summary: Metrics) -> dict[str, str]:
    """Returns the heading of each column of clients.csv that holds a model's score."""
    metric, models = summary["per_client"]["metric"], by_model(summary["per_client"])
    return {
        metric if model == "global" else f"{model}_{metric}": words
        for model, words in model_names(summary).items()
        if model in models
    }


def test_heading(summary: Mapping[str, object], what: str) -> str:
    """Returns a heading such as "Test metrics", which says so if the test repeats training."""
    data = cast(Mapping[str, list[str]], summary["data"])
    if "train" in summary or "test" in data.get("on_training_rows", ()):
        return f"{what[0].upper()}{what[1:]} on training rows"
    return f"Test {what}"


def main_metrics(summary: Metrics) -> Metrics:
    """Returns the test's metrics, or those on the training rows of a fit that has no test."""
    return summary.get("train", summary["test"])
