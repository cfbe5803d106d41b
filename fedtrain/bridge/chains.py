"""Proves that a Keras model is a chain of dense layers, from the graph of its training pass.

The graph shows all that the model does, however it was put together. A list of its layers would not
show what a `call` of its own does between them.
"""

from __future__ import annotations

from typing import NamedTuple

from fedtrain.bridge import graphs, layers, tf
from fedtrain.bridge.network import Network
from fedtrain.bridge.randomness import FixedDraws

_ACTIVATIONS = {"Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid"}


class DenseLayer(NamedTuple):
    """Computes activation(x @ kernel + bias). The weights go by their place in the `Network`."""

    kernel: int
    bias: int | None
    activation: str


def dense_chain(network: Network, input_shape: tuple[int, ...]) -> list[DenseLayer] | None:
    """Returns the model's dense layers from the input on, or None if it does anything else."""
    model, found = network.model, []

    def training_pass(x: tf.Tensor) -> tf.Tensor:
        outputs = layers.call(model, x, True, FixedDraws())
        if not layers.penalties(model):
            found.append(_Walk(network, outputs).back_to(x))
        return outputs

    if network.num_trainable < len(network.variables) or network.has_constraints:
        return None
    graph = graphs.trace(training_pass, tf.TensorSpec([None, *input_shape])).graph
    has_effects = any(
        (op.op_def.is_stateful and op.type != "ReadVariableOp")
        or "_gradient_op_type" in op.node_def.attr
        for op in graph.get_operations()
    )
    chain = found[0] if found and not has_effects else []
    used = sorted(i for layer in chain for i in (layer.kernel, layer.bias) if i is not None)
    return chain if chain and used == list(range(network.num_trainable)) else None


class _Walk:
    """Goes from the model's output towards its input, one operation at a time."""

    def __init__(self, network: Network, outputs: tf.Tensor) -> None:
        captured = {id(outer): inner.name for outer, inner in outputs.graph.captures}
        self._weights = {captured.get(id(v.handle)): i for i, v in enumerate(network.variables)}
        self._tensor = _source(outputs)

    def back_to(self, x: tf.Tensor) -> list[DenseLayer]:
        """Returns the dense layers from `x` to the output, or none if anything else is there."""
        chain: list[DenseLayer] = []
        while self._tensor is not x:
            activation = self._passed(*_ACTIVATIONS)
            addition, product = self._passed("BiasAdd", "AddV2"), self._passed("MatMul")
            if not product or product.get_attr("transpose_a") or product.get_attr("transpose_b"):
                return []
            kernel, bias = self._weight_of(product), addition and self._weight_of(addition)
            # Any other shape of the bias would be broadcast.
            units = product.outputs[0].shape[1:]
            if kernel is None or (addition and (bias is None or not _adds(addition, units))):
                return []
            name = _ACTIVATIONS[activation.type] if activation else "linear"
            chain.insert(0, DenseLayer(kernel, bias, name))
        return chain

    def _passed(self, *types: str) -> tf.Operation | None:
        """Steps over the next operation if it is of one of these types."""
        operation = self._tensor.op
        if operation.type not in types:
            return None
        self._tensor = _source(operation.inputs[0])
        return operation

    def _weight_of(self, operation: tf.Operation) -> int | None:
        read = operation.inputs[1].op
        while read.type == "Identity":
            read = read.inputs[0].op
        return self._weights.get(read.inputs[0].name) if read.type == "ReadVariableOp" else None


def _adds(addition: tf.Operation, units: tf.TensorShape) -> bool:
    return [tensor.shape.as_list() for tensor in addition.inputs] == [[None, *units], [*units]]


def _source(tensor: tf.Tensor) -> tf.Tensor:
    """Goes back past the operations that leave each row's values as they are."""
    while tensor.op.type in ("Identity", "Reshape"):
        sizes = {each.shape[1:].num_elements() for each in (tensor, tensor.op.inputs[0])}
        if len(sizes) > 1 or None in sizes:
            break
        tensor = tensor.op.inputs[0]
    return tensor
