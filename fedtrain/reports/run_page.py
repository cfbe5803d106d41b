"""Writes report.html, a single page that needs no network and runs no script."""

from __future__ import annotations

import shlex
from typing import Any

from fedtrain.config.options import flag_text
from fedtrain.data.dataset import Dataset
from fedtrain.reports import baselines, charts, drawing
from fedtrain.reports.findings import Findings
from fedtrain.reports.names import by_model, client_columns, model_names
from fedtrain.runs import storage
from fedtrain.runs.callbacks import Record
from fedtrain.runs.directory import RunDirectory

_MOST_BASELINES = 100


def begin_report(history: list[Record], data: Dataset, step_name: str) -> None:
    """Starts drawing the training charts, so that this overlaps with the export and the test."""
    if drawing.has_helper():
        drawing.begin(charts.of_training(history, data, step_name))


def write_report(
    run: RunDirectory,
    summary: dict[str, Any],
    history: list[Record],
    findings: Findings,
    notices: list[str],
) -> None:
    drawn = charts.of_run(summary, history, findings)
    drawing.begin([*drawn.values()])  # The helper then draws while Jinja is being imported.
    from fedtrain.reports import pages  # Bad input need not wait for Jinja's import.

    options = {name: value for name, value in summary["options"].items() if value != ()}
    flags = [f"--{name}={flag_text(value)}" for name, value in options.items() if value is not None]
    command = ["serve"] if summary["engine"] == "sites" else []
    page = pages.render(
        "run.html",
        title=f"{summary['backend']}: {run.path.absolute().name}",
        summary=summary,
        notices=notices,
        spreads=by_model(summary["per_client"] or {}),
        models=model_names(summary),
        clients=_worst_clients(findings, summary),
        baselines=summary["baselines"] and baselines.table(summary, _MOST_BASELINES),
        verdict=summary["baselines"] and baselines.verdict(summary, _MOST_BASELINES),
        charts=dict(zip(drawn, drawing.as_pngs([*drawn.values()]), strict=True)),
        options={k: "a Python object" if v is None else flag_text(v) for k, v in options.items()},
        command=shlex.join(["python", "-m", "fedtrain.main", *command, *flags]),
        is_repeatable=None not in options.values(),
    )
    storage.write_text(run.report, page)


def _worst_clients(findings: Findings, summary: dict[str, Any]) -> list[list[object]]:
    """Returns a header and the ten worst clients, unless the baselines' table shows them all."""
    task, clients = findings.task, findings.clients.table
    if clients is None or (summary["baselines"] and len(clients) <= _MOST_BASELINES):
        return []
    worst_first = clients.sort_values(task.headline, ascending=task.higher_is_better)
    columns = {"client": "client", "test_examples": "test examples", **client_columns(summary)}
    rows = worst_first[:10].astype(object).where(worst_first[:10].notna(), None)[list(columns)]
    return [list(columns.values()), *rows.to_numpy().tolist()]
