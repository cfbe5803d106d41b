"""Draws the charts of the test: curves, residuals or forecasts, and permutation importance."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fedtrain.data.tables import times
from fedtrain.reports import examples
from fedtrain.reports.canvas import Canvas, literal
from fedtrain.reports.findings import Findings, Rows
from fedtrain.serving import importance
from fedtrain.tasks import Task
from fedtrain.tasks.rankings import Levels, Ranking

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS, _MOST_FORECASTS, _MOST_CURVES, _MOST_COLUMNS = 3000, 150, 10, 15


def draw(canvas: Canvas, findings: Findings) -> None:
    task, rows, sums = findings.task, findings.rows, findings.sums
    if sums.ranking:
        _ranking_curves(canvas, task, sums.ranking, findings)
        _calibration(canvas, task, sums.ranking.calibration())
    # With fewer classes the page shows a table instead.
    if len(findings.test.get("confusion_matrix", ())) > 30:
        axes = canvas.new("Confusion matrix", "predicted", "true")
        axes.imshow(np.array(findings.test["confusion_matrix"], float), "Blues")
    if rows is None:
        return
    examples.draw(canvas, rows)
    first = slice(_MOST_POINTS)
    if pairs := task.observed_and_predicted(rows.labels[first], rows.outputs[first]):
        if rows.data.schema.window:
            _forecast(canvas, task, rows)
        truth, guess = pairs
        axes = canvas.new("Residuals", f"prediction{_of_first(task)}", "label - prediction")
        axes.plot(guess, truth - guess, ".", alpha=0.4)
        axes.axhline(0, color="black", linewidth=0.8)
    if (rises := importance.by_column(rows.model, rows.data)) is not None:
        rises, meaning = rises[:_MOST_COLUMNS], "rise of the loss when shuffled"
        canvas.bars("Permutation importance", meaning, list(rises.index), {"": rises.to_numpy()})


def _diagonal(axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=0.8)


def _of_first(task: Task) -> str:
    return f" of{literal(task.label_names[0], 30)}" if task.label_names else ""


def _ranking_curves(canvas: Canvas, task: Task, ranking: Ranking, findings: Findings) -> None:
    """Draws the commonest classes. A dot marks where the model's decision lies."""
    scores = list(findings.test["per_class"].values())
    # The steps of a curve would show the size of a class whose count is withheld.
    columns = [(n, k) for n, k in enumerate(task.scored_classes) if scores[k]["support"]]
    columns.sort(key=lambda pair: -scores[pair[1]]["support"])
    curves = {k: ranking.levels(column) for column, k in sorted(columns[:_MOST_CURVES])}
    curves = {k: levels for k, levels in curves.items() if levels.has_both}
    if not curves:
        return
    roc = canvas.new("ROC curve", "false positive rate", "recall")
    precision = canvas.new("Precision and recall", "recall", "precision")
    _diagonal(roc)
    for number, (k, levels) in enumerate(curves.items()):
        colour, label, at = f"C{number}", literal(task.classes[k], 20), _thinned(levels)
        rates, recalls = (
            np.append(0, v[at]) for v in (levels.false_positive_rates, levels.recalls)
        )
        roc.plot(rates, recalls, color=colour, label=label)
        precision.step(
            recalls,
            np.append(levels.precisions[0], levels.precisions[at]),
            color=colour,
            label=label,
        )
        own = scores[k]
        if task.decided_classes and None not in own.values() and own["tp"] + own["fp"]:
            roc.plot(own["fp"] / (own["fp"] + own["tn"]), own["recall"], "o", color=colour)
            precision.plot(own["recall"], own["precision"], "o", color=colour)
    precision.set_ylim(-0.03, 1.03)
    for title in ("ROC curve", "Precision and recall"):
        canvas.legend(title, len(curves))
    if len(task.decided_classes) == 1:
        _decision_curve(canvas, *curves.values())


def _decision_curve(canvas: Canvas, levels: Levels) -> None:
    """Draws the net benefit of treating by the model, beside that of treating all and none."""
    share = levels.positives.sum() / (levels.positives + levels.negatives).sum()
    thresholds = np.linspace(0.01, 0.95, 95) * min(1, 10 * share)
    axes = canvas.new("Decision curve", "probability from which one treats", "net benefit")
    axes.plot(thresholds, levels.net_benefits(thresholds), label="by the model")
    of_all = share - (1 - share) * thresholds / (1 - thresholds)
    axes.plot(thresholds, of_all, color="grey", linewidth=0.8, label="treat all")
    axes.plot(thresholds, 0 * thresholds, color="black", linewidth=0.8, label="treat none")
    axes.set_ylim(-0.15 * share, 1.1 * share)
    canvas.legend("Decision curve", 3)


def _thinned(levels: Levels) -> np.ndarray:
    return np.unique(np.linspace(0, len(levels.cuts) - 1, _MOST_POINTS).astype(int))


def _calibration(canvas: Canvas, task: Task, bins: np.ndarray) -> None:
    """Draws one calibration curve for all labels. A dot's area is its bin's share of the rows."""
    rows, expected, hits = bins.sum(axis=0)[bins.sum(axis=0)[:, 0] > 0].T
    of = "" if task.decided_classes else " of the likeliest class"
    axes = canvas.new("Calibration", f"probability{of}", "share that came true")
    _diagonal(axes)
    axes.plot(expected / rows, hits / rows)
    axes.scatter(expected / rows, hits / rows, 6 + 200 * rows / rows.sum())


def _forecast(canvas: Canvas, task: Task, rows: Rows) -> None:
    """Draws the latest test forecasts of the client that has the most, in order of time."""
    data, examples, last_y = rows.data, rows.data.test_examples, rows.data.test_last_y
    assert examples.times is not None and last_y is not None and data.schema.window
    series = examples.files if data.schema.reading.get("partition") else examples.clients
    places, title = np.arange(len(data.test)), "Forecast"
    if series is not None:
        client = pd.Series(series[data.test]).value_counts().index[0]
        places, title = np.flatnonzero(series[data.test] == client), f"Forecast for {client}"
    places = places[-_MOST_FORECASTS:]
    when = (examples.times + examples.clock_offsets)[
        data.test[places] + data.schema.reading["ahead"]
    ]
    is_dated = times.are_dates(data.schema.time_formats)
    axes = canvas.new(title, "" if is_dated else "time", f"label{_of_first(task)}", is_dated)
    x = (when * 1e3).astype("datetime64[ms]") if is_dated else when
    for name, values, colour, width in (
        ("last value", last_y, "C1", 0.7),
        ("true", rows.labels, "black", 1.2),
        ("forecast", rows.outputs, "C0", 1.2),
    ):
        axes.plot(x, task.unscaled(values[places])[:, 0], label=name, color=colour, linewidth=width)
    canvas.legend(title, 3)
