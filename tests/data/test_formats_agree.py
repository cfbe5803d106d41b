"""A drawn table is the same in every format, and a row is the same however it is given."""

import csv
import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import pytest

import fedtrain
from fedtrain.bridge import tf
from fedtrain.data import limits
from fedtrain.serving import exported
from tests.data.helpers import kinds, load
from tests.helpers import slow

ROWS = 40
NAMES = [
    "class", "self", "Age", "age", "Länge, cm", "a;b", 'say "x"', "2020", "年龄", "a\nb",
    "x.1", "%", "lambda", "mean value", "_", "tab\there",
]  # fmt: skip
WORDS = ["Zürich", "São Paulo", "Rio, RJ", 'the "Hub"', "a;b", "n", "f", "Average", "서울", "x\ny"]
KINDS = {
    "amount": "number", "thousands": "number", "share": "number", "epoch": "number",
    "length": "number", "empty": "number", "flag": "boolean", "day": "date", "moment": "date",
    "place": "category", "code": "hashed", "note": "text", "chinese": "text",
}  # fmt: skip


def drawn(rng):
    """By name, each column's sort and its true values. None is a gap."""

    def values(sort):
        start = pd.Timestamp("2023-01-13")
        return {
            "amount": lambda: [1234.5, *rng.normal(0, 3000, ROWS - 1).round(rng.integers(1, 4))],
            "thousands": lambda: rng.integers(1000, 900_000, ROWS),
            "share": lambda: rng.integers(0, 300, ROWS) / 200,
            "epoch": lambda: 1_700_000_000 + rng.integers(0, 60, ROWS),
            "length": lambda: pd.to_timedelta(rng.integers(0, 300_000, ROWS), "s"),
            "empty": lambda: [None] * ROWS,
            "flag": lambda: rng.random(ROWS) < 0.5,
            "day": lambda: start + pd.to_timedelta([0, *rng.integers(0, 900, ROWS - 1)], "D"),
            "moment": lambda: start + pd.to_timedelta([0, *rng.integers(0, 10**7, ROWS - 1)], "s"),
            "place": lambda: rng.choice(WORDS, ROWS),
            "code": lambda: [f"{rng.choice(WORDS[:2])}-{n % 15}" for n in range(ROWS)],
            "note": lambda: [" ".join(rng.choice(WORDS, 6)) for _ in range(ROWS)],
            "chinese": lambda: [
                "".join(rng.choice(list("房间很好不错服务差，"), 12)) for _ in range(ROWS)
            ],
        }[sort]()

    columns = {}
    for name, sort in zip(rng.permutation(NAMES).tolist(), rng.permutation(list(KINDS)).tolist()):
        missing = [False, *(rng.random(ROWS - 1) < 0.15)]
        cells = pd.Series(values(sort)).astype(object).tolist()
        columns[name] = sort, [None if gap else cell for gap, cell in zip(missing, cells)]
    return {**columns, "y": ("place", ["Zürich", "n"] * (ROWS // 2))}


def spelled(sort, value, locale, rng):
    """A value as a program or a person in `locale` writes it."""
    if value is None:
        return rng.choice(["", "NA", "null", "#N/A"])
    marks = str.maketrans(",.", ".," if locale == "german" else ",.")
    if sort in ("amount", "thousands"):
        return str(value) if locale == "plain" else f"{value:,}".translate(marks)
    if sort == "share":
        return str(value) if locale == "plain" else f"{value * 100:g} %".translate(marks)
    if sort == "flag":
        return {"plain": ("False", "True"), "german": "ny", "american": ("NO", "YES")}[locale][
            value
        ]
    if sort == "moment" and locale == "plain":
        return value.tz_localize("UTC").tz_convert("Asia/Kathmandu").isoformat()
    if sort in ("day", "moment"):
        day = {"plain": "%Y-%m-%d", "german": "%d.%m.%Y", "american": "%m/%d/%Y"}[locale]
        return value.strftime(day + " %I:%M:%S %p" * (sort == "moment"))
    if isinstance(value, str) and locale != "plain":
        return unicodedata.normalize("NFD", value).replace(" ", "\u00a0")
    return str(value)


def write_csv(name, columns, rng, locale, encoding="utf-8", **dialect):
    cells = [[spelled(sort, v, locale, rng) for v in values] for sort, values in columns.values()]
    with open(name, "w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows([list(columns), *zip(*cells)])
    return name


def as_frame(columns):
    return pd.DataFrame({name: values for name, (_, values) in columns.items()})


def write_workbook(name, columns):
    book = openpyxl.Workbook()
    for row in [list(columns), *zip(*(values for _, values in columns.values()))]:
        book.active.append(row)
    book.save(name)
    return name


def in_every_format(columns, rng):
    """Yields each file's name with the options that it needs."""
    yield write_csv("plain.csv", columns, rng, "plain"), {}
    yield write_csv("german.csv", columns, rng, "german", "utf-8-sig", delimiter=";"), {}
    yield write_csv("american.csv", columns, rng, "american", quoting=csv.QUOTE_ALL), {}
    yield write_csv("bars.txt", columns, rng, "german", delimiter="|", lineterminator="\n"), {}
    yield (
        write_csv("t.tsv", columns, rng, "american", "utf-16", delimiter="\t"),
        {"encoding": "utf-16"},
    )
    as_frame(columns).to_parquet("t.parquet")
    yield "t.parquet", {}
    as_frame(columns).to_json("t.jsonl", orient="records", lines=True, date_format="iso")
    yield "t.jsonl", {}
    yield write_workbook("t.xlsx", columns), {}


@pytest.fixture(autouse=True)
def _few_categories_are_hashed(monkeypatch):
    monkeypatch.setattr(limits, "VOCABULARY", len(WORDS))


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 7))])
def test_every_format_gives_the_same_encoded_rows(seed):
    rng = np.random.default_rng(seed)
    columns = drawn(rng)
    expected = load(as_frame(columns))
    assert kinds(expected) == [KINDS[sort] for sort, _ in columns.values()][:-1]
    for column in expected.schema.columns:
        sort, values = columns[column.name]
        if sort in ("amount", "thousands", "share", "epoch", "flag"):
            assert column.mean == pytest.approx(
                np.mean([v for v in values if v is not None]), 1e-12
            )
    for name, options in in_every_format(columns, rng):
        data = load(name, **options)
        assert [c.name for c in data.schema.columns] == list(columns)[:-1], name
        np.testing.assert_allclose(data.x, expected.x, atol=1e-6, err_msg=name)
        means = [[column.mean for column in each.schema.columns] for each in (data, expected)]
        np.testing.assert_allclose(*means, rtol=1e-12, err_msg=name)
        assert data.y.tolist() == expected.y.tolist()


def for_the_export(sort, value, locale, rng):
    if KINDS[sort] != "number":
        return tf.constant([str(spelled(sort, value, locale, rng))])
    number = value.total_seconds() if sort == "length" and value is not None else value
    return tf.constant([np.nan if value is None else number], tf.float64)


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed, locale, options",
    [
        (0, "german", {"rounds": 2}),
        (1, "american", {"backend": "estimator", "steps": 20}),
        (2, "plain", {"backend": "estimator", "steps": 20, "model": "wide_deep"}),
    ],
)
def test_a_row_alone_the_whole_file_and_the_bare_export_agree(train, seed, locale, options):
    rng = np.random.default_rng(seed)
    columns, dialect = drawn(rng), {"delimiter": ";" if locale == "german" else ","}
    source = write_csv("train.csv", columns, rng, locale, **dialect)
    result = train(data=source, label="y", **{"model": "mlp", "hidden_units": 8, **options})
    model, schema = (
        fedtrain.load_model(result.run_dir),
        exported.read_schema(result.run_dir / "export"),
    )
    whole = model.predict(source).probability_n
    assert whole.nunique() == ROWS
    for name, reading in in_every_format(columns, rng):
        np.testing.assert_allclose(
            model.predict(name, **reading).probability_n, whole, atol=1e-5, err_msg=name
        )

    bare = tf.saved_model.load(str(result.run_dir / "export"))
    for row in range(0, ROWS, 4):
        alone = {name: (sort, [values[row]]) for name, (sort, values) in columns.items()}
        given = {
            c.key: for_the_export(columns[c.name][0], columns[c.name][1][row], locale, rng)
            for c in schema.columns
        }
        found = [
            model.predict(write_csv("row.csv", alone, rng, locale, **dialect)).probability_n.item(),
            bare.signatures["float64"](**given)["probabilities"][0, 1].numpy(),
        ]
        np.testing.assert_allclose(found, whole[row], atol=1e-5)
