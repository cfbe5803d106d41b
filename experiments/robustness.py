"""Robust aggregators against faulty clients: a linear model on Fashion-MNIST, 20 of 100 a round."""

from __future__ import annotations

import common
import pandas as pd
from matplotlib.figure import Figure

import fedtrain

DEFENCES = {
    "mean": {},
    "clipped mean": {"update_clip_norm": 0.5},
    "median": {"aggregator": "median"},
    "trimmed mean": {"aggregator": "trimmed_mean", "assumed_faulty": 0.35},
    "Krum": {"aggregator": "krum", "assumed_faulty": 0.35},
}
FAULTS = {
    "no faults": {},
    "20% flip labels": {"faulty_clients": 0.2, "fault": "flip_labels"},
    "20% send -10 x update": {"faulty_clients": 0.2, "fault": "scale_update", "fault_scale": -10},
}


def main() -> None:
    args = common.arguments("robustness", __doc__, fashion=True)
    means: dict[str, dict[str, float]] = {}
    for row, (fault, faulty) in list(enumerate(FAULTS.items()))[-1 if args.quick else 0 :]:
        for name, defence in list(DEFENCES.items())[:: 4 if args.quick else 1]:
            swept = fedtrain.sweep(
                {"seed": range(1 if args.quick else 3)}, data=args.data, num_clients=100,
                clients_per_round=20, rounds=60 if args.quick else 30, learning_rate=0.03,
                run_dir=args.output / f"{row}-{name}", **faulty, **defence,
            )  # fmt: skip
            means.setdefault(fault, {})[name] = swept.table.test_accuracy[0]
            runs = common.results(swept).result
            print(f"{fault:22} {name:13} test accuracy {common.accuracy(runs)}", flush=True)
    figure = Figure((7, 3), layout="constrained")
    pd.DataFrame(means).plot.bar(ax=figure.subplots(), rot=0, ylabel="test accuracy", legend=False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    common.save(figure, args.output)


if __name__ == "__main__":
    main()
