"""Shows an exact fit: its table for a paper, its forest plot, and the curves of its steps."""

from __future__ import annotations

import numpy as np

from fedtrain.reports.canvas import Canvas, literal
from fedtrain.reports.findings import FittedRegression
from fedtrain.tasks.metrics import Metrics

_MOST_TERMS, _MOST_CURVES = 60, 24
_FOREST, _EFFECT = TITLES = ("Forest plot", "Effect of ")  # Its charts' titles begin like this.


def table(regression: Metrics, most: int) -> list[list[str]]:
    """Takes `fit` of a summary, and returns a header and a row for each of `most` terms."""
    ratio, is_penalised = regression["ratio"], bool(regression["ridge"])
    rows = [["term", "estimate", "standard error", ratio or "", "95% interval", "p"]]
    for found in regression["coefficients"][:most]:
        values = np.array([found[name] for name in ("estimate", "low", "high")], float)
        with np.errstate(over="ignore"):
            shown, low, high = map(_digits, np.exp(values) if ratio else values)
        p_value = found["p_value"]
        p = "-" if p_value is None else "<0.001" if p_value < 0.001 else f"{p_value:.3f}"
        estimate, error = (_digits(found[name]) for name in ("estimate", "std_error"))
        rows.append([found["term"], estimate, error, shown, f"{low} to {high}", p])
    is_shown = [True, True, not is_penalised, bool(ratio), not is_penalised, not is_penalised]
    return [[cell for cell, shown in zip(row, is_shown) if shown] for row in rows]


def _digits(value: float | None) -> str:
    return "-" if value is None else f"{value:#.4g}".rstrip(".")


def method(regression: Metrics) -> str:
    """Says in a few sentences how the estimates are to be read."""
    errors = f"The standard errors are {regression['errors']}."
    if regression["ridge"]:
        errors = (
            f"It has a ridge penalty of {regression['ridge']:g}, which shrinks the estimates, so "
            "it gives no errors or p-values."
        )
    levels = ", ".join(f"{name}={level}" for name, level in regression["references"].items())
    references = f" The reference levels are {levels}." * bool(levels)
    return f"A number's term is for one unit of it. {errors}{references}"


def draw(canvas: Canvas, regression: FittedRegression) -> None:
    shown, name = regression.table[regression.stands_alone], regression.ratio or "estimate"
    if len(shown):
        more = f", of the first {_MOST_TERMS} terms" * (len(shown) > _MOST_TERMS)
        shown, interval = shown[:_MOST_TERMS], " with its 95% interval" * (not regression.ridge)
        values = shown[["estimate", "low", "high"]].to_numpy().T
        estimates, lows, highs = np.exp(values.clip(-20, 20)) if regression.ratio else values
        axes = canvas.rows(_FOREST + more, name + interval, list(shown.term), 0.2)
        axes.axvline(float(bool(regression.ratio)), color="grey", linewidth=0.8)
        axes.hlines(np.arange(len(shown)), lows, highs)
        axes.plot(estimates, np.arange(len(shown)), "s", markersize=4)
        axes.set_xscale("log" if regression.ratio else "linear")
    for column, (x, effects) in list(regression.curves.items())[:_MOST_CURVES]:
        against = f"{regression.ratio or 'difference'} against the mean"
        axes = canvas.new(_EFFECT + column, literal(column), against)
        axes.axhline(float(bool(regression.ratio)), color="grey", linewidth=0.8)
        axes.plot(x, np.exp(effects.clip(-20, 20)) if regression.ratio else effects)
        axes.set_yscale("log" if regression.ratio else "linear")
