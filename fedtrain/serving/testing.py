"""Scores a run's export on its test set, as a whole and client by client."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
import pandas as pd

from fedtrain.data.dataset import Dataset
from fedtrain.runs import spreadsheet
from fedtrain.runs.directory import RunDirectory
from fedtrain.serving.predictor import Predictor
from fedtrain.tasks.metrics import finite

log = logging.getLogger(__name__)


class Testing:
    """The export itself is run, so the figures are those that its users will get."""

    def __init__(self, run: RunDirectory, data: Dataset, finetuned: np.ndarray | None) -> None:
        self._data, self._task = data, data.schema.task
        self.labels = self._task.encode(data.test_examples.labels)[data.test]
        self.logits = Predictor(run.path).logits(data.test_examples, data.test)
        self.metrics = self._task.score(self.labels, self.logits)
        self._compare_with_a_constant()

        self.clients: pd.DataFrame | None = None
        self.spread: dict[str, Any] | None = None
        if data.test_owners is not None and len(data.test):
            metric = self._task.headline
            self.clients = table = self._by_client(self.logits, metric)
            self.spread = {"metric": metric, "global": _spread(table[metric], metric)}
            if finetuned is not None:
                table[f"finetuned_{metric}"] = column = self._by_client(finetuned, metric)[metric]
                self.spread["finetuned"] = _spread(column, metric)
            spreadsheet.write_csv(run.clients, table)

    def _compare_with_a_constant(self) -> None:
        task, test = self._task, self.metrics
        constant = task.constant_output(self._data.y[self._data.train])
        baseline = task.score(self.labels, np.tile(constant, (len(self.labels), 1)))
        if baseline["loss"] is None:
            return
        # A classifier that is right more often is of use even if it is too sure of itself.
        name, sign = task.headline, 1 if task.higher_is_better else -1
        ours = np.nan if test[name] is None or test["loss"] is None else test[name]
        margin = sign * (ours - baseline[name])
        if not (margin > 0 or (margin == 0 and test["loss"] <= baseline["loss"])):
            log.warning(
                "The model is worse than a constant prediction (test %s %.4g against %.4g, loss "
                "%.4g against %.4g); try another --learning_rate, or train for longer.",
                name, ours, baseline[name], test["loss"] or np.nan, baseline["loss"],
            )  # fmt: skip

    def _by_client(self, logits: np.ndarray, metric: str) -> pd.DataFrame:
        owners = self._data.test_owners
        counts = pd.Series(owners).groupby(owners, observed=True).size()
        scores = self._task.headline_by_group(self.labels, logits, owners)
        table = pd.DataFrame({"test_examples": counts, metric: scores})
        return table.rename_axis("client").reset_index()


def _spread(scores: pd.Series, metric: str) -> dict[str, Any]:
    """Over the clients that have test rows, each counting once."""
    worst_first = scores.dropna().sort_values(ascending=metric == "accuracy")
    figures = {
        "mean": worst_first.mean(),
        "std": worst_first.std(ddof=0),
        "median": worst_first.median(),
        "worst_tenth": worst_first.iloc[: -(-len(worst_first) // 10)].mean(),
    }
    return {"clients": len(worst_first), **{name: finite(v) for name, v in figures.items()}}
