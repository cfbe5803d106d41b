"""The backend that fits a regression exactly, on one file or across sites."""

from __future__ import annotations

import dataclasses
import time

import numpy as np

from fedtrain.backends.newton import estimates, questions, solver
from fedtrain.backends.newton.design import Design
from fedtrain.backends.newton.estimates import Fit
from fedtrain.data.rows import PARTS
from fedtrain.errors import RunError, UserError
from fedtrain.federation.base import Begin, Federation
from fedtrain.federation.evaluation import Model
from fedtrain.federation.local_model import ClientOutputs, LocalModel
from fedtrain.models import checks
from fedtrain.reports.findings import FittedRegression
from fedtrain.runs.callbacks import Record
from fedtrain.runs.checkpoints import Checkpoint, Checkpoints, Snapshot
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.recorder import Recorder
from fedtrain.serving import exported
from fedtrain.serving.export import Servable
from fedtrain.system.signals import StopSignals
from fedtrain.tasks import Task
from fedtrain.trainer import Backend


class NewtonBackend(Backend):
    export_holds = "the weighted mean of the clients' intercepts"

    def __init__(self, federation: Federation) -> None:
        self.config, self.checks = federation.config, checks.of_no_users_model()
        self._federation, self._schema = federation, federation.schema
        self._design = Design.of(self.config, self._schema, federation.training_clients)
        self._solver = solver.Solver(federation, self._design)
        if not federation.has_rows:
            self._check_rows_per_term()
        federation.begin(Begin())

    def _check_rows_per_term(self) -> None:
        """Says early and by name what the sites' gates would refuse."""
        study, terms = self._federation.study, len(self._solver.terms)
        sizes = {site: study.site_rows[site]["train"] for site in self._federation.training_clients}
        sizes = {"all sites": sum(sizes.values())} if self._federation.is_masked else sizes
        for where, rows in sizes.items():
            if rows < questions.ROWS_PER_TERM * terms:
                raise UserError(
                    f"The fit has {terms} terms, but there are {rows} training rows at {where}. A "
                    f"Hessian needs {questions.ROWS_PER_TERM} rows for each term, or it would give "
                    "them away. Leave columns out, or lower --num_buckets."
                )

    def train(
        self, run: RunDirectory, start: int, recorder: Recorder, signals: StopSignals
    ) -> None:
        checkpoints, config, since = Checkpoints(run.checkpoints), self.config, time.perf_counter()
        stored = checkpoints.read(start).groups
        if "covariance" in stored:
            return
        first = self._solver.at(np.zeros(len(self._solver.terms)))
        ridge = float(stored["ridge"][0]) if stored else self._ridge()
        self._solver.refuse_collinear_terms(first.hessian, ridge)
        resumed = self._solver.at(stored["coefficients"][0]) if stored else first
        steps = self._solver.steps(resumed, ridge, first.hessian)
        for number, (point, has_converged) in zip(range(start + 1, config.steps + 1), steps):
            groups = {"coefficients": [point.coefficients], "ridge": [np.array(ridge)]}
            if has_converged:
                fit = estimates.completed(self._federation, self._design, point, ridge)
                groups = fit.as_groups()
            with signals.held():
                recorder.record(self._record(number, point, time.perf_counter() - since))
                recorder.flush()
                checkpoints.save(number, Snapshot(groups))
            since = time.perf_counter()
            if recorder.stop_requested:
                return

    def _ridge(self) -> float:
        if isinstance(self.config.ridge, str):
            return solver.best_ridge(self._federation, self._design)
        return self.config.ridge

    def _record(self, step: int, point: solver.Point, seconds: float) -> Record:
        likelihood = self._schema.task.likelihood()
        loss = point.loss / point.weight
        loss *= 2 * likelihood.scale**2 if likelihood.estimates_variance else 1
        sites = {"reported": list(self._federation.training_clients), "left_out": []}
        record: Record = {"step": step, "seconds": seconds, "train": {"loss": loss}}
        return record if self._federation.has_rows else record | {"sites": sites}

    def _fit(self, checkpoint: Checkpoint) -> Fit:
        if "covariance" not in checkpoint.groups:
            raise RunError(
                f"The fit has not converged after {checkpoint.step} step(s), so there is no model. "
                "Repeat the command with more --steps to go on."
            )
        return Fit.from_groups(checkpoint.groups)

    def trained_task(self, task: Task, checkpoint: Checkpoint) -> Task:
        fit = self._fit(checkpoint)
        return task.with_baseline_hazard(fit.times.tolist(), fit.hazards.tolist())

    def trained_model(self, run: RunDirectory, checkpoint: Checkpoint) -> tuple[Servable, Model]:
        model = estimates.as_weights(
            self._fit(checkpoint), self._design, self._schema, checkpoint.step
        )
        own = questions.OWN_INTERCEPTS * bool(model.offsets)
        servable = dataclasses.replace(model.servable(self.config, self._schema), local_layers=own)
        if not self._federation.has_rows:
            return servable, model
        client, by_client = self._federation.pooled, {}
        for part in PARTS[1:] if own else ():
            examples, rows = client.rows.part(part)
            shared = servable.outputs(dataclasses.replace(client.data, examples=examples), rows)
            offsets = np.array([*model.offsets, 0 * model.offsets[0]])
            by_client[part] = shared + offsets[questions.client_numbers(client, self._design, part)]
        outputs = ClientOutputs(test=by_client.get("test"), validation=by_client.get("validation"))
        return servable, LocalModel(run, servable, outputs)

    def regression(self, checkpoint: Checkpoint) -> FittedRegression:
        fit, terms, likelihood = (
            self._fit(checkpoint),
            self._solver.terms,
            self._schema.task.likelihood(),
        )
        table = estimates.table(fit, terms, self._schema)
        curves = estimates.curves(table, terms, self._schema)
        is_ratio = [
            term.kind != "intercept" and (term.column not in curves or term.kind == "missing")
            for term in terms
        ]
        return FittedRegression(
            likelihood.model, likelihood.ratio, float(fit.ridge), estimates.ERRORS[fit.errors],
            self._design.references, table, np.array(is_ratio), curves,
        )  # fmt: skip

    def hand_over(self, run: RunDirectory, checkpoint: Checkpoint) -> None:
        fit, thresholds = (
            self._fit(checkpoint),
            exported.read_schema(run.export).task.thresholds_in_use,
        )
        model = estimates.as_weights(fit, self._design, self._schema, checkpoint.step)
        baseline = (tuple(fit.times.tolist()), tuple(fit.hazards.tolist()))
        self._federation.deliver(run, questions.ExportFit(model, thresholds, *baseline))
