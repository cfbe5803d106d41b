"""The one question for noisy counts and sums, and the measures that it can hold.

A measure adds up a vector of length 1 at most for each row, so Gaussian noise of one over the root
of a precision hides any row. That holds whatever values the coordinator has put into its fields.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import numpy as np
import pandas as pd

from fedtrain import tasks
from fedtrain.answers import NoisySums
from fedtrain.data.labels import lacks_label
from fedtrain.data.rows import Part
from fedtrain.data.tables import cells
from fedtrain.errors import RunError
from fedtrain.federation.base import Federation, Party, Refused, Sendable
from fedtrain.federation.client import Client
from fedtrain.federation.evaluation import AboutAModel
from fedtrain.federation.groups import Groups
from fedtrain.federation.private.noisy_question import NoisyQuestion, account_of
from fedtrain.privacy.accounting import Release
from fedtrain.privacy.budget import Budget
from fedtrain.system.secret_draws import SecretDraws
from fedtrain.tasks import tokens
from fedtrain.tasks.metric_sums import NamedArrays


@dataclasses.dataclass(frozen=True)
class Variable:
    """Something that each row has: a column, one of its labels, its group, or a model's figure."""

    source: Literal["column", "label", "group", "figure"]
    name: str = ""


@dataclasses.dataclass(frozen=True)
class Scored(AboutAModel, Sendable):
    """A model whose results are measured."""


class Sample:
    """The rows of one part that count. A row without a label is a blank, which adds nothing."""

    def __init__(self, client: Client, part: Part, scored: Scored | None = None) -> None:
        self._client, self._part, self.scored = client, part, scored
        self._examples, self._rows = client.rows.part(part)
        self.is_counted = np.ones(len(self._rows), bool)
        if client.rows.reading.has_labels:
            self.is_counted = ~lacks_label(self._examples.labels.take(self._rows, axis=0))

    @functools.cached_property
    def labels_and_outputs(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.scored is not None
        return dataclasses.replace(self.scored, part=self._part).labels_and_outputs(self._client)

    @functools.cached_property
    def _figures(self) -> NamedArrays:
        assert self.scored is not None
        return self.scored.scoring(self._client).figures_by_row(*self.labels_and_outputs)

    def numbers(self, variable: Variable) -> np.ndarray:
        """Returns a value for each of the part's rows, or NaN. A text is 1 if it has no spaces."""
        if variable.source == "figure":
            return self._figures[variable.name].astype(np.float64)
        if variable.source == "label":
            return self._examples.labels[self._rows, int(variable.name)]
        if self._examples.formats[variable.name].kind in ("text", "tokens", "embedding"):
            texts = self.categories(variable)
            distinct = pd.Series(texts.categories, dtype=cells.TEXT)
            is_unspaced = cells.occurrences(distinct, tokens.UNSPACED) > 0
            return np.where(distinct == "", np.nan, is_unspaced)[texts.codes]
        return self._client.numbers(variable.name, self._part)

    def categories(self, variable: Variable) -> pd.Categorical:
        """Returns a text for each of the part's rows, or ""."""
        examples = self._examples
        whole = {"label": examples.labels, "group": examples.groups}.get(variable.source)
        return pd.Categorical(examples.features[variable.name] if whole is None else whole)[
            self._rows
        ]


class Measure(Sendable, abc.ABC):
    @abc.abstractmethod
    def size(self, party: Party) -> int: ...

    @abc.abstractmethod
    def terms(self, sample: Sample, party: Party) -> tuple[np.ndarray, np.ndarray | float]:
        """Returns for each row the places to which it adds, or -1, and how much it adds to each."""


@dataclasses.dataclass(frozen=True)
class Levels(Measure):
    """Counts the rows with each of the `names`, then those with another value, and with none."""

    variable: Variable
    names: tuple[str, ...]

    def size(self, party: Party) -> int:
        return len(self.names) + 2

    def terms(self, sample: Sample, party: Party) -> tuple[np.ndarray, float]:
        values, others = sample.categories(self.variable), len(self.names)
        if self.variable.source == "label" and others > 1:  # 1 and 1.0 are one class.
            places = tasks.of_classes(self.names).encode(pd.Series(values)).clip(max=others)
        else:
            places = pd.Index(self.names).get_indexer(values.categories)[values.codes]
        return np.where(values == "", others + 1, np.where(places < 0, others, places))[:, None], 1


@dataclasses.dataclass(frozen=True)
class Bins(Measure):
    """Counts the values up to each of the `edges`, and those above the last."""

    variable: Variable
    edges: np.ndarray

    def size(self, party: Party) -> int:
        return len(self.edges) + 1

    def terms(self, sample: Sample, party: Party) -> tuple[np.ndarray, float]:
        values = sample.numbers(self.variable)
        return np.where(np.isnan(values), -1, np.sort(self.edges).searchsorted(values))[:, None], 1


@dataclasses.dataclass(frozen=True)
class ClippedMoments(Measure):
    """Adds up `WEIGHTS` times 1, u and u^2 - 1/2, where u is -1 at `low` and 1 at `high`."""

    variable: Variable
    low: float
    high: float

    WEIGHTS = np.array([0.7, 1, 1]) / math.sqrt(0.7**2 + 1 + 0.5**2)

    def size(self, party: Party) -> int:
        return 3

    def terms(self, sample: Sample, party: Party) -> tuple[np.ndarray, np.ndarray]:
        shares = (sample.numbers(self.variable) - self.low) / (self.high - self.low)
        u = (2 * shares - 1).clip(-1, 1)
        places = np.where(np.isnan(u)[:, None], -1, np.arange(3))
        return places, np.column_stack([np.ones(len(u)), u, u**2 - 0.5]) * self.WEIGHTS


@dataclasses.dataclass(frozen=True)
class ScoreTables(Measure):
    """Counts the tables of the task's `NoisyScoring`, each over the root of their number."""

    edges: np.ndarray

    def size(self, party: Party) -> int:
        return math.prod(party.schema.task.noisy_scoring().shape(self.edges))

    def terms(self, sample: Sample, party: Party) -> tuple[np.ndarray, float]:
        assert sample.scored is not None
        scoring = sample.scored.task(party).noisy_scoring()
        places = scoring.cells(*sample.labels_and_outputs, self.edges)
        count = places.shape[1]
        offsets = np.arange(count) * (self.size(party) // count)
        return np.where(places < 0, -1, places + offsets), count**-0.5


@dataclasses.dataclass(frozen=True)
class NoisyTotals:
    """The noisy sums of all the measures, with a row for each group.

    Attributes:
      rows: the public number of rows.
      variance: that of the noise in a measure whose share is 1.
    """

    values: Annotated[np.ndarray, NoisySums()]
    rows: Annotated[int, NoisySums()]
    variance: Annotated[float, NoisySums()]


@dataclasses.dataclass(frozen=True)
class AddUpWithNoise(NoisyQuestion[NoisyTotals]):
    """Asks for some measures, each of which spends its one of the `shares` of the part's budget.

    Attributes:
      stage: sets its noise apart from that of the run's other questions.
    """

    stage: str
    measures: tuple[Measure, ...]
    shares: tuple[float, ...]
    groups: Groups
    scored: Scored | None
    part: Part = "train"
    unit = 2.0**10  # A client's count is below 2^30.

    @property
    def kind(self) -> str:  # type: ignore[override]
        return "tally" if self.scored else "profile"

    @property
    def purpose(self) -> str:
        return f"to score its {self.part} rows" if self.scored else "to add up its rows with noise"

    @property
    def round(self) -> int | None:
        return self.scored.round if self.scored else None

    def empty(self, party: Party) -> NoisyTotals:
        size = sum(measure.size(party) for measure in self.measures)
        return NoisyTotals(np.zeros((self.groups.count, size), np.float32), 0, 0.0)

    def cost(self, budget: Budget, client: Client) -> Release:
        return budget.statistics(self.part, checked_total(self.shares))

    def noisy_answer(self, client: Client, draws: SecretDraws) -> NoisyTotals:
        sample, found = Sample(client, self.part, self.scored), []
        groups = np.where(sample.is_counted, self.groups.numbers(client, self.part), -1)[:, None]
        # The noise of several simulated clients adds up to one Gaussian of this variance.
        budgets = account_of(client).budgets(self.part)
        variance = sum(budget.statistics(self.part).noise_multiplier ** 2 for budget in budgets)
        for number, (measure, share) in enumerate(zip(self.measures, self.shares, strict=True)):
            with np.errstate(all="ignore"):
                (places, amounts), size = measure.terms(sample, client), measure.size(client)
            counts = (places >= 0) & (groups >= 0)
            flat, amounts = groups * size + places, np.broadcast_to(amounts, places.shape)
            sums = np.bincount(flat[counts], amounts[counts], self.groups.count * size)
            noise = draws.normal(f"{self.part} {self.stage} {number}", self.round or 0, len(sums))
            found.append((sums + math.sqrt(variance / share) * noise).reshape(-1, size))
        return NoisyTotals(np.hstack(found).astype(np.float32), len(groups), variance)


def checked_total(shares: Sequence[float]) -> float:
    if not (shares and all(0 < share < math.inf for share in shares)):
        raise Refused("The coordinator asks for noise of a size that cannot be.", "option")
    return math.fsum(shares)


class Noisy(NamedTuple):
    """The total of one measure over some rows, and the standard deviation of each value's noise."""

    values: np.ndarray
    noise: float
    rows: int


class NoTotal(RunError):
    """Too few sites have answered, which they refuse to do once their budget is spent."""


@dataclasses.dataclass
class Asker:
    """Asks for measures of one part's rows, until `left` of the part's budget is spent."""

    federation: Federation
    part: Part
    left: float
    scored: Scored | None = None

    def ask(
        self,
        stage: str,
        share: float,
        weighted: Sequence[tuple[Measure, float]],
        groups: Groups | None = None,
    ) -> list[Noisy]:
        """Spends a `share` of what is left, which is divided among the measures by their weights.

        Returns:
          The total of each. With `groups`, its values have a row for each group.
        """
        if not weighted:
            return []
        measures, weights = zip(*weighted, strict=True)
        shares = tuple(self.left * share * weight / sum(weights) for weight in weights)
        self.left *= 1 - share
        question = AddUpWithNoise(
            stage, measures, shares, groups or Groups(), self.scored, self.part
        )
        if (total := self.federation.collect(question).total) is None:
            raise NoTotal(f"Too few sites were able {question.purpose}, for the reasons above.")
        ends = np.cumsum([measure.size(self.federation) for measure in measures])[:-1]
        # float32 rounds the sums, which is all the noise there is under a very large budget.
        return [
            Noisy(
                values if groups else values[0],
                math.hypot(math.sqrt(total.variance / own), 1e-7 * total.rows),
                total.rows,
            )
            for values, own in zip(np.split(total.values.astype(float), ends, axis=1), shares)
        ]
