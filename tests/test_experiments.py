"""Each experiment's quick mode, on built-in or made-up data in the real data's form."""

import logging
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import wavfile

from fedtrain.system import stacks
from tests.helpers import ROOT


def hospitals(rng):
    for name in ("north", "south"):
        rows = np.column_stack([rng.integers(1, 4, (100, 13)), np.arange(100) % 3])
        rows[:, 0] += 20 * (rows[:, -1] > 0)  # The sick are older.
        lines = [",".join(map(str, row)).replace("3,3,3", "3,?,3") for row in rows]
        Path(f"processed.{name}.data").write_text("\n".join(lines))


def four_large_hospitals(rng):
    four_hospitals(rng, 1000)
    Path("heart-disease").mkdir()
    for path in Path().glob("processed.*"):
        path.rename("heart-disease" / path)


def four_hospitals(rng, size=100):
    for name in ("east", "north", "south", "west"):
        rows = rng.integers(2, size=(size, 14))
        rows[:, [0, 4, 7]], rows[:, 2] = rng.integers(40, 80, (size, 3)), rng.integers(1, 5, size)
        # The odds grow by 1.22 a year.
        rows[:, -1] = rng.logistic(size=size) < (rows[:, 0] - 60) / 5
        np.savetxt(f"processed.{name}.data", rows, "%d", ",")


def bank(rng):
    x = rng.normal(size=1500).round(2)
    Path("bank-marketing").mkdir()
    lines = (f"{value};{'yes' if rng.logistic() < 3 * value**2 - 3 else 'no'}" for value in x)
    Path("bank-marketing/bank.csv").write_text("\n".join(["x;y", *lines]))


def songs(rng):
    x = rng.normal(size=(200, 72))
    Path("emotions").mkdir()
    np.savetxt("emotions/emotions.csv", np.hstack([x, x[:, :6] > 0]), "%g", ",")


def tweets(rng):
    labels = rng.integers(0, 3, 90)
    Path("mapping.txt").write_text("0\tnegative\n1\tneutral\n2\tpositive")
    Path("val_labels.txt").write_text("".join(f"{label}\n" for label in labels))
    Path("val_text.txt").write_text("".join(f"so {['bad', 'so', 'good'][k]}\n" for k in labels))


def recordings(rng):
    for digit, speaker, take in np.ndindex(2, 2, 5):
        tone = np.sin(np.arange(3000) * (1 + digit)) + rng.normal(0, 0.1, 3000)
        wavfile.write(f"{digit}_s{speaker}_{take}.wav", 8000, (3000 * tone).astype(np.int16))


# By script: what makes its data, its arguments, how many figures it draws, and for each of some
# printed numbers the text before it and its range. No untrained model lies within a range.
DIGITS = ["--data=digits"]
AUDITED = ("training", "statistics", "evaluation")
CASES = {
    "fedprox_paper": (None, [], 2, {"90% stragglers, FedProx, mu 1 +test accuracy": (0.6, 1)}),
    "server_optimizers": (
        None, DIGITS, 1, {"FedYogi .* accuracy": (0.7, 1), "SCAFFOLD .* accuracy": (0.6, 1)}
    ),
    "privacy": (None, DIGITS, 1, {
        "epsilon 2 +noise": (1.7, 1.8),
        "epsilon 2 .* accuracy": (0.7, 1),
        "still clipped: +accuracy": (0.7, 1),
    }),
    "privacy_audit": (None, [], 0, {
        **{f"{stage} with its noise: at least": (0, 1.3) for stage in AUDITED},
        **{f"{stage} with no noise: at least": (2.1, 9) for stage in AUDITED},
    }),
    "row_privacy": (four_large_hospitals, [".", "--cases=heart"], 1, {"1: auc": (0.8, 1)}),
    "robustness": (
        None, DIGITS, 1, {"Krum +test accuracy": (0.6, 1), "mean +test accuracy": (0, 0.2)}
    ),
    "recent_methods": (
        None, DIGITS, 1, {"Ditto": (0.85, 1), "IFCA": (0.6, 1), "FedBuff": (1, 999)}
    ),
    "particles": (
        None, [], 1, {"RMSE at step 20:": (0.001, 0.2), "predicting rest gives": (0.6, 0.9)}
    ),
    "heart_disease": (hospitals, ["."], 1, {
        f"{method} +accuracy": (0.9, 1) for method in ("federated", "Estimator", "parameter server")
    }),
    "real_sites": (hospitals, ["."], 0, {"in a weight": (0, 1e-5), " to": (0, 0.6)}),
    "study": (four_hospitals, ["."], 3, {"Rows": (400, 400), "\n  age": (0.15, 0.27)}),
    "additive": (bank, ["."], 0, {"lines +AUC": (0.3, 0.7), "steps +AUC": (0.85, 1)}),
    "other_tasks": (songs, ["."], 0, {"fedprox +micro_f1": (0.7, 1)}),
    "tweet_sentiment": (tweets, ["."], 0, {"macro recall": (0.9, 1), "\nnegative": (3, 9)}),
    "spoken_digits": (recordings, ["."], 0, {"accuracy": (0.9, 1), " on": (4, 4)}),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_quick_mode(name, monkeypatch, capsys, caplog):
    if name in ("real_sites", "study") and stacks.IS_PINNED:
        pytest.skip("needs the current stack")
    make_data, arguments, figures, ranges = CASES[name]
    if make_data:
        make_data(np.random.default_rng(0))
    # Some scripts silence the warnings. This call makes pytest put the level back afterwards.
    caplog.set_level(logging.NOTSET, "fedtrain")
    monkeypatch.syspath_prepend(ROOT / "experiments")
    monkeypatch.setattr(sys, "argv", [name, "--quick", "--output=out", *arguments])
    runpy.run_path(str(ROOT / "experiments" / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    for before, (low, high) in ranges.items():
        assert low <= float(re.search(rf"{before} +([\d.]+\b)", printed)[1]) <= high, printed
    pictures = [path for path in Path("out").glob("*.png") if path.stem != "comparison"]
    assert [len(Image.open(path).getcolors(10**6)) > 50 for path in pictures] == [True] * figures
