import dp_accounting
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fedtrain
from fedtrain.algorithms import aggregators
from tests import reference, training, user_models
from tests.helpers import NO_SPLIT, assert_close, clients, pinned, weights
from tests.training import prepare

BASE = {**NO_SPLIT, "shuffle": False, "batch_size": 5, "learning_rate": 0.1}
PARTS, DATA = clients(sizes=(7, 23, 12, 4, 9, 15))
SIZES = np.array([len(x) for x, _ in PARTS])


@pytest.fixture
def resumed(fit):
    """Trains half-way, and then to the end."""

    def run(rounds=4, **options):
        options = {"data": DATA, "run_dir": "resumed", **BASE, **options}
        fit(rounds=rounds // 2, **options)
        return fit(rounds=rounds, **options)

    return run


def planner(**options):
    return training.planner(**{"data": DATA, **BASE, **options})


def replay(combine, parts=PARTS, rounds=4, rate=lambda done: 0.1, **options):
    model = reference.zeros(5, 3)
    for done in range(rounds):
        deltas, _ = reference.updates(model, parts, 5, 1, rate(done), **options)
        model = [w + d for w, d in zip(model, combine(deltas))]
    return model


def weighted(deltas):
    return reference.mean(deltas, SIZES)


def times(factor, delta):
    return [factor * part for part in delta]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, shares",
    [
        ("cosine", [1, 0.78125, 0.34375, 0.125, 0.125, 0.125]),
        ("linear", [1, 17 / 24, 10 / 24, 0.125, 0.125, 0.125]),
        ("exponential", [1, 0.5, 0.25, 0.125, 0.125, 0.125]),
    ],
)
def test_a_schedule_keeps_its_first_horizon(resumed, name, shares):
    """The horizon is three rounds: half-way through one of two, cosine and linear agree."""
    result = resumed(rounds=6, schedule=name, final_rate_share=0.125)
    assert_close([record["train"]["learning_rate"] / 0.1 for record in result.history], shares)
    assert_close(weights(result), replay(weighted, rounds=6, rate=lambda done: 0.1 * shares[done]))


def test_a_central_schedule(train):
    x, y, _ = DATA
    options = {
        **BASE,
        "batch_size": 0,
        "optimizer": "sgd",
        "schedule": "cosine",
        "final_rate_share": 0.2,
    }
    result = train(backend="estimator", data=(x, y), steps=3, **options)
    model = reference.zeros(5, 3)
    for share in (1, 0.8, 0.4):
        model, _ = reference.local(model, x, y, [np.arange(len(x))], 0.1 * share)
    assert_close(fedtrain.serving.exported.read_weights(result.run_dir)["weights"], model)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["compiled", "tff"])
def test_adaptive_mu(resumed, engine):
    options = {
        "backend": "fedprox",
        "adaptive_mu": True,
        "proximal_strength": 0.15,
        "clients_per_round": 5,
    }
    result, plans = resumed(rounds=40, engine=engine, **options), planner(**options)
    model, mu, last, falls, expected = reference.zeros(5, 3), 0.15, np.nan, 0, []
    for number in range(1, 41):
        cohort = [work.client for work in plans.plan(number).work]
        deltas, loss = reference.updates(model, [PARTS[k] for k in cohort], 5, 1, 0.1, mu=mu)
        model = [w + d for w, d in zip(model, reference.mean(deltas, SIZES[cohort]))]
        expected.append(mu)
        falls = falls + 1 if loss < last else 0
        mu = mu + 0.1 if loss > last else max(0, mu - 0.1) if falls and falls % 5 == 0 else mu
        last = loss
    assert min(np.diff(expected)) < 0 < max(np.diff(expected))
    assert_close([record["train"]["mu"] for record in result.history], expected)
    assert_close(weights(result), model)


@pytest.mark.parametrize(
    "options, local, effort",
    [
        ({"engine": "tff"}, {}, lambda n: n),
        (
            {"backend": "fedprox", "proximal_strength": 2},
            {"mu": 2},
            lambda n: sum(0.8**k for k in range(n)),
        ),
        (
            {"optimizer": "momentum"},
            {"optimizer": "momentum"},
            lambda n: sum(0.9**j for k in range(n) for j in range(k + 1)),
        ),
    ],
)
def test_fednova(resumed, options, local, effort):
    efforts = np.array([effort(-(-size // 5)) for size in SIZES])

    def combine(deltas):
        normalised = weighted([times(1 / a, delta) for a, delta in zip(efforts, deltas)])
        return times(np.average(efforts, weights=SIZES), normalised)

    assert_close(weights(resumed(algorithm="fednova", **options)), replay(combine, **local))


@pytest.mark.parametrize(
    "options, formula, arguments, floats_up",
    [
        ({"algorithm": "scaffold"}, reference.scaffold, [], 2 * 18),
        ({"algorithm": "feddyn", "algorithm_args": "alpha:0.7"}, reference.feddyn, [0.7], 18),
        ({"algorithm": "qffl", "algorithm_args": {"q": 2}}, reference.q_fedavg, [2], 18 + 1),
    ],
    ids=["scaffold", "feddyn", "qffl"],
)
def test_the_papers_formula(resumed, options, formula, arguments, floats_up):
    plans = planner(clients_per_round=3)
    cohorts = [[work.client for work in plans.plan(number).work] for number in range(1, 7)]
    result = resumed(rounds=6, clients_per_round=3, **options)
    assert_close(
        weights(result), formula(reference.zeros(5, 3), PARTS, cohorts, 5, 0.1, *arguments)
    )
    assert result.history[0]["train"]["bytes_up"] == 3 * floats_up * 4


def test_scaffold_reaches_the_optimum_that_fedavg_weighs(fit):
    owner = np.repeat([0, 1], [90, 10])
    data = (np.zeros((100, 1), np.float32), owner.astype(np.float32), owner)
    options = {**BASE, "batch_size": 0, "local_epochs": 5, "task": "regression"}
    assert weights(fit(data=data, algorithm="scaffold", **options))[1] == pytest.approx(
        0.1, abs=1e-5
    )


def krum(deltas):
    def score(delta):
        distances = [reference.norm([a - b for a, b in zip(delta, other)]) ** 2 for other in deltas]
        return sum(sorted(distances)[1:4])

    return min(deltas, key=score)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options, combine",
    [
        ({"aggregator": "median"}, lambda ds: [np.median(layer, axis=0) for layer in zip(*ds)]),
        (
            {"aggregator": "trimmed_mean"},
            lambda ds: [stats.trim_mean(layer, 0.2) for layer in zip(*ds)],
        ),
        ({"aggregator": "krum"}, krum),
        ({"aggregator": "krum", "engine": "tff"}, krum),
        (
            {"update_clip_norm": 0.2, "engine": "tff"},
            lambda ds: weighted([times(min(1, 0.2 / reference.norm(d)), d) for d in ds]),
        ),
    ],
)
def test_robust_aggregation_of_scaled_updates(resumed, options, combine):
    faulty = planner(faulty_clients=0.2).faulty
    assert faulty.sum() == 1
    expected = replay(
        lambda ds: combine([times(-10 if bad else 1, d) for bad, d in zip(faulty, ds)])
    )
    assert_close(weights(resumed(faulty_clients=0.2, **options)), expected)


def test_krum_by_hand():
    assert aggregators.krum(np.array([[0.0], [1.0], [1.5], [2.5], [90.0]]), 0.2) == [1.0]


def test_flipped_labels(resumed):
    faulty = planner(faulty_clients=0.5).faulty
    parts = [(x, 2 - y if bad else y) for bad, (x, y) in zip(faulty, PARTS)]
    assert_close(weights(resumed(faulty_clients=0.5, fault="flip_labels")), replay(weighted, parts))


PRIVATE = {"update_clip_norm": 0.1, "clients_per_round": 2, "noise_seed": 0}


def test_privacy_clips_weighs_alike_and_divides_by_the_expected_cohort(resumed):
    plans, model = planner(noise_multiplier=1, **PRIVATE), reference.zeros(5, 3)
    for number in range(1, 9):
        for work, start in [(work, model) for work in plans.plan(number).work]:
            [delta], _ = reference.updates(start, [PARTS[work.client]], 5, 1, 0.1)
            model = [
                w + d for w, d in zip(model, times(min(1, 0.1 / reference.norm(delta)) / 2, delta))
            ]
    assert_close(weights(resumed(rounds=8, noise_multiplier=1e-6, **PRIVATE)), model)


def test_clients_join_independently():
    plans = planner(noise_multiplier=1, **PRIVATE)
    sizes = np.bincount([plans.plan(number).sampled for number in range(3000)], minlength=7)
    assert_close(sizes / 3000, stats.binom.pmf(range(7), 6, 1 / 3), atol=0.025)


@pytest.mark.slow
def test_the_noise_has_its_size_in_empty_rounds_too_and_on_both_engines(fit, resumed):
    data = clients(features=2000)[1]
    options = {"data": data, "noise_multiplier": 3, "stragglers": 1, **PRIVATE}
    noise = weights(fit(rounds=4, **BASE, **options))
    assert noise[0].std() == pytest.approx(3 * 0.1 / 2 * 4**0.5, rel=0.03)
    assert_close(weights(resumed(engine="tff", **options)), noise)


def test_epsilon_is_in_every_record(train):
    data = clients(sizes=(2,) * 100)[1]
    result = train(data=data, clients_per_round=10, noise_multiplier=1, update_clip_norm=1, **BASE)
    one_round = dp_accounting.PoissonSampledDpEvent(0.1, dp_accounting.GaussianDpEvent(1.0))
    for rounds in (1, 37):
        expected = dp_accounting.rdp.RdpAccountant().compose(one_round, rounds).get_epsilon(1e-5)
        assert result.history[rounds - 1]["privacy"]["epsilon"] == pytest.approx(expected)
    assert result.summary["privacy"]["epsilon"] == pytest.approx(7.9, abs=0.05)


@pytest.mark.slow
def test_a_budget_is_spent_and_not_exceeded(train):
    options = {"data": DATA, "target_epsilon": 3, "run_dir": "run", **PRIVATE, **BASE}
    assert 2.99 < train(rounds=5, **options).summary["privacy"]["epsilon"] <= 3
    with pytest.raises(
        fedtrain.UserError, match="6 rounds would spend epsilon 3.*past --target_epsilon"
    ):
        train(rounds=6, **options)
    assert train(rounds=5, **options).step == 5


@pytest.mark.parametrize(
    "options, message",
    [
        ({"noise_multiplier": 1}, "needs --update_clip_norm"),
        ({"noise_multiplier": 1, "weighting": "examples", **PRIVATE}, "privacy with --weighting"),
        ({"noise_multiplier": 1, "aggregator": "krum", **PRIVATE}, "privacy with --aggregator"),
        ({"noise_multiplier": 1, "model": user_models.nested_batch_norm, **PRIVATE}, "BatchNorm"),
        ({"algorithm": "scaffold", "optimizer": "momentum"}, "--algorithm=scaffold is defined for"),
        pinned(
            {"algorithm": "scaffold", "tff_aggregator": "secure_sum", "engine": "auto"},
            "would bypass",
        ),
        ({"num_workers": 2, "engine": "tff"}, "--engine=tff cannot run a cluster"),
        ({"tff_aggregator": "compression"}, "--engine=compiled cannot run --tff_aggregator"),
        pinned({"tff_aggregator": "zip", "engine": "auto"}, "must be compression"),
        ({"aggregator": "medain"}, "Did you mean 'median'"),
        ({"algorithm": "fednova", "optimizer": "adam"}, "--algorithm=fednova is defined for"),
    ],
)
def test_combinations_are_refused_by_name(fit, options, message, tmp_path):
    with pytest.raises(fedtrain.UserError, match=message):
        fit(data=DATA, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_secure_sum(resumed):
    assert_close(weights(resumed(tff_aggregator="secure_sum", engine="auto")), replay(weighted))


@pytest.mark.slow
def test_any_tff_aggregator(resumed):
    from fedtrain.backends.federated.engines._tff import tff

    result = resumed(tff_aggregator=tff.aggregators.UnweightedMeanFactory(), engine="auto")
    assert_close(weights(result), replay(reference.mean))
    assert result.history[0]["train"]["bytes_up"] is None


def test_compression(fit):
    parts, data = clients(features=100)
    result = fit(data=data, tff_aggregator="compression", engine="auto", rounds=1, **BASE)
    exact, _ = reference.federated(reference.zeros(100, 3), parts, 1, 5, 1, 0.1)
    assert 1e-6 < np.abs(weights(result)[0] - exact[0]).max() < 0.02 * np.abs(exact[0]).max()
    figures = result.history[0]["train"]
    assert (figures["bytes_down"], figures["bytes_up"]) == (4 * 303 * 4, 4 * (300 + 2 * 4 + 3 * 4))


def test_the_papers_two_curves(fit):
    result = fit(data=DATA, rounds=2, track_global_loss=True, track_dissimilarity=True, **BASE)
    loss, overall = reference.loss_and_gradients(weights(result), *DATA[:2])
    each = [reference.loss_and_gradients(weights(result), *part)[1] for part in PARTS]
    squares = [reference.norm([a - b for a, b in zip(own, overall)]) ** 2 for own in each]
    expected = {"loss": loss, "dissimilarity": np.average(squares, weights=SIZES)}
    assert result.history[-1]["global"] == pytest.approx(expected, rel=1e-4)


def test_results_per_client_and_after_fine_tuning(train):
    parts, data = clients(sizes=(20,) * 12, classes=0)
    options = {**BASE, "learning_rate": 0.01}
    result = train(data=data, test_data=data, rounds=1, finetune_epochs=2, **options)

    def rmse(model, x, y):
        return np.sqrt(np.mean((x @ model[0] + model[1] - y) ** 2))

    shared = [rmse(weights(result), *part) for part in parts]
    tuned = [
        reference.local(weights(result), *p, reference.in_order(20, 5, 2), 0.01)[0] for p in parts
    ]
    table = pd.read_csv(result.run_dir / "clients.csv")
    assert table.client.tolist() == list(range(12))
    assert_close(table.rmse, shared)
    assert_close(table.finetuned_rmse, [rmse(model, *part) for model, part in zip(tuned, parts)])
    spread = result.summary["per_client"]["global"]
    assert spread["worst_tenth"] == pytest.approx(np.mean(sorted(shared)[-2:]))
    assert spread["std"] == pytest.approx(np.std(shared), rel=1e-4)


def test_dealt_clients_are_tested_on_their_own_labels():
    data, _ = prepare(fedtrain.Config.from_options(data="digits", partition="shards"))
    for k in range(10):
        assert set(data.y[data.test[data.test_owners == k]]) <= set(data.y[data.clients[k]])
