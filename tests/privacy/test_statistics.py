"""The noisy statistics: how far one row moves them, and how true they are."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import fedtrain
from fedtrain.federation.evaluation import Model
from fedtrain.federation.groups import Groups
from fedtrain.federation.local import LocalFederation
from fedtrain.federation.private import measures
from fedtrain.federation.private.evaluation import NoisyEvaluation
from fedtrain.federation.private.measures import Scored, Variable
from fedtrain.federation.private.noisy_question import simulated_accounts
from fedtrain.runs.directory import RunDirectory
from fedtrain.system.secret_draws import SecretDraws
from tests.helpers import cli, slow
from tests.privacy.reference import ROW, patients

OPTIONS = {**ROW, "label": "y", "client_column": "site", "noise_seed": 0}


def prepared(frame, **options):
    return LocalFederation.prepared(fedtrain.Config.from_options(data=frame, **OPTIONS | options))


@dataclasses.dataclass(frozen=True)
class ByAge(Model):
    width: int
    round = 1

    def outputs(self, client, part):
        scores = (client.numbers("age", part) - 60) / 8
        factors = [1, 0, -1][: self.width] if self.width in (2, 3) else [0.3] * self.width
        return np.outer(scores, factors).astype(np.float32)


def of_task(frame, task):
    """Returns the table with the labels of a task, and the options that name them."""
    rng, z = np.random.default_rng(1), (frame.age - 60) / 12
    frame = frame.assign(
        grade=pd.cut(z + rng.normal(size=len(z)), [-99, -1, 1, 99], labels=[*"cba"]).astype(str),
        weight=70 + 10 * z + rng.normal(0, 6, len(z)),
        visits=rng.poisson(3 * np.exp(z / 2)),
        old=(z + rng.normal(size=len(z)) > 0) * 1,
        other=rng.integers(2, size=len(z)),
        months=rng.exponential(20 * np.exp(-z)).round(1),
    )
    if task == "survival":
        return frame[["age", "ward", "site", "months", "other"]], {
            "label": "months",
            "event_column": "other",
        }
    label = {"binary": "y", "classes": "grade", "regression": "weight", "counts": "visits"}.get(
        task, "old,other"
    )
    kept = frame[["age", "ward", "site", *label.split(",")]]
    return kept, {"label": label, "task": task if task == "counts" else None}


TASKS = ["binary", "classes", "regression", "counts", "labels", "survival"]


@pytest.mark.parametrize("task", TASKS)
def test_no_row_moves_any_measure_by_more_than_one(task):
    """Each row in turn is extreme, and then a blank. The noise is the same, so it cancels."""
    frame, options = of_task(patients(300), task)
    options |= {"target_epsilon": 200, "validation_fraction": 0, "test_fraction": 0}
    age, edges = Variable("column", "age"), np.array([0, 0.2, 0.5])
    for row, value in enumerate([1e30, -1e30, np.nan, 60.0]):
        frame.loc[row, ["age", "ward"]] = value, f"only {row}"
    whole = prepared(frame, **options)
    scoring = whole.schema.task.noisy_scoring()
    asked = [
        measures.Levels(Variable("column", "ward"), ("heart", "only 0")),
        measures.Bins(age, np.array([70.0, 50, np.nan])),
        *(measures.ClippedMoments(age, *ends) for ends in ((50, 70), (70, 50), (60, 60))),
        *(measures.ClippedMoments(Variable("figure", name), 0, 2) for name in scoring.bounds),
        *[measures.ScoreTables(edges)] * bool(scoring.shape(edges)[0]),
    ]
    scored = Scored(ByAge(whole.schema.task.num_outputs), "train", ())
    question = measures.AddUpWithNoise("", tuple(asked), (1.0,) * len(asked), Groups(), scored)
    ends, moves = np.cumsum([each.size(whole) for each in asked])[:-1], []
    for row in range(6):
        blanked = frame.copy()
        blanked[options["label"].split(",")] = frame[options["label"].split(",")].drop(row)
        other = prepared(blanked, **options)
        other.schema = other.pooled.schema = whole.schema
        other.pooled.data = dataclasses.replace(
            other.data, y=whole.schema.task.encode(other.data.examples.labels)
        )
        difference = whole.ask(question).values[0] - other.ask(question).values[0]
        moves.append([np.linalg.norm(each) for each in np.split(difference, ends)])
    assert np.max(moves) <= 1.0001 and np.max(moves, axis=0)[:3].min() > 0.999


def test_a_blank_moves_no_other_row_to_another_part_or_client():
    frame = patients(1500).drop(columns="site")
    blanked = frame.assign(y=frame.y.where(frame.index % 50 > 0))
    one, other = (
        prepared(each, client_column=None, num_clients=3).data for each in (frame, blanked)
    )
    for part in ("train", "validation", "test", "test_owners", "validation_owners"):
        assert list(getattr(one, part)) == list(getattr(other, part))
    assert list(one.clients.rows) == list(other.clients.rows)


@pytest.mark.parametrize("epsilon, within", [(2, 0.35), (1e5, 0.002)])
def test_means_and_scales_are_found_without_bounds(epsilon, within):
    frame = patients(12_000)
    frame["year"] = 2000 + np.arange(len(frame)) % 11
    frame["seen"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(len(frame)) % 3000, "D")
    federation = prepared(
        frame.assign(same=7.5),
        target_epsilon=epsilon,
        profile_share=0.5,
        test_fraction=0,
        validation_fraction=0,
    )
    columns = {column.name: column for column in federation.schema.columns}
    exact = frame.assign(smoker=frame.smoker == "yes", seen=(frame.seen - pd.Timestamp(0)).dt.days)
    for name in ("age", "dose", "change", "smoker", "seen", *["year"] * (epsilon > 10)):
        values = exact[name].astype(float)
        assert columns[name].mean == pytest.approx(values.mean(), abs=within * values.std()), name
        assert columns[name].scale == pytest.approx(values.std(), rel=within), name
    assert columns["dose"].missing == pytest.approx(0.25, abs=within / 10)
    assert columns["same"].is_constant and not columns["age"].has_indicator
    assert columns["ward"].vocabulary == ("heart", "lung", "skin")


def test_a_value_of_few_rows_is_never_named_and_a_rare_class_can_be_declared(caplog):
    frame = patients()
    frame.loc[:2, ["ward", "y"]] = ["isolation", "plague"]
    for seed in range(5):
        schema = prepared(frame, noise_seed=seed).schema
        assert "isolation" not in schema.columns[3].vocabulary and len(schema.task.classes) == 2
    rare = frame.assign(y=np.where(frame.index < 20, "ill", "well"))
    with pytest.raises(fedtrain.UserError, match="Fewer than two classes .* --classes"):
        prepared(rare)
    assert prepared(rare, classes="well,ill").schema.task.classes == ("ill", "well")
    prepared(frame.assign(y=frame.ward), classes="heart,lung")
    assert "training rows have another class than" in caplog.text


@pytest.mark.parametrize("task", ["binary", *map(slow, TASKS[1:])])
def test_the_intervals_hold_the_exact_figures(task, tmp_path):
    frame, options = of_task(patients(9000), task)
    federation = prepared(frame, **options)
    fitted, client = federation.schema.task, federation.pooled
    model = ByAge(fitted.num_outputs)
    exact = fitted.score(federation.data.test_y, model.outputs(client, "test"))
    if task == "binary":
        scores = model.outputs(client, "test")[:, 0]
        assert exact["auc"] == pytest.approx(metrics.roc_auc_score(federation.data.test_y, -scores))
    found = []
    for seed in range(20):
        simulated_accounts(federation).draws = SecretDraws(seed)
        (run := RunDirectory(tmp_path / str(seed))).make()
        found.append(NoisyEvaluation(federation, model, run).results("test", fitted).metrics(True))
    assert (
        fitted.headline in found[0]["intervals"] and found[0].keys() - {"intervals"} == exact.keys()
    )
    for name in found[0]["intervals"]:
        low, high = np.array([each["intervals"][name] for each in found]).T
        assert np.mean((low <= exact[name]) & (exact[name] <= high)) >= 0.85, name
        assert np.median(high - low) < max(0.3, 1.5 * abs(exact[name])), name
        assert np.std([each[name] for each in found]) > 0


def test_a_description_is_near_pandas_and_is_not_paid_for_twice():
    frame = patients(20_000)
    frame.loc[0, ["ward", "age"]] = "isolation", 1e9
    options = {**ROW, "data": frame, "client_column": "site", "group_by": "y", "run_dir": "table"}
    found = fedtrain.describe(**options, noise_seed=1)
    table = found.table.set_index(["column", "level", "group"]).sort_index()
    for group, rows in [("", frame[1:]), *frame[1:].groupby("y")]:
        for name in ("age", "change", "dose"):
            own, exact = table.loc[name, "", group], rows[name].describe()
            assert abs(own["count"] - exact["count"]) < 4 * own.count_noise
            assert abs(own["mean"] - exact["mean"]) < 4 * own.mean_noise < exact["std"] / 2
            assert own.sd == pytest.approx(exact["std"], rel=0.25)
            assert own["median"] == pytest.approx(exact["50%"], abs=exact["std"] / 5)
        own = table.loc["ward", "lung", group]
        assert 0 < abs(own["count"] - (rows.ward == "lung").sum()) < 4 * own.count_noise
    privacy = found.summary["privacy"]
    assert 1.99 < privacy["epsilon"] <= 2 and list(privacy["clients"]) == ["east", "north", "south"]
    assert all("isolation" not in path.read_text() for path in Path("table").iterdir())
    assert "no row is protected" in Path("table/report.html").read_text()
    with pytest.raises(fedtrain.UserError, match="would spend the budget again"):
        fedtrain.describe(**options, noise_seed=1)
    with pytest.raises(fedtrain.UserError, match="set --privacy_unit=row"):
        fedtrain.describe(data=frame, target_epsilon=1)


@pytest.mark.slow
def test_the_command_prints_a_private_table_1():
    patients().to_csv("rows.csv", index=False)
    done = cli(
        "describe", "--data=rows.csv", "--privacy_unit=row", "--target_epsilon=1", "--run_dir=out"
    )
    assert "age, mean (SD)" in done.stdout and "profile alone" in done.stdout, done.stderr
    assert "Each row is protected with epsilon" in Path("out/report.html").read_text()
