"""Cells and files as laboratories and statistics packages write them."""

import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from PIL import Image

import fedtrain
from fedtrain.bridge import tf
from tests.data.helpers import cells, kinds, later, load, saved
from tests.helpers import assert_close, weights


def column(*values, **options):
    labels = [*"uv"] * len(values)
    return load(pd.DataFrame({"a": list(values), "y": labels[: len(values)]}), **options)


def labelled(*labels, **options):
    return load(pd.DataFrame({"a": 0.5, "y": list(labels) * 2}), **options)


@pytest.mark.parametrize(
    "written, numbers",
    [
        (["<2.5", "3.1", "7", ">22"], [2.5, 3.1, 7, 22]),
        (["<2.5"] * 30 + ["4.5"], [2.5] * 30 + [4.5]),
        (["< 0,5", "≤1", ">=60", "≥ 7,25", "3,5"], [0.5, 1, 60, 7.25, 3.5]),
        (["<5 mg/l", "12 mg/l", "> 300 mg/l"], [5, 12, 300]),
        (["90+", "71", "<-3"], [90, 71, -3]),
    ],
)
def test_a_limit_is_the_number_that_it_states(written, numbers, caplog):
    assert cells(column(*written))["a"] == numbers
    count = sum(not cell[0].isdigit() or cell.endswith("+") for cell in written)
    assert f"is a limit; {count} such cell(s)" in caplog.text


def test_limits_in_a_first_row_in_later_data_and_in_the_label():
    trained = load("a,y\n<2.5,u\n3.5,v\n4.5,u\n5.5,v\n6.5,u\n7.5,v\n")
    assert cells(later(column("1.5", "2.5"), "a\n<0.1\n"))["a"] == [0.1]
    assert cells(trained)["a"][0] == 2.5
    assert labelled("<0.5", "1.5").examples.labels.ravel().tolist() == [0.5, 1.5] * 2
    assert (
        kinds(column("<30", ">30", "NO", "<30")) == kinds(column("<=50K", ">50K")) == ["category"]
    )
    assert labelled("0", "1", "2+").schema.task.classes == ("0", "1", "2+")
    assert cells(column("<2.5", "3.5", missing_values="<2.5"))["a"] == [None, 3.5]


@pytest.mark.parametrize(
    "codes", [("0042", "042", "250.1", "250.10"), ("250.0", "250.00", "428"), ("1e3", "1000")]
)
def test_codes_that_are_one_number_stay_apart(codes):
    data = labelled(*codes, task="classification")
    assert [data.schema.task.classes[y] for y in data.y] == list(codes) * 2
    assert column(*codes, categorical_columns="a").schema.columns[0].vocabulary == (*sorted(codes),)


def test_a_code_is_renamed_and_recognised_by_its_own_text():
    assert labelled("042", "0042", label_map="042:hiv").schema.task.classes == ("0042", "hiv")
    assert len(labelled("1", "1.0", "2", task="classification").schema.task.classes) == 2
    task = labelled("250.1", "428", task="classification").schema.task
    assert task.encode(pd.Series(["250.1", "250.10"], dtype="category")).tolist() == [0, 2]


@pytest.mark.parametrize("cell", ["17/05/48", "17MAY48", "17-May-60 10:30", "May 17, 55"])
def test_a_date_years_ahead_is_refused_until_its_century_is_given(cell):
    with pytest.raises(fedtrain.UserError, match="read as 20.*--first_year"):
        column(cell, "21/02/85")
    with pytest.raises(fedtrain.UserError, match="--first_year"):
        later(column("21/02/85", "21/02/95"), pd.DataFrame({"a": [cell]}))
    assert cells(column(cell, "21/02/85", first_year=1925))["a"][0].startswith("19")


@pytest.mark.parametrize("mark", [".", ".a", ".Z", "._", "#NULL!"])
def test_a_packages_mark_for_no_value_is_missing(mark):
    data = load(f"n,word,y\n1,p,yes\n{mark},{mark},no\n3,q,{mark}\n{mark},q,yes\n")
    assert data.schema.task.classes == ("no", "yes")
    assert cells(data) == {"n": [1, None, None], "word": ["p", "", "q"]}


@pytest.mark.slow
def test_the_export_reads_such_cells_as_training_did(train):
    dates = ["17MAY1948", "17may1948 10:30:00", "17MAY1948:10:30:00.000", "2019q4", "2019m12", "."]
    frame = pd.DataFrame({"day": dates * 4, "code": ["250.0", "250.00", ".a", "428"] * 6})
    frame["y"] = [*"uvv"] * 8
    expected = ["1948-05-17T00:00", "1948-05-17T10:30", "1948-05-17T10:30", "2019-10-01T00:00"]
    assert [day[:16] for day in cells(load(frame))["day"][:6]] == [
        *expected,
        "2019-12-01T00:00",
        "",
    ]
    run = train(data=frame, label="y", categorical_columns="code", rounds=3, num_clients=2)
    bare = tf.saved_model.load(str(run.run_dir / "export"))
    serve = bare.signatures["serving_default"]
    found = serve(day=tf.constant(frame.day), code=tf.constant(frame.code))["probabilities"][:, 1]
    predicted = fedtrain.load_model(run.run_dir).predict(frame).probability_v
    np.testing.assert_allclose(found, predicted, atol=1e-6)
    assert predicted[1] != predicted[13 - 1] and predicted[1] == predicted[13]
    with pytest.raises(tf.errors.InvalidArgumentError, match="must be a date"):
        serve(day=tf.constant(["17MAY48"]), code=tf.constant(["428"]))


def patients(rows=60):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"AGE": rng.integers(30, 80, rows) * 1.0, "BMI": rng.normal(26, 4, rows)})
    frame["WARD"] = rng.choice(["heart", "lung", ""], rows)
    frame["SEEN"] = [datetime.date(2020, 1, 1) + datetime.timedelta(n * 9) for n in range(rows)]
    frame["ILL"] = (frame.BMI + rng.normal(size=rows) > 26) * 1.0
    frame.loc[::7, "BMI"] = np.nan
    return frame.round(2)


def test_csv_stata_spss_and_sas_give_the_same_weights(fit):
    frame = patients()
    frame.astype({"ILL": int}).to_csv("t.csv", index=False)
    pyreadstat.write_sav(frame, "t.sav")
    pyreadstat.write_xport(frame, "t.xpt")
    stata = frame.assign(SEEN=pd.to_datetime(frame.SEEN))
    stata.to_stata("t.dta", write_index=False, convert_dates={"SEEN": "td"})
    expected = weights(fit(data="t.csv", label="ILL", rounds=2))
    for name in ("t.dta", "t.sav", "t.xpt"):
        assert_close(weights(fit(data=name, label="ILL", rounds=2)), expected, atol=0)
        assert repr(load(name, label="ILL").schema.task.classes) == "(0, 1)"


@pytest.mark.parametrize("name", ["t.sav", "t.zsav", "t.dta"])
def test_value_labels_and_missing_codes_count(name, caplog):
    is_stata = name == "t.dta"
    code = "a" if is_stata else 9
    frame = pd.DataFrame({"sex": [1, 2, code, 1], "pain": [0, 4, 10, code], "y": [0, 1, 1, code]})
    labels = {"sex": {1: "male", 2: "female"}, "pain": {0: "none"}, "y": {0: "well", 1: "ill"}}
    missing = {name: [code] for name in frame}
    if is_stata:
        pyreadstat.write_dta(frame, name, variable_value_labels=labels, missing_user_values=missing)
    else:
        options = {"missing_ranges": missing, "compress": name == "t.zsav"}
        pyreadstat.write_sav(frame, name, variable_value_labels=labels, **options)
    data = load(name)
    assert cells(data) == {"sex": ["male", "female", ""], "pain": [0, 4, 10]}
    assert data.schema.task.classes == ("ill", "well")
    assert "Only some values of column 'pain' have a label" in caplog.text


def test_statas_months_and_quarters_are_dates():
    days = pd.to_datetime(["2019-10-01", "2020-01-01"])
    frame = pd.DataFrame({"m": days, "q": days, "y": ["u", "v"]})
    frame.to_stata("t.dta", write_index=False, convert_dates={"m": "tm", "q": "tq"})
    expected = ["2019-10-01T00:00:00", "2020-01-01T00:00:00"]
    assert cells(load("t.dta")) == {"m": expected, "q": expected}


@pytest.mark.parametrize("name", ["t.dta", "t.sav", "t.sas7bdat", "t.xpt", "t.por", "t.rds"])
def test_a_damaged_or_foreign_file_is_not_blamed_on_its_encoding(name):
    with pytest.raises(fedtrain.UserError, match=name) as error:
        load(saved(bytes(range(256)), name))
    assert "--encoding" not in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        "y,a,b;\nu,1,2.5;\nv,3,4.5;\n",
        "a,b,y;;;\r\n1,2.5,u;;;\r\n3,4.5,v;;;\r\n",
        "y,a,b\nu,1,2.5;\nv,3,4.5;\n",
        "y;a;b,,\nu;1;2,5,\nv;3;4,5,\n",
        "y;a;b;\nu;1;2,5;\nv;3;4,5;\n",
    ],
)
def test_a_mark_at_the_end_of_each_line_is_no_part_of_a_cell(text):
    data = load(text)
    assert cells(data) == cells(later(data, text)) == {"a": [1, 3], "b": [2.5, 4.5]}


@pytest.mark.parametrize(
    "notes", [[["Collected in 2019."]], [["variable", "meaning"], ["y", "outcome"], ["a", "age"]]]
)
@pytest.mark.parametrize("place", [0, 1])
def test_the_only_sheet_with_the_label_is_read(notes, place):
    book = openpyxl.Workbook()
    for row in (["Our study"], ["a", "b", "y"], [1, 2, "u"], [3, 4, "v"]):
        book.active.append(row)
    sheet = book.create_sheet("notes", place)
    for row in notes:
        sheet.append(row)
    book.save("t.xlsx")
    data = load("t.xlsx")
    assert cells(data) == cells(later(data, "t.xlsx")) == {"a": [1, 3], "b": [2, 4]}
    book.copy_worksheet(book["Sheet"])
    book.save("t.xlsx")
    with pytest.raises(fedtrain.UserError, match="--sheet"):
        load("t.xlsx")


@pytest.mark.parametrize(
    "text, line", [(b"a,y\n1,u\n2\0,v\n", 3), (b"a\0,y\n1,u\n", 1), (b"a,y\n1,u\n" + b"\0" * 99, 3)]
)
def test_a_nul_is_named_by_its_line(text, line):
    with pytest.raises(fedtrain.UserError, match=f"t.csv, line {line} holds a NUL"):
        load(text)


@pytest.mark.parametrize(
    "ours, theirs", [((0, 1), ("no", "yes")), ((0, 1), (1, 2)), (("N", "Y"), ("no", "yes"))]
)
def test_files_that_write_the_label_differently_are_refused_by_name(ours, theirs):
    for seed, (name, classes) in enumerate({"a": ours, "b": ours, "c": theirs}.items()):
        x = np.random.default_rng(seed).normal(size=20)
        pd.DataFrame({"x": x, "y": classes * 10}).to_csv(f"{name}.csv", index=False)
    for partition in ("files", None):
        with pytest.raises(fedtrain.UserError, match="in a.csv, but .* in c.csv.*--label_map"):
            load("*.csv", partition=partition)
    assert len(load("*.csv", accept_differences="y").schema.task.classes) > 2
    if theirs == ("no", "yes"):
        renamed = ",".join(f"{old}:{new}" for old, new in zip(theirs, ours))
        assert load("*.csv", partition="files", label_map=renamed).schema.task.classes == ours


@pytest.mark.parametrize(
    "shape, mode, ending",
    [((8, 6, 3), "RGB", "png"), ((8, 6, 1), "RGB", "bmp"), ((8, 6), "L", "png")],
)
def test_photographs_of_several_sizes_are_resized(shape, mode, ending):
    rng = np.random.default_rng(0)
    for number in range(6):
        Path(f"d/{number % 2}").mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 255, (20 + number, 30 - 3 * number, 3), np.uint8)
        Image.fromarray(pixels).convert(mode).save(f"d/{number % 2}/{number}.{ending}")
    with pytest.raises(fedtrain.UserError, match="--input_shape"):
        load("d", label=None)
    data = load("d", label=None, input_shape=shape)
    first = Image.open(f"d/0/0.{ending}").convert("RGB" if shape[-1] == 3 else "L")
    expected = np.asarray(first.resize((6, 8), Image.Resampling.BILINEAR)).reshape(shape)
    np.testing.assert_array_equal(data.x[0], expected)
    np.testing.assert_array_equal(later(data, f"d/0/0.{ending}").features[0], expected)
