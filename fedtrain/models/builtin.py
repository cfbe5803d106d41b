"""The built-in models. Each takes (input_shape, num_outputs, config) and gives logits."""

from __future__ import annotations

import math
from collections.abc import Callable

from fedtrain.bridge import tf
from fedtrain.config import Config
from fedtrain.errors import UserError

layers = tf.keras.layers

_MOST_POSITIONS = 256  # that cnn hands to its dense layer


def _hidden(x: tf.Tensor, config: Config) -> tf.Tensor:
    for units in config.hidden_units:
        x = layers.Dense(units, activation="relu")(x)
        if config.dropout:
            x = layers.Dropout(config.dropout)(x)
    return x


def linear(shape: tuple[int, ...], outputs: int, config: Config) -> tf.keras.Model:
    """Softmax or least-squares regression. The loss is convex, so it starts from zero."""
    inputs = tf.keras.Input(shape)
    dense = layers.Dense(outputs, kernel_initializer="zeros")
    return tf.keras.Model(inputs, dense(layers.Flatten()(inputs)))


def mlp(shape: tuple[int, ...], outputs: int, config: Config) -> tf.keras.Model:
    inputs = tf.keras.Input(shape)
    return tf.keras.Model(inputs, layers.Dense(outputs)(_hidden(layers.Flatten()(inputs), config)))


def wide_deep(shape: tuple[int, ...], outputs: int, config: Config) -> tf.keras.Model:
    """The sum of `linear` and `mlp` (Cheng et al., "Wide & Deep Learning")."""
    inputs = tf.keras.Input(shape)
    flat = layers.Flatten()(inputs)
    wide = layers.Dense(outputs, kernel_initializer="zeros", use_bias=False)(flat)
    deep = layers.Dense(outputs)(_hidden(flat, config))
    return tf.keras.Model(inputs, layers.Add()([wide, deep]))


def cnn(shape: tuple[int, ...], outputs: int, config: Config) -> tf.keras.Model:
    """The FedAvg paper's network: twice a 5-wide convolution and pooling, then dense layers."""
    if len(shape) > 4:
        raise UserError(f"cnn takes at most 3 axes and channels, not {shape}; set --input_shape.")
    x = inputs = tf.keras.Input(shape)
    if len(shape) == 1:
        x = layers.Reshape((*shape, 1))(x)
    rank = len(x.shape) - 2
    convolution, pooling = (getattr(layers, f"{kind}{rank}D") for kind in ("Conv", "MaxPooling"))
    for filters in (32, 64):
        x = convolution(filters, 5, padding="same")(x)
        # ReLU commutes with the maximum, and after pooling it has less to do.
        x = layers.ReLU()(pooling(2, padding="same")(x))
    while math.prod(x.shape[1:-1]) > _MOST_POSITIONS:
        x = pooling(2, padding="same")(x)
    return tf.keras.Model(inputs, layers.Dense(outputs)(_hidden(layers.Flatten()(x), config)))


BUILDERS: dict[str, Callable[[tuple[int, ...], int, Config], tf.keras.Model]] = {
    "linear": linear,
    "mlp": mlp,
    "wide_deep": wide_deep,
    "cnn": cnn,
}
