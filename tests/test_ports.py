"""No run that stays on one machine can be reached from outside its own processes."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fedtrain.system import private_network, stacks
from fedtrain.system.processes import free_ports
from tests import helpers
from tests.helpers import assert_close, pinned, weights

WITHOUT_NAMESPACES = [sys.executable, str(helpers.ROOT / "tests/without_namespaces.py")]
IN_ORDER = ["--data=iris", "--steps=20", "--shuffle=false", "--num_workers=1"]
_LISTENING = "0A"


def listening_sockets(pid):
    """The TCP sockets that listen in the network of this process, by their inodes."""
    tables = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
    lines = [line for table in tables if table.exists() for line in table.read_text().split("\n")]
    return {f"socket:[{f[9]}]" for f in map(str.split, lines) if f and f[3] == _LISTENING}


def watch(command):
    """Runs it. Returns the sockets on which its processes listened, as (all, in our network)."""
    anywhere, reachable = set(), set()
    with open("output.log", "w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)

    def look():
        with contextlib.suppress(OSError, psutil.Error):  # A process may end at any moment.
            for member in [process, *helpers.family(process)]:
                files = {os.readlink(path) for path in Path(f"/proc/{member.pid}/fd").iterdir()}
                anywhere.update(files & listening_sockets(member.pid))
                reachable.update(files & listening_sockets(os.getpid()))
        return process.poll() is not None

    try:
        helpers.wait_for(look, pause=0.2)
    finally:
        process.kill()
    assert process.returncode == 0, Path("output.log").read_text()
    return anywhere, reachable


@pytest.mark.slow
@pytest.mark.namespace
@pytest.mark.parametrize(
    "flags, servers, in_process",
    [
        pinned(["--backend=fedprox"], 1, {"backend": "fedprox"}),
        (["--data=iris", "--rounds=5", "--num_workers=1"], 1, {"data": "iris", "rounds": 5}),
        pinned(["--backend=estimator", *IN_ORDER], 3, None),
        (["--backend=parameter_server", *IN_ORDER], 2, None),
    ],
    ids=["the main job", "federated cluster", "estimator", "parameter server"],
)
def test_its_servers_listen_where_nobody_else_can_connect(fit, flags, servers, in_process):
    """The tests of the central backends hold their clusters' results against NumPy."""
    anywhere, reachable = watch(helpers.command(*flags, "--run_dir=run"))
    assert len(anywhere) >= servers and reachable == set()
    if in_process:
        assert_close(weights("run"), weights(fit(**in_process)), atol=1e-4)


@pytest.mark.slow
@pytest.mark.namespace
@pytest.mark.parametrize(
    "flags",
    [pinned(["--engine=tff", "--rounds=30"]), ["--backend=parameter_server", *IN_ORDER]],
    ids=["tff", "cluster"],
)
def test_open_ports_lets_it_run_without_a_namespace(flags):
    """So as to open no real port, the whole command runs inside a private network."""
    command = [*WITHOUT_NAMESPACES, *helpers.command(*flags, "--open_ports", "--run_dir=run")]
    with contextlib.closing(private_network.PrivateNetwork()) as network:
        anywhere, _ = watch(network.command(command))
    assert anywhere and "without authentication" in Path("output.log").read_text()


_TRY_EACH = """
import json, sys, fedtrain
for number, options in enumerate(json.loads(sys.argv[1])):
    try:
        print(fedtrain.train(data="iris", run_dir=f"run-{number}", **options).summary["engine"])
    except fedtrain.UserError as error:
        print(error)
"""


def test_without_a_namespace_auto_compiles_and_a_run_that_needs_a_port_is_refused():
    needs_ports = [{"num_workers": 1}, {"backend": "parameter_server"}]
    if stacks.IS_PINNED:
        needs_ports += [{"engine": "tff"}, {"tff_aggregator": "secure_sum"}]
        needs_ports += [{"backend": "estimator", "num_ps": 1}]
    runs = json.dumps([{"rounds": 1, "fast_paths": False}, *needs_ports])
    command = [*WITHOUT_NAMESPACES, sys.executable, "-c", _TRY_EACH, runs]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    engine, *refusals = done.stdout.splitlines()
    assert (engine, len(refusals)) == ("compiled", len(needs_ports)), done.stderr
    assert all("no network namespace" in line and "--open_ports" in line for line in refusals)
    assert os.listdir() == ["run-0"]


_ECHO = """
import socket, sys
with socket.create_server(("", int(sys.argv[1]))) as listener:
    print("listening", flush=True)
    connection, _ = listener.accept()
    connection.sendall(connection.makefile("rb").read(3_000_000)[::-1])
"""


@pytest.mark.namespace
def test_only_the_relay_reaches_a_server_and_its_folder_may_have_any_name(tmp_path):
    folder, [port], message = tmp_path / ("a long name?%41" * 10), free_ports(1), os.urandom(10**6)
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(contextlib.closing(private_network.PrivateNetwork()))
        command = network.command([sys.executable, "-c", _ECHO, str(port)])
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(server.kill)
        assert server.stdout.readline() == b"listening\n"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))

        path = stack.enter_context(network.relay(port, folder))
        client = stack.enter_context(socket.socket(socket.AF_UNIX))
        helpers.wait_for(lambda: client.connect_ex(path) == 0)
        client.sendall(3 * message)
        assert stack.enter_context(client.makefile("rb")).read() == 3 * message[::-1]
