"""Refuses what cannot fit into this machine's memory, and explains running out of it."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import re
from collections.abc import Iterator

from fedtrain.errors import RunError, UserError, first_line

# TensorFlow raises the same error for a full disk, so only its text tells the two apart.
_OUT_OF_MEMORY = re.compile("OOM when allocating.*|Out of memory.*")

_GC_THRESHOLDS = (50_000, 10, 10)
_MESSAGE = "The run ran out of memory"

_owns_the_process = False


def check_fits(least_bytes: float, subject: str, remedy: str) -> None:
    """Raises a UserError if a request needs more memory than the machine has.

    Args:
      least_bytes: a lower bound, so that nothing is refused that could have run.
      subject: what needs the memory, as the start of a sentence.
      remedy: what the user can change.
    """
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if least_bytes > total:
        raise UserError(
            f"{subject} would take at least {least_bytes / 1e9:,.0f} GB of memory, and this "
            f"machine has {total / 1e9:,.0f} GB; {remedy}."
        )


def check_weights_fit(count: int, remedy: str) -> None:
    """Refuses a model if its weights, their gradients and a saved copy cannot fit in memory."""
    check_fits(3 * 4 * count, f"A model of {count:,} weights or more", remedy)


def give_back() -> None:
    """Returns freed memory to the system. glibc would keep up to a gigabyte of it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def collect_garbage_rarely() -> None:
    """Does for good what `collecting_rarely` does. Call it only in a process that fedtrain owns."""
    global _owns_the_process
    _owns_the_process = True
    gc.set_threshold(*_GC_THRESHOLDS)


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Makes the garbage collector run less often.

    Importing TensorFlow and tracing a graph make millions of objects, which the collector would
    otherwise scan again and again.
    """
    before = gc.get_threshold()
    gc.set_threshold(*_GC_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Pauses the garbage collector, for an import that makes very many long-lived objects."""
    was_on = gc.isenabled()
    gc.collect(1)  # What is garbage by now must not be frozen below.
    gc.disable()
    try:
        yield
    finally:
        if _owns_the_process:
            gc.freeze()
        if was_on:
            gc.enable()


@contextlib.contextmanager
def explaining_exhaustion() -> Iterator[None]:
    """Gives NumPy's, TensorFlow's and TFF's ways of running out of memory one message."""
    try:
        yield
    except Exception as error:
        found = _OUT_OF_MEMORY.search(f"{error}\n{error.__cause__}")
        if _MESSAGE in str(error) or not (found or isinstance(error, MemoryError)):
            raise
        raise RunError(
            f"{_MESSAGE} ({found[0][:200] if found else first_line(error)}). Lower --batch_size "
            "or --clients_per_round, use a smaller model, or free some memory. Checkpoints that "
            "were written are kept."
        ) from error
