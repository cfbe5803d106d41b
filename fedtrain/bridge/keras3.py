"""The functions that differ between versions of Keras, for Keras 3. `keras2` documents them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from keras.src.random import seed_generator
from tensorflow.python.keras.optimizer_v2 import (
    adagrad,
    adam,
    gradient_descent,
    learning_rate_schedule,
    optimizer_v2,
)

from fedtrain.bridge import Weights, optimizers, tf
from fedtrain.bridge.patching import replacing, replacing_call
from fedtrain.bridge.randomness import Draws

NAME = "Keras 3"
ASSIGNS_VARIABLES = False

Weight: TypeAlias = tf.keras.Variable
Layer: TypeAlias = tf.keras.layers.Layer


def weights(layer: Layer) -> list[Weight]:
    """Returns a layer's weights in Keras 2's order, so that stored ones open on both stacks.

    There a model lists its own weights last. Any other layer, and a list or dict of layers, lists
    the trainable ones first.
    """

    def trainable_ones_first(own: list[Weight], layers: list[Layer]) -> list[Weight]:
        inner = [weight for child in layers for weight in weights(child)]
        return sorted([*own, *inner], key=lambda weight: not weight.trainable)

    own, parts = [*layer._trainable_variables, *layer._non_trainable_variables], _parts(layer)
    if isinstance(layer, tf.keras.Model):
        by_part = (
            trainable_ones_first([], p) if isinstance(p, list) else weights(p) for p in parts
        )
        ordered = [*itertools.chain(*by_part), *own]
    else:
        ordered = trainable_ones_first(own, tf.nest.flatten(parts))
    return list({id(weight): weight for weight in ordered}.values())


def _parts(layer: Layer) -> list[Layer | list[Layer]]:
    """Returns a layer's sublayers. Those that one attribute holds together come as a list."""
    if isinstance(layer, tf.keras.Sequential | tf.keras.Function):
        return list(layer._layers)
    attributes = [
        v for name, v in vars(layer).items() if not name.startswith(("_layers", "_self_"))
    ]
    collections = [
        _layers_in(value) for value in attributes if isinstance(value, list | tuple | dict)
    ]
    parts = (
        next((held for held in collections if child in held), child) for child in layer._layers
    )
    return list({id(part): part for part in parts}.values())


def _layers_in(value: object) -> list[Layer]:
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return [layer for item in value for layer in _layers_in(item)]
    return [value] if isinstance(value, tf.keras.layers.Layer) else []


def trainable_first(model: tf.keras.Model) -> list[Weight]:
    trainable = set(map(id, model.trainable_weights))
    return sorted(weights(model), key=lambda weight: id(weight) not in trainable)


def variable_of(weight: Weight) -> tf.Variable:
    return weight._value


def repair(layers: Sequence[Layer]) -> None:
    """Makes RandomCrop resize outside training, where Keras 3 leaves a picture at its old size."""

    def transform_images(
        layer: Layer, images: tf.Tensor, transformation: object, training: bool = True
    ) -> tf.Tensor:
        if training:
            return type(layer).transform_images(layer, images, transformation, training)
        size = (layer.height, layer.width)
        return tf.keras.ops.image.resize(
            images, size, crop_to_aspect_ratio=True, data_format=layer.data_format
        )

    for layer in layers:
        if isinstance(layer, tf.keras.layers.RandomCrop):
            vars(layer)["transform_images"] = functools.partial(transform_images, layer)


@contextlib.contextmanager
def holding(held: Sequence[Weight], values: Weights) -> Iterator[Callable[[], Weights]]:
    pairs = list(zip(held, values, strict=True))
    with tf.keras.StatelessScope(pairs, collect_losses=True) as scope:
        yield lambda: tuple(map(scope.get_current_value, held))


@contextlib.contextmanager
def calling(layers: Sequence[Layer], draws: Draws) -> Iterator[None]:
    """Makes the layers draw from `draws`, so that no seed variable is averaged or saved."""

    def next_seed(ordered: bool = True) -> tf.Tensor:
        return draws.make_seed_for_stateless_op()

    # From one seed, TensorFlow makes other masks under XLA than in a graph. Dropout is the one
    # random layer that we run under XLA, so it takes its mask straight from `draws`.
    def dropout(layer: Layer, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        return draws.dropout(inputs, layer.rate, layer.noise_shape) if training else inputs

    with contextlib.ExitStack() as stack:
        # This one serves a call of keras.random that gives no seed.
        shared = types.SimpleNamespace(next=next_seed)
        stack.enter_context(replacing(seed_generator, "global_seed_generator", lambda: shared))
        for layer in layers:
            for generator in layer._seed_generators:
                stack.enter_context(replacing(generator, "next", next_seed))
            if _is_plain_dropout(layer) and 0 < layer.rate < 1:
                stack.enter_context(replacing_call(layer, functools.partial(dropout, layer)))
        yield


def _is_plain_dropout(layer: Layer) -> bool:
    kind = tf.keras.layers.Dropout
    return isinstance(layer, kind) and type(layer).call is kind.call


def within_loops() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


@contextlib.contextmanager
def without_cudnn(layers: Sequence[Layer]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if "use_cudnn" in vars(layer):
                stack.enter_context(replacing(layer, "use_cudnn", False))
        yield


def on_servers(
    build: Callable[[], tf.keras.Model], strategy: tf.distribute.Strategy
) -> tf.keras.Model:
    """Builds the model, and replaces its variables by the strategy's: Keras 3 cannot shard."""
    model = build()
    trainable = set(map(id, model.trainable_weights))
    with strategy.scope():
        for weight in weights(model):
            weight._value = tf.Variable(
                weight.numpy(),
                trainable=id(weight) in trainable,
                name=weight.path,
                constraint=weight.constraint,
            )
    return _ShardedModel(model)


class _ShardedModel:
    """Stands for a model in a training step. As in Keras 2, its weights are the shards."""

    def __init__(self, model: tf.keras.Model) -> None:
        self._model = model
        variables = map(variable_of, weights(model))
        self.weights = [shard for v in variables for shard in getattr(v, "variables", [v])]
        self.trainable_weights = [shard for shard in self.weights if shard.trainable]
        self.trainable_variables = self.trainable_weights

    def __call__(self, *arguments: object, **keywords: object) -> tf.Tensor:
        return self._model(*arguments, **keywords)

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)


class Optimizer(optimizer_v2.OptimizerV2):
    """Adapts TensorFlow's copy of Keras 2's optimisers, as Keras 3's fail on parameter servers.

    It needs no merge call, so a user's step may apply gradients in a branch or a `tf.function`.
    """

    def __init__(self, learning_rate: object, **keywords: object) -> None:
        rate = _Schedule(learning_rate) if callable(learning_rate) else learning_rate
        super().__init__(rate, **keywords)
        self._hypers_created = True  # As variables, each step would fetch them from a server.
        self.iterations = tf.Variable(0, trainable=False, name="iterations", dtype=tf.int64)

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[tf.Tensor, tf.Variable]], name: str | None = None
    ) -> None:
        pairs = self._transform_gradients([(g, v) for g, v in grads_and_vars if g is not None])
        constants = self._prepare([variable for _, variable in pairs])
        for gradient, variable in pairs:
            dense = tf.convert_to_tensor(gradient)
            with tf.device(variable.device):
                self._resource_apply_dense(dense, variable, constants)
                if variable.constraint:
                    variable.assign(variable.constraint(variable.read_value()))
        self.iterations.assign_add(1)


class _Schedule(learning_rate_schedule.LearningRateSchedule):
    """The copy of Keras 2 takes only its own class of schedule."""

    def __init__(self, rate: Callable[[tf.Tensor], tf.Tensor]) -> None:
        self._rate = rate

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        return self._rate(step)


_KINDS = (gradient_descent.SGD, adagrad.Adagrad, adam.Adam)
OPTIMIZERS = optimizers.by_name(*(type(kind.__name__, (Optimizer, kind), {}) for kind in _KINDS))
