"""Refusals of input that an earlier release accepted.

A run that such a release began must still open and continue, and it can do so only with the data
and code that it began with. So for such a run these refusals become warnings.
"""

from __future__ import annotations

import contextlib
import contextvars
import logging
from collections.abc import Iterator

from fedtrain.errors import UserError

log = logging.getLogger(__name__)

_ARE_WAIVED = contextvars.ContextVar("refusals_are_waived", default=False)


def refuse_in_a_new_run(*messages: str) -> None:
    """Raises a UserError with the first of the messages, if there are any."""
    for message in messages:
        if not are_waived():
            raise UserError(message)
        log.warning("This stored run goes on, but a new one would be refused: %s", message)


def are_waived() -> bool:
    return _ARE_WAIVED.get()


@contextlib.contextmanager
def waived_if(is_of_earlier_release: bool) -> Iterator[None]:
    token = _ARE_WAIVED.set(is_of_earlier_release)
    try:
        yield
    finally:
        _ARE_WAIVED.reset(token)
