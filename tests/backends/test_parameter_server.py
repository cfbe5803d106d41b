import functools
import re
import subprocess
import sys

import numpy as np
import pytest

import fedtrain
from fedtrain.algorithms.optimizers import CLIENT_OPTIMIZERS
from fedtrain.bridge import layers, optimizers, tf
from fedtrain.bridge.installed import keras
from fedtrain.system import stacks
from tests import reference, user_models
from tests.helpers import NO_SPLIT, assert_close, clients, weights

PS = {"backend": "parameter_server"}


@pytest.mark.slow
def test_one_worker_equals_numpy_while_the_servers_change(fit):
    x, y, _ = clients()[1]
    options = {
        "data": (x, y), "optimizer": "adam", "learning_rate": 0.05, "batch_size": 10,
        "shuffle": False,
        "clip_norm": 0.8, "num_workers": 1, "steps_per_call": 3, "run_dir": "run", **PS, **NO_SPLIT,
    }  # fmt: skip
    fit(steps=10, num_ps=2, **options)
    result = fit(steps=17, num_ps=1, **options)
    batches = reference.in_order(43, 10, 4)[:17]
    expected, _ = reference.local(
        reference.zeros(5, 3), x, y, batches, 0.05, clip=0.8, optimizer="adam"
    )
    assert_close(weights(result), expected)


@pytest.mark.parametrize("name", CLIENT_OPTIMIZERS)
def test_the_central_optimisers_and_the_clients_equal_numpy(name):
    x, y, _ = clients()[1]
    batches, start = reference.in_order(43, 10, 2), user_models.mlp_weights(5, 3)
    expected, _ = reference.local(start, x, y, batches, 0.05, optimizer=name)

    def gradients(model, rows):
        found = reference.loss_and_gradients([w.numpy() for w in model], x[rows], y[rows])[1]
        return tuple(tf.constant(gradient, tf.float32) for gradient in found)

    variables = [tf.Variable(w, dtype=tf.float32) for w in start]
    on_variables, pure = keras.OPTIMIZERS[name](0.05), CLIENT_OPTIMIZERS[name]
    optimizers.create_slots(on_variables, variables)
    tensors, slots = tuple(map(tf.convert_to_tensor, variables)), pure.init(variables)
    for step, rows in enumerate(batches, 1):
        on_variables.apply_gradients(zip(gradients(variables, rows), variables))
        tensors, slots = pure.apply(tensors, gradients(tensors, rows), slots, 0.05, step)
    assert_close([variable.numpy() for variable in variables], expected)
    assert_close([tensor.numpy() for tensor in tensors], expected)


def branching_step(model, optimizer, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))
    variables = model.trainable_weights
    gradients = tape.gradient(loss, variables)
    tf.cond(
        optimizer.iterations < 3,
        lambda: optimizer.apply_gradients(zip(gradients, variables)),
        lambda: None,
    )
    return {"loss": loss}


@pytest.mark.slow
@pytest.mark.skipif(stacks.IS_PINNED, reason="Keras 2's optimisers do not allow it")
def test_a_step_may_apply_its_gradients_in_a_branch(fit):
    x, y, _ = clients()[1]
    result = fit(
        data=(x, y), step_fn=branching_step, optimizer="momentum", learning_rate=0.05, steps=5,
        batch_size=10, shuffle=False, num_workers=1, **PS, **NO_SPLIT,
    )  # fmt: skip
    batches = reference.in_order(43, 10)[:3]
    expected, _ = reference.local(reference.zeros(5, 3), x, y, batches, 0.05, optimizer="momentum")
    assert_close(weights(result), expected)


@pytest.mark.slow
def test_three_workers_two_servers_and_a_step_of_ones_own(train):
    x = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    y = (x[:, 0] > 0).astype(int)
    result = train(
        data=(x, y), model="mlp", hidden_units=8, step_fn=user_models.reporting_step, steps=300,
        eval_every=100, batch_size=10, num_workers=3, num_ps=2, **PS,
    )  # fmt: skip
    placed = re.findall(
        r"kernel/part_\d.*job:ps.*task:(\d)", (result.run_dir / "logs/chief-0.log").read_text()
    )
    assert sorted(placed) == ["0", "0", "1", "1"]
    assert result.test["accuracy"] > 0.9
    serve = "import sys, tensorflow as tf; f = tf.saved_model.load(sys.argv[1]).signatures"
    serve += "['serving_default']; print(f(x=tf.eye(4)[:1] * [[3.0], [-3.0]])['class_id'].numpy())"
    plain = subprocess.check_output([sys.executable, "-c", serve, result.run_dir / "export"])
    assert plain == b"[1 0]\n"

    outputs = result.step_outputs
    assert outputs["loss"].shape == (300,)
    assert outputs["predicted"].shape == outputs["labels"].shape == (3000,)
    assert ((outputs["x"][:, 0] > 0) == outputs["labels"]).all()
    assert (outputs["predicted"] == outputs["labels"])[-1000:].mean() > 0.9
    assert outputs["counted"].max() == 3000
    assert len({batch.tobytes() for batch in outputs["x"].reshape(300, -1)}) == 300


@pytest.mark.slow
def test_a_task_that_dies_is_named_with_the_end_of_its_log(train):
    with pytest.raises(fedtrain.RunError, match="(?s)chief-0 exited with status 1.*my own mistake"):
        train(
            data="iris",
            step_fn=user_models.failing_step,
            model=user_models.known_mlp,
            num_workers=1,
            num_ps=2,
            **PS,
        )


def test_a_closure_is_refused_by_name(train, tmp_path):
    def my_model(input_shape, num_outputs):
        return user_models.noisy(input_shape, num_outputs)

    with pytest.raises(fedtrain.UserError, match="--model is .*my_model, which other processes"):
        train(model=my_model, **PS)
    assert not list(tmp_path.iterdir())


def test_only_variables_with_a_constraint_or_a_joint_regulariser_stay_whole():
    dense = functools.partial(tf.keras.layers.Dense, 3, use_bias=False)
    model = tf.keras.Sequential(
        [
            dense(name="plain"),
            dense(name="summed", kernel_regularizer="l2"),
            dense(name="bounded", kernel_constraint="max_norm"),
            dense(name="joint", kernel_regularizer="orthogonal_regularizer"),
        ]
    )
    model.build((None, 3))
    whole = layers.unshardable_variables(model)
    assert [layers.owner(model, variable).name for variable in whole] == ["bounded", "joint"]
