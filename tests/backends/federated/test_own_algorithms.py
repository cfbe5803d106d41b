"""Algorithms in files outside the package, on every engine and against NumPy."""

import re
from pathlib import Path

import numpy as np
import pytest

import fedtrain
from fedtrain.runs import client_states
from tests import reference, training, user_algorithms, user_models
from tests.helpers import NO_SPLIT, ROOT, assert_close, clients, slow, weights

PARTS, DATA = clients(sizes=(7, 23, 12, 4, 9, 15))
SIZES = np.array([len(x) for x, _ in PARTS])
BASE = {"data": DATA, "shuffle": False, "batch_size": 5, "learning_rate": 0.1, **NO_SPLIT}
KNOWN = {"model": user_models.known_mlp, "clients_per_round": 3, **BASE}
PLACES = pytest.mark.parametrize(
    "place", [{"engine": "compiled"}, {"engine": "tff"}, slow({"num_workers": 2})], ids=str
)

SCAFFOLD = """
import tensorflow as tf

import fedtrain


class Scaffold(fedtrain.Algorithm):
    def init_server(self, weights):
        return [tf.zeros_like(w) for w in weights]

    init_client = init_server

    def gradients(self, gradients, weights, client):
        return [g + c - own for g, c, own in zip(gradients, client.shared, client.state)]

    def report(self, update, client):
        length = client.steps * client.learning_rate
        change = [-c - u / length for c, u in zip(client.shared, update)]
        state = [own + d for own, d in zip(client.state, change)]
        return fedtrain.Report(update, state=state, extra=change)

    def advance(self, update, server):
        return update, [c + server.share * d for c, d in zip(server.shared, server.extra)]
"""


def from_the_manual(name):
    page = (ROOT / "docs/own-algorithm.md").read_text()
    Path(name).write_text(re.search(f'(?s)title="{name}"\n(.*?)```', page)[1])
    return name


def across_a_resume(fit, **options):
    fit(rounds=3, run_dir="run", **options)
    return weights(fit(rounds=6, run_dir="run", **options))


def cohorts(**options):
    plans = training.planner(**options)
    return [[work.client for work in plans.plan(number).work] for number in range(1, 7)]


@PLACES
def test_scaffold_equals_the_built_in_and_numpy(fit, place):
    Path("mine.py").write_text(SCAFFOLD)
    ours = across_a_resume(fit, algorithm="mine.py:Scaffold", **KNOWN, **place)
    start = user_models.mlp_weights(5, 3)
    assert_close(ours, reference.scaffold(start, PARTS, cohorts(**KNOWN), 5, 0.1))
    assert_close(ours, weights(fit(algorithm="scaffold", rounds=6, **KNOWN, **place)))


@pytest.mark.slow
@PLACES
def test_the_manuals_penalty_equals_numpy(fit, place):
    options = {
        "algorithm": from_the_manual("distil.py") + ":Distil",
        "algorithm_args": "strength:2",
    }
    model = user_models.mlp_weights(5, 3)
    for cohort in cohorts(**KNOWN):

        def penalty(now, x, start=model):
            gap = reference.outputs(now, x) - reference.outputs(start, x)
            return reference.backward(now, x, 2 * 2 * gap / gap.size)

        deltas, _ = reference.updates(model, [PARTS[k] for k in cohort], 5, 1, 0.1, penalty=penalty)
        model = reference.plus(model, reference.mean(deltas, SIZES[cohort]))
    assert_close(across_a_resume(fit, **options, **KNOWN, **place), model)


@pytest.mark.slow
@PLACES
def test_the_manuals_sampling_equals_numpy(fit, place):
    model, drawn = user_models.mlp_weights(5, 3), []
    for number in range(1, 7):
        cohort = np.random.default_rng([0, 3, number]).choice(6, 3, p=SIZES / SIZES.sum())
        deltas, _ = reference.updates(model, [PARTS[k] for k in cohort], 5, 1, 0.1)
        model, drawn = reference.plus(model, reference.mean(deltas)), [*drawn, len(set(cohort))]
    assert min(drawn) < 3, "a client is drawn twice"
    options = {"algorithm": from_the_manual("by_size.py") + ":BySize", "weighting": "uniform"}
    assert_close(across_a_resume(fit, **options, **KNOWN, **place), model)


@pytest.mark.parametrize("place", [{}, slow({"num_workers": 1})], ids=str)
def test_gradients_flow_through_call_for_an_instance(fit, place):
    start = user_models.mlp_weights(5, 3)

    def penalty(now, x):
        between = [(w + g) / 2 for w, g in zip(now, start)]
        gap = reference.outputs(now, x) - reference.outputs(between, x)
        direct, through = (reference.backward(w, x, 6 * gap / gap.size) for w in (now, between))
        return [a - b / 2 for a, b in zip(direct, through)]

    options = {**KNOWN, "clients_per_round": 6, "rounds": 1, "clip_norm": 0.9, **place}
    result = fit(algorithm=user_algorithms.Distillation(strength=3), **options)
    expected, losses = reference.federated(start, PARTS, 1, 5, 1, 0.1, penalty=penalty, clip=0.9)
    assert_close(weights(result), expected)
    assert result.history[0]["train"]["loss"] == pytest.approx(losses[0])


@pytest.mark.slow
def test_call_uses_the_steps_masks_and_leaves_batch_norm_alone(fit):
    class Nothing(fedtrain.Algorithm):
        def penalty(self, batch, weights, client):
            batch.call([2 * w for w in weights])
            return user_models.tf.reduce_sum(abs(batch.call(weights) - batch.outputs))

    def model(shape, outputs):
        stack = [user_models.layers.Dropout(0.5), user_models.nested_batch_norm(shape, outputs)]
        return user_models.tf.keras.Sequential(stack)

    options = {"model": model, "rounds": 2, **BASE}
    assert_close(weights(fit(algorithm=Nothing(), **options)), weights(fit(**options)))


@pytest.mark.slow
@PLACES
def test_what_the_methods_are_given(fit, place):
    options = {"backend": "fedprox", "optimizer": "momentum", "clients_per_round": 3, **BASE}
    options |= {"algorithm": user_algorithms.Witness, "local_steps": 2, "run_dir": "run", **place}
    first, result = weights(fit(rounds=1, **options)), fit(rounds=2, **options)
    before, cohort = cohorts(clients_per_round=3, **BASE)[:2]
    with np.load("run/checkpoints/step-00000002.npz") as stored:
        states = {state["client"]: state for state in stored["client_states"]}
        extra, loss, mu, number, share, squares = (stored[f"shared/{i}"] for i in range(6))

    # The bias gets the gradients 0 and then 1, whatever the data.
    assert_close([first[1]], [np.full(3, -0.1)])
    assert sorted(states) == sorted({*before, *cohort})
    losses = []
    for k in cohort:
        _, (*seen, own_loss, initial_loss), untouched, visits = states[k]
        assert seen == pytest.approx([SIZES[k], SIZES[k], 2, 2, 2, 0.1, 0.1, 0.9])
        assert initial_loss == pytest.approx(reference.loss_and_gradients(first, *PARTS[k])[0])
        assert (visits, untouched.tolist()) == (1 + (k in before), [7] * 3)
        losses.append(own_loss)
    examples = [8 if SIZES[k] == 4 else min(SIZES[k], 10) for k in cohort]
    assert loss == pytest.approx(np.average(losses, weights=examples))
    assert loss == pytest.approx(result.history[1]["train"]["loss"])
    # Each client reports the same weight, which replaces its size in the means but not in `share`.
    expected = (SIZES[cohort].mean(), SIZES[cohort].sum() / SIZES.sum(), 0.1, 2)
    assert (extra, share, mu, number) == pytest.approx(expected)
    assert squares == pytest.approx((first[0] ** 2).sum())


def test_the_initial_loss_is_computed_only_if_it_is_used():
    needs = [
        training.federation(algorithm=name, engine="compiled", **BASE)
        for name in ("qffl", "fednova")
    ]
    assert [each.blocks.needs_all_rows for each in needs] == [True, False]


@pytest.mark.slow
def test_states_that_spill_to_disk_give_the_same_run(fit, monkeypatch):
    options = {"algorithm": "scaffold", **KNOWN}
    in_memory, spilled = weights(fit(rounds=6, **options)), []
    monkeypatch.setattr(client_states, "MOST_BYTES_IN_MEMORY", 500)
    monkeypatch.setattr(client_states, "_BYTES_PER_PIECE", 500)

    class Look(fedtrain.Callback):
        def on_record(self, record):
            links = [str(path.resolve()) for path in Path("/proc/self/fd").iterdir()]
            spilled.append(any("run/checkpoints/" in link for link in links))

    assert_close(across_a_resume(fit, callbacks=[Look()], **options), in_memory, atol=0)
    assert spilled == [True] * 6


@pytest.mark.parametrize("seed", range(5))
def test_a_version_of_the_states_survives_the_writing_of_its_successor(seed, tmp_path):
    rng, initial = np.random.default_rng(seed), (np.full((2, 1), 7.0), np.int32(0))
    states, expected = client_states.ClientStates(initial, 20), np.full(20, 7.0)
    for _ in range(30):
        successor, cohort = states.successor(), rng.integers(0, 20, 5)
        values = rng.normal(size=20)[cohort]
        successor.write(cohort, (values[:, None, None], cohort))
        assert (states.read(range(20))[0][:, 1, 0] == expected).all()
        if rng.random() < 0.8:  # Otherwise the round was interrupted, and is done again.
            states, expected[cohort] = successor, values
    assert states._length <= 20 + 2 * 5


def test_under_privacy_a_reported_update_is_clipped_again(fit):
    options = {"noise_multiplier": 1e-6, "update_clip_norm": 0.01, "rounds": 2, **BASE}
    amplified = weights(fit(algorithm=user_algorithms.Amplified, **options))
    assert_close(amplified, weights(fit(**options)), atol=1e-7)


@pytest.mark.pinned
@pytest.mark.namespace
def test_auto_keeps_states_and_aggregators_on_compiled():
    requests = [
        {"algorithm": "scaffold"}, {"algorithm": "feddyn"}, {"aggregator": "median"},
        {"algorithm": "fednova"},
        {"local_layers": "head", "model": "mlp"},
    ]  # fmt: skip
    engines = [training.federation(**BASE, **options).engine for options in requests]
    assert engines == ["compiled", "compiled", "compiled", "tff", "compiled"]
    with pytest.raises(fedtrain.UserError, match="no place for clients' states"):
        fedtrain.learning_process(algorithm="scaffold", **BASE).__enter__()


PRIVATE = {"noise_multiplier": 1, "update_clip_norm": 1}
REPORT, ADVANCE = "def report(self, update, client):", "def advance(self, update, server):"
GRADIENTS = "def gradients(self, gradients, weights, client):"
SAMPLE, PENALTY = "def sample(self, round, sizes, count, rng):", "def penalty(self, batch, w, c):"


@pytest.mark.parametrize(
    "head, body, options, message",
    [
        (GRADIENTS, "[g for g in gradients]", {}, r"gradients \(.*mine.py, line 5\) returned no"),
        (GRADIENTS, "return gradients[:1]", {}, "tuple of 1 as gradients.*tuple of 2.*line 6"),
        (GRADIENTS, "return [g[0] for g in gradients]", {}, r"shape \(3,\), but .* \(5, 3\)"),
        (GRADIENTS, "return [tf.cast(g, 'double') for g in gradients]", {}, "is float64"),
        (GRADIENTS, "return client.loss", {}, r"gradients \(.*line 6\) raised AttributeError"),
        (GRADIENTS, "return gradients if client.step == 0 else ()", {}, r"line 6\).*tf.where"),
        ("def gradient(self, g, w, client):", "return g", {}, "line 5.*Did you mean 'gradients'"),
        (PENALTY, "return batch.outputs", {}, r"penalty .* shape \(None, 3\), not a scalar"),
        (PENALTY, "return batch.call(w[:1])", {}, r"penalty \(.*line 6\) raised ValueError"),
        (REPORT, "return update", {}, "Mine.report .* not a fedtrain.Report"),
        (REPORT, "return fedtrain.Report(update, state=update)", {}, "init_client gave a tuple"),
        (REPORT, "return fedtrain.Report(update, weight=update[1])", {}, "a weight of shape"),
        (REPORT, "return {}['key']", {}, r"Mine.report \(.*line 6\) raised KeyError"),
        (ADVANCE, "return update", {}, r"advance .* not the pair \(update, shared\)"),
        (ADVANCE, "return update, [1.0]", {}, "init_server gave a tuple of 0"),
        (ADVANCE, "COUNT.assign_add(1); return update, ()", {}, "advance .* changes a tf.Variable"),
        (ADVANCE, "self.count = 1; return update, ()", {}, "advance sets self.count, which happ"),
        (SAMPLE, "self.last = [0]; return [0]", {}, "sets self.last, which no checkpoint holds"),
        ("def init_client(self, weights):", "pass", {}, r"init_client \(.*line 5\) returned no"),
        ("def init_server(self):", "return ()", {}, r"init_server \(.*line 5\) raised TypeError"),
        (SAMPLE, "return [6]", {}, "sample .* from 0 to 5"),
        (SAMPLE, "return sizes > 9", {}, "sample .* client numbers"),
        (SAMPLE, "sizes / 2", {}, r"sample \(.*line 5\) returned None"),
        ("def __init__(self, a):", "pass", {}, "_args does not fit Mine, which takes 'a'"),
        ("def __init__(self, a):", "1 / a", {"algorithm_args": "a:0"}, r"line 6\) raised Zero"),
        (SAMPLE, "return [0]", PRIVATE, "privacy with --algorithm: .* its own sample"),
        (REPORT, "return fedtrain.Report(update, extra=1.0)", PRIVATE, "the extra .* not noised"),
        (REPORT, "return fedtrain.Report(update, weight=1.0)", PRIVATE, "a reported weight"),
        (ADVANCE, "return [server.share * u for u in update], ()", PRIVATE, "reads server.share"),
        (ADVANCE, "return [server.loss * u for u in update], ()", PRIVATE, "reads server.loss"),
        (
            ADVANCE, "return [tf.numpy_function(abs, [u], 'float32') for u in update], ()",
            {"engine": "tff"}, "--engine=tff cannot run the algorithm's tf.numpy_function",
        ),
    ],
)  # fmt: skip
def test_a_mistake_is_one_line_before_any_training(fit, head, body, options, message, tmp_path):
    start = "import fedtrain, tensorflow as tf\nCOUNT = tf.Variable(0)\n\n"
    Path("mine.py").write_text(f"{start}class Mine(fedtrain.Algorithm):\n  {head}\n    {body}\n")
    with pytest.raises(fedtrain.UserError, match=message) as raised:
        fit(algorithm="mine.py:Mine", **BASE, **options)
    assert "\n" not in str(raised.value)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.py"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"algorithm": "scafold"}, "Did you mean 'scaffold'"),
        ({"algorithm": user_algorithms.heaviest}, "must be a subclass of fedtrain.Algorithm"),
        ({"algorithm": "feddyn", "algorithm_args": "beta:1"}, "which takes 'alpha'"),
        ({"algorithm": "qffl", "algorithm_args": "q:-1"}, "q must be 0 or more"),
        ({"algorithm_args": "q:1"}, "--algorithm_args would be ignored"),
        ({"algorithm": user_algorithms.Amplified(), "algorithm_args": "q:1"}, "is an instance"),
        ({"algorithm": "feddyn", **PRIVATE}, "privacy with --algorithm=feddyn"),
    ],
)
def test_a_wrong_choice_is_refused(fit, options, message):
    with pytest.raises(fedtrain.UserError, match=message):
        fit(**BASE, **options)


def test_a_sample_that_fails_later_keeps_the_rounds_before(fit):
    class Late(fedtrain.Algorithm):
        def sample(self, round, sizes, count, rng):
            return [[0], [], [6]][round - 1]

    with pytest.raises(fedtrain.RunError, match="Late.sample .* for round 3"):
        fit(algorithm=Late(), run_dir="run", **BASE)
    assert Path("run/checkpoints/step-00000002.npz").exists()
