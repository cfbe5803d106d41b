"""Asks the sites a question, and adds up their answers, masked or not."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Generic

import numpy as np

from fedtrain import answers
from fedtrain.answers import AnswerType
from fedtrain.federation.base import SPENT, Collected, Question
from fedtrain.sites import wire
from fedtrain.sites.coordinator.connections import Connections, Received, Traffic
from fedtrain.sites.flower import masking
from fedtrain.sites.messages import Ask, Mask, Masking, NoReply, Payload, Reply

log = logging.getLogger(__name__)

_ATTEMPTS = 3
_KEY_BYTES_PER_SITE = 2**12
MOST_CONTENT_BYTES = 2**26
_IN_WORDS = {
    "too_few_rows": "would rest on fewer rows than the site's --min_count",
    "too_large": "is too large to be masked",
    "spent": SPENT,
    "restarted": "was lost when the site restarted",
}


def understood(empty: AnswerType, received: Received) -> AnswerType:
    """Returns an answer without its sums. Raises a ValueError that says what is wrong with it."""
    message = received.message
    if isinstance(message, NoReply):
        raise ValueError(_IN_WORDS.get(message.reason, message.reason))
    if not isinstance(message, Reply):
        raise ValueError(received.fault)
    try:
        return answers.replaced(empty, wire.from_json(empty, message.content))
    except ValueError:
        raise ValueError("cannot be read") from None


@dataclasses.dataclass
class Collector(Generic[AnswerType]):
    """One question on its way to a total. The sites go by their numbers, which index `names`.

    Attributes:
      min_sites: the fewest sites in the total.
      min_count: the largest --min_count among the sites.
      known_counts: the totals of earlier questions' counts, by their key and their sites.
    """

    connections: Connections
    names: Sequence[str]
    question: Question[AnswerType]
    empty: AnswerType
    min_sites: int
    min_count: int
    is_masked: bool
    known_counts: dict[tuple[object, ...], list[np.ndarray]]

    def __post_init__(self) -> None:
        self._answers: dict[int, AnswerType] = {}
        self._faults: dict[int, str] = {}

    def collect(self, sites: Collection[int]) -> Collected[AnswerType]:
        """Waits for as long as too few of the sites are there. One with a fault is left out."""
        self.connections.traffic = traffic = Traffic()
        total, counted, failures = None, list[int](), 0
        while total is None and failures < _ATTEMPTS:
            wanted = [site for site in sites if site not in self._faults]
            if len(wanted) < self.min_sites:
                break
            there = self.connections.available([self.names[n] for n in wanted], self.min_sites)
            changes = self.connections.changes
            counted, total = self._attempt([n for n in wanted if self.names[n] in there])
            failures += changes == self.connections.changes  # Otherwise a site came or went.
        noun = "update" if self.question.kind == "report" else "answer"
        when = f"in round {self.question.round}" if noun == "update" else self.question.purpose
        for site, fault in sorted(self._faults.items()):
            log.warning("The %s of %s %s %s, and is left out.", noun, self.names[site], when, fault)
        kept = {site: self._answers[site] for site in counted if site in self._answers}
        return Collected(total, counted, kept, self._faults, traffic.bytes_down, traffic.bytes_up)

    def _attempt(self, sites: list[int]) -> tuple[list[int], AnswerType | None]:
        counts, sums = (wire.sums_of(self.empty, counts_only) for counts_only in (True, False))
        totals, min_sites = list[np.ndarray](), self.min_sites
        if self.question.counts_first and len(sums) > len(counts):
            key = self.question.counts_key
            if not (totals := self.known_counts.get((key, *sites), [])):
                sites, found = self._total(sites, min_sites, [], counts_only=True)
                if found is None:
                    return [], None
                each = (np.asarray(field.value) for field in wire.sums_of(found, counts_only=True))
                totals = [np.where(total < self.min_count, 0, total) for total in each]
            if key:
                self.known_counts[key, *sites] = totals
            # Every site must leave out the same sums, and be in the total that allowed the others.
            min_sites = len(sites)
        return self._total(sites, min_sites, totals, counts_only=len(sums) == len(counts))

    def _total(
        self, sites: list[int], min_sites: int, totals: list[np.ndarray], counts_only: bool
    ) -> tuple[list[int], AnswerType | None]:
        text, values = wire.pack_question(self.question, totals)
        ask, fields = (
            Ask(question=text, counts_only=counts_only),
            wire.sums_of(self.empty, counts_only),
        )
        like = wire.Vector.of(fields, fields)
        if fields and self.is_masked:
            opened = masking.open_sum(
                sites, min_sites, like, self.question.unit,
                lambda parts: self._masking_stage(parts, ask, values, like, min_sites),
            )  # fmt: skip
            counted, vector = opened or ([], like)
        else:
            payloads = dict.fromkeys(sites, ask.payload(values))
            counted, vector = self._in_the_clear(payloads, fields, like, min_sites)
        if not counted or len(counted) < min_sites:
            return [], None
        each = [self._answers[site] for site in counted if site in self._answers]
        return counted, answers.replaced(self.empty, _merged_values(each) | vector.fields(fields))

    def _in_the_clear(
        self,
        payloads: Mapping[int, Payload],
        fields: list[answers.Field],
        like: wire.Vector,
        min_sites: int,
    ) -> tuple[list[int], wire.Vector]:
        # The sum is in double precision, so the order of arrival does not show in float32.
        counted, total = [], wire.Vector(like.digits.astype(np.uint64), like.floats.astype(float))
        most_bytes = like.digits.nbytes + like.floats.nbytes if fields else MOST_CONTENT_BYTES
        for site, received in self._ask(payloads, most_bytes, min_sites):
            try:
                answer, vector = (
                    understood(self.empty, received),
                    like.from_bytes(received.payload.values),
                )
                whole = answers.replaced(answer, vector.fields(fields))
                if fault := self.question.fault(whole, site):
                    raise ValueError(fault)
            except ValueError as fault:
                self._faults[site] = str(fault)
                continue
            self._answers[site] = whole if self.question.needs_each_answer else answer
            total = wire.Vector(total.digits + vector.digits, total.floats + vector.floats)
            counted.append(site)
        return sorted(counted), total

    def _masking_stage(
        self, parts: dict[int, Masking], ask: Ask, values: bytes, like: wire.Vector, min_sites: int
    ) -> Iterator[tuple[int, tuple[Masking, bytes]]]:
        stage = next(iter(parts.values()))
        keys_only = Mask(question=type(self.question).__name__, round=self.question.round)
        takes_vectors, is_last = masking.takes_vectors(stage), masking.opens_the_sum(stage)
        payloads = {
            site: ask.payload(values, part) if takes_vectors else keys_only.payload(masking=part)
            for site, part in parts.items()
        }
        most_bytes = masking.masked_bytes(stage, like) + _KEY_BYTES_PER_SITE * len(parts)
        for site, received in self._ask(payloads, most_bytes, min_sites):
            part, masked = received.payload.masking, received.payload.values
            if received.message == NoReply(reason="restarted"):
                if is_last:
                    continue
                raise masking.Restarted  # A new attempt has all the sites again.
            try:
                if takes_vectors:
                    self._answers[site] = understood(self.empty, received)
                if not masking.is_well_formed(stage, part, masked, like):
                    raise ValueError("has the wrong shape")
            except ValueError as fault:
                if not is_last:  # By the last stage its answer is in the sum.
                    self._faults[site] = str(fault)
                continue
            yield site, (part, masked)

    def _ask(
        self, payloads: Mapping[int, Payload], most_bytes: int, min_sites: int
    ) -> Iterator[tuple[int, Received]]:
        by_name = {self.names[site]: payload for site, payload in payloads.items()}
        # A site that was lost between two steps costs only a new attempt.
        needed = min(min_sites, self.min_sites)
        for name, received in self.connections.ask(
            by_name, most_bytes, self.question.purpose, needed
        ):
            yield self.names.index(name), received


def _merged_values(each: Sequence[object]) -> dict[answers.Path, object]:
    """Returns the `Values` of a total: for each column, those that any site has named."""
    merged: dict[answers.Path, dict[str, dict[str, int]]] = {}
    for field in (field for answer in each for field in answers.fields(answer)):
        if isinstance(field.rule, answers.Values) and isinstance(field.value, dict):
            for column, values in field.value.items():
                merged.setdefault(field.path, {}).setdefault(column, {}).update(values)
    return dict(merged)
