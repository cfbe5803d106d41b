"""A site's own count of the privacy that it has spent, in privacy.json, over all its studies.

The noise of an answer follows from the site's secret key and the question. So a question that is
asked again after a crash gets the very answer that has left before, which costs nothing. The ledger
holds a digest of that answer, and counts a new one, with new noise, if they should ever differ.
"""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Sequence

import numpy as np
import pydantic

from fedtrain import answers
from fedtrain.answers import AnswerType
from fedtrain.config import Config
from fedtrain.data.rows import PARTS, Part
from fedtrain.errors import RunError, UserError
from fedtrain.federation.base import NoAnswer, Refused
from fedtrain.federation.client import Client
from fedtrain.federation.private.noisy_question import Account, NoisyQuestion
from fedtrain.privacy import accounting, budget
from fedtrain.privacy.accounting import Release
from fedtrain.privacy.budget import Budget, BudgetSettings, Spending
from fedtrain.runs import storage
from fedtrain.sites import wire
from fedtrain.sites.messages import Setup
from fedtrain.sites.site.folder import Receipt, SiteFolder
from fedtrain.system.secret_draws import SecretDraws
from fedtrain.tasks.metrics import finite

log = logging.getLogger(__name__)


class _Study(pydantic.BaseModel):
    """One study's entry.

    Attributes:
      target_epsilon, noise_multiplier, delta: what the site agreed to. They cannot change later.
      rows: a digest of the rows and their parts. A row that changed parts would spend twice.
      answers: for the digest of each question, that of the answer which has left.
    """

    target_epsilon: float | None
    noise_multiplier: float | None
    delta: float
    rows: str = ""
    releases: list[Release] = []
    answers: dict[str, str] = {}


_STUDIES = pydantic.TypeAdapter(dict[str, _Study])


class Ledger:
    def __init__(self, folder: SiteFolder, max_epsilon: float | None, delta: float) -> None:
        """Reads the ledger of a folder that has been claimed."""
        self._folder, self._max_epsilon, self._delta = folder, max_epsilon, delta
        self.studies: dict[str, _Study] = {}
        if folder.privacy.exists():
            try:
                stored = storage.read_json(folder.privacy).get("studies")
                self.studies = _STUDIES.validate_python(stored)
            except pydantic.ValidationError:
                raise storage.Damaged(folder.privacy, "it is no ledger") from None
        for study, paid in folder.noisy_answers().items():
            if study not in self.studies or len(self.studies[study].releases) < paid:
                raise UserError(
                    f"{folder.privacy} lacks answers of study {study} that {folder.audit} shows; "
                    "restore it, since it counts the site's privacy budget."
                )
        others = {each.name for each in folder.studies.iterdir()} - set(self.studies)
        if max_epsilon and others:
            log.warning("--max_epsilon cannot count %d earlier studies without noise.", len(others))

    def epsilon(self, study: str = "", releases: Sequence[Release] = ()) -> float:
        """Returns the epsilon of all studies, if one of them had these releases."""
        each = {name: own.releases for name, own in self.studies.items()} | {study: releases}
        return accounting.total_epsilon(each.values(), self._delta)

    def allows(self, study: str, releases: Sequence[Release]) -> bool:
        own = self.studies[study]
        if own.target_epsilon and accounting.epsilon(releases, own.delta) > own.target_epsilon:
            return False
        return not self._max_epsilon or self.epsilon(study, releases) <= self._max_epsilon

    def check_terms(self, study: str, config: Config) -> None:
        """Refuses a study that is not private enough, or less so than it was when it began."""
        if self._max_epsilon and not config.protects_rows:
            raise Refused(
                "The study lacks --privacy_unit=row, so --max_epsilon could not count it.", "budget"
            )
        asked = (config.target_epsilon, config.noise_multiplier, config.delta)
        own = self.studies.get(study)
        if own and not (
            config.protects_rows and asked == (own.target_epsilon, own.noise_multiplier, own.delta)
        ):
            raise Refused("The coordinator has changed the privacy of a study under way.", "budget")
        if config.protects_rows and not own:
            self.studies[study] = _Study(
                target_epsilon=asked[0], noise_multiplier=asked[1], delta=asked[2]
            )

    def check_plan(self, study: str, planned: Sequence[Release]) -> None:
        """Refuses a study whose whole plan would pass --max_epsilon, before it spends anything."""
        if self._max_epsilon and (total := self.epsilon(study, planned)) > self._max_epsilon:
            raise Refused(
                f"The study would take this site's epsilon from {self.epsilon():.3g} to "
                f"{total:.3g}, past --max_epsilon={self._max_epsilon:g}.",
                "budget",
            )

    def write(self) -> None:
        content = {
            "epsilon": finite(self.epsilon()),
            "delta": self._delta,
            "studies": _STUDIES.dump_python(self.studies, mode="json"),
        }
        try:
            storage.write_json(self._folder.privacy, content, secret=True)
        except OSError as error:
            raise RunError(
                f"Cannot write {self._folder.privacy}: {error.strerror}. Nothing is sent."
            ) from None

    def draws(self, text: str) -> SecretDraws:
        draws = SecretDraws()
        draws.key = self._folder.secret_of(f"noise {text}")
        return draws


@dataclasses.dataclass
class SiteAccount(Account):
    """A site's account for one study.

    Attributes:
      context: all that an answer depends on beside its question: the rows, and the study's setup.
    """

    ledger: Ledger
    study: str
    budget: Budget
    context: str
    _receipt: Receipt | None = None

    @classmethod
    def opened(cls, ledger: Ledger, setup: Setup, client: Client, of_rows: str) -> SiteAccount:
        """Sizes the noise from the site's own rows, whose digest is `of_rows`.

        Raises:
          Refused: the budget cannot pay for the study, or a row has moved to another part.
        """
        study, entry = setup.terms.study, ledger.studies[setup.terms.study]
        split = (
            f"{len(rows)} ".encode() + rows.tobytes() for rows in vars(client.rows.split).values()
        )
        digest = _digest(f"{of_rows} {setup.part} ".encode(), *split)
        if entry.releases and entry.rows != digest:
            raise Refused(
                "This site's rows, or their parts, are not those with which it began the study. "
                "Give the same --data again, or ask the coordinator for a new run.",
                "other_data",
            )
        entry.rows = digest
        sizes = {part: len(client.rows.part(part)[1]) for part in PARTS}
        parts = [p for p in PARTS if sizes[p] and not (p == "train" and client.is_held_out)]
        own = Budget(client.config.select(BudgetSettings), sizes["train"])
        ledger.check_plan(study, own.planned(parts, client.config.rounds))
        agreed = setup.model_dump_json(exclude={"digest": True, "terms": {"has_begun"}})
        return cls(ledger, study, own, f"{digest} {client.min_count} {agreed}")

    def budgets(self, part: Part) -> list[Budget]:
        return [self.budget]

    def training_rows(self) -> list[slice]:
        return [slice(None)]

    def answer(self, question: NoisyQuestion[AnswerType], client: Client) -> AnswerType:
        cost, own = question.cost(self.budget, client), self.ledger.studies[self.study]
        if client.is_held_out and cost.rows == "train":  # It keeps a copy of its rows there.
            raise Refused("The coordinator asks a held-out site about training.", "option")
        text, arrays = wire.pack_question(question.essentials, [])
        for attempt in itertools.count():
            asked = _digest(f"{self.study} {self.context} {attempt} {text}".encode(), arrays)
            is_repeated = asked in own.answers
            if not (is_repeated or self.ledger.allows(self.study, [*own.releases, cost])):
                raise NoAnswer("spent")
            answer = question.noisy_answer(client, self.ledger.draws(asked))
            if not is_repeated:
                own.releases.append(cost)
                own.answers[asked] = _digest_of(answer)
                self.ledger.write()
            if own.answers[asked] == _digest_of(answer):
                break
        self._receipt = Receipt(cost, is_repeated)
        return answer

    def take_receipt(self) -> Receipt | None:
        """Returns what the last answer has cost, but only once."""
        receipt, self._receipt = self._receipt, None
        return receipt

    def epsilon_of_training(self) -> float:
        own = self.ledger.studies[self.study]
        return accounting.epsilon(
            (each for each in own.releases if each.rows == "train"), own.delta
        )

    def spending(self) -> Spending:
        own = self.ledger.studies[self.study]
        return budget.spending(own.releases, own.delta)


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]


def _digest_of(answer: object) -> str:
    values = (field.value for field in answers.fields(answer) if field.rule != answers.Stays())
    return _digest(
        *(v.tobytes() if isinstance(v, np.ndarray) else repr(v).encode() for v in values)
    )
