"""Compares finished runs in a table. Those that differ only in seed or fold make one row."""

from __future__ import annotations

import dataclasses
import functools
import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from fedtrain.config.options import names
from fedtrain.errors import UserError, listing, suggestion
from fedtrain.reports import comparison_tables, drawing, markup, notices
from fedtrain.reports.names import heading, in_words
from fedtrain.reports.run_scores import AXES, Target, costs, scores_of
from fedtrain.reports.run_settings import NAMES, settings_of
from fedtrain.runs import spreadsheet, storage
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.recorder import read_history
from fedtrain.runs.result import Result
from fedtrain.tasks.metrics import Selection

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

_IN_A_FOLDER = (".csv", ".png", ".html")
_KINDS = (*_IN_A_FOLDER, ".pdf", ".svg", ".tex", ".md")
_RANKING = ("dice", "micro_f1", "accuracy", "c_index", "deviance", "rmse", "loss")


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a comparison is shown. The fields are the arguments of `compare`."""

    pivot: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    plot: tuple[str, ...] = ()
    x_axis: str = AXES[0]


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
    layout: Layout = Layout()

    @property
    def pivot(self) -> pd.DataFrame | None:
        """The table by `compare`'s `pivot`: a row for each method, and columns for each value."""
        return self._pivoted(as_text=False) if self.layout.pivot else None

    def as_text(self) -> list[list[str]]:
        """Returns the header and the rows, with the figures as mean ± standard deviation."""
        if not self.layout.pivot:
            return comparison_tables.as_rows(self.table, self._figures)
        wide = self._pivoted(as_text=True).fillna("-")
        has_several = len(self._figures) > 1
        header = [f"{value}: {in_words(name)}" if has_several else value for value, name in wide]
        corner = "" if has_several else heading(self._figures[0])
        return [[corner, *header], *wide.reset_index().to_numpy().tolist()]

    def _pivoted(self, as_text: bool) -> pd.DataFrame:
        return comparison_tables.pivoted(self.table, self.layout.pivot, self._figures, as_text)

    @property
    def _figures(self) -> list[str]:
        first, layout = Selection.of(self.select_by).metric if self.select_by else "", self.layout
        return comparison_tables.chosen_figures(
            self.table, layout.columns, first, bool(layout.pivot)
        )

    @property
    def _labels(self) -> list[str]:
        return comparison_tables.labels(comparison_tables.shown_flags(self.table))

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
                    spreadsheet.write_csv(file, self._flat_table())
                else:
                    content = self._content(file.suffix.lower()[1:])
                    with storage.replacing(file) as stream:
                        stream.write(content)
        return files

    def _flat_table(self) -> pd.DataFrame:
        if (wide := self.pivot) is None:
            return self.table
        return wide.set_axis([": ".join(pair) for pair in wide], axis=1).reset_index()

    def _content(self, kind: str) -> bytes:
        rows = self.as_text()
        if not self.layout.pivot:
            rows[0] = [name if name in NAMES else heading(name) for name in rows[0]]
        if kind in markup.TABLES:
            return markup.TABLES[kind](rows).encode(errors="backslashreplace")
        if kind != "html":
            return drawing.as_bytes(self._chart, kind)
        from fedtrain.reports import pages

        png = drawing.as_bytes(self._chart, "png")
        page = pages.render(
            "comparison.html", title="Comparison", rows=rows, chart=png,
            groups=zip(self._labels, self.runs), failures=self.failures,
            is_pivot=bool(self.layout.pivot),
        )  # fmt: skip
        return page.encode(errors="backslashreplace")

    @functools.cached_property
    def _chart(self) -> Figure:
        from fedtrain.reports import overlays

        return overlays.of_groups(self._labels, self.runs, self.layout.plot, self.layout.x_axis)


def compare(
    run_dirs: Iterable[str | os.PathLike[str]] | str | os.PathLike[str],
    select_by: str | None = None,
    *,
    pivot: str | Iterable[str] = (),
    columns: str | Iterable[str] = (),
    target: str | None = None,
    plot: str | Iterable[str] = (),
    x_axis: str = AXES[0],
) -> Comparison:
    """Compares finished runs, and ranks them by their validation metrics.

    Args:
      run_dirs: run directories, or folders that hold them.
      select_by: the metric to rank by. The default is the --select_by that all the runs share.
      pivot: the flags whose values go across the table, with the methods down its side.
      columns: the figures to show, such as `test_accuracy`, `worst_tenth` and `bytes`.
      target: METRIC:VALUE. It adds what the runs needed until a validation first reached that.
      plot: the curves to draw, such as `validation_accuracy` and `train_loss`.
      x_axis: what they are drawn against: rounds, bytes or clock.
    """
    layout, goal = (
        Layout(names(pivot), names(columns), names(plot), x_axis),
        Target.of(target) if target else None,
    )
    paths = [run_dirs] if isinstance(run_dirs, str | os.PathLike) else run_dirs
    runs = {run.path.resolve(): run for path in paths for run in _finished_runs(path)}
    if not runs:
        raise UserError("There is no finished run to compare; name run directories.")
    results = [Result(r.path, r.read_summary(), read_history(r.metrics)) for r in runs.values()]
    for run, result in zip(runs.values(), results, strict=True):
        if result.summary["privacy"] and not run.has_secret_noise:
            log.warning("%s: %s", run.path, notices.UNPROTECTED)
    groups: dict[str, list[Result]] = {}
    for result, own in zip(results, settings_of(results), strict=True):
        groups.setdefault(json.dumps(own), []).append(result)

    settings = [json.loads(key) for key in groups]
    differing = [n for n in NAMES if len({each[n] for each in settings if n in each}) > 1]
    if "algorithm" in differing and any(each.get("algorithm_args") for each in settings):
        differing = [name for name in NAMES if name in (*differing, "algorithm_args")]
    flags = pd.DataFrame(
        [[each.get(name) for name in differing] for each in settings], columns=differing
    )
    scores = pd.DataFrame([scores_of(each, goal) for each in groups.values()])
    scores = scores.dropna(axis=1, how="all")
    if goal and f"validation_{goal.selection.metric}" not in scores:
        raise UserError(f"--target names {goal.selection.metric!r}, which no run's validation has.")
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
    ranked = [list(groups.values())[index] for index in order]
    comparison = Comparison(table, ranked, {}, select_by, layout)
    _check_curves(results, layout)
    comparison.as_text()  # This refuses a --pivot or --columns that the runs do not have.
    return comparison


def _check_curves(results: list[Result], layout: Layout) -> None:
    if layout.x_axis not in AXES:
        raise UserError(f"--x_axis must be one of {', '.join(AXES)}, not {layout.x_axis!r}.")
    for result in results if layout.x_axis != AXES[0] else ():
        if costs(result)[layout.x_axis].isna().any():
            needed = " with --speed_spread or --buffer_size" * (layout.x_axis == "clock")
            raise UserError(
                f"--x_axis={layout.x_axis} needs federated runs{needed}, and the records of "
                f"{result.run_dir} have no {layout.x_axis}."
            )
    known = {
        f"{group}_{name}"
        for record in (record for result in results if layout.plot for record in result.history)
        for group in ("train", "validation", "global", "privacy")
        for name, value in record.get(group, {}).items()
        if isinstance(value, int | float)
    }
    for name in (name for name in layout.plot if name not in known):
        raise UserError(
            f"--plot names {name!r}, which no record has; they have {listing(sorted(known), 40)}."
            + suggestion(name, known)
        )


def _finished_runs(path: str | os.PathLike[str]) -> list[RunDirectory]:
    run = RunDirectory(Path(path))
    manifests = [run.manifest] if run.manifest.is_file() else sorted(run.path.glob("*/run.json"))
    if not manifests:
        raise UserError(f"{run.path} is no run directory and holds none; check the path.")
    runs = [RunDirectory(manifest.parent) for manifest in manifests]
    for unfinished in (run for run in runs if not run.summary.exists()):
        log.warning("%s has not finished, and is left out.", unfinished.path)
    return [run for run in runs if run.summary.exists()]
