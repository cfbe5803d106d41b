"""Says in a few words what each of several runs was, and so which of them repeat one another."""

from __future__ import annotations

import collections
import json
from collections.abc import Sequence
from pathlib import PurePath
from typing import cast

from fedtrain.config import DEFAULTS, OPTIONS, applies
from fedtrain.config.options import flag_text
from fedtrain.migrations import manifests
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.identity import CODE_OPTIONS, is_code
from fedtrain.runs.result import Result
from fedtrain.tasks.metrics import Metrics

Settings = dict[str, str]

SETTING = "setting"  # This stands beside the options, for the name that a sweep gave to a run.
NAMES = (SETTING, *OPTIONS)
# Runs that differ only in these make one row.
_REPEATS = ("seed", "data_seed", "noise_seed", "fold", "accept_differences")


def settings_of(results: Sequence[Result]) -> list[Settings]:
    """Returns each run's effective options as text. Other code or rows get another text."""
    names, found, fingerprints = _Names(), [], []
    for result in results:
        manifest = RunDirectory(result.run_dir).stored_identity()
        found.append(_settings(result, manifest, names))
        fingerprints.append(manifest["data"])
    _tell_changed_files_apart(found, fingerprints)
    return [{name: names.resolved(name, text) for name, text in each.items()} for each in found]


class _Names:
    """Gives code and objects a name for each digest. A name that two of them have gets a number."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, str]] = collections.defaultdict(dict)

    def add(self, option: str, digest: str, name: str) -> str:
        """Returns what stands for the name until all are known."""
        self._names[option].setdefault(digest, name)
        return digest

    def count(self, option: str) -> int:
        return len(self._names[option])

    def resolved(self, option: str, text: str) -> str:
        names = self._names[option]
        if text not in names:
            return text
        namesakes = [digest for digest, name in names.items() if name == names[text]]
        return names[text] + f", version {namesakes.index(text) + 1}" * (len(namesakes) > 1)


def _settings(result: Result, manifest: Metrics, names: _Names) -> Settings:
    summary, run = result.summary, RunDirectory(result.run_dir)
    options = manifests.settings(summary["options"], manifest["format_version"])
    values = {name: options.get(name, DEFAULTS[name]) for name in OPTIONS if name not in _REPEATS}
    values["algorithm"] = options.get("algorithm", "fedavg")
    for name, value in options.items():
        if name in OPTIONS and (value is None or is_code(name, value)):
            digest = manifest["settings"].get(name, manifest["data"])
            if name == "algorithm":
                digest += str(options.get("algorithm_args") or "")
            values[name] = names.add(
                name, digest, _name(name, value, names.count(name) + 1, summary)
            )
    texts = {
        name: "" if value is None else flag_text(value)
        for name, value in values.items()
        if applies(name, options)
    }
    return texts | {SETTING: run.setting.read_text("utf-8") if run.setting.exists() else ""}


def _name(option: str, value: object, number: int, summary: Metrics) -> str:
    if option == "algorithm" and summary.get("algorithm"):
        return cast(str, summary["algorithm"])
    if isinstance(value, str):
        return PurePath(value).name
    if option in CODE_OPTIONS:
        return f"Python object {number}"
    data = summary["data"]
    rows = data["rows"].get(option.removesuffix("_data"), sum(data["rows"].values()))
    if not data["columns"]:
        return f"arrays {number} ({rows:,} examples)"
    return f"DataFrame {number} ({rows:,} rows, {len(data['columns'])} features)"


def _tell_changed_files_apart(found: list[Settings], fingerprints: list[str]) -> None:
    """Numbers the data of runs that agree in every option, but whose files had other content."""
    seen: dict[str, list[str]] = collections.defaultdict(list)
    for settings, fingerprint in zip(found, fingerprints, strict=True):
        if not PurePath(settings["data"]).is_absolute():
            continue
        versions = seen[json.dumps(settings)]
        versions += [fingerprint] * (fingerprint not in versions)
        if number := versions.index(fingerprint):
            settings["data"] += f", version {number + 1}"
