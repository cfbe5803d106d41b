"""The built-in models. Each takes (input_shape, num_outputs, settings) and gives logits.

The layers that have weights are named, so that --local_layers can refer to them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from fedtrain.bridge import tf
from fedtrain.errors import UserError

layers = tf.keras.layers

_MOST_POSITIONS = 256  # `cnn` pools until its dense layer gets no more positions than this.


@dataclasses.dataclass(frozen=True)
class LayerSettings:
    hidden_units: tuple[int, ...]
    dropout: float


def dropped(x: tf.Tensor, settings: LayerSettings) -> tf.Tensor:
    """Applies --dropout. Its seed is never used, but without one Keras 3 alone would draw one."""
    return layers.Dropout(settings.dropout, seed=0)(x) if settings.dropout else x


def _dense_layers(x: tf.Tensor, outputs: int, settings: LayerSettings) -> tf.Tensor:
    """Applies the hidden layers and the output layer.

    Keras 2 draws a layer's seed as it is first called, and Keras 3 as it is made. Each is called at
    once here, so that both give the same starting weights.
    """
    for number, units in enumerate(settings.hidden_units, 1):
        x = dropped(layers.Dense(units, activation="relu", name=f"hidden_{number}")(x), settings)
    return layers.Dense(outputs, name="output")(x)


def linear(shape: tuple[int, ...], outputs: int, settings: LayerSettings) -> tf.keras.Model:
    """Softmax or least-squares regression. The loss is convex, so it starts from zero."""
    inputs = tf.keras.Input(shape)
    dense = layers.Dense(outputs, kernel_initializer="zeros", name="output")
    return tf.keras.Model(inputs, dense(layers.Flatten()(inputs)))


def mlp(shape: tuple[int, ...], outputs: int, settings: LayerSettings) -> tf.keras.Model:
    inputs = tf.keras.Input(shape)
    return tf.keras.Model(inputs, _dense_layers(layers.Flatten()(inputs), outputs, settings))


def wide_deep(shape: tuple[int, ...], outputs: int, settings: LayerSettings) -> tf.keras.Model:
    """The sum of `linear` and `mlp` (Cheng et al., "Wide & Deep Learning")."""
    inputs = tf.keras.Input(shape)
    flat = layers.Flatten()(inputs)
    wide = layers.Dense(outputs, kernel_initializer="zeros", use_bias=False, name="wide")(flat)
    deep = _dense_layers(flat, outputs, settings)
    return tf.keras.Model(inputs, layers.Add()([wide, deep]))


def cnn(shape: tuple[int, ...], outputs: int, settings: LayerSettings) -> tf.keras.Model:
    """The FedAvg paper's network: twice a 5-wide convolution and pooling, then dense layers."""
    if len(shape) > 4:
        raise UserError(f"cnn takes at most 3 axes and channels, not {shape}; set --input_shape.")
    x = inputs = tf.keras.Input(shape)
    if len(shape) == 1:
        x = layers.Reshape((*shape, 1))(x)
    rank = len(x.shape) - 2
    convolution, pooling = (getattr(layers, f"{kind}{rank}D") for kind in ("Conv", "MaxPooling"))
    for number, filters in enumerate((32, 64), 1):
        x = convolution(filters, 5, padding="same", name=f"convolution_{number}")(x)
        # ReLU commutes with the maximum, and after pooling it has less to do.
        x = layers.ReLU()(pooling(2, padding="same")(x))
    while math.prod(x.shape[1:-1]) > _MOST_POSITIONS:
        x = pooling(2, padding="same")(x)
    return tf.keras.Model(inputs, _dense_layers(layers.Flatten()(x), outputs, settings))


BUILDERS: dict[str, Callable[[tuple[int, ...], int, LayerSettings], tf.keras.Model]] = {
    "linear": linear,
    "mlp": mlp,
    "wide_deep": wide_deep,
    "cnn": cnn,
}
