"""Brings a run's run.json, its flags.txt and its summary up to today's format.

A run states every setting that it has. When an option is added, the step for the format before it
fills in the value under which the older runs were trained.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import cast

from fedtrain.migrations.exports import FORMAT_2, Json

_ALGORITHM_SWITCHES = ("scaffold", "fednova")


def manifest(stored: Json) -> Json:
    """Returns the content of run.json. Its `format_version` stays that of the file."""
    version = cast(int, stored["format_version"])
    current = {**stored, "settings": settings(cast(Json, stored["settings"]), version)}
    if version <= 1:
        current["probe"] = {"keras": "Keras 2", "outputs": None}
    if version <= 2:  # A simulation drew its noise from --seed, which is no secret.
        current["noise_is_from_seed"] = "agreement" not in stored
    if version <= 2 and isinstance(agreement := stored.get("agreement"), dict):
        encoding = {**agreement.get("encoding", {}), "conventions": FORMAT_2}
        current["agreement"] = {**agreement, "encoding": encoding}
    return current


def settings(stored: Mapping[str, object], version: int) -> Json:
    """Returns the settings of run.json, or the options of summary.json, with none missing."""
    current = dict(stored)
    for step in (_from_format_1, _from_format_2)[version - 1 :]:
        current = step(current)
    return current


def _from_format_1(stored: Json) -> Json:
    """Adds the one option of format 2 that is not unset by default."""
    return {"calendar": False, **stored}


def _from_format_2(stored: Json) -> Json:
    """Names the algorithm and the privacy unit, and turns an unset clip_norm into the guard."""
    current = {name: value for name, value in stored.items() if name not in _ALGORITHM_SWITCHES}
    for name in filter(stored.get, _ALGORITHM_SWITCHES):
        current["algorithm"] = name
    if stored.get("noise_multiplier") or stored.get("target_epsilon"):
        current["privacy_unit"] = "client"
    return {"stability_guard": "clip_norm" not in stored, "clip_norm": 0.0, **current}


def flagfile_line(line: str) -> list[str]:
    """Returns what a line of a stored flags.txt says in today's flags, which may be nothing."""
    if switch := re.fullmatch(f"--({'|'.join(_ALGORITHM_SWITCHES)})=(true|false)", line):
        return [f"--algorithm={switch[1]}"] * (switch[2] == "true")
    return [line]


def summary(stored: Json) -> Json:
    """Returns the content of summary.json. Earlier ones called personal models "global"."""
    if "personal_models" in stored or not stored.get("local_layers"):
        return stored
    current = {**stored, "personal_models": True}
    if isinstance(spreads := stored["per_client"], dict):
        names = {"global": "personal", "exported": "shared"}
        current["per_client"] = {names.get(name, name): each for name, each in spreads.items()}
        if isinstance(baselines := stored.get("baselines"), dict):
            metric = spreads["metric"]
            columns = {metric: f"personal_{metric}", f"exported_{metric}": f"shared_{metric}"}
            rows = [{columns.get(n, n): v for n, v in row.items()} for row in baselines["clients"]]
            current["baselines"] = {**baselines, "clients": rows}
    return current
