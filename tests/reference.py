"""Federated training in float64 NumPy, written from the papers. It imports nothing of fedtrain."""

import numpy as np


def zeros(inputs, outputs):
    return [np.zeros((inputs, outputs)), np.zeros(outputs)]


def activations(weights, x):
    """Of dense layers with ReLU between them, from the input to the outputs."""
    layers = [x.astype(np.float64)]
    for i in range(0, len(weights), 2):
        z = layers[-1] @ weights[i] + weights[i + 1]
        layers.append(z if i == len(weights) - 2 else np.maximum(z, 0))
    return layers


def outputs(weights, x):
    return activations(weights, x)[-1]


def backward(weights, x, back):
    """The weights' gradients, given the gradient by the outputs."""
    gradients = []
    for kernel, below in zip(weights[-2::-2], activations(weights, x)[-2::-1]):
        gradients = [below.T @ back, back.sum(axis=0), *gradients]
        back = (back @ kernel.T) * (below > 0)
    return gradients


def loss_and_gradients(weights, x, y, class_weights=None):
    """The mean loss of such layers, whose weights alternate kernel and bias."""
    out = outputs(weights, x)
    if y.dtype.kind == "f":
        loss, back = np.mean((out - y) ** 2), 2 * (out - y) / y.size
    else:
        p = np.exp(out) / np.exp(out).sum(axis=1, keepdims=True)
        loss, back = -np.log(p[np.arange(len(y)), y]).mean(), (p - np.eye(p.shape[1])[y]) / len(y)
        if class_weights is not None:
            back *= np.asarray(class_weights)[y, None]
    return loss, backward(weights, x, back)


def plus(first, second, factor=1):
    return [a + factor * b for a, b in zip(first, second, strict=True)]


def in_order(count, batch, epochs=1):
    batch = batch or count
    return [np.arange(i, min(i + batch, count)) for i in range(0, count, batch)] * epochs


def norm(arrays):
    return np.sqrt(sum((array**2).sum() for array in arrays))


def local(start, x, y, batches, rate, mu=0, clip=0, decay=0, optimizer="sgd", **extras):
    """Returns the weights after the batches, and the sum of the examples' losses."""
    weights, total = [w.astype(np.float64) for w in start], 0.0
    m = [np.zeros_like(w) for w in weights]
    v = [np.full_like(w, 0.0 if optimizer == "adam" else 0.1) for w in weights]
    for t, rows in enumerate(batches, 1):
        loss, gradients = loss_and_gradients(weights, x[rows], y[rows], extras.get("class_weights"))
        total += loss * len(rows)
        if "penalty" in extras:
            gradients = plus(gradients, extras["penalty"](weights, x[rows]))
        shrink = min(1, clip / norm(gradients)) if clip else 1
        for i, w in enumerate(weights):
            g = shrink * gradients[i] + decay * w + mu * (w - start[i])
            if "correction" in extras:
                g = g + extras["correction"][i]
            if optimizer == "momentum":
                g = m[i] = 0.9 * m[i] + g
            elif optimizer in ("adagrad", "ftrl"):  # FTRL without penalties is Adagrad
                v[i] += g**2
                g = g / np.sqrt(v[i])
            elif optimizer == "adam":
                m[i], v[i] = 0.9 * m[i] + 0.1 * g, 0.999 * v[i] + 0.001 * g**2
                g = np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m[i] / (np.sqrt(v[i]) + 1e-7)
            weights[i] = w - rate * g
    return weights, total


class Server:
    """Reddi et al., "Adaptive Federated Optimization", and server momentum."""

    def __init__(self, name="sgd", rate=1.0, tau=1e-3):
        self.name, self.rate, self.tau, self.m, self.v = name, rate, tau, {}, {}

    def step(self, weights, deltas):
        return [w + self.rate * self._move(i, d) for i, (w, d) in enumerate(zip(weights, deltas))]

    def _move(self, i, d):
        m, v = self.m.get(i, 0), self.v.get(i, self.tau**2)
        if self.name == "sgd":
            return d
        if self.name == "momentum":
            self.m[i] = 0.9 * m + d
            return self.m[i]
        self.m[i] = d if self.name == "adagrad" else 0.9 * m + 0.1 * d
        self.v[i] = {
            "adagrad": v + d**2,
            "adam": 0.99 * v + 0.01 * d**2,
            "yogi": v - 0.01 * d**2 * np.sign(v - d**2),
        }[self.name]
        return self.m[i] / (np.sqrt(self.v[i]) + self.tau)


def updates(weights, clients, batch, epochs, rate, **options):
    """Each client's change to the weights, and the mean loss over all their examples."""
    results = [
        local(weights, x, y, in_order(len(x), batch, epochs), rate, **options) for x, y in clients
    ]
    deltas = [[new - old for new, old in zip(result, weights)] for result, _ in results]
    return deltas, sum(loss for _, loss in results) / (epochs * sum(len(x) for x, _ in clients))


def mean(deltas, shares=None):
    return [np.average(layer, axis=0, weights=shares) for layer in zip(*deltas)]


def federated(weights, clients, rounds, batch, epochs, rate, uniform=False, server=None, **options):
    """Every client in every round, unshuffled. Returns the weights and each round's loss."""
    server, losses = server or Server(), []
    for _ in range(rounds):
        deltas, loss = updates(weights, clients, batch, epochs, rate, **options)
        weights = server.step(
            weights, mean(deltas, None if uniform else [len(x) for x, _ in clients])
        )
        losses.append(loss)
    return weights, losses


def scaffold(weights, clients, cohorts, batch, rate):
    """Algorithm 1 of Karimireddy et al., option II. c is the mean of all the clients' variates."""
    sizes = np.array([len(x) for x, _ in clients])
    own = [[0 * w for w in weights] for _ in clients]
    for cohort in cohorts:
        c, trained = mean(own, sizes), []
        for k in cohort:
            batches, correction = in_order(sizes[k], batch), plus(c, own[k], -1)
            trained.append(local(weights, *clients[k], batches, rate, correction=correction)[0])
            own[k] = plus(
                plus(own[k], c, -1), plus(weights, trained[-1], -1), 1 / (len(batches) * rate)
            )
        weights = mean(trained, sizes[cohort])
    return weights


def feddyn(weights, clients, cohorts, batch, rate, alpha):
    """Algorithm 1 of Acar et al., with every mean weighted by the clients' sizes."""
    sizes = np.array([len(x) for x, _ in clients])
    h, own = [0 * w for w in weights], [[0 * w for w in weights] for _ in clients]
    for cohort in cohorts:
        trained = []
        for k in cohort:
            linear = [-g for g in own[k]]
            batches = in_order(sizes[k], batch)
            trained.append(local(weights, *clients[k], batches, rate, alpha, correction=linear)[0])
            moved = plus(trained[-1], weights, -1)
            own[k], h = plus(own[k], moved, -alpha), plus(h, moved, -alpha * sizes[k] / sizes.sum())
        weights = plus(mean(trained, sizes[cohort]), h, -1 / alpha)
    return weights


def q_fedavg(weights, clients, cohorts, batch, rate, q):
    """Algorithm 2 of Li et al., with every sum weighted by the clients' sizes."""
    for cohort in cohorts:
        deltas, h = [0 * w for w in weights], 0
        for x, y in (clients[k] for k in cohort):
            loss, _ = loss_and_gradients(weights, x, y)
            trained, _ = local(weights, x, y, in_order(len(x), batch), rate)
            delta_w = [(w - t) / rate for w, t in zip(weights, trained)]
            deltas = plus(deltas, delta_w, len(x) * loss**q)
            h += len(x) * (q * loss ** (q - 1) * norm(delta_w) ** 2 + loss**q / rate)
        weights = plus(weights, deltas, -1 / h)
    return weights
