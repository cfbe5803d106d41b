"""Reads the cells of one column as text, numbers, booleans or dates."""

from __future__ import annotations

import dataclasses

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedtrain.data.examples import Locator
from fedtrain.errors import UserError

TEXT = pd.StringDtype("pyarrow")

# Compared in lower case. The export's graph uses these too.
MISSING = ("", "na", "n/a", "nan", "null", "?", "#n/a", "<na>", "\\n", "nat")
TRUE = ("true", "yes", "y", "t")
FALSE = ("false", "no", "n", "f")
# Among words these can be answers ("none"); among numbers or dates they cannot.
BLANKS = (*MISSING, "none", "nil", "missing", "n.a.", "-", "--", ".", "\u2013", "\u2014",
           "#div/0!", "#value!", "#num!", "#ref!", "#null!", "#name?")  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Cells:
    """A column's distinct cells as stripped text, so that each is looked at once.

    Attributes:
      codes: each row's index into `distinct`.
    """

    name: str
    distinct: pd.Series
    codes: np.ndarray
    locate: Locator

    @classmethod
    def of(cls, name: str, column: pd.Series, locate: Locator) -> Cells:
        try:
            codes, values = pd.factorize(column)
        except TypeError:
            raise UserError(
                f"Column {name!r} holds lists or objects; flatten it or add it to --ignore_columns."
            ) from None
        spelled = values if values.dtype == TEXT else [spell(value) for value in values]
        distinct = pd.concat([pd.Series(spelled, dtype=TEXT), pd.Series([""], dtype=TEXT)])
        codes[codes < 0] = len(values)
        return cls(name, distinct.str.strip().reset_index(drop=True), codes, locate)

    def among(self, spellings: tuple[str, ...]) -> np.ndarray:
        return self.distinct.str.lower().isin(spellings).to_numpy(bool)

    @property
    def blank(self) -> np.ndarray:
        return self.among(BLANKS)

    def count(self, which: np.ndarray) -> int:
        """Rows whose cell is marked in `which`, a mask over the distinct cells."""
        return int(which[self.codes].sum())

    def first(self, which: np.ndarray) -> str:
        """Describes the first row whose cell is marked in `which`."""
        row = int(which[self.codes].argmax())
        return (
            f"{self.locate(row)}: {self.distinct[self.codes[row]][:60]!r} in column {self.name!r}"
        )

    def categorical(self, values: pd.Series) -> pd.Categorical:
        """A column that has `values[i]` wherever this one has `distinct[i]`."""
        codes, unique = pd.factorize(values.fillna(""), sort=True)
        column = pd.Categorical.from_codes(codes[self.codes], unique.to_numpy(object))
        return column.remove_unused_categories()

    def categories(self) -> pd.Categorical:
        """Missing cells become "", and 3.0 becomes 3, as the program that saved it may vary."""
        tidy = self.distinct.str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True)
        return self.categorical(tidy.mask(self.among(MISSING), ""))


def spell(value: object) -> str:
    """The text of a cell that came with a type."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def plain_numbers(column: pd.Series) -> np.ndarray | None:
    """The column as float64 if it is numeric or spelled as programs spell numbers; the fast way."""
    if pd.api.types.is_any_real_numeric_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan)
    if column.dtype != TEXT:
        return None
    try:
        # A column of anything else usually fails within its first rows.
        for part in (column[:100], column):
            cells = pc.utf8_trim_whitespace(pa.array(part))
            missing = pc.is_in(pc.utf8_lower(cells), pa.array(BLANKS, cells.type))
            numbers = pc.cast(pc.if_else(missing, None, cells), pa.float64())
    except pa.ArrowInvalid:
        return None
    return numbers.to_numpy(zero_copy_only=False)
