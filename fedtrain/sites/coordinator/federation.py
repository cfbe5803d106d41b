"""The `Federation` of `serve`, whose clients are real sites."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import datetime
import functools
import json
import logging
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from fedtrain.answers import AnswerType
from fedtrain.config import Config
from fedtrain.config.sites import SERVE_OPTIONS, SiteSettings
from fedtrain.data import defaults, frequencies, loading, windows
from fedtrain.data.frequencies import Frequency
from fedtrain.data.readers import libsvm
from fedtrain.data.reading import Reading
from fedtrain.data.rows import PARTS, Part
from fedtrain.data.schema import Schema
from fedtrain.data.tables import times
from fedtrain.errors import RunError, UserError, listing
from fedtrain.federation import column_types, comparison, levels, participants
from fedtrain.federation.base import (
    Begin,
    Collected,
    Conflict,
    DataTypes,
    End,
    Federation,
    FileConventions,
    Question,
)
from fedtrain.federation.part_sizes import OwnSizes, PartSizes
from fedtrain.federation.private import public
from fedtrain.runs import storage
from fedtrain.runs.directory import RunDirectory
from fedtrain.sites import wire
from fedtrain.sites.coordinator import refusals, request, totals
from fedtrain.sites.coordinator.agreement import Agreement, BegunStudy, Member
from fedtrain.sites.coordinator.connections import Connections, Received
from fedtrain.sites.flower.server import serving
from fedtrain.sites.invitations import Address, FederationFolder
from fedtrain.sites.messages import Ask, Encoding, Payload, Refusal, Reply, Setup, Stop
from fedtrain.sites.terms import terms_of
from fedtrain.system.signals import StopSignals
from fedtrain.tasks import small_counts
from fedtrain.tasks.label_statistics import LabelStatistics

log = logging.getLogger(__name__)


class SitesFederation(Federation):
    """Reaches real sites through Flower. It opens its port only once it has a question."""

    has_rows = False

    def __init__(self, settings: SiteSettings, has_successor: bool = False) -> None:
        """`has_successor` says that another run of a sweep follows, for which the sites stay."""
        self._has_successor = has_successor
        self._settings, self.is_masked = settings, settings.secure_aggregation
        self._folder = folder = FederationFolder(settings.federation)
        register = folder.register()
        self._address = (
            Address.parse(settings.listen, "--listen") if settings.listen else register.address
        )
        if not register.invited:
            raise UserError(
                f"No site of {folder.path} is invited; add some with `fedtrain invite`."
            )
        self._study_name = f"{datetime.date.today():%Y%m%d}-{secrets.token_hex(8)}"
        self._names: list[str] = []  # They are fixed once the first question has its answers.
        self._digests: dict[str, str] = {}
        self._parts: dict[str, Part] = {}  # This has the sites that are held out.
        self._are_types_final = True
        self._known_counts: dict[tuple[object, ...], list[np.ndarray]] = {}
        self._absent: list[str] = []
        self._awaits_greetings = self._has_budget = False
        self._begun: BegunStudy | None = None
        self._types: DataTypes | None = None
        self._agreement: Agreement | None = None
        self._exits = contextlib.ExitStack()

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        with StopSignals(), self._exits:
            yield

    @functools.cached_property
    def _connections(self) -> Connections:
        queue = self._exits.enter_context(serving(self._folder, self._address))
        log.info("Listening on %s.", self._address)
        connections = Connections(queue, self._folder, self._settings)
        self._exits.enter_context(connections.telling_of_errors())
        return connections

    @property
    def client_names(self) -> Sequence[str]:
        return self._names

    @property
    def training_clients(self) -> Sequence[str]:
        return [name for name in self._names if name not in self._parts]

    def resume(self, config: Config, earlier: Schema | None, run: RunDirectory | None) -> bool:
        self.config = request.with_defaults(config, earlier, run)
        if not (run and (agreement := Agreement.stored_in(run))):
            if run and config.purpose == "train":
                run.check_same_run({})  # A folder with other files is refused before anyone waits.
            if run and config.protects_rows:
                self._begun = BegunStudy(run, self.config)
                self._study_name = self._begun.name or self._study_name
            return False
        if agreement.secure_aggregation != self.is_masked:
            raise UserError(
                f"{run.path} holds a run {'without' if self.is_masked else 'with'} "
                "--secure_aggregation. Keep to that to resume, or choose a new --run_dir."
            )
        if self.config.task not in ("auto", agreement.typing.task):
            raise UserError(f"This run's task is {agreement.typing.task}; remove --task.")
        self._adopt(agreement)
        return True

    def type_rows(
        self, config: Config, earlier: Schema | None
    ) -> tuple[DataTypes, FileConventions]:
        invited = sorted(self._folder.register().invited.values())
        request.check_before_waiting(self.config, self._settings, invited)
        own_types = self._types_by_site()
        config, parts = self.config, request.parts_of(self.config, list(own_types))
        self._names, self._parts = list(parts), {s: p for s, p in parts.items() if p != "train"}
        self._check_numbers()
        self._types = types = column_types.agreed(own_types, config, earlier)
        if all(own.absent_is_zero for own in own_types.values()):
            config = config.with_defaults(label=libsvm.LABEL)
        config = defaults.for_a_table(config) if types.columns else config
        self.config = dataclasses.replace(config, task=types.task)
        if config.is_exact_fit:
            self._agree_on_levels(types)

        self._sizes = self._sizes_by_site()
        time_formats = next(iter(own_types.values())).time_formats
        request.check_parts(self.config, self._sizes)
        frequency = _common_frequency(self._sizes, times.are_dates(time_formats))
        classes = {site: own.classes for site, own in own_types.items()}
        warnings = [w for site, own in self._sizes.items() for w in own.warnings_of(site)]
        # A site that is held out must agree in its codes and units too.
        held_out, self._parts = self._parts, {}
        if not config.protects_rows:
            self.warnings = warnings + comparison.compare_sites(self, types, classes)
        self._parts = held_out
        for warning in self.warnings:
            # What a difference says of other sites is not for this one.
            self._connections.warn(
                warning.client, warning.text, warning.code != "accepted_difference"
            )
        reading = loading.remembered(self.config.select(Reading))
        return types, FileConventions(reading, None, time_formats, frequency)

    def _types_by_site(self) -> dict[str, column_types.OwnTypes]:
        if not self.config.protects_rows:
            return self._greet_and_wait(column_types.ColumnTypes(), self._settings.min_sites)
        found = self._greet_and_wait(public.AskKinds(), self._settings.min_sites)
        return {site: own.types for site, own in found.items()}

    def _sizes_by_site(self) -> dict[str, OwnSizes]:
        if not self.config.protects_rows:
            return self._greet_and_wait(PartSizes(), len(self._names))
        found = self._greet_and_wait(public.AskSizes(), len(self._names))
        return {site: own.sizes for site, own in found.items()}

    def training_sizes(self) -> dict[str, int]:
        if agreement := self._agreement:
            return {site: agreement.sites[site].rows["train"] for site in self.training_clients}
        return {site: self._sizes[site].rows["train"] or 0 for site in self.training_clients}

    def agree_on_budget(self, config: Config) -> None:
        self.config, self._has_budget = config, True
        self._greet_and_wait(Begin(), len(self._names))
        if self._begun:
            self._begun.write(self._study_name)

    def _check_numbers(self) -> None:
        sites = len(self.training_clients)
        request.check_numbers(self.config, self._settings, sites, len(self._names))

    def _agree_on_levels(self, types: DataTypes) -> None:
        """Has the sites leave out the rows of levels that none may name, until all are named."""
        names = tuple(name for name, known in types.columns.items() if known.kind == "category")
        self._are_types_final = False
        while names:
            answers = self._greet_and_wait(levels.NameLevels(names), len(self._names)).values()
            found = {n: tuple(sorted({v for own in answers for v in own.of(n)})) for n in names}
            if found == types.levels:
                break
            if unnamed := [name for name in names if not found[name]]:
                raise UserError(
                    f"No site has --min_count subjects with any one value of {listing(unnamed)}; "
                    "name that in --ignore_columns."
                )
            self._types = types = dataclasses.replace(types, levels=found)
        self._are_types_final = True

    def read_for_model(self, config: Config, schema: Schema) -> None:
        self.config, self.schema = config, schema
        request.check_before_waiting(
            config, self._settings, list(self._folder.register().invited.values())
        )
        self._names = list(self._greet_and_wait(Begin(), self._settings.min_sites))
        self._check_numbers()

    def encode_rows(self, schema: Schema, labels: LabelStatistics) -> None:
        assert self._types is not None
        class_counts, weighted = (
            schema.task.class_counts(labels),
            schema.task.weighted_counts(labels),
        )
        is_balanced = schema.mean_weight and self.config.class_weights == ("balanced",)
        members = {
            site: Member(
                digest=self._digests[site],
                rows={part: own.rows.get(part) or 0 for part in PARTS},
                has_test_set=own.has_test_set,
                mean_weight=own.mean_weights.get("train"),
                part=self._parts.get(site, "train"),
            )
            for site, own in ((name, self._sizes[name]) for name in self._names)
        }
        # With several labels, the rows that lack one are a count as well.
        rest = sum(member.rows["train"] for member in members.values()) - class_counts
        is_small = small_counts.are_small([class_counts, rest], self.min_count).any()
        agreement = Agreement(
            run_id=self._study_name,
            secure_aggregation=self.is_masked,
            sites=members,
            typing=self._types,
            encoding=json.loads(json.dumps(schema.to_dict())),
            class_counts=small_counts.shown(class_counts, self.min_count if is_small else 1),
            weighted_counts=[float(f"{w:.2g}") if is_small else w for w in weighted]
            if is_balanced
            else [],
            min_count=self.min_count,
            warnings=list(self.warnings),
            flow={} if self.config.protects_rows else participants.count(self),
        )
        self._adopt(agreement)

    def _adopt(self, agreement: Agreement) -> None:
        """Takes over what was agreed, and resolves the defaults that follow from it."""
        self._agreement, self._types, self._names = (
            agreement,
            agreement.typing,
            list(agreement.sites),
        )
        self._study_name, self.min_count = agreement.run_id, agreement.min_count
        self._digests = {site: member.digest for site, member in agreement.sites.items()}
        self._parts = {s: m.part for s, m in agreement.sites.items() if m.part != "train"}
        self.schema = Schema.from_dict(agreement.encoding)
        config = self.config.with_defaults(label=self.schema.reading["label"])
        config = defaults.for_a_table(config) if agreement.typing.columns else config
        have_tests = all(member.has_test_set for member in agreement.sites.values())
        config = defaults.with_task(config, agreement.typing.task, have_tests)
        self.config = config.with_defaults(clients_per_round=len(self.training_clients))
        self.study = agreement.study(self.config, self.schema)

    def begin(self, question: Question[AnswerType]) -> None:
        self._check_numbers()
        self._greet(question)
        self._awaits_greetings = True

    def _greet(self, question: Question[AnswerType]) -> None:
        """Has each present and later connection sent all that is agreed, with this question."""
        names, empty, digests = list(self._names), question.empty(self), self._digests
        (text, values), parts = wire.pack_question(question, []), self._parts
        has_budget = self._has_budget or self._agreement is not None
        sites = len(names) or len(self._connections.invited)
        terms = terms_of(self.config, self._settings, self._study_name, sites, self._has_successor)

        def greeting(site: str) -> Payload:
            if names and site not in names:
                late = f"This run began without {site}, and its sites are fixed. Join the next one."
                log.warning("%s", late)
                return Stop(text=late, is_bad_input=True).payload()
            setup = Setup(
                terms=terms,
                types=self._types,
                are_types_final=self._are_types_final,
                part=parts.get(site, "train"),
                has_budget=has_budget,
                digest=digests.get(site),
                encoding=self._encoding_for(site),
            )
            return Ask(question=text, setup=setup).payload(values)

        def accepts(site: str, received: Received) -> bool:
            message = received.message
            if isinstance(message, Refusal):  # The coordinator's own flags can mend these.
                is_early = not names and message.code in ("no_column", "unlike")
                is_needed = not self._agreement and bool(names or not self._settings.min_sites)
                return is_early or (message.code == "budget" and is_needed)
            if isinstance(message, Reply) and not message.min_count:
                return False  # A site that came too late has confirmed its `Stop`.
            totals.understood(empty, received)
            assert isinstance(message, Reply) and message.min_count
            self.min_count = max(self.min_count, message.min_count)
            if message.digest:
                digests.setdefault(site, message.digest)
            return True

        self._connections.greet_with(greeting, accepts)

    def _encoding_for(self, site: str) -> Encoding | None:
        if self.config.purpose == "evaluate":
            schema = dataclasses.replace(self.schema, reading={})
            stored = json.loads(json.dumps(schema.to_dict()))
            return Encoding(encoding=stored, class_weights=[], number=0, population=1)
        if not self._agreement:
            return None
        number = 0 if site in self._parts else self._names.index(site)
        return Encoding(
            encoding=self._agreement.encoding,
            class_weights=self.study.class_weights.tolist(),
            number=number,
            population=len(self.training_clients),
            scores_training_rows=self.study.scores_training_rows,
            mean_weights=self.study.mean_weights[number:][:1],
        )

    def _greet_and_wait(
        self, question: Question[AnswerType], min_sites: int | None
    ) -> dict[str, AnswerType]:
        self._greet(question)
        replies = self._connections.gather(self._names or None, min_sites)
        lacking = {s: r.message for s, r in replies.items() if isinstance(r.message, Refusal)}
        if any(r.code == "no_column" and not r.subject for r in lacking.values()):
            raise UserError("The sites have tables; set --label to the column to predict.")
        if lacking:
            told = " ".join(refusals.explain(site, refusal) for site, refusal in lacking.items())
            has_wrong_name = any(refusal.code == "no_column" for refusal in lacking.values())
            raise UserError(told + " Check the name here, and the header there." * has_wrong_name)
        return {site: totals.understood(question.empty(self), r) for site, r in replies.items()}

    def collect(
        self, question: Question[AnswerType], clients: Collection[int] | None = None
    ) -> Collected[AnswerType]:
        everyone = self.training_clients if question.part == "train" else self._names
        # Only the rounds of SGD and their results can go without a site, unless it is held out.
        is_needed = not self._agreement or not self.config.federated
        is_needed |= bool(self._parts) and question.part != "train"
        min_sites = len(everyone) if is_needed else self._settings.min_sites or len(everyone)
        if self._awaits_greetings:
            self._connections.gather(self._names, min_sites)
            self._awaits_greetings = False
        collector = totals.Collector(
            self._connections, self._names, question, question.empty(self), min_sites,
            self.min_count, self.is_masked, self._known_counts,
        )  # fmt: skip
        found = collector.collect(range(len(everyone)) if clients is None else clients)
        if question.kind == "tally" and found.counted and clients is None and not self._parts:
            self._warn_of_absent_sites(found.counted)
        return found

    def _warn_of_absent_sites(self, counted: Collection[int]) -> None:
        absent = [name for number, name in enumerate(self._names) if number not in counted]
        if absent and absent != self._absent:
            log.warning(
                "The results go without %s. To test a finished run again, delete summary.json and "
                "repeat the command.",
                ", ".join(absent),
            )
        self._absent = absent

    def ask_each(self, question: Question[AnswerType]) -> dict[str, AnswerType]:
        found = self.collect(question)
        if found.total is None:
            raise RunError(f"Too few sites were able {question.purpose}, for the reasons above.")
        return {self._names[site]: answer for site, answer in found.answers.items()}

    def _undelivered(self, run: RunDirectory) -> list[str]:
        lacking = set(self._names) & set(self._folder.register().invited.values())
        return sorted(lacking - set(_delivered(run)))

    def awaits_model(self, run: RunDirectory) -> bool:
        return bool(self._undelivered(run))

    def deliver(self, run: RunDirectory, question: Question[AnswerType]) -> None:
        """Hands the model over. A site ends once it has it, so each receipt is stored at once."""
        lacking, (text, values) = self._undelivered(run), wire.pack_question(question, [])
        there = self._connections.available(lacking, 0)
        payloads = dict.fromkeys(sorted(there), Ask(question=text).payload(values))
        for site, received in self._connections.ask(payloads, 0, question.purpose, 0):
            if isinstance(received.message, Reply):
                storage.write_json(run.delivered, {"sites": sorted([*_delivered(run), site])})
        if lacking := self._undelivered(run):
            log.warning(
                "The final model has not reached %s. Repeat the command when it has joined again.",
                ", ".join(lacking),
            )

    def end(self) -> None:
        payload = Ask(question=wire.pack_question(End(), [])[0]).payload()
        there = self._connections.available(self._names, 0)
        asked = self._connections.ask(dict.fromkeys(sorted(there), payload), 0, End.purpose, 0)
        collections.deque(asked, 0)

    def command_options(self, options: dict[str, object]) -> dict[str, object]:
        """Returns the options of the `serve` command that repeats the run. None is a secret."""
        own = {name: getattr(self._settings, name) for name in SERVE_OPTIONS}
        own["federation"] = str(self._folder.path.absolute())
        served = {name: value for name, value in options.items() if name in request.SERVED}
        return served | {name: value for name, value in own.items() if value is not None}


def _delivered(run: RunDirectory) -> list[str]:
    return storage.read_json(run.delivered).get("sites", []) if run.delivered.exists() else []


def _common_frequency(sizes: Mapping[str, OwnSizes], is_dated: bool) -> Frequency | None:
    """Returns how often a forecast's rows come. Their step must be alike at all sites."""
    each = {site: own.frequency for site, own in sizes.items() if own.frequency.step}
    if not (steps := {site: own.step for site, own in each.items()}):
        return None
    if max(steps.values()) > windows.LONGEST_PAUSE * min(steps.values()):
        found = {site: windows.format_step(step, is_dated) for site, step in steps.items()}
        Conflict.check("The time between two rows is", found)
    return frequencies.common(list(each.values()))
