"""Layers that stay with each client."""

import json

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.main import main
from fedtrain.serving.exported import read_weights
from tests import reference, training, user_models
from tests.helpers import NO_SPLIT, assert_close, clients, slow, weights

PARTS, DATA = clients(sizes=(7, 23, 12, 9), classes=0)
SIZES = np.array([len(x) for x, _ in PARTS])
BASE = {"data": DATA, "shuffle": False, "batch_size": 5, "learning_rate": 0.05, **NO_SPLIT}


@pytest.mark.slow
@pytest.mark.parametrize("place", [{}, {"engine": "tff"}, slow({"num_workers": 2})], ids=str)
def test_fedper_equals_numpy_across_a_resume(fit, train, place):
    start, plans = user_models.mlp_weights(5, 2), training.planner(clients_per_round=2, **BASE)
    body, heads = start[:2], {}
    for number in range(1, 7):
        cohort, bodies = [work.client for work in plans.plan(number).work], []
        for k in cohort:

            def proximal(now, x, anchor=body):  # It pulls the shared layer alone.
                return [0.5 * (w - a) for w, a in zip(now, anchor)] + [0, 0]

            model, batches = [*body, *heads.get(k, start[2:])], reference.in_order(SIZES[k], 5)
            trained, _ = reference.local(model, *PARTS[k], batches, 0.05, penalty=proximal)
            bodies, heads[k] = [*bodies, trained[:2]], trained[2:]
        body = reference.mean(bodies, SIZES[cohort])

    options = {
        "backend": "fedprox", "proximal_strength": 0.5, "model": user_models.known_mlp,
        "local_layers": "head", "clients_per_round": 2, "test_data": DATA, "run_dir": "run",
        "finetune_epochs": 1, **BASE, **place,
    }  # fmt: skip
    fit(rounds=3, **options)
    result = train(rounds=6, **options)
    mean_head = reference.mean([heads[k] for k in range(4)], SIZES)
    assert_close(weights(result), [*body, *start[2:]])
    assert_close(read_weights("run")["weights"], [*body, *mean_head])

    def rmse(models):
        return np.sqrt(
            [reference.loss_and_gradients(m, *part)[0] for m, part in zip(models, PARTS)]
        )

    own = [[*body, *heads[k]] for k in range(4)]
    tuned = [
        reference.local(m, *p, reference.in_order(len(p[0]), 5), 0.05)[0]
        for m, p in zip(own, PARTS)
    ]
    table = pd.read_csv("run/clients.csv")
    assert_close(table.personal_rmse, rmse(own))
    assert_close(table.shared_rmse, rmse([[*body, *mean_head]] * 4))
    assert_close(table.finetuned_rmse, rmse(tuned))
    assert result.test["loss"] == pytest.approx(np.average(rmse(own) ** 2, weights=SIZES))
    assert result.history[0]["train"]["bytes_up"] == 2 * 4 * (5 * 6 + 6)


def test_own_heads_learn_opposite_labels_and_the_export_says_what_it_holds(capsys):
    rng = np.random.default_rng(0)
    x, owner = rng.normal(size=(400, 2)).astype(np.float32), np.arange(400) % 2
    np.savez("d.npz", x=x, y=(x[:, 0] > 0) ^ owner, client=owner)
    flags = ["--data=d.npz", "--model=mlp", "--hidden_units=8", "--rounds=20", "--run_dir=run"]
    assert main([*flags, "--local_layers=output", "--early_stopping=5"]) == 0
    assert "Local layers: output. The export holds the weighted mean" in capsys.readouterr().out
    summary = json.loads(open("run/summary.json").read())  # noqa: SIM115
    assert min(summary["validation"]["accuracy"], summary["test"]["accuracy"]) > 0.9
    assert summary["per_client"]["shared"]["mean"] < 0.7
    exported = json.loads(open("run/export/assets.extra/fedtrain.json").read())  # noqa: SIM115
    assert exported["local_layers"] == summary["local_layers"]
    assert main(["predict", "--run_dir=run", "--data=d.npz"]) == 0
    assert "mean of the local layers 'output'" in capsys.readouterr().err


@pytest.mark.slow
def test_fedbn_keeps_each_clients_statistics_and_hides_them_from_the_algorithm(fit):
    x, y, owner = DATA
    options = {**BASE, "data": (x + 100 * owner[:, None], y, owner), "batch_size": 0}
    result = fit(
        model=user_models.nested_batch_norm, local_layers="batchnorm",
        algorithm="scaffold", rounds=30,
        **options,
    )  # fmt: skip
    with np.load(result.run_dir / "checkpoints/step-00000030.npz") as stored:
        assert [stored[key].shape for key in stored if "shared/" in key] == [(5, 2), (2,)]
        for k, _, _, _, _, mean, variance in stored["client_states"]:
            assert_close(
                [mean, variance], [PARTS[k][0].mean(0) + 100 * k, PARTS[k][0].var(0)], 1e-3
            )


def test_the_head_is_every_layer_that_depends_on_the_number_of_outputs():
    def fixed(shape, outputs):
        return user_models.known_mlp(shape, 2)

    def head(**options):
        found = training.federation(local_layers="head", **BASE, **options).local_layers
        return sorted(tuple(layer.kernel.shape) for layer in found)

    assert head(model="wide_deep", hidden_units=[2, 4]) == [(4, 2), (5, 2)]
    assert head(model=fixed) == [(6, 2)]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"local_layers": "head"}, "leaves no trainable layer"),
        ({"local_layers": "batchnorm", "model": "mlp"}, "no such layer"),
        ({"local_layers": "hidden", "model": "mlp"}, "'hidden_1', 'hidden_2', 'output'. Did you"),
        (
            {"local_layers": "head", "model": "mlp", "noise_multiplier": 1, "update_clip_norm": 1},
            "privacy with --local_layers",
        ),
    ],
)
def test_refusals(fit, options, message):
    with pytest.raises(fedtrain.UserError, match=message):
        fit(**BASE, **options)
