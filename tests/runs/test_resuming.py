"""A run resumes from a folder in which something is missing, out of reach, or too new."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedtrain
from fedtrain.runs.checkpoints import Checkpoints
from tests.helpers import assert_close, clients, exported_weights, records, slow, weights

RUN = {
    "data": clients((20, 30))[1],
    "checkpoint_every": 2,
    "eval_every": 1,
    "run_dir": "run",
    "fast_paths": False,
}


@pytest.mark.slow
def test_the_best_model_is_rolled_back_with_the_checkpoint(train):
    options = {**RUN, "early_stopping": 9}
    expected = exported_weights(train(rounds=4, **options))
    assert train(rounds=8, **options).summary["exported_step"] == 8
    os.remove("run/summary.json")
    for step in (6, 8):
        Path(f"run/checkpoints/step-{step:08d}.npz").write_bytes(b"")
    resumed = train(rounds=4, **options)
    assert resumed.summary["exported_step"] == 4
    assert_close(exported_weights(resumed), expected, atol=0)


@pytest.mark.slow
def test_only_the_best_models_that_a_checkpoint_needs_are_kept(fit, caplog):
    fit(rounds=9, early_stopping=9, **RUN)
    best = sorted(path.name for path in Path("run/checkpoints").glob("best*"))
    assert best == ["best-00000004.npz", "best-00000006.npz", "best-00000008.npz", "best.npz"]
    fit(rounds=10, early_stopping=9, **RUN)
    assert "missing" not in caplog.text
    for path in Path("run/checkpoints").glob("best*"):
        path.unlink()
    fit(rounds=11, early_stopping=9, **RUN)
    assert "The best model so far, of round 10, is missing" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["checkpoints/step-00000004.npz", "checkpoints/best.npz", "run.json"]
)
def test_a_file_that_is_out_of_reach_for_a_while_is_not_taken_for_damaged(fit, name):
    options = {**RUN, "early_stopping": 9}
    fit(rounds=4, **options)
    path, content = Path("run", name), Path("run", name).read_bytes()
    path.unlink()
    path.mkdir()  # Reading it now fails in the operating system.
    with pytest.raises((fedtrain.RunError, fedtrain.UserError), match=f"Cannot read {path}: Is a"):
        fit(rounds=5, **options)
    assert path.is_dir() and len(records("run")) == 4
    path.rmdir()
    path.write_bytes(content)
    assert fit(rounds=5, **options).step == 5


def test_any_changed_byte_is_damage_or_changes_nothing(fit):
    fit(rounds=2, **RUN)
    path = Path("run/checkpoints/step-00000002.npz")
    content, expected = path.read_bytes(), weights("run")
    for position in np.random.default_rng(0).choice(len(content), 400, replace=False):
        changed = bytearray(content)
        changed[position] ^= 1 << position % 8
        path.write_bytes(changed)
        found = Checkpoints(path.parent).latest()
        assert path.exists() == bool(found.step)
        if found.step:
            assert_close(found.groups["weights"], expected, atol=0)


def cut_records():
    lines = Path("run/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("run/metrics.jsonl").write_text(lines[0] + lines[1][:20])


def spoil_a_record():
    lines = Path("run/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("run/metrics.jsonl").write_text("".join([lines[0], "17\n", *lines[2:]]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss, message, steps",
    [
        (cut_records, "metrics.jsonl lacks the records after round 1, up to 4", [1, 5]),
        (lambda: os.remove("run/metrics.jsonl"), "lacks the records after round 0, up to 4", [5]),
        (spoil_a_record, "metrics.jsonl lacks the records of 1 earlier round(s)", [1, 3, 4, 5]),
        (
            lambda: shutil.rmtree("run/checkpoints"),
            "checkpoints holds no checkpoint, although the run had reached round 4",
            [1, 2, 3, 4, 5],
        ),
        (
            lambda: os.remove("run/checkpoints/step-00000004.npz"),
            "checkpoints holds no checkpoint after round 2, although the run had reached round 4",
            [1, 2, 3, 4, 5],
        ),
    ],
)
def test_a_resumed_run_says_what_is_missing(fit, caplog, loss, message, steps):
    fit(rounds=4, **RUN)
    assert not caplog.text
    loss()
    assert [record["step"] for record in fit(rounds=5, **RUN).history] == steps
    assert message in caplog.text


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    "name, harm",
    [
        ("summary.json", lambda path: path.write_text("")),
        ("export/saved_model.pb", cut_short),
        slow("export/variables/variables.data-00000-of-00001", cut_short),
        slow("export/variables/variables.index", Path.unlink),
        slow("export/assets.extra/weights.npz", cut_short),
        slow("export/assets.extra/fedtrain.json", cut_short),
        slow("export", shutil.rmtree),
        slow("report.html", cut_short),
        slow("clients.csv", cut_short),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_same_command_writes_a_damaged_result_again(train, caplog, name, harm):
    first = train(rounds=2, **RUN)
    path, expected = Path("run", name), exported_weights(first)
    harm(path)
    again = train(rounds=2, **RUN)
    assert "written again from the checkpoint" in caplog.text
    assert (again.test, again.history) == (first.test, first.history)
    assert_close(exported_weights(again), expected, atol=0)
    caplog.clear()
    assert train(rounds=2, **RUN).summary == again.summary and "damaged" not in caplog.text


@pytest.mark.charts
def test_a_finished_run_says_that_its_records_are_missing(train, caplog):
    expected = train(rounds=2, **RUN).test
    os.remove("run/metrics.jsonl")
    train(rounds=2, **RUN)
    assert "lacks the records after round 0" in caplog.text
    os.remove("run/summary.json")
    assert train(rounds=2, **RUN).test == expected
