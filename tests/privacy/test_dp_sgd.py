"""A private step, held against a loop over single rows in plain Keras."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import fedtrain
from fedtrain.bridge import layers
from fedtrain.system.secret_draws import SecretDraws
from tests import training
from tests.helpers import assert_close, slow, weights

L = tf.keras.layers
PRIVATE = {"privacy_unit": "row", "noise_seed": 3, "classes": "0,1,2"}
ONE_CLIENT = {"num_clients": 1, "validation_fraction": 0, "test_fraction": 0, "rounds": 1}


def chain(shape, *stack):
    return tf.keras.Sequential([tf.keras.Input(shape), *stack])


def dense(shape, outputs):
    hidden = [L.Dense(5, activation="tanh"), L.Dense(1, use_bias=False), L.Dense(4, "relu")]
    return chain(shape, L.Flatten(), *hidden, L.Dense(outputs))


def convolutional(shape, outputs):
    stack = [L.Conv1D(4, 3, activation="tanh"), L.GroupNormalization(2), L.MaxPooling1D(2)]
    return chain(shape, *stack, L.Flatten(), L.Dense(outputs))


def embedding(shape, outputs):
    return chain(shape, L.Embedding(9, 4), L.Flatten(), L.Dense(outputs))


def recurrent(shape, outputs):
    return chain(shape, L.LSTM(4, return_sequences=True), L.GRU(3), L.Dense(outputs))


def over_positions(shape, outputs):
    """Its first kernel is used at each position, so its gradient is no single outer product."""
    return chain(shape, L.Dense(3, activation="tanh"), L.Flatten(), L.Dense(outputs))


def shared_layer(shape, outputs):
    twice, x = L.Dense(12, activation="tanh"), tf.keras.Input(shape)
    return tf.keras.Model(x, L.Dense(outputs)(twice(twice(L.Flatten()(x)))))


def regularised(shape, outputs):
    last = L.Dense(outputs, kernel_regularizer=tf.keras.regularizers.L2(0.1))
    return chain(shape, L.Flatten(), last)


METHODS = {
    dense: "dense", convolutional: "vectorized", embedding: "vectorized", recurrent: "loop",
    over_positions: "vectorized", shared_layer: "vectorized", regularised: "vectorized",
}  # fmt: skip


def rows_for(model, count=60):
    rng = np.random.default_rng(0)
    x = rng.integers(9, size=(count, 6)) if model is embedding else rng.normal(size=(count, 6, 2))
    return x.astype(np.float32), np.arange(count) % 3


def by_single_rows(learner, x, y, clip_norm, rate, expected_rows):
    """Takes the round's steps on the run's own batches, and returns the weights and the norms."""
    model, norms = learner.network.model, []
    learner.network.set_weights(learner.server.initial_state.weights)
    for rows in training.rows_of_steps(learner.planner.plan(1).work[0]):
        total = [np.zeros(w.shape) for w in model.trainable_weights]
        for row in rows:
            with tf.GradientTape() as tape:
                logits = model(x[row : row + 1], training=True)
                loss = tf.nn.sparse_softmax_cross_entropy_with_logits(y[row : row + 1], logits)
                loss += sum(model.losses)
            own = list(map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights)))
            norms.append(float(tf.linalg.global_norm(own)))
            total = [t + min(1, clip_norm / norms[-1]) * g.numpy() for t, g in zip(total, own)]
        for weight, summed in zip(model.trainable_weights, total):
            weight.assign_sub((rate * summed / expected_rows).astype(np.float32))
    return learner.network.get_weights(), np.array(norms)


@pytest.mark.parametrize("model", [dense, convolutional, *map(slow, list(METHODS)[2:])])
def test_a_clipped_step_equals_a_loop_over_single_rows(model, fit):
    x, y = rows_for(model)
    options = {"data": (x, y), "model": model, **PRIVATE, **ONE_CLIENT, "noise_multiplier": 1e-9}
    options |= {"batch_size": 8, "local_steps": 2, "learning_rate": 0.5, "clip_norm": 0.7}
    options |= {"input_shape": x.shape[1:]}
    learner = training.federation(**options)
    assert learner.blocks.client.rows.method == METHODS[model]
    expected, norms = by_single_rows(learner, x, y, 0.7, 0.5, 8)
    assert (norms > 0.7).any() and len(norms) != 16
    assert_close(weights(fit(**options)), expected)


def test_without_noise_and_clipping_the_steps_are_those_of_plain_sgd(fit):
    options = {"data": rows_for(dense), "model": "mlp", "hidden_units": "7,5", **ONE_CLIENT}
    options |= {"backend": "fedprox", "batch_size": 0, "local_epochs": 3, "rounds": 2}
    options |= {"learning_rate": 0.3, "weight_decay": 0.01, "optimizer": "momentum"}
    private = fit(**options, **PRIVATE, noise_multiplier=1e-14, clip_norm=1e4)
    assert_close(weights(private), weights(fit(**options)))


def test_a_chain_of_dense_layers_never_holds_a_gradient_for_each_row():
    options = {"data": rows_for(dense), "model": "mlp", "dropout": 0.1, "noise_multiplier": 0.1}
    learner = training.federation(**options, **PRIVATE, **ONE_CLIENT)
    blocks = learner.blocks
    traced = tf.function(blocks._train, autograph=False)
    graph = traced.get_concrete_function(blocks.broadcast_spec, blocks.block_spec).graph
    functions = graph.as_graph_def(add_shapes=True).library.function
    products = {node.op for each in functions for node in each.node_def if "MatMul" in node.op}
    assert blocks.client.rows.method == "dense" and products == {"MatMul"}


def test_the_noise_has_the_stated_size_and_a_row_that_overflows_adds_nothing(fit):
    x, y = np.zeros((400, 3000), np.float32), np.arange(400) % 3
    x[7] = 3e38
    options = {"data": (x, y), **PRIVATE, **ONE_CLIENT, "noise_multiplier": 1.5, "clip_norm": 2}
    run = fit(**options, batch_size=100, local_steps=9, learning_rate=1)
    kernel = weights(run)[0].ravel() / (1.5 * 2 / 100 * 3)
    assert stats.kstest(kernel, "norm").pvalue > 0.001 and abs(kernel.std() - 1) < 0.03
    assert (
        run.history[0]["train"] | {"loss": None, "examples": 900, "diverged": 0}
        == run.history[0]["train"]
    )


def test_each_row_is_in_each_batch_by_a_chance_of_its_own():
    x, y = rows_for(dense, 500)
    options = {"data": (x, np.where(np.arange(500) < 100, 3, y)), **PRIVATE, **ONE_CLIENT}
    planner = training.federation(
        **options, noise_multiplier=1, batch_size=50, local_steps=2000
    ).planner
    batches = training.rows_of_steps(planner.plan(1).work[0])
    sizes, visits = list(map(len, batches)), np.bincount(np.concatenate(batches))
    assert all(len(set(rows)) == len(rows) for rows in batches)
    assert not visits[:100].any()  # Their class is not among --classes.
    assert np.mean(sizes) == pytest.approx(40, rel=0.02) and np.var(sizes) == pytest.approx(
        36, rel=0.15
    )
    assert visits[100:].var() == pytest.approx(180, rel=0.25)


def test_the_fast_noise_is_normal_also_in_its_tails_and_differs_by_purpose():
    values = SecretDraws(1).many_normal("a", 1, 2_000_001)
    assert len(values) == 2_000_001 and stats.kstest(values[::7], "norm").pvalue > 0.001
    assert (np.abs(values) > 4).sum() == pytest.approx(2e6 * 2 * stats.norm.sf(4), rel=0.3)
    others = [SecretDraws(1).many_normal(*key, 10**6) for key in (("b", 1), ("a", 2))]
    correlations = np.corrcoef([values[: 10**6], values[-(10**6) :], *others])
    assert np.abs(correlations - np.eye(4)).max() < 0.005


class Centred(L.Layer):
    def call(self, x):
        return x - tf.reduce_mean(x, axis=0)


class CentredInPrediction(L.Layer):
    def call(self, x, training=False):
        return x if training else x - tf.reduce_mean(x, axis=0)


@pytest.mark.parametrize("kind", [L.BatchNormalization, Centred, CentredInPrediction])
def test_a_layer_that_mixes_rows_is_refused_by_its_name(kind):
    def model(shape, outputs):
        return chain(shape, L.Flatten(), L.Dense(4), kind(name="culprit"), L.Dense(outputs))

    with pytest.raises(fedtrain.UserError, match=r"with the layer 'culprit' .* mixes the rows"):
        training.federation(
            data=rows_for(dense), model=model, **PRIVATE, **ONE_CLIENT, noise_multiplier=0.1
        )


def test_a_frozen_batch_norm_mixes_nothing_but_a_loss_may():
    def model(shape, outputs):
        return chain(shape, L.Flatten(), L.BatchNormalization(trainable=False), L.Dense(outputs))

    def loss(labels, outputs):
        own = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs)
        return own / tf.reduce_mean(own)

    options = {"data": rows_for(dense), **PRIVATE, **ONE_CLIENT, "noise_multiplier": 0.1}
    assert layers.batch_norms(training.federation(model=model, **options).network.model)
    with pytest.raises(fedtrain.UserError, match="with --loss: it mixes the rows"):
        training.federation(loss=loss, **options)
