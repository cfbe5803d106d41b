"""Validation and the test under privacy per row, with intervals that include the noise."""

from __future__ import annotations

import dataclasses
import logging
import math
from typing import NamedTuple, TypedDict

import numpy as np

from fedtrain.config import Config
from fedtrain.data.rows import Part
from fedtrain.errors import UserError
from fedtrain.federation.base import Federation
from fedtrain.federation.evaluation import Model
from fedtrain.federation.private import ranges
from fedtrain.federation.private.measures import (
    Asker,
    Measure,
    NoTotal,
    Scored,
    ScoreTables,
    Variable,
)
from fedtrain.federation.private.ranges import Estimate, Range
from fedtrain.privacy.defaults import Planning
from fedtrain.runs import storage
from fedtrain.runs.directory import RunDirectory
from fedtrain.tasks import Task
from fedtrain.tasks.metrics import CUSTOM_LOSS, Metrics, Selection, finite
from fedtrain.tasks.rankings import Histogram

log = logging.getLogger(__name__)

_FEWEST_BINS, _MOST_BINS = 4, 64
_SHARE_OF_TABLES = 0.6
_RESAMPLES = 1000


class Measured(TypedDict):
    """The noisy totals of one evaluation, as privacy.json keeps them.

    Attributes:
      share: what it has spent of its part's budget.
      cells: the flattened tables of the task's `NoisyScoring`, whose noise is `noise`.
      figures: the `Estimate` of each figure that shows through the noise.
    """

    part: Part
    step: int
    share: float
    rows: int
    edges: list[float]
    cells: list[float]
    noise: float
    figures: dict[str, list[float]]


class Evaluations:
    """All that a run has measured. It is stored, so that nothing must be paid for twice."""

    def __init__(self, run: RunDirectory) -> None:
        self._path = run.privacy
        self.all: list[Measured] = []
        if self._path.exists():
            self.all = storage.read_json(self._path)["evaluations"]

    def roll_back(self, step: int) -> None:
        """Forgets those after a step. A simulation repeats them exactly, and a site counts them."""
        if step and not self._path.exists():
            raise UserError(f"{self._path} is missing, which counts the budget; restore it.")
        self._write([each for each in self.all if each["step"] <= step])

    def add(self, measured: Measured) -> None:
        self._write([*self.all, measured])

    def _write(self, evaluations: list[Measured]) -> None:
        self.all = evaluations
        storage.write_json(self._path, {"evaluations": evaluations})

    def spent(self, part: Part) -> float:
        return math.fsum(each["share"] for each in self.all if each["part"] == part)


class NoisyResults(NamedTuple):
    """A model's noisy results on one part. It serves as its own `sums`."""

    task: Task
    measured: Measured
    has_custom_loss: bool

    @property
    def sums(self) -> NoisyResults:
        return self

    @property
    def _edges(self) -> np.ndarray:
        return np.array(self.measured["edges"])

    @property
    def _cells(self) -> np.ndarray:
        return np.reshape(self.measured["cells"], self.task.noisy_scoring().shape(self._edges))

    @property
    def ranking(self) -> Histogram | None:
        return self.task.noisy_scoring().ranking(self._cells, self._edges)

    def uncertainties(self) -> dict[str, float]:
        return {}  # The intervals include what the bins leave open.

    def metrics(self, with_intervals: bool = False, min_count: int = 1) -> Metrics:
        """Returns the metrics. The noise hides small counts, so `min_count` has no effect."""
        task, scoring, rows = self.task, self.task.noisy_scoring(), self.measured["rows"]
        found = task.score(*task.no_rows()) | ({CUSTOM_LOSS: None} if self.has_custom_loss else {})
        if rows:
            figures = self._figures(np.zeros(2))
            found |= scoring.tables(self._cells, self._edges, *figures)
            found |= {name: finite(v) for name, v in self._scalars(self._cells, figures).items()}
        intervals = {"intervals": self._intervals() if rows else {}} if with_intervals else {}
        return found | {"num_examples": rows} | intervals

    def _figures(self, deviations: np.ndarray) -> tuple[dict[str, float], dict[str, float]]:
        """Returns the figures' means and variances, each moved by so many standard errors."""
        names = [*self.task.noisy_scoring().bounds, *[CUSTOM_LOSS] * self.has_custom_loss]
        means, variances = dict.fromkeys(names, math.nan), dict.fromkeys(names, math.nan)
        for name, stored in self.measured["figures"].items():
            own = Estimate(*stored)
            count = max(own.rows, 1)
            by_chance = math.sqrt((own.variance + own.variance_error) / count)
            means[name] = own.mean + deviations[0] * math.hypot(own.mean_error, by_chance)
            error = math.hypot(own.variance_error, own.variance * math.sqrt(2 / count))
            variances[name] = own.variance + deviations[1] * error
        return means, variances

    def _scalars(
        self, cells: np.ndarray, figures: tuple[dict[str, float], dict[str, float]]
    ) -> dict[str, float]:
        scoring = self.task.noisy_scoring()
        found = scoring.metrics(cells, self._edges, *figures)
        for name in found.keys() & {*scoring.shares, "loss"}:
            found[name] = np.clip(found[name], 0, 1 if name in scoring.shares else np.inf)
        return found | ({CUSTOM_LOSS: figures[0][CUSTOM_LOSS]} if self.has_custom_loss else {})

    def _intervals(self) -> dict[str, list[float]]:
        """Returns 95% intervals, from a bootstrap of both the rows and the noise."""
        rng, cells = np.random.default_rng(0), self._cells
        errors = np.sqrt(cells.clip(0) + self.measured["noise"] ** 2)
        samples = [
            self._scalars(rng.normal(cells, errors), self._figures(rng.standard_normal(2)))
            for _ in range(_RESAMPLES)
        ]
        # Within a bin the order of the scores is not known, and it is likely better than chance.
        of_bins, found = self.task.noisy_scoring().lost_to_bins(cells, self._edges), {}
        for name in samples[0]:
            values = np.array([sample[name] for sample in samples], float)
            if np.isfinite(values).mean() > 0.975:
                low, high = np.nanquantile(values, [0.025, 0.975]).tolist()
                found[name] = [low, min(high + of_bins[name], 1.0) if name in of_bins else high]
        return found


@dataclasses.dataclass(frozen=True)
class NoisyEvaluation:
    """Evaluates one model as `Evaluation` does, but measures each part only once."""

    federation: Federation
    model: Model
    run: RunDirectory

    def results(self, part: Part, task: Task) -> NoisyResults:
        stored, step = Evaluations(self.run), self.model.round
        found = next((m for m in stored.all if (m["part"], m["step"]) == (part, step)), None)
        config, share = self.federation.config, 0.0
        if not found and self.federation.study.rows[part]:
            share = _share(config, part, step, stored.spent(part))
        try:
            if share > 1e-9:
                stored.add(found := self._measured(part, task, share))
        except NoTotal as error:
            log.warning("%s So the run goes without these figures.", error)
        nothing = np.zeros(task.noisy_scoring().shape(np.zeros(1))).ravel().tolist()
        found = found or Measured(
            part=part, step=step, share=0, rows=0, edges=[0], cells=nothing, noise=0, figures={}
        )
        return NoisyResults(task, found, bool(config.loss))

    def metrics(self, part: Part, task: Task) -> Metrics:
        return self.results(part, task).metrics()

    def _measured(self, part: Part, task: Task, share: float) -> Measured:
        federation, scoring = self.federation, task.noisy_scoring()
        edges = self._edges(part, task, share)
        asker = Asker(federation, part, share, Scored(self.model, part, task.thresholds_in_use))
        bounds = {**scoring.bounds, **({CUSTOM_LOSS: None} if federation.config.loss else {})}
        variables = {Variable("figure", name): bound for name, bound in bounds.items()}
        located = ranges.locate(asker, [each for each in variables if not variables[each]])
        within = {v: found.from_zero(scoring.reach(v.name)) for v, found in located.items()}
        within |= {variable: Range(0, bound) for variable, bound in variables.items() if bound}
        measures: list[tuple[Measure, float]] = [
            (each.measure(variable), (1 - _SHARE_OF_TABLES) / len(within))
            for variable, each in within.items()
        ]
        tables = scoring.shape(edges)[0]
        totals = asker.ask(
            "means", 1, measures + [(ScoreTables(edges), _SHARE_OF_TABLES)] * bool(tables)
        )
        return Measured(
            part=part,
            step=self.model.round,
            share=share,
            rows=totals[0].rows if totals else federation.study.rows[part],
            edges=edges.tolist(),
            cells=(totals[-1].values * math.sqrt(tables)).tolist() if tables else [],
            noise=totals[-1].noise * math.sqrt(tables) if tables else 0,
            figures={
                variable.name: list(Estimate.of(total, each))
                for (variable, each), total in zip(within.items(), totals)
            },
        )

    def _edges(self, part: Part, task: Task, share: float) -> np.ndarray:
        """Returns as many bins of probability as the noise allows, and finer ones near 0 and 1."""
        federation = self.federation
        planning = Planning(federation.config, federation.training_sizes())
        rows = federation.study.rows[part] / math.sqrt(max(1, len(task.decided_classes)))
        wanted = 1.5 * math.sqrt(planning.signal_of(rows) * math.sqrt(share))
        count = 2 * round(np.clip(wanted, _FEWEST_BINS, _MOST_BINS) / 2)
        edges = np.sin(np.arange(count) * np.pi / 2 / count) ** 2
        return np.union1d(edges.round(12), task.thresholds_in_use)


def check_scoring(task: Task, select_by: str | None) -> None:
    """Refuses a task, or a metric in --select_by, that cannot be measured with noise."""
    scoring, edges = task.noisy_scoring(), np.array([0, 0.5])
    figures = dict.fromkeys(scoring.bounds, 1.0)
    found = scoring.metrics(np.ones(scoring.shape(edges)), edges, figures, figures)
    if select_by:
        Selection.of(select_by).check(
            {**{n: float(v) for n, v in found.items()}, CUSTOM_LOSS: None}
        )


def _share(config: Config, part: Part, step: int, spent: float) -> float:
    """Returns the share of a part's budget that an evaluation takes. Later ones need some too."""
    every, last = config.eval_every, max(config.rounds, config.horizon)
    planned = {config.rounds, last, *(range(every, last, every) if every else ())}
    if not config.target_epsilon:  # Nothing caps such a run, and its epsilon grows as it goes on.
        return 1 if part == "test" else 1 / len(planned)
    if part == "test":
        return (1 - spent) * (1 if config.rounds >= config.horizon else 0.5)
    return (1 - spent) / (1 + sum(later > step for later in planned))
