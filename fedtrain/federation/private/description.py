"""`describe` under privacy per row. It spends its whole budget on the measures of a profile."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedtrain.errors import UserError
from fedtrain.federation.base import DataTypes, Federation
from fedtrain.federation.description import FIGURES, KEYS, RARE
from fedtrain.federation.groups import Groups, in_order
from fedtrain.federation.private import profile, ranges
from fedtrain.federation.private.measures import Asker, Bins, Levels, Measure, Noisy, Variable
from fedtrain.federation.private.noisy_question import simulated_accounts, spent_at_sites
from fedtrain.federation.private.ranges import Estimate, Range
from fedtrain.privacy import budget
from fedtrain.privacy.defaults import Planning

# These further columns of description.csv have the standard deviation of a figure's noise.
NOISES = ("count_noise", "mean_noise")
_FEWEST_BINS, _MOST_BINS = 8, 128
_QUARTILES = {"q1": 0.25, "median": 0.5, "q3": 0.75}
_SIGNIFICANT = 3  # Below so many standard deviations of its noise, a count gives no mean.

Cell = dict[str, float | str]


class Described(NamedTuple):
    """The table of description.csv, the rows in all and in each group, and what it has spent."""

    table: pd.DataFrame
    rows: dict[str, int]
    privacy: dict[str, object]


def describe(federation: Federation, types: DataTypes) -> Described:
    config = federation.config
    planning = Planning(config, federation.training_sizes())
    planning.check_sizes(names_classes=False)
    federation.agree_on_budget(config)
    asker, kinds = Asker(federation, "train", 1.0), {n: f.kind for n, f in types.columns.items()}
    columns = {name: Variable("column", name) for name in kinds}
    numbers = [columns[name] for name in kinds if kinds[name] == "number"]
    group = Variable("group", config.group_by or "")
    named = [columns[n] for n in kinds if kinds[n] == "category" and n != config.group_by]
    wanted = planning.shares(bool(config.group_by), len(named), len(numbers))
    shares = {variable: min(2 * wanted.categories, 0.3) / len(named) for variable in named}
    levels = profile.name_values(asker, shares | ({group: wanted.classes} if group.name else {}))
    groups = Groups(in_order(levels.get(group, ())))
    if group.name and not groups.names:
        raise UserError(f"No value of --group_by={group.name} shows through the noise.")
    for name, variable in columns.items():
        if kinds[name] == "boolean" or (kinds[name] == "category" and name == group.name):
            levels[variable] = ("false", "true") if kinds[name] == "boolean" else groups.names
    within = ranges.locate_closely(asker, numbers)

    rows = sum(planning.sizes.values())
    count = int(np.clip(math.sqrt(planning.signal / len(columns)), _FEWEST_BINS, _MOST_BINS))
    edges = {v: np.linspace(each.low, each.high, count + 1) for v, each in within.items()}
    measures: dict[tuple[str, Variable], Measure] = {}
    for variable in columns.values():
        if variable in within:
            measures["moments", variable] = within[variable].measure(variable)
            measures["bins", variable] = Bins(variable, edges[variable][1:-1])
        elif variable in numbers:
            measures["bins", variable] = Bins(variable, np.zeros(0))
        else:
            measures["levels", variable] = Levels(variable, in_order(levels.get(variable, ())))
    if group.name:
        measures["levels", group] = Levels(group, ())
    weighted = [(measure, 1.0) for measure in measures.values()]
    totals = dict(zip(measures, asker.ask("description", 1, weighted, groups)))

    sizes, records = {"": rows}, []
    for number, name in [(None, ""), *enumerate(groups.names)]:
        own = {key: _of_group(total, number) for key, total in totals.items()}
        sizes.setdefault(name, _whole(own["levels", group].values[0]) if name else rows)
        for column, variable in columns.items():
            if variable in numbers:
                moments, bins = own.get(("moments", variable)), own["bins", variable]
                cells = [_of_number(moments, bins, edges.get(variable), sizes[name])]
            else:
                cells = _of_levels(own["levels", variable], levels.get(variable))
            records += [{"column": column, "client": "", "group": name, **cell} for cell in cells]
    order = {name: place for place, name in enumerate(columns)}
    table = pd.DataFrame(records, columns=[*KEYS, *FIGURES, *NOISES])
    table = table.sort_values(
        "column", key=lambda c: c.map(order), kind="stable", ignore_index=True
    )
    table = table.astype(dict.fromkeys((*FIGURES, *NOISES), float))
    return Described(
        table.astype({"count": "Int64", "missing": "Int64"}), sizes, _spent(federation)
    )


def _spent(federation: Federation) -> dict[str, object]:
    config = federation.config
    if not federation.has_rows:
        return spent_at_sites(federation) | {"protected": True}
    by_client = {
        name: budget.spending(own.planned(["train"], 0), config.delta)
        for name, own in simulated_accounts(federation).by_name.items()
    }
    return budget.summarised(by_client, config.delta) | {"protected": config.noise_seed is None}


def _of_group(total: Noisy, number: int | None) -> Noisy:
    """Returns one group's sums, or with None those of all, in which every group's noise adds up."""
    if number is not None:
        return total._replace(values=total.values[number])
    return Noisy(total.values.sum(axis=0), total.noise * math.sqrt(len(total.values)), total.rows)


def _whole(count: float) -> int:
    return max(0, round(count))


def _of_levels(total: Noisy, names: tuple[str, ...] | None) -> list[Cell]:
    *counts, missing = map(_whole, total.values)
    levels = ("",) if names is None else (*in_order(names), RARE)
    return [
        {"level": level, "count": count, "missing": missing, "count_noise": total.noise}
        for level, count in zip(levels, counts, strict=True)
        if names != ("false", "true") or level != RARE
    ]


def _of_number(moments: Noisy | None, bins: Noisy, edges: np.ndarray | None, rows: int) -> Cell:
    count, noise, figures = float(bins.values.sum()), bins.noise, dict[str, float]()
    if moments is not None and edges is not None:
        found = Estimate.of(moments, Range(edges[0], edges[-1]))
        count, noise = found.rows, found.rows_error
        if count > _SIGNIFICANT * noise:
            quartiles = ranges.quantiles(bins, edges, [*_QUARTILES.values()])
            figures = dict(zip(_QUARTILES, quartiles.tolist(), strict=True))
            figures |= {"mean": found.mean, "mean_noise": found.mean_error}
            if found.has_spread:
                figures["sd"] = math.sqrt(found.variance * count / max(count - 1, 1))
    counts = {"count": min(_whole(count), rows), "missing": _whole(rows - count)}
    return {"level": "", **counts, "count_noise": noise, **figures}
