"""Recording, validating, saving and stopping, for the loop of every backend."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from fedtrain.runs.callbacks import Record
from fedtrain.runs.checkpoints import Checkpoints, Snapshot
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.early_stopping import BestModel, Stopping
from fedtrain.runs.recorder import Reporter
from fedtrain.tasks.metrics import Metrics


@dataclasses.dataclass(frozen=True)
class Intervals:
    target_step: int
    eval_every: int
    checkpoint_every: int
    stopping: Stopping


class Monitor:
    """Tells a training loop when to pause and to stop, and records and saves its progress.

    A loop trains up to `next_pause`, calls `record`, and repeats until `is_finished`. It ends with
    `save`, so that the last recorded step has a checkpoint.
    """

    def __init__(
        self, intervals: Intervals, run: RunDirectory, start: int, reporter: Reporter
    ) -> None:
        self.step = start  # This is the step of the last record.
        self._intervals = intervals
        self._reporter = reporter
        self._checkpoints = Checkpoints(run.checkpoints)
        self._best = BestModel(run.checkpoints, intervals.stopping)
        self._unsaved: Snapshot | None = None

    @property
    def is_finished(self) -> bool:
        return self.step >= self._intervals.target_step or self._reporter.stop_requested

    @property
    def next_pause(self) -> int:
        """The next step at which something is due. A loop may also pause sooner."""
        intervals = self._intervals
        periods = [every for every in (intervals.eval_every, intervals.checkpoint_every) if every]
        return min(
            [intervals.target_step, *((self.step // every + 1) * every for every in periods)]
        )

    def validation_is_due(self, step: int) -> bool:
        """Returns whether the step that is about to be recorded needs a validation."""
        return step == self._intervals.target_step or self._passes(self._intervals.eval_every, step)

    def record(
        self,
        record: Record,
        snapshot: Snapshot,
        model: Snapshot | None = None,
        start_validation: Callable[[], None] | None = None,
    ) -> None:
        """Writes a record, and saves a checkpoint if one is due.

        Args:
          record: `step`, `seconds`, `train`, and `validation` if the loop has done that itself.
          snapshot: all that a resumed run needs. It must not change afterwards.
          model: the part of it that the export needs, if that is less.
          start_validation: starts a validation that is going to end in `add_validation`.
        """
        step = record["step"]
        save_is_due = self._passes(self._intervals.checkpoint_every, step)
        if "validation" in record:
            self._best.offer(step, record["validation"], model or snapshot)
        self._reporter.record(record, validation_follows=start_validation is not None)
        self.step, self._unsaved = step, snapshot
        if start_validation:
            start_validation()
        if save_is_due:
            self.save()
        elif "validation" in record:
            self._reporter.flush()  # A request to stop early then arrives before the next step.

    def add_validation(self, step: int, metrics: Metrics, model: Snapshot) -> None:
        self._best.offer(step, metrics, model)
        self._reporter.add_validation(step, metrics)

    def save(self) -> None:
        if self._unsaved:
            self._reporter.flush()
            self._checkpoints.save(self.step, self._unsaved)
            self._unsaved = None

    def _passes(self, every: int, step: int) -> bool:
        """Returns whether a multiple of `every` lies after the last record, up to `step`."""
        return bool(every) and step // every > self.step // every
