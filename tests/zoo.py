"""Ordinary Keras models, written so that Keras 2 and Keras 3 both take them.

`--model=tests/zoo.py:lstm` is one of them, and `still_lstm` the same without randomness.
`lstm__gru` is a model that adds up the outputs of both, each on its own part of one flat input.
`some` does so for a few of the hardest, and `others` for nearly all the rest.
"""

import functools
import math

import numpy as np
import tensorflow as tf

layers = tf.keras.layers
SHAPES = {
    "flat": (6,), "wide": (300,), "sequence": (5, 3), "tokens": (6,), "picture": (9, 9, 2),
    "photo": (32, 32, 3),
}  # fmt: skip
VOCABULARY = 12
MODELS = {}  # By name: the kind of input, and a function of (shape, outputs, rate).


def takes(kind):
    def register(function):
        MODELS[function.__name__.removeprefix("_")] = kind, function
        return function

    return register


def chain(shape, outputs, *stack):
    return tf.keras.Sequential(
        [tf.keras.Input(shape), *stack, layers.Flatten(), layers.Dense(outputs)]
    )


@takes("flat")
def _dropout(shape, outputs, rate):
    return chain(shape, outputs, layers.Dense(5, "relu"), layers.Dropout(rate))


@takes("flat")
def _noise(shape, outputs, rate):
    noise = [layers.GaussianNoise(rate), layers.GaussianDropout(rate)]
    return chain(shape, outputs, layers.Dense(5, "selu"), *noise)


@takes("sequence")
def _lstm(shape, outputs, rate):
    return chain(shape, outputs, layers.LSTM(4, dropout=rate))


@takes("sequence")
def _stacked_lstm(shape, outputs, rate):
    first = layers.LSTM(4, return_sequences=True, dropout=rate)
    return chain(shape, outputs, first, layers.LSTM(3, recurrent_dropout=rate))


@takes("sequence")
def _stacked_gru(shape, outputs, rate):
    first = layers.GRU(4, return_sequences=True, recurrent_dropout=rate)
    return chain(shape, outputs, first, layers.GRU(3, dropout=rate))


@takes("tokens")
def _masked_bidirectional_lstm(shape, outputs, rate):
    embedding = layers.Embedding(VOCABULARY, 4, mask_zero=True)
    return chain(shape, outputs, embedding, layers.Bidirectional(layers.LSTM(3, dropout=rate)))


@takes("sequence")
def _masked_bidirectional_gru(shape, outputs, rate):
    gru = layers.GRU(3, dropout=rate, recurrent_dropout=rate)
    return chain(shape, outputs, layers.Masking(), layers.Bidirectional(gru))


class NoisyCell(layers.Layer):
    """A recurrent cell that draws a mask at each time step."""

    def __init__(self, rate):
        super().__init__()
        self.state_size = self.output_size = 4
        self.dense, self.dropout = layers.Dense(4, "tanh"), layers.Dropout(rate)

    def build(self, shape):
        self.dense.build((None, shape[-1] + 4))
        self.built = True

    def call(self, x, states, training=False):
        state = self.dropout(self.dense(tf.concat([x, states[0]], -1)), training=training)
        return state, [state]


@takes("sequence")
def _own_cell(shape, outputs, rate):
    return chain(shape, outputs, layers.RNN(NoisyCell(rate)))


@takes("tokens")
def _transformer(shape, outputs, rate):
    inputs = tf.keras.Input(shape)
    x = layers.Embedding(VOCABULARY, 4)(inputs)
    attended = layers.MultiHeadAttention(2, 4, dropout=rate)(x, x, use_causal_mask=True)
    x = layers.LayerNormalization()(layers.Add()([x, attended]))
    return tf.keras.Model(inputs, layers.Dense(outputs)(layers.GlobalAveragePooling1D()(x)))


@takes("sequence")
def _attention(shape, outputs, rate):
    inputs = tf.keras.Input(shape)
    x = layers.Attention(use_scale=True, dropout=rate)([layers.Dense(3)(inputs), inputs])
    return tf.keras.Model(inputs, layers.Dense(outputs)(layers.Flatten()(x)))


@takes("sequence")
def _conv1d(shape, outputs, rate):
    convolution = layers.Conv1D(4, 2, padding="causal", dilation_rate=2, activation="relu")
    return chain(shape, outputs, convolution, layers.SpatialDropout1D(rate), layers.MaxPooling1D())


@takes("tokens")
def _embedding(shape, outputs, rate):
    return chain(shape, outputs, layers.Embedding(VOCABULARY, 4, embeddings_regularizer="l2"))


@takes("picture")
def _batch_norm(shape, outputs, rate):
    stack = [layers.Conv2D(3, 3, use_bias=False), layers.BatchNormalization(momentum=0.7)]
    return chain(shape, outputs, *stack, layers.ReLU(), layers.AveragePooling2D(2))


@takes("picture")
def _group_norm(shape, outputs, rate):
    return chain(shape, outputs, layers.SeparableConv2D(4, 3, 3), layers.GroupNormalization(2))


@takes("flat")
def _adapted_normalization(shape, outputs, rate):
    normalization = layers.Normalization()
    normalization.adapt(np.random.default_rng(0).normal(1, 2, (20, *shape)).astype(np.float32))
    return chain(shape, outputs, normalization, layers.Dense(4), layers.UnitNormalization())


@takes("flat")
def _spectral_norm(shape, outputs, rate):
    return chain(shape, outputs, layers.SpectralNormalization(layers.Dense(4, "tanh")))


@takes("picture")
def _augmentation(shape, outputs, rate):
    random = [
        layers.RandomFlip(), layers.RandomRotation(rate), layers.RandomZoom(rate),
        layers.RandomContrast(rate), layers.RandomCrop(6, 6),
    ]  # fmt: skip
    return chain(
        shape, outputs, *(random if rate else [layers.CenterCrop(6, 6)]), layers.Conv2D(2, 3)
    )


class Bottleneck(layers.Layer):
    def call(self, x):
        self.add_loss(0.3 * tf.reduce_mean(tf.square(x)))
        return x


@takes("flat")
def _activity_loss(shape, outputs, rate):
    return chain(shape, outputs, layers.Dense(4, activity_regularizer="l1"), Bottleneck())


@takes("wide")
def _kernel_loss(shape, outputs, rate):
    """The first kernel is large enough for a fast path, which must not drop its loss."""
    model = chain(shape, outputs, layers.Dense(4, "tanh"))
    kernel = model.layers[0].kernel
    if hasattr(kernel, "regularizer"):  # Keras 3 takes no function in add_loss.
        kernel.regularizer = tf.keras.regularizers.L2(0.1)
    else:
        model.add_loss(lambda: 0.1 * tf.reduce_sum(tf.square(kernel)))
    return model


@takes("flat")
def _constraint(shape, outputs, rate):
    return chain(shape, outputs, layers.Dense(4, kernel_constraint=tf.keras.constraints.MaxNorm(1)))


@takes("flat")
def _shared(shape, outputs, rate):
    inputs, shared = tf.keras.Input(shape), layers.Dense(shape[0], "tanh")
    return tf.keras.Model(
        inputs, layers.Dense(outputs)(shared(layers.Dropout(rate)(shared(inputs))))
    )


@takes("flat")
def _frozen(shape, outputs, rate):
    base = tf.keras.Sequential([layers.Dense(5, "relu"), layers.BatchNormalization()])
    base.trainable = False
    return chain(shape, outputs, layers.Dense(4), base)


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.norm, self.dense = layers.BatchNormalization(), layers.Dense(4)

    def call(self, x, training=False):
        return self.dense(self.norm(x, training=training))


class Subclassed(tf.keras.Model):
    """Its own weight has the shape of others, so weights in a wrong order would still fit."""

    def __init__(self, outputs, rate):
        super().__init__()
        self.gain = self.add_weight(name="gain", shape=(4,), initializer="ones")
        self.first, self.block = layers.Dense(4, "tanh"), Block()
        self.dropout, self.last = layers.Dropout(rate), layers.Dense(outputs)

    def call(self, x, training=False):
        x = self.block(self.first(x) * self.gain, training=training)
        return self.last(self.dropout(x, training=training))


@takes("flat")
def _subclassed(shape, outputs, rate):
    return Subclassed(outputs, rate)


class Collections(tf.keras.Model):
    """Keras 2 and Keras 3 order the weights of a list, a tuple and a dict of layers differently."""

    def __init__(self, outputs):
        super().__init__()
        self.listed = [layers.Dense(4), layers.BatchNormalization(), layers.Dense(4)]
        self.paired = (Block(), layers.Dense(4, "tanh"))
        self.named = {"z": Block(), "a": layers.Dense(4, "tanh")}
        self.last = layers.Dense(outputs)

    def call(self, x, training=False):
        for layer in (*self.listed, *self.paired, self.named["z"], self.named["a"]):
            x = layer(x, training=training)
        return self.last(x)


@takes("flat")
def _collections(shape, outputs, rate):
    return Collections(outputs)


@takes("photo")
def _mobilenet(shape, outputs, rate):
    return tf.keras.applications.MobileNet(
        shape, 0.25, dropout=rate, weights=None, classes=outputs, classifier_activation=None
    )


class Together(tf.keras.Model):
    def __init__(self, names, outputs, rate):
        super().__init__()
        self.shapes = tuple(SHAPES[MODELS[name][0]] for name in names)
        self.members = [MODELS[n][1](tuple(s), outputs, rate) for n, s in zip(names, self.shapes)]

    def call(self, x, training=False):
        parts = tf.split(x, [math.prod(shape) for shape in self.shapes], axis=1)
        return tf.add_n([
            member(tf.reshape(part, [-1, *shape]), training=training)
            for member, part, shape in zip(self.members, parts, self.shapes)
        ]) / len(parts)  # fmt: skip


SOME = ["lstm", "augmentation", "embedding", "spectral_norm", "subclassed", "noise", "attention"]
# These take as long to trace as all the rest, and other models have their kinds of layer too.
COSTLY = ["mobilenet", "stacked_lstm", "masked_bidirectional_gru"]


def members(name):
    groups = {"some": SOME, "others": [each for each in MODELS if each not in SOME + COSTLY]}
    return groups.get(name) or name.split("__")


def examples(name, rows=8):
    """Examples for the model of this name. Sequences and tokens end in padding."""
    names, rng = members(name), np.random.default_rng(0)
    if len(names) > 1:
        return np.hstack([examples(each, rows).reshape(rows, -1) for each in names])
    kind = MODELS[name][0]
    if kind == "tokens":
        x = rng.integers(1, VOCABULARY, (rows, *SHAPES[kind])).astype(np.uint8)
    else:
        x = rng.normal(size=(rows, *SHAPES[kind])).astype(np.float32)
    if kind in ("tokens", "sequence"):
        x[::2, -2:] = 0
    return x


def _build(names, rate, shape, outputs):
    if len(names) > 1:
        return Together(names, outputs, rate)
    return MODELS[names[0]][1](shape, outputs, rate)


def __getattr__(name):
    names = members(name.removeprefix("still_"))
    if not set(names) <= set(MODELS):
        raise AttributeError(name)
    return functools.partial(_build, names, 0.0 if name.startswith("still_") else 0.25)
