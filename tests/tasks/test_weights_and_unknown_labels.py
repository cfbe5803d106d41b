"""A weight of n is n copies of a row, and a label that is not known counts nowhere."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model, metrics

import fedtrain
from fedtrain import tasks
from fedtrain.tasks.label_statistics import LabelStatistics
from tests.helpers import NO_SPLIT, assert_close, slow, weights
from tests.tasks.samples import OTHER_BACKENDS, only, tagged
from tests.training import prepare


def weighted(seed, rows=50):
    """The weights depend on the site and the label, and the rows of weight 0 are odd."""
    frame, rng = tagged(rows, seed), np.random.default_rng(seed)
    frame["w"] *= 1 + 3 * (frame.site == "east") + frame.calm
    frame.loc[rng.random(rows) < 0.2, "v"] = np.nan
    frame.loc[frame.w == 0, ["u", "kind", "noise", "height"]] = [9999, "odd", np.nan, -5]
    return frame, frame.loc[frame.index.repeat(frame.w)]


BY_SITE = {"client_column": "site", "local_epochs": 3}


@pytest.mark.parametrize(
    "seed, label, options",
    [
        (0, "height", BY_SITE),
        (1, "calm", {**BY_SITE, "class_weights": "balanced", "backend": "fedprox"}),
        slow(2, "calm,loud", {**BY_SITE, "weighting": "uniform"}),
        (3, "height,price", {"partition": "iid", "num_clients": 4, "learning_rate": 0.1}),
        slow(4, "calm", {"partition": "dirichlet", "num_clients": 3}),
        slow(5, "height", {**BY_SITE, "fast_paths": False, "algorithm": "scaffold"}),
        slow(8, "calm", {**BY_SITE, "algorithm": "qffl"}),
        slow(6, "height", {"backend": "estimator"}),
        slow(7, "height", {"backend": "parameter_server", "num_workers": 1}),
    ],
)
def test_integer_weights_are_copied_rows(seed, label, options, fit):
    frame, copied = weighted(seed)
    names = [*label.split(","), *["site"] * ("client_column" in options)]
    is_central = options.get("backend") in ("estimator", "parameter_server")
    shared = {"label": label, **NO_SPLIT, **options, "steps" if is_central else "rounds": 4}
    each = [
        {"data": only(frame, *names, "w"), "weight_column": "w", "batch_size": (frame.w > 0).sum()},
        {"data": only(copied, *names), "batch_size": len(copied)},
    ]
    ours, theirs = (prepare(fedtrain.Config.from_options(**shared, **own))[0] for own in each)
    for a, b in zip(
        (*ours.schema.columns, ours.schema.task),
        (*theirs.schema.columns, theirs.schema.task),
        strict=True,
    ):
        for field in dataclasses.fields(a):
            found, expected = getattr(a, field.name), getattr(b, field.name)
            is_numeric = field.name in ("missing", "mean", "scale", "quantiles")
            assert found == (pytest.approx(expected, 1e-9, 1e-9) if is_numeric else expected)
    assert_close(*(weights(fit(**shared, **own)) for own in each))


def test_a_word_of_a_text_with_the_weight_2_is_in_two_texts():
    frame = pd.DataFrame({"t": ["a dog", "a cat", "a cow", "a cow"], "y": [0, 1, 0, 1]})
    options = {"label": "y", "text_columns": "t", "model": "gru", "weight_column": "w", **NO_SPLIT}
    data = prepare(fedtrain.Config.from_options(data=frame.assign(w=[2, 1, 0, 0]), **options))[0]
    assert data.schema.tokenizer.vocabulary == ("a", "dog")


def test_rows_of_weight_0_change_nothing(train):
    x = np.random.default_rng(0).normal(size=400)
    frame = pd.DataFrame({"x": x, "y": 3 * x + 1, "w": np.arange(400) % 20 > 0}).astype(float)
    frame.loc[frame.w == 0, "x"] = 9999
    run = train(data=frame, label="y", weight_column="w", rounds=20)
    assert run.test["r2"] > 0.999
    assert_close(
        weights(run), weights(train(data=frame[frame.w > 0][["x", "y"]], label="y", rounds=20))
    )


def with_unknown(frame, *labels):
    """Each label is unknown in a third of the rows, and the first in all rows of one site."""
    frame, rng = (
        only(frame, *labels, "site").astype(dict.fromkeys(labels, float)),
        np.random.default_rng(0),
    )
    for label in labels:
        frame.loc[rng.random(len(frame)) < 1 / 3, label] = np.nan
    frame.loc[frame.site == "west", labels[0]] = np.nan
    return frame


def squared(y, outputs):
    return ((y - outputs) ** 2)[:, 0] / 2 + ((y - outputs) ** 2)[:, 1] / 2


@pytest.mark.parametrize("options", [{}, slow({"fast_paths": False}), slow({"loss": squared})])
def test_each_target_reaches_least_squares_on_its_known_rows(options, train):
    frame = with_unknown(tagged(200), "height", "price").drop(columns=["site", "kind"])
    frame["height"] += np.random.default_rng(1).normal(size=200)
    run = train(
        data=frame, label="height,price", num_clients=1, batch_size=0, local_epochs=100, rounds=3,
        learning_rate=0.5, **NO_SPLIT, **options,
    )  # fmt: skip
    model = fedtrain.load_model(run.run_dir)
    predicted, found = model.predict(frame), model.evaluate(frame)["per_target"]
    for label in ("height", "price"):
        known = frame.dropna(subset=label)
        x, ours = known[["u", "v", "noise"]], predicted[f"prediction_{label}"][known.index]
        expected = linear_model.LinearRegression().fit(x, known[label]).predict(x)
        np.testing.assert_allclose(ours, expected, rtol=1e-4)
        assert found[label]["r2"] == pytest.approx(metrics.r2_score(known[label], ours), 1e-5)
        assert found[label]["mae"] == pytest.approx(np.abs(known[label] - ours).mean(), 1e-3)


@pytest.mark.parametrize("options", [{"rounds": 5}, *OTHER_BACKENDS])
def test_the_known_labels_of_a_row_count(options, train):
    frame, labels = with_unknown(tagged(300), "calm", "rare"), ["calm", "rare"]
    run = train(data=frame, label="calm,rare", client_column="site", **options)
    rows = frame.dropna(subset=labels, how="all")
    assert sum(run.summary["data"]["rows"].values()) == len(rows)
    assert len(pd.read_csv(run.run_dir / "clients.csv")) == 3 and run.test["auc"] > 0.8
    assert np.isfinite([record["train"]["loss"] for record in run.history]).all()

    model = fedtrain.load_model(run.run_dir)
    found, truth = model.evaluate(frame), rows[labels].to_numpy()
    scores = model.predict(rows)[["probability_calm", "probability_rare"]].to_numpy()
    known = ~np.isnan(truth)
    each = [(truth[known[:, k], k], scores[known[:, k], k]) for k in range(2)]
    assert found["auc"] == pytest.approx(np.mean([metrics.roc_auc_score(*p) for p in each]))
    assert found["loss"] == pytest.approx(metrics.log_loss(truth[known], scores[known]), 1e-5)
    assert found["micro_f1"] == pytest.approx(metrics.f1_score(truth[known], scores[known] >= 0.5))
    tn = metrics.confusion_matrix(each[0][0], each[0][1] >= 0.5)[0, 0]
    assert found["per_class"]["calm"]["tn"] == tn


def test_an_interval_of_a_partly_known_target_is_that_of_its_known_rows():
    y, outputs = np.random.default_rng(0).normal(size=(2, 400, 2)).astype(np.float32)
    y[100:] = np.nan
    task = tasks.Regression.fit(LabelStatistics.of(y.astype(float)), standardise=False)
    ours, theirs = (task.metric_sums(y[:n], outputs[:n]).intervals() for n in (400, 100))
    for name in ("rmse", "mae", "r2"):
        np.testing.assert_allclose(ours[name], theirs[name], atol=2e-3)


def test_a_label_that_no_row_has_is_refused(fit):
    with pytest.raises(fedtrain.UserError, match="'rare' has no value in any training row"):
        fit(data=only(tagged(40), "calm").assign(rare=np.nan), label="calm,rare")
