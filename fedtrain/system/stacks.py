"""Tells the pinned stack (Python 3.11, TensorFlow 2.14) from the current one, without imports."""

from __future__ import annotations

import sys

IS_PINNED = sys.version_info < (3, 12)


def needs_pinned(subject: str, otherwise: str) -> str:
    """Returns the error message for a feature that only the pinned stack has."""
    return (
        f"{subject} needs Python 3.11, since it does not exist for a TensorFlow that runs on "
        f"Python {sys.version_info.major}.{sys.version_info.minor}; install fedtrain under 3.11 "
        f"(in a clone, `make install`), or use {otherwise}."
    )
