"""Validation and the test: asks the clients for a model's results on their held-out rows."""

from __future__ import annotations

import abc
import dataclasses
from typing import Annotated

import numpy as np
import pandas as pd

from fedtrain.answers import Counts, Sums
from fedtrain.data.rows import Part
from fedtrain.federation import score_bins
from fedtrain.federation.base import Federation, Party, Question, Sendable
from fedtrain.federation.client import Client
from fedtrain.tasks import Task, intervals, thresholds
from fedtrain.tasks.metrics import Metrics, finite
from fedtrain.tasks.moments import Moments
from fedtrain.tasks.rankings import Bins, Scores
from fedtrain.tasks.scoring import Results, Scoring, ScoringSettings


class Model(Sendable, abc.ABC):
    """A trained model, as a client can run it.

    Attributes:
      round: the round or step after which it stands.
    """

    round: int

    @abc.abstractmethod
    def outputs(self, client: Client, part: Part) -> np.ndarray:
        """Returns the outputs for the rows of one part, of which the client has some."""

    def alternatives(self, client: Client, task: Task) -> dict[str, pd.Series]:
        """Returns each client's headline test metric under other models, such as the baselines."""
        return {}


@dataclasses.dataclass(frozen=True)
class AboutAModel:
    """What the questions about a model share.

    Attributes:
      thresholds: those that were chosen on the validation rows, once there are any.
    """

    model: Model
    part: Part
    thresholds: tuple[float, ...]
    kind = "tally"

    @property
    def round(self) -> int:
        return self.model.round

    @property
    def purpose(self) -> str:
        return f"to score its {self.part} rows"

    def task(self, party: Party) -> Task:
        task = party.schema.task
        return task.with_thresholds(self.thresholds) if self.thresholds else task

    def scoring(self, party: Party) -> Scoring:
        return Scoring(self.task(party), party.config.select(ScoringSettings))

    def labels_and_outputs(self, client: Client) -> tuple[np.ndarray, np.ndarray]:
        data, rows = client.data, client.rows.part(self.part)[1]
        if not len(rows):
            return client.schema.task.no_rows()
        y = data.test_y if self.part == "test" else data.y[rows]
        return y, self.model.outputs(client, self.part)


@dataclasses.dataclass(frozen=True)
class ScoreCounts:
    subjects: Annotated[np.ndarray, Counts()]


@dataclasses.dataclass(frozen=True)
class CountScores(AboutAModel, Question[ScoreCounts]):
    """Asks how many subjects have a score in each bin, and nothing about their labels."""

    bins: Bins

    def empty(self, party: Party) -> ScoreCounts:
        return ScoreCounts(np.zeros(sum(map(len, self.bins)), int))

    def answer(self, client: Client) -> ScoreCounts:
        scores = self.task(client).metric_sums(*self.labels_and_outputs(client)).ranking
        assert isinstance(scores, Scores)
        return ScoreCounts(scores.binned(self.bins, client.first_rows(self.part)).subjects)


@dataclasses.dataclass(frozen=True)
class Evaluate(AboutAModel, Question[Results]):
    """Asks for a model's results.

    Attributes:
      bins: those of the scores. With None the answer has each row's score, and passes no gate.
    """

    bins: Bins | None
    keeps_spread: bool
    unit = 2.0**8  # The probabilities in one bin add up to less than 2^28.

    def empty(self, party: Party) -> Results:
        y, outputs = party.schema.task.no_rows()
        last_y = y if party.schema.window and self.part == "test" else None
        return self._results(party, y, outputs, last_y, np.zeros(0, bool))

    def answer(self, client: Client) -> Results:
        y, outputs = self.labels_and_outputs(client)
        last_y = client.data.test_last_y if self.part == "test" else None
        if self.bins is None:
            return self.scoring(client).results(y, outputs, last_y)
        return self._results(client, y, outputs, last_y, client.first_rows(self.part))

    def _results(
        self,
        party: Party,
        y: np.ndarray,
        outputs: np.ndarray,
        last_y: np.ndarray | None,
        is_first: np.ndarray,
    ) -> Results:
        results = self.scoring(party).results(y, outputs, last_y)
        return dataclasses.replace(
            results,
            subjects=np.array(is_first.sum()),
            sums=results.sums.for_a_total(self.bins or (), is_first, self.keeps_spread),
            subjects_in_cells=results.task.metric_sums(y[is_first], outputs[is_first]).cells(),
        )


@dataclasses.dataclass(frozen=True)
class LossSum:
    subjects: Annotated[np.ndarray, Counts()]
    losses: Annotated[Moments, Sums(over="subjects")]


@dataclasses.dataclass(frozen=True)
class MeanLoss(AboutAModel, Question[LossSum]):
    """Asks for the mean of the loss that is trained on."""

    counts_first = False

    def empty(self, party: Party) -> LossSum:
        return LossSum(np.array(0), Moments.of(np.zeros(0)))

    def answer(self, client: Client) -> LossSum:
        y, outputs = self.labels_and_outputs(client)
        loss = np.array(self.scoring(client).objective(y, outputs), float)
        return LossSum(np.array(client.count_subjects()), Moments(len(y), loss, np.zeros(())))


class Evaluation:
    """Evaluates one model on a federation's clients."""

    def __init__(self, federation: Federation, model: Model) -> None:
        self._federation, self._model = federation, model
        self._bins: dict[Part, Bins] = {}

    def results(self, part: Part, task: Task) -> Results:
        """Asks for the results on one part. `task` has the thresholds, once they are chosen."""
        federation, rows = self._federation, self._federation.study.rows[part]
        # Of few rows, the sums of products would tell too much, and give no interval anyway.
        keeps_spread = part == "test" and rows >= intervals.FEWEST_ROWS
        bins = None if federation.has_rows or not rows else self._bins_of(part, task)
        question = Evaluate(self._model, part, task.thresholds_in_use, bins, keeps_spread)
        if not rows:
            return question.scoring(federation).results(*task.no_rows())
        return federation.ask(question)

    def metrics(self, part: Part, task: Task) -> Metrics:
        return self.results(part, task).metrics(min_count=self._federation.min_count)

    def training_loss(self) -> float | None:
        return finite(self._federation.ask(MeanLoss(self._model, "train", ())).losses.mean)

    def _bins_of(self, part: Part, task: Task) -> Bins:
        """Finds a part's bins of scores only once, since two sets could differ by single rows."""
        scores, federation = task.empty_sums().ranking, self._federation

        def count(bins: Bins) -> np.ndarray:
            return federation.ask(CountScores(self._model, part, (), bins)).subjects

        if part not in self._bins and isinstance(scores, Scores):
            cuts = task.thresholds_in_use or (thresholds.USUAL,) * len(task.decided_classes)
            self._bins[part] = score_bins.find(count, scores.columns, cuts, federation.min_count)
        return self._bins.get(part, ())
