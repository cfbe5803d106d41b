"""--threshold, --select_by, and the warning about a class that is never predicted."""

import numpy as np
import pytest
from sklearn import metrics

import fedtrain
from fedtrain.bridge import tf
from fedtrain.tasks import Classification, thresholds
from tests.tasks.samples import OTHER_BACKENDS, only, tagged
from tests.tasks.test_metric_sums import binary


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rule", ["f1", "recall:0.9", "recall:1", "precision:0.8"])
def test_a_rule_takes_the_best_point_of_scikit_learns_curve(rule, seed):
    task, y, outputs = binary(np.random.default_rng(seed), 200)
    ours = thresholds.chosen(task, rule, task.slice_sums(y, outputs)).score(y, outputs)
    precision, recall, _ = metrics.precision_recall_curve(y, outputs[:, 1].astype(float))
    if rule == "f1":
        assert ours["f1"] == pytest.approx(max(2 * precision * recall / (precision + recall)))
    elif rule == "precision:0.8":
        assert ours["precision"] >= 0.8 and ours["recall"] == max(recall[precision >= 0.8])
    else:
        least = min(recall[recall >= float(rule[7:])])
        assert (ours["recall"], ours["precision"]) == (least, max(precision[recall == least]))


def test_a_recall_that_rests_on_few_rows_says_how_far_it_may_be_off(caplog):
    task = Classification((0, 1), 1)
    for positives, is_told in ((500, False), (50, True)):
        y, outputs = np.arange(2 * positives) % 2, np.random.default_rng(0).normal(size=(1000, 2))
        thresholds.chosen(task, "recall:0.8", task.slice_sums(y, outputs[: len(y)]))
        assert bool(caplog.text) == is_told
    assert "50 validation rows of '1'" in caplog.text and "off by 0.11" in caplog.text


def test_a_rule_that_cannot_be_met_says_so(caplog):
    task, outputs = Classification((0, 1), 1), np.float32([[0, 3], [0, 2], [0, 1]])
    thresholds.chosen(task, "precision:0.9", task.slice_sums(np.int32([0, 1, 0]), outputs))
    assert "best precision on the validation rows is 0.500" in caplog.text
    assert (
        thresholds.chosen(task, "f1", task.slice_sums(np.int32([0, 0, 0]), outputs)).threshold
        == 0.5
    )
    assert "no validation row has it" in caplog.text


@pytest.mark.parametrize("backend", [{"rounds": 10}, *OTHER_BACKENDS[2:]], ids=str)
def test_the_threshold_is_chosen_on_the_validation_and_goes_into_the_export(train, backend):
    frame, validation, test = (only(tagged(seed=seed), "rare") for seed in range(3))
    run = train(
        data=frame,
        validation_data=validation,
        test_data=test,
        label="rare",
        threshold="recall:0.8",
        **backend,
    )
    model, threshold = fedtrain.load_model(run.run_dir), run.test["threshold"]
    recall = metrics.recall_score(validation.rare, model.predict(validation).prediction)
    assert run.summary["validation"]["recall"] == recall and 0.8 <= recall < 0.83
    predicted = model.predict(test)
    assert (
        predicted.prediction == (predicted.probability_1 >= threshold)
    ).all() and threshold < 0.5
    assert run.test["recall"] == metrics.recall_score(test.rare, predicted.prediction)
    saved = tf.saved_model.load(str(run.run_dir / "export"))
    given = {
        n: tf.constant(list(c), tf.string if n == "kind" else tf.float32)
        for n, c in only(test).items()
    }
    assert (
        saved.signatures["serving_default"](**given)["class_id"].numpy() == predicted.prediction
    ).all()


@pytest.mark.slow
def test_a_number_serves_the_first_class_too_and_each_label_has_its_own(train):
    frame = tagged()
    run = train(
        data=only(frame, "loud"), label="loud", positive_class="no", threshold=0.9, rounds=5
    )
    predicted = fedtrain.load_model(run.run_dir).predict(frame)
    assert ((predicted.prediction == "no") == (predicted.probability_no >= 0.9)).all()
    assert run.history[-1]["validation"]["threshold"] == 0.9

    run = train(data=only(frame, "calm", "rare"), label="calm,rare", threshold="f1", rounds=5)
    predicted = fedtrain.load_model(run.run_dir).predict(frame)
    chosen = {name: scores["threshold"] for name, scores in run.test["per_class"].items()}
    assert chosen["calm"] != chosen["rare"]
    for name, threshold in chosen.items():
        assert (
            predicted[f"prediction_{name}"] == (predicted[f"probability_{name}"] >= threshold)
        ).all()


def test_a_class_that_is_all_but_never_predicted_is_named(train, caplog):
    frame = tagged(600)[["noise", "kind", "rare"]]
    train(data=frame, label="rare", rounds=3)
    assert "all but never predicts '1'" in caplog.text and "--threshold=f1" in caplog.text
    caplog.clear()
    train(data=frame, label="rare", rounds=3, threshold="recall:0.8")
    assert "never predicts '1'" not in caplog.text and "worse than a constant" not in caplog.text


def spread_of_chances(labels, chances):
    return {"spread": chances[:, 1].std()}


@pytest.mark.parametrize("select_by, pick", [("ece", min), ("auc", max), ("spread:min", min)])
def test_early_stopping_goes_by_select_by(fit, select_by, pick):
    options = {"early_stopping": 2, "eval_every": 1, "rounds": 40, "metrics": spread_of_chances}
    run = fit(data=only(tagged(), "rare"), label="rare", select_by=select_by, **options)
    scores = [record["validation"][select_by.split(":")[0]] for record in run.history]
    assert scores.index(pick(scores)) == len(scores) - 3
    with np.load(run.run_dir / "checkpoints/best.npz") as best:
        assert best["step/0"] == len(scores) - 2


@pytest.mark.parametrize(
    "options, message",
    [
        ({"threshold": "1.5"}, "must be a number between 0 and 1"),
        ({"threshold": "recall"}, "must be a number between 0 and 1"),
        ({"threshold": "f1", "validation_fraction": 0}, "needs validation rows"),
        ({"threshold": 0.3, "label": "site"}, "has 3 classes; use --class_weights"),
        ({"threshold": 0.3, "label": "price"}, "is regression"),
        ({"select_by": "rmse"}, "this run's validation does not have"),
        ({"select_by": "aucc"}, "Did you mean"),
    ],
)
def test_refusals(fit, options, message):
    with pytest.raises(fedtrain.UserError, match=message):
        fit(**{"data": tagged(60), "label": "rare", **options})


@pytest.mark.parametrize(
    "sizes, is_named", [([15, 1000], True), ([15, *[200] * 4], True), ([15, *[100] * 9], False),
                        ([100] * 10, True)],
)  # fmt: skip
def test_one_rare_class_among_many_may_be_missed_without_a_warning(sizes, is_named, caplog):
    y = np.repeat(np.arange(len(sizes)), sizes)
    task = Classification(tuple(range(len(sizes))))
    never_0 = np.eye(len(sizes), dtype=np.float32)[np.maximum(y, 1)]
    thresholds.warn_of_neglected_classes(task, task.score(y, never_0))
    assert ("all but never predicts '0'" in caplog.text) == is_named
