"""What every question with a noisy answer has, and the account from which a client pays for it."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Self, cast

import numpy as np
import pandas as pd

from fedtrain.answers import AnswerType, Public
from fedtrain.data.rows import Part
from fedtrain.federation.base import Federation, Party, Question, Refused
from fedtrain.federation.client import Client
from fedtrain.privacy.accounting import PURPOSES, Release
from fedtrain.privacy.budget import Budget, Spending, summarised
from fedtrain.system.secret_draws import SecretDraws


class NoisyQuestion(Question[AnswerType]):
    """A question whose answer costs some of a client's budget."""

    counts_first = False

    @abc.abstractmethod
    def cost(self, budget: Budget, client: Client) -> Release:
        """Returns the noise that the answer of a client with this budget has."""

    @abc.abstractmethod
    def noisy_answer(self, client: Client, draws: SecretDraws) -> AnswerType:
        """Returns an answer with the noise that `cost` states, and changes nothing."""

    @property
    def essentials(self) -> Self:
        """The question without the fields that have no bearing on its answer."""
        return self

    def answer(self, client: Client) -> AnswerType:
        return account_of(client).answer(self, client)


class Account(abc.ABC):
    """The budget of a real site, or those of all the clients of a simulation."""

    @abc.abstractmethod
    def budgets(self, part: Part) -> Sequence[Budget]:
        """Returns the budget of each client that has rows in a part."""

    @abc.abstractmethod
    def training_rows(self) -> Sequence[np.ndarray | slice]:
        """Returns for each of the `budgets` of training which of the training rows are its own."""

    @abc.abstractmethod
    def answer(self, question: NoisyQuestion[AnswerType], client: Client) -> AnswerType:
        """Counts a question's cost, and returns its noisy answer."""

    def spending(self) -> Spending:
        """Returns what a real site has spent in this study."""
        raise NotImplementedError

    def epsilon_of_training(self) -> float:
        """Returns what a real site's training rows have spent in this study so far."""
        raise NotImplementedError


def account_of(client: Client) -> Account:
    if not isinstance(client.account, Account):
        raise Refused("The coordinator asks for noise in a study that has no budget.", "option")
    return client.account


def sizes_of(owners: pd.Categorical) -> pd.Series:
    """Returns the rows of each client that has any, by its name."""
    names = list(map(str, owners.categories))
    sizes = pd.Series(np.bincount(owners.codes, minlength=len(names)), names)
    return sizes[sizes > 0]


class SimulatedAccounts(Account):
    """A simulation's clients. It asks nothing twice, so a run's own files count what they spend.

    Attributes:
      by_name: each client's budget.
      draws: the source of all their noise.
    """

    def __init__(
        self,
        owners: Mapping[Part, pd.Categorical],
        budget_for: Callable[[int], Budget],
        draws: SecretDraws,
    ) -> None:
        """`owners` has the client of each row, for the parts that are known so far."""
        self._owners, self.draws = owners, draws
        self.sizes = {part: sizes_of(each) for part, each in owners.items()}
        sizes = pd.DataFrame(self.sizes).fillna(0)
        rows = sizes["train"].where(sizes["train"] > 0, sizes.sum(axis=1))
        names = dict.fromkeys(name for each in self.sizes.values() for name in each.index)
        self.by_name = {name: budget_for(int(rows[name])) for name in names}

    def budgets(self, part: Part) -> list[Budget]:
        return [self.by_name[name] for name in self.sizes[part].index]

    def training_rows(self) -> list[np.ndarray]:
        codes = self._owners["train"].codes
        return np.split(np.argsort(codes, kind="stable"), self.sizes["train"].cumsum()[:-1])

    def answer(self, question: NoisyQuestion[AnswerType], client: Client) -> AnswerType:
        return question.noisy_answer(client, self.draws)


def simulated_accounts(federation: Federation) -> SimulatedAccounts:
    accounts = federation.pooled.account
    assert isinstance(accounts, SimulatedAccounts)
    return accounts


@dataclasses.dataclass(frozen=True)
class OwnSpending:
    figures: Annotated[dict[str, int | float | dict[str, float | None] | None], Public()]


@dataclasses.dataclass(frozen=True)
class AskSpending(Question[OwnSpending]):
    """Asks a real site what its own ledger says that it has spent in this study."""

    part = "test"  # A site that is only tested has spent too.
    purpose = "to say what it has spent"

    def empty(self, party: Party) -> OwnSpending:
        return OwnSpending({})

    def answer(self, client: Client) -> OwnSpending:
        return OwnSpending(dict(account_of(client).spending()))  # type: ignore[arg-type]


def spent_at_sites(federation: Federation) -> dict[str, object]:
    """Returns the summary's figures, as the sites' own ledgers have them.

    A site that is away is taken to have spent the whole target, which its ledger never passes.
    """
    told = {site: own.figures for site, own in federation.ask_each(AskSpending()).items()}
    away = Spending(
        epsilon=federation.config.target_epsilon,
        noise_multiplier=None,
        sampling_rate=None,
        steps=0,
        spent=dict.fromkeys(PURPOSES),
    )
    by_site = {site: cast(Spending, told.get(site, away)) for site in federation.client_names}
    return summarised(by_site, federation.config.delta)
