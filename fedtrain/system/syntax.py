"""Finds in a function's source which outside values it reads and changes."""

from __future__ import annotations

import ast
import functools
import inspect
import types
from collections.abc import Iterator

# A name, followed by the attributes and the constant keys that are taken of it. `args.sizes[0]` is
# ("args", ".sizes", 0), and `config["rate"]` is ("config", "[rate").
Access = tuple[str | int, ...]
_CHANGING_METHODS = frozenset(
    {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear"}
)


def definitions(code: types.CodeType) -> list[ast.AST]:
    """Returns a function's syntax tree, or those of all lambdas on its line, if it has a source."""
    try:
        functions = _functions_in("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return []
    kind = ast.Lambda if code.co_name == "<lambda>" else ast.FunctionDef
    return [
        node
        for node in functions
        if isinstance(node, kind)
        and min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
        == code.co_firstlineno
    ]


@functools.lru_cache(maxsize=32)
def _functions_in(source: str) -> list[ast.Lambda | ast.FunctionDef]:
    nodes = ast.walk(ast.parse(source))
    return [node for node in nodes if isinstance(node, ast.Lambda | ast.FunctionDef)]


def accesses(node: ast.AST) -> Iterator[Access]:
    """Yields each use of a name in a tree, with the attributes and keys that are taken of it."""
    if access := _access(node):
        yield access
    else:
        for child in ast.iter_child_nodes(node):
            yield from accesses(child)


def changes(tree: ast.AST) -> Iterator[Access]:
    """Yields what a function assigns to, or calls a method such as `append` on."""
    for node in ast.walk(tree):
        changed = None
        if isinstance(node, ast.Global | ast.Nonlocal):
            yield from ((name,) for name in node.names)
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            changed = _access(node) or _access(node.value)
        elif isinstance(node, ast.Attribute) and node.attr in _CHANGING_METHODS:
            changed = _access(node.value)
        if changed:
            yield changed


def follow(value: object, access: Access) -> object:
    """Applies the attributes and keys of an access to `value`, as far as that is possible."""
    for step in access[1:]:
        try:
            if isinstance(step, str) and step.startswith("."):
                value = getattr(value, step[1:])
            elif type(value) in (dict, list, tuple):  # Other containers may change when read.
                value = value[step[1:] if isinstance(step, str) else step]  # type: ignore[index]
            else:
                break
        except (AttributeError, LookupError, TypeError, ValueError):
            break
    return value


def _access(node: ast.AST) -> Access | None:
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (start := _access(node.value)):
        return (*start, f".{node.attr}")
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        start, key = _access(node.value), node.slice.value
        if start and isinstance(key, str | int):
            return (*start, f"[{key}" if isinstance(key, str) else key)
    return None


def global_names(code: types.CodeType) -> set[str]:
    """Returns the globals and attributes that a function, or one within it, names."""
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(global_names, inner))
