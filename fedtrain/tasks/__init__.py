"""The kinds of problem. A `Task` says how labels are read, trained on, scored and exported."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from fedtrain.tasks.base import Task
from fedtrain.tasks.classification import Classification
from fedtrain.tasks.regression import Regression

TASKS: dict[str, type[Task]] = {Classification.name: Classification, Regression.name: Regression}


def to_dict(task: Task) -> dict[str, object]:
    """The stored form. The export format gives every task the fields of these two."""
    common = {**dataclasses.asdict(Classification()), **dataclasses.asdict(Regression())}
    return {"task": task.name, **common, **dataclasses.asdict(task)}


def from_dict(stored: Mapping[str, Any]) -> Task:
    kind = TASKS[str(stored["task"])]
    return kind(**{field.name: stored[field.name] for field in dataclasses.fields(kind)})
