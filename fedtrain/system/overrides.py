"""Lets a migration replace a function with its own version for the length of a block.

That way a reader need not know how an earlier release read the files of a stored run.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import ParamSpec, TypeVar, cast

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# Maps the name of a function to its override, which takes the function and then its arguments.
Overrides = Mapping[str, Callable[..., object]]

_active: contextvars.ContextVar[Overrides] = contextvars.ContextVar("overrides", default={})  # noqa: B039


def overridable(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    @functools.wraps(function)
    def call(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        if override := _active.get().get(function.__qualname__):
            return cast(_Result, override(function, *arguments, **keywords))
        return function(*arguments, **keywords)

    return call


def active() -> frozenset[str]:
    """Returns the names of the functions that are overridden now."""
    return frozenset(_active.get())


@contextlib.contextmanager
def applied(overrides: Overrides) -> Iterator[None]:
    """Applies the overrides within the block, in this thread only."""
    token = _active.set({**_active.get(), **overrides})
    try:
        yield
    finally:
        _active.reset(token)
