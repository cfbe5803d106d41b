"""Compares finished runs in a table. Those that differ only in seed or fold make one row."""

from __future__ import annotations

import dataclasses
import functools
import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fedtrain.config import DEFAULTS, OPTIONS, applies
from fedtrain.config.options import flag_text
from fedtrain.errors import UserError
from fedtrain.migrations import manifests
from fedtrain.reports import drawing, markup, notices
from fedtrain.reports.names import heading
from fedtrain.runs import spreadsheet, storage
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.identity import CODE_OPTIONS
from fedtrain.runs.recorder import read_history
from fedtrain.runs.result import Result
from fedtrain.tasks.metrics import BUILT_IN, Selection, figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

_IN_A_FOLDER = (".csv", ".png", ".html")
_KINDS = (*_IN_A_FOLDER, ".pdf", ".svg", ".tex", ".md")
# Runs that differ only in these make one row.
_REPEATS = ("seed", "data_seed", "noise_seed", "fold", "accept_differences")
_METRICS = (
    "accuracy", "rmse", "loss", "f1", "auc", "mae", "r2", "micro_f1", "perplexity", "precision",
    "recall", "pr_auc", "brier", "ece", "last_value_rmse", "c_index", "deviance", "specificity",
    "npv", "calibration_slope", "calibration_intercept",
)  # fmt: skip
_SHOWN = (
    "validation_micro_f1", "validation_accuracy", "validation_rmse", "test_micro_f1",
    "validation_c_index", "validation_deviance", "test_c_index", "test_deviance",
    "test_accuracy", "test_rmse", "test_last_value_rmse", "test_perplexity", "test_loss",
    "on_training_rows", "epsilon",
    "train_seconds",
)  # fmt: skip
_RANKING = ("micro_f1", "accuracy", "c_index", "deviance", "rmse", "loss")


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` and `sweep` return. The best row by validation comes first.

    Attributes:
      table: the flags that differ, `runs`, and each metric's mean beside its `_std` over the seeds.
      runs: for each row, its results.
      failures: the message of each run of a sweep that failed, by its folder.
      select_by: the validation metric by which the rows are ranked, if one was named.
    """

    table: pd.DataFrame
    runs: list[list[Result]] = dataclasses.field(repr=False)
    failures: dict[Path, str] = dataclasses.field(default_factory=dict)
    select_by: str | None = None

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Writes a file of the kind that its ending says, and returns the files.

        The table goes into .csv, .tex or .md, the curves into .png, .pdf or .svg, and both into
        .html. A folder gets a .csv, a .png and a .html file.
        """
        path = Path(path).expanduser()
        is_file = path.suffix.lower() in _KINDS and not path.is_dir()
        files = [path] if is_file else [path / f"comparison{kind}" for kind in _IN_A_FOLDER]
        for file in files:
            with spreadsheet.writing(file):
                if file.suffix.lower() == ".csv":
                    spreadsheet.write_csv(file, self.table)
                else:
                    content = self._content(file.suffix.lower()[1:])
                    with storage.replacing(file) as stream:
                        stream.write(content)
        return files

    def _content(self, kind: str) -> bytes:
        header, *rows = as_text(self)
        rows = [[name if name in OPTIONS else heading(name) for name in header], *rows]
        if kind in markup.TABLES:
            return markup.TABLES[kind](rows).encode(errors="backslashreplace")
        if kind != "html":
            return drawing.as_bytes(self._chart, kind)
        from fedtrain.reports import pages

        png = drawing.as_bytes(self._chart, "png")
        page = pages.render(
            "comparison.html", title="Comparison", rows=rows, chart=png,
            groups=zip(labels(self), self.runs), failures=self.failures,
        )  # fmt: skip
        return page.encode(errors="backslashreplace")

    @functools.cached_property
    def _chart(self) -> Figure:
        from fedtrain.reports import overlays

        return overlays.of_groups(labels(self), self.runs)


def compare(
    run_dirs: Iterable[str | os.PathLike[str]] | str | os.PathLike[str],
    select_by: str | None = None,
) -> Comparison:
    """Compares finished runs, and ranks them by their validation metrics.

    Args:
      run_dirs: run directories, or folders that hold them.
      select_by: the metric to rank by. The default is the --select_by that all the runs share.
    """
    paths = [run_dirs] if isinstance(run_dirs, str | os.PathLike) else run_dirs
    runs = {run.path.resolve(): run for path in paths for run in _finished_runs(path)}
    if not runs:
        raise UserError("There is no finished run to compare; name run directories.")
    groups: dict[str, list[Result]] = {}
    objects: dict[tuple[str, str], str] = {}
    for run in runs.values():
        result = Result(run.path, run.read_summary(), read_history(run.metrics))
        if result.summary["privacy"] and not run.has_secret_noise:
            log.warning("%s: %s", run.path, notices.UNPROTECTED)
        groups.setdefault(json.dumps(_settings(run, result, objects)), []).append(result)

    settings = [json.loads(key) for key in groups]
    differing = [n for n in OPTIONS if len({each[n] for each in settings if n in each}) > 1]
    flags = pd.DataFrame(
        [[each.get(name) for name in differing] for each in settings], columns=differing
    )
    scores = pd.DataFrame(map(_scores, groups.values())).dropna(axis=1, how="all")
    if select_by and f"validation_{Selection.of(select_by).metric}" not in scores:
        raise UserError(f"--select_by names {select_by!r}, which no run's validation has.")
    if select_by is None and "select_by" not in differing:
        select_by = settings[0]["select_by"] or None
    selections = map(Selection.of, filter(None, (select_by, *_RANKING)))
    ranking: dict[str, bool] = {}
    for metric, higher_is_better in selections:
        if f"validation_{metric}" in scores:
            ranking.setdefault(f"validation_{metric}", not higher_is_better)
    order = scores.sort_values(list(ranking), ascending=list(ranking.values()), kind="stable").index
    table = pd.concat([flags, scores], axis=1).loc[order].reset_index(drop=True)
    return Comparison(table, [list(groups.values())[index] for index in order], {}, select_by)


def _finished_runs(path: str | os.PathLike[str]) -> list[RunDirectory]:
    run = RunDirectory(Path(path))
    manifests = [run.manifest] if run.manifest.is_file() else sorted(run.path.glob("*/run.json"))
    if not manifests:
        raise UserError(f"{run.path} is no run directory and holds none; check the path.")
    runs = [RunDirectory(manifest.parent) for manifest in manifests]
    for unfinished in (run for run in runs if not run.summary.exists()):
        log.warning("%s has not finished, and is left out.", unfinished.path)
    return [run for run in runs if run.summary.exists()]


def _settings(
    run: RunDirectory, result: Result, objects: dict[tuple[str, str], str]
) -> dict[str, str]:
    """Returns a run's effective options as text.

    Python objects are told apart by their digests. `objects` has the names given to them so far.
    """
    manifest = run.stored_identity()
    options = manifests.settings(result.summary["options"], manifest["format_version"])
    for name in (name for name, value in options.items() if value is None):
        digest = manifest["settings"].get(name, manifest["data"])
        if (name, digest) not in objects:
            number = 1 + sum(other == name for other, _ in objects)
            objects[name, digest] = _object_name(name, number, result.summary["data"])
        options = {**options, name: objects[name, digest]}
    values = {name: options.get(name, DEFAULTS[name]) for name in OPTIONS if name not in _REPEATS}
    return {
        name: "" if value is None else flag_text(value)
        for name, value in values.items()
        if applies(name, options)
    }


def _object_name(option: str, number: int, data: dict[str, Any]) -> str:
    if option in CODE_OPTIONS:
        return f"Python object {number}"
    rows = data["rows"].get(option.removesuffix("_data"), sum(data["rows"].values()))
    if not data["columns"]:
        return f"arrays {number} ({rows:,} examples)"
    return f"DataFrame {number} ({rows:,} rows, {len(data['columns'])} features)"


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
    parts = {part for r in results for part in r.summary["data"].get("on_training_rows", ())}
    return scores | {"on_training_rows": " and ".join(sorted(parts)) or None}


def _flags(comparison: Comparison) -> pd.DataFrame:
    return comparison.table[[name for name in comparison.table if name in OPTIONS]]


def labels(comparison: Comparison) -> list[str]:
    """Returns a label for each row, made of the flags that differ."""
    return [
        " ".join(f"{name}={value}" for name, value in row.items() if value) or "default"
        for _, row in _flags(comparison).iterrows()
    ]


def as_text(comparison: Comparison) -> list[list[str]]:
    """Returns the header and the rows, with the main metrics as mean ± standard deviation."""

    def cell(row: dict[str, Any], name: str) -> str:
        value, spread = row[name], row.get(f"{name}_std")
        if pd.isna(value) or value == "":
            return "-"
        return figure(value) + ("" if pd.isna(spread) else f" ± {figure(spread)}")

    table = comparison.table
    metric = Selection.of(comparison.select_by).metric if comparison.select_by else ""
    shown = dict.fromkeys((f"validation_{metric}", f"test_{metric}", *_SHOWN))
    names = [*_flags(comparison), "runs", *(name for name in shown if name in table)]
    return [names, *([cell(row, name) for name in names] for row in table.to_dict("records"))]
