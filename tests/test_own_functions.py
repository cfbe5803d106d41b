"""A user's own --aggregator, --loss and --metrics."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics as sk

import fedtrain
from fedtrain.main import main
from fedtrain.serving.exported import read_weights
from tests import reference, user_algorithms
from tests.helpers import NO_SPLIT, assert_close, clients, pinned, slow, weights

OWN = user_algorithms.__file__
IN_ORDER = {"shuffle": False, "batch_size": 5, "learning_rate": 0.1, **NO_SPLIT}
ONE_CLIENT = {"num_clients": 1, "local_steps": 3, "rounds": 1}
PS = {"backend": "parameter_server", "num_workers": 1}


@pytest.mark.parametrize("place", [{}, {"engine": "tff"}, slow({"num_workers": 2})], ids=str)
def test_an_aggregator_gets_each_update_and_its_weight(fit, place):
    parts, data = clients()
    result = fit(data=data, aggregator=f"{OWN}:heaviest", rounds=3, **IN_ORDER, **place)
    assert_close(
        weights(result), reference.federated(reference.zeros(5, 3), parts[1:2], 3, 5, 1, 0.1)[0]
    )


@pytest.mark.slow
def test_a_robust_aggregator_on_a_cluster(fit):
    options = {"data": clients()[1], "aggregator": "median", "faulty_clients": 0.25, "rounds": 4}
    assert_close(weights(fit(num_workers=2, **options)), weights(fit(**options)))


@pytest.mark.parametrize(
    "backend",
    [
        ONE_CLIENT,
        {**ONE_CLIENT, "engine": "tff"},
        {"backend": "estimator", "steps": 3},
        slow({**PS, "steps": 3}),
    ],
    ids=["compiled", "tff", "estimator", "parameter_server"],
)
def test_a_loss_equals_numpy(train, backend):
    x, y, _ = clients(sizes=(13,), classes=0)[1]
    model, total = reference.zeros(5, 2), 0
    for rows in reference.in_order(13, 5):
        errors = reference.outputs(model, x[rows]) - y[rows]
        model = reference.plus(
            model, reference.backward(model, x[rows], np.sign(errors)), -0.1 / errors.size
        )
        total += np.abs(errors).mean(axis=1).sum()
    result = train(
        data=(x, y), test_data=(x, y), loss=user_algorithms.absolute_error, optimizer="sgd",
        **IN_ORDER, **backend,
    )  # fmt: skip
    assert_close(read_weights(result.run_dir)["weights"], model)
    assert result.history[-1]["train"]["loss"] == pytest.approx(total / 13)
    assert result.test["custom_loss"] == pytest.approx(result.test["mae"])


@pytest.mark.slow
def test_a_quantile_loss_finds_the_quantile_and_steers_early_stopping(train, frame):
    frame["y"] = 100 + 10 * np.random.default_rng(0).normal(size=300)
    options = {"data": frame[["site", "y"]], "label": "y", "eval_every": 2, "rounds": 60}
    result = train(loss=f"{OWN}:upper_quantile", metrics=f"{OWN}:bias", early_stopping=4, **options)
    predicted = fedtrain.load_model(result.run_dir).predict(frame).prediction
    assert (frame.y < predicted).mean() == pytest.approx(0.9, abs=0.05)
    assert result.test["bias"] == pytest.approx(12.8, abs=3.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend",
    [
        ["--engine=compiled"],
        pinned(["--backend=estimator"]),
        pytest.param(["--backend=parameter_server"], marks=pytest.mark.namespace),
    ],
    ids=str,
)
def test_metrics_join_the_validations_the_test_and_evaluate(frame, backend, capsys):
    frame.to_csv("t.csv", index=False)
    flags = ["--data=t.csv", f"--metrics={OWN}:brier", "--run_dir=run"]
    length = "--rounds=2" if "engine" in backend[0] else "--steps=20"
    assert main([*flags, "--label=y", "--test_data=t.csv", length, *backend]) == 0
    assert "own_brier" in capsys.readouterr().out
    summary = json.loads(Path("run/summary.json").read_text())
    predicted = fedtrain.load_model("run").predict(frame).probability_yes
    assert summary["test"]["own_brier"] == pytest.approx(
        sk.brier_score_loss(frame.y == "yes", predicted)
    )
    assert summary["test"]["undefined"] is None and 0 < summary["validation"]["own_brier"] < 0.25
    assert main(["evaluate", *flags, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["test"] == summary["test"]
    assert fedtrain.compare("run").table.test_own_brier[0] == summary["test"]["own_brier"]


@pytest.mark.parametrize(
    "flag, body, message",
    [
        ("aggregator", "a.mean(axis=0)", r"line 2\) returned nothing, not one row of 18"),
        ("aggregator", "return a.mean(axis=1)", r"shape \(4,\).*return in line 3"),
        ("aggregator", "return a @ b", r"line 3\) raised ValueError"),
        ("loss", "return tf.reduce_mean(b)", r"returned shape \(\), not one value for each"),
        ("loss", "return tf.reduce_mean(b, axis=0)", r"returned shape \(3,\), not one value"),
        ("loss", "return a - b", r"line 3\) raised"),
        ("loss", "return tf.cast(tf.argmax(b, 1, 'int32') != a, 'float32')", "has no gradient"),
        ("metrics", "return 0.5", "returned float, not a dict"),
        ("metrics", "return {'accuracy': 1}", "'accuracy', which is a built-in metric"),
        ("metrics", "return {'all': a}", "'all' as .* not one number"),
        ("metrics", "return {'x': b[:, 9]}", r"line 3\) raised IndexError"),
    ],
)
def test_a_mistake_is_named_before_any_training(train, flag, body, message, tmp_path):
    Path("mine.py").write_text(f"import tensorflow as tf\ndef mine(a, b):\n  {body}\n")
    with pytest.raises(fedtrain.UserError, match=f"--{flag}: mine .*mine.py.*{message}"):
        train(data=clients()[1], **{flag: "mine.py:mine"})
    assert [path.name for path in tmp_path.iterdir()] == ["mine.py"]
