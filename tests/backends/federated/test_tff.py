import gc
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import fedtrain
from fedtrain.backends.federated.engines import tff_install
from fedtrain.backends.federated.engines._tff import tf, tff
from fedtrain.backends.federated.engines.tff_worker import tff_runtime
from tests import helpers, reference, user_models
from tests.helpers import NO_SPLIT, assert_close, clients, weights


def stock(builder, keras_model, loss, datasets, rounds):
    def model_fn():
        return tff.learning.models.from_keras_model(keras_model(), loss, datasets[0].element_spec)

    with tff_runtime(onednn=False, timeout=120):
        process = builder(model_fn)
        state = process.initialize()
        for _ in range(rounds):
            state = process.next(state, datasets).state
        return process.get_model_weights(state).trainable


@pytest.mark.slow
def test_fedavg_equals_stock_tff(fit):
    parts, data = clients()
    sgd = tff.learning.optimizers.build_sgdm(0.1)
    expected = stock(
        lambda model_fn: tff.learning.algorithms.build_weighted_fed_avg(model_fn, sgd),
        lambda: tf.keras.Sequential(
            [tf.keras.layers.Dense(3, kernel_initializer="zeros", input_shape=[5])]
        ),
        tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        [tf.data.Dataset.from_tensor_slices(part).batch(5).repeat(2) for part in parts],
        rounds=3,
    )
    for engine in ("compiled", "tff"):
        result = fit(
            engine=engine, data=data, rounds=3, batch_size=5, local_epochs=2, learning_rate=0.1,
            shuffle=False, **NO_SPLIT,
        )  # fmt: skip
        assert_close(weights(result), expected)


@pytest.mark.slow
def test_stock_fedprox_has_the_wrong_sign():
    """The paper's update gives 0.185 here. If this fails, TFF has changed; so must the docs."""

    def one_weight():
        model = user_models.one_weight((1,), 1)
        model.build((None, 1))
        return model

    sgd = tff.learning.optimizers.build_sgdm(0.05)
    [weight] = stock(
        lambda model_fn: tff.learning.algorithms.build_weighted_fed_prox(model_fn, 1.0, sgd),
        one_weight,
        tf.keras.losses.MeanSquaredError(),
        [tf.data.Dataset.from_tensors(([[1.0]], [[1.0]])).repeat(2)],
        rounds=1,
    )
    assert weight.item() == pytest.approx(0.195, abs=1e-6)


def workers():
    return [p for p in psutil.Process().children(recursive=True) if p.name() == "worker_binary"]


def test_a_loop_of_ones_own():
    parts, data = clients()
    options = {"data": data, "shuffle": False, "batch_size": 5, "learning_rate": 0.1, **NO_SPLIT}
    with fedtrain.learning_process(backend="fedprox", **options) as federation:
        process = federation.process
        assert isinstance(process, tff.learning.templates.LearningProcess)
        state = process.initialize()
        for number in (1, 2):
            output = process.next(state, federation.client_data(number))
            state = output.state
        trained = process.get_model_weights(state)
        doubled = process.set_model_weights(state, tuple(2 * w for w in trained))
        assert len(workers()) == 1
    expected, losses = reference.federated(reference.zeros(5, 3), parts, 2, 5, 1, 0.1, mu=0.1)
    assert isinstance(output, tff.learning.templates.LearningProcessOutput)
    assert output.metrics["loss"] == pytest.approx(losses[1], abs=1e-5)
    assert_close(trained, expected)
    assert_close(doubled.weights, [2 * w for w in expected])
    assert not workers()


def test_worker_is_gone_after_success_and_error(fit):
    fit(engine="tff", data=clients()[1], rounds=1)
    assert not workers()
    x = np.full((20, 2), 1e20, np.float32)
    with pytest.raises(fedtrain.RunError, match="Every client of round 1 diverged"):
        fit(engine="tff", data=(x, np.arange(20.0) / 3), local_epochs=3)
    assert not workers()


@pytest.mark.slow
def test_a_dead_worker_is_reported_and_the_run_resumes(fit):
    class Kill(fedtrain.Callback):
        def on_record(self, record):
            if record["step"] == 3:
                workers()[0].kill()

    options = {"data": clients()[1], "rounds": 6}
    with pytest.raises(fedtrain.RunError, match="TFF's worker was killed by signal 9"):
        fit(engine="tff", run_dir="run", callbacks=[Kill()], **options)
    assert_close(weights(fit(run_dir="run", **options)), weights(fit(**options)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])  # SIGTERM: test_faults.py
@pytest.mark.slow
@pytest.mark.namespace
def test_worker_is_gone_after_a_signal(number):
    process = helpers.start("--engine=tff", "--rounds=100000", "--run_dir=run")
    try:
        helpers.wait_for(lambda: helpers.records("run"))
        family = helpers.family(process)
        assert "worker_binary" in [child.name() for child in family]
        process.send_signal(number)
        assert process.wait(60) == (-9 if number == signal.SIGKILL else 128 + number)
    finally:
        process.kill()
    helpers.wait_for(lambda: helpers.all_gone(family), 30)


@pytest.mark.slow
def test_without_tff_auto_compiles_and_tff_says_how_to_install():
    def run(engine):
        hide = "import sys; sys.modules['tensorflow_federated'] = None"
        code = f"{hide}; import fedtrain.main as m; m.run()"
        command = [sys.executable, "-c", code, f"--engine={engine}", "--rounds=1"]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    refused = run("tff")
    assert refused.returncode == 2
    assert f"-m pip install --no-deps {tff_install.TFF}" in refused.stderr
    assert "on engine compiled" in run("auto").stderr


def test_the_makefile_installs_the_same_tff():
    assert f"TFF := {tff_install.TFF}" in (helpers.ROOT / "Makefile").read_text()


@pytest.mark.slow
def test_runs_leave_no_thread_or_descriptor_behind(fit):
    def in_use():
        gc.collect()
        return np.array([threading.active_count(), psutil.Process().num_fds()])

    fit(engine="tff", data=clients()[1], rounds=1)
    before = in_use()
    for _ in range(3):
        fit(engine="tff", data=clients()[1], rounds=1)
    helpers.wait_for(lambda: (in_use() <= before).all(), 10)


@pytest.mark.slow
def test_a_frozen_worker_is_given_up_and_the_last_round_is_kept(fit, hurry):
    class Freeze(fedtrain.Callback):
        def on_record(self, record):
            if record["step"] == 3:
                workers()[0].suspend()
                hurry(100)

    with pytest.raises(fedtrain.RunError, match="TFF's worker has been silent for 120 s"):
        fit(engine="tff", run_dir="run", data=clients()[1], callbacks=[Freeze()])
    assert not workers() and os.listdir("run/checkpoints") == ["step-00000003.npz"]


@pytest.mark.slow
def test_a_round_may_take_longer_than_the_timeout(fit):
    result = fit(engine="tff", data=clients()[1], local_steps=50_000, rounds=1, cluster_timeout=0.1)
    assert result.history[0]["train"]["clients"] == 4


@pytest.mark.slow
def test_the_worker_runs_a_graph_that_was_prepared_under_onednn():
    """A program that imports TensorFlow first may have oneDNN on, while the worker has it off."""
    program = """
import numpy as np, tensorflow as tf, fedtrain
from tensorflow.keras import layers

def model(input_shape, num_outputs):
    return tf.keras.Sequential([
        layers.Reshape((4, 4, 1)), layers.Conv2D(4, 3), layers.BatchNormalization(),
        layers.ReLU(), layers.Flatten(), layers.Dense(num_outputs),
    ])

x = np.random.default_rng(0).normal(size=(200, 16))
on_tff, compiled = (
    fedtrain.train(
        data=(x, x[:, :2].argmax(axis=1)), model=model, engine=engine, rounds=2, run_dir=engine
    ).history[-1]["train"]["loss"]
    for engine in ("tff", "compiled")
)
np.testing.assert_allclose(on_tff, compiled, rtol=1e-4)
"""
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=300)
