"""Reads a run's data, types its columns and labels, and splits its rows. Nothing is encoded yet."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd

from fedtrain.config import Config
from fedtrain.data import codings, defaults, limits, loading, readers, repeats, splits
from fedtrain.data.examples import Examples, Table
from fedtrain.data.frequencies import Frequency
from fedtrain.data.labelling import Labelled, labelled
from fedtrain.data.reading import Reading
from fedtrain.data.schema import Schema
from fedtrain.data.tables import data_warnings
from fedtrain.errors import UserError, listing
from fedtrain.system import reuse
from fedtrain.tasks import TASKS, Task
from fedtrain.tasks.label_statistics import LabelStatistics

Part = Literal["train", "validation", "test"]
PARTS: tuple[Part, ...] = ("train", "validation", "test")


@dataclasses.dataclass(frozen=True)
class Rows:
    """Typed rows, and the part that each is in.

    Attributes:
      test_examples: `examples`, unless the test set came separately. `split.test` is of these.
      frequency: for a forecast, how often the rows come.
    """

    reading: Reading
    examples: Examples
    split: splits.Split
    test_examples: Examples
    frequency: Frequency | None

    def part(self, name: Part) -> tuple[Examples, np.ndarray]:
        """Returns the examples that hold a part, and its rows among them."""
        return self.test_examples if name == "test" else self.examples, getattr(self.split, name)

    def with_held_out(self, validation: Examples | None, test: Examples | None) -> Rows:
        """Adds the rows of --validation_data and --test_data.

        The former are appended to `examples`, so that the backends find them like any others.
        """
        examples, split = self.examples, self.split
        for flag, held_out in (("--validation_data", validation), ("--test_data", test)):
            _refuse_shared_subjects(examples, held_out, flag)
        if validation is not None:
            split = dataclasses.replace(split, validation=len(examples) + validation.rows)
            examples = examples.followed_by(validation)
        if test is not None:
            split = dataclasses.replace(split, test=test.rows)
        return Rows(
            self.reading, examples, split, examples if test is None else test, self.frequency
        )

    def tested_on_training_rows(self) -> Rows:
        split = dataclasses.replace(self.split, test=self.split.train)
        return dataclasses.replace(self, split=split, test_examples=self.examples)

    def parts_that_repeat_training(self, given_apart: Iterable[Part]) -> list[Part]:
        """Returns those of the parts whose rows are mostly training rows too."""
        if not (parts := list(given_apart)):
            return []
        trained = repeats.digests(*self.part("train"))
        return [p for p in parts if repeats.are_among(repeats.digests(*self.part(p)), trained)]

    def report_unseen_labels(self, task: Task, has_validation_file: bool) -> None:
        """Warns of held-out labels that the task cannot predict, or refuses them."""
        for part in PARTS[1 if has_validation_file else 2 :]:
            examples, rows = self.part(part)
            task.report_unseen(examples.labels.take(rows, axis=0), f"the {part} set")


def load(config: Config, earlier: Schema | None) -> tuple[Rows, Config]:
    """Reads, types and splits --data.

    Args:
      config: the run's options.
      earlier: the schema of a --warm_start, whose column types the data is given.

    Returns:
      The rows, and `config` with the defaults that follow from them, such as the task.
    """

    def reading_of(config: Config) -> Reading:
        reading = config.select(Reading)
        return loading.settings_for(earlier, reading) if earlier else reading

    config = defaults.before_reading(config, earlier)
    source = readers.read_training(
        config.data, config.test_data, reading_of(config.resolved()), config.validation_data
    )
    config = defaults.after_reading(config, source, earlier).resolved()
    reading = reading_of(config)
    if earlier:
        examples, task, frequency = _typed_as_before(source, earlier, reading)
    else:
        examples, task, frequency = _typed(source, reading)
        if TASKS[task].label_kind == "class" and config.task == "auto":
            data_warnings.refuse_similar_classes(examples.labels)
    if TASKS[task].label_kind == "class":
        codings.refuse_labels_in_two_codings(examples, reading)
    has_test_set = config.test_data is not None or examples.test is not None
    config = defaults.after_typing(config, examples, task, has_test_set)
    if TASKS[task].label_kind == "class" and config.split == "rows":
        # Where the label is unfit to train on, that is the cause to name, and not the split.
        labels = examples.labels
        labels = labels if examples.is_example is None else labels.take(examples.rows)
        fit_task(LabelStatistics.of(labels), config, standardise=False)
    reading = dataclasses.replace(reading, task=task)
    return Rows(reading, examples, split(examples, config), examples, frequency), config


def _typed(source: Examples | Table, reading: Reading) -> Labelled:
    # The seeds of a sweep's runs differ, but they bear only on how the synthetic set is drawn.
    settings = (value for name, value in vars(reading).items() if name != "synthetic")
    return reuse.once(
        "typed",
        (source, *settings),
        lambda: labelled(loading.for_training(source, reading), reading),
    )


def _typed_as_before(source: Examples | Table, earlier: Schema, reading: Reading) -> Labelled:
    """Types data for a warm start, with the earlier column types and this run's flags."""
    if reading.label != earlier.reading["label"]:
        earlier = dataclasses.replace(earlier, label_format=None)
    examples = loading.for_model(source, earlier, reading, labelled=True, trains=True)
    # The earlier run's task holds, unless --task or the labels themselves say otherwise.
    task = earlier.task
    is_as_wide = math.prod(np.shape(examples.labels)[1:] or [0]) == task.num_outputs
    if reading.task == "auto" and {"text": False, "marks": is_as_wide}.get(task.label_kind, True):
        found = labelled(examples, dataclasses.replace(reading, task=task.name), earlier.frequency)
        labels = found.examples.labels.take(found.examples.rows, axis=0)
        if task.can_predict(LabelStatistics.of(labels)):
            return found
    return labelled(examples, reading, earlier.frequency)


def fit_task(labels: LabelStatistics, config: Config, standardise: bool) -> Task:
    """Fits the run's task to its training labels. `standardise` scales numeric targets."""
    kind = TASKS[config.task]
    if kind.label_kind == "class":
        limits.CLASSES.check(len(labels.counts), "The label")
    for place in np.flatnonzero(np.ravel(labels.moments.total_weight) == 0)[
        : labels.moments.count > 0
    ]:
        name = repr(labels.names[place]) if labels.names else f"number {place + 1}"
        raise UserError(f"The label {name} has no value in any training row; leave it out.")
    return kind.fit(labels, standardise).with_positive_class(config.positive_class)


def for_testing(source: object, schema: Schema, reading: Reading) -> Rows:
    """Reads labelled data for a trained model. All its rows are in the training and test parts."""
    settings = loading.settings_for(schema, reading)
    typed = loading.for_model(source, schema, settings, labelled=True)
    examples = labelled(typed, settings, schema.frequency).examples
    schema.task.report_unseen(examples.labels.take(examples.rows, axis=0), "the data")
    split = splits.Split(examples.rows, np.zeros(0, np.int64), examples.rows)
    return Rows(settings, examples, split, examples, schema.frequency)


def named_clients(examples: Examples, config: Config) -> pd.Categorical | None:
    """Returns each row's client, if the data itself names clients."""
    if config.partition == "files":
        if examples.files is None:
            raise UserError("--partition=files needs several files; give --data a folder or glob.")
        return examples.files
    return examples.clients


def split(examples: Examples, config: Config) -> splits.Split:
    """Splits the examples into training, validation and test rows, as the flags say."""
    named, clients = named_clients(examples, config), examples.clients
    if config.split != "rows" or config.test_clients:
        clients = named
    if config.split == "clients" or config.test_clients:
        clients = examples.files if clients is None else clients
        if clients is None:
            flag = "--test_clients" if config.test_clients else "--split=clients"
            raise UserError(f"{flag} needs data that names clients; set --client_column.")
    has_classes = TASKS[config.task].label_kind == "class"
    classes = examples.labels.cat.codes.to_numpy() if has_classes else None
    settings = config.select(splits.SplitSettings)
    columns = (classes, clients, examples.times, examples.subjects)
    return reuse.once(
        "split",
        (examples, clients, settings),
        lambda: splits.split(settings, examples.rows, *columns),
    )


def _refuse_shared_subjects(examples: Examples, held_out: Examples | None, flag: str) -> None:
    if held_out is None or examples.subjects is None:
        return
    if held_out.subjects is None:
        raise UserError(f"{flag} lacks the column of --subject_column; add it there.")
    if shared := sorted({*examples.subjects} & {*held_out.subjects}):
        raise UserError(
            f"{flag} and --data both hold rows of {listing(shared, 3)} in --subject_column, which "
            "would flatter the results. Keep each subject's rows in one of them."
        )
