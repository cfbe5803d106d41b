"""Puts the `privacy` of a summary into a table, for the terminal and the reports."""

from __future__ import annotations

from fedtrain.privacy.accounting import PURPOSES
from fedtrain.tasks.metrics import Metrics


def by_client(privacy: Metrics, most: int) -> list[list[object]]:
    """Returns a header, and a row for each of the first clients of a run with privacy per row."""
    own = ("epsilon", "noise_multiplier", "sampling_rate", "steps")
    rows = [
        [name, *(figures[key] for key in own), *(figures["spent"][key] for key in PURPOSES)]
        for name, figures in list(privacy["clients"].items())[:most]
    ]
    header = ["client", *own, *(f"{purpose} alone" for purpose in PURPOSES)]
    is_used = [not place or any(row[place] for row in rows) for place in range(len(header))]
    return [[cell for cell, used in zip(row, is_used) if used] for row in (header, *rows)]
