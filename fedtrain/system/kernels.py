"""Settings that TensorFlow reads once, on import, chosen from the model and the data."""

from __future__ import annotations

import os
import sys


def cores() -> int:
    """Returns how many cores this process may use, by its affinity and its container's quota."""
    import joblib  # Help does without this import.

    return joblib.cpu_count()


def keep_threads_within_quota() -> None:
    """Limits TensorFlow's threads, of which it would start one for each of the host's cores."""
    if cores() < (os.cpu_count() or 1):
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(cores()))
        os.environ.setdefault("TF_NUM_INTEROP_THREADS", str(max(2, cores())))


def wants_onednn(model: object, input_shape: tuple[int, ...]) -> bool:
    """Returns whether to use oneDNN, which speeds up convolutions but slows small dense layers."""
    if model in ("linear", "mlp", "wide_deep", "lstm", "gru", "transformer", "autoencoder"):
        return False
    return model in ("cnn", "unet") or len(input_shape) > 1


def choose_kernels(model: object, input_shape: tuple[int, ...]) -> None:
    """Turns oneDNN on or off, unless TensorFlow is already loaded or the user has chosen."""
    if "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", str(int(wants_onednn(model, input_shape))))
