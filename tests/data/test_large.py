"""Data that stays on disk, and goes a slice at a time, gives what data in memory gives."""

import dataclasses
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.data import readers, spill
from fedtrain.data.readers import parquet, similar_files, wide_files
from fedtrain.data.reading import Reading
from fedtrain.main import main
from fedtrain.runs import spreadsheet
from tests import pinned
from tests.helpers import is_mapped
from tests.training import prepare

OPTIONS = {"data": "table.csv", "label": "price", "client_column": "site"}


@pytest.fixture
def shrink(monkeypatch):
    def everything_is_large():
        monkeypatch.setattr(spill, "MOST_BYTES_IN_MEMORY", 100)
        monkeypatch.setattr(spill, "ROWS_PER_SLICE", 37)

    return everything_is_large


def messy():
    """Some cells show a column's spelling only late in the file."""
    table = pinned.table()
    table = table.round(dict.fromkeys(table.select_dtypes(float), 2))
    table = table.astype(str).assign(serial=[f"u{n}" for n in range(200)])
    table["weight"] = [f"{n},500" for n in range(1, 200)] + ["2,5"]
    table.loc[[3, 150], "price"], table.loc[170, "size"], table.loc[90] = "", "-999", ""
    table["count"] = np.where(table.index == 90, "", np.where(table.index == 160, "few", "7.0"))
    lines = table.to_csv(index=False, sep=";").splitlines()
    return "\n".join(["Prices", "", *lines[:120], "", *lines[120:]]) + "\n"


@pytest.mark.parametrize("label", ["price", "colour"])
def test_a_table_on_disk_is_the_table_in_memory(shrink, caplog, label):
    Path("table.csv").write_text(messy())
    options = {**OPTIONS, "label": label, "missing_values": "-999", "ignore_columns": "serial"}
    small, _ = prepare(fedtrain.Config.from_options(**options))
    expected, told = small.x, caplog.messages
    caplog.clear()
    shrink()
    large, _ = prepare(fedtrain.Config.from_options(**options))
    assert caplog.messages == told and len(told) > 1
    assert large.schema == small.schema
    assert large.examples.fingerprint() == small.examples.fingerprint()
    np.testing.assert_array_equal(large.x, expected)
    for name in ("y", "train", "validation", "test"):
        np.testing.assert_array_equal(getattr(large, name), getattr(small, name))
    np.testing.assert_equal(dataclasses.astuple(large.clients), dataclasses.astuple(small.clients))
    columns = large.examples.features
    kept = (large.x, large.y, large.train, columns["size"].to_numpy(), columns.note.array.codes)
    assert all(map(is_mapped, kept)) and not is_mapped(small.x)
    assert not list(spill.cache_folder().iterdir())


@pytest.mark.parametrize(
    "line, message",
    [
        ("1,2", "line 152 has 2 cells"),
        ("a,b,y", "line 152 repeats the header"),
        ('1,"2,0', "quote"),
        ("1,1e99,0", "line 152: column 'b' holds an infinite"),
    ],
)
def test_a_bad_line_far_down_is_named(shrink, line, message):
    rows = [f"{n},{n % 7},{n % 2}" for n in range(150)]
    Path("table.csv").write_text("\n".join(["a,b,y", *rows, line, *rows]))
    shrink()
    with pytest.raises(fedtrain.UserError, match=message):
        prepare(fedtrain.Config.from_options(data="table.csv", label="y"))


def typed_table():
    rng, rows = np.random.default_rng(0), 200
    some = rng.random(rows) < 0.9
    return pd.DataFrame(
        {
            "size": rng.normal(size=rows).astype(np.float32),
            "count": pd.Series(rng.integers(0, 9, rows), dtype="Int64").where(some),
            "floors": rng.integers(0, 9, rows),
            "colour": pd.Series(rng.choice(["red", "blue"], rows)).where(some),
            "ward": pd.Categorical(rng.choice(["1", "2", "3"], rows)),
            "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 99, rows), "D"),
            "born": pd.Series(pd.date_range("1950-01-01", periods=rows).date).where(some, None),
            "smokes": pd.Series(rng.random(rows) < 0.5, dtype=object).where(some, None),
            "site": rng.choice(["north", "south"], rows),
            "price": rng.normal(size=rows),
        }
    )


@pytest.mark.parametrize("layout", ["plain", "index", "shuffled index", "folder", "wide"])
def test_parquet_on_disk_is_parquet_in_memory(shrink, monkeypatch, layout):
    table = typed_table()
    table = {"index": table.set_index("site"), "shuffled index": table[::-1][1::2]}.get(
        layout, table
    )
    Path("parts").mkdir()
    for number, part in enumerate([table[:90], table[90:]] if layout == "folder" else [table]):
        part.to_parquet(f"parts/{number}.parquet", row_group_size=50)
    config = fedtrain.Config.from_options(**{**OPTIONS, "data": "parts"})
    small, _ = prepare(config)
    expected = small.x
    if layout == "wide":
        monkeypatch.setattr(parquet, "_MOST_COLUMNS_AT_ONCE", 3)
    else:
        shrink()
    large, _ = prepare(config)
    assert large.schema == small.schema and len(small.schema.columns) == 8
    assert large.examples.fingerprint() == small.examples.fingerprint()
    np.testing.assert_array_equal(large.x, expected)
    cells = readers.read("parts", config.select(Reading)).frame
    assert all(is_mapped(cells[name].to_numpy()) for name in ("size", "floors", "price")) == (
        layout != "wide"
    )


def outcome_of_reading(**options):
    config = fedtrain.Config.from_options(data="parts", label="y", **options)
    try:
        table = readers.read("parts", config.select(Reading))
    except fedtrain.UserError as error:
        return str(error)
    places = [table.locate(row) for row in (0, 17, len(table) - 1)]
    return (
        table.frame.to_csv(),
        None if table.files is None else list(table.files),
        table.spans,
        places,
    )


@pytest.mark.parametrize(
    "odd, is_read_together",
    [
        ("a;b;y\n1;2;0", True),
        ('\ufeffa;b;y\r\n\r\n"1;\r\n";;0\r\n;;\r\n', True),
        ("a;b;y\n", True),
        ("Ward 7\na;b;y\n1;2;0\n3;4;1", False),
        ("b;a;y\n1;2;0", False),
        ("a,b,y\n1,2,0", False),
        ("a;b;y\n1;2", False),
        ("a;b;y\n1;2;0;5", False),
        ('a;b;y\n1;"2;0', False),
        ("a;b;y\n1;2;0\na;b;y", False),
        ("1;2;0", False),
        ("", False),
    ],
)
def test_many_small_files_are_read_as_each_would_be_alone(monkeypatch, odd, is_read_together):
    Path("parts").mkdir()
    for number in range(12):
        rows = "".join(f'{number};"{row},5";{row % 2}\n' for row in range(3))
        text = odd if number == 5 else f"a;b;y\n{rows}"
        Path(f"parts/{number:02}.csv").write_bytes(text.encode())
    real, results = similar_files.read_like, []
    monkeypatch.setattr(
        similar_files, "read_like", lambda *given: results.append(real(*given)) or results[-1]
    )
    together = outcome_of_reading()
    assert bool(results[0]) == is_read_together
    monkeypatch.setattr(similar_files, "_FEWEST_FILES", 100)
    assert together == outcome_of_reading()


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        'Title\n\na,b,c,y\n1,"2,\n5",,0\n\n"x ""z""",3,4,1\n,,,\n' + "1,2,3,1\n" * 20,
        "a\tb\tc\ty\n" + '5" nail\t2\t3\t1\n' * 20,
        "a\tb\tc\ty\n" + '"open\t2\t3\t1\n' * 20,
        "a;b;c;y\n" + "1,5;2;3;1\n" * 20,
        "a b  c y\n" + "1 2   3 1\n" * 20,
        "a,b,c,y\n" + "1,2,3,1\n" * 60 + "1,2\n",
        "a,b,c,y\n" + "1,2,3,1\n" * 60 + "1,2,3,4,5\n",
        "a,b,c,y\n" + "1,2,3,1\n" * 60 + '1,"2,3,4\n1,2,3,1\n',
    ],
)
def test_a_wide_file_is_read_as_a_narrow_one_is(shrink, monkeypatch, text, is_large):
    Path("parts").mkdir()
    Path("parts/table.csv").write_text(text)
    narrow = outcome_of_reading()
    monkeypatch.setattr(wide_files, "FEWEST_COLUMNS", 2)
    if is_large:
        shrink()
    wide = outcome_of_reading()
    if isinstance(narrow, str):  # The advice may differ, but not the place and the cause.
        narrow, wide = narrow.split(";")[0], wide.split(";")[0]
    assert wide == narrow


def test_training_and_predicting_in_slices(train, shrink):
    pinned.table().to_csv("table.csv", index=False)
    run = train(rounds=2, **OPTIONS)
    whole = fedtrain.load_model(run.run_dir).predict("table.csv", keep_columns="day")
    shrink()
    assert train(rounds=2, **OPTIONS).test == run.test
    flags = [f"--run_dir={run.run_dir}", "--data=table.csv", "--keep_columns=day"]
    assert main(["predict", *flags, "--output=out.csv"]) == 0
    written = pd.read_csv("out.csv")
    assert written.day.tolist() == whole.day.tolist()
    np.testing.assert_allclose(written.prediction, whole.prediction, rtol=1e-6)


def test_a_table_in_parts_is_written_as_pandas_would_read_it_back():
    frame = pd.DataFrame(
        {
            "number": [1.0, np.nan, 1e-30, -2.5],
            "whole": [3.0, 4.0, 1e22, 0.0],
            'a "text", too': ["a,b", 'say "hi"', "two\nlines", None],
            "truth": [True, False, True, True],
            "count": [1, 2, 3, 2**60],
        }
    )
    text = "".join(spreadsheet.csv_pieces([frame[:3], frame[3:]]))
    expected = pd.read_csv(io.StringIO(frame.to_csv(index=False)))
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(text)), expected, check_exact=True)
    pieces = spreadsheet.csv_pieces([pd.DataFrame({"one": [np.nan, 3.0]})])
    assert "".join(pieces) == 'one\n""\n3.0\n'


def test_the_export_of_a_table_of_many_alternating_columns(train):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(60, 24))).add_prefix("x")
    frame[frame.columns[::2]] = rng.choice(["a", "b", "c"], (60, 12))
    run = train(
        data=frame.assign(y=frame.x1), label="y", rounds=2, validation_fraction=0, test_fraction=0
    )
    parts = [
        pd.get_dummies(column)
        if column.dtype.kind != "f"
        else (column - column.mean()) / column.std(ddof=0)
        for _, column in frame.items()
    ]
    model, by_hand = fedtrain.load_model(run.run_dir), np.column_stack(parts).astype(float)
    np.testing.assert_allclose(model.encode(frame), by_hand, atol=1e-5)
    kernel, bias = model.keras_model.get_weights()
    expected = (by_hand @ kernel + bias)[:, 0] * frame.x1.std(ddof=0) + frame.x1.mean()
    np.testing.assert_allclose(model.predict(frame).prediction, expected, atol=1e-5)
