"""What passes between the server and a block of clients.

Each field is a tensor inside a graph and a NumPy array outside. One that a run does not need is the
empty tuple, which costs an engine nothing.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fedtrain.bridge import Weights, tf


class Broadcast(NamedTuple):
    """What the server sends to every client.

    Attributes:
      shared: what the algorithm shares with every client.
    """

    weights: Weights
    mu: tf.Tensor
    shared: Weights


class Block(NamedTuple):
    """The work of several clients, which one call trains in turn.

    Attributes:
      x: the examples that the clients need.
      y: what the loss takes for each.
      batches: a row of positions in `x` for each step, one client's steps after another's.
      batch_sizes: the number of real examples in each step's batch.
      first_steps: where each client's batches start, followed by where the last one's end.
      clients: the clients' numbers, which seed the dropout masks.
      client_weights: each client's weight in the server's means.
      faulty: whether each client is faulty.
      client_sizes: each client's number of examples.
      all_rows: the positions in x of all their examples, for an algorithm's passes over them.
      kept: each client's state and then its local layers, stacked on a first axis.
      noise: what a TFF client adds to its block's summed update, in a private run.
    """

    x: tf.Tensor
    y: tf.Tensor
    batches: tf.Tensor
    batch_sizes: tf.Tensor
    first_steps: tf.Tensor
    clients: tf.Tensor
    client_weights: tf.Tensor
    faulty: tf.Tensor
    round: tf.Tensor
    learning_rate: tf.Tensor
    client_sizes: tf.Tensor = ()
    all_rows: tf.Tensor = ()
    kept: Weights = ()
    noise: Weights = ()


class Totals(NamedTuple):
    """Sums over clients. A client that diverged is in none of them but `diverged`.

    Attributes:
      update: the sum of weight * update, followed by that of weight * the change of the statistics.
      extra: the sum of weight * extra.
      sampled_weight: the sum of the weights by --weighting, whatever the algorithm reported.
      loss: the sum of the losses of the examples of all the steps.
      logs: the sums of the algorithm's logs, and then how many clients each sum has.
    """

    update: Weights
    extra: Weights
    weight: tf.Tensor
    sampled_weight: tf.Tensor
    loss: tf.Tensor
    examples: tf.Tensor
    diverged: tf.Tensor
    logs: Weights = ()


class Outcome(NamedTuple):
    """What is needed of each client apart from the sums. A block stacks these on a first axis.

    Attributes:
      update: the client's own update and change of statistics, for an aggregator that sees each
        one.
    """

    is_finite: tf.Tensor
    weight: tf.Tensor
    update: Weights
    kept: Weights


class BlockResult(NamedTuple):
    totals: Totals
    outcomes: Outcome | tuple[()]


def add_totals(first: Totals, second: Totals) -> Totals:
    sums = (
        tuple(map(np.add, ours, theirs)) if isinstance(ours, tuple) else ours + theirs
        for ours, theirs in zip(first, second, strict=True)
    )
    return Totals(*sums)
