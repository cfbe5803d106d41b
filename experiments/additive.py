"""An additive model that can be read, beside a plain regression and boosted trees.

XGBoost is compared where it is installed: pip install xgboost-cpu
"""

from __future__ import annotations

import importlib.util
import tempfile
from pathlib import Path

import common
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, train_test_split

import fedtrain

ADULT = (
    "age,workclass,fnlwgt,education,education_num,marital_status,occupation,relationship,race,sex,"
    "capital_gain,capital_loss,hours_per_week,native_country,y"
)
# Some of adult's columns are collinear, so the straight lines get a penalty too.
MODELS = {"straight lines": {}, "32 steps": {"num_buckets": 32}}
Split = tuple[pd.DataFrame, pd.DataFrame]


def adult(folder: Path) -> list[Split]:
    options = {"names": ADULT.split(","), "na_values": "?", "skipinitialspace": True}
    train = pd.read_csv(folder / "adult/adult.data", **options)
    test = pd.read_csv(folder / "adult/adult.test", skiprows=1, **options)
    return [(train, test.assign(y=test.y.str.rstrip(".")))]


def bank(folder: Path) -> list[Split]:
    rows = pd.read_csv(folder / "bank-marketing/bank.csv", sep=";")
    folds = StratifiedKFold(5, shuffle=True, random_state=0).split(rows, rows.y)
    return [(rows.iloc[train], rows.iloc[test]) for train, test in folds]


def boosted(train: pd.DataFrame, test: pd.DataFrame) -> float:
    """Trees of depth 4 at a rate of 0.05, stopped early on a tenth of the training rows."""
    import xgboost

    rows = pd.concat([train, test])
    x, y = (
        pd.get_dummies(rows.drop(columns="y")).to_numpy(float),
        (rows.y == rows.y.max()).to_numpy(),
    )
    fitted, checked = train_test_split(np.arange(len(train)), test_size=0.1, random_state=0)
    model = xgboost.XGBClassifier(
        n_estimators=2000, max_depth=4, learning_rate=0.05, early_stopping_rounds=50
    )
    model.fit(x[fitted], y[fitted], eval_set=[(x[checked], y[checked])], verbose=False)
    return roc_auc_score(y[len(train) :], model.predict_proba(x[len(train) :])[:, 1])


def main() -> None:
    args = common.arguments("additive", __doc__, "holds adult/ and bank-marketing/")
    for read in (bank,) if args.quick else (adult, bank):
        splits = read(args.folder)[: 1 if args.quick else None]
        for name, options in MODELS.items():
            runs = [
                fedtrain.train(
                    data=train, test_data=test, label="y", backend="newton", ridge="auto",
                    missing="indicator", run_dir=tempfile.mkdtemp(dir=args.output), **options,
                )
                for train, test in splits
            ]  # fmt: skip
            print(f"{read.__name__}, {name:15} AUC {np.mean([r.test['auc'] for r in runs]):.4f}")
        if importlib.util.find_spec("xgboost"):
            print(
                f"{read.__name__}, {'XGBoost':15} AUC {np.mean([boosted(*s) for s in splits]):.4f}"
            )


if __name__ == "__main__":
    main()
