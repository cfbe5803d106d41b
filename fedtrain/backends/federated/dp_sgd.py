"""DP-SGD (Abadi et al., 2016): a client's steps under privacy per row.

    gradient = (sum of clip(gradient_i, C) + Normal(0, (z C)^2)) / (q n)

Each of the client's n rows is in a step's batch with chance q, independently of all else. The
batches and the noise come from `SecretDraws`. All that follows this gradient, from weight decay to
the algorithm's report, sees no row.
"""

from __future__ import annotations

import functools

import numpy as np

from fedtrain.backends.federated.client import Assignment, Batch, LocalTraining, Setup
from fedtrain.backends.federated.plans import Planner, PlanSettings, Sampler
from fedtrain.bridge import Weights, tf
from fedtrain.bridge.graphs import loop
from fedtrain.bridge.network import TrainingPass, dense_gradients
from fedtrain.bridge.randomness import KeyedDraws
from fedtrain.bridge.row_gradients import RowGradients
from fedtrain.data.clients import Batches, Clients
from fedtrain.privacy.budget import Budget, BudgetSettings
from fedtrain.system.secret_draws import SecretDraws


class PoissonPlanner(Planner):
    """Draws secret batches. The cohorts and the numbers of steps stay public."""

    def __init__(
        self,
        settings: PlanSettings,
        clients: Clients | np.ndarray,
        secret_draws: SecretDraws,
        sample: Sampler | None,
        budget: BudgetSettings,
        is_blank: np.ndarray,
    ) -> None:
        """`is_blank` marks the rows without a usable label, which no batch takes."""
        self._budget, self._is_blank, self._draws = budget, is_blank, secret_draws
        super().__init__(settings, clients, secret_draws, sample)
        self.batch_size = None

    def budget(self, client: int) -> Budget:
        return Budget(self._budget, int(self.sizes[client]))

    def _steps(self, size: int) -> int:
        return self._budget.steps_for(size)

    def _visits(self, size: int, steps: int) -> int:
        return round(steps * size * self._budget.rate_for(size))

    def _batches(
        self, number: int, client: int, rows: np.ndarray, steps: int, rng: np.random.Generator
    ) -> Batches:
        drawn = self._draws.poisson_sample(
            f"batches of {client}", number, steps * len(rows), self._budget.rate_for(len(rows))
        )
        in_step, places = np.divmod(drawn[~self._is_blank[rows[drawn % len(rows)]]], len(rows))
        visited, places = np.unique(places, return_inverse=True)
        sizes = np.bincount(in_step, minlength=steps).astype(np.int32)
        positions = np.zeros((steps, sizes.max()), np.intp)
        positions[np.arange(sizes.max()) < sizes[:, None]] = places
        return Batches(rows[visited], positions, sizes)


class PrivateTraining(LocalTraining):
    """Replaces a step's gradient by the noisy one. It reports no loss, which would be exact."""

    def __init__(self, setup: Setup, planner: PoissonPlanner, draws: SecretDraws) -> None:
        super().__init__(setup)
        self._planner, self._draws = planner, draws
        losses = functools.partial(setup.loss.with_gradients, shares=tf.constant(1.0))
        self.rows = RowGradients(setup.network, setup.schema.input_shape, losses)
        self._shapes = [v.shape for v in setup.network.variables[: setup.network.num_trainable]]
        self._sizes = [shape.num_elements() for shape in self._shapes]

    def counted(self, batch: Batch, assignment: Assignment) -> Batch:
        """Gives the batch its expected size, since the true one is a secret."""
        planner = self._planner
        expected = [
            rows and rows * planner.budget(n).sampling_rate for n, rows in enumerate(planner.sizes)
        ]
        return Batch.of(
            batch.x, batch.y, tf.gather(np.array(expected, np.float32), assignment.client)
        )

    def _secrets(self, number: int, client: int, step: int) -> tuple[np.ndarray, ...]:
        """Returns a step's standard normal noise, its noise multiplier, and a seed for dropout."""
        noise = self._draws.many_normal(f"noise of {client} {step}", number, sum(self._sizes))
        seed = np.array(self._draws.seed(f"dropout of {client} {step}", number))
        return noise, np.array(self._planner.budget(client).noise_multiplier, np.float32), seed

    def training_pass(
        self, weights: Weights, batch: Batch, assignment: Assignment, step: tf.Tensor
    ) -> TrainingPass:
        clip_norm, at_once = self.setup.settings.clip_norm, self.rows.rows_at_once
        position = [assignment.round, assignment.client, step]
        noise, multiplier, seed = tf.numpy_function(
            self._secrets, position, [tf.float32, tf.float32, tf.int64]
        )
        multiplier, seed = tf.ensure_shape(multiplier, []), tf.ensure_shape(seed, [])

        def add(first: tf.Tensor, sums: Weights) -> Weights:
            def draws(row: tf.Tensor) -> KeyedDraws:
                return KeyedDraws(0, (seed, first + row, step))

            x, y = batch.x[first : first + at_once], batch.y[first : first + at_once]
            more = self.rows.clipped_sum(weights, x, y, draws, clip_norm)
            return tuple(map(tf.add, sums, more))

        parts = tf.split(noise * (multiplier * clip_norm), self._sizes)
        noisy = tuple(map(tf.reshape, parts, self._shapes))
        sums = loop(0, tf.shape(batch.x)[0], add, noisy, at_once)
        gradients = tuple(total * batch.shares for total in sums)
        if "penalty" in self.setup.properties.overridden:
            gradients = tuple(
                map(tf.add, gradients, self._of_penalty(weights, batch, assignment, step))
            )
        return TrainingPass(tf.constant(0.0), gradients, weights)

    def _of_penalty(
        self, weights: Weights, batch: Batch, assignment: Assignment, step: tf.Tensor
    ) -> Weights:
        """Returns the gradient of a penalty on the weights. One that reads rows was refused."""
        setup, trainable = self.setup, weights[: len(self._shapes)]
        with tf.GradientTape() as tape:
            tape.watch(trainable)
            client = self.stepping(assignment, step, batch, weights, ())
            penalty = setup.algorithm.penalty(setup.variables.shared.of(trainable), client)
        return dense_gradients(tape.gradient(penalty, trainable), trainable)
