"""Tables in text files. Their endings say little, so the content chooses the reader."""

from __future__ import annotations

import contextlib
import logging
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from fedtrain.data import spill
from fedtrain.data.examples import Table
from fedtrain.data.readers import arff, files, libsvm
from fedtrain.data.reading import Reading
from fedtrain.errors import UserError
from fedtrain.system.overrides import overridable

log = logging.getLogger(__name__)

_MARKS = ",;|"


def read_text(path: Path, settings: Reading) -> Table:
    """Reads a table in text, through a copy that is unpacked, in UTF-8 and within the limits."""
    from fedtrain.data.readers import delimited  # Other data need not wait for DuckDB's import.

    with (
        _file_for_a_copy_of(path, settings) as copy,
        _file_for_a_copy_of(path, settings) as stripped,
        _file_for_a_copy_of(path, settings) as with_commas,
    ):
        _write(copy, _checked_pieces(path, settings), path)
        if not (top := delimited.top_of(copy)):
            raise UserError(f"{path} is empty; check --data.")
        if not (settings.separator or settings.column_names):
            if arff.is_arff(copy):
                return arff.read_arff(copy, path)
            if libsvm.is_libsvm(top):
                return libsvm.read_libsvm(copy, path)
        if not settings.separator and (lines := _without_mark_at_the_ends(copy, top, path)):
            _write(stripped, lines, path)
            copy, top = stripped, delimited.top_of(stripped)
        separator = delimited.separator_of(copy, top, path, settings)
        if separator == delimited.SPACES:
            _write(with_commas, delimited.with_commas(copy, path), path)
            copy = with_commas
        with _writing_a_copy_of(path):
            delimited.mark_end(copy)
        return delimited.read_delimited(copy, separator, path, settings)


def read_together(paths: Sequence[Path], separator: str, settings: Reading) -> list[pd.DataFrame]:
    """Returns the cells of each of some delimited files, or nothing if any needs more care."""
    from fedtrain.data.readers import delimited

    def pieces() -> Iterator[str]:
        for path in paths:
            with files.reading(path):
                yield from _checked_pieces(path, settings)
            yield delimited.END_OF_FILE

    with _file_for_a_copy_of(paths[0], settings) as copy:
        _write(copy, pieces(), paths[0])
        return delimited.read_in_one_go(copy, separator, len(paths))


@overridable
def _without_mark_at_the_ends(copy: Path, top: list[str], path: Path) -> Iterator[str] | None:
    """Returns the lines without the ; that ends each, if another mark stands between the cells.

    A spreadsheet adds those when it has taken each line of a file for one cell.
    """
    mark, rows = top[-1].rstrip()[-1], [line.rstrip() for line in top]
    header = rows[0].rstrip(mark)
    if mark not in _MARKS or mark in header or not any(other in header for other in _MARKS + "\t"):
        return None
    ending = [row.endswith(mark) for row in rows]
    if not all(ending[1:]) or (not ending[0] and any(mark in row.rstrip(mark) for row in rows)):
        return None
    log.info("The %r at the end of the lines of %s is left out.", mark, path)

    def lines() -> Iterator[str]:
        with copy.open(encoding="utf-8") as text:
            yield from (line.rstrip("\n ").rstrip(mark) + "\n" for line in text)

    return lines()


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
    blank, lines = "", 0
    with files.open_text(path, settings.encoding) as text:
        for piece in files.pieces_of_lines(text, path):
            if "\0" in piece:
                _refuse_nul(piece, lines, path)
            lines += piece.count("\n")
            if filled := piece.rstrip("\n "):
                yield blank + filled
                blank = ""
            blank += piece[len(filled) :]


def _refuse_nul(piece: str, lines_before: int, path: Path) -> None:
    """In UTF-16 every other byte is NUL from the first line on. Otherwise the line is named."""
    line = lines_before + piece.count("\n", 0, piece.index("\0")) + 1
    if line == 1 and piece[:200].count("\0") > 2:
        raise UserError(f"{path} is not plain text; if it is UTF-16, set --encoding=utf-16.")
    raise UserError(f"{path}, line {line} holds a NUL character; remove it.")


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
