"""A Keras model as a pure, seeded function of its weights, safe on many threads and in TFF."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fedtrain.bridge import Arrays, Weights, graphs, hidden_layers, layers, tf, xla
from fedtrain.bridge.installed import keras
from fedtrain.bridge.randomness import Draws, FixedDraws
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
      weights: all weights after the pass. BatchNorm moves its averages, and SpectralNormalization
        rescales even a trainable kernel.
      outputs: the model's outputs.
    """

    losses: tf.Tensor
    gradients: Weights
    weights: Weights
    outputs: tf.Tensor = ()


class Network:
    """Calls a Keras model on a tuple of its floating-point weights, the trainable ones first.

    The methods that take `weights` are to be traced within `pure`.
    """

    def __init__(self, model: tf.keras.Model) -> None:
        self.model = model
        for weight in (each for each in model.trainable_weights if each.dtype != tf.float32):
            owner = layers.described(layers.owner(model, keras.variable_of(weight)))
            raise UserError(f"--model must have float32 weights, unlike its {owner}.")
        self.num_trainable = len(model.trainable_weights)
        self._weights = [w for w in keras.trainable_first(model) if w.dtype == tf.float32]
        self.variables = tuple(map(keras.variable_of, self._weights))
        self._hidden: dict[str, hidden_layers.HiddenLayer] = {}

    @property
    def has_constraints(self) -> bool:
        return any(weight.constraint for weight in self._weights)

    def get_weights(self) -> Arrays:
        return tuple(np.asarray(variable.numpy()) for variable in self.variables)

    def set_weights(self, weights: Weights) -> None:
        for variable, value in zip(self.variables, weights, strict=True):
            variable.assign(value, read_value=False)

    def start_from(self, weights: Arrays) -> None:
        """Sets the weights, also in the layers that keep a copy of theirs."""
        self.set_weights(weights)
        layers.set_weights(self.model, layers.get_weights(self.model))

    @contextlib.contextmanager
    def _holding(self, weights: Weights) -> Iterator[Callable[[], Weights]]:
        with keras.holding(self._weights, weights) as current, keras.within_loops():
            yield current

    def outputs(self, weights: Weights, x: tf.Tensor) -> tf.Tensor:
        """Returns the outputs for prediction: no dropout, and BatchNorm's moving averages."""
        with self._holding(weights):
            return layers.call(self.model, x, False, FixedDraws())

    def training_pass(
        self,
        weights: Weights,
        x: tf.Tensor,
        draws: Draws,
        loss: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]],
        penalty: Callable[[tf.Tensor, Weights], tf.Tensor] | None = None,
        training: bool = True,
    ) -> TrainingPass:
        """Computes the gradient of the loss, of the model's regularisers and of `penalty`.

        Args:
          weights: all the model's weights.
          x: a batch of inputs.
          draws: the source of the random layers' numbers.
          loss: maps the outputs to each example's loss, and the gradient with respect to them.
          penalty: maps the outputs and the trainable weights to a scalar.
          training: false turns dropout off, and has BatchNorm use its moving averages.
        """
        with self._holding(weights) as current, tf.GradientTape() as tape:
            tape.watch(current()[: self.num_trainable])
            outputs = layers.call(self.model, x, training, draws)
            penalties, sources = layers.penalties(self.model), current()[: self.num_trainable]
            if penalty:
                penalties.append(penalty(outputs, tuple(map(tf.convert_to_tensor, sources))))
        losses, output_gradients = loss(outputs)
        gradients = tape.gradient(
            [outputs, *penalties], sources, [output_gradients, *map(tf.ones_like, penalties)]
        )
        after = tuple(map(tf.convert_to_tensor, current()))
        return TrainingPass(losses, dense_gradients(gradients, sources), after, outputs)

    def hidden_layer(self, name: str, input_shape: tuple[int, ...]) -> hidden_layers.HiddenLayer:
        """Finds a layer by its name. This may be called while a graph is being traced."""
        if name not in self._hidden:
            # The search runs eagerly with a tape, which `tf.init_scope` would stop. Another thread
            # knows nothing of the graph.
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                search = thread.submit(hidden_layers.find, self.model, name, input_shape)
            self._hidden[name] = search.result()
        return self._hidden[name]

    @contextlib.contextmanager
    def keeping_variables(self) -> Iterator[None]:
        """Lets a further pass run in the middle of another, whose variables it must not change."""
        assigned = self.variables if keras.ASSIGNS_VARIABLES else ()
        before = [variable.read_value() for variable in assigned]
        yield
        for variable, value in zip(assigned, before, strict=True):
            variable.assign(value, read_value=False)

    def training_outputs(
        self,
        weights: Weights,
        x: tf.Tensor,
        draws: Draws,
        hidden: hidden_layers.HiddenLayer | None = None,
    ) -> tf.Tensor:
        """Returns the outputs of the model or of a layer in training, and changes no variable."""

        def call() -> tf.Tensor:
            if hidden:
                return hidden.outputs(self.model, x, draws)
            return layers.call(self.model, x, True, draws)

        if not keras.ASSIGNS_VARIABLES:
            with self._holding(weights):
                return call()
        trainable = self.variables[: self.num_trainable]
        with (
            self.keeping_variables(),
            self._holding(weights),
            tf.GradientTape(persistent=True) as tape,
        ):
            outputs = call()

        # No gradient flows through an assignment, so this routes it to the given weights.
        @tf.custom_gradient
        def of_weights(*_: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], Weights]]:
            return tf.stop_gradient(outputs), lambda upstream: dense_gradients(
                tape.gradient(outputs, trainable, upstream), trainable
            )

        return of_weights(*weights[: self.num_trainable])

    def changing_statistics(self, x: tf.Tensor) -> set[int]:
        """Returns the indices of the weights that a training pass on `x` itself changes."""
        if len(self.variables) == self.num_trainable:
            return set()
        changing = set(map(id, layers.changed_in_a_pass(self.model, x)))
        return {index for index, variable in enumerate(self.variables) if id(variable) in changing}

    def constrained(self, weights: Weights) -> Weights:
        """Applies the variables' Keras constraints to the leading weights that are given."""
        pairs = enumerate(zip(self._weights, weights, strict=False))
        return tuple(
            own.constraint(w) if own.constraint and index < self.num_trainable else w
            for index, (own, w) in pairs
        )

    def compiled(self, function: Callable[..., _Result]) -> Callable[..., _Result]:
        """Compiles a function that calls this network with XLA."""

        def overwriting_variables(*arguments: object) -> _Result:
            result = function(*arguments)
            # XLA would copy the weights on every step to keep the variables current. Overwriting
            # them here prevents that.
            if keras.ASSIGNS_VARIABLES:
                self.set_weights(tuple(tf.zeros(variable.shape) for variable in self.variables))
            return result

        return xla.compiled(overwriting_variables)

    def pure(self, function: Callable[..., _Result], *specs: object) -> Callable[..., _Result]:
        """Traces `function` once, for `on_temporary_variables`."""
        concrete = graphs.trace(function, *specs)
        _warn_of_stateful_randomness(concrete)
        return self.on_temporary_variables(concrete)

    def on_temporary_variables(self, concrete: graphs.ConcreteFunction) -> Callable[..., Any]:
        """Returns a function that runs `concrete` on variables that last for one call.

        So one trace serves every thread, TFF and remote workers, and the model's own variables are
        never touched.
        """
        assigned = self.variables if keras.ASSIGNS_VARIABLES else ()
        others = [v for v in concrete.variables if not any(v is own for own in assigned)]
        variables = [*assigned, *others]
        values = [None] * len(assigned) + [variable.numpy() for variable in others]

        def call(*arguments: object) -> object:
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


def dense_gradients(gradients: Sequence[tf.Tensor | None], sources: Sequence[tf.Tensor]) -> Weights:
    """Converts gradients to dense tensors: an embedding's are slices, an unused weight's None."""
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
