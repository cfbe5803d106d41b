"""Wraps an algorithm for the engines, which pass flat tuples, and checks each of its results."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from fedtrain.algorithms.base import (
    Algorithm,
    Client,
    Nest,
    Report,
    ReportingClient,
    Server,
    SteppingClient,
)
from fedtrain.bridge import Arrays, Weights, tf
from fedtrain.errors import UserError
from fedtrain.system import mistakes, syntax
from fedtrain.system.refusals import refuse_in_a_new_run

METHODS = (
    "init_server", "init_client", "sample", "start", "penalty", "gradients", "step_state", "report",
    "advance", "personal",
)  # fmt: skip
BYTES_UP = "bytes_up"
# A round's record has these under `train` already, so no log may take their names.
_RECORDED = (
    "loss", "examples", "clients", "stragglers", "diverged", "learning_rate", "mu", "guard_factor",
    "bytes_down", BYTES_UP, "stated_bytes_up", "clock", "staleness",
)  # fmt: skip
_FLAG = "--algorithm"
_Client = TypeVar("_Client", bound=Client)


class FlatReport(NamedTuple):
    """A report with every field filled in. Only `weight` may still be None.

    Attributes:
      logs: the logs as float64 scalars, and the stated size under `BYTES_UP`.
    """

    update: Weights
    state: Weights
    extra: Weights = ()
    weight: tf.Tensor | None = None
    logs: Mapping[str, tf.Tensor] = {}


class CheckedAlgorithm:
    """Calls an algorithm, and turns a mistake in it into a UserError with the method and line.

    Here `shared`, `state` and `extra` are flat tuples. The algorithm sees them in its own
    structure.
    """

    def __init__(self, algorithm: Algorithm, weights: Arrays) -> None:
        self.algorithm = algorithm
        self.overridden = frozenset(name for name in METHODS if _overrides(algorithm, name))
        self._changed_attributes: set[str] = set()
        self._refuse_misspelt_methods()
        self._weights = tuple(tf.constant(weight) for weight in weights)
        self._shared, self._state = self._initial("init_server"), self._initial("init_client")
        self._extra: Nest = ()
        self.initial_shared: Arrays = tuple(map(np.asarray, tf.nest.flatten(self._shared)))
        self.initial_state: Arrays = tuple(map(np.asarray, tf.nest.flatten(self._state)))

    def sample(
        self, number: int, sizes: np.ndarray, count: int, rng: np.random.Generator
    ) -> list[int]:
        result = self._call("sample", number, sizes, count, rng)
        cohort = np.asarray(sorted(result) if isinstance(result, set) else result, object)
        is_whole = cohort.ndim == 1 and np.array(cohort.tolist() or [0]).dtype.kind in "iu"
        if not is_whole or not all(0 <= client < len(sizes) for client in cohort):
            raise self._wrong(
                "sample",
                f"returned {' '.join(repr(result).split())[:60]} for round {number}, but must "
                f"return client numbers from 0 to {len(sizes) - 1}",
            )
        return [int(client) for client in cohort]

    def start(self, client: Client) -> Weights:
        result = self._call("start", self._nested(client))
        return self._like("start", "weights", result, self._weights)

    def penalty(self, weights: Weights, client: SteppingClient) -> tf.Tensor:
        result = self._call("penalty", client.batch, weights, self._nested(client))
        return self._scalar("penalty", "a penalty", result)

    def gradients(self, gradients: Weights, weights: Weights, client: SteppingClient) -> Weights:
        result = self._call("gradients", gradients, weights, self._nested(client))
        return self._like("gradients", "gradients", result, self._weights)

    def step_state(self, weights: Weights, client: SteppingClient) -> Weights:
        result = self._call("step_state", weights, self._nested(client))
        return self._like("step_state", "a state", result, self._state, "init_client gave")

    def personal(self, client: Client) -> Weights:
        result = self._call("personal", self._nested(client))
        return self._like("personal", "weights", result, self._weights)

    def report(self, update: Weights, client: ReportingClient) -> FlatReport:
        result = self._call("report", update, self._nested(client))
        if not isinstance(result, Report):
            raise self._wrong("report", f"returned {_kind(result)}, not a fedtrain.Report")
        state, weight = client.state, result.weight
        if result.state is not None:
            state = self._like("report", "a state", result.state, self._state, "init_client gave")
        if weight is not None:
            weight = self._scalar("report", "a weight", weight)
        update = self._like("report", "an update", result.update, self._weights)
        return FlatReport(update, state, self._flat_extra(result.extra), weight, self._logs(result))

    def advance(self, update: Weights, server: Server) -> tuple[Weights, Weights]:
        server = dataclasses.replace(
            server,
            shared=tf.nest.pack_sequence_as(self._shared, server.shared),
            extra=tf.nest.pack_sequence_as(self._extra, server.extra),
        )
        result = self._call("advance", update, server)
        if not isinstance(result, tuple | list) or len(result) != 2 or tf.is_tensor(result[0]):
            raise self._wrong("advance", f"returned {_kind(result)}, not the pair (update, shared)")
        return (
            self._like("advance", "an update", result[0], self._weights),
            self._like("advance", "a shared", result[1], self._shared, "init_server gave"),
        )

    def _call(self, method: str, *arguments: object) -> Nest:
        function, before = getattr(self.algorithm, method), dict(vars(self.algorithm))
        with mistakes.explaining_errors(function, _FLAG):
            result = function(*arguments)
        after = vars(self.algorithm)
        changed = {name for name in after if name not in before or after[name] is not before[name]}
        if not method.startswith("init_") and (added := changed - self._changed_attributes):
            self._changed_attributes |= added
            is_traced = method != "sample"
            fate = "happens only while it is traced" if is_traced else "no checkpoint holds"
            refuse_in_a_new_run(
                f"{_FLAG}: {method} sets self.{min(added)}, which {fate}. Set constants in "
                "__init__, and keep what must last in `shared` or `state`."
            )
        return result

    def _nested(self, client: _Client) -> _Client:
        return dataclasses.replace(
            client,
            shared=tf.nest.pack_sequence_as(self._shared, client.shared),
            state=tf.nest.pack_sequence_as(self._state, client.state),
        )

    def _initial(self, method: str) -> Nest:
        result = self._call(method, self._weights)
        return tf.nest.map_structure(lambda leaf: self._tensor(method, "a state", leaf), result)

    def _flat_extra(self, extra: Nest) -> Weights:
        extra = () if extra is None else extra
        self._extra = tf.nest.map_structure(lambda _: 0, extra)
        flat = [self._tensor("report", "an extra", leaf) for leaf in tf.nest.flatten(extra)]
        if not all(tensor.shape.is_fully_defined() for tensor in flat):
            raise self._wrong("report", "returned an extra whose shape is not fixed")
        return tuple(tf.cast(tensor, tf.float32) for tensor in flat)

    def _logs(self, report: Report) -> dict[str, tf.Tensor]:
        logs = {} if report.logs is None else report.logs
        if not isinstance(logs, Mapping) or not all(isinstance(name, str) for name in logs):
            raise self._wrong("report", f"returned {_kind(logs)} as logs, not scalars by name")
        for name in (name for name in logs if name in _RECORDED):
            raise self._wrong("report", f"logs {name!r}, which the records have already; rename it")
        stated = {} if report.bytes_up is None else {BYTES_UP: report.bytes_up}
        return {
            name: self._scalar("report", f"a value for {name!r}", value, tf.float64)
            for name, value in sorted({**logs, **stated}.items())
        }

    def _tensor(self, method: str, what: str, value: Nest, hint: tf.DType = None) -> tf.Tensor:
        try:
            tensor = tf.convert_to_tensor(value, dtype_hint=hint)
        except (TypeError, ValueError):
            tensor = None
        if tensor is None or not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
            raise self._wrong(method, f"returned {_kind(value)} where {what} needs a tensor")
        return tensor

    def _scalar(
        self, method: str, what: str, value: Nest, dtype: tf.DType = tf.float32
    ) -> tf.Tensor:
        tensor = self._tensor(method, what, value, dtype)
        if tensor.shape.rank not in (0, None):
            raise self._wrong(method, f"returned {what} of shape {tensor.shape}, not a scalar")
        return tf.ensure_shape(tf.cast(tensor, dtype), [])

    def _like(
        self, method: str, what: str, value: Nest, expected: Nest, source: str = "the model has"
    ) -> Weights:
        """Flattens `value`, which must have the structure, shapes and types of `expected`."""
        wanted = tf.nest.flatten(expected)
        if value is None and not wanted:
            return ()
        try:
            tf.nest.assert_same_structure(value, expected, check_types=False)
        except (TypeError, ValueError):
            raise self._wrong(
                method, f"returned {_kind(value)} as {what}, but {source} {_kind(expected)}"
            ) from None
        tensors = []
        for index, (leaf, like) in enumerate(zip(tf.nest.flatten(value), wanted, strict=True)):
            tensor = self._tensor(method, what, leaf, like.dtype)
            if tensor.dtype != like.dtype or not tensor.shape.is_compatible_with(like.shape):
                raise self._wrong(
                    method,
                    f"returned {what} whose tensor {index} is {tensor.dtype.name} of shape "
                    f"{tensor.shape}, but {source} {like.dtype.name} of shape {like.shape}",
                )
            is_known = tensor.shape.is_fully_defined()
            tensors.append(tensor if is_known else tf.ensure_shape(tensor, like.shape))
        return tuple(tensors)

    def _wrong(self, method: str, problem: str) -> UserError:
        return mistakes.wrong_result(getattr(self.algorithm, method), _FLAG, problem)

    def _refuse_misspelt_methods(self) -> None:
        """Refuses a method such as `gradient`, which would never run and so leave plain FedAvg."""
        functions = dict(inspect.getmembers(type(self.algorithm), inspect.isfunction))
        called = {
            name
            for function in functions.values()
            for name in syntax.global_names(function.__code__)
        }
        for name in sorted(set(functions) - called - set(METHODS)):
            missing = [method for method in METHODS if method not in self.overridden]
            if close := difflib.get_close_matches(name, missing, n=1, cutoff=0.85):
                raise UserError(
                    f"{_FLAG}: {mistakes.place(functions[name])} would never be called. Did you "
                    f"mean {close[0]!r}?"
                )


def _overrides(algorithm: Algorithm, method: str) -> bool:
    function = getattr(algorithm, method)
    return getattr(function, "__func__", function) is not getattr(Algorithm, method)


def _kind(value: object) -> str:
    if isinstance(value, Sequence | dict) and not isinstance(value, str):
        return f"a {type(value).__name__} of {len(value)}"
    if value is None:
        return "nothing"
    return "one tensor" if tf.is_tensor(value) else f"a {type(value).__name__}"
