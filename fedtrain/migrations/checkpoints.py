"""Brings a checkpoint up to today's format."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

Groups = dict[str, list[np.ndarray]]


def of_federated_run(
    groups: Groups,
    client_weights: np.ndarray,
    write_states: Callable[[np.ndarray, tuple[np.ndarray, ...]], None],
) -> bool:
    """Updates `groups`. Returns whether they held the clients' states, which are then written.

    Format 1 stacks control variates in `controls`, with the server's under the owner -1. That one
    weighs the clients alike even where the updates are weighed by size, so the weighted mean of the
    clients' takes its place.
    """
    if "controls" not in groups:
        return False
    [owners] = groups["control_owners"]
    clients, parts = owners[owners >= 0], tuple(part[owners >= 0] for part in groups["controls"])
    write_states(clients, parts)
    shares = client_weights[clients] / client_weights.sum()
    groups["shared"] = [np.tensordot(shares, part, 1) for part in parts]
    return True


def of_parameter_server(groups: Groups, slots: int) -> Groups:
    """Drops the second slot with which format 1 followed each of FTRL's accumulators."""
    stored = groups.get("slots", [])
    return {**groups, "slots": stored[::2]} if len(stored) > slots else groups
