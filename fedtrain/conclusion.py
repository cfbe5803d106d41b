"""The end of a run: chooses the thresholds, exports, tests and reports."""

from __future__ import annotations

import dataclasses
import time
from typing import TYPE_CHECKING

from fedtrain.config import Config
from fedtrain.federation import client_results
from fedtrain.federation.base import Federation
from fedtrain.federation.evaluation import Evaluation
from fedtrain.federation.local_model import LocalModel
from fedtrain.federation.private.evaluation import NoisyEvaluation
from fedtrain.migrations import reading
from fedtrain.reports import notices
from fedtrain.reports.findings import Findings, Rows, describe
from fedtrain.reports.run_page import begin_report, write_report
from fedtrain.reports.summary import summarise
from fedtrain.runs import identity, keras_compatibility, noise_key, spreadsheet, storage
from fedtrain.runs.callbacks import Record
from fedtrain.runs.checkpoints import Checkpoint, Checkpoints
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.early_stopping import BestModel, Stopping
from fedtrain.serving import exported, weak_results
from fedtrain.tasks import thresholds
from fedtrain.tasks.metrics import Metrics

if TYPE_CHECKING:
    from fedtrain.trainer import Backend


def checkpoint_to_export(run: RunDirectory, config: Config) -> Checkpoint:
    best = BestModel(run.checkpoints, config.select(Stopping)).read()
    return best or Checkpoints(run.checkpoints).latest()


def conclude(
    backend: Backend,
    federation: Federation,
    run: RunDirectory,
    history: list[Record],
    started: float,
) -> Metrics:
    """Returns the summary. That is written last, and marks the run as finished."""
    from fedtrain.serving.export import write_export

    config, task, k = backend.config, federation.schema.task, federation.min_count
    shows_rows = federation.has_rows and not config.protects_rows
    if shows_rows and not config.is_exact_fit:
        begin_report(history, federation.data, config.step_name)
    chosen = checkpoint_to_export(run, config)
    servable, model = backend.trained_model(run, chosen)
    task, regression = backend.trained_task(task, chosen), backend.regression(chosen)
    evaluation: Evaluation | NoisyEvaluation = (
        NoisyEvaluation(federation, model, run)
        if config.protects_rows
        else Evaluation(federation, model)
    )
    validation, matrix = None, {}
    if thresholds.is_chosen_later(config.threshold):
        found = evaluation.results("validation", task).sums
        task = thresholds.chosen(task, str(config.threshold), found, min_count=k)
        validation = evaluation.metrics("validation", task)
    elif regression and federation.study.rows["validation"]:  # Its steps are not validated.
        validation = evaluation.metrics("validation", task)
    elif task.label_kind == "class" and not (regression or config.record_confusion_matrix):
        matrix = {"confusion_matrix": evaluation.metrics("validation", task)["confusion_matrix"]}
    schema = dataclasses.replace(federation.schema, task=task)
    notes = export_notes(
        config, backend.checks.reference_outputs, servable.local_layers, backend.export_holds
    )
    run.delivered.unlink(missing_ok=True)
    with reading.for_model(schema):
        write_export(run.export, servable, schema, notes)

    results, rows = evaluation.results("test", task), None
    test = results.metrics(with_intervals=True, min_count=k)
    noise_key.delete(run)
    if shows_rows and isinstance(model, LocalModel):
        data = dataclasses.replace(federation.data, schema=schema)
        rows = Rows(data, data.test_y, model.outputs(federation.pooled, "test"), model.exported)
        weak_results.compare_with_a_constant(data, rows.outputs, test, config)
    weak_results.warn(task, test)
    clients = client_results.ClientResults()
    if not config.protects_rows:  # A client's own figures would cost its budget a second time.
        clients = client_results.test_each_client(federation, model, task)
    run.clients.unlink(missing_ok=True)
    if clients.table is not None:
        sizes = "train_examples" if federation.study.scores_training_rows else "test_examples"
        spreadsheet.write_csv(run.clients, clients.table.rename(columns={"test_examples": sizes}))
    if clients.own_metrics:
        test["per_site"] = clients.own_metrics

    if regression:
        spreadsheet.write_csv(run.coefficients, regression.table)

    description = describe(schema, federation.study)
    findings = Findings(task, description, test, clients, results.sums, rows, regression)
    options = federation.command_options(identity.portable_options(config))
    last = Checkpoints(run.checkpoints).steps()[-1]
    summary = summarise(config, options, history, last, chosen.step, findings, federation.study)
    summary["algorithm"] = backend.algorithm_name
    summary["personal_models"] = model.is_personal
    summary["local_layers"] = notes.local_layers
    summary["validation"] = validation or (summary["validation"] and summary["validation"] | matrix)
    if federation.study.scores_training_rows:
        summary["train"], summary["test"] = test, task.score(*task.no_rows()) | {"intervals": {}}
    if config.private:
        stated = {"unit": config.privacy_unit, **(summary["privacy"] or {})}
        summary["privacy"] = stated | backend.privacy_spent(run, last)
        summary["privacy"]["protected"] = run.has_secret_noise
    summary["timings"]["compile_seconds"] = backend.compile_seconds
    summary["timings"]["last_attempt_seconds"] = time.perf_counter() - started
    write_report(run, summary, history, findings, notices.announced(config, run, summary, history))
    storage.write_json(run.summary, summary)
    return storage.read_json(run.summary)


def export_notes(
    config: Config,
    reference_outputs: keras_compatibility.ReferenceOutputs,
    local_layers: tuple[str, ...],
    export_holds: str,
) -> exported.Notes:
    """Returns an export's notes. `export_holds` says what it has in place of `local_layers`."""
    inherited = exported.read_notes(config.warm_start).private if config.warm_start else False
    local = {"names": local_layers, "export_holds": export_holds}
    has_columns = config.feature_columns is not None
    options = identity.portable_options(config)
    model = {name: options[name] for name in exported.MODEL_OPTIONS if name in options}
    return exported.Notes(
        config.private or inherited,
        has_columns,
        local if local_layers else None,
        reference_outputs,
        model,
    )
