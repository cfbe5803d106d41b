"""Four hospitals: each alone, federated, and pooled. All are tested on the same patients."""

from __future__ import annotations

import common
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.model_selection import StratifiedKFold

import fedtrain

COLUMNS = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal disease".split()  # noqa: SIM905
OPTIONS = {
    "label": "disease",
    "client_column": "hospital",
    "categorical_columns": ["cp", "restecg", "slope", "thal"],
    "validation_fraction": 0,
    # A hospital's own model is tested on the others too, which measure and record other things.
    "accept_differences": COLUMNS[:-1],
}


def main() -> None:
    args = common.arguments("heart-disease", __doc__, "holds the UCI's processed.*.data files")
    patients = pd.concat(
        pd.read_csv(path, names=COLUMNS, na_values="?").assign(hospital=path.name.split(".")[1])
        for path in sorted(args.folder.glob("processed.*.data"))
    )
    patients["disease"] = patients.disease > 0
    federated = {"backend": "fedavg", "engine": "compiled", "rounds": 20 if args.quick else 50}
    steps = 50 if args.quick else 1000
    methods = {f"{name} alone": federated for name in patients.hospital.unique()}
    methods["federated"] = federated
    methods["pooled, Estimator"] = {"backend": "estimator", "steps": steps}
    methods["pooled, parameter server"] = {
        "backend": "parameter_server",
        "steps": steps,
        "num_workers": 1,
    }

    folds = StratifiedKFold(5, shuffle=True, random_state=0).split(patients, patients.disease)
    scores = {name: [] for name in methods}
    for fold, (train_rows, test_rows) in enumerate(list(folds)[: 1 if args.quick else 5]):
        train, test = patients.iloc[train_rows], patients.iloc[test_rows]
        for index, (name, options) in enumerate(methods.items()):
            own = train[train.hospital + " alone" == name] if name.endswith("alone") else train
            run_dir = args.output / f"fold{fold}-{index}"
            result = fedtrain.train(data=own, test_data=test, run_dir=run_dir, **OPTIONS, **options)
            scores[name].append(result.test["accuracy"])
    for name, values in scores.items():
        print(f"{name:26} accuracy {np.mean(values):.3f} +- {np.std(values):.3f}")

    figure = Figure((6, 3), layout="constrained")
    axes = figure.subplots()
    values = np.array(list(scores.values()))
    axes.errorbar(values.mean(axis=1), list(scores), xerr=values.std(axis=1), fmt="o")
    axes.set(xlabel="accuracy on all hospitals' held-out patients")
    axes.invert_yaxis()
    common.save(figure, args.output)


if __name__ == "__main__":
    main()
