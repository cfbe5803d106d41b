"""Runs a command as on a system that allows no namespace, such as Docker with its default profile.

    python -m tests.without_namespaces make test

Like Docker, it uses a seccomp filter under which the system call `unshare` fails.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

_UNSHARE = {"x86_64": 272, "aarch64": 97}
_SET_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2


def forbid_namespaces():
    """Holds for this process and all that it starts."""
    if sys.platform != "linux":
        return
    instructions = [
        (0x20, 0, 0, 0),  # Load the number of the call.
        (0x15, 0, 1, _UNSHARE[platform.machine()]),  # Skip one instruction if it is another.
        (0x06, 0, 0, 0x50000 | errno.EPERM),  # Fail.
        (0x06, 0, 0, 0x7FFF0000),  # Allow.
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
    assert prctl(_SET_SECCOMP, _FILTER, program, 0, 0) == 0


if __name__ == "__main__":
    forbid_namespaces()
    os.execvp(sys.argv[1], sys.argv[1:])
