"""Real signals, killed tasks and failing disks. tests/kills.py has the long series of kills."""

import contextlib
import functools
import os
import random
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import fedtrain
from tests import helpers, kills

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["fedprox, compiled", helpers.pinned("estimator")])
def test_sigkill_then_the_same_command(name, tmp_path):
    shorter = "--steps=500" if name == "estimator" else "--rounds=40"
    hit = kills.trial(
        [*kills.RUNS[name], shorter], ["checkpoint", "export"], tmp_path, random.Random(0)
    )
    assert hit[-1] == "export"


ENDLESS = {
    "compiled": ["--engine=compiled", "--rounds=1000000"],
    "tff": ["--engine=tff", "--rounds=1000000"],
    "estimator": ["--backend=estimator", "--steps=100000000"],
    "parameter_server": ["--backend=parameter_server", "--num_workers=1", "--steps=100000000"],
}


@pytest.mark.parametrize(
    "name, number",
    [
        ("compiled", signal.SIGINT),
        pytest.param("tff", signal.SIGTERM, marks=[pytest.mark.pinned, pytest.mark.namespace]),
        helpers.pinned("estimator", signal.SIGINT),
        pytest.param("parameter_server", signal.SIGTERM, marks=pytest.mark.namespace),
    ],
)
def test_a_stop_signal_saves_and_says_how_to_resume(name, number):
    process = helpers.start(
        "--data=iris", "--checkpoint_every=0", "--eval_every=20", *ENDLESS[name]
    )
    try:
        [metrics] = helpers.wait_for(lambda: list(Path("runs").glob("*/metrics.jsonl")))
        helpers.wait_for(lambda: helpers.records(metrics.parent))
        family = helpers.family(process)
        process.send_signal(number)
        for child in family if number == signal.SIGTERM else ():  # as a scheduler does
            with contextlib.suppress(psutil.NoSuchProcess):
                child.send_signal(number)
        assert process.wait(60) == 128 + number
    finally:
        process.kill()
    helpers.wait_for(lambda: helpers.all_gone(family), 30)
    output = Path("output.log").read_text()
    assert f"with --run_dir={metrics.parent} to resume" in output and "Traceback" not in output
    last = helpers.records(metrics.parent)[-1]["step"]
    assert os.listdir(metrics.parent / "checkpoints") == [f"step-{last:08d}.npz"]


class At(fedtrain.Callback):
    """Does something once, when a step is reached."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_record(self, record):
        if self.action and record["step"] >= self.step:
            self.action()
            self.action = None


CLUSTER = {"data": "iris", "eval_every": 100, "checkpoint_every": 100, "run_dir": "run"}


@pytest.mark.parametrize("backend", ["estimator", "parameter_server"])
def test_a_killed_worker_is_survived_and_a_killed_ps_is_resumed_from(train, backend, caplog):
    faults = [
        At(200, lambda: helpers.task("worker", 1).kill()),
        At(1000, lambda: helpers.task("ps").kill()),
    ]
    with pytest.raises(fedtrain.RunError, match="(?s)ps-0 was killed by signal 9.*to resume"):
        train(backend=backend, num_workers=2, steps=10**6, callbacks=faults, **CLUSTER)
    assert "worker-1 was killed by signal 9" in caplog.text
    assert not psutil.Process().children()
    before = helpers.records("run")
    assert before[-1]["step"] >= 1000
    smaller = {"num_workers": 1} if backend == "parameter_server" else {}
    result = train(backend=backend, steps=before[-1]["step"] + 100, **smaller, **CLUSTER)
    assert result.history[:5] == before[:5]
    assert result.step == before[-1]["step"] + 100 and result.test["accuracy"] > 0.85


def test_losing_every_worker_ends_the_run_and_it_resumes(train):
    options = {"data": "iris", "checkpoint_every": 2, "run_dir": "run"}
    fault = At(5, lambda: helpers.task("worker").kill())
    with pytest.raises(fedtrain.RunError, match="(?s)worker-0 was killed.*to resume"):
        train(num_workers=1, rounds=10**6, callbacks=[fault], **options)
    rounds = len(helpers.records("run")) + 2
    resumed, unbroken = train(rounds=rounds, **options), train(data="iris", rounds=rounds)
    helpers.assert_close(helpers.weights(resumed), helpers.weights(unbroken))


def test_a_frozen_worker_is_given_up(train, hurry, caplog):
    fault = At(3, lambda: (helpers.task("worker", 1).suspend(), hurry(5)))
    result = train(data="iris", num_workers=2, rounds=40, cluster_timeout=45, callbacks=[fault])
    assert "worker-1 has been silent for 45 s" in caplog.text
    assert result.step == 40 and not psutil.Process().children()


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


SMALL = {"data": "digits", "checkpoint_every": 2, "run_dir": "run"}
FLAGS = ["--engine=compiled", *(f"--{name}={value}" for name, value in SMALL.items())]


@pytest.mark.parametrize(
    "model, most_bytes", [("mlp", 100_000), ("linear", 15_000)], ids=["checkpoint", "export"]
)
def test_a_disk_that_takes_no_more_spoils_nothing(train, model, most_bytes):
    """A limit on file size fails writes as a full disk does, and needs no privilege."""
    train = functools.partial(train, model=model)
    train(rounds=2, **SMALL)
    export = snapshot("run/export")
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))  # noqa: E731
    done = helpers.cli(*FLAGS, f"--model={model}", "--rounds=4", preexec_fn=limit)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert "File too large" in done.stderr and "to resume" in done.stderr
    assert snapshot("run/export") == export and not list(Path("run").rglob("*.partial"))
    resumed, unbroken = train(rounds=4, **SMALL), train(data="digits", rounds=4)
    helpers.assert_close(helpers.weights(resumed), helpers.weights(unbroken), atol=0)
    assert [record["step"] for record in resumed.history] == [1, 2, 3, 4]


def test_a_read_only_run_is_refused_and_still_predicts(train):
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    if unprivileged and not shutil.which("setpriv"):
        pytest.skip("needs setpriv, since root writes anywhere")
    train(rounds=2, **SMALL)
    before = snapshot("run")

    def run(*arguments):
        command = [*unprivileged, *helpers.command(*arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    subprocess.run(["chmod", "-R", "a-w", "run"], check=True)
    try:
        refused, predicted = run(*FLAGS), run("predict", "--run_dir=run", "--data=digits")
    finally:
        subprocess.run(["chmod", "-R", "u+w", "run"], check=True)
    assert refused.returncode == 2 and "Cannot write to run: Permission denied" in refused.stderr
    assert predicted.stdout.count("\n") == 1798
    assert snapshot("run") == before
