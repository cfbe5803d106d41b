"""Tells a script that uses its own function from a file that only defines one.

To fetch a function from a file, the file must be run. For a script without a main guard, that would
repeat all that the script does.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from pathlib import Path

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def uses_when_run(path: Path, name: str) -> bool:
    """Returns whether a call outside the main guard reaches `name`, directly or indirectly."""
    try:
        statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError):  # Running the file will say what is wrong with it.
        return False
    definitions = {each.name: each for each in statements if isinstance(each, _DEFINITIONS)}
    unguarded = [s for s in statements if not isinstance(s, _DEFINITIONS) and not _is_guard(s)]
    assignments = [s for s in unguarded if isinstance(s, ast.Assign)]
    sources: dict[str, ast.AST] = {n: s.value for s in assignments for n in _names(s.targets)}
    sources |= definitions
    reached = _names(s for s in unguarded if any(isinstance(n, ast.Call) for n in ast.walk(s)))
    while added := _names(sources[each] for each in reached if each in sources) - reached:
        reached |= added
    return name in reached and _is_read(name, statements)


def _is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in _names([statement.test])


def _names(trees: Iterable[ast.AST]) -> set[str]:
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _is_read(name: str, statements: list[ast.stmt]) -> bool:
    """Returns whether the file reads `name`. `small = partial(build, 8)` only defines `small`."""
    nodes = (node for statement in statements for node in ast.walk(statement))
    return any(
        isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load)
        for node in nodes
    )
