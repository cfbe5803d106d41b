"""What one stack made opens on the other, and what a stack lacks is refused in a sentence."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.system import kernels, stacks
from tests import zoo
from tests.helpers import NO_SPLIT, ROOT, assert_close, exported_weights, weights

OTHER_PYTHON = ROOT / (".venv-current" if stacks.IS_PINNED else ".venv") / "bin/python"
OWN = "subclassed__collections__frozen__conv1d__transformer__adapted_normalization"
ROUNDS = {"engine": "compiled", "rounds": 2, "checkpoint_every": 1}
TABLE = {"data": "table.csv", "label": "y", "client_column": "site", "model": "mlp"}
RUNS = {
    "table": {**TABLE, **ROUNDS, "dropout": 0.2, "algorithm": "scaffold",
              "server_optimizer": "yogi"},
    "own": {
        "data": "own.npz", "model": f"{ROOT}/tests/zoo.py:still_{OWN}", "num_clients": 2, **ROUNDS,
        **NO_SPLIT,
    },
    "central": {
        **TABLE, "backend": "parameter_server", "num_workers": 1, "optimizer": "adam", "steps": 4,
        "checkpoint_every": 2, "shuffle": False, "batch_size": 0,
    },
    "unlike": {"data": "own.npz", "model": "unlike.py:build", "num_clients": 2, **ROUNDS},
}  # fmt: skip
UNLIKE = """
import tensorflow as tf

def build(shape, outputs):
    layers = tf.keras.layers
    return tf.keras.Sequential([layers.Dense(4, "hard_sigmoid"), layers.Dense(outputs)])
"""
TRAIN_ALL = """
import json, sys, fedtrain
for name, options in json.loads(sys.argv[1]).items():
    fedtrain.train(run_dir=name, **options)
    fedtrain.load_model(name).predict(options["data"]).to_csv(f"{name}.csv.out", index=False)
"""


@pytest.mark.slow
@pytest.mark.namespace
@pytest.mark.skipif(not OTHER_PYTHON.exists(), reason="the other stack is not installed")
def test_the_other_stacks_runs_predict_continue_and_warm_start(train, fit, frame):
    frame.to_csv("table.csv", index=False)
    np.savez("own.npz", x=zoo.examples(OWN, 24), y=np.arange(24) % 3)
    Path("unlike.py").write_text(UNLIKE)
    subprocess.run([OTHER_PYTHON, "-c", TRAIN_ALL, json.dumps(RUNS)], check=True, timeout=900)

    for name, options in RUNS.items():
        predicted = fedtrain.load_model(name).predict(options["data"])
        expected = pd.read_csv(f"{name}.csv.out")
        pd.testing.assert_frame_equal(predicted, expected, check_dtype=False, atol=1e-5)

    for name in ("table", "own", "central"):
        shutil.copytree(name, f"{name}-resumed", ignore=shutil.ignore_patterns("summary.json"))
        max(Path(f"{name}-resumed/checkpoints").glob("step-*")).unlink()
        assert_close(weights(fit(run_dir=f"{name}-resumed", **RUNS[name])), weights(name))

    started = train(warm_start="own", **{**RUNS["own"], "rounds": 1, "learning_rate": 1e-12})
    trainable = len(exported_weights("own")) // 2  # BatchNorm's averages move at any rate.
    assert_close(weights(started)[:trainable], weights("own")[:trainable])

    for changes in ({"run_dir": "unlike", "rounds": 3}, {"warm_start": "unlike"}):
        with pytest.raises(fedtrain.UserError, match="under Keras . --model gives other outputs"):
            train(**{**RUNS["unlike"], **changes})


@pytest.mark.skipif(stacks.IS_PINNED, reason="the pinned stack lacks neither")
@pytest.mark.parametrize(
    "options", [{"backend": "estimator"}, {"engine": "tff"}, {"tff_aggregator": "secure_sum"}]
)
def test_what_the_current_stack_lacks_is_refused_with_the_way_to_get_it(options):
    with pytest.raises(fedtrain.UserError, match="needs Python 3.11.*install fedtrain under 3.11"):
        fedtrain.train(data="iris", run_dir="run", **options)
    assert not os.path.exists("run")


def test_threads_follow_a_containers_quota(monkeypatch):
    monkeypatch.setattr(os, "environ", {"LOKY_MAX_CPU_COUNT": "1"})  # joblib takes it as a quota.
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    kernels.keep_threads_within_quota()
    assert (kernels.cores(), os.environ["TF_NUM_INTRAOP_THREADS"]) == (1, "1")


@pytest.mark.slow
def test_it_asks_for_growing_gpu_memory_and_for_keras_on_tensorflow():
    program = "import os, fedtrain.bridge.installed as i; "
    program += "print(os.environ['TF_FORCE_GPU_ALLOW_GROWTH'], i.tf.keras.backend.backend())"
    printed = subprocess.check_output([sys.executable, "-c", program], env={"KERAS_BACKEND": "jax"})
    assert printed == b"true tensorflow\n"
