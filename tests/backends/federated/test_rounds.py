import os

import numpy as np
import pytest

import fedtrain
from tests import reference, training
from tests.helpers import NO_SPLIT, assert_close, clients, records, slow, weights


def planner(sizes, **options):
    return training.planner(data=clients(sizes)[1], **NO_SPLIT, **options)


def visited(work):
    return np.concatenate(training.rows_of_steps(work))


def test_each_epoch_visits_each_example_once_in_a_new_order():
    [work] = planner((23,), local_epochs=2, batch_size=5).plan(1).work
    first, second = visited(work).reshape(2, 23)
    assert work.batches.sizes.tolist() == [5, 5, 5, 5, 3] * 2
    assert sorted(first) == sorted(second) == list(range(23))
    assert first.tolist() != second.tolist()


def test_local_steps_run_through_epochs():
    plans = planner((7, 100), local_steps=3, batch_size=5)
    small, large = plans.plan(1).work
    assert (small.batches.sizes.tolist(), large.batches.sizes.tolist()) == ([5, 2, 5], [5, 5, 5])
    assert len(set(visited(large))) == 15
    assert plans.weights.tolist() == [7, 100]


def test_a_clients_batches_do_not_depend_on_its_cohort():
    everyone = {work.client: work for work in planner((9,) * 6).plan(3).work}
    for work in planner((9,) * 6, clients_per_round=2).plan(3).work:
        assert visited(work).tolist() == visited(everyone[work.client]).tolist()


def test_clients_are_sampled_evenly():
    plans = planner((3,) * 10, clients_per_round=3)
    cohorts = [[work.client for work in plans.plan(number).work] for number in range(1, 1001)]
    assert all(len(set(cohort)) == 3 for cohort in cohorts)
    assert np.abs(np.bincount(np.ravel(cohorts)) - 300).max() < 60


@pytest.mark.parametrize("epochs, partial", [(4, {4, 8, 12}), (1, {1, 2, 3})])
def test_stragglers_do_whole_epochs_or_else_steps(epochs, partial):
    options = {"stragglers": 0.7, "local_epochs": epochs, "batch_size": 5}
    kept, seen = planner((20,) * 10, backend="fedprox", **options), set()
    for number in range(1, 20):
        steps = [len(work.batches.sizes) for work in kept.plan(number).work]
        assert steps.count(4 * epochs) == 3
        seen |= set(steps)
    assert seen == partial | {4 * epochs}
    assert len(planner((20,) * 10, **options).plan(1).work) == 3


@pytest.mark.parametrize("engine", ["compiled", "tff"])
def test_a_round_without_clients_changes_nothing(fit, engine):
    result = fit(engine=engine, data=clients()[1], stragglers=1, rounds=2, server_optimizer="adam")
    assert_close(weights(result), reference.zeros(5, 3), atol=0)
    assert [(r["train"]["loss"], r["train"]["clients"]) for r in result.history] == [(None, 0)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["compiled", slow("tff")])
def test_same_seed_same_result_also_when_resumed(train, engine):
    options = {"engine": engine, "model": "mlp", "hidden_units": 8, "dropout": 0.2, "data_seed": 1}
    unbroken = train(rounds=4, seed=5, **options)
    train(rounds=2, seed=5, run_dir="run", **options)
    resumed = train(rounds=4, seed=5, run_dir="run", **options)
    assert_close(weights(resumed), weights(unbroken), atol=0)
    assert [r["train"] for r in resumed.history] == [r["train"] for r in unbroken.history]
    assert resumed.test == unbroken.test
    assert train(rounds=4, seed=6, **{**options, "engine": "compiled"}).test != unbroken.test


@pytest.mark.parametrize("engine", ["compiled", "tff"])
def test_a_diverged_client_is_left_out_and_counted(fit, engine, caplog):
    parts, (x, y, owner) = clients(classes=0)
    x[owner == 1] *= 1e18
    result = fit(
        engine=engine, data=(x, y, owner), rounds=2, batch_size=5, learning_rate=0.01,
        weighting="uniform", shuffle=False, **NO_SPLIT,
    )  # fmt: skip
    del parts[1]
    expected, _ = reference.federated(reference.zeros(5, 2), parts, 2, 5, 1, 0.01, uniform=True)
    assert_close(weights(result), expected)
    assert [(r["train"]["clients"], r["train"]["diverged"]) for r in result.history] == [(3, 1)] * 2
    assert "1 client(s) diverged in round 1" in caplog.text


def test_when_all_diverge_the_last_good_round_is_kept(fit):
    with pytest.raises(fedtrain.RunError, match="diverged. Use --learning_rate=0.0"):
        fit(data=clients(classes=0)[1], learning_rate=5, run_dir="run", checkpoint_every=1000)
    assert len(records("run")) > 1
    assert all(np.isfinite(w).all() for w in weights("run"))


def test_one_client_a_round_may_diverge_unless_that_keeps_happening(fit):
    _, (x, y, owner) = clients((6,) * 20, classes=0)
    options = {"clients_per_round": 1, "batch_size": 2, "learning_rate": 0.01, **NO_SPLIT}
    some = np.where((owner % 3 == 0)[:, None], x * 1e18, x)
    trained = [r["train"] for r in fit(data=(some, y, owner), rounds=60, **options).history]
    assert 10 < sum(train["diverged"] for train in trained) < 30
    assert trained[-1]["clients"] + trained[-1]["diverged"] == 1 and len(trained) == 60
    with pytest.raises(fedtrain.RunError, match="round 10 diverged, as had the 9 before them"):
        fit(data=(x * 1e18, y, owner), **options)
    with pytest.raises(fedtrain.RunError, match="Every client of round 3 diverged"):
        fit(data=(x * 1e18, y, owner), rounds=3, **options)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_weights_that_the_server_blows_up_are_not_saved(fit):
    with pytest.raises(fedtrain.RunError, match="server's weights diverged in round 1"):
        fit(data=clients()[1], server_learning_rate=1e39, checkpoint_every=1, run_dir="run")
    assert not os.listdir("run/checkpoints")


def test_a_model_worse_than_a_constant_says_so(train, caplog):
    train(data=clients(classes=0)[1], learning_rate=2, rounds=2)
    assert "worse than a constant prediction" in caplog.text
