"""What a round across real sites costs, beside the simulation and Flower's stock deployment.

    python experiments/benchmarks/sites.py [--only=TEXT]

All processes share this machine, and talk over its loopback device. It needs the current stack.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import contextlib
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import fedtrain

sys.path.insert(0, str(Path(__file__).parent.parent))
import launch

ROWS, FEATURES = 64, 100
SMALL = {"rounds": 21}
LARGE = {"rounds": 6, "model": "mlp", "hidden_units": "3112,3112"}  # These are 10 million weights.
MIDDLE = {"rounds": 3, "model": "mlp", "hidden_units": "950,950"}  # These are a million.
CASES = {
    "4 sites": (4, SMALL, False),
    "4 sites, masked": (4, SMALL, True),
    "20 sites": (20, SMALL, False),
    "20 sites, masked": (20, {"rounds": 6}, True),
    "50 sites, masked": (50, {"rounds": 4}, True),
    "50 sites, a million weights, masked": (50, MIDDLE, True),
    "4 sites, 10 million weights": (4, LARGE, False),
    "4 sites, 10 million weights, masked": (4, LARGE, True),
}


def round_seconds(run: fedtrain.Result) -> float:
    """The first round is left out, because it compiles."""
    return float(np.median([record["seconds"] for record in run.history[1:]]))


class Usage(fedtrain.Callback):
    """Notes this process's seconds of CPU after each round, and its peak of unmapped memory."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.peak_mb = 0
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            found = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
            self.peak_mb = max(self.peak_mb, int(found[1]) // 2**10)
            time.sleep(0.05)

    def on_record(self, record: dict) -> None:
        self.seconds.append(time.process_time())


@contextlib.contextmanager
def joined(folder: Path, sites: int, masked: bool) -> Iterator[Path]:
    """Starts the sites. They are forked after their imports, so that fifty fit into memory."""
    context, federation = multiprocessing.get_context("forkserver"), folder / "federation"
    context.set_forkserver_preload(["fedtrain.bridge.network", "fedtrain.sites.site.run"])
    names, address = [f"site{n:02}" for n in range(sites)], f"127.0.0.1:{launch.free_port()}"
    invitations = fedtrain.invite(federation=federation, address=address, sites=names)
    with contextlib.ExitStack() as stack:
        processes = []
        for number, name in enumerate(names):
            options = {
                "invitation": invitations[name], "data": folder / f"{number}.npz", "yes": True,
                "site_dir": folder / name, "secure_aggregation": masked,
            }  # fmt: skip
            processes.append(context.Process(target=fedtrain.join, kwargs=options))
            processes[-1].start()
            stack.callback(processes[-1].kill)
        yield federation
        for process in processes:
            process.join(300)


def measure(sites: int, options: dict[str, object], masked: bool) -> str:
    """This process is the coordinator, so its peak is read before it simulates."""
    x = np.random.default_rng(0).standard_normal((sites * ROWS, FEATURES), np.float32)
    y, owner = x[:, :2].argmax(axis=1), np.arange(len(x)) // ROWS
    options = {"backend": "fedprox", "validation_fraction": 0, "test_fraction": 0, **options}
    with tempfile.TemporaryDirectory() as scratch:
        folder, usage = Path(scratch), Usage()
        for site in range(sites):
            np.savez(folder / f"{site}.npz", x=x[owner == site], y=y[owner == site])
        with joined(folder, sites, masked) as federation:
            real = fedtrain.serve(
                federation=federation, run_dir=folder / "real", secure_aggregation=masked,
                clients_per_round=sites, callbacks=[usage], **options,
            )  # fmt: skip
        peak = usage.peak_mb
        simulated = fedtrain.train(
            data=(x, y, owner), run_dir=folder / "simulated", clients_per_round=sites, **options
        )
    across, alone = round_seconds(real), round_seconds(simulated)
    return (
        f"{across:7.3f} s a round, of which {across - alone:7.3f} s is overhead; the coordinator "
        f"takes {np.median(np.diff(usage.seconds)):.3f} s of CPU, and {peak} MB at its peak"
    )


def stock_flower(sites: int = 4) -> str:
    """Flower's own daemons at their defaults, but without TLS. Its sites train nothing."""
    programs, port = Path(sys.executable).parent, launch.free_port()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = Path(scratch)
        shutil.copytree(Path(__file__).parent / "contenders/stock_flower", folder / "app")
        (folder / "config.toml").write_text(
            f'[superlink]\ndefault = "here"\n[superlink.here]\naddress = "127.0.0.1:{port}"\n'
            "insecure = true\n"
        )
        environment = os.environ | {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "FLWR_HOME": scratch,
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        }
        node = ["flower-supernode", f"--superlink=127.0.0.1:{port}"]
        daemons = [["flower-superlink", f"--port={port}"]]
        daemons += [[*node, f"--port={launch.free_port()}"] for _ in range(sites)]
        for number, command in enumerate(daemons):
            log = folder / f"{number}.log"
            stack.enter_context(launch.running([*command, "--insecure"], log, env=environment))
            time.sleep(8 if number == 0 else 1)
        printed = subprocess.run(
            ["flwr", "run", folder / "app", "--stream"], env=environment, check=True, timeout=600,
            capture_output=True, text=True,
        ).stdout  # fmt: skip
    seconds = [float(line.split()[-1]) for line in printed.splitlines() if "round took" in line]
    return f"{np.median(seconds[1:]):7.3f} s a round, all of it overhead"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="runs the cases whose names end with this")
    only = parser.parse_args().only
    jobs = {name: (measure, *case) for name, case in CASES.items()}
    jobs["4 sites, stock Flower"] = (stock_flower,)
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name in (name for name in jobs if name.endswith(only)):
            print(f"{name:36}", pool.submit(*jobs[name]).result(), flush=True)


if __name__ == "__main__":
    main()
