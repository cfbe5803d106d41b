"""Writes the report of `evaluate --output`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from fedtrain.reports import charts, drawing, flow, notices
from fedtrain.reports.findings import Findings
from fedtrain.reports.names import heading
from fedtrain.runs import storage
from fedtrain.tasks.metrics import Metrics, figure

_MOST_CLIENTS = 100
_NOT_SHOWN = ("positive_class", "threshold", "rounded_to")


def side_by_side(by_name: Mapping[str, Metrics]) -> list[list[str]]:
    """Returns a table with a column for each set of metrics, and each figure with its interval."""

    def cell(metrics: Metrics, name: str) -> str:
        ends = metrics.get("intervals", {}).get(name)
        value, *interval = (_short(v) for v in (metrics.get(name), *(ends or ())))
        return f"{value} ({' to '.join(interval)})" if interval else value

    names = {
        name: None
        for metrics in by_name.values()
        for name, value in metrics.items()
        if isinstance(value, int | float) and name not in _NOT_SHOWN
    }
    rows = [[heading(name), *(cell(each, name) for each in by_name.values())] for name in names]
    return [["", *by_name], *rows]


def _short(value: float | None) -> str:
    return f"{value:.3g}" if isinstance(value, float) and abs(value) < 100 else figure(value)


def write(path: Path, summary: Metrics, findings: Findings) -> None:
    from fedtrain.reports import pages

    drawn, table = charts.of_evaluation(summary, findings), findings.clients.table
    clients: list[list[object]] | list[list[str]] = []
    if findings.clients.by_site:
        clients = side_by_side(findings.clients.by_site)
    elif table is not None and len(table) > 1:
        shown = table[:_MOST_CLIENTS].astype(object)
        clients = [list(map(heading, table)), *shown.where(shown.notna(), None).to_numpy().tolist()]
    groups = summary["test"].get("groups")
    page = pages.render(
        "evaluation.html",
        title=f"Evaluation: {path.parent.absolute().name}",
        summary=summary,
        notices=[notice.text for notice in notices.of_rounding(summary)],
        groups=groups and side_by_side(groups),
        clients=clients,
        flow=flow.lines(summary["data"]["flow"], {"Scored": summary["test"]["num_examples"]}),
        charts=dict(zip(drawn, drawing.as_pngs([*drawn.values()]), strict=True)),
    )
    storage.write_text(path, page)
