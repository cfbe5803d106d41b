"""Tables in text files. Their endings say little, so the content chooses the reader."""

from __future__ import annotations

import contextlib
import itertools
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedtrain.data import spill
from fedtrain.data.examples import Table
from fedtrain.data.readers import arff, files, libsvm
from fedtrain.data.reading import Reading
from fedtrain.errors import UserError

_TOP_LINES = 50


def read_text(path: Path, settings: Reading) -> Table:
    """Reads a table in text, through a copy that is unpacked, in UTF-8 and within the limits."""
    from fedtrain.data.readers import delimited  # Other data need not wait for DuckDB's import.

    with (
        _file_for_a_copy_of(path, settings) as copy,
        _file_for_a_copy_of(path, settings) as with_commas,
    ):
        _write(copy, _checked_pieces(path, settings), path)
        with copy.open(encoding="utf-8") as text:
            top = list(itertools.islice(filter(str.strip, text), _TOP_LINES))
        if not top:
            raise UserError(f"{path} is empty; check --data.")
        if not (settings.separator or settings.column_names):
            if arff.is_arff(copy):
                return arff.read_arff(copy, path)
            if libsvm.is_libsvm(top):
                return libsvm.read_libsvm(copy, path)
        separator = delimited.separator_of(copy, top, path, settings)
        if separator == delimited.SPACES:
            _write(with_commas, delimited.with_commas(copy), path)
            copy = with_commas
        with _writing_a_copy_of(path):
            delimited.mark_end(copy)
        return delimited.read_delimited(copy, separator, path, settings)


@contextlib.contextmanager
def _file_for_a_copy_of(path: Path, settings: Reading) -> Iterator[Path]:
    """Yields the path of a new file that is in no folder, so that even SIGKILL leaves no rows.

    Only Linux can open such a file afresh, so elsewhere it has a name until the block ends.
    """
    with _writing_a_copy_of(path):
        folder = spill.scratch_folder() if settings.is_large else None
        if sys.platform == "linux":
            file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            name = f"/proc/self/fd/{file.fileno()}"
        else:
            file = tempfile.NamedTemporaryFile(dir=folder)  # noqa: SIM115
            name = file.name
    with file:
        yield Path(name)


def _checked_pieces(path: Path, settings: Reading) -> Iterator[str]:
    """Yields a file's text without its final blank lines, which in one column would be rows."""
    blank = ""
    with files.open_text(path, settings.encoding) as text:
        for piece in files.pieces_of_lines(text, path):
            if "\0" in piece:
                raise UserError(
                    f"{path} is not plain text; if it is UTF-16, set --encoding=utf-16."
                )
            if filled := piece.rstrip("\n "):
                yield blank + filled
                blank = ""
            blank += piece[len(filled) :]


def _write(copy: Path, pieces: Iterable[str], path: Path) -> None:
    def read() -> Iterator[str]:
        with files.reading(path):  # A failure to read must not be taken for one to write.
            yield from pieces

    with _writing_a_copy_of(path), copy.open("w", encoding="utf-8") as text:
        text.writelines(read())


@contextlib.contextmanager
def _writing_a_copy_of(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if files.are_large([path]):
            raise spill.unwritable(error) from None
        raise UserError(
            f"Cannot write a copy of {path} to the temporary folder {tempfile.tempdir or ''}: "
            f"{error.strerror}. Make room there, or set TMPDIR to another folder."
        ) from None
