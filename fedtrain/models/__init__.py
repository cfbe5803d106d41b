"""Builds the Keras model that `--model` names, and checks that it fits the data."""

from __future__ import annotations

import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterator

import numpy as np

from fedtrain.bridge import layers, tf
from fedtrain.data.schema import Schema
from fedtrain.errors import UserError, first_line
from fedtrain.models.builtin import BUILDERS, LayerSettings
from fedtrain.runs.checkpoints import check_shapes
from fedtrain.serving import exported, warm_start
from fedtrain.system import memory, references


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    model: str | Callable[..., object]
    warm_start: str | None
    seed: int
    layers: LayerSettings


def build_model(
    settings: ModelSettings, schema: Schema, input_shape: tuple[int, ...] | None = None
) -> tf.keras.Model:
    """A built model whose weights come from --warm_start, or else from --seed.

    A warm start to other classes keeps the body and has a new head.
    """
    model = new_model(settings, schema, input_shape)
    if settings.warm_start:
        weights = exported.read_weights(settings.warm_start).get("weights", [])
        if warm_start.needs_new_head(settings.warm_start, schema) and len(weights) == len(
            model.weights
        ):
            head = head_layers(model, settings, schema, input_shape)
            fresh = {id(variable) for layer in head for variable in layer.weights}
            weights = [v.numpy() if id(v) in fresh else w for v, w in zip(model.weights, weights)]
        check_shapes(weights, model.weights, settings.warm_start)
        model.set_weights(weights)
    return model


def head_layers(
    model: tf.keras.Model,
    settings: ModelSettings,
    schema: Schema,
    input_shape: tuple[int, ...] | None = None,
) -> list[tf.keras.layers.Layer]:
    """The layers whose weights depend on the number of outputs, found by asking for one more.

    If the model's function cannot give one more, the head is the last layer that has weights.
    """

    def leaves(model: tf.keras.Model) -> list[tf.keras.layers.Layer]:
        weighted = [layer for layer in layers.all_layers(model) if layer.weights]
        return [x for x in weighted if not any(y.weights for y in layers.all_layers(x)[1:])]

    def shapes(layer: tf.keras.layers.Layer) -> list[tf.TensorShape]:
        return [weight.shape for weight in layer.weights]

    try:
        wider = _built(settings, schema, input_shape, schema.task.num_outputs + 1)
    except UserError:
        return leaves(model)[-1:]
    head = [ours for ours, its in zip(leaves(model), leaves(wider)) if shapes(ours) != shapes(its)]
    return head or leaves(model)[-1:]


def new_model(
    settings: ModelSettings, schema: Schema, input_shape: tuple[int, ...] | None = None
) -> tf.keras.Model:
    return _built(settings, schema, input_shape, schema.task.num_outputs)


def _built(
    settings: ModelSettings, schema: Schema, input_shape: tuple[int, ...] | None, outputs: int
) -> tf.keras.Model:
    shape = input_shape or schema.input_shape
    if isinstance(settings.model, str) and settings.model in BUILDERS:
        with _seeded(settings.seed), _within_memory("lower --hidden_units"):
            return BUILDERS[settings.model](shape, outputs, settings.layers)

    function = references.load(settings.model, "--model")
    try:
        with _seeded(settings.seed), _within_memory("use a smaller --model"):
            model = function(shape, outputs)
            is_model = isinstance(model, tf.keras.Model)
            logits = model(tf.zeros([2, *shape]), training=False) if is_model else None
    except memory.TooLarge as error:
        raise UserError(_cause(error)) from None
    except Exception as error:
        raise UserError(
            f"--model failed for input shape {shape} and {outputs} outputs with "
            f"{type(error).__name__}: {_cause(error)}"
        ) from error
    if not is_model:
        raise UserError(f"--model must return a tf.keras.Model, not {type(model).__name__}.")
    if not tf.is_tensor(logits) or logits.shape != (2, outputs):
        found = tuple(logits.shape[1:]) if tf.is_tensor(logits) else "several tensors"
        raise UserError(f"--model must give {outputs} outputs per example, not {found}.")
    if schema.task.classes and layers.ends_in_softmax(logits):
        raise UserError("--model must give logits; remove the last layer's softmax or sigmoid.")
    if not model.trainable_weights:
        raise UserError("--model has no trainable weights; unfreeze a layer.")
    return model


def _cause(error: Exception) -> str:
    """Keras opens with the layer's name and gives the reason in the next paragraph."""
    paragraphs = str(error).split("\n\n")
    if paragraphs[0].startswith("Exception encountered") and len(paragraphs) > 1:
        return paragraphs[1].splitlines()[0][:300]
    return first_line(error)


def _within_memory(remedy: str) -> contextlib.AbstractContextManager[None]:
    """Counts a model's weights as they are asked for, before any memory is taken for them."""
    count = 0

    def create(create_next: Callable[..., tf.Variable], **arguments: object) -> tf.Variable:
        nonlocal count
        count += tf.TensorShape(arguments.get("shape")).num_elements() or 0
        memory.check_weights_fit(count, remedy)
        return create_next(**arguments)

    return tf.variable_creator_scope(create)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Keras seeds Python's and NumPy's global generators too; the caller's are put back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    tf.keras.utils.set_random_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
