import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fedtrain
from fedtrain.backends.estimator.columns import ColumnSettings, make_columns
from fedtrain.bridge import tf
from fedtrain.serving.exported import read_weights
from tests import reference, user_models
from tests.helpers import NO_SPLIT, assert_close, clients, slow
from tests.training import prepare

ESTIMATOR = {"backend": "estimator"}


def exported(result):
    return read_weights(result.run_dir)["weights"]


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adagrad", "adam"])
def test_equals_numpy_across_a_resume(train, optimizer):
    x, y, _ = clients()[1]
    options = {
        "data": (x, y), "model": user_models.known_mlp, "optimizer": optimizer, "batch_size": 10,
        "learning_rate": 0.05, "shuffle": False, "clip_norm": 0.8, "weight_decay": 0.01,
        "class_weights": {0: 2}, "run_dir": "run", **ESTIMATOR, **NO_SPLIT,
    }  # fmt: skip
    first = train(steps=5, **options)
    expected = [
        reference.local(
            user_models.mlp_weights(5, 3), x, y, reference.in_order(43, 10, 3)[:steps], 0.05,
            clip=0.8, decay=0.01, optimizer=optimizer, class_weights=[2, 1, 1],
        )
        for steps in (5, 12)
    ]  # fmt: skip
    assert first.history[0]["train"] == {"loss": pytest.approx(expected[0][1] / 43), "examples": 43}
    assert_close(exported(train(steps=12, **options)), expected[1][0])


@pytest.mark.slow
def test_mirrored_equals_numpy(train):
    x, y, _ = clients(sizes=(40,))[1]
    result = train(
        data=(x, y), mirrored=True, optimizer="sgd", batch_size=10, steps=8, shuffle=False,
        clip_norm=0.5, **ESTIMATOR, **NO_SPLIT,
    )  # fmt: skip
    batches = reference.in_order(40, 10, 2)
    expected, loss = reference.local(reference.zeros(5, 3), x, y, batches, 0.05, clip=0.5)
    assert_close(exported(result), expected)
    assert result.history[0]["train"]["loss"] == pytest.approx(loss / 80)


@pytest.mark.slow
def test_feature_columns_give_the_other_backends_encoding(train, frame):
    frame["code"] = [f"c{i}" for i in range(300)]
    frame["day"] = np.datetime64("2024-02-20") + np.arange(300)
    frame["member"] = frame.noise > 0
    frame["note"] = frame.colour.fillna("") + " and more"
    options = {
        "data": frame,
        "label": "y",
        "text_columns": "note",
        "batch_size": 0,
        "optimizer": "sgd",
    }
    central = train(steps=5, **options, **ESTIMATOR)
    assert_close(exported(central), exported(train(rounds=5, num_clients=1, **options)))


def test_flags_choose_the_columns(frame):
    frame["code"] = [f"c{i}" for i in range(300)]
    data, config = prepare(
        fedtrain.Config.from_options(
            data=frame, label="y", model="wide_deep", num_buckets=4, embedding_width=3,
            crosses="size (cm):colour:code", categorical_columns="code", **ESTIMATOR,
        )
    )  # fmt: skip
    columns = make_columns(config.select(ColumnSettings), data.schema)
    kinds = {
        type(column).__name__.removesuffix("Column") for column in columns.dense + columns.sparse
    }
    assert kinds == {
        "Numeric", "Bucketized", "VocabularyListCategorical", "HashedCategorical", "Crossed",
        "Embedding",
    }  # fmt: skip
    assert columns.width == 1 + 2 + 3 * 3
    quartiles = np.quantile(frame["size (cm)"][data.train], [0.25, 0.5, 0.75])
    assert columns.sparse[0].boundaries == pytest.approx(quartiles, rel=1e-5)


@pytest.mark.slow
def test_a_cross_lets_a_linear_model_learn_xor(train, frame):
    frame["y"] = (frame.colour == "red") ^ (frame.site == "north")
    options = {"data": frame, "label": "y", "steps": 300, **ESTIMATOR}
    assert train(**options).test["accuracy"] < 0.9
    assert train(crosses="colour:site", **options).test["accuracy"] > 0.97
    with pytest.raises(fedtrain.UserError, match="--crosses names 'y'"):
        train(crosses="colour:y", **options)


@pytest.mark.parametrize("where", [{}, slow({"mirrored": True}), slow({"num_workers": 1})], ids=str)
def test_own_model_fn_and_columns(train, where):
    result = train(
        data="iris", model_fn=user_models.softmax_model_fn,
        feature_columns=user_models.iris_columns,
        steps=600, eval_every=300, **where, **ESTIMATOR,
    )  # fmt: skip
    assert result.test["accuracy"] >= 0.9
    validation = result.history[-1]["validation"]
    for name in ("accuracy", "f1", "loss"):
        assert validation["model_fn"][name] == pytest.approx(validation[name], rel=1e-4)
    if "num_workers" in where:
        logs = {path.stem for path in (result.run_dir / "logs").iterdir()}
        assert logs == {"chief-0", "worker-0", "ps-0", "evaluator-0"}


def test_own_columns_as_a_list_stay_in_process(train):
    options = {"data": "iris", "feature_columns": user_models.iris_columns()[2:], **ESTIMATOR}
    assert exported(train(steps=5, **options))[0].shape == (2, 3)
    with pytest.raises(
        fedtrain.UserError, match="--feature_columns .* other processes cannot load"
    ):
        train(mirrored=True, **options)
    with pytest.raises(fedtrain.UserError, match="species"):
        train(
            data="iris", feature_columns=[tf.feature_column.numeric_column("species")], **ESTIMATOR
        )


@pytest.mark.slow
def test_every_10_of_50_steps_is_five_evaluations(train):
    heard = []

    class Listen(fedtrain.Callback):
        def on_record(self, record):
            heard.append((record["step"], "validation" in record))

    result = train(
        data="iris", steps=50, eval_every=10, checkpoint_every=25, callbacks=[Listen()], **ESTIMATOR
    )
    assert heard == [(10, True), (20, True), (25, False), (30, True), (40, True), (50, True)]
    assert [(record["step"], "validation" in record) for record in result.history] == heard
    assert [path.stem for path in sorted(result.run_dir.glob("checkpoints/*"))] == [
        "step-00000025",
        "step-00000050",
    ]


def test_100_mb_of_arrays_stay_out_of_the_graph(train, tmp_path):
    sizes = []

    class Measure(fedtrain.Callback):
        def on_record(self, record):
            graph = tf.compat.v1.get_default_graph().as_graph_def()
            sizes.extend([graph.ByteSize(), *(p.stat().st_size for p in tmp_path.rglob("*"))])

    x = np.random.default_rng(0).random((25_000, 1000), np.float32)
    result = train(data=(x, x[:, 0] > 0.5), steps=10, callbacks=[Measure()], **ESTIMATOR)
    assert result.history[-1]["validation"]["num_examples"] == 2500
    assert 0 < max(sizes) < 1_000_000


def test_divergence_is_explained(train):
    with pytest.raises(fedtrain.RunError, match="diverged after step 0. Use --learning_rate=0.0"):
        train(data=clients(classes=0)[1], optimizer="sgd", learning_rate=50, **ESTIMATOR)


SCRIPT = """
import tensorflow as tf

import fedtrain


def columns():
    return [tf.feature_column.indicator_column(
        tf.feature_column.categorical_column_with_identity("own", 2)
    )]


fedtrain.train(backend="estimator", data="iris", model="wide_deep", steps=5)
columns()
"""


@pytest.mark.slow
def test_a_script_that_imported_tensorflow_gets_only_its_own_deprecation_warnings():
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, timeout=200
    )
    warned = [line for line in done.stderr.splitlines() if "deprecated" in line]
    assert done.returncode == 0 and warned and all("script.py" in line for line in warned), warned
