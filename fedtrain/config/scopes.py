"""The choices that decide which other options have an effect."""

from __future__ import annotations

from fedtrain.config.options import Scope

FEDERATED_BACKENDS = ("fedavg", "fedprox")
CENTRAL_BACKENDS = ("estimator", "parameter_server")
SGD_BACKENDS = FEDERATED_BACKENDS + CENTRAL_BACKENDS
BACKENDS = (*SGD_BACKENDS, "newton")
SEQUENCE_MODELS = ("lstm", "gru", "transformer")
# Each of these tasks has one built-in model, which is for no other.
MODEL_OF_TASK = {"segmentation": "unet", "reconstruction": "autoencoder"}
MODELS = ("linear", "mlp", "wide_deep", "cnn", *SEQUENCE_MODELS, *MODEL_OF_TASK.values())
AGGREGATORS = ("mean", "median", "trimmed_mean", "krum")
LEARNING_RATES = {"sgd": 0.05, "momentum": 0.01, "adagrad": 0.1, "adam": 0.001, "ftrl": 0.1}
# Each of these options names a second column of the label, and so says what the task is.
TASK_OF_COLUMN = {"event_column": "survival", "exposure_column": "counts"}


def when(name: str, *values: str) -> Scope:
    def holds(config: object) -> bool:
        value = getattr(config, name)
        return isinstance(value, str) and value in values

    return Scope(f"--{name}={'|'.join(values)}", holds)


def continues_text(config: object) -> bool:
    """Returns whether the task is next-token prediction, without having to import the tasks."""
    return getattr(config, "task") == "next_token"  # noqa: B009


def reconstructs(config: object) -> bool:
    return getattr(config, "task") == "reconstruction"  # noqa: B009


def unless(name: str) -> Scope:
    return Scope(f"runs without --{name}", lambda config: getattr(config, name) is None)


FEDERATED = when("backend", *FEDERATED_BACKENDS)
FEDPROX = when("backend", "fedprox")
ESTIMATOR = when("backend", "estimator")
PARAMETER_SERVER = when("backend", "parameter_server")
CENTRAL = when("backend", *CENTRAL_BACKENDS)
NEWTON = when("backend", "newton")
SGD = when("backend", *SGD_BACKENDS)
PER_ROW = when("privacy_unit", "row")
SYNTHETIC = when("data", "synthetic")
HIDDEN_LAYERS = when("model", "mlp", "wide_deep", "cnn", *SEQUENCE_MODELS, *MODEL_OF_TASK.values())
TOKENS = Scope(
    f"runs with --tokens, --task=next_token or --model={'|'.join(SEQUENCE_MODELS)}",
    lambda c: bool(c.tokens) or continues_text(c) or c.model in SEQUENCE_MODELS,
)


def given(*names: str) -> Scope:
    description = "runs with " + " or ".join(f"--{name}" for name in names)
    return Scope(description, lambda config: any(getattr(config, name) for name in names))
