"""All that a coordinator can ask of a site, and all that a site can answer.

A message is JSON that is checked against these classes. Weights and updates travel beside it as
raw numbers, whose shapes each side works out for itself. Nothing is unpickled or run.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal, Self

import numpy as np
import pydantic
from pydantic import Field, FiniteFloat, JsonValue, NonNegativeInt, PositiveInt

from fedtrain.data.reading import ColumnFormat
from fedtrain.data.tables.formats import CellProfile
from fedtrain.tasks.moments import Moments

FEWEST_IN_A_SUM = 3  # Of a sum of two, each site could take away its own update.

# One site's part in one stage of secure aggregation.
Masking = dict[
    str,
    bool
    | int
    | float
    | str
    | bytes
    | list[bool]
    | list[int]
    | list[float]
    | list[str]
    | list[bytes],
]
Part = Literal["train", "validation", "test"]
TaskName = Literal["classification", "regression", "multilabel", "next_token"]
Thresholds = tuple[Annotated[float, Field(gt=0, lt=1)], ...]


@dataclasses.dataclass(frozen=True)
class Parcel:
    """A message as it travels."""

    text: str
    values: bytes = b""
    masking: Masking = dataclasses.field(default_factory=dict)

    @property
    def size(self) -> int:
        lists = (value if isinstance(value, list) else [value] for value in self.masking.values())
        masking = sum(len(x) if isinstance(x, bytes | str) else 8 for each in lists for x in each)
        return len(self.text.encode()) + len(self.values) + masking


class Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, ser_json_inf_nan="strings")


class Message(Model):
    def parcel(self, values: bytes = b"", masking: Masking | None = None) -> Parcel:
        return Parcel(self.model_dump_json(), values, masking or {})


# What the coordinator sends.


class Terms(Model):
    """The run that a site is asked to take part in.

    Attributes:
      digests: the digest of the code that each option names. The code itself is never sent.
    """

    version: str
    options: dict[str, JsonValue]
    digests: dict[str, str]
    secure_aggregation: bool


class Typing(Model):
    """How all sites type their columns and labels. Arrays have no columns."""

    columns: dict[str, ColumnFormat]
    task: TaskName
    classes: tuple[str, ...]


class AskSurvey(Message):
    kind: Literal["ask_survey"] = "ask_survey"
    terms: Terms


class AskProfile(Message):
    kind: Literal["ask_profile"] = "ask_profile"
    terms: Terms
    typing: Typing


class Setup(Message):
    """Greets each connection of a site that is in the run. Its values are the first weights.

    Attributes:
      digest: the digest of the rows that the site had when the run began.
      encoding: the `Schema`.
      probe: what a user's model gives for made-up weights, which the site's copy must give too.
      is_of_earlier_release: whether an earlier release began the run; see `system.refusals`.
    """

    kind: Literal["setup"] = "setup"
    terms: Terms
    typing: Typing
    run_id: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
    digest: str
    encoding: dict[str, JsonValue]
    class_weights: list[FiniteFloat]
    probe: list[float] | None
    number: NonNegativeInt
    population: PositiveInt
    is_of_earlier_release: bool = False


class Train(Message):
    """Its values are the global weights, and then what the algorithm shares.

    Attributes:
      counted: the last round in which this site's report counted, whose state it goes on from.
      keep: the rounds whose states a checkpoint of the coordinator may still ask for.
      unit: under secure aggregation, what the site divides its report by.
    """

    kind: Literal["train"] = "train"
    round: PositiveInt
    learning_rate: float
    mu: float
    straggles: bool
    counted: NonNegativeInt
    keep: list[int]
    unit: float = 1.0


class Mask(Message):
    """A stage of secure aggregation in which only keys and their shares travel."""

    kind: Literal["mask"] = "mask"
    round: PositiveInt


class Evaluate(Message):
    """Its values are the global weights. A bin of scores is 2 ** -fineness wide.

    Attributes:
      thresholds: those that were chosen on the validation rows, once there are any.
    """

    kind: Literal["evaluate"] = "evaluate"
    round: NonNegativeInt
    part: Part
    counted: NonNegativeInt
    fineness: Annotated[int, Field(ge=0, le=16)]
    thresholds: Thresholds = ()


class End(Message):
    """Its values are the final weights."""

    kind: Literal["end"] = "end"
    counted: NonNegativeInt
    private: bool
    thresholds: Thresholds = ()


class Notice(Message):
    kind: Literal["notice"] = "notice"
    text: str
    is_warning: bool = False


class Stop(Message):
    kind: Literal["stop"] = "stop"
    text: str
    is_bad_input: bool


# What a site sends.


class LabelSurvey(Model):
    """What decides the task and its classes.

    Attributes:
      task: regression if this site's labels alone rule classes out.
      counts: the rows of each label that enough rows hold.
      names: the label columns, where --label names several.
    """

    task: TaskName
    names: tuple[str, ...] = ()
    are_numbers: bool
    counts: dict[str, PositiveInt] = {}
    unnamed_rows: NonNegativeInt = 0
    unnamed_labels: NonNegativeInt = 0


class Survey(Message):
    """What a site's columns look like, or the shape of its arrays.

    Attributes:
      ignored: which of the coordinator's --ignore_columns the site has.
      time_kinds: what each of the time columns holds.
    """

    kind: Literal["survey"] = "survey"
    columns: dict[str, CellProfile] = {}
    ignored: list[str] = []
    absent_is_zero: bool = False
    shape: tuple[PositiveInt, ...] = ()
    dtype: Literal["float32", "uint8"] = "float32"
    label: LabelSurvey
    has_test_set: bool
    time_kinds: dict[str, str] = {}


class Spread(Model):
    """`Moments` of one or several columns."""

    count: NonNegativeInt = 0
    mean: list[FiniteFloat] = [0.0]
    squared_deviations: list[Annotated[FiniteFloat, Field(ge=0)]] = [0.0]

    @classmethod
    def of(cls, moments: Moments) -> Spread:
        mean, squares = (np.ravel(v).tolist() for v in (moments.mean, moments.squared_deviations))
        return cls(count=moments.count, mean=mean, squared_deviations=squares)

    def moments(self, shape: tuple[int, ...] = ()) -> Moments:
        mean, squares = (np.reshape(v, shape) for v in (self.mean, self.squared_deviations))
        return Moments(self.count, mean, squares)


class ColumnStatistics(Model):
    """A `ColumnProfile` without its maximum and its rare values.

    Attributes:
      has_many: whether there are too many categories to list, so that they are hashed.
    """

    missing: NonNegativeInt
    spread: Spread = Spread()
    counts: dict[str, PositiveInt] = {}
    has_many: bool = False
    characters: NonNegativeInt = 0
    unspaced: NonNegativeInt = 0


class Statistics(Message):
    """The profile of a site's training rows.

    Attributes:
      rows: the size of each part. One that is too small to be reported on counts as empty.
      left_out: the rows whose label no site has named.
      changes: for a forecast, the changes from the last known label to the label.
      step: for a forecast, the usual time from one row to the next.
    """

    kind: Literal["profile"] = "profile"
    digest: str
    rows: dict[Part, Annotated[int, Field(ge=0, lt=2**31)]]
    left_out: NonNegativeInt
    columns: dict[str, ColumnStatistics]
    classes: dict[str, PositiveInt]
    targets: Spread
    weights: Spread = Spread()
    changes: Spread = Spread()
    step: Annotated[FiniteFloat, Field(ge=0)] = 0.0


class Report(Message):
    """Its values, masked or not, are the update and the extra, each times the weight.

    Attributes:
      loss: the sum of the losses of the `examples` of all the steps.
      weight: under secure aggregation this is 0, and the weight is masked too.
      guard_factor: the stability guard's mean factor over the steps, to two digits.
    """

    kind: Literal["report"] = "report"
    status: Literal["trained", "diverged", "too_few_rows", "too_large", "restarted"]
    loss: float = 0.0
    examples: float = 0.0
    weight: float = 0.0
    guard_factor: float = pydantic.Field(1.0, ge=0, le=1)


class Sums(Model):
    """`Tally.as_arrays`, flattened."""

    counts: dict[str, list[int]] = {}
    sums: dict[str, list[float]] = {}

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        flat = {name: array.ravel().tolist() for name, array in arrays.items()}
        sums = {name: flat.pop(name) for name, a in arrays.items() if a.dtype.kind == "f"}
        return cls(counts=flat, sums=sums)

    def arrays(self) -> dict[str, np.ndarray]:
        counts = {name: np.array(cells, np.int64) for name, cells in self.counts.items()}
        return counts | {name: np.array(cells, float) for name, cells in self.sums.items()}


class Results(Message, Sums):
    """A model's results on one part of a site's rows.

    Attributes:
      objective: the mean of the loss that is trained on.
      metrics: what the function of --metrics gave.
      finetuned: the task's headline metric after --finetune_epochs.
      local: that of the site's own baseline.
      last_value: for a forecast, the tally of repeating the last known label.
      inflation: how many of a forecast's rows are worth one independent row.
    """

    kind: Literal["tally"] = "tally"
    objective: FiniteFloat | None = None
    metrics: dict[str, FiniteFloat | None] = {}
    finetuned: FiniteFloat | None = None
    local: FiniteFloat | None = None
    last_value: Sums | None = None
    inflation: Annotated[FiniteFloat, Field(ge=1)] = 1.0


class Done(Message):
    kind: Literal["done"] = "done"


RefusalCode = Literal[
    "version", "option", "code", "masking", "data", "no_column", "other_data", "few_rows",
    "no_state", "model", "failed",
]  # fmt: skip


class Refusal(Message):
    """The site gives up. It sends only a code, because the text of an error can quote a row.

    Attributes:
      subject: an option or a column that the coordinator itself has named.
    """

    kind: Literal["refusal"] = "refusal"
    code: RefusalCode
    subject: str = ""


Question = AskSurvey | AskProfile | Setup | Train | Mask | Evaluate | End | Notice | Stop
Answer = Survey | Statistics | Report | Results | Done | Refusal
QUESTIONS: pydantic.TypeAdapter[Question] = pydantic.TypeAdapter(
    Annotated[Question, Field(discriminator="kind")]
)
ANSWERS: pydantic.TypeAdapter[Answer] = pydantic.TypeAdapter(
    Annotated[Answer, Field(discriminator="kind")]
)


def pack(arrays: Iterable[np.ndarray]) -> bytes:
    return b"".join(np.ascontiguousarray(array).reshape(-1).data for array in arrays)


def unpack(values: bytes, like: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Arrays of the shapes and types of `like`. Raises a ValueError if the size is another."""
    starts = np.cumsum([0, *(array.nbytes for array in like)]).tolist()
    if len(values) != starts[-1]:
        raise ValueError(f"{len(values):,} bytes came in place of {starts[-1]:,}")
    return tuple(
        np.frombuffer(values, array.dtype, array.size, start).reshape(array.shape)
        for array, start in zip(like, starts)
    )
