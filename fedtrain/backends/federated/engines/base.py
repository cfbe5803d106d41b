"""What the federated loop needs of an engine."""

from __future__ import annotations

from typing import Protocol

from fedtrain.backends.federated.exchange import Exchange
from fedtrain.backends.federated.server import ServerState

RoundResult = tuple[ServerState, dict[str, float]]


class Engine(Protocol):
    def initial_state(self) -> ServerState: ...

    def warm_up(self, state: ServerState, exchange: Exchange) -> None:
        """Trains some clients and drops the result, so that no round waits for a compiler."""

    def train_round(self, state: ServerState, exchange: Exchange) -> RoundResult:
        """Runs one round. Returns the server's new state and the round's figures."""

    def close(self) -> None: ...
