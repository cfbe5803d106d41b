"""Models as users write them."""

import numpy as np
import tensorflow as tf

import fedtrain

layers = tf.keras.layers


def mlp_weights(inputs, outputs):
    rng = np.random.default_rng(1)
    shapes = [(inputs, 6), (6,), (6, outputs), (outputs,)]
    return [rng.normal(0, 0.5, shape).astype(np.float32) for shape in shapes]


def known_mlp(input_shape, num_outputs):
    stack = [tf.keras.Input(input_shape), layers.Dense(6, "relu"), layers.Dense(num_outputs)]
    model = tf.keras.Sequential(stack)
    model.set_weights(mlp_weights(input_shape[0], num_outputs))
    return model


def one_weight(input_shape, num_outputs):
    return tf.keras.Sequential([layers.Dense(1, use_bias=False, kernel_initializer="zeros")])


def noisy(input_shape, num_outputs):
    return tf.keras.Sequential(
        [
            layers.GaussianNoise(0.1),
            layers.Dense(8, "tanh"),
            layers.Dropout(0.5),
            layers.Dense(num_outputs),
        ]
    )


def nested_batch_norm(input_shape, num_outputs):
    inner = tf.keras.Sequential([layers.BatchNormalization(momentum=0.5)])
    return tf.keras.Sequential([inner, layers.Flatten(), layers.Dense(num_outputs)])


def conv_batch_norm(input_shape, num_outputs):
    return tf.keras.Sequential(
        [
            layers.Conv2D(3, 3, use_bias=False),
            layers.BatchNormalization(),
            layers.Flatten(),
            layers.Dense(num_outputs),
        ]
    )


class FrozenMiddle(tf.keras.Model):
    def __init__(self, outputs):
        super().__init__()
        self.stack = [layers.Dense(4), layers.Dense(5, trainable=False), layers.Dense(outputs)]

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


def frozen_middle(input_shape, num_outputs):
    return FrozenMiddle(num_outputs)


def regularised(input_shape, num_outputs):
    penalty = tf.keras.regularizers.L2(0.05)
    dense = layers.Dense(
        num_outputs,
        kernel_initializer="zeros",
        kernel_regularizer=penalty,
        bias_regularizer=penalty,
    )
    return tf.keras.Sequential([dense])


def constrained(input_shape, num_outputs):
    return tf.keras.Sequential(
        [
            layers.Dense(4, kernel_constraint="non_neg"),
            layers.Dense(num_outputs, kernel_constraint="unit_norm"),
        ]
    )


def unseeded(input_shape, num_outputs):
    jitter = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)))
    return tf.keras.Sequential([jitter, layers.Dense(num_outputs)])


def softmax(input_shape, num_outputs):
    return tf.keras.Sequential([layers.Dense(num_outputs, "softmax")])


def too_wide(input_shape, num_outputs):
    return tf.keras.Sequential([layers.Dense(num_outputs + 1)])


def iris_columns():
    names = ["sepal_length_cm", "sepal_width_cm", "petal_length_cm", "petal_width_cm"]
    return [tf.feature_column.numeric_column(name) for name in names]


def softmax_model_fn(features, labels, mode, params):
    """Softmax regression with Adagrad, as TensorFlow 1's tutorials wrote it."""
    v1 = tf.compat.v1
    assert len(features) == 4, "the label must not be among the features"
    x = v1.feature_column.input_layer(features, params["feature_columns"])
    kernel = v1.get_variable("kernel", [4, 3], initializer=v1.zeros_initializer())
    logits = x @ kernel + v1.get_variable("bias", [3], initializer=v1.zeros_initializer())
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"logits": logits})
    loss = v1.losses.sparse_softmax_cross_entropy(labels, logits)
    if mode == tf.estimator.ModeKeys.EVAL:
        scores = fedtrain.StreamingMetrics(3).eval_metric_ops(labels, tf.argmax(logits, 1))
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=scores)
    step = v1.train.AdagradOptimizer(0.5).minimize(loss, v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


def reporting_step(model, optimizer, x, y, metrics):
    with tf.GradientTape() as tape:
        logits = model(x, training=True)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
    variables = model.trainable_weights
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
    predicted = tf.argmax(logits, 1)
    counted = tf.reduce_sum(metrics.update(y, predicted)["confusion_matrix"])
    return {"loss": loss, "predicted": predicted, "labels": y, "x": x, "counted": counted}


def failing_step(model, optimizer, x, y):
    raise KeyError("my own mistake")


def plain_step(model, optimizer, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))
    variables = model.trainable_weights
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
    return {"loss": loss}


def standard_model_fn(features, labels, mode, params):
    """Softmax regression on the columns and with the optimiser that the flags give."""
    v1, columns = tf.compat.v1, params["feature_columns"]
    x = tf.concat([v1.feature_column.input_layer(features, [column]) for column in columns], 1)
    zeros = {"initializer": v1.zeros_initializer(), "use_resource": True}
    variables = [
        v1.get_variable("kernel", [x.shape[1], 3], **zeros),
        v1.get_variable("bias", 3, **zeros),
    ]
    logits = x @ variables[0] + variables[1]
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"logits": logits})
    loss, optimizer = (
        v1.losses.sparse_softmax_cross_entropy(labels, logits),
        params["make_optimizer"](),
    )
    optimizer.iterations = v1.train.get_global_step()
    step = optimizer.apply_gradients(zip(tf.gradients(loss, variables), variables))
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


def enormous(input_shape, num_outputs):
    stack = [layers.Dense(300_000), layers.Dense(3_000_000), layers.Dense(num_outputs)]
    return tf.keras.Sequential(stack)


class Greedy(layers.Layer):
    """For a batch that is larger than the one of the checks, it asks for a petabyte."""

    def call(self, x, training=False):
        copies = tf.where(tf.shape(x)[0] > 8, 2**22, 1)
        return x + tf.reduce_sum(tf.tile(x, [copies, copies])) if training else x


def greedy(input_shape, num_outputs):
    return tf.keras.Sequential([Greedy(), layers.Dense(num_outputs)])


def bigrams(input_shape, num_outputs):
    """A language model that is a table of the next token's logits for each token."""
    return tf.keras.Sequential([tf.keras.layers.Embedding(num_outputs, num_outputs, "zeros")])


def flat_from_zero(input_shape, num_outputs):
    dense = tf.keras.layers.Dense(num_outputs, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.layers.Flatten(), dense])


def scan_and_vitals(shapes, outputs):
    """Takes a list of two inputs, which are not in the order of their names."""
    vitals, scan = (tf.keras.Input(shapes[name], name=name) for name in ("vital signs", "scan"))
    features = layers.Flatten()(layers.Conv2D(2, 3, activation="relu")(scan))
    joined = layers.Concatenate()([features, vitals])
    return tf.keras.Model([vitals, scan], layers.Dense(outputs)(joined))


def masks_by_age(shapes, outputs):
    given = {name: tf.keras.Input(shape, name=name) for name, shape in shapes.items()}
    shift = layers.Reshape((1, 1, outputs))(layers.Dense(outputs)(given["age"]))
    logits = layers.Conv2D(outputs, 3, padding="same")(given["scan"])
    return tf.keras.Model(given, layers.Add()([logits, shift]))
