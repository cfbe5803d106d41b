"""Every file that --data matches is read or named, and ordinary files are not refused."""

import gzip
import logging
import resource
import struct
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.datasets import dump_svmlight_file

from fedtrain import UserError
from fedtrain.data import limits
from fedtrain.data.readers import files
from tests.data.helpers import cells, kinds, later, load, saved


def table(name, *numbers):
    return saved("a,y\n" + "".join(f"{n},{'uv'[n % 2]}\n" for n in numbers), name)


def test_each_file_in_a_folder_is_read_or_named(caplog):
    caplog.set_level(logging.INFO)
    for number, name in enumerate(["a.csv", "_b.csv", "later/c.csv", "README.md", ".old/d.csv"]):
        table(f"d/{name}", 2 * number, 2 * number + 1)
    assert cells(load("d")) == {"a": [0, 1]}
    warning, notice = (r for r in caplog.records if "not read" in r.message)
    assert warning.levelname == "WARNING" and "'_b.csv', 'later/c.csv'" in warning.message
    assert "'.old', 'README.md'" in notice.message
    assert sorted(cells(load("d/**/*.csv"))["a"]) == [*range(6)]
    load("d/*[vr]")
    assert "also matches folders, which are not read: 'd/later'" in caplog.text


def test_files_beside_train_and_test_are_named(caplog):
    for name in ("train/a.csv", "test/a.csv", "valid/a.csv", "more.csv"):
        table(f"d/{name}", 0, 1)
    load("d")
    assert "'more.csv', 'valid/a.csv'" in caplog.text


@pytest.mark.parametrize("data", ["d/*.csv", "d"])
def test_the_test_file_is_left_out_of_training(data, caplog):
    table("d/a.csv", 0, 1)
    table("d/test.csv", 2, 3)
    read = load(data, test_data=Path("d/test.csv").absolute())
    assert (cells(read), cells(read.test_examples)) == ({"a": [0, 1]}, {"a": [2, 3]})
    assert "also matches 'd/test.csv' of --test_data, which is left out" in caplog.text
    load("d/a.csv", test_data="d/*.csv")
    assert "both hold 'd/a.csv', so the test is not a fair one" in caplog.text


@pytest.mark.parametrize("data", ["d", "d/**/*.parquet"])
def test_partitioned_parquet_keeps_its_columns(data):
    frame = pd.DataFrame(
        {"a": range(4), "site": ["north", "s/e"] * 2, "year": [1, 1, 2, 2], "y": list("uvvu")}
    )
    frame.to_parquet("d", partition_cols=["site", "year"])
    Path("d/_SUCCESS").touch()
    read = pd.DataFrame(cells(load(data))).sort_values("a", ignore_index=True)
    assert read.to_dict("list") == frame.drop(columns="y").to_dict("list")
    assert load(data, client_column="site").clients.names.tolist() == ["north", "s/e"]


@pytest.mark.parametrize(
    "content, options",
    [
        ("Länge, cm;Preis, EUR\n1,5;2,25\n2,5;3,5\n", {"label": "Preis, EUR"}),
        ("Länge, cm\tPreis, EUR\n1,5\t2,25\n2,5\t3,5\n", {"label": "Preis, EUR"}),
        ("1,5;2,25\n2,5;3,5\n", {"column_names": "a,y"}),
        ("  a     y\n  1.5   2.25\n\n2.5 \t3.5  \n", {}),
        ('"a b"  y\n1,5  2,25\n2,5  3,5\n', {}),
        (" 1.5   2.25\n 2.5   3.5\n", {"column_names": "a,y"}),
        ("a:y\n1.5:2.25\n2.5:3.5\n", {"separator": ":"}),
        ("a\ty\n1.5\t2.25\n2.5\t3.5\n", {"separator": "\\t"}),
    ],
)
def test_separators(content, options):
    data = load(content, **options)
    assert (*cells(data).values(), data.examples.labels.ravel().tolist()) == (
        [1.5, 2.5],
        [2.25, 3.5],
    )
    assert [*cells(later(data, content)).values()] == [[1.5, 2.5]]


def test_spaces_and_tabs_and_quotes_as_in_the_uci_files(caplog):
    caplog.set_level(logging.INFO)
    data = load('18.0   8   ?\t"ford torino"\n15.5   6   3.5\t"buick"\n', column_names="y,a,b,name")
    assert cells(data) == {"a": [8, 6], "b": [None, 3.5], "name": ["ford torino", "buick"]}
    assert "apart by 'spaces'; see --separator" in caplog.text
    with pytest.raises(UserError, match="line 4 has 1 cells"):
        load("a  y\n1  u\n\n2\n3  v\n")


def test_a_file_that_will_not_split_names_the_flag():
    with pytest.raises(UserError, match="no column 'y'.*set --separator"):
        load("a:y\n1:u\n2:v\n")
    assert cells(load("u,a;b,1\nv,c;d,2\n", column_names="y,tags,n"))["tags"] == ["a;b", "c;d"]


ARFF = """% A comment.
@RELATION 'some data'

@attribute "size, cm" real
@attribute city {Zürich, 'Rio, RJ'}
@attribute code {1,2}
@attribute note string
@attribute seen date "yyyy-MM-dd'T'HH:mm:ss"
@attribute y {0,1}
@data
1.5,Zürich,1,plain,2024-02-13T00:00:00,0
% Another.
?, 'Rio, RJ', 2, 'it\\'s', ?, 1
"""


def test_arff():
    data = load(saved(ARFF, "d/t.arff") and "d")
    assert cells(data) == {
        "size, cm": [1.5, None], "city": ["Zürich", "Rio, RJ"], "code": ["1", "2"],
        "note": ["plain", "it's"], "seen": ["2024-02-13T00:00:00", ""],
    }  # fmt: skip
    assert kinds(data) == ["number", "category", "category", "category", "date"]
    with pytest.raises(UserError, match="t.csv, line 14 has 2 cells for 6 attributes"):
        load(ARFF + "1,2\n")


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_is_known_by_its_content(zero_based):
    x = np.array([[1.5, 0, 3], [0, 2, 0], [0, 0, 0], [4, 0, 1]])
    dump_svmlight_file(x, [1, -1, 1, -1], "a1a", zero_based=zero_based, comment="drawn")
    Path("a1a.gz").write_bytes(gzip.compress(Path("a1a").read_bytes()))
    data = load("a1a.gz", label=None)
    assert (data.examples.features.to_numpy() == x).all()
    assert (data.schema.task.classes, data.y.tolist()) == ((-1, 1), [1, 0, 1, 0])
    # A later file may lack the first and the last feature, and the label.
    dump_svmlight_file(x[1:2], [1], "a1a.t", zero_based=zero_based)
    for source in ("a1a.t", f"{2 - zero_based}:2 9:1\n"):
        assert later(data, source).features.to_numpy().tolist() == [[0, 2, 0]]


@pytest.mark.parametrize("name, line", [("t.csv", "u,1"), ("t.jsonl", '{"y": "u"}')])
def test_a_line_past_the_limit_is_refused_by_its_number(name, line, monkeypatch):
    monkeypatch.setattr(files, "_PIECE", 64)
    monkeypatch.setattr(limits, "LINE_CHARACTERS", limits.Limit(100, "characters", "check it"))
    content = f"{line}\n" * 30 + "\n" + line.replace("u", "u" * 101) + f"\n{line}\n"
    with pytest.raises(UserError, match=f"{name}, line 32 has more than 100 characters"):
        load(saved(content, name))


def test_a_full_temporary_folder_is_named():
    name = table("t.csv", *range(20_000))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))
    try:
        with pytest.raises(UserError) as refusal:
            load(name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert f"temporary folder {tempfile.gettempdir()}: File too large" in str(refusal.value)


def pictures(save, ending="png"):
    """Loads two classes, each of the one picture that `save` writes."""
    for name in "uv":
        Path(f"d/{name}").mkdir(parents=True, exist_ok=True)
        save(f"d/{name}/0.{ending}")
    return load("d").x[0]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_ink_on_a_transparent_picture_lies_on_white(mode):
    ink = Image.new("RGBA", (2, 2))
    ink.putpixel((0, 0), (0, 0, 0, 255))
    assert pictures(ink.convert(mode).save)[..., 0].tolist() == [[0, 255], [255, 255]]


@pytest.mark.parametrize("most", [65535, 4000])
def test_a_deep_pgm_is_scaled_by_its_own_maximum(most):
    content = f"P5 2 2 {most}\n".encode() + struct.pack(">4H", 0, most // 5, most, 0)
    pixels = pictures(lambda path: Path(path).write_bytes(content), "pgm")
    np.testing.assert_allclose(pixels.ravel(), [0, 0.2, 1, 0], atol=1e-4)


def test_further_pages_are_refused():
    pages = [Image.new("L", (2, 2), shade) for shade in (10, 20)]
    with pytest.raises(UserError, match="several pages or frames.*'u/0.tif', 'v/0.tif'"):
        pictures(lambda path: pages[0].save(path, save_all=True, append_images=pages[1:]), "tif")


def test_class_folders_named_by_numbers_are_classes_and_hidden_copies_stay_out():
    for number in range(102):
        Path(f"d/{number}/.checkpoints").mkdir(parents=True)
        np.save(f"d/{number}/a.npy", [number, 0.0])
    np.save("d/0/.checkpoints/a.npy", [0, 0.0])
    data = load("d")
    assert data.schema.task.classes == tuple(range(102))
    assert data.y.tolist() == data.x[:, 0].tolist() and len(data.y) == 102
