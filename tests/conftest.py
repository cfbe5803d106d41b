import gc
import itertools
import os
import time

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.backends.federated.fast import native
from fedtrain.reports import charts
from fedtrain.system import clock, private_network, stacks
from tests import ci, training

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import onnxruntime themselves.

if not stacks.IS_PINNED:
    collect_ignore = ["backends/estimator", "backends/federated/test_tff.py"]
else:
    collect_ignore = ["sites"]


def pytest_addoption(parser):
    parser.addoption(
        "--each-model",
        action="store_true",
        help="run each model of the zoo alone under the backends that start processes",
    )
    parser.addoption(
        "--without-native", action="store_true", help="keep this process from the native dense step"
    )
    parser.addoption("--ci-share", action="store_true", help="run this stack's share of CI's tests")
    parser.addoption("--outcomes", help="a file to which each test's outcome is added")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--ci-share"):
        ours = ci.share([item.nodeid for item in items], stacks.IS_PINNED)
        items[:] = [item for item in items if item.nodeid in ours]


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--outcomes"):
        with open(path, "a") as file:
            for outcome in ("passed", "skipped"):
                for report in terminalreporter.stats.get(outcome, ()):
                    reason = report.longrepr[2] if outcome == "skipped" else ""
                    print(report.nodeid, outcome, reason, sep="\t", file=file)


def pytest_runtest_setup(item):
    if item.get_closest_marker("pinned") and not stacks.IS_PINNED:
        pytest.skip("needs the pinned stack")
    if item.get_closest_marker("namespace") and not private_network.is_available():
        pytest.skip("needs a network namespace")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test is skipped from where it asks for something that this machine cannot have.

    That is Estimator or TFF on the current stack, and a port on a system that cannot hide it.
    """
    try:
        return (yield)
    except (fedtrain.UserError, AssertionError) as error:
        if isinstance(error, fedtrain.UserError):
            if not stacks.IS_PINNED and "needs Python 3.11" in str(error):
                pytest.skip("needs the pinned stack")
            refusal = error
        else:  # The test may have been waiting for another refusal, which comes later.
            refusal = error.__context__
        is_for_a_port = isinstance(refusal, fedtrain.UserError) and "--open_ports" in str(refusal)
        if is_for_a_port and not private_network.is_available():
            pytest.skip("needs a network namespace")
        raise


def pytest_collection_finish():
    """TensorFlow's million objects never die, so the collector need not look at them again."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)  # Tracing a graph makes objects by the hundred thousand.


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _without_charts(request, monkeypatch):
    """Drawing takes a third of a small run, so it is left to the tests marked `charts`."""
    if not request.node.get_closest_marker("charts"):
        monkeypatch.setattr(charts, "of_run", lambda *_: {})


@pytest.fixture(autouse=True)
def _without_native(request, monkeypatch):
    if request.config.getoption("--without-native"):
        monkeypatch.setattr(native, "covered_chain", lambda *_: None)


def in_new_folders(function, folders):
    def run(**options):
        if options.get("backend", "fedavg").startswith("fed"):
            options.setdefault("engine", "compiled")
        return function(**{"run_dir": next(folders), **options})

    return run


@pytest.fixture
def train(tmp_path):
    """fedtrain.train in a new run directory, on the compiled engine unless told otherwise."""
    return in_new_folders(fedtrain.train, (tmp_path / f"run-{n}" for n in itertools.count()))


@pytest.fixture
def fit(tmp_path):
    """Like `train`, but it stops after training: for tests of weights and records."""
    return in_new_folders(training.fit, (tmp_path / f"fit-{n}" for n in itertools.count()))


@pytest.fixture
def hurry(monkeypatch):
    """`hurry(10)` lets this process's deadlines pass ten times as fast from then on."""

    def speed_up(factor):
        start = time.monotonic()
        monkeypatch.setattr(clock, "now", lambda: start + factor * (time.monotonic() - start))

    return speed_up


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
