"""Accuracy against epsilon: a linear model on Fashion-MNIST, with 200 of 3,000 clients a round."""

from __future__ import annotations

import common
import pandas as pd
from matplotlib.figure import Figure

import fedtrain


def main() -> None:
    args = common.arguments("privacy", __doc__, fashion=True)
    clients = 750 if args.quick else 3000
    budgets = [None, 2] if args.quick else [None, 0.25, 0.5, 1, 2, 8]
    # The data is public, so the noise may follow from a seed, which makes the figures repeat.
    sweeps = [
        fedtrain.sweep(
            {"target_epsilon": budgets}, seed=seed, noise_seed=seed,
            data=args.data, num_clients=clients, clients_per_round=clients // 15,
            rounds=100, update_clip_norm=0.3, weighting="uniform", delta=1e-5,
            run_dir=args.output / f"seed-{seed}",
        )
        for seed in range(1 if args.quick else 3)
    ]  # fmt: skip
    runs = pd.concat(map(common.results, sweeps), ignore_index=True)
    runs["accuracy"] = [run.test["accuracy"] for run in runs.result]
    plain = runs[runs.target_epsilon.isna()]
    for epsilon, rows in runs.groupby("target_epsilon"):
        noise = rows.result.iloc[0].summary["privacy"]["noise_multiplier"]
        print(f"epsilon {epsilon:<5g} noise {noise:5.2f}  accuracy {common.accuracy(rows.result)}")
    print(f"no noise, still clipped:   accuracy {common.accuracy(plain.result)}")

    figure = Figure((5, 3), layout="constrained")
    axes, scores = figure.subplots(), runs.groupby("target_epsilon").accuracy
    axes.errorbar(scores.mean().index, scores.mean(), scores.std().fillna(0), marker="o")
    axes.axhline(plain.accuracy.mean(), color="grey", linestyle="--", label="no noise")
    axes.set(xscale="log", xlabel="epsilon at delta 1e-5", ylabel="test accuracy")
    axes.legend(loc="lower right")
    common.save(figure, args.output)


if __name__ == "__main__":
    main()
