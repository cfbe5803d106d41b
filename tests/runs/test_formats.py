"""Run directories as format 1 wrote them. They stay as they are; a new format adds its own."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.cli import flags
from fedtrain.system import stacks
from tests.helpers import ROOT, records, slow
from tests.runs import awkward

STORED = ROOT / "tests/runs/format-1"


@pytest.fixture(autouse=True)
def _copies(_in_scratch_folder):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def resume(name, **changes):
    options = flags.parse([f"--flagfile={name}/flags.txt"]).options
    return fedtrain.train(run_dir=name, **{**options, **changes})


@pytest.mark.parametrize("name", ["fedavg", "fedprox", "estimator", slow("parameter_server")])
def test_a_stored_run_opens_predicts_and_continues(name):
    stored, history = json.loads(Path(name, "summary.json").read_text()), records(name)
    assert resume(name).summary == stored
    assert fedtrain.compare(name).table.test_accuracy[0] == stored["test"]["accuracy"]
    predicted, expected = fedtrain.load_model(name).predict("table.csv"), pd.read_csv(f"{name}.csv")
    pd.testing.assert_frame_equal(predicted, expected, check_dtype=False, atol=1e-5)

    changes = {"rounds" if stored["engine"] else "steps": stored["step"] + 1}
    if stored["engine"] and not stacks.IS_PINNED:
        changes["engine"] = "compiled"
    longer = resume(name, **changes)
    assert longer.history[:-1] == history and longer.step == stored["step"] + 1
    assert longer.test["loss"] == pytest.approx(stored["test"]["loss"], rel=0.2)


@pytest.mark.parametrize(
    "file, use",
    [
        ("run.json", lambda: resume("fedavg")),
        ("summary.json", lambda: fedtrain.compare("fedavg")),
        ("checkpoints/step-00000020.npz", lambda: resume("fedavg", rounds=21)),
        ("export/assets.extra/fedtrain.json", lambda: fedtrain.load_model("fedavg")),
        (
            "export/assets.extra/weights.npz",
            lambda: fedtrain.train(data="table.csv", warm_start="fedavg"),
        ),
    ],
)
def test_a_newer_format_is_refused_and_left_as_it_is(file, use):
    path = Path("fedavg", file)
    if path.suffix == ".json":
        path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 99}))
    else:
        np.savez(path, **{**np.load(path), "format_version": 99})
    before = path.read_bytes()
    with pytest.raises(fedtrain.UserError, match=f"{path.name} has format version 99.*upgrade"):
        use()
    assert path.read_bytes() == before and Path("fedavg/summary.json").exists()


@pytest.mark.slow
def test_a_stored_run_keeps_its_encoding_in_its_own_export_and_in_later_ones(train):
    """The release's predictions show its mistakes, such as an empty column that later counts."""
    awkward.write()
    expected = pd.read_csv("awkward.csv")
    options = {**awkward.OPTIONS["awkward table"], "learning_rate": 1e-12, "rounds": 1}
    started = train(warm_start="awkward", **options)
    shutil.copytree("stopped/awkward-table", "again")
    again = train(run_dir="again", **awkward.OPTIONS["awkward table"])
    for run_dir in ("awkward", again.run_dir, started.run_dir):
        predicted = fedtrain.load_model(run_dir).predict(awkward.later_table())
        pd.testing.assert_frame_equal(predicted, expected, check_dtype=False, atol=1e-5)
