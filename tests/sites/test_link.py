"""Proxies, slow links, idle strangers and old certificates, on ports that the tests open."""

import contextlib
import datetime
import json
import socket
import types
from pathlib import Path

import numpy as np
import pytest

import fedtrain
from fedtrain.data import spill
from fedtrain.sites import keys
from fedtrain.sites.flower import server
from fedtrain.sites.invitations import FederationFolder, Invitation
from fedtrain.sites.messages import Payload
from tests.helpers import NO_SPLIT, assert_close, is_mapped, weights
from tests.sites import mishaps
from tests.sites.fleet import free_port
from tests.sites.relay import Proxy, Relay
from tests.sites.test_trust import EAST, connected, join


@contextlib.contextmanager
def listening():
    folder = FederationFolder("fed")
    with server.serving(folder, folder.register().address) as queue:
        yield queue


@pytest.mark.parametrize("variable, scheme", [("HTTPS_PROXY", "http"), ("ALL_PROXY", "socks5")])
def test_a_proxy_is_used_and_its_refusal_is_named(new_fleet, monkeypatch, caplog, variable, scheme):
    port = new_fleet(2).port
    monkeypatch.setenv("NO_PROXY", "fd00::/8,10.0.0.0/8")
    caplog.set_level("INFO", "fedtrain")
    with listening() as queue, Proxy(port) as proxy:
        monkeypatch.setenv(variable, f"{scheme}://127.0.0.1:{proxy.port}")
        with connected(queue):
            assert proxy.asked and f"through the proxy 127.0.0.1:{proxy.port}" in caplog.text
    with Proxy(port, refuses=True) as proxy:
        monkeypatch.setenv(variable, f"{scheme}://127.0.0.1:{proxy.port}")
        with pytest.raises(fedtrain.UserError, match=f"{proxy.port}: the proxy refuses"):
            join()


def test_a_proxy_that_is_down_is_named_without_its_password(new_fleet, monkeypatch):
    new_fleet(2)
    proxy = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("HTTPS_PROXY", f"http://nurse:secret@{proxy}")
    with pytest.raises(fedtrain.RunError, match=f"through the proxy {proxy} has not") as raised:
        fedtrain.join(invitation=EAST, data="rows/east.csv", wait_timeout=1)
    assert "secret" not in str(raised.value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.0/8")
    with listening() as queue, connected(queue) as link:
        assert link.node.node_id


def test_an_update_waits_on_disk_once_the_allowance_of_memory_is_full(new_fleet, monkeypatch):
    new_fleet(2)
    monkeypatch.setattr(spill, "MOST_BYTES_IN_MEMORY", 100)
    values = np.random.default_rng(0).bytes(3 * 2**20)
    with listening() as queue, connected(queue) as link:
        queue.send({"east": Payload("{}", values[::-1])}, len(values))
        assert link._pull().values == values[::-1]
        link.reply(Payload("{}", values))
        pieces = [entry.content for entry in queue.state().object_store.store.values()]
        large = [piece for piece in pieces if len(piece) > 2**20]
        assert len(large) == 6 and all(is_mapped(piece.obj) for piece in large)
        assert queue.next_event(5).payload.values == values
        assert not queue.state().object_store.store


def test_a_silent_connection_and_endless_headers_are_cut_off(new_fleet, monkeypatch):
    address = ("127.0.0.1", new_fleet(2).port)
    monkeypatch.setattr(server, "_STRANGER_SECONDS", 1)

    def connect():
        return socket.create_connection(address, timeout=30)

    def with_tls():
        return (
            Invitation.read(EAST).tls_context().wrap_socket(connect(), server_hostname=address[0])
        )

    with listening():
        for silent in (connect(), with_tls()):
            with silent, contextlib.suppress(ConnectionError):
                assert silent.recv(1) == b""
        monkeypatch.setattr(server, "_STRANGER_SECONDS", 30)
        with with_tls() as talker, pytest.raises(OSError) as raised:
            talker.sendall(b"POST / HTTP/1.1\r\nPadding: ")
            for _ in range(32):
                talker.sendall(b"a" * 2**20)
        assert not isinstance(raised.value, TimeoutError)


def test_an_expired_certificate_is_named_and_can_be_renewed(new_fleet, monkeypatch):
    long_ago = types.SimpleNamespace(now=lambda zone: datetime.datetime(2001, 1, 1, tzinfo=zone))
    clock = types.SimpleNamespace(datetime=long_ago, UTC=datetime.UTC, timedelta=datetime.timedelta)
    with monkeypatch.context() as patch:
        patch.setattr(keys, "datetime", clock)
        new_fleet(3)
    with pytest.raises(fedtrain.UserError, match="expired on 2010-12-30.*--renew"):
        join()
    with pytest.raises(fedtrain.UserError, match="expired on 2010-12-30.*--renew"):
        fedtrain.serve(federation="fed", label="y", wait_timeout=1)

    EAST.unlink()  # The coordinator may have deleted its copy.
    assert list(fedtrain.invite(federation="fed", renew=True)) == ["east", "north", "south"]
    assert len(json.loads(Path("fed/federation.json").read_text())["invited"]) == 3
    with listening() as queue, connected(queue) as link:
        assert link.node.node_id


@pytest.mark.slow
def test_a_masked_update_may_take_longer_than_any_timeout_while_it_moves(new_fleet, simulate):
    """Each site's 16 MB take 16 s, where a request has 6 s and a round 8 s."""
    fleet = new_fleet(4)
    options = {"model": "mlp", "hidden_units": "1410,1410", "rounds": 1, **NO_SPLIT}
    with Relay(fleet.port, bytes_per_second=10**6) as relay:
        coordinator = fleet.serve(
            listen=f"127.0.0.1:{relay.target}", round_timeout=8, wait_timeout=120, min_sites=3,
            **options,
        )  # fmt: skip
        for name in fleet.names:
            fleet.join(name, mishaps.requests_time_out_after(6), min_sites=3)
        coordinator.ends()
    assert coordinator.output.count("has connected") == 4
    assert sum(map(np.size, weights("real"))) * 8 > 16e6
    assert_close(weights("real"), weights(simulate(**options)))
