"""Six algorithms and FedBuff in float64 NumPy, from their papers. It imports nothing of fedtrain.

Each takes the first weights, the clients' rows and each round's cohort, and steps through the rows
in order. It returns the global weights, and each client's personal ones if it has any.
"""

import math

import numpy as np

from tests.reference import (
    activations,
    backward,
    in_order,
    local,
    loss_and_gradients,
    mean,
    norm,
    plus,
)

BATCH, RATE = 5, 0.1


def gradient(weights, x, y):
    return loss_and_gradients(weights, x, y)[1]


def batches(client):
    x, y = client
    return [(x[rows], y[rows]) for rows in in_order(len(x), BATCH)]


def sgd(weights, client, direction=gradient):
    for x, y in batches(client):
        weights = plus(weights, direction(weights, x, y), -RATE)
    return weights


def by_size(models, clients, cohort):
    return mean(models, [len(clients[k][0]) for k in cohort])


def fedsam(weights, clients, cohorts, rho):
    def uphill(w, x, y):
        g = gradient(w, x, y)
        return gradient(plus(w, g, rho / norm(g)), x, y)

    for cohort in cohorts:
        weights = by_size([sgd(weights, clients[k], uphill) for k in cohort], clients, cohort)
    return weights, None


def mime(weights, clients, cohorts, beta):
    anchor, c, momentum = None, None, [0 * w for w in weights]

    def direction(w, x, y):
        g = gradient(w, x, y)
        if anchor is not None:
            g = plus(plus(g, gradient(anchor, x, y), -1), c)
        return [(1 - beta) * a + beta * m for a, m in zip(g, momentum)]

    for cohort in cohorts:
        trained = [sgd(weights, clients[k], direction) for k in cohort]
        anchor, c = (
            weights,
            by_size([gradient(weights, *clients[k]) for k in cohort], clients, cohort),
        )
        momentum = [(1 - beta) * g + beta * m for g, m in zip(c, momentum)]
        weights = by_size(trained, clients, cohort)
    return weights, None


def top_k(weights, clients, cohorts, share, error_norms=None):
    def largest(values):
        kept = np.argsort(-np.abs(values), axis=None)[: math.ceil(share * values.size)]
        return values * np.isin(np.arange(values.size), kept).reshape(values.shape)

    errors = [[0 * w for w in weights] for _ in clients]
    for cohort in cohorts:
        sent = []
        for k in cohort:
            wanted = plus(plus(sgd(weights, clients[k]), weights, -1), errors[k])
            sent.append(list(map(largest, wanted)))
            errors[k] = plus(wanted, sent[-1], -1)
        weights = plus(weights, by_size(sent, clients, cohort))
        if error_norms is not None:
            error_norms.append(np.mean([norm(errors[k]) for k in cohort]))
    return weights, None


def ditto(weights, clients, cohorts, strength):
    own = {}
    for cohort in cohorts:
        for k in cohort:

            def pulled(v, x, y, w=weights):
                return plus(gradient(v, x, y), plus(v, w, -1), strength)

            own[k] = sgd(own.get(k, weights), clients[k], pulled)
        weights = by_size([sgd(weights, clients[k]) for k in cohort], clients, cohort)
    return weights, [own.get(k, weights) for k in range(len(clients))]


def moon(weights, clients, cohorts, strength, temperature):
    """For a network with one hidden layer, whose outputs are the representation z."""

    def unit(w, x):
        z = activations(w, x)[1]
        length = np.maximum(np.linalg.norm(z, axis=1, keepdims=True), 1e-6)
        return z / length, length

    last = [weights] * len(clients)
    for cohort in cohorts:
        for k in cohort:

            def direction(w, x, y, ends=(weights, last[k])):
                (u, length), targets = unit(w, x), [unit(end, x)[0] for end in ends]
                odds = [np.exp((u * t).sum(axis=1, keepdims=True) / temperature) for t in targets]
                by_u = (
                    sum(o * t for o, t in zip(odds, targets)) / sum(odds) - targets[0]
                ) / temperature
                by_z = (by_u - u * (u * by_u).sum(axis=1, keepdims=True)) / length / len(x)
                first = backward(w[:2], x, by_z * (u > 0))
                return plus(gradient(w, x, y), [*first, 0, 0], strength)

            last[k] = sgd(weights, clients[k], direction)
        weights = by_size([last[k] for k in cohort], clients, cohort)
    return weights, None


def ifca(weights, clients, cohorts, clusters):
    """Algorithm 1, option II. Client k breaks a tie in favour of cluster k mod K, and so on."""
    models = [weights] * clusters

    def choice(k):
        order = np.roll(np.arange(clusters), -k)
        return min(order, key=lambda j: loss_and_gradients(models[j], *clients[k])[0])

    for cohort in cohorts:
        chosen = {k: choice(k) for k in cohort}
        trained = {k: sgd(models[chosen[k]], clients[k]) for k in cohort}
        updates = [plus(trained[k], models[chosen[k]], -1) for k in cohort]
        weights = plus(weights, by_size(updates, clients, cohort))
        for j in set(chosen.values()):
            members = [k for k in cohort if chosen[k] == j]
            models[j] = by_size([trained[k] for k in members], clients, members)
    return weights, [models[choice(k)] for k in range(len(clients))]


def fedbuff(weights, clients, speeds, rng, rounds, at_once, buffer_size, mu=0):
    """Simulates the events. Returns the weights, and each step's time and mean staleness."""
    idle, running, buffer, now, steps = list(range(len(clients))), [], [], 0, []
    while len(steps) < rounds:
        while idle and len(running) < at_once:
            drawn = rng.integers(len(idle))
            k, idle[drawn] = idle[drawn], idle[-1]
            idle.pop()
            order = in_order(len(clients[k][0]), BATCH)
            update = plus(local(weights, *clients[k], order, RATE, mu)[0], weights, -1)
            running.append((now + BATCH * len(order) / speeds[k], k, len(steps), update))
        running.sort(key=lambda job: job[:2])
        now, k, version, update = running.pop(0)
        buffer.append((k, len(steps) - version, update))
        if len(buffer) == buffer_size:
            cohort, staleness, updates = zip(*buffer)
            scaled = [[u / np.sqrt(1 + s) for u in each] for s, each in zip(staleness, updates)]
            weights = plus(weights, by_size(scaled, clients, cohort))
            steps.append((now, np.mean(staleness)))
            idle, buffer = [*idle, *cohort], []
    return weights, steps
