"""Each kind of task across real processes, against the simulation and the sites' own exports."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import fedtrain
from tests.helpers import MODELS, NO_SPLIT, assert_close, blobs, records, weights
from tests.sites.fleet import audit, summary, table
from tests.tasks.samples import LANGUAGE, only, readings, sentences, tagged, verses

pytestmark = pytest.mark.slow

ALL_NAMED = {"min_count": 1}


def filled(fleet, make):
    for seed, name in enumerate(fleet.names):
        fleet.give(name, make(seed))
    return fleet


@pytest.mark.parametrize("label", ["calm,loud,rare", "height,price"])
def test_several_labels_with_weights(new_fleet, simulate, label):
    fleet = filled(new_fleet(2), lambda seed: only(tagged(80, seed), *label.split(","), "w"))
    options = {"label": label, "weight_column": "w", "rounds": 3, "validation_fraction": 0}
    only(tagged(90, 7), *label.split(",")).to_csv("test.csv", index=False)
    fleet.run({"test_data": "test.csv", **ALL_NAMED}, **options)
    assert_close(weights("real"), weights(simulate(test_fraction=0, **options)))
    expected = fedtrain.load_model("sites/east").evaluate("test.csv")
    for name in {"loss", "micro_f1", "rmse", "ece"} & set(expected):
        assert summary("real")["test"][name] == pytest.approx(expected[name], rel=1e-5)


def test_clinical_files_equal_the_simulation(new_fleet, simulate):
    """One site has record numbers, another lacks a label, and the third has a Stata file."""
    fleet = new_fleet(3)
    for seed, name in enumerate(fleet.names):
        frame = only(tagged(90, seed), "calm", "rare", "w").assign(n=range(90) if seed else 7)
        frame["w"] *= seed + 1
        frame["u"] = frame.u.astype(str).mask(frame.u < -1, "<-1")
        fleet.give(name, frame.assign(rare=".") if name == "north" else frame)
    pd.read_csv("rows/south.csv").to_stata("south.dta", write_index=False)
    options = {"label": "calm,rare", "weight_column": "w", "rounds": 2, "local_epochs": 2}
    coordinator = fleet.serve(validation_fraction=0, **options)
    only(tagged(40, 9), "calm", "rare").assign(rare=["."] * 9 + [0, 1] * 15 + [1]).to_csv(
        "test.csv"
    )
    for name in fleet.names:
        data = "south.dta" if name == "south" else f"rows/{name}.csv"
        fleet.join(name, data=data, test_data="test.csv", **ALL_NAMED)
    coordinator.ends(saying="Left out as identifiers: 'n'.")
    assert_close(weights("real"), weights(simulate(ignore_columns="n", **NO_SPLIT, **options)))
    expected = fedtrain.load_model("real").evaluate("test.csv")
    for name in ("loss", "micro_f1", "auc"):
        assert summary("real")["test"][name] == pytest.approx(expected[name], abs=2e-3)


def test_sites_of_other_levels_on_weekdays_equal_the_simulation(new_fleet, train):
    def days(seed):
        levels = 50 * 1000**seed * (1 + 0.08 * np.random.default_rng(seed).normal(size=100))
        return pd.DataFrame({"day": pd.bdate_range("2024-01-01", periods=100), "y": levels})

    options = {"label": "y", "time_column": "day", "window": 4, "rounds": 2}
    filled(new_fleet(2), days).run(ALL_NAMED, accept_differences="y", **options)
    assert_close(weights("real"), weights(train(data="rows", partition="files", **options)))
    assert fedtrain.load_model("sites/east").predict(days(0)).day.iloc[-1] == "2024-05-20T00:00:00"


def test_a_forecast_equals_the_simulation(new_fleet, train):
    fleet = filled(new_fleet(2), lambda seed: readings(200, "a", seed).drop(columns="site"))
    options = {"label": "level", "time_column": "when", "window": 4, "rounds": 3, "calendar": True}
    fleet.run(ALL_NAMED, **options)
    simulated = train(data="rows", partition="files", **options)
    assert_close(weights("real"), weights(simulated))
    for name in ("num_examples", "rmse", "last_value_rmse"):
        assert summary("real")["test"][name] == pytest.approx(simulated.test[name], rel=1e-4)
    forecasts = [
        fedtrain.load_model(run).predict("rows/east.csv") for run in ("real", "sites/east")
    ]
    pd.testing.assert_frame_equal(*forecasts)
    assert "last_value_rmse" in pd.read_csv("real/clients.csv")


def test_sites_whose_rows_are_not_equally_far_apart_are_named(new_fleet):
    fleet = filled(new_fleet(2), lambda seed: readings(200, "a").drop(columns="site")[:: 1 + seed])
    coordinator = fleet.serve(label="level", time_column="when", window=4)
    sites = [fleet.join(name) for name in fleet.names]
    coordinator.ends(2, "is 1:00:00 at east but 2:00:00 at north")
    assert "1:00:00" not in sites[1].ends(2, "is 2:00:00 here").output


@pytest.mark.parametrize(
    "make, own", [(verses, {**LANGUAGE, "label": None}), (sentences, {"sequence_length": 8})]
)
def test_tokens_equal_the_simulation(new_fleet, simulate, make, own):
    fleet = filled(new_fleet(2), lambda seed: make(40, seed).drop(columns="site"))
    options = {"model": "gru", "hidden_units": 8, "rounds": 2, **NO_SPLIT, **own}
    fleet.run(ALL_NAMED | {"share_values": "text"}, **options)
    assert_close(weights("real"), weights(simulate(**options)))


def test_a_word_of_one_long_text_is_never_sent(new_fleet):
    texts = ["the dog ran"] * 60 + ["the secret dog " * 90]
    fleet = filled(new_fleet(2), lambda seed: pd.DataFrame({"text": texts}))
    options = {"label": None, "model": "gru", "hidden_units": 8, "rounds": 1, "tokens": "words"}
    fleet.run({"share_values": "text"}, **options, **LANGUAGE)
    assert "dog" in str(audit("east")) and "secret" not in str(audit("east"))
    assert summary("real")["data"]["vocabulary"] == 3 and summary("real")["test"]["perplexity"] > 1


def test_a_threshold_a_baseline_and_each_sites_own_validation(new_fleet, train):
    fleet, validation, test = new_fleet(2), table(150, 7), table(120, 8)
    validation.to_csv("validation.csv", index=False)
    test.to_csv("test.csv", index=False)
    own = {"validation_data": "validation.csv", "test_data": "test.csv"}
    options = {"rounds": 4, "baselines": "local", "threshold": "recall:0.9"}
    coordinator = fleet.run(own | ALL_NAMED, select_by="auc", early_stopping=2, **options)
    assert "Is joining worth it?" in coordinator.output
    for run in ("real", "sites/north"):
        model = fedtrain.load_model(run)
        recalls = [
            metrics.recall_score(f.y, model.predict(f).prediction, pos_label="well")
            for f in (validation, test)
        ]
        assert 0.9 <= recalls[0] < 0.95
        assert [summary("real")[part]["recall"] for part in ("validation", "test")] == recalls

    for folder in ("validations", "tests"):
        Path(folder).mkdir()
        for name in fleet.names:
            shutil.copy(f"{folder[:-1]}.csv", f"{folder}/{name}.csv")
    files = {"data": "rows", "validation_data": "validations", "test_data": "tests"}
    simulated = train(label="y", partition="files", **files, **options)
    alone = [
        pd.read_csv(Path(run, "clients.csv")).local_accuracy for run in ("real", simulated.run_dir)
    ]
    np.testing.assert_allclose(*alone)


def test_each_site_tests_on_its_own_fold(new_fleet):
    new_fleet(2).run(rounds=1, folds=5, fold=4)
    assert [site["rows"]["test"] for site in summary("real")["sites"].values()] == [12, 17]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"baselines": "local,pooled"}, "the rows stay apart"),
        ({"test_clients": "east", "baselines": "local"}, "each tested site to have trained"),
        ({"validation_data": "a.csv"}, "each site gives that to join"),
        ({"select_by": "mine:max"}, "each site's own"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(options, message):
    with pytest.raises(fedtrain.UserError, match=message):
        fedtrain.serve(federation="fed", label="y", **options)


def test_masks_of_two_inputs_under_ifca_equal_the_simulation(new_fleet, train):
    """It has masked sums, personal models, logs, and a class that only one patient has."""
    fleet, (images, masks) = new_fleet(3), blobs(60, size=(6, 6))
    x, owner = {"scan": images, "age": np.linspace(0, 1, 60)}, np.arange(60) % 3
    masks[0, 0, 0] = 7
    options = {"task": "segmentation", "algorithm": "ifca", "rounds": 2, "validation_fraction": 0}
    options["model"] = f"{MODELS}:masks_by_age"
    np.savez("test.npz", x_scan=images[45:], x_age=x["age"][45:], y=masks[45:])
    coordinator = fleet.serve(label=None, **options)
    for number, name in enumerate(fleet.names):
        own = {f"x_{key}": values[owner == number] for key, values in x.items()}
        np.savez(f"{name}.npz", y=masks[owner == number], **own)
        fleet.join(name, data=f"{name}.npz", test_data="test.npz", model=options["model"])
    coordinator.ends()

    simulated = train(data=(x, masks, owner), label_map="7:-1", test_fraction=0, **options)
    assert_close(weights("real"), weights(simulated))
    for real, alike in zip(records("real"), simulated.history, strict=True):
        assert real["train"]["cluster_1"] == alike["train"]["cluster_1"]
        assert real["train"]["stated_bytes_up"] == alike["train"]["bytes_up"]
    found, own = summary("real"), [fedtrain.load_model(f"sites/{name}") for name in fleet.names]
    predicted = np.stack([np.stack(model.predict("test.npz").prediction) for model in own]).ravel()
    assert found["test"]["dice"] == pytest.approx(
        metrics.f1_score(np.tile(masks[45:].ravel(), 3), predicted)
    )
    assert found["classes"] == [0, 1] and {"personal", "shared"} <= set(found["per_client"])
    assert "with their masks" not in Path("real/report.html").read_text()


def test_an_autoencoder_with_ditto_equals_the_simulation(new_fleet, simulate):
    fleet = new_fleet(2)
    options = {"task": "reconstruction", "label": None, "ignore_columns": "y", "rounds": 3}
    options |= {"algorithm": "ditto", "optimizer": "sgd", "validation_fraction": 0}
    table(40, 9).to_csv("test.csv", index=False)
    fleet.run({"test_data": "test.csv", **ALL_NAMED}, **options)
    assert_close(weights("real"), weights(simulate(test_fraction=0, **options)))
    errors = [
        fedtrain.load_model(f"sites/{name}").predict("test.csv").error for name in fleet.names
    ]
    assert summary("real")["test"]["loss"] == pytest.approx(np.mean(errors), rel=1e-5)
    assert np.abs(errors[0] - errors[1]).max() > 1e-3, "each site exports its personal model"
