"""The records and the spending of a simulation with privacy per row."""

from __future__ import annotations

import dataclasses

import numpy as np

from fedtrain.backends.federated.diagnostics import Diagnostics, DiagnosticsSettings
from fedtrain.backends.federated.learner import Learner
from fedtrain.backends.federated.messages import Broadcast
from fedtrain.backends.federated.plans import Round
from fedtrain.data.rows import Part
from fedtrain.federation.base import Federation
from fedtrain.federation.client import Client
from fedtrain.federation.evaluation import Model
from fedtrain.federation.private.evaluation import Evaluations, NoisyEvaluation
from fedtrain.federation.private.noisy_question import simulated_accounts
from fedtrain.privacy import accounting, budget
from fedtrain.privacy.accounting import Release
from fedtrain.runs.callbacks import Record
from fedtrain.runs.client_states import ClientStates
from fedtrain.runs.directory import RunDirectory
from fedtrain.tasks.metrics import Metrics, finite


@dataclasses.dataclass(frozen=True)
class _Outputs(Model):
    round: int
    of_validation: np.ndarray

    def outputs(self, client: Client, part: Part) -> np.ndarray:
        return self.of_validation


class PrivateDiagnostics(Diagnostics):
    """Validates with noise, and counts each client's steps from the public part of the plans."""

    def __init__(self, learner: Learner, federation: Federation, run: RunDirectory) -> None:
        super().__init__(learner, federation.config.select(DiagnosticsSettings))
        self._learner, self._federation, self._run = learner, federation, run
        self._steps, self._counted = dict.fromkeys(federation.client_names, 0), 0
        self._accounts = simulated_accounts(federation)

    def figures_of(self, plan: Round, stated_bytes: int | None) -> Record:
        delta, each = self._federation.config.delta, self._of_training(plan.number).values()
        epsilon = max(accounting.epsilon(releases, delta) for releases in set(map(tuple, each)))
        train = super().figures_of(plan, stated_bytes)["train"] | {"loss": None}
        return {"train": train, "privacy": {"epsilon": finite(epsilon), "delta": delta}}

    def validation_of(self, number: int, broadcast: Broadcast, states: ClientStates) -> Record:
        data, federation = self._learner.data, self._federation
        if not len(data.validation):
            return {}
        models = self._learner.personal_models(number, broadcast, states)
        model = _Outputs(number, models.outputs(data.x, data.validation, data.validation_clients))
        evaluation = NoisyEvaluation(federation, model, self._run)
        return {"validation": evaluation.metrics("validation", federation.schema.task)}

    def _of_training(self, rounds: int) -> dict[str, list[Release]]:
        """Returns what each client has released about its training rows in so many rounds."""
        names = list(self._steps)
        for number in range(self._counted + 1, rounds + 1):
            for client, steps in self._learner.planner.steps_in(number).items():
                self._steps[names[client]] += steps
        self._counted, budgets = rounds, self._accounts.by_name
        return {
            name: [
                budgets[name].statistics("train", names_values=True),
                budgets[name].training(steps),
            ]
            for name, steps in self._steps.items()
        }

    def spent(self, rounds: int) -> Metrics:
        """Returns the summary's figures for a run that has ended after so many rounds."""
        accounts, releases = self._accounts, self._of_training(rounds)
        for measured in Evaluations(self._run).all:
            for name in accounts.sizes[measured["part"]].index:
                release = accounts.by_name[name].statistics(measured["part"], measured["share"])
                releases.setdefault(name, []).append(release)
        delta = self._federation.config.delta
        return budget.summarised({n: budget.spending(r, delta) for n, r in releases.items()}, delta)
