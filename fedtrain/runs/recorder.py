"""Sends every backend's records to metrics.jsonl, TensorBoard and the callbacks."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from fedtrain.runs import sparse_matrices, storage
from fedtrain.runs.callbacks import Callback, Record
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.early_stopping import Stopping
from fedtrain.tasks.metrics import Metrics

if TYPE_CHECKING:
    from fedtrain.bridge import tf

_NO_CURVES = ("num_examples", "num_tokens", "num_events", "positive_class", "threshold")


def read_history(path: Path) -> list[Record]:
    """Reads every whole record. A kill can leave half of the last line, which is left out."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    history = []
    for line in lines:
        with contextlib.suppress(ValueError):
            history.append(json.loads(line, object_hook=sparse_matrices.restored))
    return [record for record in history if isinstance(record, dict) and "step" in record]


def _line(record: Record) -> str:
    return json.dumps(sparse_matrices.shortened(record), allow_nan=False) + "\n"


class Reporter(Protocol):
    """Receives a loop's records. It is the Recorder, or a cluster task's connection to that."""

    @property
    def stop_requested(self) -> bool: ...

    def record(self, record: Record, validation_follows: bool = False) -> None:
        """Adds a record with `step`, `seconds`, `train` and optionally `validation`."""

    def add_validation(self, step: int, metrics: Metrics) -> None:
        """Completes a record, for a backend that validates after it has saved."""

    def add_compile_seconds(self, seconds: float) -> None:
        """Counts time that went into tracing and compiling, which no record includes."""

    def flush(self) -> None:
        """Returns once the records are written, so that no checkpoint gets ahead of them."""


class Recorder:
    """Continues a run's records from `step`, dropping those that no checkpoint covers."""

    def __init__(
        self,
        run: RunDirectory,
        step: int,
        callbacks: Sequence[Callback],
        stopping: Stopping,
        keeps_matrix: bool = True,
    ) -> None:
        """Opens the records. `keeps_matrix` is --record_confusion_matrix."""
        self._keeps_matrix = keeps_matrix
        self.history = [record for record in read_history(run.metrics) if record["step"] <= step]
        self.stop_requested = stopping.patience_ran_out(self.history)
        self.compile_seconds = 0.0
        self._path = run.metrics
        self._callbacks = callbacks
        self._stopping = stopping
        self._unannounced: Record | None = None
        self._rewrite()
        self._curves = _Curves(run.tensorboard)
        for record in self.history:
            self._curves.add(record)

    def record(self, record: Record, validation_follows: bool = False) -> None:
        self.announce_pending()
        if "validation" in record:
            record = {**record, "validation": self._as_recorded(record["validation"])}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_line(record))
        self.history.append(record)
        self._curves.add(record)
        self._unannounced = record
        if not validation_follows:
            self.announce_pending()

    def add_validation(self, step: int, metrics: Metrics) -> None:
        record = next((each for each in reversed(self.history) if each["step"] == step), None)
        if record is None or "validation" in record:
            return
        record["validation"] = self._as_recorded(metrics)
        self._rewrite()
        self._curves.add({"step": step, "validation": metrics})
        if record is self._unannounced:
            self._unannounced = None
        self._announce(record)

    def add_compile_seconds(self, seconds: float) -> None:
        self.compile_seconds += seconds

    def announce_pending(self) -> None:
        """Gives the callbacks a record whose validation has not come."""
        record, self._unannounced = self._unannounced, None
        if record:
            self._announce(record)

    def flush(self) -> None:
        with self._path.open("ab") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        self._curves.close()

    def _as_recorded(self, validation: Metrics) -> Metrics:
        if self._keeps_matrix:
            return validation
        return {name: v for name, v in validation.items() if name != "confusion_matrix"}

    def _announce(self, record: Record) -> None:
        wishes = [callback.on_record(record) for callback in self._callbacks]
        if any(wishes) or (
            "validation" in record and self._stopping.patience_ran_out(self.history)
        ):
            self.stop_requested = True

    def _rewrite(self) -> None:
        storage.write_text(self._path, "".join(map(_line, self.history)))


class _Curves:
    """An event file, written anew by each attempt so that no step appears twice."""

    def __init__(self, folder: Path) -> None:
        from fedtrain.bridge import tf

        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        self._event = tf.compat.v1.Event
        self._writer = tf.io.TFRecordWriter(str(folder / f"events.out.tfevents.{time.time():.0f}"))
        self._write(self._event(wall_time=time.time(), file_version="brain.Event:2"))

    def add(self, record: Record) -> None:
        event = self._event(wall_time=time.time(), step=record["step"])
        for tag, value in _scalars(record):
            event.summary.value.add(tag=tag, simple_value=value)
        self._write(event)

    def close(self) -> None:
        self._writer.close()

    def _write(self, event: tf.compat.v1.Event) -> None:
        self._writer.write(event.SerializeToString())
        self._writer.flush()


def _scalars(record: Record) -> Iterator[tuple[str, float]]:
    if "seconds" in record:
        yield "seconds", record["seconds"]
    for group in ("train", "validation", "global", "privacy"):
        for name, value in record.get(group, {}).items():
            if isinstance(value, int | float) and name not in _NO_CURVES:
                yield f"{group}/{name}", value
