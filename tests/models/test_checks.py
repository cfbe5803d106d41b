"""A user's model trains on the loss that it was written with, or is refused by name."""

import os

import numpy as np
import pytest

import fedtrain
from fedtrain.backends.federated.fast.steps import PaddedSteps
from fedtrain.bridge import layers as bridge_layers
from fedtrain.bridge import tf
from fedtrain.bridge.installed import keras
from fedtrain.bridge.randomness import KeyedDraws
from tests import training, zoo
from tests.helpers import NO_SPLIT, assert_close, clients, pinned, weights

layers = tf.keras.layers
DATA = clients()[1]
ONE_ROUND = {"data": DATA, "rounds": 1}


def ending_in(*stack):
    return lambda shape, outputs: tf.keras.Sequential([layers.Dense(outputs), *stack])


def around(make_layer):
    return lambda shape, outputs: zoo.chain(shape, outputs, layers.Dense(4), make_layer())


class BareSoftmax(tf.keras.Model):
    def __init__(self, shape, outputs):
        super().__init__()
        self.dense = layers.Dense(outputs, kernel_initializer="zeros")

    def call(self, x):
        return tf.nn.softmax(self.dense(x))


class Warming(layers.Layer):
    """Counts its calls in Python, which a graph does only once."""

    calls = 0

    def call(self, x):
        Warming.calls += 1
        return x * (1 + Warming.calls / 10)


class DetachedInGraphs(layers.Layer):
    def call(self, x):
        return x if tf.executing_eagerly() else tf.stop_gradient(x)


class Counting(layers.Layer):
    def build(self, shape):
        self.steps = self.add_weight(
            name="steps", shape=(), dtype="int32", initializer="zeros", trainable=False
        )

    def call(self, x, training=False):
        if training:
            self.steps.assign_add(1)
        return x


class Borrowing(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        gain = tf.Variable(2.0)
        self.scaled = lambda x: gain * x

    def call(self, x):
        return self.scaled(x)


def two_inputs(shape, outputs):
    inputs = [tf.keras.Input(shape), tf.keras.Input(shape)]
    return tf.keras.Model(inputs, layers.Dense(outputs)(layers.Add()(inputs)))


def stateful(shape, outputs):
    return tf.keras.Sequential(
        [layers.Reshape((-1, 1)), layers.GRU(outputs, stateful=True, name="memory")]
    )


REFUSED = {
    "softmax layer": (ending_in(layers.Softmax()), "must give logits"),
    "softmax in a Lambda": (ending_in(layers.Lambda(tf.nn.softmax)), "must give logits"),
    "bare softmax": (BareSoftmax, "must give logits"),
    "bare sigmoid": (ending_in(layers.Lambda(tf.sigmoid)), "must give logits"),
    "softmax, then a reshape": (ending_in(layers.Softmax(), layers.Flatten()), "must give logits"),
    "Python state": (around(lambda: Warming(name="warm")), "plain GradientTape.*layer 'warm'"),
    "other gradient": (around(lambda: DetachedInGraphs(name="cut")), "GradientTape.*layer 'cut'"),
    "integer state": (around(lambda: Counting(name="clock")), "layer 'clock'.*type int32"),
    "foreign variable": (around(Borrowing), "not among the model's weights"),
    "lookup": (
        lambda shape, outputs: tf.keras.Sequential(
            [layers.IntegerLookup(vocabulary=[1, 2], name="codes"), layers.Dense(outputs)]
        ),
        r"layer 'codes' \(IntegerLookup\), whose lookup table",
    ),
    "two inputs": (two_inputs, "^--model takes 2 inputs, but the data has one"),
    "stateful": (stateful, "layer 'memory'.*stateful=True"),
}


@pytest.mark.parametrize("model, message", REFUSED.values(), ids=REFUSED)
def test_refused_by_name(train, model, message):
    with pytest.raises(fedtrain.UserError, match=message) as refusal:
        train(model=model, run_dir="run", **ONE_ROUND)
    assert "\n" not in str(refusal.value) and not os.path.exists("run")


def warming(shape, outputs):
    return around(lambda: Warming(name="warm"))(shape, outputs)


@pytest.mark.parametrize("backend", [pinned("estimator"), "parameter_server"])
def test_the_central_backends_check_too(train, backend):
    with pytest.raises(fedtrain.UserError, match="plain GradientTape.*layer 'warm'"):
        train(model=f"{__file__}:warming", data=DATA, backend=backend)


@pytest.mark.parametrize("last", [layers.Lambda(tf.nn.log_softmax), layers.Activation("tanh")])
def test_outputs_that_are_no_probabilities_pass(last):
    assert training.federation(model=ending_in(last), engine="compiled", **ONE_ROUND)


def test_a_regression_may_end_in_a_sigmoid():
    model, data = ending_in(layers.Activation("sigmoid")), clients(classes=0)[1]
    assert training.federation(model=model, data=data, engine="compiled")


class OwnStep(tf.keras.Sequential):
    def train_step(self, data):
        raise AssertionError("never called")


class OwnLoss(tf.keras.Sequential):
    def compute_loss(self, *arguments, **keywords):
        return 2 * super().compute_loss(*arguments, **keywords)


def compiled(shape, outputs):
    model = tf.keras.Sequential([layers.Dense(outputs)])
    model.compile("adam", "hinge")
    return model


@pytest.mark.parametrize(
    "model, part",
    [
        (compiled, "compiled loss or compiled optimizer"),
        (lambda shape, outputs: OwnStep([layers.Dense(outputs)]), "own train_step"),
        (lambda shape, outputs: OwnLoss([layers.Dense(outputs)]), "own compute_loss"),
    ],
    ids=["compiled", "train_step", "compute_loss"],
)
def test_a_model_that_says_how_it_is_trained_is_refused(fit, model, part, tmp_path):
    with pytest.raises(fedtrain.UserError, match=f"would not use its {part}\\. .*--loss="):
        fit(model=model, **ONE_ROUND)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "dtype, cause", [pinned("mixed_bfloat16", "computes in bfloat16"), ("float64", "float32")]
)
def test_a_layer_of_another_precision_is_named_as_the_cause(fit, dtype, cause):
    def model(shape, outputs):
        odd = layers.Dense(4, dtype=dtype, name="odd")
        return tf.keras.Sequential([odd, layers.Dense(outputs)])

    with pytest.raises(fedtrain.UserError, match="layer 'odd'") as refusal:
        fit(model=model, **ONE_ROUND)
    assert cause in str(refusal.value)


@pytest.mark.slow
def test_a_fast_path_that_disagrees_gives_way(fit, monkeypatch):
    def model(shape, outputs):
        return zoo.chain(shape, outputs)

    options = {"model": model, "data": clients()[1], "rounds": 1, "engine": "compiled"}
    options["optimizer"] = "momentum"
    assert "xla" in training.federation(**options).blocks.fast_paths
    batch = PaddedSteps.batch
    monkeypatch.setattr(PaddedSteps, "batch", lambda *a: batch(*a)._replace(shares=0.2))
    assert "xla" not in training.federation(**options).blocks.fast_paths
    assert_close(weights(fit(**options)), weights(fit(fast_paths=False, **options)), atol=1e-6)


def test_an_operation_across_the_batch_never_sees_padding():
    inputs = tf.keras.Input((5,))
    mean = tf.reduce_mean if keras.NAME == "Keras 2" else tf.keras.ops.mean
    centred = tf.keras.Model(inputs, layers.Dense(3)(inputs - mean(inputs, axis=0)))
    assert not bridge_layers.tolerates_padding(centred)


@pytest.mark.slow
@pytest.mark.pinned
def test_a_layer_may_branch_on_a_tensor_as_under_keras_2s_fit(fit):
    class Branching(layers.Layer):
        def call(self, x):
            if tf.reduce_sum(tf.abs(x)) > 0:
                x = 2 * x
            return x

    doubling = around(lambda: layers.Rescaling(2.0))
    assert_close(
        weights(fit(model=around(Branching), **ONE_ROUND)),
        weights(fit(model=doubling, **ONE_ROUND)),
    )


def outputs_by_step(layer, x, steps):
    @tf.function(autograph=False)
    def run(step):
        with bridge_layers.drawing_from(layer, KeyedDraws(0, (1, 0, step))):
            return layer(x, training=True)

    layer(x)
    return np.stack([run(tf.constant(step)) for step in range(steps)])


def test_random_crop_takes_every_offset():
    picture = tf.reshape(tf.range(25.0), [1, 5, 5, 1])
    corners = outputs_by_step(layers.RandomCrop(4, 4), picture, 40)[:, 0, 0, 0, 0]
    assert set(corners) == {0, 1, 5, 6}


@pytest.mark.slow
def test_outside_training_random_crop_resizes(train):
    def model(shape, outputs):
        return zoo.chain(shape, outputs, layers.RandomCrop(3, 3))

    x = zoo.examples("augmentation")
    result = train(data=(x, np.arange(8) % 2), model=model, rounds=1, **NO_SPLIT)
    kernel, bias = weights(result)
    served = tf.saved_model.load(str(result.run_dir / "export")).signatures["serving_default"]
    # Resizing from 9 to 3 pixels takes the middle one of every three.
    assert_close(
        served(x=tf.constant(x))["logits"], x[:, 1::3, 1::3].reshape(8, -1) @ kernel + bias
    )


def test_dropout_in_a_recurrent_cell_draws_anew_at_each_time_step():
    layer = layers.RNN(zoo.NoisyCell(0.5), return_sequences=True)
    dropped = outputs_by_step(layer, tf.ones([50, 2, 3]), 1)[0] == 0
    assert (dropped[:, 0] & dropped[:, 1]).mean() == pytest.approx(0.25, abs=0.1)


def test_uint8_tokens_are_used_as_they_are(train):
    x = np.random.default_rng(0).integers(0, zoo.VOCABULARY, (300, 3)).astype(np.uint8)
    y = (x[:, 0] % 2).astype(int)
    result = train(data=(x, y), model=zoo.still_embedding, rounds=15, learning_rate=0.5)
    assert result.test["accuracy"] == 1
    assert (fedtrain.load_model(result.run_dir).predict(x).prediction == y).all()


def test_a_model_that_undoes_the_scaling_itself_still_gets_scaled_values():
    def model(shape, outputs):
        rounded = layers.Lambda(lambda x: tf.round(255 * x))
        return zoo.chain(shape, outputs, rounded, layers.Embedding(256, 2))

    data = (np.arange(120, dtype=np.uint8).reshape(40, 3), np.arange(40) % 2)
    assert training.federation(model=model, data=data, engine="compiled").schema.scales_bytes


def test_scaling_uint8_twice_is_refused(fit):
    def model(shape, outputs):
        return zoo.chain(shape, outputs, layers.Rescaling(1 / 255, name="again"))

    with pytest.raises(fedtrain.UserError, match="layer 'again' .Rescaling. scales them again"):
        fit(data=(np.ones((40, 3), np.uint8), np.arange(40) % 2), model=model, rounds=1)


@pytest.mark.parametrize("model", [zoo.still_lstm, lambda shape, outputs: zoo.chain(
    shape, outputs, layers.Conv1D(2, 2, padding="same"))], ids=["lstm", "conv1d"])  # fmt: skip
def test_a_sequence_that_was_taken_for_a_picture_is_refused(fit, model):
    with pytest.raises(fedtrain.UserError, match="set --input_shape=24,2"):
        fit(model=model, data=(np.ones((40, 24, 2)), np.arange(40) % 2), **NO_SPLIT)
