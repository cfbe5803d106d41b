"""The default for tables keeps training stable, and does not bias the fit as clipping does."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score

import fedtrain
from tests import reference, user_models
from tests.helpers import NO_SPLIT, assert_close, exported_weights, slow, weights


def table(x, y):
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def wide_table():
    """It is standardised already, so the model gets these very numbers."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(24, 12)) * rng.uniform(0.2, 3, (24, 1))
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    return x, np.arange(24) % 3


X, Y = wide_table()
IN_ORDER = {
    "data": table(X, Y), "label": "y", "shuffle": False, "optimizer": "sgd", "learning_rate": 0.05,
    "batch_size": 6, "weight_decay": 0.1, **NO_SPLIT,
}  # fmt: skip
ONE_CLIENT = {"num_clients": 1, "rounds": 1}
ESTIMATOR = {"backend": "estimator", "steps": 4}
SERVERS = {"backend": "parameter_server", "num_workers": 1, "steps": 4}


def replay(rates=(0.05,) * 4, batch=6, guarded=True):
    model, factors = reference.zeros(12, 3), []
    for rows, rate in zip(reference.in_order(24, batch), rates):
        factors.append(min(1, 1 / (2 * rate * (X[rows] ** 2).sum(axis=1).mean())) if guarded else 1)
        _, gradients = reference.loss_and_gradients(model, X[rows], Y[rows])
        model = [w - rate * (factors[-1] * g + 0.1 * w) for w, g in zip(model, gradients)]
    assert min(factors) < 0.9 or not guarded
    return model


@pytest.mark.parametrize(
    "place",
    [
        ONE_CLIENT,
        {**ONE_CLIENT, "fast_paths": False},
        slow({**ONE_CLIENT, "engine": "tff"}),
        ESTIMATOR,
        slow(SERVERS),
        slow({**SERVERS, "step_fn": f"{user_models.__file__}:plain_step"}),
    ],
    ids=["compiled", "plain", "tff", "estimator", "parameter server", "own step"],
)
def test_it_scales_the_losss_gradient_by_the_batchs_inputs(train, place):
    result = train(**IN_ORDER, **place)
    assert_close(exported_weights(result), replay())
    assert result.summary["stability_guard"]


def test_padding_does_not_count_in_a_short_batch(fit):
    assert_close(weights(fit(**{**IN_ORDER, "batch_size": 7}, **ONE_CLIENT)), replay(batch=7))


def test_it_follows_the_schedule(train):
    falling = {"schedule": "linear", "final_rate_share": 0.2}
    result = train(**{**IN_ORDER, "learning_rate": 0.1}, **falling, **ESTIMATOR)
    assert_close(exported_weights(result), replay(rates=(0.1, 0.08, 0.06, 0.04)))


@pytest.mark.slow
def test_mirrored_replicas_share_one_factor(train):
    result = train(mirrored=True, **IN_ORDER, **ESTIMATOR)
    assert_close(exported_weights(result), replay())


def test_a_model_fn_gets_it_with_its_optimizer(fit):
    result = fit(model_fn=user_models.standard_model_fn, **IN_ORDER, **ESTIMATOR)
    with np.load(max(result.run_dir.glob("checkpoints/*.npz"))) as stored:
        names = [str(stored[key]) for key in stored.files if key.startswith("names/")]
        found = [stored[f"values/{names.index(name)}"] for name in ("kernel", "bias")]
    assert_close(found, replay())


def test_clip_norm_turns_it_off_and_arrays_do_without_it(fit):
    plain = replay(guarded=False)
    assert_close(weights(fit(clip_norm=0, **IN_ORDER, **ONE_CLIENT)), plain)
    arrays = {**IN_ORDER, "data": (X, Y), "label": None}
    assert_close(weights(fit(**arrays, **ONE_CLIENT)), plain)


def test_rare_positives_under_balanced_weights_are_found_without_a_warning(train, caplog):
    rng = np.random.default_rng(0)
    y = rng.random(30_000) < 0.01
    x = rng.normal(size=(len(y), 10)) + 0.5 * y[:, None]
    rows = table(x, y)
    result = train(data=rows[:20_000], test_data=rows[20_000:], label="y", class_weights="balanced")
    theirs = LogisticRegression(class_weight="balanced").fit(x[:20_000], y[:20_000])
    expected = recall_score(y[20_000:], theirs.predict(x[20_000:]))
    assert result.test["recall"] == pytest.approx(expected, abs=0.08)
    assert result.test["accuracy"] < 0.9 and "constant" not in caplog.text


def test_a_target_that_is_mostly_zero_keeps_its_mean(train):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_000, 10))
    y = (rng.random(len(x)) < 0.05) * rng.exponential(100 + 50 * (x[:, 0] > 0))
    everyone = {"num_clients": 100, "clients_per_round": 100}  # Their mean evens out SGD's noise.
    result = train(data=table(x, y), label="y", rounds=30, **everyone, **NO_SPLIT)
    predicted = fedtrain.load_model(result.run_dir).predict(table(x, y)).prediction
    assert predicted.mean() == pytest.approx(y.mean(), rel=0.15)


def test_a_regression_on_many_related_columns_does_not_diverge(fit):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 1)) + 0.1 * rng.normal(size=(300, 60))
    options = {"data": table(x, x[:, 0]), "label": "y", "rounds": 30}
    assert fit(**options).history[-1]["validation"]["r2"] > 0.95
    with pytest.raises(fedtrain.RunError, match="diverged"):
        fit(clip_norm=0, **options)


def test_a_bad_model_is_still_warned_of_under_class_weights(train, caplog):
    train(data="iris", class_weights="balanced", faulty_clients=1, rounds=2)
    assert "worse than a constant prediction (with the class weights, " in caplog.text
