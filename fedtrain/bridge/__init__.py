"""The only package that imports TensorFlow, or knows its version or its private parts.

Importing it takes seconds, so the modules that answer help and bad input import it late.
"""

import logging
import os
import sys
from typing import TypeAlias

import numpy as np

from fedtrain.system.quiet import quiet_import

_ours = "tensorflow" not in sys.modules

# Lets a session have its own number of threads, so that ours need not change the process's.
os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")

# TensorFlow would spend a second on importing JAX, for TFLite's experimental converter.
_hides_jax = sys.modules.setdefault("jax", None) is None  # type: ignore[arg-type]
try:
    with quiet_import():
        import tensorflow as tf
finally:
    if _hides_jax:
        del sys.modules["jax"]

if _ours:  # A program that imported TensorFlow itself keeps its own logging.
    tf.get_logger().setLevel(logging.ERROR)
    logging.getLogger("absl").setLevel(logging.ERROR)

# Each has an entry for each variable. Gradients and updates have the same form as weights.
Weights: TypeAlias = tuple[tf.Tensor, ...]
Arrays: TypeAlias = tuple[np.ndarray, ...]

__all__ = ["Arrays", "Weights", "tf"]
