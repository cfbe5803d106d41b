"""Shows a run on stderr: a description of the data, then a progress bar or plain log lines."""

from __future__ import annotations

import sys
import time
from typing import Any

import rich.console
import rich.progress

from fedtrain.cli.console import table
from fedtrain.errors import listing, printable
from fedtrain.runs.callbacks import Callback, Record, RunInfo
from fedtrain.runs.result import Result
from fedtrain.tasks import TASKS
from fedtrain.tasks.metrics import figure

_SECONDS_BETWEEN_LINES = 10
_MOST_SHOWN, _MOST_VALUES = 30, 12


def _describe(data: dict[str, Any]) -> str:
    rows = ", ".join(f"{count:,} {name}" for name, count in data["rows"].items())
    named = ", ".join(f"{name} {tuple(shape)}" for name, shape in data.get("inputs", {}).items())
    lines = [f"Rows: {rows}. Model input: {named or tuple(data['input_shape'])}."]
    if columns := data["columns"]:
        kinds = [f"{c['kind']} ({c['read_as']})" if c["read_as"] else c["kind"] for c in columns]
        shown = [
            (c["name"], kind, f"{c['missing']:.1%}", listing(c["values"] or (), _MOST_VALUES))
            for c, kind in zip(columns[:_MOST_SHOWN], kinds)
        ]
        lines.append(table([("column", "type", "missing", "values"), *shown]))
        if len(columns) > _MOST_SHOWN:
            lines.append(f"  and {len(columns) - _MOST_SHOWN} more, listed in summary.json")
    if names := data["identifiers"]:
        lines.append(f"Left out as identifiers: {listing(names, _MOST_SHOWN)}.")
    if counts := list(data["class_counts"].items()):
        sizes = [(name, "few" if n is None else f"{n:,}") for name, n in counts[:_MOST_SHOWN]]
        classes = ", ".join(f"{printable(name)} ({size})" for name, size in sizes)
        more = ", ..." if len(counts) > _MOST_SHOWN else ""
        kind = "labels" if TASKS[data["task"]].label_kind == "marks" else "classes"
        lines.append(f"Task: {data['task']}, {len(counts)} {kind}: {classes}{more}")
    else:
        lines.append(f"Task: {data['task']}.")
    if "vocabulary" in data:
        lines.append(f"Vocabulary: {data['vocabulary']:,} tokens.")
    if clients := data["clients"]:
        lines.append(
            "Clients: {count:,}, with {smallest:,} to {largest:,} rows (median {median:g}).".format(
                **clients
            )
        )
    return "\n".join(lines)


class Progress(Callback):
    def __init__(self, describes_data: bool = True) -> None:
        self._describes_data = describes_data
        self._bar: rich.progress.Progress | None = None
        self._validation = ""
        self._last_line = 0.0

    def on_start(self, run: RunInfo) -> None:
        config = self._config = run.config
        engine = f" on engine {config.engine}" if config.federated else ""
        verb = f"Resuming from {config.step_name} {run.step}:" if run.step else "Training"
        self.close()  # In a sweep, the run before this one may have failed with its bar open.
        self._validation = ""
        if self._describes_data:
            print(_describe(run.data), file=sys.stderr)
        print(f"{verb} {config.backend}{engine} in {run.run_dir}", file=sys.stderr)
        if sys.stderr.isatty() and not config.is_exact_fit:
            self._bar = rich.progress.Progress(
                rich.progress.TextColumn(config.step_name),
                rich.progress.MofNCompleteColumn(),
                rich.progress.BarColumn(bar_width=20),
                rich.progress.TextColumn("{task.description}", markup=False),
                rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
                console=rich.console.Console(file=sys.stderr),
                refresh_per_second=4,
            )
            self._task = self._bar.add_task("", total=config.target_step, completed=run.step)
            self._bar.start()

    def on_record(self, record: Record) -> None:
        text = f"loss {figure(record['train']['loss'])}"
        if self._config.protects_rows:  # Such a run has no training loss.
            text = f"epsilon {figure(record['privacy']['epsilon'])}"
        if validation := record.get("validation"):
            name = TASKS[self._config.task].headline
            self._validation = f"  validation {name} {figure(validation[name])}"
        step, config = record["step"], self._config
        if self._bar:
            self._bar.update(self._task, completed=step, description=text + self._validation)
        elif (
            validation
            or step >= config.target_step
            or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        ):
            self._last_line = time.monotonic()
            text += self._validation if validation else ""
            of_all = "" if config.is_exact_fit else f"/{config.target_step}"
            print(f"{config.step_name} {step}{of_all}  {text}", file=sys.stderr)

    def on_end(self, result: Result) -> None:
        self.close()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
