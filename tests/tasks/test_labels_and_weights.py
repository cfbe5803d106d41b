"""Several labels, several targets, and the rows' weights."""

import numpy as np
import pytest
from scipy import special
from sklearn import linear_model, metrics

import fedtrain
from tests.helpers import NO_SPLIT, assert_close, weights
from tests.tasks.samples import OTHER_BACKENDS, only, tagged
from tests.training import prepare

LABELS = ["calm", "loud", "rare"]
FULL_STEP = {"batch_size": 0, "optimizer": "sgd", "learning_rate": 0.5, "clip_norm": 0, **NO_SPLIT}


def prepared(**options):
    return prepare(fedtrain.Config.from_options(**options))[0]


def test_binary_columns_are_a_multilabel_task(train):
    only(tagged(), *LABELS).to_csv("songs.csv", sep=";", index=False)
    test = only(tagged(seed=1), *LABELS)
    run = train(data="songs.csv", test_data=test, label="calm,loud,rare", rounds=40)
    assert run.summary["task"] == "multilabel" and run.summary["classes"] == LABELS
    model = fedtrain.load_model(run.run_dir)
    predicted = model.predict(only(test))
    assert list(predicted) == [
        f"{k}_{name}" for k in ("prediction", "probability") for name in LABELS
    ]
    truth = test[LABELS].isin([1, "yes"]).to_numpy()
    score = metrics.f1_score(truth, predicted.iloc[:, :3], average="micro")
    assert run.test["micro_f1"] == pytest.approx(score) and score > 0.85
    assert model.evaluate(test) == run.test


def test_each_of_several_targets_has_its_own_scale(train):
    frame = only(tagged(), "height", "price")
    run = train(data=frame, label=["height", "price"], rounds=60)
    assert run.summary["task"] == "regression"
    assert all(scores["r2"] > 0.97 for scores in run.test["per_target"].values())
    predicted = fedtrain.load_model(run.run_dir).predict(only(frame))
    np.testing.assert_allclose(predicted.prediction_height, frame.height, atol=1)
    np.testing.assert_allclose(predicted.prediction_price, frame.price, atol=5e4)


def test_how_label_columns_are_understood(caplog):
    frame = tagged(60)
    named = frame.assign(**{"calm,rare": frame.height})
    assert prepared(data=named, label="calm,rare").schema.task.num_outputs == 1
    assert prepared(data=frame, label="calm,height").schema.task.name == "regression"
    assert (
        prepared(data=frame, label="calm,rare", task="regression").schema.task.name == "regression"
    )
    mapped = prepared(data=frame, label="calm,kind", label_map="p:1,q:0")
    np.testing.assert_array_equal(mapped.y[:, 1], frame.kind == "p")
    one_hot = prepared(data=frame.assign(no=1 - frame.calm), label="no,calm", task="classification")
    assert one_hot.schema.task.classes == ("calm", "no") and (one_hot.y == 1 - frame.calm).all()
    arrays = (frame[["u"]].to_numpy(), frame[["calm", "rare"]].to_numpy())
    assert prepared(data=arrays, task="multilabel").schema.task.classes == (0, 1)
    frame.loc[3, ["calm", "rare"]] = frame.loc[4, "rare"] = np.nan
    assert len(prepared(data=frame, label="calm,rare").y) == 59 and "have no label" in caplog.text


@pytest.mark.parametrize(
    "options, message",
    [
        ({"label": "calm,lowd"}, "no column 'lowd'"),
        ({"label": "calm,calm"}, "both name 'calm'"),
        ({"label": "calm,site"}, "'site' holds"),
        ({"label": "calm", "task": "multilabel"}, "needs several label columns"),
        ({"label": "calm,height", "task": "multilabel"}, "'height' has others"),
        ({"label": "calm,rare", "class_weights": "balanced"}, "use --threshold"),
        ({"label": "calm,rare", "positive_class": "1"}, "--positive_class needs classes"),
        ({"label": "calm", "weight_column": "kind"}, "must hold numbers"),
        ({"label": "calm", "weight_column": "u"}, "has the weight -"),
        ({"label": "calm", "weight_column": "calm"}, "both name 'calm'"),
        (
            {"label": "calm", "weight_column": "w", "backend": "estimator", "model_fn": "a.py:f"},
            "own loss",
        ),
    ],
)
def test_refusals(options, message):
    with pytest.raises(fedtrain.UserError, match=message):
        prepared(data=tagged(60), **options)


def one_step(backend):
    if backend["backend"] == "fedavg":
        return backend | {"rounds": 1, "num_clients": 3}
    return backend | {"steps": 1}


@pytest.mark.parametrize("backend", [{"backend": "fedavg"}, *OTHER_BACKENDS], ids=str)
def test_a_weighted_multilabel_step_equals_numpy(train, backend):
    frame = tagged(50)
    x, y, w = (
        frame[["u", "v"]].to_numpy("f4"),
        frame[["calm", "rare"]].to_numpy(),
        frame.w.to_numpy(),
    )
    np.savez("rows.npz", x=x, y=y, w=w)
    run = train(data="rows.npz", task="multilabel", **FULL_STEP, **one_step(backend))
    gradients = (special.expit(0) - y) / 2 * w[:, None] / w.sum()
    expected = special.expit(x @ (-0.5 * x.T @ gradients) - 0.5 * gradients.sum(0))
    predicted = fedtrain.load_model(run.run_dir).predict(x)
    np.testing.assert_allclose(predicted.iloc[:, 2:], expected, atol=1e-6)
    assert run.history[0]["train"]["loss"] == pytest.approx(np.log(2))


def test_a_weight_counts_as_that_many_copies_and_is_no_feature(fit):
    frame = tagged(60)
    x, y = frame[["u", "v"]].to_numpy(), frame.calm.to_numpy()
    options = {"rounds": 3, "num_clients": 1, "class_weights": "0:2", "model": "mlp", **FULL_STEP}
    copies = fit(data=(x.repeat(frame.w, 0), y.repeat(frame.w)), **options)
    assert_close(
        weights(fit(data={"x": x, "y": y, "w": 1000 * frame.w}, **options)), weights(copies)
    )
    data = prepared(data=only(frame, "calm", "w"), label="calm", weight_column="w")
    assert [column.name for column in data.schema.columns] == ["u", "v", "noise", "kind"]


def test_weights_reach_scikit_learns_optimum(train):
    frame = tagged()[["u", "noise", "price"]].assign(w=lambda f: np.where(f.price > 1e6, 5.0, 0.5))
    options = FULL_STEP | {"learning_rate": 0.2, "clip_norm": None}
    run = train(data=frame, label="price", weight_column="w", rounds=60, **options)
    x = frame[["u", "noise"]]
    expected = linear_model.LinearRegression().fit(x, frame.price, frame.w).predict(x)
    predicted = fedtrain.load_model(run.run_dir).predict(x).prediction
    np.testing.assert_allclose(predicted, expected, rtol=1e-5)
    assert abs(expected.mean() - frame.price.mean()) > 4e4


def test_flipped_labels_keep_their_weights(fit):
    frame = tagged(60)
    data = {"x": frame[["u", "v"]].to_numpy(), "y": frame.calm.to_numpy(), "w": frame.w}
    options = {"rounds": 2, "num_clients": 1, **FULL_STEP}
    flipped = fit(data=data, faulty_clients=1, fault="flip_labels", **options)
    assert_close(weights(flipped), weights(fit(data=data | {"y": 1 - data["y"]}, **options)))
