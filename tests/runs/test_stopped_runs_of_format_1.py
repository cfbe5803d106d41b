"""Runs that the first release began with options whose meaning or storage has changed since.

Each folder in format-1/stopped holds the run.json, records and two checkpoints that the release
wrote for `OPTIONS`. A test goes on from the first checkpoint, and must arrive at the second.
"""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fedtrain.cli import flags
from fedtrain.runs.directory import RunDirectory
from tests import training, user_models
from tests.helpers import ROOT, assert_close, records
from tests.runs import awkward

STORED = ROOT / "tests/runs/format-1"
TABLE = {"data": "table.csv", "label": "y", "client_column": "site", "checkpoint_every": 2}
ROUNDS = {**TABLE, "rounds": 4, "engine": "compiled"}
STEPS = {**TABLE, "steps": 4, "optimizer": "ftrl", "shuffle": False, "batch_size": 0}
OPTIONS = {
    "default clipping": {**ROUNDS, "learning_rate": 0.5},
    "scaffold and median": {**ROUNDS, "algorithm": "scaffold", "aggregator": "median",
                            "weighting": "uniform"},
    "noise and balanced weights": {**ROUNDS, "noise_multiplier": 0.5, "update_clip_norm": 0.1,
                                   "class_weights": "balanced"},
    "nothing to trim": {**ROUNDS, "aggregator": "trimmed_mean", "clients_per_round": 2},
    "partial": {**ROUNDS, "model": functools.partial(user_models.known_mlp)},
    "secure sum": {**ROUNDS, "engine": "tff", "tff_aggregator": "secure_sum"},
    "compression": {**ROUNDS, "engine": "tff", "tff_aggregator": "compression"},
    "ftrl under estimator": {**STEPS, "backend": "estimator"},
    "ftrl under parameter server": {**STEPS, "backend": "parameter_server", "num_workers": 1},
    **awkward.OPTIONS,
}  # fmt: skip


def stored_weights(path):
    with np.load(path) as stored:
        names = [str(stored[key]) for key in stored.files if key.startswith("names/")]
        by_name = {name: stored[f"values/{index}"] for index, name in enumerate(names)}
        weights = [stored[key] for key in stored.files if key.startswith("weights/")]
    return weights or [by_name["keras/0000"], by_name["keras/0001"]]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in OPTIONS if not name.startswith("noise")])
def test_its_old_command_continues_it_as_the_release_would_have(fit, name):
    shutil.copy(STORED / "table.csv", ".")
    awkward.write()
    shutil.copytree(STORED / "stopped" / name.replace(" ", "-"), "run")
    last = Path("run/checkpoints/step-00000004.npz")
    expected = stored_weights(last)
    last.unlink()
    fit(run_dir="run", **OPTIONS[name])
    assert_close(stored_weights(last), expected)
    assert json.loads(Path("run/run.json").read_text())["format_version"] == 1


def test_a_private_run_continues_with_secret_noise_in_place_of_the_releases(fit):
    shutil.copy(STORED / "table.csv", ".")
    shutil.copytree(STORED / "stopped/noise-and-balanced-weights", "run")
    last, history = Path("run/checkpoints/step-00000004.npz"), records("run")
    seeded = stored_weights(last)
    last.unlink()
    result = fit(run_dir="run", **OPTIONS["noise and balanced weights"])
    assert result.history[:2] == history[:2]
    assert result.history[3]["privacy"] == pytest.approx(history[3]["privacy"], rel=1e-3)
    assert 1e-3 < np.abs(stored_weights(last)[0] - seeded[0]).max() < 0.3
    assert not RunDirectory("run").has_secret_noise


def test_scaffolds_server_variate_is_worked_out_again_from_the_clients(fit):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    options = flags.parse(["--flagfile=fedavg/flags.txt"]).options
    sizes = training.planner(**options).sizes
    with np.load("fedavg/checkpoints/step-00000020.npz") as old:
        owners, variates = old["control_owners/0"], old["controls/0"]
    weighted = np.average(variates[owners >= 0], 0, sizes[owners[owners >= 0]])
    assert np.abs(variates[owners < 0] - weighted).max() > 1e-4

    fit(run_dir="fedavg", **{**options, "rounds": 21})
    with np.load("fedavg/checkpoints/step-00000021.npz") as new:
        states, shared = new["client_states"], new["shared/0"]
    assert_close([shared], [np.average(states["part_0"], 0, sizes[states["client"]])], atol=1e-6)
