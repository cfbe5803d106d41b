"""Decides which files `--data` means, and names each one that it matches but that is not read."""

from __future__ import annotations

import dataclasses
import glob
import itertools
import logging
import os
import re
import urllib.parse
from collections.abc import Collection, Iterator
from pathlib import Path

from fedtrain.data import builtin
from fedtrain.data.readers import example_files, files, idx, statistics_packages
from fedtrain.errors import UserError, listing, suggestion
from fedtrain.system.overrides import overridable

log = logging.getLogger(__name__)

TABLE_ENDINGS = (
    ".csv", ".tsv", ".data", ".parquet", ".xlsx", ".xlsm", ".jsonl", ".ndjson", ".npz", ".npy",
    ".json",
)  # fmt: skip
# These are often a second copy of the data, and so are read only from a folder with nothing else.
_FURTHER_ENDINGS = (".arff", ".libsvm", ".svm", *statistics_packages.FUNCTIONS)
_UNREAD_ENDINGS = (".txt", ".dat", ".xls", ".ods")
_PARTITION = re.compile("([^=]+)=(.*)")


@dataclasses.dataclass(frozen=True)
class Layout:
    """The files of one set.

    Attributes:
      root: the folder that was named, or in which a glob starts.
      classes: the class of each file, where they are sorted into a folder for each.
      test: the test set that a folder brings.
    """

    root: Path
    paths: list[Path]
    classes: list[str] | None = None
    test: Layout | None = None

    def without(self, unwanted: Collection[Path]) -> Layout:
        """Leaves out the files whose resolved paths are in `unwanted`."""
        stays = [path.resolve() not in unwanted for path in self.paths]
        classes = self.classes and list(itertools.compress(self.classes, stays))
        return Layout(self.root, list(itertools.compress(self.paths, stays)), classes, self.test)

    def partition_of(self, path: Path) -> dict[str, str]:
        """The columns that folders such as site=north give to the rows of a file."""
        folders = Path(os.path.relpath(path, self.root)).parent.parts
        found = (match.groups() for match in map(_PARTITION.fullmatch, folders) if match)
        return {
            urllib.parse.unquote(name): urllib.parse.unquote(value).replace(
                "__HIVE_DEFAULT_PARTITION__", ""
            )
            for name, value in found
        }


def find(name: str) -> Layout:
    """Returns the files that a file name, a folder or a glob stands for."""
    if name and Path(name).is_dir():
        with files.reading(Path(name)):
            return _in_folder(Path(name))
    paths = [path for path in _matches(name) if not path.is_dir()]
    if not paths:
        raise UserError(
            f"No file matches {name!r}; give a file, a folder, a glob or one of "
            f"{', '.join(builtin.NAMES)}.{suggestion(name, builtin.NAMES)}"
        )
    if os.path.exists(name):
        return Layout(paths[0].parent, paths)
    fixed = itertools.takewhile(lambda part: not glob.has_magic(part), Path(name).parts)
    return Layout(Path(*fixed), _without_repeats(paths))


@overridable
def _without_repeats(paths: list[Path]) -> list[Path]:
    return list(dict.fromkeys(paths))


def _matches(name: str) -> list[Path]:
    return list(
        map(Path, [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True)))
    )


def _in_folder(folder: Path) -> Layout:
    entries = [path for path in sorted(folder.iterdir()) if not re.match("[._~]", path.name)]
    if any(idx.is_images(path) for path in entries):
        train, *test = (Layout(folder, [path]) for path in idx.sets_in(folder))
        return dataclasses.replace(train, test=test[0] if test else None)
    folders = [path for path in entries if path.is_dir()]
    if parts := [folder / part for part in ("train", "test") if folder / part in folders]:
        train, *test = (_in_folder(part) for part in parts)
        return dataclasses.replace(train, test=test[0]) if test else train
    own = [path for path in entries if path.is_file()]
    paths = [path for path in own if files.suffix(path) in TABLE_ENDINGS]
    if paths := paths or list(filter(example_files.is_example, own)):
        return Layout(folder, paths)

    below = [(top, path) for top in folders for path in sorted(top.rglob("*")) if path.is_file()]
    below = [(top, path) for top, path in below if not _is_hidden(path.relative_to(folder))]
    if found := [(top.name, path) for top, path in below if example_files.is_example(path)]:
        return Layout(folder, [path for _, path in found], [name for name, _ in found])
    paths = [
        path
        for _, path in below
        if all(map(_PARTITION.fullmatch, path.relative_to(folder).parent.parts))
        and files.suffix(path) in TABLE_ENDINGS
        and not path.name.startswith("_")
    ]
    if paths := paths or [path for path in own if files.suffix(path) in _FURTHER_ENDINGS]:
        return Layout(folder, paths)
    raise UserError(
        f"{folder} holds no {listing(TABLE_ENDINGS + _FURTHER_ENDINGS, 30)} file; name the files "
        f"by a glob, such as '{glob.escape(str(folder))}/**/*.csv'."
    )


@overridable
def _is_hidden(relative: Path) -> bool:
    return any(part.startswith((".", "~$", "__MACOSX")) for part in relative.parts)


def name_the_unread(name: str, layout: Layout) -> None:
    """Logs the files and folders that `name` matches but that `layout` does not read."""
    read = {path for part in (layout, layout.test) if part for path in part.paths}
    read |= {idx.labels_of(path) for path in read if idx.is_images(path)}
    if not Path(name).is_dir():
        parents = {folder for path in read for folder in path.parents}
        if folders := [str(p) for p in _matches(name) if p not in read and p not in parents]:
            log.warning("%s also matches folders, which are not read: %s.", name, listing(folders))
        return
    unread = [path.relative_to(name) for path in _everything_in(Path(name)) if path not in read]
    endings = (*TABLE_ENDINGS, *_FURTHER_ENDINGS, *_UNREAD_ENDINGS, *example_files.IMAGE_ENDINGS)
    data = [path for path in unread if files.suffix(path) in endings and not _is_hidden(path)]
    if data:
        log.warning(
            "In %s, %d file(s) are not read, since they lie in other folders, are of another kind "
            "than the rest, or start with _ or ~: %s. A glob reads all that it matches.",
            name, len(data), listing(map(str, data)),
        )  # fmt: skip
    if others := sorted({*unread} - {*data}):
        log.info(
            "In %s, these are hidden or no data, and not read: %s.", name, listing(map(str, others))
        )


def _everything_in(folder: Path) -> Iterator[Path]:
    """Yields all files below a folder. A hidden folder is yielded in place of its files."""
    for parent, folders, names in os.walk(folder):
        hidden = [name for name in folders if _is_hidden(Path(name))]
        folders[:] = sorted({*folders} - {*hidden})
        yield from (Path(parent, name) for name in sorted([*names, *hidden]))
