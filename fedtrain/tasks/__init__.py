"""The kinds of problem. A `Task` says how labels are read, trained on, scored and exported."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from fedtrain.tasks.base import LabelKind, Task
from fedtrain.tasks.classification import Classification
from fedtrain.tasks.counts import EventCounts
from fedtrain.tasks.multilabel import Multilabel
from fedtrain.tasks.next_token import NextToken
from fedtrain.tasks.reconstruction import Reconstruction
from fedtrain.tasks.regression import Regression
from fedtrain.tasks.segmentation import Segmentation
from fedtrain.tasks.survival import Survival

_KINDS: tuple[type[Task], ...] = (
    Classification,
    Regression,
    Multilabel,
    NextToken,
    Survival,
    EventCounts,
    Segmentation,
    Reconstruction,
)
TASKS = {kind.name: kind for kind in _KINDS}
# For each kind of label, --task=auto chooses the first task of that kind.
USUAL = {kind.label_kind: kind.name for kind in reversed(_KINDS)}


def label_kind(name: str) -> LabelKind | None:
    """Returns the kind of label that a choice of --task asks for, or None for auto."""
    return TASKS[name].label_kind if name in TASKS else None


def of_classes(names: Iterable[str]) -> Task:
    """Returns a task that encodes and counts these classes, before the run's own is fitted."""
    return Classification.of(names)


def to_dict(task: Task) -> dict[str, object]:
    """Returns a task's stored form, which always has Classification's and Regression's fields."""
    common = {**dataclasses.asdict(Classification()), **dataclasses.asdict(Regression())}
    return {"task": task.name, **common, **dataclasses.asdict(task)}


def from_dict(stored: Mapping[str, Any]) -> Task:
    kind = TASKS[str(stored["task"])]
    return kind(**{f.name: stored[f.name] for f in dataclasses.fields(kind) if f.name in stored})
