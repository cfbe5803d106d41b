"""Proves from its graph that an algorithm's `gradients` is an affine rule.

    gradient + slope * (weight - global weight) + offset

Here the slope is one number for each tensor, and neither it nor the offset changes from step to
step. SCAFFOLD and FedDyn are such rules.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fedtrain.bridge import Weights, tf


class _Form(NamedTuple):
    """Describes a tensor as a function of one weight and its gradient.

    Attributes:
      weight: the index of that weight, or None for a tensor that is the same in every step.
      gradients: how many times the gradient has been added in.
    """

    weight: int | None
    gradients: int = 0


_CONSTANT = _Form(None)
_SIGNS = {"Identity": (1,), "Neg": (-1,), "AddV2": (1, 1), "Sub": (1, -1)}


def is_affine(
    results: Weights, gradients: Weights, weights: Weights, changing: Sequence[tf.Tensor]
) -> bool:
    """Returns whether `results` are an affine rule of the gradients and weights of their graph.

    `changing` has the graph's other inputs that may differ from one step to the next.
    """
    forms: dict[str, _Form | None] = {tensor.name: None for tensor in changing}
    for index, (gradient, weight) in enumerate(zip(gradients, weights, strict=True)):
        forms |= {gradient.name: _Form(index, 1), weight.name: _Form(index)}
    # Each operation comes after those that it takes from.
    for operation in gradients[0].graph.get_operations():
        form = _form_of(operation, [forms[tensor.name] for tensor in operation.inputs])
        forms |= {tensor.name: form for tensor in operation.outputs if tensor.name not in forms}
    return all(forms.get(result.name) == _Form(index, 1) for index, result in enumerate(results))


def _form_of(operation: tf.Operation, given: list[_Form | None]) -> _Form | None:
    """Returns the form of an operation's outputs, or None if they are not known to be affine."""
    inputs = [form for form in given if form is not None]
    if len(inputs) < len(given) or operation.op_def.is_stateful:
        return None
    weights = {form.weight for form in inputs} - {None}
    if not weights:
        return _CONSTANT
    if len(weights) > 1 or "_gradient_op_type" in operation.node_def.attr:
        return None
    [weight] = weights
    if signs := (1,) * len(inputs) if operation.type == "AddN" else _SIGNS.get(operation.type):
        return _Form(weight, sum(sign * form.gradients for sign, form in zip(signs, inputs)))
    factors = {"Mul": (0, 1), "RealDiv": (1,)}.get(operation.type, ())
    is_scaled = any(inputs[i] == _CONSTANT and operation.inputs[i].shape.rank == 0 for i in factors)
    return _Form(weight) if is_scaled and _Form(weight) in inputs else None
