"""The files in cluster/ through which a run's processes talk.

state.json            the supervisor's: attempt, phase, stop request, events taken, heartbeat
ATTEMPT/job.json      and the data
ATTEMPT/TASK.events   what a task reports, a JSON object per line
ATTEMPT/TASK.STATUS   up, heartbeat, training or dead
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedtrain.backends.cluster.spec import Cluster, Task
from fedtrain.errors import RunError
from fedtrain.runs import storage
from fedtrain.runs.callbacks import Record
from fedtrain.runs.directory import RunDirectory
from fedtrain.system import clock
from fedtrain.tasks.metrics import Metrics

POLL_SECONDS = 0.02


class SharedFiles:
    """The files of one attempt, that is, of one start of the cluster."""

    def __init__(self, run: RunDirectory, attempt: str) -> None:
        self.run = run
        self.attempt = attempt
        self.folder = run.cluster / attempt

    def write_state(self, **state: object) -> None:
        content = json.dumps({"attempt": self.attempt, "heartbeat": time.time(), **state})
        storage.write_text(self.run.cluster / "state.json", content, durable=False)

    def write_status(self, task: Task, name: str, text: str = "yes") -> None:
        storage.write_text(self.path(task, name), text, durable=False)

    def read_status(self, task: Task, name: str) -> str:
        return _read(self.path(task, name))

    def path(self, task: Task, name: str) -> Path:
        return self.folder / f"{task}.{name}"


def read_state(run: RunDirectory) -> dict[str, Any]:
    return json.loads(_read(run.cluster / "state.json") or "{}")


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError:  # The file is not there yet, or a network file system has just replaced it.
        return ""


class ChangeTimer:
    """Tells how long a value has not changed, by this machine's clock alone."""

    def __init__(self) -> None:
        self._value: object = None
        self._since = clock.now()

    def seconds_unchanged(self, value: object) -> float:
        if value != self._value:
            self._value, self._since = value, clock.now()
        return clock.now() - self._since


class Connection:
    """A task's connection to its supervisor. It is the `Reporter` of a loop that runs in a task."""

    def __init__(self, files: SharedFiles, cluster: Cluster, timeout: float) -> None:
        self.files = files
        self.cluster = cluster
        self._timeout = timeout
        self._events = files.path(cluster.task, "events")
        self._state: dict[str, Any] = {}
        self._state_read = 0.0

    @property
    def stop_requested(self) -> bool:
        if clock.now() - self._state_read > POLL_SECONDS:
            self._read_state()
        return bool(self._state.get("stop"))

    def record(self, record: Record, validation_follows: bool = False) -> None:
        self.send("record", record, validation_follows)

    def add_validation(self, step: int, metrics: Metrics) -> None:
        self.send("add_validation", step, metrics)

    def add_compile_seconds(self, seconds: float) -> None:
        self.send("add_compile_seconds", seconds)

    def flush(self) -> None:
        sent, task = self._events.stat().st_size, str(self.cluster.task)
        self.wait(lambda: self._read_state().get("taken", {}).get(task, 0) >= sent, "the records")

    def send(self, *event: object) -> None:
        with self._events.open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")

    def wait_for_servers(self) -> None:
        """Waits until every server is up. The supervisor times out first, and names the task."""
        for task in self.cluster.servers:
            self.wait(lambda task=task: self.files.read_status(task, "up"), str(task))  # type: ignore[misc]

    def wait(self, condition: Callable[[], object], what: str) -> None:
        deadline = clock.now() + 2 * self._timeout
        while not condition():
            if clock.now() > deadline:
                raise RunError(f"{self.cluster.task} waited {2 * self._timeout:g} s for {what}.")
            time.sleep(POLL_SECONDS / 2)

    def _read_state(self) -> dict[str, Any]:
        self._state, self._state_read = read_state(self.files.run), clock.now()
        return self._state
