"""Finds rows that occur twice: in two files, or in training and in the test."""

from __future__ import annotations

import logging

import numpy as np
import pandas as pd

from fedtrain.data import spill
from fedtrain.data.examples import Examples
from fedtrain.system.refusals import refuse_in_a_new_run

log = logging.getLogger(__name__)

_FEWEST_ROWS, _MOST_COMPARED = 5, 2**20
_MOSTLY = 0.9  # Where a smaller share of the rows is distinct, others repeat them by chance.
_MOST_COPIED_EXAMPLES = 0.05
_FEWEST_VALUES = 64  # Smaller examples may be equal by chance.


def digests(examples: Examples, rows: np.ndarray) -> np.ndarray:
    """Returns a number for the features of each of the rows, which equal rows share."""
    features = examples.features
    if not isinstance(features, pd.DataFrame):
        return np.fromiter((hash(features[row].tobytes()) for row in rows), np.int64, len(rows))
    parts = (features.take(rows[part]) for part in spill.slices(len(rows), features.shape[1]))
    hashes = (pd.util.hash_pandas_object(part, index=False).to_numpy() for part in parts)
    return spill.gathered(hashes, rows.shape, np.uint64)


def are_among(held_out: np.ndarray, trained: np.ndarray) -> bool:
    """Whether most of the held-out rows are training rows. Both are given by their `digests`."""
    distinct = np.unique(trained)
    if not len(held_out) or len(distinct) <= _MOSTLY * len(trained):
        return False
    return bool(np.isin(held_out, distinct).mean() > 0.5)


def refuse_copied_files(examples: Examples) -> None:
    """Refuses a file that mostly repeats another, whatever their formats and their order are."""
    if (files := examples.files) is None:
        return
    # Of a long table this takes a sample, and by the digests, so that it holds both of two copies.
    each, every = digests(examples, np.arange(len(examples))), 1 + len(examples) // _MOST_COMPARED
    sample = np.flatnonzero(each % every == 0)
    rows = pd.DataFrame({"row": each[sample], "file": files.codes[sample]})
    sizes, rows = rows.file.value_counts(), rows.drop_duplicates()
    distinct = rows.file.value_counts()
    judged = distinct.index[
        (distinct >= _FEWEST_ROWS) & (distinct > _MOSTLY * sizes[distinct.index])
    ]
    rows = rows[rows.file.isin(judged) & rows.row.duplicated(keep=False)]
    rows = rows.assign(first=rows.groupby("row").file.transform("first"))
    shared = rows[rows.file != rows["first"]].value_counts(["first", "file"])
    for (first, file), count in shared.items():
        if count > _MOSTLY * min(distinct[first], distinct[file]):
            refuse_in_a_new_run(
                f"{files.categories[first]} and {files.categories[file]} have {count * every:,} "
                "rows in common, so the test would repeat training. Remove one of the two."
            )


def refuse_copied_examples(examples: Examples) -> None:
    """Refuses examples from single files if many are copies of others, and warns of a few."""
    if examples.features[0].size < _FEWEST_VALUES:
        return
    each = pd.Index(digests(examples, np.arange(len(examples))))
    if not (is_copy := each.duplicated()).any():
        return
    copy = int(is_copy.argmax())
    message = (
        f"{is_copy.sum():,} example(s) are copies of others, such as {examples.locate(copy)} of "
        f"{examples.locate(int((each == each[copy]).argmax()))}, so the test may repeat training. "
        "Remove them."
    )
    if is_copy.mean() > _MOST_COPIED_EXAMPLES and examples.subjects is None:
        refuse_in_a_new_run(message)
    log.warning("%s", message)
