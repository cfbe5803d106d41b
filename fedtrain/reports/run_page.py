"""report.html: one page that needs no network and runs no script."""

from __future__ import annotations

import shlex
from typing import Any

from fedtrain.config.options import flag_text
from fedtrain.data.dataset import Dataset
from fedtrain.reports.names import by_model
from fedtrain.runs import storage
from fedtrain.runs.callbacks import Record
from fedtrain.runs.directory import RunDirectory
from fedtrain.serving.testing import Testing


def write_report(
    run: RunDirectory,
    summary: dict[str, Any],
    history: list[Record],
    data: Dataset,
    tested: Testing,
) -> None:
    from fedtrain.reports import (
        charts,
        pages,  # Matplotlib is slow to import.
    )

    options = {name: value for name, value in summary["options"].items() if value != ()}
    flags = [f"--{name}={flag_text(value)}" for name, value in options.items() if value is not None]
    page = pages.render(
        "run.html",
        title=f"{summary['backend']}: {run.path.absolute().name}",
        summary=summary,
        spreads=by_model(summary["per_client"] or {}),
        clients=_worst_clients(tested),
        charts=charts.of_run(summary, history, data, tested),
        options={k: "a Python object" if v is None else flag_text(v) for k, v in options.items()},
        command=shlex.join(["python", "-m", "fedtrain.main", *flags]),
        is_repeatable=None not in options.values(),
    )
    storage.write_text(run.report, page)


def _worst_clients(tested: Testing) -> list[dict[str, Any]]:
    if tested.clients is None or tested.spread is None:
        return []
    metric = tested.spread["metric"]
    return tested.clients.sort_values(metric, ascending=metric == "accuracy")[:10].to_dict(
        "records"
    )
