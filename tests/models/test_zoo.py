"""Ordinary Keras models train as plain Keras trains them, export, and resume."""

import shutil

import numpy as np
import pytest

import fedtrain
from fedtrain.bridge import layers, tf
from tests import zoo
from tests.helpers import NO_SPLIT, ROOT, assert_close, exported_weights, slow, weights

# Keras 3 gives this warning for any masked Bidirectional layer, also without fedtrain.
pytestmark = pytest.mark.filterwarnings("ignore:Layer .(bidirectional|forward|backward).* a mask")

LABELS = np.arange(8) % 3
RATE = 0.01
QUICK = ("lstm", "kernel_loss", "subclassed")
ONE_STEP = {
    "compiled": {"rounds": 1, "num_clients": 1},
    "tff": {"rounds": 1, "num_clients": 1, "engine": "tff"},
    "cluster": {"rounds": 1, "num_clients": 1, "num_workers": 1},
    "estimator": {"steps": 1, "backend": "estimator"},
    "parameter_server": {"steps": 1, "backend": "parameter_server", "num_workers": 1, "num_ps": 2},
}


def pytest_generate_tests(metafunc):
    """Processes take long to start, so under those backends many models train as one."""
    is_one_step = "one_step" in metafunc.function.__name__
    quick, groups = (QUICK, ["some", "others"]) if is_one_step else ((), ["some"])
    cases = [("compiled", name) if name in quick else slow("compiled", name) for name in zoo.MODELS]
    names = zoo.MODELS if metafunc.config.getoption("each_model") else groups
    cases += [slow(place, name) for place in list(ONE_STEP)[1:] for name in names]
    metafunc.parametrize("place, name", cases)


def options_for(name, place, still):
    x = zoo.examples(name)
    return {
        "data": (x, LABELS), "model": f"{ROOT}/tests/zoo.py:{'still_' * still}{name}",
        "input_shape": x.shape[1:], "optimizer": "sgd", "learning_rate": RATE, "batch_size": 8,
        "shuffle": False, **NO_SPLIT, **ONE_STEP[place],
    }  # fmt: skip


def test_one_step_equals_plain_keras_and_exports(train, place, name, caplog):
    result = train(**options_for(name, place, still=True))

    x = zoo.examples(name).astype(np.float32)
    tf.keras.utils.set_random_seed(0)
    model = getattr(zoo, f"still_{name}")(x.shape[1:], 3)
    model(x)
    before = layers.get_weights(model)
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf.keras.optimizers.SGD(RATE), loss, run_eagerly=True)
    model.train_on_batch(x, LABELS)
    after = layers.get_weights(model)

    assert max(np.abs(new - old).max() for new, old in zip(after, before)) > 1e-4
    assert_close(exported_weights(result), after)
    served = tf.saved_model.load(str(result.run_dir / "export")).signatures["serving_default"]
    assert_close(served(x=tf.constant(zoo.examples(name)))["logits"], model(x))
    assert not [record for record in caplog.records if record.name.startswith("fedtrain.")
                and record.levelname == "WARNING"]  # fmt: skip


def test_with_randomness_it_trains_exports_and_resumes_exactly(train, fit, place, name, caplog):
    options = options_for(name, place, still=False)
    if "rounds" in options:
        options.update(rounds=2, num_clients=2, batch_size=3, checkpoint_every=1, shuffle=True)
    tf.keras.backend.clear_session()  # Each run then has the layers' names of a new process.
    result = train(**options)
    model, x = fedtrain.load_model(result.run_dir), zoo.examples(name)
    assert np.isfinite(result.history[-1]["train"]["loss"])
    assert model.predict(x).equals(model.predict(x))
    assert "follow no seed" not in caplog.text

    if "rounds" in options:
        shutil.copytree(
            result.run_dir, "resumed", ignore=lambda *_: ["summary.json", "step-00000002.npz"]
        )
        tf.keras.backend.clear_session()
        assert_close(weights(fit(run_dir="resumed", **options)), weights(result), atol=0)
