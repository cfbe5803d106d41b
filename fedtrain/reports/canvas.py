"""Makes the charts of a report, all of one width."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedtrain.reports.drawing import Chart

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDTH, _HEIGHT, _AXIS_HEIGHT = 4.8, 3.2, 0.51
_LEAST_HEIGHT, _LEGEND_ROW_HEIGHT, _LEGEND_COLUMNS = 1.6, 0.17, 3


def literal(text: object, most: int = 60) -> str:
    """Escapes a label: Matplotlib reads $ as mathematics, and hides one that starts with _."""
    return " " + str(text)[:most].replace("$", r"\$")


class Canvas:
    """Collects a report's charts. Margins are fixed, as a layout takes longer than drawing."""

    def __init__(self) -> None:
        self.charts: dict[str, Chart] = {}

    def new(self, title: str, x: str, y: str, has_dates: bool = False) -> Axes:
        self.charts[title] = Chart((_WIDTH, _HEIGHT), (0.15, 0.16, 0.81, 0.8), has_dates)
        axes = self.charts[title].axes
        axes.set(xlabel=x, ylabel=y)
        return axes

    def legend(self, title: str, entries: int) -> None:
        """Puts a chart's legend above it, where it covers nothing, and makes room for that."""
        chart, columns = self.charts[title], min(entries, _LEGEND_COLUMNS)
        (width, height), (left, bottom, across, up) = chart.size, chart.box
        taller = height + _LEGEND_ROW_HEIGHT * math.ceil(entries / columns)
        chart.size = (width, taller)
        chart.box = (left, bottom * height / taller, across, up * height / taller)
        chart.axes.legend(
            loc="lower right", bbox_to_anchor=(1, 1), ncols=columns, fontsize=7, frameon=False
        )

    def rows(self, title: str, x: str, names: Sequence[object], row_height: float) -> Axes:
        """Adds a chart that has a row for each name, from the top down."""
        height = max(_LEAST_HEIGHT, 0.9 + len(names) * row_height)
        box = (0.32, _AXIS_HEIGHT / height, 0.64, 1 - (_AXIS_HEIGHT + 0.13) / height)
        self.charts[title] = Chart((_WIDTH, height), box)
        axes = self.charts[title].axes
        axes.set_yticks(np.arange(len(names)), shortened(names, 22), fontsize=8)
        axes.set(xlabel=x, ylim=(len(names) - 0.5, -0.5))
        return axes

    def bars(
        self, title: str, x: str, names: Sequence[object], values: Mapping[str, np.ndarray]
    ) -> None:
        """Adds a chart with a group of bars for each name, and in it a bar for each of `values`."""
        axes = self.rows(title, x, names, 0.14 + 0.07 * len(values))
        places, thickness = np.arange(len(names)), 0.8 / len(values)
        for number, (label, lengths) in enumerate(values.items()):
            axes.barh(places + (number + 0.5) * thickness - 0.4, lengths, thickness, label=label)
        if len(values) > 1:
            self.legend(title, len(values))


def shortened(names: Iterable[object], most: int) -> list[str]:
    """Shortens names to `most` characters, by cutting their common start and then their middle."""
    texts = [str(name) for name in names]
    shared = re.match(r"(.*[\W_])?", os.path.commonprefix(texts))
    if shared and len(texts) > 1 and max(map(len, texts)) > most:
        texts = [text[shared.end() :] or text for text in texts]
    half = most // 2
    return [literal(t if len(t) <= most else f"{t[:half]}…{t[1 - half :]}") for t in texts]
