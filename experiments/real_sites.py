"""Four hospitals as four processes, each with only its own file, against the simulation."""

from __future__ import annotations

import argparse
import shutil
import tempfile
from pathlib import Path

import common
import launch
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import fedtrain

COLUMNS = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,disease"
OPTIONS = {
    "label": "disease",
    "label_map": "2:1,3:1,4:1",
    "categorical_columns": "cp,restecg,slope,thal",
    # A simulation splits the pooled rows, and a site its own, so only this gives the same rows.
    "validation_fraction": 0,
    "test_fraction": 0,
}
METHODS = {"FedProx": {"backend": "fedprox"}, "SCAFFOLD": {"algorithm": "scaffold"}}


def weights(run: fedtrain.Result) -> np.ndarray:
    with np.load(run.run_dir / "export/assets.extra/weights.npz") as stored:
        return np.concatenate([stored[k].ravel() for k in stored if k.startswith("weights/")])


def compare_weights(args: argparse.Namespace, files: dict[str, Path], output: Path) -> None:
    """With --min_count=1 no value is too rare, so the sites must reach the simulation's weights."""
    pooled = output / "pooled"
    pooled.mkdir()
    for site, path in files.items():
        shutil.copy(path, pooled / f"{site}.csv")

    for method, own in list(METHODS.items())[: 1 if args.quick else None]:
        options = {**OPTIONS, **own, "model": args.model, "rounds": 3 if args.quick else 50}
        simulated = fedtrain.train(
            data=pooled, column_names=COLUMNS, partition="files", run_dir=output / method, **options
        )
        for masked in (False,) if args.quick else (False, True):
            folder = output / f"{method}-{'masked' if masked else 'clear'}"
            shared = [
                f"--column_names={COLUMNS}",
                "--min_count=1",
                f"--secure_aggregation={masked}",
            ]
            flags = {site: [f"--data={path}", *shared] for site, path in files.items()}
            with launch.joined(folder, flags, args.host, args.prefix) as federation:
                real = fedtrain.serve(
                    federation=federation, run_dir=folder / "run", secure_aggregation=masked,
                    **options,
                )  # fmt: skip
            difference = np.abs(weights(real) - weights(simulated)).max()
            first, last = (real.history[at]["train"]["loss"] for at in (0, -1))
            print(
                f"{folder.name:16} largest difference in a weight {difference:.10f}; "
                f"loss from {first:.3f} to {last:.3f}"
            )


def compare_auc(args: argparse.Namespace, files: dict[str, Path], output: Path) -> None:
    """Under the default rules, the AUC comes from bins. Every fifth patient is a test row."""
    folder, flags, tests = output / "defaults", {}, []
    folder.mkdir()
    for site, path in files.items():
        patients = pd.read_csv(path, names=COLUMNS.split(","), na_values="?")
        tests.append(patients[::5])
        tests[-1].to_csv(folder / f"{site}-test.csv", index=False)
        patients.drop(tests[-1].index).to_csv(folder / f"{site}.csv", index=False)
        flags[site] = [f"--data={folder / site}.csv", f"--test_data={folder / site}-test.csv"]
    options = {name: value for name, value in OPTIONS.items() if not name.endswith("_fraction")}
    with launch.joined(folder, flags, args.host, args.prefix) as federation:
        real = fedtrain.serve(
            federation=federation, run_dir=folder / "run", model=args.model, **options
        )
    test = pd.concat(tests)
    scores = fedtrain.load_model(real.run_dir).predict(test).probability_1
    exact = roc_auc_score(test.disease > 0, scores)
    print(f"With defaults, AUC is {real.test['auc']:.4f}; from each patient's score, {exact:.4f}")


def main() -> None:
    parser = common.parser("real-sites", __doc__, "holds the UCI's processed.*.data files")
    parser.add_argument("--host", default="127.0.0.1", help="where the sites reach this process")
    parser.add_argument("--prefix", default="", help="for a site, such as 'ip netns exec {site}'")
    parser.add_argument("--model", default="linear")
    args = common.parse(parser)
    files = {path.name.split(".")[1]: path for path in sorted(args.folder.glob("processed.*.data"))}
    output = Path(tempfile.mkdtemp(dir=args.output))
    compare_weights(args, files, output)
    if not args.quick:
        compare_auc(args, files, output)


if __name__ == "__main__":
    main()
