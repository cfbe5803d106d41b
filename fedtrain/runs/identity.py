"""Decides whether two commands are the same run, and writes the flagfile that repeats one."""

from __future__ import annotations

import glob
import json
import os
from typing import Any

from fedtrain.config import DEFAULTS, OPTIONS, Config
from fedtrain.config.options import flag_text, flagfile_line
from fedtrain.data import builtin
from fedtrain.system import fingerprints, references

_DATA = ("data", "test_data", "validation_data")
_FOLDERS = ("warm_start", "text_encoder")
CODE_OPTIONS = (
    "model", "model_fn", "feature_columns", "step_fn", "tff_aggregator", "algorithm", "aggregator",
    "loss", "metrics",
)  # fmt: skip


def is_code(name: str, value: object) -> bool:
    return name in CODE_OPTIONS and not (isinstance(value, str) and ":" not in value)


def identity(config: Config, data_fingerprint: str) -> dict[str, Any]:
    """Returns what a resumed run must share. Data and code count by content, so they may move."""
    fixed: dict[str, Any] = {}
    for name, value in config.applicable().items():
        if is_code(name, value):
            fixed[name] = "sha256:" + fingerprints.fingerprint(value, f"--{name}")
        elif name not in (*_DATA, *_FOLDERS) and not OPTIONS[name].may_change:
            fixed[name] = value
    return json.loads(json.dumps({"settings": fixed, "data": data_fingerprint}))


def differences(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Describes each difference between two identities.

    A change may also bring other options into effect, or out of it. Where those have their defaults
    they are listed only if nothing else is.
    """
    changes: list[str] = []
    consequences: list[str] = []
    for name in OPTIONS:
        values = [side["settings"].get(name) for side in (stored, current)]
        was, now = (None if value == [] else value for value in values)
        if was == now:
            continue
        if any(str(value).startswith("sha256:") for value in (was, now)):
            change = f"the content of --{name} has changed"
        else:
            before, after = ("unset" if v is None else flag_text(v) for v in (was, now))
            change = f"--{name} was {before} and is now {after}"
        is_default = all(value in (None, DEFAULTS[name]) for value in (was, now))
        (consequences if is_default else changes).append(change)
    if stored["data"] != current["data"] and not changes:
        changes.append(
            "the data (--data, --test_data, --validation_data, --text_encoder or --warm_start) "
            "has changed"
        )
    return changes or consequences


def portable_options(config: Config) -> dict[str, Any]:
    """Returns the options as plain values that work from any folder. An object becomes None."""
    options = {}
    for name, value in config.applicable().items():
        if is_code(name, value):
            value = references.name_of(value)
        elif name in _DATA and not isinstance(value, str):
            value = None
        elif name in _DATA and value not in builtin.NAMES:
            value = _absolute(value)
        elif name in _FOLDERS and os.path.isdir(os.path.expanduser(value)):
            value = os.path.abspath(os.path.expanduser(value))
        options[name] = value
    options.pop("run_dir", None)
    return options


def _absolute(pattern: str) -> str:
    pattern = os.path.expanduser(pattern)
    folder = os.getcwd() if os.path.exists(pattern) else glob.escape(os.getcwd())
    return os.path.normpath(os.path.join(folder, pattern))


def flagfile(options: dict[str, object]) -> str:
    lines = [
        f"# --{name} was a Python object" if value is None else flagfile_line(name, value)
        for name, value in options.items()
        if value != ()
    ]
    return "\n".join(lines) + "\n"
