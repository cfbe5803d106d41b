"""SGD is SGD, unless the default rate could diverge. Then the guard acts, and says so."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score

import fedtrain
from fedtrain.cli import flags
from tests import reference, user_models
from tests.helpers import NO_SPLIT, assert_close, exported_weights, slow, weights
from tests.training import prepare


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
    "batch_size": 6, "weight_decay": 0.1, "stability_guard": True, **NO_SPLIT,
}  # fmt: skip
ONE_CLIENT = {"num_clients": 1, "rounds": 1}
ESTIMATOR = {"backend": "estimator", "steps": 4}
SERVERS = {"backend": "parameter_server", "num_workers": 1, "steps": 4}


def rates_used(rates=(0.05,) * 4, batch=6):
    norms = [(X[rows] ** 2).sum(axis=1).mean() for rows in reference.in_order(24, batch)]
    return np.minimum(rates, 1 / (2 * np.array(norms)))


def replay(rates=(0.05,) * 4, batch=6, guarded=True):
    model = reference.zeros(12, 3)
    factors = rates_used(rates, batch) / rates if guarded else np.ones(4)
    for rows, rate, factor in zip(reference.in_order(24, batch), rates, factors):
        _, gradients = reference.loss_and_gradients(model, X[rows], Y[rows])
        model = [w - rate * (factor * g + 0.1 * w) for w, g in zip(model, gradients)]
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
def test_it_scales_the_losss_gradient_by_the_batchs_inputs_and_says_so(train, place, caplog):
    caplog.set_level("INFO", "fedtrain")
    result, used = train(**IN_ORDER, **place), rates_used().mean()
    assert_close(exported_weights(result), replay())
    assert result.summary["stability_guard"]
    assert result.history[-1]["train"]["learning_rate"] == pytest.approx(used, rel=1e-5)
    assert result.summary["learning_rate_used"] == pytest.approx(used, rel=1e-5)
    for text in (caplog.text, (result.run_dir / "report.html").read_text()):
        assert f"the learning rate was in effect {used:.3g}" in text


def test_padding_does_not_count_in_a_short_batch(fit):
    result = fit(**{**IN_ORDER, "batch_size": 7}, **ONE_CLIENT)
    assert_close(weights(result), replay(batch=7))
    assert result.history[0]["train"]["learning_rate"] == pytest.approx(rates_used(batch=7).mean())


def test_it_follows_the_schedule(train):
    falling = {"schedule": "linear", "final_rate_share": 0.2}
    result = train(**{**IN_ORDER, "learning_rate": 0.1}, **falling, **ESTIMATOR)
    assert_close(exported_weights(result), replay(rates=(0.1, 0.08, 0.06, 0.04)))
    used = rates_used((0.1, 0.08, 0.06, 0.04)).mean()
    assert result.summary["learning_rate_used"] == pytest.approx(used, rel=1e-5)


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


NUMBERS = {"data": table(X, X[:, 0] + Y / 3), "label": "y"}


def squared_error(labels, outputs):
    return (labels - outputs)[:, 0] ** 2


def absolute_error(labels, outputs):
    return abs(labels - outputs)[:, 0]


@pytest.mark.parametrize(
    "options, is_on",
    [
        (NUMBERS, True),
        ({**NUMBERS, "backend": "parameter_server"}, True),
        ({**NUMBERS, "loss": squared_error}, True),
        ({**NUMBERS, "loss": absolute_error}, False),
        ({**NUMBERS, "learning_rate": 0.05}, False),
        ({**NUMBERS, "clip_norm": 0}, False),
        ({**NUMBERS, "stability_guard": False}, False),
        ({"data": (X, X[:, 0])}, False),
        ({"data": table(X, Y), "label": "y"}, False),
    ],
)
def test_it_is_on_only_for_unbounded_gradients_on_a_table_at_the_default_rate(options, is_on):
    _, config = prepare(fedtrain.Config.from_options(**options))
    assert config.stability_guard is is_on


def test_arrays_are_refused_it(fit):
    with pytest.raises(fedtrain.UserError, match="--stability_guard is for a table"):
        fit(data=(X, Y), stability_guard=True)


@pytest.mark.parametrize("given", [None, 0.05, 0.4])
def test_classes_are_learnt_by_plain_sgd_at_the_rate_that_is_recorded(fit, given):
    result = fit(**{**IN_ORDER, "stability_guard": None, "learning_rate": given}, **ONE_CLIENT)
    assert_close(weights(result), replay((given or 0.05,) * 4, guarded=False))
    assert result.history[0]["train"]["learning_rate"] == (given or 0.05)


def test_an_mlp_learns_the_digits_table_in_five_rounds(fit):
    result = fit(data=table(*load_digits(return_X_y=True)), label="y", model="mlp", rounds=5)
    assert result.history[-1]["validation"]["accuracy"] > 0.85


def test_a_run_keeps_it_when_it_is_continued_from_its_flags(fit):
    """flags.txt states the learning rate, which in a new run would turn the guard off."""
    fit(run_dir="run", rounds=1, **NUMBERS)
    stored = flags.parse(["--flagfile=run/flags.txt"]).options
    continued = fit(**{**stored, **NUMBERS, "run_dir": "run", "rounds": 2})
    assert_close(weights(continued), weights(fit(rounds=2, **NUMBERS)), atol=0)
    assert continued.history[-1]["train"]["guard_factor"] < 1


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


def related_columns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 1)) + 0.1 * rng.normal(size=(300, 60))
    return {"data": table(x, x[:, 0]), "label": "y"}


def test_a_regression_on_many_related_columns_does_not_diverge(fit):
    assert fit(rounds=30, **related_columns()).history[-1]["validation"]["r2"] > 0.95
    with pytest.raises(fedtrain.RunError, match="diverged"):
        fit(stability_guard=False, rounds=30, **related_columns())


@pytest.mark.parametrize(
    "place",
    [
        {"rounds": 30},
        {"rounds": 30, "model": "mlp"},
        {"rounds": 30, "optimizer": "momentum", "local_epochs": 3},
        slow({"backend": "estimator", "optimizer": "sgd", "steps": 200}),
        slow({**SERVERS, "optimizer": "sgd", "steps": 200}),
    ],
    ids=["linear", "mlp", "momentum", "estimator", "parameter server"],
)
def test_a_given_rate_that_diverges_is_answered_with_one_that_does_not(fit, place):
    with pytest.raises(fedtrain.RunError, match="diverged") as failure:
        fit(learning_rate=0.5, **place, **related_columns())
    [advised] = re.findall(r"--learning_rate=([0-9.e-]+)", str(failure.value))
    result = fit(learning_rate=advised, **place, **related_columns())
    assert result.history[-1]["validation"]["r2"] > 0.9


def test_a_run_that_ends_before_it_overflows_gets_the_advice_too(fit, caplog):
    fit(learning_rate=0.05, rounds=3, **related_columns())
    assert re.search("The training loss has grown to .* Use --learning_rate=0.00", caplog.text)


def test_a_bad_model_is_still_warned_of_under_class_weights(train, caplog):
    train(data="iris", class_weights="balanced", faulty_clients=1, rounds=2)
    assert "worse than a constant prediction (with the class weights, " in caplog.text
