"""Builds the content of summary.json."""

from __future__ import annotations

import importlib.metadata
import platform
import statistics
from typing import Any

from fedtrain.config import Config
from fedtrain.federation.base import Study
from fedtrain.reports import baselines
from fedtrain.reports.findings import Findings
from fedtrain.runs.callbacks import Record
from fedtrain.version import __version__


def summarise(
    config: Config,
    options: dict[str, object],
    history: list[Record],
    step: int,
    exported_step: int,
    findings: Findings,
    study: Study,
) -> dict[str, Any]:
    by_step = {record["step"]: record for record in history}
    libraries = ["tensorflow", "numpy"] + ["tensorflow-federated"] * (config.engine == "tff")
    return {
        "backend": config.backend,
        "engine": config.engine if config.federated else None,
        "step": step,
        "stopped_early": step < config.target_step and not findings.regression,
        "exported_step": exported_step,
        "task": config.task,
        "classes": list(findings.task.classes) or None,
        "test": findings.test,
        "validation": by_step.get(exported_step, {}).get("validation"),
        **({"fit": findings.regression.summarised()} if findings.regression else {}),
        "per_client": findings.clients.spread,
        "baselines": baselines.summarised(findings),
        "privacy": by_step.get(step, {}).get("privacy"),
        "stability_guard": bool(config.stability_guard),
        "guard_factor": _guarded_mean(history, "guard_factor"),
        "learning_rate_used": _guarded_mean(history, "learning_rate"),
        "data": findings.description,
        "options": options,
        "versions": {
            "fedtrain": __version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in libraries},
        },
        "timings": {"train_seconds": sum(record["seconds"] for record in history)},
        **(_of_sites(study, findings, history) if study.site_rows else {}),
    }


def _of_sites(study: Study, findings: Findings, history: list[Record]) -> dict[str, object]:
    sites = {
        site: {
            "rows": rows,
            "rounds": sum(site in record["sites"]["reported"] for record in history),
            "test": None,
            "train" if study.scores_training_rows else "test": findings.clients.by_site.get(site),
            "warnings": [
                {"code": each.code, "column": each.column or None, "text": each.text}
                for each in study.warnings
                if each.client == site
            ],
        }
        for site, rows in study.site_rows.items()
    }
    return {"sites": sites, "approximate": findings.sums.uncertainties()}


def _guarded_mean(history: list[Record], name: str) -> float | None:
    """Returns the mean of a training metric over the steps under the stability guard."""
    values = [record["train"][name] for record in history if "guard_factor" in record["train"]]
    return statistics.fmean(values) if values else None
