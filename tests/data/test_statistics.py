import dataclasses
import functools

import numpy as np
import pandas as pd
import pytest

from fedtrain import Config
from fedtrain.data import loading, readers, statistics
from fedtrain.data.labels import read_labels
from fedtrain.data.reading import Reading
from fedtrain.data.schema import Schema
from fedtrain.data.statistics import DataStatistics
from fedtrain.tasks import TASKS
from tests.training import prepare


def drawn_table(rng, rows=120):
    table = pd.DataFrame(
        {
            "far from zero": 1e6 + rng.integers(0, 50, rows),
            "constant": 0.1,
            "empty": np.nan,
            "flag": rng.choice(["yes", "no", ""], rows),
            "day": np.datetime64("2024-02-20") + rng.integers(0, 300, rows),
            "colour": rng.choice(["red", "grün", "blue", "", "rare"], rows, p=[0.245] * 4 + [0.02]),
            "note": [" ".join(["word"] * n) for n in rng.integers(0, 9, rows)],
            "y": rng.choice(["a", "b", "c"], rows) if rng.random() < 0.5 else rng.normal(size=rows),
        }
    )
    table.loc[rng.random(rows) < 0.3, ["far from zero", "day"]] = None
    return table


def typed(table):
    settings = Config(label="y", text_columns=("note",)).select(Reading)
    examples = loading.for_training(readers.read(table, settings), settings)
    return *read_labels(examples, settings), examples.formats


def merge(ours, theirs):
    columns = {name: each.merge(theirs.columns[name]) for name, each in ours.columns.items()}
    labels = ours.labels.merge(theirs.labels)
    return dataclasses.replace(ours, rows=ours.rows + theirs.rows, labels=labels, columns=columns)


def assert_same_schema(ours, whole):
    ours, whole = ours.to_dict(), whole.to_dict()
    for have, want in zip([ours["target"], *ours["columns"]], [whole["target"], *whole["columns"]]):
        for key, value in want.items():
            assert have[key] == (
                pytest.approx(value, 1e-9) if key in ("mean", "scale", "origin") else value
            )


@pytest.mark.parametrize("seed", range(10))
def test_the_merge_of_the_clients_statistics_is_that_of_the_pooled_rows(seed):
    rng = np.random.default_rng(seed)
    table = drawn_table(rng)
    examples, task, kinds = typed(table)
    parts = np.split(rng.permutation(120), np.sort(rng.integers(0, 121, 1 + seed)))
    each = [DataStatistics.of(examples, rows, kinds) for rows in parts]
    merged, whole = (
        Schema.fit(found, TASKS[task].fit(found.labels, True), None)
        for found in (
            functools.reduce(merge, each),
            DataStatistics.of(examples, np.arange(120), kinds),
        )
    )
    assert_same_schema(merged, whole)
    far, constant, empty, _, _, colour, note = merged.columns
    numbers = table["far from zero"]
    expected = (numbers.mean(), numbers.std(ddof=0), numbers.isna().mean())
    assert (far.mean, far.scale, far.missing) == pytest.approx(expected, rel=1e-9)
    assert (constant.scale, empty.scale, empty.missing, note.words) == (1, 1, 1, 0)
    assert colour.vocabulary == tuple(sorted({*table.colour} - {""}))


def test_a_run_describes_a_long_table_in_slices(monkeypatch):
    config = Config(data=drawn_table(np.random.default_rng(0)), label="y")
    whole = prepare(config)[0].schema
    monkeypatch.setattr(statistics, "_ROWS_AT_ONCE", 7)
    assert_same_schema(prepare(config)[0].schema, whole)
