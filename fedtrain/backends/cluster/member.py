"""Runs a role other than the chief under TF_CONFIG: one task, for as long as the chief lives."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable
from typing import NoReturn

from fedtrain.backends.cluster import task as tasks
from fedtrain.backends.cluster.shared_files import ChangeTimer, SharedFiles, read_state
from fedtrain.backends.cluster.spec import EVALUATOR, Cluster
from fedtrain.config import Config
from fedtrain.errors import RunError
from fedtrain.runs import storage
from fedtrain.runs.directory import RunDirectory
from fedtrain.system.processes import Child
from fedtrain.trainer import Backend, Trainer

log = logging.getLogger(__name__)


class MemberTrainer(Trainer):
    def __init__(self, config: Config, load: Callable[[], type[Backend]], cluster: Cluster) -> None:
        super().__init__(config, load)
        self._cluster = cluster
        self._run_dir = RunDirectory(str(config.run_dir))
        self._files: SharedFiles | None = None
        self._child: Child | None = None

    def fit(self) -> NoReturn:
        """Runs the task until the chief has finished, and then exits with status 0."""
        task = self._cluster.task
        port = "" if task == EVALUATOR else " Its port is open on every interface, unauthenticated."
        log.info("%s waits for the chief in %s.%s", task, self._run_dir.path, port)
        try:
            self._follow_chief()
        finally:
            self._stop()
        log.info("The chief has finished.")
        raise SystemExit(0)

    def _follow_chief(self) -> None:
        config, run, heartbeat = self.config, self._run_dir, ChangeTimer()
        # Until it is seen to change, this state may be that of an earlier command.
        leftover = read_state(run)
        while True:
            state = read_state(run)
            is_live = state != leftover
            phase = state.get("phase")
            if phase == "finished" and (is_live or state["target"] >= config.target_step):
                return
            with contextlib.suppress(storage.Damaged):  # The chief is about to rewrite it.
                if not self._child and run.finished_summary(config.target_step):
                    return
            if is_live and phase == "failed":
                raise RunError("The chief failed or was stopped; see its output.")
            if heartbeat.seconds_unchanged(state.get("heartbeat")) > config.cluster_timeout:
                raise RunError(
                    f"No sign of the chief in {run.path} for {config.cluster_timeout:g} s. Start "
                    "it with the same --run_dir, or raise --cluster_timeout."
                )
            if is_live and phase == "running":
                self._take_part(state["attempt"])
            time.sleep(0.2)

    def _take_part(self, attempt: str) -> None:
        task = self._cluster.task
        if self._files is None or self._files.attempt != attempt:
            self._stop()
            self._files = SharedFiles(self._run_dir, attempt)
            self._files.path(task, "dead").unlink(missing_ok=True)
            # From here on the task sends its own heartbeat.
            self._files.write_status(task, "heartbeat")
            self._child = tasks.start(self._files, self._cluster, task)
        if self._child and self._child.status:
            with contextlib.suppress(OSError):  # The chief removes the attempt's folder as it ends.
                self._files.write_status(task, "dead", self._child.exit_report())
                raise RunError(self._child.exit_report())

    def _stop(self) -> None:
        task = self._cluster.task
        if self._files and self._child:
            self._child.stop()
            with contextlib.suppress(OSError):
                if not self._files.read_status(task, "dead"):
                    self._files.write_status(task, "dead", f"{task} was stopped.")
