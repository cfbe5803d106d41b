"""Lets a forecasting model work in each window's own scale, where the series' levels differ.

    forecast = last value + spread * model(the window, with its labels standardised within it)

The spread is the standard deviation of the window's labels. This is reversible instance
normalisation (Kim et al., 2022), centred on the last value. It consists of Keras' own layers
without weights, so every backend and every format of export takes it as it is.
"""

from __future__ import annotations

from fedtrain.bridge import tf
from fedtrain.data.schema import Schema
from fedtrain.data.tables.encoding import label_inputs

layers = tf.keras.layers


def wrapped(model: tf.keras.Model, schema: Schema) -> tf.keras.Model:
    """Returns a model with the same weights, inputs and outputs, which works as above."""
    (length, width), places = schema.input_shape, label_inputs(schema)
    inputs = tf.keras.Input(schema.input_shape)
    by_input = layers.Permute((2, 1))(inputs)

    def between(start: int, stop: int) -> tf.Tensor:
        return layers.Permute((2, 1))(layers.Cropping1D((start, width - stop))(by_input))

    parts, done, lasts, spreads = [], 0, {}, {}
    for name, at in places.items():
        values, is_missing = between(at, at + 1), between(at + 1, at + 2)
        last = layers.Cropping1D((length - 1, 0))(values)
        changes = layers.Subtract()([values, last])
        changes = layers.Multiply()([changes, layers.Rescaling(-1.0, 1.0)(is_missing)])
        normal = layers.LayerNormalization(1, 1e-20, center=False, scale=False)(changes)
        spread = layers.GlobalAveragePooling1D()(layers.Multiply()([changes, normal]))
        # A label's column and the target are standardised with slightly different statistics.
        factor, offset = schema.from_input_to_target(name)
        lasts[name] = layers.Rescaling(factor, offset)(layers.Flatten()(last))
        spreads[name] = layers.Rescaling(factor)(spread)
        parts += [between(done, at), normal] if at > done else [normal]
        done = at + 1

    def joined(by_name: dict[str, tf.Tensor]) -> tf.Tensor:
        each = [by_name[name] for name in schema.task.label_names or places]
        return layers.Concatenate()(each) if len(each) > 1 else each[0]

    relative = model(layers.Concatenate()([*parts, between(done, width)]))
    changes = layers.Multiply()([relative, joined(spreads)])
    return tf.keras.Model(inputs, layers.Add()([changes, joined(lasts)]))
