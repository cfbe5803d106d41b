"""The small program that makes a network namespace, and runs commands and a relay inside it.

    namespace_helper.py create
    namespace_helper.py run NAMESPACES COMMAND...
    namespace_helper.py relay NAMESPACES FOLDER PORT

NAMESPACES lists the namespaces' files, with colons between them. Linux lets only a process with one
thread change its user namespace, and TensorFlow starts many. That is why this is a program of its
own, which `private_network.py` starts and which imports nothing but the standard library.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
import sys
import threading
from pathlib import Path

SOCKET_NAME = "relay.sock"

# These come from Linux's headers. Python has os.unshare and os.setns only from 3.12 on.
_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1
_BUFFER_BYTES = 2**20


def _call(name: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")


def _create() -> None:
    """Prints the kinds of the new namespaces, and stays in them until standard input is closed."""
    user, group, kinds = os.geteuid(), os.getegid(), "net"
    try:
        # Root needs no user namespace, in which it would lose its access to other users' files.
        _call("unshare", _CLONE_NEWNET)
    except OSError:
        _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNET)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        kinds = "user net"
    with socket.socket() as handle:  # A new namespace has only a loopback device, which is down.
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    print(kinds, flush=True)
    sys.stdin.read()


def _enter(namespaces: str) -> None:
    # All are opened first, since the first one takes away the right to open the others.
    for descriptor in [os.open(path, os.O_RDONLY) for path in namespaces.split(":")]:
        _call("setns", descriptor, 0)


def _relay(folder: str, port: int) -> None:
    """Joins each connection to the folder's Unix socket with one to the namespace's `port`."""
    os.chdir(folder)  # The path of a Unix socket may have only about a hundred bytes.
    with socket.create_server(SOCKET_NAME, family=socket.AF_UNIX) as listener:
        while True:
            threading.Thread(target=_connect, args=(listener.accept()[0], port)).start()


def _connect(outside: socket.socket, port: int) -> None:
    # The server may not be listening yet. The client then sees its connection close, and retries.
    with (
        outside,
        contextlib.suppress(OSError),
        socket.create_connection(("127.0.0.1", port)) as inside,
    ):
        inside.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = threading.Thread(target=_copy, args=(inside, outside))
        replies.start()
        _copy(outside, inside)
        replies.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    buffer = memoryview(bytearray(_BUFFER_BYTES))
    with contextlib.suppress(OSError):
        while count := source.recv_into(buffer):
            target.sendall(buffer[:count])
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def main(action: str, *arguments: str) -> None:
    if action == "create":
        try:
            return _create()
        except OSError as error:
            sys.exit(str(error))
    _enter(arguments[0])
    if action == "run":
        os.execv(arguments[1], arguments[1:])
    _relay(arguments[1], int(arguments[2]))


if __name__ == "__main__":
    main(*sys.argv[1:])
