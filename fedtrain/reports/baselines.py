"""Summarises --baselines: whether each client does better federated than alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedtrain.reports.names import client_columns
from fedtrain.tasks.metrics import Metrics, finite

if TYPE_CHECKING:
    from fedtrain.reports.findings import Findings


def summarised(findings: Findings) -> Metrics | None:
    """Returns the rows of clients.csv, and how many clients fare better or worse than alone."""
    clients, metric = findings.clients.table, findings.task.headline
    if clients is None or not {f"local_{metric}", f"pooled_{metric}"} & set(clients):
        return None
    rows = [
        {name: finite(v) if isinstance(v, float) else v for name, v in row.items()}
        for row in clients.to_dict("records")
    ]
    if f"local_{metric}" not in clients:
        return {"clients": rows}
    sign = 1 if findings.task.higher_is_better else -1
    gains = sign * (clients[findings.clients.main_column] - clients[f"local_{metric}"])
    counts = {"better": gains > 0, "same": gains == 0, "worse": gains < 0}
    return {"clients": rows, "than_alone": {name: int(c.sum()) for name, c in counts.items()}}


def table(summary: Metrics, most: int) -> list[list[object]]:
    """Returns a header, and a row for each of the `most` clients with the most test examples."""
    columns, rows = client_columns(summary), summary["baselines"]["clients"]
    rows = sorted(rows, key=lambda row: -row["test_examples"])[:most] if len(rows) > most else rows
    body = [[str(r["client"]), r["test_examples"], *(r[name] for name in columns)] for r in rows]
    return [["client", "test examples", *columns.values()], *body]


def verdict(summary: Metrics, most: int) -> str:
    found, sentences = summary["baselines"], []
    if len(found["clients"]) > most:
        sentences.append(f"These are the {most} with the most test examples; clients.csv has all.")
    if counts := found.get("than_alone"):
        sentences.append(
            f"Joining is better than training alone for {counts['better']} client(s), the same for "
            f"{counts['same']}, and worse for {counts['worse']}. With few test examples, a "
            "difference may be chance."
        )
    return " ".join(sentences)
