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
