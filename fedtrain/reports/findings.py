"""Holds the results of a finished run, from which its summary and report are made."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedtrain.data.dataset import Dataset
from fedtrain.data.schema import Schema
from fedtrain.federation.base import Study
from fedtrain.federation.client_results import ClientResults
from fedtrain.serving.predictor import ExportedModel
from fedtrain.tasks import Task
from fedtrain.tasks.metric_sums import Ranked
from fedtrain.tasks.metrics import Metrics


class Rows(NamedTuple):
    """The data, with the encoded labels of its test rows and the model's outputs for them."""

    data: Dataset
    labels: np.ndarray
    outputs: np.ndarray
    model: ExportedModel


class FittedRegression(NamedTuple):
    """The estimates of an exact fit.

    Attributes:
      model, ratio: as in `Likelihood`.
      errors: the kind of its standard errors.
      references: for each category, the level with which its others are compared.
      table: the content of coefficients.csv.
      stands_alone: marks the terms that mean something without the others of their column.
      curves: for each column with steps, some values and their effects.
    """

    model: str
    ratio: str
    ridge: float
    errors: str
    references: dict[str, str]
    table: pd.DataFrame
    stands_alone: np.ndarray
    curves: dict[str, np.ndarray]

    def summarised(self) -> dict[str, object]:
        rows = self.table.astype(object).where(self.table.notna(), None).to_dict("records")
        names = ("model", "ratio", "ridge", "errors", "references")
        return {**{name: getattr(self, name) for name in names}, "coefficients": rows}


@dataclasses.dataclass(frozen=True)
class Findings:
    """The results of the test.

    Attributes:
      description: what was understood of the data.
      rows: None where the rows stay at their sites.
    """

    task: Task
    description: dict[str, object]
    test: Metrics
    clients: ClientResults
    sums: Ranked
    rows: Rows | None
    regression: FittedRegression | None = None


def describe(schema: Schema, study: Study) -> dict[str, object]:
    """Returns a description of the data's rows, columns, task and clients, as plain values."""
    task, sizes = schema.task, study.client_sizes
    inputs = {each.name: list(each.shape) for each in schema.inputs}
    return {
        "rows": dict(study.rows),
        "flow": dict(study.flow) or None,
        "input_shape": list(schema.input_shape),
        **({"inputs": inputs} if inputs else {}),
        "columns": [
            {"name": c.name, "kind": c.kind, "missing": c.missing, "inputs": c.width,
             "read_as": c.format.description,
             "values": list(c.vocabulary) if c.kind == "category" else None}
            for c in schema.columns
        ],
        "identifiers": list(schema.identifiers),
        "on_training_rows": list(study.on_training_rows),
        "task": task.name,
        **({"vocabulary": len(schema.tokenizer.vocabulary)} if schema.tokenizer else {}),
        "class_counts": dict(zip(map(str, task.classes), study.class_counts, strict=True)),
        "clients": None if sizes is None else {
            "count": len(sizes),
            "smallest": int(sizes.min()),
            "median": float(np.median(sizes)),
            "largest": int(sizes.max()),
        },
    }  # fmt: skip
