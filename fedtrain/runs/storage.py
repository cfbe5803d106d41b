"""Writes files atomically, and checks the format versions of stored files."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from fedtrain.errors import UserError, first_line
from fedtrain.runs import sparse_matrices

# A file's version rises only if an earlier release would misread it.
RESULT_FORMAT = 1  # This covers summary.json, the export's weights and step outputs.
SCHEMA_FORMAT = 3  # This covers the export's fedtrain.json.
TRAINING_FORMAT = 2  # This covers the checkpoints.
SETTINGS_FORMAT = 3  # This covers run.json.

# This is the remedy for a damaged summary or export.
WRITE_AGAIN = "repeat the training command, which writes it again from the checkpoint"


class Damaged(UserError):
    """A stored file exists, but its content is corrupt.

    Attributes:
      finding: the message without its remedy.
    """

    def __init__(self, path: Path, cause: str, remedy: str = "restore it") -> None:
        self.finding = f"{path} is damaged ({cause})"
        super().__init__(f"{self.finding}; {remedy}.")


def check_version(version: object, newest: int, path: Path) -> None:
    if not isinstance(version, int) or version > newest:
        raise UserError(
            f"{path} has format version {version}, and this fedtrain reads up to {newest}; upgrade "
            "fedtrain."
        )


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True, secret: bool = False) -> Iterator[IO[bytes]]:
    """Yields a file that replaces `path` only if the block succeeds.

    Only its owner can read a `secret` one, from the moment that it exists.
    """
    partial = partial_name(path)
    try:
        if secret:
            partial.unlink(missing_ok=True)
            partial.touch(0o600, exist_ok=False)
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yields a folder that replaces `path` only if the block succeeds.

    In between, `path` is briefly absent, but it is never half there.
    """
    partial, old = partial_name(path), path.with_name(f".{path.name}.old")
    for leftover in (partial, old):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        partial.mkdir()
        yield partial
        for file in filter(Path.is_file, partial.rglob("*")):
            with file.open("rb") as written:
                os.fsync(written.fileno())
        if path.exists():
            path.rename(old)
        partial.rename(path)
    finally:
        for leftover in (partial, old):
            shutil.rmtree(leftover, ignore_errors=True)


def write_text(path: Path, text: str, durable: bool = True, secret: bool = False) -> None:
    with replacing(path, durable, secret) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(
    path: Path, content: dict[str, Any], version: int = RESULT_FORMAT, secret: bool = False
) -> None:
    versioned = {"format_version": version, **sparse_matrices.shortened(content)}
    write_text(path, json.dumps(versioned, indent=1, allow_nan=False) + "\n", secret=secret)


def read_json(
    path: Path, newest: int = RESULT_FORMAT, remedy: str = "restore it"
) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_hook=sparse_matrices.restored)
        version = content["format_version"]
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise Damaged(path, first_line(error), remedy) from None
    check_version(version, newest, path)
    return content
