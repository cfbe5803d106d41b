"""Every pair of federated flags trains to a finite result, or is refused before training.

A run for each pair would take an hour, so the pairs that are not refused are packed into a few
dozen runs at random.
"""

import contextlib
import itertools
import os
import random

import numpy as np
import pytest

import fedtrain
from fedtrain import models
from fedtrain.backends.federated import compatibility
from fedtrain.backends.federated.learner import FederatedData, Learner
from fedtrain.config import OPTIONS, scopes
from fedtrain.system import reuse
from fedtrain.system.refusals import refuse_in_a_new_run
from tests import helpers
from tests.training import prepare

OWN = helpers.ROOT / "tests/user_algorithms.py"
BASE = {
    "data": helpers.clients((17, 33, 22, 14, 19, 25, 20, 30))[1],
    "backend": "fedprox", "model": "mlp", "hidden_units": 4, "rounds": 3, "engine": "compiled",
}  # fmt: skip
VALUES = {
    "backend": ["fedavg"],
    "engine": ["tff"],
    "num_workers": [1],
    "fast_paths": [False],
    "rounds": [2],
    "clients_per_round": [4],
    "local_epochs": [2],
    "local_steps": [3],
    "batch_size": [0],
    "optimizer": ["momentum", "adam"],
    "schedule": ["cosine"],
    "class_weights": ["balanced"],
    "early_stopping": [1],
    "proximal_strength": [1.0],
    "weighting": ["uniform", "examples"],
    "stragglers": [0.25],
    "straggler_policy": ["drop"],
    "buffer_size": [2],
    "speed_spread": [0.5],
    "server_optimizer": ["momentum", "yogi"],
    "server_learning_rate": [0.1],
    "server_momentum": [0.5],
    "server_adaptivity": [0.01],
    "partition": ["dirichlet", "shards"],
    "num_clients": [6],
    "dirichlet_alpha": [0.2],
    "shards_per_client": [3],
    "algorithm": [
        "scaffold",
        "fednova",
        "feddyn",
        "qffl",
        "ditto",
        "ifca",
        "moon",
        f"{OWN}:BySize",
    ],
    "algorithm_args": ["alpha:0.1"],
    "local_layers": ["head"],
    "adaptive_mu": [True],
    "update_clip_norm": [0.5],
    "aggregator": ["median", "trimmed_mean", "krum"],
    "assumed_faulty": [0.3],
    "tff_aggregator": ["compression", "secure_sum"],
    "faulty_clients": [0.25],
    "fault": ["flip_labels"],
    "fault_scale": [-2.0],
    "finetune_epochs": [1],
    "baselines": ["local,pooled"],
    "track_global_loss": [True],
    "track_dissimilarity": [True],
    "privacy_unit": ["row"],
    "noise_multiplier": [0.8],
    "target_epsilon": [50.0],
    "delta": [1e-3],
    "noise_seed": [1],
}
# What a flag needs in order to have an effect. The other flag of a pair overrides it.
NEEDS = {
    "straggler_policy": {"stragglers": 0.25},
    "server_momentum": {"server_optimizer": "yogi"},
    "server_adaptivity": {"server_optimizer": "yogi"},
    "num_clients": {"partition": "dirichlet"},
    "dirichlet_alpha": {"partition": "dirichlet"},
    "shards_per_client": {"partition": "shards"},
    "algorithm_args": {"algorithm": "feddyn"},
    "assumed_faulty": {"aggregator": "trimmed_mean"},
    "tff_aggregator": {"engine": "tff"},
    "fault": {"faulty_clients": 0.25},
    "fault_scale": {"faulty_clients": 0.25},
    "privacy_unit": {"target_epsilon": 200.0, "classes": "0,1,2"},
    "noise_multiplier": {"update_clip_norm": 0.5},
    "target_epsilon": {"update_clip_norm": 0.5},
    "delta": {"update_clip_norm": 0.5, "noise_multiplier": 0.8},
    "noise_seed": {"update_clip_norm": 0.5, "noise_multiplier": 0.8},
}
SETTINGS = [(name, value) for name, values in VALUES.items() for value in values]


def options_of(settings):
    needs = {name: value for flag, _ in settings for name, value in NEEDS.get(flag, {}).items()}
    return {**BASE, **needs, **dict(settings)}


def is_accepted(settings):
    """A quick forecast that traces nothing. The test holds it against the real thing."""
    try:
        data, config = prepare(fedtrain.Config.from_options(**options_of(settings)))
        federation = Learner(config, data.schema, FederatedData.of(data), bool(config.num_workers))
        compatibility.check(federation.combination, federation.setup)
        refuse_in_a_new_run(*compatibility.problems(federation.combination, federation.setup))
    except fedtrain.UserError:
        return False
    return True


@contextlib.contextmanager
def forecasting(monkeypatch):
    """All forecasts have the same model and rows, and preparing those is most of their work."""
    build = models.build_model

    def build_once(*arguments):
        return reuse.once("model", (), lambda: build(*arguments))

    with monkeypatch.context() as patch, reuse.sharing():
        patch.setattr(models, "build_model", build_once)
        yield


def packed(accepted, rng):
    """Yields lists of settings, among which each accepted pair occurs."""
    untried = set(accepted)
    while untried:
        run = min((sorted(pair, key=str) for pair in untried), key=str)
        for setting in rng.sample(SETTINGS, len(SETTINGS)):
            pairs = {frozenset({setting, other}) for other in run}
            if pairs <= accepted and pairs & untried and is_accepted([*run, setting]):
                run.append(setting)
        untried -= set(map(frozenset, itertools.combinations(run, 2)))
        yield run


def test_no_federated_flag_is_left_out():
    federated = {scopes.FEDERATED, scopes.FEDPROX}
    assert {name for name, option in OPTIONS.items() if federated & {*option.scopes}} <= {*VALUES}


@pytest.mark.slow
def test_each_pair_trains_or_is_refused(train, monkeypatch):
    pairs = [pair for pair in itertools.combinations(SETTINGS, 2) if pair[0][0] != pair[1][0]]
    with forecasting(monkeypatch):
        accepted = {frozenset(pair) for pair in pairs if is_accepted(pair)}
        runs = list(packed(accepted, random.Random(0)))
    assert len(accepted) > 0.85 * len(pairs) and frozenset().union(*accepted) == set(SETTINGS)
    for pair in (pair for pair in pairs if frozenset(pair) not in accepted):
        with pytest.raises(fedtrain.UserError, match="--"):
            train(run_dir="refused", **options_of(pair))
        assert not os.path.exists("refused"), pair

    for run in runs:
        print(run)
        result = train(**options_of(run))
        assert all(np.isfinite(weight).all() for weight in helpers.exported_weights(result))
        assert np.isfinite(result.test["loss"])
        assert not any(record["train"]["diverged"] for record in result.history)
