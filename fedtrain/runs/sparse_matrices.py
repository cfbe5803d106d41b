"""Stores a large confusion matrix as its cells that are not 0, and restores it.

The matrix of 1,500 classes has over two million cells, and a test set fills few of them.
"""

from __future__ import annotations

from collections.abc import Mapping

_KEY = "confusion_matrix"
MOST_CLASSES_IN_FULL = 200


def shortened(content: Mapping[str, object]) -> dict[str, object]:
    """Returns a summary or a record as it is stored."""
    stored = {name: shortened(v) if isinstance(v, dict) else v for name, v in content.items()}
    if isinstance(rows := stored.get(_KEY), list) and len(rows) > MOST_CLASSES_IN_FULL:
        cells = [[i, j, n] for i, row in enumerate(rows) for j, n in enumerate(row) if n != 0]
        stored[_KEY] = {"shape": [len(rows), len(rows[0])], "cells": cells}
    return stored


def restored(stored: dict[str, object]) -> dict[str, object]:
    """Undoes `shortened` for one JSON object. It serves as the `object_hook` of `json.loads`."""
    if isinstance(matrix := stored.get(_KEY), dict) and matrix.keys() == {"shape", "cells"}:
        height, width = matrix["shape"]
        stored[_KEY] = rows = [[0] * width for _ in range(height)]
        for i, j, count in matrix["cells"]:
            rows[i][j] = count
    return stored
