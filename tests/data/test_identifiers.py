"""Columns that name a patient or a row, and rows that are there twice."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedtrain
from fedtrain.main import main
from tests.data.helpers import load


def visits(rows=120, seed=0, **columns):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.normal(size=rows).round(3), "y": rng.choice(["u", "v"], rows)})
    return frame.assign(**columns)


def features(data):
    return [column.name for column in data.schema.columns]


@pytest.mark.parametrize("written", ["{}", "P{:03}"])
@pytest.mark.parametrize(
    "name", ["patient_id", "PatientID", "MRN", "Pat. No.", "hadm_id", "subject"]
)
def test_a_patient_with_several_rows_is_refused_until_the_column_has_a_role(name, written):
    frame = visits(**{name: [written.format(7 * (n // 4)) for n in range(120)]})
    with pytest.raises(fedtrain.UserError, match="--subject_column.*--ignore_columns.*--categ"):
        load(frame)
    for role in ("subject_column", "ignore_columns", "client_column"):
        assert features(load(frame, **{role: name})) == ["x"]
    assert features(load(frame, categorical_columns=name)) == ["x", name]


def test_so_is_one_in_a_manifest_or_in_a_file_for_each_year():
    for number in range(40):
        np.save(f"{number}.npy", np.full(3, float(number)))
    scans = visits(40, file=[f"{n}.npy" for n in range(40)], patient_id=np.arange(40) // 2)
    with pytest.raises(fedtrain.UserError, match="'patient_id' looks like an identifier"):
        load(scans)
    for year in (2019, 2020):
        visits(30, year, patient_id=range(30)).to_csv(f"{year}.csv", index=False)
    with pytest.raises(fedtrain.UserError, match="'patient_id' looks like an identifier"):
        load("20*.csv")
    assert load("20*.csv", partition="files").schema.identifiers == ("patient_id",)


@pytest.mark.parametrize(
    "name, values",
    [
        ("n", np.arange(120) + 1000),
        ("record_number", np.arange(120) ** 2),
        ("tag", [f"k{n:x}z" for n in range(120)]),
    ],
)
def test_a_record_number_is_left_out_and_named_unless_it_is_declared(name, values, caplog):
    data = load(visits(**{name: values}))
    assert features(data) == ["x"] and f"{name!r} is an identifier, and is left out" in caplog.text
    declared = "categorical_columns" if name == "tag" else "numeric_columns"
    assert features(load(visits(**{name: values}), **{declared: name})) == ["x", name]


def test_measurements_and_codes_are_no_identifiers():
    rng = np.random.default_rng(0)
    frame = visits(
        salary=rng.permutation(10**5)[:120], age=rng.integers(20, 90, 120), ward_id=[1, 2, 3] * 40,
        patient=[0, 1] * 60, id=rng.random(120), lipid=rng.integers(0, 50, 120),
        visit_number=np.arange(120) % 15,
    )  # fmt: skip
    assert features(load(frame)) == [name for name in frame if name != "y"]


@pytest.mark.parametrize("copy", ["a (1).csv", "b.csv.gz", "b.parquet", "sorted.csv", "longer.csv"])
def test_the_same_table_twice_is_refused(copy):
    Path("d").mkdir()
    frame = visits(40)
    frame.to_csv("d/a.csv", index=False)
    visits(40, 1).to_csv("d/other.csv", index=False)
    load("d")
    if copy.endswith(".parquet"):
        frame.to_parquet(f"d/{copy}")
    elif copy.endswith(".gz"):
        Path("d", copy).write_bytes(gzip.compress(Path("d/a.csv").read_bytes()))
    else:
        more = [visits(30, 2)] * (copy == "longer.csv")
        pd.concat([frame.sort_values("x"), *more]).to_csv(f"d/{copy}", index=False)
    with pytest.raises(fedtrain.UserError, match="have 40 rows in common"):
        load("d")


def test_files_of_few_different_rows_are_no_copies():
    for seed in range(3):
        visits(30, seed).round().to_csv(f"{seed}.csv", index=False)
    assert len(load("*.csv").train) == 90


def test_a_folder_of_images_that_was_copied_into_itself_is_refused():
    rng = np.random.default_rng(0)
    for number in range(10):
        Path(f"d/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 255, (8, 8), np.uint8)).save(f"d/{number % 2}/{number}.png")
    shutil.copytree("d/0", "copy")
    shutil.move("copy", "d/0/copy")
    with pytest.raises(fedtrain.UserError, match="5 example.s. are copies"):
        load("d", label=None)


@pytest.mark.slow
def test_the_first_lines_say_what_was_understood_and_a_repeated_test_is_called_so(capsys):
    frame = visits(record=range(120), ward=["heart", "lung"] * 60, site=[*"aab"] * 40)
    frame["crp"] = ["<2.5", "3.5", "7", ">22"] * 30
    frame.to_csv("all.csv", index=False)
    pd.concat([frame[:40], frame[:10].assign(x=9.0)]).to_csv("test.csv", index=False)
    flags = "--data=all.csv --test_data=test.csv --label=y --client_column=site --engine=compiled"
    assert main([*flags.split(), "--rounds=1", "--run_dir=run"]) == 0
    out, err = capsys.readouterr()
    assert "'heart', 'lung'" in err and "Left out as identifiers: 'record'." in err
    assert "60 at a limit: <2.5 >22" in err
    assert main(["compare", "run"]) == 0
    assert "on_training_rows" in capsys.readouterr().out
    for shown in (out, Path("run/report.html").read_text()):
        assert "Metrics on training rows" in shown and "Accuracy on training rows" in shown
        assert "Test metrics" not in shown and "Test accuracy" not in shown
    assert len(fedtrain.load_model("run").predict(frame.drop(columns="record"))) == 120
