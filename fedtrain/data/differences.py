"""Refuses later data that is so unlike a model's training data that the model cannot judge it.

Other patients, or one subgroup of them, are no such difference. The rules look for what another
unit, another coding or a lost column does, and need enough rows to tell that from chance.
"""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd

from fedtrain.config.options import flag_text
from fedtrain.data import named_inputs
from fedtrain.data.examples import Examples
from fedtrain.data.schema import ARRAY_KEY, Column, Schema
from fedtrain.data.statistics import present_numbers
from fedtrain.errors import UserError, listing, suggestion
from fedtrain.system.refusals import are_waived, refuse_in_a_new_run

log = logging.getLogger(__name__)

FEWEST_ROWS = 10
_MOST_ROWS = 100_000  # Of more, an even sample is looked at.
_MOST_VALUES = 2**22
_MOST_NAMED = 8
_MORE_MISSING = 0.4  # A column may lack this share of its values, beyond what training lacked.
_TIMES_SMALLER = 6  # A unit that is ten times as large must show, although samples scatter.
_TIMES_SMALLER_IN_THE_MEDIAN = 4
_TIMES_THE_MAGNITUDE = 16
_SHARE_THAT_TRAINING_KNOWS = 0.03
_LONE_VALUE_DEVIATIONS = 10
_NOISY_DEVIATIONS = 10
_YEARS = (1900, 2200)


class UnlikeTraining(UserError):
    """Data that a model cannot judge. `columns` lists those that differ, as a flag would."""

    def __init__(self, reasons: str, columns: str) -> None:
        super().__init__(
            f"This data is unlike what the model was trained on: {reasons}. Correct it, or go on "
            f"with --accept_differences={columns}."
        )
        self.columns = columns


def refuse_unless_accepted(name: str, problem: str, accepted: Collection[str]) -> None:
    """Refuses a column that is not `accepted`. `problem` is a sentence without a full stop."""
    if name not in accepted:
        flag = f"--accept_differences={flag_text((name,))}"
        refuse_in_a_new_run(f"{problem}, or go on with {flag}.")


def check_names(accepted: Collection[str], known: Collection[str]) -> None:
    """Refuses a name in --accept_differences that is not a `known` column."""
    for name in (name for name in accepted if name not in known):
        raise UserError(
            f"--accept_differences names {name!r}, but the model reads {listing(known)}."
            + suggestion(name, known)
        )


def check(features: pd.DataFrame | np.ndarray, schema: Schema, accepted: Collection[str]) -> None:
    """Refuses features unlike training's, naming all such columns that are not `accepted`."""
    if isinstance(features, np.ndarray):
        parts = named_inputs.flat_parts(schema.inputs, features) or {ARRAY_KEY: features}
        pairs = zip(
            parts.items(), schema.magnitudes or [schema.magnitude] * len(parts), strict=True
        )
        found = {name: _of_arrays(values, usual) for (name, values), usual in pairs}
    else:
        sample = features.iloc[:: 1 + len(features) // _MOST_ROWS]
        judged = [c for c in schema.given_columns if c.name not in accepted and _is_judged(c)]
        found = {c.name: next(_of_column(sample[c.name], c, schema), "") for c in judged}
    problems = {name: text for name, text in found.items() if text and name not in accepted}
    if not problems:
        return
    named = [f"{name!r} {text}" for name, text in problems.items()]
    more = [f"{len(named) - _MOST_NAMED} more differ"] * (len(named) > _MOST_NAMED)
    reasons = "; ".join(named[:_MOST_NAMED] + more)
    if not are_waived():
        raise UnlikeTraining(reasons, flag_text(tuple(problems)))


def with_reference(
    schema: Schema, examples: Examples, rows: np.ndarray, is_private: bool
) -> Schema:
    """Adds the statistics that need the training rows: quantiles, or an array's magnitude."""
    if schema.is_table:
        return schema.with_quantiles(examples, rows)
    if is_private or schema.dtype == "uint8":
        return schema  # No noise would cover the magnitude, and bytes have but one scale.
    if schema.inputs:
        parts = zip(
            schema.inputs, named_inputs.flat_parts(schema.inputs, examples.features).values()
        )
        each = (0.0 if one.dtype == "uint8" else magnitude(values, rows) for one, values in parts)
        return dataclasses.replace(schema, magnitudes=tuple(each))
    return dataclasses.replace(schema, magnitude=magnitude(examples.features, rows))


def magnitude(examples: np.ndarray, rows: np.ndarray) -> float:
    """Returns the root mean square of some rows' values as the nearest power of two, or 0."""
    sample = examples[rows[:: 1 + len(rows) * examples[0].size // _MOST_VALUES]]
    size = math.sqrt(np.square(sample, dtype=np.float64).mean())
    return 2.0 ** round(math.log2(size)) if size else 0.0


def _of_arrays(examples: np.ndarray, usual: float) -> str:
    if not usual or len(examples) < FEWEST_ROWS:
        return ""
    found = magnitude(examples, np.arange(len(examples)))
    if not found or 1 / _TIMES_THE_MAGNITUDE < found / usual < _TIMES_THE_MAGNITUDE:
        return ""
    return f"has values of about {found:.2g}, where training had about {usual:.2g}"


def _is_judged(column: Column) -> bool:
    """Whether a column is compared with training.

    The model ignores a constant column, and a forecast's latest labels may be unknown.
    """
    return not column.is_constant and not column.is_label


def _of_column(values: pd.Series, column: Column, schema: Schema) -> Iterator[str]:
    if len(values) >= FEWEST_ROWS and not schema.is_noisy:  # That may lack even common values.
        yield from _of_missing_values(values, column)
    if column.kind != "number" or schema.window or column.name in schema.time_formats:
        return
    numbers = present_numbers(values, column.kind)
    if not len(numbers) or _moves_on(numbers, column):
        return
    if len(numbers) < FEWEST_ROWS:
        _warn_of_lone_values(numbers, column)
    elif _are_unlike(numbers, column, schema.is_noisy):
        yield (
            f"has a mean of {numbers.mean():.3g} and a standard deviation of {numbers.std():.3g}, "
            f"where training had {column.mean:.3g} and {column.scale:.3g}"
        )


def _of_missing_values(values: pd.Series, column: Column) -> Iterator[str]:
    missing = (values.isna() if column.kind == "number" else values == "").mean()
    allowed = column.missing + _MORE_MISSING
    if missing >= allowed:
        yield (
            f"is empty or unreadable in {missing:.0%} of the rows, against {column.missing:.0%} in "
            "training"
        )
    if column.kind == "category":
        shares = values.value_counts(normalize=True).drop(["", *column.vocabulary], errors="ignore")
        # Rare values are often new. Common ones that training never saw are another coding.
        unseen = shares[shares >= max(0.05, 2.5 / len(values))]
        if missing + unseen.sum() >= allowed:
            yield (
                f"has {listing(unseen.index, 3)} in {unseen.sum():.0%} of the rows, where training "
                f"had only {listing(column.vocabulary, 3)}"
            )


def _moves_on(numbers: np.ndarray, column: Column) -> bool:
    """Whether these are years, time stamps or row numbers, which keep growing after training."""
    both = (column.mean, numbers.min(), numbers.max())
    if column.origin:
        return 0.5 < numbers.mean() / column.mean < 2
    if (numbers % 1).any():
        return False
    counts_rows = np.ptp(numbers) < 2 * len(numbers) == 2 * len(np.unique(numbers))
    return all(_YEARS[0] <= value <= _YEARS[1] for value in both) or (
        len(numbers) >= FEWEST_ROWS and counts_rows
    )


def _are_unlike(numbers: np.ndarray, column: Column, is_noisy: bool) -> bool:
    if is_noisy:  # Its scale may be off by several times.
        return bool(np.median(np.abs(numbers - column.mean)) > _NOISY_DEVIATIONS * column.scale)
    return _are_far_out(numbers, column) or _have_shrunk(numbers, column)


def _are_far_out(numbers: np.ndarray, column: Column) -> bool:
    """Whether many of the numbers lie far from the mean, where training had hardly any.

    By Chebyshev's inequality, no column has more than a quarter of its values beyond two standard
    deviations, or more than a ninth beyond three.
    """
    deviations = np.abs(numbers - column.mean) / column.scale
    far = numbers[deviations > (2 if np.median(deviations) > 2 else 3)]
    by_chance = math.sqrt(len(numbers))  # That is two standard deviations of a count, or more.
    if len(far) < len(numbers) / 4 + by_chance or np.isin(numbers, (0, 1)).all():
        return False
    if not column.quantiles:  # A run across sites has none.
        return True
    known, sides = np.array(column.quantiles, np.float32), (far > column.mean, far < column.mean)
    low, high = np.quantile(far[max(sides, key=np.sum)], [0.1, 0.9]).astype(np.float32)
    return ((known >= low) & (known <= high)).mean() < _SHARE_THAT_TRAINING_KNOWS


def _have_shrunk(numbers: np.ndarray, column: Column) -> bool:
    """Whether the numbers are a small fraction of training's, as they are in a larger unit.

    That leaves them near the mean of a column that is skewed, so `_are_far_out` does not see it.
    """
    theirs, ours = math.hypot(column.mean, column.scale), math.sqrt(np.square(numbers).mean())
    if not np.median(numbers) or ours * _TIMES_SMALLER > theirs:  # Zero is zero in any unit.
        return False
    if column.quantiles:  # A few huge values may have made training's spread.
        usual = np.median(np.abs(column.quantiles))
        return np.median(np.abs(numbers)) * _TIMES_SMALLER_IN_THE_MEDIAN < usual
    return np.abs(numbers).mean() * _TIMES_SMALLER < abs(column.mean) > column.scale / 2


def _warn_of_lone_values(numbers: np.ndarray, column: Column) -> None:
    """Of a few rows, only the user can say whether they are unusual or in another unit."""
    farthest = numbers[np.abs(numbers - column.mean).argmax()]
    if abs(farthest - column.mean) > _LONE_VALUE_DEVIATIONS * column.scale:
        log.warning(
            "Column %r has %.4g, where training had a mean of %.3g and a standard deviation of "
            "%.3g; check its unit.",
            column.name, farthest, column.mean, column.scale,
        )  # fmt: skip
