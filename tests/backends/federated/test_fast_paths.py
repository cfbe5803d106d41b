"""What is in fast/ changes nothing but the speed."""

import functools
import os
import re

import numpy as np
import pytest

import fedtrain
from fedtrain.backends.federated.fast.recurrent import NativeRecurrentSteps, RecurrentSteps, _call
from fedtrain.backends.federated.learner import Learner
from fedtrain.bridge import graphs, tf
from tests import helpers, reference, user_algorithms
from tests.helpers import NO_SPLIT, assert_close, weights
from tests.tasks.samples import FORECAST, readings

layers = tf.keras.layers
# The client of 700 rows spans several chunks, and the others end in a short batch.
PARTS, DATA = helpers.clients(sizes=(37, 83, 700, 1, 52), features=600)
PARTS, DATA = [(x / 10, y) for x, y in PARTS], (DATA[0] / 10, *DATA[1:])
OPTIONS = {"data": DATA, "shuffle": False, "batch_size": 3, "learning_rate": 0.01, **NO_SPLIT}


@pytest.fixture
def built(monkeypatch):
    """The federations that the test's runs go on to make."""
    federations, check = [], Learner.check
    monkeypatch.setattr(Learner, "check", lambda *a: (federations.append(a[0]), check(*a)))
    return federations


def start(units):
    rng = np.random.default_rng(1)
    shapes = [(600, units), (units,), (units, 3), (3,)]
    return [rng.normal(0, 0.1, shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize(
    "units, options, local",
    [
        (128, {}, {}),
        (128, {"fast_paths": False}, {}),
        (
            128,
            {"backend": "fedprox", "proximal_strength": 0.7, "weight_decay": 0.1, "clip_norm": 1},
            {"mu": 0.7, "decay": 0.1, "clip": 1},
        ),
        (
            8,
            {"backend": "fedprox", "optimizer": "momentum", "clip_norm": 0.5},
            {"mu": 0.1, "optimizer": "momentum", "clip": 0.5},
        ),
    ],
)
def test_equal_to_numpy(fit, units, options, local):
    def model(shape, outputs):
        stack = [tf.keras.Input(shape), layers.Dense(units, "relu"), layers.Dense(outputs)]
        built = tf.keras.Sequential(stack)
        built.set_weights(start(units))
        return built

    result = fit(model=model, rounds=2, **OPTIONS, **options)
    expected, losses = reference.federated(start(units), PARTS, 2, 3, 1, 0.01, **local)
    assert_close(weights(result), expected)
    assert_close([record["train"]["loss"] for record in result.history], losses)


@pytest.mark.slow
def test_uint8_images_and_dropout_as_on_tff_which_takes_no_shortcut(fit):
    x = np.random.default_rng(0).integers(0, 256, (300, 20, 20), np.uint8)
    options = {
        "data": (x, np.arange(300) % 3), "model": "wide_deep", "hidden_units": 200, "dropout": 0.3,
        "num_clients": 3, "rounds": 2, "learning_rate": 0.005,
    }  # fmt: skip
    assert_close(weights(fit(**options)), weights(fit(engine="tff", **options)))


PROX = {"backend": "fedprox", "weight_decay": 0.1, "clip_norm": 1, "update_clip_norm": 0.2}
MLP = {"model": "mlp", "hidden_units": 128, "dropout": 0.2}
FLIPPED = {"faulty_clients": 0.4, "fault": "flip_labels", "class_weights": "0:2"}
PATHS = {
    "chunks whole_blocks": {"engine": "tff", **PROX, **FLIPPED},
    "chunks": {"algorithm": user_algorithms.Distillation, **MLP},
    "chunks xla": {"algorithm": "scaffold", **PROX, **FLIPPED, **MLP},
    "chunks xla whole_blocks": {"optimizer": "adam", "learning_rate": 1e-4, **MLP},
}


def paths_in_the_graph(federation):
    """Each path leaves a mark in the traced graph, whatever the code says of itself."""
    blocks = federation.blocks
    graph = graphs.trace(blocks.train, blocks.broadcast_spec, blocks.block_spec).graph
    functions = graph.as_graph_def(add_shapes=True).library.function
    nodes = [node for function in functions for node in function.node_def]
    operations = {node.op for node in nodes}
    marks = {
        "chunks": "Range" in operations and "Minimum" in operations,
        "whole_blocks": "UpperBound" in operations,
        "xla": any("_XlaMustCompile" in node.attr for node in nodes),
    }
    return {name for name, is_there in marks.items() if is_there}


@pytest.mark.slow
@pytest.mark.parametrize("paths", PATHS)
def test_each_path_is_taken_and_gives_the_plain_result(fit, built, paths):
    options = {**OPTIONS, "shuffle": True, "rounds": 2, "stragglers": 0.4, **PATHS[paths]}
    fast, plain = fit(**options), fit(fast_paths=False, **options)
    assert [paths_in_the_graph(each) for each in built] == [set(paths.split()), set()]
    assert [each.blocks.fast_paths for each in built] == [set(paths.split()), set()]
    assert_close(weights(fast), weights(plain), atol=2e-6)
    for ours, theirs in zip(fast.history, plain.history, strict=True):
        assert ours["train"] == pytest.approx(theirs["train"], rel=1e-5)


def recurrent(*stack):
    return lambda shape, outputs: tf.keras.Sequential(
        [tf.keras.Input(shape), *(make() for make in stack), layers.Dense(outputs)]
    )


RECURRENT = {
    "lstm": recurrent(lambda: layers.LSTM(5, return_sequences=True), lambda: layers.LSTM(3)),
    "gru": recurrent(
        lambda: layers.Bidirectional(layers.GRU(4, return_sequences=True)),
        lambda: layers.GRU(3, go_backwards=True, bias_initializer="random_normal"),
    ),
    "masked": recurrent(layers.Masking, lambda: layers.LSTM(3)),
}


@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.slow
def test_recurrent_layers_give_keras_own_result(fit, built, name):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(23, 6, 2)).astype(np.float32), np.arange(23) % 3
    x[::2, 4:] = 0
    options = {"data": (x, y), "num_clients": 2, "rounds": 2, "batch_size": 5, **NO_SPLIT}
    options |= {"model": RECURRENT[name], "learning_rate": 0.5, "input_shape": (6, 2)}
    fast, plain = fit(**options), fit(fast_paths=False, **options)
    assert "recurrent" in built[0].blocks.fast_paths
    assert ("native_lstm" in built[0].blocks.fast_paths) == (name == "lstm")
    assert_close(weights(fast), weights(plain), atol=2e-6)


@pytest.mark.parametrize("rows, units", [(1, 1), (7, 37)])
def test_both_forms_of_the_lstm_equal_keras(rows, units):
    rng, layer = np.random.default_rng(0), layers.LSTM(units, return_sequences=True)
    x, upstream = (rng.normal(size=(rows, 6, n)).astype(np.float32) for n in (3, units))
    layer(x := tf.constant(3 * x))

    def results(call):
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = call(x)
        return [outputs, *tape.gradient(outputs, [x, *layer.trainable_weights], upstream)]

    for steps in (RecurrentSteps, NativeRecurrentSteps):
        ours = results(functools.partial(_call, layer, steps.lstm))
        assert_close(list(map(np.asarray, ours)), list(map(np.asarray, results(layer))), atol=1e-5)


@pytest.mark.slow
def test_one_compilation_whatever_the_clients_sizes(tmp_path):
    flags = [
        "--engine=compiled",
        "--optimizer=adam",
        "--rounds=30",
        "--stragglers=0.5",
        "--local_epochs=3",
    ]
    environment = {**os.environ, "XLA_FLAGS": f"--xla_dump_to={tmp_path / 'xla'}"}
    assert helpers.cli(*flags, env=environment).returncode == 0
    assert len({re.match(r"module_\d+", name)[0] for name in os.listdir("xla")}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["compiled", "tff"])
def test_nothing_is_traced_after_the_first_round(fit, engine):
    calls, seen = [], []

    class Counting(layers.Layer):
        def call(self, x):
            calls.append(x.shape)
            return x

    class Watch(fedtrain.Callback):
        def on_record(self, record):
            seen.append(len(calls))

    def model(shape, outputs):
        return tf.keras.Sequential([tf.keras.Input(shape), Counting(), layers.Dense(outputs)])

    fit(engine=engine, model=model, rounds=12, stragglers=0.5, callbacks=[Watch()])
    assert seen == [seen[0]] * 12


@pytest.mark.slow
def test_threads_do_not_share_the_operations_of_onednn():
    """Attention on several threads would corrupt the heap, which glibc is told to check."""
    readings(400).to_csv("readings.csv", index=False)
    flags = [f"--{name}={value}" for name, value in FORECAST.items()]
    flags += ["--data=readings.csv", "--model=transformer", "--engine=compiled", "--rounds=40"]
    environment = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": "1", "MALLOC_CHECK_": "3"}
    environment["LD_PRELOAD"] = "libc_malloc_debug.so.0"
    assert helpers.cli(*flags, env=environment).returncode == 0
