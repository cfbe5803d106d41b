"""Federated and central training behind one Trainer.

Names are loaded on first use, and TensorFlow only when a model is built.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fedtrain.version import __version__

if TYPE_CHECKING:
    from fedtrain.algorithms.base import Algorithm, Report
    from fedtrain.api import (
        describe,
        evaluate,
        invite,
        join,
        learning_process,
        load_model,
        serve,
        sweep,
        train,
    )
    from fedtrain.backends import create_trainer
    from fedtrain.config import Config
    from fedtrain.errors import RunError, UserError
    from fedtrain.models.rollouts import rollout
    from fedtrain.models.streaming import StreamingMetrics
    from fedtrain.reports.comparison import Comparison, compare
    from fedtrain.reports.description_page import Description
    from fedtrain.runs.callbacks import Callback
    from fedtrain.runs.result import Result
    from fedtrain.trainer import Trainer

_HOMES = {
    "Algorithm": "algorithms.base",
    "Report": "algorithms.base",
    "Callback": "runs.callbacks",
    "Comparison": "reports.comparison",
    "Config": "config",
    "Description": "reports.description_page",
    "Result": "runs.result",
    "RunError": "errors",
    "StreamingMetrics": "models.streaming",
    "Trainer": "trainer",
    "UserError": "errors",
    "compare": "reports.comparison",
    "create_trainer": "backends",
    "describe": "api",
    "evaluate": "api",
    "invite": "api",
    "join": "api",
    "learning_process": "api",
    "load_model": "api",
    "rollout": "models.rollouts",
    "serve": "api",
    "sweep": "api",
    "train": "api",
}
__all__ = [*_HOMES, "__version__"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedtrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fedtrain.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
