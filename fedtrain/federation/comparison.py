"""Finds the columns that real sites write in other codes or other units, before any training.

Codes are compared by the common values that each site names. For units, the sites first add up how
large their numbers typically are, and each then holds its own against that total. A single extreme
value moves neither, so a finding gives no patient away.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, NamedTuple

import numpy as np

from fedtrain.answers import Counts, Figures, Stays, Sums, Values
from fedtrain.config.options import flag_text
from fedtrain.data import differences
from fedtrain.data.codings import clash
from fedtrain.data.named_inputs import flat_parts
from fedtrain.data.schema import ARRAY_KEY
from fedtrain.errors import listing
from fedtrain.federation.base import ClientWarning, Conflict, DataTypes, Federation, Party, Question
from fedtrain.federation.client import Client
from fedtrain.federation.statistics import MOST_CATEGORIES, CommonValues
from fedtrain.tasks import TASKS
from fedtrain.tasks.classification import class_keys

_LARGEST_CODE = 99  # A larger whole number may be a record number.
_SURE_FACTOR = 6  # No two hospitals' patients differ by this much in the same unit.
_LEAST_FACTOR, _LEAST_DEVIATIONS = 1.5, 2.5  # A smaller factor counts if it is so far out.
_STANDARD_ERRORS = 4


def _numbers(client: Client, name: str) -> np.ndarray:
    """Returns a number for each training row: a feature, the label, or the size of an array."""
    examples, rows = client.rows.part("train")
    if name in examples.formats:
        return client.numbers(name)
    arrays = flat_parts(examples.inputs, examples.features) or {ARRAY_KEY: examples.features}
    if name in arrays and not examples.formats:
        return np.array([np.abs(arrays[name][row]).mean() for row in rows], float)
    return examples.labels[rows, examples.label_names.index(name) if examples.label_names else 0]


def _are_codes(values: np.ndarray) -> bool:
    """Whether nearly all of the numbers are a few small whole ones."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    small = counts[(distinct % 1 == 0) & (np.abs(distinct) <= _LARGEST_CODE)]
    return np.sort(small)[-MOST_CATEGORIES:].sum() >= 0.9 * counts.sum()


@dataclasses.dataclass(frozen=True)
class Codes:
    codes: Annotated[dict[str, dict[str, int]], Values()]


@dataclasses.dataclass(frozen=True)
class NumericCodes(Question[Codes]):
    """Asks for the common values of those numeric columns that hold codes, such as 0 and 1."""

    columns: tuple[str, ...]
    purpose = "to name its common codes"

    def empty(self, party: Party) -> Codes:
        return Codes({})

    def answer(self, client: Client) -> Codes:
        found = {}
        for name in self.columns:
            if _are_codes(values := _numbers(client, name)):
                counts = client.subjects_by_value(values).items()
                found[name] = {f"{v:g}": n for v, n in counts if abs(v) <= _LARGEST_CODE}
        return Codes(found)


class _Size(NamedTuple):
    """The middle and the spread of the logarithms of a column's values, apart from its zeros."""

    subjects: int = 0
    middle: float = 0.0
    spread: float = 0.0

    @classmethod
    def of(cls, client: Client, name: str) -> _Size:
        values = _numbers(client, name)
        subjects = client.count_subjects(np.abs(values) > 0)
        if subjects < max(client.min_count, differences.FEWEST_ROWS):
            return cls()
        low, middle, high = np.quantile(
            np.log(np.abs(values[np.abs(values) > 0])), [0.25, 0.5, 0.75]
        )
        # Most patients of one site may have the code 1, and those of another the code 2.
        is_code = _are_codes(values) and np.nanmedian(np.abs(values)) <= MOST_CATEGORIES
        return cls(subjects, round(middle, 2), max((high - low) / 1.35, float(is_code)))


@dataclasses.dataclass(frozen=True)
class SizeSums:
    subjects: Annotated[np.ndarray, Counts()]
    logarithms: Annotated[np.ndarray, Sums(over="subjects")]


@dataclasses.dataclass(frozen=True)
class TypicalSizes(Question[SizeSums]):
    columns: tuple[str, ...]
    purpose = "to add up how large its numbers typically are"

    def empty(self, party: Party) -> SizeSums:
        return SizeSums(np.zeros(len(self.columns), int), np.zeros(len(self.columns)))

    def answer(self, client: Client) -> SizeSums:
        sizes = [_Size.of(client, name) for name in self.columns]
        subjects = np.array([size.subjects for size in sizes], int)
        return SizeSums(subjects, subjects * np.array([size.middle for size in sizes]))


@dataclasses.dataclass(frozen=True)
class Factors:
    """For each column that is unlike the other sites', how many times as large its numbers are."""

    factors: Annotated[dict[str, float | None], Figures(over="subjects")]
    subjects: Annotated[dict[str, int], Stays()]


@dataclasses.dataclass(frozen=True)
class CompareSizes(Question[Factors]):
    """Gives a site the total of `TypicalSizes`, from which it takes its own part away."""

    columns: tuple[str, ...]
    subjects: np.ndarray
    logarithms: np.ndarray
    purpose = "to hold its numbers against the other sites'"

    def empty(self, party: Party) -> Factors:
        return Factors({}, {})

    def answer(self, client: Client) -> Factors:
        found = self.empty(client)
        for name, subjects, total in zip(self.columns, self.subjects, self.logarithms, strict=True):
            own = _Size.of(client, name)
            if not own.subjects or (others := subjects - own.subjects) <= 0:
                continue
            gap = own.middle - (total - own.subjects * own.middle) / others
            by_chance = _STANDARD_ERRORS * own.spread * math.sqrt(1 / own.subjects + 1 / others)
            usual = max(math.log(_LEAST_FACTOR), _LEAST_DEVIATIONS * own.spread)
            if abs(gap) > max(by_chance, min(usual, math.log(_SURE_FACTOR))):
                found.factors[name], found.subjects[name] = math.exp(gap), own.subjects
        return found


class _Difference(NamedTuple):
    column: str
    sites: Collection[str]
    text: str


def compare_sites(
    federation: Federation, types: DataTypes, classes: Mapping[str, list[str]]
) -> list[ClientWarning]:
    """Returns what is to be reported of the sites' differences.

    Args:
      federation: its clients have typed their rows.
      types: what they have agreed on.
      classes: the labels that each site has named, or its values of --event_column.

    Raises:
      Conflict: some columns differ, and --accept_differences does not name them.
    """
    config, label = federation.config, federation.config.label or "y"
    kinds = {name: known.kind for name, known in types.columns.items() if not known.source}
    is_describing = config.purpose == "describe"
    labels = types.label_names or ((label,) if types.label_width <= 1 and not is_describing else ())
    numeric = [name for name, kind in kinds.items() if kind == "number"]
    arrays = {each.name: each.dtype for each in types.inputs} or {ARRAY_KEY: types.dtype}
    numeric += [name for name, dtype in arrays.items() if types.shape and dtype == "float32"]
    if TASKS[types.task].label_kind == "numbers":
        numeric += [name for name in labels if name not in kinds]
    known = dict.fromkeys([*(kinds or arrays), *labels, *config.time_column])
    differences.check_names(config.accept_differences, list(known))
    numeric = [name for name in numeric if name not in config.time_column]

    # A warm start's categories are known, so its sites need not name theirs.
    asked = [name for name in kinds if not config.warm_start or kinds[name] == "number"]
    common = federation.ask_each(CommonValues(tuple(asked)))
    codes = federation.ask_each(NumericCodes(tuple(numeric)))
    values: dict[str, dict[str, Collection[str]]] = {
        site: {**common[site].categories, **codes[site].codes} for site in common
    }
    for site in values if types.classes else ():
        values[site][label] = classes[site]
    for site in values if config.event_column and not is_describing else ():
        values[site][str(config.event_column)] = classes[site]
    found = [*_other_codes(values), *_other_units(federation, tuple(numeric))]
    refused = [each for each in found if each.column not in config.accept_differences]
    if refused and not is_describing:  # To show such differences is what a description is for.
        raise _conflict(refused)
    ending = "." if is_describing else ". The run went on all the same."
    warnings = [
        ClientWarning(site, "accepted_difference", column, text + ending)
        for column, sites, text in found
        for site in sites
    ]
    varying = {site: answer.varying.get("columns", {}) for site, answer in common.items()}
    return [*warnings, *_lacking(values, varying, {each.column for each in found})]


def _other_codes(values: Mapping[str, Mapping[str, Collection[str]]]) -> Iterator[_Difference]:
    for column in dict.fromkeys(name for own in values.values() for name in own):
        named = {
            s: sorted(own[column]) for s, own in values.items() if len(own.get(column, ())) > 1
        }
        keys = {site: frozenset(class_keys(names)) for site, names in named.items()}
        codings = set(keys.values())
        pairs = [pair for pair in itertools.combinations(codings, 2) if clash(*pair, codings)]
        if pairs:
            clashing = {coding for pair in pairs for coding in pair}
            held = {site: listing(named[site], 4) for site in keys if keys[site] in clashing}
            text = f"{column!r} holds {Conflict.in_words(held)}"
            yield _Difference(column, Conflict.odd_ones(held), text)


def _other_units(federation: Federation, columns: tuple[str, ...]) -> Iterator[_Difference]:
    if not columns:
        return
    total = federation.ask(TypicalSizes(columns))
    answers = federation.ask_each(CompareSizes(columns, total.subjects, total.logarithms))
    for column in columns:
        factors = {s: factor for s, own in answers.items() if (factor := own.factors.get(column))}
        if not factors:
            continue
        # One odd site also shifts what the others compare themselves with, but by less.
        farthest = max(abs(math.log(factor)) for factor in factors.values())
        odd = {s: f for s, f in factors.items() if abs(math.log(f)) > 0.9 * farthest}
        found = " and ".join(f"{factor:g} times as large at {site}" for site, factor in odd.items())
        yield _Difference(column, odd, f"{column!r} is about {found} as at the other sites")


def _conflict(refused: list[_Difference]) -> Conflict:
    columns = tuple(dict.fromkeys(each.column for each in refused))
    told = {
        site: "This site's codes or units differ from the other sites' in "
        f"{listing(each.column for each in refused if site in each.sites)}; correct them, or ask "
        "the coordinator."
        for difference in refused
        for site in difference.sites
    }
    return Conflict(
        f"The sites' data differs: {'; '.join(each.text for each in refused)}. Correct it at the "
        f"sites, or go on with --accept_differences={flag_text(columns)}.",
        told,
    )


def _lacking(
    values: Mapping[str, Mapping[str, Collection[str]]],
    varying: Mapping[str, Collection[str]],
    differing: Collection[str],
) -> Iterator[ClientWarning]:
    """Yields what a site merely lacks. It may have a few such rows, which nobody is told."""
    for site, own in values.items():
        constant = {name for each in varying.values() for name in each} - {*varying[site]}
        for column in sorted(constant):
            text = f"{column!r} is all but constant or empty at {site}."
            yield ClientWarning(site, "constant_column", column, text)
        for column in (name for name in own if name not in {*constant, *differing}):
            elsewhere = sorted({name for each in values.values() for name in each.get(column, ())})
            keys = dict(zip(elsewhere, class_keys(elsewhere), strict=True))
            had = {keys[name] for name in own[column]}
            if lacking := [name for name, key in keys.items() if key not in had]:
                text = f"{site} has few or no rows with {listing(lacking, 4)} in {column!r}."
                yield ClientWarning(site, "lacking_value", column, text)
