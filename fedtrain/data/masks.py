"""Types the labels of a segmentation: an array with a whole number at each position."""

from __future__ import annotations

import numpy as np

from fedtrain.config.options import as_mapping
from fedtrain.data import limits, spill
from fedtrain.data.examples import Examples
from fedtrain.data.reading import Reading
from fedtrain.errors import UserError
from fedtrain.tasks.segmentation import UNLABELLED

_LARGEST = np.iinfo(np.int16).max
# Masks with soft edges have many values, and the lowest and highest are by far the commonest.
_MOST_SHARP_VALUES, _ENDS_OUTWEIGH = 16, 5


def typed(examples: Examples, settings: Reading) -> np.ndarray:
    """Returns the masks as int16. A negative number or NaN becomes `UNLABELLED`."""
    masks = examples.labels
    if not isinstance(masks, np.ndarray) or masks.dtype.kind not in "biuf":
        raise UserError(
            f"--task={settings.task} needs a mask for each example: an array y with a whole number "
            "at each position, or a --label column that names the masks' files."
        )
    if masks.ndim > 2 and masks.shape[-1] == 1:
        masks = masks[..., 0]
    elif masks.ndim > 2 and ((masks == 0) | (masks == 1)).all() and (masks.sum(-1) == 1).all():
        masks = masks.argmax(axis=-1)  # The last axis is one-hot.
    renames, counts = _renames(settings), np.zeros(_LARGEST + 1, np.int64)

    def whole_numbers(rows: slice) -> np.ndarray:
        given = masks[rows].astype(np.float32)
        is_wrong = ~np.isnan(given) & ((given != np.floor(given)) | (np.abs(given) > _LARGEST))
        for row, *place in np.argwhere(is_wrong)[:1]:
            raise UserError(
                f"The mask of {examples.locate(rows.start + row)} holds {given[row, *place]:g}, "
                f"but a class is a whole number up to {_LARGEST:,}. Round or threshold the masks."
            )
        values = given.copy()
        for old, new in renames.items():
            values[given == old] = new
        numbers = np.where(values >= 0, values, UNLABELLED).astype(np.int16)
        counts[:] += np.bincount(numbers[numbers >= 0], minlength=len(counts))
        return numbers

    parts = map(whole_numbers, spill.slices(len(masks), masks[0].size))
    result = spill.gathered(parts, masks.shape, np.int16)
    _check_classes(counts[counts > 0])
    return result


def _renames(settings: Reading) -> dict[int, int]:
    try:
        renames = {int(old): int(new) for old, new in as_mapping(settings.label_map).items()}
    except ValueError:
        renames = None
    if renames is None or any(new > _LARGEST for new in renames.values()):
        raise UserError("For masks, --label_map takes small whole numbers, as in 255:1 or 255:-1.")
    return renames


def _check_classes(counts: np.ndarray) -> None:
    """Refuses masks that are no classes. `counts` has the positions of each value, in order."""
    between = counts[1:-1]
    if (
        len(counts) > _MOST_SHARP_VALUES
        and min(counts[0], counts[-1]) > _ENDS_OUTWEIGH * between.max()
    ):
        raise UserError(
            f"The masks hold {len(counts)} values, of which only the lowest and the highest are "
            "common, as after smooth resizing. Threshold them, so that each value is a "
            "class."
        )
    limits.MASK_CLASSES.check(len(counts), "The set of masks")
