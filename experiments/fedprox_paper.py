"""The FedProx paper's straggler and heterogeneity figures, on five draws of its synthetic data."""

from __future__ import annotations

import argparse
import concurrent.futures
import multiprocessing

import common
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import fedtrain

METHODS = {
    "FedAvg": {"backend": "fedavg"},
    "FedProx, mu 0": {"backend": "fedprox", "proximal_strength": 0},
    "FedProx, mu 1": {"backend": "fedprox", "proximal_strength": 1},
}
DATA = {
    "IID": {"synthetic_iid": True},
    **{f"({a}, {a})": {"synthetic_alpha": a, "synthetic_beta": a} for a in (0, 0.5, 1)},
}
Case = tuple[str, float, str]  # data, share of stragglers, method


def train(args: argparse.Namespace) -> dict[Case, pd.Series]:
    """A draw's largest client keeps one core busy for most of a round, so two cases run at once."""
    cases = [("(1, 1)", share, method) for share in (0.9, 0.5) for method in METHODS]
    cases += [(data, 0, method) for data in DATA for method in ("FedAvg", "FedProx, mu 1")]
    pool: concurrent.futures.Executor = (
        concurrent.futures.ThreadPoolExecutor(1)  # starting processes would take longer than this
        if args.quick
        else concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
    )
    with pool:
        sweeps = {
            (data, share, method): pool.submit(
                fedtrain.sweep, {"seed": range(1 if args.quick else 5)},
                rounds=30 if args.quick else 200, clients_per_round=10, local_epochs=20,
                batch_size=10, learning_rate=0.01, stragglers=share, eval_every=2 if share else 5,
                track_global_loss=True, track_dissimilarity=not share, checkpoint_every=50,
                run_dir=args.output / f"case-{index}", **DATA[data], **METHODS[method],
            )
            for index, (data, share, method) in enumerate(cases)
            if not args.quick or index in (2, len(cases) - 1)
        }  # fmt: skip
    return {case: common.results(sweep.result()).result for case, sweep in sweeps.items()}


def at_the_end(runs: pd.Series, group: str, name: str) -> float:
    """The mean over the draws and their last 20 rounds."""
    return np.mean([common.curve(run, group, name).loc[run.step - 19 :].mean() for run in runs])


def main() -> None:
    args = common.arguments("fedprox-paper", __doc__)
    late, unlike = Figure((10, 3), layout="constrained"), Figure((10, 4.4), layout="constrained")
    by_share = dict(zip((0, 0.5, 0.9), late.subplots(1, 3, sharey=True)))
    by_data = dict(zip(DATA, unlike.subplots(2, len(DATA), sharex=True).T))
    for (data, share, method), runs in train(args).items():
        style = {"label": method, "color": f"C{list(METHODS).index(method)}"}
        line = (
            f"{data:10} {share:4.0%} stragglers, {method:14} test accuracy {common.accuracy(runs)};"
            f" last 20 rounds: validation accuracy {at_the_end(runs, 'validation', 'accuracy'):.3f}"
            f", loss {at_the_end(runs, 'global', 'loss'):.3f}"
        )
        if data == "(1, 1)":
            common.plot_mean(by_share[share], runs, "global", "loss", **style)
            by_share[share].set(title=f"{share:.0%} stragglers", xlabel="round", ylim=(0, 3))
        if not share:
            top, bottom = by_data[data]
            common.plot_mean(top, runs, "global", "loss", **style)
            common.plot_mean(bottom, runs, "global", "dissimilarity", **style)
            top.set(title=data, ylim=(0, 3))
            bottom.set(xlabel="round")
            line += f", dissimilarity {at_the_end(runs, 'global', 'dissimilarity'):.3g}"
        print(line)
    by_share[0].set_ylabel("loss over all training data")
    late.legend(handles=by_share[0.9].lines, loc="outside upper center", ncols=3, frameon=False)
    by_data["IID"][0].set_ylabel("training loss")
    by_data["IID"][1].set_ylabel("gradient dissimilarity")
    by_data["(1, 1)"][0].legend()
    common.save(late, args.output, "stragglers")
    common.save(unlike, args.output, "heterogeneity")


if __name__ == "__main__":
    main()
