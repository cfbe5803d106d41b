"""Builds the Keras model that `--model` names, and checks that it fits the data."""

from __future__ import annotations

import contextlib
import dataclasses
import random
import re
from collections.abc import Callable, Iterator

import numpy as np

from fedtrain.bridge import keras_settings, layers, tf
from fedtrain.bridge.installed import keras
from fedtrain.config.scopes import MODEL_OF_TASK, MODELS
from fedtrain.data.schema import Schema
from fedtrain.errors import UserError, first_line
from fedtrain.models import encoder_decoders, inspection, own_scale, sequences
from fedtrain.models.builtin import BUILDERS, LayerSettings
from fedtrain.models.named_inputs import OnPackedRows
from fedtrain.runs import keras_compatibility
from fedtrain.runs.checkpoints import check_shapes
from fedtrain.serving import exported, warm_start
from fedtrain.system import memory, references


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    model: str | Callable[..., object]
    warm_start: str | None
    seed: int
    layers: LayerSettings

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.model, str) and self.model in MODELS


def build_model(
    settings: ModelSettings, schema: Schema, input_shape: tuple[int, ...] | None = None
) -> tf.keras.Model:
    """Builds the model, with weights from --warm_start or else from --seed.

    A warm start to other classes keeps the body and has a new head.
    """
    model = new_model(settings, schema, input_shape)
    if settings.warm_start:
        weights = exported.read_weights(settings.warm_start).get("weights", [])
        variables = layers.variables(model)
        _check_keras_compatibility(settings.warm_start, settings, schema, input_shape)
        needs_new_head = warm_start.needs_new_head(settings.warm_start, schema)
        if needs_new_head and len(weights) == len(variables):
            head = head_layers(model, settings, schema, input_shape)
            fresh = {id(variable) for layer in head for variable in layers.variables(layer)}
            weights = [v.numpy() if id(v) in fresh else w for v, w in zip(variables, weights)]
        check_shapes(weights, variables, settings.warm_start)
        layers.set_weights(model, weights)
    return model


def _check_keras_compatibility(
    run_dir: str, settings: ModelSettings, schema: Schema, input_shape: tuple[int, ...] | None
) -> None:
    stored = exported.read_notes(run_dir).probe
    if stored and not settings.is_built_in and stored["keras"] != keras.NAME:
        model = new_model(settings, exported.read_schema(exported.find(run_dir)), input_shape)
        keras_compatibility.check(
            stored, inspection.reference_outputs(model, input_shape or schema.input_shape), run_dir
        )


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
        wider = new_model(settings, schema, input_shape, extra_outputs=1)
    except UserError:
        return leaves(model)[-1:]
    head = [ours for ours, its in zip(leaves(model), leaves(wider)) if shapes(ours) != shapes(its)]
    return head or leaves(model)[-1:]


@keras_settings.standard()
def new_model(
    settings: ModelSettings,
    schema: Schema,
    input_shape: tuple[int, ...] | None = None,
    extra_outputs: int = 0,
) -> tf.keras.Model:
    """Builds the model with fresh weights, and checks a user's model for the right outputs.

    Args:
      settings: the options of the model.
      schema: gives the shapes of the input and the outputs.
      input_shape: replaces the schema's, where Estimator's feature columns change it.
      extra_outputs: how many more outputs to ask for than the task has.
    """
    model = _as_given(settings, schema, input_shape, extra_outputs)
    is_relative = schema.window and schema.window.is_relative
    return own_scale.wrapped(model, schema) if is_relative and not extra_outputs else model


def _as_given(
    settings: ModelSettings, schema: Schema, input_shape: tuple[int, ...] | None, extra_outputs: int
) -> tf.keras.Model:
    shape, outputs = input_shape or schema.input_shape, schema.task.num_outputs + extra_outputs
    if settings.is_built_in:
        _check_built_in(str(settings.model), schema)
        with _seeded(settings.seed), _within_memory("lower --hidden_units"):
            if settings.model in BUILDERS:
                model = BUILDERS[str(settings.model)](shape, outputs, settings.layers)
            elif settings.model == "unet":
                model = encoder_decoders.unet(
                    shape, schema.task.output_shape[:-1], outputs, settings.layers
                )
            elif settings.model == "autoencoder":
                model = encoder_decoders.autoencoder(shape, outputs, settings.layers)
            else:
                model = sequences.build(str(settings.model), schema, outputs, settings.layers)
            return sequences.starting_from_the_last_value(model, schema) if schema.window else model

    function = references.load(settings.model, "--model")
    if isinstance(function, tf.keras.layers.Layer):
        raise UserError(
            "--model is a Keras model that is built already, but fedtrain builds its own copies "
            "from --seed. Give a function (input_shape, num_outputs) that builds it, and that "
            "loads any trained weights."
        )
    given = {each.name: each.shape for each in schema.inputs} or shape
    try:
        with _seeded(settings.seed), _within_memory("use a smaller --model"):
            model = function(given, outputs)
            if not isinstance(model, tf.keras.Model):
                raise UserError(
                    f"--model must return a tf.keras.Model, not {type(model).__name__}."
                )
            inspection.check_inputs(model, has_names=bool(schema.inputs))
            inspection.refuse_unsupported(model)
            model = OnPackedRows(model, schema.inputs) if schema.inputs else model
            keras.repair(layers.all_layers(model))
            logits = model(tf.zeros([2, *shape]), training=False)
            inspection.refuse_unsupported(model)  # Some layers are made only by the first call.
    except UserError as error:
        raise UserError(_gist(error)) from None
    except Exception as error:
        raise UserError(
            f"--model failed for input shape {given} and {outputs} outputs with "
            f"{type(error).__name__}: {cause_of(error)}{inspection.shape_hint(shape)}"
        ) from error
    wanted = (*schema.task.output_shape[:-1], outputs)
    if not tf.is_tensor(logits) or logits.shape != (2, *wanted):
        found = tuple(logits.shape[1:]) if tf.is_tensor(logits) else "several tensors"
        hint = inspection.task_hint(found, shape, wanted) or inspection.shape_hint(shape)
        raise UserError(
            f"--model must give {' by '.join(map(str, wanted))} outputs per example, not {found}."
            f"{hint}"
        )
    if not model.trainable_weights:
        raise UserError("--model has no trainable weights; unfreeze a layer.")
    return model


def _check_built_in(name: str, schema: Schema) -> None:
    own = MODEL_OF_TASK.get(schema.task.name)
    if name != own and (own or name in MODEL_OF_TASK.values()):
        remedy = f"use --model={own} or your own" if own else "choose another"
        raise UserError(f"--model={name} is not made for --task={schema.task.name}; {remedy}.")
    if schema.inputs and name not in ("linear", "mlp", "wide_deep"):
        raise UserError(
            f"--model={name} takes one input, but the data has several. linear, mlp and wide_deep "
            "take them end to end, and a model of your own takes them apart."
        )


def cause_of(error: Exception) -> str:
    """The gist of an error from a call of a model, with the layer that Keras blames."""
    blamed = re.findall(r"Exception encountered when calling (.*?)\.?\n", str(error))
    gist = _gist(error).rstrip(".")
    return f"in {blamed[-1]}: {gist}." if blamed else f"{gist}."


def _gist(error: Exception) -> str:
    """Extracts the reason from a Keras error, without the layer's name and terminal colours."""
    reason = re.split(r"Exception encountered when calling .*\n", str(error))[-1]
    reason = re.sub(r"(?s)in user code:.*?\n\n    (?=\w+Error)|\x1b\[\d+m", "", reason)
    return first_line(Exception(reason)) if reason.strip() else type(error).__name__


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
    """Seeds Keras, and afterwards restores the Python and NumPy generators that it seeds too."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    tf.keras.utils.set_random_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
