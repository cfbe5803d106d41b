"""Inspects and calls a Keras model's layers and weights, under either version of Keras."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from fedtrain.bridge import keras_settings, tf
from fedtrain.bridge.installed import keras
from fedtrain.bridge.patching import replacing_call
from fedtrain.bridge.randomness import Draws, FixedDraws

Layer: TypeAlias = tf.keras.layers.Layer

# Layers in which no row of a batch affects another, and which XLA compiles well for a CPU.
_ROW_WISE = (
    "InputLayer", "Dense", "Flatten", "Reshape", "Activation", "ReLU", "LeakyReLU", "ELU",
    "Dropout", "Add", "Concatenate", "Rescaling", "Normalization", "Sequential", "Functional",
)  # fmt: skip
_LIBRARIES = ("keras.", "tf_keras.", "tensorflow.")


def all_layers(model: Layer) -> list[Layer]:
    """Returns the model and all its layers, each before its sublayers and in the model's order."""
    found = {id(model): model}
    # Keras 3's own walk lists the layers of a nested model backwards.
    for child in model._flatten_layers(include_self=False, recursive=False):
        found.update((id(layer), layer) for layer in all_layers(child))
    return list(found.values())


def users_classes(model: tf.keras.Model) -> set[type]:
    """Returns the classes of a model's layers that are not Keras' own."""
    kinds = map(type, all_layers(model))
    return {kind for kind in kinds if not kind.__module__.startswith(_LIBRARIES)}


def variables(layer: Layer) -> list[tf.Variable]:
    """Returns the TensorFlow variables of a layer or model, in the order of a checkpoint."""
    return list(map(keras.variable_of, keras.weights(layer)))


def get_weights(model: tf.keras.Model) -> list[np.ndarray]:
    return [variable.numpy() for variable in variables(model)]


def set_weights(model: tf.keras.Model, values: Sequence[np.ndarray]) -> None:
    for variable, value in zip(variables(model), values, strict=True):
        variable.assign(value)
    for layer in all_layers(model):
        if hasattr(layer, "finalize_state"):  # Normalization keeps a copy of its weights.
            layer.finalize_state()


@contextlib.contextmanager
def keeping_weights(model: tf.keras.Model) -> Iterator[None]:
    """Restores the model's weights at the end of this block."""
    before = get_weights(model)
    try:
        yield
    finally:
        for variable, value in zip(variables(model), before, strict=True):
            variable.assign(value)


@contextlib.contextmanager
def drawing_from(model: Layer, draws: Draws) -> Iterator[None]:
    """Makes the model's random layers draw from `draws` in this block.

    Every call of a model belongs in such a block, so that it needs no variable but its weights.
    """
    with keras_settings.standard(), keras.calling(all_layers(model), draws):
        yield


def call(model: tf.keras.Model, x: tf.Tensor, training: bool, draws: Draws) -> tf.Tensor:
    with drawing_from(model, draws):
        return tf.cast(model(x, training=training), tf.float32)


def call_for_export(model: tf.keras.Model, x: tf.Tensor, draws: Draws) -> tf.Tensor:
    """Predicts with operations that run on any machine, whichever devices this one has."""
    with keras.without_cudnn(all_layers(model)):
        return call(model, x, False, draws)


def penalties(model: tf.keras.Model) -> list[tf.Tensor]:
    """Returns what the regularisers and `add_loss` add to the loss of the model's last call."""
    return [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in model.losses]


def changed_in_a_pass(model: tf.keras.Model, x: tf.Tensor) -> list[tf.Variable]:
    """Returns the variables whose values a training pass on `x` changes."""
    before = get_weights(model)
    with keeping_weights(model):
        call(model, x, True, FixedDraws())
        pairs = zip(variables(model), before, strict=True)
        return [variable for variable, old in pairs if not np.array_equal(variable, old)]


def owner(model: tf.keras.Model, variable: tf.Variable) -> Layer:
    """Returns the innermost layer with this variable as a weight or attribute, or the model."""
    found = [
        layer
        for layer in all_layers(model)
        if any(each is variable for each in (*variables(layer), *vars(layer).values()))
    ]
    return found[-1] if found else model


def described(layer: Layer) -> str:
    return f"layer {layer.name!r} ({type(layer).__name__})"


def batch_norms(model: tf.keras.Model) -> list[Layer]:
    kind = tf.keras.layers.BatchNormalization
    return [layer for layer in all_layers(model) if isinstance(layer, kind)]


def with_lookup_tables(model: tf.keras.Model) -> list[Layer]:
    def is_table(value: object) -> bool:
        return isinstance(value, tf.saved_model.experimental.TrackableResource)

    return [layer for layer in all_layers(model) if any(map(is_table, vars(layer).values()))]


def unshardable_variables(model: tf.keras.Model) -> list[tf.Variable]:
    """Returns the variables that cannot be cut into shards.

    They have a constraint, or a regulariser that is not a sum over the values, or belong to a layer
    whose inner functions fail on shards.
    """
    regularizers = tf.keras.regularizers
    found = [keras.variable_of(weight) for weight in keras.weights(model) if weight.constraint]
    needing_whole_variables = (tf.keras.layers.RNN, tf.keras.layers.SpectralNormalization)
    for layer in all_layers(model):
        own = [value for name, value in vars(layer).items() if name.endswith("_regularizer")]
        sums = regularizers.L1 | regularizers.L2 | regularizers.L1L2
        is_joint = any(callable(value) and not isinstance(value, sums) for value in own)
        if is_joint or isinstance(layer, needing_whole_variables):
            found += variables(layer)
    return found


def tolerates_padding(model: tf.keras.Model) -> bool:
    """Returns whether padding rows, masked in the loss, leave the gradient unchanged."""

    def is_row_wise(layer: Layer) -> bool:
        activation = getattr(layer, "activation", tf.keras.activations.relu)
        return (
            type(layer).__name__ in _ROW_WISE
            and type(layer).__module__.startswith(_LIBRARIES)
            and layer.activity_regularizer is None
            and getattr(activation, "__module__", "").startswith(_LIBRARIES)
        )

    # Keras 3 does not count an operation on a tensor, such as a mean over the batch, as a layer.
    layers = all_layers(model)
    operations = [each for layer in layers for each in getattr(layer, "operations", ())]
    return all(isinstance(each, tf.keras.layers.Layer) for each in operations) and all(
        map(is_row_wise, layers)
    )


class LayerCall(NamedTuple):
    layer: Layer
    arguments: tuple[tf.Tensor, ...]
    keywords: dict[str, object]
    outputs: object


def calls_in_a_pass(model: tf.keras.Model, x: tf.Tensor, training: bool = True) -> list[LayerCall]:
    """Returns each layer's call in a pass, inner layers first, up to any failure."""
    calls = []

    def watch(layer: Layer, *arguments: object, **keywords: object) -> tf.Tensor:
        outputs = None
        try:
            outputs = type(layer).call(layer, *arguments, **keywords)
            return outputs
        finally:
            calls.append(LayerCall(layer, arguments, keywords, outputs))

    with contextlib.ExitStack() as stack:
        stack.enter_context(keeping_weights(model))
        stack.enter_context(drawing_from(model, FixedDraws()))
        for layer in all_layers(model):
            if "call" not in vars(layer):
                stack.enter_context(replacing_call(layer, functools.partial(watch, layer)))
        with contextlib.suppress(Exception):
            model(x, training=training)
    return calls
