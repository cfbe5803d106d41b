"""Raises errors that apply to a new run, and are skipped when a run resumes.

A run can resume only with the data and code that it began with. So it would be stuck if a check
that it once passed, or that did not yet exist, refused it later.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

from fedtrain.errors import UserError

_ARE_WAIVED = contextvars.ContextVar("refusals_are_waived", default=False)


def refuse_in_a_new_run(*messages: str) -> None:
    """Raises a UserError with the first of the messages, if there are any."""
    if messages and not are_waived():
        raise UserError(messages[0])


def are_waived() -> bool:
    return _ARE_WAIVED.get()


@contextlib.contextmanager
def waived_if(has_begun: bool) -> Iterator[None]:
    token = _ARE_WAIVED.set(has_begun)
    try:
        yield
    finally:
        _ARE_WAIVED.reset(token)
