"""Works out a client's noise from a study's flags and its own number of rows.

A real site does this for itself, so it takes neither its noise nor its epsilon on trust.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypedDict

from scipy import optimize

from fedtrain.errors import UserError
from fedtrain.privacy import accounting
from fedtrain.privacy.accounting import Purpose, Release
from fedtrain.tasks.metrics import finite

NAMING_SHARE = 1e-3  # This share of delta is the chance of naming a value that one row has.
_TOLERANCE = 1e-3


@dataclasses.dataclass(frozen=True)
class BudgetSettings:
    """The options that size the noise. A description spends all its budget on the profile."""

    purpose: str
    target_epsilon: float | None
    noise_multiplier: float | None
    delta: float
    profile_share: float
    sampling_rate: float | None
    batch_size: int | None
    local_epochs: int
    local_steps: int | None
    horizon: int

    @property
    def trains(self) -> bool:
        return self.purpose == "train"

    def rate_for(self, rows: int) -> float:
        """Returns the chance that a row of a client with so many is in a step's batch."""
        return self.sampling_rate or min(1.0, (self.batch_size or rows) / rows)

    def steps_for(self, rows: int) -> int:
        """Returns the steps in a round of a client with so many rows."""
        return self.local_steps or self.local_epochs * math.ceil(1 / self.rate_for(rows) - 1e-9)


class Spending(TypedDict):
    """What summary.json says of one client. `spent` has the epsilon of each purpose alone."""

    epsilon: float | None
    noise_multiplier: float | None
    sampling_rate: float | None
    steps: int
    spent: dict[str, float | None]


@dataclasses.dataclass(frozen=True)
class Budget:
    """One client's budget for one study.

    The precision of a Gaussian mechanism is one over its squared noise multiplier. Precisions add
    up, so a question can spend a share of one.

    Attributes:
      rows: its training rows, or all its rows if it does not train.
    """

    settings: BudgetSettings
    rows: int

    @property
    def sampling_rate(self) -> float:
        return self.settings.rate_for(self.rows)

    @property
    def steps_per_round(self) -> int:
        return self.settings.steps_for(self.rows)

    @property
    def _steps(self) -> int:
        return self.settings.horizon * self.steps_per_round

    @property
    def precision(self) -> float:
        """What each part of the rows may spend. Without a target it is what training takes."""
        settings = self.settings
        if settings.target_epsilon:
            return precision_for(settings.target_epsilon, settings.delta)
        assert settings.noise_multiplier is not None
        return accounting.rough_precision(
            settings.noise_multiplier, self.sampling_rate, self._steps
        )

    def statistics(self, part: str, share: float = 1.0, names_values: bool = False) -> Release:
        """Returns the release that spends a share of the profile's budget, or a held-out part's."""
        purpose: Purpose = "profile" if part == "train" else "evaluation"
        if part == "train" and self.settings.trains:
            share *= self.settings.profile_share
        delta = NAMING_SHARE * self.settings.delta * names_values
        return Release(purpose, part, (share * self.precision) ** -0.5, delta=delta)

    @property
    def noise_multiplier(self) -> float:
        """The noise of a training step: as it was given, or what spends the rest of the target."""
        settings = self.settings
        if settings.noise_multiplier:
            return settings.noise_multiplier
        assert settings.target_epsilon is not None
        profile = self.statistics("train", names_values=True)
        steps = (self.sampling_rate, self._steps)
        return _noise_for_steps(profile, *steps, settings.target_epsilon, settings.delta)

    def training(self, steps: int) -> Release:
        return Release("training", "train", self.noise_multiplier, self.sampling_rate, steps)

    def planned(self, parts: Iterable[str], rounds: int) -> list[Release]:
        """Returns all that a study of so many rounds will ask about these parts of the rows."""
        parts = list(parts)
        releases = [self.statistics(part, names_values=part == "train") for part in parts]
        if "train" in parts and self.settings.trains:
            releases.append(self.training(rounds * self.steps_per_round))
        return releases


def check_target(settings: BudgetSettings, sizes: Iterable[int], rounds: int) -> None:
    """Refuses a run in which a client of one of these sizes would pass --target_epsilon."""
    if not (target := settings.target_epsilon):
        return
    if rounds > settings.horizon:
        raise UserError(
            f"--target_epsilon={target:g} is spent by round {settings.horizon}, its --horizon, so "
            f"there is none for {rounds} rounds; lower --rounds, or start a new run."
        )
    for rows in set(sizes):
        spent = accounting.epsilon(
            Budget(settings, rows).planned(["train"], rounds), settings.delta
        )
        if spent > target:
            raise UserError(
                f"{rounds} rounds would spend epsilon {spent:.4g}, past --target_epsilon="
                f"{target:g}; lower --rounds, or raise --noise_multiplier."
            )


def spending(releases: Iterable[Release], delta: float) -> Spending:
    """Summarises one client's releases in one study."""
    releases = list(releases)
    training = [release for release in releases if release.purpose == "training"]
    return Spending(
        epsilon=finite(accounting.epsilon(releases, delta)),
        noise_multiplier=training[-1].noise_multiplier if training else None,
        sampling_rate=training[-1].sampling_rate if training else None,
        steps=sum(release.steps for release in training),
        spent={
            purpose: finite(
                accounting.epsilon((r for r in releases if r.purpose == purpose), delta)
            )
            for purpose in accounting.PURPOSES
        },
    )


def summarised(by_client: Mapping[str, Spending], delta: float) -> dict[str, object]:
    """Returns the `privacy` of a summary. A row is at one client, so the largest epsilon holds."""
    epsilons = [own["epsilon"] for own in by_client.values()]
    epsilon = None if None in epsilons else max(filter(None, epsilons), default=0.0)
    return {"unit": "row", "epsilon": epsilon, "delta": delta, "clients": dict(by_client)}


@functools.cache
def precision_for(epsilon: float, delta: float) -> float:
    """Returns the precision of the one Gaussian mechanism that spends a whole budget."""

    def spent(noise: float) -> float:
        release = Release("profile", "train", noise, delta=NAMING_SHARE * delta)
        return accounting.epsilon([release], delta)

    guess = max(math.sqrt(math.log(1 / delta)) / epsilon, epsilon**-0.5)
    return _least_noise(spent, epsilon, guess) ** -2


@functools.cache
def _noise_for_steps(
    profile: Release, sampling_rate: float, steps: int, epsilon: float, delta: float
) -> float:
    def spent(noise: float) -> float:
        training = Release("training", "train", noise, sampling_rate, steps)
        return accounting.epsilon([profile, training], delta)

    left = precision_for(epsilon, delta) - profile.noise_multiplier**-2
    guess = math.log1p(left / steps / sampling_rate**2) ** -0.5
    return _least_noise(spent, epsilon, guess)


def _least_noise(spent: Callable[[float], float], epsilon: float, guess: float) -> float:
    """Returns a noise multiplier that spends just under `epsilon`."""

    def excess(log_noise: float) -> float:
        return min(spent(math.exp(log_noise)) / epsilon, 1e6) - 1 + _TOLERANCE

    low = high = math.log(guess)
    while excess(high) > 0:
        low, high = high, high + 0.25
        if high > math.log(1e7):
            raise UserError("No noise gives that --target_epsilon; choose a moderate one.")
    while excess(low) <= 0:
        low, high = low - 0.25, low
    found = optimize.brentq(excess, low, high, xtol=_TOLERANCE / 4)
    while excess(found) > _TOLERANCE / 2:
        found += _TOLERANCE
    return math.exp(found)
