"""Algorithms as users write them."""

import numpy as np
import tensorflow as tf

import fedtrain


class Distillation(fedtrain.Algorithm):
    """Keeps the outputs near those of the mean of the local and the global weights."""

    def __init__(self, strength=0.5):
        self.strength = strength

    def penalty(self, batch, weights, client):
        between = [(w + g) / 2 for w, g in zip(weights, client.global_weights)]
        return self.strength * tf.reduce_mean((batch.outputs - batch.call(between)) ** 2)


class Witness(fedtrain.Algorithm):
    """Writes what each method is given into the state and into `shared`, in nested structures."""

    def init_server(self, weights):
        return dict.fromkeys(("round", "loss", "mu", "share", "extra", "weights"), 0.0)

    def init_client(self, weights):
        return {"visits": 0, "seen": [tf.zeros([10]), weights[1] + 7]}

    def gradients(self, gradients, weights, client):
        return [gradients[0], tf.ones_like(gradients[1]) * client.step]

    def report(self, update, client):
        seen = [
            client.size, client.weight, client.round, client.step, client.steps,
            client.learning_rate, client.mu, client.momentum, client.loss, client.initial_loss,
        ]  # fmt: skip
        state = {
            "visits": client.state["visits"] + 1,
            "seen": (tf.stack(seen), client.state["seen"][1]),
        }
        return fedtrain.Report(
            update, state=state, extra={"size": client.size}, weight=client.steps
        )

    def advance(self, update, server):
        seen = {name: getattr(server, name) for name in ("round", "loss", "mu", "share")}
        is_second = tf.where(server.round == 2, 1.0, 0.0)
        weights = is_second * tf.reduce_sum(server.weights[0] ** 2)
        return update, {**seen, "extra": server.extra["size"], "weights": weights}


class BySize(fedtrain.Algorithm):
    def sample(self, round, sizes, count, rng):
        return rng.choice(len(sizes), count, p=sizes / sizes.sum())


class Amplified(fedtrain.Algorithm):
    def report(self, update, client):
        return fedtrain.Report([100 * u for u in update])


def heaviest(updates, weights):
    return updates[np.argmax(weights)]


def absolute_error(labels, outputs):
    return tf.reduce_mean(tf.abs(outputs - labels), axis=1)


def upper_quantile(labels, outputs):
    return tf.maximum(0.9 * (labels - outputs), -0.1 * (labels - outputs))


def brier(labels, probabilities):
    return {"own_brier": np.mean((probabilities[:, 1] - labels) ** 2), "undefined": np.nan}


def bias(labels, predictions):
    return {"bias": np.mean(predictions - labels)}


class Draws(fedtrain.Algorithm):
    """Keeps a client's last four random numbers and its own number, and the server's last two."""

    def init_server(self, weights):
        return tf.zeros(2)

    def init_client(self, weights):
        return tf.zeros(4), -1

    def step_state(self, weights, client):
        drawn = tf.random.stateless_uniform([1], client.seed)
        return tf.concat([client.state[0][1:], drawn], 0), client.number

    def advance(self, update, server):
        drawn = tf.random.stateless_uniform([1], server.seed)
        return update, tf.concat([server.shared[1:], drawn], 0)


class Everything(fedtrain.Algorithm):
    """Uses each thing that a method is given, and lets it change the weights or the logs."""

    def init_client(self, weights):
        return 0.0

    def start(self, client):
        gradients = client.mean_gradients(client.global_weights)
        return [w - 0.1 * g for w, g in zip(client.global_weights, gradients)]

    personal = start

    def penalty(self, batch, weights, client):
        return 0.1 * tf.reduce_mean(batch.call(weights, layer="penultimate") ** 2)

    def gradients(self, gradients, weights, client):
        noise = 0.01 * tf.random.stateless_normal([], client.seed) * tf.tanh(client.state)
        others = client.batch.step_gradients(client.global_weights)
        return [(g + other) / 2 + noise for g, other in zip(gradients, others)]

    def step_state(self, weights, client):
        return 0.5 * client.state + client.batch.loss(weights)

    def report(self, update, client):
        logs = {"state": client.state, "at_start": client.mean_loss(client.global_weights)}
        return fedtrain.Report(update, logs=logs, bytes_up=100 + client.number)

    def advance(self, update, server):
        factor = tf.random.stateless_uniform([], server.seed, 0.5, 1)
        return [factor * u for u in update], ()
