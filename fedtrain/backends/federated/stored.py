"""Saves a federated run's state in a checkpoint, and restores it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedtrain.backends.federated.learner import Learner
from fedtrain.backends.federated.messages import Broadcast
from fedtrain.backends.federated.server import ServerState
from fedtrain.bridge import tf
from fedtrain.migrations import checkpoints
from fedtrain.runs.checkpoints import Checkpoint, Snapshot
from fedtrain.runs.client_states import ClientStates

_VERSION = "broadcast_after_"


class Timeline(NamedTuple):
    """Where a run stands in simulated time.

    Attributes:
      versions: the broadcasts from which some clients are still training, by the round before.
    """

    clock: float | None = None
    versions: Mapping[int, Broadcast] = {}


def snapshot(state: ServerState, states: ClientStates, timeline: Timeline) -> Snapshot:
    """Returns all that a resumed run needs."""
    groups = {name: tf.nest.flatten(part) for name, part in state._asdict().items()}
    groups["clock"] = [] if timeline.clock is None else [timeline.clock]
    groups |= {f"{_VERSION}{n}": tf.nest.flatten(each) for n, each in timeline.versions.items()}
    return Snapshot(groups, states if states.bytes_per_client else None)


def timeline_in(checkpoint: Checkpoint, like: Broadcast) -> Timeline:
    versions = {
        int(name.removeprefix(_VERSION)): tf.nest.pack_sequence_as(like, group)
        for name, group in checkpoint.groups.items()
        if name.startswith(_VERSION)
    }
    clock = checkpoint.groups.get("clock")
    return Timeline(float(clock[0]) if clock else None, versions)


def model_snapshot(state: ServerState, states: ClientStates, learner: Learner) -> Snapshot:
    """Returns the part of a snapshot that the export and the test need."""
    if not learner.has_personal_models:
        return Snapshot({"weights": state.weights})
    groups = {"weights": state.weights, "mu": [state.mu], "shared": state.shared}
    return Snapshot(groups, states if states.bytes_per_client else None)


def broadcast_in(checkpoint: Checkpoint) -> Broadcast:
    """Returns what a checkpoint or a model's snapshot holds of the server's broadcast."""
    groups = checkpoint.groups
    [mu] = groups.get("mu", [np.float32(0)])
    return Broadcast(tuple(groups["weights"]), mu, tuple(groups.get("shared", ())))


def restore(
    checkpoint: Checkpoint, initial: ServerState, states: ClientStates, learner: Learner
) -> ServerState:
    """Returns the server's state in the structure of `initial`, and fills `states`."""
    groups = dict(checkpoint.groups)
    if not checkpoints.of_federated_run(groups, learner.planner.weights, states.write):
        checkpoint.load_client_states(states)
    # A stored aggregator may have had a state where today's has none.
    parts = {name: part for name, part in initial._asdict().items() if tf.nest.flatten(part)}
    return initial._replace(
        **{name: tf.nest.pack_sequence_as(part, groups[name]) for name, part in parts.items()}
    )
