"""A model refuses data that it cannot judge, and answers for any subgroup of what it can."""

import dataclasses
import re

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

import fedtrain
from fedtrain import UserError
from fedtrain.main import main
from tests.data.helpers import later, load


def patients(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": rng.normal(55, 9, rows).round(),
            "chol": rng.normal(246, 52, rows).round(),
            # Some hospitals write 0 for a value that was not measured.
            "glucose": rng.normal(120, 30, rows).round() * (rng.random(rows) > 0.2),
            "crp": rng.lognormal(1.5, 1, rows).round(1),
            "pounds": rng.normal(165, 30, rows).round(),
            "rare": (rng.random(rows) < 0.04).astype(int),
            "sex": rng.choice(["M", "F"], rows),
            "year": rng.integers(2007, 2010, rows),
            "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 99, rows), "D"),
            "number": np.arange(rows),
            "y": rng.choice(["ill", "well"], rows),
        }
    )


NEW = patients(60, seed=1)
UNREADABLE = NEW.chol.astype(str).where(NEW.index % 2 == 0, "see note")


@pytest.fixture(scope="module", params=["simulated", "across sites"])
def trained(request):
    """The export of a run across sites has no quantiles."""
    data = load(patients())
    if request.param == "simulated":
        return data
    columns = tuple(dataclasses.replace(c, quantiles=()) for c in data.schema.columns)
    return dataclasses.replace(data, schema=dataclasses.replace(data.schema, columns=columns))


@pytest.mark.parametrize(
    "name, values",
    [
        ("age", NEW.age * 12),
        ("age", NEW.age * np.where(NEW.index % 2, 12, 1)),
        ("chol", NEW.chol / 38.67),
        ("glucose", NEW.glucose / 18),
        ("crp", NEW.crp * 10),
        ("crp", NEW.crp / 10),
        ("pounds", NEW.pounds / 2.2),
        ("chol", np.nan),
        ("chol", UNREADABLE),
        ("seen", None),
        ("sex", NEW.sex.map({"M": "male", "F": "female"})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_unit_or_coding_or_a_lost_column_is_refused_by_name(trained, name, values):
    changed = NEW.assign(**{name: values})
    with pytest.raises(UserError, match=f"on: '{name}' [^;]*--accept_differences={name}\\.$"):
        later(trained, changed)
    assert len(later(trained, changed, accept_differences=name)) == len(NEW)


def test_all_columns_are_named_at_once_and_each_must_be_accepted(trained):
    changed = NEW.assign(age=NEW.age * 12, chol=np.nan)
    with pytest.raises(UserError, match="--accept_differences=age,chol"):
        later(trained, changed)
    with pytest.raises(UserError, match="--accept_differences=chol"):
        later(trained, changed, accept_differences="age")
    with pytest.raises(UserError, match="--accept_differences names 'ag'.*Did you mean 'age'"):
        later(trained, changed, accept_differences="ag")


def test_time_may_move_on_and_a_subgroup_is_no_difference(trained):
    ahead = NEW.assign(year=2015, seen=NEW.seen + pd.Timedelta(days=2000), number=NEW.number + 900)
    many = patients(2000, seed=2).assign(number=np.arange(2000) % 300)
    for rows in (ahead, many[many.rare == 1], many[many.age > 65], many[many.glucose == 0]):
        assert len(later(trained, rows)) == len(rows)


def test_too_few_rows_to_tell_are_answered_with_a_warning(trained, caplog):
    assert len(later(trained, NEW[:3].assign(age=NEW.age * 12, chol=np.nan))) == 3
    assert "Column 'age' has" in caplog.text and "check its unit" in caplog.text


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "diabetes", "digits"])
def test_no_sample_or_class_of_a_real_table_is_refused(name):
    bunch, rng = getattr(datasets, f"load_{name}")(), np.random.default_rng(0)
    table = pd.DataFrame(bunch.data[:, :30]).add_prefix("x").assign(y=bunch.target)
    trained = load(table[::2], task="regression")
    samples = [table[1::2].sample(rows, random_state=rng) for rows in (10, 10, 12, 20, 60)]
    classes = [rows for _, rows in table.groupby("y")] if table.y.nunique() <= 3 else []
    for rows in samples + classes:
        assert len(later(trained, rows)) == len(rows)


def test_a_forecasts_level_may_move_on_but_not_its_step():
    rows = pd.DataFrame({"t": np.arange(60), "y": np.sin(np.arange(60)), "load": np.arange(60) % 7})
    options = {"time_column": "t", "window": 3, "num_clients": 1}
    risen = rows.assign(t=rows.t + 60, y=rows.y + 100, load=rows.load + 100)
    assert len(load(rows, test_data=risen, **options).test) == 57
    with pytest.raises(UserError, match="mostly 5 apart.*--accept_differences=t"):
        load(rows, test_data=rows.assign(t=5 * rows.t), **options)


def test_arrays_on_another_scale_are_refused():
    x = np.random.default_rng(0).random((40, 6))
    trained = load((x, np.arange(40) % 2))
    with pytest.raises(UserError, match="'x' has values of about 1.3e.02"):
        later(trained, 255 * x)
    assert len(later(trained, 255 * x, accept_differences="x")) == len(later(trained, 2 * x)) == 40


def test_every_way_of_giving_a_model_data_has_the_check(train, capsys):
    months = NEW.assign(age=NEW.age * 12)
    months.to_csv("months.csv", index=False)
    options = {"data": patients(), "label": "y", "rounds": 1}
    run_dir = train(**options).run_dir
    model = fedtrain.load_model(run_dir)
    for use in (
        lambda: model.predict(months),
        lambda: model.encode(months),
        lambda: train(test_data=months, **options),
        lambda: train(validation_data=months, **options),
        lambda: train(**{**options, "data": months}, warm_start=run_dir),
    ):
        with pytest.raises(UserError, match="--accept_differences=age"):
            use()
    for command in ("predict", "evaluate"):
        arguments = [command, f"--run_dir={run_dir}", "--data=months.csv"]
        assert main(arguments) == 2
        assert main([*arguments, re.search(r"--accept_\w+=\w+", capsys.readouterr().err)[0]]) == 0
