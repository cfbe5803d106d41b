"""Finds out what a user's model takes and gives, by running it on made-up values."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator

import numpy as np

from fedtrain.bridge import layers, tf
from fedtrain.bridge.installed import keras
from fedtrain.bridge.randomness import FixedDraws
from fedtrain.data.schema import Schema
from fedtrain.errors import UserError
from fedtrain.runs.keras_compatibility import ReferenceOutputs

Shape = tuple[int, ...]

_MOST_REFERENCE_OUTPUTS = 32


def check_inputs(model: tf.keras.Model, has_names: bool) -> None:
    """Refuses a model of several inputs, unless the data has named ones that it can get."""
    required = [
        parameter
        for parameter in inspect.signature(model.call).parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        and parameter.name not in ("training", "mask")
    ]
    count = max(len(getattr(model, "inputs", None) or ()), len(required))
    if count > 1 and not has_names:
        raise UserError(
            f"--model takes {count} inputs, but the data has one. Give x as a dict of arrays, or "
            "as x_NAME in an .npz file."
        )
    if len(required) > 1:
        raise UserError(f"The call of --model takes {count} inputs; let it take one dict of them.")


def refuse_unsupported(model: tf.keras.Model) -> None:
    """Refuses what no backend can run, before the model is first called."""
    for layer in layers.with_lookup_tables(model):
        raise UserError(
            f"--model has the {layers.described(layer)}, whose lookup table cannot travel with the "
            "weights. Give it numbers from 0, or a table whose categories fedtrain encodes."
        )
    for layer in layers.all_layers(model):
        if isinstance(layer, tf.keras.layers.RNN) and layer.stateful:
            raise UserError(
                f"--model has the {layers.described(layer)} with stateful=True, but one batch does "
                "not continue another; remove that argument."
            )


def shape_hint(shape: Shape) -> str:
    """A sentence for a model that may have expected a sequence where it got a picture."""
    if len(shape) != 3 or shape[2] != 1:
        return ""
    return (
        f" Examples with two axes are taken for pictures, and get a channel; for a sequence, set "
        f"--input_shape={shape[0]},{shape[1]}."
    )


def task_hint(found: object, input_shape: Shape, wanted: Shape) -> str:
    """A sentence for a model that has outputs at each position, where the task has one label."""
    if len(wanted) > 1 or not isinstance(found, tuple):
        return ""
    if found == input_shape:
        return (
            " To give back the input, set --task=reconstruction, or for masks --task=segmentation."
        )
    return " For a class at each position, set --task=segmentation." * (len(found) > 2)


def unused_parts(model: tf.keras.Model) -> Iterator[str]:
    """Yields a problem if the model is compiled or has its own step, which only `fit` uses."""
    unused = [f"compiled {name}" for name in ("loss", "optimizer") if getattr(model, name, None)]
    unused += [
        f"own {name}"
        for name in ("train_step", "compute_loss")
        if getattr(type(model), name) is not getattr(tf.keras.Model, name)
    ]
    if unused:
        yield (
            "fedtrain calls --model in a loop of its own, which would not use its "
            f"{' or '.join(unused)}. Return a model that is not compiled and has neither method. "
            "Give a loss as --loss=FILE.py:FUNCTION or by add_loss, and an optimiser as "
            "--optimizer."
        )


def wrong_axes(model: tf.keras.Model, shape: Shape) -> Iterator[str]:
    """Yields a problem for a Conv1D with a surplus axis, which Keras 2 takes for a batch axis."""
    for layer, arguments, *_ in layers.calls_in_a_pass(model, tf.zeros([2, *shape])):
        if isinstance(layer, tf.keras.layers.Conv1D) and arguments and arguments[0].shape.rank > 3:
            yield (
                f"The {layers.described(layer)} of --model gets examples of shape "
                f"{tuple(arguments[0].shape[1:])}, and so would run along their second axis."
                + (shape_hint(shape) or " If that is meant, wrap it in TimeDistributed.")
            )


def second_scalings(model: tf.keras.Model, x: tf.Tensor) -> Iterator[str]:
    """Yields a problem if the model rescales bytes, which are divided by 255 already.

    The batch `x` has a 1 for each value that was a byte.
    """
    for layer, arguments, *_ in layers.calls_in_a_pass(model, x):
        is_rescaling = isinstance(layer, tf.keras.layers.Rescaling) and arguments
        if is_rescaling and np.max(layer.scale) < 0.01 and np.allclose(arguments[0], 1):
            yield (
                f"uint8 examples reach --model scaled to [0, 1], and its {layers.described(layer)} "
                "scales them again; remove it, or put Rescaling(255) before it."
            )


def takes_tokens(model: tf.keras.Model, shape: Shape) -> bool:
    """Whether the model takes its input for whole numbers that name something, not for amounts."""
    if any(tf.as_dtype(each.dtype).is_integer for each in getattr(model, "inputs", None) or ()):
        return True
    kinds = (tf.keras.layers.Embedding, tf.keras.layers.CategoryEncoding, tf.keras.layers.Hashing)
    # An embedding of positions, or of values that the model has scaled itself, gets other numbers.
    return any(
        isinstance(layer, kinds) and arguments and np.all(np.asarray(arguments[0]) == 2)
        for layer, arguments, *_ in layers.calls_in_a_pass(model, tf.fill([2, *shape], 2.0))
    )


def gives_probabilities(model: tf.keras.Model, x: np.ndarray) -> bool:
    """Whether a batch's outputs stay between 0 and 1, however far the weights are moved."""
    trainable = [keras.variable_of(weight) for weight in model.trainable_weights]
    rng, seen = np.random.default_rng(0), 0
    for _ in range(8):
        with layers.keeping_weights(model):
            for variable in trainable:
                spread = 3.0 if variable.shape.rank < 2 else _usual_spread(variable)
                variable.assign_add(rng.normal(0, spread, variable.shape).astype(np.float32))
            outputs = layers.call(model, tf.constant(x), False, FixedDraws()).numpy()
        values = outputs[np.isfinite(outputs)]
        if ((values < 0) | (values > 1 + 1e-3)).any():
            return False
        seen += np.count_nonzero(values)
    return seen > 0


def looks_ahead(model: tf.keras.Model, schema: Schema) -> bool:
    """Whether a language model's outputs change with the tokens that come after them."""
    rng, (length, ids) = np.random.default_rng(0), schema.task.output_shape
    first, second = rng.integers(1, ids, (2, 4, length)).astype(np.float32)
    second[:, : length // 2] = first[:, : length // 2]
    with layers.keeping_weights(model):
        for variable in map(keras.variable_of, model.trainable_weights):  # Zeros would hide a path.
            variable.assign_add(rng.normal(0, 0.05, variable.shape).astype(np.float32))
        early = [
            layers.call(model, tf.constant(x), False, FixedDraws())[:, : length // 2]
            for x in (first, second)
        ]
    return not np.allclose(early[0], early[1], rtol=1e-5, atol=1e-6, equal_nan=True)


def reference_outputs(model: tf.keras.Model, shape: Shape) -> ReferenceOutputs:
    """Returns the outputs for fixed weights and inputs. See `runs.keras_compatibility`."""
    rng = np.random.RandomState(0)  # Unlike a Generator's, its numbers are the same in every NumPy.
    with layers.keeping_weights(model):
        for variable in layers.variables(model):
            if variable.dtype.is_floating and variable.shape.rank < 2:
                variable.assign(rng.uniform(0.2, 1, variable.shape))  # It may be a variance.
            elif variable.dtype.is_floating:
                variable.assign(rng.normal(0, _usual_spread(variable), variable.shape))
        # Values from 0 to 1 are valid as pixels, and as tokens once they are cut to whole numbers.
        x = tf.constant(np.minimum(rng.uniform(0, 1.5, (2, *shape)), 1), tf.float32)
        try:
            outputs = layers.call(model, x, False, FixedDraws()).numpy().ravel()
        except tf.errors.InvalidArgumentError:  # The model accepts only its own kind of values.
            outputs = np.array([np.nan])
    kept = outputs[:_MOST_REFERENCE_OUTPUTS].tolist() if np.isfinite(outputs).all() else None
    return ReferenceOutputs(keras=keras.NAME, outputs=kept)


def _usual_spread(kernel: tf.Variable) -> float:
    return 1 / math.sqrt(max(1, math.prod(kernel.shape[:-1])))
