"""Fits a logistic regression to a million rows of 50 columns, beside statsmodels.

Each contender has a process of its own. Its time and memory count from when it has the table, typed
and in memory, to when it has the estimates and their standard errors.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

CONTENDERS = ("fedtrain", "statsmodels Logit", "statsmodels GLM")


def table(rows: int, columns: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(columns, rows))
    y = rng.logistic(size=rows) < rng.normal(0, 0.3, columns) @ x
    return pd.DataFrame(x.T, copy=False).add_prefix("x").assign(y=y)


def gigabytes(name: str) -> float:
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


class Stopwatch:
    """Measures the time, and how far the memory rises above what is in use at the start."""

    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        self._memory, self._time = gigabytes("VmRSS"), time.perf_counter()

    def read(self) -> dict[str, float]:
        peak = gigabytes("VmHWM")
        return {
            "seconds": time.perf_counter() - self._time,
            "more GB": peak - self._memory,
            "peak GB": peak,
        }


def by_fedtrain(frame: pd.DataFrame) -> dict[str, float]:
    import fedtrain

    class Timer(fedtrain.Callback):
        def on_start(self, run: object) -> None:
            self.watch = Stopwatch()

        def on_record(self, record: object) -> None:
            self.found = self.watch.read()

    timer, started = Timer(), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        run = fedtrain.train(
            data=frame, label="y", backend="newton", run_dir=folder, callbacks=[timer]
        )
    last = run.summary["fit"]["coefficients"][-1]
    whole = {
        "whole run, seconds": time.perf_counter() - started,
        "whole run, peak GB": gigabytes("VmHWM"),
    }
    return timer.found | whole | {"z": last["estimate"] / last["std_error"]}


def by_statsmodels(frame: pd.DataFrame, is_glm: bool) -> dict[str, float]:
    import statsmodels.api as sm

    y, x = frame.pop("y").to_numpy(float), sm.add_constant(frame.to_numpy())
    watch = Stopwatch()
    fit = sm.GLM(y, x, sm.families.Binomial()).fit() if is_glm else sm.Logit(y, x).fit(disp=0)
    return {"z": fit.params[-1] / fit.bse[-1]} | watch.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=CONTENDERS, help="run this one here, and print JSON")
    args = parser.parse_args()
    if args.only:
        frame, is_ours = table(args.rows, 50), args.only == "fedtrain"
        print(
            json.dumps(by_fedtrain(frame) if is_ours else by_statsmodels(frame, "GLM" in args.only))
        )
        return
    for name in CONTENDERS:
        command = [sys.executable, __file__, f"--rows={args.rows}", f"--only={name}"]
        runs = [json.loads(subprocess.check_output(command)) for _ in range(args.repeats)]
        medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        print(f"{name:18}", "; ".join(f"{key} {value:.2f}" for key, value in medians.items()))


if __name__ == "__main__":
    main()
