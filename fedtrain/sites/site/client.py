"""A site as one client of the run. It takes the simulation's own steps, on its own rows."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedtrain import models
from fedtrain.backends.federated import baselines, finetuning, personal, plans
from fedtrain.backends.federated.engines.compiled import runner_for
from fedtrain.backends.federated.exchange import Exchange
from fedtrain.backends.federated.learner import FederatedData, Learner
from fedtrain.backends.federated.messages import Broadcast
from fedtrain.bridge import Arrays
from fedtrain.bridge.network import Network
from fedtrain.config import Config
from fedtrain.data.dataset import Dataset
from fedtrain.runs import crossing
from fedtrain.runs.client_states import ClientStates
from fedtrain.serving.export import Servable, write_export
from fedtrain.sites import messages
from fedtrain.sites.messages import End, Evaluate, Report, Results, Setup, Sums, Train
from fedtrain.sites.site.folder import States
from fedtrain.sites.site.policy import Refused
from fedtrain.system.refusals import refuse_in_a_new_run
from fedtrain.tasks import Task
from fedtrain.tasks.metrics import finite
from fedtrain.tasks.scoring import Scoring, ScoringSettings, inflation_of
from fedtrain.trainer import export_notes


class Client:
    def __init__(
        self, setup: Setup, values: bytes, config: Config, data: Dataset, states: States,
        min_count: int,
    ) -> None:  # fmt: skip
        """`values` are the run's first weights, from which an algorithm's first state is made."""
        self._number, self._config, self._data = setup.number, config, data
        self._states, self._min_count = states, min_count
        model = models.build_model(config.select(models.ModelSettings), data.schema)
        try:
            self._first = messages.unpack(values, Network(model).get_weights())
        except ValueError:
            raise _another_model() from None
        self._federation = federation = Learner(
            config, data.schema, FederatedData.of(data), first_weights=self._first
        )
        vetting = federation.vet(data)
        refuse_in_a_new_run(*vetting.lapses)
        self._probe, ours = vetting.probe, vetting.probe["outputs"]
        if ours and setup.probe and not crossing.agree(setup.probe, ours):
            raise _another_model()
        for labels in (data.y[data.validation], data.test_y):
            federation.scoring.try_out(labels)
        federation.planner.check_size("--local_steps" if config.local_steps else "--local_epochs")
        if self._has_too_few_rows(federation.planner.work(0, self._number, False)):
            raise Refused(
                f"An update would rest on fewer rows than --min_count={min_count}; ask the "
                "coordinator for more --local_steps or a larger --batch_size.",
                "few_rows",
            )
        blocks = federation.blocks
        self._train_block = blocks.on_arrays(runner_for(blocks, lanes=1))

    def train(self, question: Train, values: bytes) -> tuple[Report, np.ndarray | None]:
        """Returns the report and its flat values. The new state is on disk before they leave."""
        federation, count = self._federation, len(self._first)
        given = messages.unpack(values, (*self._first, *federation.setup.algorithm.initial_shared))
        work = [federation.planner.work(question.round, self._number, question.straggles)]
        if self._has_too_few_rows(work[0]):
            return Report(status="too_few_rows"), None
        plan = plans.Round(question.round, question.learning_rate, work, 1, 0)
        with self._after_round(question.counted) as states:
            block = Exchange(federation, plan, states).block(work)
        broadcast = Broadcast(given[:count], np.float32(question.mu), given[count:])
        totals, outcomes = self._train_block(broadcast, block)
        if totals.diverged:
            return Report(status="diverged"), None
        if outcomes and outcomes.kept:
            state = [part[0] for part in outcomes.kept]
            self._states.write(question.round, state, [question.counted, *question.keep])
        guard_factor = federation.guard_record(work, plan.learning_rate).get("guard_factor", 1)
        report = Report(
            status="trained",
            loss=float(totals.loss),
            examples=float(totals.examples),
            weight=float(totals.weight),
            guard_factor=float(f"{guard_factor:.2g}"),
        )
        return report, np.concatenate([np.ravel(x) for x in (*totals.update, *totals.extra)])

    def evaluate(self, question: Evaluate, values: bytes) -> Results:
        data, task = self._data, self._task_with(question.thresholds)
        rows, is_test = getattr(data, question.part), question.part == "test"
        if len(rows) < self._min_count:
            return Results()
        x, y = (data.test_x, data.test_y) if is_test else (data.x, data.y[rows])
        more: dict[str, object] = {}
        with self._models(values, question.counted) as own:
            outputs = own.outputs(x, rows, np.full(len(rows), self._number))
            if is_test and self._config.finetune_epochs:
                tuned = finetuning.outputs(self._federation, data, own)
                more["finetuned"] = finite(
                    task.headline_by_group(y, tuned, data.test_owners).iloc[0]
                )
        scoring = Scoring(task, self._config.select(ScoringSettings))
        if question.part == "train":
            return Results(objective=scoring.objective(y, outputs))
        if is_test and self._config.baselines:
            more["local"] = self._score_alone
        if is_test and (last_y := data.test_last_y) is not None:
            more["last_value"] = Sums.of(task.tally_all(y, task.outputs_for(last_y)).as_arrays(0))
            more["inflation"] = inflation_of(task, y, outputs)
        tally = task.tally_all(y, outputs)
        return Results(
            **dict(Sums.of(tally.as_arrays(question.fineness))),
            objective=scoring.objective(y, outputs),
            metrics=scoring.own_metrics(y, outputs, tally.metrics()),
            **more,
        )

    @functools.cached_property
    def _score_alone(self) -> float | None:
        settings = self._config.select(baselines.BaselineSettings)
        return finite(baselines.scores(self._federation, self._data, settings)["local"].iloc[0])

    def _task_with(self, thresholds: tuple[float, ...]) -> Task:
        task = self._data.schema.task
        return task.with_thresholds(thresholds) if thresholds else task

    def export(self, question: End, values: bytes, folder: Path) -> None:
        """A SavedModel is code, so the site makes its own from the weights and the schema."""
        federation = self._federation
        schema = dataclasses.replace(self._data.schema, task=self._task_with(question.thresholds))
        with self._models(values, question.counted) as own:
            federation.network.set_weights(own.of(self._number))
        local = tuple(layer.name for layer in federation.local_layers)
        notes = export_notes(self._config, self._probe, local, "this site's own layers")
        notes = dataclasses.replace(notes, private=question.private)
        write_export(folder, Servable.of_keras(federation.network.model, schema), schema, notes)

    def _has_too_few_rows(self, work: plans.Work) -> bool:
        return len(work.batches.rows) < self._min_count

    @contextlib.contextmanager
    def _after_round(self, counted: int) -> Iterator[ClientStates]:
        with contextlib.closing(self._federation.client_states(weights=self._first)) as states:
            if counted and states.bytes_per_client:
                state: Arrays = tuple(part[None] for part in self._states.read(counted))
                states.write([self._number], state)
            yield states

    @contextlib.contextmanager
    def _models(self, values: bytes, counted: int) -> Iterator[personal.Models]:
        weights, has_own_layers = (
            messages.unpack(values, self._first),
            self._federation.local_layers,
        )
        with self._after_round(counted if has_own_layers else 0) as states:
            yield self._federation.personal_models(weights, states)


def _another_model() -> Refused:
    return Refused(
        "--model builds another model here than at the coordinator. The files that it imports, or "
        "the versions of Keras, may differ.",
        "code",
        "model",
    )
