import functools
import json

import numpy as np
import pytest
from sklearn import metrics as sk

from fedtrain.tasks import Classification, Regression
from fedtrain.tasks.classification import probabilities
from tests.tasks.samples import total_in_bins


def classification_metrics(labels, logits, classes, positive):
    return Classification(tuple(classes), positive).score(labels, logits)


def regression_metrics(truth, predicted):
    return Regression(width=truth.shape[1]).score(truth, predicted)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("classes, positive", [(2, 1), (2, 0), (5, None)])
def test_classification_equals_scikit_learn(seed, classes, positive):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(60) % classes)
    logits = rng.normal(size=(60, classes)).round(seed % 3)  # rounding makes ties
    logits[:, -1] -= 9 * (seed == 0)  # a class that is never predicted
    ours = classification_metrics(labels, logits, list(range(classes)), positive)
    predicted, p = logits.argmax(axis=1), probabilities(logits)
    how = {"average": "macro"} if positive is None else {"average": "binary", "pos_label": positive}
    expected = sk.precision_recall_fscore_support(labels, predicted, zero_division=0, **how)[:3]
    assert [ours["precision"], ours["recall"], ours["f1"]] == pytest.approx(expected)
    assert ours["accuracy"] == pytest.approx(sk.accuracy_score(labels, predicted))
    assert ours["loss"] == pytest.approx(sk.log_loss(labels, p))
    assert ours["confusion_matrix"] == sk.confusion_matrix(labels, predicted).tolist()
    if positive is None:
        assert ours["auc"] == pytest.approx(sk.roc_auc_score(labels, p, multi_class="ovr"))
    else:
        assert ours["auc"] == pytest.approx(sk.roc_auc_score(labels == positive, p[:, positive]))
    counts = [[c["tn"], c["fp"], c["fn"], c["tp"]] for c in ours["per_class"].values()]
    assert counts == sk.multilabel_confusion_matrix(labels, predicted).reshape(-1, 4).tolist()


def test_logits_near_zero_are_not_taken_for_probabilities():
    logits = np.array([[0, 0.2], [0, -0.2]])
    assert classification_metrics(np.array([1, 0]), logits, "ab", 1)["accuracy"] == 1.0


def test_the_macro_mean_covers_present_and_unseen_classes():
    labels, logits = np.array([0, 0, 1, 4]), np.eye(4)[[0, 1, 1, 1]]
    ours = classification_metrics(labels, logits, "abcd", None)
    assert ours["accuracy"] == 0.5
    assert ours["f1"] == pytest.approx(sk.f1_score(labels, [0, 1, 1, 1], average="macro"))


def test_regression_equals_scikit_learn():
    truth, predicted = np.random.default_rng(0).normal(size=(2, 40, 3))
    ours = regression_metrics(truth, predicted)
    names = {
        "loss": sk.mean_squared_error,
        "rmse": sk.root_mean_squared_error,
        "mae": sk.mean_absolute_error,
        "r2": sk.r2_score,
    }
    for name, function in names.items():
        assert ours[name] == pytest.approx(function(truth, predicted))


def test_undefined_figures_are_null():
    one_class = classification_metrics(np.zeros(3, int), np.zeros((3, 2)), "ab", 1)
    empty = classification_metrics(np.zeros(0, int), np.zeros((0, 2)), "ab", 1)
    constant = regression_metrics(np.ones((3, 1)), np.zeros((3, 1)))
    assert (one_class["auc"], empty["accuracy"], constant["r2"]) == (None, None, None)
    json.dumps([one_class, empty, constant], allow_nan=False)


@pytest.mark.parametrize("seed", range(20))
def test_the_merge_of_tallies_is_the_tally_of_the_whole(seed):
    """Some parts are empty, and the last class is one that training never saw."""
    rng = np.random.default_rng(seed)
    outputs = rng.normal(size=(80, 3)).round(1)
    parts = np.split(rng.permutation(80), np.sort(rng.integers(0, 81, 2 + seed)))
    for task, y, width in (
        (Classification(tuple("abc")), rng.integers(0, 4, 80), 3),
        (Classification(tuple("ab"), positive=0), rng.integers(0, 2, 80), 2),
        (Regression(width=3, mean=1e6, scale=7.0), rng.normal(size=(80, 3)), 3),
    ):
        parts_sums = [task.slice_sums(y[rows], outputs[rows, :width]) for rows in parts]
        merged = functools.reduce(lambda a, b: a.merge(b), parts_sums).metrics()
        for name, value in task.slice_sums(y, outputs[:, :width]).metrics().items():
            assert merged[name] == (pytest.approx(value) if isinstance(value, float) else value)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("min_count", [1, 5, 40])
def test_binned_tallies_add_up_to_the_whole_within_their_uncertainty(classes, min_count):
    rng = np.random.default_rng(classes + min_count)
    task = Classification(tuple(range(classes)), positive=1 if classes == 2 else None)
    y = rng.integers(classes, size=400)
    outputs = (rng.normal(size=(400, classes)) + np.eye(classes)[y]).astype(np.float32)
    outputs[:5] *= 1000  # These are sure beyond double precision.
    parts = [task.slice_sums(y[rows], outputs[rows]) for rows in np.split(np.arange(400), [1, 90])]
    merged = total_in_bins(parts, min_count)
    assert merged.ranking.rows.sum(axis=1).min() >= min_count
    binned, exact = merged.metrics(), task.score(y, outputs)
    assert abs(binned.pop("auc") - exact.pop("auc")) <= merged.uncertainties()["auc"] + 1e-12
    assert (merged.uncertainties()["auc"] < 1e-3) == (min_count == 1)
    bound = merged.uncertainties()["pr_auc"]
    assert abs(binned.pop("pr_auc") - exact.pop("pr_auc")) <= bound + 1e-12
    assert binned.pop("ece") == pytest.approx(
        exact.pop("ece"), abs=1e-6 if min_count == 1 else 0.05
    )
    for name in ("loss", "brier", *("calibration_slope", "calibration_intercept") * (classes == 2)):
        assert binned.pop(name) == pytest.approx(exact.pop(name))
    assert binned == exact


def test_a_regression_tally_is_whole_as_sums():
    rng, task = np.random.default_rng(0), Regression(width=2, mean=3.0, scale=2.0)
    y, outputs = rng.normal(size=(2, 50, 2)).astype(np.float32)
    assert total_in_bins([task.slice_sums(y, outputs)]).metrics() == task.score(y, outputs)
