"""Brings an export's fedtrain.json up to today's format."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import cast

Json = dict[str, object]

# These are the `Schema.conventions` of the models whose cells are read as that format did.
FORMAT_1, FORMAT_2 = "format 1", "format 2"


def description(stored: Json, folder: Path) -> Json:
    """Returns the content of the fedtrain.json of the export in `folder`."""
    for step in (_from_format_1, _from_format_2)[cast(int, stored["format_version"]) - 1 :]:
        stored = step(stored, folder)
    return stored


def _from_format_1(stored: Json, folder: Path) -> Json:
    """Adds the columns' formats, and the notes that format 1 kept only in the run directory."""
    schema = cast(Json, stored["schema"])
    columns = [
        {**column, "format": {"kind": str(column["kind"]).replace("hashed", "category")}}
        for column in cast(list[Json], schema["columns"])
    ]
    current = {**stored, "schema": {**schema, "columns": columns, "is_of_format_1": True}}
    if settings := _of_run(folder, "run.json").get("settings"):
        current["private"] = "noise_multiplier" in settings or "target_epsilon" in settings
        current["feature_columns"] = "feature_columns" in settings
    if options := _of_run(folder, "summary.json").get("options"):
        of_model = ("model", "hidden_units", "dropout", "model_fn", "feature_columns")
        current["model"] = {name: options[name] for name in of_model if name in options}
    return current | {"probe": {"keras": "Keras 2", "outputs": None}}


def _of_run(export: Path, name: str) -> dict[str, Json]:
    """Returns a file of the run directory around an export, or nothing if it cannot be read."""
    with contextlib.suppress(OSError, ValueError):
        return json.loads(export.with_name(name).read_bytes()) if export.name == "export" else {}
    return {}


def _from_format_2(stored: Json, folder: Path) -> Json:
    schema = dict(cast(Json, stored["schema"]))
    schema["conventions"] = FORMAT_1 if schema.pop("is_of_format_1") else FORMAT_2
    return {**stored, "schema": schema}
