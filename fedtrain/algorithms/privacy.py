"""Client-level differential privacy: DP-FedAvg (McMahan et al., 2018).

    update = (sum of clip(update_i, C) + Normal(0, (z C)^2)) / clients_per_round

Each client joins a round independently with probability clients_per_round / clients. With equal
weights and that fixed denominator, a round is exactly the Poisson-sampled Gaussian mechanism that
the accountant is told of. It holds only while the noise and the sample are secret, so both come
from `SecretDraws`, and not from --seed.
"""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Sequence

import numpy as np

from fedtrain.bridge import Arrays, tf
from fedtrain.errors import UserError
from fedtrain.system.refusals import refuse_in_a_new_run
from fedtrain.system.secret_draws import SecretDraws
from fedtrain.tasks.metrics import finite


@dataclasses.dataclass(frozen=True)
class PrivacySettings:
    noise_multiplier: float | None
    target_epsilon: float | None
    delta: float
    update_clip_norm: float
    clients_per_round: int
    rounds: int
    horizon: int


class Privacy:
    """Sizes and draws a private run's noise, and accounts for its epsilon."""

    sample_is_secret = True  # Only then does sampling the clients make epsilon smaller.

    def __init__(self, settings: PrivacySettings, population: int, draws: SecretDraws) -> None:
        import dp_accounting  # It is slow to import.

        self._settings, self._draws = settings, draws
        self._rdp = dp_accounting.rdp
        rate = settings.clients_per_round / population if self.sample_is_secret else 1.0
        self._event = lambda z, rounds: dp_accounting.SelfComposedDpEvent(
            dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(z)), rounds
        )
        self.noise_multiplier = settings.noise_multiplier or self._calibrated(dp_accounting)
        # Renyi divergences add up over rounds, so one round's are all that is ever needed.
        self._one_round = functools.cache(
            lambda z: self._rdp.RdpAccountant().compose(self._event(z, 1))
        )
        spent = self.epsilon(settings.rounds)
        if settings.target_epsilon and spent > settings.target_epsilon * (1 + 1e-9):
            raise UserError(
                f"{settings.rounds} rounds would spend epsilon {spent:.4g}, past --target_epsilon="
                f"{settings.target_epsilon:g}; lower --rounds, or start a new run with more noise."
            )
        if settings.delta * population >= 1:
            refuse_in_a_new_run(
                f"With {population:,} clients, --delta={settings.delta:g} would allow one's update "
                f"to be published; set --delta={0.1 / population:.1g} or less."
            )

    def _calibrated(self, dp_accounting: types.ModuleType) -> float:
        settings = self._settings
        try:
            return dp_accounting.calibrate_dp_mechanism(
                self._rdp.RdpAccountant,
                lambda z: self._event(z, settings.horizon),
                settings.target_epsilon,
                settings.delta,
                dp_accounting.ExplicitBracketInterval(0.05, 1e4),
                tol=1e-4,
            )
        except ValueError:
            raise UserError(
                "No noise gives that --target_epsilon; choose a moderate one."
            ) from None

    def epsilon(self, rounds: int) -> float:
        one_round = self._one_round(self.noise_multiplier)
        orders, divergences = one_round.orders, one_round.rdp
        return float(
            self._rdp.compute_epsilon(orders, rounds * divergences, self._settings.delta)[0]
        )

    @property
    def is_exhausted(self) -> bool:
        """Whether another round would pass the budget. A simulation refuses that at the start."""
        return False

    def spend(self) -> None:
        """Counts a round against the budget, where a repeated round would get other noise."""

    def record(self, rounds: int) -> dict[str, float | None]:
        return {
            "epsilon": finite(self.epsilon(rounds)),
            "delta": self._settings.delta,
            "noise_multiplier": self.noise_multiplier,
        }

    def noise(self, like: Sequence[tf.TensorSpec], round_number: int) -> Arrays:
        """Returns the noise that is added to the sum of a round's updates."""
        deviation = self.noise_multiplier * self._settings.update_clip_norm
        sizes = [spec.shape.num_elements() for spec in like]
        values = deviation * self._draws.normal("noise", round_number, sum(sizes))
        parts = np.split(values.astype(np.float32), np.cumsum(sizes)[:-1])
        return tuple(part.reshape(spec.shape) for part, spec in zip(parts, like, strict=True))

    def mean(self, noised_sums: Sequence[tf.Tensor]) -> tuple[tf.Tensor, ...]:
        """Divides by the expected number of clients, since the real one is a secret."""
        return tuple(total / self._settings.clients_per_round for total in noised_sums)
