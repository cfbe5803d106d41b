"""Language modelling, forecasting, several labels, a threshold, and the worth of joining.

Every run has default flags, apart from those that name columns, the model and the run's length.
"""

from __future__ import annotations

import shutil
import time
from pathlib import Path

import common
import pandas as pd

import fedtrain

HEART = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,disease"
MOODS = ["amazed", "happy", "relaxing", "quiet", "sad", "angry"]


def speeches(path: Path) -> pd.DataFrame:
    """Each speech stands under a line with its speaker's name and a colon."""
    parts = (speech.strip().partition(":\n") for speech in path.read_text().split("\n\n"))
    return pd.DataFrame(
        [(name, text) for name, _, text in parts if text], columns=["speaker", "text"]
    )


def both_backends(
    output: Path, shown: list[str], rounds: int, steps: int, seeds: int, **options: object
) -> None:
    for backend, length in (("fedprox", {"rounds": rounds}), ("estimator", {"steps": steps})):
        for seed in range(seeds):
            started, folder = time.monotonic(), output / f"{backend}-{seed}"
            run = fedtrain.train(backend=backend, seed=seed, run_dir=folder, **length, **options)
            figures = ", ".join(f"{name} {run.test[name]:.3f}" for name in shown)
            print(
                f"{output.name:20} {backend:9} {figures} ({time.monotonic() - started:.0f} s)",
                flush=True,
            )


def shakespeare(folder: Path, output: Path) -> None:
    both_backends(
        output, ["accuracy", "perplexity"], rounds=400, steps=600, seeds=1,
        data=speeches(folder / "plays.txt"), task="next_token", text_columns="text",
        client_column="speaker", model="lstm",
    )  # fmt: skip


def air_quality(folder: Path, output: Path) -> None:
    for model, rounds in (("linear", 20), ("lstm", 3)):
        both_backends(
            output / model, ["rmse", "last_value_rmse"], rounds, steps=5000, seeds=1,
            data=folder, label="PM2.5", client_column="station", ignore_columns="No",
            time_column="year,month,day,hour", window=24, model=model,
        )  # fmt: skip


def emotions(folder: Path, output: Path, rounds: int = 300, seeds: int = 5) -> None:
    both_backends(
        output, ["micro_f1"], rounds, steps=2000, seeds=seeds, data=folder / "emotions.csv",
        column_names=[*(f"x{n}" for n in range(72)), *MOODS], label=MOODS,
    )  # fmt: skip


def bank_marketing(folder: Path, output: Path) -> None:
    for share in (0.1, 0.3):
        both_backends(
            output / f"validation-{share}", ["recall", "precision"], rounds=100, steps=2000,
            seeds=5, data=folder / "bank.csv", label="y", threshold="recall:0.8",
            validation_fraction=share,
        )  # fmt: skip


def heart_disease(folder: Path, output: Path) -> None:
    (output / "rows").mkdir(parents=True, exist_ok=True)
    for path in folder.glob("processed.*.data"):
        shutil.copy(path, output / "rows" / f"{path.name.split('.')[1]}.csv")
    options = {
        "data": output / "rows", "column_names": HEART, "partition": "files", "label": "disease",
        "label_map": "2:1,3:1,4:1", "categorical_columns": "cp,restecg,slope,thal",
    }  # fmt: skip
    folds = fedtrain.sweep(
        {},
        folds=5,
        backend="fedprox",
        baselines="local,pooled",
        run_dir=output / "folds",
        **options,
    )
    tables = pd.concat(pd.read_csv(run.run_dir / "clients.csv") for run in folds.runs[0])
    scores = ["local_accuracy", "accuracy", "pooled_accuracy"]
    right = tables[scores].mul(tables.test_examples, axis=0).groupby(tables.client).sum()
    print(right.div(tables.groupby("client").test_examples.sum(), axis=0).round(3))

    hospitals = sorted(path.stem for path in (output / "rows").iterdir())
    grid = {"test_clients": hospitals, "backend": ["fedprox", "estimator"]}
    table = fedtrain.sweep(grid, run_dir=output / "held-out", **options).table
    print(table.pivot(index="test_clients", columns="backend", values="test_accuracy").round(3))


def main() -> None:
    sets = {
        each.__name__.replace("_", "-"): each
        for each in (emotions, bank_marketing, heart_disease, air_quality, shakespeare)
    }
    parser = common.parser("other-tasks", __doc__, "holds a folder for each set")
    parser.add_argument("--only", choices=sets)
    args = common.parse(parser)
    if args.quick and not args.only:
        return emotions(args.folder / "emotions", args.output / "emotions", rounds=100, seeds=1)
    for name in [args.only] if args.only else sets:
        sets[name](args.folder / name, args.output / name)


if __name__ == "__main__":
    main()
