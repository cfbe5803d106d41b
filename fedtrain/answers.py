"""How an answer declares what its fields are.

An answer is a frozen dataclass, each of whose fields is annotated with one of the rules below:

    @dataclasses.dataclass(frozen=True)
    class Doses:
        patients: Annotated[np.ndarray, Counts()]
        milligrams: Annotated[np.ndarray, Sums(over="patients")]

A real site's gate decides from these rules alone what may leave, and refuses an answer with a field
that has none. In all of them, k is the site's --min_count, and a subject is a row unless
--subject_column says otherwise.
"""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol, Self, TypeVar, runtime_checkable

import numpy as np

Path = tuple[str, ...]  # These are the names that lead to a field, through nested answers.
AnswerType = TypeVar("AnswerType")


@dataclasses.dataclass(frozen=True)
class Counts:
    """An integer array with the number of subjects in each of some groups. It is masked.

    Attributes:
      at_least: a field that `Stays`, with what the counts must reach for any sum to leave. Under
        masks that holds for their total, and otherwise for the site's own.
    """

    at_least: str | None = None


@dataclasses.dataclass(frozen=True)
class Sums:
    """Sums over groups of rows. They are masked, and are zero for a group whose total is below k.

    The value is an array, a `Summable`, or a tuple of those. Its first axes are those of the
    groups. Integers and float64 are added exactly, and float32 to steps of 2^-31 of the question's
    `unit`.

    Attributes:
      over: the field with the groups' `Counts`. Inside a `Part` it defaults to that of the part.
    """

    over: str | None = None


@dataclasses.dataclass(frozen=True)
class Part:
    """Another answer inside this one, or None. `over` is as for `Sums`."""

    over: str | None = None


@dataclasses.dataclass(frozen=True)
class Values:
    """For each column, how many subjects hold each value. Only the values of k subjects leave.

    Attributes:
      most: a column with more values than this is named only if --share_values lists it.
    """

    most: int | None = None


@dataclasses.dataclass(frozen=True)
class Figures:
    """A site's own numbers, by name. Counts leave as multiples of k, and the others to two digits.

    Attributes:
      over: the field that has, under the same names, how many subjects each figure rests on. A
        figure of fewer than k leaves as None.
      is_exact: whether they leave unrounded, as only the numbers of rows in the parts do.
    """

    over: str
    is_exact: bool = False


@dataclasses.dataclass(frozen=True)
class Form:
    """What the data looks like, such as the names and kinds of its columns. It leaves as it is."""


@dataclasses.dataclass(frozen=True)
class Stays:
    """A field that never leaves a site. In the total, it has the empty answer's value."""


@dataclasses.dataclass(frozen=True)
class NoisySums(Sums):
    """Sums that follow from noisy figures and public numbers alone. They are masked.

    A study with privacy per row lets only these, `NoisyValues` and `Public` fields leave, and the
    first two only once the site's ledger has counted their noise.
    """


@dataclasses.dataclass(frozen=True)
class NoisyValues(Values):
    """For each column, the values whose noisy counts have passed a threshold, which covers k."""


@dataclasses.dataclass(frozen=True)
class Public(Form):
    """What privacy per row does not hide: the columns' names and kinds, and the numbers of rows."""


Rule = Counts | Sums | Part | Values | Figures | Form | Stays


@runtime_checkable
class Summable(Protocol):
    """A statistic, such as a mean with its variance, that can be written as sums."""

    def to_sums(self) -> np.ndarray: ...

    def from_sums(self, sums: np.ndarray) -> Self:
        """Returns a statistic of this one's shape. The sums may be `Fraction`s."""


class Undeclared(TypeError):
    """An answer does not say what one of its fields is."""


class Field(NamedTuple):
    """One field of an answer, or of an answer inside it.

    Attributes:
      over: the path of the field that its rule refers to, if there is one.
    """

    path: Path
    rule: Rule
    annotation: type
    value: object
    over: Path

    @property
    def name(self) -> str:
        return ".".join(self.path)


@functools.cache
def _declarations(kind: type) -> dict[str, tuple[Rule, type]]:
    if not dataclasses.is_dataclass(kind):
        raise Undeclared(f"{kind.__name__} is no dataclass, so it cannot declare its fields")
    hints, rules = typing.get_type_hints(kind, include_extras=True), {}
    for name in (field.name for field in dataclasses.fields(kind)):
        notes = getattr(hints[name], "__metadata__", ())
        found = [each for each in notes if isinstance(each, typing.get_args(Rule))]
        if len(found) != 1:
            raise Undeclared(f"{kind.__name__}.{name} does not declare what it is")
        rules[name] = (found[0], typing.get_args(hints[name])[0])
    return rules


def fields(answer: object, path: Path = (), over: Path = ()) -> Iterator[Field]:
    """Yields the fields of an answer and of its parts, apart from those that are None.

    Raises:
      Undeclared: a field has no rule, or a sum does not say over which counts it runs.
    """
    declarations = _declarations(type(answer))  # type: ignore[arg-type]
    rules = {name: rule for name, (rule, _) in declarations.items()}
    for name, (rule, annotation) in declarations.items():
        value, counted = getattr(answer, name), over
        if isinstance(rule, Sums | Part | Figures) and rule.over:
            needed = Stays if isinstance(rule, Figures) else Counts
            counted = (*path, rule.over) if isinstance(rules.get(rule.over), needed) else ()
        if isinstance(rule, Counts) and rule.at_least:
            counted = (*path, rule.at_least)
        if isinstance(rule, Sums | Figures) and not (counted or isinstance(rule, NoisySums)):
            raise Undeclared(f"{type(answer).__name__}.{name} does not name what it runs over")
        if value is not None and isinstance(rule, Part):
            yield from fields(value, (*path, name), counted)
        elif value is not None:
            yield Field((*path, name), rule, annotation, value, counted)


def replaced(answer: AnswerType, changes: Mapping[Path, object]) -> AnswerType:
    """Returns a copy of the answer, in which the fields at these paths have new values."""
    values = {path[0]: value for path, value in changes.items() if len(path) == 1}
    for name in {path[0] for path in changes if len(path) > 1}:
        inner = {path[1:]: value for path, value in changes.items() if path[0] == name}
        values[name] = replaced(getattr(answer, name), inner)
    return dataclasses.replace(answer, **values)  # type: ignore[type-var]
