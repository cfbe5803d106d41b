"""LEAF's JSON: {"users": [...], "user_data": {USER: {"x": [...], "y": [...]}}}."""

from __future__ import annotations

import json
from pathlib import Path

from fedtrain.data.examples import Examples, Table, repeated
from fedtrain.data.readers import arrays, files, typed_tables
from fedtrain.data.reading import Reading
from fedtrain.errors import UserError


def read_leaf(path: Path, settings: Reading) -> Examples | Table:
    with files.open_text(path, settings.encoding) as text:
        content = json.loads("".join(files.pieces(text, path)))
    if isinstance(content, list):  # An array of objects is a table.
        return typed_tables.from_records(content, path, lambda row: f"{path}, object {row + 1}")
    try:
        users = content["user_data"]
        sizes = [len(user["x"]) for user in users.values()]
        x = [example for user in users.values() for example in user["x"]]
        y = [label for user in users.values() for label in user["y"]]
        uneven = [name for name, user in users.items() if len(user["x"]) != len(user["y"])]
    except (KeyError, TypeError, AttributeError):
        raise UserError(
            f"{path} is not in LEAF's format (user_data, with x and y for each user). "
            "A table with one JSON object per line needs the ending .jsonl."
        ) from None
    if uneven:
        raise UserError(f"User {uneven[0]!r} in {path} has unequal numbers of x and y.")
    clients = repeated(list(users), sizes)
    return arrays.from_arrays({"x": x, "y": y, "client": clients}, str(path))
