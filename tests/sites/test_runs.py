"""Whole runs across real processes, against the simulation and against scikit-learn."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn import metrics

import fedtrain
from tests.helpers import MODELS, NO_SPLIT, ROOT, assert_close, exported_weights, records, weights
from tests.sites import mishaps
from tests.sites.fleet import audit, summary, table

pytestmark = pytest.mark.slow

OWN = ROOT / "tests/user_algorithms.py"


def listening_ports(command):
    connections = psutil.Process(command.pid).net_connections("all")
    return [each.laddr for each in connections if each.status == psutil.CONN_LISTEN]


def test_sites_reach_the_simulations_weights_and_scikit_learns_figures(new_fleet, simulate):
    fleet = new_fleet(3)
    tests = {name: table(200 + 10 * n, seed=10 + n) for n, name in enumerate(fleet.names)}
    options = {"backend": "fedprox", "model": "mlp", "rounds": 6, "validation_fraction": 0}
    sites = []
    for name, frame in tests.items():
        frame.to_csv(f"{name}-test.csv", index=False)
        sites.append(fleet.join(name, test_data=f"{name}-test.csv", min_count=1))
    for site in sites:
        site.says(f"Waiting for the coordinator at 127.0.0.1:{fleet.port}")
    coordinator = fleet.serve(**options)
    sites[0].says("Asked to train round 1")
    assert [listening_ports(site) for site in sites] == [[], [], []]
    assert listening_ports(coordinator) == [("127.0.0.1", fleet.port)]
    coordinator.ends(saying="so the AUC is within")
    for site in sites:
        site.ends(saying="can still reveal a row")

    simulated = simulate(test_fraction=0, **options)
    assert_close(weights("real"), weights(simulated))
    losses = [
        [line["train"]["loss"] for line in records(run)] for run in ("real", simulated.run_dir)
    ]
    np.testing.assert_allclose(*losses, rtol=1e-5)

    pooled, result = pd.concat(tests.values()), summary("real")
    is_ill = (pooled.y == "well").to_numpy()
    chance = fedtrain.load_model("real").predict(pooled)["probability_well"].to_numpy()
    assert result["engine"] == "sites" and result["test"]["num_examples"] == len(pooled)
    assert result["test"]["accuracy"] == pytest.approx(metrics.accuracy_score(is_ill, chance > 0.5))
    assert result["test"]["f1"] == pytest.approx(metrics.f1_score(is_ill, chance > 0.5))
    assert result["test"]["loss"] == pytest.approx(metrics.log_loss(is_ill, chance), rel=1e-5)
    error = abs(result["test"]["auc"] - metrics.roc_auc_score(is_ill, chance))
    assert error <= result["approximate"]["auc"] + 1e-9 <= 1e-3
    error = abs(result["test"]["pr_auc"] - metrics.average_precision_score(is_ill, chance))
    assert error <= result["approximate"]["pr_auc"] + 1e-9 <= 0.01
    assert result["test"]["brier"] == pytest.approx(metrics.brier_score_loss(is_ill, chance))
    whole = fedtrain.load_model("real").evaluate(pooled)["intervals"]
    for name in ("loss", "accuracy", "f1", "auc"):
        assert result["test"]["intervals"][name] == pytest.approx(whole[name], abs=1e-3)

    clients, page = pd.read_csv("real/clients.csv"), Path("real/report.html").read_text()
    assert (
        list(clients.client) == list(fleet.names) and "are approximate: the AUC is within" in page
    )
    for name, accuracy in zip(fleet.names, clients.accuracy):
        own = fedtrain.load_model(f"sites/{name}").predict(tests[name])
        assert (own.prediction == tests[name].y).mean() == pytest.approx(accuracy)
        assert f"<th>{name}</th>" in page
        assert_close(exported_weights(f"sites/{name}"), weights("real"), atol=0)

    lines = audit("east")
    assert [line["round"] for line in lines if line["kind"] == "report"] == [1, 2, 3, 4, 5, 6]
    assert all(line["bytes"] > line["unmasked_update_bytes"] for line in lines)
    assert {line["study"] for line in lines if line["question"]} == set(
        os.listdir("sites/east/studies")
    )
    [sums] = {str(line["sums"].get("moments")) for line in lines if line["sums"].get("moments")}
    assert sums == "masked"
    stored = b"".join(path.read_bytes() for path in Path("real").rglob("*") if path.is_file())
    assert b"PRIVATE KEY" not in stored


def test_a_value_that_one_row_holds_is_in_no_message(new_fleet):
    fleet = new_fleet(2)
    frame = table(150, seed=0).assign(note="feels fine today and sleeps well")
    frame.loc[3, ["ward", "note", "age"]] = ["ebolaward", "feels like zebrafever", 123.4567]
    frame.loc[4, "y"] = "lycanthropy"
    fleet.give("east", frame)
    fleet.give("north", table(150, seed=1).assign(note="sleeps badly and feels tired"))
    change = mishaps.coordinator_keeps_requests_in("wire")
    coordinator = fleet.run(change=change, rounds=2, text_columns="note")
    assert "1 row(s) are left out" in Path("1-east.log").read_text()
    wire = Path("wire").read_bytes()
    assert b"lung" in wire and b"well" in wire
    seen = wire + coordinator.output.encode() + Path("sites/east/audit.jsonl").read_bytes()
    assert [word for word in (b"ebola", b"zebra", b"lycan", b"123.45") if word in seen] == []


@pytest.mark.parametrize("masked", [False, True], ids=["clear", "masked"])
def test_only_masks_keep_an_update_out_of_the_messages(new_fleet, simulate, masked):
    fleet = new_fleet(3)
    options = {"backend": "fedprox", "algorithm": "scaffold", "rounds": 4, **NO_SPLIT}
    change = mishaps.coordinator_keeps_requests_in("wire")
    coordinator = fleet.serve(change, secure_aggregation=masked, **options)
    for name in fleet.names:
        fleet.join(name, mishaps.site_keeps_its_updates_in(name), secure_aggregation=masked)
    coordinator.ends()
    assert_close(weights("real"), weights(simulate(**options)))

    wire = Path("wire").read_bytes()
    updates = np.concatenate([np.fromfile(name, np.float32) for name in fleet.names])
    pairs = [pair for pair in updates.reshape(-1, 2) if pair.all()]
    assert len(pairs) > 100
    assert [pair.tobytes() in wire for pair in pairs] == [not masked] * len(pairs)
    if masked:
        # Without masks every value would be below 2 ** 53. With them, all 62 bits look random.
        vectors = np.split(np.fromfile("masked", "<i8"), 4 * 3)
        bits = np.concatenate(vectors)[:, None] >> np.arange(62) & 1
        assert np.abs(bits.mean(axis=0) - 0.5).max() < 6 * 0.5 / len(bits) ** 0.5
        assert {line["unmasked_update_bytes"] for line in audit("east")} == {0}


def test_a_users_code_runs_from_each_sites_own_copy(new_fleet, simulate):
    fleet = new_fleet(2)
    code = {
        "model": f"{MODELS}:regularised",
        "algorithm": f"{OWN}:Witness",
        "metrics": f"{OWN}:brier",
    }
    options = {"rounds": 4, "validation_fraction": 0, **code}
    table(40, seed=9).to_csv("test.csv", index=False)
    Path("changed.py").write_text(OWN.read_text().replace("+ 7", "+ 8"))
    coordinator = fleet.serve(**options)
    fleet.join("east").ends(2, "a site runs no code that it is sent")
    changed = code | {"algorithm": "changed.py:Witness"}
    fleet.join("east", **changed).ends(2, "--algorithm differs from the coordinator's")
    for name in fleet.names:
        fleet.join(name, test_data="test.csv", min_count=1, **code)
    coordinator.ends(saying="east has no matching copy of --algorithm")

    assert_close(weights("real"), weights(simulate(test_fraction=0, **options)))
    test = pd.read_csv("test.csv")
    chance = fedtrain.load_model("real").predict(test)["probability_well"]
    brier = metrics.brier_score_loss(test.y == "well", chance)
    assert list(pd.read_csv("real/clients.csv").own_brier) == [pytest.approx(brier, rel=1e-5)] * 2
    assert len(list(Path("sites/east/studies").glob("*/states/round-*.npz"))) >= 1


def test_regression_on_arrays_with_sampling_stragglers_and_a_robust_aggregator(new_fleet, simulate):
    fleet, rng = new_fleet(4), np.random.default_rng(0)
    x = rng.normal(size=(200, 6)).astype(np.float32)
    y, owner = x @ rng.normal(size=(6, 2)), np.sort(rng.integers(0, 4, 200))
    options = {
        "backend": "fedprox", "rounds": 5, "clients_per_round": 3, "stragglers": 0.4,
        "local_epochs": 3, "aggregator": "median", "server_optimizer": "adam", "label": None,
        "task": "regression", "track_global_loss": True, **NO_SPLIT,
    }  # fmt: skip
    weaker = {"secure_aggregation": False, "min_sites": 3}
    coordinator = fleet.serve(**options, **weaker)
    for number, name in enumerate(fleet.names):
        np.savez(f"{name}.npz", x=x[owner == number], y=y[owner == number])
        fleet.join(name, data=f"{name}.npz", **weaker)
    coordinator.ends()
    simulated = simulate(data=(x, y, owner), partition=None, **options)
    assert_close(weights("real"), weights(simulated))
    assert records("real")[-1]["global"] == pytest.approx(simulated.history[-1]["global"], rel=1e-5)


def test_local_layers_stay_at_their_site(new_fleet, simulate):
    fleet = new_fleet(2)
    options = {"model": "mlp", "hidden_units": 4, "local_layers": "head", "rounds": 4, **NO_SPLIT}
    fleet.run(**options)
    simulated = simulate(**options)
    assert_close(weights("real"), weights(simulated))
    east, north = (exported_weights(f"sites/{name}") for name in fleet.names)
    assert_close(east[:2], north[:2], atol=0)
    assert np.abs(east[2] - north[2]).max() > 1e-3
    [report] = {line["unmasked_update_bytes"] for line in audit("east") if line["kind"] == "report"}
    assert report == east[0].nbytes + east[1].nbytes


def test_private_noise_ignores_the_seed_and_a_repeated_round_spends_again(new_fleet, simulate):
    fleet = new_fleet(2)
    options = {
        "model": "mlp", "hidden_units": 200, "rounds": 4, "noise_multiplier": 1.0,
        "update_clip_norm": 0.5, "checkpoint_every": 2, "clients_per_round": 2, **NO_SPLIT,
    }  # fmt: skip
    for name in fleet.names:
        fleet.join(name)
    fleet.serve(mishaps.coordinator_is_killed(4), **options).ends(-9)
    fleet.serve(**options).ends()

    # Rounds 3 and 4 were noised twice.
    six = simulate(**options | {"rounds": 6}).history[-1]["privacy"]["epsilon"]
    assert summary("real")["privacy"]["epsilon"] == pytest.approx(six)
    assert json.loads(Path("real/privacy.json").read_text())["noised_rounds"] == 6
    # Two runs with independent noise differ by that of 8 rounds, each of 0.5 / 2 sites.
    difference = [a - b for a, b in zip(weights("real"), weights(simulate(**options)))]
    spread = np.concatenate([part.ravel() for part in difference]).std()
    assert spread == pytest.approx(0.25 * 8**0.5, rel=0.15)


def test_sampling_sites_earns_no_smaller_epsilon(new_fleet, simulate):
    """The records say which sites were in a round."""
    options = {"rounds": 4, "noise_multiplier": 1.0, "update_clip_norm": 0.5, **NO_SPLIT}
    new_fleet(2).run({"min_sites": 1}, min_sites=1, clients_per_round=1, **options)
    everyone = simulate(clients_per_round=2, **options).history[-1]["privacy"]["epsilon"]
    assert summary("real")["privacy"]["epsilon"] == pytest.approx(everyone)
    assert "lacks all of one client's updates" in Path("real/report.html").read_text()


def test_each_study_keeps_its_model_and_a_sites_warnings_reach_the_report(new_fleet):
    fleet = new_fleet(2)
    fleet.run(rounds=1)
    first = exported_weights("sites/east")
    coordinator = fleet.serve(rounds=2, run_dir="second")
    sites = [fleet.join("east", test_data="rows/east.csv"), fleet.join("north")]
    for command in (*sites, coordinator):
        command.ends()

    studies = [json.loads(Path(run, "run.json").read_text()) for run in ("real", "second")]
    studies = [f"sites/east/studies/{each['agreement']['run_id']}" for each in studies]
    assert_close(exported_weights(studies[0]), first, atol=0)
    assert_close(exported_weights(studies[1]), weights("second"), atol=0)
    assert_close(exported_weights("sites/east"), weights("second"), atol=0)
    codes = [[w["code"] for w in site["warnings"]] for site in summary("second")["sites"].values()]
    assert codes == [["tested_on_training_rows"], []]
    assert "test rows of east are among its training rows" in Path("second/report.html").read_text()


def test_a_run_of_format_2_continues_with_its_federation_and_its_sites_folders(new_fleet):
    """The stored keys were made for this test, and protect nothing. Only their port is changed."""
    fleet = new_fleet(2)
    shutil.copytree(ROOT / "tests/runs/format-2/served", ".", dirs_exist_ok=True)
    for path in Path("fed").rglob("*.json"):
        path.write_text(path.read_text().replace(":8443", f":{fleet.port}"))

    def assert_predicts(expected):
        predicted = fedtrain.load_model("real").predict("rows/east.csv")
        pd.testing.assert_frame_equal(predicted, pd.read_csv(expected), atol=1e-5)

    assert_predicts("real.csv")
    shutil.copytree("real/export", "sites/east/export")  # That release kept the latest one there.
    coordinator = fleet.run(algorithm="scaffold", rounds=5)
    assert_predicts("real-continued.csv")
    factor = summary("real")["guard_factor"]
    assert 0 < factor < 1 and f"scaled the gradients by {factor:.3g}" in coordinator.output
    assert_close(exported_weights("sites/east"), weights("real"), atol=0)
    earlier = fedtrain.load_model("sites/east/studies/earlier").predict("rows/east.csv")
    pd.testing.assert_frame_equal(earlier, pd.read_csv("real.csv"), atol=1e-5)
    assert len(list(Path("sites/east/states").glob("*/*.npz"))) == 2
