"""Differential privacy across real sites, where nobody may be able to repeat the noise."""

from __future__ import annotations

import math

from fedtrain.algorithms.privacy import Privacy
from fedtrain.errors import UserError
from fedtrain.runs import storage
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.recorder import read_history


class PrivacyWithLedger(Privacy):
    """The key is never stored, so a round that a crash undid gets new noise, and spends again.

    A ledger that no checkpoint rolls back counts the sums that have been noised. The records and
    the messages say which sites were in a round, so sampling earns no smaller epsilon.
    """

    sample_is_secret = False
    _spent = 0

    def open_ledger(self, run: RunDirectory) -> None:
        self._path = path = run.privacy
        stored = storage.read_json(path).get("noised_rounds") if path.exists() else 0
        if not isinstance(stored, int):
            raise UserError(f"{path} is damaged; restore it.")
        history = read_history(run.metrics)
        self._spent = max([stored, *(record["step"] for record in history)])
        if history:  # The rounds so far count with the noise that they really had.
            self.noise_multiplier = history[0]["privacy"]["noise_multiplier"]

    @property
    def is_exhausted(self) -> bool:
        budget = self._settings.target_epsilon or math.inf
        return self.epsilon(self._spent + 1) > budget * (1 + 1e-9)

    def spend(self) -> None:
        storage.write_json(self._path, {"noised_rounds": self._spent + 1})
        self._spent += 1

    def record(self, rounds: int) -> dict[str, float | None]:
        return super().record(max(rounds, self._spent))
