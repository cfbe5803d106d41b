import csv
import datetime
import gzip
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fedtrain import UserError
from tests.data.helpers import cells, load

HEADER = ["y", "mass", "city", "seen", "member"]
CLEAN = """y,mass,city,seen,member
a,1250.5,Zürich,2024-02-13,true
b,-3.25,"Rio, RJ",2023-12-01,false
a,,Zürich,,true
b,7,,2024-01-30,
"""
EXPECTED = {
    "mass": [1250.5, -3.25, None, 7],
    "city": ["Zürich", "Rio, RJ", "Zürich", ""],
    "seen": ["2024-02-13T00:00:00", "2023-12-01T00:00:00", "", "2024-01-30T00:00:00"],
    "member": ["true", "false", "true", ""],
}


def assert_clean(data):
    assert cells(data) == EXPECTED
    assert [c.kind for c in data.schema.columns] == ["number", "category", "date", "boolean"]
    assert (data.schema.task.classes, data.y.tolist()) == (("a", "b"), [0, 1, 0, 1])


SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": "Survey, wave 2\n\n" + CLEAN,
    "padded title": "Survey,,,,\n,,,,\n" + CLEAN,
    "blank rows": CLEAN.replace("true\n", "true\n\n,,,,\n  \n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",Z", ", \u00a0Z").replace("a,", " a ,").replace("mass", " mass "),
    "missing": CLEAN.replace("a,,Zürich,,", "a,#N/A,Zürich,NULL,").replace("7,,", "7,?,"),
    "thousands": CLEAN.replace("1250.5", '"$1,250.50"').replace("-3.25", "\u22123.25"),
    "units": CLEAN.replace("1250.5", "1250.5 kg")
    .replace("-3.25", "-3.25 kg")
    .replace(",7,", ",\uff17 kg,"),
    "trailing minus": CLEAN.replace("-3.25", "3.25-"),
    "capitals": "Y" + CLEAN[1:],
    "american": CLEAN.replace("2024-02-13", "2/13/2024").replace("2023-12-01", "12/1/2023"),
    "words": CLEAN.replace("2024-02-13", "13 Feb 2024")
    .replace("true", "YES")
    .replace("false", "No"),
    "german": "sep=;\ny;mass;city;seen;member\na;1.250,5;Zürich;13.02.2024;TRUE\n"
    "b;-3,25;Rio, RJ;01.12.2023;FALSE\na;;Zürich;;TRUE\nb;7;;30.01.2024;\n",
    "tabs": "".join("\t".join(row) + "\n" for row in csv.reader(CLEAN.splitlines())),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(name):
    assert_clean(load(SAVED[name].encode()))


def typed():
    Path("clean.csv").write_text(CLEAN)
    return pd.read_csv("clean.csv", parse_dates=["seen"])


def write_sheet(path, *titles):
    book = openpyxl.Workbook()
    for sheet in map(book.create_sheet, titles):
        for row in (["Survey"], [], HEADER, *typed().astype(object).to_numpy().tolist()):
            sheet.append([None if pd.isna(cell) else cell for cell in row])
    book.save(path)


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("inside.csv", CLEAN)


WRITERS = {
    "t.csv.gz": lambda path: Path(path).write_bytes(gzip.compress(CLEAN.encode())),
    "t.zip": write_zip,
    "t.parquet": lambda path: typed().set_index("y").to_parquet(path),
    "t.xlsx": lambda path: write_sheet(path, "data"),
    "t.jsonl": lambda path: typed().to_json(path, orient="records", lines=True, date_format="iso"),
    "t.json": lambda path: typed().to_json(path, orient="records", date_format="iso"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats(name):
    WRITERS[name](name)
    assert_clean(load(name))


def test_data_frames_headerless_files_and_several_files(tmp_path):
    assert_clean(load(typed()))
    assert_clean(load(CLEAN.partition("\n")[2], column_names=HEADER))
    assert_clean(load(CLEAN.encode("cp1252"), encoding="cp1252"))
    (tmp_path / "parts").mkdir()
    typed()[:2].to_csv("parts/1.csv", index=False)
    typed()[2:].iloc[:, ::-1].to_parquet("parts/2.parquet")
    assert_clean(load("parts"))
    assert_clean(load("parts/*.*"))
    typed().drop(columns="city").to_csv("parts/3.csv", index=False)
    with pytest.raises(UserError, match="3.csv and .*1.csv differ in 'column city'"):
        load("parts")


def test_a_workbook_with_two_sheets_needs_a_choice():
    write_sheet("t.xlsx", "one", "two")
    with pytest.raises(UserError, match="'one', 'two'; choose one with --sheet"):
        load("t.xlsx")
    assert_clean(load("t.xlsx", sheet="two"))


@pytest.mark.parametrize(
    "content, message",
    [
        ("y,a,b\nu,1,2\n\nv,3\nu,4,5\nv,6,7\n", "t.csv, line 4 has 2 cells where the table has 3"),
        ("y,a,b\nu,1,2\nv,3,4\nu,4,5\nv,6,7,8\n", "t.csv, line 5 has 4 cells"),
        ('y,a\nu,"x\nv,z\nu,w\n', "t.csv.*quotes"),
        ("y;a\nu;1,234\nv;5,678\n", "line 2: '1,234' in column 'a' .* set --decimal"),
        ("y;a\nu;1,5\nv;2.5\n", "line 2: '1,5' .* another decimal mark"),
        ("y,a\nu,01/02/2024\nv,03/04/2024\n", "line 2: '01/02/2024' .* set --date_order"),
        ("y,a\nu,1\nv,inf\n", "line 3: column 'a' holds an infinite"),
        ("y,a\n", "no rows"),
        (CLEAN + "Total,1254.25,,,\n", "line 6 looks like a row of totals"),
        ("y,a,b\n,mm,kg\n" + "u,1,2\nv,3,4\n" * 2, "line 2 looks like units"),
        ("\n\n", "is empty"),
        ("u,1\nv,2\n", "no column 'y'.*set --column_names"),
        (CLEAN.encode("cp1252"), "t.csv is not utf-8 text.*--encoding"),
        (CLEAN.encode("utf-16-le"), "--encoding=utf-16"),
    ],
)
def test_ambiguous_or_broken_files_are_explained(content, message):
    with pytest.raises(UserError, match=message):
        load(content)


def test_options_and_neighbours_settle_ambiguity():
    assert cells(load("y;a\nu;1,234\nv;5\n", decimal="point")) == {"a": [1234, 5]}
    assert cells(load("y;a\nu;1,250\nv;5\n", decimal="comma")) == {"a": [1.25, 5]}
    assert cells(load("y;a;b\nu;3.750;0,5\nv;4.100;2\n"))["a"] == [3750, 4100]
    assert cells(load("y,a\nu,01/02/2024\nv,\n", date_order="dmy"))["a"][0].startswith("2024-02-01")


def test_bare_quotes_in_tab_separated_text_lose_no_row():
    for lines in (['"Hi" she said', 'say "no', "fine"], ['"Open', "between", 'closed"']):
        content = "".join(f"{'uv'[i % 2]}\t{line}\n" for i, line in enumerate(lines))
        assert cells(load(content, column_names="y,t", text_columns="t")) == {"t": lines}


@pytest.mark.parametrize("seed", range(25))
def test_any_table_written_by_the_csv_module_reads_back(seed):
    rng = np.random.default_rng(seed)
    letters = list("ab ,;\"'|#é\u00a0\n\\")
    words = ["x" + "".join(rng.choice(letters, rng.integers(0, 8))) + "x" for _ in range(30)]
    numbers = (rng.normal(size=30) * 10.0 ** rng.integers(-8, 9, 30)).astype(np.float32).tolist()
    with open("t.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=",;\t|"[seed % 4], quoting=[0, 1, 2][seed % 3])
        writer.writerows([["w", "y", "n"], *zip(words, "uv" * 15, numbers)])
    words = [word.replace("\u00a0", " ") for word in words]
    assert cells(load("t.csv", categorical_columns="w")) == {"w": words, "n": numbers}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*WRITERS, "t.csv", "t.npz"])
def test_damaged_files_never_crash(name):
    writers = {
        "t.csv": lambda p: Path(p).write_text(CLEAN),
        "t.npz": lambda p: np.savez(p, x=np.eye(4), y=[0, 1] * 2),
    }
    {**WRITERS, **writers}[name](name)
    whole, rng, refused = Path(name).read_bytes(), np.random.default_rng(0), 0
    for attempt in range(25):
        damaged = bytearray(whole[: rng.integers(1, len(whole))] if attempt % 2 else whole)
        damaged[rng.integers(len(damaged))] = rng.integers(256)
        Path(name).write_bytes(damaged)
        try:
            load(name)
        except UserError:
            refused += 1
    assert refused


def test_a_row_of_dashes_is_warned_of(caplog):
    assert len(load(CLEAN + "a,-,,-,\n").y) == 5
    assert "1 row(s) have no value for any feature; the first: t.csv, line 6" in caplog.text


def test_warnings(caplog):
    rows = [f"{i},{'uv'[i % 2]},{i / 3:.2f},1" for i in range(40)]
    rows[7], rows[9] = "7,v,unknown,1", "9,,3,1"
    data = load("\n".join(["id,y,x,x", *rows]))
    assert "Column 'id' is an identifier" in caplog.text
    assert "line 9: 'unknown' in column 'x' is no number" in caplog.text
    assert "1 row(s) have no label and are left out; the first: t.csv, line 11" in caplog.text
    assert "the repeat is 'x.1'" in caplog.text
    assert [(c.key, c.kind) for c in data.schema.columns] == [
        ("x", "number"),
        ("x_1", "number"),
    ]
    assert len(data.train) == 39
    load("y,a\nu,Male\nv,male\n")
    assert "Column 'a' has 'Male', 'male', which count as different" in caplog.text


@pytest.mark.parametrize(
    "labels, classes",
    [
        (["10", "9", "10", "9"], (9, 10)),
        (["1.0", "0.0", "1.0", "0.0"], (0.0, 1.0)),
        (["02", "1", "02", "1"], ("1", "02")),
        (["02", "1", "2", "1"], ("02", "1", "2")),
        (["TRUE", "FALSE", "TRUE", "FALSE"], ("FALSE", "TRUE")),
        (["none", "mild", "none", "mild"], ("mild", "none")),
        (["1", "2", "3", "4"], ()),
        (["0.5", "1.5", "0.5", "1.5"], ()),
    ],
)
def test_the_task_and_the_classes(labels, classes):
    data = load("y,a\n" + "".join(f"{label},1\n" for label in labels))
    assert repr(data.schema.task.classes) == repr(classes)


def test_unseen_test_labels(caplog):
    train = pd.DataFrame({"a": range(4), "y": ["<=5", ">5"] * 2})
    load(train, test_data=train.assign(y=["<=5", ">5", "<=5", "new"]))
    assert "1 of the 4 labels in the test set were never seen in training: 'new'" in caplog.text
    dotted = train.assign(y=train.y + ".")
    with pytest.raises(UserError, match="--label_map"):
        load(train, test_data=dotted)
    data = load(train, test_data=dotted, label_map="<=5.:<=5,>5.:>5")
    assert list(data.test_examples.labels) == list(train.y)


@pytest.mark.parametrize("align", [False, True])
def test_structured_arrays(align):
    dtype = np.dtype([("y", "u1"), ("v", ">f8", (2,)), ("raw", "V2"), ("name", "S3")], align=align)
    records = np.array([(0, (1, 2), b"\x05\x01", b"ab"), (1, (3, 4), b"\x10\x00", b"c")] * 2, dtype)
    np.save("t.npy", records)
    expected = {"v_0": [1, 3], "v_1": [2, 4], "raw": ["0501", "1000"], "name": ["ab", "c"]}
    for source in (records, "t.npy"):
        assert cells(load(source)) == {name: values * 2 for name, values in expected.items()}


def test_encoding_by_hand():
    frame = pd.DataFrame(
        {
            "n": [1, 3, None, 2],
            "c": ["b", "a", None, "b"],
            "d": [datetime.date(2024, 2, 28), datetime.date(2024, 3, 1)] * 2,
            "y": [0, 1, 0, 1],
        }
    )
    from fedtrain.data.tables.encoding import expand

    data, s = load(frame), 1.5**0.5
    expected = [[-s, 0, 0, 1, -1], [s, 0, 1, 0, 1], [0, 1, 0, 0, -1], [0, 0, 0, 1, 1]]
    np.testing.assert_allclose(expand(data.schema, data.x), expected, atol=1e-6)


def test_statistics_come_from_the_training_split_and_many_categories_stay_cheap():
    frame = pd.DataFrame(
        {"n": np.arange(5000.0) ** 2, "c": [f"c{i}" for i in range(5000)], "y": [0, 1] * 2500}
    )
    data = load(frame, test_fraction=0.5, categorical_columns="c")
    assert data.schema.columns[0].mean == pytest.approx(frame.n[data.train].mean())
    assert (data.x.shape, data.schema.input_shape) == ((5000, 2), (1025,))
