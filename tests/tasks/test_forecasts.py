"""Windows, the split by time, and forecasts against pandas and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import fedtrain
from fedtrain.bridge import tf
from fedtrain.data.tables import times
from tests.helpers import MODELS, NO_SPLIT, assert_close, exported_weights, slow
from tests.tasks.samples import FORECAST, OTHER_BACKENDS, readings
from tests.training import prepare


def prepared(frame, **options):
    return prepare(fedtrain.Config.from_options(data=frame, **FORECAST | options))[0]


def levels(data, rows):
    """The levels in each example's window, and the one that it forecasts."""
    windows = data.examples.features["level"].to_numpy()[data.schema.rows_of(rows)]
    return np.column_stack([windows, data.examples.labels[rows]]).tolist()


def test_no_window_crosses_a_client_or_a_gap_and_the_rows_may_come_in_any_order():
    hours = {"a": [0, 1, 2, 3, 4, 6, 7, 8, 9], "b": [10, 11, 12, 13]}
    frame = pd.DataFrame(
        [(site, h, h + 0.5) for site in hours for h in hours[site]],
        columns=["site", "when", "level"],
    )
    data = prepared(frame.sample(frac=1, random_state=0), window=2, ahead=2, **NO_SPLIT)
    assert levels(data, data.train) == [
        [0.5, 1.5, 3.5],
        [1.5, 2.5, 4.5],
        [6.5, 7.5, 9.5],
        [10.5, 11.5, 13.5],
    ]
    assert data.x.shape == (13, 2) and data.schema.input_shape == (2, 2)
    assert (
        data.examples.fingerprint()
        == prepared(frame, window=2, ahead=2, **NO_SPLIT).examples.fingerprint()
    )


def test_the_latest_rows_are_held_out_and_nothing_of_them_is_in_the_encoding():
    frame = readings(100)
    data = prepared(frame, ahead=3)
    for site in "ab":
        train, validation, test = (
            data.examples.times[rows[data.examples.clients[rows] == site]] / 3600
            for rows in (data.train, data.validation, data.test)
        )
        # What training forecasts last has happened by the end of the first held-out window.
        assert train.max() + 3 == validation.min() and validation.max() + 3 == test.min()
        assert len(test) == 19
    frame.loc[frame.when > "2024-02-01 12", ["push", "level"]] *= 1000
    assert prepared(frame, ahead=3).schema == data.schema


def test_a_missing_label_is_no_target_and_the_last_value_is_the_last_known():
    frame = pd.DataFrame(
        {"site": "a", "when": range(9), "level": [1, 2, None, 4, None, None, 7, 9, 8]}
    )
    data = prepared(frame, window=2, **NO_SPLIT)
    assert data.train.tolist() == [2, 6, 7]
    assert data.examples.last_labels[data.train, 0].tolist() == [2, 7, 9]
    x, column = data.trial_batch()[0], data.schema.columns[0]
    np.testing.assert_allclose(x[0, :, 0] * column.scale + column.mean, [2, 2])
    assert x[0, :, 1].tolist() == [0, 1]


@pytest.mark.parametrize(
    "columns",
    [
        {"year": "%Y", "month": "%m", "day": "%d", "hour": "%H"},
        {"Hour": "%H", "Day": "%d", "Month": "%m", "Year": "%Y"},
        {"date": "%d/%m/%Y", "clock": "%H:%M"},
        {"date": "%Y-%m-%d", "hr": "%H"},
        {"clock": "%I:%M %p", "date": "%b %d, %Y"},
    ],
)
def test_several_columns_spell_the_time(columns):
    frame = readings(100)
    spelt = {name: pd.to_datetime(frame.when).dt.strftime(form) for name, form in columns.items()}
    frame.drop(columns="when").assign(**spelt).to_csv("rows.csv", index=False)
    data, expected = (
        prepared("rows.csv", time_column=list(columns), calendar=True),
        prepared(frame, calendar=True),
    )
    np.testing.assert_array_equal(data.examples.times, expected.examples.times)
    np.testing.assert_array_equal(data.x, expected.x)


def test_the_calendar_equals_pandas():
    seconds = np.random.default_rng(0).integers(-4e9, 8e9, 5000).astype(float)
    moments = pd.to_datetime(seconds, unit="s")
    expected = {"hour": moments.hour, "weekday": moments.day_of_week, "month": moments.month - 1}
    for part, values in expected.items():
        np.testing.assert_array_equal(times.calendar_indices(part, seconds), values)
        np.testing.assert_array_equal(times.calendar_indices(part, tf.constant(seconds)), values)


def test_the_calendar_serves_any_date_column(train):
    rng = np.random.default_rng(0)
    moments = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 3e4, 500), unit="h")
    frame = pd.DataFrame(
        {"sold on": moments.strftime("%d.%m.%Y %H:%M"), "y": moments.day_of_week > 4}
    )
    run = train(data=frame, label="y", calendar=True, rounds=25, learning_rate=0.5)
    assert run.test["accuracy"] == 1
    saved = tf.saved_model.load(str(run.run_dir / "export"))
    found = saved.signatures["serving_default"](
        sold_on=tf.constant(["01.03.2024 23:59", "02.03.2024 00:00"])
    )
    assert found["class_id"].numpy().tolist() == [0, 1]


def test_predict_gives_each_forecast_its_time_and_goes_past_the_last_row(train):
    frame = readings().drop(index=[100, 101])
    run = train(data=frame, rounds=15, calendar=True, **FORECAST)
    model = fedtrain.load_model(run.run_dir)
    predicted = model.predict(frame.sample(frac=1, random_state=0), keep_columns="level")
    assert list(predicted) == ["level", "site", "when", "prediction"]
    beyond = predicted[predicted.level.isna()]
    assert list(zip(beyond.site, beyond.when)) == [
        ("a", "2024-02-02T04:00:00"), ("a", "2024-02-06T08:00:00"), ("b", "2024-02-06T08:00:00"),
    ]  # fmt: skip
    last = frame.iloc[-1]
    assert beyond.prediction.iloc[-1] == pytest.approx(
        10 + 0.8 * last.level + 10 * last.push, abs=5
    )

    known = predicted.dropna().astype({"level": float})
    known["before"] = known.groupby("site")["level"].shift()
    tested = pd.concat([rows.tail(round(0.2 * len(rows))) for _, rows in known.groupby("site")])
    assert run.test["num_examples"] == len(tested)
    for name, column in (("rmse", "prediction"), ("last_value_rmse", "before")):
        expected = metrics.root_mean_squared_error(tested.level, tested[column])
        assert run.test[name] == pytest.approx(expected, rel=1e-4)
    assert run.test["rmse"] < run.test["last_value_rmse"] / 2
    assert "last_value_rmse" in pd.read_csv(run.run_dir / "clients.csv")
    assert model.evaluate(frame)["num_examples"] == len(known)
    with pytest.raises(fedtrain.UserError, match="needs 4 rows in a row"):
        model.predict(frame[:3])


def test_months_are_steps_and_the_next_one_is_forecast(train):
    months = pd.date_range("2019-01-01", periods=61, freq="MS").strftime("%Y-%m-%d")
    frame = pd.DataFrame({"when": months, "level": np.arange(61) % 12})
    run = train(data=frame, rounds=1, label="level", time_column="when", window=12)
    assert run.summary["task"] == "regression" and sum(run.summary["data"]["rows"].values()) == 49
    assert fedtrain.load_model(run.run_dir).predict(frame).when.iloc[-1] == "2024-02-01T00:00:00"


@pytest.mark.parametrize("model", ["linear", slow("lstm"), slow("mlp")])
def test_pure_noise_cannot_be_forecast(train, model):
    frame = readings(1500).assign(level=np.random.default_rng(1).normal(size=3000))
    run = train(data=frame, model=model, rounds=3, learning_rate=0.01, **FORECAST)
    assert abs(run.test["r2"]) < 0.04
    assert run.test["last_value_rmse"] == pytest.approx(2**0.5, rel=0.1)


@pytest.mark.parametrize(
    "model", [slow("lstm"), slow("gru"), slow("transformer"), slow("cnn"), "mlp"]
)
def test_every_model_beats_the_last_value(train, model):
    run = train(data=readings(), model=model, rounds=15, **FORECAST)
    assert run.test["rmse"] < run.test["last_value_rmse"] / 2


@pytest.mark.parametrize("backend", [{"backend": "fedavg"}, *OTHER_BACKENDS], ids=str)
def test_a_step_on_windows_equals_numpy(train, backend):
    frame = readings(30)
    length = {"rounds": 1} if backend["backend"] == "fedavg" else {"steps": 1}
    step = {
        "batch_size": 0,
        "optimizer": "sgd",
        "learning_rate": 0.1,
        "clip_norm": 0,
        "test_fraction": 0,
    }
    run = train(
        data=frame,
        model=f"{MODELS}:flat_from_zero",
        validation_fraction=0.2,
        **step,
        **FORECAST,
        **backend | length,
    )
    rows = frame[["push", "level"]].to_numpy().reshape(2, 30, 2)
    ends, y = rows[:, 3:24].reshape(-1, 2), rows[:, 4:25, 1].ravel()
    rows = np.pad((rows - ends.mean(0)) / ends.std(0), ((0, 0), (0, 0), (0, 1)))
    x = np.array([rows[site, end - 3 : end + 1].ravel() for site in (0, 1) for end in range(3, 24)])
    y = (y - y.mean()) / y.std()
    assert_close(exported_weights(run)[:1], [0.2 * x.T @ y[:, None] / len(y)])
    assert run.summary["validation"]["num_examples"] == 10


@pytest.mark.slow
def test_classes_and_several_targets_can_be_forecast(train):
    frame = readings(300)
    frame["state"] = np.where(frame.level > 50, "high", "low")
    run = train(data=frame, rounds=20, **FORECAST | {"label": "state"})
    assert run.test["accuracy"] > max(0.9, run.test["last_value_accuracy"])
    both = train(data=frame, rounds=10, **FORECAST | {"label": "level,push"}).test["per_target"]
    assert both["level"]["r2"] > 0.9 and both["push"]["r2"] < 0.05


def test_a_split_of_rows_is_refused():
    with pytest.raises(fedtrain.UserError, match="--split=rows.*flatters a forecast"):
        prepared(readings(), split="rows")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"client_column": None, "ignore_columns": "site"}, "have the same time.*--client_column"),
        ({"time_column": None}, "--window needs --time_column"),
        ({"window": None}, "--time_column would be ignored"),
        ({"window": 40}, "at most 30 follow each other"),
        ({"time_column": "site", "client_column": None}, "'site' is no such part"),
        ({"time_column": "push,level", "label": "when"}, "'level' is no such part"),
        ({"folds": 3, "fold": 0}, "rows that come after the test"),
        ({"tokens": "words"}, "--tokens would be ignored"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(fedtrain.UserError, match=message):
        prepared(readings(30), **options)
