"""Draws a few test examples beside their masks or reconstructions. Only a simulation has any."""

from __future__ import annotations

import numpy as np

from fedtrain.data import named_inputs
from fedtrain.reports.canvas import Canvas
from fedtrain.reports.findings import Rows

_MOST_EXAMPLES, _MOST_PIXELS, _GAP = 5, 128, 2
_COLOURS = np.array([
    (1.0, 0.5, 0.05), (0.12, 0.47, 0.71), (0.17, 0.63, 0.17), (0.84, 0.15, 0.16), (0.58, 0.4, 0.74),
    (0.89, 0.47, 0.76), (0.74, 0.74, 0.13), (0.09, 0.75, 0.81),
])  # fmt: skip


def draw(canvas: Canvas, rows: Rows) -> None:
    task = rows.data.schema.task
    if task.label_kind == "mask" and len(task.output_shape) in (3, 4):
        _masks(canvas, rows)
    elif task.reconstructs:
        _reconstructions(canvas, rows)


def _masks(canvas: Canvas, rows: Rows) -> None:
    """Draws evenly spaced examples. Of a volume it draws the slice with the most foreground."""
    data, positions = rows.data, rows.labels.shape[1:]
    chosen = np.unique(np.linspace(0, len(rows.labels) - 1, _MOST_EXAMPLES).astype(int))
    stored = data.test_examples.features[data.test[chosen]]
    arrays = (
        named_inputs.as_given(data.schema.inputs, stored).values()
        if data.schema.inputs
        else [stored]
    )
    fitting = [x for x in arrays if x.shape[1 : 1 + len(positions)] == positions]
    images = fitting[0] if fitting else np.zeros((len(chosen), *positions))
    columns = []
    for image, true, outputs in zip(images, rows.labels[chosen], rows.outputs[chosen], strict=True):
        image, predicted = image.reshape(*positions, -1), outputs.argmax(axis=-1)
        if len(positions) == 3:
            at = (true > 0).sum(axis=(1, 2)).argmax()
            image, true, predicted = image[at], true[at], predicted[at]
        picture = _picture(image, image)
        columns.append([picture, _overlaid(picture, true), _overlaid(picture, predicted)])
    _montage(canvas, "Test images with their masks", ("image", "true", "predicted"), columns)


def _reconstructions(canvas: Canvas, rows: Rows) -> None:
    task = rows.data.schema.task
    slices = task.slices(len(rows.labels))
    errors = np.concatenate(
        [task.headline_parts(rows.labels[s], rows.outputs[s])[:, 0] for s in slices]
    )
    if not np.isfinite(errors).all():
        return
    counts, edges = np.histogram(errors, 40)
    canvas.new("Errors", "mean squared error of a test example", "examples").stairs(
        counts, edges, fill=True
    )
    if len(task.output_shape) == 3:
        chosen = np.argsort(errors)[np.linspace(0, len(errors) - 1, _MOST_EXAMPLES).astype(int)]
        pairs = zip(rows.labels[chosen], rows.outputs[chosen], strict=True)
        columns = [[_picture(given, given), _picture(outputs, given)] for given, outputs in pairs]
        _montage(
            canvas, "Test images, from the least error to the most", ("image", "output"), columns
        )


def _picture(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Returns red, green and blue from 0 to 1, over the range of `like`."""
    scaled = (values.astype(float) - like.min()) / (float(like.max()) - float(like.min()) or 1)
    return (scaled if values.shape[-1] == 3 else scaled[..., :1].repeat(3, axis=-1)).clip(0, 1)


def _overlaid(picture: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Colours each class but the first, which is taken for the background."""
    coloured = 0.35 * picture + 0.65 * _COLOURS[(mask - 1) % len(_COLOURS)]
    return np.where(mask[..., None] > 0, coloured, picture)


def _montage(
    canvas: Canvas, title: str, names: tuple[str, ...], columns: list[list[np.ndarray]]
) -> None:
    step = -(-max(columns[0][0].shape[:2]) // _MOST_PIXELS)
    margins = ((0, _GAP), (0, _GAP), (0, 0))
    tiles = [
        [np.pad(p[::step, ::step], margins, constant_values=1) for p in each] for each in columns
    ]
    axes, height = canvas.new(title, "", ""), len(tiles[0][0])
    axes.imshow(
        np.hstack([np.vstack(each) for each in tiles])[:-_GAP, :-_GAP], interpolation="nearest"
    )
    axes.set_xticks([])
    axes.set_yticks((np.arange(len(names)) + 0.5) * height - _GAP, names, rotation=90, va="center")
