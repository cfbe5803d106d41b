"""Sites and coordinators that are late, killed, frozen or cut off, as real processes."""

import os
import signal
from pathlib import Path

import pytest

import fedtrain
from tests.helpers import NO_SPLIT, assert_close, exported_weights, records, wait_for, weights
from tests.sites import mishaps
from tests.sites.fleet import summary, table
from tests.sites.relay import Relay

pytestmark = pytest.mark.slow


def reported():
    return [line["sites"]["reported"] for line in records("real")]


@pytest.mark.parametrize(
    "algorithm, masked", [("fedavg", False), ("scaffold", False), ("scaffold", True)]
)
def test_a_killed_site_and_a_killed_coordinator_end_on_the_unbroken_weights(
    new_fleet, simulate, algorithm, masked
):
    fleet = new_fleet(3 if masked else 2)
    options = {
        "backend": "fedprox", "algorithm": algorithm, "rounds": 9, "checkpoint_every": 3, **NO_SPLIT
    }  # fmt: skip
    coordinator = fleet.serve(mishaps.coordinator_is_killed(6), **options)
    others = [fleet.join(name) for name in fleet.names[1:]]
    fleet.join("east", mishaps.site_gets(signal.SIGKILL, 2)).ends(-9)
    coordinator.says("Waiting for east to train round 2.")
    others[0].says("Waiting for east to train round 2.")
    east = fleet.join("east")
    coordinator.ends(-9)
    east.says("Waiting for the coordinator")
    fleet.serve(**options).ends()
    for site in (east, *others):
        site.ends()

    assert reported() == [list(fleet.names)] * 9
    assert_close(weights("real"), weights(simulate(**options)))
    assert_close(exported_weights("sites/east"), weights("real"), atol=0)


def test_a_frozen_site_is_left_out_until_it_is_back(new_fleet):
    fleet = new_fleet(2)
    coordinator = fleet.serve(
        rounds=40, algorithm="scaffold", round_timeout=6, min_sites=1, **NO_SPLIT
    )
    east = fleet.join("east", mishaps.site_gets(signal.SIGSTOP, 2), min_sites=1)
    fleet.join("north", mishaps.site_waits_for("go", 4), min_sites=1)
    coordinator.says("east failed to train round 2 within --round_timeout=6 s")
    wait_for(Path("go.reached").exists)
    os.kill(east.pid, signal.SIGCONT)
    Path("go").touch()
    coordinator.ends()
    east.ends()
    assert reported()[:4] == [["east", "north"], ["north"], ["north"], ["north"]]
    assert reported()[-1] == ["east", "north"]
    assert records("real")[1]["sites"]["left_out"] == ["east"]


def test_a_masked_round_survives_the_loss_of_one_of_four_sites(new_fleet, simulate):
    fleet = new_fleet(4)
    options = {"rounds": 2, **NO_SPLIT}
    coordinator = fleet.serve(min_sites=3, round_timeout=12, **options)
    fleet.join("west", mishaps.site_gets(signal.SIGKILL, 1), min_sites=3)
    for name in fleet.names[:3]:
        fleet.join(name, min_sites=3)
    coordinator.ends(saying="The final model has not reached west")
    assert reported() == [["east", "north", "south"]] * 2

    class WithoutWest(fedtrain.Algorithm):
        def sample(self, round, sizes, count, rng):
            return [0, 1, 2]

    assert_close(weights("real"), weights(simulate(algorithm=WithoutWest, **options)))

    # The same two commands then hand the model over.
    coordinator = fleet.serve(min_sites=3, **options)
    fleet.join("west", min_sites=3).ends()
    coordinator.ends()
    assert_close(exported_weights("sites/west"), weights("real"), atol=0)


def test_by_default_a_total_waits_for_every_site_and_the_run_resumes(new_fleet, simulate):
    fleet, options = new_fleet(4), {"rounds": 3, **NO_SPLIT}
    coordinator = fleet.serve(round_timeout=1, **options)
    others = [fleet.join(name) for name in fleet.names[:3]]
    fleet.join("west", mishaps.site_gets(signal.SIGKILL, 2)).ends(-9)
    coordinator.says("Waiting for west to train round 2.").kill()
    coordinator = fleet.serve(wait_timeout=8, **options)
    for command in (coordinator, *others):
        command.ends(1, "west failed to join within 8 s")
    fleet.run(**options)
    assert reported() == [list(fleet.names)] * 3
    assert_close(weights("real"), weights(simulate(**options)))


def test_a_lost_link_costs_no_round(new_fleet, simulate):
    fleet, options = new_fleet(2), {"rounds": 5, "algorithm": "scaffold", **NO_SPLIT}
    with Relay(fleet.port) as relay:
        coordinator = fleet.serve(listen=f"127.0.0.1:{relay.target}", **options)
        east = fleet.join("east", mishaps.site_waits_for("go", 3))
        fleet.join("north")
        wait_for(Path("go.reached").exists)
        relay.cut()
        before = east.output.count("Waiting for the coordinator")
        Path("go").touch()
        wait_for(lambda: east.output.count("Waiting for the coordinator") > before)
        relay.mend()
        coordinator.ends()
        east.ends()
    assert reported() == [["east", "north"]] * 5
    assert_close(weights("real"), weights(simulate(**options)))


def test_a_site_that_comes_back_with_other_data_or_no_state_is_refused(new_fleet, simulate):
    fleet, options = new_fleet(2), {"rounds": 4, "algorithm": "scaffold", **NO_SPLIT}
    coordinator = fleet.serve(**options)
    fleet.join("north")
    fleet.join("east", mishaps.site_gets(signal.SIGKILL, 3)).ends(-9)
    changed = table(60, seed=0)
    changed.loc[7, "age"] += 1
    changed.to_csv("changed.csv", index=False)
    fleet.join("east", data="changed.csv").ends(2, "not those with which it began the run")
    coordinator.says("east has come back with other data")
    fleet.join("east", site_dir="elsewhere").ends(2, "Join with the --site_dir that this run began")
    coordinator.says("east has lost the state")

    # Its rows may have moved, and be spelt differently.
    table(60, seed=0).to_csv("moved.csv", index=False, sep=";", decimal=",")
    fleet.join("east", data="moved.csv").ends()
    coordinator.ends()
    assert_close(weights("real"), weights(simulate(**options)))


def test_a_run_begins_without_a_late_site_if_min_sites_allows(new_fleet):
    fleet = new_fleet(3)
    coordinator = fleet.serve(rounds=2, min_sites=2, secure_aggregation=False)
    weaker = {"min_sites": 2, "secure_aggregation": False}
    fleet.join("east", secure_aggregation=False).ends(2, "join with --min_sites=2")
    coordinator.says("east refuses totals of so few sites")
    fleet.join("east", mishaps.site_waits_for("go", 1), **weaker)
    fleet.join("north", **weaker)
    coordinator.says("Waiting for south to join.")
    wait_for(Path("go.reached").exists)
    fleet.join("south").ends(2, "This run began without south")
    Path("go").touch()
    coordinator.ends()
    assert list(summary("real")["sites"]) == ["east", "north"]


def test_nobody_waits_for_ever(new_fleet):
    fleet = new_fleet(2)
    fleet.join("east", wait_timeout=1).ends(1, "has not answered for 1 s")
    east = fleet.join("east")
    fleet.serve(wait_timeout=3).ends(1, "north failed to join within 3 s")
    east.ends(1, "The coordinator says: north failed to join")
    assert not Path("real").exists()


def test_a_bad_update_is_dropped_and_named(new_fleet, simulate):
    fleet, options = new_fleet(2), {"rounds": 5, "update_clip_norm": 1.0, **NO_SPLIT}
    coordinator = fleet.serve(min_sites=1, **options)
    fleet.join("east", mishaps.site_spoils_its_updates(), min_sites=1)
    fleet.join("north", min_sites=1)
    coordinator.ends()
    faults = (
        "has the wrong shape", "is not finite", "is too large", "is too large",
        "has the wrong weight",
    )  # fmt: skip
    for number, fault in enumerate(faults, 1):
        assert f"The update of east in round {number} {fault}" in coordinator.output

    class OnlyNorth(fedtrain.Algorithm):
        def sample(self, round, sizes, count, rng):
            return [1]

    assert_close(weights("real"), weights(simulate(algorithm=OnlyNorth, **options)))


def test_a_site_that_is_revoked_under_way_is_shut_out_at_once(new_fleet):
    fleet = new_fleet(2)
    coordinator = fleet.serve(rounds=4, min_sites=1)
    east = fleet.join("east", mishaps.site_waits_for("go", 2), min_sites=1)
    fleet.join("north", min_sites=1)
    wait_for(Path("go.reached").exists)
    fedtrain.invite(federation="fed", revoke="east")
    Path("go").touch()
    east.ends(2, "its invitation is revoked")
    coordinator.ends(saying="The invitation of east is revoked")
    assert reported() == [["east", "north"], ["north"], ["north"], ["north"]]
