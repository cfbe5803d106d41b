"""The native dense step takes just the runs that it can, and gives the plain step's result."""

import dataclasses
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fedtrain
from fedtrain.algorithms.checked import CheckedAlgorithm
from fedtrain.algorithms.properties import BatchSpecs, find_properties
from fedtrain.backends.federated.client import StepSettings
from fedtrain.backends.federated.fast import arithmetic, block_training, dense_sgd, shuffles
from fedtrain.bridge import tf
from fedtrain.bridge.chains import dense_chain
from fedtrain.bridge.network import Network
from tests import helpers, pinned, training
from tests.helpers import NO_SPLIT, ROOT, assert_close, slow, weights
from tests.tasks.samples import readings

layers = tf.keras.layers
_, CLASSES = helpers.clients(sizes=(37, 83, 1, 52), features=19)
_, NUMBERS = helpers.clients(sizes=(37, 83, 1, 52), features=8, classes=0)
PIXELS = np.random.default_rng(0).integers(0, 256, (90, 5, 3), np.uint8), np.arange(90) % 11
TAGS = CLASSES[0], (CLASSES[0][:, :3] > 0).astype(int)
TABLE = {**pinned.TABLE, "data": pinned.table().assign(share=np.arange(200) % 4)}
INCOMPLETE = readings(80)
INCOMPLETE.loc[np.random.default_rng(0).random(len(INCOMPLETE)) < 0.3, "level"] = np.nan
MLP = {"model": "mlp", "hidden_units": (9, 16)}
FLIPS = {"faulty_clients": 0.5, "fault": "flip_labels"}


def curved(shape, outputs):
    stack = [layers.Dense(7, "sigmoid"), layers.Dense(3, use_bias=False), layers.Activation("tanh")]
    return tf.keras.Sequential([tf.keras.Input(shape), *stack, layers.Dense(outputs, "tanh")])


class Pulled(fedtrain.Algorithm):
    """Its slope differs between clients, rounds and tensors."""

    def gradients(self, gradients, weights, client):
        pull = client.size / (20 * client.round)
        return [
            g - (start / 2 - w) * pull / (k + 1) + 0.01
            for k, (g, w, start) in enumerate(zip(gradients, weights, client.global_weights))
        ]


CASES = {
    "fedprox": {"backend": "fedprox", "weight_decay": 0.1, "clip_norm": 0.7, **MLP, **FLIPS},
    "table": {**TABLE, "weight_column": "share", **MLP, **FLIPS},
    "own": {"model": curved, "algorithm": Pulled, "batch_size": 27, "class_weights": "0:2"},
    "pixels": {"data": PIXELS, "batch_size": 0, "update_clip_norm": 0.02},
}
SLOW_CASES = {
    "weighted classes": {
        **TABLE, "label": "colour", "weight_column": "share", "class_weights": "balanced", **FLIPS,
    },
    "labels": {"data": TAGS, "task": "multilabel", **FLIPS},
    "windows": {
        "data": INCOMPLETE, "label": "level", "time_column": "when", "client_column": "site",
        "window": 4, "algorithm": "qffl",
    },
    "scaffold": {"algorithm": "scaffold", "backend": "fedprox", "clip_norm": 1, **MLP},
    "feddyn": {"algorithm": "feddyn", "data": NUMBERS, "weight_decay": 0.1},
    "local layers": {"local_layers": "output", "backend": "fedprox", "algorithm": "feddyn", **MLP},
    "median": {"aggregator": "median", "faulty_clients": 0.3, "fault": "scale_update",
               "stragglers": 0.25},
    "private": {"noise_multiplier": 0.1, "update_clip_norm": 0.1, "clients_per_round": 1,
                "noise_seed": 0},
}  # fmt: skip


@pytest.mark.parametrize("name", [*CASES, *map(slow, SLOW_CASES)])
def test_it_gives_the_plain_result(fit, monkeypatch, name):
    calls, train = [], dense_sgd.train
    monkeypatch.setattr(dense_sgd, "train", lambda *a: (calls.append(1), train(*a)))
    options = {"data": CLASSES, "rounds": 3, "local_epochs": 2, "stragglers": 0.4}
    options |= {"learning_rate": 0.03, **(CASES | SLOW_CASES)[name]}
    plain = fit(fast_paths=False, **options)
    assert not calls
    native = fit(**options)
    assert calls
    assert_close(weights(native), weights(plain), atol=2e-6)
    for ours, theirs in zip(native.history, plain.history, strict=True):
        figures = [{k: v for k, v in r["train"].items() if v is not None} for r in (ours, theirs)]
        assert figures[0] == pytest.approx(figures[1], rel=1e-5)


def test_a_client_that_diverges_spoils_no_other(fit):
    x, y, owners = NUMBERS
    x = np.where(owners[:, None] == 1, np.float32(1e25) * x, x)
    data = (x, y, np.where(owners == 3, 3 + np.arange(len(y)) % 6, owners))
    options = {"data": data, "rounds": 1, "learning_rate": 0.01, "batch_size": 3, **NO_SPLIT, **MLP}
    native, plain = fit(**options), fit(fast_paths=False, **options)
    assert native.history[0]["train"]["diverged"] == 1
    assert_close(weights(native), weights(plain), atol=2e-6)


@pytest.mark.parametrize("seed, batch_size, epochs", [(0, 10, 1), (2**31 - 1, 7, 3), (5, 1, 2)])
def test_its_shuffles_are_numpys_own(seed, batch_size, epochs):
    _, data = helpers.clients(sizes=(1, 2, 8, 9, 70, 256, 257, 1500), features=2)
    options = {"data": data, "seed": seed, "batch_size": batch_size, "local_epochs": epochs}
    plain, fast = (training.planner(stragglers=0.25, **options, **NO_SPLIT) for _ in range(2))
    fast.draw_epochs = shuffles.shuffled_epochs
    for number in (1, 2, 1000):
        ours, theirs = (dataclasses.astuple(each.plan(number)) for each in (fast, plain))
        np.testing.assert_equal(ours, theirs)


def test_its_exponential_is_as_exact_as_numpys():
    values = np.append(np.linspace(-49.9, 0, 2001), [-1e-9, np.nan]).astype(np.float32)
    found = [arithmetic.exp(value) for value in values]
    np.testing.assert_allclose(found, np.exp(values.astype(float)), rtol=2e-7)
    assert arithmetic.exp(np.float32(-np.inf)) == 0


class Own(tf.keras.Model):
    def __init__(self, between):
        super().__init__()
        self.first, self.between, self.last = layers.Dense(4), between, layers.Dense(2)

    def call(self, x):
        return self.last(self.between(self.first(tf.reshape(x, [-1, 4]))))


def twice(x):
    shared = layers.Dense(4)
    return shared(shared(x))


def steeper(x):
    return tf.custom_gradient(lambda v: (tf.identity(v), lambda upstream: 2 * upstream))(x)


def functional(body):
    inputs = tf.keras.Input((2, 2))
    return tf.keras.Model(inputs, body(layers.Flatten()(inputs)))


def along_an_axis():
    stack = [tf.keras.Input((2, 2)), layers.Dense(3), layers.Flatten(), layers.Dense(2)]
    return tf.keras.Sequential(stack)


@pytest.mark.parametrize(
    "make, activations",
    [
        (lambda: Own(tf.nn.relu), ["relu", "linear"]),
        (lambda: functional(lambda x: layers.ReLU()(layers.Dense(2)(x))), ["relu"]),
        (lambda: Own(lambda x: tf.clip_by_value(x, -1e6, 1e6)), None),
        (lambda: Own(tf.stop_gradient), None),
        (lambda: Own(steeper), None),
        (lambda: Own(lambda x: x + x), None),
        (lambda: Own(lambda x: tf.nn.relu(tf.tanh(x))), None),
        (lambda: functional(lambda x: layers.Dense(2)(layers.Dropout(0.5)(x))), None),
        (lambda: functional(lambda x: layers.Dense(2)(layers.ReLU()(x))), None),
        (lambda: functional(layers.Dense(2, "gelu")), None),
        (lambda: functional(layers.Dense(2, kernel_regularizer="l2")), None),
        (lambda: functional(layers.Dense(2, activity_regularizer="l2")), None),
        (lambda: functional(layers.Dense(2, kernel_constraint="non_neg")), None),
        (lambda: functional(layers.Dense(2, dtype="mixed_float16")), None),
        (lambda: functional(lambda x: layers.Dense(2)(layers.Dense(2, trainable=False)(x))), None),
        (lambda: functional(twice), None),
        (along_an_axis, None),
    ],
)
def test_only_a_chain_of_dense_layers_qualifies(make, activations):
    model = make()
    model(np.zeros((1, 2, 2), np.float32))
    chain = dense_chain(Network(model), (2, 2))
    assert (chain and [layer.activation for layer in chain]) == activations


@pytest.mark.parametrize(
    "rule, is_affine",
    [
        (lambda g, w, all_, client: tf.add_n([g, -w / client.steps, 0.1 * w]), True),
        (lambda g, w, all_, client: 2 * g, False),
        (lambda g, w, all_, client: g + g, False),
        (lambda g, w, all_, client: g + tf.sign(w), False),
        (lambda g, w, all_, client: g + w * w, False),
        (lambda g, w, all_, client: g + w * tf.ones_like(w), False),
        (lambda g, w, all_, client: g + w / (client.step + 1), False),
        (lambda g, w, all_, client: g + all_[1], False),
        (lambda g, w, all_, client: g + tf.random.normal([]), False),
    ],
)
def test_only_an_affine_rule_qualifies(rule, is_affine):
    class Ruled(fedtrain.Algorithm):
        def gradients(self, gradients, weights, client):
            return [rule(g, w, weights, client) for g, w in zip(gradients, weights)]

    algorithm = CheckedAlgorithm(Ruled(), (np.zeros((5, 3), "f4"), np.zeros(3, "f4")))
    specs = (tf.TensorSpec([5, 3]), tf.TensorSpec([3]))
    assert (
        find_properties(algorithm, specs, BatchSpecs(*specs[:1] * 3, None)).is_affine == is_affine
    )


def test_a_plain_run_on_a_table_takes_it():
    federation = training.federation(data="iris", engine="compiled")
    assert federation.blocks.fast_paths == {"native"}


@dataclasses.dataclass(frozen=True)
class WithNewSetting(StepSettings):
    gradient_noise: float = 0.5


def test_what_it_does_not_list_turns_it_off():
    options = {"data": "iris", "engine": "compiled"}
    setup, planner = training.federation(**options).blocks.setup, training.planner(**options)

    def is_native(**changes):
        changed = dataclasses.replace(setup, **changes)
        return "native" in block_training(changed, planner, False, "threads", None).fast_paths

    assert is_native()
    assert not is_native(settings=WithNewSetting(**vars(setup.settings)))
    assert not is_native(settings=dataclasses.replace(setup.settings, fault="drop_rows"))
    methods = frozenset({"before_step"})
    assert not is_native(properties=dataclasses.replace(setup.properties, overridden=methods))
    columns = tuple(dataclasses.replace(c, kind="picture", size=1) for c in setup.schema.columns)
    assert not is_native(schema=dataclasses.replace(setup.schema, columns=columns))


@pytest.mark.slow
def test_it_runs_where_no_cache_can_be_written(tmp_path, fit):
    """A file stands in the way of each folder, which stops even root."""
    shutil.copytree(ROOT / "fedtrain", "lib/fedtrain", ignore=shutil.ignore_patterns("__pycache__"))
    for package in (tmp_path / "lib").rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    places = {"PYTHONPATH": "lib", "HOME": "home", "XDG_CACHE_HOME": "home"}
    flags = ["--engine=compiled", "--data=iris", "--rounds=2", "--run_dir=run"]
    command = [sys.executable, "-m", "fedtrain.main", *flags]
    subprocess.run(command, env=os.environ | places, check=True, timeout=300)
    assert not list(tmp_path.rglob("*.nbi"))
    assert_close(weights("run"), weights(fit(data="iris", rounds=2)), atol=0)


@pytest.mark.slow
def test_a_processor_with_narrower_vectors_gives_the_same(tmp_path, fit):
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    options = {"data": "digits", "rounds": 2, "model": "mlp", "hidden_units": 21}
    flags = [f"--{name}={value}" for name, value in options.items()]
    done = helpers.cli("--engine=compiled", "--run_dir=run", *flags, env=os.environ | generic)
    assert done.returncode == 0
    assert_close(weights("run"), weights(fit(**options)), atol=2e-6)
