"""How sites agree on the encoding. They are threads here, on the real port, and train nothing."""

import contextlib
import dataclasses
import io
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.answers import Counts, Sums
from fedtrain.config.sites import SiteSettings
from fedtrain.federation import preparation
from fedtrain.federation.base import Question
from fedtrain.federation.local import LocalFederation
from fedtrain.sites.coordinator import request
from fedtrain.sites.coordinator.federation import SitesFederation
from tests.helpers import NO_SPLIT
from tests.sites.fleet import audit, table
from tests.training import prepare

pytestmark = pytest.mark.slow


class Agreed(fedtrain.RunError):
    """Ends the sites once the test has what it came for."""


def agree(
    fleet, at_sites=None, min_count=1, patience=30, then=lambda federation: federation, **options
):
    """Returns the prepared federation or its error, and the error with which each site ends."""
    config = request.config_from({"label": "y", **NO_SPLIT, **options})
    is_masked = len(fleet.names) > 2
    federation = SitesFederation(
        SiteSettings(federation="fed", wait_timeout=patience, secure_aggregation=is_masked)
    )
    with ThreadPoolExecutor(4) as pool:
        sites = {
            name: pool.submit(
                fedtrain.join, invitation=f"fed/invitations/{name}.json", data=f"rows/{name}.csv",
                site_dir=f"sites/{name}", wait_timeout=60, min_count=min_count,
                secure_aggregation=is_masked, **(at_sites or {}).get(name, {}),
            )
            for name in fleet.names
        }  # fmt: skip
        try:
            with contextlib.suppress(Agreed), federation.connected():
                preparation.prepare(federation, config)
                outcome = then(federation)
                raise Agreed
        except (fedtrain.UserError, fedtrain.RunError) as error:
            outcome = str(error)
        return outcome, {name: str(site.exception()) for name, site in sites.items()}


def assert_same_encoding(agreed, pooled, **options):
    config = fedtrain.Config.from_options(data=pooled, label="y", **NO_SPLIT, **options)
    schema, expected = agreed.schema, prepare(config)[0].schema
    assert schema.task.classes == expected.task.classes
    for have, want in zip(schema.columns, expected.columns, strict=True):
        assert (have.name, have.kind, have.vocabulary) == (want.name, want.kind, want.vocabulary)
        assert (have.is_constant, have.width) == (want.is_constant, want.width)
        figures = [(column.mean, column.scale, column.missing) for column in (have, want)]
        assert figures[0] == pytest.approx(figures[1], rel=1e-9)


def test_sites_that_differ_agree_on_the_encoding_of_their_pooled_rows(new_fleet):
    fleet = new_fleet(3)
    east, north, south = (table(80, seed) for seed in range(3))
    for number, frame in enumerate((east, north, south)):
        frame["dose"] = np.random.default_rng(number).gamma(9, 1, 80).round(2)
        frame["seen"] = pd.date_range("2020-01-13", periods=80, freq=f"{number + 1}D")
        frame["smokes"] = np.where(frame.age % 2, "yes", "no")
    north["pressure"], north["dose"] = np.nan, north.dose.round().astype(int)
    south["ward"], south["y"] = "eyes", "well"
    east.loc[:9, "y"] = "cured"
    fleet.give("east", east)
    fleet.give("north", north[north.columns[::-1]].rename(columns=str.upper), sep="\t")
    fleet.give("south", south, sep=";", decimal=",", date_format="%d.%m.%Y", encoding="utf-16")
    agreed, _ = agree(fleet, {"south": {"encoding": "utf-16"}})
    pooled = pd.concat([east, north, south])
    assert_same_encoding(agreed, pooled)

    age, pressure, ward, *_ = agreed.schema.columns
    assert (age.mean, age.scale) == pytest.approx((pooled.age.mean(), pooled.age.std(ddof=0)))
    assert pressure.mean == pytest.approx(pooled.pressure.mean())
    assert ward.vocabulary == ("eyes", "heart", "lung", "skin")
    assert agreed.schema.task.classes == ("cured", "ill", "well")


def test_a_quantity_is_standardised_as_in_the_pooled_rows(new_fleet):
    fleet = new_fleet(2)
    frames = [table(90, seed).assign(y=lambda frame: frame.age * 3) for seed in (0, 1)]
    frames[1]["y"] += 0.5  # Only this site's labels rule classes out.
    for name, frame in zip(fleet.names, frames):
        fleet.give(name, frame)
    task, labels = agree(fleet)[0].schema.task, pd.concat(frames).y
    assert task.name == "regression"
    np.testing.assert_allclose(
        task.encode(labels.to_numpy()[:, None])[:, 0],
        (labels - labels.mean()) / labels.std(ddof=0),
        atol=1e-6,
    )


@pytest.mark.parametrize(
    "change, subject, own, others",
    [
        (lambda frame: frame.drop(columns="ward"), "Column 'ward' is", "missing", "present"),
        (lambda frame: frame.assign(extra=1), "Column 'extra' is", "present", "missing"),
        (lambda frame: frame.assign(age="old"), "Column 'age' holds", "text", "numbers"),
        (
            lambda frame: frame.assign(y=(frame.y == "ill") + 3),
            "label 'y' holds",
            "numbers",
            "text",
        ),
    ],
    ids=["missing", "extra", "text", "label"],
)
def test_a_conflict_is_named_to_the_coordinator_and_the_odd_site_alone(
    new_fleet, change, subject, own, others
):
    fleet = new_fleet(3)
    fleet.give("south", change(table(80, seed=1)))
    error, at_sites = agree(fleet)
    assert f"{subject} {others} at east, north but {own} at south" in error
    assert f"{subject} {own} here" in at_sites["south"]
    for told in (at_sites["east"], at_sites["north"]):
        assert "The coordinator has the details" in told and "south" not in told


def test_a_missing_label_is_named_on_both_sides(new_fleet):
    fleet = new_fleet(2)
    fleet.give("north", table(80, seed=1).rename(columns={"y": "outcome"}))
    error, at_sites = agree(fleet)
    assert "north has no column 'y'" in error and "'y'" in at_sites["north"]


def test_a_column_that_a_site_ignores_is_not_even_named(new_fleet):
    fleet = new_fleet(2)
    fleet.give("east", table(80, seed=0).assign(patient_name="Unseen"))
    agreed, _ = agree(fleet, {"east": {"ignore_columns": "patient_name"}})
    assert [column.name for column in agreed.schema.columns] == ["age", "pressure", "ward"]
    assert "patient_name" not in Path("sites/east/audit.jsonl").read_text()


def patients(seed):
    rng = np.random.default_rng(seed)
    return table(90, seed).assign(
        sex=rng.choice(["F", "M"], 90),
        smokes=rng.integers(2, size=90),
        stage=rng.integers(3, size=90),
        weight=rng.normal(75, 13, 90).round(1),
        crp=rng.lognormal(2, 1.1, 90).round(1),
        y=rng.integers(2, size=90),
    )


def fleet_with(new_fleet, odd_sites, change, sites=3):
    fleet = new_fleet(sites)
    for seed, name in enumerate(fleet.names):
        fleet.give(name, change(patients(seed)) if name in odd_sites else patients(seed))
    return fleet


def recoded(frame):
    return frame.assign(
        pressure=frame.pressure / 7.5,
        sex=frame.sex.map({"F": "female", "M": "male"}),
        smokes=frame.smokes + 1,
        stage=frame.stage + 1,
        weight=frame.weight * 2.2,
        crp=frame.crp / 10,
        y=frame.y + 1,
    )


DIFFERING = {"pressure", "sex", "smokes", "stage", "weight", "crp", "y"}


def test_other_codes_and_units_are_refused_all_at_once_and_may_be_accepted(new_fleet):
    fleet = fleet_with(new_fleet, ["south"], recoded)
    error, at_sites = agree(fleet, min_count=5)
    accepted = error.rpartition("--accept_differences=")[2].rstrip(".")
    assert set(accepted.split(",")) == DIFFERING
    assert "'y' holds '0', '1' at east, north but '1', '2' at south" in error
    assert "'pressure' is about 0.13 times as large at south as at the other sites" in error
    assert "'sex'" in at_sites["south"] and "'F'" not in at_sites["south"]
    assert "sex" not in at_sites["east"]

    warnings = agree(fleet, min_count=5, accept_differences=accepted)[0].study.warnings
    found = {(w.client, w.column) for w in warnings if w.code == "accepted_difference"}
    assert found == {("south", column) for column in DIFFERING}


def test_two_sites_against_two_are_refused_too(new_fleet):
    error, _ = agree(fleet_with(new_fleet, ["north", "west"], recoded, sites=4), min_count=5)
    accepted = set(error.rpartition("--accept_differences=")[2].rstrip(".").split(","))
    assert accepted >= {"pressure", "sex", "smokes", "stage", "y"}


def test_what_a_site_merely_lacks_is_reported_and_an_extreme_value_is_no_difference(new_fleet):
    def change(frame):
        frame.loc[0, "weight"] = 1e7
        return frame.assign(pressure=np.nan, crp=0, ward="lung", stage=frame.stage.clip(1), y=1)

    agreed, _ = agree(fleet_with(new_fleet, ["south"], change), min_count=5)
    assert {(w.client, w.code, w.column) for w in agreed.study.warnings} == {
        ("south", "constant_column", "pressure"),
        ("south", "constant_column", "crp"),
        ("south", "lacking_value", "ward"),
        ("south", "lacking_value", "stage"),
        ("south", "lacking_value", "y"),
    }


def test_every_sites_rows_count_once_some_site_has_enough(new_fleet):
    fleet, frames = new_fleet(3), [table(80, seed).assign(dose=0.0, y="well") for seed in range(3)]
    frames[0].loc[:19, ["y", "dose"]] = ["ill", 2.5]
    frames[1].loc[:3, ["y", "dose"]] = ["ill", 7.0]
    for name, frame in zip(fleet.names, frames):
        fleet.give(name, frame)
    agreed, _ = agree(fleet, min_count=5)
    assert agreed.study.class_counts == [24, 216]
    assert_same_encoding(agreed, pd.concat(frames))


def visits(seed):
    """Each of 14 patients has 8 rows. One of them alone is in the ward for eyes."""
    frame = table(112, seed).assign(record=[f"R{seed}-{row // 8:04}" for row in range(112)])
    frame.loc[:7, "ward"] = "eyes"
    return frame


def test_a_record_number_is_not_named_and_min_count_counts_subjects(new_fleet):
    fleet = new_fleet(2)
    for seed, name in enumerate(fleet.names):
        fleet.give(name, visits(seed))
    _, at_sites = agree(fleet, min_count=5, patience=3)
    assert "'record' looks like an identifier" in at_sites["east"]
    _, at_sites = agree(fleet, min_count=5, patience=3, categorical_columns="record")
    for flag in ("--share_values=record", "--ignore_columns=record", "--subject_column"):
        assert flag in at_sites["east"]

    own = dict.fromkeys(fleet.names, {"subject_column": "record"})
    agreed, _ = agree(fleet, own, min_count=5)
    assert [column.name for column in agreed.schema.columns] == ["age", "pressure", "ward"]
    assert agreed.schema.columns[2].vocabulary == ("heart", "lung", "skin")
    assert "R0-" not in str(audit("east")) and "eyes" not in str(audit("east"))

    shared = dict.fromkeys(fleet.names, {"share_values": "record"})
    agreed, _ = agree(
        fleet, shared, min_count=5, accept_differences="record", categorical_columns="record"
    )
    assert len(agreed.schema.columns[3].vocabulary) == 28


def test_a_sites_test_file_is_held_against_its_own_training_rows(new_fleet):
    fleet = new_fleet(2)
    table(60, seed=9).assign(age=lambda frame: 12 * frame.age).to_csv("months.csv", index=False)
    _, at_sites = agree(fleet, {"east": {"test_data": "months.csv"}}, patience=3)
    assert "--accept_differences=age" in at_sites["east"]


@pytest.mark.parametrize("typed, takes_part", [("y\n", True), ("\n", False)])
def test_on_a_terminal_a_site_asks_before_its_first_answer(
    new_fleet, monkeypatch, capsys, typed, takes_part
):
    class Terminal(io.StringIO):
        def isatty(self):
            assert not Path("sites/east/audit.jsonl").read_text()
            return True

    monkeypatch.setattr(sys, "stdin", Terminal(typed))
    outcome, at_sites = agree(new_fleet(2), {"north": {"yes": True}}, patience=3)
    shown = capsys.readouterr().err
    assert shown.count("Take part?") == 1 and "It uses: age, pressure, ward, y." in shown
    assert isinstance(outcome, SitesFederation) == takes_part
    if not takes_part:
        assert [line["content"] for line in audit("east")] == [{"code": "declined"}]


# A new statistic: the mean age of the patients in each of some wards.


@dataclasses.dataclass(frozen=True)
class AgeSums:
    patients: Annotated[np.ndarray, Counts()]
    years: Annotated[np.ndarray, Sums(over="patients")]


@dataclasses.dataclass(frozen=True)
class AgeByWard(Question[AgeSums]):
    wards: tuple[str, ...]

    def empty(self, party):
        return AgeSums(np.zeros(len(self.wards), int), np.zeros(len(self.wards)))

    def answer(self, client):
        members = [(client.values("ward") == ward).to_numpy() for ward in self.wards]
        return AgeSums(
            np.array([client.count_subjects(rows) for rows in members]),
            np.array([client.numbers("age")[rows].sum() for rows in members]),
        )


def test_a_new_statistic_gives_the_same_total_in_a_simulation_and_across_masked_sites(new_fleet):
    fleet, frames = new_fleet(3), [table(80, seed) for seed in range(3)]
    for name, frame in zip(fleet.names, frames):
        frame.loc[:1, "ward"] = "eyes"  # No site has enough of these, but all together have.
        fleet.give(name, frame)
    fleet.give("east", frames[0].assign(ward=["teeth", *frames[0].ward[1:]]))
    question = AgeByWard(("heart", "lung", "eyes", "teeth"))
    real, _ = agree(fleet, min_count=5, then=lambda federation: federation.ask(question))
    options = {"data": "rows", "partition": "files", "label": "y", **NO_SPLIT}
    local = LocalFederation.prepared(fedtrain.Config.from_options(**options))
    simulated = local.ask(question)

    rows = pd.concat(pd.read_csv(f"rows/{name}.csv") for name in fleet.names)
    expected = rows.groupby("ward").age.agg(["count", "sum"]).loc[list(question.wards)]
    assert real.patients.tolist() == simulated.patients.tolist() == list(expected["count"])
    assert simulated.years.tolist() == list(expected["sum"])
    assert real.years.tolist() == [*simulated.years[:3], 0]  # The last is one patient's age.
    assert sum(own.years for own in local.ask_each(question).values()).tolist() == list(
        expected["sum"]
    )
    asked = [line["sums"] for line in audit("east") if line["question"] == "AgeByWard"]
    assert {"patients": "masked", "years": "masked"} in asked


def test_rare_values_and_statistics_of_few_rows_stay_at_the_site(new_fleet):
    fleet, east, north = new_fleet(2), table(80, seed=0), table(80, seed=1)
    east.loc[:3, "ward"], north.loc[:4, "ward"] = "eyes", "eyes"
    east.loc[4:7, "ward"] = "teeth"
    east.loc[4:, "pressure"] = np.nan
    fleet.give("east", east)
    fleet.give("north", north)
    agreed, _ = agree(fleet, min_count=5)
    _, pressure, ward = agreed.schema.columns
    assert ward.vocabulary == ("eyes", "heart", "lung", "skin")
    assert pressure.mean == pytest.approx(north.pressure.mean())  # Two sites have no masks.
    assert agreed.study.site_rows["east"]["train"] == 80
    said = str(audit("east"))
    extremes = [f"{east.age.min():.1f}", f"{east.age.max():.1f}"]
    assert [text for text in ("eyes", "teeth", *extremes) if text in said] == []
