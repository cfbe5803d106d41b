"""Data sets that need no download."""

from __future__ import annotations

import numpy as np
import pandas as pd

from fedtrain.data import limits
from fedtrain.data.examples import Examples, Table
from fedtrain.data.reading import SyntheticSettings
from fedtrain.system import seeds

SYNTHETIC_CLIENTS = 30
NAMES = ("synthetic", "digits", "iris", "wine", "breast_cancer", "diabetes")
LABELS = {"iris": "species", "wine": "cultivar", "breast_cancer": "diagnosis", "diabetes": "target"}
_FEATURES, _CLASSES = 60, 10


def load(name: str, settings: SyntheticSettings) -> Examples | Table:
    if name == "synthetic":
        return _synthetic(settings)
    from sklearn import datasets  # It is slow to import.

    bunch = getattr(datasets, f"load_{name}")()
    if name == "digits":
        images = (bunch.images / 16).astype(np.float32)
        return Examples(images[..., None], pd.Series(bunch.target))
    frame = pd.DataFrame(bunch.data, columns=[str(name) for name in bunch.feature_names])
    frame[LABELS[name]] = bunch.target if name == "diabetes" else bunch.target_names[bunch.target]
    return Table(frame, lambda row: f"{name}, row {row + 1}")


def _synthetic(settings: SyntheticSettings) -> Examples:
    """Draws Synthetic(alpha, beta), from "Federated Optimization in Heterogeneous Networks".

    The paper is by Li et al.
    """
    clients = SYNTHETIC_CLIENTS if settings.partition else settings.num_clients or SYNTHETIC_CLIENTS
    limits.CLIENTS.check(clients, "The run")
    seed = settings.seed if settings.data_seed is None else settings.data_seed
    rng = seeds.generator(seed, seeds.SYNTHETIC)
    sizes = rng.lognormal(4, 2, clients).astype(np.int64) + 50
    limits.UNPACKED_BYTES.check(sizes.sum() * _FEATURES * 4, "This synthetic set")
    deviations = np.arange(1, _FEATURES + 1) ** -0.6
    shared = rng.normal(size=(_FEATURES + 1, _CLASSES))

    x, y = np.empty((sizes.sum(), _FEATURES), np.float32), np.empty(sizes.sum(), np.int64)
    for end, size in zip(np.cumsum(sizes), sizes, strict=True):
        model, centre = shared, np.zeros(_FEATURES)
        if not settings.synthetic_iid:
            model = rng.normal(rng.normal(0, settings.synthetic_alpha), 1, shared.shape)
            centre = rng.normal(rng.normal(0, settings.synthetic_beta), 1, _FEATURES)
        rows = slice(end - size, end)
        x[rows] = rng.normal(centre, deviations, (size, _FEATURES))
        y[rows] = (x[rows] @ model[:-1] + model[-1]).argmax(axis=1)
    owners = pd.Categorical.from_codes(np.repeat(np.arange(clients), sizes), np.arange(clients))
    return Examples(x, pd.Series(y), owners)
