"""Draws the charts of a report that show how training went and how the clients differ."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from fedtrain.data.dataset import Dataset
from fedtrain.reports import regressions, results
from fedtrain.reports.canvas import Canvas, literal, shortened
from fedtrain.reports.drawing import Chart
from fedtrain.reports.findings import Findings
from fedtrain.reports.names import client_columns, in_words, test_heading
from fedtrain.runs.callbacks import Record
from fedtrain.tasks import Task
from fedtrain.tasks.metrics import Metrics

_MOST_CLIENTS, _MOST_BARS = 100, 24


def curve(history: list[Record], group: str, name: str) -> tuple[list[int], list[float]]:
    points = [record for record in history if record.get(group, {}).get(name) is not None]
    return [record["step"] for record in points], [record[group][name] for record in points]


def of_run(summary: dict[str, Any], history: list[Record], findings: Findings) -> dict[str, Chart]:
    canvas, unit, task = Canvas(), "round" if summary["engine"] else "step", findings.task
    if findings.regression:
        regressions.draw(canvas, findings.regression)
    else:
        _curves(canvas, history, task, unit)
    if findings.test["num_examples"]:
        results.draw(canvas, findings)
    if findings.rows:
        _label_mix(canvas, findings.rows.data)
    if findings.clients.table is not None:
        _client_bars(canvas, findings, summary)
    if not findings.regression:
        _step_times(canvas, history, unit)
    return canvas.charts


def of_evaluation(summary: dict[str, Any], findings: Findings) -> dict[str, Chart]:
    canvas = Canvas()
    results.draw(canvas, findings)
    if findings.clients.table is not None and len(findings.clients.table) > 1:
        _client_bars(canvas, findings, summary)
    return canvas.charts


def of_training(history: list[Record], data: Dataset, unit: str) -> list[Chart]:
    """Returns those charts of `of_run` that need no test results."""
    canvas = Canvas()
    _curves(canvas, history, data.schema.task, unit)
    _label_mix(canvas, data)
    _step_times(canvas, history, unit)
    return [*canvas.charts.values()]


def _curves(canvas: Canvas, history: list[Record], task: Task, unit: str) -> None:
    for title, name, groups in (
        ("Loss", "loss", ("train", "validation", "global")),
        (f"Validation {in_words(task.headline)}", task.headline, ("validation",)),
        ("Gradient dissimilarity", "dissimilarity", ("global",)),
        ("Privacy spent", "epsilon", ("privacy",)),
    ):
        if lines := {g: points for g in groups if (points := curve(history, g, name))[0]}:
            axes = canvas.new(title, unit, in_words(name))
            for group, points in lines.items():
                axes.plot(*points, marker="." if len(points[0]) < 40 else None, label=group)
            if len(lines) > 1:
                canvas.legend(title, len(lines))


def _step_times(canvas: Canvas, history: list[Record], unit: str) -> None:
    steps = [record["step"] for record in history]
    seconds = np.array([record["seconds"] for record in history]) / np.diff([0, *steps])
    axes = canvas.new("Step times", unit, f"seconds per {unit}")
    axes.semilogy(steps, seconds, ".")


def _client_bars(canvas: Canvas, findings: Findings, summary: Metrics) -> None:
    clients, task = findings.clients.table, findings.task
    assert clients is not None
    score, models = in_words(task.headline), client_columns(summary)
    shown, note = (
        clients.sort_values(findings.clients.main_column, ascending=not task.higher_is_better),
        "",
    )
    if len(shown) > _MOST_BARS:
        half = _MOST_BARS // 2
        shown = pd.concat([shown[:half], shown[-half:]])
        note = f" of the best {half} and the worst {half} of {len(clients):,}"
    values = {words: shown[column].to_numpy(float) for column, words in models.items()}
    canvas.bars(
        test_heading(summary, f"{score} per client"), score + note, list(shown["client"]), values
    )


def _label_mix(canvas: Canvas, data: Dataset) -> None:
    """Draws each client's examples, stacked by class or by fifth of a regression's labels."""
    task = data.schema.task
    if data.clients is None or task.continues_text or task.reconstructs:
        return
    counted = "training " + {"marks": "labels", "mask": "positions"}.get(
        task.label_kind, "examples"
    )
    axes = canvas.new("Label mix per client", "client", counted)
    shown = min(len(data.clients), _MOST_CLIENTS)
    labels = [data.y[data.clients[k]] for k in range(shown)]
    names = [literal(name) for name in task.classes] or [f"fifth {k}" for k in range(1, 6)]
    if task.label_kind == "marks":
        counts = np.array([(y == 1).sum(axis=0) for y in labels])
    elif task.label_kind == "mask":
        counts = np.array([[(y == k).sum() for k in range(len(names))] for y in labels])
    else:
        if not task.classes:
            cuts = np.nanquantile(data.y[data.train, 0], [0.2, 0.4, 0.6, 0.8])
            labels = [np.searchsorted(cuts, y[:, 0]) for y in labels]
        counts = np.array([np.bincount(y, minlength=len(names)) for y in labels])
    if len(names) > 10:
        counts = counts @ (np.arange(len(names))[:, None] * 10 // len(names) == np.arange(10))
        names = [f"classes, tenth {k}" for k in range(1, 11)]
    layers = np.transpose([*counts, counts[-1]])
    axes.stackplot(np.arange(shown + 1) - 0.5, layers, labels=[n[:18] for n in names], step="post")
    axes.set_xlim(-0.5, shown - 0.5)
    if shown <= 6:
        axes.set_xticks(range(shown), shortened(data.clients.names, 40 // shown))
        axes.tick_params("x", labelsize=8)
    else:
        axes.set_xticks(range(0, shown, shown // 5))
    canvas.legend("Label mix per client", len(names))
    if shown < len(data.clients):
        axes.set_xlabel(f"the first {shown} of {len(data.clients):,} clients")
