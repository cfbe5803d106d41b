"""What every backend checks of a user's model before it trains."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fedtrain.bridge import layers, tf
from fedtrain.bridge.installed import keras
from fedtrain.bridge.network import Network
from fedtrain.data.dataset import Dataset
from fedtrain.data.schema import Schema
from fedtrain.errors import UserError
from fedtrain.models import ModelSettings, agreement, cause_of, inspection, mixing, named_inputs
from fedtrain.runs.keras_compatibility import ReferenceOutputs
from fedtrain.tasks.losses import Loss

_RANDOM_INPUTS = 8


class ModelChecks(NamedTuple):
    """The results of checking a model.

    Attributes:
      problems: a message for each way in which the model would run, but train wrongly.
    """

    reference_outputs: ReferenceOutputs
    problems: tuple[str, ...] = ()


def of_no_users_model() -> ModelChecks:
    """Returns the results for a built-in model, which the tests compare with plain Keras."""
    return ModelChecks(ReferenceOutputs(keras=keras.NAME, outputs=None))


def check_model(
    model: tf.keras.Model,
    settings: ModelSettings,
    data: Dataset,
    loss: Loss,
    is_federated: bool = False,
    input_shape: tuple[int, ...] | None = None,
) -> ModelChecks:
    """Checks a user's model on a few training rows. A built-in model needs no checks.

    Args:
      model: the built model.
      settings: the options that it was built from.
      data: the run's data.
      loss: the loss that it will be trained on.
      is_federated: whether clients will average its weights.
      input_shape: the model's input shape, if Estimator's feature columns may have changed it.
    """
    if settings.is_built_in:
        return of_no_users_model()
    schema = data.schema
    # Under privacy per row, no real row may decide whether a client takes part.
    x, y = mixing.made_up_batch(schema) if schema.is_noisy else data.trial_batch()
    shape = input_shape or schema.input_shape
    if shape != schema.input_shape:  # Only Estimator's own graph can make such inputs of the rows.
        x = np.random.default_rng(0).random((len(y), *shape), np.float32)
    return _checked(model, schema, x, _problems_in_training(model, x, y, loss, is_federated))


def check_without_rows(
    model: tf.keras.Model, settings: ModelSettings, schema: Schema
) -> ModelChecks:
    """Makes the checks that need no labels, for a coordinator. Each site makes the others."""
    if settings.is_built_in:
        return of_no_users_model()
    x = np.random.default_rng(0).random((_RANDOM_INPUTS, *schema.input_shape), np.float32)
    return _checked(model, schema, x, ())


def _checked(
    model: tf.keras.Model, schema: Schema, x: np.ndarray, more: Iterable[str]
) -> ModelChecks:
    shape = x.shape[1:]
    found = [
        *inspection.unused_parts(named_inputs.users_model(model)),
        *inspection.wrong_axes(model, shape),
    ]
    found += named_inputs.bytes_taken_for_tokens(model, schema.inputs)
    if schema.dtype == "uint8" and schema.scales_bytes:
        found += inspection.second_scalings(model, tf.ones([2, *shape]))
    if any(each.dtype == "uint8" for each in schema.inputs):
        row = [np.full(each.size, each.dtype == "uint8") for each in schema.inputs]
        found += inspection.second_scalings(model, tf.cast([np.concatenate(row)] * 2, tf.float32))
    try:
        problems = (*found, *_problems_of_outputs(model, schema, x), *more)
        return ModelChecks(inspection.reference_outputs(model, shape), problems)
    except (UserError, MemoryError, tf.errors.ResourceExhaustedError):
        raise
    except Exception as error:
        raise UserError(f"--model cannot be trained in a graph: {cause_of(error)}") from error


def _problems_of_outputs(model: tf.keras.Model, schema: Schema, x: np.ndarray) -> Iterator[str]:
    if schema.task.gives_logits and inspection.gives_probabilities(model, x):
        yield "--model must give logits; remove the last layer's softmax or sigmoid."
    if schema.task.continues_text and inspection.looks_ahead(model, schema):
        yield (
            "The outputs of --model depend on later tokens, which are its labels; use one-way "
            'layers, padding="causal" and use_causal_mask=True.'
        )


def _problems_in_training(
    model: tf.keras.Model, x: np.ndarray, y: np.ndarray, loss: Loss, is_federated: bool
) -> Iterator[str]:
    if layer := agreement.layer_at_odds(Network(model), x, y, loss):
        yield (
            "On a batch of your data, --model gives another loss or gradient in a graph than under "
            f"a plain GradientTape, because of the {layers.described(layer)}. Python and NumPy run "
            "only once in a graph, so use TensorFlow's operations, and keep state in weights."
        )
    if is_federated and any(variable.dtype != tf.float32 for variable in layers.variables(model)):
        for variable in layers.changed_in_a_pass(model, tf.constant(x)):
            if variable.dtype != tf.float32:
                yield (
                    f"The {layers.described(layers.owner(model, variable))} of --model changes a "
                    f"weight of type {variable.dtype.name}, but clients keep and average only "
                    "float32 weights; make it one."
                )
