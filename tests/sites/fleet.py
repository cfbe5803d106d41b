"""Runs a coordinator and its sites as real processes, on a port of this machine.

The processes are forked from one that has imported TensorFlow, which saves seconds for each.
"""

import json
import multiprocessing
import os
import socket
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import fedtrain
from fedtrain.config.options import flag_text
from fedtrain.main import main
from fedtrain.reports import charts
from tests.helpers import wait_for

NAMES = ("east", "north", "south", "west")
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["fedtrain.sites.coordinator.federation", "fedtrain.backends.federated.remote.backend",
     "fedtrain.sites.site.run", "fedtrain.backends.federated.remote.client",
     "fedtrain.reports.charts", "fedtrain.reports.pages", "fedtrain.api", "fedtrain.main"]
)  # fmt: skip


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def table(rows, seed, shift=0.0):
    """A site's rows, whose label follows from two numbers and a category."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.normal(55 + 5 * shift, 9, rows).round(),
            "pressure": rng.normal(130, 15, rows).round(2),
            "ward": rng.choice(["heart", "lung", "skin"], rows),
        }
    )
    score = (frame.age - 55) / 9 + (frame.pressure - 130) / 15 + (frame.ward == "heart")
    frame["y"] = np.where(score + rng.normal(size=rows) > 0.5, "ill", "well")
    frame.loc[::13, "pressure"] = np.nan
    return frame


def summary(run_dir):
    return json.loads(Path(run_dir, "summary.json").read_text())


def audit(site):
    return [
        json.loads(line) for line in Path("sites", site, "audit.jsonl").read_text().splitlines()
    ]


def _run(arguments, log, folder, environment, change):
    os.chdir(folder)
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    charts.of_run = lambda *_: {}
    if change:
        change()
    status = main(arguments)
    sys.stdout.flush()
    os._exit(status)


class Command:
    def __init__(self, arguments, log, change):
        self.log = log
        log.touch()
        environment = {"FEDTRAIN_CACHE": os.environ["FEDTRAIN_CACHE"], "no_proxy": "*"}
        self._process = _FORKS.Process(
            target=_run, args=(arguments, log, os.getcwd(), environment, change)
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return self.log.read_text()

    @property
    def is_running(self):
        return self._process.is_alive()

    def says(self, text):
        wait_for(lambda: text in self.output or not self.is_running)
        assert text in self.output, self.output
        return self

    def ends(self, status=0, saying=""):
        self._process.join(240)
        assert self._process.exitcode == status and saying in self.output, self.output
        assert "Traceback" not in self.output, self.output
        return self

    def kill(self):
        self._process.kill()
        self._process.join()


class Fleet:
    """A federation in the current folder. Each site's rows are in rows/NAME.csv.

    Two sites cannot mask their sums, so there both commands turn that off.
    """

    def __init__(self, names=NAMES):
        self.names, self.port, self._commands = names, free_port(), []
        fedtrain.invite(federation="fed", address=f"127.0.0.1:{self.port}", sites=names)
        Path("rows").mkdir()
        for number, name in enumerate(names):
            self.give(name, table(60 + 25 * number, number, shift=number % 2))

    def give(self, name, frame, **spelling):
        frame.to_csv(f"rows/{name}.csv", index=False, **spelling)

    def serve(self, change=None, **options):
        defaults = {"federation": "fed", "run_dir": "real", "label": "y", "wait_timeout": 120}
        return self._start("serve", "coordinator", defaults | options, change)

    def ask(self, command, change=None, **options):
        """Starts describe, evaluate or sweep as the coordinator."""
        return self._start(
            command, command, {"federation": "fed", "wait_timeout": 120} | options, change
        )

    def join(self, name, change=None, **options):
        defaults = {
            "invitation": f"fed/invitations/{name}.json",
            "data": f"rows/{name}.csv",
            "site_dir": f"sites/{name}",
            "wait_timeout": 120,
        }
        return self._start("join", name, defaults | options, change)

    def run(self, at_sites=None, **options):
        """A whole run without a fault. Returns the coordinator."""
        coordinator = self.serve(**options)
        sites = [self.join(name, **(at_sites or {})) for name in self.names]
        coordinator.ends()
        for site in sites:
            site.ends(saying="The run has ended")
        return coordinator

    def close(self):
        for command in self._commands:
            command.kill()

    def _start(self, verb, name, options, change):
        options = {"secure_aggregation": False if len(self.names) < 3 else None} | options
        flags = [f"--{k}={flag_text(v)}" for k, v in options.items() if v is not None]
        log = Path(f"{len(self._commands)}-{name}.log").absolute()
        self._commands.append(Command([verb, *flags], log, change))
        return self._commands[-1]
