"""Times fedtrain's engines beside other federated simulators, on the same clients and cohorts.

    python experiments/benchmarks/federated.py

Each run is a process of its own, and the contenders take turns. The peers are installed from
PyPI, each into a venv under --venvs. Needs Linux, and Fashion-MNIST in IDX files.
--contenders=compiled,current compares the two stacks. --earlier names another checkout of
fedtrain, which then is one more contender.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import workloads
from matplotlib.figure import Figure

HERE = Path(__file__).parent / "contenders"
CONTENDERS = ("compiled", "tff", "stock_tff", "fedjax", "pfl", "flower")
CURRENT_PYTHON = Path(__file__).parents[2] / ".venv-current/bin/python"
PEERS = {
    "fedjax": "fedjax==0.0.17 jax==0.4.30 jaxlib==0.4.30 dm-haiku==0.0.12 optax==0.2.3 numpy<2",
    "pfl": "pfl==0.6.0 torch==2.13.0",
    "flower": "flwr[simulation]==1.42.0 torch==2.13.0",
}
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def command(contender: str, venvs: Path) -> list:
    if contender in ("compiled", "tff"):
        return [sys.executable, HERE / "run_fedtrain.py", contender]
    if contender == "earlier":
        return [sys.executable, HERE / "run_fedtrain.py", "compiled"]
    if contender == "current":  # This is `compiled` on the current stack.
        return [CURRENT_PYTHON, HERE / "run_fedtrain.py", "compiled"]
    python = venvs / contender / "bin/python" if contender in PEERS else Path(sys.executable)
    if contender in PEERS and not (installed := venvs / contender / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", venvs / contender], check=True)
        subprocess.run([python, "-m", "pip", "install", *PEERS[contender].split()], check=True)
        installed.touch()
    cores = len(os.sched_getaffinity(0))
    torchrun = ["-m", "torch.distributed.run", f"--nproc_per_node={cores}"]
    return [python, *torchrun * (contender == "pfl"), HERE / f"run_{contender}.py"]


def measure(contender: str, folder: Path, venvs: Path, earlier: Path | None) -> dict:
    # Left alone, TensorFlow picks by the processor; these two workloads need oneDNN.
    tuning = {"TF_ENABLE_ONEDNN_OPTS": str(int(folder.name in ("cnn", "lstm")))}
    settings = {"WORKLOAD": str(folder.resolve()), **OFFLINE}
    if contender == "earlier":
        settings["PYTHONPATH"] = str(earlier)
    arguments, started = command(contender, venvs), time.time()
    with (folder / f"{contender}.log").open("w") as log:
        process = psutil.Popen(
            arguments,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env={**os.environ, **settings, **(tuning if contender == "stock_tff" else {})},
        )
    try:
        line = next((line for line in process.stdout if line.startswith("RESULT")), None)
        if line is None:
            sys.exit(f"{contender} failed on {folder.name}; see {log.name}")
        family = [process, *process.children(recursive=True)]
        statuses = "".join(Path(f"/proc/{each.pid}/status").read_text() for each in family)
    finally:
        for each in (*process.children(recursive=True), process):  # stock TFF's worker would stay
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
    result = json.loads(line.removeprefix("RESULT"))
    ticks, flops = result["ticks"], json.loads((folder / "workload.json").read_text())["flops"]
    return {
        "workload": folder.name,
        "contender": contender,
        "seconds_per_round": np.median(np.diff(ticks)),
        "gflops": np.median(flops[1:] / np.diff(ticks)) / 1e9,
        "first_round": ticks[0] - started,
        "after_import": ticks[0] - result["imported"],
        "peak_mb": sum(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses))) / 1024,
        "accuracy": result["accuracy"],
    }


def peak_gflops() -> float:
    """NumPy's best float32 product of two large matrices, on all cores."""
    matrix, seconds = np.ones((2048, 2048), np.float32), []
    for _ in range(20):
        started = time.perf_counter()
        np.matmul(matrix, matrix)
        seconds.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(seconds) / 1e9


def plot(runs: pd.DataFrame, path: Path) -> None:
    figure = Figure((12, 2.6), layout="constrained")
    groups = runs.groupby("workload", sort=False)
    panels = figure.subplots(1, len(groups), sharey=True, squeeze=False)[0]
    for axes, (name, rows) in zip(panels, groups):
        seconds = rows.groupby("contender", sort=False).seconds_per_round.median()
        colours = [
            "C0" if each in ("compiled", "current", "earlier", "tff") else "C7"
            for each in seconds.index
        ]
        axes.bar_label(axes.barh(seconds.index, seconds, color=colours), fmt=" %.3g")
        axes.set(title=name, xlabel="seconds per round", xlim=(0, 1.35 * seconds.max()))
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion_mnist", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--workloads", default=",".join(workloads.WORKLOADS))
    parser.add_argument("--contenders", default=",".join(CONTENDERS))
    parser.add_argument("--earlier", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--venvs", type=Path, default=Path("runs/benchmark-venvs"))
    args = parser.parse_args()

    rows, peak = [], peak_gflops()
    for name in args.workloads.split(","):
        workloads.write(workloads.WORKLOADS[name], args.fashion_mnist, args.output / name)
        for contender in (
            args.contenders.split(",") + ["earlier"] * bool(args.earlier)
        ) * args.repeats:
            rows.append(measure(contender, args.output / name, args.venvs, args.earlier))
            print(rows[-1], file=sys.stderr)
    runs = pd.DataFrame(rows)
    runs.to_csv(args.output / "runs.csv", index=False)
    plot(runs, args.output / "figure.png")
    table = runs.groupby(["workload", "contender"], sort=False).median()
    table["percent_of_peak"] = 100 * table.pop("gflops") / peak
    print(f"Matrix-multiply peak: {peak:.0f} GFLOPS\n{table.to_string(float_format='%.4g')}")

    seconds = table.seconds_per_round.unstack().reindex(columns=[*CONTENDERS, "earlier"])
    ratios = {
        "compiled / FedJAX or pfl": seconds[["fedjax", "pfl"]].min(axis=1) / seconds.compiled,
        "compiled / earlier": seconds.earlier / seconds.compiled,
        "compiled / Flower": seconds.flower / seconds.compiled,
        "compiled / stock TFF": seconds.stock_tff / seconds.compiled,
        "tff / stock TFF": seconds.stock_tff / seconds.tff,
    }
    print(f"Times as fast:\n{pd.DataFrame(ratios).T.to_string(float_format='%.3g')}")


if __name__ == "__main__":
    main()
