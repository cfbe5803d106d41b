"""Makes the charts of a report, all of one width."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedtrain.reports.drawing import Chart

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDTH, _HEIGHT, _AXIS_HEIGHT = 4.8, 3.2, 0.51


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

    def bars(
        self, title: str, x: str, names: Sequence[object], values: Mapping[str, np.ndarray]
    ) -> None:
        """Adds a chart with a group of bars for each name, and in it a bar for each of `values`."""
        height = max(_HEIGHT, 0.9 + len(names) * (0.1 + 0.07 * len(values)))
        top = 0.35 if len(values) > 1 else 0.13
        box = (0.32, _AXIS_HEIGHT / height, 0.64, 1 - (_AXIS_HEIGHT + top) / height)
        self.charts[title] = Chart((_WIDTH, height), box)
        axes = self.charts[title].axes
        places, thickness = np.arange(len(names)), 0.8 / len(values)
        for number, (label, lengths) in enumerate(values.items()):
            axes.barh(places + (number + 0.5) * thickness - 0.4, lengths, thickness, label=label)
        axes.set_yticks(places, shortened(names, 22), fontsize=8)
        axes.set(xlabel=x, ylim=(len(names) - 0.5, -0.5))
        if len(values) > 1:
            axes.legend(
                loc="lower right",
                bbox_to_anchor=(1, 1),
                ncols=len(values),
                fontsize=7,
                frameon=False,
            )


def shortened(names: Iterable[object], most: int) -> list[str]:
    """Shortens names to `most` characters, by cutting their common start and then their middle."""
    texts = [str(name) for name in names]
    shared = re.match(r"(.*[\W_])?", os.path.commonprefix(texts))
    if shared and len(texts) > 1 and max(map(len, texts)) > most:
        texts = [text[shared.end() :] or text for text in texts]
    half = most // 2
    return [literal(t if len(t) <= most else f"{t[:half]}…{t[1 - half :]}") for t in texts]
