"""The functions that differ between versions of Keras, for Keras 2. `keras3` has the same ones."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from tensorflow.python.autograph.core import ag_ctx

from fedtrain.bridge import Weights, optimizers, tf
from fedtrain.bridge.patching import replacing
from fedtrain.bridge.randomness import Draws

NAME = "Keras 2"
# Whether `holding` writes into the model's variables.
ASSIGNS_VARIABLES = True

Weight: TypeAlias = tf.Variable
Layer: TypeAlias = tf.keras.layers.Layer


def weights(layer: Layer) -> list[Weight]:
    """Returns the weights of a layer and its sublayers, in the order in which they are stored."""
    return layer.weights


def trainable_first(model: tf.keras.Model) -> list[Weight]:
    """Returns a model's weights in the order of a federated checkpoint: trainable ones first."""
    return [*model.trainable_weights, *model.non_trainable_weights]


def variable_of(weight: Weight) -> tf.Variable:
    return weight


def repair(layers: Sequence[Layer]) -> None:
    """Corrects those layers of a new model that do not do what Keras documents."""


@contextlib.contextmanager
def holding(held: Sequence[Weight], values: Weights) -> Iterator[Callable[[], Weights]]:
    """Makes the model compute with `values` in this block.

    Yields a function that returns the current weights, in a form that a GradientTape can watch.
    """
    for weight, value in zip(held, values, strict=True):
        if value is not weight:
            weight.assign(value, read_value=False)
    yield lambda: tuple(held)


_converted = functools.cache(tf.autograph.to_graph)


@contextlib.contextmanager
def calling(layers: Sequence[Layer], draws: Draws) -> Iterator[None]:
    """Makes the layers draw from `draws` in this block, and be traced as in Keras' own `fit`."""
    with contextlib.ExitStack() as stack:
        # Keras 2 lets a layer's `call` branch on a tensor, but only where AutoGraph is on.
        stack.enter_context(ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))
        for layer in layers:
            if "_random_generator" in vars(layer):
                stack.enter_context(replacing(layer, "_random_generator", draws))
            # This layer branches on a tensor too, but AutoGraph leaves Keras' own code alone.
            if type(layer) is tf.keras.layers.SpectralNormalization:
                converted = functools.partial(_converted(type(layer).normalize_weights), layer)
                stack.enter_context(replacing(layer, "normalize_weights", converted))
        yield


@contextlib.contextmanager
def within_loops() -> Iterator[None]:
    """Lets a model be traced into the body of nested loops in this block."""
    # LSTM and GRU wrap a pair of functions, of which Grappler picks one for the device. Inside
    # nested loops it then fails with "has inputs from different frames". So they get the plain one.
    lstm, gru = (inspect.getmodule(kind) for kind in (tf.keras.layers.LSTM, tf.keras.layers.GRU))
    with (
        replacing(lstm, "lstm_with_backend_selection", vars(lstm)["standard_lstm"]),
        replacing(gru, "gru_with_backend_selection", vars(gru)["standard_gru"]),
    ):
        yield


def without_cudnn(layers: Sequence[Layer]) -> contextlib.AbstractContextManager[None]:
    """Has recurrent layers traced without GPU-only operations in this block."""
    return within_loops()


def on_servers(
    build: Callable[[], tf.keras.Model], strategy: tf.distribute.Strategy
) -> tf.keras.Model:
    """Builds a model on the parameter servers. Its `weights` are the strategy's shards."""
    with strategy.scope():
        return build()


_legacy = tf.keras.optimizers.legacy  # The newer ones do not run in Estimator's graphs.
Optimizer: TypeAlias = tf.keras.optimizers.legacy.Optimizer
OPTIMIZERS = optimizers.by_name(_legacy.SGD, _legacy.Adagrad, _legacy.Adam)
