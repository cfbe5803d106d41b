"""Saves a federated run's state in a checkpoint, and restores it."""

from __future__ import annotations

from fedtrain.backends.federated.learner import Learner
from fedtrain.backends.federated.server import ServerState
from fedtrain.bridge import tf
from fedtrain.migrations import checkpoints
from fedtrain.runs.checkpoints import Checkpoint, Snapshot
from fedtrain.runs.client_states import ClientStates


def snapshot(state: ServerState, states: ClientStates) -> Snapshot:
    """Returns all that a resumed run needs."""
    groups = {name: tf.nest.flatten(part) for name, part in state._asdict().items()}
    return Snapshot(groups, states if states.bytes_per_client else None)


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
