"""The same run across real sites that keep their rows: `invite`, `serve` and `join`."""

from __future__ import annotations

import importlib.util

from fedtrain.errors import UserError
from fedtrain.system import stacks


def require_flower(command: str) -> None:
    """Refuses a command if Flower is missing. Call it before importing the rest of this package."""
    if stacks.IS_PINNED:
        raise UserError(
            f"{command} needs Python 3.12 or later, since Flower cannot stand beside the "
            "TensorFlow of Python 3.11; install fedtrain[sites] there (in a clone, "
            "`make install STACK=current`)."
        )
    if importlib.util.find_spec("flwr") is None:
        raise UserError(f"{command} needs Flower; run `pip install 'fedtrain[sites]'`.")
