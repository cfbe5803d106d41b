import itertools

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.reports import charts


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train(tmp_path, monkeypatch, request):
    """fedtrain.train in a new run directory, on the compiled engine unless told otherwise.

    Drawing takes a third of a tiny run, so the report's charts are left to the tests of the report,
    the contract, the docs and the experiments.
    """
    if request.path.name != "test_report.py":
        monkeypatch.setattr(charts, "of_run", lambda *_: {})
    numbers = itertools.count()

    def run(**options):
        if options.get("backend", "fedavg").startswith("fed"):
            options.setdefault("engine", "compiled")
        options.setdefault("run_dir", tmp_path / f"run-{next(numbers)}")
        return fedtrain.train(**options)

    return run


@pytest.fixture
def frame():
    """A small table with gaps, whose label follows from a number and a category."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "size (cm)": rng.normal(50, 10, 300).round(1),
            "colour": rng.choice(["red", "grün", "blue"], 300),
            "noise": rng.normal(size=300).round(2),
            "site": rng.choice(["north", "south", "east"], 300),
        }
    )
    score = (table["size (cm)"] - 50) / 10 + 2 * (table["colour"] == "red") - 0.6
    table["y"] = np.where(score > 0, "yes", "no")
    table.loc[::17, "noise"] = np.nan
    table.loc[::41, "colour"] = None
    return table


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FEDTRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
