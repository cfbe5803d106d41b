"""Differential privacy across real sites, where nobody may be able to repeat the noise."""

from __future__ import annotations

import math
from pathlib import Path

from fedtrain.algorithms.privacy import Privacy, PrivacySettings
from fedtrain.errors import UserError
from fedtrain.runs import storage
from fedtrain.system.secret_draws import SecretDraws


class SitesPrivacy(Privacy):
    """The key is never stored, so a round that a crash undid gets new noise, and spends again.

    A ledger that no checkpoint rolls back counts the sums that have been noised.
    """

    def __init__(self, settings: PrivacySettings, population: int, draws: SecretDraws) -> None:
        super().__init__(settings, population, draws)
        self.spent = 0
        self._budget = settings.target_epsilon or math.inf
        self._ledger: Path | None = None

    def keep_ledger(self, path: Path, at_least: int) -> None:
        """`at_least` is the last round of which the run has any trace."""
        stored = storage.read_json(path).get("noised_rounds") if path.exists() else 0
        if not isinstance(stored, int):
            raise UserError(f"{path} is damaged; restore it.")
        self._ledger, self.spent = path, max(stored, at_least)

    @property
    def is_exhausted(self) -> bool:
        return self.epsilon(self.spent + 1) > self._budget * (1 + 1e-9)

    def spend(self) -> None:
        assert self._ledger is not None
        storage.write_json(self._ledger, {"noised_rounds": self.spent + 1})
        self.spent += 1

    def record(self, rounds: int) -> dict[str, float | None]:
        return super().record(max(rounds, self.spent))
