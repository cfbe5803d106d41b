"""A trained model whose clients' rows are in this process."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from fedtrain.data.rows import Part
from fedtrain.federation.client import Client
from fedtrain.federation.evaluation import Model
from fedtrain.runs.directory import RunDirectory
from fedtrain.serving.predictor import ExportedModel
from fedtrain.tasks import Task

if TYPE_CHECKING:
    from fedtrain.serving.export import Servable


class ClientOutputs(NamedTuple):
    """For each held-out row, the outputs of models that belong to its client.

    Attributes:
      test: the outputs for the test rows under each client's personal model.
      validation: the same for the validation rows.
      finetuned: the outputs for the test rows after each client's --finetune_epochs.
    """

    test: np.ndarray | None = None
    validation: np.ndarray | None = None
    finetuned: np.ndarray | None = None


class LocalModel(Model):
    """The test runs the export itself, so its figures are those that the export's users will get.

    Where clients have personal models, the figures are those of these, and the shared export's
    stand beside them for each client. It takes the rows of all clients at once.
    """

    def __init__(
        self,
        run: RunDirectory,
        servable: Servable,
        by_client: ClientOutputs | None = None,
        baselines: Callable[[], dict[str, pd.Series]] = dict,
        step: int = 0,
    ) -> None:
        """`baselines` trains each of --baselines, and gives its headline metric for each client."""
        self._run, self._servable, self._baselines = run, servable, baselines
        self._by_client, self.round = by_client or ClientOutputs(), step
        self.is_personal = self._by_client.test is not None
        self._outputs: dict[Part, np.ndarray] = {}

    @functools.cached_property
    def exported(self) -> ExportedModel:
        return ExportedModel(self._run.path)

    def outputs(self, client: Client, part: Part) -> np.ndarray:
        own = getattr(self._by_client, part)
        return self._shared_outputs(client, part) if own is None else own

    def _shared_outputs(self, client: Client, part: Part) -> np.ndarray:
        """Runs the export for the test. The validation may choose its thresholds, so it cannot."""
        examples, rows = client.rows.part(part)
        if part not in self._outputs:
            self._outputs[part] = (
                self.exported.logits(examples, rows)
                if part == "test"
                else self._servable.outputs(client.data, rows)
            )
        return self._outputs[part]

    def alternatives(self, client: Client, task: Task) -> dict[str, pd.Series]:
        data, outputs = client.data, {}
        assert data.test_owners is not None
        if self._by_client.test is not None:
            outputs["shared"] = self._shared_outputs(client, "test")
        if self._by_client.finetuned is not None:
            outputs["finetuned"] = self._by_client.finetuned
        scores = {
            name: task.headline_by_group(data.test_y, each, data.test_owners)
            for name, each in outputs.items()
        }
        return scores | self._baselines()
