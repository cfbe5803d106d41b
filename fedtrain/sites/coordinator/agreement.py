"""Agrees with the sites on one encoding, in two questions, and remembers it in run.json."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import json
import logging
import secrets
from collections.abc import Callable, Collection, Mapping

import numpy as np
import pydantic

from fedtrain.config import Config
from fedtrain.config.sites import SiteSettings
from fedtrain.data import dataset, defaults, loading
from fedtrain.data.profile import Profile
from fedtrain.data.readers import libsvm
from fedtrain.data.reading import Reading
from fedtrain.data.schema import Schema
from fedtrain.data.tables import suspicions, times
from fedtrain.errors import UserError
from fedtrain.runs.directory import RunDirectory
from fedtrain.sites import messages
from fedtrain.sites.coordinator import profiles, refusals, request, surveys
from fedtrain.sites.coordinator.roster import Roster
from fedtrain.sites.messages import Answer, Parcel, Part, Refusal, Statistics, Survey, Typing
from fedtrain.sites.terms import terms_of
from fedtrain.tasks import NextToken, Task, thresholds
from fedtrain.tasks.base import LabelProfile
from fedtrain.tasks.metrics import CUSTOM_LOSS, Selection
from fedtrain.trainer import with_byte_scaling

log = logging.getLogger(__name__)


class Member(messages.Model):
    digest: str
    rows: dict[Part, int]
    has_test_set: bool


class Agreement(messages.Model):
    """What is fixed for the rest of a run.

    Attributes:
      run_id: the name under which the sites keep their states.
      sites: they are in the order of their names, which gives each its number as a client.
      encoding: the `Schema`.
    """

    run_id: str
    secure_aggregation: bool
    sites: dict[str, Member]
    typing: Typing
    encoding: dict[str, pydantic.JsonValue]
    class_counts: list[int]

    @classmethod
    def stored_in(cls, run: RunDirectory) -> Agreement | None:
        if not run.manifest.exists():
            return None
        stored = run.stored_identity()
        if "agreement" not in stored:
            raise UserError(f"{run.path} holds a simulation; choose a new --run_dir.")
        try:
            return cls.model_validate(stored["agreement"])
        except pydantic.ValidationError:
            raise UserError(f"{run.manifest} is damaged; restore it.") from None

    def to_schema(self) -> Schema:
        return Schema.from_dict(self.encoding)

    def sizes(self, part: Part) -> np.ndarray:
        return np.array([member.rows[part] for member in self.sites.values()])

    @property
    def fingerprint(self) -> str:
        digests = [(name, member.digest) for name, member in self.sites.items()]
        return hashlib.sha256(repr(digests).encode()).hexdigest()

    def settle(self, config: Config) -> Config:
        """Fills the defaults that depend on the data."""
        are_split = not all(member.has_test_set for member in self.sites.values())
        if config.task not in ("auto", self.typing.task):
            raise UserError(f"This run's task is {self.typing.task}; remove --task.")
        config = config.with_defaults(label=self.to_schema().reading["label"])
        config = defaults.for_a_table(config) if self.typing.columns else config
        config = defaults.with_task(config, self.typing.task, not are_split)
        config = defaults.with_step_size(config, self.to_schema())
        return dataset.with_cohort_size(config, len(self.sites))

    def describe(self) -> dict[str, object]:
        parts: tuple[Part, ...] = ("train", "validation", "test")
        rows: dict[str, int] = {part: int(self.sizes(part).sum()) for part in parts}
        counts = np.array(self.class_counts)
        return dataset.describe(self.to_schema(), rows, counts, self.sizes("train"))


def for_members(
    sites: Collection[str], greeting: Callable[[str], Parcel]
) -> Callable[[str], Parcel]:
    """A site that comes after the run's sites were fixed is told so."""

    def greet(site: str) -> Parcel:
        if site in sites:
            return greeting(site)
        text = f"This run began without {site}, and its sites are fixed. Join the next one."
        log.warning("%s", text)
        return messages.Stop(text=text, is_bad_input=True).parcel()

    return greet


def reach(
    roster: Roster, config: Config, settings: SiteSettings, earlier: Schema | None
) -> Agreement:
    """`earlier` is the schema of a --warm_start."""
    terms = terms_of(config, settings.secure_aggregation)
    surveyed = _survey(roster, messages.AskSurvey(terms=terms), settings.min_sites)
    population = len(surveyed)
    request.check_numbers(dataset.with_cohort_size(config, population), settings, population)
    typing = surveys.typing_of(surveyed, config, earlier)
    if all(survey.absent_is_zero for survey in surveyed.values()):
        config = config.with_defaults(label=libsvm.LABEL)
    config = defaults.for_a_table(config) if typing.columns else config
    config = dataclasses.replace(config, task=typing.task)

    question = messages.AskProfile(terms=terms, typing=typing).parcel()
    roster.greet_with(
        for_members(surveyed, lambda site: question),
        lambda site, answer: isinstance(answer, Statistics) and profiles.fits(answer, typing),
    )
    answers = roster.gather(surveyed, population)
    by_site = {site: answer for site, answer in answers.items() if isinstance(answer, Statistics)}
    profile = profiles.merged(by_site, typing, next(iter(surveyed.values())))
    time_formats = surveys.time_formats(surveyed)
    step = profiles.common_step(by_site, times.are_dates(time_formats))
    schema = dataclasses.replace(
        _schema(profile, typing, step, config, earlier), time_formats=time_formats
    )
    if config.select_by:
        nothing = schema.task.empty_tally().metrics() | ({CUSTOM_LOSS: None} if config.loss else {})
        Selection.of(config.select_by).check(nothing)
    for site, warning in profiles.scale_warnings(by_site, typing, config.label or "y"):
        roster.warn(site, warning)
    _warn_of_rows_unseen(by_site, config)
    task = schema.task
    return Agreement(
        run_id=secrets.token_hex(8),
        secure_aggregation=settings.secure_aggregation,
        sites={
            site: Member(digest=s.digest, rows=s.rows, has_test_set=surveyed[site].has_test_set)
            for site, s in by_site.items()
        },
        typing=typing,
        encoding=json.loads(json.dumps(schema.to_dict())),
        class_counts=profiles.class_counts(profile.labels, task),
    )


def _survey(roster: Roster, question: messages.AskSurvey, fewest: int | None) -> dict[str, Survey]:
    def accepts(site: str, answer: Answer) -> bool:
        lacks_a_column = isinstance(answer, Refusal) and answer.code == "no_column"
        return lacks_a_column or (
            isinstance(answer, Survey) and bool(answer.columns or answer.shape)
        )

    parcel = question.parcel()
    roster.greet_with(lambda site: parcel, accepts)
    answers = roster.gather(None, fewest)
    lacking = {site: answer for site, answer in answers.items() if isinstance(answer, Refusal)}
    if any(not refusal.subject for refusal in lacking.values()):
        raise UserError("The sites have tables; set --label to the column to predict.")
    if lacking:
        told = " ".join(refusals.explain(site, refusal) for site, refusal in lacking.items())
        raise UserError(f"{told} Check the name here, and the header there.")
    return {site: answer for site, answer in answers.items() if isinstance(answer, Survey)}


def _schema(
    profile: Profile, typing: Typing, step: float, config: Config, earlier: Schema | None
) -> Schema:
    labels = profile.labels
    if typing.classes:
        labels = LabelProfile(collections.Counter(typing.classes), labels.moments)
    task = dataset.fit_task(labels, config, standardise=bool(typing.columns))
    if earlier:
        task = task.reading(earlier.columns[0].tokenizer) if isinstance(task, NextToken) else task
        schema = dataclasses.replace(earlier, task=_continued(earlier.task, task, config))
    else:
        schema = dataset.schema_of(profile, task, step, config)
    schema = dataset.with_weights_and_threshold(schema, profile, config)
    suspicions.warn_of_weak_columns(schema)
    reading = loading.remembered(config.select(Reading))
    return with_byte_scaling(
        dataclasses.replace(schema, reading=reading, label_format=None), config
    )


def _continued(earlier: Task, new: Task, config: Config) -> Task:
    if new.has_the_outputs_of(earlier):
        return earlier.with_positive_class(config.positive_class)
    dataset.warn_of_a_new_head(earlier, new)
    return new


def _warn_of_rows_unseen(by_site: Mapping[str, Statistics], config: Config) -> None:
    for site, statistics in by_site.items():
        if statistics.left_out:
            log.warning(
                "%s leaves out %d row(s), whose labels are too rare for any site to name.",
                site, statistics.left_out,
            )  # fmt: skip
    wanted: dict[Part, bool] = {
        "validation": config.validation_fraction > 0, "test": config.test_fraction != 0
    }  # fmt: skip
    for part in (part for part, is_wanted in wanted.items() if is_wanted):
        silent = [site for site, statistics in by_site.items() if not statistics.rows[part]]
        is_needed = config.early_stopping or thresholds.is_chosen_later(config.threshold)
        if part == "validation" and is_needed and len(silent) == len(by_site):
            raise UserError(
                f"--{'early_stopping' if config.early_stopping else 'threshold'} needs a "
                "validation, but no site has --min_count rows for it; "
                "raise --validation_fraction."
            )
        if silent:
            log.warning(
                "The %s goes without %s, whose rows for it are fewer than its --min_count.",
                part, ", ".join(silent),
            )  # fmt: skip
