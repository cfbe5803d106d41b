"""The ways in which a command ends early."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy; the exit status is 2."""


class Unfittable(UserError):
    """The data admits no fit with these settings, which only fitting it could show."""


class RunError(RuntimeError):
    """A run that failed under way. Its last checkpoint is kept; the exit status is 1."""


class Diverged(RunError):
    """Training gave weights or losses that are not finite."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended a run, which saved what it had."""

    def __init__(self, signal_number: int, message: str = "") -> None:
        super().__init__(message)
        self.signal_number = signal_number


def listing(items: Iterable[object], limit: int = 12) -> str:
    """Quotes the first few items, for a message that must stay on one line."""
    shown = [repr(item)[:60] for item in items]
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" if `name` is close to a known one, otherwise nothing."""
    by_lower = {other.lower(): other for other in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]!r}?" if close else ""


def first_line(error: BaseException) -> str:
    """Returns the gist of a library's error, whose full text may run to pages."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def printable(text: object) -> str:
    """Returns the text without control characters, so that a name cannot steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(text))
