"""A user's script is never run again just to fetch a function from it."""

import subprocess
import sys
from pathlib import Path

import pytest

import fedtrain
from fedtrain.system import scripts

BUILD = """
import fedtrain

def build(shape, outputs):
    import tensorflow as tf
    return tf.keras.Sequential([tf.keras.layers.Dense(outputs)])
"""
SCRIPT = """
with open("ran.txt", "a") as log:
    log.write("once")
fedtrain.train(data="iris", model=build, rounds=1, engine="compiled", run_dir="run")
fedtrain.load_model("run").keras_model
try:
    fedtrain.train(data="iris", model=build, backend="parameter_server")
except fedtrain.UserError as refusal:
    print(refusal)
"""


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_once():
    Path("study.py").write_text(BUILD + SCRIPT)
    done = subprocess.run([sys.executable, "study.py"], capture_output=True, text=True, timeout=200)
    assert "each task would run that whole script again" in done.stdout, done.stderr
    with pytest.raises(fedtrain.UserError, match="would run that whole script again"):
        fedtrain.load_model("run").export("keras", "model.keras")

    Path("model.py").write_text(BUILD)
    assert fedtrain.load_model("run", "model.py:build").keras_model.count_params() == 15
    assert Path("ran.txt").read_text() == "once"


@pytest.mark.parametrize(
    "rest, is_script",
    [
        ("fedtrain.train(model=build)", True),
        ("def main():\n    fedtrain.train(model=build)\nmain()", True),
        ("options = {'model': build}\nresult = fedtrain.train(**options)", True),
        ("for model in [build]:\n    fedtrain.train(model=model)", True),
        ("", False),
        ("import random\nrandom.seed(0)\nMODELS = {'plain': build}", False),
        ("if __name__ == '__main__':\n    fedtrain.train(model=build)", False),
        ("import functools\nbuild = functools.partial(print, 1)", False),
    ],
)
def test_a_script_is_told_from_a_file_of_definitions(rest, is_script):
    Path("file.py").write_text(BUILD + rest)
    assert scripts.uses_when_run(Path("file.py"), "build") == is_script
