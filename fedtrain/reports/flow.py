"""Puts the flow of participants into the lines of a table."""

from __future__ import annotations

from collections.abc import Mapping

from fedtrain.data.flow import Reason
from fedtrain.tasks.metrics import Metrics

_REASONS: dict[Reason, str] = {
    "no_time": "no time",
    "no_label": "no label",
    "rare_label": "a label that no site may name",
    "zero_weight": "a weight of 0",
    "missing_feature": "a missing feature",
    "rare_level": "a level that no site may name",
    "no_group": "being in no group",
}
_PARTS = {"train": "For training", "validation": "For validation", "test": "For the test"}


def lines(flow: Metrics, parts: Mapping[str, int | None]) -> list[tuple[str, str]]:
    """Takes what `participants.count` gave, and the rows that were then used for each purpose."""
    about = "about " * (flow["rounded_to"] > 1)
    found = [("Read", f"{about}{flow['read']:,}")]
    if flow["after_query"] is not None:
        found.append(("Left by the query", f"{about}{flow['after_query']:,}"))
    for reason, words in _REASONS.items():
        if reason in flow["left_out"]:
            count = flow["left_out"][reason]
            found.append((f"Left out for {words}", "few" if count is None else f"{count:,}"))
    return found + [(_PARTS.get(name, name), f"{n:,}") for name, n in parts.items() if n]
