"""The built-in models for tokens and windows: `lstm`, `gru` and `transformer`.

They consist of Keras' own layers, so that a .keras file opens without fedtrain. Each position sees
only those before it. Padding comes last, and so needs no mask until a text's positions are pooled.
"""

from __future__ import annotations

import numpy as np

from fedtrain.bridge import tf
from fedtrain.data.schema import Schema
from fedtrain.data.tables.encoding import label_inputs
from fedtrain.errors import UserError
from fedtrain.models.builtin import LayerSettings, dropped

layers = tf.keras.layers

_EMBEDDING_WIDTH = 32
_HEADS = 4


def build(kind: str, schema: Schema, outputs: int, settings: LayerSettings) -> tf.keras.Model:
    """Builds the sequence model `kind`, which is lstm, gru or transformer."""
    x = inputs = tf.keras.Input(schema.input_shape)
    if schema.tokenizer:
        width = settings.hidden_units[0] if kind == "transformer" else _EMBEDDING_WIDTH
        # With Keras' own small start, plain SGD would take long to tell the tokens apart.
        start = tf.keras.initializers.RandomNormal(stddev=0.5, seed=_seed())
        x = layers.Embedding(len(schema.tokenizer.names), width, start, name="embedding")(x)
    elif len(schema.input_shape) != 2:  # The first axis of an array is its time.
        x = layers.Reshape((schema.input_shape[0], int(np.prod(schema.input_shape[1:]))))(x)

    x = _attention_blocks(x, settings) if kind == "transformer" else _recurrent(kind, x, settings)
    if schema.tokenizer and not schema.task.continues_text:
        is_real = layers.Reshape((*schema.input_shape, 1))(layers.ReLU(max_value=1.0)(inputs))
        x = layers.GlobalMaxPooling1D()(layers.Multiply()([layers.ReLU()(x), is_real]))
    elif not schema.tokenizer:
        x = last_position(x)
    return tf.keras.Model(inputs, layers.Dense(outputs, name="output")(x))


def _seed() -> int:
    """Draws a seed from NumPy's global generator, which has been seeded with --seed."""
    return int(np.random.randint(2**31))


def _recurrent(kind: str, x: tf.Tensor, settings: LayerSettings) -> tf.Tensor:
    layer = {"lstm": layers.LSTM, "gru": layers.GRU}[kind]
    for number, units in enumerate(settings.hidden_units, 1):
        x = dropped(layer(units, return_sequences=True, name=f"{kind}_{number}")(x), settings)
    return x


def _attention_blocks(x: tf.Tensor, settings: LayerSettings) -> tf.Tensor:
    """A block for each of --hidden_units, normalised before each of its two parts.

    A short convolution tells the positions apart, as in wav2vec 2.0. It is learnt much sooner than
    a vector for each position.
    """
    width = settings.hidden_units[0]
    if set(settings.hidden_units) != {width}:
        raise UserError("The blocks of --model=transformer need equal --hidden_units, as in 64,64.")
    x = layers.Conv1D(width, 3, padding="causal", name="positions")(x)
    for number in range(1, len(settings.hidden_units) + 1):
        normal = layers.LayerNormalization(name=f"attention_norm_{number}")(x)
        attention = layers.MultiHeadAttention(
            _HEADS, -(-width // _HEADS), name=f"attention_{number}"
        )
        x = layers.Add()([x, dropped(attention(normal, normal, use_causal_mask=True), settings)])
        normal = layers.LayerNormalization(name=f"hidden_norm_{number}")(x)
        hidden = layers.Dense(2 * width, activation="relu", name=f"hidden_{number}")(normal)
        hidden = layers.Dense(width, name=f"projection_{number}")(hidden)
        x = layers.Add()([x, dropped(hidden, settings)])
    return layers.LayerNormalization(name="last_norm")(x)


def last_position(x: tf.Tensor) -> tf.Tensor:
    return layers.Flatten()(layers.Cropping1D((x.shape[1] - 1, 0))(x))


def starting_from_the_last_value(model: tf.keras.Model, schema: Schema) -> tf.keras.Model:
    """Lets a built-in model of numeric forecasts begin as the best multiple of the last value.

    That is hard to beat, and a network would spend most of its training on finding it again.
    """
    assert schema.window is not None
    places, output = label_inputs(schema), model.get_layer("output")
    names = schema.task.label_names or tuple(places)
    if schema.task.label_kind != "numbers" or not places or not set(names) <= set(places):
        return model
    persistence = np.zeros((schema.input_shape[1], output.units), np.float32)
    for target, (name, share) in enumerate(zip(names, schema.window.persistence)):
        persistence[places[name], target] = share
    output.kernel.assign(np.zeros(output.kernel.shape, np.float32))
    if schema.window.is_relative:  # `own_scale.py` adds the last value itself.
        return model
    if len([layer for layer in model.layers if layer.weights]) == 1:  # This is `linear`.
        output.kernel.assign(
            np.pad(persistence, ((output.kernel.shape[0] - len(persistence), 0), (0, 0)))
        )
        return model
    shortcut = layers.Dense(
        output.units, use_bias=False, kernel_initializer="zeros", name="last_row"
    )
    [inputs], [rest] = model.inputs, model.outputs
    whole = tf.keras.Model(inputs, layers.Add()([rest, shortcut(last_position(inputs))]))
    shortcut.kernel.assign(persistence)
    return whole
