"""Ditto, MOON, IFCA, FedBuff and the manual's three examples, against NumPy across a resume."""

import ast
import inspect
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.algorithms import catalog
from tests import reference, reference_papers, user_algorithms, user_models
from tests.backends.federated.test_own_algorithms import (
    BASE,
    DATA,
    KNOWN,
    PARTS,
    SIZES,
    across_a_resume,
    cohorts,
    from_the_manual,
)
from tests.helpers import assert_close, exported_weights, records, slow, weights

START = [w.astype(float) for w in user_models.mlp_weights(5, 3)]
ARGUMENTS = {
    "ditto": {"strength": 0.5},
    "moon": {"strength": 2.0, "temperature": 0.4},
    "ifca": {"clusters": 2},
    "fedsam": {"rho": 0.2},
    "mime": {"beta": 0.6},
    "top_k": {"share": 0.3},
}
IN_THE_MANUAL = {"fedsam": "FedSAM", "mime": "Mime", "top_k": "TopK"}


def options_of(name):
    given = (
        f"{from_the_manual(name + '.py')}:{IN_THE_MANUAL[name]}" if name in IN_THE_MANUAL else name
    )
    return {"algorithm": given, "algorithm_args": ARGUMENTS[name], **KNOWN}


def expected(name):
    return getattr(reference_papers, name)(START, PARTS, cohorts(**KNOWN), **ARGUMENTS[name])


@pytest.mark.parametrize("name", ["ditto", "ifca", *map(slow, ["moon", *IN_THE_MANUAL])])
def test_it_equals_numpy_across_a_resume(fit, name):
    ours = across_a_resume(fit, **options_of(name))
    assert_close(ours, expected(name)[0])
    fedavg = reference_papers.fedsam(START, PARTS, cohorts(**KNOWN), 0)[0]
    assert name == "ditto" or reference.norm(reference.plus(ours, fedavg, -1)) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("place", [{"engine": "tff"}, {"num_workers": 1}], ids=str)
def test_all_the_additions_at_once_give_the_same_elsewhere(fit, place):
    options = {"algorithm": user_algorithms.Everything, **KNOWN}
    here, there = fit(rounds=6, **options), across_a_resume(fit, **options, **place)
    assert_close(there, weights(here))
    for ours, theirs in zip(here.history, records("run"), strict=True):
        assert theirs["train"] == pytest.approx(ours["train"], rel=1e-4)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_it_is_short_and_uses_public_names(name):
    is_ours = name not in IN_THE_MANUAL
    path = inspect.getfile(catalog.ALGORITHMS[name]) if is_ours else from_the_manual(f"{name}.py")
    text = Path(path).read_text()
    imports = [n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Import | ast.ImportFrom)]
    modules = {getattr(node, "module", None) or node.names[0].name for node in imports}
    public = {"fedtrain", "fedtrain.algorithms.base", "fedtrain.bridge"}
    assert modules <= {"__future__", "math", "tensorflow", *public}
    assert not any(alias.name.startswith("_") for node in imports for alias in node.names)
    assert len(text.splitlines()) <= 40


@pytest.mark.parametrize("name", [slow("ditto"), slow("ifca")])
def test_the_personal_models_are_tested_and_the_shared_one_is_exported(train, name):
    options = {**options_of(name), "test_data": DATA, "validation_data": DATA, "run_dir": "run"}
    del options["test_fraction"], options["validation_fraction"]
    train(rounds=3, **options)
    result, (shared, personal) = train(rounds=6, **options), expected(name)
    losses = [reference.loss_and_gradients(m, *part)[0] for m, part in zip(personal, PARTS)]
    for part in ("validation", "test"):
        assert result.summary[part]["loss"] == pytest.approx(np.average(losses, weights=SIZES))
    assert_close(exported_weights(result), shared)

    table, spreads = pd.read_csv("run/clients.csv"), result.summary["per_client"]
    assert list(table) == ["client", "test_examples", "personal_accuracy", "shared_accuracy"]
    for kind, models in (("personal", personal), ("shared", [shared] * 6)):
        hits = [(reference.outputs(m, x).argmax(1) == y).mean() for m, (x, y) in zip(models, PARTS)]
        assert_close(table[f"{kind}_accuracy"], hits)
        assert spreads[kind]["mean"] == pytest.approx(np.mean(hits))
    assert "global" not in spreads and result.summary["personal_models"]
    assert "The export is the shared model" in Path("run/report.html").read_text()


@pytest.mark.slow
def test_early_stopping_tests_the_personal_models_of_the_best_round(train):
    options = {**options_of("ifca"), "test_data": DATA, "validation_data": DATA, "eval_every": 1}
    del options["test_fraction"], options["validation_fraction"]
    result = train(**options | {"learning_rate": 1.5}, early_stopping=2, rounds=40)
    assert result.summary["exported_step"] < result.summary["step"]
    assert result.test["loss"] == pytest.approx(result.summary["validation"]["loss"])


def test_logs_are_means_and_stated_bytes_are_summed(fit):
    norms, history = [], fit(rounds=6, **options_of("top_k")).history
    reference_papers.top_k(START, PARTS, cohorts(**KNOWN), 0.3, norms)
    assert [record["train"]["error_norm"] for record in history] == pytest.approx(norms, 1e-5)
    assert {record["train"]["bytes_up"] for record in history} == {3 * 8 * (9 + 2 + 6 + 1)}


@pytest.mark.slow
def test_a_seed_differs_with_the_seed_the_round_the_client_and_the_step(fit):
    def draws(seed):
        options = {"rounds": 2, "local_steps": 2, "clients_per_round": 6, "seed": seed, **BASE}
        run = fit(algorithm=user_algorithms.Draws, **options).run_dir
        with np.load(run / "checkpoints/step-00000002.npz") as stored:
            states = stored["client_states"]
            assert states["part_1"].tolist() == states["client"].tolist()
            return [*states["part_0"].ravel(), *stored["shared/0"]]

    first = draws(0)
    assert draws(0) == first and len({*first, *draws(1)}) == 2 * (6 * 4 + 2)


@pytest.mark.slow
def test_further_passes_leave_the_step_alone_and_use_its_masks(fit):
    class Nothing(fedtrain.Algorithm):
        def penalty(self, batch, weights, client):
            batch.gradients(client.global_weights)
            client.mean_gradients(client.global_weights)
            return batch.loss(weights)  # This doubles the gradient.

        def gradients(self, gradients, weights, client):
            client.batch.call([2 * w for w in weights], layer="penultimate")
            return [g - own for g, own in zip(gradients, client.batch.gradients(weights))]

    def model(shape, outputs):
        stack = [user_models.layers.Dropout(0.5), user_models.nested_batch_norm(shape, outputs)]
        return user_models.tf.keras.Sequential(stack)

    options = {"model": model, "rounds": 2, **BASE}
    assert_close(weights(fit(algorithm=Nothing(), **options)), weights(fit(**options)))


BUFFERED = {**KNOWN, "clients_per_round": 4, "buffer_size": 2, "speed_spread": 1.0}
SPEEDS = np.exp(np.random.default_rng([0, 9, 0]).normal(size=6))


@pytest.mark.parametrize("place", [{}, slow({"num_workers": 1})], ids=str)
def test_fedbuff_equals_numpy_across_a_resume(fit, place):
    ours = across_a_resume(fit, backend="fedprox", **BUFFERED, **place)
    rng = np.random.default_rng([0, 3, 0])
    model, steps = reference_papers.fedbuff(START, PARTS, SPEEDS, rng, 6, 4, 2, mu=0.1)
    assert_close(ours, model)
    found = [(record["train"]["clock"], record["train"]["staleness"]) for record in records("run")]
    assert_close(found, steps)
    assert steps[3][1] > 0, "work from before the resume arrives after it"


@pytest.mark.slow
def test_a_buffer_of_all_clients_is_fedavg(fit):
    options = {**KNOWN, "clients_per_round": 6, "speed_spread": 1.0, "rounds": 3}
    buffered, plain = fit(buffer_size=6, **options), fit(**options)
    assert_close(weights(buffered), weights(plain))
    assert buffered.history[-1]["train"]["clock"] == pytest.approx(
        plain.history[-1]["train"]["clock"]
    )


@pytest.mark.slow
def test_stale_updates_leave_no_variance_below_zero(fit):
    x, y, owner = DATA
    options = {"data": (x / 1000, y, owner), "model": user_models.nested_batch_norm, "rounds": 30}
    options |= {"buffer_size": 1, "clients_per_round": 6, "local_steps": 200, "learning_rate": 1e-6}
    assert (weights(fit(**BUFFERED | options))[-1] >= 0).all()


def test_an_ordinary_round_waits_for_its_slowest_client(fit):
    across_a_resume(fit, speed_spread=1.0, **KNOWN)
    times = [max(5 * np.ceil(SIZES[each] / 5) / SPEEDS[each]) for each in cohorts(**KNOWN)]
    assert_close([record["train"]["clock"] for record in records("run")], np.cumsum(times))


class LogsItsLoss(fedtrain.Algorithm):
    def report(self, update, client):
        return fedtrain.Report(update, logs={"loss": client.loss})


class LogsItsSize(fedtrain.Algorithm):
    def report(self, update, client):
        return fedtrain.Report(update, logs={"size": client.size})


class DifferentiatesGradients(fedtrain.Algorithm):
    def penalty(self, batch, weights, client):
        return user_models.tf.linalg.global_norm(batch.gradients(weights))


class StartsNowhere(fedtrain.Algorithm):
    def start(self, client):
        return client.global_weights[:1]


ROWS = {
    "privacy_unit": "row",
    "target_epsilon": 300,
    "classes": "0,1,2",
    "batch_size": None,
    "shuffle": None,
}


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"algorithm": "moon", "model": "linear"}, "no hidden layer .* such as mlp"),
        (
            {"algorithm": "moon", "algorithm_args": "layer:hiden_1", "model": "mlp"},
            "mean .?hidden_1",
        ),
        ({"algorithm": LogsItsLoss}, "logs 'loss', which the records have"),
        ({"algorithm": LogsItsSize, "noise_multiplier": 1, "update_clip_norm": 1}, "logs are not"),
        ({"algorithm": DifferentiatesGradients}, "gradient of batch.gradients"),
        ({"algorithm": StartsNowhere}, "StartsNowhere.start .* a tuple of 1 as weights"),
        ({"algorithm": "ditto", **ROWS}, "reads the batch"),
        ({"algorithm": "ifca", **ROWS}, "reads client.mean_loss"),
        ({"algorithm": "scaffold", "buffer_size": 2}, "--buffer_size with --algorithm=scaffold"),
        ({"buffer_size": 7}, "there are 6 clients"),
        ({"buffer_size": 2, "engine": "tff"}, "cannot run --buffer_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused_before_training(fit, options, cause):
    with pytest.raises(fedtrain.UserError, match=cause):
        fit(run_dir="run", **KNOWN | options)
    assert not Path("run").exists()
