"""Gives TensorFlow a name for a folder that it does not mistake for a pattern."""

from __future__ import annotations

import functools
import re
import tempfile
import uuid
from pathlib import Path


def looks_like_a_glob(path: Path) -> bool:
    return bool(re.search(r"[*?\[\\]", str(path.absolute())))


def for_tensorflow(folder: Path) -> str:
    """Returns the folder's absolute path, or a temporary link to it if that looks like a glob.

    TensorFlow finds a checkpoint's files by a glob, and so finds none in `study [2024]/`. Escaping
    does not help, because it also opens other files under the same name.
    """
    return str(_link_to(folder.absolute()) if looks_like_a_glob(folder) else folder.absolute())


@functools.cache
def _link_to(folder: Path) -> Path:
    link = Path(_folder_of_links().name, uuid.uuid4().hex)
    link.symlink_to(folder, target_is_directory=True)
    return link


@functools.cache
def _folder_of_links() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fedtrain-")
