"""Named settings, pivots, targets and curves: a paper's table needs no finishing by hand."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.main import main
from tests import helpers, user_algorithms, user_models

SMALL = {"data": "iris", "rounds": 2, "num_clients": 3}
LAM = """
import fedtrain

class Lam(fedtrain.Algorithm):
    def __init__(self, strength=0.01):
        self.strength = strength

    def advance(self, update, server):
        return [(1 - self.strength) * u for u in update], ()
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "FedAvg.txt").write_text("--backend=fedavg\n")
    (folder / "Fed & Dyn.txt").write_text("--algorithm=feddyn\n--algorithm_args=alpha:0.1\n")
    settings = f"--settings={folder}/FedAvg.txt,{folder}/Fed & Dyn.txt"
    flags = ["--data=iris", "--rounds=8", "--eval_every=1", "--speed_spread=1", "--num_clients=4"]
    grid = ["--grid=partition=iid,shards", "--grid=seed=0,1", "--test_fraction=0.4"]
    assert main(["sweep", settings, *flags, *grid, f"--run_dir={folder}/runs"]) == 0
    return folder / "runs"


def runs_of(study, pattern):
    folders = sorted(study.glob(pattern))
    return [(json.loads((f / "summary.json").read_text()), helpers.records(f)) for f in folders]


def sent(records):
    return sum(record["train"]["bytes_up"] + record["train"]["bytes_down"] for record in records)


@pytest.mark.slow
def test_a_pivot_has_methods_by_partitions_and_the_figures_asked_for(study):
    asked = {"pivot": "partition", "columns": "test_accuracy,worst_tenth,bytes"}
    wide, runs = fedtrain.compare(study, **asked).pivot, runs_of(study, "FedAvg+partition=shards*")
    assert list(wide.index) == ["Fed & Dyn", "FedAvg"] and len(runs) == 2
    accuracies = [summary["test"]["accuracy"] for summary, _ in runs]
    tenths = [summary["per_client"]["global"]["worst_tenth"] for summary, _ in runs]
    names = ["test_accuracy", "test_accuracy_std", "worst_tenth", "bytes"]
    figures = [np.mean(accuracies), np.std(accuracies, ddof=1), np.mean(tenths), sent(runs[0][1])]
    assert wide.loc["FedAvg", "shards"][names].tolist() == pytest.approx(figures)

    for ending in ("tex", "csv", "html"):
        flags = [f"--{name}={value}" for name, value in asked.items()]
        assert main(["compare", str(study), *flags, f"--output=table.{ending}"]) == 0
    latex = Path("table.tex").read_text()
    assert " & iid: test accuracy & iid: worst tenth & iid: bytes & shards: test" in latex
    assert re.search(r"\nFed \\& Dyn & 0\.\d+ \$\\pm\$ ", latex)
    assert f" & {figures[-1] / 1000:.1f} $\\pm$ 0.0 kB" in latex
    assert pd.read_csv("table.csv")["shards: bytes"][1] == figures[-1]


@pytest.mark.slow
def test_a_target_gives_what_the_runs_needed_until_they_first_reached_it(study):
    runs = [records for _, records in runs_of(study, "FedAvg+partition=iid*")]
    value = max(records[3]["validation"]["loss"] for records in runs)
    until = [
        records[: 1 + np.argmax([r["validation"]["loss"] <= value for r in records])]
        for records in runs
    ]
    table = fedtrain.compare(study, target=f"loss:{value}").table.set_index(
        ["setting", "partition"]
    )
    row = table.loc["FedAvg", "iid"]
    needed = [(len(each), sent(each), each[-1]["train"]["clock"]) for each in until]
    names = ["rounds_to_target", "bytes_to_target", "clock_to_target"]
    assert row.reached == 2 and row[names].tolist() == pytest.approx(np.mean(needed, axis=0))
    assert not fedtrain.compare(study, target="loss:0").table.reached.any()


@pytest.mark.slow
@pytest.mark.parametrize("x_axis", ["rounds", "bytes", "clock"])
def test_a_curve_is_drawn_against_the_chosen_axis(study, x_axis):
    [(_, records)] = runs_of(study, "FedAvg+partition=iid+seed=0")
    comparison = fedtrain.compare(
        study / "FedAvg+partition=iid+seed=0", plot="validation_loss", x_axis=x_axis
    )
    x = {
        "rounds": range(1, 9),
        "bytes": [sent(records[:n]) for n in range(1, 9)],
        "clock": [record["train"]["clock"] for record in records],
    }[x_axis]
    [line] = comparison._chart.axes[0].lines
    helpers.assert_close(line.get_data(), [x, [record["validation"]["loss"] for record in records]])
    assert fedtrain.compare(study, x_axis=x_axis).save("all.png")[0].stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize(
    "flag, cause",
    [
        ("--pivot=rounds", "do not differ; they differ in .*partition"),
        ("--columns=worst_tent", "mean .?worst_tenth"),
        ("--target=0.8", "METRIC:VALUE"),
        ("--target=rmse:1", "no run's validation has"),
        ("--plot=accuracy", "validation_accuracy"),
        ("--x_axis=time", "rounds, bytes, clock"),
    ],
)
def test_a_layout_that_the_runs_do_not_have_is_refused(study, flag, cause, capsys):
    assert main(["compare", str(study), flag]) == 2
    assert re.search(cause, capsys.readouterr().err)


@pytest.mark.slow
def test_a_list_of_settings_names_each_algorithm_with_its_arguments():
    Path("lam.py").write_text(LAM)
    settings = [{}, {"algorithm": "qffl", "algorithm_args": "q:2"}, {"algorithm": "lam.py:Lam"}]
    settings.append({"algorithm": user_algorithms.Distillation(strength=3)})
    comparison = fedtrain.sweep(settings, backend="fedavg", **SMALL)
    header, *rows = comparison.as_text()
    names = ["Distillation(strength=3)", "Lam(strength=0.01)", "fedavg", "qffl(q=2)"]
    assert header[:2] == ["algorithm", "runs"] and sorted(row[0] for row in rows) == names
    with pytest.raises(fedtrain.UserError, match="with --speed_spread or --buffer_size"):
        fedtrain.compare(comparison.runs[0][0].run_dir, x_axis="clock")


@pytest.mark.parametrize(
    "settings, cause",
    [
        ([{"name": "a"}, {"name": "A", "seed": 1}], "Two settings are named 'A'"),
        (
            [{"name": "a", "backend": "fedavg", "proximal_strength": 1}, {"backend": "fedprox"}],
            "Setting 'a' would ignore --proximal_strength",
        ),
        (["feddyn"], "must be a dict of options"),
    ],
)
def test_bad_settings_are_refused_before_any_run(settings, cause, tmp_path):
    with pytest.raises(fedtrain.UserError, match=cause):
        fedtrain.sweep(settings, **SMALL)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_runs_whose_code_or_file_was_edited_are_not_averaged(train, frame):
    def run(seed):
        train(
            data="d.csv",
            label="y",
            algorithm="lam.py:Lam",
            rounds=1,
            seed=seed,
            run_dir=f"s/{seed}",
        )

    frame.to_csv("d.csv", index=False)
    Path("lam.py").write_text(LAM)
    run(0), run(1)
    frame[1:].to_csv("d.csv", index=False)
    run(2)
    Path("lam.py").write_text(LAM.replace("1 - self", "1 + self"))
    run(3)
    table = fedtrain.compare("s").table
    rows = sorted(zip(table.algorithm, [Path(path).name for path in table.data], table.runs))
    first, second = (f"Lam(strength=0.01), version {n}" for n in (1, 2))
    assert rows == [(first, "d.csv", 2), (first, "d.csv, version 2", 1), (second, "d.csv", 1)]


@pytest.mark.slow
def test_compiling_is_timed_apart_from_the_rounds(train):
    result = train(algorithm="moon", model="mlp", hidden_units=4, **SMALL)
    timings = result.summary["timings"]
    assert timings["train_seconds"] == sum(record["seconds"] for record in result.history)
    assert (
        0 < timings["compile_seconds"] < timings["last_attempt_seconds"] - timings["train_seconds"]
    )


def test_a_built_model_is_refused_with_the_cause(train):
    with pytest.raises(fedtrain.UserError, match="built already.* Give a function"):
        train(model=user_models.known_mlp((4,), 3), **SMALL)


def test_a_notebook_shows_a_progress_bar_and_a_script_does_not(train, capsys, monkeypatch):
    train(**SMALL)
    assert not capsys.readouterr().out
    monkeypatch.setitem(sys.modules, "ipykernel", type(sys)("ipykernel"))
    train(**SMALL)
    last = capsys.readouterr().out.split("\r")[-1]
    assert re.fullmatch(r"round 2/2 █{20}  loss [\d.]+  validation accuracy [\d.]+ *\n", last)
