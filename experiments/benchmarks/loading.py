"""Seconds and peak memory to read, split, partition and encode a CSV of 20 mixed columns.

    python experiments/benchmarks/loading.py

The time includes importing TensorFlow. Needs Linux.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

MEASURE = """
import sys, time
started = time.perf_counter()
from fedtrain import Config
from fedtrain.data.dataset import prepare
data, _ = prepare(Config.from_options(data=sys.argv[1], label="y"))
read = time.perf_counter()
import fedtrain.bridge
imported = time.perf_counter()
rows, ended = len(data.x), time.perf_counter()
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 2**20
print(f"{rows:9,} rows: {ended - started:.1f} s, of which importing TensorFlow "
      f"{imported - read:.1f} s; peak {peak:.2f} GB")
"""


def write(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    table = pd.DataFrame({f"x{i}": rng.normal(size=rows).round(4) for i in range(8)})
    table.loc[::20, "x0"] = np.nan
    for i in range(3):
        table[f"n{i}"] = rng.integers(0, 1000, rows)
    for i, count in enumerate([3, 5, 10, 50, 200, 100_000]):
        table[f"c{i}"] = pd.Categorical.from_codes(
            rng.integers(0, count, rows), [f"v{k}" for k in range(count)]
        )
    table["day"] = np.datetime64("2020-01-01") + rng.integers(0, 1500, rows)
    table["flag"], table["y"] = rng.random((2, rows)) < 0.5
    table.to_csv(path, index=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for rows in (100_000, 1_000_000):
            write(Path(folder, "table.csv"), rows)
            subprocess.run([sys.executable, "-c", MEASURE, Path(folder, "table.csv")], check=True)
