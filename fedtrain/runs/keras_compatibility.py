"""Checks that a user's model computes the same from stored weights under Keras 2 and Keras 3.

Weights are stored by position. Keras 2 and Keras 3 may give one function's model other weights, or
another order of them, or may compute a layer in another way. So a run records what its model gives
for made-up weights and inputs, and the other stack must arrive at the same.
"""

from __future__ import annotations

from typing import TypedDict

import numpy as np

from fedtrain.errors import UserError


class ReferenceOutputs(TypedDict):
    """A record of a model's behaviour, against which the other Keras is checked.

    Attributes:
      keras: the Keras that built it.
      outputs: its outputs for made-up weights and inputs. A built-in model needs none.
    """

    keras: str
    outputs: list[float] | None


def agree(first: list[float], second: list[float]) -> bool:
    """Returns whether two lists of reference outputs differ by no more than rounding."""
    return len(first) == len(second) and np.allclose(second, first, 0, 1e-3 * np.abs(first).max())


def check(stored: ReferenceOutputs, current: ReferenceOutputs, source: object) -> None:
    """Refuses a model whose outputs under this Keras differ from the stored ones."""
    was, now = stored["outputs"], current["outputs"]
    if stored["keras"] != current["keras"] and was and now and not agree(was, now):
        raise UserError(
            f"{source} was trained under {stored['keras']}, and under {current['keras']} --model "
            "gives other outputs for the same weights: the two order its weights differently, or a "
            "layer differs (hard_sigmoid does, for one). Go on under the Python that trained it; "
            "`predict` works under both."
        )
