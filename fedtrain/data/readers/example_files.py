"""One .npy or image file per example, listed by a manifest or sorted into a folder per class."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import ExifTags, Image, ImageOps

from fedtrain.data import limits, spill
from fedtrain.data.examples import Examples, Table
from fedtrain.data.readers import arrays, files
from fedtrain.data.reading import Reading
from fedtrain.errors import UserError, listing
from fedtrain.system.overrides import overridable
from fedtrain.system.refusals import refuse_in_a_new_run

log = logging.getLogger(__name__)

# Pillow reads these formats without starting another program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_ENDINGS = (".npy", *IMAGE_ENDINGS)


def is_example(path: Path) -> bool:
    return path.suffix.lower() in _ENDINGS and not path.name.startswith(".")


def from_files(paths: Sequence[Path], classes: Sequence[str] | None, settings: Reading) -> Examples:
    """Reads one example from each file. `classes` are labels, even if they are numbers."""
    labels = pd.Series(classes, dtype="category") if classes else None
    x = _stacked(paths, settings)
    return Examples(x, labels, locate=lambda row: str(paths[row]), is_of_single_files=True)


def from_manifest(table: Table, settings: Reading, labelled: bool = True) -> Examples | None:
    """Reads the files that a column names, or returns None if no column does.

    Their paths start from the manifest's folder. Masks are read only if `labelled`.
    """
    label_names = settings.labels_among(table.frame.columns)
    roles = {*label_names, settings.client_column, settings.weight_column, *settings.time_column}
    roles |= {settings.subject_column, settings.group_by}
    roles |= {*settings.ignore_columns, *settings.categorical_columns, *settings.text_columns}
    free = [name for name in table.frame.columns if name not in roles]
    first = {name: str(table.frame[name].iloc[0]).strip() for name in free if len(table)}
    named = [name for name, cell in first.items() if cell.lower().endswith(_ENDINGS)]
    # Beside other features, names of files that are not there are just names.
    named = [name for name in named if len(free) == 1 or _path(table, 0, first[name]).is_file()]
    if not named:
        return None
    if len(named) > 1:
        raise UserError(f"Columns {listing(named)} all name files; keep one with --ignore_columns.")
    if unused := [name for name in free if name not in named]:
        log.warning("The examples are the files in %r; %s are not used.", named[0], listing(unused))

    paths = _paths(table, named[0])
    clients, labels = arrays.clients_in(table, settings), table.labels(label_names)
    x, subjects = _stacked(paths, settings), arrays.subjects_in(table, settings)
    if settings.has_masks and labelled and isinstance(labels, pd.Series):
        labels = _masks(_paths(table, label_names[0]), paths, x.shape[1:])
    return Examples(x, labels, clients, table.files, table.locate, table.test, subjects=subjects)


def _paths(table: Table, column: str) -> list[Path]:
    paths = [_path(table, row, str(cell).strip()) for row, cell in enumerate(table.frame[column])]
    for row, path in enumerate(paths):
        if not path.is_file():
            raise UserError(f"{table.locate(row)} names {path}, which does not exist; correct it.")
    return paths


def _masks(
    paths: Sequence[Path], of_examples: Sequence[Path], shape: tuple[int, ...]
) -> np.ndarray:
    """Reads each example's mask. `shape` is that of the examples, which may have been resized."""
    each = (_mask(path, example, shape) for path, example in zip(paths, of_examples, strict=True))
    first = _mask(paths[0], of_examples[0], shape)

    def alike(path: Path, mask: np.ndarray) -> np.ndarray:
        if mask.shape != first.shape:
            raise UserError(
                f"The mask {path} has shape {mask.shape}, but {paths[0]} has {first.shape}; make "
                "all the masks alike."
            )
        return mask[None]

    return spill.gathered(map(alike, paths, each), (len(paths), *first.shape), np.float32)


def _mask(path: Path, example: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Reads the numbers of a mask, which is resized as its image is."""
    with files.reading(path):
        if path.suffix.lower() == ".npy":
            mask = np.load(path, allow_pickle=False).astype(np.float32)
        else:
            with _open_image(path) as image:
                mask = _classes_of(image, path)
    if example.suffix.lower() == ".npy" or mask.ndim != 2:
        return mask
    with files.reading(example), _open_image(example) as image:
        is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        size = image.size if is_turned else image.size[::-1]
    if mask.shape != size:
        raise UserError(
            f"The mask {path} has shape {mask.shape}, but its image {example} has {size}."
        )
    return np.asarray(Image.fromarray(mask).resize((shape[1], shape[0]), Image.Resampling.NEAREST))


def _classes_of(image: Image.Image, path: Path) -> np.ndarray:
    """Returns a mask's grey values, or its indices into its palette."""
    if image.format in ("JPEG", "MPO"):
        raise UserError(f"The mask {path} is a JPEG, which blurs the classes; save masks as PNG.")
    if getattr(image, "is_animated", False):
        raise UserError(f"The mask {path} has several pages; save them all as one .npy.")
    values = np.asarray(ImageOps.exif_transpose(image), np.float32)
    if values.ndim == 2:
        return values
    has_alpha = image.mode.endswith("A")
    grey, others = values[..., 0], values[..., 1 : values.shape[-1] - has_alpha]
    if (others != grey[..., None]).any() or (has_alpha and np.ptp(values[..., -1])):
        raise UserError(
            f"The mask {path} has colours or transparency, which name no classes; save masks in "
            "grey or with a palette."
        )
    return grey


def _path(table: Table, row: int, cell: str) -> Path:
    folder = table.folder if table.files is None else (table.folder / table.files[row]).parent
    return folder / cell.replace("\\", "/")


def _stacked(paths: Sequence[Path], settings: Reading) -> np.ndarray:
    wanted = settings.input_shape
    images = [path for path in paths if path.suffix.lower() != ".npy"]
    in_colour = wanted[-1] == 3 if wanted else any(map(_is_in_colour, images))
    with_pages: dict[str, None] = {}
    first = _read(paths[0], in_colour, wanted, with_pages)

    def each() -> Iterator[np.ndarray]:
        for path in paths:
            example = _read(path, in_colour, wanted, with_pages)
            if (example.shape, example.dtype) != (first.shape, first.dtype):
                raise UserError(
                    f"{path} holds {example.dtype} of shape {example.shape}, but {paths[0]} holds "
                    f"{first.dtype} of shape {first.shape}; make all the examples alike."
                    + " To resize images, set --input_shape=HEIGHT,WIDTH,3."
                    * (path in images)
                )
            yield example[None]

    stacked = spill.gathered(each(), (len(paths), *first.shape), first.dtype)
    if with_pages:
        refuse_in_a_new_run(
            f"{len(with_pages)} file(s) have several pages or frames, of which only the first "
            f"would be read: {listing(with_pages)}. Save each page as a file, or all as one .npy."
        )
    return stacked


@contextlib.contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    try:
        image = Image.open(path, formats=_FORMATS)
    except Image.DecompressionBombError:
        limits.EXAMPLE_VALUES.check(math.inf, path)
        raise
    with image:
        limits.EXAMPLE_VALUES.check(image.width * image.height * len(image.getbands()), path)
        yield image


def _is_in_colour(path: Path) -> bool:
    with files.reading(path), _open_image(path) as image:
        return image.mode == "P" or Image.getmodebase(image.mode) != "L"


def _read(
    path: Path, in_colour: bool, wanted: tuple[int, ...], with_pages: dict[str, None]
) -> np.ndarray:
    """Reads one example. If it is an image with several pages, it is added to `with_pages`."""
    with files.reading(path):
        if path.suffix.lower() == ".npy":
            values = np.load(path, mmap_mode="r", allow_pickle=False)
        else:
            with _open_image(path) as image:
                # A camera's JPEG may hold its own preview as a second frame.
                if getattr(image, "is_animated", False) and image.format != "MPO":
                    with_pages[f"{path.parent.name}/{path.name}"] = None
                values = _resized(_pixels(image, in_colour), wanted)
        example = arrays.as_features(values[None], path)[0]
        return example.reshape(arrays.natural_shape(example.shape))


def _resized(pixels: np.ndarray, wanted: tuple[int, ...]) -> np.ndarray:
    """Stretches an image to the `wanted` shape, if that is an image's of another size."""
    is_an_image = len(wanted) > 1 and wanted[2:] in ((), (1,), (3,)) and min(wanted[:2]) > 1
    if not is_an_image or pixels.shape[:2] == wanted[:2] or min(pixels.shape[:2]) == 1:
        return pixels
    limits.EXAMPLE_VALUES.check(math.prod(wanted), "--input_shape")
    image = Image.fromarray(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32))
    return np.asarray(image.resize((wanted[1], wanted[0]), Image.Resampling.BILINEAR))


@overridable
def _pixels(image: Image.Image, in_colour: bool) -> np.ndarray:
    """What a viewer shows: the picture upright, and on white where it is transparent."""
    upright = ImageOps.exif_transpose(image)
    # Pillow's conversion would clip 16-bit values to 255. It holds those of a PGM in 32 bits.
    is_deep_pgm = (image.format, image.mode) == ("PPM", "I")
    if image.mode.startswith("I;16") or is_deep_pgm:
        return np.asarray(upright) / 65535
    if image.mode in ("I", "F"):
        return np.asarray(upright)
    if upright.has_transparency_data:
        white = Image.new("RGBA", upright.size, "white")
        upright = Image.alpha_composite(white, upright.convert("RGBA"))
    return np.asarray(upright.convert("RGB" if in_colour else "L"))
