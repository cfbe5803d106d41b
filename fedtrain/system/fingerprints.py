"""Computes a digest of a user's code that changes when the code would behave differently.

A file is hashed by its content. An object is hashed by its source and by the values that it reads:
the arguments of a partial, its closure, its defaults, its attributes and the globals that it names.
So `args.rounds` may change if the function reads only `args.activation`. Values that the code
changes itself, such as a list that it appends to, are left out. Installed libraries are hashed by
name alone.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import numbers
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping

import numpy as np

from fedtrain.system import references, syntax
from fedtrain.system.overrides import overridable

_PLAIN = (type(None), numbers.Number, str, bytes, range, slice, enum.Enum, os.PathLike, np.dtype)
_LIBRARIES = ("fedtrain", "tensorflow", "tensorflow_federated", "keras")
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


@overridable
def fingerprint(code: object, flag: str) -> str:
    """Returns the digest of the `code` that was given for `flag`, as a reference or an object.

    Stored runs hold such digests, so a change to what is hashed would keep them from continuing.
    """
    if isinstance(code, str) and (path := references.file_of(code, flag)):
        return hashlib.sha256(path.read_bytes() + code.rpartition(":")[2].encode()).hexdigest()
    given = references.load(code, flag) if isinstance(code, str) else code
    return hashlib.sha256(repr(_Describer(given).describe(given)).encode()).hexdigest()


class _Describer:
    """Turns a value into nested lists of plain values, which are the same in every process."""

    def __init__(self, given: object) -> None:
        self._given = given
        self._package = _package(given.func if isinstance(given, functools.partial) else given)
        self._open: list[int] = []  # Knowing what is being described lets a cycle end.

    def describe(self, value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, _PLAIN):
            return value
        if id(value) in self._open:
            return "itself"
        self._open.append(id(value))
        try:
            return self._content(value)
        finally:
            self._open.pop()

    def _content(self, value: object) -> object:
        if isinstance(value, Mapping):
            return [[self.describe(part) for part in item] for item in value.items()]
        if isinstance(value, list | tuple):
            return [type(value).__name__, *map(self.describe, value)]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe(item)) for item in value)
        if isinstance(value, types.ModuleType):
            return "a module"
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, functools.partial):
            return self._call(value.func, value.args, value.keywords)
        if inspect.isroutine(value) or hasattr(value, "__wrapped__"):
            return self._call(value, (), {})
        return self._instance(value)

    def _call(
        self, function: object, args: tuple[object, ...], keywords: Mapping[str, object]
    ) -> object:
        """Describes a function together with the arguments that are bound to it."""
        if isinstance(function, types.MethodType):
            args, function = (function.__self__, *args), function.__func__
        if hasattr(function, "__wrapped__") and not self._is_users_function(function):
            return self._call(function.__wrapped__, args, keywords)
        if not self._is_users_function(function):
            if inspect.isroutine(function):
                function = [function.__name__, getattr(function, "__self__", None)]
            return self.describe([function, args, keywords])
        assert isinstance(function, types.FunctionType)
        code, names = function.__code__, syntax.global_names(function.__code__)
        known = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
        known.update(_bound_values(function, args, keywords))
        trees = syntax.definitions(code)
        used = {access for tree in trees for access in syntax.accesses(tree)}
        used = used if trees else {(name,) for name in known}
        changed = {access for tree in trees for access in syntax.changes(tree)}
        read = {
            repr(access): self.describe(syntax.follow(known[str(access[0])], access))
            for access in sorted(used, key=repr)
            if access[0] in known and not any(access[: len(c)] == c for c in changed)
        }
        return [list(map(ast.unparse, trees) if trees else _instructions(code)), read]

    def _class(self, kind: type) -> object:
        if not self._is_users(kind):
            return kind.__name__
        members = {
            name: getattr(member, "fget", None) or getattr(member, "__func__", member)
            for name, member in vars(kind).items()
            if inspect.isfunction(member) or not name.startswith(("__", "_abc_"))
        }
        changed = self._changed_attributes(kind)
        return self.describe(
            [kind.__bases__, {n: m for n, m in members.items() if n not in changed}]
        )

    def _instance(self, value: object) -> object:
        kind = self.describe(type(value))
        if hasattr(value, "get_config"):  # Keras numbers its names, and training changes weights.
            with contextlib.suppress(NotImplementedError):
                config = getattr(value, "layers", None) or {**value.get_config(), "name": None}
                return [kind, self.describe(config)]
            return kind
        if hasattr(value, "__array__"):
            array = np.asarray(value)
            content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
            return [array.shape, hashlib.sha256(content).hexdigest()]
        holds_settings = (
            value is self._given
            or self._is_users(type(value))
            or dataclasses.is_dataclass(value)
            or isinstance(value, argparse.Namespace | types.SimpleNamespace)
            or type(value).__name__.endswith("Factory")  # TFF's aggregators hold one another.
        )
        attributes = getattr(value, "__dict__", {}) if holds_settings else {}
        changed = self._changed_attributes(type(value))
        return [kind, self.describe({n: v for n, v in attributes.items() if n not in changed})]

    def _changed_attributes(self, kind: type) -> set[str]:
        """Finds the attributes that the user's methods change, which are not settings."""
        return {
            str(access[1])[1:]
            for name, method in inspect.getmembers(kind, self._is_users_function)
            if name not in ("__init__", "__post_init__")
            for tree in syntax.definitions(method.__code__)
            for access in syntax.changes(tree)
            if len(access) > 1
        }

    def _is_users_function(self, function: object) -> bool:
        if not isinstance(function, types.FunctionType):
            return False
        return self._is_users_module(function.__globals__.get("__name__", ""))

    def _is_users(self, kind: type) -> bool:
        return self._is_users_module(kind.__module__)

    def _is_users_module(self, name: str) -> bool:
        """Returns whether a module is the user's, as the given package is even if installed."""
        package = name.partition(".")[0]
        if package in sys.stdlib_module_names or package in _LIBRARIES:
            return False
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        return package in (self._package, "__main__") or not file.startswith(_INSTALLED)


def _package(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _bound_values(
    function: types.FunctionType, args: tuple[object, ...], keywords: Mapping[str, object]
) -> dict[str, object]:
    """Collects a function's closure, its defaults and the given arguments, by name."""
    values: dict[str, object] = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
            values[name] = cell.cell_contents
    try:
        bound = inspect.signature(function, follow_wrapped=False).bind_partial(*args, **keywords)
    except TypeError:  # The call is going to fail, with a message of its own.
        return values
    bound.apply_defaults()
    return {**values, **bound.arguments}


def _instructions(code: types.CodeType) -> Iterator[object]:
    """Stands in for the source of a function that was typed at a prompt."""
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
