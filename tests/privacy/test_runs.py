"""Whole simulations with privacy per row: what they state, store and refuse."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import special

import fedtrain
from fedtrain.privacy.accounting import Release
from tests.helpers import assert_close, slow, weights
from tests.privacy.reference import ROW, composed, patients

OPTIONS = {**ROW, "label": "y", "client_column": "site"}


@pytest.mark.charts
def test_two_flags_train_a_useful_model_and_no_file_shows_a_patient(train, monkeypatch):
    frame = patients().astype({"age": object})
    frame.loc[:1, "age"], frame.loc[2, ["ward", "change"]] = (
        ["refused", "<18"],
        ["isolation", 987654.0],
    )
    run = train(data=frame, backend="fedprox", engine=None, **OPTIONS)
    assert fedtrain.load_model(run.run_dir).evaluate(patients(seed=1))["auc"] > 0.83
    with pytest.raises(fedtrain.UserError, match="unlike what the model was trained on: 'age'"):
        fedtrain.load_model(run.run_dir).predict(patients().eval("age = 12 * age"))
    privacy = run.summary["privacy"]
    assert (privacy["unit"], privacy["delta"], privacy["protected"]) == ("row", 1e-5, True)
    assert 1.99 < privacy["epsilon"] <= 2 and list(privacy["clients"]) == ["east", "north", "south"]
    for own in privacy["clients"].values():
        steps = Release(
            "training", "train", own["noise_multiplier"], own["sampling_rate"], own["steps"]
        )
        assert own["spent"]["training"] == pytest.approx(composed([steps]), rel=2e-3)
        assert own["spent"]["profile"] < own["spent"]["evaluation"] <= own["epsilon"] <= 2
    epsilons = [record["privacy"]["epsilon"] for record in run.history]
    assert epsilons == sorted(set(epsilons)) and {r["train"]["loss"] for r in run.history} == {None}

    stored = b"".join(path.read_bytes() for path in run.run_dir.rglob("*") if path.is_file())
    assert not any(text in stored for text in (b"isolation", b'"refused"', b'"<18"', b"987654"))
    assert not any((run.run_dir / name).exists() for name in ("noise.key", "clients.csv"))
    page = (run.run_dir / "report.html").read_text()
    assert "Each row is protected with epsilon" in page and "ROC curve" in page
    assert not any(title in page for title in ("Label mix", "Permutation", "Flow of participants"))

    again = {"data": frame, "backend": "fedprox", "run_dir": run.run_dir, **OPTIONS}
    assert train(**again).summary == run.summary
    (run.run_dir / "summary.json").unlink()  # The test's budget is spent, so its totals are kept.
    assert train(**again).test == run.test
    with pytest.raises(fedtrain.UserError, match="the data has changed"):
        train(**again | {"data": frame.assign(change=frame.change + 1)})
    with pytest.raises(fedtrain.UserError, match="--label was y and is now smoker"):
        train(**again | {"label": "smoker"})
    with pytest.raises(fedtrain.UserError, match="is spent by round 20"):
        train(**again, rounds=21)
    monkeypatch.setenv("FEDTRAIN_CACHE", "elsewhere")
    assert train(**again).test == run.test


class Stop(fedtrain.Callback):
    def on_record(self, record):
        if record["step"] == 3:
            shutil.copytree("whole", "cut")


@pytest.mark.slow
def test_a_run_that_is_cut_off_resumes_exactly_and_two_runs_differ(train):
    options = {"data": patients(), **OPTIONS, "rounds": 5, "checkpoint_every": 2, "eval_every": 1}
    options |= {"model": "mlp", "hidden_units": 4, "dropout": 0.2, "algorithm": "scaffold"}
    whole = train(**options, run_dir="whole", callbacks=[Stop()])
    resumed = train(**options, run_dir="cut")
    assert_close(weights(resumed), weights(whole), atol=0)
    assert (resumed.test, resumed.summary["privacy"]) == (whole.test, whole.summary["privacy"])
    assert not np.allclose(weights(train(**options))[0], weights(whole)[0], atol=1e-3)


@pytest.mark.slow
def test_a_run_that_goes_on_counts_each_test(train):
    options = {"data": patients(), **OPTIONS, "run_dir": "run"}
    first = train(**options, rounds=2, horizon=4).summary["privacy"]["clients"]["east"]
    second = train(**options, rounds=4).summary["privacy"]["clients"]["east"]
    assert (
        second["steps"] == 2 * first["steps"] and first["epsilon"] < 1.99 < second["epsilon"] <= 2
    )
    tests = [
        m
        for m in json.loads(Path("run/privacy.json").read_text())["evaluations"]
        if m["part"] == "test"
    ]
    assert [each["share"] for each in tests] == [0.5, 0.5]

    options |= {"run_dir": "open", "target_epsilon": None, "noise_multiplier": 2}
    epsilons = [train(**options, rounds=n).summary["privacy"]["epsilon"] for n in (2, 4)]
    assert epsilons[1] > 1.25 * epsilons[0]


class Pull(fedtrain.Algorithm):
    def penalty(self, batch, weights, client):
        pairs = zip(weights, client.global_weights)
        return 0.15 * tf.add_n([tf.reduce_sum((w - start) ** 2) for w, start in pairs])


@pytest.mark.slow
def test_a_penalty_on_the_weights_alone_is_taken(fit):
    options = {"data": patients(), **OPTIONS, "rounds": 2, "noise_seed": 1}
    proximal = fit(**options, backend="fedprox", proximal_strength=0.3)
    assert_close(weights(fit(**options, algorithm=Pull())), weights(proximal))


def huber(labels, outputs):
    return tf.reduce_mean(tf.math.log(tf.math.cosh(outputs - labels)), axis=1)


def followed(frame):
    return frame.assign(months=np.random.default_rng(0).exponential(np.exp(8 - frame.age / 12)))


def notes(frame):
    words = np.where(frame.y == "ill", "a high fever since", "no fever at all since")
    return frame[["site", "y"]].assign(
        note=[f"{w} day{chr(97 + n % 26)}x{n}" for n, w in enumerate(words)]
    )


OTHER_RUNS = {
    "median": (
        {"aggregator": "median", "server_optimizer": "momentum", "server_momentum": 0.3},
        "auc",
        0.8,
    ),
    "sampled": (
        {"clients_per_round": 2, "stragglers": 0.5, "straggler_policy": "keep"},
        "auc",
        0.8,
    ),
    "personal": ({"model": "mlp", "hidden_units": 8, "local_layers": "head"}, "auc", 0.75),
    "chosen": (
        {"threshold": "f1", "early_stopping": 2, "select_by": "auc", "eval_every": 4},
        "f1",
        0.7,
    ),
    "held out": ({"test_clients": "east", "optimizer": "adam"}, "auc", 0.75),
    "regression": ({"label": "age", "task": "regression", "loss": huber}, "r2", 0.1),
    "survival": ({"data": followed, "label": "months", "event_column": "smoker"}, "c_index", 0.62),
    "hashed words": ({"data": notes}, "auc", 0.95),
    "tokens": (
        {"data": notes, "model": "transformer", "hidden_units": 8, "sequence_length": 8},
        "auc",
        0.95,
    ),
}


@pytest.mark.parametrize("name", [*map(slow, OTHER_RUNS)])
def test_whatever_follows_from_the_noisy_gradients_goes_with_them(name, train):
    options, metric, least = OTHER_RUNS[name]
    data = options.get("data", lambda frame: frame)(patients(6000))
    run = train(
        **OPTIONS | {"target_epsilon": 4, "noise_seed": 0, "rounds": 12} | options | {"data": data}
    )
    assert run.test[metric] > least and run.summary["privacy"]["epsilon"] <= 4
    steps = {own["steps"] for own in run.summary["privacy"]["clients"].values()}
    assert (len(steps) > 1) == (name in ("sampled", "held out"))


class ReadsTheBatch(fedtrain.Algorithm):
    def penalty(self, batch, weights, client):
        return tf.reduce_mean(batch.call(client.global_weights) ** 2)


REFUSED = [
    ({"algorithm": "qffl"}, "with --algorithm=qffl: it reads client.initial_loss"),
    ({"algorithm": ReadsTheBatch()}, "--algorithm: it reads the batch"),
    ({"class_weights": "balanced"}, "with --class_weights=balanced"),
    ({"window": 3, "time_column": "age"}, "with --window"),
    ({"subject_column": "age"}, "a subject has several rows"),
    ({"backend": "newton"}, "with --backend=newton"),
    ({"metrics": lambda labels, predictions: {}}, "with --metrics"),
    ({"baselines": "local"}, "with --baselines"),
    ({"finetune_epochs": 1}, "with --finetune_epochs"),
    ({"weight_column": "age"}, "with --weight_column"),
    ({"partition": "dirichlet"}, "with --partition=dirichlet"),
    ({"backend": "fedprox", "adaptive_mu": True}, "with --adaptive_mu"),
    ({"track_global_loss": True}, "with --track_global_loss"),
    ({"select_by": "ece"}, "--select_by names 'ece'"),
    ({"engine": "tff"}, "with --engine=tff"),
    ({"clip_norm": 0}, "with --clip_norm=0"),
    ({"delta": 0.01}, "would allow one to be published"),
    ({"target_epsilon": 0.01}, r"Client .*east.* is too small .* Nothing has been spent"),
    ({"target_epsilon": 0.07}, "naming even two equal classes needs"),
    ({"noise_multiplier": 0.8}, "past --target_epsilon=2"),
    ({"target_epsilon": None}, "--privacy_unit would be ignored"),
]


@pytest.mark.parametrize("options, message", REFUSED, ids=[message for _, message in REFUSED])
def test_what_would_pass_the_noise_is_refused_before_training(options, message):
    with pytest.raises(fedtrain.UserError, match=message):
        fedtrain.train(data=patients(), run_dir="run", **OPTIONS | options)
    assert not Path("run").exists()


def test_a_sweep_does_not_drop_the_noise_for_a_backend_that_has_none():
    with pytest.raises(fedtrain.UserError, match="with --backend=newton"):
        fedtrain.sweep({"backend": ["fedavg", "newton"]}, data=patients(), **OPTIONS)


@pytest.mark.parametrize("columns", [3, 12])
def test_the_default_clipping_leaves_the_risk_of_a_rare_outcome_as_it_is(train, columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, columns))
    risks = special.expit(x.sum(axis=1) / columns**0.5 - 3)
    frame = pd.DataFrame(x).add_prefix("x").assign(y=rng.random(len(x)) < risks)
    result = train(
        data=frame, label="y", num_clients=3, **ROW | {"target_epsilon": 1}, noise_seed=0
    )
    found = fedtrain.load_model(result.run_dir).predict(frame).iloc[:, -1]
    assert found.mean() == pytest.approx(risks.mean(), rel=0.12)
    assert np.abs(found - risks).mean() < 0.015
