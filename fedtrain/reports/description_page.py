"""Writes the report of `describe`: Table 1, missing values, and where the clients differ."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from fedtrain.reports import drawing, flow, privacy
from fedtrain.reports.canvas import Canvas, literal
from fedtrain.runs import storage
from fedtrain.tasks.metrics import Metrics

_MOST_COLUMNS, _MOST_CHARTS, _MOST_LEVELS, _MOST_CLIENTS, _MOST_CURVES = 200, 40, 20, 12, 10
_FAR_IN_DEVIATIONS, _FAR_IN_SHARE = 0.5, 0.2


@dataclasses.dataclass(frozen=True)
class Description:
    """What `describe` returns.

    Attributes:
      table: the content of description.csv.
      survival: that of survival.csv, if there is an --event_column.
      summary: that of description.json.
    """

    run_dir: Path
    table: pd.DataFrame = dataclasses.field(repr=False)
    survival: pd.DataFrame | None = dataclasses.field(repr=False)
    summary: Metrics = dataclasses.field(repr=False)

    @property
    def table_1(self) -> list[list[str]]:
        """The header and the rows of the paper's Table 1, with a column for each group."""
        of_all = self.table[
            (self.table.client == "") & (self.table.column != self.summary["group_by"])
        ]
        return _side_by_side(of_all, "group", self.summary["rows"])


def _number(value: float) -> str:
    return (
        "-" if np.isnan(value) else f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"
    )


def _count(count: float, among: float) -> str:
    if np.isnan(count):
        return "-"
    return f"{count:,.0f} ({count / among:.0%})" if among > 0 else f"{count:,.0f}"


def _columns(
    table: pd.DataFrame, by: str, sizes: Mapping[str, int | None]
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yields each column's rows, with the shares of its levels and of its missing values.

    `sizes` has the rows of each value of `by`, which is the client or the group.
    """
    table = table.astype({"count": float, "missing": float})
    rows = table[by].map(sizes).astype(float)
    # Some levels may be withheld, and a site's own counts are rounded.
    shown = table.groupby(["column", by])["count"].transform("sum")
    total = np.fmax(shown, rows - table.missing.fillna(0))
    table = table.assign(total=total, share=table["count"] / total, lacking=table.missing / rows)
    for name, own in table.groupby("column", sort=False):
        yield str(name), own


def _sizes(table: pd.DataFrame, by: str) -> pd.Series:
    """Returns the rows of each client or group, as far as its own rounded counts tell them."""
    table = table.astype({"count": float, "missing": float})
    each = table.groupby([by, "column"], sort=False).agg({"count": "sum", "missing": "max"})
    return each.sum(axis=1).groupby(by, sort=False).max()


def _side_by_side(table: pd.DataFrame, by: str, sizes: Mapping[str, int | None]) -> list[list[str]]:
    """Returns a Table 1 with a column for each value of `by`. `sizes` has the rows of each."""
    lines = [
        ["", *(name or "All" for name in sizes)],
        ["Rows", *(_count(n or np.nan, 0) for n in sizes.values())],
    ]
    for name, rows in list(_columns(table, by, sizes))[:_MOST_COLUMNS]:
        for level, own in list(rows.groupby("level", sort=False))[:_MOST_LEVELS]:
            each = list(own.set_index(by).loc[list(sizes)].itertuples())
            if level:
                lines.append([f"{name}: {level}", *(_count(r.count, r.total) for r in each)])
            elif own[["mean", "median"]].notna().any(axis=None):
                means = (f"{_number(r.mean)} ({_number(r.sd)})" for r in each)
                medians = (
                    f"{_number(r.median)} ({_number(r.q1)} to {_number(r.q3)})" for r in each
                )
                lines += [[f"{name}, mean (SD)", *means], [f"{name}, median (quartiles)", *medians]]
            else:
                lines.append([f"{name}, rows with a value", *(_count(r.count, 0) for r in each)])
    return [["-" if cell in ("- (-)", "- (- to -)") else cell for cell in line] for line in lines]


def _missing_values(table: pd.DataFrame, sizes: Mapping[str, int | None]) -> list[list[str]]:
    lines = [["", *(name or "All" for name in sizes)]]
    for name, rows in _columns(table, "client", sizes):
        missing = rows.groupby("client").missing.max()
        if missing[""] != 0:  # A site's count is empty if it is below k, so 0 is not known there.
            lines.append([name, *(_count(missing[client], n or 0) for client, n in sizes.items())])
    return lines[: _MOST_COLUMNS + 1]


def _differences(table: pd.DataFrame, sizes: Mapping[str, int]) -> Iterator[str]:
    """Yields a sentence for each column in which some clients are far from all of them together."""
    for name, rows in _columns(table, "client", sizes):
        if rows.level.nunique() == 2:  # The other level's share is just the rest.
            rows = rows[rows.level == rows.level.iloc[-1]]
        for level, own in rows.groupby("level", sort=False):
            whole, each = own.iloc[0], own[1:].set_index("client")
            checks = [
                (f"The mean of {name}", "mean", _FAR_IN_DEVIATIONS * whole.sd, "{:.3g}"),
                (
                    f"The share of {name}: {level}",
                    "share",
                    _FAR_IN_SHARE if level else np.nan,
                    "{:.0%}",
                ),
            ]
            if level == rows.level.iloc[0]:
                checks.append((f"The share without {name}", "lacking", _FAR_IN_SHARE, "{:.0%}"))
            for what, figure, limit, form in checks:
                far = each[figure][(each[figure] - whole[figure]).abs() > limit][:_MOST_CLIENTS]
                if len(far):
                    found = ", ".join(f"{form.format(v)} at {client}" for client, v in far.items())
                    yield f"{what} is {form.format(whole[figure])} over all, but {found}."


def _distributions(table: pd.DataFrame, clients: Mapping[str, int]) -> Canvas:
    canvas, names, places = Canvas(), [name or "all" for name in clients], np.arange(len(clients))
    for name, rows in list(_columns(table[table.client.isin(list(clients))], "client", clients))[
        :_MOST_CHARTS
    ]:
        if rows.level.iloc[0]:
            shares = rows.pivot(index="client", columns="level", values="share")
            commonest = shares.loc[""].fillna(0).nlargest(_MOST_CURVES).index
            levels = [level for level in rows.level.unique() if level in commonest]
            axes, left = (
                canvas.rows(name, "share of the rows with a value", names, 0.25),
                0 * places,
            )
            for level in levels:
                widths = shares.loc[list(clients), level].fillna(0).to_numpy()
                axes.barh(places, widths, left=left, label=literal(level, 18))
                left = left + widths
            canvas.legend(name, len(levels))
        elif rows[["mean", "median"]].notna().any(axis=None):
            axes, own = (
                canvas.rows(name, "", names, 0.25),
                rows.set_index("client").loc[list(clients)],
            )
            axes.hlines(places, own.q1.to_numpy(), own.q3.to_numpy(), linewidth=10, alpha=0.4)
            axes.plot(own["median"].to_numpy(), places, "|", color="C0", markersize=12)
            axes.plot(own["mean"].to_numpy(), places, ".", color="black")
    return canvas


def _survival(curves: pd.DataFrame, label: str) -> tuple[Canvas, list[list[str]]]:
    """Draws the curves with their 95% intervals, and returns a table of their medians too."""
    canvas, title, lines = (
        Canvas(),
        "Kaplan-Meier curves",
        [["", "Events", "Median time (95% interval)"]],
    )
    axes, each = (
        canvas.new(title, literal(label), "share without the event"),
        curves.groupby("group", sort=False),
    )
    for number, (name, curve) in enumerate(each):
        median, low, high = (curve.time[curve[c] <= 0.5].min() for c in ("survival", "low", "high"))
        found = "not reached" if np.isnan(median) else _number(median)
        lines.append(
            [
                str(name) or "All",
                f"{curve.events.sum():,}",
                f"{found} ({_number(low)} to {_number(high)})",
            ]
        )
        if number < _MOST_CURVES:
            times, colour = np.append(0, curve.time), f"C{number}" if name else "black"
            survival, lows, highs = (np.append(1, curve[c]) for c in ("survival", "low", "high"))
            axes.step(times, survival, where="post", color=colour, label=literal(name or "all", 18))
            axes.fill_between(times, lows, highs, step="post", color=colour, alpha=0.1, linewidth=0)
    axes.set_ylim(0, 1.03)
    canvas.legend(title, min(len(each), _MOST_CURVES))
    return canvas, lines


def write(path: Path, description: Description) -> None:
    from fedtrain.reports import pages

    summary, survival, table = description.summary, description.survival, description.table
    table = table[table.group == ""]
    sizes = _sizes(table, "client")
    sizes[""] = summary["rows"][""] or sizes[""]
    shown = {name: int(size) for name, size in sizes[: _MOST_CLIENTS + 1].items()}
    has_curves = survival is not None and len(survival)
    curves, medians = _survival(survival, summary["label"]) if has_curves else (Canvas(), [])
    charts = _distributions(table, shown).charts
    pictures = drawing.as_pngs([*curves.charts.values(), *charts.values()])
    page = pages.render(
        "description.html",
        title=f"Description: {path.parent.absolute().name}",
        min_count=summary["min_count"],
        privacy=summary["privacy"],
        spending=summary["privacy"] and privacy.by_client(summary["privacy"], _MOST_COLUMNS),
        group_by=summary["group_by"],
        identifiers=summary["identifiers"],
        table_1=description.table_1,
        curves=dict(zip(curves.charts, pictures)),
        medians=medians,
        flow=summary["flow"] and flow.lines(summary["flow"], {"Described": summary["rows"][""]}),
        missing=_missing_values(table, shown),
        differences=[*summary["warnings"], *_differences(table, sizes.to_dict())][:_MOST_COLUMNS],
        by_client=_side_by_side(table, "client", shown) if len(shown) > 1 else None,
        is_cut=len(sizes) > len(shown)
        or table.column.nunique() > _MOST_CHARTS
        or table.groupby("column")["level"].nunique().max() > _MOST_CURVES,
        charts=dict(zip(charts, pictures[len(curves.charts) :], strict=True)),
    )
    storage.write_text(path, page)
