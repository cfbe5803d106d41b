"""Whole studies across masked sites that stay: description, regressions, sweep and evaluation."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedtrain
from tests.helpers import wait_for
from tests.sites.fleet import NAMES, audit, summary
from tests.studies.cohort import (
    MODELS,
    assert_same_estimates,
    by_pandas,
    cohort,
    options_for,
    read_description,
    reference_table,
    references,
)

pytestmark = pytest.mark.slow


def staying(fleet, frame, **options):
    for name, rows in frame.groupby("site"):
        fleet.give(name, rows.drop(columns="site"))
    return {name: fleet.join(name, stay=True, **options) for name in fleet.names}


def has_answered(site, question, times=1):
    """Waits until a site's audit log has that many more answers to a question than it has now."""

    def count():
        lines = Path("sites", site, "audit.jsonl").read_text()
        return lines.count(f'"question": "{question}"')

    wait_for(Path("sites", site, "audit.jsonl").exists)
    before = count()
    wait_for(lambda: count() >= before + times)


def test_the_four_models_equal_the_references_across_masked_sites(new_fleet):
    fleet, frame = new_fleet(3), cohort()
    is_rare = frame.index.isin(frame.dropna().index[:3])
    staying(fleet, frame.assign(stage=frame.stage.mask(is_rare, "IV")))
    for model in MODELS:
        fleet.serve(run_dir=model, **options_for(model)).ends()
        assert_same_estimates(model, reference_table(model, frame[~is_rare]))
        flow = summary(model)["data"]["flow"]
        assert flow["left_out"]["rare_level"] is None and flow["rounded_to"] == 5
    sums = [state for line in audit("east") for state in line["sums"].values()]
    assert sums and set(sums) == {"masked"}

    # Each site has the last model, whose baseline hazard comes from merged intervals.
    rows = frame[~is_rare].dropna()
    pooled = fedtrain.train(data=rows, client_column="site", run_dir="pooled", **options_for("cox"))
    exact, ours, its = (
        fedtrain.load_model(run).predict(rows, at_times=[6, 24])
        for run in ("pooled", "cox", "sites/east")
    )
    pd.testing.assert_frame_equal(ours, its)
    np.testing.assert_allclose(ours, exact, atol=0.02)
    for name in ("c_index", "loss", "num_events"):
        assert summary("cox")["train"][name] == pytest.approx(
            pooled.summary["train"][name], rel=1e-4
        )


def test_robust_errors_steps_and_a_survival_network_across_sites(new_fleet):
    fleet, frame, rng = new_fleet(3), cohort(), np.random.default_rng(1)
    frame["patient"] = frame.site + rng.integers(70, size=480).astype(str)
    frame["weight"] = rng.uniform(1, 9, 480)
    staying(fleet, frame, subject_column="patient")
    fleet.serve(run_dir="robust", weight_column="weight", **options_for("poisson")).ends()
    assert_same_estimates(
        "robust", reference_table("poisson", frame, weights="weight", clusters="patient")
    )

    options = options_for("linear") | {"missing": "indicator", "weight_column": "weight"}
    fleet.serve(run_dir="steps", num_buckets=4, ridge="auto", **options).ends()
    terms = pd.read_csv("steps/coefficients.csv").term
    shares = [frame.eval(term).mean() for term in terms[terms.str.startswith("platelets>")]]
    np.testing.assert_allclose(shares, [0.75, 0.5, 0.25], atol=0.06)
    assert summary("steps")["fit"]["ridge"] > 0 and summary("steps")["train"]["r2"] > 0.1

    # A site that refuses one study is still there for the next.
    fleet.serve(run_dir="ages", categorical_columns="age", **options).says("--share_values").kill()
    network = options_for("cox") | {"backend": "fedprox", "rounds": 8, "weight_column": "weight"}
    fleet.serve(run_dir="network", **network).ends()
    assert summary("network")["test"]["c_index"] > 0.55


def test_four_sites_join_once_for_a_whole_study_and_each_step_survives_a_kill(new_fleet):
    fleet, frame = new_fleet(4), cohort(640, sites=NAMES)
    frame = frame[["site", "age", "platelets", "troponin", "stage", "smoker", "ill"]]
    sites = staying(fleet, frame)
    # North keeps its ages in months, under another name.
    query = "SELECT months / 12 AS age, * EXCLUDE (months) FROM data"
    sites["north"].kill()
    own = frame[frame.site == "north"].drop(columns="site")
    fleet.give("north", own.assign(months=12 * own.pop("age")))
    sites["north"] = fleet.join("north", stay=True, query=query)

    def survives(question, command, **options):
        """Kills the coordinator in the middle of the command, and then a site."""
        first = fleet.ask(command, **options)
        has_answered("south", question)
        first.kill()
        again = fleet.ask(command, **options)
        has_answered("south", question)
        sites["south"].kill()
        sites["south"] = fleet.join("south", stay=True)
        return again.ends()

    survives("CountValues", "describe", run_dir="table1", group_by="ill")
    found, expected = read_description("table1"), by_pandas(frame, "ill")
    totals, exact = (table.xs("", level="client").sort_index() for table in (found, expected))
    pd.testing.assert_frame_equal(totals.iloc[:, :4], exact.iloc[:, :4], rtol=1e-9, atol=0)
    assert ((totals.iloc[:, 4:] - exact.iloc[:, 4:]).abs().div(exact.sd, axis=0).max() < 0.1).all()
    coarse = found.drop("", level="client")
    assert (coarse[["count", "missing"]].fillna(0) % 5 == 0).all(axis=None)
    means = coarse["mean"].dropna()
    assert len(means) == 36 and means.tolist() == [
        float(f"{v:.2g}") for v in expected["mean"][means.index]
    ]

    survives("Differentiate", "serve", run_dir="odds", backend="newton", label="ill")
    assert_same_estimates("odds", reference_table("logistic", frame))

    grid = {"label": "ill", "model": "mlp", "hidden_units": 4, "rounds": 4}
    survives("TrainRound", "sweep", run_dir="tuning", grid="learning_rate=0.0001,0.1", **grid)
    assert pd.read_csv("tuning/comparison.csv").learning_rate.tolist() == [0.1, 0.0001]

    survives("CountScores", "evaluate", run_dir="odds", group_by="smoker", output="external")
    ours = summary("external")["test"]
    theirs = fedtrain.evaluate("odds", data=frame, group_by="smoker")
    assert list(ours["groups"]) == ["no", "yes"] and len(pd.read_csv("external/clients.csv")) == 4
    for found, exact in [(ours, theirs), *zip(ours["groups"].values(), theirs["groups"].values())]:
        for name in (
            "num_examples",
            "loss",
            "accuracy",
            "specificity",
            "npv",
            "brier",
            "calibration_slope",
        ):
            assert found[name] == pytest.approx(exact[name], rel=1e-5)
        assert found["calibration_intercept"] == pytest.approx(
            exact["calibration_intercept"], abs=1e-5
        )
        assert found["auc"] == pytest.approx(exact["auc"], abs=0.01)
    assert all(site.is_running and "Traceback" not in site.output for site in sites.values())
    with pytest.raises(fedtrain.UserError, match="result of a --query"):
        fedtrain.load_model("sites/north").predict(frame)


def test_each_site_is_left_out_in_turn_and_folds_test_every_row(new_fleet):
    fleet, frame = new_fleet(4), cohort(640, sites=NAMES)
    frame = frame[["site", "age", "smoker", "ill"]].dropna()
    for name, rows in frame.groupby("site"):
        fleet.give(name, rows.drop(columns="site"))
    options = {"backend": "newton", "label": "ill"}
    fleet.serve(test_clients="east", **options).ends(2, "with --min_sites=3")

    # Without --stay, a site takes part in all the runs of a sweep, and then ends.
    sites = [fleet.join(name, min_sites=3) for name in NAMES]
    fleet.ask("sweep", run_dir="left", split="clients", folds=4, min_sites=3, **options).ends()
    for site in sites:
        site.ends(saying="The run has ended")
    pooled = fedtrain.sweep(
        {}, data=frame, client_column="site", split="clients", folds=4, run_dir="pooled", **options
    )
    for run in pooled.runs[0]:
        ours = summary(f"left/{run.run_dir.name}")
        assert ours["data"]["rows"] == run.summary["data"]["rows"]
        assert ours["test"]["loss"] == pytest.approx(run.test["loss"], rel=1e-5)

    sites = [fleet.join(name, min_sites=3, stay=True) for name in NAMES]
    rounds = {"label": "ill", "rounds": 3, "test_clients": "north", "validation_fraction": 0}
    fleet.serve(run_dir="rounds", min_sites=3, **rounds).ends()
    simulated = fedtrain.train(data=frame, client_column="site", run_dir="simulated", **rounds)
    assert summary("rounds")["test"]["loss"] == pytest.approx(simulated.test["loss"], rel=1e-4)
    fleet.ask("sweep", run_dir="folds", folds=2, min_sites=3, **options).ends()
    assert sum(summary(f"folds/fold={n}")["test"]["num_examples"] for n in (0, 1)) == len(frame)


def test_a_network_from_elsewhere_is_evaluated_and_curves_have_enough_events(new_fleet):
    fleet, frame = new_fleet(3), cohort()
    options = options_for("cox") | {
        "backend": "fedavg",
        "model": "mlp",
        "hidden_units": 8,
        "rounds": 5,
    }
    fedtrain.train(data=cohort(seed=1), client_column="site", run_dir="elsewhere", **options)
    staying(fleet, frame)
    own = pd.read_csv("rows/south.csv")
    fleet.give("south", own.assign(age=12 * own.age))
    fleet.ask("evaluate", run_dir="elsewhere").ends(2, "south has values unlike").says(
        "differences=age"
    )
    fleet.give("south", own)
    printed = fleet.ask("evaluate", run_dir="elsewhere", json=True).ends().output
    ours = json.loads(printed[printed.index("{\n") :])["test"]
    theirs = fedtrain.evaluate("elsewhere", data=frame)
    assert ours.pop("intervals")["c_index"] == pytest.approx(theirs.pop("intervals")["c_index"])
    assert ours == pytest.approx(theirs, rel=1e-5) and not Path("sites/east/export").exists()

    fleet.ask(
        "describe", run_dir="curves", label="months", event_column="died", group_by="smoker"
    ).ends()
    curves = pd.read_csv("curves/survival.csv").fillna({"group": ""})
    assert curves.events.min() >= 5 and list(curves.group.unique()) == ["", "no", "yes"]
    for name, curve in curves.groupby("group"):
        rows = frame[(frame.smoker == name) | (not name)]
        fit = references()[1].KaplanMeierFitter().fit(rows.months, rows.died)
        assert curve.events.sum() == rows.died.sum() and len(curve) > 10
        # The last interval is a long one, since its few events lie far apart.
        exact = fit.predict(curve.time).to_numpy()
        np.testing.assert_allclose(curve.survival[:-1], exact[:-1], atol=0.01)
        assert curve.low.iloc[-1] < exact[-1] < curve.high.iloc[-1]


def test_a_query_and_its_reason_stay_at_the_site(new_fleet):
    fleet = new_fleet(3)
    fleet.join("east", query="SELECT secret FROM data").ends(2, 'column "secret" not found')
    fleet.serve(query="SELECT 1").ends(2, "serve cannot take --query")
    sites = [
        fleet.join(name, stay=True, query="SELECT * FROM data WHERE age > 50")
        for name in fleet.names
    ]
    sites[0].says("Waiting for the coordinator")
    rows = pd.read_csv("rows/east.csv")
    fleet.give("east", rows.assign(age=["classified", *["x"] * (len(rows) - 1)]))
    coordinator = fleet.ask("describe", run_dir="run").says("east cannot run its --query")
    sites[0].ends(2, "--query has failed")
    assert "VARCHAR" in sites[0].output and "VARCHAR" not in coordinator.output + str(audit("east"))
    fleet.give("east", rows)
    fleet.join("east", query="SELECT * FROM data WHERE age > 50").ends(saying="The run has ended")
    coordinator.ends()
    pooled, flow = (
        pd.concat(map(pd.read_csv, Path("rows").iterdir())),
        json.loads(Path("run/description.json").read_text())["flow"],
    )
    assert (flow["read"], flow["after_query"]) == (len(pooled), (pooled.age > 50).sum())


def test_without_masks_sites_have_their_own_intercepts_and_need_rows_for_each_term(new_fleet):
    fleet, frame = new_fleet(2), cohort(sites=("east", "north"))
    staying(fleet, frame)
    fleet.serve(run_dir="effects", client_effects=True, **options_for("linear")).ends()
    expected = reference_table(
        "linear", frame, "age + platelets + troponin + C(stage) + C(smoker) + C(site)"
    )
    assert_same_estimates("effects", expected.rename({"site=north": "client=north"}))
    rows = frame.dropna()
    east, north = (
        fedtrain.load_model(f"sites/{name}").predict(rows).prediction for name in fleet.names
    )
    np.testing.assert_allclose(north - east, expected.estimate["site=north"], atol=1e-3)
    many = options_for("linear") | {"num_buckets": 60, "ridge": 1}
    fleet.serve(run_dir="many", **many).ends(2, "training rows at east. A Hessian needs 3 rows")
