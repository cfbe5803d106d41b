"""The test client by client: the table of clients.csv, and how its scores are spread."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import pandas as pd

from fedtrain.answers import Figures, Stays
from fedtrain.federation.base import Federation, Party, Question
from fedtrain.federation.client import Client
from fedtrain.federation.evaluation import AboutAModel, Model
from fedtrain.tasks import Task
from fedtrain.tasks.metrics import CUSTOM_LOSS, Metrics, finite

Numbers = dict[str, int | float | None]

# One extreme score can make most of a loss, and would then tell at which site that patient is.
_UNBOUNDED = ("loss", CUSTOM_LOSS)
_OF_THE_RUN = ("positive_class", "threshold")


class ClientResults(NamedTuple):
    """The clients' own results.

    Attributes:
      table: each client's name, its number of test examples, and its score under each model.
      spread: how those scores are spread.
      by_site: all the test figures of each real site that has any.
      own_metrics: those of them that --metrics gave.
    """

    table: pd.DataFrame | None = None
    spread: Metrics | None = None
    by_site: Mapping[str, Metrics] = {}
    own_metrics: Mapping[str, Metrics] = {}

    @property
    def main_column(self) -> str:
        """The column of the table that has the scores of the run's own models."""
        assert self.spread is not None
        return "personal_" * ("personal" in self.spread) + self.spread["metric"]


@dataclasses.dataclass(frozen=True)
class SiteFigures:
    """A site's own summary of its results.

    Attributes:
      low: the lower end of each metric's 95% interval, as `high` has the upper one.
      own_metrics: what the function of --metrics gives.
      alternatives: the headline metric under each of the other models.
    """

    metrics: Annotated[Numbers, Figures(over="subjects")]
    low: Annotated[Numbers, Figures(over="subjects")]
    high: Annotated[Numbers, Figures(over="subjects")]
    own_metrics: Annotated[Numbers, Figures(over="subjects")]
    alternatives: Annotated[Numbers, Figures(over="subjects")]
    subjects: Annotated[dict[str, int], Stays()]


@dataclasses.dataclass(frozen=True)
class OwnResults(AboutAModel, Question[SiteFigures]):
    def empty(self, party: Party) -> SiteFigures:
        return SiteFigures({}, {}, {}, {}, {}, {})

    def answer(self, client: Client) -> SiteFigures:
        task, (y, outputs) = self.task(client), self.labels_and_outputs(client)
        if not len(y):
            return self.empty(client)
        is_test, first = self.part == "test", client.first_rows(self.part)
        results = self.scoring(client).results(
            y, outputs, client.data.test_last_y if is_test else None
        )
        found = results.metrics(with_intervals=True) if is_test else {"intervals": {}}
        metrics = {
            name: value
            for name, value in found.items()
            if isinstance(value, int | float | None)
            and name not in (*_UNBOUNDED, *_OF_THE_RUN, *results.own_metrics)
        }
        ends = {name: each for name, each in found["intervals"].items() if name in metrics}
        scores = _scores(client, self.model, task) if is_test else {}
        others = {name: finite(each.iloc[0]) for name, each in scores.items() if name != "global"}
        subjects = dict.fromkeys([*metrics, *results.own_metrics], int(first.sum()))
        subjects |= task.metric_sums(y[first], outputs[first]).fewest_rows_behind()
        subjects |= dict.fromkeys(others, subjects.get(task.headline, 0))
        return SiteFigures(
            metrics,
            {name: low for name, (low, _) in ends.items()},
            {name: high for name, (_, high) in ends.items()},
            results.own_metrics,
            others,
            subjects | {"num_examples": int(first.sum())},
        )


def _scores(client: Client, model: Model, task: Task) -> dict[str, pd.Series]:
    """Returns, for each of the models, the headline test metric of each client within `client`."""
    data = client.data
    assert data.test_owners is not None
    outputs = {"global": model.outputs(client, "test")}
    if (last_y := data.test_last_y) is not None:
        outputs["last_value"] = task.outputs_for(last_y)
    y, owners = data.test_y, data.test_owners
    scores = {name: task.headline_by_group(y, each, owners) for name, each in outputs.items()}
    return scores | model.alternatives(client, task)


def own_metrics_by_site(federation: Federation, model: Model, task: Task) -> Metrics:
    """Asks each site for its own validation figures of --metrics, which cannot be added up."""
    if federation.has_rows or not federation.config.metrics:
        return {}
    answers = federation.ask_each(OwnResults(model, "validation", task.thresholds_in_use))
    return {"per_site": {site: own.own_metrics for site, own in answers.items() if own.own_metrics}}


def test_each_client(federation: Federation, model: Model, task: Task) -> ClientResults:
    if not federation.study.scored_rows("test"):
        return ClientResults()
    if federation.has_rows:  # A million simulated clients are scored at once.
        owners = federation.data.test_owners
        if owners is None:
            return ClientResults()
        sizes = pd.Series(owners).groupby(owners, observed=True).size()
        return _tabulated(sizes, _scores(federation.pooled, model, task), model, task)

    answers = federation.ask_each(OwnResults(model, "test", task.thresholds_in_use))
    answers = {site: own for site, own in answers.items() if own.metrics}
    if not answers:
        return ClientResults()
    metrics, low, high, own_metrics, alternatives = (
        pd.DataFrame([getattr(own, name) for own in answers.values()], list(answers), dtype=float)
        for name in ("metrics", "low", "high", "own_metrics", "alternatives")
    )
    metric = task.headline
    scores = {"global": metrics[metric], **{name: alternatives[name] for name in alternatives}}
    found = _tabulated(metrics.num_examples.astype("Int64"), scores, model, task)
    main = found.main_column
    ends = {f"{main}_low": low.get(metric), f"{main}_high": high.get(metric)}
    further = pd.DataFrame(ends, list(answers)).join(own_metrics).reset_index(drop=True)
    by_site = {
        site: own.metrics
        | own.own_metrics
        | {"intervals": {n: [v, own.high.get(n)] for n, v in own.low.items() if v is not None}}
        for site, own in answers.items()
    }
    of_users = {site: own.own_metrics for site, own in answers.items() if own.own_metrics}
    return ClientResults(pd.concat([found.table, further], axis=1), found.spread, by_site, of_users)


def _tabulated(
    sizes: pd.Series, scores: dict[str, pd.Series], model: Model, task: Task
) -> ClientResults:
    metric = task.headline
    if model.is_personal:
        scores = {"personal" if name == "global" else name: s for name, s in scores.items()}
    columns = {metric if name == "global" else f"{name}_{metric}": s for name, s in scores.items()}
    table = pd.DataFrame({"test_examples": sizes, **columns}).rename_axis("client").reset_index()
    spreads = {name: spread_of(each, task.higher_is_better) for name, each in scores.items()}
    return ClientResults(table, {"metric": metric, **spreads})


def spread_of(scores: pd.Series, higher_is_better: bool) -> Metrics:
    """Summarises the scores of the clients that have one, counting each client once."""
    worst_first = scores.dropna().sort_values(ascending=higher_is_better)
    figures = {
        "mean": worst_first.mean(),
        "std": worst_first.std(ddof=0),
        "median": worst_first.median(),
        "worst_tenth": worst_first.iloc[: -(-len(worst_first) // 10)].mean(),
    }
    return {"clients": len(worst_first), **{name: finite(v) for name, v in figures.items()}}
