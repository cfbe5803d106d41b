"""Keeps the results of `describe` and `evaluate` from replacing anything else."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from fedtrain.errors import UserError, listing


def check_folder(folder: Path, own_files: Collection[str], flag: str) -> None:
    """Refuses a folder that holds other files than the command's own, or cannot be written."""
    try:
        names = [entry.name for entry in folder.iterdir()] if folder.exists() else []
    except OSError as error:
        raise UserError(
            f"Cannot write to {folder}: {error.strerror}. Choose another {flag}."
        ) from None
    if others := sorted(n for n in names if n not in own_files and not n.startswith(".")):
        raise UserError(f"{folder} holds {listing(others, 3)}; choose a new or empty {flag}.")
