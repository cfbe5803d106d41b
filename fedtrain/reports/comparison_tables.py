"""Lays a comparison out as text: one row for each setting, or a pivot by some of the flags."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import pandas as pd

from fedtrain.errors import UserError, listing, suggestion
from fedtrain.reports.run_settings import NAMES, SETTING
from fedtrain.tasks.metrics import figure

_USUAL = (
    "validation_dice", "validation_micro_f1", "validation_accuracy", "validation_rmse",
    "test_dice", "test_iou", "test_micro_f1",
    "validation_c_index", "validation_deviance", "test_c_index", "test_deviance",
    "test_accuracy", "test_rmse", "test_last_value_rmse", "test_perplexity", "test_loss",
    "on_training_rows", "epsilon", "train_seconds",
)  # fmt: skip
_TO_TARGET = (
    "reached",
    "rounds_to_target",
    "steps_to_target",
    "bytes_to_target",
    "clock_to_target",
)
_UNITS = ("B", "kB", "MB", "GB", "TB")


def shown_flags(table: pd.DataFrame) -> pd.DataFrame:
    """Returns the fewest columns that tell the rows apart, as a paper would name them."""
    flags = table[[name for name in table if name in NAMES]].fillna("")
    if "algorithm" in flags:
        flags["algorithm"] = list(map(_algorithm, flags.to_dict("records")))
        flags = flags.drop(columns="algorithm_args", errors="ignore")
    if SETTING in flags and flags[SETTING].all():  # Its name stands for the flags that it has set.
        varies = flags.groupby(SETTING).nunique().gt(1).any()
        flags = flags[[SETTING, *varies.index[varies]]]
    return flags


def _algorithm(row: Mapping[str, str]) -> str:
    """Returns an algorithm's name with its arguments. Plain FedAvg takes its backend's name."""
    name, arguments = row["algorithm"], row.get("algorithm_args", "")
    if name == "fedavg":
        return row.get("backend", name)
    if not arguments or "(" in name:
        return name
    return f"{name}({arguments.replace(':', '=').replace(',', ', ')})"


def labels(flags: pd.DataFrame) -> list[str]:
    """Returns a label for each row, made of its flags."""

    def words(name: object, value: str) -> str:
        return value if name in (SETTING, "algorithm") else f"{name}={value}"

    rows = (row for _, row in flags.iterrows())
    return [" ".join(words(n, v) for n, v in row.items() if v) or "default" for row in rows]


def chosen_figures(
    table: pd.DataFrame, asked: Sequence[str], first: str, is_pivot: bool
) -> list[str]:
    """Returns the figures that were asked for, or else the usual ones, led by metric `first`."""
    known = [name for name in table if name not in NAMES and not name.endswith("_std")]
    for name in (name for name in asked if name not in known):
        raise UserError(
            f"--columns names {name!r}, which these runs do not have; they have "
            f"{listing(known, 40)}.{suggestion(name, known)}"
        )
    usual = dict.fromkeys(("runs", f"validation_{first}", f"test_{first}", *_USUAL))
    figures = [name for name in usual if name in known]
    if is_pivot:
        figures = [name for name in figures if name.startswith("test_")][:1] or figures[1:2]
    return list(asked) or [*figures, *(name for name in _TO_TARGET if name in known)]


def as_rows(table: pd.DataFrame, figures: Sequence[str]) -> list[list[str]]:
    """Returns the header and the rows, with each figure as mean ± standard deviation."""
    flags = shown_flags(table)
    pairs = zip(flags.to_numpy().tolist(), table.to_dict("records"), strict=True)
    body = [[*(v or "-" for v in own), *(_cell(row, n) for n in figures)] for own, row in pairs]
    return [[*flags, *figures], *body]


def _cell(row: Mapping[str, object], name: str) -> str:
    value, spread = row[name], row.get(f"{name}_std")
    if pd.isna(value):
        return "-"
    if not isinstance(value, float) or not (
        name.startswith(("bytes", "clock")) or name in _TO_TARGET
    ):
        return figure(value) + ("" if pd.isna(spread) else f" ± {figure(spread)}")
    power = sum(value >= 1000**k for k in range(1, len(_UNITS))) if name.startswith("bytes") else 0
    amounts = [
        each / 1000**power for each in (value, spread) if isinstance(each, float) and each >= 0
    ]
    decimals = 0 if amounts[0] >= 100 else 1
    unit = f" {_UNITS[power]}" * name.startswith("bytes")
    return " ± ".join(f"{each:,.{decimals}f}" for each in amounts) + unit


def pivoted(
    table: pd.DataFrame, by: Sequence[str], figures: Sequence[str], as_text: bool
) -> pd.DataFrame:
    """Returns a row for each method, and a column for each figure under each value of flags `by`.

    Without `as_text`, the figures are numbers, and each has its `_std` beside it.
    """
    flags = shown_flags(table)
    for name in (name for name in by if name not in table or name not in NAMES):
        raise UserError(
            f"--pivot names {name!r}, in which these runs do not differ; they differ in "
            f"{listing(name for name in table if name in NAMES) or 'nothing'}."
        )
    across = [" ".join(filter(None, row)) or "-" for row in table[list(by)].fillna("").to_numpy()]
    methods = labels(flags.drop(columns=list(by), errors="ignore"))
    names = [n for each in figures for n in (each, f"{each}_std") if n in table]
    cells = table[names]
    if as_text:
        cells = pd.DataFrame(
            [{n: _cell(row, n) for n in figures} for row in table.to_dict("records")]
        )
    wide = cells.set_axis(pd.MultiIndex.from_arrays([methods, across])).unstack().swaplevel(axis=1)
    order = [(value, name) for value in sorted(set(across), key=_naturally) for name in cells]
    wide = wide.loc[sorted(set(methods), key=_naturally), order]
    return wide.rename_axis(index="method", columns=[" ".join(by), None])


def _naturally(text: str) -> list[str | float]:
    """A key that sorts the numbers within a text by their values."""
    parts = re.split(r"(\d+\.?\d*(?:e-?\d+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]
