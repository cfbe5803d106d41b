"""The optimisers of the central backends, which are Keras 2's legacy optimisers on both stacks.

The formulas are in `algorithms/optimizers.py`, where a client applies them to tensors. The central
backends keep their weights in variables, which the library's kernels update in place. That is
faster, and it loses no update when several workers step at once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from fedtrain.bridge import MOMENTUM, tf

Optimizer: TypeAlias = "tf.keras.optimizers.legacy.Optimizer"
Factory: TypeAlias = "Callable[..., Optimizer]"


def by_name(sgd: Factory, adagrad: Factory, adam: Factory) -> dict[str, Factory]:
    """Returns a factory for each choice of --optimizer, given the library's three classes.

    A factory takes a learning rate or a schedule, and the keyword `gradient_transformers`.
    """
    return {
        "sgd": sgd,
        "momentum": functools.partial(sgd, momentum=MOMENTUM),
        "adagrad": adagrad,
        "adam": adam,
        # Keras' FTRL is centred on zero, so its first step would erase the starting weights.
        # Centred on those, and without penalties, it is Adagrad. Checkpoints know it by its name.
        "ftrl": functools.partial(adagrad, name="Ftrl"),
    }


def create_slots(optimizer: Optimizer, variables: Sequence[tf.Variable]) -> None:
    """Makes the optimiser's variables before its first step, so that a checkpoint can fill them."""
    optimizer._create_all_weights(variables)
