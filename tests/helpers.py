"""Runs the product as a user does, and looks at what it leaves."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest

ROOT = Path(__file__).parent.parent
MODELS = ROOT / "tests" / "user_models.py"
NO_SPLIT = {"validation_fraction": 0, "test_fraction": 0}


def command(*arguments):
    return [sys.executable, "-m", "fedtrain.main", *map(str, arguments)]


def cli(*arguments, **options):
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, timeout=300, **options
    )


def start(*arguments, log="output.log", **options):
    with open(log, "w") as output:
        return subprocess.Popen(command(*arguments), stdout=output, stderr=output, **options)


def wait_for(condition, seconds=180, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)
    return value


def records(run_dir):
    path = Path(run_dir) / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def task(kind, index=0, parent=None):
    """A cluster task's process, started by `parent` or by this process."""
    for process in psutil.Process(parent and parent.pid).children():
        role = json.loads(process.environ().get("TF_CONFIG", "{}")).get("task")
        if role == {"type": kind, "index": index}:
            return process


def all_gone(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, processes))


def weights(run):
    """The weights in the latest checkpoint of a run directory or a Result."""
    latest = max((Path(getattr(run, "run_dir", run)) / "checkpoints").glob("step-*.npz"))
    with np.load(latest) as stored:
        return [stored[key] for key in stored.files if key.startswith("weights/")]


def assert_close(actual, expected, atol=1e-5, rtol=0):
    assert len(actual) == len(expected)
    for have, want in zip(actual, expected):
        np.testing.assert_allclose(have, want, atol=atol, rtol=rtol)


def clients(sizes=(7, 23, 12, 1), features=5, classes=3, seed=0):
    """Unequal clients, as a list of (x, y) and as the (x, y, client) that fedtrain takes."""
    rng = np.random.default_rng(seed)
    owner = np.repeat(np.arange(len(sizes)), sizes)
    x = (rng.normal(size=(len(owner), features)) + 0.3 * owner[:, None]).astype(np.float32)
    scores = x @ rng.normal(size=(features, max(classes, 2)))
    y = scores.argmax(axis=1) if classes else scores.astype(np.float32) / 4
    if classes:
        y[:classes] = np.arange(classes)
    return [(x[owner == k], y[owner == k]) for k in range(len(sizes))], (x, y, owner)


def is_mapped(array):
    """Whether its values lie in a file that `spill` has mapped."""
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return isinstance(array, pa.Buffer)


def slow(*values):
    """A case of a parametrised test that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def pinned(*values):
    """A case that needs Estimator or TFF, and that conftest.py would not recognise as such."""
    return pytest.param(*values, marks=pytest.mark.pinned)


def exported_weights(run):
    with np.load(Path(getattr(run, "run_dir", run), "export/assets.extra/weights.npz")) as stored:
        return [stored[key] for key in stored.files if key.startswith("weights/")]


def blobs(count, size=(12, 12), seed=0):
    """Noisy grey images with a bright disc in each, and the discs' masks."""
    rng, places = np.random.default_rng(seed), np.stack(np.indices(size), axis=-1)
    centres = rng.uniform(1, np.array(size) - 1, (count, 1, 1, 2))
    masks = (np.linalg.norm(places - centres, axis=-1) < 3).astype(np.uint8)
    images = rng.normal(70 + 90.0 * masks, 30).clip(0, 255).astype(np.uint8)
    return images[..., None], masks


def two_inputs(count, seed=0):
    """A small image and three numbers for each example, and a label that follows from both."""
    rng = np.random.default_rng(seed)
    scans = rng.integers(0, 256, (count, 6, 6, 1), np.uint8)
    vitals = rng.normal(size=(count, 3)).astype(np.float32)
    labels = vitals[:, 0] + (scans[:, 2, 2, 0] / 128 - 1) > 0
    return {"vital signs": vitals, "scan": scans}, labels.astype(int)
