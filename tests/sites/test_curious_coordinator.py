"""A coordinator looks for one patient in all that it has received, opened and stored.

The patient is at south, and is the only one with a diagnosis, a dose, a ward, a label and an
extreme score. A row with a rare label is not trained on, so it is on a second row.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedtrain
from tests.sites import mishaps
from tests.sites.fleet import summary, table

pytestmark = pytest.mark.slow

K, DOSE, AGE, MONTHS = 5, 7.4321987, 231.7719, 187.3141
WORDS = {"category": "ebola", "label": "lycanthropy"}
COLUMNS = {"hiv": "diagnosis", "dose": "dose", "ward": "category", "label": "label"}
COUNTS = {
    "class_counts", "confusion_matrix", "support", "tp", "fp", "tn", "fn", "num_examples",
    "examples", "test_examples", "rows",
}  # fmt: skip


def ordinary(rows, seed):
    """The outcome is rare and hard to predict, so ordinary scores are far from the patient's."""
    frame, rng = table(rows, seed).assign(hiv=0, dose=0.0), np.random.default_rng(seed)
    frame["y"] = np.where(rng.random(rows) < 0.2 + (frame.age - 55) / 150, "ill", "fine")
    frame.loc[: 2 * (seed == 0) - 1, "age"] = np.nan
    return frame


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(each, (*path, key))
    else:
        yield path, value


def tables_of_counts(value, path=()):
    if isinstance(value, dict):
        if value and all(type(each) is int for each in value.values()):
            yield path, sum(value.values())
        for key, each in value.items():
            yield from tables_of_counts(each, (*path, key))


def about(path):
    return {COLUMNS[key] for key in path if key in COLUMNS}


def recovered(source, messages, sizes, score):
    """Returns what these messages give away. `sizes` has the numbers of rows that are known."""
    found, numbers = set(), [(p, v) for p, v in leaves(messages) if type(v) in (int, float)]
    found |= {what for what, word in WORDS.items() if word in json.dumps(messages)}
    for path, value in numbers:
        products = value * np.array([1, *sizes])
        found |= {"dose"} if np.isclose(products, DOSE, 1e-9, 0).any() else set()
        found |= {"score"} if np.isclose(value, score, 1e-5, 0) else set()
        # A mean of one over the number of rows, or a small count, is that of one patient.
        is_of_one = np.isclose(products[1:], 1, 1e-9, 0).any() or value in range(1, K)
        found |= about(path) if is_of_one and source != "total" else set()
    if source != "total":  # A pooled count may be small, since it is tied to no site.
        for path, named in tables_of_counts(dict(enumerate(messages))):
            found |= about(path) if any(0 < size - named < K for size in sizes) else set()
    return found | ({"site"} if found and source not in ("total", "model") else set())


def test_a_curious_coordinator_finds_nothing_of_one_patient(new_fleet):
    fleet = new_fleet(3)
    patient = table(1, 9).assign(age=230, hiv=1, dose=DOSE, ward=WORDS["category"], y="ill")
    coordinator = fleet.serve(
        mishaps.coordinator_keeps_messages_in("received"), rounds=6, validation_fraction=0
    )
    for seed, name in enumerate(fleet.names):
        own = [patient.assign(age=70), patient.assign(y=WORDS["label"])] * (name == "south")
        fleet.give(name, pd.concat([ordinary(150, seed), *own]))
        test = pd.concat([ordinary(60, 10 + seed), *[patient] * (name == "south")])
        test.to_csv(f"{name}-test.csv", index=False)
        fleet.join(name, test_data=f"{name}-test.csv")
    coordinator.ends()

    model, result = fedtrain.load_model("real"), summary("real")
    score = model.predict(patient).probability_ill[0]
    others = model.predict(pd.concat(ordinary(60, 10 + seed) for seed in range(3))).probability_ill
    assert score > others.max() + 0.2

    received = [json.loads(line) for line in Path("received").read_text().splitlines()]
    stored = [json.loads(path.read_text()) for path in Path("real").rglob("*.json")]
    stored += [json.loads(line) for line in Path("real/metrics.jsonl").read_text().splitlines()]
    sizes = [
        n for site in (*result["sites"].values(), result["data"]) for n in site["rows"].values()
    ]
    by_source = {source: [m for s, m in received if s == source] for source, _ in received}
    by_source["model"] = stored
    found = {source: recovered(source, each, sizes, score) for source, each in by_source.items()}
    assert found == dict.fromkeys([*fleet.names, "total", "model"], set())

    # The classes in a bin of scores are those of k patients or more, and so is what is left of them
    # once the confusion matrix is taken away.
    [test] = [total for total in by_source["total"] if "sums.confusion" in total]
    by_bin = np.sum(test["sums.ranking.rows"], axis=1)
    assert by_bin.min() >= K and by_bin.sum() == 181

    counts = [v for path, v in leaves(stored) if COUNTS & set(path) and type(v) is int]
    counts += list(pd.read_csv("real/clients.csv").test_examples)
    counts += [
        round(c["missing"] * result["data"]["rows"]["train"]) for c in result["data"]["columns"]
    ]
    assert len(counts) > 20 and [count for count in counts if 0 < count < K] == []
    assert None in np.ravel(result["test"]["confusion_matrix"])
    everything = b"".join(path.read_bytes() for path in Path("real").rglob("*") if path.is_file())
    assert [
        w for w in WORDS.values() if w.encode() in everything + coordinator.output.encode()
    ] == []


def followed(rows, seed):
    """Ordinary patients with a time to an event."""
    frame, rng = ordinary(rows, seed), np.random.default_rng(100 + seed)
    frame["sex"], frame["died"] = rng.choice(["f", "m"], rows), rng.integers(2, size=rows)
    # The women of every site have doses, so that column varies. One man has one too.
    frame["dose"] = np.where(frame.sex == "f", rng.integers(1, 4, rows), 0.0)
    return frame.assign(months=rng.uniform(0, 60, rows).round(3))


def test_nor_does_it_in_a_description_a_regression_or_an_evaluation_by_groups(new_fleet):
    fleet = new_fleet(3)
    patient = followed(1, 9).assign(age=AGE, hiv=1, dose=DOSE, ward=WORDS["category"], y="ill")
    patient = patient.assign(sex="m", months=MONTHS, died=1)
    for seed, name in enumerate(fleet.names):
        own = [patient, followed(1, 8).assign(sex=WORDS["label"])] * (name == "south")
        fleet.give(name, pd.concat([followed(150, seed), *own]))
        fleet.join(name, stay=True)
    trained = pd.concat([followed(300, 7), followed(300, 6).assign(hiv=1)])
    unused = ["months", "died", "sex"]
    fedtrain.train(
        data=trained, label="y", ignore_columns=unused, backend="newton", run_dir="model"
    )
    score = fedtrain.load_model("model").predict(patient).probability_ill[0]

    listen, time = (
        mishaps.coordinator_keeps_messages_in("received"),
        {"label": "months", "event_column": "died"},
    )
    cox = {"backend": "newton", "ignore_columns": "hiv,dose,sex", "num_buckets": 4, "ridge": "auto"}
    commands = [
        fleet.ask("describe", listen, run_dir="real/table1", group_by="sex", **time).ends(),
        fleet.ask("evaluate", listen, run_dir="model", group_by="sex", output="real/test").ends(),
        fleet.serve(listen, run_dir="real/cox", **cox, **time).ends(),
    ]
    received = [json.loads(line) for line in Path("received").read_text().splitlines()]
    received = [(source, each) for source, each in received if "hessian" not in each]
    sizes = [*range(60, 90), *range(148, 153), *range(205, 245), *range(448, 453)]
    for source in (*fleet.names, "total"):
        messages = [message for sender, message in received if sender == source]
        assert recovered(source, messages, sizes * (source == "total"), score) == set()
        numbers = np.array([v for _, v in leaves(messages) if type(v) is float])
        assert not np.isclose(numbers[:, None], [AGE, MONTHS], 1e-7, 0).any()

    # No sum was asked over the one patient with the diagnosis, or over the men's doses.
    table = pd.read_csv("real/table1/description.csv").fillna({"client": "", "group": ""})
    totals = table[table.client == ""].set_index(["column", "group"])
    assert totals["mean"]["hiv"].isna().all() and totals["mean"]["dose"][["f", "m"]].isna().all()
    assert totals["mean"]["age"].notna().all() and totals["mean"]["dose"][""] > 0
    by_client = table[table.client == "south"].set_index(["column", "group"])["mean"]
    assert by_client[[("hiv", ""), ("dose", "m")]].isna().all()
    # What is withheld of a column's counts is more than one patient, and has more than one cell.
    described = json.loads(Path("real/table1/description.json").read_text())["rows"]
    for (_, group), rows in totals.groupby(["column", "group"]):
        counts = np.append(rows["count"], rows.missing.iloc[0])
        assert (
            described[group] - np.nansum(counts) not in range(1, K) and np.isnan(counts).sum() != 1
        )

    # The classes in a bin hold k patients, in a group and in what the groups leave of the total.
    whole, *groups = [m["sums.ranking.rows"] for s, m in received if "sums.confusion" in m]
    assert len(groups) == 2 and np.sum(groups) == np.sum(whole) == 451
    assert not [n for bins in (whole, *groups) for n in np.sum(bins, axis=1) if 0 < n < K]

    stored = [json.loads(path.read_text()) for path in Path("real").rglob("*.json")]
    kinds = {*COUNTS, "left_out", "num_events"}
    counts = [v for path, v in leaves(stored) if kinds & set(path) and type(v) is int]
    counts += [*table["count"], *table.missing, *pd.read_csv("real/test/clients.csv").test_examples]
    counts += list(
        pd.read_csv("real/table1/survival.csv")[["at_risk", "events"]].to_numpy().ravel()
    )
    assert len(counts) > 200 and [count for count in counts if 0 < count < K] == []
    everything = b"".join(path.read_bytes() for path in Path("real").rglob("*") if path.is_file())
    everything += "".join(command.output for command in commands).encode()
    secrets = [*WORDS.values(), *(str(value)[:6] for value in (DOSE, AGE, MONTHS))]
    assert [each for each in secrets if each.encode() in everything] == []
