"""Compiling small training steps with XLA, whose runtime for CPUs differs between the stacks."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TypeVar

from fedtrain.bridge import tf

_Result = TypeVar("_Result")
_VERSION = tuple(map(int, tf.__version__.split(".")[:2]))

# The newer runtime hands a step's operations to the pool of threads that all callers share. The
# older one runs them on the calling thread.
USES_THE_POOL = _VERSION > (2, 14)

# The newer runtime also dispatches each operation on its own, which for a small step costs more
# than the arithmetic. These flags let it compile a loop of such steps as one function. XLA ends the
# process at a flag that it does not know, so they are listed by the version that they were tried
# on.
_FLAGS: dict[tuple[int, ...], tuple[str, ...]] = {
    (2, 22): (
        "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000",
        "--xla_cpu_experimental_ynn_fusion_type=",
        "--xla_cpu_multi_thread_eigen=false",
    ),
}


def compiled(function: Callable[..., _Result]) -> Callable[..., _Result]:
    _set_flags()
    return tf.function(function, jit_compile=True, autograph=False)


@functools.cache
def _set_flags() -> None:
    """Sets XLA's flags, unless the user has. XLA reads them once, as it first compiles."""
    if "XLA_FLAGS" in os.environ or _VERSION not in _FLAGS:
        return
    os.environ["XLA_FLAGS"] = " ".join(_FLAGS[_VERSION])
    try:
        with tf.init_scope():
            tf.function(tf.negative, jit_compile=True, autograph=False)(tf.zeros([]))
    finally:
        del os.environ["XLA_FLAGS"]  # JAX has an XLA of its own, which may not know them.
