"""Ditto, MOON, IFCA and FedBuff against FedAvg, each in the setting that its paper is about."""

from __future__ import annotations

import argparse
import gzip
from pathlib import Path

import common
import numpy as np

import fedtrain

IMAGES, CLIENTS = 12_000, 50


def images_and_labels(args: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    if args.data == "digits":
        from sklearn.datasets import load_digits

        return load_digits().images / 16, load_digits().target

    def read(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((Path(args.data) / f"train-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    x, y = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
    return x[:IMAGES], y[:IMAGES]


def with_two_orientations(x: np.ndarray, y: np.ndarray, clients: int) -> tuple[np.ndarray, ...]:
    """Deals the images out, and turns those of a random half of the clients upside down."""
    owners = np.arange(len(x)) % clients
    is_turned = (np.random.default_rng(0).permutation(clients) % 2 == 1)[owners]
    return np.where(is_turned[:, None, None], x[:, ::-1, ::-1], x), y, owners


def main() -> None:
    args = common.arguments("recent-methods", __doc__, fashion=True)
    (x, y), clients = images_and_labels(args), 20 if args.quick else CLIENTS
    rounds, seeds = (20, range(1)) if args.quick else (100, range(3))
    shared = {"backend": "fedavg", "model": "mlp", "hidden_units": 64, "checkpoint_every": 50}

    def compared(name: str, settings: dict, layout: dict, **options: object) -> fedtrain.Comparison:
        folder = args.output / name
        common.results(
            fedtrain.sweep({"seed": seeds}, settings=settings, run_dir=folder, **shared, **options)
        )
        comparison = fedtrain.compare(folder, **layout)
        print(
            name,
            *("  ".join(f"{cell:20}" for cell in row) for row in comparison.as_text()),
            sep="\n",
        )
        return comparison

    tested = {"columns": "test_accuracy,worst_tenth"}
    methods = {"FedAvg": {}, "Ditto": {"algorithm": "ditto"}, "MOON": {"algorithm": "moon"}}
    skewed = {"partition": "dirichlet", "dirichlet_alpha": 0.1, "num_clients": clients}
    compared("skewed-labels", methods, tested, data=(x, y), rounds=rounds, **skewed)

    methods = {"FedAvg": {}, "IFCA": {"algorithm": "ifca"}}
    compared(
        "two-orientations",
        methods,
        tested,
        data=with_two_orientations(x, y, clients),
        rounds=rounds,
    )

    methods = {
        "FedAvg": {"rounds": rounds // 2},
        "FedBuff": {"buffer_size": 5, "rounds": 2 * rounds},
    }
    layout = {
        "target": "accuracy:0.5" if args.quick else "accuracy:0.8",
        "columns": "clock_to_target,rounds_to_target,bytes_to_target,reached,test_accuracy",
        "plot": "validation_accuracy",
        "x_axis": "clock",
    }
    at_once = {"num_clients": clients, "clients_per_round": 10 if args.quick else 20}
    timed = compared(
        "unequal-speeds", methods, layout, data=(x, y), speed_spread=1, eval_every=1, **at_once
    )
    print("Figure:", *timed.save(args.output / "figure.png"))


if __name__ == "__main__":
    main()
