"""What a flag or a layer promises holds, or the run is refused."""

import numpy as np
import pytest

import fedtrain
from tests import reference, user_models
from tests.helpers import NO_SPLIT, assert_close, clients, exported_weights, slow, weights

PARTS, DATA = clients(sizes=(7, 23, 12, 9))
BASE = {"data": DATA, "shuffle": False, "batch_size": 5, "learning_rate": 0.1, **NO_SPLIT}
PRIVATE = {"noise_multiplier": 1, "update_clip_norm": 0.1}


class ByLoss(fedtrain.Algorithm):
    def report(self, update, client):
        return fedtrain.Report(update, weight=client.loss)


@pytest.mark.slow
def test_only_what_changes_counts_as_traffic(fit):
    frozen, normalised = (
        fit(model=model, rounds=1, **BASE).history[0]["train"]
        for model in (user_models.frozen_middle, user_models.nested_batch_norm)
    )
    assert frozen["bytes_up"] == frozen["bytes_down"] == 4 * 4 * (5 * 4 + 4 + 5 * 3 + 3)
    assert normalised["bytes_up"] == 4 * 4 * (4 * 5 + 5 * 3 + 3)


@pytest.mark.slow
def test_batch_norms_statistics_are_neither_clipped_nor_scaled_by_a_fault(fit):
    x, y, owner = DATA
    options = {**BASE, "data": (x + 100, y, owner), "model": user_models.nested_batch_norm}
    plain = weights(fit(rounds=1, **options))
    assert_close(weights(fit(rounds=1, update_clip_norm=5, **options)), plain)
    faulty = weights(fit(rounds=1, update_clip_norm=0.01, faulty_clients=0.5, **options))
    assert_close(faulty[-2:], plain[-2:])


@pytest.mark.parametrize(
    "options, message",
    [
        (
            {"algorithm": "scaffold", "aggregator": "median"},
            "--algorithm=scaffold with --aggregator: .* bypass",
        ),
        ({"class_weights": "balanced", **PRIVATE}, "privacy with --class_weights=balanced"),
        ({"aggregator": "trimmed_mean", "clients_per_round": 2}, "three updates .* has 2"),
        ({"aggregator": "trimmed_mean", "stragglers": 0.5}, "three updates .* has 2"),
        ({"aggregator": "median", "clients_per_round": 2}, "three updates .* has 2"),
        ({"aggregator": "krum", "algorithm": ByLoss}, "--algorithm with --aggregator=krum"),
        ({"delta": 0.25, **PRIVATE}, "With 4 clients, --delta=0.25 .* set --delta=0.03"),
    ],
)
def test_a_guarantee_that_would_lapse_is_refused(fit, options, message, tmp_path):
    with pytest.raises(fedtrain.UserError, match=message):
        fit(rounds=1, **BASE, **options)
    assert not list(tmp_path.iterdir())


def test_the_trimmed_mean_of_four_trims_one_at_each_end(fit):
    deltas, _ = reference.updates(reference.zeros(5, 3), PARTS, 5, 1, 0.1)
    middle_two = [np.sort(layer, axis=0)[1:3].mean(axis=0) for layer in zip(*deltas)]
    assert_close(weights(fit(aggregator="trimmed_mean", rounds=1, **BASE)), middle_two)


def test_the_secure_sums_range_fits_large_updates(fit):
    parts, (x, y, owner) = clients(sizes=(70, 230, 120), classes=0)
    options = {**BASE, "data": (x, 1000 * y, owner), "learning_rate": 0.02, "engine": "tff"}
    result = fit(tff_aggregator="secure_sum", rounds=2, **options)
    scaled = [(x, 1000 * y) for x, y in parts]
    expected, _ = reference.federated(reference.zeros(5, 2), scaled, 2, 5, 1, 0.02)
    assert_close(weights(result), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.pinned
def test_a_secure_sum_of_ones_own_that_clips_is_warned_of(fit, caplog):
    import tensorflow_federated as tff

    narrow = tff.aggregators.MeanFactory(tff.aggregators.SecureSumFactory(0.01))
    fit(tff_aggregator=narrow, engine="tff", algorithm="feddyn", rounds=2, **BASE)
    assert caplog.text.count("clipped the updates of 4 client(s) in round 1") == 1


@pytest.mark.slow
def test_compression_repeats_also_across_a_resume(fit):
    options = {**BASE, "data": clients(features=100)[1], "engine": "tff"}
    unbroken = weights(fit(tff_aggregator="compression", rounds=2, **options))
    fit(tff_aggregator="compression", rounds=1, run_dir="run", **options)
    resumed = fit(tff_aggregator="compression", rounds=2, run_dir="run", **options)
    assert_close(weights(resumed), unbroken, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"server_optimizer": "momentum", "rounds": 6},
        slow({"backend": "parameter_server", "num_workers": 1, "num_ps": 2, "steps": 20}),
    ],
    ids=["server momentum", "shards"],
)
def test_constraints_hold_in_the_export(train, options):
    first, _, second, _ = exported_weights(train(model=user_models.constrained, **BASE, **options))
    assert first.min() == 0
    assert_close([np.linalg.norm(second, axis=0)], [np.ones(3)])


@pytest.mark.parametrize(
    "backend",
    [{"backend": "estimator"}, slow({"backend": "parameter_server", "num_workers": 1})],
    ids=str,
)
def test_ftrl_starts_from_the_models_weights_and_keeps_them_as_the_rate_falls(train, backend):
    x, y, _ = DATA
    options = {**BASE, "data": (x, y), "batch_size": 0, "model": user_models.known_mlp, **backend}
    result = train(optimizer="ftrl", steps=3, schedule="linear", final_rate_share=0.1, **options)
    model, squares = user_models.mlp_weights(5, 3), [0.1] * 4
    for rate in (0.1, 0.07, 0.04):
        _, gradients = reference.loss_and_gradients(model, x, y)
        squares = [n + g**2 for n, g in zip(squares, gradients)]
        model = [w - rate * g / np.sqrt(n) for w, g, n in zip(model, gradients, squares)]
    assert_close(exported_weights(result), model)


def test_fine_tuning_follows_a_run_that_has_spent_its_budget(train):
    privacy = {"update_clip_norm": 1, "target_epsilon": 8, "noise_seed": 0}
    result = train(data="iris", rounds=2, finetune_epochs=30, **privacy)
    assert result.summary["privacy"]["epsilon"] == pytest.approx(8, rel=1e-3)
    assert result.summary["per_client"]["finetuned"]["mean"] > 0.5
