"""Finds the classes, categories and tokens that are frequent enough to show through the noise.

A client adds noise to the count of each value that it has, and names those that pass a threshold.
The threshold is so high that a value of one row passes only with a small part of delta.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from typing import Annotated

import numpy as np
import pandas as pd

from fedtrain.answers import NoisyValues
from fedtrain.federation.base import Party
from fedtrain.federation.client import Client
from fedtrain.federation.private.measures import Sample, Variable, checked_total
from fedtrain.federation.private.noisy_question import NoisyQuestion, account_of
from fedtrain.federation.statistics import MOST_CATEGORIES, SubjectsByValue
from fedtrain.privacy.accounting import Release
from fedtrain.privacy.budget import Budget
from fedtrain.privacy.defaults import naming_margin
from fedtrain.system.secret_draws import SecretDraws
from fedtrain.tasks import tokens

_MOST_TOKENS = 64  # A text counts for only so many different tokens.


@dataclasses.dataclass(frozen=True)
class FrequentValues:
    """The values that were named, for each variable by its name. Their counts are all 1.

    Attributes:
      harmless: those of the label and of --calendar, which cannot be record numbers.
    """

    harmless: Annotated[SubjectsByValue, NoisyValues()]
    categories: Annotated[SubjectsByValue, NoisyValues(most=MOST_CATEGORIES)]
    tokens: Annotated[SubjectsByValue, NoisyValues(most=0)]

    def of(self, variable: Variable) -> tuple[str, ...]:
        return tuple(sorted((self.harmless | self.categories | self.tokens).get(variable.name, ())))


@dataclasses.dataclass(frozen=True)
class NameFrequentValues(NoisyQuestion[FrequentValues]):
    """Each of the `variables` spends its one of the `shares` of the profile's budget."""

    variables: tuple[Variable, ...]
    shares: tuple[float, ...]
    purpose = "to name its frequent values"

    def empty(self, party: Party) -> FrequentValues:
        return FrequentValues({}, {}, {})

    def cost(self, budget: Budget, client: Client) -> Release:
        return budget.statistics("train", checked_total(self.shares), names_values=True)

    def noisy_answer(self, client: Client, draws: SecretDraws) -> FrequentValues:
        sample, account, found = Sample(client, "train"), account_of(client), self.empty(client)
        clients = list(zip(account.budgets("train"), account.training_rows(), strict=True))
        for place, (variable, share) in enumerate(zip(self.variables, self.shares, strict=True)):
            known = client.rows.examples.formats.get(variable.name)
            unit = known.tokens if known and variable.source == "column" else ""
            is_harmless = variable.source == "label" or (known and known.source)
            kind = found.tokens if unit else found.harmless if is_harmless else found.categories
            named, values = kind.setdefault(variable.name, {}), sample.categories(variable)
            most_per_row = len(self.variables) * (_MOST_TOKENS if unit else 1)
            for number, (budget, rows) in enumerate(clients):
                counts = _counts(values[rows][sample.is_counted[rows]], unit)
                noise = draws.normal(f"names {place}", number, len(counts))
                deviation = budget.statistics("train", share).noise_multiplier
                margin = naming_margin(budget.settings.delta, most_per_row)
                threshold = max(1, client.min_count - 1) + margin * deviation
                named |= dict.fromkeys(counts.index[counts + deviation * noise > threshold], 1)
        return found


def _counts(values: pd.Categorical, unit: str) -> pd.Series:
    """Counts the rows with each value. A text of n tokens counts 1 / sqrt(n) for each of them."""
    counts = pd.Series(values).value_counts().drop("", errors="ignore").loc[lambda rows: rows > 0]
    weights: dict[str, float] = collections.defaultdict(float, {} if unit else counts.to_dict())
    for pieces, rows in zip(tokens.split(counts.index, unit), counts) if unit else ():
        distinct = list(dict.fromkeys(pieces))[:_MOST_TOKENS]
        for token in distinct:
            weights[token] += rows / math.sqrt(len(distinct))
    return pd.Series(weights, dtype=np.float64).sort_index()
