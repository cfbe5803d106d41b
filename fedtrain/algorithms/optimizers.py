"""Optimisers as pure functions of one weight: (weight, gradient, slots) -> (weight, slots).

The client optimisers have the formulas and constants of Keras' own, which the central backends use.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from fedtrain.bridge import MOMENTUM, Weights, tf

Slots = tuple[tf.Tensor, ...]
Stepped = tuple[tf.Tensor, Slots]
# A rule takes a weight, its gradient and slots, the learning rate, and the step's number from 1.
Rule = Callable[[tf.Tensor, tf.Tensor, Slots, tf.Tensor, tf.Tensor], Stepped]

_EPSILON = 1e-7


@dataclasses.dataclass(frozen=True)
class Optimizer:
    rule: Rule
    initial_slots: tuple[float, ...] = ()

    def init(self, weights: Sequence[tf.Tensor]) -> Weights:
        """Returns the initial slots of all the weights, in one flat tuple."""
        return tuple(tf.fill(w.shape, value) for w in weights for value in self.initial_slots)

    def apply(
        self, weights: Weights, gradients: Weights, slots: Weights, rate: tf.Tensor, step: tf.Tensor
    ) -> tuple[Weights, Weights]:
        n = len(self.initial_slots)
        results = [
            self.rule(w, g, slots[i * n : (i + 1) * n], rate, step)
            for i, (w, g) in enumerate(zip(weights, gradients, strict=True))
        ]
        return tuple(w for w, _ in results), tuple(slot for _, own in results for slot in own)


def _sgd(w: tf.Tensor, g: tf.Tensor, slots: Slots, rate: tf.Tensor, step: tf.Tensor) -> Stepped:
    return w - rate * g, ()


def momentum(beta: float) -> Optimizer:
    """Returns SGD with momentum, which on the server is FedAvgM (Hsu et al., 2019).

    m = beta m + g;  w -= rate m.
    """

    def rule(w: tf.Tensor, g: tf.Tensor, slots: Slots, rate: tf.Tensor, step: tf.Tensor) -> Stepped:
        m = beta * slots[0] + g
        return w - rate * m, (m,)

    return Optimizer(rule, (0.0,))


def _adagrad(w: tf.Tensor, g: tf.Tensor, slots: Slots, rate: tf.Tensor, step: tf.Tensor) -> Stepped:
    """v += g^2;  w -= rate g / (sqrt(v) + epsilon)  (Duchi et al., 2011)."""
    v = slots[0] + g * g
    return w - rate * g / (tf.sqrt(v) + _EPSILON), (v,)


def _adam(w: tf.Tensor, g: tf.Tensor, slots: Slots, rate: tf.Tensor, step: tf.Tensor) -> Stepped:
    """Takes a step of Adam (Kingma and Ba, 2015), with the bias correction folded into the rate."""
    m, v, t = 0.9 * slots[0] + 0.1 * g, 0.999 * slots[1] + 0.001 * g * g, tf.cast(step, tf.float64)
    correction = tf.cast(tf.sqrt(1 - 0.999**t) / (1 - 0.9**t), tf.float32)
    return w - rate * correction * m / (tf.sqrt(v) + _EPSILON), (m, v)


def _ftrl(w: tf.Tensor, g: tf.Tensor, slots: Slots, rate: tf.Tensor, step: tf.Tensor) -> Stepped:
    """Takes a step of FTRL-Proximal (McMahan et al., 2013), centred on the first weights.

    It has no penalties. With z centred on zero, as in Keras, the first step would erase the model.

    With z centred on zero, as in Keras, the first step would erase the global model.
    """
    n = slots[0] + g * g
    start = tf.where(tf.equal(step, 1), -tf.sqrt(slots[0]) / rate * w, slots[1])
    z = start + g - (tf.sqrt(n) - tf.sqrt(slots[0])) / rate * w
    return -z * rate / tf.sqrt(n), (n, z)


CLIENT_OPTIMIZERS = {
    "sgd": Optimizer(_sgd),
    "momentum": momentum(MOMENTUM),
    "adagrad": Optimizer(_adagrad, (0.1,)),
    "adam": Optimizer(_adam, (0.0, 0.0)),
    "ftrl": Optimizer(_ftrl, (0.1, 0.0)),
}

_SECOND_MOMENTS = {
    "adagrad": lambda v, square: v + square,
    "adam": lambda v, square: 0.99 * v + 0.01 * square,
    "yogi": lambda v, square: v - 0.01 * square * tf.sign(v - square),
}


def adaptive(name: str, beta: float, tau: float) -> Optimizer:
    """Returns FedAdagrad, FedAdam or FedYogi: Algorithm 2 of Reddi et al. (2021).

    m = beta m + (1 - beta) g;  v as in `_SECOND_MOMENTS`, from tau^2;
    w -= rate m / (sqrt(v) + tau).
    """

    def rule(w: tf.Tensor, g: tf.Tensor, slots: Slots, rate: tf.Tensor, step: tf.Tensor) -> Stepped:
        m, v = beta * slots[0] + (1 - beta) * g, _SECOND_MOMENTS[name](slots[1], g * g)
        return w - rate * m / (tf.sqrt(v) + tau), (m, v)

    return Optimizer(rule, (0.0, tau**2))


@dataclasses.dataclass(frozen=True)
class ServerOptimizerSettings:
    server_optimizer: str
    server_learning_rate: float
    server_momentum: float
    server_adaptivity: float


def server_optimizer(settings: ServerOptimizerSettings) -> Optimizer:
    """Makes the server's optimiser. Its gradient is the negative of the clients' mean update."""
    name = settings.server_optimizer
    if name in _SECOND_MOMENTS:
        beta = 0.0 if name == "adagrad" else settings.server_momentum
        return adaptive(name, beta, settings.server_adaptivity)
    return momentum(settings.server_momentum) if name == "momentum" else CLIENT_OPTIMIZERS["sgd"]
