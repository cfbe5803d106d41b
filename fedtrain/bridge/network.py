"""A Keras model as a pure function of its weights, safe to run on many threads and in TFF."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedtrain.bridge import tf
from fedtrain.bridge.randomness import keyed_randomness
from fedtrain.bridge.rebinding import call_on
from fedtrain.errors import UserError

log = logging.getLogger(__name__)

Tensors = tuple[tf.Tensor, ...]

# A variable with this name is new each time the operation runs, and freed with its handle.
_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
_STATEFUL_RANDOM = re.compile("Random|TruncatedNormal|Multinomial|RngReadAndSkip")

# Layers in which no row of a batch affects another, and which XLA compiles well for a CPU.
_ROW_WISE = (
    "InputLayer", "Dense", "Flatten", "Reshape", "Activation", "ReLU", "LeakyReLU", "ELU",
    "Dropout", "Add", "Concatenate", "Rescaling", "Normalization", "Sequential", "Functional",
)  # fmt: skip


class Network:
    """The model's floating-point weights are one tuple, the trainable ones first."""

    def __init__(self, model: tf.keras.Model, seed: int) -> None:
        self.model = model
        self._seed = seed
        if any(weight.dtype != tf.float32 for weight in model.trainable_weights):
            raise UserError("--model must have float32 weights.")
        self.num_trainable = len(model.trainable_weights)
        others = [weight for weight in model.non_trainable_weights if weight.dtype == tf.float32]
        self.variables = (*model.trainable_weights, *others)

    def get_weights(self) -> Tensors:
        return tuple(variable.read_value() for variable in self.variables)

    def set_weights(self, weights: Tensors) -> None:
        for variable, value in zip(self.variables, weights, strict=True):
            variable.assign(value, read_value=False)

    @property
    def layers(self) -> list[tf.keras.layers.Layer]:
        modules = (self.model, *self.model.submodules)
        return [module for module in modules if isinstance(module, tf.keras.layers.Layer)]

    @property
    def tolerates_padding(self) -> bool:
        """Whether rows added to a batch, and masked in the loss, leave the gradient unchanged."""
        return all(
            type(layer).__name__ in _ROW_WISE
            and type(layer).__module__.startswith("keras.")
            and layer.activity_regularizer is None
            and getattr(getattr(layer, "activation", tf.keras.activations.relu), "__module__", "")
            .startswith(("keras.", "tensorflow."))
            for layer in self.layers
        )  # fmt: skip

    def first_dense(self, input_shape: tuple[int, ...]) -> tuple[Any, int] | None:
        """The largest plain Dense layer that gets just the flat input, and its kernel's place.

        Found by running the model, so it does not matter how that was put together.
        """
        x = 1000 * np.random.default_rng(0).normal(size=(2, *input_shape)).astype(np.float32)
        dense = [layer for layer in self.layers if type(layer) is tf.keras.layers.Dense]
        seen: dict[int, list[bool]] = {id(layer): [] for layer in dense}

        def watch(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
            seen[id(layer)].append(np.array_equal(inputs, x.reshape(2, -1)))
            return type(layer).call(layer, inputs)

        with contextlib.ExitStack() as stack:
            for layer in dense:
                stack.enter_context(_calling(layer, functools.partial(watch, layer)))
            self.model(x, training=True)
        places = {id(v): place for place, v in enumerate(self.variables[: self.num_trainable])}
        kernels = [id(layer.kernel) for layer in dense if seen[id(layer)]]
        found = [
            (layer, places[id(layer.kernel)])
            for layer in dense
            if seen[id(layer)] == [True]
            and id(layer.kernel) in places
            and kernels.count(id(layer.kernel)) == 1
            and not (layer.kernel_regularizer or layer.kernel_constraint)
            and layer.compute_dtype == "float32"
        ]
        return max(found, key=lambda pair: pair[0].kernel.shape.num_elements()) if found else None

    def gradients(
        self,
        weights: Tensors,
        x: tf.Tensor,
        loss: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]],
        key: tuple[tf.Tensor, tf.Tensor, tf.Tensor],
        shortcut: tuple[Any, int, Any] | None = None,
    ) -> tuple[tf.Tensor, Tensors, Tensors]:
        """One training pass, to be traced within `pure`.

        Args:
          weights: all of them.
          x: a batch.
          loss: from the logits to the figure to report and the objective's derivative by them.
          key: (round, client, step), for the random layers.
          shortcut: what `first_dense` found, and what multiplies by its kernel instead of Keras.
            That weight and its gradient are in the shortcut's own form.

        Returns:
          The figure, the trainable weights' gradients, and the other weights after the pass.
        """
        layer: Any
        layer, place, way = shortcut or (None, -1, None)
        for index, (variable, value) in enumerate(zip(self.variables, weights, strict=True)):
            if index != place:
                variable.assign(value, read_value=False)
        sources = list(self.variables[: self.num_trainable])
        if way:
            rows = tf.reshape(x, [x.shape[0], -1])
            sources[place] = product = way.product(weights[place], rows)

        def from_product(inputs: tf.Tensor) -> tf.Tensor:
            return layer.activation(product + layer.bias if layer.use_bias else product)

        with (
            tf.GradientTape() as tape,
            keyed_randomness(self.model, self._seed, key),
            _calling(layer, from_product) if way else contextlib.nullcontext(),
        ):
            tape.watch(sources)
            logits = self.model(x, training=True)
            penalties = list(self.model.losses)
        figure, slope = loss(logits)
        gradients = tape.gradient(
            [logits, *penalties], sources, [slope, *map(tf.ones_like, penalties)]
        )
        dense = [
            tf.zeros(s.shape) if g is None else tf.ensure_shape(tf.convert_to_tensor(g), s.shape)
            for s, g in zip(sources, gradients, strict=True)
        ]
        if way:
            dense[place] = way.gradient(rows, dense[place])
        others = self.variables[self.num_trainable :]
        return figure, tuple(dense), tuple(variable.read_value() for variable in others)

    def constrained(self, trainable: Tensors) -> Tensors:
        pairs = zip(self.variables, trainable, strict=False)
        return tuple(v.constraint(w) if v.constraint else w for v, w in pairs)

    def pure(self, function: Callable[..., Any], *specs: Any) -> Callable[..., Any]:
        """Traces `function` once. The result runs it on variables that last for one call.

        So one trace serves every thread, TFF and remote workers, and the model's own variables are
        never touched.
        """
        concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
        _warn_of_stateful_randomness(concrete)
        assigned_before_use = {variable.ref() for variable in self.variables}
        others = [v for v in concrete.variables if v.ref() not in assigned_before_use]
        variables = [*self.variables, *others]
        values = [None] * len(self.variables) + [variable.numpy() for variable in others]

        def call(*arguments: Any) -> Any:
            handles, assignments = [], []
            for variable, value in zip(variables, values, strict=True):
                handle = tf.raw_ops.VarHandleOp(
                    dtype=variable.dtype, shape=variable.shape, shared_name=_ANONYMOUS
                )
                value = tf.zeros(variable.shape) if value is None else value
                assignments.append(tf.raw_ops.AssignVariableOp(resource=handle, value=value))
                handles.append(handle)
            with tf.control_dependencies(assignments):
                return call_on(concrete, arguments, variables, handles)

        return call


@contextlib.contextmanager
def _calling(layer: Any, call: Callable[[tf.Tensor], tf.Tensor]) -> Iterator[None]:
    vars(layer)["call"] = tf.autograph.experimental.do_not_convert(lambda inputs: call(inputs))
    try:
        yield
    finally:
        del vars(layer)["call"]


def _warn_of_stateful_randomness(concrete: Any) -> None:
    graph = concrete.graph.as_graph_def()
    nodes = [
        *graph.node,
        *(node for function in graph.library.function for node in function.node_def),
    ]
    if found := {node.op for node in nodes if _STATEFUL_RANDOM.match(node.op)}:
        log.warning(
            "The model draws random numbers that follow no seed (%s), so runs will not repeat "
            "exactly; use Keras' random layers.",
            ", ".join(sorted(found)),
        )
