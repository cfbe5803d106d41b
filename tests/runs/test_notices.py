"""A run says when it has ended too soon or on a bad step, and how to go on."""

import shlex
from pathlib import Path

import pytest

import fedtrain
from fedtrain.main import main
from fedtrain.reports import notices
from fedtrain.runs.directory import RunDirectory
from tests.helpers import records


def test_a_run_that_still_learns_fast_gives_the_command_that_continues_it(capsys):
    assert main(["--data=digits", "--rounds=20", "--engine=compiled", "--run_dir=my run"]) == 0
    [line] = [line for line in capsys.readouterr().err.split("\n") if "still falling" in line]
    assert "The validation loss was still falling" in Path("my run/report.html").read_text()

    program, *arguments = shlex.split(line.partition("To continue: ")[2])
    assert (program, main(arguments)) == ("fedtrain", 0)
    assert "Resuming from round 20" in capsys.readouterr().err and len(records("my run")) == 40


def said_of(losses, part="validation", options=None, **flags):
    config = fedtrain.Config.from_options(**flags)
    summary = {"guard_factor": None, "privacy": None, "stopped_early": False}
    history = [{part: {"loss": loss}} for loss in losses]
    summary |= {"options": options or {}, "data": {"on_training_rows": []}}
    return " ".join(notices.announced(config, RunDirectory("run"), summary, history))


@pytest.mark.parametrize(
    "losses, text",
    [
        ([9, 7, 6, 5, 4, 3], "still falling fast when the run ended, from 5 to 3"),
        ([1.3, 1.0, 2.9, 0.9, 1.0, 3.8], "ended at 3.8, far above its best of 0.9"),
        ([9, 4, 3.1, 3.0, 2.95, 2.9], None),
        ([3, 5, 3, 5, 4, 3], None),
        ([3], None),
    ],
)
def test_only_a_curve_that_has_not_settled_is_spoken_of(losses, text):
    assert text in said_of(losses) if text else not said_of(losses)


def test_the_advice_is_one_that_can_be_followed():
    assert "The training loss was still falling" in said_of([9, 5], "train")
    assert "run_dir='run' and rounds=200" in said_of([9, 5], options={"data": None})
    assert "--steps=4000" in said_of([9, 5], backend="estimator")
    assert "start a new run with --rounds=200" in said_of([9, 5], target_epsilon=1)
