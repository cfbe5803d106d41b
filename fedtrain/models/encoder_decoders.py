"""The built-in models whose outputs are as large as their input: a U-Net and an autoencoder."""

from __future__ import annotations

import math

from fedtrain.bridge import tf
from fedtrain.errors import UserError
from fedtrain.models.builtin import LayerSettings, dropped

layers = tf.keras.layers

_WIDEST_LAYER, _WIDEST_CODE = 256, 32


def unet(
    shape: tuple[int, ...], positions: tuple[int, ...], outputs: int, settings: LayerSettings
) -> tf.keras.Model:
    """U-Net (Ronneberger et al., 2015) for one to three axes, with a level for each hidden width.

    The input is padded to a size that every level can halve. There is no BatchNorm, whose
    statistics would differ between the clients.
    """
    rank, depth = len(positions), len(settings.hidden_units) - 1
    if shape[:rank] != positions or rank > 3:
        raise UserError(
            f"unet needs masks of up to 3 axes that are as large as the examples, but the masks "
            f"have shape {positions} and the examples {shape}."
        )
    kinds = ("Conv", "MaxPooling", "UpSampling", "ZeroPadding", "Cropping")
    convolution, pooling, upsampling, padding, cropping = (
        getattr(layers, f"{kind}{rank}D") for kind in kinds
    )

    def block(x: tf.Tensor, level: int, side: str) -> tf.Tensor:
        for number in (1, 2):
            x = convolution(
                settings.hidden_units[level], 3, padding="same", activation="relu",
                kernel_initializer="he_uniform", name=f"{side}_{level + 1}_{number}",
            )(x)  # fmt: skip
        return dropped(x, settings)

    by_axis = tuple((0, -size % 2**depth) for size in positions)
    margins = by_axis[0] if rank == 1 else by_axis
    inputs, skipped = tf.keras.Input(shape), []
    x = padding(margins)(layers.Reshape((*positions, math.prod(shape[rank:])))(inputs))
    for level in range(depth):
        skipped.append(block(x, level, "down"))
        x = pooling(2)(skipped[-1])
    x = block(x, depth, "down")
    for level in reversed(range(depth)):
        x = block(layers.Concatenate()([upsampling(2)(x), skipped[level]]), level, "up")
    return tf.keras.Model(inputs, convolution(outputs, 1, name="output")(cropping(margins)(x)))


def autoencoder(shape: tuple[int, ...], outputs: int, settings: LayerSettings) -> tf.keras.Model:
    """Dense layers down to a linear code, and the same widths up again.

    The code must be narrower than the input, or the model could copy any example, however unusual.
    """
    size = math.prod(shape)
    usual = (min(max(2 * size, 32), _WIDEST_LAYER), min(max(size // 4, 1), _WIDEST_CODE))
    *widths, code = settings.hidden_units or usual
    if code >= size:
        raise UserError(
            f"An autoencoder with a code of {code} could copy its {size} input(s); the last of "
            "--hidden_units must be smaller."
        )
    inputs = tf.keras.Input(shape)
    x = layers.Flatten()(inputs)
    for number, units in enumerate(widths, 1):
        x = dropped(layers.Dense(units, activation="relu", name=f"encoder_{number}")(x), settings)
    x = layers.Dense(code, name="code")(x)
    for number, units in enumerate(reversed(widths), 1):
        x = dropped(layers.Dense(units, activation="relu", name=f"decoder_{number}")(x), settings)
    x = layers.Dense(math.prod(shape[:-1]) * outputs, name="output")(x)
    return tf.keras.Model(inputs, layers.Reshape((*shape[:-1], outputs))(x))
