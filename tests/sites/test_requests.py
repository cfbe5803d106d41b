"""What invite, serve and join refuse, at once and without writing anything."""

import socket
from pathlib import Path

import pytest

import fedtrain
from fedtrain.main import main
from tests.helpers import ROOT


@pytest.mark.parametrize(
    "options, message",
    [
        ({"data": "iris"}, "each site gives that to join"),
        ({"encoding": "latin-1"}, "each site gives that to join"),
        ({"client_column": "ward"}, "each site is one client"),
        ({"partition": "dirichlet"}, "each site is one client"),
        ({"backend": "parameter_server"}, "needs the rows in one place"),
        ({"engine": "tff"}, "the rounds run at the sites"),
        ({"track_dissimilarity": True}, "show their gradients"),
        ({"noise_seed": 1, "noise_multiplier": 1}, "serve cannot take --noise_seed"),
        ({"min_sites": 4}, "there are 3 sites"),
        ({"clients_per_round": 4}, "clients_per_round"),
        ({"aggregator": "median"}, "hides the single updates"),
        ({"clients_per_round": 2}, "needs 3 sites in each total"),
        ({"clients_per_round": 2, "secure_aggregation": False}, "with --min_sites=2"),
        ({"stragglers": 0.3, "secure_aggregation": False}, "with --min_sites=2"),
        ({"min_sites": 2}, "raise --min_sites"),
        ({"model": "absent.py:build"}, "absent.py"),
        ({"algorithm": "qffl", "noise_multiplier": 1, "update_clip_norm": 1}, "privacy"),
        ({"algorithm": f"{ROOT}/tests/user_algorithms.py:Absent"}, "Absent"),
        ({"min_count": 3}, "--min_count would be ignored by serve"),
        ({"federation": "absent"}, "holds no federation"),
    ],
    ids=str,
)
def test_serve_refuses_before_it_waits(new_fleet, options, message):
    new_fleet(3)
    with pytest.raises(fedtrain.UserError, match=message):
        fedtrain.serve(**{"federation": "fed", "run_dir": "real", "wait_timeout": 1} | options)
    assert not Path("real").exists()


def test_a_port_that_is_taken_is_named(new_fleet):
    port = new_fleet(3).port
    message = f"Cannot listen on 127.0.0.1:{port}"
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.raises(fedtrain.UserError, match=message),
    ):
        fedtrain.serve(federation="fed", wait_timeout=1)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"rounds": 3}, "--rounds would be ignored by join"),
        ({"data": "absent.csv"}, "absent.csv"),
        ({"invitation": "rows/east.csv"}, "rows/east.csv"),
        ({"invitation": "fed/federation.json"}, "is no invitation"),
    ],
    ids=str,
)
def test_join_refuses_before_it_waits(new_fleet, options, message):
    new_fleet(2)
    given = {"invitation": "fed/invitations/east.json", "data": "rows/east.csv", "wait_timeout": 1}
    with pytest.raises(fedtrain.UserError, match=message):
        fedtrain.join(**given | options)
    assert not Path("site").exists()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"address": None}, "invite needs --address"),
        ({"address": "127.0.0.1"}, "must be HOST:PORT"),
        ({"address": "0.0.0.0:8443"}, "one that the sites can dial"),
        ({"sites": "../east"}, "use up to 60 letters"),
        ({"sites": "east,East"}, "give each site its own name"),
        ({"revoke": "west"}, "--revoke names 'west'"),
    ],
    ids=str,
)
def test_invite_refuses(options, message):
    with pytest.raises(fedtrain.UserError, match=message):
        fedtrain.invite(
            **{"federation": "fed", "address": "127.0.0.1:1", "sites": "east"} | options
        )
    assert not Path("fed").exists()


def test_inviting_again_adds_sites_and_keeps_the_keys(capsys):
    assert main(["invite", "--federation=fed", "--address=127.0.0.1:1", "--sites=east"]) == 0
    first = Path("fed/invitations/east.json").read_text()
    assert main(["invite", "--federation=fed", "--sites=east,süd"]) == 0
    assert Path("fed/invitations/east.json").read_text() == first
    assert "fed/invitations/süd.json" in capsys.readouterr().out
