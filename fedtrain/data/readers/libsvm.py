"""LibSVM's format: a label and then INDEX:VALUE for each feature that is not zero."""

from __future__ import annotations

import io
import re
from pathlib import Path

import numpy as np
import pandas as pd

from fedtrain.data import limits
from fedtrain.data.examples import Table

LABEL = "y"

_PAIR = re.compile(r"(\d+|qid):[-+.\w]+")
_LABELS = re.compile(r"[-+\d.eE]+(,\d+)*")


def is_libsvm(top: list[str]) -> bool:
    lines = [words for line in top if (words := line.partition("#")[0].split())]
    pairs = [word for words in lines for word in words[bool(_LABELS.fullmatch(words[0])) :]]
    return bool(pairs) and all(map(_PAIR.fullmatch, pairs)) and max(map(len, lines)) > 1


def read_libsvm(copy: Path, path: Path) -> Table:
    """Reads `copy` of `path`. Feature 3 is the column x3, whichever features the file lacks."""
    from sklearn.datasets import load_svmlight_file  # It is slow to import.

    lines = (line.partition(b"#")[0].strip() for line in copy.read_bytes().split(b"\n"))
    by_number = {number: line for number, line in enumerate(lines, 1) if line}
    # Rows to predict may lack the label, which scikit-learn insists on.
    labelled = [b"nan " + line if b":" in line.split()[0] else line for line in by_number.values()]
    x, y, queries = load_svmlight_file(
        io.BytesIO(b"\n".join(labelled)), zero_based=True, query_id=True
    )
    indices, positions = np.unique(x.indices, return_inverse=True)
    limits.COLUMNS.check(len(indices), path)
    limits.UNPACKED_BYTES.check(8 * len(y) * len(indices), path)
    values = np.zeros((len(y), len(indices)))
    values[np.repeat(np.arange(len(y)), np.diff(x.indptr)), positions] = x.data
    frame = pd.DataFrame(values, columns=[f"x{index}" for index in indices])
    if len(queries):
        frame["qid"] = queries
    frame[LABEL] = pd.Series(y).convert_dtypes()
    numbers = list(by_number)
    return Table(frame, lambda row: f"{path}, line {numbers[row]}", absent_is_zero=True)
