"""The one place where anything leaves a site: `Gate.release`.

It knows no question. It goes by what each field of an answer declares (see `answers.py`), applies
the disclosure rules, masks the sums, writes the audit log, and only then sends.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
from pydantic import JsonValue

from fedtrain import answers
from fedtrain.answers import Field, Summable
from fedtrain.config.options import flag_text
from fedtrain.errors import listing
from fedtrain.federation.base import NoAnswer, Refused
from fedtrain.sites import wire
from fedtrain.sites.flower.masking import SiteMasking
from fedtrain.sites.messages import FromSite, Masking, Payload
from fedtrain.sites.site.folder import AuditLine, Receipt, SiteFolder

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class DisclosureRules:
    """What a site lets pass, by its own --min_count and --share_values."""

    min_count: int
    share_values: Collection[str] = ()

    def content(self, answer: object) -> dict[str, JsonValue]:
        """Returns what leaves of the fields that are not masked."""
        fields, content = {field.path: field for field in answers.fields(answer)}, {}
        for field in fields.values():
            if isinstance(field.rule, answers.Form):
                content[field.name] = wire.as_json(field)
            elif isinstance(field.rule, answers.NoisyValues):
                content[field.name] = self._frequent_values(field, field.rule)
            elif isinstance(field.rule, answers.Values):
                content[field.name] = self._common_values(field, field.rule)
            elif isinstance(field.rule, answers.Figures):
                subjects = cast(Mapping[str, int], fields[field.over].value)
                content[field.name] = {
                    name: self._coarse(value, subjects[name], field.rule.is_exact)
                    for name, value in cast(Mapping[str, float | None], field.value).items()
                }
        return content

    def _common_values(self, field: Field, rule: answers.Values) -> JsonValue:
        """Returns the values that at least `min_count` subjects hold.

        The values are sorted, so that their order reveals nothing about the rows.
        """
        columns = cast(Mapping[str, Mapping[str, int]], field.value)
        if unshared := self._unshared(columns, rule):
            raise Refused(_how_to_share(unshared, rule), "values", unshared[0])
        return {
            name: [value for value in sorted(counts) if counts[value] >= self.min_count]
            for name, counts in columns.items()
        }

    def _frequent_values(self, field: Field, rule: answers.Values) -> JsonValue:
        """Returns the values that have passed the noise. To refuse now would waste the budget."""
        columns = cast(Mapping[str, Mapping[str, int]], field.value)
        if unshared := self._unshared(columns, rule):
            log.warning("%s This site names none of its values.", _how_to_share(unshared, rule))
        return {name: [] if name in unshared else [*sorted(columns[name])] for name in columns}

    def _unshared(self, columns: Mapping[str, Collection[str]], rule: answers.Values) -> list[str]:
        most = np.inf if rule.most is None else rule.most
        return [n for n in columns if len(columns[n]) > most and n not in self.share_values]

    def _coarse(self, value: float | None, subjects: int, is_exact: bool) -> JsonValue:
        k = self.min_count
        if value is None or (subjects < k and k > 1):
            return None
        if is_exact or k == 1:
            return value
        return k * round(value / k) if isinstance(value, int) else float(f"{value:.2g}")

    def sums(
        self, answer: object, totals: Sequence[np.ndarray] | None, is_masked: bool
    ) -> list[Field]:
        """Returns the counts and sums, with zeros for the sums over too few subjects.

        Args:
          answer: the site's own.
          totals: those of its counts over all sites. Without them, all its own must be enough.
          is_masked: without masks the coordinator sees this site's part of each total, so sums of
            measured values also need enough of its own subjects.
        """
        own = {f.path: np.asarray(f.value) for f in wire.sums_of(answer, counts_only=True)}
        if totals is None and any((counts < self.min_count).any() for counts in own.values()):
            raise NoAnswer("too_few_rows")
        pooled = own if totals is None else dict(zip(own, totals, strict=True))

        by_path = {field.path: field for field in answers.fields(answer)}
        for field in wire.sums_of(answer, counts_only=True):
            counts = (pooled if is_masked else own)[field.path]
            if isinstance(field.rule, answers.Counts) and field.rule.at_least:
                needed = by_path[field.over].value
                if (counts < needed).any():
                    raise Refused(
                        f"The question needs {needed} {field.name}, or its sums would give them "
                        "away. Ask the coordinator for a model with fewer terms.",
                        "many_terms",
                    )

        def allowed(field: Field) -> Field:
            if type(field.rule) is not answers.Sums:  # Noise hides how few rows a sum may have.
                return field
            is_enough = pooled[field.over] >= self.min_count
            for_measured = is_enough & (is_masked | (own[field.over] >= self.min_count))
            return field._replace(value=_zeroed(field.value, is_enough, for_measured))

        return [allowed(field) for field in wire.sums_of(answer)]


def _zeroed(value: object, keeps_counts: np.ndarray, keeps_measured: np.ndarray) -> object:
    """Returns sums with zeros for the groups that are not kept."""
    if keeps_counts.all() and keeps_measured.all():
        return value
    if isinstance(value, tuple):
        each = (np.broadcast_to(keeps, len(value)) for keeps in (keeps_counts, keeps_measured))
        return tuple(map(_zeroed, value, *each))
    if isinstance(value, Summable):
        return value.from_sums(np.zeros_like(value.to_sums()))
    values = np.array(value)
    values[~(keeps_counts if values.dtype.kind in "iu" else keeps_measured)] = 0
    return values


def _how_to_share(columns: list[str], rule: answers.Values) -> str:
    names = flag_text(tuple(columns))
    found = f"has more than {rule.most} different values" if rule.most else "is read as tokens"
    return (
        f"Column {listing(columns)} {found}, so naming the common ones could identify patients, as "
        f"a record number would. If they cannot, join with --share_values={names}. Otherwise use "
        f"--ignore_columns={names}, or --subject_column for a column that says who a row is about."
    )


class Answer(NamedTuple):
    """A site's answer, with what the gate needs to know of its question.

    Attributes:
      empty: the answer for no rows, whose shapes the sums must have.
      counts_only: whether only the counts are asked for so far.
      totals: those of the counts over all sites, once the coordinator has them.
    """

    own: object
    empty: object
    counts_only: bool = False
    totals: Sequence[np.ndarray] | None = None
    unit: float = 1.0


class Gate:
    """Applies the rules, masks, logs and sends. Nothing else at a site can send.

    Attributes:
      masks: they are set if the study's sums are masked.
      protects_rows: whether the study has privacy per row.
    """

    def __init__(
        self, rules: DisclosureRules, folder: SiteFolder, send: Callable[[Payload], None]
    ) -> None:
        self._rules, self._folder, self._send = rules, folder, send
        self.masks: SiteMasking | None = None
        self.protects_rows = False

    def check_noise(self, answer: object, is_paid: bool = True) -> None:
        """Refuses an exact answer under privacy per row, and noise that was not counted."""
        for field in answers.fields(answer):
            is_noisy = isinstance(field.rule, answers.NoisySums | answers.NoisyValues)
            is_free = isinstance(field.rule, answers.Public | answers.Stays)
            if not is_paid if is_noisy else self.protects_rows and not is_free:
                raise Refused(
                    f"The coordinator asked for {type(answer).__name__}.{field.name}, which the "
                    "study's epsilon would not cover.",
                    "noise",
                )

    def release(
        self,
        line: AuditLine,
        message: FromSite,
        answer: Answer | None = None,
        masking: Masking | None = None,
        receipt: Receipt | None = None,
    ) -> None:
        """Sends a message, with what the rules let pass of an answer.

        Args:
          line: what the audit log says of the question.
          message: a `Reply` if there is an answer.
          answer: the answer to the question.
          masking: the coordinator's part of the present stage of secure aggregation, if any.
          receipt: what the site's ledger has counted for the answer, if that has noise.

        Raises:
          Undeclared: a field of the answer does not say what it is.
          Refused: the question asks for what this site never gives.
          NoAnswer: the site cannot answer this time.
        """
        sums, vector, values = list[Field](), None, b""
        if answer is not None:
            self.check_noise(answer.own, is_paid=receipt is not None)
            message = message.model_copy(update={"content": self._rules.content(answer.own)})
            like = wire.sums_of(answer.empty, answer.counts_only)
            if answer.counts_only:
                sums = wire.sums_of(answer.own, counts_only=True)
            elif like:
                sums = self._rules.sums(answer.own, answer.totals, self.masks is not None)
            vector = wire.Vector.of(sums, like) if like else None
        if self.masks and (masking or vector):
            masking, values = self.masks.step(masking or {}, vector, answer.unit if answer else 1.0)
        elif vector:
            values = vector.to_bytes()
        payload = message.payload(values, masking if self.masks else None)
        unmasked = vector.floats.nbytes if vector and not self.masks else 0
        states = {field.name: "masked" if self.masks else "not masked" for field in sums}
        self._folder.record(line, payload, states, unmasked, receipt)
        self._send(payload)
