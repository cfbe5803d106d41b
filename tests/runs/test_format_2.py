"""Run directories as format 2 wrote them. They stay as they are; a new format adds its own.

Beside each run, NAME.csv has that release's predictions, and NAME-continued.csv has those that it
made after training the run for two more rounds or steps. The rows of `clinical`, `codes` and
`forecast` hold cells, weights and times that are now read differently.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import fedtrain
from fedtrain.cli import flags
from fedtrain.system import private_network, stacks
from tests.helpers import ROOT, records, slow

STORED = ROOT / "tests/runs/format-2"


@pytest.fixture(autouse=True)
def _copies(_in_scratch_folder):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def options_of(name):
    options = flags.parse([f"--flagfile={name}/flags.txt"]).options
    if options.get("engine") == "tff" and not (stacks.IS_PINNED and private_network.is_available()):
        options["engine"] = "compiled"
    return {**options, "data": Path(options["data"]).name, "run_dir": name}


def assert_predicts(name, expected):
    predicted = fedtrain.load_model(name).predict(options_of(name)["data"])
    expected = pd.read_csv(expected, dtype={"prediction": str} if name == "codes" else None)
    pd.testing.assert_frame_equal(predicted, expected, check_dtype=False, atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "fedavg",
        slow("fedprox"),
        "scaffold",
        "text",
        slow("estimator"),
        slow("parameter_server"),
        slow("clinical"),
        slow("codes"),
        slow("forecast"),
    ],
)
def test_it_opens_predicts_the_same_and_continues_as_the_release_would_have(name):
    stored, history = json.loads(Path(name, "summary.json").read_text()), records(name)
    manifest = Path(name, "run.json").read_bytes()
    assert fedtrain.train(**options_of(name)).summary == stored
    assert fedtrain.compare(name).table.test_loss[0] == stored["test"]["loss"]
    assert_predicts(name, f"{name}.csv")

    length = {"rounds" if stored["engine"] else "steps": stored["step"] + 2}
    longer = fedtrain.train(**options_of(name) | length)
    assert longer.history[: len(history)] == history
    assert longer.summary["stability_guard"] == stored["stability_guard"]
    assert_predicts(name, f"{name}-continued.csv")
    assert Path(name, "run.json").read_bytes() == manifest


def test_its_first_command_continues_it_with_the_guard_that_a_new_run_lacks(train):
    command = {
        "data": "table.csv", "label": "y", "ignore_columns": "amount", "client_column": "site",
        "checkpoint_every": 0, "model": "mlp", "hidden_units": 4, "rounds": 5,
    }  # fmt: skip
    with pytest.raises(fedtrain.UserError, match="--stability_guard was true and is now false"):
        train(run_dir="fedavg", stability_guard=False, **command)
    train(run_dir="fedavg", **command)
    assert_predicts("fedavg", "fedavg-continued.csv")
    table = fedtrain.compare(["fedavg", train(**command).run_dir]).table
    assert sorted(table.stability_guard) == ["false", "true"] and "clip_norm" not in table


def test_a_private_run_continues_but_is_known_to_give_no_protection(caplog):
    assert_predicts("private", "private.csv")
    history = fedtrain.train(**options_of("private")).history
    assert "gives no protection" in caplog.text
    longer = fedtrain.train(**options_of("private") | {"rounds": 5})
    assert longer.history[:3] == history and longer.summary["privacy"]["protected"] is False


def test_a_new_refusal_does_not_stop_a_stored_run(train):
    """The release took a median of two updates."""
    manifest = Path("fedavg/run.json")
    stored = json.loads(manifest.read_text())
    changes = {"aggregator": "median", "clients_per_round": 2}
    manifest.write_text(json.dumps({**stored, "settings": stored["settings"] | changes}))
    options = options_of("fedavg") | changes | {"rounds": 4}
    assert train(**options).step == 4
    with pytest.raises(fedtrain.UserError, match="needs three updates"):
        train(**options | {"run_dir": "new"})


def test_its_flagfile_names_an_algorithm_by_a_switch_that_is_gone():
    assert "--scaffold=" in Path("scaffold/flags.txt").read_text()
    assert flags.parse(["--flagfile=scaffold/flags.txt"]).options["algorithm"] == "scaffold"
    with pytest.raises(fedtrain.UserError, match="Unknown flag --scaffold"):
        flags.parse(["--scaffold"])
