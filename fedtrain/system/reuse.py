"""Lets the runs of a sweep share the steps of preparing their data."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar, cast

from fedtrain.system import overrides

_Result = TypeVar("_Result")
_MOST_KEPT = 4  # So many results of each step stay in memory.

# Results by step and key. Their inputs are kept too, so that no other object can get their ids.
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
    """Returns `compute()`. Within `sharing`, the result is cached by the step and its `inputs`.

    `inputs` must hold all that the step depends on. One that cannot be hashed is compared by
    identity.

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
