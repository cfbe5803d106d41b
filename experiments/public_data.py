"""Trains on public data sets as they are published, and prints the test figures.

    python experiments/public_data.py FOLDER [--only=penguins,parkinsons]

docs/results.md says what FOLDER holds.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import fedtrain

ENGINES = [{"backend": "fedprox", "engine": engine} for engine in ("tff", "compiled")]
CENTRAL = [{"backend": "estimator"}, {"backend": "parameter_server"}]
IN_PROCESS = [ENGINES[1], CENTRAL[0]]


def cases(folder: Path, fashion_mnist: str) -> dict[str, tuple[dict, list[dict], int, list[str]]]:
    """By name: the options, their variants, the number of seeds and the metrics to show."""
    penguins = {"data": folder / "penguins/penguins.csv", "label": "species"}
    parkinsons = {
        "data": folder / "parkinsons/parkinsons_updrs.data",
        "label": "total_UPDRS",
        "client_column": "subject#",
        "ignore_columns": "motor_UPDRS",
    }
    fashion = {"data": fashion_mnist, "num_clients": 100, "model": "mlp"}
    femnist = {"data": folder / "leaf-femnist", "model": "mlp"}
    adult = {
        "data": folder / "adult/adult.data",
        "test_data": folder / "adult/adult.test",
        "column_names": "age,workclass,fnlwgt,education,education_num,marital_status,occupation,"
        "relationship,race,sex,capital_gain,capital_loss,hours_per_week,native_country,income",
        "label": "income",
        "label_map": "<=50K.:<=50K,>50K.:>50K",
    }
    adult_models = [
        {"backend": "estimator", "model": "wide_deep"},
        {"backend": "parameter_server", "model": "mlp"},
    ]
    raw = {"data": folder / "penguins/penguins-raw.csv", "label": "Species"}
    raw["subject_column"] = "Individual ID"
    bank = {"data": folder / "bank-marketing/bank.csv", "label": "y"}
    iris = {"data": folder / "iris/Iris.csv", "label": "Species", "ignore_columns": "Id"}
    sms = {"data": folder / "sms-spam/SMSSpamCollection", "column_names": "y,text", "label": "y"}
    synthetic = {"data": folder / "fedprox-synthetic/synthetic_1_1"}
    return {
        "adult": (adult, [*adult_models, *IN_PROCESS], 3, ["accuracy", "auc"]),
        "penguins-central": (penguins, CENTRAL, 1, ["accuracy"]),
        "penguins-raw": (raw, IN_PROCESS, 1, ["accuracy"]),
        "bank-marketing": (bank, IN_PROCESS, 3, ["auc"]),
        "iris": (iris, IN_PROCESS, 3, ["accuracy"]),
        "sms-spam": (sms, IN_PROCESS, 3, ["f1"]),
        "fedprox-synthetic": (synthetic, IN_PROCESS, 1, ["accuracy"]),
        "penguins": ({**penguins, "client_column": "island"}, ENGINES, 5, ["accuracy"]),
        "parkinsons": (parkinsons, ENGINES, 5, ["r2"]),
        "fashion-mnist": (fashion, ENGINES, 1, ["accuracy"]),
        "leaf-femnist": (femnist, ENGINES, 1, ["accuracy"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fashion_mnist", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--only", default="")
    args = parser.parse_args()
    for name, (options, variants, seeds, metrics) in cases(args.folder, args.fashion_mnist).items():
        if args.only and name not in args.only.split(","):
            continue
        for variant in variants:
            with tempfile.TemporaryDirectory() as runs:
                tests = [
                    fedtrain.train(**options, **variant, seed=seed, run_dir=f"{runs}/{seed}").test
                    for seed in range(seeds)
                ]
            for metric in metrics:
                figures = " ".join(f"{test[metric]:.3f}" for test in tests)
                print(name, *variant.values(), metric, figures, flush=True)


if __name__ == "__main__":
    main()
