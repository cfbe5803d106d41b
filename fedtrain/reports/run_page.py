"""Writes report.html, a single page that needs no network and runs no script."""

from __future__ import annotations

import shlex
from typing import Any

from fedtrain.config import DEFAULTS
from fedtrain.config.options import flag_text
from fedtrain.config.sites import SiteSettings
from fedtrain.data.dataset import Dataset
from fedtrain.reports import baselines, charts, drawing, flow, privacy, regressions
from fedtrain.reports.evaluation_page import side_by_side
from fedtrain.reports.findings import Findings
from fedtrain.reports.names import by_model, client_columns, main_metrics, model_names
from fedtrain.runs import storage
from fedtrain.runs.callbacks import Record
from fedtrain.runs.directory import RunDirectory
from fedtrain.tasks.metrics import Metrics

_MOST_BASELINES, _MOST_TERMS = 100, 200
# Where one of these applies to a run, its default does something too.
_ACTIVE_DEFAULTS = (
    "backend", "seed", "data", "validation_fraction", "model", "rounds", "local_epochs",
    "proximal_strength", "server_optimizer", "server_momentum", "server_adaptivity", "ahead",
    "dirichlet_alpha", "shards_per_client", "synthetic_alpha", "synthetic_beta", "final_rate_share",
    "delta", "missing", "secure_aggregation",
)  # fmt: skip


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

    options = {n: value for n, value in summary["options"].items() if _had_effect(n, value)}
    if not findings.regression and "steps" in summary["options"]:
        options["steps"] = summary["options"]["steps"]
    flags = [f"--{name}={flag_text(value)}" for name, value in options.items() if value is not None]
    command = ["serve"] if "sites" in summary else []
    fit, pictures = (
        summary.get("fit"),
        dict(zip(drawn, drawing.as_pngs([*drawn.values()]), strict=True)),
    )
    of_the_fit = [title for title in pictures if title.startswith(regressions.TITLES)]
    page = pages.render(
        "run.html",
        title=f"{summary['backend']}: {run.path.absolute().name}",
        summary=summary,
        scores=main_metrics(summary),
        flow=summary["data"]["flow"]
        and flow.lines(summary["data"]["flow"], summary["data"]["rows"]),
        coefficients=fit and regressions.table(fit, _MOST_TERMS),
        method=fit and regressions.method(fit),
        notices=notices,
        spending="clients" in (summary["privacy"] or ())
        and privacy.by_client(summary["privacy"], _MOST_BASELINES),
        spreads=by_model(summary["per_client"] or {}),
        models=model_names(summary),
        clients=_worst_clients(findings, summary),
        baselines=summary["baselines"] and baselines.table(summary, _MOST_BASELINES),
        verdict=summary["baselines"] and baselines.verdict(summary, _MOST_BASELINES),
        by_site=findings.clients.by_site and side_by_side(findings.clients.by_site),
        of_the_fit={title: pictures[title] for title in of_the_fit},
        charts={title: picture for title, picture in pictures.items() if title not in of_the_fit},
        options={
            name: "a Python object" if value is None else flag_text(value)
            for name, value in options.items()
            if name not in _idle(summary)
        },
        command=shlex.join(["python", "-m", "fedtrain.main", *command, *flags]),
        is_repeatable=None not in options.values(),
    )
    storage.write_text(run.report, page)


def _had_effect(name: str, value: object) -> bool:
    """Whether a setting shaped the run. Most defaults only say that something is not in use."""
    default = DEFAULTS[name] if name in DEFAULTS else getattr(SiteSettings, name)
    return value is None or value != default or (name in _ACTIVE_DEFAULTS and value != ())


def _idle(summary: Metrics) -> set[str]:
    """Returns the settings that belong into the command, although they did nothing in this run."""
    options, rows = summary["options"], summary["data"]["rows"]
    idle = {name for name, value in options.items() if value == 0 and not name.endswith("seed")}
    if not options.get("stragglers"):
        idle.add("straggler_policy")
    if "fit" in summary and not (rows["validation"] or rows["test"] or options["ridge"] == "auto"):
        idle |= {"seed", "data_seed"}
    # To turn off what is on by default is a choice, and so is worth showing.
    return {name for name in idle if not DEFAULTS.get(name, getattr(SiteSettings, name, None))}


def _worst_clients(findings: Findings, summary: dict[str, Any]) -> list[list[object]]:
    """Returns a header and the ten worst clients, unless the baselines' table shows them all."""
    task, clients = findings.task, findings.clients.table
    if clients is None or (summary["baselines"] and len(clients) <= _MOST_BASELINES):
        return []
    worst_first = clients.sort_values(findings.clients.main_column, ascending=task.higher_is_better)
    columns = {"client": "client", "test_examples": "examples", **client_columns(summary)}
    rows = worst_first[:10].astype(object).where(worst_first[:10].notna(), None)[list(columns)]
    return [list(columns.values()), *rows.to_numpy().tolist()]
