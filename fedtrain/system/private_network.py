"""Runs servers in a network that only the run's own processes can reach.

TFF's worker and TensorFlow's servers listen on every interface, whatever address they are given,
and run any graph that they are sent. So they are started in a Linux network namespace, which has
nothing but its own loopback device. Some systems allow none, and only trying tells which.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fedtrain.errors import UserError
from fedtrain.system import namespace_helper
from fedtrain.system.processes import Child

_HELPER = (sys.executable, "-I", "-S", namespace_helper.__file__)


class Servers(NamedTuple):
    """Describes something that needs ports, for the message that refuses it.

    Attributes:
      name: what needs them.
      remedy: how a run can do without.
    """

    name: str
    remedy: str


class PrivateNetwork:
    """A network namespace, which lasts until it is closed and its last process has ended.

    Raises:
      OSError: the system allows none. The message gives the reason.
    """

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise OSError("only Linux has them")
        pipe = subprocess.PIPE
        with subprocess.Popen(
            [*_HELPER, "create"], stdin=pipe, stdout=pipe, stderr=pipe, text=True
        ) as helper:
            assert helper.stdout and helper.stderr
            if not (kinds := helper.stdout.readline().split()):
                raise OSError(helper.stderr.read().strip())
            # An open file keeps a namespace alive after the helper has ended.
            self._descriptors = [os.open(f"/proc/{helper.pid}/ns/{k}", os.O_RDONLY) for k in kinds]
        self._namespaces = ":".join(f"/proc/{os.getpid()}/fd/{d}" for d in self._descriptors)

    def command(self, command: Sequence[str]) -> list[str]:
        """Returns a command line that runs `command` inside this network."""
        return [*_HELPER, "run", self._namespaces, *command]

    @contextlib.contextmanager
    def relay(self, port: int, folder: Path) -> Iterator[str]:
        """Makes a port of this network reachable through a Unix socket, and yields its path.

        Whoever may enter `folder` can use the socket, so the folder must be of mode 0700.
        """
        command = [*_HELPER, "relay", self._namespaces, str(folder), str(port)]
        with contextlib.ExitStack() as stack:
            stack.callback(Child("The relay", command, folder / "relay.log").stop)
            # This path is short and plain, whatever the folder's own is like.
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            yield f"/proc/self/fd/{descriptor}/{namespace_helper.SOCKET_NAME}"

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


def is_available() -> bool:
    """Returns whether this system lets us make a private network."""
    try:
        PrivateNetwork().close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def for_servers(servers: Servers, open_ports: bool) -> Iterator[PrivateNetwork | None]:
    """Yields a private network, or None if there can be none and --open_ports allows that."""
    try:
        network = PrivateNetwork()
    except OSError as error:
        if not open_ports:
            raise UserError(
                f"{servers.name} would open a port through which anyone on the network can run "
                "code as you, because this system allows no network namespace to hide it in "
                f"({error}). {servers.remedy}, or give --open_ports if nobody else can reach this "
                "machine."
            ) from None
        network = None
    with contextlib.closing(network) if network else contextlib.nullcontext():
        yield network


def check(servers: Servers, open_ports: bool) -> None:
    """Raises now the error that `for_servers` would raise later."""
    with for_servers(servers, open_ports):
        pass
