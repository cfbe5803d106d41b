"""Opens users' files, compressed or not."""

from __future__ import annotations

import bz2
import contextlib
import csv
import gzip
import io
import lzma
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from fedtrain.data import limits, spill
from fedtrain.errors import UserError, first_line

_PIECE = 2**22
_USUAL_PACKING = 4


def _only_member(path: Path) -> IO[bytes]:
    archive = zipfile.ZipFile(path)
    members = [m for m in archive.infolist() if not m.is_dir() and "__MACOSX" not in m.filename]
    if len(members) != 1:
        raise UserError(f"{path} holds {len(members)} files; unpack it and name the folder.")
    limits.UNPACKED_BYTES.check(members[0].file_size, path)
    return archive.open(members[0])


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": pa.input_stream,
    ".zip": _only_member,
}


def suffix(path: Path) -> str:
    """The ending that tells the format: .csv for data.csv.gz."""
    ending = path.suffix.lower()
    return Path(path.stem).suffix.lower() if ending in _OPENERS else ending


def are_large(paths: list[Path]) -> bool:
    """Whether these would take too much memory, as cells and in the forms that follow."""
    packed = (*_OPENERS, ".parquet")
    size = sum(
        path.stat().st_size * (_USUAL_PACKING if path.suffix.lower() in packed else 1)
        for path in filter(Path.is_file, paths)
    )
    return not spill.has_room(2 * size)


def open_bytes(path: Path) -> IO[bytes]:
    return _OPENERS.get(path.suffix.lower(), lambda plain: plain.open("rb"))(path)


def open_text(path: Path, encoding: str) -> IO[str]:
    """Drops a byte-order mark and turns every kind of line ending into a line feed."""
    is_utf8 = encoding.lower().replace("_", "-") in ("utf-8", "utf8")
    return io.TextIOWrapper(open_bytes(path), "utf-8-sig" if is_utf8 else encoding)


def pieces(stream: IO[str], path: Path) -> Iterator[str]:
    """Reads to the end, unless that is past the limit on unpacked size.

    A file that swells a hundredfold is measured first, so that its refusal takes little room.
    """
    limits.UNPACKED_BYTES.check(path.stat().st_size, path)
    total, suspect = 0, _PIECE + 100 * path.stat().st_size if path.is_file() else math.inf
    while piece := stream.read(_PIECE):
        total += len(piece)
        limits.UNPACKED_BYTES.check(total, path)
        if total > suspect:
            _measure(path)
            suspect = math.inf
        yield piece


def pieces_of_lines(stream: IO[str], path: Path) -> Iterator[str]:
    """Like `pieces`, for a format in which no line may be longer than the limit."""
    number, length = 1, 0  # These describe the line that is still open.
    for piece in pieces(stream, path):
        # A piece is shorter than the limit, so only a line that spans several can pass it.
        first, _, rest = piece.partition("\n")
        limits.LINE_CHARACTERS.check(length + len(first), f"{path}, line {number}")
        length = len(rest.rpartition("\n")[2]) if "\n" in piece else length + len(piece)
        number += piece.count("\n")
        yield piece


def _measure(path: Path) -> None:
    total = 0
    with open_bytes(path) as stream:
        while piece := stream.read(_PIECE):
            total += len(piece)
            limits.UNPACKED_BYTES.check(total, path)


def check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        limits.UNPACKED_BYTES.check(sum(member.file_size for member in archive.infolist()), path)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns what libraries raise for a bad file into a message that names it."""
    try:
        yield
    except UserError:
        raise
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {getattr(error, 'encoding', 'that kind of')} text; name its encoding, "
            "as in --encoding=cp1252 or --encoding=utf-16."
        ) from None
    except MemoryError:
        raise UserError(f"{path} does not fit in memory; check the file, or split it.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be data; check the file.") from None
    except (
        OSError, ValueError, LookupError, OverflowError, csv.Error,
        EOFError, SyntaxError, tokenize.TokenError, NotImplementedError,
        zipfile.BadZipFile, zlib.error, lzma.LZMAError, pa.ArrowException,
    ) as error:  # fmt: skip
        raise UserError(f"Cannot read {path}: {first_line(error)}. Check the file.") from None
