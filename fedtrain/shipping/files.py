"""Writes a model in each format, opens the file as its users would, and checks it."""

from __future__ import annotations

import contextlib
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from fedtrain import models
from fedtrain.bridge import converting, layers, tf
from fedtrain.data.named_inputs import as_the_model_takes
from fedtrain.data.schema import ARRAY_KEY
from fedtrain.errors import RunError, UserError
from fedtrain.serving.predictor import ExportedModel
from fedtrain.shipping import checks, onnx_graph
from fedtrain.system.quiet import import_onnxruntime


@contextlib.contextmanager
def _converting(name: str, model: tf.keras.Model) -> Iterator[None]:
    try:
        with warnings.catch_warnings(), converting.quietly():
            warnings.simplefilter("ignore")
            yield
    except (UserError, RunError, MemoryError):
        raise
    except Exception as error:
        cause = _layer_at_fault(model, str(error)) or models.cause_of(error)
        raise RunError(
            f"This model cannot be written as {name}: {cause} Use its SavedModel."
        ) from error


def _layer_at_fault(model: tf.keras.Model, message: str) -> str | None:
    """Names the layer whose operation, such as model/dense/MatMul, a converter's message cites."""
    for layer in reversed(layers.all_layers(model)[1:]):
        if found := re.search(rf"\b{re.escape(layer.name)}(_\d+)?/(\w+/)*([A-Za-z0-9]+)", message):
            return f"the operation {found[3]} of its {layers.described(layer)} cannot be converted."
    return None


def _is_lambda(function: object) -> bool:
    return getattr(function, "__name__", "") == "<lambda>"


def _write_keras(saved: ExportedModel, model: tf.keras.Model, path: Path) -> None:
    for layer in layers.all_layers(model):
        if isinstance(layer, tf.keras.layers.Lambda) and _is_lambda(layer.function):
            raise UserError(
                "Keras refuses to load a Python lambda from a file, and the model has one in its "
                f"{layers.described(layer)}. Make that a subclass of Layer, or use the SavedModel."
            )
    own = {kind.__name__: kind for kind in layers.users_classes(model)}
    with _converting("a .keras file", model):
        model.save(path)
        opened = tf.keras.models.load_model(path, custom_objects=own)
        checks.check_keras_model(saved, opened, "The .keras file")


def _write_tflite(saved: ExportedModel, model: tf.keras.Model, path: Path) -> None:
    schema, reference = saved.schema, checks.Reference.of(saved)
    # TFLite's own operations can run a recurrent layer only on a batch of a fixed size.
    is_recurrent = any(isinstance(each, tf.keras.layers.RNN) for each in layers.all_layers(model))
    encoded = as_the_model_takes(schema.inputs, tf.constant(reference.encoded))
    names = schema.input_names if schema.inputs else {ARRAY_KEY: ARRAY_KEY}
    given = {key: encoded[name] if schema.inputs else encoded for key, name in names.items()}
    rows = 1 if is_recurrent else None
    specs = [tf.TensorSpec([rows, *x.shape[1:]], name=key) for key, x in given.items()]

    def outputs_of(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        x = dict(zip(names.values(), tensors, strict=True)) if schema.inputs else tensors[0]
        return checks.outputs_of(schema, model, x)

    with _converting("TFLite", model), tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(tf.Module(), folder, converting.frozen(outputs_of, *specs))
        path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(folder).convert())
        run, count = tf.lite.Interpreter(str(path)).get_signature_runner(), len(reference.encoded)
        batches = np.split(np.arange(count), count if is_recurrent else 2)
        parts = [run(**{key: x.numpy()[batch] for key, x in given.items()}) for batch in batches]
    reference.check(
        {name: np.concatenate([p[name] for p in parts]) for name in parts[0]}, "The TFLite file"
    )


def _write_onnx(saved: ExportedModel, model: tf.keras.Model, path: Path) -> None:
    onnxruntime = import_onnxruntime()  # This must come before tf2onnx can import it.
    reference = checks.Reference.of(saved)
    with _converting("ONNX", model):
        path.write_bytes(onnx_graph.serialised(saved.schema, model))
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        found = session.run(list(reference.expected), reference.given)
    reference.check(dict(zip(reference.expected, found, strict=True)), "The ONNX file")


WRITERS: dict[str, Callable[[ExportedModel, tf.keras.Model, Path], None]] = {
    "keras": _write_keras,
    "onnx": _write_onnx,
    "tflite": _write_tflite,
}
