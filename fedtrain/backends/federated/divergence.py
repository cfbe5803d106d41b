"""Decides when divergence ends a run. A client that diverges is otherwise only left out."""

from __future__ import annotations

import numpy as np

from fedtrain.backends.federated.plans import Round
from fedtrain.bridge import Arrays
from fedtrain.errors import Diverged, RunError

_MOST_CLIENTS_IN_A_ROW = 10


class Divergence:
    def __init__(self, population: int, start: int, last_round: int) -> None:
        self._population = population
        self._last_round = last_round
        self._has_trained = start > 0
        self._in_a_row: list[int] = []  # These clients have diverged since one last reported.

    def check(self, plan: Round, diverged: int, weights: Arrays) -> None:
        """Raises an error if the new global `weights`, or too many clients, have diverged."""
        if not all(np.isfinite(weight).all() for weight in weights):
            raise RunError(
                f"The server's weights diverged in round {plan.number}. Lower "
                "--server_learning_rate or --learning_rate, or set --update_clip_norm. The last "
                "good checkpoint is kept."
            )
        if diverged < len(plan.work):
            self._has_trained, self._in_a_row = True, []
            return
        self._in_a_row += [work.client for work in plan.work]
        if diverged and (
            len(self._in_a_row) >= _MOST_CLIENTS_IN_A_ROW
            or len(set(self._in_a_row)) == self._population
            or (plan.number == self._last_round and not self._has_trained)
        ):
            earlier = len(self._in_a_row) - diverged
            raise Diverged(
                f"Every client of round {plan.number} diverged"
                + (f", as had the {earlier} before them" if earlier else "")
                + "."
            )
