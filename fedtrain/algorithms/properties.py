"""Finds what an algorithm sends, keeps and reads, by tracing each of its methods once.

These properties decide what it may be combined with, where it can run, and which fast paths apply.
The tracing also brings a mistake in a method to light before any training.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fedtrain.algorithms import affine
from fedtrain.algorithms.base import Batch, Client, Nest, ReportingClient, Server, SteppingClient
from fedtrain.algorithms.checked import CheckedAlgorithm, FlatReport
from fedtrain.bridge import Arrays, Weights, graphs, tf
from fedtrain.system import mistakes

Specs = tuple[tf.TensorSpec, ...]
Scalars = dict[str, tf.Tensor]

STEP_METHODS = frozenset({"penalty", "gradients", "step_state"})
ROUND_METHODS = frozenset({"start", *STEP_METHODS, "report"})  # A client runs these in a round.
# These are the ways in which a method can read all of a client's rows.
PASSES_OVER_ROWS = frozenset({"client.initial_loss", "client.mean_loss", "client.mean_gradients"})

_CLIENT_SCALARS = (
    "number", "seed", "size", "weight", "round", "step", "steps", "learning_rate", "mu", "momentum",
    "initial_loss",
)  # fmt: skip
_SERVER_SCALARS = ("round", "seed", "loss", "mu", "share")
_INTEGERS = {"number": tf.TensorSpec([], tf.int32), "seed": tf.TensorSpec([2], tf.int64)}


class BatchSpecs(NamedTuple):
    """Describes a batch as an algorithm sees it.

    Attributes:
      hidden: gives the spec of a hidden layer's outputs, from the layer's name.
    """

    x: Nest
    y: tf.TensorSpec
    outputs: tf.TensorSpec
    hidden: Callable[[str], tf.TensorSpec]


@dataclasses.dataclass(frozen=True)
class Properties:
    """What tracing has found out about an algorithm.

    Attributes:
      overridden: the names of the methods that differ from FedAvg's.
      logs: the names of what its reports log or state, in the order in which that is summed.
      used_by: what each traced method reads, such as "client.mean_loss" and "server.share", and
        "batch" for any part of that.
      operations: the types of operations in each traced method.
      is_affine: whether `gradients` is FedAvg's, or a rule of the kind that `affine.py` describes.
    """

    overridden: frozenset[str]
    shared: Specs
    state: Specs
    extra: Specs
    logs: tuple[str, ...]
    reports_weight: bool
    used_by: dict[str, frozenset[str]]
    operations: dict[str, frozenset[str]]
    is_affine: bool

    def used(self, *methods: str) -> frozenset[str]:
        """Returns what these methods read, or without arguments what any method reads."""
        chosen = (self.used_by.get(method, ()) for method in methods or self.used_by)
        return frozenset().union(*chosen)

    @property
    def changes_clients(self) -> bool:
        return bool(self.overridden & ROUND_METHODS)

    @property
    def steps_read_rows(self) -> bool:
        """Whether a step may pass its batch, or all the client's rows, through the model again."""
        return bool(
            self.used(*STEP_METHODS) & {"batch", "client.mean_loss", "client.mean_gradients"}
        )

    @property
    def calls_python(self) -> bool:
        """Whether a method uses tf.numpy_function, which no other process can run."""
        return any("PyFunc" in name for names in self.operations.values() for name in names)


def specs_of(arrays: Sequence[tf.Tensor] | Arrays) -> Specs:
    return tuple(tf.TensorSpec(array.shape, array.dtype) for array in arrays)


def bytes_of(specs: Sequence[tf.TensorSpec | tf.Variable]) -> int:
    return sum(spec.shape.num_elements() * spec.dtype.size for spec in specs)


def find_properties(algorithm: CheckedAlgorithm, weights: Specs, batch: BatchSpecs) -> Properties:
    """Traces an algorithm, with cheap stand-ins for the passes through the model."""
    shared, state = specs_of(algorithm.initial_shared), specs_of(algorithm.initial_state)
    tracer, is_affine = _Tracer(algorithm, batch, (weights, shared, state)), True

    def gradients(client: SteppingClient, g: Weights, w: Weights) -> Weights:
        nonlocal is_affine
        results = algorithm.gradients(g, w, client)
        stepped = client.state if "step_state" in algorithm.overridden else ()
        is_affine = affine.is_affine(results, g, w, (client.step, client.seed, *stepped))
        return results

    def advance(scalars: Scalars, w: Weights, c: Weights, extra: Weights) -> object:
        return algorithm.advance(w, Server(w, c, extra=extra, **scalars))

    tracer.trace_client("start", Client, algorithm.start)
    tracer.trace_client("penalty", SteppingClient, lambda c, w: algorithm.penalty(w, c), weights)
    tracer.trace_client("gradients", SteppingClient, gradients, weights, weights)
    tracer.trace_client(
        "step_state", SteppingClient, lambda c, w: algorithm.step_state(w, c), weights
    )
    tracer.trace_client("personal", Client, algorithm.personal)
    reported = tracer.trace_client(
        "report", ReportingClient, lambda c, u: algorithm.report(u, c), weights
    )
    report = reported.structured_outputs if reported else FlatReport((), ())
    extra = specs_of(report.extra)
    tracer.trace("advance", "server", _SERVER_SCALARS, advance, weights, shared, extra)
    properties = Properties(
        algorithm.overridden,
        shared,
        state,
        extra,
        logs=tuple(report.logs),
        reports_weight=report.weight is not None,
        used_by={method: frozenset(names) for method, names in tracer.used_by.items()},
        operations=tracer.operations,
        is_affine=is_affine,
    )
    return dataclasses.replace(properties, is_affine=is_affine and not properties.steps_read_rows)


class _Tracer:
    def __init__(
        self, algorithm: CheckedAlgorithm, batch: BatchSpecs, of_client: tuple[Specs, Specs, Specs]
    ) -> None:
        """`of_client` describes the global weights, `shared` and a client's `state`."""
        self._algorithm, self._batch, self._of_client = algorithm, batch, of_client
        self.used_by: dict[str, set[str]] = {}
        self.operations: dict[str, frozenset[str]] = {}

    def trace_client(
        self, method: str, kind: type[Client], function: Callable[..., object], *specs: Specs
    ) -> graphs.ConcreteFunction:
        """Traces `function(client, *tensors)` with a client of the given kind."""

        def with_client(scalars: Scalars, held: Nest, rows: Nest, *tensors: Weights) -> object:
            stand_ins = _StandIns(held[0], self.used_by[method])
            fields: dict[str, Nest] = dict(zip(("global_weights", "shared", "state"), held))
            fields["mean_loss"] = stand_ins.loss("client.mean_loss")
            fields["mean_gradients"] = stand_ins.gradients("client.mean_gradients")
            if rows:
                fields["batch"] = stand_ins.batch(self._batch.hidden, *rows)
            result = function(kind(**fields, **scalars), *tensors)
            if any(_is_read(tensor, result) for tensor in tf.nest.flatten(rows)):
                self.used_by[method].add("batch")
            return result

        names = (*_CLIENT_SCALARS, *["loss"] * (kind is ReportingClient))
        rows = self._batch[:3] if kind is SteppingClient else ()
        return self.trace(method, "client", names, with_client, self._of_client, rows, *specs)

    def trace(
        self,
        method: str,
        side: str,
        scalars: Sequence[str],
        function: Callable[..., object],
        *specs: Nest,
    ) -> graphs.ConcreteFunction:
        """Traces `function(scalars, *tensors)`, or returns None if the method is FedAvg's."""
        if method not in self._algorithm.overridden:
            return None
        used = self.used_by[method] = set()

        def noting_use(values: Scalars, *tensors: Nest) -> object:
            result = function(values, *tensors)
            used.update(f"{side}.{name}" for name in values if _is_read(values[name], result))
            return result

        scalar_specs = {name: _INTEGERS.get(name, tf.TensorSpec([])) for name in scalars}
        concrete = graphs.trace(noting_use, scalar_specs, *specs)
        self.operations[method] = graphs.operation_types(concrete)
        if any(name.startswith("Assign") for name in self.operations[method]):
            raise mistakes.wrong_result(
                getattr(self._algorithm.algorithm, method),
                "--algorithm",
                "changes a tf.Variable, which would not last; keep that in `shared` or `state`",
            )
        return concrete


def _is_read(tensor: tf.Tensor, result: Nest) -> bool:
    return bool(tensor.consumers()) or any(tensor is each for each in tf.nest.flatten(result))


class _StandIns:
    """Makes functions that stand for passes through the model, and note their calls in `used`.

    Their results have the right shapes, and depend on every weight.
    """

    def __init__(self, weights: Weights, used: set[str]) -> None:
        self._weights, self._used = weights, used

    def gradients(self, name: str) -> Callable[[Sequence[tf.Tensor]], Weights]:
        def at(weights: Sequence[tf.Tensor]) -> Weights:
            self._used.add(name)
            if tf.is_tensor(weights) or len(weights) != len(self._weights):
                raise ValueError(f"{name} needs the model's {len(self._weights)} weight tensors.")
            return tuple(tf.ensure_shape(a, b.shape) for a, b in zip(weights, self._weights))

        return at

    def loss(self, name: str) -> Callable[[Sequence[tf.Tensor]], tf.Tensor]:
        return lambda weights: tf.add_n([tf.reduce_sum(w) for w in self.gradients(name)(weights)])

    def batch(
        self, hidden: Callable[[str], tf.TensorSpec], x: Nest, y: tf.Tensor, outputs: tf.Tensor
    ) -> Batch:
        loss, gradients = self.loss("batch"), self.gradients("batch")

        def call(weights: Sequence[tf.Tensor], layer: str | None = None) -> tf.Tensor:
            if layer is None:
                return outputs * loss(weights)
            sizes = [tf.shape(outputs)[0] if n is None else n for n in hidden(layer).shape]
            return tf.fill(sizes, loss(weights))

        return Batch(x, y, outputs, call, loss, gradients, gradients)
