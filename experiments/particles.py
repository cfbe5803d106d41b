"""Trains a next-position model on a chain of particles, then rolls it out in Estimator.predict.

The chain is joined by damped springs. Its two ends are boundary particles on known paths.
"""

from __future__ import annotations

import common
import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure

import fedtrain

PARTICLES, WINDOW, SCALE = 12, 2, 10.0


def simulate(chains: int, steps: int, rng: np.random.Generator) -> np.ndarray:
    """Displacements of shape (chains, steps, particles)."""
    speed, phase = rng.uniform(0.05, 0.3, (2, chains, 1, 2)) * [[[[1]]], [[[20]]]]
    ends = np.sin(speed * np.arange(steps)[:, None] + phase)
    x = np.repeat(rng.normal(0, 0.5, (chains, 1, PARTICLES)), steps, axis=1)
    x[:, :, [0, -1]] = ends
    for t in range(2, steps):
        now, before = x[:, t - 1], x[:, t - 2]
        stretch = np.diff(now)
        force = np.diff(0.1 * stretch + 0.01 * stretch**3)
        x[:, t, 1:-1] = (now + 0.98 * (now - before))[:, 1:-1] + force
    return x.astype(np.float32)


def features(window: tf.Tensor) -> tf.Tensor:
    """Each inner particle's two springs and its velocity, from (chains, WINDOW, particles)."""
    stretch, velocity = window[:, -1, 1:] - window[:, -1, :-1], window[:, -1] - window[:, -2]
    return tf.reshape(tf.stack([stretch[:, :-1], stretch[:, 1:], velocity[:, 1:-1]], -1), [-1, 3])


def main() -> None:
    args = common.arguments("particles", __doc__)
    tf.get_logger().setLevel("ERROR")  # every Estimator call would warn that it is deprecated
    rng, horizon = np.random.default_rng(0), 20 if args.quick else 200
    paths = simulate(100, 60, rng)
    triples = np.concatenate([paths[:, t : t + 3] for t in range(58)])
    acceleration = SCALE * np.diff(triples, 2, axis=1)[:, 0, 1:-1].reshape(-1)
    result = fedtrain.train(
        backend="estimator", data=(features(triples[:, :2]).numpy(), acceleration), model="mlp",
        hidden_units=[64, 64], steps=1000 if args.quick else 10_000, eval_every=5000,
        run_dir=args.output / "run",
    )  # fmt: skip
    truth = simulate(20, WINDOW + horizon, rng)

    def model_fn(features_in: dict, mode: str) -> tf.estimator.EstimatorSpec:
        serve = tf.saved_model.load(str(result.run_dir / "export")).signatures["serving_default"]

        def next_position(window: tf.Tensor) -> tf.Tensor:
            pushed = tf.reshape(serve(x=features(window))["prediction"], [-1, PARTICLES - 2])
            return (2 * window[:, -1] - window[:, -2])[:, 1:-1] + pushed / SCALE

        def slide(window: tf.Tensor, inner: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
            known = features_in["path"][:, WINDOW + step]
            position = tf.concat([known[:, :1], inner, known[:, -1:]], axis=1)
            return tf.ensure_shape(tf.concat([window[:, 1:], position[:, None]], 1), window.shape)

        rolled = fedtrain.rollout(next_position, slide, features_in["path"][:, :WINDOW], horizon)
        return tf.estimator.EstimatorSpec(mode, rolled.as_predictions())

    estimator = tf.estimator.Estimator(
        lambda features, mode: model_fn(features, mode), args.output / "rollout"
    )
    predicted = next(
        estimator.predict(
            lambda: tf.data.Dataset.from_tensors({"path": truth}), yield_single_examples=False
        )
    )
    future = truth[:, WINDOW:, 1:-1]
    error = np.sqrt(((predicted["outputs"] - future) ** 2).mean(axis=(0, 2)))
    at_rest = np.sqrt((future**2).mean(axis=(0, 2)))
    milliseconds = 1e3 * predicted["seconds"][0]
    print(f"RMSE at step {horizon}: {error[-1]:.4f}; predicting rest gives {at_rest[-1]:.4f}")
    print(f"Step time: median {np.median(milliseconds):.2f} ms, first {milliseconds[0]:.2f} ms")

    figure = Figure((9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.semilogy(error, label="rollout")
    left.semilogy(at_rest, label="predicting rest")
    left.set(xlabel="step", ylabel="RMSE of positions")
    left.legend()
    right.semilogy(milliseconds, ".")
    right.set(xlabel="step", ylabel="milliseconds")
    common.save(figure, args.output)


if __name__ == "__main__":
    main()
