"""Trains the models of --baselines: each client alone, or one client with all the rows.

A baseline has the run's model, first weights, encoding and optimiser. It trains in every round,
however seldom the run samples a client, and it stops early and chooses a threshold by the run's
rules, on its own validation rows. It has no algorithm, proximal term, straggler, fault or noise.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging

import numpy as np
import pandas as pd

from fedtrain.backends.federated import personal
from fedtrain.backends.federated.engines.compiled import CompiledEngine
from fedtrain.backends.federated.learner import Learner
from fedtrain.bridge import Arrays
from fedtrain.data.dataset import Dataset
from fedtrain.runs.early_stopping import Stopping
from fedtrain.tasks import thresholds
from fedtrain.tasks.scoring import Scoring, ScoringSettings

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class BaselineSettings:
    baselines: tuple[str, ...]
    rounds: int
    eval_every: int
    threshold: str | None
    stopping: Stopping
    scoring: ScoringSettings


def scores(learner: Learner, data: Dataset, settings: BaselineSettings) -> dict[str, pd.Series]:
    """Returns for each baseline the headline metric on each client's test rows."""
    found = {}
    for name in settings.baselines:
        baseline = learner.for_baseline(name == "pooled")
        with contextlib.closing(CompiledEngine(baseline)) as engine:
            alone = _Baseline(baseline, engine, data, settings)
            found[name] = alone.pooled() if name == "pooled" else alone.each_client()
    return found


class _Baseline:
    def __init__(
        self, learner: Learner, engine: CompiledEngine, data: Dataset, settings: BaselineSettings
    ) -> None:
        self._learner, self._engine, self._data, self._settings = learner, engine, data, settings
        self._test_y = data.test_y
        self._scoring = Scoring(data.schema.task, settings.scoring)

    def pooled(self) -> pd.Series:
        log.info("Training the baseline on all rows together.")
        return self._scores(0, self._data.validation, np.arange(len(self._data.test)))

    def each_client(self) -> pd.Series:
        """Trains and scores each client alone. One without training rows gets no score."""
        data = self._data
        tested = personal.by_client(data.client_numbers(data.test_owners, len(data.test)))
        tested.pop(-1, None)
        log.info("Training the baseline of %d client(s) alone.", len(tested))
        owners = self._learner.data.validation_clients
        each = [
            self._scores(c, data.validation[owners == c], places) for c, places in tested.items()
        ]
        return pd.concat(each) if each else pd.Series(dtype=float)

    def _scores(self, client: int, validation: np.ndarray, places: np.ndarray) -> pd.Series:
        """Trains, and tests on the test rows at `places`."""
        data, learner, rule = self._data, self._learner, self._settings.threshold
        assert data.test_owners is not None
        task, weights = data.schema.task, self._trained(client, validation)
        learner.network.set_weights(weights or learner.server.initial_state.weights)
        if rule and thresholds.is_chosen_later(rule):
            outputs = learner.forward.outputs(data.x, validation)
            task = thresholds.chosen(
                task, rule, task.metric_sums(data.y[validation], outputs), False
            )
        outputs = learner.forward.outputs(data.test_x, data.test[places])
        found = task.headline_by_group(self._test_y[places], outputs, data.test_owners[places])
        return found if weights else found * np.nan

    def _trained(self, client: int, validation: np.ndarray) -> Arrays | None:
        """Returns the weights to test, or None if every round has diverged."""
        learner, settings, data = self._learner, self._settings, self._data
        initial = learner.server.initial_state.weights
        weights = best = None
        history = []
        for number in range(1, settings.rounds + 1):
            weights = self._engine.train_alone(number, client, weights or initial) or weights
            if not (settings.stopping.early_stopping and len(validation) and weights):
                continue
            if number % settings.eval_every == 0 or number == settings.rounds:
                learner.network.set_weights(weights)
                outputs = learner.forward.outputs(data.x, validation)
                metrics = self._scoring.score(data.y[validation], outputs)
                history.append({"step": number, "validation": metrics})
                badness, step = settings.stopping.best_validation(history)
                best = weights if step == number and badness < np.inf else best
                if best and settings.stopping.patience_ran_out(history):
                    break
        return best or weights
