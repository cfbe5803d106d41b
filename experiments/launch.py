"""Runs a coordinator and its sites on this machine, each as the command that a user would type."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import fedtrain

FEDTRAIN = (sys.executable, "-m", "fedtrain.main")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def running(command: Sequence[str], log: Path, **options: object) -> Iterator[subprocess.Popen]:
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, **options) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def joined(
    folder: Path, flags: Mapping[str, Sequence[str]], host: str = "127.0.0.1", prefix: str = ""
) -> Iterator[Path]:
    """Invites the sites, and starts `join` with each one's `flags`. Yields the federation.

    `prefix` goes before each site's command, with the site's name in place of {site}.
    """
    federation, address = folder / "federation", f"{host}:{free_port()}"
    invitations = fedtrain.invite(federation=federation, address=address, sites=list(flags))
    with contextlib.ExitStack() as stack:
        sites = []
        for site, own in flags.items():
            command = [
                *prefix.format(site=site).split(), *FEDTRAIN, "join", "--yes", *own,
                f"--invitation={invitations[site]}", f"--site_dir={folder / site}",
            ]  # fmt: skip
            sites.append(stack.enter_context(running(command, folder / f"{site}.log")))
        yield federation
        if any([site.wait(300) for site in sites]):
            raise SystemExit(f"A site has failed; see the logs in {folder}.")
