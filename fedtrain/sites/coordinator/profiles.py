"""Merges the sites' statistics into the profile of all their rows, and compares their scales."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping

import numpy as np

from fedtrain.data import windows
from fedtrain.data.profile import ColumnProfile, Profile
from fedtrain.errors import UserError
from fedtrain.sites.messages import Spread, Statistics, Survey, Typing
from fedtrain.tasks import Classification, Multilabel, Task
from fedtrain.tasks.base import LabelProfile

_FAR_DEVIATIONS, _FAR_RATIO = 3, 10


def fits(statistics: Statistics, typing: Typing) -> bool:
    """Whether a site has answered the question that it was asked."""
    spreads = [statistics.weights, *(column.spread for column in statistics.columns.values())]
    targets, changes = statistics.targets, statistics.changes
    return (
        statistics.columns.keys() == typing.columns.keys()
        and len(statistics.rows) == 3
        and statistics.rows["train"] > 0
        and all(len(each.mean) == len(each.squared_deviations) == 1 for each in spreads)
        and len(targets.mean) == len(targets.squared_deviations) > 0
        and len(changes.mean) == len(changes.squared_deviations)
        and (not changes.count or len(changes.mean) == len(targets.mean))
    )


def merged(by_site: Mapping[str, Statistics], typing: Typing, form: Survey) -> Profile:
    widths = {site: len(statistics.targets.mean) for site, statistics in by_site.items()}
    if len(set(widths.values())) > 1:
        found = ", ".join(f"{width} at {site}" for site, width in widths.items())
        raise UserError(f"The label has another number of columns at some sites: {found}.")
    if 0 < len(weighted := [s for s, each in by_site.items() if each.weights.count]) < len(by_site):
        raise UserError(f"Only the rows of {', '.join(weighted)} have weights w; give all or none.")
    hashed = {name for each in by_site.values() for name, c in each.columns.items() if c.has_many}

    def profile(statistics: Statistics) -> Profile:
        columns = {
            name: ColumnProfile(
                known,
                (column := statistics.columns[name]).missing,
                column.spread.moments(),
                collections.Counter({} if name in hashed else column.counts),
                column.characters,
                column.unspaced,
            )
            for name, known in typing.columns.items()
        }
        labels = LabelProfile(
            collections.Counter(statistics.classes),
            statistics.targets.moments((-1,)),
            form.label.names,
        )
        moments = statistics.weights.moments(), statistics.changes.moments((-1,))
        return Profile(statistics.rows["train"], labels, columns, form.shape, form.dtype, *moments)

    return functools.reduce(Profile.merge, map(profile, by_site.values()))


def common_step(by_site: Mapping[str, Statistics], is_dated: bool) -> float:
    """The usual time between two rows of a forecast, which must be about the same at every site."""
    steps = {site: statistics.step for site, statistics in by_site.items()}
    if max(steps.values()) > windows.LONGEST_PAUSE * min(steps.values()):
        found = ", ".join(
            f"{windows.spelled_step(s, is_dated)} at {site}" for site, s in steps.items()
        )
        raise UserError(f"The rows are not equally far apart in time: {found}. Make them alike.")
    return float(np.median(list(steps.values())))


def class_counts(labels: LabelProfile, task: Task) -> list[int]:
    """The training rows of each class, as far as the sites have told them."""
    if isinstance(task, Multilabel):
        return np.rint(labels.moments.mean * labels.moments.count).astype(int).tolist()
    if not isinstance(task, Classification):
        return []
    counts = [0] * len(task.classes)
    for spelling, count in labels.counts.items():
        counts[task.index(spelling, "A site")] += count
    return counts


def scale_warnings(
    by_site: Mapping[str, Statistics], typing: Typing, label: str
) -> Iterator[tuple[str, str]]:
    """Yields a site and a warning wherever its numbers may be in other units than the others'."""
    columns = {
        name: {site: statistics.columns[name].spread for site, statistics in by_site.items()}
        for name, known in typing.columns.items()
        if known.kind == "number"
    }
    if typing.task == "regression":
        columns[label] = {site: statistics.targets for site, statistics in by_site.items()}
    for name, spreads in columns.items():
        scales = {site: _scale(spread) for site, spread in spreads.items() if spread.count}
        for site, (mean, deviation) in scales.items():
            # With three sites or more, the median of all is a usual site's, even if one is not.
            usual = [scale for other, scale in scales.items() if other != site or len(scales) > 2]
            if not (deviations := [each for _, each in usual if each]):
                continue
            centre, spread = np.median([each for each, _ in usual]), np.median(deviations)
            is_apart = abs(mean - centre) > _FAR_DEVIATIONS * np.hypot(deviation, spread) / 2**0.5
            if is_apart or (deviation and not 1 / _FAR_RATIO < deviation / spread < _FAR_RATIO):
                yield (
                    site,
                    f"Column {name!r} is {mean:.4g} ± {deviation:.3g} at {site}, but about "
                    f"{centre:.4g} ± {spread:.3g} elsewhere. Check its units, and whether some "
                    "number stands for a missing value.",
                )


def _scale(spread: Spread) -> tuple[float, float]:
    return spread.mean[0], (spread.squared_deviations[0] / spread.count) ** 0.5
