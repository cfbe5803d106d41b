"""Tracks the connected sites, sends them questions and collects their replies."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import pydantic

from fedtrain.config.sites import SiteSettings
from fedtrain.errors import RunError, UserError
from fedtrain.federation.base import Conflict
from fedtrain.sites import messages
from fedtrain.sites.coordinator import refusals
from fedtrain.sites.flower.message_queue import Answered, Connected, MessageQueue
from fedtrain.sites.invitations import FederationFolder
from fedtrain.sites.messages import FromSite, Notice, Payload, Refusal, Stop

log = logging.getLogger(__name__)

_MOST_GREETING_BYTES = 2**26
_SILENCE_SECONDS = 15  # A site that has not been heard for this long is taken to be away.
_GRACE_SECONDS = 10  # Once enough sites are there, the others get this much longer.
_PATIENCE_SECONDS, _REMINDER_SECONDS = 5, 60
_HEARTBEATS_SECONDS = 6  # A site that is at work is heard a few times in this long.
_TICK_SECONDS = 0.25
_ENDED = "The run has ended over its flags or some site's data. The coordinator has the details."


class Received(NamedTuple):
    """A site's message as it was understood.

    Attributes:
      message: None if it was dropped, in which case `fault` says why.
    """

    message: FromSite | None
    payload: Payload
    fault: str = ""


# This says whether a site's reply to its greeting will do. It may raise a ValueError instead.
Accepts = Callable[[str, Received], bool]


class _Heard(NamedTuple):
    site: str
    ticket: str
    received: Received


@dataclasses.dataclass
class Traffic:
    bytes_down: int = 0
    bytes_up: int = 0


class Connections:
    """A site may connect anew at any time. It then gets the greeting, and its open question.

    Attributes:
      changes: how often a site has connected, or been left out.
    """

    def __init__(
        self, queue: MessageQueue, folder: FederationFolder, settings: SiteSettings
    ) -> None:
        self.traffic, self.changes = Traffic(), 0
        self._queue, self._folder, self._settings = queue, folder, settings
        self._connected: set[str] = set()
        self._greeting: Callable[[str], Payload] | None = None
        self._accepts: Accepts = lambda site, received: False
        self._greeting_tickets: dict[str, str] = {}
        self._greeted: dict[str, Received] = {}
        self._missed: dict[str, float] = {}  # This has when each site was last left out.
        self._revoked: set[str] = set()

    @property
    def invited(self) -> list[str]:
        return sorted(self._folder.register().invited.values())

    def greet_with(self, greeting: Callable[[str], Payload], accepts: Accepts) -> None:
        """Sets each connection's first message. A site is there once `accepts` takes its reply."""
        self._greeting, self._accepts, self._greeted = greeting, accepts, {}
        self._greet(self._connected)

    def _greet(self, sites: Collection[str]) -> None:
        for site in sites:
            self._greeted.pop(site, None)
            self._queue.withdraw(self._greeting_tickets.pop(site, ""))
        if self._greeting:
            payloads = {site: self._greeting(site) for site in sites}
            self._greeting_tickets |= self._queue.send(payloads, _MOST_GREETING_BYTES)

    def gather(self, sites: Collection[str] | None, fewest: int | None) -> dict[str, Received]:
        """Waits for the greeting's answers from all `sites`, or from `fewest` and then a little.

        None stands for all sites that are invited at the time.
        """
        waiting, enough_since = _Waiting("to join", patience=0), math.inf
        while True:
            wanted = [site for site in self.invited if sites is None or site in sites]
            there = {site: self._greeted[site] for site in wanted if self._is_there(site)}
            absent, now = [site for site in wanted if site not in there], time.monotonic()
            is_enough = len(there) >= (fewest or max(1, len(wanted)))
            enough_since = min(enough_since, now) if is_enough else math.inf
            if is_enough and (not absent or now - enough_since > _GRACE_SECONDS):
                self._missed = {site: now for site in absent if not self._is_heard(site)}
                return there
            if not absent or len(wanted) < (fewest or 0):
                raise RunError(
                    f"{fewest or 1} site(s) are needed, but only {len(wanted)} of this run's are "
                    "still invited. Invite the others again, or lower --min_sites at both ends."
                )
            if waiting.seconds > self._settings.wait_timeout and not is_enough:
                raise self._gave_up(absent, "to join")
            self._say(waiting.reminder(absent), there)
            self._next_reply()

    def available(self, sites: Collection[str], fewest: int) -> set[str]:
        """Returns those of the sites that are not known to be away. It waits for `fewest`."""
        while self._queue.has_events:
            self._next_reply()

        def found() -> set[str]:
            return {
                site
                for site in set(sites) & set(self.invited)
                if site not in self._missed
                or (site in self._greeted and self._queue.last_heard(site) > self._missed[site])
            }

        for site in sorted(set(sites) - set(self.invited) - self._revoked):
            self._revoked.add(site)
            log.warning("The invitation of %s is revoked.", site)
        if len(found()) < fewest:
            self.gather(sites, fewest)
        return found()

    def ask(
        self, questions: Mapping[str, Payload], most_bytes: int, purpose: str, fewest: int
    ) -> Iterator[tuple[str, Received]]:
        """Yields the replies as they come.

        Once `fewest` sites have replied, the others have until --round_timeout. Before that, the
        run ends if they are silent for --wait_timeout. A site is never late while its link is
        busy with a large message.
        """
        pending, waiting = dict(questions), _Waiting(purpose, _PATIENCE_SECONDS)
        tickets = self._send({s: q for s, q in pending.items() if s in self._connected}, most_bytes)
        replied, started = 0, time.monotonic()
        try:
            while pending:
                if self._has_waited_enough(pending, started, is_enough=replied >= fewest):
                    if replied < fewest:
                        raise self._gave_up(pending, purpose)
                    break
                match self._next_reply():
                    case Connected(site) if site in pending:
                        self._queue.withdraw(tickets.get(site, ""))
                        tickets |= self._send({site: pending[site]}, most_bytes)
                    case _Heard(site, ticket, received) if tickets.get(site) == ticket:
                        self.traffic.bytes_up += received.payload.size
                        if site in self._greeted and site in pending:
                            del pending[site]
                            self._missed.pop(site, None)
                            replied += 1
                            yield site, received
                pending = {site: pending[site] for site in self.invited if site in pending}
                self._say(waiting.reminder(list(pending)), set(questions) - set(pending))
            for site in pending:
                self._missed[site], self.changes = time.monotonic(), self.changes + 1
                log.warning(
                    "%s failed %s within --round_timeout=%g s, and is left out until it is back.",
                    site, purpose, self._settings.round_timeout,
                )  # fmt: skip
        finally:
            for ticket in tickets.values():
                self._queue.withdraw(ticket)

    def _has_waited_enough(self, sites: Collection[str], started: float, is_enough: bool) -> bool:
        now, settings = time.monotonic(), self._settings
        idle = now - max(started, *map(self._queue.last_transfer, sites))
        if is_enough:
            return idle > settings.round_timeout
        silent = now - max(started, *map(self._queue.last_heard, sites))
        is_stuck = idle > settings.round_timeout + settings.wait_timeout
        return is_stuck or silent > max(settings.wait_timeout, _HEARTBEATS_SECONDS)

    def _gave_up(self, absent: Collection[str], purpose: str) -> RunError:
        return RunError(
            f"{', '.join(absent)} failed {purpose} within {self._settings.wait_timeout:g} s. "
            "Repeat the command to wait again. To go on without a site, give serve and every join "
            "--min_sites."
        )

    def warn(self, site: str, text: str, tells_site: bool) -> None:
        log.warning("%s", text)
        if tells_site:
            self._queue.send({site: Notice(text=text, is_warning=True).payload()}, 0)

    @contextlib.contextmanager
    def telling_of_errors(self) -> Iterator[None]:
        """Ends the sites too if an error occurs. After Ctrl-C or a kill, they keep waiting."""
        try:
            yield
        except (UserError, RunError) as error:
            is_bad_input = isinstance(error, UserError)
            # A message about bad input may quote one site's data, which the others must not see.
            told = error.told if isinstance(error, Conflict) else {}
            text = _ENDED if is_bad_input else str(error)
            self.greet_with(
                lambda site: Stop(text=told.get(site, text), is_bad_input=is_bad_input).payload(),
                lambda site, received: True,
            )
            deadline = time.monotonic() + _GRACE_SECONDS
            while time.monotonic() < deadline and any(
                self._is_heard(site) and site not in self._greeted for site in self.invited
            ):
                self._next_reply()
            raise

    def _send(self, questions: Mapping[str, Payload], most_bytes: int) -> dict[str, str]:
        self.traffic.bytes_down += sum(question.size for question in questions.values())
        return self._queue.send(questions, most_bytes)

    def _next_reply(self) -> Connected | _Heard | None:
        """Deals with greetings and refusals itself."""
        event = self._queue.next_event(_TICK_SECONDS)
        if isinstance(event, Connected):
            log.info("%s has connected.", event.site)
            self._connected.add(event.site)
            self.changes += 1
            self._greet([event.site])
        if not isinstance(event, Answered):
            return event
        site, received = event.site, _understood(event)
        is_greeting = self._greeting_tickets.get(site) == event.ticket
        try:
            if is_greeting and self._accepts(site, received):
                self._greeted[site] = received
                return None
        except ValueError as fault:
            log.warning("The answer of %s %s, and is dropped.", site, fault)
        if isinstance(received.message, Refusal):
            self._greeted.pop(site, None)
            log.warning("%s", refusals.explain(site, received.message))
        elif not is_greeting:
            return _Heard(site, event.ticket, received)
        return None

    def _is_heard(self, site: str) -> bool:
        return time.monotonic() - self._queue.last_heard(site) < _SILENCE_SECONDS

    def _is_there(self, site: str) -> bool:
        """Whether a site has answered its greeting and is still heard, or has refused for good."""
        received = self._greeted.get(site)
        return received is not None and (
            isinstance(received.message, Refusal) or self._is_heard(site)
        )

    def _say(self, text: str | None, to_sites: Collection[str]) -> None:
        if text:
            log.info("%s", text)
            notice = Notice(text=text).payload()
            self._queue.send({site: notice for site in to_sites if self._is_heard(site)}, 0)


def _understood(event: Answered) -> Received:
    if event.payload is None:
        return Received(None, Payload(""), event.fault)
    try:
        return Received(messages.FROM_SITE.validate_json(event.payload.text), event.payload)
    except pydantic.ValidationError:
        return Received(None, event.payload, "cannot be read")


class _Waiting:
    """Says whom a wait is for: after `patience` seconds, when that changes, and each minute."""

    def __init__(self, purpose: str, patience: float) -> None:
        self._purpose, self._started = purpose, time.monotonic()
        self._said: list[str] = []
        self._next_change = self._next_reminder = patience

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def reminder(self, sites: list[str]) -> str | None:
        is_due = self.seconds >= (self._next_reminder if sites == self._said else self._next_change)
        if not sites or not is_due:
            return None
        self._said = sites
        self._next_change = self.seconds + _PATIENCE_SECONDS
        self._next_reminder = self.seconds + _REMINDER_SECONDS
        return f"Waiting for {', '.join(sites)} {self._purpose}."
