"""The federation of a simulation, or of a central backend: all rows are in this process."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from fedtrain.answers import AnswerType
from fedtrain.config import Config
from fedtrain.data import dataset, defaults, differences, loading, rows, splits
from fedtrain.data.examples import Examples, repeated
from fedtrain.data.labelling import labelled
from fedtrain.data.reading import Reading
from fedtrain.data.rows import PARTS, Part
from fedtrain.data.schema import Schema
from fedtrain.data.tables import data_warnings, sentences, texts
from fedtrain.federation import participants, preparation
from fedtrain.federation.base import (
    Collected,
    DataTypes,
    Federation,
    FileConventions,
    Question,
    Study,
)
from fedtrain.federation.client import Client
from fedtrain.federation.private.noisy_question import SimulatedAccounts, sizes_of
from fedtrain.federation.private.stored import StoredProfile, keyed_digest
from fedtrain.privacy.budget import Budget, BudgetSettings
from fedtrain.runs.directory import RunDirectory
from fedtrain.system import reuse
from fedtrain.system.secret_draws import SecretDraws
from fedtrain.tasks import TASKS
from fedtrain.tasks.label_statistics import LabelStatistics, are_numeric


class LocalFederation(Federation):
    """The total of some clients' answers is the answer of their pooled rows, so it asks just that.

    Nothing leaves this process, so no answer passes a gate, and nothing is rounded or withheld.

    Attributes:
      accounts: under privacy per row, the budgets of the clients, each of which adds its own noise.
    """

    has_rows = True
    _run: RunDirectory | None = None

    @classmethod
    def prepared(cls, config: Config) -> LocalFederation:
        federation = cls()
        preparation.prepare(federation, config)
        return federation

    def resume(self, config: Config, earlier: Schema | None, run: RunDirectory | None) -> bool:
        self._run = run
        return False

    def type_rows(
        self, config: Config, earlier: Schema | None
    ) -> tuple[DataTypes, FileConventions]:
        typed, config = rows.load(config, earlier)
        if not earlier:
            config = defaults.with_pinned_encoder(config)
        self.config, self._is_warm_start = config, earlier is not None
        self._pooled = Client(config)
        self._pooled.rows = typed
        examples, labels = typed.examples, typed.examples.labels
        kind, is_table = TASKS[config.task].label_kind, bool(examples.formats)
        trained = labels.take(typed.split.train, axis=0) if kind in ("class", "mask") else None
        types = DataTypes(
            dict(examples.formats),
            config.task,
            () if trained is None else tuple(LabelStatistics.of(trained).counts),
            labels.shape[1] if are_numeric(labels) else 0,
            examples.label_names,
            () if is_table else examples.features.shape[1:],
            "float32" if is_table else examples.features.dtype.name,
            earlier.identifiers if earlier else examples.identifiers,
            inputs=examples.inputs,
            mask_shape=labels.shape[1:] if kind == "mask" else (),
        )
        reading = loading.remembered(typed.reading)
        formats = dict(examples.time_formats)
        return types, FileConventions(reading, examples.label_format, formats, typed.frequency)

    def encode_rows(self, schema: Schema, labels: LabelStatistics) -> None:
        client, config = self._pooled, self.config
        if not self._is_warm_start:
            data_warnings.warn_of_doubtful_columns(client.rows.examples)
            texts.warn_of_cut_texts(client.rows.examples.features, schema)
        if not (self._is_warm_start or config.protects_rows):
            schema = differences.with_reference(schema, *client.rows.part("train"), config.private)
        loading.check_accepted_names(schema, client.rows.reading)
        client.rows = typed = self._with_held_out(client.rows, schema)
        sizes = {part: len(typed.part(part)[1]) for part in PARTS}
        if scores_training_rows := config.is_exact_fit and not sizes["test"]:
            client.rows = typed = typed.tested_on_training_rows()
        class_weights = schema.task.class_weights(
            config.class_weights, schema.task.weighted_counts(labels)
        )
        client.data, self.config = dataset.encoded(typed, schema, config, class_weights)
        self.schema = client.schema = schema
        client_sizes = None if client.data.clients is None else client.data.clients.sizes
        class_counts = schema.task.class_counts(labels).tolist()
        if config.protects_rows:
            stored = self._private_profile(class_counts).for_manifest()
            self.study = Study("", sizes, client_sizes, class_counts, class_weights, stored=stored)
            self._open_accounts(self.accounts.draws, PARTS)
            return
        apart: dict[Part, bool] = {
            "validation": config.validation_data is not None,
            "test": typed.test_examples is not typed.examples,
        }
        self.study = Study(
            self._fingerprint(),
            sizes,
            client_sizes,
            class_counts,
            class_weights,
            on_training_rows=typed.parts_that_repeat_training(p for p in apart if apart[p]),
            flow=participants.count(self),
            scores_training_rows=scores_training_rows,
        )

    def _private_profile(self, class_counts: list[int]) -> StoredProfile:
        digest = keyed_digest(self._fingerprint())
        if self._run and (earlier := StoredProfile.of(self._run)):
            earlier.check_same_rows(digest, self._run)
        return StoredProfile(self.schema, class_counts, digest)

    def training_sizes(self) -> dict[str, int]:
        return sizes_of(self._owners("train")).to_dict()

    def agree_on_budget(self, config: Config) -> None:
        self.config = self._pooled.config = config
        self._open_accounts(SecretDraws(config.noise_seed), ("train",))

    def _open_accounts(self, draws: SecretDraws, parts: Sequence[Part]) -> None:
        budget_for = functools.partial(Budget, self.config.select(BudgetSettings))
        owners = {part: self._owners(part) for part in parts}
        self.accounts = self._pooled.account = SimulatedAccounts(owners, budget_for, draws)

    def _owners(self, part: Part) -> pd.Categorical:
        """Returns the client of each row of a part. Rows that have none are one client's."""
        examples, rows = self._pooled.rows.part(part)
        if part != "train":
            owners = getattr(self.data, f"{part}_owners")
        elif self._has_dealt_clients:
            no_strata = np.zeros(len(examples), np.int8)
            clients, _ = dataset.dealt(examples, no_strata, rows, self.config)
            numbers = np.repeat(np.arange(len(clients)), clients.sizes)[np.argsort(clients.rows)]
            owners = pd.Categorical.from_codes(numbers, clients.names)
        else:
            owners = self._named_clients
        if owners is None or not len(owners.categories):
            return repeated([part if self._has_dealt_clients else "all"], [len(rows)])
        return owners

    def read_for_model(self, config: Config, schema: Schema) -> None:
        self.config, self.schema = config, schema
        self._pooled = client = Client(config)
        client.rows = rows.for_testing(config.data, schema, config.select(Reading))
        examples, test = client.rows.part("test")
        named = examples.files if config.partition == "files" else examples.clients
        owners = repeated(["all"], [len(test)]) if named is None else named[test]
        client.schema, client.data = schema, dataset.for_testing(client.rows, schema, owners)
        self.study = Study.of_a_test(len(test))

    def _with_held_out(self, typed: rows.Rows, schema: Schema) -> rows.Rows:
        config, settings = self.config, loading.settings_for(schema, typed.reading)

        def read(source: object) -> Examples | None:
            if source is None:
                return None
            return reuse.once(
                "held out",
                (source, typed.examples, settings, schema.columns, schema.task),
                lambda: labelled(
                    loading.for_model(source, schema, settings, True), settings, typed.frequency
                ),
            ).examples

        test = typed.examples.test if config.test_data is None else config.test_data
        whole = typed.with_held_out(read(config.validation_data), read(test))
        if not config.protects_rows:  # The noise hides the rarer classes of training too.
            whole.report_unseen_labels(schema.task, config.validation_data is not None)
        return whole

    def _fingerprint(self) -> str:
        examples, test = self._pooled.rows.examples, self._pooled.rows.test_examples
        fingerprint = reuse.once("fingerprint", (examples,), examples.fingerprint)
        if encoder := defaults.text_encoder_of(self.config):
            fingerprint += sentences.load(*encoder).digest
        return fingerprint if test is examples else fingerprint + test.fingerprint()

    def collect(
        self, question: Question[AnswerType], clients: Collection[int] | None = None
    ) -> Collected[AnswerType]:
        client = self._pooled if clients is None else self._only(list(clients))
        return Collected(question.answer(client))

    def _only(self, numbers: list[int]) -> Client:
        """Returns the pooled rows of some of the clients."""
        client = Client(self.config)
        if not self._has_dealt_clients:  # Such clients are only asked about their training rows.
            typed, wanted = self._pooled.rows, [self.client_names[number] for number in numbers]
            own = typed.split.train[self._named_clients.isin(wanted)]
            client.rows = dataclasses.replace(
                typed, split=dataclasses.replace(typed.split, train=own)
            )
            return client
        data = self.data
        assert data.clients is not None
        parts = {"train": np.sort(np.concatenate([data.clients[n] for n in numbers]))}
        owners = {}
        for part in ("validation", "test"):
            held_out, named = getattr(data, part), getattr(data, f"{part}_owners")
            is_theirs = np.isin(data.client_numbers(named, len(held_out)), numbers)
            parts[part] = held_out[is_theirs]
            owners[f"{part}_owners"] = None if named is None else named[is_theirs]
        client.rows = dataclasses.replace(self._pooled.rows, split=splits.Split(**parts))
        client.schema, client.data = self.schema, dataclasses.replace(data, **parts, **owners)  # type: ignore[arg-type]
        return client

    @property
    def client_names(self) -> Sequence[str]:
        if self._has_dealt_clients and self.data.clients is not None:
            return list(map(str, self.data.clients.names))
        return list(self._named_clients.categories)

    @property
    def _has_dealt_clients(self) -> bool:
        return self.config.federated and self.config.purpose == "train"

    @functools.cached_property
    def _named_clients(self) -> pd.Categorical:
        return self._pooled.named_clients("train")

    @property
    def pooled(self) -> Client:
        return self._pooled
