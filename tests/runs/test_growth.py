"""What a run stores grows no more than it must."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

import fedtrain
from fedtrain.data import loading, splits
from fedtrain.runs import state_files
from fedtrain.runs.checkpoints import Checkpoints, Snapshot
from fedtrain.runs.client_states import ClientStates
from tests import helpers
from tests.helpers import assert_close, weights


@pytest.fixture
def in_files(monkeypatch):
    monkeypatch.setattr(state_files, "MOST_BYTES_IN_A_CHECKPOINT", 0)


def states_of(checkpoint):
    states = ClientStates((np.zeros(200),), 50)
    checkpoint.load_client_states(states)
    return states


def save_rounds(folder, count, rng):
    """Five of fifty clients change in each. Yields the step and every client's value."""
    states, expected = ClientStates((np.zeros(200),), 50), np.zeros(50)
    for step in range(1, count + 1):
        states, clients = states.successor(), rng.choice(50, 50 if step == 1 else 5, False)
        expected[clients] = rng.random(len(clients))
        states.write(clients, (np.repeat(expected[clients, None], 200, axis=1),))
        Checkpoints(folder).save(step, Snapshot({"weights": [np.zeros(1)]}, states))
        yield step, expected.copy()
        if step % 7 == 0:
            states = states_of(Checkpoints(folder).latest())


@pytest.mark.parametrize("seed", range(3))
def test_a_checkpoint_writes_what_changed_and_each_that_is_kept_is_whole(in_files, tmp_path, seed):
    history, written, all_states = {}, [], 50 * 1600
    for step, history[step] in save_rounds(tmp_path, 60, np.random.default_rng(seed)):
        written.append(state_files.path_of(tmp_path, step).stat().st_size)
        sizes = [
            sum(path.stat().st_size for path in tmp_path.glob(f"states-*{end}"))
            for end in ("[0-9].npz", ".copy.npz")
        ]
        assert sizes[1] <= sizes[0] < 4 * all_states
        for kept in Checkpoints(tmp_path).steps():
            [values] = states_of(Checkpoints(tmp_path).read(kept)).read(np.arange(50))
            np.testing.assert_array_equal(values[:, -1], history[kept])
    assert np.mean(written[1:]) < 0.2 * all_states


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"PK")])
def test_a_lost_state_file_sets_its_checkpoint_aside(in_files, tmp_path, caplog, harm):
    history = dict(save_rounds(tmp_path, 3, np.random.default_rng(0)))
    harm(state_files.path_of(tmp_path, 3))
    latest = Checkpoints(tmp_path).latest()
    assert latest.step == 2 and "needs states-00000003.npz" in caplog.text
    np.testing.assert_array_equal(states_of(latest).read(np.arange(50))[0][:, 0], history[2])


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"PK")])
def test_no_single_damaged_file_loses_more_than_one_checkpoint(in_files, tmp_path, harm):
    Path("whole").mkdir()
    history = dict(save_rounds(Path("whole"), 6, np.random.default_rng(0)))
    for name in os.listdir("whole"):
        folder = Path(shutil.copytree("whole", f"without-{name}"))
        harm(folder / name)
        usable = []
        while (latest := Checkpoints(folder).latest()).step:
            [values] = states_of(latest).read(np.arange(50))
            np.testing.assert_array_equal(values[:, 0], history[latest.step])
            usable.append(latest.step)
            latest.path.unlink()
        assert len(usable) >= 2, name


def test_a_run_resumes_from_its_state_files(fit, monkeypatch):
    options = {
        "data": helpers.clients((9,) * 8)[1],
        "algorithm": "scaffold",
        "clients_per_round": 3,
    }
    options |= {"checkpoint_every": 1}
    unbroken = weights(fit(rounds=8, **options))
    monkeypatch.setattr(state_files, "MOST_BYTES_IN_A_CHECKPOINT", 0)
    fit(rounds=4, run_dir="run", **options)
    assert_close(weights(fit(rounds=8, run_dir="run", **options)), unbroken, atol=0)
    assert list(Path("run/checkpoints").glob("states-*"))


@pytest.mark.parametrize(
    "backend", [{"rounds": 3}, helpers.slow({"backend": "estimator", "steps": 3})], ids=str
)
def test_the_confusion_matrix_can_stay_in_the_summary_alone(train, backend):
    options = {"data": "iris", "eval_every": 1, **backend}
    usual = train(**options)
    lean = train(record_confusion_matrix=False, **options)
    lines = (lean.run_dir / "metrics.jsonl").read_text().splitlines()
    for line, record in zip(lines, usual.history, strict=True):
        del record["validation"]["confusion_matrix"]
        assert json.loads(line)["validation"] == record["validation"]
    assert (lean.summary["validation"], lean.test) == (usual.summary["validation"], usual.test)


def test_a_large_confusion_matrix_is_stored_as_its_filled_cells(train):
    rng, y = np.random.default_rng(0), np.arange(3000) % 300
    x = (rng.normal(size=(300, 8))[y] + rng.normal(size=(3000, 8))).astype(np.float32)
    options = {"data": (x[600:], y[600:]), "test_data": (x[:600], y[:600]), "rounds": 2}
    run = train(task="classification", **options)
    predicted = fedtrain.load_model(run.run_dir).predict(x[:600]).prediction.astype(int)
    expected = confusion_matrix(y[:600], predicted, labels=range(300))
    assert run.test["confusion_matrix"] == expected.tolist()
    stored = json.loads((run.run_dir / "summary.json").read_text())["test"]["confusion_matrix"]
    assert stored["cells"] == [[i, j, expected[i, j]] for i, j in np.argwhere(expected)]
    assert (run.run_dir / "metrics.jsonl").stat().st_size < 300**2
    again = train(task="classification", run_dir=run.run_dir, **options)
    assert again.history == run.history and again.summary == run.summary


@pytest.mark.slow
def test_a_sweep_types_its_data_once_and_splits_it_once_for_each_seed(frame, train, monkeypatch):
    calls = []
    for module, name in ((loading, "for_training"), (splits, "split")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, f=real: (calls.append(f.__name__), f(*a))[1])
    options = {"data": frame, "label": "y", "rounds": 1}
    sweep = fedtrain.sweep({"learning_rate": [0.01, 0.1], "seed": [0, 1]}, **options)
    assert sorted(calls) == ["for_training", "split", "split"]
    alone = train(learning_rate=0.1, seed=1, **options)
    assert alone.test in [run.test for runs in sweep.runs for run in runs]
