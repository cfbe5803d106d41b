"""Lets the runs of a sweep share the steps of preparing their data."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar, cast

from fedtrain.system import overrides

_Result = TypeVar("_Result")
_MOST_KEPT = 4  # So many results of each step stay in memory.

# By step and key, each result has its inputs beside it, so that no other object can get their ids.
_kept: contextvars.ContextVar[dict[str, dict[Hashable, tuple[object, object]]]]
_kept = contextvars.ContextVar("kept")


@contextlib.contextmanager
def sharing() -> Iterator[None]:
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def once(step: str, inputs: tuple[object, ...], compute: Callable[[], _Result]) -> _Result:
    """Within `sharing`, a step is not repeated for the same `inputs`: all that it depends on.

    An input that cannot be hashed is the same only if it is the very same object.
    """
    results = _kept.get({}).setdefault(step, {})
    key = tuple(map(_key, (*inputs, overrides.active())))
    if key not in results:
        if len(results) == _MOST_KEPT:
            del results[next(iter(results))]
        results[key] = inputs, compute()
    return cast(_Result, results[key][1])


def _key(value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return "object", id(value)
    return value
