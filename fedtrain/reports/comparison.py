"""Finished runs side by side. Those that differ only in their seeds make one row."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from fedtrain.config import DEFAULTS, OPTIONS, applies
from fedtrain.config.options import flag_text
from fedtrain.errors import UserError
from fedtrain.runs import spreadsheet, storage
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.recorder import read_history
from fedtrain.runs.result import Result
from fedtrain.tasks.metrics import BUILT_IN, figure

log = logging.getLogger(__name__)

_KINDS = (".csv", ".png", ".html")
_SEEDS = ("seed", "data_seed")
_METRICS = ("accuracy", "rmse", "loss", "f1", "auc", "mae", "r2")
_SHOWN = (
    "validation_accuracy", "validation_rmse", "test_accuracy", "test_rmse", "test_loss", "epsilon",
    "train_seconds",
)  # fmt: skip
_RANKING = {"validation_accuracy": False, "validation_rmse": True, "validation_loss": True}


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` and `sweep` return. The best row by validation comes first.

    Attributes:
      table: the flags that differ, `runs`, and each metric's mean beside its `_std` over the seeds.
      runs: for each row, its results.
      failures: the message of each run of a sweep that failed, by its folder.
    """

    table: pd.DataFrame
    runs: list[list[Result]] = dataclasses.field(repr=False)
    failures: dict[Path, str] = dataclasses.field(default_factory=dict)

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Writes a .csv, .png or .html file, or all three into a folder. Returns the files."""
        from fedtrain.reports import (
            overlays,
            pages,  # Matplotlib is slow to import.
        )

        path = Path(path).expanduser()
        is_file = path.suffix.lower() in _KINDS and not path.is_dir()
        files = [path] if is_file else [path / f"comparison{kind}" for kind in _KINDS]
        chart = overlays.of_groups(labels(self), self.runs)
        for file in files:
            with spreadsheet.writing(file):
                if file.suffix.lower() == ".csv":
                    spreadsheet.write_csv(file, self.table)
                    continue
                with storage.replacing(file) as stream:
                    if file.suffix.lower() == ".png":
                        stream.write(pages.as_bytes(chart, "png"))
                    else:
                        page = pages.render(
                            "comparison.html", title="Comparison", rows=as_text(self),
                            chart=chart, groups=zip(labels(self), self.runs),
                            failures=self.failures,
                        )  # fmt: skip
                        stream.write(page.encode(errors="backslashreplace"))
        return files


def compare(run_dirs: Iterable[str | os.PathLike[str]] | str | os.PathLike[str]) -> Comparison:
    """Takes run directories, or folders that hold them."""
    paths = [run_dirs] if isinstance(run_dirs, str | os.PathLike) else run_dirs
    runs = {run.path.resolve(): run for path in paths for run in _finished_runs(path)}
    if not runs:
        raise UserError("There is no finished run to compare; name run directories.")
    groups: dict[str, list[Result]] = {}
    for run in runs.values():
        result = Result(run.path, storage.read_json(run.summary), read_history(run.metrics))
        groups.setdefault(json.dumps(_settings(run, result)), []).append(result)

    settings = [json.loads(key) for key in groups]
    differing = [n for n in OPTIONS if len({each[n] for each in settings if n in each}) > 1]
    flags = pd.DataFrame(
        [[each.get(name) for name in differing] for each in settings], columns=differing
    )
    scores = pd.DataFrame(map(_scores, groups.values())).dropna(axis=1, how="all")
    ranking = {name: order for name, order in _RANKING.items() if name in scores}
    order = scores.sort_values(list(ranking), ascending=list(ranking.values()), kind="stable").index
    table = pd.concat([flags, scores], axis=1).loc[order].reset_index(drop=True)
    return Comparison(table, [list(groups.values())[index] for index in order])


def _finished_runs(path: str | os.PathLike[str]) -> list[RunDirectory]:
    run = RunDirectory(Path(path))
    manifests = [run.manifest] if run.manifest.is_file() else sorted(run.path.glob("*/run.json"))
    if not manifests:
        raise UserError(f"{run.path} is no run directory and holds none; check the path.")
    runs = [RunDirectory(manifest.parent) for manifest in manifests]
    for unfinished in (run for run in runs if not run.summary.exists()):
        log.warning("%s has not finished, and is left out.", unfinished.path)
    return [run for run in runs if run.summary.exists()]


def _settings(run: RunDirectory, result: Result) -> dict[str, str]:
    """The options in effect, as text. A Python object goes by a digest of its content."""
    options, manifest = result.summary["options"], run.stored_identity()
    for name in (name for name, value in options.items() if value is None):
        digest = manifest["settings"].get(name, manifest["data"])
        options = {**options, name: f"object {digest.removeprefix('sha256:')[:8]}"}
    values = {name: options.get(name, DEFAULTS[name]) for name in OPTIONS if name not in _SEEDS}
    return {
        name: "" if value is None else flag_text(value)
        for name, value in values.items()
        if applies(name, options)
    }


def _scores(results: list[Result]) -> dict[str, Any]:
    def figures(summary: dict[str, Any]) -> dict[str, Any]:
        splits = ((split, summary[split] or {}) for split in ("validation", "test"))
        return {
            **{
                f"{split}_{name}": found.get(name)
                for split, found in splits
                for name in (*_METRICS, *(name for name in found if name not in BUILT_IN))
            },
            "epsilon": (summary["privacy"] or {}).get("epsilon"),
            "train_seconds": summary["timings"]["train_seconds"],
        }

    scores: dict[str, Any] = {"runs": len(results)}
    # A seed whose figure is undefined makes the mean undefined: leaving it out would flatter.
    for name, values in pd.DataFrame([figures(r.summary) for r in results], dtype=float).items():
        scores |= {name: values.mean(skipna=False), f"{name}_std": values.std(skipna=False)}
    return scores


def _flags(comparison: Comparison) -> pd.DataFrame:
    return comparison.table[[name for name in comparison.table if name in OPTIONS]]


def labels(comparison: Comparison) -> list[str]:
    """A name for each row."""
    return [
        " ".join(f"{name}={value}" for name, value in row.items() if value) or "default"
        for _, row in _flags(comparison).iterrows()
    ]


def as_text(comparison: Comparison) -> list[list[str]]:
    """The header and the rows, with the main figures as mean ± standard deviation."""

    def cell(row: dict[str, Any], name: str) -> str:
        value, spread = row[name], row.get(f"{name}_std")
        if pd.isna(value) or value == "":
            return "-"
        return figure(value) + ("" if pd.isna(spread) else f" ± {figure(spread)}")

    table = comparison.table
    names = [*_flags(comparison), "runs", *(name for name in _SHOWN if name in table)]
    return [names, *([cell(row, name) for name in names] for row in table.to_dict("records"))]
