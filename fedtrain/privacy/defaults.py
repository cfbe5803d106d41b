"""Chooses a private run's length, batches and rate, and shares out its profile's budget.

All of it follows from public numbers: the budget, the clients' sizes and the kinds of columns. The
constants were chosen on public data sets, which docs/privacy.md lists.
"""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from fedtrain.config import Config
from fedtrain.data.schema import Schema
from fedtrain.errors import UserError, listing
from fedtrain.privacy.budget import NAMING_SHARE, BudgetSettings, precision_for

log = logging.getLogger(__name__)

# A signal is a number of rows, over the noise that a count of them gets from the whole budget.
_LEAST_SIGNAL_OF_A_CLIENT, _WEAK_SIGNAL_OF_A_CLIENT, _LEAST_SIGNAL = 5, 20, 15
_FEWEST_ROUNDS, _MOST_ROUNDS, _MOST_STEPS = 20, 40, 1200
_LONGEST_STEP = 2.0
_LENGTH_TO_CONVERGE = 8  # This is the length of all steps together, in clipping norms.
_PIXELS_PER_COLUMN = 6  # A standardised column has about the mean square of so many pixels.
# The profile aims to name a class or a category that this share of the largest client's rows has,
# and to know a mean to this share of its column's range.
_RAREST_CLASS, _RAREST_CATEGORY, _ERROR_OF_A_MEAN = 0.01, 0.03, 0.003
_MOST_FOR_CLASSES, _MOST_FOR_CATEGORIES, _MOST_FOR_NUMBERS = 0.25, 0.1, 0.3
_LEAST_SHARE = 0.005


class Shares(NamedTuple):
    """How much goes to naming the classes, to naming the categories, and to counts and means."""

    classes: float
    categories: float
    numbers: float


def naming_margin(delta: float, values: int) -> float:
    """Returns by how many standard deviations of its noise a count must pass, to name its value.

    `values` is how many values one row can hold.
    """
    return float(-special.ndtri(NAMING_SHARE * delta / values))


@dataclasses.dataclass(frozen=True)
class Planning:
    """The public numbers of a private study.

    Attributes:
      sizes: the training rows of each client, by its name.
    """

    config: Config
    sizes: Mapping[str, int]

    @property
    def precision(self) -> float:
        """The whole budget. Without a target it follows from the choices here, so it is a guess."""
        config = self.config
        if config.target_epsilon:
            return precision_for(config.target_epsilon, config.delta)
        assert config.noise_multiplier is not None
        return config.noise_multiplier**-2

    def signal_of(self, rows: float) -> float:
        """Returns the signal of so many rows in a total, to which every client adds its noise."""
        return rows * math.sqrt(self.precision / len(self.sizes))

    @property
    def signal(self) -> float:
        return self.signal_of(sum(self.sizes.values()))

    @property
    def _budget(self) -> str:
        name = "target_epsilon" if self.config.target_epsilon else "noise_multiplier"
        return f"--{name}={getattr(self.config, name):g}"

    def check_sizes(self, names_classes: bool) -> None:
        """Refuses clients that are too small for the budget, before any of it is spent."""
        delta, largest, noise = self.config.delta, max(self.sizes.values()), self.precision**-0.5
        if delta * largest >= 1:
            raise UserError(
                f"With {largest:,} rows at a client, --delta={delta:g} would allow one to be "
                f"published; set --delta={0.1 / largest:.1g} or less."
            )

        def below(signal: float) -> list[str]:
            return [f"{name} ({n:,})" for name, n in self.sizes.items() if n < signal * noise]

        remedy = "Nothing has been spent. Allow a larger epsilon, or bring more rows"
        if small := below(_LEAST_SIGNAL_OF_A_CLIENT):
            raise UserError(
                f"Client {listing(small, 4)} is too small for {self._budget}, which needs "
                f"{math.ceil(_LEAST_SIGNAL_OF_A_CLIENT * noise):,} training rows at each. {remedy} "
                "or fewer clients."
            )
        if self.signal < _LEAST_SIGNAL:
            rows = sum(self.sizes.values())
            raise UserError(
                f"{rows:,} training rows are too small a set for {self._budget}: the noise of "
                f"{len(self.sizes):,} client(s) would drown fewer than "
                f"{math.ceil(rows * _LEAST_SIGNAL / self.signal):,}. {remedy}."
            )
        share = min(_MOST_FOR_CLASSES, self.config.profile_share or 1)
        needed = 2 * (naming_margin(delta, 1) + 1) * noise / math.sqrt(share)
        if names_classes and largest < needed:
            raise UserError(
                f"Every client is too small for {self._budget}: naming even two equal classes "
                f"needs {math.ceil(needed):,} training rows at one, and the largest has "
                f"{largest:,}. {remedy}, or name the classes in --classes."
            )
        if weak := below(_WEAK_SIGNAL_OF_A_CLIENT):
            log.warning(
                "Client %s is small for %s, and may add more noise than it teaches.",
                listing(weak, 4), self._budget,
            )  # fmt: skip

    def shares(self, names_classes: bool, categories: int, numbers: int) -> Shares:
        """Returns the shares of the whole budget that a profile of so many columns is worth."""
        margin = naming_margin(self.config.delta, categories + 1)
        named = margin**2 / max(self.sizes.values()) ** 2 / self.precision
        wanted = (
            (names_classes, named / _RAREST_CLASS**2, _MOST_FOR_CLASSES),
            (categories, named / _RAREST_CATEGORY**2, _MOST_FOR_CATEGORIES),
            (numbers, 4 / (_ERROR_OF_A_MEAN * self.signal) ** 2, _MOST_FOR_NUMBERS),
        )
        classes, of_categories, of_numbers = (
            float(np.clip(count * each, _LEAST_SHARE * bool(count), most))
            for count, each, most in wanted
        )
        return Shares(classes, of_categories, max(of_numbers, _LEAST_SHARE))

    def with_length(self) -> Config:
        """Resolves --rounds, --horizon and --sampling_rate. Under them a round is one epoch."""
        steps, config = min(self.signal / 5, _MOST_STEPS), self.config
        rounds = _MOST_ROUNDS if steps > 10 * _MOST_ROUNDS else _FEWEST_ROUNDS
        config = config.with_defaults(rounds=rounds, clients_per_round=len(self.sizes))
        config = config.with_defaults(horizon=config.rounds)
        per_epoch = max(1, round(steps / config.horizon / config.local_epochs))
        return config.with_defaults(sampling_rate=1 / per_epoch)

    def with_step_size(self, schema: Schema) -> Config:
        """Resolves --clip_norm and --learning_rate.

        The noise in each weight ends up as the length of all steps together, over the signal. So
        that length is made proportional to the signal, and shorter where many inputs add noise up.
        """
        config, median = self.config, int(np.median(list(self.sizes.values())))
        steps = config.horizon * config.select(BudgetSettings).steps_for(median)
        columns = sum(not column.is_constant for column in schema.columns)
        inputs = _PIXELS_PER_COLUMN * columns or math.prod(schema.input_shape)
        step = min(self.signal / math.sqrt(inputs) / steps, _LONGEST_STEP)
        is_flat = len(schema.input_shape) == 1 and not schema.tokenizer
        config = config.with_defaults(
            clip_norm=_clip_norm(inputs, step * steps) if is_flat else 1.0
        )
        # The other optimisers divide by the gradients' size, so clipping does not shorten a step.
        rates = {"sgd": step / config.clip_norm, "momentum": step / config.clip_norm / 10}
        rate = rates.get(config.optimizer, 0.01 if config.optimizer == "adam" else 0.1)
        return config.with_defaults(learning_rate=float(f"{rate:.2g}"))


def _clip_norm(inputs: int, length: float) -> float:
    """Returns about the gradient's norm of a row on which a linear model is surely wrong.

    Clipping below that weakens the rows of a rare outcome, so its risk comes out far too low. But a
    larger norm needs a lower rate, so it is up to halved where the steps' whole `length` is short.
    """
    unclipped = math.sqrt(2 * (inputs / _PIXELS_PER_COLUMN + 1))
    return float(f"{np.clip(length / _LENGTH_TO_CONVERGE, unclipped / 2, unclipped):.2g}")
