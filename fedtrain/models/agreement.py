"""Checks before training that our pass over a user's model agrees with a plain GradientTape."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fedtrain.algorithms.properties import specs_of
from fedtrain.bridge import Arrays, Weights, graphs, layers, tf
from fedtrain.bridge.network import Network, dense_gradients
from fedtrain.bridge.randomness import Draws, FixedDraws
from fedtrain.errors import UserError
from fedtrain.system import kernels
from fedtrain.tasks.losses import Loss


class Pass(NamedTuple):
    """A batch's mean loss, the gradients of the trainable weights, and all weights afterwards."""

    loss: np.ndarray
    gradients: Arrays
    weights: Arrays


def trial_weights(network: Network) -> Arrays:
    """Returns the weights, with noise added to constant ones, since those could hide a term."""
    rng = np.random.default_rng(0)
    return tuple(
        (weight + rng.normal(0, 0.02, weight.shape)).astype(np.float32)
        if index < network.num_trainable and weight.size and not np.ptp(weight)
        else weight
        for index, weight in enumerate(network.get_weights())
    )


def plain_pass(
    network: Network, weights: Arrays, x: np.ndarray, y: np.ndarray, loss: Loss, draws: Draws
) -> Pass:
    """Runs the model eagerly on its own variables, as Keras' guide to training loops does."""
    model, trainable = network.model, network.variables[: network.num_trainable]
    with layers.keeping_weights(model):
        network.set_weights(weights)
        with tf.GradientTape() as tape:
            losses = loss.per_example(
                tf.constant(y), layers.call(model, tf.constant(x), True, draws)
            )
            objective = tf.reduce_mean(loss.weighted(y, losses)) + sum(layers.penalties(model))
        gradients = dense_gradients(tape.gradient(objective, trainable), trainable)
        return Pass(np.mean(losses), tuple(map(np.asarray, gradients)), network.get_weights())


def differing(ours: Sequence[np.ndarray], plain: Sequence[np.ndarray], share: float) -> list[int]:
    """The positions of the arrays that differ by more than `share` of their norm.

    An array that is all but zero beside the others holds only rounding, and gets more slack. Where
    the plain result is not finite, nothing can be told.
    """
    norms = [np.linalg.norm(np.asarray(array, np.float64)) for array in plain]
    slack = 0.1 * np.linalg.norm(norms) + 1e-3
    return [
        index
        for index, (one, other, norm) in enumerate(zip(ours, plain, norms, strict=True))
        if np.isfinite(slack) and not np.linalg.norm(one - other) <= share * (norm + slack)
    ]


def layer_at_odds(
    network: Network, x: np.ndarray, y: np.ndarray, loss: Loss
) -> layers.Layer | None:
    """Returns the layer that makes our training pass differ from the plain one, or None."""

    def training_pass(weights: Weights, x: tf.Tensor, y: tf.Tensor) -> Pass:
        shares = 1 / tf.cast(tf.shape(y)[0], tf.float32)
        of_outputs = functools.partial(loss.with_gradients, y, shares=shares)
        losses, gradients, after, _ = network.training_pass(weights, x, FixedDraws(), of_outputs)
        return Pass(tf.reduce_mean(losses), gradients, after)

    # The batch's size is left open, as it is in training.
    batch = [tf.TensorSpec([None, *part.shape[1:]], part.dtype) for part in (x, y)]
    specs, weights = (specs_of(network.variables), *batch), trial_weights(network)
    traced = graphs.trace(training_pass, *specs)
    _refuse_foreign_variables(network.model, traced.variables)
    runner = graphs.InlineRunner(kernels.cores(), optimize=False)
    run: Callable[..., Pass] = runner.compile(network.on_temporary_variables(traced), *specs)
    ours, plain = run(weights, x, y), plain_pass(network, weights, x, y, loss, FixedDraws())
    odd = _differences(ours, plain)
    # A model that draws numbers without a seed does not even agree with itself.
    if odd is None or _differences(run(weights, x, y), ours) is not None:
        return None
    # A wrong gradient spreads towards the input, so the last one is nearest to its cause.
    by_weight = layers.owner(network.model, network.variables[odd[-1]]) if odd else network.model
    return _first_that_differs_in_a_graph(network.model, x) or by_weight


def _refuse_foreign_variables(model: tf.keras.Model, used: Sequence[tf.Variable]) -> None:
    known = set(map(id, layers.variables(model)))
    for variable in (each for each in used if id(each) not in known):
        # Under mixed precision, Keras 2 lists a wrapper as the weight, and uses what is within it.
        for layer in layers.all_layers(model)[::-1]:
            if layer.weights and layer.compute_dtype != layer.variable_dtype:
                raise UserError(
                    f"The {layers.described(layer)} of --model computes in {layer.compute_dtype}, "
                    "and fedtrain has no mixed precision under Keras 2; give it dtype='float32'."
                )
        raise UserError(
            f"The {layers.described(layers.owner(model, variable))} of --model uses a variable "
            "that is not among the model's weights, so it would be neither trained nor saved; make "
            "it with add_weight."
        )


def _differences(ours: Pass, plain: Pass) -> list[int] | None:
    """The weights whose gradients or values differ, or None if the passes agree."""
    odd = differing(ours.gradients, plain.gradients, 1e-3)
    odd = odd or differing(ours.weights, plain.weights, 1e-4)
    return odd if odd or differing([ours.loss], [plain.loss], 1e-4) else None


def _first_that_differs_in_a_graph(model: tf.keras.Model, x: np.ndarray) -> layers.Layer | None:
    def results(call: layers.LayerCall) -> list[tf.Tensor]:
        layer, arguments, keywords, _ = call
        inputs = [each for each in tf.nest.flatten(arguments) if _is_real(each)]
        with layers.drawing_from(layer, FixedDraws()), tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = list(filter(_is_real, tf.nest.flatten(layer(*arguments, **keywords))))
            found = [*outputs, *layers.penalties(layer)]
        return [*found, *filter(_is_real, tape.gradient(found, inputs) if found else ())]

    for call in layers.calls_in_a_pass(model, tf.constant(x)):
        with layers.keeping_weights(model):
            eager = results(call)
        with layers.keeping_weights(model):
            traced = graphs.trace(functools.partial(results, call))()
        if len(eager) != len(traced) or differing(traced, eager, 1e-4):
            return call.layer
    return None


def _is_real(value: object) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating
