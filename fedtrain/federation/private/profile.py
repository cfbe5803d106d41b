"""The statistics of the training rows under privacy per row, from which a schema is fitted."""

from __future__ import annotations

import collections
import dataclasses
import logging
from collections.abc import Mapping, Sequence

import numpy as np

from fedtrain import tasks
from fedtrain.data import limits
from fedtrain.data.reading import ColumnFormat
from fedtrain.data.schema import Schema
from fedtrain.data.statistics import SCALAR_KINDS, ColumnStatistics, DataStatistics
from fedtrain.errors import UserError, listing
from fedtrain.federation.base import DataTypes, Federation
from fedtrain.federation.description import RARE
from fedtrain.federation.private import ranges
from fedtrain.federation.private.measures import Asker, Bins, Levels, Measure, Noisy, Variable
from fedtrain.federation.private.names import NameFrequentValues
from fedtrain.federation.private.ranges import Estimate, Range
from fedtrain.privacy import budget
from fedtrain.privacy.budget import BudgetSettings
from fedtrain.privacy.defaults import Planning, Shares
from fedtrain.tasks import TASKS
from fedtrain.tasks.classification import class_keys
from fedtrain.tasks.label_statistics import LabelStatistics
from fedtrain.tasks.moments import Moments

log = logging.getLogger(__name__)

LABEL = Variable("label")
NAMED_KINDS = ("category", "tokens")
_FROM_0_TO_1 = Range(0.0, 1.0)
_MINOR = 0.1  # This is the weight of a measure that is only shown, beside a mean that scales.
_BINS_OF_THE_LABEL = 16
_SIGNIFICANT = 3  # A count below so many standard deviations of its noise is taken for none.
_SPENT = "That has spent the profile's part of the budget."


def plan(federation: Federation, types: DataTypes, columns: Sequence[str]) -> Shares:
    """Resolves the defaults that follow from the clients' sizes, and has the clients accept them.

    Returns:
      The shares of the profile's budget. Nothing has been spent yet.
    """
    config, kind = federation.config, TASKS[types.task]
    if config.classes and kind.label_kind != "class":
        raise UserError(f"--classes would be ignored: the task is {kind.title}. Remove it.")
    if config.classes and len(set(class_keys(list(config.classes)))) < 2:
        raise UserError("--classes needs two classes or more.")
    planning = Planning(config, federation.training_sizes())
    names_classes = kind.label_kind == "class" and not (config.classes or config.warm_start)
    planning.check_sizes(names_classes)
    kinds = [types.columns[name].kind for name in columns]
    wanted = planning.shares(
        kind.label_kind == "class" and not config.classes,
        categories=kinds.count("category") + 64 * kinds.count("tokens"),
        numbers=sum(each in SCALAR_KINDS for each in kinds) + types.label_width,
    )
    share = float(f"{sum(wanted):.2g}")
    planned = planning.with_length().with_defaults(profile_share=share)
    budget.check_target(planned.select(BudgetSettings), planning.sizes.values(), planned.rounds)
    federation.agree_on_budget(planned)
    return Shares(*(each / sum(wanted) for each in wanted))


def name_values(asker: Asker, shares: Mapping[Variable, float]) -> dict[Variable, tuple[str, ...]]:
    """Returns the frequent values of each variable, which spends its share of the budget."""
    if not shares:
        return {}
    found = asker.federation.ask(NameFrequentValues(tuple(shares), tuple(shares.values())))
    asker.left -= sum(shares.values())
    return {variable: found.of(variable)[: limits.VOCABULARY] for variable in shares}


def statistics(federation: Federation, types: DataTypes, columns: Sequence[str]) -> DataStatistics:
    """Returns noisy statistics of all clients' training rows, for the labels and these columns."""
    shares, config = plan(federation, types, columns), federation.config
    asker, formats = Asker(federation, "train", 1.0), {n: types.columns[n] for n in columns}
    named = [Variable("column", name) for name in columns if formats[name].kind in NAMED_KINDS]
    wanted = {variable: shares.categories / len(named) for variable in named}
    names = name_values(asker, wanted | ({LABEL: shares.classes} if shares.classes else {}))
    task, kind = TASKS[types.task], TASKS[types.task].label_kind
    if kind == "class":
        names[LABEL] = _classes(config.classes or names[LABEL], bool(config.warm_start))

    labels = [Variable("label", str(n)) for n in range(types.label_width)]
    unbounded = [Variable("column", n) for n in columns if formats[n].kind in ("number", "date")]
    unbounded += labels[task.unbounded_labels]
    within = ranges.locate_closely(asker, unbounded)
    weights = dict.fromkeys(within, 1.0)
    # A boolean is 0 or 1, and so is whether a text is in a script without spaces.
    for variable in [Variable("column", name) for name in columns] + labels:
        if variable not in (*unbounded, *named):
            within[variable] = _FROM_0_TO_1
            is_boolean = variable.source == "column" and formats[variable.name].kind == "boolean"
            weights[variable] = 1.0 if is_boolean else _MINOR
    measures: dict[Variable, tuple[Measure, float]] = {
        variable: (each.measure(variable), weights[variable]) for variable, each in within.items()
    }
    for variable in names:  # The counts of the categories would not change their encoding.
        levels = names[variable] if variable == LABEL else ()
        measures[variable] = (Levels(variable, levels), 1 if levels else _MINOR)
    if task.quantile_levels and labels[0] in within:
        edges = np.linspace(0, within[labels[0]].high, _BINS_OF_THE_LABEL + 1)
        measures[LABEL] = (Bins(labels[0], edges[1:-1]), 1)
    totals = dict(zip(measures, asker.ask("means", 1, list(measures.values()))))
    estimates = {variable: Estimate.of(totals[variable], each) for variable, each in within.items()}

    rows, each = sum(federation.training_sizes().values()), {}
    for name, known in formats.items():
        variable = Variable("column", name)
        if variable in names:
            each[name] = _of_categories(known, names[variable], totals[variable])
        else:
            each[name] = _of_numbers(known, estimates.get(variable), within.get(variable), rows)
    _check_columns(each)
    if kind == "class":
        of_labels = _of_classes(names[LABEL], totals[LABEL])
    else:
        of_labels = _of_targets([estimates.get(label) for label in labels], types, rows)
    if task.quantile_levels:
        found = np.unique(ranges.quantiles(totals[LABEL], edges, task.quantile_levels))
        of_labels = dataclasses.replace(of_labels, quantiles=tuple(found.tolist()))
    return DataStatistics(rows, of_labels, each, types.shape, types.dtype)


def _classes(names: Sequence[str], is_warm_start: bool) -> tuple[str, ...]:
    if len(set(class_keys(list(names)))) > 1:
        return tuple(map(str, tasks.of_classes(names).classes))
    if is_warm_start:  # The earlier run has the others.
        return tuple(names)
    raise UserError(
        f"Fewer than two classes of the label show through the noise ({listing(names) or 'none'}). "
        f"{_SPENT} Name them all in --classes, or allow a larger epsilon."
    )


def _of_classes(classes: tuple[str, ...], total: Noisy) -> LabelStatistics:
    *counts, others, _ = total.values
    if others > _SIGNIFICANT * total.noise + 0.5:
        log.warning(
            "About %d training rows have another class than %s, and add nothing. --classes can "
            "name them all.",
            others, listing(classes),
        )  # fmt: skip
    whole = collections.Counter({name: max(1, round(n)) for name, n in zip(classes, counts)})
    return LabelStatistics(whole, Moments.of(np.zeros(0)), (), whole)


def _of_targets(found: list[Estimate | None], types: DataTypes, rows: int) -> LabelStatistics:
    known = [each for each in found if each]
    if len(known) < len(found):
        raise UserError(
            f"The label's values do not show through the noise. {_SPENT} Allow a larger epsilon or "
            "--profile_share."
        )
    counts, means, scales = np.array([(each.rows, each.mean, each.scale) for each in known]).T
    moments, ones = Moments(rows, means, rows * scales**2), np.rint(counts * means.clip(0, 1))
    nothing = collections.Counter[str]()
    return LabelStatistics(nothing, moments, types.label_names, nothing, ones.astype(np.int64))


def _missing(count: float, noise: float, rows: int) -> int:
    return min(round(count), rows - 1) if count > _SIGNIFICANT * noise else 0


def _of_categories(known: ColumnFormat, names: tuple[str, ...], total: Noisy) -> ColumnStatistics:
    """Returns the statistics of a constant column if no value was named. No count is known."""
    # A token of a single text would be dropped from the vocabulary, so each counts twice.
    counts = collections.Counter(dict.fromkeys(names, 2) or {RARE: total.rows})
    return ColumnStatistics(
        known, _missing(total.values[-1], total.noise, total.rows), counts=counts
    )


def _of_numbers(
    known: ColumnFormat, found: Estimate | None, within: Range | None, rows: int
) -> ColumnStatistics:
    """Returns statistics without a spread for a column whose scale is not known, to ignore it."""
    if found is None or within is None:
        return ColumnStatistics(known, 0)
    missing = _missing(rows - found.rows, found.rows_error, rows)
    if known.kind not in SCALAR_KINDS:
        unspaced = round(rows * found.mean) * (found.mean > _SIGNIFICANT * found.mean_error)
        return ColumnStatistics(known, missing, characters=rows, unspaced=unspaced)
    # Values that are all clipped may lie far beyond their range, and those that no narrowing
    # spreads out are all alike.
    is_beyond = max(-within.low, within.high) - abs(found.mean) < 2 * found.mean_error
    is_lost = not found.has_spread and (is_beyond or within.is_narrowed)
    is_lost |= found.rows < 2 * found.rows_error
    variance = 0.0 if is_lost else found.scale**2
    if known.kind == "boolean":  # A rare value must not become a huge input.
        variance = max(found.mean * (1 - found.mean), found.mean_error)
    moments = Moments(rows, np.array(found.mean), np.array(rows * variance))
    return ColumnStatistics(known, missing, moments)


def _check_columns(columns: Mapping[str, ColumnStatistics]) -> None:
    hidden = [
        name
        for name, each in columns.items()
        if (each.format.kind in SCALAR_KINDS and not each.moments.variance)
        or (each.format.kind in NAMED_KINDS and RARE in each.counts)
    ]
    if hidden and len(hidden) == len(columns):
        raise UserError(
            f"No column's values show through the noise. {_SPENT} Allow a larger epsilon, or leave "
            "some columns out."
        )
    if hidden:
        log.warning(
            "The model ignores %s, in which no values or no differences show through the noise. "
            "Fewer columns, or a larger epsilon or --profile_share, would show more.",
            listing(hidden),
        )


def without_quoted_cells(schema: Schema) -> Schema:
    """Returns the schema without those fields of its formats that quote or count single cells."""

    def public(known: ColumnFormat) -> ColumnFormat:
        return dataclasses.replace(known, stray_words=(), limits=(), at_limits=0)

    return dataclasses.replace(
        schema,
        columns=tuple(dataclasses.replace(c, format=public(c.format)) for c in schema.columns),
        label_format=schema.label_format and public(schema.label_format),
    )
