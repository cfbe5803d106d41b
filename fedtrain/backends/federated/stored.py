"""A federated run's state in a checkpoint."""

from __future__ import annotations

import numpy as np

from fedtrain.backends.federated.learner import Learner
from fedtrain.backends.federated.server import ServerState
from fedtrain.bridge import tf
from fedtrain.runs.checkpoints import Checkpoint, Snapshot
from fedtrain.runs.client_states import ClientStates


def snapshot(state: ServerState, states: ClientStates) -> Snapshot:
    """All that a resumed run needs."""
    groups = {name: tf.nest.flatten(part) for name, part in state._asdict().items()}
    return Snapshot(groups, states if states.bytes_per_client else None)


def restore(
    checkpoint: Checkpoint, initial: ServerState, states: ClientStates, learner: Learner
) -> ServerState:
    """Returns the server's state in the structure of `initial`, and fills `states`."""
    groups = dict(checkpoint.groups)
    if "controls" in groups:
        groups["shared"] = _from_format_1(groups, states, learner.planner.weights)
    else:
        checkpoint.load_client_states(states)
    # A stored aggregator may have had a state where today's has none.
    parts = {name: part for name, part in initial._asdict().items() if tf.nest.flatten(part)}
    return initial._replace(
        **{name: tf.nest.pack_sequence_as(part, groups[name]) for name, part in parts.items()}
    )


def _from_format_1(
    groups: dict[str, list[np.ndarray]], states: ClientStates, client_weights: np.ndarray
) -> list[np.ndarray]:
    """Format 1 stacks control variates in `controls`, with the server's under the owner -1.

    That one weighs the clients alike even where the updates are weighed by size, so it is left out,
    and the weighted mean of the clients' is returned instead.
    """
    [owners] = groups["control_owners"]
    clients, parts = owners[owners >= 0], tuple(part[owners >= 0] for part in groups["controls"])
    states.write(clients, parts)
    shares = client_weights[clients] / client_weights.sum()
    return [np.tensordot(shares, part, 1) for part in parts]
