"""Times are read and continued as a calendar has them, and each series is treated alike."""

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.bridge import tf
from fedtrain.data import loading
from fedtrain.data.reading import Reading
from fedtrain.serving.requests import Request
from tests.helpers import NO_SPLIT, slow
from tests.tasks.samples import OTHER_BACKENDS
from tests.training import prepare


def series(level=50, seed=0, **columns):
    frame = pd.DataFrame(columns)
    return frame.assign(y=level * (1 + 0.08 * np.random.default_rng(seed).normal(size=len(frame))))


def forecast(frame, later=None, **options):
    """Returns the training data, and the rows that `predict` would give for `later`."""
    options = {"label": "y", "time_column": "t", "window": 3, **NO_SPLIT, **options}
    config = fedtrain.Config.from_options(data=frame, **options)
    data = prepare(config)[0]
    settings = loading.settings_for(data.schema, config.select(Reading))
    request = Request.of(frame if later is None else later, data.schema, settings)
    return data, pd.DataFrame(request.context)


def assert_continues(frame, expected, **options):
    """No row is lost to a gap, and the forecasts are for the `expected` times after the third."""
    data, forecasts = forecast(frame, **options)
    assert len(data.train) == len(frame) - 3
    assert list(forecasts.iloc[:, -1]) == [moment.isoformat() for moment in expected[3:]]


QUARTERS, MONTHS = (pd.date_range("2017-01-01", periods=13, freq=f) for f in ("QS", "MS"))
DAYS, WEEKS = (pd.date_range("2020-12-21", periods=13, freq=f) for f in ("D", "W-MON"))
HOURS = pd.date_range("2021-12-31 18:00", periods=13, freq="h")


@pytest.mark.parametrize(
    "times, parts",
    [
        (QUARTERS, {"year": "%Y", "quarter": QUARTERS.quarter}),
        (QUARTERS, {"Qtr": [f"Q{n}" for n in QUARTERS.quarter], "Yr": "%Y"}),
        (MONTHS, {"admission_year": "%Y", "admission_month": "%B"}),
        (WEEKS, {"year": "%G", "week": "%V"}),
        (DAYS, {"year": "%Y", "day_of_year": "%j"}),
        (HOURS, {"hr": "%H", "day": "%d", "month": "%m", "year": "%Y"}),
        (HOURS, {"date": "%Y%m%d", "hour": "%H"}),
    ],
)
def test_the_parts_of_a_time_are_known_by_their_names(times, parts):
    columns = {n: times.strftime(p) if isinstance(p, str) else p for n, p in parts.items()}
    assert_continues(series(**columns)[:-1], times, time_column=",".join(parts))


@pytest.mark.parametrize(
    "names, message",
    [
        ("year,term", "'term' is no such part"),
        ("year,day", "do not"),
        ("date,term", "call it hour"),
    ],
)
def test_an_unknown_part_is_refused(names, message):
    frame = series(year=2020, term=range(1, 9), day=range(1, 9), date="2020-01-01")
    with pytest.raises(fedtrain.UserError, match=message):
        forecast(frame, time_column=names)


@pytest.mark.parametrize(
    "times, written",
    [
        *(
            (MONTHS, each)
            for each in ("%Y%m", "%b-%Y", "%m/%Y", "%B %Y", "%YM%m", "%b-%y", "%Y/%m")
        ),
        *((QUARTERS, each) for each in ("%YQ{}", "%Y-Q{}", "Q{} %Y")),
        *((WEEKS, each) for each in ("%G-W%V", "%G%V")),
        *((DAYS, each) for each in ("%Y%m%d", "%d%b%Y")),
        *((HOURS, each) for each in ("%Y%m%d%H", "%Y%m%d%H%M")),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_period_is_a_date(times, written):
    texts = [moment.strftime(written.format(moment.quarter)) for moment in times[:-1]]
    assert_continues(series(t=texts), times)
    if texts[0].isdigit():
        assert_continues(series(t=map(int, texts)), times)


@pytest.mark.parametrize("first", [1, 1990, 201911, 1_600_000_000])
def test_a_count_stays_a_number(first):
    assert forecast(series(t=first + np.arange(60)))[1].t.iloc[-1] == first + 60


@pytest.mark.parametrize(
    "frequency, rows",
    [
        ("B", 15),
        (pd.offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu"), 14),
        (pd.offsets.CustomBusinessDay(weekmask="Mon Wed Fri"), 12),
        (pd.offsets.BusinessHour(start="09:00", end="17:00"), 80),
        ("BME", 14),
        ("ME", 13),
        ("4W", 9),
    ],
    ids=str,
)
def test_closed_days_and_hours_are_no_gaps(frequency, rows):
    times = pd.date_range("2024-01-01 09:00", periods=rows + 1, freq=frequency)
    assert_continues(series(t=times[:-1]), times)


def test_one_week_to_predict_on_is_followed_by_monday_and_a_holiday_is_a_gap():
    frame = series(t=pd.bdate_range("2024-01-01", periods=20))
    assert forecast(frame, frame[:5])[1].t.iloc[-1] == "2024-01-08T00:00:00"
    assert len(forecast(frame.drop(index=9))[0].train) == 19 - 2 * 3


@pytest.mark.parametrize(
    "start, frequency, zone",
    [
        ("2023-06-19", "D", "Europe/Paris"),
        ("2023-03-20", "D", "Europe/Paris"),
        ("2023-01-01", "MS", "Asia/Kolkata"),
        ("2023-11-04 20:00", "h", "America/New_York"),
    ],
)
def test_a_time_keeps_its_own_clock_and_offset(start, frequency, zone):
    times = pd.date_range(start, periods=13, freq=frequency, tz=zone)
    assert_continues(series(t=times[:-1].astype(str)), times)
    features = forecast(series(t=times), calendar=True)[0].examples.features
    for part, written in {"hour": "%H", "weekday": "%a", "month": "%b"}.items():
        assert list(features[f"t: {part}"]) == list(times.strftime(written))


@pytest.mark.slow
def test_the_export_counts_the_calendar_on_a_dates_own_clock(train):
    days = pd.date_range("2023-01-02", periods=140, tz="Asia/Tokyo")
    frame = pd.DataFrame({"day": days.astype(str), "y": days.day_of_week == 0})
    run = train(data=frame, label="y", calendar=True, rounds=60, learning_rate=1.0)
    bare = tf.saved_model.load(str(run.run_dir / "export"))
    mondays = ["2023-03-06T00:00:00+09:00", "2023-03-06T00:00:00-05:00", "2023-03-06"]
    assert bare.signatures["serving_default"](day=tf.constant(mondays))["class_id"].numpy().all()


def at_sites(*frequencies, rows=20):
    return pd.concat(
        series(seed=n, t=pd.date_range("2024-01-01", periods=rows, freq=each), site=f"s{n}")
        for n, each in enumerate(frequencies)
    )


@pytest.mark.parametrize("odd, last", [("15min", "01T05:00"), ("D", "21T00:00")])
def test_a_series_at_another_step_is_refused_by_name(odd, last):
    frame, message = at_sites("h", "h", odd), "rows of 's2' are not 1:00:00 apart"
    with pytest.raises(fedtrain.UserError, match=message):
        forecast(frame, client_column="site")
    with pytest.raises(fedtrain.UserError, match=message):
        forecast(at_sites("h", "h", "h"), frame, client_column="site")
    accepted = forecast(frame, client_column="site", accept_differences="t")[1]
    assert accepted.t.iloc[-1] == f"2024-01-{last}:00"


def test_so_is_a_stretch_of_a_single_series():
    faster = pd.date_range("2024-01-03", periods=12, freq="15min")
    with pytest.raises(fedtrain.UserError, match="row 49 on, the rows are 0:15:00 apart"):
        forecast(series(t=pd.date_range("2024-01-01", periods=48, freq="h").append(faster)))


@pytest.mark.parametrize("client_column", [None, "site"])
@pytest.mark.parametrize("classes", [False, True])
def test_a_window_without_a_label_gives_no_forecast(client_column, classes, caplog):
    frame = series(t=range(30), site="a")
    frame = frame.assign(y=np.where(frame.y > 50, "high", "low")) if classes else frame
    later = frame.assign(y=frame.y.where(frame.t < 20))
    assert list(forecast(frame, later, client_column=client_column)[1].t) == list(range(3, 23))
    assert "nothing after them is forecast" in caplog.text
    caplog.clear()
    forecast(frame, frame.drop(index=28), client_column=client_column)
    assert "nothing after them is forecast" in caplog.text


def at_levels(levels, noises, rows=300):
    """Each series returns to its level, so that a model can beat the last value."""
    rng, parts = np.random.default_rng(0), []
    for site, (level, noise) in enumerate(zip(levels, noises)):
        y = np.zeros(rows)
        for t in range(1, rows):
            y[t] = 0.3 * y[t - 1] + noise * rng.normal()
        parts.append(pd.DataFrame({"t": range(rows), "site": site, "y": level + y}))
    return pd.concat(parts, ignore_index=True)


def own(shape, outputs):
    layers = [tf.keras.Input(shape), tf.keras.layers.Flatten(), tf.keras.layers.Dense(outputs)]
    return tf.keras.Sequential(layers)


LEVELS = {"label": "y", "time_column": "t", "window": 8, "client_column": "site"}


@pytest.mark.parametrize(
    "noises, options",
    [
        ((4, 4, 4000), {}),
        slow((4, 4, 4), {"model": own}),
        slow((4, 4, 4000), {"model": "mlp"}),
        slow((4, 4, 4000), {"model": "gru", "hidden_units": 8}),
    ],
)
def test_each_site_beats_its_last_value_whatever_the_others_levels(noises, options, train):
    frame = at_levels((50, 50, 50_000), noises)
    frame.loc[::17, "y"] = np.nan
    run = train(data=frame, rounds=30, **LEVELS, **options)
    by_site = pd.read_csv(run.run_dir / "clients.csv")
    assert (by_site.rmse < by_site.last_value_rmse).all(), by_site


@pytest.mark.parametrize("options", OTHER_BACKENDS)
def test_every_backend_keeps_to_each_sites_scale(options, train):
    run = train(data=at_levels((50, 50_000), (4, 4000)), **LEVELS, **options)
    by_site = pd.read_csv(run.run_dir / "clients.csv")
    assert (by_site.rmse < 1.05 * by_site.last_value_rmse).all(), by_site


@pytest.mark.slow
def test_so_does_a_single_series_with_two_labels_in_every_format(train):
    frame = at_levels((50_000, 50), (4000, 4)).assign(t=range(600), site=0)
    frame["z"] = frame.y[::-1].to_numpy() / 7
    run = train(data=frame, rounds=20, **LEVELS | {"label": "z,y"})
    assert run.test["per_target"]["y"]["rmse"] < frame.y[-120:].diff().std()
    for kind in ("keras", "onnx", "tflite"):  # Each file is held against the export as it is made.
        fedtrain.load_model(run.run_dir).export(kind, f"model.{kind}")
