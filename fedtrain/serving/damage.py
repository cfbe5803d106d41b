"""Finds out whether a finished run's results are whole, so that it can write them again if not."""

from __future__ import annotations

import logging

import pandas as pd

from fedtrain.errors import UserError
from fedtrain.runs import storage
from fedtrain.runs.directory import RunDirectory
from fedtrain.serving import exported
from fedtrain.serving.predictor import ExportedModel
from fedtrain.tasks.metrics import Metrics

log = logging.getLogger(__name__)


def summary_if_whole(run: RunDirectory, step: int) -> Metrics | None:
    """Returns the summary of a run that has finished by `step`, unless a result is damaged."""
    try:
        summary = run.finished_summary(step)
        if summary:
            _check_export(run)
            _check_other_files(run, summary)
    except storage.Damaged as damage:
        log.warning("%s, so the results are written again from the checkpoint.", damage.finding)
        return None
    return summary


def _check_export(run: RunDirectory) -> None:
    if not (run.export / exported.SCHEMA_FILE).is_file():
        raise storage.Damaged(run.export, "it is missing, wholly or in part")
    exported.read_weights(run.path)
    model = ExportedModel(run.path)
    try:
        model.saved_model  # noqa: B018
    except storage.Damaged:
        raise
    except UserError:  # A newer TensorFlow made it, so this one cannot tell.
        pass


def _check_other_files(run: RunDirectory, summary: Metrics) -> None:
    """Checks that the report, the flags and clients.csv are not cut short. They may be absent."""
    for path, end in ((run.report, b"</html>"), (run.flags, b"\n"), (run.clients, b"\n")):
        if path.exists() and not path.read_bytes().endswith((end, end + b"\n")):
            raise storage.Damaged(path, "it is cut short")
    if terms := (summary.get("fit") or {}).get("coefficients"):
        written = run.coefficients.read_bytes() if run.coefficients.exists() else b""
        if not written.endswith(b"\n") or written.count(b"\n") <= len(terms):
            raise storage.Damaged(run.coefficients, "it is missing or cut short")
    if run.clients.exists() and summary["per_client"]:
        rows = len(pd.read_csv(run.clients, usecols=[0], skip_blank_lines=False))
        spreads = (each for name, each in summary["per_client"].items() if name != "metric")
        if rows < max(each["clients"] for each in spreads):
            raise storage.Damaged(run.clients, "it is cut short")
