"""Who gets in, and what a site accepts. Each test has a real coordinator's port of its own."""

import contextlib
import json
import socket
import stat
import time
from pathlib import Path

import httpx
import pytest
from flwr.proto.fleet_pb2 import ActivateNodeRequest
from flwr.superlink.routers.fleet.router import router

import fedtrain
from fedtrain.config.sites import SiteSettings
from fedtrain.sites import keys
from fedtrain.sites.flower.link import Link
from fedtrain.sites.flower.server import serving
from fedtrain.sites.invitations import FederationFolder, Invitation
from fedtrain.sites.messages import Notice, Reply, Terms
from fedtrain.sites.site.policy import Policy

EAST = Path("fed/invitations/east.json")


@pytest.fixture
def fleet(new_fleet):
    return new_fleet(2)


@pytest.fixture
def queue(fleet):
    folder = FederationFolder("fed")
    with serving(folder, folder.register().address) as queue:
        yield queue


def join(invitation=EAST):
    fedtrain.join(invitation=invitation, data="rows/east.csv", wait_timeout=5)


@contextlib.contextmanager
def connected(queue, invitation=EAST):
    with contextlib.closing(Link(Invitation.read(invitation), 5)) as link:
        link.connect()
        assert queue.next_event(5).site == invitation.stem
        yield link


def test_secrets_are_for_their_owner_alone(fleet):
    secrets = [path for path in Path("fed").rglob("*.*") if "PRIVATE KEY" in path.read_text()]
    assert sorted(path.name for path in secrets) == ["coordinator.key", "east.json", "north.json"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in secrets} == {0o600}


def test_a_stranger_is_refused(queue, caplog):
    forged = json.loads(EAST.read_text()) | {"private_key": keys.new_private_key()}
    Path("forged.json").write_text(json.dumps(forged))
    with pytest.raises(fedtrain.UserError, match="this key is not invited"):
        join("forged.json")
    assert "whose key is not invited" in caplog.text and not queue.has_events


def test_a_sites_public_key_is_no_use_without_its_private_one(queue):
    invitation = Invitation.read(EAST)
    with contextlib.closing(Link(invitation, 5)) as link:
        [signer] = link.client._interceptors
        signer._private_key = keys.load(keys.new_private_key())
        request = ActivateNodeRequest(
            public_key=keys.public_key(invitation.private_key).encode(), heartbeat_interval=10
        )
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            link.client.ActivateNode(request)
    assert not queue.has_events


def test_a_revoked_site_is_refused_until_it_has_a_new_invitation(queue):
    old = EAST.rename("old.json")
    fedtrain.invite(federation="fed", revoke="east", sites="east")
    with pytest.raises(fedtrain.UserError, match="refuses east: its invitation is revoked"):
        join(old)
    with connected(queue) as link:
        assert link.node.node_id


def test_a_wrong_coordinator_is_refused_before_anything_is_sent(fleet):
    fedtrain.invite(federation="other", address=f"127.0.0.1:{fleet.port}", sites="east")
    folder = FederationFolder("other")
    with serving(folder, folder.register().address) as queue:
        with pytest.raises(fedtrain.UserError, match="is not the coordinator of this invitation"):
            join()
        assert not queue.has_events and Path("site/audit.jsonl").read_text() == ""


def test_the_port_serves_nothing_but_the_fleet(fleet, queue):
    """Even an invited site, with a good signature, gets no code and registers nobody."""
    shut = {route.path for route in router.routes if "fab" in route.path or "reg" in route.path}
    assert len(shut) >= 2
    others = {"/", "/docs", "/openapi.json", "/health", "/v1/control/start-run", "/v1/runtime/x"}
    with connected(queue) as link:
        signed = []
        link.client._client.event_hooks["request"].append(signed.append)
        queue.send({"east": Notice(text="Hello.").payload()}, 0)
        link.receive()
        headers = {name: value for name, value in signed[0].headers.items() if "flwr" in name}
        assert headers
        for path in shut | others:
            for method in ("GET", "POST"):
                url = f"https://127.0.0.1:{fleet.port}{path}"
                assert link.client._client.request(method, url, headers=headers).status_code == 404
    with socket.create_connection(("127.0.0.1", fleet.port), timeout=5) as plain:
        plain.sendall(b"GET / HTTP/1.1\r\nHost: here\r\n\r\n")
        with contextlib.suppress(ConnectionError):
            assert not plain.recv(100).startswith(b"HTTP")


def test_a_site_cannot_answer_in_anothers_place(queue):
    with connected(queue) as east, connected(queue, EAST.with_stem("north")) as north:
        tickets = queue.send({"east": Notice(text="Hello.").payload()}, 0)
        east.receive()
        north.question = east.question
        north.reply(Reply().payload(b"north"))
        assert not queue.has_events
        east.reply(Reply().payload(b"east"))
        assert queue.next_event(5)[:3] == ("east", tickets["east"], Reply().payload(b"east"))


def test_a_clock_that_is_ahead_gets_a_plain_message(queue, monkeypatch):
    import datetime

    from flwr.supernode import node_auth_http_interceptor as signing

    ahead = datetime.datetime.fromtimestamp(time.time() + 60, datetime.UTC)
    monkeypatch.setattr(signing, "now", lambda: ahead)
    with pytest.raises(fedtrain.UserError, match="this machine's clock"):
        join()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"model": "sent.py:build"}, "model.*which a site never takes"),
        ({"algorithm": "os:system"}, "algorithm.*which a site never takes"),
        ({"data": "other.csv"}, "data.*which a site never takes"),
        ({"warm_start": "run"}, "warm_start.*which a site never takes"),
        ({"text_encoder": "some/model"}, "text_encoder.*which a site never takes"),
    ],
)
def test_a_site_takes_no_code_and_no_path_from_its_coordinator(options, message):
    with pytest.raises(fedtrain.UserError, match=message):
        Policy({"data": "iris"}, SiteSettings()).config_under(terms(options=options))


def terms(**changes):
    usual = {"options": {}, "digests": {}, "secure_aggregation": True, "sites": 5, "min_sites": 5}
    return Terms(version=fedtrain.__version__, study="0" * 16, **usual | changes)


@pytest.mark.parametrize(
    "study, own, message",
    [
        ({"secure_aggregation": False}, {}, "does not mask its sums"),
        ({"min_sites": 4}, {}, "as few as 4 sites, and this site needs 5"),
        ({"min_sites": 3}, {"min_sites": 4}, "as few as 3 sites, and this site needs 4"),
        ({}, {"min_sites": 6}, "this site needs 6"),
    ],
)
def test_a_site_refuses_a_study_that_is_weaker_than_its_own_flags(study, own, message):
    with pytest.raises(fedtrain.UserError, match=message):
        Policy({"data": "iris"}, SiteSettings(**own)).config_under(terms(**study))
    weaker = SiteSettings(secure_aggregation=False, min_sites=3)
    assert Policy({"data": "iris"}, weaker).config_under(terms(**study)).data == "iris"
