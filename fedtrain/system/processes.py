"""Child processes and files that cannot outlive this one."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

# The command runs beside a watcher that reads a pipe from this process. However this process ends,
# SIGKILL included, the pipe closes and the watcher kills their process group.
# Both ignore SIGTERM, which a scheduler sends to every process of a job: the parent needs them
# alive in order to save.
_WITH_WATCHER = (
    'trap "" TERM; exec 3<&0; (read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
)


class Child:
    """A process in a session of its own, so that Ctrl-C reaches only its parent."""

    def __init__(
        self, name: str, command: Sequence[str], log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        self.log = log
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _WITH_WATCHER, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {})},
                start_new_session=True,
            )

    @property
    def status(self) -> int | None:
        """The exit status, or None while it runs."""
        return self._process.poll()

    def exit_report(self) -> str:
        """Returns a message that says how the process ended, with the last lines of its log."""
        status = self.status or 0
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        tail = self.log.read_text(errors="replace").strip().splitlines()[-8:]
        quoted = "".join(f"\n  {line[:300]}" for line in tail)
        return f"{self.name} {how}." + (f" The end of {self.log}:{quoted}" if tail else "")

    def stop(self) -> None:
        # The watcher keeps the group alive, so its number cannot have gone to another process.
        assert self._process.stdin is not None
        if not self._process.stdin.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.stdin.close()
        self._process.wait()


@contextlib.contextmanager
def deleting_at_exit(paths: Sequence[Path]) -> Iterator[None]:
    """Deletes some files when the block ends, or when this process does, even by SIGKILL."""
    command = ["/bin/sh", "-c", 'trap "" TERM; read _; rm -f -- "$@"', "sh", *map(str, paths)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("", 0))
        ports = [each.getsockname()[1] for each in sockets]
    return ports
