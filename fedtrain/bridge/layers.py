"""What can be found out about a Keras model's layers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fedtrain.bridge import tf

# Layers in which no row of a batch affects another, and which XLA compiles well for a CPU.
_ROW_WISE = (
    "InputLayer", "Dense", "Flatten", "Reshape", "Activation", "ReLU", "LeakyReLU", "ELU",
    "Dropout", "Add", "Concatenate", "Rescaling", "Normalization", "Sequential", "Functional",
)  # fmt: skip


def all_layers(model: tf.keras.Model) -> list[tf.keras.layers.Layer]:
    """The model and every layer within it, each before its own layers and in the model's order."""
    return list(model._flatten_layers())


def batch_norms(model: tf.keras.Model) -> list[tf.keras.layers.Layer]:
    kind = tf.keras.layers.BatchNormalization
    return [layer for layer in all_layers(model) if isinstance(layer, kind)]


def seen_as_a_whole(model: tf.keras.Model) -> list[tf.Variable]:
    """The variables with a constraint, or with a regulariser that is not a sum over the values."""
    regularizers = tf.keras.regularizers
    found = [variable for variable in model.weights if variable.constraint]
    for layer in all_layers(model):
        own = [value for name, value in vars(layer).items() if name.endswith("_regularizer")]
        sums = regularizers.L1 | regularizers.L2 | regularizers.L1L2
        if any(callable(value) and not isinstance(value, sums) for value in own):
            found += layer.weights
    return found


def ends_in_softmax(outputs: tf.Tensor) -> bool:
    """Keras' softmax and sigmoid activations leave their inputs on the tensor that they return."""
    return hasattr(outputs, "_keras_logits")


def tolerates_padding(model: tf.keras.Model) -> bool:
    """Whether rows added to a batch, and masked in the loss, leave the gradient unchanged."""

    def is_row_wise(layer: tf.keras.layers.Layer) -> bool:
        activation = getattr(layer, "activation", tf.keras.activations.relu)
        return (
            type(layer).__name__ in _ROW_WISE
            and type(layer).__module__.startswith("keras.")
            and layer.activity_regularizer is None
            and getattr(activation, "__module__", "").startswith(("keras.", "tensorflow."))
        )

    return all(map(is_row_wise, all_layers(model)))


class FirstDense(NamedTuple):
    """A Dense layer that gets the model's input.

    Attributes:
      kernel_index: the kernel's position among the model's trainable weights.
    """

    layer: tf.keras.layers.Dense
    kernel_index: int

    def given_product(self, product: tf.Tensor) -> contextlib.AbstractContextManager[None]:
        """In this block the layer takes `product` for its input times its kernel."""
        layer = self.layer
        return _replacing_call(
            layer, lambda _: layer.activation(product + layer.bias if layer.use_bias else product)
        )


def first_dense(model: tf.keras.Model, input_shape: tuple[int, ...]) -> FirstDense | None:
    """The largest plain Dense layer that gets just the flattened input.

    It is found by running the model, so it does not matter how that was put together.
    """
    x = 1000 * np.random.default_rng(0).normal(size=(2, *input_shape)).astype(np.float32)
    dense = [layer for layer in all_layers(model) if type(layer) is tf.keras.layers.Dense]
    got_the_input: dict[int, list[bool]] = {id(layer): [] for layer in dense}

    def watch(layer: tf.keras.layers.Dense, inputs: tf.Tensor) -> tf.Tensor:
        got_the_input[id(layer)].append(np.array_equal(inputs, x.reshape(2, -1)))
        return type(layer).call(layer, inputs)

    with contextlib.ExitStack() as stack:
        for layer in dense:
            stack.enter_context(_replacing_call(layer, functools.partial(watch, layer)))
        model(x, training=True)
    indices = {id(variable): index for index, variable in enumerate(model.trainable_weights)}
    kernels = [id(layer.kernel) for layer in dense if got_the_input[id(layer)]]
    found = [
        FirstDense(layer, indices[id(layer.kernel)])
        for layer in dense
        if got_the_input[id(layer)] == [True]
        and id(layer.kernel) in indices
        and kernels.count(id(layer.kernel)) == 1
        and not (layer.kernel_regularizer or layer.kernel_constraint)
        and layer.compute_dtype == "float32"
    ]
    return max(found, key=lambda first: first.layer.kernel.shape.num_elements()) if found else None


@contextlib.contextmanager
def _replacing_call(
    layer: tf.keras.layers.Layer, call: Callable[[tf.Tensor], tf.Tensor]
) -> Iterator[None]:
    vars(layer)["call"] = tf.autograph.experimental.do_not_convert(lambda inputs: call(inputs))
    try:
        yield
    finally:
        del vars(layer)["call"]
