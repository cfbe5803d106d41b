"""A result is written whole, or the command fails. A flagfile repeats any run."""

import os
import resource
import subprocess

import pandas as pd
import pytest

import fedtrain
from fedtrain.cli import flags
from fedtrain.main import main
from tests.helpers import ROOT, command, slow

STORED = ROOT / "tests/runs/format-1"
PREDICT = ["predict", f"--run_dir={STORED}/fedavg", f"--data={STORED}/table.csv"]


@pytest.mark.parametrize(
    "arguments, unbuffered", [(["--help"], "1"), (["--help"], ""), slow(PREDICT, "1")]
)
def test_a_disk_that_fills_under_stdout_is_a_failure(arguments, unbuffered):
    with open("out.csv", "w") as out:
        # The limit holds for every file, so the output is made to start just short of it.
        out.seek(2**26 - 500)
        done = subprocess.run(
            command(*arguments), stdout=out, stderr=subprocess.PIPE, text=True, timeout=120,
            env={**os.environ, "PYTHONUNBUFFERED": unbuffered},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**26, 2**26)),
        )  # fmt: skip
    assert done.returncode == 1
    assert done.stderr.endswith("Cannot write the result to standard output: File too large.\n")


def test_a_closed_stdout_is_a_failure():
    done = subprocess.run(
        command("--version"), stderr=subprocess.PIPE, text=True, preexec_fn=lambda: os.close(1)
    )
    assert done.returncode == 1
    assert done.stderr == "error: Cannot write the result: standard output is closed.\n"


def test_the_flagfile_repeats_a_run_whose_names_hold_line_breaks(fit, frame):
    names = {"y": "outcome\n--rounds=9", "noise": "noise,\nin dB"}
    frame.rename(columns=names).to_csv("t.csv ", index=False)
    first = fit(data="t.csv ", label=names["y"], ignore_columns=[names["noise"]], rounds=2)
    options = flags.parse([f"--flagfile={first.run_dir}/flags.txt"]).options
    assert (options["label"], options["rounds"]) == (names["y"], "2")
    assert fedtrain.Config.from_options(**options).ignore_columns == (names["noise"],)
    assert fit(run_dir=first.run_dir, **options).history == first.history


def test_json_in_a_flag_must_be_text(capsys):
    assert main(["--label:json=3"]) == 2
    assert "--label:json must be text" in capsys.readouterr().err


def test_files_are_clients_under_a_central_backend_too(train, frame, tmp_path):
    (tmp_path / "sites").mkdir()
    for site, rows in frame.groupby("site"):
        rows.drop(columns="site").to_csv(f"sites/{site}.csv", index=False)
    options = {"data": "sites", "label": "y", "backend": "estimator", "steps": 5}
    result = train(partition="files", **options)
    clients = pd.read_csv(result.run_dir / "clients.csv")
    assert clients.client.tolist() == ["east.csv", "north.csv", "south.csv"]
    assert clients.test_examples.sum() == result.test["num_examples"]
    with pytest.raises(fedtrain.UserError, match="--partition would be ignored"):
        train(partition="iid", **options)
