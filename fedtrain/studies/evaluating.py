"""Scores a trained model on all the rows of a federation, and writes `evaluate --output`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedtrain.config import Config
from fedtrain.data.rows import Part
from fedtrain.errors import UserError
from fedtrain.federation import client_results, groups, participants
from fedtrain.federation.base import Federation, Study
from fedtrain.federation.client import Client
from fedtrain.federation.evaluation import Evaluation, Model
from fedtrain.federation.trained_weights import TrainedWeights
from fedtrain.migrations import reading
from fedtrain.reports import evaluation_page
from fedtrain.reports.findings import Findings, Rows
from fedtrain.runs import spreadsheet, storage
from fedtrain.serving import exported
from fedtrain.shipping.model import Predictor
from fedtrain.studies.folders import check_folder
from fedtrain.tasks.metrics import Metrics

_SUMMARY, _CLIENTS, _REPORT = FILES = ("summary.json", "clients.csv", "report.html")
# These say what a model's label and examples are. How a file is written is each site's own matter.
_READING = (
    "label", "task", "label_map", "event_column", "event_value", "exposure_column", "time_column",
    "window", "ahead", "tokens", "sequence_length", "text_columns",
)  # fmt: skip


class ExportedOutputs(Model):
    """Runs the export itself, once, on rows that are in this process."""

    round = 0

    def __init__(self, model: Predictor) -> None:
        self._model = model
        self._outputs: np.ndarray | None = None

    def outputs(self, client: Client, part: Part) -> np.ndarray:
        if self._outputs is None:
            self._outputs = self._model.logits(*client.rows.part(part))
        return self._outputs


def config_for_sites(model: Predictor, options: Mapping[str, object]) -> Config:
    """Returns the options from which a site builds the same model. It is sent no SavedModel."""
    schema = model.schema
    if not reading.can_be_read_anew(schema):
        raise UserError(
            f"{model.folder} reads its cells as an earlier release did, and sites cannot do that. "
            "Train it anew, or let each site run evaluate with --data."
        )
    given = {name: schema.reading.get(name) for name in _READING} | model.model_options()
    for column in (column for column in schema.columns if column.encoder):
        given["text_encoder"] = column.encoder
        given["text_revision"] = column.encoder_revision or None
        given["text_pooling"] = column.encoder_pooling or None
    return Config.from_applicable(**{**given, "input_shape": schema.shape, **options}).resolved()


def evaluate(
    model: Predictor, config: Config, federation: Federation, output: Path | None
) -> Metrics:
    """Returns the metrics, with those of each group under `groups`."""
    if output:
        check_folder(output, FILES, "--output")
    schema, task = model.schema, model.schema.task
    model.note_local_layers()
    with federation.connected(), reading.for_model(schema):
        federation.read_for_model(config, schema)
        found, sizes = groups.find(federation, "test")
        federation.study = Study.of_a_test(int(sizes.rows.sum()))
        scored: Model = ExportedOutputs(model)
        if not federation.has_rows:
            scored = TrainedWeights(0, tuple(exported.read_weights(model.folder)["weights"]))
        evaluation = Evaluation(federation, scored, found)
        results = evaluation.results("test", task)
        test = results.metrics(with_intervals=True, min_count=federation.min_count)
        if config.group_by:
            test["groups"] = evaluation.metrics_by_group(task, sizes)
        clients = client_results.ClientResults()
        if output or (config.metrics and not federation.has_rows):
            clients = client_results.test_each_client(federation, scored, task)
        if clients.own_metrics:
            test["per_site"] = clients.own_metrics
        if output:
            rows = None
            if federation.has_rows:
                data = federation.data
                rows = Rows(data, data.test_y, scored.outputs(federation.pooled, "test"), model)
            flow = participants.count(federation, found)
            findings = Findings(task, {"flow": flow}, test, clients, results.sums, rows)
            _write(output, findings, model.folder, config)
        federation.end()
    return test


def _write(folder: Path, findings: Findings, export: Path, config: Config) -> None:
    summary = {
        "model": str(export),
        "task": findings.task.name,
        "engine": None,
        "classes": list(findings.task.classes) or None,
        "group_by": config.group_by,
        "test": findings.test,
        "approximate": findings.sums.uncertainties(),
        "per_client": findings.clients.spread,
        "sites": {site: {"test": own} for site, own in findings.clients.by_site.items()},
        "data": findings.description,
    }
    with spreadsheet.writing(folder / _SUMMARY):
        if findings.clients.table is not None:
            spreadsheet.write_csv(folder / _CLIENTS, findings.clients.table)
        evaluation_page.write(folder / _REPORT, summary, findings)
        storage.write_json(folder / _SUMMARY, summary)
