"""Checks one step of a fast path against a plain GradientTape on the user's model."""

from __future__ import annotations

import dataclasses

import numpy as np

from fedtrain.algorithms.properties import specs_of
from fedtrain.backends.federated.client import Assignment, Setup
from fedtrain.backends.federated.fast.steps import Chunk, ChunkSteps
from fedtrain.backends.federated.messages import Broadcast
from fedtrain.bridge import Weights, graphs, tf
from fedtrain.bridge.randomness import KeyedDraws
from fedtrain.data.tables.encoding import expand
from fedtrain.models import agreement

# With so long a step, the gradient is not lost in the rounding of the weights.
_RATE = 1024.0


def agrees(make: type[ChunkSteps], setup: Setup, x: np.ndarray, y: np.ndarray) -> bool:
    """Returns whether a step of the fast path `make` equals plain Keras' on a batch of stored rows.

    The batch's last row stands for padding, which must not count.
    """
    network, size = setup.network, max(1, len(y) - 1)
    steps, weights = make(_with_bare_sgd(setup), len(y)), agreement.trial_weights(network)

    def one_step(start: Weights, chunk: Chunk) -> tuple[tf.Tensor, Weights]:
        broadcast = Broadcast(start, tf.constant(0.0), ())
        zero, one = tf.constant(0), tf.constant(1)
        assignment = Assignment(broadcast, zero, tf.constant(_RATE), zero, 1.0, False, one)
        run = steps.compiled(steps.run)
        local = steps.start(start, setup.variables.local.of(start))
        local = run(local, assignment, chunk._replace(x=steps.decoded(chunk.x)), zero, zero, one)
        return local.loss / size, local.weights

    chunk = Chunk(x[None], y[None], np.array([size], np.int32))
    specs = (specs_of(weights), Chunk(*specs_of(chunk)))
    run = graphs.InlineRunner(1, optimize=False).compile(network.pure(one_step, *specs), *specs)
    try:
        loss, after = run(weights, chunk)
    except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
        return False  # XLA cannot compile one of the model's operations.

    inputs = expand(setup.schema, tf.constant(x[:size]))
    draws = KeyedDraws(setup.settings.seed, (0, 0, 0))
    plain = agreement.plain_pass(network, weights, inputs, y[:size], setup.loss, draws)
    moved = tuple(tf.constant(w - _RATE * g) for w, g in zip(plain.weights, plain.gradients))
    expected = (*network.constrained(moved), *plain.weights[len(moved) :])
    return not (
        agreement.differing(after, expected, 1e-4)
        or agreement.differing([loss], [plain.loss], 1e-4)
    )


def _with_bare_sgd(setup: Setup) -> Setup:
    """Leaves out all that changes a gradient, so that the step shows the gradient itself."""
    settings = dataclasses.replace(
        setup.settings, optimizer="sgd", clip_norm=0.0, stability_guard=False, weight_decay=0.0,
        proximal=False, faulty_clients=0.0,
    )  # fmt: skip
    properties = dataclasses.replace(setup.properties, overridden=frozenset(), used_by={})
    return dataclasses.replace(setup, settings=settings, properties=properties)
