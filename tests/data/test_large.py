"""Data that stays on disk, and goes a slice at a time, gives what data in memory gives."""

import dataclasses
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.data import spill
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
