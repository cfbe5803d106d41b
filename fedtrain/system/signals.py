"""Turns Ctrl-C and SIGTERM into an exception, which is delayed while a step is being saved."""

from __future__ import annotations

import contextlib
import signal
import threading
import types
from collections.abc import Callable, Iterator

from fedtrain.errors import Interrupted


class StopSignals:
    """While entered, either signal raises `Interrupted` in the main thread."""

    def __init__(self) -> None:
        self._previous: dict[int, Callable[[int, types.FrameType | None], object] | int | None] = {}
        self._holding = False
        self._pending: int | None = None

    def __enter__(self) -> StopSignals:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @property
    def pending(self) -> bool:
        """Whether a signal is waiting for a `held` block to end."""
        return self._pending is not None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Delays the first signal until the block ends. A second signal interrupts at once."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
        if self._pending is not None:
            number, self._pending = self._pending, None
            raise Interrupted(number)

    def _handle(self, number: int, frame: object) -> None:
        if not self._holding or self._pending is not None:
            raise Interrupted(number)
        self._pending = number
