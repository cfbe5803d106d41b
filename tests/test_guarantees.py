"""What a flag or a layer promises holds, or the run is refused."""

from tests import user_models
from tests.helpers import NO_SPLIT, assert_close, clients, weights

PARTS, DATA = clients(sizes=(7, 23, 12, 9))
BASE = {"data": DATA, "shuffle": False, "batch_size": 5, "learning_rate": 0.1, **NO_SPLIT}
PRIVATE = {"noise_multiplier": 1, "update_clip_norm": 0.1}


def test_only_what_changes_counts_as_traffic(fit):
    frozen, normalised = (
        fit(model=model, rounds=1, **BASE).history[0]["train"]
        for model in (user_models.frozen_middle, user_models.nested_batch_norm)
    )
    assert frozen["bytes_up"] == frozen["bytes_down"] == 4 * 4 * (5 * 4 + 4 + 5 * 3 + 3)
    assert normalised["bytes_up"] == 4 * 4 * (4 * 5 + 5 * 3 + 3)


def test_batch_norms_statistics_are_neither_clipped_nor_scaled_by_a_fault(fit):
    x, y, owner = DATA
    options = {**BASE, "data": (x + 100, y, owner), "model": user_models.nested_batch_norm}
    plain = weights(fit(rounds=1, **options))
    assert_close(weights(fit(rounds=1, update_clip_norm=5, **options)), plain)
    faulty = weights(fit(rounds=1, update_clip_norm=0.01, faulty_clients=0.5, **options))
    assert_close(faulty[-2:], plain[-2:])
