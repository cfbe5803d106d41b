"""A spread of small runs whose numbers are held in pinned.json.

    python -m tests.pinned [NAME ...]

That writes the named runs' numbers anew. Do it only for a correction, in a commit of its own.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import fedtrain
from tests import helpers, user_models

FILE = Path(__file__).with_suffix(".json")
_MOST_VALUES = 12  # that are kept of each variable


def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "size": rng.normal(50, 10, 200).round(1),
            "colour": rng.choice(["red", "green", "blue"], 200),
            "day": np.datetime64("2024-02-20") + rng.integers(0, 300, 200),
            "member": rng.random(200) < 0.3,
            "note": rng.choice(["fine as ever", "not so good", ""], 200),
            "site": rng.choice(["north", "south", "east"], 200, p=[0.6, 0.3, 0.1]),
        }
    )
    frame["price"] = 30 * frame["size"] + 200 * (frame.colour == "red") + rng.normal(0, 20, 200)
    frame.loc[::17, "size"] = np.nan
    return frame


_, CLASSES = helpers.clients(sizes=(17, 33, 22, 14, 19, 25))
_, WIDE = helpers.clients(sizes=(37, 83, 52), features=600)
SMALL = {"data": CLASSES, "rounds": 4, "batch_size": 5, "engine": "compiled"}
MLP = {"model": "mlp", "hidden_units": 8}
LARGE = {**SMALL, "data": WIDE, "learning_rate": 0.002, "backend": "fedprox"}
TABLE = {"data": table(), "label": "price", "client_column": "site", "text_columns": "note"}
BATCH_NORM = {**SMALL, "model": user_models.nested_batch_norm}

RUNS = {
    "synthetic": {"backend": "fedprox", "engine": "compiled", "rounds": 3, "stragglers": 0.5},
    "tff": {**SMALL, **MLP, "engine": "tff", "backend": "fedprox", "adaptive_mu": True,
            "dropout": 0.2, "server_optimizer": "yogi", "clients_per_round": 4},
    "dirichlet": {**SMALL, "data": "digits", "partition": "dirichlet", "optimizer": "adam",
                  "local_steps": 3, "schedule": "cosine", "class_weights": "balanced"},
    "transposed": {**LARGE, "clip_norm": 2},
    "grouped": {**LARGE, "model": "mlp", "hidden_units": 128, "weight_decay": 0.1},
    "fednova": {**SMALL, "algorithm": "fednova", "optimizer": "momentum", "aggregator": "median"},
    "scaffold, uniform": {**SMALL, "algorithm": "scaffold", "clients_per_round": 3,
                          "weighting": "uniform", "update_clip_norm": 0.1},
    "scaffold": {**SMALL, "algorithm": "scaffold", "clients_per_round": 3},
    "krum": {**SMALL, "aggregator": "krum", "faulty_clients": 0.2},
    "private": {**SMALL, "noise_multiplier": 0.5, "update_clip_norm": 0.1, "clients_per_round": 3,
                "noise_seed": 0},
    "batch norm": {**BATCH_NORM, "faulty_clients": 0.3, "fault": "flip_labels",
                   "finetune_epochs": 1, "batch_size": 0},
    "batch norm, clipped": {**BATCH_NORM, "update_clip_norm": 0.1},
    "table, clipped": {**SMALL, **TABLE, "clip_norm": 1},
    "table": {**SMALL, **TABLE},
    "estimator, clipped": {**TABLE, "backend": "estimator", "model": "mlp", "hidden_units": 8,
                           "steps": 20, "clip_norm": 1},
    "parameter_server": {"data": CLASSES, "backend": "parameter_server", "num_workers": 1,
                         "steps": 20, "shuffle": False, **MLP},
}  # fmt: skip


def numbers(result):
    """Evenly spaced values of each exported variable, the losses, and the clients' results."""
    with np.load(result.run_dir / "export/assets.extra/weights.npz") as stored:
        weights = [stored[key].ravel() for key in stored.files if key.startswith("weights/")]
    return {
        "weights": [float(v) for w in weights for v in w[:: -(-len(w) // _MOST_VALUES)]],
        "train": [record["train"]["loss"] or 0.0 for record in result.history],
        "held out": [result.summary["validation"]["loss"], result.test["loss"]],
        "clients": pd.read_csv(result.run_dir / "clients.csv").iloc[:, 1:].sum().tolist(),
    }


def main(names):
    pinned = json.loads(FILE.read_text()) if FILE.exists() else {}
    for name in names or RUNS:
        with tempfile.TemporaryDirectory() as run_dir:
            found = numbers(fedtrain.train(run_dir=run_dir, **RUNS[name]))
        pinned[name] = {key: [float(f"{v:.7g}") for v in values] for key, values in found.items()}
    lines = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in pinned.items()]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
