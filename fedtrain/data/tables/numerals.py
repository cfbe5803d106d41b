"""Numbers as people write them: 1,234.5, 1.234,5, 1 234, $5, 12%, (3), 3-, 40 mm, <2.5, 1:30."""

from __future__ import annotations

import contextlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedtrain.data.tables.cells import (
    Cells,
    matching,
    rewritten,
    short_with_a_digit,
    spread,
    tidied,
)
from fedtrain.system.overrides import overridable

_SIGNS = r"\p{Sc}%"
_WORD = r"[\pL°][\pL°/. ]*[23]?"
_GROUP_MARK = "[ '\u2019]"
_EXPONENT = r"([eE][+-]?\d+)?"
_WITH_POINT = r"[+-]?((\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?|\.\d+)" + _EXPONENT
_WITH_COMMA = r"[+-]?((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?|,\d+)" + _EXPONENT
_INFINITY = "(?i:[+-]?inf(inity)?)"
# A leading apostrophe is a spreadsheet's, and brackets or a final minus are an accountant's.
_NEGATIVES = (("\u2212", "-"), ("^'", ""), (r"^(.*\d)-$", r"-\1"), (r"^\((.*)\)$", r"-\1"))
# A laboratory writes <2.5 for a value beyond what it can measure, and a register 90+ for an age.
_LIMITS = (("^([<>]=?|=[<>]|[\u2264\u2265\u2266\u2267\u2a7d\u2a7e]) ?", ""), (r"(\d) ?\+$", r"\1"))
_CLOCK = r"\d+:[0-5]\d(:[0-5]\d(\.\d+)?)?"
_DURATION = rf"-?(\d+ days?(,? \+?{_CLOCK})?|{_CLOCK})|-?P(-?\d+D|(-?\d+D)?T([\d.]+[HMS])+)"


class Numerals:
    """What each distinct cell of a column could be as a number.

    Attributes:
      matches: which cells are numbers, under either decimal mark.
      at_limit: which of those are written as a limit, such as <2.5. They count as that number.
      units: the sign or word beside each number, or "".
      only: by decimal mark, the cells that can be read with that mark alone.
      two_ways: the cells whose value depends on the mark, as that of 1,234 or 3.750 does.
    """

    def __init__(self, cells: Cells) -> None:
        infinite = matching(cells.distinct, _INFINITY)
        self._candidates = candidates = short_with_a_digit(cells.distinct) | infinite
        written = tidied(cells.distinct[candidates], "NFKC")
        bare = _without_limits(written)
        text = rewritten(bare, _NEGATIVES)
        units, has_more = (
            np.full(len(text), "", object),
            ~matching(text, r"[-+\d.,]*(\d[eE][-+]?\d+)?"),
        )
        if has_more.any():
            text[has_more], units[has_more] = _without_units(text[has_more])

        point, comma = (matching(text, f"{p}|{_INFINITY}") for p in (_WITH_POINT, _WITH_COMMA))
        self._text, self._as_given = (
            text.where(point | comma),
            cells.are_numbers[candidates] & point,
        )
        is_text = ~self._as_given
        two_ways = point & comma & is_text & matching(text, ".*[.,].*")
        self.units = spread(np.where(point | comma, units, ""), candidates, "")
        self.matches = spread(point | comma, candidates, False)
        self.at_limit = self.matches & spread((bare != written).to_numpy(bool), candidates, False)
        self.two_ways = spread(two_ways, candidates, False)
        self.only = {
            "point": spread(point & ~comma & is_text, candidates, False),
            "comma": spread(comma & ~point & is_text, candidates, False),
        }

    def in_words_other_than(self, unit: str) -> np.ndarray:
        """Which numbers have a word beside them that is not `unit`."""
        others = [other for other in pd.unique(self.units) if other != unit and is_word(other)]
        return pd.Series(self.units).isin(others).to_numpy(bool)

    def values(self, decimal: str) -> np.ndarray:
        """Each distinct cell as float64, with NaN where it is no number. 12% is 0.12."""
        rules = [(r"\.", ""), (",", ".")] if decimal == "comma" else [(",", "")]
        text = rewritten(self._text, rules).mask(self._as_given, self._text)
        values = pc.cast(pa.array(text), pa.float64()).to_numpy(zero_copy_only=False)
        return spread(values, self._candidates, np.nan) / np.where(self.units == "%", 100, 1)


@overridable
def _without_limits(texts: pd.Series) -> pd.Series:
    return rewritten(texts, _LIMITS)


def _without_units(text: pd.Series) -> tuple[pd.Series, np.ndarray]:
    """Returns the numbers without their units and the spaces that group digits, and the units."""
    text, units = text.copy(), np.full(len(text), "", object)
    has_sign = matching(text, f"[^{_SIGNS}]*[{_SIGNS}][^{_SIGNS}]*")
    has_word = matching(text, rf"[-+\d., ]*\d ?{_WORD}") & matching(text, r"[-+\d., ]*.{0,12}")
    for which, around, unit in (
        (has_sign, f"[^{_SIGNS}]", f" ?[{_SIGNS}] ?"),
        (has_word, r"^[-+\d., ]+", f" ?{_WORD}$"),
    ):
        if which.any():
            units[which] = rewritten(text[which], [(around, "")])
            text[which] = rewritten(text[which], [(unit, "")])
    grouped = matching(text, rf"[+-]?\d{{1,3}}({_GROUP_MARK}\d{{3}})+([.,]\d*)?")
    return text.mask(grouped, rewritten(text[grouped], [(_GROUP_MARK, "")])), units


def is_word(unit: str) -> bool:
    """Whether a unit is a word, such as "rooms", rather than a sign, such as $.

    A sign leaves no doubt that a cell is a number, but a word does.
    """
    return any(character.isalpha() or character == "°" for character in unit)


def seconds(cells: Cells) -> np.ndarray:
    """Each distinct cell as a length of time or a time of day, with NaN where it is neither."""
    values, found = np.full(len(cells.distinct), np.nan), matching(cells.distinct, _DURATION)
    if found.any():
        text = rewritten(cells.distinct[found], [(r"^([^:]*:\d\d)$", r"\1:00")])
        with contextlib.suppress(OverflowError):
            lengths = pd.to_timedelta(text.astype(object), errors="coerce")
            values[found] = lengths / pd.Timedelta(seconds=1)
    return values


def named_numbers(missing_values: tuple[str, ...]) -> list[float]:
    """Returns the --missing_values that are numbers, so that -200 also matches -200.0."""
    numbers = []
    for value in missing_values:
        with contextlib.suppress(ValueError):
            numbers.append(float(value.replace(",", ".")))
    return numbers
