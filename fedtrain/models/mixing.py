"""Finds the layer through which one row of a batch affects another, which DP-SGD cannot take.

It uses made-up rows, so that no real row decides whether a site takes part.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fedtrain.bridge import layers, tf
from fedtrain.bridge.network import Network
from fedtrain.bridge.randomness import FixedDraws
from fedtrain.data.schema import Schema
from fedtrain.models import agreement
from fedtrain.tasks.losses import Loss

_ROWS = 7


def made_up_batch(schema: Schema, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Returns inputs and labels. The inputs lie below 2, so that they differ as tokens too."""
    rng, spec = np.random.default_rng(seed), schema.task.label_spec()
    x = 1.999 * rng.random((_ROWS, *schema.input_shape), np.float32)
    return x, rng.integers(0, 2, (_ROWS, *spec.shape[1:])).astype(spec.dtype.name)


def problems(network: Network, schema: Schema, loss: Loss) -> Iterator[tuple[str, str]]:
    """Yields what mixes rows in the model or the loss, and the remedy."""
    model, (x, y), (other_x, other_y) = (
        network.model,
        made_up_batch(schema),
        made_up_batch(schema, 1),
    )
    other_x[0], other_y[0] = x[0], y[0]
    for layer in (layer for layer in layers.batch_norms(model) if layer.trainable):
        yield _named(layer), "it mixes the rows of a batch. Use Group- or LayerNormalization"
    for variable in layers.changed_in_a_pass(model, tf.constant(x)):
        yield _named(layers.owner(model, variable)), "it changes its weights without noise"
    with layers.keeping_weights(model):
        network.set_weights(agreement.trial_weights(network))
        for training in (True, False):
            ours, theirs = (_outputs_by_layer(model, each, training) for each in (x, other_x))
            for (layer, one), (_, other) in zip(ours, theirs, strict=False):
                if _first_rows_differ(one, other) and _first_rows_differ(
                    ours[-1][1], theirs[-1][1]
                ):
                    yield _named(layer), "it mixes the rows of a batch"
    if loss.custom:
        outputs = np.random.default_rng(0).normal(size=(2, _ROWS, *schema.task.output_shape))
        outputs[1, 0] = outputs[0, 0]
        found = [
            loss.with_gradients(
                tf.constant(labels), tf.constant(each, tf.float32), tf.constant(1.0)
            )
            for labels, each in zip((y, other_y), outputs)
        ]
        if _first_rows_differ(*found):
            yield "--loss", "it mixes the rows of a batch"


def _named(layer: layers.Layer) -> str:
    return f"the {layers.described(layer)} of --model"


def _outputs_by_layer(
    model: tf.keras.Model, x: np.ndarray, training: bool
) -> list[tuple[layers.Layer, object]]:
    """Returns what each layer gives, the inner layers first, and last what the model gives."""
    calls = layers.calls_in_a_pass(model, tf.constant(x), training)
    whole = layers.call(model, tf.constant(x), training, FixedDraws())
    return [*((call.layer, call.outputs) for call in calls), (model, whole)]


def _first_rows_differ(ours: object, theirs: object) -> bool:
    pairs = zip(tf.nest.flatten(ours), tf.nest.flatten(theirs), strict=False)
    return any(
        not np.allclose(one[0], other[0], rtol=1e-4, atol=1e-6, equal_nan=True)
        for one, other in pairs
        if tf.is_tensor(one) and one.shape[:1] == [_ROWS] and one.shape == other.shape
    )
