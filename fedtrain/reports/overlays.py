"""Draws the curves of several runs in one figure."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedtrain.reports.canvas import literal
from fedtrain.reports.charts import curve
from fedtrain.reports.names import in_words
from fedtrain.reports.run_scores import costs
from fedtrain.runs.result import Result

_CURVES = (
    ("train", "loss"),
    ("validation", "accuracy"),
    ("validation", "dice"),
    ("validation", "micro_f1"),
    ("validation", "rmse"),
    ("validation", "c_index"),
    ("global", "loss"),
    ("global", "dissimilarity"),
)
_UNITS = {"bytes": "bytes sent, up and down", "clock": "simulated time"}
_LINE_STYLES = ("-", "--", ":", "-.")  # Each style is used with all ten colours.


def of_groups(
    names: list[str], groups: list[list[Result]], plot: Sequence[str], x_axis: str
) -> Figure:
    """Draws a line for each group of runs. Rounds and steps get separate rows of charts.

    Args:
      names: the groups' labels.
      groups: the runs that repeat one another.
      plot: the curves, such as `validation_accuracy`. Without any, the usual ones are drawn.
      x_axis: rounds, bytes or clock.
    """
    units = [
        _UNITS.get(x_axis, "round" if runs[0].summary["engine"] else "step") for runs in groups
    ]
    rows = list(dict.fromkeys(units))
    columns = [name.partition("_")[::2] for name in plot] or [
        c for c in _CURVES if any(curve(runs[0].history, *c)[0] for runs in groups)
    ]
    columns = columns or [_CURVES[0]]
    names = names[: 10 * len(_LINE_STYLES)]
    width = max(7.0, 4.8 * len(columns))
    captions = [literal(textwrap.fill(name, int(13 * width)), 600) for name in names]
    height = 3.2 * len(rows) + 0.2 * sum(1 + caption.count("\n") for caption in captions)
    figure = Figure((width, height), layout="constrained")
    grid, lines = figure.subplots(len(rows), len(columns), squeeze=False), []
    for index, (runs, unit) in enumerate(zip(groups[: len(names)], units, strict=False)):
        for axes, (group, name) in zip(grid[rows.index(unit)], columns, strict=True):
            axes.set(xlabel=unit, ylabel=f"{group} {in_words(name)}")
            values = _values(runs, group, name, x_axis)
            _draw(axes, values, f"C{index % 10}", _LINE_STYLES[index // 10])
        lines.append(grid[rows.index(unit), 0].lines[-1])
    figure.legend(lines, captions, loc="outside lower center", fontsize=8, frameon=False)
    return figure


def _values(runs: list[Result], group: str, name: str, x_axis: str) -> pd.DataFrame:
    """Returns a column for each run. Seeds reach other bytes and times, and are interpolated."""
    curves = [pd.Series(*reversed(curve(run.history, group, name)), dtype=float) for run in runs]
    if x_axis not in _UNITS:
        return pd.concat(curves, axis=1).sort_index()
    curves = [
        each.groupby(costs(run)[x_axis][each.index]).last() for each, run in zip(curves, runs)
    ]
    values = pd.concat(curves, axis=1).sort_index().interpolate("index", limit_area="inside")
    return values.dropna()


def _draw(axes: Axes, values: pd.DataFrame, colour: str, line: str) -> None:
    """Draws the mean, in a band of one standard deviation that is clipped to the runs' range."""
    mean, spread = values.mean(axis=1), values.std(axis=1).fillna(0)
    axes.plot(
        mean.index, mean, marker="." if len(mean) < 20 else None, color=colour, linestyle=line
    )
    low, high = ((mean + s * spread).clip(values.min(axis=1), values.max(axis=1)) for s in (-1, 1))
    axes.fill_between(mean.index, low, high, color=colour, alpha=0.15, linewidth=0)
