"""Finds what an algorithm sends, keeps and reads, by tracing each of its methods once.

These properties decide what it may be combined with, where it can run, and which fast paths apply.
The tracing also brings a mistake in a method to light before any training.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from fedtrain.algorithms import affine
from fedtrain.algorithms.base import Batch, Client, ReportingClient, Server
from fedtrain.algorithms.checked import CheckedAlgorithm
from fedtrain.bridge import Arrays, Weights, graphs, tf
from fedtrain.system import mistakes

Specs = tuple[tf.TensorSpec, ...]
Scalars = dict[str, tf.Tensor]

_CLIENT_SCALARS = (
    "size", "weight", "round", "step", "steps", "learning_rate", "mu", "momentum", "initial_loss",
)  # fmt: skip
_SERVER_SCALARS = ("round", "loss", "mu", "share")


@dataclasses.dataclass(frozen=True)
class Properties:
    """What tracing has found out about an algorithm.

    Attributes:
      overridden: the names of the methods that differ from FedAvg's.
      used: the scalars that the methods read, such as "client.initial_loss" and "server.share",
        and "batch" if the penalty reads that.
      operations: the types of operations in each traced method.
      is_affine: whether `gradients` is FedAvg's, or a rule of the kind that `affine.py` describes.
    """

    overridden: frozenset[str]
    shared: Specs
    state: Specs
    extra: Specs
    reports_weight: bool
    used: frozenset[str]
    operations: dict[str, frozenset[str]]
    is_affine: bool

    @property
    def changes_clients(self) -> bool:
        return bool(self.overridden & {"penalty", "gradients", "report"})

    @property
    def calls_python(self) -> bool:
        """Whether a method uses tf.numpy_function, which no other process can run."""
        return any("PyFunc" in name for names in self.operations.values() for name in names)


def specs_of(arrays: Sequence[tf.Tensor] | Arrays) -> Specs:
    return tuple(tf.TensorSpec(array.shape, array.dtype) for array in arrays)


def bytes_of(specs: Sequence[tf.TensorSpec | tf.Variable]) -> int:
    return sum(spec.shape.num_elements() * spec.dtype.size for spec in specs)


def find_properties(algorithm: CheckedAlgorithm, weights: Specs, batch: Specs) -> Properties:
    """Traces an algorithm. `batch` has the specs of a batch's inputs, labels and outputs."""
    shared, state = specs_of(algorithm.initial_shared), specs_of(algorithm.initial_state)
    tracer, is_affine = _Tracer(algorithm), True

    def penalty(scalars: Scalars, w: Weights, c: Weights, own: Weights, rows: Weights) -> tf.Tensor:
        x, y, outputs = rows

        def call(other: Sequence[tf.Tensor]) -> tf.Tensor:
            # This stands in for the model: it has the shape, and it depends on every weight.
            shaped = [tf.ensure_shape(a, b.shape) for a, b in zip(other, w, strict=True)]
            return outputs * tf.add_n([tf.reduce_sum(tensor) for tensor in shaped])

        result = algorithm.penalty(Batch(x, y, outputs, call), w, Client(w, c, own, **scalars))
        tracer.used |= {"batch" for tensor in rows if tensor.consumers()}
        return result

    def gradients(
        scalars: Scalars, g: Weights, w: Weights, start: Weights, c: Weights, own: Weights
    ) -> Weights:
        nonlocal is_affine
        results = algorithm.gradients(g, w, Client(start, c, own, **scalars))
        is_affine = affine.is_affine(results, g, w, scalars["step"])
        return results

    def report(scalars: Scalars, w: Weights, c: Weights, own: Weights) -> dict[str, object]:
        return vars(algorithm.report(w, ReportingClient(w, c, own, **scalars)))

    def advance(scalars: Scalars, w: Weights, c: Weights, extra: Weights) -> object:
        return algorithm.advance(w, Server(w, c, extra=extra, **scalars))

    tracer.trace(penalty, "client", _CLIENT_SCALARS, weights, shared, state, batch)
    tracer.trace(gradients, "client", _CLIENT_SCALARS, weights, weights, weights, shared, state)
    reported = tracer.trace(report, "client", (*_CLIENT_SCALARS, "loss"), weights, shared, state)
    extra = specs_of(reported.structured_outputs["extra"]) if reported else ()
    tracer.trace(advance, "server", _SERVER_SCALARS, weights, shared, extra)
    return Properties(
        algorithm.overridden,
        shared,
        state,
        extra,
        reports_weight=bool(reported) and reported.structured_outputs["weight"] is not None,
        used=frozenset(tracer.used),
        operations=tracer.operations,
        is_affine=is_affine,
    )


class _Tracer:
    def __init__(self, algorithm: CheckedAlgorithm) -> None:
        self._algorithm = algorithm
        self.used: set[str] = set()
        self.operations: dict[str, frozenset[str]] = {}

    def trace(
        self, function: Callable[..., object], side: str, scalars: Sequence[str], *specs: Specs
    ) -> graphs.ConcreteFunction:
        """Traces the method that `function` is named after, or returns None if it is FedAvg's."""
        method = function.__name__
        if method not in self._algorithm.overridden:
            return None

        def noting_use(values: Scalars, *tensors: Weights) -> object:
            result = function(values, *tensors)
            returned = {id(tensor) for tensor in tf.nest.flatten(result)}
            for name, tensor in values.items():
                if tensor.consumers() or id(tensor) in returned:
                    self.used.add(f"{side}.{name}")
            return result

        concrete = graphs.trace(noting_use, {name: tf.TensorSpec([]) for name in scalars}, *specs)
        self.operations[method] = graphs.operation_types(concrete)
        if any(name.startswith("Assign") for name in self.operations[method]):
            raise mistakes.wrong_result(
                getattr(self._algorithm.algorithm, method),
                "--algorithm",
                "changes a tf.Variable, which would not last; keep that in `shared` or `state`",
            )
        return concrete
