"""The native step on a cluster. A worker is sent a graph that calls back into its own Python."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import functools
import itertools
import json
from typing import TYPE_CHECKING

import numpy as np

from fedtrain.backends.federated.messages import Block, BlockResult, Broadcast, Totals, add_totals
from fedtrain.bridge import distribution, tf
from fedtrain.data.schema import Schema
from fedtrain.system import kernels

if TYPE_CHECKING:
    from fedtrain.backends.federated.fast.native_steps import NativeSettings, NativeSteps

_NAME = "fedtrain_native_steps"
_BY_CLIENT = ("clients", "client_weights", "faulty")
_SENT = ("batches", "batch_sizes", "first_steps", "learning_rate", *_BY_CLIENT)


def on_a_worker(settings: NativeSettings, broadcast: Broadcast, block: Block) -> BlockResult:
    """Traces the call of the function that `offer_native_steps` has set up on the worker."""
    described = tf.constant(json.dumps(dataclasses.asdict(settings)))
    inputs = [described, broadcast.mu, *(getattr(block, name) for name in _SENT)]
    shapes = [*settings.shapes, *[()] * 5]
    *update, weight, sampled, loss, examples, diverged = distribution.call_by_name(
        _NAME, [*inputs, *broadcast.weights], [tf.TensorSpec(shape) for shape in shapes]
    )
    return BlockResult(Totals(tuple(update), (), weight, sampled, loss, examples, diverged), ())


def offer_native_steps(schema: Schema, x: np.ndarray, targets: np.ndarray) -> None:
    """Lets this worker train blocks on the whole data set, with all its cores."""
    cores = kernels.cores()
    pool = concurrent.futures.ThreadPoolExecutor(cores)

    @functools.cache
    def steps_for(described: bytes) -> NativeSteps:
        from fedtrain.backends.federated.fast.native_steps import NativeSettings, NativeSteps

        return NativeSteps(NativeSettings(**json.loads(described)), schema)

    def train(described: bytes, mu: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        # Numba would compile again for arrays that cannot be written to.
        sent: dict[str, tf.Tensor] = dict(zip(_SENT, map(np.array, arrays), strict=False))
        block, broadcast = (
            Block(x, targets, round=0, **sent),
            Broadcast(arrays[len(_SENT) :], mu, ()),
        )
        of_part = functools.partial(steps_for(described).totals, broadcast)
        totals = functools.reduce(add_totals, pool.map(of_part, _parts(block, cores)))
        return tf.nest.flatten(totals)

    distribution.offer_by_name(_NAME, train)


def _parts(block: Block, count: int) -> list[Block]:
    """Cuts a block between its clients, into parts with about as many steps."""
    wanted = np.linspace(0, block.first_steps[-1], count + 1)[1:-1, None]
    cuts = np.abs(block.first_steps - wanted).argmin(axis=1).tolist()
    return [
        block._replace(
            first_steps=block.first_steps[first : end + 1],
            **{name: getattr(block, name)[first:end] for name in _BY_CLIENT},
        )
        for first, end in itertools.pairwise([0, *cuts, len(block.clients)])
    ]
