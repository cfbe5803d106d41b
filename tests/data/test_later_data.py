"""What training settled about a column holds for every later file, and in the export."""

import datetime
import sys
import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import pytest

import fedtrain
from fedtrain import UserError
from fedtrain.bridge import tf
from fedtrain.serving.composition import composed
from tests.data.helpers import cells, later, load, saved
from tests.helpers import NO_SPLIT, slow
from tests.training import prepare

GERMAN = "y;price;day\nu;1.234,50;25/12/2023\nv;7,25;03/04/2023\n"


def workbook(rows, name="t.xlsx"):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(name)
    return name


def test_the_decimal_mark_and_the_date_order_are_those_of_training():
    expected = {"price": [3750], "day": ["2023-01-02T00:00:00"]}
    assert cells(later(load(GERMAN), "price;day\n3.750;02/01/2023\n")) == expected
    american = load('y,price,day\nu,"1,234.50",12/25/2023\nv,7.25,03/04/2023\n')
    assert cells(later(american, 'price,day\n"3,750",01/02/2023\n')) == expected


@pytest.mark.parametrize("cell, value", [("3.750", 3750), ("1.234,50", 1234.5), ("1,5\n\n2", 1.5)])
def test_a_file_of_one_column_is_not_split(cell, value):
    trained = load(GERMAN, ignore_columns="day")
    assert cells(later(trained, f"price\n{cell}\n"))["price"][0] == value


def test_a_column_of_whole_numbers_takes_the_mark_of_its_neighbours():
    trained = load("y;a;b\nu;1;0,5\nv;2;1,5\n")
    assert cells(later(trained, "a;b\n1.200;1\n")) == {"a": [1200], "b": [1]}
    late_evidence = "y;a;b\n" + "u;3.750;1\nv;4.100;2\n" * 600 + "u;5.000;0,5\n"
    assert cells(load(late_evidence))["a"][0] == 3750


def test_the_label_is_read_like_its_neighbours_and_like_training():
    trained = load("y;a\n3.750;0,5\n4.100;2\n", task="regression")
    assert trained.examples.labels.ravel().tolist() == [3750, 4100]
    assert later(trained, "y;a\n1.200;1\n", labelled=True).labels.tolist() == [[1200]]


def test_a_file_that_shows_other_conventions_is_read_by_them_and_says_so(caplog):
    read = cells(later(load(GERMAN), "price,day\n3.750,02/01/2023\n2.5,12/25/2023\n"))
    assert (read["price"], read["day"][0]) == ([3.75, 2.5], "2023-02-01T00:00:00")
    assert "'3.750' in column 'price' is read with --decimal=point" in caplog.text
    assert "'02/01/2023' in column 'day' is read with --date_order=mdy" in caplog.text
    assert cells(later(load(GERMAN), "price,day\n3.750,\n", decimal="point"))["price"] == [3.75]


def test_one_odd_column_does_not_change_how_the_others_are_read():
    trained = load("y;a;b;c\nu;0,5;1,5;2,5\nv;1;2;3\n")
    assert cells(later(trained, "a;b;c\n2.5;3.750;0,5\n")) == {"a": [2.5], "b": [3750], "c": [0.5]}


def test_a_warm_start_stores_its_own_ways_of_reading(train):
    earlier = train(data=saved(GERMAN), label="y", rounds=1, **NO_SPLIT).run_dir
    options = {
        "data": saved("y,price,day\nu,2.5,\nv,-200,\n"),
        "missing_values": "-200",
        **NO_SPLIT,
    }
    data, _ = prepare(fedtrain.Config.from_options(warm_start=earlier, **options))
    assert cells(later(data, "price,day\n3.750,\n-200,\n"))["price"] == [3.75, None]


def test_a_workbooks_numbers_have_no_decimal_mark(caplog):
    rows = [["price", "day"], [3.75, None], [1234.125, None], ["3.750", None]]
    read = cells(later(load(GERMAN, decimal="comma"), workbook(rows)))
    assert read["price"] == [3.75, 1234.125, 3750] and "--decimal" not in caplog.text


def test_a_percentage_is_its_fraction():
    trained = load("y,share\nu,12%\nv,150 %\n")
    assert cells(trained) == cells(load(workbook([["y", "share"], ["u", 0.12], ["v", 1.5]])))
    with pytest.raises(UserError, match="12 would mean 1200%"):
        later(trained, "share\n12\n")
    assert cells(later(trained, "share\n12\n", accept_differences="share")) == {"share": [12]}
    with pytest.raises(UserError, match="line 3: '15' in column 'share' has no %"):
        load("y,share\nu,12%\nv,15\n")


def test_another_unit_is_never_taken_for_the_same():
    trained = load("y,mass,cost\nu,5 kg,$3\nv,7kg,$4\n")
    assert cells(later(trained, "mass,cost\n6,5\n")) == {"mass": [6], "cost": [5]}
    with pytest.raises(UserError, match="'900 g' in column 'mass' is no number in kg"):
        later(trained, "mass,cost\n900 g,$5\n")
    with pytest.raises(UserError, match="Column 'cost' has the units '.', '€'"):
        later(trained, "mass,cost\n6 kg,5 €\n")


def test_a_word_that_was_missing_in_training_is_missing_in_a_row_alone():
    trained = load("y,a,b\n" + "u,1,2\nv,3,4\n" * 10 + "u,unknown,5\n")
    assert cells(later(trained, "a,b\nunknown,\n")) == {"a": [None], "b": [None]}


def test_spellings_that_look_alike_are_one_category_class_and_client():
    odd = "Zu\u0308rich\u00a0Nord\u200b"
    content = f"y,city,who\nZürich Nord,Zürich Nord,{odd}\n{odd},{odd},Zürich Nord\nb,b,b\n"
    data = load(content, client_column="who")
    assert data.schema.columns[0].vocabulary == data.schema.task.classes == ("Zürich Nord", "b")
    assert sorted(data.clients.sizes) == [1, 2]


def test_the_graph_composes_as_unicode_does():
    characters = [chr(c) for c in range(0x20, sys.maxunicode) if not 0xD800 <= c < 0xE000]
    texts = [c for c in characters if unicodedata.normalize("NFD", c) != c]
    texts = [t for t in texts if len(unicodedata.normalize("NFC", t)) == 1]
    texts += ["", "e", "\u0301", "Việt Nam", "한국어", "がぎ", ""]
    expected = [unicodedata.normalize("NFC", text) for text in texts]
    for form in (texts, [unicodedata.normalize("NFD", text) for text in texts]):
        assert [text.decode() for text in composed(tf.constant(form)).numpy()] == expected
    assert composed(tf.constant(["", ""])).numpy().tolist() == [b"", b""]


PLAIN = {"n": 1.5, "when": "2025-03-01T06:00:00Z", "city": "Zürich Nord", "ok": "true"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The logits that a bare export gives for one row."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("served")
    hours = pd.Timestamp("2025-02-27") + pd.to_timedelta(rng.integers(0, 96, 60), "h")
    frame = pd.DataFrame(
        {
            "n": [-200, *rng.normal(size=59)],
            "when": hours.strftime("%d.%m.%Y %H:%M"),
            "city": rng.choice(["Zürich Nord", "Bern"], 60),
            "ok": rng.choice(["yes", "no"], 60),
            "y": rng.choice(["u", "v"], 60),
        }
    )
    fedtrain.train(
        data=frame, label="y", model="mlp", hidden_units=4, rounds=1, engine="compiled",
        missing_values="-200,1900-01-01,unsure", run_dir=folder,
    )  # fmt: skip
    model = tf.saved_model.load(str(folder / "export"))

    def logits(**changes):
        row = {key: tf.constant([value]) for key, value in {**PLAIN, **changes}.items()}
        return model.signatures["serving_default"](**row)["logits"].numpy().tolist()

    return logits


@pytest.mark.parametrize(
    "key, same, other",
    [
        ("when", ["2025-03-01T15:00:00+09:00", "2025-02-28 20:30-0930", "2025-03-01 08:00+02",
                  "01.03.2025 06:00", "Sat, 1 Mar 2025 6:00 AM GMT"], "2025-03-01T15:00:00Z"),
        ("city", ["Zu\u0308rich Nord", "Zürich\u00a0Nord ", "\ufeffZürich Nord"], "Zurich Nord"),
        ("ok", ["YES", "1", "1.0"], "no"),
    ],
)  # fmt: skip
def test_the_export_takes_each_spelling_of_a_value(served, key, same, other):
    assert all(served(**{key: value}) == served() for value in same)
    assert served(**{key: other}) != served()


def test_the_export_takes_each_spelling_of_a_gap(served):
    gap = served(n=np.nan)
    assert [served(n=value) for value in (np.inf, -np.inf, -200.0)] == [gap] * 3 and gap != served()
    assert np.isfinite(served(n=3e38)).all()
    for value in ("n/a", "9999-12-31", "1900-01-01T00:00:00", "unsure"):
        assert served(when=value) == served(when="") != served()


@pytest.mark.parametrize("text", ["soon", "2025-02-30"])
def test_the_export_refuses_what_is_no_date(served, text):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"when must be a date.*{text}"):
        served(when=text)


def test_an_export_for_arrays_refuses_infinity(train):
    result = train(data=(np.eye(8), [0, 1] * 4), rounds=1)
    model = tf.saved_model.load(str(result.run_dir / "export"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="x must be finite"):
        model.signatures["serving_default"](x=tf.fill([1, 8], np.inf))


BACKENDS = [{"rounds": 10}, {"backend": "estimator", "steps": 100}]


@pytest.mark.slow
@pytest.mark.parametrize("options", BACKENDS)
def test_a_column_that_taught_nothing_changes_nothing(train, frame, options, caplog):
    taught_nothing = {"empty": np.nan, "same": 5, "word": "a", "box": [1, None] * 150, "note": ""}
    table = frame.assign(**taught_nothing)
    result = train(
        data=table, label="y", model="mlp", hidden_units=8, text_columns="note", **options
    )
    assert "The model ignores 'empty', 'same', 'word', 'note'" in caplog.text
    model = fedtrain.load_model(result.run_dir)
    changed = table.assign(
        empty=[140, "red"] * 150, same=140, word="b", box=table.box * 140, note="hi"
    )
    pd.testing.assert_frame_equal(model.predict(changed), model.predict(table))
    assert "Column 'empty' was empty in training" in caplog.text
    emptied = model.predict(table.assign(box=np.nan))
    assert not emptied.equals(model.predict(table))

    serve = tf.saved_model.load(str(result.run_dir / "export")).signatures["serving_default"]
    row = {"size_cm": 50.0, "colour": "red", "noise": 0.0, "site": "east", "box": 1.0}
    logits = [
        serve(**{key: tf.constant([value]) for key, value in {**row, **more}.items()})["logits"]
        for more in (
            {"empty": np.nan, "same": 5.0, "word": "a", "note": ""},
            {"empty": 140.0, "same": 140.0, "word": "b", "note": "hi"},
        )
    ]
    np.testing.assert_array_equal(*logits)


@pytest.mark.parametrize(
    "options", [{"rounds": 20}, slow({"backend": "estimator", "model": "wide_deep", "steps": 200})]
)
def test_seconds_since_1970_that_span_a_minute_are_told_apart(train, options, caplog):
    seconds = np.random.default_rng(0).uniform(0, 60, 300)
    start = datetime.datetime(2024, 5, 1)
    table = pd.DataFrame({"t": 1_700_000_000 + seconds, "y": seconds > 30})
    result = train(data=table, label="y", **options)
    assert result.test["accuracy"] > 0.9 and "float32 is too coarse for 't'" in caplog.text
    signatures = tf.saved_model.load(str(result.run_dir / "export")).signatures
    assert signatures["serving_default"].structured_input_signature[1]["t"].dtype == tf.float32
    served = signatures["float64"](t=tf.constant(table.t))["probabilities"]
    predicted = fedtrain.load_model(result.run_dir).predict(table)
    np.testing.assert_allclose(served, predicted.iloc[:, 1:], atol=1e-6)

    dated = load(table.assign(t=start + pd.to_timedelta(seconds / 100, "s").round("us")))
    np.testing.assert_allclose(dated.x[:, 0], (seconds - seconds.mean()) / seconds.std(), atol=1e-4)


def test_every_row_gets_a_prediction_and_none_trains_on_nothing(caplog):
    trained = load("y,a,b,who\nu,1,x,p\n,,,\nv,2,z,q\n", client_column="who")
    assert len(trained.y) == 2
    expected = {"a": [None, 1, None, 2, None], "b": ["", "x", "", "z", ""]}
    assert cells(later(trained, "a,b\n,\n1,x\n\n,\n2,z\n,\n\n")) == expected
    assert cells(later(trained, ",\n1,x\n,\n2,z\n,\n", column_names="a,b")) == expected
    assert cells(later(trained, workbook([[], ["a", "b"], [1, "x"], [], [2, "z"]])))["a"] == [
        1,
        None,
        2,
    ]
    single = load("y,a\nu,1\nv,2\n")
    assert cells(later(single, 'a\n""\n1\n\n2\n""\n\n')) == {"a": [None, 1, None, 2, None]}
    assert cells(later(single, ",a\n0,1.5\n1,2.5\n")) == {"a": [1.5, 2.5]}


GRADES = "y,grade,a,b\n" + "u,Average,1,2\nv,Good,3,4\n" * 2


@pytest.mark.parametrize(
    "content, message",
    [
        ("grade,a,b\n,mm,kg\nGood,1,2\n", "line 2 looks like units"),
        ("grade,a,b\nname,mm,\nGood,1,2\nGood,3,4\n", "line 2 looks like units"),
        ("id,grade,a,b\n0,,mm,kg\n1,Good,1,2\n", "line 2 looks like units"),
        ("grade,a,b\nGood,1,2\nTotal,1,2\n", "line 3 looks like a row of totals"),
        ("grade,a,b\nGood,1,2\ngrade,a,b\nGood,3,4\n", "line 3 repeats the header"),
    ],
)
def test_a_line_that_is_no_data_is_refused_in_later_data_too(content, message):
    with pytest.raises(UserError, match=message):
        later(load(GRADES), content)


def test_a_known_category_is_no_row_of_totals():
    content = "grade,a,b\n" + "Good,1,2\n" * 4 + "Average,1,2\n"
    assert cells(later(load(GRADES), content))["grade"][-1] == "Average"
    once = "grade,y\n" + "Good,u\nBad,v\n" * 2 + "Average,u\n"
    with pytest.raises(UserError, match="totals.*--categorical_columns"):
        load(once)
    assert len(load(once, categorical_columns="grade").y) == 5


def test_predictions_never_overwrite_a_file_of_the_data(capsys):
    from fedtrain.main import main

    saved("a\n1\n", "d/a.csv")
    assert main(["predict", "--run_dir=r", "--data=d/*.csv", "--output=d/a.csv"]) == 2
    assert "--output would overwrite --data" in capsys.readouterr().err
