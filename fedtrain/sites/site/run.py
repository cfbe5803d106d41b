"""A site's loop: it takes a question, says what it is, answers it, and hands that to the gate."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import pydantic

from fedtrain.config import DEFAULTS, OPTIONS, Config
from fedtrain.config.sites import SiteSettings
from fedtrain.data import readers
from fedtrain.data.readers.query import QueryError
from fedtrain.data.reading import Reading
from fedtrain.errors import RunError, UserError, first_line, printable
from fedtrain.federation import catalog
from fedtrain.federation.base import NoAnswer, Refused
from fedtrain.federation.client import Client
from fedtrain.migrations import reading
from fedtrain.runs import storage
from fedtrain.sites import messages, wire
from fedtrain.sites.flower import masking
from fedtrain.sites.flower.link import Link
from fedtrain.sites.invitations import Invitation
from fedtrain.sites.messages import Ask, NoReply, Payload, Refusal, Reply, Setup
from fedtrain.sites.site import approval, rows
from fedtrain.sites.site.folder import AuditLine, Receipt, SiteFolder
from fedtrain.sites.site.gate import Answer, DisclosureRules, Gate
from fedtrain.sites.site.ledger import Ledger, SiteAccount
from fedtrain.sites.site.policy import Policy, refusing
from fedtrain.system import overrides, refusals

log = logging.getLogger(__name__)


def join(settings: SiteSettings, own: Mapping[str, object]) -> Path:
    """Takes part until the study ends, unless it stays. Returns the latest model's folder."""
    invitation = Invitation.read(Path(settings.invitation).expanduser())
    delta = OPTIONS["delta"].checked("delta", own.get("delta", DEFAULTS["delta"]))
    own = {name: value for name, value in own.items() if name != "delta"}
    policy, folder = Policy(own, settings), SiteFolder(settings.site_dir)
    config = Config.from_options(**own)
    for source in (config.data, config.test_data, config.validation_data):
        readers.files_of(source)  # A wrong path shows now, and not once everyone is there.
    _try_query(config)
    catalog.load()
    log.info(
        "The rows stay here, and no value that fewer than %d subjects hold is named. But the model "
        "and its updates can still reveal a row. Every message goes into %s.",
        settings.min_count, folder.audit,
    )  # fmt: skip
    patience = math.inf if settings.stay else settings.wait_timeout
    with contextlib.closing(Link(invitation, patience)) as link, folder.claimed():
        gate = Gate(DisclosureRules(settings.min_count, settings.share_values), folder, link.reply)
        ledger = Ledger(folder, settings.max_epsilon, cast(float, delta))
        if settings.max_epsilon:
            log.info("Of --max_epsilon=%g, %.3g is spent.", settings.max_epsilon, ledger.epsilon())
        site = Site(settings, policy, folder, gate, ledger)
        while site.stays or not site.has_finished:
            try:
                site.take(link.receive())
            except _Ended as ending:
                if not site.stays:
                    raise ending.error from None
                log.warning("%s This site waits for the next study.", ending.error)
    return folder.export


def _try_query(config: Config) -> None:
    """Refuses a wrong --query at once. Other faults of the file may depend on a study's flags."""
    try:
        if config.query:
            readers.read(config.data, config.select(Reading))
    except QueryError:
        raise
    except UserError:
        pass


class _Ended(Exception):
    """A study has ended for this site without a result. Another one may still suit it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Site:
    """Answers the coordinator's messages. Between them it keeps only its prepared `Client`.

    Attributes:
      has_finished: whether its last study has come to its end.
      stays: whether it waits for another study after that.
    """

    def __init__(
        self, settings: SiteSettings, policy: Policy, folder: SiteFolder, gate: Gate, ledger: Ledger
    ) -> None:
        self._ledger = ledger
        self.has_finished, self.stays = False, settings.stay
        self._settings, self._policy, self._folder, self._gate = settings, policy, folder, gate
        self._setup: Setup | None = None
        self._client: Client | None = None
        self._files: tuple[object, rows.Files] | None = None
        self._digest: str | None = None
        self._line, self._told = AuditLine(), ""

    def take(self, payload: Payload) -> None:
        """Deals with one message. An error ends the study, once the coordinator has its code."""
        self._line = AuditLine(self._line.study)
        try:
            message = self._answer(payload)
        except NoAnswer as cause:
            if cause.reason != "restarted":
                log.warning(
                    "This site has no answer (%s), and tells the coordinator.", cause.reason
                )
            self._gate.release(self._line, NoReply(reason=cause.reason), receipt=self._receipt())
            return
        except Exception as error:
            code, subject = (
                (error.code, error.subject) if isinstance(error, Refused) else ("failed", "")
            )
            self._gate.release(self._line, Refusal(code=code, subject=subject))
            # What is asked next must not be answered under the terms of an earlier study.
            self._setup = self._client = None
            if code == "query":
                raise
            self.stays = self._settings.stay
            if isinstance(error, UserError | RunError):
                raise _Ended(error) from error
            raise RunError(
                f"This site failed with {type(error).__name__}: {first_line(error)}. Repeat the "
                "command to rejoin."
            ) from error
        if isinstance(message, messages.Stop):
            kind = UserError if message.is_bad_input else RunError
            raise _Ended(kind(f"The coordinator says: {printable(message.text)}"))

    def _answer(self, payload: Payload) -> messages.FromCoordinator:
        try:
            message = messages.FROM_COORDINATOR.validate_json(payload.text)
        except pydantic.ValidationError:
            raise _not_understood() from None
        if isinstance(message, Ask):
            self._answer_question(message, payload)
        elif isinstance(message, messages.Mask):
            line = self._line._replace(question=message.question, round=message.round)
            self._gate.release(line, Reply(), masking=payload.masking)
        else:
            if isinstance(message, messages.Notice):
                level = logging.WARNING if message.is_warning else logging.INFO
                log.log(level, "The coordinator says: %s", printable(message.text))
            self._gate.release(self._line, Reply())
        return message

    def _answer_question(self, ask: Ask, payload: Payload) -> None:
        try:
            question, totals = wire.unpack_question(ask.question, payload.values)
        except (KeyError, ValueError):
            raise _not_understood() from None
        study = ask.setup.terms.study if ask.setup else self._line.study
        self._line = AuditLine(study, type(question).__name__, question.kind, question.round)
        setup = ask.setup or self._setup
        if setup is None:
            raise RunError("The coordinator asked about a run that it has not set up.")
        if self._gate.masks and masking.takes_vectors(payload.masking):
            self._gate.masks.check_in_step(payload.masking)
        with refusals.waived_if(setup.terms.has_begun), reading.for_study(setup.terms.conventions):
            client = self._client_for(setup)
            self._gate.check_noise(question.empty(client))
            if question.purpose != self._told:
                log.info("Asked %s.", question.purpose)
                self._told = question.purpose
            with refusing("model" if setup.encoding else "data"):
                own = question.answer(client)
        reply = Reply(min_count=client.min_count, digest=self._digest) if ask.setup else Reply()
        self.has_finished = question.ends_study
        if question.ends_study and setup.terms.purpose == "train":
            self._folder.make_latest(setup.terms.study)
        answer = Answer(own, question.empty(client), ask.counts_only, totals or None, question.unit)
        self._gate.release(self._line, reply, answer, payload.masking, self._receipt())
        if question.ends_study and self.stays:
            log.info("Study %s has ended. This site waits for the next one.", setup.terms.study)

    def _receipt(self) -> Receipt | None:
        account = self._client and self._client.account
        return account.take_receipt() if isinstance(account, SiteAccount) else None

    def _client_for(self, setup: Setup) -> Client:
        """Returns the client, with its rows prepared as far as the setup goes."""
        earlier, last, terms = self._setup, self._client, setup.terms
        if last and setup == earlier:
            return last
        config, is_same = (
            self._policy.config_under(terms),
            earlier and earlier.terms.study == terms.study,
        )
        self._ledger.check_terms(terms.study, config)
        if config.protects_rows:
            self._policy.check_private(setup)
        client = Client(config, self._settings.min_count)
        client.folder = self._folder.studies / terms.study
        client.is_held_out = setup.part != "train"
        self.stays = self._settings.stay or terms.has_successor
        with refusing("data"):
            files = self._read(config, terms.study)
            client.source, client.reading = files.source, files.reading(config)
            if not is_same:
                is_approved = self._settings.yes or client.folder.exists()
                approval.obtain(setup, client, self._settings.share_values, asks=not is_approved)
            if last and earlier and is_same and setup.types and earlier.types == setup.types:
                client.rows = last.rows
            elif setup.types:
                rows.type_rows(client, files, setup.types, setup.part)
            elif config.protects_rows:
                rows.try_out(client, files, self._settings.share_values)
        self._digest = None
        if setup.types and setup.are_types_final:
            digest = rows.digest_of(client.rows)
            self._digest = self._folder.keyed_digest(terms.study, digest, setup.digest)
            if config.protects_rows and setup.has_budget:
                client.account = SiteAccount.opened(self._ledger, setup, client, digest)
        if setup.encoding and terms.purpose == "evaluate":
            with refusing("data"):
                rows.read_for_model(client, files, setup.encoding)
        elif setup.encoding:
            rows.encode_rows(client, setup.encoding)
        if setup.encoding or (setup.types and terms.purpose == "describe"):
            client.folder.mkdir(exist_ok=True)
            storage.write_text(client.folder / "study.txt", approval.describe(setup, client) + "\n")
        is_masked = terms.secure_aggregation
        self._gate.masks = masking.SiteMasking(terms.min_sites) if is_masked else None
        self._gate.protects_rows = config.protects_rows
        self._setup, self._client = setup, client
        return client

    def _read(self, config: Config, study: str) -> rows.Files:
        """Reads the site's files once for each study, since they may change while it stays."""
        key = (study, config.label, config.input_shape, config.text_columns, overrides.active())
        if self._files is None or self._files[0] != key:
            try:
                self._files = (key, rows.Files.read(config, self._policy.ignored_columns))
            except QueryError as error:
                raise Refused(str(error), "query") from None
        return self._files[1]


def _not_understood() -> Refused:
    return Refused(
        "The coordinator's question is not understood; check that both run the same fedtrain.",
        "version",
    )
