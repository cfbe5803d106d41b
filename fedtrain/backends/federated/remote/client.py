"""A real site's half of a federated run. It takes the simulation's own steps, on its own rows."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from fedtrain import models
from fedtrain.backends.federated import baselines, compatibility, finetuning, personal, plans
from fedtrain.backends.federated.engines.compiled import runner_for
from fedtrain.backends.federated.exchange import Exchange
from fedtrain.backends.federated.learner import FederatedData, Learner
from fedtrain.backends.federated.messages import Broadcast, Totals
from fedtrain.backends.federated.remote.questions import (
    ExportModel,
    NoisyRoundSums,
    RoundSums,
    SharedWeights,
    TrainRound,
)
from fedtrain.bridge import Arrays
from fedtrain.bridge.network import Network
from fedtrain.conclusion import export_notes
from fedtrain.data.rows import Part
from fedtrain.federation.base import NoAnswer, Refused
from fedtrain.federation.client import Client
from fedtrain.runs import checkpoints, keras_compatibility, storage
from fedtrain.runs.archives import write_arrays
from fedtrain.runs.client_states import ClientStates
from fedtrain.serving.export import write_export
from fedtrain.system.refusals import refuse_in_a_new_run
from fedtrain.system.secret_draws import SecretDraws
from fedtrain.tasks import Task


class ClientLearner:
    def __init__(
        self, client: Client, first_weights: Arrays, reference_outputs: list[float] | None
    ) -> None:
        """The arguments are those of `BuildModel`."""
        self._client, self._first, config, data = client, first_weights, client.config, client.data
        self._last_outputs: tuple[SharedWeights, Part, np.ndarray] | None = None
        model = models.build_model(config.select(models.ModelSettings), data.schema)
        if [w.shape for w in Network(model).get_weights()] != [w.shape for w in first_weights]:
            raise _another_model()
        self._learner = learner = Learner(
            config, data.schema, FederatedData.of(data), first_weights=first_weights
        )
        checks = learner.check_model(data)
        refuse_in_a_new_run(*checks.problems)
        self._reference_outputs, ours = (
            checks.reference_outputs,
            checks.reference_outputs["outputs"],
        )
        if ours and reference_outputs and not keras_compatibility.agree(reference_outputs, ours):
            raise _another_model()
        learner.planner.check_size("--local_steps" if config.local_steps else "--local_epochs")
        if config.protects_rows:  # The site does not leave these checks to its coordinator.
            compatibility.check(learner.combination, learner.setup)
        else:
            self._check_rows()
        self._train_block = learner.blocks.on_arrays(runner_for(learner.blocks, lanes=1))

    def _check_rows(self) -> None:
        client, learner = self._client, self._learner
        for labels in (client.data.y[client.data.validation], client.data.test_y):
            learner.scoring.try_out(labels)
        if len(learner.planner.work(0, client.number, False).batches.rows) < client.min_count:
            raise Refused(
                f"An update would rest on fewer rows than --min_count={client.min_count}; ask the "
                "coordinator for more --local_steps or a larger --batch_size.",
                "few_rows",
            )

    def _steps(self, question: TrainRound) -> tuple[plans.Round, Totals, Arrays]:
        """Takes a round's local steps. Returns their plan and result, and the site's new state."""
        learner, number = self._learner, self._client.number
        work = learner.planner.work(question.number, number, number in question.stragglers)
        plan = plans.Round(question.number, question.learning_rate, [work], 1, 0)
        with self._states_after(question.state_rounds[number]) as states:
            block = Exchange(learner, plan, states).block([work])
        broadcast = Broadcast(question.weights, np.float32(question.mu), question.shared)
        totals, outcomes = self._train_block(broadcast, block)
        return plan, totals, tuple(part[0] for part in outcomes.kept) if outcomes else ()

    def steps_in(self, question: TrainRound) -> int:
        number = self._client.number
        return self._learner.planner.steps_of(
            question.number, number, number in question.stragglers
        )[0]

    def train_privately(self, question: TrainRound, draws: SecretDraws) -> NoisyRoundSums:
        """Takes a round of DP-SGD. Even that it diverged must be paid for, so that is an answer."""
        self._learner.secret_draws.key = draws.key
        _, totals, state = self._steps(question)
        weight, examples = float(totals.weight), float(totals.examples)
        return NoisyRoundSums(_flat(totals), weight, examples, 0, state, _logs(totals))

    def train(self, question: TrainRound) -> RoundSums:
        """Takes a round's local steps. The site's new state is on disk before the answer leaves."""
        learner, (plan, totals, state) = self._learner, self._steps(question)
        if totals.diverged:
            raise NoAnswer("diverged")
        self.keep_state(question, state)
        [work] = plan.work
        guard_factor = learner.guard_record([work], plan.learning_rate).get("guard_factor", 1)
        is_visited = np.isin(self._client.data.train, work.batches.rows)
        return RoundSums(
            np.array(self._client.count_subjects(is_visited)),
            _flat(totals),
            weight=float(totals.weight),
            loss=float(totals.loss),
            examples=float(totals.examples),
            guard_factors=guard_factor * float(totals.examples),
            logs=_logs(totals),
        )

    def outputs(self, model: SharedWeights, part: Part) -> np.ndarray:
        """Runs the model on a part. The outputs are kept for an evaluation's next question."""
        if (last := self._last_outputs) and last[1] == part and _is_same(last[0], model):
            return last[2]
        data, rows = self._client.data, self._client.rows.part(part)[1]
        with self._models(model) as own:
            x = data.test_x if part == "test" else data.x
            outputs = own.outputs(x, rows, np.full(len(rows), self._client.number))
        self._last_outputs = (model, part, outputs)
        return outputs

    def alternatives(self, model: SharedWeights, task: Task) -> dict[str, pd.Series]:
        data, scores = self._client.data, {}
        assert data.test_owners is not None
        if model.is_personal and not self._learner.local_layers:  # Nobody has the layers' mean.
            with self._models(model) as own:
                outputs = own.outputs(data.test_x, data.test, np.full(len(data.test), -1))
            scores["shared"] = task.headline_by_group(data.test_y, outputs, data.test_owners)
        if self._client.config.finetune_epochs:
            with self._models(model) as own:
                outputs = finetuning.outputs(self._learner, data, own)
            scores["finetuned"] = task.headline_by_group(data.test_y, outputs, data.test_owners)
        return scores | self._baselines

    @functools.cached_property
    def _baselines(self) -> dict[str, pd.Series]:
        settings = self._client.config.select(baselines.BaselineSettings)
        return baselines.scores(self._learner, self._client.data, settings)

    def export(self, question: ExportModel) -> None:
        client, task = self._client, self._client.schema.task
        task = task.with_thresholds(question.thresholds) if question.thresholds else task
        schema = dataclasses.replace(client.schema, task=task)
        with self._models(question.model) as own:
            servable = self._learner.servable(own.of(client.number))
        holds = "this site's own layers"
        notes = export_notes(client.config, self._reference_outputs, servable.local_layers, holds)
        notes = dataclasses.replace(notes, private=question.is_private)
        write_export(client.folder / "export", servable, schema, notes)

    @contextlib.contextmanager
    def _models(self, model: SharedWeights) -> Iterator[personal.Models]:
        state_round = model.state_rounds[self._client.number] if model.is_personal else 0
        broadcast = Broadcast(model.weights, np.float32(model.mu), model.shared)
        with self._states_after(state_round) as states:
            yield self._learner.personal_models(model.round, broadcast, states)

    @contextlib.contextmanager
    def _states_after(self, round_number: int) -> Iterator[ClientStates]:
        """Yields this site's algorithm state and local layers after a round, or else the first."""
        with contextlib.closing(self._learner.client_states(weights=self._first)) as states:
            if round_number and states.bytes_per_client:
                path = self._state_file(round_number)
                groups = checkpoints.read_or_set_aside(path) if path.exists() else None
                if not groups:
                    raise Refused(
                        f"The run goes on from this site's state of round {round_number}, but "
                        f"{path} is missing. Restore it.",
                        "no_state",
                    )
                states.write([self._client.number], tuple(part[None] for part in groups["state"]))
            yield states

    def keep_state(self, question: TrainRound, state: Arrays) -> None:
        if not state:
            return
        path, client = self._state_file(question.number), self._client.number
        path.parent.mkdir(exist_ok=True)
        write_arrays(path, {"state": list(state)}, storage.TRAINING_FORMAT)
        needed = {question.number, question.state_rounds[client], *question.kept_rounds[client]}
        for old in set(checkpoints.numbered(path.parent, "round")) - needed:
            self._state_file(old).unlink()

    def _state_file(self, round_number: int) -> Path:
        return self._client.folder / "states" / f"round-{round_number:08d}.npz"


def _is_same(first: SharedWeights, second: SharedWeights) -> bool:
    values = ((m.round, m.mu, m.state_rounds, *m.weights, *m.shared) for m in (first, second))
    return all(map(np.array_equal, *values))


def _flat(totals: Totals) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in (*totals.update, *totals.extra)])


def _logs(totals: Totals) -> np.ndarray | None:
    return np.concatenate(totals.logs) if totals.logs else None


def _another_model() -> Refused:
    return Refused(
        "--model builds another model here than at the coordinator. The files that it imports, or "
        "the versions of Keras, may differ.",
        "code",
        "model",
    )
