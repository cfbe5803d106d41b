"""The splits by time, by named clients, by a file of the user's own, and into folds."""

import numpy as np
import pytest

import fedtrain
from tests.tasks.samples import FORECAST, OTHER_BACKENDS, only, readings, tagged
from tests.training import prepare

FRAME = only(tagged(203), "rare", "site")


def prepared(**options):
    defaults = {"data": FRAME, "label": "rare", "client_column": "site"}
    return prepare(fedtrain.Config.from_options(**defaults | options))[0]


def test_each_row_is_tested_in_one_fold_and_each_fold_has_the_classes_in_proportion():
    folds = [prepared(folds=5, fold=fold) for fold in range(5)]
    assert sorted(np.concatenate([data.test for data in folds])) == list(range(203))
    assert np.ptp([data.test_y.sum() for data in folds]) <= 2
    for data in folds:
        assert sorted([*data.train, *data.validation, *data.test]) == list(range(203))
        assert len(data.validation) == 20


def test_folds_of_clients():
    folds = [prepared(folds=3, fold=fold, split="clients") for fold in range(3)]
    assert sorted(name for data in folds for name in set(data.test_owners)) == [
        "east",
        "north",
        "west",
    ]
    assert not any(set(data.test_owners) & set(data.clients.names) for data in folds)


def test_named_clients_are_the_test_and_may_be_files():
    data = prepared(test_clients="north")
    assert data.test.tolist() == np.flatnonzero(FRAME.site == "north").tolist()
    assert list(data.clients.names) == ["east", "west"] == sorted(set(data.validation_owners))
    for site, rows in FRAME.groupby("site"):
        rows.drop(columns="site").to_csv(f"{site}.csv", index=False)
    by_file = prepared(
        data="*.csv", client_column=None, partition="files", test_clients="east,west.csv"
    )
    assert (
        list(by_file.clients.names) == ["north.csv"]
        and len(by_file.test) == (FRAME.site != "north").sum()
    )


def test_the_split_by_time_keeps_rows_of_one_time_together():
    frame = FRAME.assign(day=np.random.default_rng(0).integers(20, size=203))
    data = prepared(data=frame, split="time", time_column="day")
    for _, rows in frame.groupby("site"):
        train, validation, test = (
            rows.day[rows.index.intersection(p)] for p in (data.train, data.validation, data.test)
        )
        assert train.max() < validation.min() <= validation.max() < test.min()
    assert len(data.train) + len(data.validation) + len(data.test) == 203


@pytest.mark.parametrize("backend", [{"rounds": 2}, *OTHER_BACKENDS[1:]], ids=str)
def test_a_validation_file_is_scored_but_never_trained_on(train, backend, caplog):
    validation = only(tagged(50, seed=1), "loud")
    validation.loc[0, ["loud", "kind"]] = "unheard of"
    only(tagged(100), "loud").to_csv("a.csv", index=False)
    validation.to_csv("b.csv", index=False)
    run = train(data="*.csv", validation_data="b.csv", label="loud", **backend)
    assert run.summary["data"]["rows"] == {"train": 80, "validation": 50, "test": 20}
    assert "of --validation_data, which is left out" in caplog.text
    expected = fedtrain.load_model(run.run_dir).evaluate("b.csv")
    for name in ("loss", "accuracy", "auc"):
        assert run.summary["validation"][name] == pytest.approx(expected[name], rel=1e-5)


def test_held_out_files_of_arrays_and_of_forecasts():
    x, y = np.arange(40.0)[:, None], np.arange(40) % 2
    data = prepared(
        data=(x, y), validation_data=(x[:6] + 100, y[:6]), label=None, client_column=None
    )
    assert data.x[data.validation, 0].tolist() == list(range(100, 106))
    data = prepared(
        data=readings(30),
        validation_data=readings(10, seed=1),
        test_data=readings(8, seed=2),
        **FORECAST,
    )
    assert (len(data.train), len(data.validation), len(data.test)) == (52, 12, 8)
    first = data.examples.features.level.to_numpy()[data.schema.rows_of(data.validation)[0]]
    assert first.tolist() == readings(10, seed=1).level[:4].tolist()


@pytest.mark.slow
def test_a_sweep_averages_the_folds_and_ranks_by_select_by():
    options = {"data": FRAME, "label": "rare", "rounds": 3, "run_dir": "sweep", "folds": 2}
    found = fedtrain.sweep({"class_weights": ["1:0.2", "1:30"]}, select_by="recall", **options)
    assert list(found.table.class_weights) == ["1:30", "1:0.2"] and list(found.table.runs) == [2, 2]
    assert found.table.test_auc[0] == pytest.approx(
        np.mean([run.test["auc"] for run in found.runs[0]])
    )
    assert list(fedtrain.compare("sweep", select_by="accuracy").table.class_weights) == [
        "1:0.2",
        "1:30",
    ]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"folds": 5}, "needs a --fold from 0 to 4"),
        ({"folds": 5, "fold": 5}, "needs a --fold from 0 to 4"),
        ({"fold": 1}, "--fold would be ignored"),
        ({"folds": 4, "fold": 0, "split": "clients"}, "3 clients cannot fill 4 folds"),
        ({"folds": 2, "fold": 0, "test_fraction": 0.1}, "--test_fraction would be ignored"),
        ({"test_clients": "nort"}, "Did you mean"),
        ({"test_clients": "east,north,west"}, "no client to train on"),
        ({"test_clients": "east", "client_column": None}, "needs data that names clients"),
        ({"test_clients": "east", "test_data": FRAME}, "--test_clients would be ignored"),
        ({"validation_data": FRAME, "validation_fraction": 0.2}, "--validation_fraction would be"),
        ({"split": "time"}, "needs --time_column"),
        (
            {"split": "time", "time_column": "day", "data": FRAME.assign(day=1)},
            "too few different times",
        ),
        ({"calendar": True}, "no column holds dates"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(options, message):
    with pytest.raises(fedtrain.UserError, match=message):
        prepared(**options)
