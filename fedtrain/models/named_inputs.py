"""Lets a user's model of several inputs take the one packed row that the backends have."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedtrain.bridge import layers, tf
from fedtrain.data import named_inputs
from fedtrain.data.named_inputs import NamedInput
from fedtrain.errors import UserError, listing

Tensors = Mapping[str, tf.Tensor]


class OnPackedRows(tf.keras.Model):
    """Splits each row into the named inputs, and calls `inner`. It takes a dict of them too."""

    def __init__(self, inner: tf.keras.Model, inputs: Sequence[NamedInput]) -> None:
        super().__init__(name="packed_inputs")
        _check_names(inner, inputs)
        self.inner = inner
        # In a function, Keras does not take the inputs for something that it must track.
        self._split = lambda rows: named_inputs.as_the_model_takes(inputs, rows)

    def build(self, input_shape: object) -> None:
        """Does nothing, since the first call builds the inner model."""

    def call(self, x: tf.Tensor | Tensors, training: bool | None = None) -> tf.Tensor:
        by_name = x if isinstance(x, Mapping) else self._split(x)
        return self.inner(arranged(self.inner, by_name), training=training)


def users_model(model: tf.keras.Model) -> tf.keras.Model:
    return model.inner if isinstance(model, OnPackedRows) else model


def taking_them_apart(model: tf.keras.Model, inputs: Sequence[NamedInput]) -> tf.keras.Model:
    """Returns the model as one that takes a dict, if the data has named inputs."""
    if not inputs or isinstance(model, OnPackedRows):
        return users_model(model)
    given = {each.name: tf.keras.Input(each.shape, name=each.name) for each in inputs}
    flat = [tf.keras.layers.Flatten()(each) for each in given.values()]
    return tf.keras.Model(given, model(tf.keras.layers.Concatenate()(flat)))


def _input_layers(model: tf.keras.Model) -> list[tf.Tensor]:
    return list(getattr(model, "inputs", None) or ())


def arranged(model: tf.keras.Model, by_name: Tensors) -> object:
    """Returns the inputs in the model's own structure. Those of a list go by their names."""
    if not _input_layers(model) or isinstance(model.input, Mapping):
        return dict(by_name)
    return tf.nest.map_structure(lambda each: by_name[each.name], model.input)


def _check_names(model: tf.keras.Model, inputs: Sequence[NamedInput]) -> None:
    if not _input_layers(model):  # A subclass gets the dict, and takes what it needs.
        return
    own = model.input
    taken = list(own) if isinstance(own, Mapping) else [each.name for each in _input_layers(model)]
    if sorted(taken) != (given := [each.name for each in inputs]):
        raise UserError(
            f"--model takes the inputs {listing(taken)}, but the data has {listing(given)}. Make "
            "an Input for each, with its name."
        )


def bytes_taken_for_tokens(model: tf.keras.Model, inputs: Sequence[NamedInput]) -> Iterator[str]:
    """Yields a problem for each input of bytes that reaches an embedding, since it is scaled."""
    for scaled in (each for each in inputs if each.dtype == "uint8"):
        row = np.concatenate([np.full(each.size, 2.0 * (each is scaled)) for each in inputs])
        for layer, arguments, *_ in layers.calls_in_a_pass(
            model, tf.constant([row] * 2, tf.float32)
        ):
            is_embedding = isinstance(layer, tf.keras.layers.Embedding) and arguments
            if is_embedding and np.all(np.asarray(arguments[0]) == 2):
                yield (
                    f"The input {scaled.name!r} is uint8, which is scaled to [0, 1], but the "
                    f"{layers.described(layer)} takes it for tokens; store it as int32."
                )
