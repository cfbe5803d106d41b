import io
import json
import os
import pty
import subprocess
import sys

import pandas as pd
import pytest

from fedtrain.cli import reference
from fedtrain.main import main
from fedtrain.system import private_network, stacks
from tests import helpers

TABLE = ["--data=t.csv", "--label=y"]


@pytest.fixture(autouse=True)
def _table(_in_scratch_folder, frame):
    frame.assign(same="a").to_csv("t.csv", index=False)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["--data=nowhere.csv"], "No file matches 'nowhere.csv'"),
        (["--data=t.csv"], "Set --label"),
        (["--data=t.csv", "--label=yy"], "Did you mean 'y'"),
        (["--data=t.csv", "--label=same"], "only one class"),
        ([*TABLE, "--client_column=city"], "no column 'city'"),
        ([*TABLE, "--client_column=site", "--clients_per_round=4"], "only 3 clients"),
        ([*TABLE, "--client_column=site", "--num_clients=4"], "--num_clients would be ignored"),
        ([*TABLE, "--num_clients=999"], "cannot fill 999 clients"),
        ([*TABLE, "--positive_class=maybe"], "the classes are 'no', 'yes'"),
        ([*TABLE, "--class_weights=yes:much"], "--class_weights must be"),
        ([*TABLE, "--task=regression"], "t.csv, line 2: "),
        (["--learning_rate=-0.1"], "must be above 0"),
        (["--model=resnet"], "Unknown --model"),
        (["--model=absent.py:build"], "absent.py, which does not exist"),
        ([f"--model={helpers.MODELS}:softmax"], "must give logits"),
        ([f"--model={helpers.MODELS}:too_wide"], "must give 10 outputs"),
        ([f"--model={helpers.MODELS}:conv_batch_norm"], "failed for input shape (60,)"),
        (["--input_shape=7,7"], "--input_shape needs (7, 7)"),
        (["--round=3"], "Did you mean '--rounds'"),
        (["--flagfile=absent.txt"], "absent.txt"),
        (["trian"], "Did you mean 'train'"),
        (["predict", "--data=t.csv"], "predict needs --run_dir"),
        (["predict", "--data=t.csv", "--run_dir=run"], "holds no exported model"),
        (["predict", "--rounds=2"], "--rounds would be ignored by predict"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(arguments, cause, capsys):
    assert main(arguments) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
    assert os.listdir() == ["t.csv"]


def test_help_flag_errors_and_the_package_need_no_tensorflow():
    code = (
        "import sys, fedtrain, fedtrain.main as m;"
        "fedtrain.train, fedtrain.Config, fedtrain.load_model;"
        "assert [m.main([flag]) for flag in ('--help', '--rounds=0', '--data=x.csv')] == [0, 2, 2];"
        "assert 'tensorflow' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (
        done.stdout.index("\nData\n")
        < done.stdout.index("--label")
        < done.stdout.index("\nModel\n")
    )


@pytest.mark.slow
def test_the_main_job_learns_and_prints_only_json():
    engine = "tff" if stacks.IS_PINNED and private_network.is_available() else "compiled"
    done = helpers.cli("--backend=fedprox", "--json")
    summary = json.loads(done.stdout)
    assert (summary["engine"], summary["step"]) == (engine, 100)
    assert summary["test"]["accuracy"] > 0.75
    assert summary["run_dir"].startswith("runs/fedprox-")
    starts = ("Rows:", "Task:", "Clients:", "Training fedprox", "round ", "Compiling the step")
    assert all(line.startswith(starts) for line in done.stderr.splitlines()), done.stderr


def test_train_again_evaluate_and_predict(capsys, frame):
    train = [*TABLE, "--engine=compiled", "--rounds=20", "--run_dir=run"]
    assert main(train) == 0
    first = capsys.readouterr()
    assert "accuracy" in first.out and "run/export" in first.out
    assert "round 20/20  loss" in first.err and "Task: classification" in first.err
    assert main(train) == 0
    again = capsys.readouterr()
    assert again.out == first.out and "has finished" in again.err

    assert main(["predict", "--run_dir=run", "--data=t.csv"]) == 0
    printed = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert main(["predict", "--run_dir=run", "--data=t.csv", "--output=out/p.csv"]) == 0
    assert pd.read_csv("out/p.csv").equals(printed)
    assert main(["evaluate", "--run_dir=run", "--data=t.csv", "--json"]) == 0
    test = json.loads(capsys.readouterr().out)["test"]
    assert (test["num_examples"], test["accuracy"]) == (300, (printed.prediction == frame.y).mean())
    assert main(["predict", "--run_dir=run", "--data=t.csv", "--output=t.csv"]) == 2


@pytest.mark.slow
def test_a_terminal_gets_a_bar():
    ours, theirs = pty.openpty()
    command = helpers.command("--engine=compiled", "--rounds=20")
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError):  # Linux's end of a terminal's output
        while piece := os.read(ours, 4096):
            shown += piece
    assert process.wait(60) == 0
    assert all(part in shown.decode() for part in ("━", "20/20", "loss", "0:00:0"))


def test_the_flag_reference_is_current():
    assert (helpers.ROOT / "docs/flags.md").read_text() == reference.markdown() + "\n"


@pytest.mark.pinned
def test_sites_need_the_current_stack(capsys):
    assert main(["invite", "--federation=fed", "--address=127.0.0.1:1", "--sites=east"]) == 2
    assert "invite needs Python 3.12 or later" in capsys.readouterr().err
