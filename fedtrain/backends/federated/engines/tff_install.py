"""Whether TensorFlow Federated is installed, and what a user is told if it cannot run.

TFF 0.87.0 pins a jaxlib that PyPI no longer has, so pip cannot resolve it, and no package can name
it as a requirement. It works with the versions below.
"""

from __future__ import annotations

import importlib.util
import shlex
import sys

from fedtrain.system import private_network, stacks

WORKER = private_network.Servers("TFF's worker", "Train with --engine=compiled")
TFF = "tensorflow-federated==0.87.0"
REQUIREMENTS = (
    "attrs~=23.1",
    "cachetools~=5.3",
    "dm-tree==0.1.8",
    "dp-accounting==0.4.3",
    "google-vizier==0.1.11",
    "googleapis-common-protos==1.61.0",
    "jax==0.4.18",
    "jaxlib==0.4.18",
    "numpy~=1.25",
    "portpicker~=1.6",
    "scipy~=1.9.3",
    "tensorflow~=2.14.1",
    "tensorflow-model-optimization==0.7.5",
    "tensorflow-privacy==0.9.0",
    "tqdm~=4.64",
    "typing-extensions~=4.5.0",
)


def is_installed() -> bool:
    return stacks.IS_PINNED and importlib.util.find_spec("tensorflow_federated") is not None


def instructions() -> str:
    if not stacks.IS_PINNED:
        return stacks.needs_pinned("TensorFlow Federated", "--engine=compiled")
    pip = [sys.executable, "-m", "pip", "install"]
    return (
        "TensorFlow Federated is not installed. Use --engine=compiled, or add it (Linux x86-64 "
        f"only) with:\n  {shlex.join([*pip, *REQUIREMENTS])}\n"
        f"  {shlex.join([*pip, '--no-deps', TFF])}"
    )
