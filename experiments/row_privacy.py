"""Accuracy against epsilon under privacy per row, on adult, the heart hospitals and Fashion-MNIST.

The tables run at default settings, and the images under the network and the settings of Tramer and
Boneh (2021). Each score is exact, since it comes from `evaluate` and not from the noisy test.
"""

from __future__ import annotations

import argparse
import logging
import tempfile

import common
import numpy as np
import pandas as pd
from additive import adult
from matplotlib.figure import Figure
from real_sites import COLUMNS

import fedtrain

EPSILONS = (0.25, 0.5, 1, 2, 4, 8)
Case = tuple[dict[str, object], object, str]  # These are its options, its test set and its metric.


def tanh_cnn(shape: tuple[int, ...], outputs: int) -> object:
    """Has 26,000 weights, since the noise grows with their number."""
    import tensorflow as tf

    layers = tf.keras.layers
    return tf.keras.Sequential([
        tf.keras.Input(shape), layers.ZeroPadding2D(2),
        layers.Conv2D(16, 8, strides=2, activation="tanh"), layers.MaxPooling2D(2, 1),
        layers.Conv2D(32, 4, strides=2, activation="tanh"), layers.MaxPooling2D(2, 1),
        layers.Flatten(), layers.Dense(32, activation="tanh"), layers.Dense(outputs),
    ])  # fmt: skip


def of_adult(args: argparse.Namespace) -> Case:
    [(train, test)] = adult(args.folder)
    return {"data": train, "label": "y", "test_data": test, "num_clients": 4}, test, "auc"


def of_heart(args: argparse.Namespace) -> Case:
    """Every fifth patient is a test row, and no row is held out for validation."""
    files = sorted((args.folder / "heart-disease").glob("processed.*.data"))
    each = (
        pd.read_csv(path, names=COLUMNS.split(","), na_values="?").assign(site=path.stem[10:])
        for path in files
    )
    rows = pd.concat(each, ignore_index=True).assign(disease=lambda rows: rows.disease > 0)
    options = {"label": "disease", "client_column": "site", "validation_fraction": 0}
    return {"data": rows.drop(rows.index[::5]), "test_data": rows[::5], **options}, rows[::5], "auc"


def of_images(args: argparse.Namespace) -> Case:
    options = {"data": args.data, "num_clients": 1, "validation_fraction": 0, "model": tanh_cnn}
    tuned = {"batch_size": 2048, "rounds": 4, "local_epochs": 10, "optimizer": "momentum"}
    return {**options, **tuned, "learning_rate": 4, "clip_norm": 0.1}, args.data, "accuracy"


CASES = {"adult": of_adult, "heart": of_heart, "images": of_images}
SEEDS = {"adult": 3, "heart": 10, "images": 1}


def score(case: Case, epsilon: float | None, seed: int) -> float:
    """Returns NaN for a run that is refused, or whose profile finds too little."""
    options, test, metric = case
    privacy = {"privacy_unit": "row", "target_epsilon": epsilon, "noise_seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        try:
            fedtrain.train(**options, **privacy if epsilon else {}, seed=seed, run_dir=folder)
        except fedtrain.UserError as error:
            print(f"  epsilon {epsilon}: {error}")
            return np.nan
        return fedtrain.load_model(folder).evaluate(test)[metric]


def main() -> None:
    parser = common.parser("row-privacy", __doc__, "holds adult/ and heart-disease/", fashion=True)
    parser.add_argument("--cases", default="adult,heart", help="images takes minutes for each run")
    parser.add_argument("--epsilons", default=",".join(map(str, EPSILONS)))
    args = common.parse(parser)
    logging.getLogger("fedtrain").setLevel(logging.ERROR)
    names, figure = args.cases.split(","), Figure((7, 3), layout="constrained")
    epsilons = [1.0] if args.quick else list(map(float, args.epsilons.split(",")))
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0]):
        case, seeds = CASES[name](args), range(1 if args.quick else SEEDS[name])
        scores = pd.DataFrame({each: [score(case, each, s) for s in seeds] for each in epsilons})
        for epsilon, own in scores.items():
            print(
                f"{name} at epsilon {epsilon:g}: {case[2]} {own.mean():.4f}, from {own.min():.4f} "
                f"to {own.max():.4f} in {own.count()} of {len(own)} runs",
                flush=True,
            )
        axes.plot(scores.mean(), marker="o")
        axes.fill_between(epsilons, scores.min(), scores.max(), alpha=0.15, linewidth=0)
        if name != "images":
            print(f"{name} without privacy: {case[2]} {(plain := score(case, None, 0)):.4f}")
            axes.axhline(plain, color="grey", linestyle="--", label="without privacy")
            axes.legend(loc="lower right")
        axes.set(title=name, xscale="log", xlabel="epsilon at delta 1e-5", ylabel=f"test {case[2]}")
        axes.set_xticks(epsilons, [f"{each:g}" for each in epsilons])
        axes.minorticks_off()
    common.save(figure, args.output)


if __name__ == "__main__":
    main()
