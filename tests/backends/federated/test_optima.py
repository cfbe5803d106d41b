"""Where each algorithm must end up. That does not depend on anyone's reading of its formula."""

import numpy as np
import pytest
from scipy import optimize

from tests.helpers import NO_SPLIT, weights

# Three clients of different sizes, whose inputs have different scales and whose optima lie apart.
RNG, SIZES = np.random.default_rng(0), np.array([10, 30, 60])
OWNER = np.repeat(np.arange(3), SIZES)
X = (RNG.normal(size=(100, 2)) * np.array([1.5, 1, 0.5])[OWNER, None]).astype(np.float32)
Y = (X[:, 0] * np.array([3, -1, 1])[OWNER] + OWNER + RNG.normal(0, 0.1, 100)).astype(np.float32)
DESIGN = np.column_stack([X, np.ones(100)])
POOLED = np.linalg.lstsq(DESIGN, Y, rcond=None)[0]
BASE = {"data": (X, Y, OWNER), "batch_size": 0, "learning_rate": 0.05, **NO_SPLIT}


def reached(fit, **options):
    kernel, bias = weights(fit(**{**BASE, "checkpoint_every": 0, "rounds": 300, **options}))
    return np.append(kernel, bias)


def client_losses(w):
    return np.bincount(OWNER, (DESIGN @ w - Y) ** 2) / SIZES


@pytest.mark.slow
def test_fedavg_with_one_step_is_gradient_descent_and_with_more_it_drifts(fit):
    assert reached(fit) == pytest.approx(POOLED, abs=1e-4)
    assert np.abs(reached(fit, local_steps=10) - POOLED).max() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"algorithm": "scaffold"}, {"algorithm": "feddyn", "algorithm_args": "alpha:1"}],
    ids=str,
)
def test_a_correction_of_drift_reaches_the_pooled_optimum_with_part_of_the_clients(fit, options):
    found = reached(fit, local_steps=10, clients_per_round=2, **options)
    assert found == pytest.approx(POOLED, abs=1e-4)


@pytest.mark.slow
def test_fedprox_with_exact_local_solutions_minimises_the_moreau_envelopes(fit):
    def envelopes(w):
        total = 0
        for k in range(3):
            x, y = DESIGN[k == OWNER], Y[k == OWNER]
            own = np.linalg.solve(
                2 * x.T @ x / len(x) + 3 * np.eye(3), 2 * x.T @ y / len(x) + 3 * w
            )
            total += len(x) * (np.mean((x @ own - y) ** 2) + 3 / 2 * ((own - w) ** 2).sum())
        return total

    found = reached(fit, backend="fedprox", proximal_strength=3, local_steps=80, rounds=100)
    assert found == pytest.approx(optimize.minimize(envelopes, POOLED).x, abs=1e-4)


@pytest.mark.slow
def test_fednova_undoes_the_bias_towards_clients_that_take_more_steps(fit):
    """They take 1, 3 and 6 steps. At a small rate, only that keeps FedAvg off the optimum."""
    options = {
        "batch_size": 10,
        "shuffle": False,
        "learning_rate": 1e-4,
        "server_learning_rate": 200,
    }
    assert reached(fit, algorithm="fednova", **options) == pytest.approx(POOLED, abs=2e-3)
    assert np.abs(reached(fit, **options) - POOLED).max() > 0.1


@pytest.mark.slow
def test_qffl_minimises_its_objective_and_helps_the_worst_client(fit):
    fair = optimize.minimize(lambda w: np.log(SIZES @ client_losses(w) ** 3), POOLED).x
    found = reached(fit, algorithm="qffl", algorithm_args="q:2", rounds=600)
    assert found == pytest.approx(fair, abs=1e-3)
    assert client_losses(found).max() < 0.7 * client_losses(POOLED).max()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["momentum", "adagrad", "adam", "yogi"])
def test_a_server_optimiser_reaches_the_pooled_optimum(fit, name):
    options = {"server_optimizer": name, "server_learning_rate": 0.1}
    options |= {} if name == "momentum" else {"server_adaptivity": 0.1, "server_learning_rate": 0.3}
    assert reached(fit, **options) == pytest.approx(POOLED, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("aggregator", ["median", "trimmed_mean", "krum"])
def test_a_robust_aggregator_finds_the_honest_clients_optimum(fit, aggregator):
    data = (np.tile(X, (5, 1)), np.tile(Y, 5), np.repeat(np.arange(5), 100))
    found = reached(fit, data=data, aggregator=aggregator, faulty_clients=0.2)
    assert found == pytest.approx(POOLED, abs=1e-4)
