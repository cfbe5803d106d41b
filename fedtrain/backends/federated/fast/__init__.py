"""Faster ways to train a block. Each gives the plain way's result, up to rounding.

    native         takes the SGD steps of a chain of dense layers in machine code of our own
    shuffles       draws the batches for the native step in machine code too
    chunks         gathers the examples of many steps at once
    whole_blocks   lets a chunk run on from one client into the next
    xla            pads batches to one shape, and compiles the steps of a chunk
    recurrent      takes the large products of LSTM and GRU layers out of the loop over time
    native_lstm    runs what is left of an LSTM's loop in machine code of our own

`block_training` chooses among them, and `offer_native_steps` readies a cluster's worker. Nothing
else outside this package refers to it.
"""

from __future__ import annotations

import numpy as np

from fedtrain.algorithms.properties import STEP_METHODS
from fedtrain.backends.federated.blocks import BlockTraining
from fedtrain.backends.federated.client import Setup
from fedtrain.backends.federated.fast import native, trial
from fedtrain.backends.federated.fast.chunks import ChunkedBlocks, ChunkedClients
from fedtrain.backends.federated.fast.recurrent import (
    NativeRecurrentSteps,
    RecurrentSteps,
    covered_layers,
    suits_native_lstm,
)
from fedtrain.backends.federated.fast.steps import ChunkSteps, PaddedSteps
from fedtrain.backends.federated.fast.workers import offer_native_steps
from fedtrain.backends.federated.plans import Planner
from fedtrain.bridge import layers

__all__ = ["block_training", "offer_native_steps"]

_MOST_WEIGHTS_FOR_XLA = 1_000_000
# An algorithm's part of a step is compiled only if it consists of these operations. Others may be
# unknown to XLA, or may give other results there, as random ones do.
_ARITHMETIC = frozenset({
    "Placeholder", "Const", "Identity", "NoOp", "Cast", "AddV2", "AddN", "Sub", "Mul", "RealDiv",
    "DivNoNan", "Neg", "Abs", "Sign", "Square", "Sqrt", "Pow", "Exp", "Log", "Maximum", "Minimum",
    "Sum", "Mean", "L2Loss", "Pack", "ZerosLike", "SelectV2", "Less", "LessEqual", "Greater",
    "GreaterEqual", "Equal",
})  # fmt: skip


def block_training(
    setup: Setup,
    planner: Planner,
    each_update: bool,
    runs_on: str,
    trial_batch: tuple[np.ndarray, np.ndarray] | None,
) -> BlockTraining:
    """Returns the fastest way to train a block that the model and the algorithm allow.

    Args:
      each_update: whether an aggregator needs each client's own update.
      runs_on: "threads", "cluster" or "tff". TFF's runtime has no Python, and inside it XLA gains
        nothing.
      trial_batch: for a user's model, rows on which a fast path must first match plain Keras.
    """
    batch_size = planner.batch_size
    rows_per_step = batch_size or int(planner.sizes.max())
    if runs_on != "tff" and (chain := native.covered_chain(setup, rows_per_step)):
        blocks = native.NativeBlocks(setup, chain, batch_size, each_update)
        # Otherwise the weights of each client would travel between a worker and the chief.
        if runs_on == "threads" or blocks.only_sums:
            from fedtrain.backends.federated.fast import shuffles  # It needs Numba.

            planner.draw_epochs = shuffles.shuffled_epochs
            return blocks

    make: type[ChunkSteps] = ChunkSteps
    if runs_on != "tff" and batch_size and _suits_xla(setup):
        make = PaddedSteps
    # A penalty may take a gradient of the gradient, which ours does not have.
    elif covered_layers(setup.network.model) and "penalty" not in setup.properties.overridden:
        is_native = runs_on == "threads" and suits_native_lstm(setup.network.model, rows_per_step)
        make = NativeRecurrentSteps if is_native else RecurrentSteps
    if make is not ChunkSteps and trial_batch and not trial.agrees(make, setup, *trial_batch):
        make = ChunkSteps
    steps = make(setup, batch_size)
    by_client = ChunkedClients(steps, each_update, 2 * planner.typical_steps)
    if by_client.has_outcomes or setup.properties.changes_clients:
        return by_client
    return ChunkedBlocks(steps, each_update)


def _suits_xla(setup: Setup) -> bool:
    """Returns whether the steps can run under XLA on padded batches.

    A user's algorithm or loss would see the padding, and so would a mean over a batch's tokens.
    """
    properties = setup.properties
    return (
        len(setup.schema.task.output_shape) == 1
        and layers.tolerates_padding(setup.network.model)
        and setup.network.model.count_params() <= _MOST_WEIGHTS_FOR_XLA
        and not setup.loss.custom
        and "penalty" not in properties.overridden
        and not properties.steps_read_rows
        and all(properties.operations.get(name, set()) <= _ARITHMETIC for name in STEP_METHODS)
    )
