"""Our own parsers end in a result or a UserError, whatever they are given."""

import contextlib
import json
import struct
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedtrain import Config, UserError
from fedtrain.cli import flags
from fedtrain.config import OPTIONS
from tests.data.helpers import later, load, saved
from tests.data.test_files import ARFF
from tests.helpers import slow

SEEDS = [0, *map(slow, range(1, 3))]
PIECES = [
    *"0123456789.,-+:/ %$e()'\"T|@~\\\n\t;{}=#", "00", "12", "999999999999", "1e999", "2024-02-30",
    "31/12/99", " days", "P", "S", "Z", " pm", "jan", "inf", "nan", "٣", "½", "²", "\u2212", "年",
    "\u0301", "\u00a0", "\x02", "\x1f", "yes", "kg", "9999", "0000", "Total",
]  # fmt: skip
CELLS = [
    "1,234.5",
    "12 %",
    "5 kg",
    "13.02.14 6:00 pm",
    "2024-01-02T03:04:05+09:00",
    "1 days 02:03:04",
    "PT5M",
    "yes",
]


def pick(rng, options):
    return options[rng.integers(len(options))]


def mutated(text, rng, times=1):
    for _ in range(times):
        at = rng.integers(len(text) + 1)
        text = text[:at] + pick(rng, [*PIECES, ""]) + text[at + rng.integers(3) :]
    return text


@pytest.fixture
def outcomes():
    """Counts the results and the refusals of a block. A test must have had some of each."""
    seen = set()

    @contextlib.contextmanager
    def counted(*given):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", RuntimeWarning)
                yield
            seen.add("result")
        except UserError:
            seen.add("refusal")
        except Exception as error:
            error.add_note(f"given {given!r}")
            raise

    yield counted
    assert seen == {"result", "refusal"}


@pytest.mark.parametrize("seed", SEEDS)
def test_cells(seed, outcomes):
    rng = np.random.default_rng(seed)
    for cell in CELLS:
        clean = pd.DataFrame({"a": [cell, cell.replace("2", "3"), ""] * 8, "y": list("uv") * 12})
        trained = load(clean)
        for _ in range(3):
            odd = [mutated(cell, rng, rng.integers(1, 4)) for _ in range(2)]
            table = clean.assign(a=[*odd, *clean.a[2:]])
            with outcomes(odd):
                assert np.isfinite(load(table).schema.columns[0].scale)
            with outcomes(odd):
                assert len(later(trained, table[:2])) == 2
            with outcomes(odd):
                load(table.rename(columns={"a": "y", "y": "a"}), missing_values=odd[:1])


TEXTS = {
    "t.csv": 'y,a,b\nu,1.5,"x, z"\nv,2,w\nu,3,w\nv,4,w\n',
    "t.txt": 'y  a  b\nu  1.5  "x z"\nv  2  w\n',
    "t.arff": ARFF,
    "t.svm": "1 1:0.5 3:2\n-1 qid:1 2:1 # note\n".replace("1 1:", "1 qid:1 1:"),
    "t.jsonl": '{"y": "u", "a": {"b": 1}}\n{"y": "v", "a": {"b": "2"}}\n',
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", TEXTS)
def test_text_files(seed, name, outcomes):
    rng = np.random.default_rng(seed)
    for times in [0, *rng.integers(1, 5, 20)]:
        content = mutated(TEXTS[name], rng, times)
        with outcomes(content):
            load(saved(content.encode(), name))


@pytest.mark.parametrize("seed", SEEDS)
def test_idx(seed, outcomes):
    rng = np.random.default_rng(seed)
    whole = {
        "a-images-idx3-ubyte": struct.pack(">HBB3I", 0, 8, 3, 4, 2, 2) + bytes(range(16)),
        "a-labels-idx1-ubyte": struct.pack(">HBBI", 0, 8, 1, 4) + bytes([0, 1, 0, 1]),
    }
    for _ in range(150):
        for name, content in whole.items():
            changed = bytearray(content[: rng.integers(1, 200)])
            for at in rng.integers(len(changed), size=rng.integers(3)):
                changed[at] = pick(rng, [0, 1, 2, 4, 9, 11, 13, 14, 40, 255])
            Path(name).write_bytes(changed)
        with outcomes([Path(name).read_bytes() for name in whole]):
            load("a-images-idx3-ubyte")


JSON_VALUES = [
    None,
    True,
    1,
    10**30,
    1e308,
    "",
    "ab",
    "\ud800",
    [],
    [[]],
    [1, 2],
    [None],
    {},
    {"x": 1},
]


def with_another_part(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return pick(rng, JSON_VALUES)
    key, changed = (
        pick(rng, list(value) if isinstance(value, dict) else range(len(value))),
        value.copy(),
    )
    changed[key] = with_another_part(value[key], rng)
    return changed


@pytest.mark.parametrize("seed", SEEDS)
def test_leaf_and_arrays_of_objects(seed, outcomes):
    rng, user = np.random.default_rng(seed), {"x": [[1, 2], [3, 4]], "y": [0, 1]}
    wholes = [
        {"user_data": {"ann": user, "bob": user}},
        [{"a": 1, "y": "u"}, {"a": 2, "y": "v"}] * 2,
    ]
    for _ in range(100):
        content = json.dumps(with_another_part(pick(rng, wholes), rng))
        with outcomes(content):
            load(saved(content.encode(), "t.json"))


@pytest.mark.parametrize("seed", SEEDS)
def test_flag_values(seed, outcomes):
    rng = np.random.default_rng(seed)
    for name in OPTIONS:
        for start in ("", "1", "a:1,b:2", "x" * 200_000 + '"'):
            argument = f"--{name}{pick(rng, ['', '', ':json'])}={mutated(start, rng, 2)}"
            with outcomes(argument[:80]):
                Config.from_applicable(**flags.parse([argument]).options).resolved()
    for _ in range(20):
        argument = "--grid=" + mutated("rounds=1,2", rng, 2) + pick(rng, ["", "x" * 200_000])
        with outcomes(argument[:80]):
            flags.parse(["sweep", argument])


READING = [
    "label", "label_map", "class_weights", "positive_class", "encoding", "separator", "sheet",
    "missing_values", "column_names", "ignore_columns", "text_columns", "client_column",
    "test_data",
]  # fmt: skip


@pytest.mark.parametrize("seed", SEEDS)
def test_flag_values_that_meet_the_data(seed, outcomes):
    rng = np.random.default_rng(seed)
    for name in READING:
        for start in ("", "a", "u:2", pick(rng, ["hex", "idna", "\0", "utf-16", "\udcff"])):
            value = mutated(start, rng, rng.integers(2))
            with outcomes(name, value):
                load(TEXTS["t.csv"], **{name: value})
