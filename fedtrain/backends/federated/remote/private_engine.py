"""The `sites` engine under privacy per row. The sites add the noise, and count what it costs."""

from __future__ import annotations

from fedtrain.backends.federated.messages import Broadcast
from fedtrain.backends.federated.plans import Round
from fedtrain.backends.federated.remote.engine import RemoteEngine, shared_weights
from fedtrain.backends.federated.remote.questions import (
    NoisyRoundSums,
    RoundSums,
    TrainPrivately,
    TrainRound,
)
from fedtrain.errors import RunError
from fedtrain.federation.base import SPENT, Collected
from fedtrain.federation.private.evaluation import NoisyEvaluation
from fedtrain.runs.callbacks import Record
from fedtrain.runs.client_states import ClientStates
from fedtrain.tasks.metrics import finite


class BudgetSpent(RunError):
    """A round cannot be had, since a site has no budget left for it."""


class PrivateEngine(RemoteEngine):
    _epsilon = 0.0

    def _collect(self, question: TrainRound, plan: Round) -> Collected[RoundSums]:
        private, clients = TrainPrivately(question), [work.client for work in plan.work]
        found: Collected[NoisyRoundSums] = self._federation.collect(private, clients)
        if found.total is None and SPENT in found.faults.values():
            raise BudgetSpent(f"A site's budget is spent after round {plan.number - 1}.")
        self._epsilon = max([self._epsilon, *(own.epsilon for own in found.answers.values())])
        answers = {site: own.sums for site, own in found.answers.items()}
        return Collected(
            found.total.sums if found.total else None, found.counted, answers, *found[3:]
        )

    def figures_of(self, plan: Round, stated_bytes: int | None) -> Record:
        figures = super().figures_of(plan, stated_bytes)
        privacy = {"epsilon": finite(self._epsilon), "delta": self._federation.config.delta}
        return figures | {"train": figures["train"] | {"loss": None}, "privacy": privacy}

    def validation_of(self, number: int, broadcast: Broadcast, states: ClientStates) -> Record:
        federation = self._federation
        model = shared_weights(self._learner, number, broadcast, states)
        evaluation = NoisyEvaluation(federation, model, self._run)
        found = evaluation.metrics("validation", federation.schema.task)
        return {"validation": found} if found["num_examples"] else {}
