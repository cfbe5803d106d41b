"""What the federated backend asks of a real site. Importing this does not load TensorFlow."""

from __future__ import annotations

import dataclasses
import math
import weakref
from typing import TYPE_CHECKING, Annotated

import numpy as np
import pandas as pd

from fedtrain.answers import Counts, NoisySums, Public, Stays, Sums
from fedtrain.data.rows import Part
from fedtrain.federation.base import Done, Instruction, NoAnswer, Party, Question
from fedtrain.federation.client import Client
from fedtrain.federation.evaluation import Model
from fedtrain.federation.private.noisy_question import NoisyQuestion, account_of
from fedtrain.privacy.accounting import Release
from fedtrain.privacy.budget import Budget
from fedtrain.system import kernels
from fedtrain.system.secret_draws import SecretDraws
from fedtrain.tasks import Task

if TYPE_CHECKING:
    from fedtrain.backends.federated.remote.client import ClientLearner

_ROUNDING = 1.001
_LEARNERS: weakref.WeakKeyDictionary[Client, ClientLearner] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class BuildModel(Instruction):
    """Has a site build the model, and check it on a batch of its own rows.

    Attributes:
      weights: the run's first weights, from which an algorithm's first state is made.
      reference_outputs: what a user's model gives for made-up weights. The site's must agree.
    """

    weights: tuple[np.ndarray, ...]
    reference_outputs: list[float] | None
    purpose = "to build the model"

    def answer(self, client: Client) -> Done:
        if client not in _LEARNERS:
            kernels.choose_kernels(client.config.model, client.schema.input_shape)
            from fedtrain.backends.federated.remote.client import ClientLearner

            _LEARNERS[client] = ClientLearner(
                weakref.proxy(client), self.weights, self.reference_outputs
            )
        return Done()


@dataclasses.dataclass(frozen=True)
class RoundSums:
    """A client's work in one round.

    Attributes:
      subjects: those whose rows the steps have visited.
      values: the update and then the algorithm's extra, flattened and multiplied by the `weight`.
      loss: the sum of the losses of the `examples` of all the steps.
      guard_factors: the stability guard's mean factor, multiplied by the `examples`.
      logs: the algorithm's logs, followed by a 1 for each that is finite.
    """

    subjects: Annotated[np.ndarray, Counts()]
    values: Annotated[np.ndarray, Sums(over="subjects")]
    weight: Annotated[float, Sums(over="subjects")] = 0.0
    loss: Annotated[float, Sums(over="subjects")] = 0.0
    examples: Annotated[float, Sums(over="subjects")] = 0.0
    guard_factors: Annotated[float, Sums(over="subjects")] = 0.0
    logs: Annotated[np.ndarray | None, Sums(over="subjects")] = None


@dataclasses.dataclass(frozen=True)
class UpdateRules:
    """What the `RoundSums` of all rounds keep to.

    Attributes:
      size: how many values there are.
      clipped: how many of the first ones `clip_norm` applies to, unless that is 0.
      weights: each client's weight, or None if the algorithm chooses its own.
      largest_weight: that of the largest client, by --weighting.
      are_wanted_singly: whether an --aggregator needs each client's own update.
      logs: how many logs the algorithm has.
    """

    size: int
    clipped: int
    clip_norm: float
    weights: tuple[float, ...] | None
    largest_weight: float
    are_wanted_singly: bool
    logs: int = 0


@dataclasses.dataclass(frozen=True)
class TrainRound(Question[RoundSums]):
    """Has a site take its local steps.

    Attributes:
      shared: what the algorithm shares with every client.
      state_rounds: for each client, the last round in which its update counted. It resumes from
        its state after that round.
      kept_rounds: for each client, the rounds whose states a checkpoint may still ask for.
    """

    number: int
    learning_rate: float
    mu: float
    weights: tuple[np.ndarray, ...]
    shared: tuple[np.ndarray, ...]
    stragglers: tuple[int, ...]
    state_rounds: tuple[int, ...]
    kept_rounds: tuple[tuple[int, ...], ...]
    rules: UpdateRules
    kind = "report"
    counts_first = False

    @property
    def purpose(self) -> str:
        return f"to train round {self.number}"

    @property
    def round(self) -> int:
        return self.number

    @property
    def unit(self) -> float:
        """The largest weight, or its root where an algorithm's own may be near 1 or the sizes."""
        largest = self.rules.largest_weight
        return math.sqrt(largest) if self.rules.weights is None else largest

    @property
    def needs_each_answer(self) -> bool:
        return self.rules.are_wanted_singly

    def empty(self, party: Party) -> RoundSums:
        logs = np.zeros(2 * self.rules.logs) if self.rules.logs else None
        return RoundSums(np.array(0), np.zeros(self.rules.size, np.float32), logs=logs)

    def answer(self, client: Client) -> RoundSums:
        return _LEARNERS[client].train(self)

    def fault(self, answer: RoundSums, client: int) -> str:
        rules, weight = self.rules, answer.weight
        if not (np.isfinite(answer.values).all() and np.isfinite([weight, answer.loss]).all()):
            return "is not finite"
        if answer.logs is not None and not np.isfinite(answer.logs).all():
            return "is not finite"
        is_own = rules.weights is None or weight == rules.weights[client]
        if not (is_own and 0 <= weight <= np.finfo(np.float32).max and answer.examples > 0):
            return "has the wrong weight"
        with np.errstate(over="ignore"):
            # A simulated client whose norm overflows counts as diverged.
            update = answer.values / np.float32(weight or 1)
            if not np.isfinite(update @ update):
                return "is too large"
        norm = math.sqrt(np.square(update[: rules.clipped]).sum(dtype=np.float64))
        return "is too large" if rules.clip_norm and norm > _ROUNDING * rules.clip_norm else ""


@dataclasses.dataclass(frozen=True)
class NoisyRoundSums:
    """A client's round of DP-SGD. It has no loss, and its `examples` are the expected number.

    Attributes:
      epsilon: what the site's training rows have spent in this study, with this round.
      state: what the site keeps, once the round has been paid for.
    """

    values: Annotated[np.ndarray, NoisySums()]
    weight: Annotated[float, NoisySums()] = 0.0
    examples: Annotated[float, NoisySums()] = 0.0
    epsilon: Annotated[float, Public()] = 0.0
    state: Annotated[tuple[np.ndarray, ...], Stays()] = ()
    logs: Annotated[np.ndarray | None, NoisySums()] = None

    @property
    def sums(self) -> RoundSums:
        return RoundSums(
            np.array(0), self.values, self.weight, examples=self.examples, logs=self.logs
        )


@dataclasses.dataclass(frozen=True)
class TrainPrivately(NoisyQuestion[NoisyRoundSums]):
    """Has a site take the steps of a round with DP-SGD, whose noise it sizes itself."""

    plain: TrainRound
    kind = TrainRound.kind

    @property
    def purpose(self) -> str:
        return self.plain.purpose

    @property
    def round(self) -> int:
        return self.plain.round

    @property
    def unit(self) -> float:
        return self.plain.unit

    @property
    def needs_each_answer(self) -> bool:
        return self.plain.needs_each_answer

    @property
    def essentials(self) -> TrainPrivately:
        return TrainPrivately(dataclasses.replace(self.plain, kept_rounds=()))

    def empty(self, party: Party) -> NoisyRoundSums:
        plain = self.plain.empty(party)
        return NoisyRoundSums(plain.values, logs=plain.logs)

    def cost(self, budget: Budget, client: Client) -> Release:
        return budget.training(_LEARNERS[client].steps_in(self.plain))

    def noisy_answer(self, client: Client, draws: SecretDraws) -> NoisyRoundSums:
        return _LEARNERS[client].train_privately(self.plain, draws)

    def answer(self, client: Client) -> NoisyRoundSums:
        own = super().answer(client)
        if not own.examples:
            raise NoAnswer("diverged")
        _LEARNERS[client].keep_state(self.plain, own.state)
        return dataclasses.replace(own, epsilon=account_of(client).epsilon_of_training())

    def fault(self, answer: NoisyRoundSums, client: int) -> str:
        return self.plain.fault(answer.sums, client)


@dataclasses.dataclass(frozen=True)
class SharedWeights(Model):
    """The global weights, from which each site makes its model with its state of `state_rounds`.

    Attributes:
      is_personal: whether the sites' models differ. Only then do they need `mu` and `shared`.
    """

    round: int
    weights: tuple[np.ndarray, ...]
    state_rounds: tuple[int, ...]
    is_personal: bool = False
    mu: float = 0.0
    shared: tuple[np.ndarray, ...] = ()

    def outputs(self, client: Client, part: Part) -> np.ndarray:
        return _LEARNERS[client].outputs(self, part)

    def alternatives(self, client: Client, task: Task) -> dict[str, pd.Series]:
        return _LEARNERS[client].alternatives(self, task)


@dataclasses.dataclass(frozen=True)
class ExportModel(Instruction):
    """Hands the final model over. A SavedModel is code, so each site makes its own.

    Attributes:
      is_private: whether the weights, or those that they started from, had noise added.
    """

    model: SharedWeights
    thresholds: tuple[float, ...]
    is_private: bool
    purpose = "to take the final model"
    ends_study = True

    def answer(self, client: Client) -> Done:
        _LEARNERS[client].export(self)
        return Done()
