"""`describe` on one file, against pandas and lifelines, and the bins that sites count in."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain import UserError
from fedtrain.federation import histograms
from fedtrain.federation.local import LocalFederation
from fedtrain.main import main
from fedtrain.studies import describing
from fedtrain.tasks import small_counts
from tests.studies.cohort import by_pandas, cohort, read_description, references


def test_every_figure_equals_pandas_by_client_and_group(capsys):
    frame = cohort()
    frame.loc[:2, "ill"] = None
    frame.to_csv("rows.csv", index=False)
    flags = ["--data=rows.csv", "--client_column=site", "--group_by=ill", "--run_dir=run"]
    assert main(["describe", *flags]) == 0
    found, expected = read_description("run"), by_pandas(frame, "ill")
    header = "column,level,client,group,count,missing,mean,sd,q1,median,q3"
    assert Path("run/description.csv").read_text().startswith(header + "\n")
    pd.testing.assert_frame_equal(found.sort_index(), expected.sort_index(), rtol=1e-10, atol=0)

    share = (frame.stage == "II").sum() / frame.stage.count()
    assert f"{(frame.stage == 'II').sum()} ({share:.0%})" in capsys.readouterr().out
    page = Path("run/report.html").read_text()
    assert "The share of stage: III is" in page and "0% at east" in page
    assert "The mean of age" not in page


def test_kaplan_meier_equals_lifelines():
    frame = cohort().assign(died=lambda rows: np.where(rows.died, "Dead", "alive"))
    frame.loc[:3, "months"], frame.loc[4, "died"], frame.loc[5, "months"] = 0, None, np.nan
    fedtrain.describe(
        data=frame, label="months", event_column="died", event_value="dead", group_by="stage",
        run_dir="run",
    )  # fmt: skip
    curves = pd.read_csv("run/survival.csv").fillna({"group": ""})
    assert list(curves) == ["group", "time", "at_risk", "events", "survival", "low", "high"]
    assert list(curves.group.unique()) == ["", "I", "II", "III"]
    for name, curve in curves.groupby("group"):
        rows = frame[(frame.stage == name) | (not name)].dropna(subset=["months", "died"])
        fit = references()[1].KaplanMeierFitter().fit(rows.months, rows.died == "Dead")
        table = fit.event_table[["at_risk", "observed"]].join(
            [fit.survival_function_, fit.confidence_interval_]
        )
        expected = table[table.observed > 0].reset_index()
        np.testing.assert_allclose(curve.drop(columns="group"), expected, atol=1e-7)


def test_a_folder_is_used_again_only_for_the_same_description(train):
    cohort().assign(**{"=cmd": "<b>", "id": range(480)}).to_csv("rows.csv", index=False)
    first = fedtrain.describe(data="rows.csv", run_dir="run")
    assert first.summary["identifiers"] == ["id"]
    assert "\n'=cmd,<b>," in Path("run/description.csv").read_text()
    assert "<b>" not in Path("run/report.html").read_text()
    Path("run/report.html").unlink()
    pd.testing.assert_frame_equal(
        fedtrain.describe(data="rows.csv", run_dir="run").table, first.table
    )
    assert Path("run/report.html").exists()
    with pytest.raises(UserError, match="holds a description with another --group_by"):
        fedtrain.describe(data="rows.csv", run_dir="run", group_by="ill")
    with pytest.raises(UserError, match="holds 'rows.csv', 'run'; choose a new"):
        fedtrain.describe(data="rows.csv", run_dir=".")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"data": None}, "describe needs --data or --federation"),
        ({"data": (np.zeros((9, 2)), np.arange(9))}, "describe needs a table"),
        ({"group_by": "stgae"}, "no column 'stgae' .*Did you mean 'stage'"),
        ({"group_by": "pressure"}, "the limit is 100"),
        ({"event_column": "died"}, "--event_column needs --label"),
        ({"label": "stage", "event_column": "died"}, "must hold times as numbers"),
        ({"label": "months", "event_column": "stage"}, "Say which is the event"),
        (
            {
                "label": "troponin",
                "event_column": "died",
                "query": "SELECT -age AS troponin, died FROM data",
            },
            "below 0",
        ),
        ({"rounds": 3}, "--rounds would be ignored by describe"),
        ({"min_sites": 3}, "without --federation"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        fedtrain.describe(**{"data": cohort(), "run_dir": "run"} | options)
    assert not Path("run").exists()


def histogram_of(values, min_count):
    """Returns the bins that sites would find."""
    federation = LocalFederation()
    config = describing.config_from(
        {"data": pd.DataFrame({"x": values}), "numeric_columns": "x"}, None
    )
    federation.type_rows(config, None)
    federation.min_count = min_count
    return histograms.find(
        federation, [histograms.Variable(values.mean(), values.std(), column="x")]
    )[0]


@pytest.mark.parametrize("seed", range(6))
def test_bins_give_close_quartiles_and_cuts_with_enough_rows_between_them(seed):
    rng = np.random.default_rng(seed)
    values = [
        rng.normal(size=900),
        rng.normal(1.7e9, 40, 900).round(),
        rng.lognormal(-20, 2, 900),
        rng.poisson(2, 900) * 1.0,
        np.where(rng.random(900) < 0.6, 0, rng.exponential(1e4, 900).round(1)),
        -rng.integers(1, 9, 900) / 10,
    ][seed]
    found = histogram_of(values, 5)
    assert found.merged(5).subjects.min() >= 5 and found.rows.sum() == 900
    for level in (0.25, 0.5, 0.75):
        low, high = np.quantile(values, [level - 0.015, level + 0.015])
        assert low - 1e-12 * abs(low) <= found.quantile(level, 5) <= high + 1e-12 * abs(high)
    steps = np.array(found.steps(32, 5))
    assert np.bincount(steps.searchsorted(values), minlength=len(steps) + 1).min() >= 5
    design = np.column_stack(
        [np.ones(900), (values - values.mean()) / values.std(), values[:, None] > steps]
    )
    assert np.linalg.matrix_rank(design) == design.shape[1]


def test_a_value_that_stands_alone_is_not_located():
    values = np.append(np.random.default_rng(0).normal(55, 9, 400).round(), 230)
    found = histogram_of(values, 5)
    assert found.rows[-1] == 1 and found.highs[-1] - found.lows[-1] >= values.std()
    assert max(found.cuts([1.0], 5)) < 100


def test_no_withheld_count_follows_from_the_total():
    rng = np.random.default_rng(0)
    for counts in rng.poisson([0.5, 3, 6, 40, 0], (300, 5)):
        hidden = counts[is_hidden := small_counts.to_withhold(counts, counts, 5)]
        assert not small_counts.are_small(counts[~is_hidden], 5).any() and hidden.all()
        assert is_hidden.any() == small_counts.are_small(counts, 5).any()
        assert not len(hidden) or (len(hidden) > 1 and hidden.sum() >= 5)
