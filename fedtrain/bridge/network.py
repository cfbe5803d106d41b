"""A Keras model as a pure, seeded function of its weights, safe on many threads and in TFF."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from fedtrain.bridge import Arrays, Weights, graphs, tf
from fedtrain.bridge.randomness import RandomKey, keyed_randomness
from fedtrain.bridge.rebinding import call_on
from fedtrain.errors import UserError

log = logging.getLogger(__name__)

# A variable with this name is new each time the operation runs, and is freed with its handle.
_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
_STATEFUL_RANDOM = re.compile("Random|TruncatedNormal|Multinomial|RngReadAndSkip")

_Result = TypeVar("_Result")


class TrainingPass(NamedTuple):
    """The result of one forward and backward pass.

    Attributes:
      losses: each example's loss.
      gradients: the gradients of the trainable weights.
      statistics: the other weights after the pass, such as BatchNorm's moving averages.
    """

    losses: tf.Tensor
    gradients: Weights
    statistics: Weights


class Network:
    """The model's floating-point weights are one tuple, the trainable ones first.

    The methods that take `weights` are to be traced within `pure`.
    """

    def __init__(self, model: tf.keras.Model, seed: int) -> None:
        self.model = model
        self._seed = seed
        if any(weight.dtype != tf.float32 for weight in model.trainable_weights):
            raise UserError("--model must have float32 weights.")
        self.num_trainable = len(model.trainable_weights)
        others = [weight for weight in model.non_trainable_weights if weight.dtype == tf.float32]
        self.variables = (*model.trainable_weights, *others)

    def get_weights(self) -> Arrays:
        return tuple(np.asarray(variable.numpy()) for variable in self.variables)

    def set_weights(self, weights: Weights) -> None:
        for variable, value in zip(self.variables, weights, strict=True):
            variable.assign(value, read_value=False)

    def outputs(self, weights: Weights, x: tf.Tensor) -> tf.Tensor:
        """Calls the model as in prediction: without dropout, and with BatchNorm's moving
        averages.
        """
        self.set_weights(weights)
        return self.model(x, training=False)

    def training_pass(
        self,
        weights: Weights,
        x: tf.Tensor,
        key: RandomKey,
        loss: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]],
        penalty: Callable[[tf.Tensor, Weights], tf.Tensor] | None = None,
        stand_ins: Mapping[int, tf.Tensor] | None = None,
    ) -> TrainingPass:
        """The gradient of the loss, of the model's regularisers and of `penalty`.

        Args:
          weights: all of them.
          x: a batch.
          key: seeds the random layers.
          loss: from the outputs to each example's loss, and the objective's gradient by the
            outputs.
          penalty: from the outputs and the trainable weights to a scalar.
          stand_ins: by a weight's index, a tensor that the caller has made the model use instead.
            The gradient at that index is then the tensor's.
        """
        stand_ins = stand_ins or {}
        for index, (variable, value) in enumerate(zip(self.variables, weights, strict=True)):
            if index not in stand_ins:
                variable.assign(value, read_value=False)
        trainable = self.variables[: self.num_trainable]
        sources = [stand_ins.get(index, variable) for index, variable in enumerate(trainable)]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            with keyed_randomness(self.model, self._seed, key):
                outputs = self.model(x, training=True)
            penalties = list(self.model.losses)
            if penalty:
                penalties.append(penalty(outputs, tuple(v.read_value() for v in trainable)))
        losses, output_gradients = loss(outputs)
        gradients = tape.gradient(
            [outputs, *penalties], sources, [output_gradients, *map(tf.ones_like, penalties)]
        )
        statistics = tuple(v.read_value() for v in self.variables[self.num_trainable :])
        return TrainingPass(losses, _dense(gradients, sources), statistics)

    def training_outputs(self, weights: Weights, x: tf.Tensor, key: RandomKey) -> tf.Tensor:
        """A further pass within `training_pass`, under other weights, that changes no variable."""
        before = tuple(variable.read_value() for variable in self.variables)
        trainable = self.variables[: self.num_trainable]
        self.set_weights(weights)
        with (
            tf.GradientTape(persistent=True) as tape,
            keyed_randomness(self.model, self._seed, key),
        ):
            outputs = self.model(x, training=True)
        self.set_weights(before)

        # No gradient flows through an assignment, so this leads it on to the given weights.
        @tf.custom_gradient
        def of_weights(*_: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], Weights]]:
            return tf.stop_gradient(outputs), lambda upstream: _dense(
                tape.gradient(outputs, trainable, upstream), trainable
            )

        return of_weights(*weights[: self.num_trainable])

    def changing_statistics(self, x: tf.Tensor) -> set[int]:
        """The indices of the weights that a training pass on `x` assigns to, unlike frozen ones."""
        if len(self.variables) == self.num_trainable:
            return set()
        before = self.get_weights()
        self.model(x, training=True)
        after = self.get_weights()
        self.set_weights(before)
        return {i for i, (old, new) in enumerate(zip(before, after)) if (old != new).any()}

    def constrained(self, weights: Weights) -> Weights:
        """Applies the variables' Keras constraints to the leading weights that are given."""
        pairs = enumerate(zip(self.variables, weights, strict=False))
        return tuple(
            variable.constraint(w) if variable.constraint and index < self.num_trainable else w
            for index, (variable, w) in pairs
        )

    def pure(self, function: Callable[..., _Result], *specs: object) -> Callable[..., _Result]:
        """Traces `function` once. The result runs it on variables that last for one call.

        So one trace serves every thread, TFF and remote workers, and the model's own variables are
        never touched.
        """
        concrete = graphs.trace(function, *specs)
        _warn_of_stateful_randomness(concrete)
        assigned_before_use = {variable.ref() for variable in self.variables}
        others = [v for v in concrete.variables if v.ref() not in assigned_before_use]
        variables = [*self.variables, *others]
        values = [None] * len(self.variables) + [variable.numpy() for variable in others]

        def call(*arguments: object) -> _Result:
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


def _dense(gradients: Sequence[tf.Tensor | None], sources: Sequence[tf.Tensor]) -> Weights:
    """An embedding's gradient comes as slices, and that of an unused weight as None."""
    return tuple(
        tf.zeros(s.shape) if g is None else tf.ensure_shape(tf.convert_to_tensor(g), s.shape)
        for s, g in zip(sources, gradients, strict=True)
    )


def _warn_of_stateful_randomness(concrete: graphs.ConcreteFunction) -> None:
    if found := sorted(filter(_STATEFUL_RANDOM.match, graphs.operation_types(concrete))):
        log.warning(
            "The model or the algorithm draws random numbers that follow no seed (%s), so runs "
            "will not repeat exactly; use Keras' random layers, or tf.random.stateless_*.",
            ", ".join(found),
        )
