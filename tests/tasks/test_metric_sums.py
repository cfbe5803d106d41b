"""Each task's metrics against scikit-learn, their merging, and the coverage of their intervals."""

import collections
import functools

import numpy as np
import pandas as pd
import pytest
from scipy import signal, special, stats
from sklearn import calibration, metrics

from fedtrain.tasks import Classification, Multilabel, NextToken, Regression
from fedtrain.tasks.scoring import Scoring, ScoringSettings
from tests.tasks.samples import total_in_bins


def binary(rng, rows):
    margin = rng.normal(-0.8, 1.6, rows)
    y = (rng.random(rows) < special.expit(margin)).astype(np.int32)
    return Classification((0, 1), 1), y, np.stack([0 * margin, 1.3 * margin], 1).astype("f4")


def multiclass(rng, rows):
    logits = rng.normal(0, 1.5, (rows, 4))
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1).astype(np.int32)
    return Classification((0, 1, 2, 3)), y, logits.astype("f4")


def multilabel(rng, rows):
    logits = rng.normal(-0.5, 2, (rows, 3)) + rng.normal(size=(rows, 1))
    y = (logits + rng.logistic(size=logits.shape) > 0).astype("f4")
    return Multilabel(("a", "b", "c")), y, logits.astype("f4")


def regression(rng, rows):
    outputs = rng.normal(size=(rows, 2))
    y = outputs + rng.normal(size=(rows, 2)) * [0.5, 1] + 0.3 * rng.normal(size=(rows, 1))
    task = Regression((), 2, (5.0, 1e4), (2.0, 300.0), ("a", "b"))
    return task, y.astype("f4"), outputs.astype("f4")


def next_token(rng, rows):
    logits = rng.normal(size=(rows, 6, 7)) * rng.uniform(0, 3, (rows, 1, 1))
    y = 1 + (logits + rng.gumbel(size=logits.shape))[..., 1:].argmax(axis=2)
    y[np.arange(6) >= rng.integers(1, 7, (rows, 1))] = 0
    return NextToken((), "chars", 6, tuple("abcd")), y.astype(np.int32), logits.astype("f4")


KINDS = [binary, multiclass, multilabel, regression, next_token]


def ece_of(came_true, probability):
    shares, expected = calibration.calibration_curve(
        came_true, probability, n_bins=10, strategy="uniform"
    )
    counts = np.histogram(probability, np.linspace(0, 1, 11))[0]
    return np.average(np.abs(shares - expected), weights=counts[counts > 0])


@pytest.mark.parametrize("has_ties", [False, True])
def test_two_classes(has_ties):
    task, y, outputs = binary(np.random.default_rng(0), 300)
    outputs = outputs.round() + np.float32([0, 0.1]) if has_ties else outputs
    chance, ours = special.softmax(outputs.astype(float), 1)[:, 1], task.score(y, outputs)
    assert ours["pr_auc"] == pytest.approx(metrics.average_precision_score(y, chance))
    assert ours["brier"] == pytest.approx(metrics.brier_score_loss(y, chance))
    assert ours["ece"] == pytest.approx(ece_of(y, chance))
    lowered = task.with_thresholds((0.2,)).score(y, outputs)
    assert lowered["recall"] == pytest.approx(metrics.recall_score(y, chance >= 0.2))
    assert lowered["threshold"] == 0.2 and lowered["auc"] == ours["auc"]
    interval = stats.binomtest(round(ours["accuracy"] * 300), 300).proportion_ci(method="wilson")
    assert task.slice_sums(y, outputs).intervals()["accuracy"] == pytest.approx(interval)


def test_several_classes():
    task, y, outputs = multiclass(np.random.default_rng(0), 300)
    chances, ours = special.softmax(outputs.astype(float), 1), task.score(y, outputs)
    assert ours["pr_auc"] == pytest.approx(metrics.average_precision_score(y, chances))
    assert ours["brier"] == pytest.approx(metrics.brier_score_loss(y, chances))
    assert ours["ece"] == pytest.approx(ece_of(chances.argmax(1) == y, chances.max(1)))


def test_several_labels():
    task, y, outputs = multilabel(np.random.default_rng(0), 300)
    chances = special.expit(outputs.astype(float))
    guess, ours = (
        chances >= [0.5, 0.3, 0.8],
        task.with_thresholds((0.5, 0.3, 0.8)).score(y, outputs),
    )
    expected = {
        "micro_f1": metrics.f1_score(y, guess, average="micro"),
        "f1": metrics.f1_score(y, guess, average="macro"),
        "precision": metrics.precision_score(y, guess, average="macro"),
        "recall": metrics.recall_score(y, guess, average="macro"),
        "accuracy": metrics.accuracy_score(y, guess),
        "auc": metrics.roc_auc_score(y, chances),
        "pr_auc": metrics.average_precision_score(y, chances),
        "loss": metrics.log_loss(y.ravel(), chances.ravel()),
        "brier": metrics.brier_score_loss(y.ravel(), chances.ravel()),
        "ece": np.mean(list(map(ece_of, y.T, chances.T))),
    }
    assert {name: ours[name] for name in expected} == pytest.approx(expected)


def test_several_targets():
    task, y, outputs = regression(np.random.default_rng(0), 300)
    truth, guess = (v.astype(float) * [2, 300] + [5, 1e4] for v in (y, outputs))
    ours = task.score(y, outputs)
    assert ours["rmse"] == pytest.approx(metrics.root_mean_squared_error(truth, guess))
    assert ours["mae"] == pytest.approx(metrics.mean_absolute_error(truth, guess))
    assert ours["r2"] == pytest.approx(metrics.r2_score(truth, guess))
    assert ours["loss"] == pytest.approx(metrics.mean_squared_error(y, outputs))
    assert ours["per_target"]["b"]["r2"] == pytest.approx(
        metrics.r2_score(truth[:, 1], guess[:, 1])
    )


def test_tokens_leave_the_padding_out_and_count_an_unknown_one_as_wrong():
    task, y, outputs = next_token(np.random.default_rng(0), 100)
    labels, chances = y[y > 0], special.softmax(outputs[y > 0].astype(float), 1)
    ours, loss = task.score(y, outputs), metrics.log_loss(labels, chances, labels=range(7))
    assert (ours["num_examples"], ours["num_tokens"]) == (100, len(labels))
    assert (ours["loss"], ours["perplexity"]) == pytest.approx((loss, np.exp(loss)))
    assert (labels == 1).any()
    assert ours["accuracy"] == metrics.accuracy_score(labels, 3 + chances[:, 3:].argmax(1))


def assert_alike(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for name in theirs:
            assert_alike(ours[name], theirs[name])
    else:
        np.testing.assert_allclose(np.array(ours, float), np.array(theirs, float), rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_metric_sums_merge_to_the_whole_and_add_up_as_sums(kind, seed):
    rng = np.random.default_rng(seed)
    task, y, outputs = kind(rng, 240)
    whole = task.slice_sums(y, outputs)
    cuts = [np.sort([0, *rng.integers(240, size=3)]), [70, 150]]
    here, sent = (
        [task.slice_sums(y[p], outputs[p]) for p in np.split(rng.permutation(240), c)] for c in cuts
    )
    for merged in (functools.reduce(lambda a, b: a.merge(b), here), total_in_bins(sent)):
        assert_alike(merged.metrics(), whole.metrics())
        assert_alike(merged.intervals(), whole.intervals())


@pytest.mark.parametrize("kind", KINDS)
def test_each_groups_headline_is_that_of_its_rows(kind):
    task, y, outputs = kind(np.random.default_rng(0), 90)
    outputs[60:] = np.nan
    found = task.headline_by_group(y, outputs, pd.Categorical(np.repeat(["p", "q", "r"], 30)))
    expected = [task.score(y[i : i + 30], outputs[i : i + 30])[task.headline] for i in (0, 30)]
    np.testing.assert_allclose(found, [*expected, np.nan])


@pytest.mark.parametrize("kind", KINDS)
def test_no_rows_give_no_figures(kind):
    sums = kind(np.random.default_rng(0), 1)[0].empty_sums()
    assert sums.metrics()["loss"] is None and sums.intervals() == {}


def coverage(draw, truth, trials):
    hits = collections.Counter()
    for _ in range(trials):
        hits.update({name: int(low <= truth[name] <= high) for name, (low, high) in draw().items()})
    return {name: count / trials for name, count in hits.items()}


@pytest.mark.parametrize(
    "kind, names",
    [
        (
            binary,
            "loss accuracy brier precision recall f1 auc pr_auc specificity npv "
            "calibration_slope calibration_intercept",
        ),
        (multiclass, "loss accuracy brier precision recall f1"),
        (multilabel, "loss micro_f1 accuracy brier"),
        (regression, "loss rmse mae r2"),
        (next_token, "loss accuracy perplexity"),
    ],
)
def test_the_intervals_cover_the_truth_92_to_98_times_in_100(kind, names):
    rng = np.random.default_rng(0)
    task, y, outputs = kind(rng, 400_000)
    found = coverage(
        lambda: task.slice_sums(*kind(rng, 300)[1:]).intervals(), task.score(y, outputs), 800
    )
    assert set(found) == set(names.split())
    assert all(0.92 <= share <= 0.98 for share in found.values()), found


def test_the_intervals_of_a_forecast_allow_for_errors_that_follow_each_other():
    rng, scoring = np.random.default_rng(0), Scoring(Regression(), ScoringSettings(None, None))

    def draw():
        errors = signal.lfilter([0.6], [1, -0.8], rng.normal(size=2100))[100:, None].astype("f4")
        return scoring.results(0 * errors, errors, errors).metrics(with_intervals=True)["intervals"]

    found = coverage(draw, {"loss": 1, "rmse": 1, "mae": np.sqrt(2 / np.pi)}, 800)
    assert len(found) == 3 and all(0.92 <= share <= 0.98 for share in found.values()), found
