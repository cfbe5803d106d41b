"""Loads a user's function from FILE.py:FUNCTION or MODULE:FUNCTION, and finds such references."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedtrain.errors import UserError, first_line, suggestion
from fedtrain.system import scripts
from fedtrain.system.quiet import quiet_import

Function = Callable[..., Any]

_files_being_run: list[Path] = []


def refuse_while_loading() -> None:
    """Refuses to start training from a user's file that is only being loaded for its function."""
    if _files_being_run:
        raise UserError('it trains when imported; put that under `if __name__ == "__main__":`.')


def load(reference: str | Function, flag: str, kind: str = "FUNCTION") -> Function:
    """Runs the file that `reference` names and returns its function or class."""
    if callable(reference):
        return reference
    place, _, name = reference.rpartition(":")
    if not place:
        raise UserError(f"{flag} must be FILE.py:{kind}, not {reference!r}.")
    path = file_of(reference, flag)
    with quiet_import():  # The file is about to import TensorFlow, which would be noisy.
        importlib.import_module("fedtrain.bridge")
    try:
        if path:
            module = _running_script(path, name) or _run_file(path)
        else:
            module = importlib.import_module(place)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}," for frame in frames if frame.filename == str(path)]
        raise UserError(
            f"{flag}: loading {place}{''.join(lines[-1:])} raised {type(error).__name__}: "
            f"{first_line(error)}"
        ) from error
    function = getattr(module, name, None)
    if not callable(function):
        hint = suggestion(name, dir(module))
        raise UserError(f"{flag}: {place} has no {kind.lower()} {name!r}.{hint}")
    return function


def file_of(reference: str, flag: str) -> Path | None:
    """Returns the file that a reference names, or None if it names a module."""
    place = reference.rpartition(":")[0]
    if not place.endswith(".py"):
        return None
    path = Path(place).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"{flag} names {place}, which does not exist; check the path.")
    return path


def is_of_an_unguarded_script(reference: str, flag: str) -> bool:
    """Returns whether loading this reference elsewhere would run the user's whole script again."""
    path = file_of(reference, flag)
    return bool(path and scripts.uses_when_run(path, reference.rpartition(":")[2]))


def is_in_memory(reference: str, flag: str) -> bool:
    """Returns whether it names a function of the script that this process is running."""
    path = file_of(reference, flag)
    return bool(path and _running_script(path, reference.rpartition(":")[2]))


def _running_script(path: Path, name: str) -> types.ModuleType | None:
    main = sys.modules["__main__"]
    is_it = Path(getattr(main, "__file__", "")).resolve() == path and hasattr(main, name)
    return main if is_it else None


def _run_file(path: Path) -> types.ModuleType:
    name = "_fedtrain_user_" + hashlib.sha256(bytes(path)).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # Like a script, the file may import its neighbours.
    _files_being_run.append(path)
    try:
        # Not through the loader, whose bytecode cache misses an edit within the same second.
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    finally:
        _files_being_run.pop()
        sys.path.remove(str(path.parent))
    return module


def name_of(function: str | Function) -> str | None:
    """Returns a reference that works from any folder, or None, as for a closure."""
    if isinstance(function, str):
        place, _, name = function.rpartition(":")
        return f"{Path(place).expanduser().resolve()}:{name}" if place.endswith(".py") else function
    module = sys.modules.get(getattr(function, "__module__", ""))
    name, file = getattr(function, "__qualname__", ""), getattr(module, "__file__", None)
    if module is None or file is None or getattr(module, name, None) is not function:
        return None
    if not Path(file).is_file():
        return None
    return (
        f"{module.__name__}:{name}" if "." in module.__name__ else f"{Path(file).resolve()}:{name}"
    )
