"""How Numba compiles the functions of this package, and where it keeps the result."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numba
from numba.core import caching, event

log = logging.getLogger(__name__)

_Function = TypeVar("_Function", bound=Callable[..., object])
# A full disk raises the first of these, and a file that is cut short or garbled any of the others.
_DAMAGE = (OSError, EOFError, pickle.UnpicklingError, ValueError, TypeError, RuntimeError)


def compiled(may_reorder: bool = False, inline: bool = False) -> Callable[[_Function], _Function]:
    """Returns a decorator that compiles a function with Numba and caches the machine code.

    Sums become vector code only with `may_reorder`. NaN and infinity keep their meaning, so that a
    client that diverges is seen.

    Numba's runtime is left out, because counting the references to arrays would take half of a
    small step. So nothing here can allocate, and only an inlined function can return an array.
    """
    options: dict[str, object] = {
        "fastmath": {"reassoc", "contract", "nsz"} if may_reorder else {"contract"},
        "inline": "always" if inline else "never",
        "forceinline": True,
        "error_model": "numpy",
        "nogil": True,
        "_nrt": False,
    }

    def decorate(function: _Function) -> _Function:
        dispatcher = numba.njit(function, **options)  # type: ignore[call-overload]
        # Where neither this folder nor the user's cache can be written, each process compiles.
        with contextlib.suppress(RuntimeError):
            dispatcher._cache = _Cache(function)
        return dispatcher

    return decorate


class _Cache(caching.FunctionCache):
    """Numba's cache, which here follows all the sources and never stops a run."""

    def _index_key(self, signature: object, codegen: object) -> tuple[object, ...]:
        return (*super()._index_key(signature, codegen), _digest_of_other_sources())

    def load_overload(self, signature: object, context: object) -> object:
        try:
            return super().load_overload(signature, context)
        except _DAMAGE:
            with contextlib.suppress(OSError):
                self.flush()  # This writes an empty index, to which the new code can be added.
            return None

    def save_overload(self, signature: object, code: object) -> None:
        with contextlib.suppress(*_DAMAGE):
            super().save_overload(signature, code)


@functools.cache
def _digest_of_other_sources() -> str:
    """Hashes the sources that Numba's cache would miss: it watches only the function's own file."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class _CompilationLogger(event.Listener):
    has_logged = False

    def on_start(self, _: event.Event) -> None:
        if not self.has_logged:
            self.has_logged = True
            log.info("Compiling the step of this model for this machine; later runs reuse it.")

    def on_end(self, _: event.Event) -> None:
        pass


def logging_compilation() -> contextlib.AbstractContextManager[object]:
    return event.install_listener("numba:compile", _CompilationLogger())
