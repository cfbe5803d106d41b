"""The modules with the questions that a real site answers. A new statistic adds its own here."""

from __future__ import annotations

import importlib

_MODULES = (
    "fedtrain.federation.column_types",
    "fedtrain.federation.part_sizes",
    "fedtrain.federation.comparison",
    "fedtrain.federation.statistics",
    "fedtrain.federation.evaluation",
    "fedtrain.federation.client_results",
    "fedtrain.federation.participants",
    "fedtrain.federation.levels",
    "fedtrain.federation.histograms",
    "fedtrain.federation.life_tables",
    "fedtrain.federation.description",
    "fedtrain.federation.trained_weights",
    "fedtrain.federation.private.public",
    "fedtrain.federation.private.names",
    "fedtrain.federation.private.measures",
    "fedtrain.backends.newton.questions",
    "fedtrain.backends.federated.remote.questions",
)


def load() -> None:
    """Imports the questions' classes, which makes them known to `Sendable`."""
    for name in _MODULES:
        importlib.import_module(name)
