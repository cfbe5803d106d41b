"""Each experiment's quick mode, on built-in or made-up data in the real data's form."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import wavfile

from tests.helpers import ROOT


def hospitals(rng):
    for name in ("north", "south"):
        rows = np.column_stack([rng.integers(1, 4, (40, 13)), np.arange(40) % 3])
        lines = [",".join(map(str, row)).replace("3,3,3", "3,?,3") for row in rows]
        Path(f"processed.{name}.data").write_text("\n".join(lines))


def tweets(rng):
    labels = rng.integers(0, 3, 90)
    Path("mapping.txt").write_text("0\tnegative\n1\tneutral\n2\tpositive")
    Path("val_labels.txt").write_text("".join(f"{label}\n" for label in labels))
    Path("val_text.txt").write_text("".join(f"so {['bad', 'so', 'good'][k]}\n" for k in labels))


def recordings(rng):
    for digit, speaker, take in np.ndindex(2, 2, 5):
        tone = np.sin(np.arange(3000) * (1 + digit)) + rng.normal(0, 0.1, 3000)
        wavfile.write(f"{digit}_s{speaker}_{take}.wav", 8000, (3000 * tone).astype(np.int16))


CASES = {
    "fedprox_paper": (None, [], r"90% stragglers, FedProx, mu 1 +test accuracy 0\.\d", 2),
    "server_optimizers": (None, ["--data=digits"], r"SCAFFOLD .* accuracy 0\.\d", 1),
    "privacy": (None, ["--data=digits"], r"epsilon 2 +noise +\d\.\d+ +accuracy 0\.\d", 1),
    "robustness": (None, ["--data=digits"], r"Krum +test accuracy 0\.\d", 1),
    "particles": (None, [], r"RMSE at step 20: 0\.\d", 1),
    "heart_disease": (hospitals, ["."], r"pooled, parameter server +accuracy 0\.\d", 1),
    "tweet_sentiment": (tweets, ["."], r"\npositive +\d+ +\d+ +\d+", 0),
    "spoken_digits": (recordings, ["."], r"accuracy [01]\.\d+ on 4 recordings", 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_quick_mode(name, monkeypatch, capsys):
    make_data, arguments, expected, figures = CASES[name]
    if make_data:
        make_data(np.random.default_rng(0))
    monkeypatch.syspath_prepend(ROOT / "experiments")
    monkeypatch.setattr(sys, "argv", [name, "--quick", "--output=out", *arguments])
    runpy.run_path(str(ROOT / "experiments" / f"{name}.py"), run_name="__main__")
    assert re.search(expected, capsys.readouterr().out)
    pictures = [path for path in Path("out").glob("*.png") if path.stem != "comparison"]
    assert [len(Image.open(path).getcolors(10**6)) > 50 for path in pictures] == [True] * figures
