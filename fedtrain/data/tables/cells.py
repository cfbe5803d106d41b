"""The cells of one column as text, and the words for missing, true and false."""

from __future__ import annotations

import collections
import dataclasses
import functools
import numbers
import string
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedtrain.data import large_frames, spill
from fedtrain.data.examples import Locator
from fedtrain.data.large_frames import TEXT
from fedtrain.errors import UserError
from fedtrain.system.overrides import overridable

# The export's graph uses these words and patterns too. Arrow and TensorFlow both run RE2.
# The words are compared in lower case.
_MISSING = ("", "na", "n/a", "nan", "null", "?", "#n/a", "<na>", "\\n", "nat")
TRUE = ("true", "yes", "y", "t")
FALSE = ("false", "no", "n", "f")
# Among words these can be answers ("none"); among numbers or dates they cannot.
_BLANKS = ("none", "nil", "missing", "n.a.", "-", "--", ".", "\u2013", "\u2014",
           "#div/0!", "#value!", "#num!", "#ref!", "#null!", "#name?")  # fmt: skip
# These undo differences that nobody can see: marks without width, and kinds of space and line end.
INVISIBLE = (
    ("[\u00ad\u200b\u200e\u200f\u2060\ufeff]", ""),
    (r"\pZ", " "),
    (r"\r\n?", "\n"),
    (r"^[\s\x0b\x1c-\x1f\x85]+|[\s\x0b\x1c-\x1f\x85]+$", ""),
)
WHOLE_NUMBER = (r"^(-?\d+)\.0+$", r"\1")  # Some programs save 3 as 3.0.


def missing_words() -> tuple[str, ...]:
    """Returns the lower-case cells that mean a missing value in any column."""
    return (*_MISSING, *_marks_of_statistics_packages())


def blank_words() -> tuple[str, ...]:
    """Returns the lower-case cells that mean a missing value among numbers or dates."""
    return (*missing_words(), *_BLANKS)


@overridable
def _marks_of_statistics_packages() -> tuple[str, ...]:
    """SAS and Stata write a full stop, with a letter for each reason, and SPSS writes #NULL!."""
    return (".", "._", *(f".{letter}" for letter in string.ascii_lowercase), "#null!")


@dataclasses.dataclass(frozen=True)
class Cells:
    """A column's distinct cells as tidy text, so that each is looked at once.

    Attributes:
      codes: each row's index into `distinct`.
      are_numbers: which distinct cells came as numbers, and so have no user's decimal mark.
    """

    name: str
    distinct: pd.Series
    codes: np.ndarray
    are_numbers: np.ndarray
    locate: Locator

    @classmethod
    def of(
        cls,
        name: str,
        column: pd.Series,
        locate: Locator,
    ) -> Cells:
        try:
            codes, values = _factorized(column)
        except TypeError:
            raise UserError(
                f"Column {name!r} holds lists or objects; flatten it or add it to --ignore_columns."
            ) from None
        are_numbers, texts = np.zeros(len(values) + 1, bool), values
        if values.dtype != TEXT:
            are_numbers[:-1] = [_is_number(value) for value in values]
            # JSON can hold half of a surrogate pair, which is no UTF-8.
            texts = [as_text(value).encode(errors="backslashreplace").decode() for value in values]
        distinct = pd.concat([pd.Series(texts, dtype=TEXT), pd.Series([""], dtype=TEXT)])
        distinct = distinct.str.strip().reset_index(drop=True)
        distinct = tidied(distinct)
        return cls(name, distinct, codes, are_numbers, locate)

    def without(self, missing_values: tuple[str, ...]) -> Cells:
        """Empties the cells that --missing_values names."""
        if not missing_values:
            return self
        whole = self.distinct.str.replace(*WHOLE_NUMBER, regex=True).str.lower()
        named = whole.isin(as_compared(missing_values)).to_numpy(bool)
        return dataclasses.replace(self, distinct=self.distinct.mask(named, ""))

    def among(self, words: tuple[str, ...]) -> np.ndarray:
        """Marks the distinct cells that are one of these lower-case `words`."""
        return self.distinct.str.lower().isin(words).to_numpy(bool)

    @functools.cached_property
    def blank(self) -> np.ndarray:
        return self.among(blank_words())

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """How many rows hold each distinct cell."""
        counts = np.zeros(len(self.distinct), np.int64)
        for part in spill.slices(len(self.codes)):
            np.add.at(counts, self.codes[part], 1)
        return counts

    def count(self, which: np.ndarray) -> int:
        """Counts the rows whose cell is marked in `which`, a mask over the distinct cells."""
        return int(self.rows[which].sum())

    def counts(self, values: pd.Series | np.ndarray, which: np.ndarray) -> collections.Counter[str]:
        """Counts the rows whose distinct cell i is marked in `which`, grouped by `values[i]`."""
        which = which & (self.rows > 0)
        groups, names = pd.factorize(values[which])
        totals = np.bincount(groups, self.rows[which], len(names)).astype(np.int64)
        return collections.Counter(dict(zip(np.asarray(names, object), totals.tolist())))

    def first(self, which: np.ndarray) -> str:
        """Describes the first row whose cell is marked in `which`."""
        row = int(which[self.codes].argmax())
        return (
            f"{self.locate(row)}: {self.distinct[self.codes[row]][:60]!r} in column {self.name!r}"
        )

    def categorical(self, values: pd.Series) -> pd.Categorical:
        """A column that has `values[i]` wherever this one has `distinct[i]`."""
        occurs = self.rows > 0
        codes, unique = pd.factorize(values.fillna("")[occurs], sort=True)
        kind, parts = pd.CategoricalDtype(unique.to_numpy(object)), spread(codes, occurs, 0)
        return large_frames.categorical(self._each(parts), len(self.codes), kind)

    def numbers(self, values: np.ndarray) -> np.ndarray:
        """Like `categorical`, for numbers."""
        return spill.gathered(self._each(values), self.codes.shape, values.dtype)

    def _each(self, values: np.ndarray) -> Iterator[np.ndarray]:
        return (values[self.codes[part]] for part in spill.slices(len(self.codes)))

    def texts(self) -> pd.Categorical:
        """Returns the column as texts, with "" for a missing one."""
        return self.categorical(self.distinct.mask(self.among(missing_words()), ""))

    def categories(self, keeps_zeros: bool = False) -> pd.Categorical:
        """Returns the column as categories, with "" for a missing one and 3 for 3.0."""
        tidy = self.distinct.str.replace(*WHOLE_NUMBER, regex=True)
        tidy = self.distinct if keeps_zeros else tidy
        return self.categorical(tidy.mask(self.among(missing_words()), ""))

    @overridable
    def differ_in_final_zeros(self) -> bool:
        """Whether there are codes such as 250.0 beside 250.00. 3 and 3.0 are no such pair."""
        whole = self.distinct[matching(self.distinct, r"-?\d+(\.0+)?")].str.removesuffix(".0")
        return bool(rewritten(whole.drop_duplicates(), [WHOLE_NUMBER]).duplicated().any())


def _factorized(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Returns each row's code and the distinct values. A null gets the code after the last."""
    if column.dtype != TEXT or len(column) <= spill.ROWS_PER_SLICE:
        codes, values = pd.factorize(column)
        codes[codes < 0] = len(values)
        is_long = len(column) > spill.ROWS_PER_SLICE
        return spill.by_row(codes.astype(np.int32)) if is_long else codes, values
    cells = pa.table({"cells": pa.array(column)})["cells"]
    distinct = pc.unique(cells).drop_null()
    indices = pc.index_in(cells, distinct).chunks
    parts = (part.fill_null(len(distinct)).to_numpy() for part in indices)
    codes = spill.gathered(parts, (len(column),), np.int32)
    return codes, pd.Index(pd.array(distinct, TEXT))


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Number) and not isinstance(value, bool)


def as_text(value: object) -> str:
    """The text of a cell that came with a type."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def rewritten(texts: pd.Series, rules: Iterable[tuple[str, str]]) -> pd.Series:
    """Applies each (pattern, replacement) in turn. pandas would hand some to Python's own `re`."""
    if texts.empty:  # Compiling a pattern takes longer than running it over a short column.
        return texts
    array = pa.array(texts, pa.large_string())
    for pattern, replacement in rules:
        array = pc.replace_substring_regex(array, pattern, replacement)
    return pd.Series(pd.array(array, TEXT), texts.index)


def matching(texts: pd.Series, pattern: str) -> np.ndarray:
    """Which texts match the whole of a pattern of RE2."""
    if texts.empty:
        return np.zeros(0, bool)
    array = pa.array(texts, pa.large_string())
    return pc.match_substring_regex(array, f"(?s)^(?:{pattern})$").to_numpy(zero_copy_only=False)


def short_with_a_digit(texts: pd.Series) -> np.ndarray:
    """Marks the texts that could be numbers or dates, to spare the rest the costlier patterns."""
    return (texts.str.len() <= 100).to_numpy(bool) & matching(texts, ".*[0-9\uff10-\uff19].*")


def spread(values: np.ndarray, which: np.ndarray, default: object) -> np.ndarray:
    """Puts `values` where `which` is true, and `default` elsewhere."""
    whole = np.full(len(which), default, values.dtype)
    whole[which] = values
    return whole


def occurrences(texts: pd.Series, pattern: str) -> np.ndarray:
    array = pa.array(texts, pa.large_string())
    return pc.count_substring_regex(array, pattern).to_numpy(zero_copy_only=False)


@overridable
def tidied(texts: pd.Series, form: str = "NFC") -> pd.Series:
    """Normalises Unicode and white space, so that texts that look the same are equal."""
    unusual = ~matching(texts, "[ -~]*")
    if not unusual.any():
        return texts
    texts = texts.copy()
    texts[unusual] = rewritten(texts[unusual], INVISIBLE).str.normalize(form)
    return texts


def as_compared(values: Iterable[str]) -> list[str]:
    """Normalises the values of a flag to the form in which cells are compared with them."""
    texts = Cells.of("", pd.Series(list(values), dtype=object), str).distinct[:-1]
    return rewritten(texts, [WHOLE_NUMBER]).str.lower().tolist()


def plain_numbers(column: pd.Series, missing_values: tuple[str, ...] = ()) -> np.ndarray | None:
    """Parses a column of plainly formatted numbers quickly. Returns None for any other column."""
    if column.dtype == np.float64:
        return column.to_numpy()
    if pd.api.types.is_any_real_numeric_dtype(column):
        parts = (part.to_numpy(np.float64, na_value=np.nan) for part in large_frames.pieces(column))
        return spill.gathered(parts, (len(column),), np.float64)
    if column.dtype != TEXT:
        return None
    blanks = [*blank_words(), *as_compared(missing_values)] if missing_values else blank_words()

    def parsed(part: pd.Series) -> np.ndarray:
        cells = pc.utf8_trim_whitespace(pa.array(part))
        missing = pc.is_in(pc.utf8_lower(cells), pa.array(blanks, cells.type))
        return pc.cast(pc.if_else(missing, None, cells), pa.float64()).to_numpy(
            zero_copy_only=False
        )

    try:
        parsed(column[:100])  # A column of anything else usually fails within its first rows.
        return spill.gathered(map(parsed, large_frames.pieces(column)), (len(column),), np.float64)
    except pa.ArrowInvalid:
        return None
