"""Privacy per row at real sites, each of which holds its own budget."""

import dataclasses
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import fedtrain
from fedtrain.backends.federated.remote import engine
from fedtrain.federation.base import Begin
from fedtrain.federation.private import profile
from fedtrain.federation.statistics import CommonValues
from fedtrain.privacy.accounting import Release
from fedtrain.sites.coordinator.federation import SitesFederation
from tests.helpers import records, wait_for
from tests.privacy.reference import ROW, composed, patients
from tests.sites.fleet import audit, summary

pytestmark = pytest.mark.slow
SHORT = {**ROW, "rounds": 6, "eval_every": 3, "checkpoint_every": 3}


def joined(fleet, **options):
    frame = patients(4500)
    frame.loc[0, ["ward", "change", "site"]] = "isolation", 987654.0, "east"
    for name in fleet.names:
        fleet.give(name, frame[frame.site == name].drop(columns="site"))
    return {name: fleet.join(name, stay=True, **options) for name in fleet.names}


def paid(site, study=None):
    """Returns the releases that a site's audit log shows, by the part of its rows."""
    by_part = {}
    for line in (line for line in audit(site) if "privacy" in line):
        if not line["privacy"].pop("repeated") and study in (None, line["study"]):
            by_part.setdefault(line["privacy"]["rows"], []).append(Release(**line["privacy"]))
    return by_part


def ledger(site):
    return json.loads(Path("sites", site, "privacy.json").read_text())


def test_epsilon_is_that_of_the_audit_log_across_kills_and_a_budget_spans_studies(new_fleet):
    fleet = new_fleet(3)
    sites = joined(fleet, max_epsilon=2.5)
    fleet.serve(rounds=2, run_dir="plain").ends(2, "refuses the study under its --max_epsilon")
    assert {line["kind"] for line in audit("east") if line["question"]} == {"refusal"}

    coordinator = fleet.serve(**SHORT)
    wait_for(lambda: paid("east"))
    coordinator.kill()
    coordinator = fleet.serve(**SHORT)
    wait_for(lambda: len(records("real")) >= 4)
    coordinator.kill()
    sites["east"].kill()
    sites["east"] = fleet.join("east", stay=True, max_epsilon=2.5)
    fleet.serve(**SHORT).ends(saying="evaluation alone")

    stated = summary("real")["privacy"]
    assert summary("real")["step"] == 6 and 1.99 < stated["epsilon"] <= 2
    for name, own in stated["clients"].items():
        each = {part: composed(releases) for part, releases in paid(name).items()}
        assert (
            own["epsilon"] == pytest.approx(max(each.values()), rel=2e-3) == ledger(name)["epsilon"]
        )
        assert each == pytest.approx(dict.fromkeys(["train", "validation", "test"], 2), rel=0.01)
        assert own["steps"] == sum(r.steps for r in paid(name)["train"] if r.purpose == "training")
    lines = audit("east")
    assert {line["kind"] for line in lines if line.get("privacy", {}).get("repeated")} >= {
        "profile",
        "report",
    }
    assert all("privacy" in line for line in lines if line["sums"])
    assert {state for line in lines for state in line["sums"].values()} == {"masked"}
    assert "isolation" not in json.dumps(lines) + Path("real/run.json").read_text()
    exact = fedtrain.load_model("sites/east").evaluate(patients(seed=1))["auc"]
    low, high = summary("real")["test"]["intervals"]["auc"]
    assert exact > 0.8 and low < exact < high

    fleet.serve(**SHORT, run_dir="second").ends(2, "refuses the study under its --max_epsilon")
    sites["east"].says("past --max_epsilon=2.5")
    fleet.ask("describe", run_dir="table", **ROW | {"target_epsilon": 1}).ends(saying="age, mean")
    assert 2.2 < ledger("east")["epsilon"] < 2.5 and len(ledger("east")["studies"]) >= 2
    table, spent = pd.read_csv("table/description.csv").set_index("column"), ledger("east")
    fleet.ask("describe", run_dir="table", **ROW | {"target_epsilon": 1}).ends()
    assert pd.read_csv("table/description.csv").set_index("column").equals(table)
    assert ledger("east") == spent
    assert table.loc["age", "mean"] == pytest.approx(60, abs=4 * table.loc["age", "mean_noise"])

    sites["east"].kill()
    Path("sites/east/privacy.json").unlink()
    fleet.join("east").ends(2, "lacks answers of study")


def asks_for_exact_values():
    plan = profile.plan

    def curious(federation, types, columns):
        shares = plan(federation, types, columns)
        federation.ask(CommonValues(tuple(columns)))
        return shares

    profile.plan = curious


def scores_the_training_rows():
    encoding_for = SitesFederation._encoding_for

    def changed(self, site):
        sent = encoding_for(self, site)
        return sent and sent.model_copy(update={"scores_training_rows": True})

    SitesFederation._encoding_for = changed


def moves_rows_between_parts():
    encode_rows = SitesFederation.encode_rows

    def with_another_split(self, schema, labels):
        self.config = dataclasses.replace(self.config, data_seed=7)
        # A site keeps its split for as long as the types stay, so they are withdrawn once.
        types, self._types = self._types, None
        self._greet_and_wait(Begin(), len(self.client_names))
        self._types = types
        encode_rows(self, schema, labels)

    SitesFederation.encode_rows = with_another_split


def asks_other_rounds():
    ask = engine.RemoteEngine.train_round

    def at_another_rate(self, state, exchange):
        exchange.plan = dataclasses.replace(exchange.plan, learning_rate=0.01)
        return ask(self, state, exchange)

    engine.RemoteEngine.train_round = at_another_rate


class Copy(fedtrain.Callback):
    def on_record(self, record):
        if record["step"] == 5:
            shutil.copytree("real", "earlier")
            raise KeyboardInterrupt


def test_a_site_answers_nothing_exact_and_counts_a_round_that_is_asked_otherwise(new_fleet):
    fleet = new_fleet(2)
    sites = joined(fleet)
    curious = fleet.serve(change=asks_for_exact_values, run_dir="curious", **SHORT)
    sites["east"].says("ValuesInCommon.categories, which the study's epsilon would not cover")
    curious.kill()
    assert not paid("east") and "heart" not in json.dumps(audit("east"))
    lies = {
        scores_the_training_rows: "a test on the training rows",
        moves_rows_between_parts: "or their parts",
    }
    for lie, refusal in lies.items():
        lying = fleet.serve(change=lie, run_dir=lie.__name__, **SHORT)
        sites["east"].says(refusal)
        lying.kill()

    with pytest.raises(KeyboardInterrupt):
        fedtrain.serve(
            federation="fed", run_dir="real", label="y", secure_aggregation=False,
            callbacks=[Copy()], **SHORT,
        )  # fmt: skip
    # The copy has the checkpoint of round 3, so rounds 4 and 5 are asked again, but not as before.
    fleet.serve(change=asks_other_rounds, run_dir="earlier", **SHORT).ends(
        saying="is spent after round 4"
    )
    result = summary("earlier")
    assert result["stopped_early"] and result["test"]["num_examples"]
    study = json.loads(Path("earlier/run.json").read_text())["agreement"]["run_id"]
    assert composed(paid("east", study)["train"]) == pytest.approx(
        result["privacy"]["epsilon"], rel=2e-3
    )
    assert 1.99 < result["privacy"]["epsilon"] <= 2
