"""Shows a run's progress in a notebook, where a call would otherwise be silent until it returns."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence

from fedtrain.runs.callbacks import Callback, Record, RunInfo
from fedtrain.runs.result import Result
from fedtrain.tasks import TASKS
from fedtrain.tasks.metrics import figure

_WIDTH, _SECONDS_BETWEEN_UPDATES = 20, 0.2


def with_progress(callbacks: Sequence[Callback], title: str = "") -> Sequence[Callback]:
    """Adds a progress bar if this process is the kernel of a notebook."""
    return [*callbacks, _ProgressBar(title)] if "ipykernel" in sys.modules else callbacks


class _ProgressBar(Callback):
    """Rewrites one line of text, which every notebook can show without widgets."""

    def __init__(self, title: str) -> None:
        self._title, self._line, self._validation, self._shown_at = title, "", "", 0.0

    def on_start(self, run: RunInfo) -> None:
        self._config = run.config

    def on_record(self, record: Record) -> None:
        config, step = self._config, record["step"]
        if validation := record.get("validation"):
            name = TASKS[config.task].headline
            self._validation = f"  validation {name} {figure(validation[name])}"
        filled = _WIDTH * step // config.target_step
        bar = f"{step}/{config.target_step} {'█' * filled}{'░' * (_WIDTH - filled)}"
        progress = f"{self._title} {config.step_name} {step if config.is_exact_fit else bar}"
        line = f"{progress.lstrip()}  loss {figure(record['train']['loss'])}{self._validation}"
        self._line = line.ljust(len(self._line))
        if time.monotonic() - self._shown_at > _SECONDS_BETWEEN_UPDATES:
            print(f"\r{self._line}", end="", flush=True)
            self._shown_at = time.monotonic()

    def on_end(self, result: Result) -> None:
        print(f"\r{self._line}", flush=True)
