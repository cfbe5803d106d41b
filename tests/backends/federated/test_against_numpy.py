import numpy as np
import pytest

import fedtrain
from tests import reference, training, user_models
from tests.helpers import NO_SPLIT, assert_close, clients, weights

ENGINES = ["compiled", "tff"]
IN_ORDER = {**NO_SPLIT, "shuffle": False, "batch_size": 5, "learning_rate": 0.1, "rounds": 4}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("weighting", ["examples", "uniform"])
@pytest.mark.parametrize("mu", [0, 0.7])
def test_fedprox(fit, engine, weighting, mu):
    parts, data = clients()
    result = fit(
        backend="fedprox", engine=engine, data=data, model=user_models.known_mlp, local_epochs=2,
        weighting=weighting, proximal_strength=mu, **IN_ORDER,
    )  # fmt: skip
    expected, losses = reference.federated(
        user_models.mlp_weights(5, 3), parts, 4, 5, 2, 0.1, weighting == "uniform", mu=mu
    )
    assert_close(weights(result), expected)
    assert_close([record["train"]["loss"] for record in result.history], losses)
    assert result.summary["engine"] == engine


@pytest.mark.parametrize("engine", ENGINES)
def test_regression_with_full_batches(fit, engine):
    parts, data = clients(classes=0)
    result = fit(engine=engine, data=data, local_epochs=3, **{**IN_ORDER, "batch_size": 0})
    assert_close(
        weights(result), reference.federated(reference.zeros(5, 2), parts, 4, 0, 3, 0.1)[0]
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_sampling_shuffling_and_stragglers(fit, engine):
    """The client of 700 rows spans several chunks of steps."""
    parts, data = clients(sizes=(7, 23, 700, 1, 12, 40))
    options = {
        "backend": "fedprox", "data": data, "clients_per_round": 4, "stragglers": 0.5,
        "local_epochs": 3, "batch_size": 4, "learning_rate": 0.02, "rounds": 5, **NO_SPLIT,
    }  # fmt: skip
    planner, expected = training.planner(**options), reference.zeros(5, 3)
    for number in range(1, 6):
        trained, sizes = [], []
        for work in planner.plan(number).work:
            batches = training.rows_of_steps(work)
            trained.append(reference.local(expected, *data[:2], batches, 0.02, mu=0.1)[0])
            sizes.append(len(parts[work.client][0]))
        expected = reference.mean(trained, sizes)
    assert_close(weights(fit(engine=engine, **options)), expected)


@pytest.mark.parametrize("optimizer", ["momentum", "adagrad", "adam", "ftrl"])
def test_client_optimizers_start_afresh_each_round(fit, optimizer):
    parts, data = clients()
    result = fit(data=data, optimizer=optimizer, **IN_ORDER)
    expected, _ = reference.federated(
        reference.zeros(5, 3), parts, 4, 5, 1, 0.1, optimizer=optimizer
    )
    assert_close(weights(result), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, engine",
    [("momentum", "compiled"), ("adagrad", "compiled"), ("adam", "tff"), ("yogi", "compiled")],
)
def test_server_optimizers_across_a_resume(fit, name, engine):
    parts, data = clients()
    options = {"server_optimizer": name, "server_learning_rate": 0.1, "engine": engine, **IN_ORDER}
    fit(data=data, run_dir="run", **{**options, "rounds": 2})
    server = reference.Server(name, 0.1)
    expected, _ = reference.federated(reference.zeros(5, 3), parts, 4, 5, 1, 0.1, server=server)
    assert_close(weights(fit(data=data, run_dir="run", **options)), expected)


def test_clipping_decay_and_class_weights(fit):
    parts, data = clients()
    result = fit(data=data, clip_norm=0.5, weight_decay=0.1, class_weights="0:3,2:0.5", **IN_ORDER)
    expected, _ = reference.federated(
        reference.zeros(5, 3), parts, 4, 5, 1, 0.1, clip=0.5, decay=0.1, class_weights=[3, 1, 0.5]
    )
    assert_close(weights(result), expected)


def test_keras_regularizers_count(fit):
    parts, data = clients()
    expected, _ = reference.federated(reference.zeros(5, 3), parts, 4, 5, 1, 0.1, decay=0.1)
    assert_close(weights(fit(data=data, model=user_models.regularised, **IN_ORDER)), expected)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("backend, mu, expected", [("fedavg", None, 0.19), ("fedprox", 1, 0.185)])
def test_anchor(train, engine, backend, mu, expected):
    """The gradient is 2 (w - 1). Step one gives 0.1; step two 0.1 - 0.05 (-1.8 + mu 0.1)."""
    result = train(
        backend=backend, engine=engine, proximal_strength=mu, data=([[1.0]], [1.0]),
        task="regression", model=user_models.one_weight, local_epochs=2, learning_rate=0.05,
        rounds=1, **NO_SPLIT,
    )  # fmt: skip
    prediction = fedtrain.load_model(result.run_dir).predict(np.ones((1, 1)))["prediction"]
    assert prediction[0] == pytest.approx(expected, abs=1e-6)


def test_mu_zero_is_fedavg_and_a_larger_mu_moves_less(fit):
    options = {"data": clients()[1], "rounds": 1, "local_epochs": 5, "stragglers": 0.5}
    fedavg = weights(fit(straggler_policy="keep", **options))
    runs = [
        weights(fit(backend="fedprox", proximal_strength=mu, **options)) for mu in ("0", 0.1, 1)
    ]
    assert_close(runs[0], fedavg, atol=1e-7)
    assert reference.norm(runs[0]) > reference.norm(runs[1]) > reference.norm(runs[2])
