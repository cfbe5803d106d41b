"""Tells two codings of the same values, such as 0/1 and no/yes, from two selections of them."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import pandas as pd

from fedtrain.data import differences, spill
from fedtrain.data.examples import Examples
from fedtrain.data.reading import Reading
from fedtrain.errors import listing
from fedtrain.tasks.classification import class_keys

Coding = frozenset[object]

_MOST_GROUPS, _MOST_CLASSES = 10_000, 100


def clash(ours: Coding, theirs: Coding, codings: Collection[Coding]) -> bool:
    """Whether two of the `codings` write values differently, and do not merely hold other ones."""
    if ours <= theirs or theirs <= ours:
        return False
    if any(each & (ours - theirs) and each & (theirs - ours) for each in codings):
        return False
    is_shifted = {value + 1 for value in ours if isinstance(value, float)} == theirs
    is_shifted |= {value + 1 for value in theirs if isinstance(value, float)} == ours
    return is_shifted or 2 * len(ours & theirs) <= min(len(ours), len(theirs))


def refuse_labels_in_two_codings(examples: Examples, settings: Reading) -> None:
    """Refuses files or clients that write their classes in different ways.

    In a simulation, clients with different classes are the point. So this takes only a few codings
    of equal size for a mistake, and of clients only those that mix numbers with words.
    """
    for groups in (each for each in (examples.files, examples.clients) if each is not None):
        first_with = _first_group_with_each_coding(groups, examples.labels.array)
        if not 2 <= len(first_with) <= 3 or len(set(map(len, first_with))) > 1:
            continue
        codings = {names: frozenset[object](class_keys(list(names))) for names in first_with}
        for ours, theirs in ((a, b) for a in codings for b in codings if a < b):
            mixes_kinds = len({type(key) for key in codings[ours] | codings[theirs]}) > 1
            is_judged = mixes_kinds or groups is examples.files
            if is_judged and clash(codings[ours], codings[theirs], codings.values()):
                differences.refuse_unless_accepted(
                    settings.label or "y",
                    f"The label holds {listing(ours, 4)} in {first_with[ours]}, but "
                    f"{listing(theirs, 4)} in {first_with[theirs]}; match them with --label_map",
                    settings.accept_differences,
                )


def _first_group_with_each_coding(
    groups: pd.Categorical, labels: pd.Categorical
) -> dict[tuple[str, ...], str]:
    """Maps each set of two classes or more to the first file or client that holds just those."""
    if len(groups.categories) > _MOST_GROUPS or len(labels.categories) > _MOST_CLASSES:
        return {}
    holds = np.zeros((len(groups.categories), len(labels.categories)), bool)
    for rows in spill.slices(len(labels)):
        holds[groups.codes[rows], labels.codes[rows]] = True
    holds &= labels.categories != ""
    each = zip(groups.categories[::-1], holds[::-1], strict=True)
    return {tuple(sorted(labels.categories[own])): group for group, own in each if own.sum() > 1}
