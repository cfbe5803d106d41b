"""A site's loop: it takes a question, says what it is, answers it, and writes that down."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pydantic

from fedtrain.config import DEFAULTS, Config
from fedtrain.config.options import flag_text
from fedtrain.config.sites import SiteSettings
from fedtrain.data import readers
from fedtrain.errors import RunError, UserError, first_line, printable
from fedtrain.sites import messages
from fedtrain.sites.flower import masking
from fedtrain.sites.flower.link import Link
from fedtrain.sites.invitations import Invitation
from fedtrain.sites.messages import Done, Masking, Parcel, Question, Refusal, Report
from fedtrain.sites.site import disclosure
from fedtrain.sites.site.folder import SiteFolder
from fedtrain.sites.site.policy import Policy, Refused, refusing
from fedtrain.sites.site.rows import Files, Rows
from fedtrain.system import kernels, refusals

if TYPE_CHECKING:
    from fedtrain.sites.site.client import Client

log = logging.getLogger(__name__)


def join(settings: SiteSettings, own: Mapping[str, object]) -> Path:
    """Takes part until the run ends, and returns the folder of the model."""
    invitation = Invitation.read(Path(settings.invitation).expanduser())
    site = Site(settings, own)
    log.info(
        "The rows stay here, and no value that fewer than %d of them hold is named. But updates "
        "and the cells of a tally can still reveal a row. Every message goes into %s.",
        settings.min_count, site.folder.audit,
    )  # fmt: skip
    with site.folder.claimed(), contextlib.closing(Link(invitation, settings.wait_timeout)) as link:
        while not isinstance(_take_turn(site, link), messages.End):
            pass
    return site.folder.export


def _take_turn(site: Site, link: Link) -> Question:
    parcel, round_number = link.receive(), None

    def send(answer: Parcel) -> None:
        try:
            site.folder.record(answer, round_number)
        except OSError as error:
            raise RunError(
                f"Cannot write {site.folder.audit}: {error.strerror}. Nothing is sent without it."
            ) from None
        link.reply(answer)

    try:
        question = _understood(parcel)
        round_number = getattr(question, "round", None)
        answer = site.answer(question, parcel)
    except Exception as error:
        send((error.refusal if isinstance(error, Refused) else Refusal(code="failed")).parcel())
        if isinstance(error, UserError | RunError):
            raise
        raise RunError(
            f"This site failed with {type(error).__name__}: {first_line(error)}. Repeat the "
            "command to rejoin."
        ) from error
    send(answer)
    if isinstance(question, messages.Stop):
        kind = UserError if question.is_bad_input else RunError
        raise kind(f"The coordinator says: {printable(question.text)}")
    return question


def _understood(parcel: Parcel) -> Question:
    try:
        return messages.QUESTIONS.validate_json(parcel.text)
    except pydantic.ValidationError:
        raise Refused(
            "The coordinator's question is not understood; check that both run the same fedtrain.",
            "version",
        ) from None


class Site:
    """Each question carries all that its answer needs, but for the greeting `Setup`."""

    def __init__(self, settings: SiteSettings, own: Mapping[str, object]) -> None:
        self.folder = SiteFolder(settings.site_dir)
        self._policy = Policy(own, settings.secure_aggregation)
        self._min_count = settings.min_count
        self._files: tuple[object, Files] | None = None
        self._joined: _Joined | None = None
        self._shown: messages.Terms | None = None
        config = Config.from_options(**own)
        for source in (config.data, config.test_data, config.validation_data):
            readers.files_of(source)  # A wrong path shows now, and not once everyone is there.

    def answer(self, question: Question, parcel: Parcel) -> Parcel:
        match question:
            case messages.AskSurvey():
                config = self._accept(question.terms)
                log.info("Asked which columns and labels there are.")
                with refusing("data"):
                    return disclosure.survey(self._read(config), config, self._min_count).parcel()
            case messages.AskProfile():
                config = self._accept(question.terms)
                log.info("Asked for the counts, means and spreads of the training rows.")
                with refusing("data"):
                    rows = Rows.of(self._read(config), config, question.typing, self._min_count)
                    return disclosure.statistics(rows, config, self._min_count).parcel()
            case messages.Setup():
                with refusals.waived_if(question.is_of_earlier_release):
                    self._set_up(question, parcel.values)
            case messages.Train():
                log.info("Round %d: asked for an update.", question.round)
                return self._run().report(question, parcel)
            case messages.Mask():
                return self._run().take_part_in_masking(parcel.masking)
            case messages.Evaluate():
                log.info(
                    "Round %d: asked for a tally of the %s rows.", question.round, question.part
                )
                return self._run().client.evaluate(question, parcel.values).parcel()
            case messages.End():
                self._run().client.export(question, parcel.values, self.folder.export)
            case messages.Notice():
                level = logging.WARNING if question.is_warning else logging.INFO
                log.log(level, "The coordinator says: %s", printable(question.text))
        return Done().parcel()

    def _accept(self, terms: messages.Terms) -> Config:
        config = self._policy.config_under(terms)
        if self._shown is None or terms.options.get("label") != self._shown.options.get("label"):
            shown = {
                name: tuple(value) if isinstance(value, list) else value
                for name, value in terms.options.items()
            }
            flags = [f"--{n}={flag_text(v)}" for n, v in shown.items() if v != DEFAULTS[n]]
            masked = "masked" if terms.secure_aggregation else "not masked"
            log.info("The run: %s. Its updates are %s.", printable(" ".join(flags)), masked)
        self._shown = terms
        return config

    def _read(self, config: Config) -> Files:
        """The files are read once for all the questions before training."""
        key = (config.label, config.input_shape, config.task == "next_token")
        if self._files is None or self._files[0] != key:
            self._files = (key, Files.read(config, self._policy.ignored_columns))
        return self._files[1]

    def _set_up(self, setup: messages.Setup, values: bytes) -> None:
        if self._joined and self._joined.setup == setup:
            return
        self._joined, config = None, self._accept(setup.terms)
        with refusing("data"):
            rows = Rows.of(self._read(config), config, setup.typing, self._min_count)
        if rows.digest != setup.digest:
            raise Refused(
                "This site's rows are not those with which it began the run. Give the same --data, "
                "--test_data and reading flags again, or ask the coordinator for a new run.",
                "other_data",
            )
        data, self._files = rows.dataset(setup, config), None
        kernels.choose_kernels(config.model, data.schema.input_shape)
        from fedtrain.sites.site.client import Client  # That loads TensorFlow.

        with refusing("model"):
            states = self.folder.states_of(setup.run_id)
            client = Client(setup, values, config, data, states, self._min_count)
        self._joined = _Joined(setup, client, masking.SiteMasking(setup.number))
        log.info("Ready to train on %d rows.", len(data.train))

    def _run(self) -> _Joined:
        if self._joined is None:
            raise RunError("The coordinator asked about a run that it has not set up.")
        return self._joined


@dataclasses.dataclass(frozen=True)
class _Joined:
    """The run that the site is in."""

    setup: messages.Setup
    client: Client
    masks: masking.SiteMasking

    def report(self, question: messages.Train, parcel: Parcel) -> Parcel:
        if not self.setup.terms.secure_aggregation:
            report, vector = self.client.train(question, parcel.values)
            return report.parcel(b"" if vector is None else vector.tobytes())
        if not masking.takes_vectors(parcel.masking):
            raise Refused("The coordinator asked for an update without masks.", "masking")
        if not self.masks.is_in_step(parcel.masking):
            return Report(status="restarted").parcel()
        report, vector = self.client.train(question, parcel.values)
        if vector is None:
            return report.parcel()
        # The coordinator cannot check a masked update, and masking would clip a large one.
        vector = np.append(vector, report.weight).astype(np.float64) / question.unit
        if not (np.abs(vector) < masking.LARGEST_VALUE).all():
            log.warning("The update of round %d is too large to be masked.", question.round)
            return Report(status="too_large").parcel()
        masked = self._masking_step(parcel.masking, vector)
        return report.model_copy(update={"weight": 0.0}).parcel(masking=masked)

    def take_part_in_masking(self, part: Masking) -> Parcel:
        if masking.takes_vectors(part) or not self.masks.is_in_step(part):
            return Report(status="restarted").parcel()
        return Done().parcel(masking=self._masking_step(part))

    def _masking_step(self, part: Masking, vector: np.ndarray | None = None) -> Masking:
        try:
            return self.masks.step(part, vector)
        except (KeyError, TypeError, ValueError) as error:
            raise Refused(
                f"This site refuses a step of secure aggregation: {first_line(error)}.", "masking"
            ) from error
