"""Each column gets the kind that its cells mean, and the run says where that was a guess."""

import datetime
import decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fedtrain
from fedtrain import UserError
from fedtrain.data.tables import dates
from fedtrain.data.tables.cells import TEXT
from tests.data.helpers import cells, kinds, later, load, saved
from tests.helpers import ROOT


def column(*values, **options):
    """Loads a table with the one feature `a`."""
    return load(pd.DataFrame({"a": values, "y": ["u", "v"] * (len(values) // 2)}), **options)


LENGTHS = pd.to_timedelta([90, 93_600.5, -3600, 259_200], "s")


@pytest.mark.parametrize(
    "values",
    [
        LENGTHS,
        LENGTHS.astype(str),
        [length.isoformat() for length in LENGTHS],
        [str(length) for length in LENGTHS.to_pytimedelta()],
        ["0:01:30", "26:00:00.5", "-1:00", "3 days"],
    ],
)
def test_a_duration_is_a_number_of_seconds(values):
    data = column(*values)
    assert (kinds(data), cells(data)["a"]) == (["number"], LENGTHS.total_seconds().tolist())


def test_durations_decimals_and_times_in_parquet():
    frame = pd.DataFrame(
        {
            "length": LENGTHS,
            "price": [decimal.Decimal("3.750")] * 3 + [decimal.Decimal("1.000")],
            "clock": [datetime.time(1, 0), datetime.time(0, 1)] * 2,
            "german": ["0,5", "1"] * 2,
            "y": list("uvuv"),
        }
    )
    frame.to_parquet("t.parquet")
    first = {name: values[0] for name, values in cells(load("t.parquet")).items()}
    assert first == {"length": 90, "price": 3.75, "clock": 3600, "german": 0.5}


def test_a_year_of_two_digits_is_warned_of_until_its_century_is_given(caplog):
    assert cells(column("17/05/18", "01/02/85"))["a"][0].startswith("2018-05-17")
    assert "'17/05/18' in column 'a' has a year of two digits, and is read as 2018" in caplog.text
    caplog.clear()
    trained = column("17/05/48", "01/02/05", first_year=1925)
    assert [day[:4] for day in cells(trained)["a"]] == ["1948", "2005"]
    assert cells(later(trained, "a\n3 May 30\n"))["a"] == ["1930-05-03T00:00:00"]
    assert "two digits" not in caplog.text
    year_first = column("23/12/25", "24/01/02", date_order="ymd")
    assert cells(later(year_first, "a\n23/12/25\n"))["a"] == cells(year_first)["a"][:1]
    assert cells(year_first)["a"][0][:10] == "2023-12-25"


@pytest.mark.parametrize("seed", range(3))
def test_dates_agree_with_pythons_own(seed):
    rng = np.random.default_rng(seed)
    layouts = [
        "%Y-%m-%dT%H:%M:%S.%f%z", "%d/%m/%Y %I:%M:%S %p", "%a, %d %b %Y %H:%M:%S %z", "%Y/%m/%d",
        "%B %d, %Y", "%d.%m.%Y %H:%M", "%d-%b-%Y", "%Y年%m月%d日",
    ]  # fmt: skip
    texts, expected = [], []
    for layout in layouts * 40:
        zone = datetime.timezone(datetime.timedelta(minutes=15 * int(rng.integers(-40, 40))))
        moment = datetime.datetime.fromtimestamp(round(rng.uniform(-2e10, 2e10), 3), zone)
        texts.append(moment.strftime(layout))
        read = datetime.datetime.strptime(texts[-1], layout)
        expected.append(read.replace(tzinfo=read.tzinfo or datetime.UTC).timestamp())
    impossible = ["2023-02-29", "1900-02-29", "2024-13-01", "31/04/2024", "2024-01-01 25:00"]
    seconds = dates.Dates(pd.Series(texts + impossible, dtype=TEXT)).read("dmy", 0).seconds
    np.testing.assert_allclose(seconds, expected + [np.nan] * 5, rtol=0, atol=1e-5)


def test_a_placeholder_for_no_date_is_missing_and_far_dates_are_dates(caplog):
    data = column(*["9999-12-31"] * 7, "0001-01-01", "1492-10-12", "2500-01-01")
    assert [day[:4] for day in cells(data)["a"]] == [""] * 8 + ["1492", "2500"]
    assert "'9999-12-31' in column 'a' stands for no date; 8 such" in caplog.text
    assert np.isfinite(data.x).all()


@pytest.mark.parametrize(
    "values, kind",
    [
        ("nf", "category"),
        ("yt", "category"),
        ("nt", "category"),
        ("YN", "boolean"),
        ("tf", "boolean"),
    ],
)
def test_letters_are_booleans_only_in_their_own_pairs(values, kind):
    data = column(*values)
    assert kinds(data) == [kind] and len({*cells(data)["a"]}) == 2


def test_missing_values_hold_for_every_kind_and_for_later_data():
    content = (
        "y;a;b;c;d\n1.5;Infinity;-200,0;x;2024-01-02\n-200;1;1,5;x;2024-01-03\n"
        "2.5;-200.0;2,5;-200;1900-01-01\n3.5;4;;z;1900-01-01 00:00:00\n"
    )
    with pytest.raises(UserError, match="line 2: column 'a' .* --missing_values=Infinity"):
        load(content)
    data = load(content, missing_values="Infinity,-200,1900-01-01")
    day = "2024-01-02T00:00:00"
    expected = {
        "a": [None, None, 4],
        "b": [None, 2.5, None],
        "c": ["x", "", "z"],
        "d": [day, "", ""],
    }
    assert cells(data) == expected
    new = pd.DataFrame(
        {"a": [np.inf], "b": [-200], "c": [-200.0], "d": [datetime.date(1900, 1, 1)]}
    )
    assert cells(later(data, new)) == {"a": [None], "b": [None], "c": [""], "d": [""]}


def test_numbers_that_end_up_as_categories_are_named(caplog):
    data = column(*(f"{n} {unit}" for n in range(10) for unit in ("kg", "lb")))
    assert kinds(data) == ["category"] and "'0 kg' in column 'a' is no plain number" in caplog.text


def test_chinese_is_text_and_is_learnt(train):
    """The characters of both classes are the same, and only their pairs tell them apart."""
    rng = np.random.default_rng(0)
    filler = ["这家", "酒店", "房间", "我们", "服务", "位置", "早餐", "觉得", "，"]
    verdicts = [("不错", "很差"), ("不差", "很错")]
    y = rng.integers(0, 2, 400)
    texts = [
        "".join([*rng.choice(filler, 4), *verdicts[label], *rng.choice(filler, 3)]) for label in y
    ]
    table = pd.DataFrame({"review": texts, "y": y})
    result = train(data=table, label="y", rounds=20)
    assert result.summary["data"]["columns"][0]["kind"] == "text"
    predicted = fedtrain.load_model(result.run_dir).predict(table)
    assert result.test["auc"] > 0.95 and roc_auc_score(y, predicted.probability_1) > 0.95


def test_merged_cells_are_filled_and_formulas_without_values_are_refused():
    book = openpyxl.Workbook()
    rows = [
        ["Survey"],
        ["site", "a", "y"],
        ["north", 1, "u"],
        [None, "=B3+1", "v"],
        ["south", 3, None],
    ]
    for row in rows:
        book.active.append(row)
    for cells_range in ("A1:C1", "A3:A4", "C4:C5"):
        book.active.merge_cells(cells_range)
    book.save("t.xlsx")
    with pytest.raises(UserError, match="formulas without a saved value: 'B4'"):
        load("t.xlsx")
    book.active["B4"] = 2
    book.save("t.xlsx")
    data = load("t.xlsx")
    assert cells(data) == {"site": ["north", "north", "south"], "a": [1, 2, 3]}
    assert data.y.tolist() == [0, 1, 1]


def test_one_hot_rows_are_classes_however_many():
    x = np.arange(202.0)
    data = load((x, np.tile(np.eye(101), (2, 1))))
    assert (len(data.schema.task.classes), data.y.tolist()) == (101, [*range(101)] * 2)
    with pytest.raises(UserError, match="each whole number from 0 to 100.*--task=classification"):
        load((x, x % 101))
    assert load((x, x % 101), task="regression").schema.task.name == "regression"


def test_arrays_that_may_mean_something_else_are_refused_until_that_is_resolved(caplog):
    x, y = np.arange(4.0), [[1, 1, 0], [0, 1, 0]] * 2
    with pytest.raises(UserError, match="segmentation, --task=multilabel or --task=regression"):
        load((x, y))
    assert load((x, y), task="regression").schema.task.num_outputs == 3
    with pytest.raises(UserError, match="names the clients, but holds fractions"):
        load((x, [0, 1] * 2, [0.5, 2.0] * 2))
    assert len(load((x, [0, 1] * 2, [1.0, 2.0] * 2)).clients) == 2
    load({"x": x, "y": [0, 1] * 2, "x_test": x})
    assert "only x, y, client and w are read, and not 'x_test'" in caplog.text


@pytest.mark.parametrize("options", [{"rounds": 2}, {"backend": "estimator", "steps": 5}])
def test_any_name_trains_and_exports(train, options):
    names = ["class", "self", "Age", "age", "None", "a b", "A-B", "年龄", "age__missing", "class_"]
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, len(names))), columns=names)
    table.loc[::3, "age"] = np.nan
    result = train(data=table.assign(y=["u", "v"] * 20), label="y", **options)
    model = fedtrain.load_model(result.run_dir)
    before = model.predict(table).probability_v
    for name in names:
        changed = table.copy()
        changed[name] = 1.0
        assert not model.predict(changed).probability_v.equals(before)


SPELLINGS = [
    ["1.200", "3.750", "0,5", ""], ["1", "2", "x", "none"], ["5 kg", "7 kg", "3"],
    ["12%", "$3", "-"], ["01/02/2024", "25/12/2023", "soon"], ["yes", "no", "none"],
    ["yes", "no", ""], ["1:30", "2:00", "7"], [""],
    [f"this is note number {n}" for n in range(200)],
]  # fmt: skip


def test_a_stored_run_refuses_options_that_its_release_lacked():
    model = fedtrain.load_model(ROOT / "tests/runs/format-1/fedavg")
    with pytest.raises(UserError, match="--missing_values"):
        model.predict(
            saved((ROOT / "tests/runs/format-1/table.csv").read_bytes()), missing_values="-1"
        )


def test_the_run_says_how_it_read_each_column():
    data = load("y;a;b;c;d;e\nu;1,5 kg;5 %;13.02.2024;1:30;x\nv;2 kg;7 %;;2:00;z\n")
    assert [column.format.description for column in data.schema.columns] == [
        "in kg, decimal comma", "% as a fraction, decimal comma", "dmy", "seconds, decimal comma",
        "",
    ]  # fmt: skip


def test_options_for_cells_are_refused_for_arrays():
    with pytest.raises(UserError, match="--missing_values would be ignored"):
        load((np.eye(4), [0, 1] * 2), missing_values="-200")


def test_classes_that_differ_only_in_case_are_refused_until_that_is_resolved():
    content = "y,a\n" + "Yes,1\nyes,2\nno,3\n" * 2
    with pytest.raises(UserError, match="The label has 'Yes', 'yes'.*--label_map"):
        load(content)
    assert load(content, label_map="Yes:yes").schema.task.classes == ("no", "yes")
    assert len(load(content, task="classification").schema.task.classes) == 3


@pytest.mark.parametrize(
    "content, message, resolved",
    [
        ("y;a\nu;1.200\nv;950\n", "'1.200' .* can be read in two ways", {"decimal": "comma"}),
        ("y,a\nu,$3\nv,4 €\n", "has the units '.', '€'", {"accept_differences": "a"}),
        ("y,a\nu,0:01:30\nv,0:02:00\nv,45\n", "bare numbers", {"accept_differences": "a"}),
    ],
)
def test_numbers_that_may_be_on_two_scales_are_refused_until_that_is_resolved(
    content, message, resolved
):
    with pytest.raises(UserError, match=message):
        load(content)
    assert kinds(load(content, **resolved)) == ["number"]
