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
from fedtrain.federation.groups import Groups, GroupSizes
from fedtrain.tasks import Task, calibration, intervals, small_counts, thresholds
from fedtrain.tasks.metrics import Metrics, finite
from fedtrain.tasks.moments import Moments
from fedtrain.tasks.rankings import Bins, Scores
from fedtrain.tasks.scoring import Results, Scoring, ScoringSettings

_FEWEST_BINS, _MOST_UNCERTAINTY = 6, 0.1
_FROM_BINS = ("auc", "pr_auc", "ece")


class Model(Sendable, abc.ABC):
    """A trained model, as a client can run it.

    Attributes:
      round: the round or step after which it stands.
      is_personal: whether each client has a model of its own.
    """

    round: int
    is_personal = False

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
      groups, group: the rows of the part that count. With None they are those of all the groups.
    """

    model: Model
    part: Part
    thresholds: tuple[float, ...]
    groups: Groups = dataclasses.field(default=Groups(), kw_only=True)
    group: int | None = dataclasses.field(default=None, kw_only=True)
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

    def counted_rows(self, client: Client) -> np.ndarray | slice:
        return (
            self.groups.rows_of(self.group, client, self.part) if self.groups.names else slice(None)
        )

    def first_rows(self, client: Client) -> np.ndarray:
        return client.first_rows(self.part, self.counted_rows(client))

    def labels_and_outputs(self, client: Client) -> tuple[np.ndarray, np.ndarray]:
        data, rows = client.data, client.rows.part(self.part)[1]
        if not len(rows):
            return client.schema.task.no_rows()
        y = data.test_y if self.part == "test" else data.y[rows]
        counted = self.counted_rows(client)
        return y[counted], self.model.outputs(client, self.part)[counted]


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
        return ScoreCounts(scores.binned(self.bins, self.first_rows(client)).subjects)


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
        last_y = None if last_y is None else last_y[self.counted_rows(client)]
        if self.bins is None:
            return self.scoring(client).results(y, outputs, last_y)
        return self._results(client, y, outputs, last_y, self.first_rows(client))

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
class CalibrationSums:
    subjects: Annotated[np.ndarray, Counts()]
    sums: Annotated[np.ndarray, Sums(over="subjects")]


@dataclasses.dataclass(frozen=True)
class Recalibrate(AboutAModel, Question[CalibrationSums]):
    """Asks for the sums of one step of `calibration.slope_and_intercept`."""

    coefficients: np.ndarray

    @property
    def counts_key(self) -> str:
        return f"Recalibrate {self.part} of {self.group}"

    def empty(self, party: Party) -> CalibrationSums:
        return CalibrationSums(np.array(0), calibration.sums_of(*np.zeros((2, 0)))(np.zeros(3)))

    def answer(self, client: Client) -> CalibrationSums:
        scores = self.task(client).metric_sums(*self.labels_and_outputs(client)).ranking
        assert isinstance(scores, Scores)
        subjects = np.array(self.first_rows(client).sum())
        return CalibrationSums(subjects, scores.recalibration_sums()(self.coefficients))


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
    """Evaluates one model on a federation's clients, or on those of their rows that have groups."""

    def __init__(self, federation: Federation, model: Model, groups: Groups | None = None) -> None:
        self._federation, self._model, self._groups = federation, model, groups or Groups()
        self._bins: dict[Part, Bins] = {}

    def results(self, part: Part, task: Task) -> Results:
        """Asks for the results on one part. `task` has the thresholds, once they are chosen."""
        federation, rows = self._federation, self._federation.study.scored_rows(part)
        # Of few rows, the sums of products would tell too much, and give no interval anyway.
        keeps_spread = part == "test" and rows >= intervals.FEWEST_ROWS
        bins = None if federation.has_rows or not rows else self._bins_of(part, task)
        question = Evaluate(
            self._model, part, task.thresholds_in_use, bins, keeps_spread, groups=self._groups
        )
        if not rows:
            return question.scoring(federation).results(*task.no_rows())
        return self._asked(question)

    def _asked(self, question: Evaluate) -> Results:
        """Across sites, it also fits the calibration's slope for a test that has enough rows."""
        federation, results = self._federation, self._federation.ask(question)
        is_wanted = question.keeps_spread and not federation.has_rows
        if not (is_wanted and results.sums.can_be_recalibrated(federation.min_count)):
            return results

        def sums_at(coefficients: np.ndarray) -> np.ndarray:
            rows = (self._model, question.part, (), coefficients)
            return federation.ask(
                Recalibrate(*rows, groups=self._groups, group=question.group)
            ).sums

        sums = results.sums.recalibrated(calibration.slope_and_intercept(sums_at))
        return dataclasses.replace(results, sums=sums)

    def metrics(self, part: Part, task: Task) -> Metrics:
        return self.results(part, task).metrics(min_count=self._federation.min_count)

    def training_loss(self) -> float | None:
        return finite(self._federation.ask(MeanLoss(self._model, "train", ())).losses.mean)

    def _bins_of(self, part: Part, task: Task) -> Bins:
        """Finds a part's bins of scores only once, since two sets could differ by single rows."""
        scores, federation = task.empty_sums().ranking, self._federation

        def count(bins: Bins) -> np.ndarray:
            question = CountScores(self._model, part, (), bins, groups=self._groups)
            return federation.ask(question).subjects

        if part not in self._bins and isinstance(scores, Scores):
            k = federation.min_count
            self._bins[part] = score_bins.find(count, scores.columns, _cuts(task), k)
        return self._bins.get(part, ())

    def metrics_by_group(self, task: Task, sizes: GroupSizes) -> dict[str, Metrics]:
        """Returns the test metrics of each named group."""
        k, each = self._federation.min_count, {}
        for group, bins in self._bins_by_group(task, sizes).items():
            keeps_spread = bool(sizes.rows[group] >= intervals.FEWEST_ROWS)
            question = Evaluate(
                self._model, "test", task.thresholds_in_use, bins, keeps_spread,
                groups=self._groups, group=group,
            )  # fmt: skip
            each[group] = self._asked(question)
        # The total less the other groups would give away what one group alone has rounded.
        is_rounded = any(results.has_small_counts(k) for results in each.values())
        return {
            name: _without_coarse_figures(each[group].metrics(True, k, is_rounded), each[group])
            for group, name in enumerate(self._groups.names)
        }

    def _bins_by_group(self, task: Task, sizes: GroupSizes) -> dict[int, Bins | None]:
        """Gives the large groups common bins, and each small one a single bin."""
        present, federation = np.flatnonzero(sizes.rows).tolist(), self._federation
        if federation.has_rows or not (fine := self._bins_of("test", task)):
            return dict.fromkeys(present, None if federation.has_rows else ())
        # The small ones together are the total less the others, so they need enough subjects too.
        k = federation.min_count
        is_small = small_counts.to_withhold(sizes.rows, sizes.subjects, _FEWEST_BINS * k * (k > 1))
        questions = (
            CountScores(self._model, "test", (), fine, groups=self._groups, group=group)
            for group in present
        )
        counts = np.array([federation.ask(question).subjects for question in questions])
        counts = np.vstack([counts[~is_small[present]], counts[is_small[present]].sum(axis=0)])
        common = score_bins.common(fine, counts, _cuts(task), k)
        return {n: (np.zeros(1),) * len(fine) if is_small[n] else common for n in present}


def _cuts(task: Task) -> tuple[float, ...]:
    return task.thresholds_in_use or (thresholds.USUAL,) * len(task.decided_classes)


def _without_coarse_figures(metrics: Metrics, results: Results) -> Metrics:
    """Withholds the figures that rest on bins of scores, where those are too few."""
    if not (bounds := results.sums.uncertainties()):
        return metrics
    if bounds["auc"] <= _MOST_UNCERTAINTY:
        return metrics | {"approximate": bounds}
    ranges = {name: ends for name, ends in metrics["intervals"].items() if name not in _FROM_BINS}
    return metrics | {name: None for name in _FROM_BINS if name in metrics} | {"intervals": ranges}
