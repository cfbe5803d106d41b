"""`evaluate` with groups and a report, and the metrics of a clinical validation."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import fedtrain
from fedtrain import UserError, tasks
from fedtrain.main import main
from tests.studies.cohort import cohort, options_for, references


def sums_of(truth, log_odds):
    outputs = np.column_stack([0 * log_odds, log_odds])
    return tasks.of_classes("01").metric_sums(truth.astype(np.int32), outputs)


def test_calibration_equals_statsmodels_and_the_shares_scikit_learn():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(0.5, 2, 400)
    rows = pd.DataFrame({"y": 1 * (rng.logistic(size=400) < 0.6 * log_odds - 1), "x": log_odds})
    sums = sums_of(rows.y.to_numpy(), log_odds)
    found, ranges, formulas = sums.metrics(), sums.intervals(), references()[0]
    fits = {
        "calibration_slope": formulas.logit("y ~ x", rows).fit(disp=0),
        "calibration_intercept": formulas.logit("y ~ 1", rows, offset=rows.x).fit(disp=0),
    }
    for name, fit in fits.items():
        assert found[name] == pytest.approx(fit.params.iloc[-1], abs=1e-7)
        assert ranges[name] == pytest.approx(fit.conf_int().iloc[-1].tolist(), abs=1e-5)

    from statsmodels.stats.proportion import proportion_confint

    tn, fp, fn, _ = metrics.confusion_matrix(rows.y, log_odds > 0).ravel()
    for name, trials in (("specificity", tn + fp), ("npv", tn + fn)):
        assert found[name] == pytest.approx(tn / trials)
        assert ranges[name] == pytest.approx(proportion_confint(tn, trials, method="wilson"))

    cuts = np.array([0.1, 0.35, 0.8])
    treated = (1 / (1 + np.exp(-log_odds)))[:, None] >= cuts
    benefits = (rows.y @ treated - (1 - rows.y) @ treated * cuts / (1 - cuts)) / 400
    np.testing.assert_allclose(sums.ranking.levels(0).net_benefits(cuts), benefits, atol=0.011)


@pytest.mark.parametrize(
    "truth, log_odds, is_defined",
    [
        ([0, 0, 1, 1], [-2, -1, 1, 2], [False, True]),
        ([0, 1, 0, 1], [1, 1, 1, 1], [False, True]),
        ([1, 1, 1, 1], [-2, -1, 1, 2], [False, False]),
        ([0, 1, 0, 1], [-900, -800, 800, 900], [True, True]),
        ([0, 1, 0, 1], [np.nan] * 4, [False, False]),
    ],
)
def test_a_calibration_that_has_no_finite_fit_is_undefined(truth, log_odds, is_defined):
    found = sums_of(np.array(truth), np.array(log_odds, float)).metrics()
    assert [found[f"calibration_{n}"] is not None for n in ("slope", "intercept")] == is_defined


@pytest.mark.charts
def test_groups_clients_and_the_report(train, capsys):
    run = train(data=cohort(), client_column="site", missing="indicator", **options_for("logistic"))
    frame = cohort(seed=1).assign(**{"Older <b>": lambda rows: rows.age > 60})
    frame.loc[:6, "ill"] = None
    frame.to_csv("other.csv", index=False)
    flags = [f"--run_dir={run.run_dir}", "--data=other.csv", "--output=out", "--json"]
    assert main(["evaluate", *flags, "--group_by=Older <b>"]) == 0
    printed, model = json.loads(capsys.readouterr().out), fedtrain.load_model(run.run_dir)

    groups = printed["test"].pop("groups")
    assert printed["test"] == model.evaluate(frame) and printed["groups"] == groups
    assert groups == {str(name): model.evaluate(rows) for name, rows in frame.groupby("Older <b>")}
    summary = json.loads(Path("out/summary.json").read_text())
    assert summary["test"] == printed["test"] | {"groups": groups}
    assert summary["data"]["flow"]["left_out"] == {"no_label": 7}
    known = frame.dropna(subset="ill")
    is_right = model.predict(known).prediction == known.ill
    clients = pd.read_csv("out/clients.csv", index_col="client")
    np.testing.assert_allclose(clients.accuracy, is_right.groupby(known.site).mean())
    page = Path("out/report.html").read_text()
    assert "Decision curve" in page and "By Older &lt;b&gt;" in page

    stored = (run.run_dir / "summary.json").read_text()
    with pytest.raises(UserError, match="choose a new or empty --output"):
        fedtrain.evaluate(run.run_dir, data=frame, output=run.run_dir)
    with pytest.raises(UserError, match="no column 'sex' .--group_by"):
        fedtrain.evaluate(run.run_dir, data=frame, group_by="sex")
    with pytest.raises(UserError, match="--at_times would be ignored"):
        model.predict(frame, at_times=3)
    assert (run.run_dir / "summary.json").read_text() == stored
