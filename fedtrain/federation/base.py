"""What the Trainer knows of its clients, wherever they are: it asks, and gets the total."""

from __future__ import annotations

import abc
import collections
import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Generic, Literal, NamedTuple, Protocol

import numpy as np

from fedtrain.answers import AnswerType
from fedtrain.config import Config
from fedtrain.data.frequencies import Frequency
from fedtrain.data.named_inputs import NamedInput
from fedtrain.data.reading import ColumnFormat
from fedtrain.data.rows import Part
from fedtrain.data.schema import Schema
from fedtrain.errors import RunError, UserError
from fedtrain.tasks.label_statistics import LabelStatistics

if TYPE_CHECKING:
    from fedtrain.data.dataset import Dataset
    from fedtrain.federation.client import Client
    from fedtrain.runs.directory import RunDirectory


# Why a client has no answer. A site that was restarted has lost the keys of its masks.
Reason = Literal["diverged", "too_few_rows", "too_large", "restarted", "spent"]
SPENT = "would pass the site's privacy budget"  # This is the last of those as a fault.


class Party(Protocol):
    """What a client and a federation both know. The schema is there once it has been fitted."""

    config: Config
    schema: Schema


class Sendable:
    """A dataclass that a site can be sent. It finds the class by name, and imports nothing."""

    by_name: ClassVar[dict[str, type[Sendable]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Sendable.by_name[cls.__name__] = cls


class Question(Sendable, Generic[AnswerType], abc.ABC):
    """A frozen dataclass of plain values and arrays. `answers.py` says how its answer is declared.

    Attributes:
      kind: the kind of message that a site's audit log gives for the answer.
      purpose: what a client is asked to do, as in "Waiting for north to count its rows."
      round: the round of training that it is about, if any.
      counts_first: whether the total of the counts is asked for before the sums. Otherwise a site
        answers only if each of its own counts reaches its --min_count.
      unit: under masks, a site's float32 sums must be below 2^20 times this.
      needs_each_answer: whether the single answers are wanted beside the total, which masks forbid.
      counts_key: questions with one key have the same counts, so those are asked for only once.
      part: the rows that it is about. A site that is held out is asked nothing about training.
      ends_study: whether a site has nothing more to do once it has answered.
    """

    kind: ClassVar[str] = "profile"
    counts_first: ClassVar[bool] = True
    ends_study: ClassVar[bool] = False
    part: Part = "train"

    @property
    def purpose(self) -> str:
        return f"to answer {type(self).__name__}"

    @property
    def round(self) -> int | None:
        return None

    @property
    def unit(self) -> float:
        return 1.0

    @property
    def needs_each_answer(self) -> bool:
        return False

    @property
    def counts_key(self) -> str | None:
        return None

    @abc.abstractmethod
    def answer(self, client: Client) -> AnswerType: ...

    @abc.abstractmethod
    def empty(self, party: Party) -> AnswerType:
        """Returns the answer for no rows. Every answer's sums have the shapes of this one's."""

    def fault(self, answer: AnswerType, client: int) -> str:
        """Says what is wrong with an answer that has come without masks, if anything is."""
        return ""


@dataclasses.dataclass(frozen=True)
class Done:
    """The answer to a question that only asks for something to be done."""


class Instruction(Question[Done]):
    kind = "done"

    def empty(self, party: Party) -> Done:
        return Done()

    def answer(self, client: Client) -> Done:
        return Done()


@dataclasses.dataclass(frozen=True)
class Begin(Instruction):
    purpose = "to prepare its rows"


@dataclasses.dataclass(frozen=True)
class End(Instruction):
    """Ends a study that hands no model over."""

    purpose = "to end the study"
    ends_study = True


class NoAnswer(Exception):
    """A client has no usable answer this time, but stays in the run."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


class Refused(UserError):
    """A site gives up. The message stays there, and only the code and the subject are sent.

    Attributes:
      subject: an option, or a column whose name the coordinator knows already.
    """

    def __init__(self, message: str, code: str, subject: str = "") -> None:
        super().__init__(message)
        self.code, self.subject = code, subject


class Conflict(UserError):
    """The sites' data does not fit together. The message is for the coordinator alone.

    Attributes:
      told: what each of the sites that must act is told. It says nothing of the others' data.
    """

    def __init__(self, message: str, told: Mapping[str, str]) -> None:
        super().__init__(message)
        self.told = told

    @classmethod
    def check(cls, subject: str, found: Mapping[str, str], remedy: str = "make them alike") -> None:
        """Raises one, unless all sites in `found` complete the sentence of `subject` alike."""
        if len(set(found.values())) > 1:
            told = {
                site: f"{subject} {found[site]} here, unlike at other sites; {remedy}."
                for site in cls.odd_ones(found)
            }
            raise cls(f"{subject} {cls.in_words(found)}; {remedy}.", told)

    @staticmethod
    def in_words(found: Mapping[str, str]) -> str:
        return " but ".join(
            f"{what} at {', '.join(site for site in found if found[site] == what)}"
            for what in dict.fromkeys(found.values())
        )

    @staticmethod
    def odd_ones(found: Mapping[str, str]) -> list[str]:
        """Returns the sites that differ from the commonest finding, or all if there is a tie."""
        (usual, most), (_, second) = collections.Counter(found.values()).most_common(2)
        return [site for site in found if found[site] != usual or most == second]


class Collected(NamedTuple, Generic[AnswerType]):
    """What a question has brought. The clients go by their numbers.

    Attributes:
      total: None if too few answers were usable.
      counted: the clients that are in the total.
      answers: their own answers, if those have no sums or the question `needs_each_answer`.
      faults: why each of the unusable answers was left out.
    """

    total: AnswerType | None
    counted: Collection[int] = ()
    answers: Mapping[int, AnswerType] = {}
    faults: Mapping[int, str] = {}
    bytes_down: int = 0
    bytes_up: int = 0


@dataclasses.dataclass(frozen=True)
class DataTypes:
    """How all clients type their rows. A table has `columns`, and arrays have a `shape`.

    Attributes:
      classes: the labels as they are written, if they are classes.
      label_width: how many numbers a label has, if it is numeric.
      label_names: the label columns, where there are several.
      identifiers: the columns that are left out, because they only name the rows.
      levels: where a row of any other is left out, the values of each category. "" is missing.
      inputs: the named inputs that lie end to end in `shape`.
      mask_shape: the shape of a label, if that is a mask.
    """

    columns: dict[str, ColumnFormat]
    task: str
    classes: tuple[str, ...] = ()
    label_width: int = 0
    label_names: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    identifiers: tuple[str, ...] = ()
    levels: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    inputs: tuple[NamedInput, ...] = ()
    mask_shape: tuple[int, ...] = ()


class FileConventions(NamedTuple):
    """What a schema keeps of how the clients' files were read, under the same names.

    Attributes:
      frequency: for a forecast, how often the rows come.
    """

    reading: dict[str, object]
    label_format: ColumnFormat | None
    time_formats: dict[str, ColumnFormat]
    frequency: Frequency | None


@dataclasses.dataclass(frozen=True)
class ClientWarning:
    """Something doubtful about one site's data, which the summary and the report repeat."""

    client: str
    code: str
    column: str
    text: str


@dataclasses.dataclass(frozen=True)
class Study:
    """What is fixed about a run's data before training begins.

    Attributes:
      fingerprint: a digest that changes with the data.
      rows: the size of each part.
      client_sizes: each client's training rows, or None under a central backend.
      class_counts: the training rows of each class, or None where they are too few to be shown.
      site_rows: the size of each part at each real site.
      stored: what run.json must hold so that the run can resume without asking again.
      mean_weights: as in `Dataset`, for real sites.
      on_training_rows: the held-out parts that mostly repeat training rows, at some client.
      flow: the rows that were read and left out, as `participants.count` gives them.
      scores_training_rows: whether no test was asked for, so that the training rows stand in.
    """

    fingerprint: str
    rows: Mapping[Part, int]
    client_sizes: np.ndarray | None
    class_counts: Sequence[int | None]
    class_weights: np.ndarray
    warnings: Sequence[ClientWarning] = ()
    site_rows: Mapping[str, Mapping[Part, int]] = dataclasses.field(default_factory=dict)
    stored: Mapping[str, object] = dataclasses.field(default_factory=dict)
    mean_weights: tuple[float, ...] = ()
    on_training_rows: Sequence[Part] = ()
    flow: Mapping[str, object] = dataclasses.field(default_factory=dict)
    scores_training_rows: bool = False

    @classmethod
    def of_a_test(cls, rows: int) -> Study:
        return cls("", {"train": 0, "validation": 0, "test": rows}, None, (), np.zeros(0))

    def scored_rows(self, part: Part) -> int:
        return self.rows["train" if part == "test" and self.scores_training_rows else part]


class Federation(abc.ABC):
    """The clients of one run. `preparation.prepare` gives it its config, schema and study.

    Attributes:
      min_count: no count of fewer subjects than this may be stored or shown.
      is_masked: whether sums reach this process only as totals, under masks.
      has_rows: whether the rows are in this process. Only then may `pooled` be used.
      warnings: what is doubtful about the sites' data, once they have typed their rows.
    """

    has_rows: ClassVar[bool]
    min_count: int = 1
    is_masked = False
    config: Config
    schema: Schema
    study: Study
    warnings: Sequence[ClientWarning] = ()

    def resume(self, config: Config, earlier: Schema | None, run: RunDirectory | None) -> bool:
        """Takes over the preparation that the run has stored. Returns whether there is one."""
        return False

    @abc.abstractmethod
    def type_rows(
        self, config: Config, earlier: Schema | None
    ) -> tuple[DataTypes, FileConventions]:
        """Lets the clients read, type and split their rows, and sets `config`.

        Args:
          config: the run's options.
          earlier: the schema of a --warm_start, whose column types stay.
        """

    @abc.abstractmethod
    def encode_rows(self, schema: Schema, labels: LabelStatistics) -> None:
        """Gives the clients the schema, sets `schema` and `study`, and completes `config`."""

    @abc.abstractmethod
    def training_sizes(self) -> Mapping[str, int]:
        """Returns the training rows of each client that has any, once the rows are typed."""

    @abc.abstractmethod
    def agree_on_budget(self, config: Config) -> None:
        """Sets a `config` from which each client can size its noise, and has all accept it."""

    @abc.abstractmethod
    def read_for_model(self, config: Config, schema: Schema) -> None:
        """Lets the clients read all their rows as the test of a trained model."""

    @abc.abstractmethod
    def collect(
        self, question: Question[AnswerType], clients: Collection[int] | None = None
    ) -> Collected[AnswerType]:
        """Asks the clients with these numbers, or all of them."""

    def ask(
        self, question: Question[AnswerType], clients: Collection[int] | None = None
    ) -> AnswerType:
        """Returns the total of the answers of the clients with these numbers, or of all."""
        total = self.collect(question, clients).total
        if total is None:
            raise RunError(f"Too few sites were able {question.purpose}, for the reasons above.")
        return total

    def ask_each(self, question: Question[AnswerType]) -> dict[str, AnswerType]:
        """Returns each client's own answer, by its name. This is for answers without sums."""
        names = self.client_names
        return {names[n]: self.ask(question, [n]) for n in range(len(names))}

    @property
    @abc.abstractmethod
    def client_names(self) -> Sequence[str]:
        """The clients in the order of their numbers."""

    @property
    def training_clients(self) -> Sequence[str]:
        """Those of them that are not held out as a whole."""
        return self.client_names

    @property
    def pooled(self) -> Client:
        """One client with all the rows, which a simulation's engines and central backends need."""
        raise UserError("The rows stay at their sites, and this needs them in one place.")

    @property
    def data(self) -> Dataset:
        return self.pooled.data

    def begin(self, question: Question[AnswerType]) -> None:
        """Has every client answer this before any later question, also after it was restarted."""
        self.ask(question)

    def connected(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context within which the clients can be reached."""
        return contextlib.nullcontext()

    def awaits_model(self, run: RunDirectory) -> bool:
        """Whether some client of a finished run has yet to get the final model."""
        return False

    def deliver(self, run: RunDirectory, question: Question[AnswerType]) -> None:  # noqa: B027
        """Asks those clients a last question, which hands the model over."""

    def end(self) -> None:  # noqa: B027
        """Tells the clients that a study without a model is over."""

    def command_options(self, options: dict[str, object]) -> dict[str, object]:
        """Takes a run's options, and returns those of the command that repeats it."""
        return options
