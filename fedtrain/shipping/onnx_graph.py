"""A model as ONNX, from the SavedModel's inputs to its outputs.

tf2onnx converts the export's own encoding of numbers, and the model. It cannot convert the regular
expressions that normalise texts, so ONNX's LabelEncoder turns texts into numbers before that graph,
and the predicted class into a text after it.
"""

from __future__ import annotations

import importlib.util
import unicodedata
from typing import TYPE_CHECKING

import numpy as np

from fedtrain.bridge import tf
from fedtrain.bridge.installed import keras
from fedtrain.data.schema import ARRAY_KEY, Column, Schema
from fedtrain.data.tables import cells, encoding
from fedtrain.errors import UserError
from fedtrain.serving import inputs
from fedtrain.shipping.checks import outputs_of

if TYPE_CHECKING:
    import onnx
    from tf2onnx.graph import Graph, Node

_OPSET, _ML_OPSET, _ML = 17, 2, "ai.onnx.ml"
_UNSUPPORTED = {
    "date": "reads dates",
    "hashed": "hashes its many categories",
    "text": "hashes words",
    "tokens": "cuts text into tokens",
}


def refuse_early(schema: Schema) -> None:
    for column in schema.columns:
        reason = _UNSUPPORTED.get("date" if column.format.source else column.kind)
        if reason or column.encoder_is_exported:
            raise UserError(
                "ONNX cannot express the encoding of column "
                f"{column.format.source or column.name!r}, which "
                f"{reason or 'runs a text encoder'}. Train without it, or use --format=tflite or "
                "keras with `encode`, or the SavedModel."
            )
    if not all(map(importlib.util.find_spec, ("tf2onnx", "onnxruntime"))):
        raise UserError('--format=onnx needs the extra: pip install "fedtrain[onnx]".')


def serialised(schema: Schema, model: tf.keras.Model) -> bytes:
    from onnx import TensorProto, helper

    specs, columns = inputs.input_specs(schema, tf.float32), {c.key: c for c in schema.columns}
    graph, names, version = _numeric_graph(schema, model, specs)
    if clashing := specs.keys() & {*names, "prediction"}:
        raise UserError(
            f"ONNX cannot have an input and an output named {min(clashing)!r}; rename that column."
        )
    nodes = []
    for (key, spec), value in zip(specs.items(), graph.input, strict=True):
        nodes.append(_input_node(key, value.name, columns.get(key)))
        value.name = key
        if spec.dtype == tf.string:
            value.type.tensor_type.elem_type = TensorProto.STRING
    nodes += graph.node
    outputs = list(graph.output)
    for name, value in zip(names, outputs, strict=True):
        nodes.append(helper.make_node("Identity", [value.name], [name]))
        value.name = name
    if classes := schema.task.predicted_names:
        nodes.append(
            helper.make_node(
                "LabelEncoder", ["class_id"], ["prediction"], domain=_ML,
                keys_int64s=list(range(len(classes))), values_strings=classes,
            )
        )  # fmt: skip
        outputs.append(helper.make_tensor_value_info("prediction", TensorProto.STRING, [None]))
    for value in (*graph.input, *outputs):
        value.type.tensor_type.shape.dim[0].dim_param = "rows"
    whole = helper.make_graph(nodes, "fedtrain", graph.input, outputs, graph.initializer)
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(_ML, _ML_OPSET)]
    return helper.make_model(whole, opset_imports=opsets, ir_version=version).SerializeToString()


def _numeric_graph(
    schema: Schema, model: tf.keras.Model, specs: dict[str, tf.TensorSpec]
) -> tuple[onnx.GraphProto, list[str], int]:
    """Converts the numeric part. Returns its graph, its outputs' names and its IR version."""
    import onnx
    import tf2onnx

    # tf2onnx changes names that it has met before, so the real ones are put on afterwards.
    numeric = [
        tf.TensorSpec(
            spec.shape, tf.float32 if spec.dtype == tf.string else spec.dtype, f"given_{n}"
        )
        for n, spec in enumerate(specs.values())
    ]
    names: list[str] = []

    def numbers_only(*values: tf.Tensor) -> list[tf.Tensor]:
        outputs = outputs_of(schema, model, _encoded(schema, dict(zip(specs, values, strict=True))))
        names[:] = outputs
        return list(outputs.values())

    with keras.within_loops():
        function = tf.function(numbers_only, numeric, autograph=False)
        converted, _ = tf2onnx.convert.from_function(
            function, numeric, _OPSET, custom_op_handlers={"Erfc": (_erfc_by_erf, [])}
        )
    return onnx.compose.add_prefix_graph(converted.graph, "model/"), names, converted.ir_version


def _erfc_by_erf(graph: Graph, node: Node, name: str, arguments: list[str]) -> Node:
    """Rewrites erfc(x), which Keras 3's gelu uses and ONNX lacks, as 1 - erf(x)."""
    one = graph.make_const(f"{name}/one", np.ones((), np.float32))
    erf = graph.make_node("Erf", node.input)
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])
    return node


def _input_node(key: str, inner: str, column: Column | None) -> onnx.NodeProto:
    """Returns the node from the input `key` to the input `inner` of the numeric graph."""
    from onnx.helper import make_node

    if column is None or column.kind in ("number", "embedding"):
        return make_node("Identity", [key], [inner])
    known = _codes_by_text(column)
    return make_node(
        "LabelEncoder", [key], [inner], domain=_ML, default_float=np.nan,
        keys_strings=list(known), values_floats=list(map(float, known.values())),
    )  # fmt: skip


def _codes_by_text(column: Column) -> dict[str, int]:
    """Maps a column's values and their usual variants to numbers, as ONNX cannot normalise text."""
    if column.kind == "boolean":
        truths = dict.fromkeys((*cells.FALSE, "0"), 0) | dict.fromkeys((*cells.TRUE, "1"), 1)
        known = {case: n for t, n in truths.items() for case in (t, t.title(), t.upper())}
    else:
        known = {text: number for number, text in enumerate(column.vocabulary)}
    known = {f"{t}.0": n for t, n in known.items() if t.removeprefix("-").isdecimal()} | known
    known = {unicodedata.normalize("NFD", text): number for text, number in known.items()} | known
    missing = cells.as_compared(column.format.missing_values)
    known = {text: n for text, n in known.items() if text.lower() not in missing}
    return {f"{a}{t}{b}": n for a in (" ", "") for b in (" ", "") for t, n in known.items()}


def _encoded(schema: Schema, given: dict[str, tf.Tensor]) -> tf.Tensor | dict[str, tf.Tensor]:
    """Returns the model's input. A text comes as its code in `_codes_by_text`, or as NaN."""
    if schema.inputs:
        pairs = zip(schema.input_names, schema.inputs, strict=True)
        return {each.name: tf.cast(given[key], tf.float32) * each.scale for key, each in pairs}
    if not schema.is_table:
        return encoding.expand(schema, given[ARRAY_KEY])
    raw, parts = inputs.raw_columns(schema, given), []
    for column in schema.columns:
        values = raw[column.key] if column.key in raw else tf.reshape(given[column.key], [-1])
        if column.kind == "category":  # tf2onnx cannot convert the segment sum in `expand`.
            values = tf.zeros_like(values) if column.is_constant else values
            parts.append(tf.cast(tf.equal(values[:, None], np.arange(column.width)), tf.float32))
        else:
            parts.append(encoding.store_without_vocabulary(column, values))
    x = tf.reshape(tf.concat(parts, axis=1), [-1, *schema.input_shape])
    return encoding.with_last_known_labels(schema, x) if schema.window else x
