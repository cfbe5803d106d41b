"""LEAF's JSON: {"users": [...], "user_data": {USER: {"x": [...], "y": [...]}}}."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

import pandas as pd

from fedtrain import tasks
from fedtrain.data.examples import Examples, Table, repeated
from fedtrain.data.readers import arrays, files, frames, typed_tables
from fedtrain.data.reading import Reading
from fedtrain.errors import UserError

_MOST_SHORT_CLASSES = 10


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
    if x and all(isinstance(text, str) for text in (*x, *y)) and {*map(len, y)} == {1}:
        return _shakespeare(x, y, clients, path, settings)
    if x and all(isinstance(text, str) for text in x):
        return _texts(x, y, clients, path)
    if x and all(_is_tweet(example) for example in x):
        return _texts([example[-1] for example in x], y, clients, path)
    return arrays.from_arrays({"x": x, "y": y, "client": clients}, str(path))


def _is_tweet(example: object) -> bool:
    """Whether an example is from Sent140: a tweet's id, date, query, user and text."""
    return isinstance(example, list) and len(example) == 5 and isinstance(example[-1], str)


def _texts(x: list[str], y: list[object] | None, clients: pd.Categorical, path: Path) -> Table:
    columns = {"x": x, "client": list(clients)} | ({} if y is None else {"y": y})
    defaults = {"text_columns": ("x",), "client_column": "client"}
    defaults |= {"task": tasks.USUAL["text"]} if y is None else {"label": "y"}
    return dataclasses.replace(
        frames.from_frame(pd.DataFrame(columns), str(path)), defaults=defaults
    )


def _shakespeare(
    x: list[str], y: list[str], clients: pd.Categorical, path: Path, settings: Reading
) -> Table:
    """Reads LEAF's Shakespeare data, whose examples are a text and its next character.

    Most examples are the one before, moved on by a character, and these are joined into the text
    that they were cut from. Otherwise each character would count many times, and the test would
    repeat the training text.
    """
    texts: list[list[str]] = []
    owners, before = [], None
    for text, following, client in zip(x, y, clients, strict=True):
        if (client, text) != before:
            texts.append([text])
            owners.append(client)
        texts[-1].append(following)
        before = (client, text[1:] + following)
    # One-character labels of texts that do not run on, such as 0 and 1, are classes.
    are_classes = len(texts) == len(x) and " " not in y and len(set(y)) <= _MOST_SHORT_CLASSES
    if settings.continues_text or (settings.task == "auto" and not are_classes):
        return _texts(["".join(parts) for parts in texts], None, pd.Categorical(owners), path)
    # As a class, a space or a question mark would be taken for an empty cell.
    return _texts(x, [{" ": "space", "?": "question mark"}.get(c, c) for c in y], clients, path)
