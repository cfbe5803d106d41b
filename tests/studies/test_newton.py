"""--backend=newton on one file, against statsmodels, lifelines and scikit-learn."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score

import fedtrain
from fedtrain import RunError, UserError
from fedtrain.tasks.survival import Survival
from tests.studies.cohort import (
    FEATURES,
    FORMULA,
    MODELS,
    assert_same_estimates,
    cohort,
    options_for,
    reference_fit,
    reference_table,
    references,
)


def estimates(result):
    return pd.read_csv(result.run_dir / "coefficients.csv", index_col="term")


def in_reference_units(frame):
    return frame.assign(platelets=frame.platelets / 1e11, troponin=frame.troponin * 1e5)


@pytest.mark.parametrize("model", MODELS)
def test_estimates_errors_and_predictions_equal_the_references(train, model):
    frame = cohort()
    result = train(data=frame, client_column="site", **options_for(model))
    assert_same_estimates(result.run_dir, reference_table(model, frame))

    complete = frame.dropna().reset_index(drop=True)
    assert result.summary["data"]["flow"]["left_out"] == {"missing_feature": 480 - len(complete)}
    assert result.summary["train"]["num_examples"] == len(complete)
    assert result.test["num_examples"] == 0 and not result.summary["stopped_early"]
    assert "Metrics on training rows" in (result.run_dir / "report.html").read_text()

    found, fit = fedtrain.load_model(result.run_dir).predict(complete), reference_fit(model, frame)
    if model == "cox":
        expected = fit.predict_log_partial_hazard(in_reference_units(complete)).sort_index()
        np.testing.assert_allclose(np.log(found.risk), expected - expected.mean(), atol=1e-5)
    else:
        column = "probability_yes" if model == "logistic" else "prediction"
        np.testing.assert_allclose(found[column], fit.fittedvalues, rtol=1e-5)


@pytest.mark.parametrize(
    "model, weights, clusters",
    [
        ("logistic", "weight", None),
        ("cox", "weight", "patient"),
        *(
            pytest.param(model, *kind, marks=pytest.mark.slow)
            for model in MODELS
            for kind in (("weight", None), (None, "patient"), ("weight", "patient"))
            if (model, *kind) not in (("logistic", "weight", None), ("cox", "weight", "patient"))
        ),
    ],
)
def test_weights_and_subjects_give_robust_errors(train, model, weights, clusters):
    frame, rng = cohort().drop(columns="site"), np.random.default_rng(1)
    frame["months"] += rng.random(len(frame))  # lifelines' robust errors do not allow for ties.
    more = {"weight": rng.uniform(20, 300, len(frame)), "patient": rng.integers(90, size=480)}
    frame = frame.assign(**{name: more[name] for name in (weights, clusters) if name})
    result = train(data=frame, weight_column=weights, subject_column=clusters, **options_for(model))
    expected = reference_table(model, frame, weights=weights, clusters=clusters)
    assert_same_estimates(result.run_dir, expected)
    assert result.summary["fit"]["errors"] == ("clustered by subject" if clusters else "robust")


def test_with_ties_a_rows_score_is_how_much_its_weight_moves_the_gradient():
    rng = np.random.default_rng(0)
    y = np.column_stack([np.sort(rng.integers(6, size=40)), rng.random(40) < 0.7, np.zeros(40)])
    x, at, cox = rng.normal(size=(40, 2)), np.array([0.4, -0.7]), Survival().likelihood()
    scores = cox.derivatives(x, y, np.ones(40), at).scores()
    moved = [
        cox.derivatives(x, y, 1 + 1e-6 * row, at).gradient
        - cox.derivatives(x, y, 1 - 1e-6 * row, at).gradient
        for row in np.eye(40)
    ]
    np.testing.assert_allclose(scores, np.array(moved) / 2e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["rossi", pytest.param("lung", marks=pytest.mark.slow)])
def test_cox_on_published_data_with_its_survival_and_concordance(train, name):
    lifelines = references()[1]
    from lifelines import datasets

    frame = getattr(datasets, f"load_{name}")()
    time, event = ("week", "arrest") if name == "rossi" else ("time", "status")
    frame = frame.drop(columns=["inst", "meal.cal"], errors="ignore").dropna()
    result = train(data=frame, backend="newton", label=time, event_column=event)
    fit = lifelines.CoxPHFitter().fit(frame, time, event, fit_options={"precision": 1e-12})
    gaps = (estimates(result).estimate - fit.params_) / fit.standard_errors_
    assert gaps.abs().max() < 1e-3
    assert result.summary["train"]["c_index"] == pytest.approx(fit.concordance_index_, abs=1e-4)

    model, times = fedtrain.load_model(result.run_dir), np.sort(frame[time])[[20, 60, -1]]
    found = model.predict(frame, at_times=times).filter(like="survival_")
    np.testing.assert_allclose(found, fit.predict_survival_function(frame, times).T, atol=1e-5)
    with pytest.raises(UserError, match="knows the hazard only up to"):
        model.predict(frame, at_times=5000)


def test_references_client_effects_and_terms_for_missing_values(train):
    frame = cohort()
    result = train(
        data=frame, client_column="site", client_effects=True, missing="indicator",
        reference="stage:II,site:south,smoker:yes", **options_for("logistic"),
    )  # fmt: skip
    filled = frame.assign(
        age=frame.age.fillna(frame.age.mean()),
        no_age=1.0 * frame.age.isna(),
        stage=frame.stage.fillna("(missing)"),
    )
    formula = (
        "age + no_age + platelets + troponin + C(stage, Treatment('II')) + "
        "C(site, Treatment('south')) + C(smoker, Treatment('yes'))"
    )
    expected = reference_table("logistic", filled, formula)
    names = {"no_age": "age=(missing)", "smoker=no": "smoker=false"}
    assert_same_estimates(result.run_dir, expected.rename(names))

    # Each row is scored with its client's intercept, and the export has their mean.
    fitted = reference_fit("logistic", filled, formula).fittedvalues
    auc = roc_auc_score(frame.ill == "yes", fitted)
    assert result.summary["train"]["auc"] == pytest.approx(auc, abs=1e-4)
    own = frame.site.map(expected.estimate.rename(lambda term: term[5:])).fillna(0)
    found = fedtrain.load_model(result.run_dir).predict(frame).probability_yes
    log_odds = np.log(fitted / (1 - fitted)) - own + own.mean()
    np.testing.assert_allclose(np.log(found / (1 - found)), log_odds, atol=1e-4)


@pytest.mark.parametrize("model", ["logistic", pytest.param("linear", marks=pytest.mark.slow)])
def test_ridge_equals_scikit_learn_on_the_encoded_inputs(train, model):
    frame = cohort().dropna().drop(columns="site")
    found = estimates(train(data=frame, ridge=30, **options_for(model)))
    numbers = frame[FEATURES[:3]].assign(**{"smoker=true": frame.smoker == "yes"}).astype(float)
    x = ((numbers - numbers.mean()) / numbers.std(ddof=0)).assign(
        **{f"stage={level}": 1.0 * (frame.stage == level) for level in ("II", "III")}
    )
    if model == "logistic":
        # Rows that weigh a thirtieth make the default penalty one of 30, in every release.
        fit = LogisticRegression(tol=1e-10).fit(x, frame.ill, np.full(len(x), 1 / 30))
    else:
        fit = Ridge(alpha=30).fit(x, frame.pressure)
    expected = np.ravel(fit.coef_) / numbers.std(ddof=0).reindex(x.columns, fill_value=1)
    np.testing.assert_allclose(found.estimate[x.columns], expected, rtol=1e-4)
    assert found[["std_error", "p_value", "low", "high"]].isna().all(axis=None)


def bent(rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"sodium": rng.normal(140, 5, rows).round(), "sex": rng.integers(2, size=rows)}
    )
    frame["dose"] = np.where(rng.random(rows) < 0.7, 0, rng.exponential(9, rows).round(1))
    score = (frame.sodium - 140) ** 2 / 25 - 1.5 + (frame.dose > 0)
    return frame.assign(y=rng.logistic(size=rows) < score), score


@pytest.mark.charts
def test_steps_with_a_chosen_ridge_fit_a_bent_effect_and_go_into_every_format(train):
    (frame, _), (test, truth) = bent(3000, 0), bent(3000, 1)
    result = train(
        data=frame, test_data=test, label="y", backend="newton", num_buckets=16, ridge="auto"
    )
    straight = LogisticRegression().fit(frame.drop(columns="y"), frame.y)
    of_a_line = roc_auc_score(test.y, straight.decision_function(test.drop(columns="y")))
    assert result.test["auc"] > max(roc_auc_score(test.y, truth) - 0.02, of_a_line + 0.1)
    assert 0 < result.summary["fit"]["ridge"] < 1000
    assert "Effect of sodium" in (result.run_dir / "report.html").read_text()

    # The table alone gives the model's predictions.
    terms = estimates(result).estimate
    assert "dose>0" in terms and not terms.index.str.startswith("sex>").any()
    log_odds = sum(test.eval(t) * v for t, v in terms.drop("intercept").items()) + terms.intercept
    model = fedtrain.load_model(result.run_dir)
    found = model.predict(test).probability_True
    np.testing.assert_allclose(found, 1 / (1 + np.exp(-log_odds)), atol=1e-5)
    assert model.export("onnx", "model.onnx").exists()


def test_steps_without_a_penalty_equal_statsmodels(train):
    frame = cohort().drop(columns="site").dropna()
    result = train(data=frame, num_buckets=3, **options_for("linear"))
    steps = [term for term in estimates(result).index if ">" in term]
    assert [term.split(">")[0] for term in steps] == [*np.repeat(FEATURES[:3], 2)]
    marks = {f"step{n}": 1.0 * frame.eval(term) for n, term in enumerate(steps)}
    np.testing.assert_allclose([m.mean() for m in marks.values()], [2 / 3, 1 / 3] * 3, atol=0.04)
    expected = reference_table("linear", frame.assign(**marks), "+".join([FORMULA, *marks]))
    assert_same_estimates(result.run_dir, expected.rename(dict(zip(marks, steps))))


def test_flat_arrays_and_a_split(train):
    rng = np.random.default_rng(0)
    x = rng.normal(100, 5, (200, 3)).astype(np.float32)
    y = x.astype(float) @ [1, -2, 0.5] + 7
    result = train(data=(x, y), backend="newton", test_fraction=0.2, validation_fraction=0.1)
    np.testing.assert_allclose(estimates(result).estimate, [7, 1, -2, 0.5], atol=1e-6)
    assert result.test["num_examples"] == 40 and "train" not in result.summary
    assert result.summary["validation"]["num_examples"] == 20


class Killed(fedtrain.Callback):
    def on_record(self, record):
        if record["step"] == 3:
            raise KeyboardInterrupt


def test_it_resumes_exactly_and_an_unfinished_fit_is_an_error(train):
    options = {"data": cohort().drop(columns="site"), **options_for("poisson")}
    whole = train(**options)
    with pytest.raises(RunError, match="has not converged after 1 step"):
        train(run_dir="cut", steps=1, **options)
    assert not Path("cut/export").exists() and not Path("cut/summary.json").exists()
    with pytest.raises(KeyboardInterrupt):
        train(run_dir="cut", callbacks=[Killed()], **options)
    resumed = train(run_dir="cut", **options)
    table = (whole.run_dir / "coefficients.csv").read_text()
    assert Path("cut/coefficients.csv").read_text() == table and resumed.step == whole.step
    Path("cut/coefficients.csv").unlink()
    assert train(run_dir="cut", **options).step == whole.step
    assert Path("cut/coefficients.csv").read_text() == table


def separated(model):
    frame = cohort().drop(columns="site")
    is_third = frame.stage == "III"
    return frame.assign(
        ill=frame.ill.mask(is_third, "yes"),
        falls=frame.falls * ~is_third,
        died=frame.died * ~is_third,
    )


@pytest.mark.parametrize("model", ["logistic", "poisson", "cox"])
def test_separation_is_refused_by_its_term(fit, model):
    with pytest.raises(UserError, match="separation in 'stage=III':"):
        fit(data=separated(model), **options_for(model))


def test_after_a_refusal_the_folder_takes_a_ridge(train):
    frame = cohort().drop(columns="site").assign(ill=lambda rows: rows.platelets > 2e11)
    with pytest.raises(UserError, match="separation in .*'platelets'"):
        train(run_dir="run", data=frame, **options_for("logistic"))
    assert (
        train(run_dir="run", data=frame, ridge=1, **options_for("logistic")).summary["train"]["auc"]
        > 0.99
    )


def test_one_extreme_value_is_no_separation(train):
    frame = cohort().drop(columns="site").dropna().reset_index(drop=True)
    frame.loc[0, ["age", "ill"]] = 6e7, "yes"
    result = train(data=frame, **options_for("logistic"))
    assert_same_estimates(result.run_dir, reference_table("logistic", frame[1:]))


IMAGES = (np.zeros((30, 4, 4), np.float32), np.arange(30) % 2)
REFUSALS = [
    (lambda f: f.assign(months_old=12 * f.age), {}, "collinearity in 'age', 'months_old':"),
    (lambda f: f.assign(late=f.stage == "III"), {}, "collinearity in 'stage=III', 'late=true':"),
    (lambda f: f.assign(ward=3), {}, "Column 'ward' is empty or constant"),
    (lambda f: f.assign(ward=np.nan), {}, r"All 480 rows lack some feature \('ward' in 480"),
    (lambda f: f.assign(note="feels well"), {"text_columns": "note"}, "column 'note'.*free text"),
    (lambda f: f.assign(ill=f.site), {}, "fits two classes, but the label has 3"),
    (lambda f: IMAGES, {"label": None, "ignore_columns": None}, "cannot fit images"),
    (lambda f: f, {"label": "age,platelets"}, "one --label at a time"),
    (lambda f: f, {"model": "mlp"}, "fits only --model=linear"),
    (lambda f: f, {"learning_rate": 0.1}, "--learning_rate would be ignored"),
    (lambda f: f, {"class_weights": "balanced"}, "--class_weights would be ignored"),
    (lambda f: f, {"reference": "stage:IV"}, "--reference names 'IV'"),
    (lambda f: f, {"reference": "age:60"}, "'age' is none of the categories"),
    (lambda f: f, {"client_effects": True}, "--client_effects needs clients"),
    (lambda f: f, {"ridge": -1}, "--ridge must be auto, or a number"),
    (lambda f: f, {"backend": "fedavg", "ridge": 1}, "--ridge would be ignored"),
]


@pytest.mark.parametrize(
    "change, options, message", REFUSALS, ids=[each[2][:30] for each in REFUSALS]
)
def test_what_it_cannot_fit_is_refused_by_name(change, options, message):
    with pytest.raises(UserError, match=message):
        fedtrain.train(run_dir="run", data=change(cohort()), **options_for("logistic") | options)
    assert not Path("run/run.json").exists()


def test_cox_refuses_what_its_strata_absorb(fit):
    frame = cohort().assign(teaching=lambda rows: 1.0 * (rows.site == "north"))
    with pytest.raises(UserError, match="collinearity in 'teaching':"):
        fit(data=frame, client_column="site", **options_for("cox"))
    with pytest.raises(UserError, match="each client has its own baseline"):
        fit(data=frame, client_column="site", client_effects=True, **options_for("cox"))
