"""The chief's side: starts tasks, records what they report, and ends the run if they fail."""

from __future__ import annotations

import contextlib
import json
import logging
import shutil
import time
import uuid

from fedtrain.backends.cluster import spec
from fedtrain.backends.cluster import task as tasks
from fedtrain.backends.cluster.job import Job
from fedtrain.backends.cluster.shared_files import POLL_SECONDS, ChangeTimer, SharedFiles
from fedtrain.backends.cluster.spec import CHIEF, EVALUATOR, LOCAL_TASKS, Cluster, Task
from fedtrain.errors import Diverged, RunError
from fedtrain.runs.recorder import Recorder
from fedtrain.system import clock, private_network
from fedtrain.system.processes import Child, deleting_at_exit
from fedtrain.system.signals import StopSignals

log = logging.getLogger(__name__)

_SECONDS_TO_SAVE = 10  # The chief gets this long after Ctrl-C or SIGTERM.
_RESUME = "Repeat the command to resume from the last checkpoint."


def run_tasks(job: Job, recorder: Recorder, signals: StopSignals, evaluator: bool = False) -> None:
    """Runs a job until the chief has saved its last checkpoint. No child process outlives it.

    The cluster is the one in TF_CONFIG, or else a local one, with an evaluator if `evaluator`.
    """
    cluster = spec.parse_tf_config() or spec.on_this_machine(job.config, evaluator)
    files = SharedFiles(job.run, uuid.uuid4().hex[:12])
    shutil.rmtree(job.run.cluster, ignore_errors=True)
    files.folder.mkdir(parents=True)
    phase, children, network = "failed", {}, None
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(deleting_at_exit(job.files_in(files.folder)))
            job.write(files.folder)
            stack.enter_context(signals.held())
            if cluster.is_local:  # Its tasks report through files, so nothing need reach them.
                hidden = private_network.for_servers(LOCAL_TASKS, job.config.open_ports)
                network = stack.enter_context(hidden)
            _announce(cluster, job, is_private=network is not None)
            for task in cluster.started_here:
                children[task] = tasks.start(files, cluster, task, network)
            _Supervisor(job, files, cluster, children, recorder, signals).watch()
        phase = "finished"
    finally:
        for child in children.values():
            child.stop()
        shutil.rmtree(files.folder, ignore_errors=True)
        with contextlib.suppress(OSError):  # A full disk must not hide the real error.
            files.write_state(phase=phase, target=job.config.target_step)


def _announce(cluster: Cluster, job: Job, is_private: bool) -> None:
    if is_private:
        names = ", ".join(map(str, cluster.servers))
        log.info("Cluster: %s, in a private network. Logs: %s", names, job.run.logs)
    elif cluster.addresses:
        ports = ", ".join(f"{t} on {cluster.addresses[t.type][t.number]}" for t in cluster.servers)
        log.info(
            "Cluster: %s. The tasks listen on every interface, without authentication. Logs: %s",
            ports, job.run.logs,
        )  # fmt: skip


class _Supervisor:
    def __init__(
        self,
        job: Job,
        files: SharedFiles,
        cluster: Cluster,
        children: dict[Task, Child],
        recorder: Recorder,
        signals: StopSignals,
    ) -> None:
        self._files = files
        self._cluster = cluster
        self._children = children
        self._recorder = recorder
        self._signals = signals
        self._timeout = job.config.cluster_timeout
        self._started = clock.now()
        self._others = [*cluster.servers, EVALUATOR]
        self._heartbeats = {task: ChangeTimer() for task in (CHIEF, *self._others)}
        self._lost: dict[Task, str] = {}
        self._progress = ChangeTimer()
        self._taken: dict[str, int] = {}
        self._failure: RunError | None = None
        self._warnings: set[str] = set()
        self._validation_owed = False
        self._published: tuple[str, float] = ("", 0.0)

    def watch(self) -> None:
        chief, stopping = self._children[CHIEF], ChangeTimer()
        while chief.status is None:
            self._poll()
            if self._signals.pending:
                waited = stopping.seconds_unchanged(True)
                if waited > _SECONDS_TO_SAVE or not self._files.read_status(CHIEF, "training"):
                    return
            else:
                self._check_others()
                self._check_progress()
        self._poll()
        if self._signals.pending:
            return
        if chief.status:
            self._check_others()  # If another task is lost too, that is the likelier cause.
            raise self._failure or RunError(f"{chief.exit_report()}\n{_RESUME}")
        self._wait_for_evaluator()

    def _poll(self) -> None:
        time.sleep(POLL_SECONDS)
        # The evaluator's events are read first and applied last: they refer to the chief's records.
        events = {task: self._take_events(task) for task in (EVALUATOR, CHIEF)}
        for kind, *arguments in events[CHIEF] + events[EVALUATOR]:
            self._apply(kind, arguments)
        state = {
            "phase": "running",
            "stop": self._recorder.stop_requested or self._signals.pending,
            "taken": self._taken,
        }
        if repr(state) != self._published[0] or clock.now() > self._published[1] + 0.5:
            self._files.write_state(**state)
            self._published = (repr(state), clock.now())

    def _take_events(self, task: Task) -> list[list]:
        taken = self._taken.get(str(task), 0)
        try:
            with self._files.path(task, "events").open("rb") as file:
                file.seek(taken)
                lines = file.read().split(b"\n")[:-1]
        except FileNotFoundError:
            return []
        self._taken[str(task)] = taken + sum(len(line) + 1 for line in lines)
        return [json.loads(line) for line in lines]

    def _apply(self, kind: str, arguments: list) -> None:
        if kind == "record":
            self._recorder.record(*arguments)
            self._validation_owed = arguments[1]
        elif kind == "add_compile_seconds":
            self._recorder.add_compile_seconds(*arguments)
        elif kind == "add_validation":
            self._recorder.add_validation(*arguments)
        elif kind == "fail":
            message, has_diverged = arguments
            self._failure = Diverged(message) if has_diverged else RunError(message)
        elif arguments[0] not in self._warnings:
            self._warnings.add(arguments[0])
            log.warning("%s", arguments[0])

    def _failure_of(self, task: Task) -> str | None:
        """Returns why a task counts as lost, or None if it does not."""
        files, child = self._files, self._children.get(task)
        if child and child.status:
            return child.exit_report()
        if exit_report := files.read_status(task, "dead"):
            return exit_report
        if silence := self._silence(task):
            if child:  # Only a closed connection makes TensorFlow give a worker's share to another.
                child.stop()
            return silence
        is_late = clock.now() - self._started > self._timeout
        if is_late and task != EVALUATOR and not files.read_status(task, "up"):
            return f"{task} did not start within {self._timeout:g} s (--cluster_timeout)."
        return None

    def _silence(self, task: Task) -> str | None:
        heartbeat = self._files.read_status(task, "heartbeat")
        if heartbeat and self._heartbeats[task].seconds_unchanged(heartbeat) > self._timeout:
            return f"{task} has been silent for {self._timeout:g} s (--cluster_timeout)."
        return None

    def _check_progress(self) -> None:
        """Ends the run if the chief is silent, or if training has stalled after losing a worker.

        TensorFlow waits for ever for a worker whose machine vanished with its sockets open. So a
        chief that waits for its workers writes down the step that it has reached.
        """
        if silence := self._silence(CHIEF):
            raise RunError(f"{silence}\n{_RESUME}")
        step = self._files.read_status(CHIEF, "training")
        lost = [str(task) for task in self._lost if task.type == "worker"]
        has_stalled = self._progress.seconds_unchanged((step, lost)) > self._timeout
        if has_stalled and lost and step.isdigit():
            raise RunError(
                f"Training has stood still for {self._timeout:g} s (--cluster_timeout) since "
                f"{', '.join(lost)} was lost.\n{_RESUME}"
            )

    def _check_others(self) -> None:
        """Ends the run if a task is lost, unless it is the evaluator or a worker it can spare."""
        failures = {task: failure for task in self._others if (failure := self._failure_of(task))}
        survivors = [t for t in self._others if t.type == "worker" and t not in failures]
        # Under Estimator the chief trains too, but a cluster of one is not what was asked for.
        may_lose_workers = self._files.read_status(CHIEF, "training") and survivors
        for task, failure in failures.items():
            if task.type == "ps" or (task.type == "worker" and not may_lose_workers):
                raise self._failure or RunError(f"{failure}\n{_RESUME}")
            if task not in self._lost:
                log.warning("%s\nThe run goes on without it.", failure)
        self._lost = failures

    def _wait_for_evaluator(self) -> None:
        if not self._validation_owed or "validation" in self._recorder.history[-1]:
            return
        if EVALUATOR not in self._children and not self._files.read_status(EVALUATOR, "heartbeat"):
            log.warning("No evaluator task came, so the run has no validation figures.")
            return
        deadline = clock.now() + self._timeout
        while "validation" not in self._recorder.history[-1] and not self._signals.pending:
            late = clock.now() > deadline and f"{EVALUATOR} is late (--cluster_timeout)."
            if failure := self._failure_of(EVALUATOR) or late:
                log.warning("%s\nThe last step has no validation figures.", failure)
                return
            self._poll()
