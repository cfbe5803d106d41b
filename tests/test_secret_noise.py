"""Nothing that a finished private run leaves behind lets anyone repeat its noise or its sample."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import fedtrain
from fedtrain.system.secret_draws import SecretDraws
from tests import training
from tests.helpers import NO_SPLIT, assert_close, clients, slow, weights

PRIVATE = {
    "data": clients(sizes=(5,) * 12, features=400)[1], "clients_per_round": 6,
    "noise_multiplier": 2, "update_clip_norm": 0.1, **NO_SPLIT,
}  # fmt: skip
NOISE_ALONE = {**PRIVATE, "stragglers": 1}  # Every client straggles, and is dropped.


class StopAfterRound2(fedtrain.Callback):
    def on_record(self, record):
        if record["step"] == 3:
            raise KeyboardInterrupt


def correlation(first, second):
    return abs(np.corrcoef(first.ravel(), second.ravel())[0, 1])


@pytest.mark.parametrize("engine", ["compiled", slow("tff")])
def test_the_same_command_gives_other_noise_of_the_same_size(fit, engine):
    first, second = (weights(fit(rounds=1, engine=engine, **NOISE_ALONE))[0] for _ in range(2))
    assert correlation(first, second) < 0.2
    assert [first.std(), second.std()] == pytest.approx([2 * 0.1 / 6] * 2, rel=0.15)


def test_the_same_command_gives_another_sample():
    plans = [training.planner(**PRIVATE) for _ in range(2)]
    first, second = ([each.cohort(number)[0] for number in range(1, 9)] for each in plans)
    assert first != second


@pytest.mark.parametrize(
    "place", [{}, slow({"engine": "tff"}), slow({"num_workers": 1})], ids=["here", "tff", "cluster"]
)
def test_a_stopped_run_resumes_exactly_from_a_key_that_is_gone_at_the_end(fit, place):
    options = {"rounds": 6, "checkpoint_every": 1, "eval_every": 1, **PRIVATE}
    with pytest.raises(KeyboardInterrupt):
        fit(run_dir="run", callbacks=[StopAfterRound2()], **options)
    key = Path("run/noise.key").read_bytes()
    assert Path("run/noise.key").stat().st_mode & 0o777 == 0o600

    shutil.copytree("run", "copy")
    resumed = weights(fit(run_dir="run", **options, **place))
    assert_close(resumed, weights(fit(run_dir="copy", **options)), atol=1e-6)
    files = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    assert not any(key in content or key.hex().encode() in content for content in files)


def test_a_continuation_draws_a_new_key(fit):
    [start, _] = weights(fit(run_dir="run", rounds=1, **NOISE_ALONE))
    shutil.copytree("run", "copy")
    first, second = (weights(fit(run_dir=d, rounds=2, **NOISE_ALONE))[0] for d in ("run", "copy"))
    assert correlation(first - start, second - start) < 0.2
    assert correlation(first - start, start) < 0.2


def test_noise_seed_repeats_the_run_and_is_reported_as_no_protection(train, fit, caplog):
    secret = train(rounds=2, **PRIVATE)
    assert secret.summary["privacy"]["protected"] and "no protection" not in caplog.text

    seeded = train(rounds=2, noise_seed=7, **PRIVATE)
    assert_close(weights(seeded), weights(fit(rounds=2, noise_seed=7, **PRIVATE)), atol=0)
    assert seeded.summary["privacy"]["protected"] is False and "no protection" in caplog.text
    assert "gives no protection" in (seeded.run_dir / "report.html").read_text()
    caplog.clear()
    fedtrain.compare([secret.run_dir, seeded.run_dir])
    assert caplog.text.count("no protection") == 1 and str(seeded.run_dir) in caplog.text


def test_a_loop_of_ones_own_gets_the_noise_too(fit):
    options = {"noise_seed": 3, **PRIVATE}
    with fedtrain.learning_process(**options) as federation:
        process = federation.process
        state = process.next(process.initialize(), federation.client_data(1)).state
    assert_close(state.weights, weights(fit(rounds=1, **options)))


def test_the_draws_are_normal_and_independent_between_rounds_and_purposes():
    draws = SecretDraws(noise_seed=0)
    first, *others = (draws.normal(*at, 50_000) for at in (("a", 1), ("a", 2), ("b", 1)))
    assert stats.kstest(first, "norm").pvalue > 0.01
    assert all(correlation(first, other) < 0.02 for other in others)


def test_finished_rounds_never_get_new_noise_unnoticed(fit):
    fit(run_dir="run", rounds=2, checkpoint_every=1, **PRIVATE)
    Path("run/checkpoints/step-00000002.npz").unlink()
    with pytest.raises(fedtrain.UserError, match="would spend more than epsilon states"):
        fit(run_dir="run", rounds=3, checkpoint_every=1, **PRIVATE)
