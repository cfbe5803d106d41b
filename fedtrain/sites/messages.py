"""The messages between a coordinator and its sites. `wire.py` packs questions and sums into them.

A message is JSON that is checked against these classes, beside raw numbers. Nothing is unpickled
or run.
"""

from __future__ import annotations

import dataclasses
from typing import Annotated, Literal

import pydantic
from pydantic import Field, FiniteFloat, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from fedtrain.config import Purpose
from fedtrain.data.rows import Part
from fedtrain.federation.base import DataTypes, Reason

FEWEST_IN_A_SUM = 3  # Of a sum of two, each site could take away its own part.

# This is one site's part in one stage of secure aggregation.
Masking = dict[str, int | float | str | bytes | list[int] | list[bytes]]


@dataclasses.dataclass(frozen=True)
class Payload:
    """A message as it travels. The `values` may be large, and go in pieces."""

    text: str
    values: bytes = b""
    masking: Masking = dataclasses.field(default_factory=dict)

    @property
    def size(self) -> int:
        lists = (value if isinstance(value, list) else [value] for value in self.masking.values())
        masking = sum(len(x) if isinstance(x, bytes | str) else 8 for each in lists for x in each)
        return len(self.text.encode()) + len(self.values) + masking


class Checked(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)


class Message(Checked):
    def payload(self, values: bytes = b"", masking: Masking | None = None) -> Payload:
        return Payload(self.model_dump_json(), values, masking or {})


# The coordinator sends these.


class Terms(Checked):
    """The study that a site is asked to take part in.

    Attributes:
      study: its name in the sites' folders and audit logs.
      digests: the digest of the code that each option names. The code itself is never sent.
      sites: how many sites it has.
      min_sites: the fewest of them in a total.
      purpose, group_by: as in `Config`.
      accepted: for an evaluation, the coordinator's --accept_differences.
      has_successor: whether another run of the same sweep follows, for which a site stays.
      has_begun: whether it is being resumed; see `system.refusals`.
      conventions: as in `Schema`.
    """

    version: str
    study: Annotated[str, Field(pattern="^[0-9a-f-]{16,32}$")]
    options: dict[str, JsonValue]
    digests: dict[str, str]
    secure_aggregation: bool
    sites: PositiveInt
    min_sites: PositiveInt
    purpose: Purpose = "train"
    group_by: str | None = None
    accepted: tuple[str, ...] = ()
    has_successor: bool = False
    has_begun: bool = False
    conventions: str = ""


class Encoding(Checked):
    """How the rows are encoded, and a site's `number` among the `population` that trains.

    Attributes:
      scores_training_rows: as in `Study`.
    """

    encoding: dict[str, JsonValue]
    class_weights: list[FiniteFloat]
    number: NonNegativeInt
    population: PositiveInt
    scores_training_rows: bool = False
    mean_weights: tuple[PositiveFloat, ...] = ()  # If the rows have weights, this has the site's.


class Setup(Checked):
    """All that has been agreed so far. Each new connection of a site is sent it.

    Attributes:
      digest: what the site gave for its rows when it first typed them, if it has.
      are_types_final: false while the levels are being agreed on. The site then gives no digest,
        since two that differ would show that it has rows of a rare level.
      part: the part that all the site's rows are in, if it is held out as a whole.
      has_budget: under privacy per row, whether the terms have all that sizes the noise.
    """

    terms: Terms
    types: DataTypes | None = None
    are_types_final: bool = True
    part: Part = "train"
    has_budget: bool = False
    digest: str | None = None
    encoding: Encoding | None = None


class Ask(Message):
    """A question for a site. The payload's values hold the question's arrays.

    Attributes:
      question: the JSON of `wire.pack_question`.
      counts_only: whether this is the first of the two steps of a question with sums.
    """

    kind: Literal["ask"] = "ask"
    question: str
    counts_only: bool = False
    setup: Setup | None = None


class Mask(Message):
    """A stage of secure aggregation in which only keys and their shares travel."""

    kind: Literal["mask"] = "mask"
    question: str
    round: int | None


class Notice(Message):
    kind: Literal["notice"] = "notice"
    text: str
    is_warning: bool = False


class Stop(Message):
    kind: Literal["stop"] = "stop"
    text: str
    is_bad_input: bool


# A site sends these.


class Reply(Message):
    """A site's answer. The payload's values hold its sums, masked or not.

    Attributes:
      content: the answer's other fields, as the gate has let them pass.
      digest: in reply to a `Setup` with types, that of the site's rows under its secret key.
    """

    kind: Literal["reply"] = "reply"
    content: dict[str, JsonValue] = {}
    min_count: PositiveInt | None = None
    digest: str | None = None


class NoReply(Message):
    kind: Literal["no_reply"] = "no_reply"
    reason: Reason


class Refusal(Message):
    """The site gives up. It sends only a code, because the text of an error can quote a row.

    Attributes:
      subject: an option, or a column whose name the coordinator knows already.
    """

    kind: Literal["refusal"] = "refusal"
    code: str
    subject: str = ""


FromCoordinator = Ask | Mask | Notice | Stop
FromSite = Reply | NoReply | Refusal
FROM_COORDINATOR: pydantic.TypeAdapter[FromCoordinator] = pydantic.TypeAdapter(
    Annotated[FromCoordinator, Field(discriminator="kind")]
)
FROM_SITE: pydantic.TypeAdapter[FromSite] = pydantic.TypeAdapter(
    Annotated[FromSite, Field(discriminator="kind")]
)
