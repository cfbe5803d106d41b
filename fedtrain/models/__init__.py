"""Builds the Keras model that `--model` names, and checks that it fits the data."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator

import numpy as np

from fedtrain.bridge import tf
from fedtrain.config import Config
from fedtrain.data.schema import Schema
from fedtrain.errors import UserError, first_line
from fedtrain.models.builtin import BUILDERS
from fedtrain.runs.checkpoints import check_shapes
from fedtrain.serving import exported
from fedtrain.system import references


def build_model(
    config: Config, schema: Schema, input_shape: tuple[int, ...] | None = None
) -> tf.keras.Model:
    """A built model whose weights come from `config.warm_start`, or else from `config.seed`."""
    model = new_model(config, schema, input_shape)
    if config.warm_start:
        weights = exported.read_weights(config.warm_start).get("weights", [])
        check_shapes(weights, model.weights, config.warm_start)
        model.set_weights(weights)
    return model


def new_model(
    config: Config, schema: Schema, input_shape: tuple[int, ...] | None = None
) -> tf.keras.Model:
    shape, outputs = input_shape or schema.input_shape, schema.task.num_outputs
    if isinstance(config.model, str) and config.model in BUILDERS:
        with _seeded(config.seed):
            return BUILDERS[config.model](shape, outputs, config)

    function = references.load(config.model, "--model")
    try:
        with _seeded(config.seed):
            model = function(shape, outputs)
            is_model = isinstance(model, tf.keras.Model)
            logits = model(tf.zeros([2, *shape]), training=False) if is_model else None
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
    if schema.task.classes and hasattr(logits, "_keras_logits"):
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
