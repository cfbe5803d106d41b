"""Tracing functions into graphs, looking into them, and running them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar, cast

import numpy as np

from fedtrain.bridge import tf

ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction
_Result = TypeVar("_Result")


def trace(function: Callable[..., object], *specs: object) -> ConcreteFunction:
    """Traces a function without AutoGraph. `specs` has a nest of TensorSpecs for each argument."""
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def operation_types(concrete: ConcreteFunction) -> frozenset[str]:
    """Lists the types of operation in a function and in its loops, branches and calls."""
    graph = concrete.graph.as_graph_def()
    inner = (node for function in graph.library.function for node in function.node_def)
    return frozenset(node.op for node in (*graph.node, *inner))


def loop(
    start: tf.Tensor | int,
    end: tf.Tensor,
    body: Callable[[tf.Tensor, _Result], _Result],
    state: _Result,
    stride: int = 1,
) -> _Result:
    """Runs `state = body(i, state)` for i in range(start, end, stride), as one graph loop."""
    return tf.while_loop(
        lambda i, _: i < end,
        lambda i, state: (i + stride, body(i, state)),
        (start, state),
        parallel_iterations=1,
    )[1]


def without_inlining(function: Callable[[], _Result]) -> _Result:
    """Runs `function` as a graph of its own, which is not merged into the caller's.

    Grappler miswires an XLA call within a loop within a loop, and then fails with "has inputs from
    different frames". With the inner loop kept apart, it never sees the two together.
    """
    return tf.function(function, autograph=False, experimental_attributes={"_noinline": True})()


class InlineRunner:
    """Runs TensorFlow functions of NumPy arrays on the calling thread.

    Eager functions hand each operation to a shared pool of threads, and for small steps that costs
    more than the arithmetic. A session can be told not to.
    """

    def __init__(self, threads_per_operation: int, optimize: bool) -> None:
        """Opens a session. With `optimize` it runs Grappler, which takes a third of a small run.

        It never does under oneDNN, where it would run for each thread and gain nothing.
        """
        from tensorflow.python.util._pywrap_util_port import IsMklEnabled

        self._uses_onednn = IsMklEnabled()
        config = tf.compat.v1.ConfigProto(
            inter_op_parallelism_threads=-1,
            intra_op_parallelism_threads=threads_per_operation,
            allow_soft_placement=True,
        )
        config.gpu_options.allow_growth = True
        config.graph_options.rewrite_options.disable_meta_optimizer = (
            self._uses_onednn or not optimize
        )
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)

    def compile(self, function: Callable[..., _Result], *specs: object) -> Callable[..., _Result]:
        from tensorflow.core.protobuf.config_pb2 import CallableOptions

        with self._session.graph.as_default():
            inputs = tf.nest.map_structure(
                lambda spec: tf.compat.v1.placeholder(spec.dtype, spec.shape), specs
            )
            outputs = tf.nest.map_structure(tf.identity, function(*inputs))
        feeds, fetches = tf.nest.flatten(inputs), tf.nest.flatten(outputs)
        types = [feed.dtype.as_numpy_dtype for feed in feeds]
        options = CallableOptions(feed=[t.name for t in feeds], fetch=[t.name for t in fetches])
        # The public `make_callable` checks every feed anew, which takes a tenth of a small round.
        make = functools.partial(self._session._make_callable_from_options, options)
        # Some of oneDNN's operations keep a call's values in the operation, so two threads in one
        # would corrupt each other's memory. Each then takes a copy of the graph that is idle.
        idle, is_shared = collections.deque([make()]), not self._uses_onednn

        def call(*arguments: object) -> _Result:
            try:
                run = idle[0] if is_shared else idle.pop()
            except IndexError:
                run = make()
            try:
                results = run(*map(np.asarray, tf.nest.flatten(arguments), types))
            finally:
                if not is_shared:
                    idle.append(run)
            return _filled(outputs, iter(results))

        return call


def _filled(structure: _Result, leaves: Iterator[object]) -> _Result:
    """Does what `tf.nest.pack_sequence_as` does, which would take a twentieth of a small round."""
    filled: object
    if isinstance(structure, dict):
        by_key = {key: _filled(structure[key], leaves) for key in sorted(structure)}
        filled = {key: by_key[key] for key in structure}
    elif isinstance(structure, tuple | list):
        parts = [_filled(part, leaves) for part in structure]
        filled = getattr(structure, "_make", type(structure))(parts)
    else:
        filled = next(leaves)
    return cast(_Result, filled)
