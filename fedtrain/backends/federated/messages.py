"""What passes between the server and a block of clients.

Each field is a tensor inside a graph and a NumPy array outside. One that a run does not need is the
empty tuple, which costs an engine nothing.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fedtrain.bridge import Weights, tf


class Broadcast(NamedTuple):
    """What the server sends to every client."""

    weights: Weights
    mu: tf.Tensor
    shared: Weights  # the algorithm's


class Block(NamedTuple):
    """The work of several clients, which one call trains in turn."""

    x: tf.Tensor  # the examples that they need
    y: tf.Tensor
    batches: tf.Tensor  # (steps, batch size) positions in x, for all the clients end to end
    batch_sizes: tf.Tensor  # (steps,) the number of real examples in each batch
    first_steps: tf.Tensor  # (clients + 1,) where each client's batches start
    clients: tf.Tensor  # (clients,) their numbers, which seed the dropout masks
    client_weights: tf.Tensor  # (clients,) in the server's means
    faulty: tf.Tensor  # (clients,) booleans
    round: tf.Tensor
    learning_rate: tf.Tensor
    client_sizes: tf.Tensor = ()  # (clients,) their numbers of examples
    all_rows: tf.Tensor = ()  # the positions in x of all their examples, for `initial_loss`
    kept: Weights = ()  # each client's state and then its local layers, stacked on a first axis


class Totals(NamedTuple):
    """Sums over clients. A client that diverged is in none of them but `diverged`."""

    update: Weights  # of weight * update, followed by weight * the change of the statistics
    extra: Weights  # of weight * extra
    weight: tf.Tensor
    sampled_weight: tf.Tensor  # of the weights by --weighting, whatever was reported
    loss: tf.Tensor  # over the examples of all the steps
    examples: tf.Tensor
    diverged: tf.Tensor


class Outcome(NamedTuple):
    """What is needed of each client apart from the sums. A block stacks these on a first axis."""

    is_finite: tf.Tensor
    weight: tf.Tensor
    update: Weights  # as in `Totals` but unweighted, for an aggregator that sees each one
    kept: Weights


class BlockResult(NamedTuple):
    totals: Totals
    outcomes: Outcome | tuple[()]


def add_totals(first: Totals, second: Totals) -> Totals:
    return tf.nest.map_structure(np.add, first, second)
