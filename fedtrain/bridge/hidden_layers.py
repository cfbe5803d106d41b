"""Reads the outputs of a hidden layer out of a call of the whole model."""

from __future__ import annotations

from typing import NamedTuple

from fedtrain.bridge import layers, tf
from fedtrain.bridge.installed import keras
from fedtrain.bridge.patching import replacing_call
from fedtrain.bridge.randomness import Draws
from fedtrain.errors import UserError, listing, suggestion

# This name stands for what the model's last layer with weights gets, unless a layer has the name.
PENULTIMATE = "penultimate"


class HiddenLayer(NamedTuple):
    """A place inside a model.

    Attributes:
      is_input: whether the place is the layer's input, and not its output.
      spec: describes the values there, for a batch of any size.
    """

    layer: layers.Layer
    is_input: bool
    spec: tf.TensorSpec

    def outputs(self, model: tf.keras.Model, x: tf.Tensor, draws: Draws) -> tf.Tensor:
        """Runs a training pass. Of a layer that is called several times, the last call counts."""
        seen = []
        with layers.drawing_from(model, draws):
            call = self.layer.call

            def watch(*arguments: object, **keywords: object) -> object:
                outputs = call(*arguments, **keywords)
                seen.append(_first(arguments if self.is_input else outputs))
                return outputs

            with replacing_call(self.layer, watch):
                model(x, training=True)
        return tf.ensure_shape(tf.cast(seen[-1], tf.float32), self.spec.shape)


def find(model: tf.keras.Model, name: str, input_shape: tuple[int, ...]) -> HiddenLayer:
    """Finds a layer and the shape of its outputs, by running the model on two rows of zeros."""
    with tf.GradientTape(persistent=True) as tape:
        calls = layers.calls_in_a_pass(model, tf.zeros([2, *input_shape]))
    calls = [each for each in calls if each.outputs is not None and each.layer is not model]
    for layer, _, _, outputs in reversed(calls):
        if layer.name == name:
            return HiddenLayer(layer, False, _spec_of(outputs))
    if name != PENULTIMATE:
        known = list(dict.fromkeys(each.layer.name for each in calls))
        raise UserError(
            f"--model has no layer {name!r}; it has {listing(known)}.{suggestion(name, known)}"
        )

    trainable = list(map(keras.variable_of, model.trainable_weights))
    for layer, arguments, *_ in reversed(calls):
        is_leaf = not any(inner.weights for inner in layers.all_layers(layer)[1:])
        if is_leaf and layer.weights and arguments and _first(arguments).dtype.is_floating:
            gradients = tape.gradient(_first(arguments), trainable)
            if any(gradient is not None for gradient in gradients):
                return HiddenLayer(layer, True, _spec_of(arguments))
    raise UserError("--model has no hidden layer that is trained; use a deeper one, such as mlp.")


def _first(tensors: object) -> tf.Tensor:
    return tf.nest.flatten(tensors)[0]


def _spec_of(tensors: object) -> tf.TensorSpec:
    return tf.TensorSpec([None, *_first(tensors).shape[1:]])
