"""SCAFFOLD (Karimireddy et al., 2020), with option II for the clients' control variates.

Client i adds c - c_i to each gradient. After K steps at rate r it sets
c_i += -c - update_i / (K r), and the server adds each change, times the client's share of all
weights, to c. Memory and checkpoints hold one model's worth for each client that has taken part.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fedtrain.backends.federated.plans import Round, Work

Arrays = tuple[np.ndarray, ...]
_SERVER = -1


class Scaffold:
    def __init__(self, trainable: Sequence[np.ndarray], client_weights: np.ndarray) -> None:
        self._zeros = tuple(np.zeros_like(weight) for weight in trainable)
        self._shares = (client_weights / client_weights.sum()).astype(np.float32)
        self._controls: dict[int, Arrays] = {_SERVER: self._zeros}
        self._changed: dict[int, Arrays] = {}

    def correction(self, client: int) -> Arrays:
        own = self._controls.get(client, self._zeros)
        return tuple(c - c_i for c, c_i in zip(self._controls[_SERVER], own, strict=True))

    def observe(self, plan: Round, updates: Sequence[tuple[Work, Arrays]]) -> None:
        """Works out the new variates. They count from `commit`, so an interrupt leaves the old."""
        server = moved = self._controls[_SERVER]
        self._changed = {}
        for work, update in updates:
            length = np.float32(len(work.sizes) * plan.learning_rate)
            change = [-c - u / length for c, u in zip(server, update)]
            own = self._controls.get(work.client, self._zeros)
            self._changed[work.client] = tuple(map(np.add, own, change))
            moved = tuple(c + d * self._shares[work.client] for c, d in zip(moved, change))
        self._changed[_SERVER] = moved

    def commit(self) -> None:
        self._controls.update(self._changed)

    def to_groups(self) -> dict[str, list[np.ndarray]]:
        layers = [np.stack(layer) for layer in zip(*self._controls.values(), strict=True)]
        return {"control_owners": [np.array(list(self._controls))], "controls": layers}

    def load(self, groups: dict[str, list[np.ndarray]]) -> None:
        owners = groups["control_owners"][0].tolist()
        self._controls = dict(zip(owners, zip(*groups["controls"], strict=True), strict=True))
        # Stored runs may have weighed the clients alike, so this variate is worked out anew.
        shares = np.where(np.array(owners) == _SERVER, 0, self._shares[owners])
        self._controls[_SERVER] = tuple(np.tensordot(shares, c, 1) for c in groups["controls"])
