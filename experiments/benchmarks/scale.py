"""How a federated run's time and memory depend on its length, population and cohort.

    python experiments/benchmarks/scale.py

Each case runs in a process of its own. Memory is resident, with TFF's worker.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import multiprocessing
import resource
import tempfile
import time

import numpy as np
import psutil

import fedtrain


class ReferenceOutputs(fedtrain.Callback):
    def __init__(self, rounds: int) -> None:
        self.clock: list[float] = []
        self.megabytes: dict[int, int] = {}
        self._marks = (rounds // 10, rounds // 2, rounds)

    def on_record(self, record: dict) -> None:
        self.clock.append(time.perf_counter())
        if record["step"] in self._marks:
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            self.megabytes[record["step"]] = sum(p.memory_info().rss for p in family) // 2**20


def measure(options: dict) -> str:
    if population := options.pop("population", None):  # each has 10 examples of 60 features
        rng = np.random.default_rng(0)
        x = rng.standard_normal((10 * population, 60), np.float32)
        options["data"] = (x, x[:, :10].argmax(axis=1), np.arange(len(x)) // 10)
        options |= {"validation_fraction": 0, "test_fraction": 0, "model": "mlp"}
    reference_outputs = ReferenceOutputs(options["rounds"])
    with tempfile.TemporaryDirectory() as run_dir:
        options = {
            "engine": "compiled",
            "run_dir": run_dir,
            "callbacks": [reference_outputs],
            **options,
        }
        seconds = [record["seconds"] for record in fedtrain.train(**options).history[1:]]
    besides = (reference_outputs.clock[-1] - reference_outputs.clock[0]) / sum(seconds) - 1
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**10
    return (
        f"{1000 * np.median(seconds):8.1f} ms a round, {besides:5.0%} more for validation, "
        f"records and checkpoints; MB by round: {reference_outputs.megabytes}, at most {peak}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion_mnist", default="/usr/share/datasets/fashion-mnist")
    fashion = {"data": parser.parse_args().fashion_mnist, "model": "mlp", "num_clients": 100}
    stateful = {**fashion, "model": "linear", "num_clients": 10_000, "clients_per_round": 500}
    stateful["rounds"] = 100
    cases = {
        "mlp at default settings": {**fashion, "rounds": 101},
        "100 of 1,000 clients": {"population": 1000, "clients_per_round": 100, "rounds": 100},
        "100 of 100,000": {"population": 100_000, "clients_per_round": 100, "rounds": 100},
        "10,000 of 100,000": {"population": 100_000, "clients_per_round": 10_000, "rounds": 10},
        "SCAFFOLD, 500 of 10,000": {**stateful, "algorithm": "scaffold"},
        "The same as FedAvg": stateful,
        "2,000 rounds, compiled": {"rounds": 2000, "stragglers": 0.3},
        "2,000 rounds, tff": {"rounds": 2000, "stragglers": 0.3, "engine": "tff"},
    }
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name, options in cases.items():
            print(f"{name:24}", pool.submit(measure, options).result(), flush=True)


if __name__ == "__main__":
    main()
