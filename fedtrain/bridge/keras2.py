"""What is particular to Keras 2. The docstrings here hold for `keras3` too."""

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
    """All weights of a layer and of those within it, in the order in which they are stored."""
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
    """In this block the model computes with `values`.

    It yields a function that gives the weights as they are by then, in the form by which a tape can
    differentiate.
    """
    for weight, value in zip(held, values, strict=True):
        weight.assign(value, read_value=False)
    yield lambda: tuple(held)


_converted = functools.cache(tf.autograph.to_graph)


@contextlib.contextmanager
def calling(layers: Sequence[Layer], draws: Draws) -> Iterator[None]:
    """In this block the layers draw from `draws`, and are traced as Keras' own `fit` would."""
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
    """In this block a model may be traced into the body of nested loops."""
    # LSTM and GRU wrap a pair of functions, of which Grappler picks one for the device. Inside
    # nested loops it then fails with "has inputs from different frames". So they get the plain one.
    lstm, gru = (inspect.getmodule(kind) for kind in (tf.keras.layers.LSTM, tf.keras.layers.GRU))
    with (
        replacing(lstm, "lstm_with_backend_selection", vars(lstm)["standard_lstm"]),
        replacing(gru, "gru_with_backend_selection", vars(gru)["standard_gru"]),
    ):
        yield


def without_cudnn(layers: Sequence[Layer]) -> contextlib.AbstractContextManager[None]:
    """In this block recurrent layers are traced without the operations that need a GPU."""
    return within_loops()


def on_servers(
    build: Callable[[], tf.keras.Model], strategy: tf.distribute.Strategy
) -> tf.keras.Model:
    """The model that `build` makes, with the strategy's shards as its `weights`."""
    with strategy.scope():
        return build()


_legacy = tf.keras.optimizers.legacy  # The newer ones do not run in Estimator's graphs.
Optimizer: TypeAlias = tf.keras.optimizers.legacy.Optimizer
OPTIMIZERS = optimizers.by_name(_legacy.SGD, _legacy.Adagrad, _legacy.Adam)
