"""Who may resume a run directory, and from what."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedtrain
from tests import helpers
from tests.helpers import assert_close, weights

RUN = {"data": "iris", "checkpoint_every": 2, "run_dir": "run", "fast_paths": False}


class Bomb:
    """Unpickling this makes a folder."""

    def __reduce__(self):
        return os.mkdir, ("exploded",)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(b"NUMPY", content.index(b"weights/0")) + 130] ^= 1
    path.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:500]),
        lambda path: path.write_bytes(b""),
        flip_a_bit,
        lambda path: np.savez(path, format_version=1, **{"weights/0": np.array([Bomb()])}),
    ],
    ids=["cut", "empty", "one bit", "pickle"],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(fit, damage, caplog):
    unbroken = fit(rounds=6, **RUN)
    expected = weights(unbroken)
    damage(Path("run/checkpoints/step-00000006.npz"))
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 7, "seco')
    resumed = fit(rounds=6, **RUN)
    assert "step-00000006.npz is damaged" in caplog.text and not os.path.exists("exploded")
    assert_close(weights(resumed), expected, atol=0)
    assert resumed.history[:4] == unbroken.history[:4]
    assert [record["step"] for record in helpers.records("run")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_a_second_run_on_the_same_directory_is_refused(train):
    others = []

    class Second(fedtrain.Callback):
        def on_start(self, run):
            others.append(helpers.cli("--data=iris", "--engine=compiled", "--run_dir=run"))

    assert train(rounds=2, callbacks=[Second()], **RUN).step == 2
    assert others[0].returncode == 2 and "Another process is training in run" in others[0].stderr


@pytest.mark.slow
def test_changed_data_or_code_is_refused_but_moved_files_are_not(train, frame):
    frame.to_csv("t.csv", index=False)
    shutil.copy(helpers.MODELS, "mine.py")
    options = {"label": "y", "model": "mine.py:known_mlp", "run_dir": "run"}
    train(data="t.csv", rounds=2, **options)
    os.rename("t.csv", "moved.csv")
    assert train(data="moved.csv", rounds=3, **options).step == 3

    frame.loc[5, "noise"] += 0.01
    frame.to_csv("t.csv", index=False)
    with pytest.raises(fedtrain.UserError, match="the data .* has changed"):
        train(data="t.csv", rounds=4, **options)
    Path("mine.py").write_text(Path("mine.py").read_text().replace('"relu"', '"tanh"'))
    with pytest.raises(fedtrain.UserError, match="the content of --model has changed"):
        train(data="moved.csv", rounds=4, **options)
    assert len(helpers.records("run")) == 3


@pytest.mark.parametrize("name", ["thesis.tex", "export/model.bin", "metrics.jsonl", "run.json"])
def test_someone_elses_files_are_left_alone(train, name):
    theirs = Path("run", name)
    theirs.parent.mkdir(parents=True)
    theirs.write_text('{"format_version": 1}')
    with pytest.raises(fedtrain.UserError, match="is no run directory|is damaged"):
        train(rounds=1, **RUN)
    assert [path for path in Path("run").rglob("*") if path.is_file()] == [theirs]
    assert json.loads(theirs.read_text()) == {"format_version": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"rounds": 2},
        {"backend": "estimator", "steps": 20},
        {"backend": "estimator", "steps": 20, "num_workers": 1},
        {"backend": "parameter_server", "steps": 20, "num_workers": 1},
    ],
)
def test_a_path_that_looks_like_a_glob_is_only_a_path(train, options):
    result = train(data="iris", run_dir="study [2024]/is it *?/run", **options)
    assert result.summary["validation"]["num_examples"] == 15
    assert len(fedtrain.load_model(result.run_dir).predict("iris")) == 150
