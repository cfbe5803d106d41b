"""Hooks for a caller's own logging and stopping."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from fedtrain.config import Config
from fedtrain.runs.result import Result

Record = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class RunInfo:
    """A run that is about to train.

    Attributes:
      config: the configuration, with every default resolved.
      step: the round or step that it resumes from; 0 for a new run.
      data: `data` in summary.json.
    """

    config: Config
    run_dir: Path
    step: int
    data: dict[str, Any]


class Callback:
    """Receives a run's events, in the process that called `fit`. Override what you need."""

    def on_start(self, run: RunInfo) -> None:
        """Called before the first round or step of each attempt."""

    def on_record(self, record: Record) -> bool | None:
        """Gets each line of metrics.jsonl. Returning True ends the run early, with an export."""
        return None

    def on_end(self, result: Result) -> None:
        """Called once the summary is written."""
