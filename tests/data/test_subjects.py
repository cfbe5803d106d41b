"""--subject_column keeps the rows of one patient together."""

import numpy as np
import pandas as pd
import pytest

import fedtrain
from tests.training import prepare


def visits(seed=0, patients=40):
    rng = np.random.default_rng(seed)
    patient = rng.permutation(np.repeat(np.arange(patients), rng.integers(1, 7, patients)))
    return pd.DataFrame(
        {
            "patient": [f"P{seed}-{number}" for number in patient],
            "site": np.array(list("abcdefgh"))[patient % 8],
            "day": rng.permutation(len(patient)),
            "x": rng.normal(size=len(patient)),
            "y": (patient % 3 == 0).astype(int),
        }
    )


def prepared(frame, **options):
    usual = {"data": frame, "label": "y", "subject_column": "patient"}
    return prepare(fedtrain.Config.from_options(**usual | options))[0]


def patients_by_part(frame, **options):
    data = prepared(frame, **options)
    assert "patient" not in [column.name for column in data.schema.columns]
    assert sum(map(len, (data.train, data.validation, data.test))) == len(frame)
    return [set(frame.patient[rows]) for rows in (data.train, data.validation, data.test)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "parameter_server"},
        {"client_column": "site"},
        {"client_column": "patient"},
        {"client_column": "site", "split": "clients"},
        {"split": "time", "time_column": "day"},
        {"task": "regression"},
    ],
    ids=str,
)
def test_each_patient_is_in_one_part(seed, options):
    parts = patients_by_part(visits(seed), **options)
    assert all(parts) and sum(map(len, parts)) == 40
    if options.get("split") != "clients":
        assert list(map(len, parts)) == [28, 4, 8]


def test_each_patient_is_in_one_fold():
    tested = [patients_by_part(visits(), folds=5, fold=fold)[2] for fold in range(5)]
    assert list(map(len, tested)) == [8] * 5 and len(set().union(*tested)) == 40


def test_the_latest_patients_are_tested():
    frame = visits()
    train, _, test = patients_by_part(frame, split="time", time_column="day")
    first_day = frame.groupby("patient").day.min()
    assert first_day[list(train)].max() < first_day[list(test)].min()


@pytest.mark.parametrize(
    "change, options, message",
    [
        ({"site": lambda f: f.day % 8}, {"client_column": "site", "split": "clients"},
         "at several clients"),
        ({"patient": lambda f: f.patient.mask(f.day == 3)}, {}, "has no subject in 'patient'"),
        ({}, {"test_data": visits()[:20]}, "--test_data and --data both hold rows of 'P0-"),
        ({}, {"test_data": visits(1).drop(columns="patient")}, "lacks the column"),
        ({}, {"subject_column": "y"}, "--label and --subject_column both name"),
        ({}, {"subject_column": "person"}, "no column 'person'"),
        ({}, {"window": 2, "time_column": "day"}, "--subject_column would not hold"),
        ({}, {"data": (np.eye(4), [0, 1] * 2), "label": None}, "--subject_column would be ignored"),
    ],
)  # fmt: skip
def test_what_would_divide_a_patient_is_refused(change, options, message):
    with pytest.raises(fedtrain.UserError, match=message):
        prepared(visits().assign(**change), **options)


def test_a_model_predicts_without_the_column(train):
    result = train(
        data=visits(), label="y", subject_column="patient", test_data=visits(1), rounds=1
    )
    assert len(fedtrain.load_model(result.run_dir).predict(visits(2).drop(columns="patient"))) > 40
