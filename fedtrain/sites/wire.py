"""Turns any question into bytes, and any answer into JSON and numbers that can be added up."""

from __future__ import annotations

import dataclasses
import functools
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pydantic

from fedtrain import answers
from fedtrain.answers import AnswerType, Field, Path, Summable
from fedtrain.federation.base import Question, Sendable

_ARRAY, _CLASS = "\0array", "\0class"  # No column has such a name.
# A float64 becomes a whole number of 2^-192ths, in digits of 32 bits. That holds the square of any
# float32, summed over any number of rows. One more digit says whether it was not finite.
_DIGITS, _ONE = 15, 2**192
_MODULUS = 2 ** (32 * _DIGITS)


@functools.cache
def _adapter(kind: type) -> pydantic.TypeAdapter[list[object]]:
    settings = pydantic.ConfigDict(arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(list[kind], config=settings)  # type: ignore[valid-type]


def pack_question(
    question: Question[AnswerType], totals: Sequence[np.ndarray]
) -> tuple[str, bytes]:
    """Returns JSON, and the arrays that it refers to. `totals` are those of the answer's counts."""
    arrays = io.BytesIO()

    def plain(value: object) -> object:
        if isinstance(value, np.ndarray | np.generic):
            start = arrays.tell()
            np.save(arrays, value, allow_pickle=False)
            return {_ARRAY: start}
        assert dataclasses.is_dataclass(value)
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return fields | ({_CLASS: type(value).__name__} if isinstance(value, Sendable) else {})

    return json.dumps([question, totals], default=plain), arrays.getvalue()


def unpack_question(text: str, values: bytes) -> tuple[Question[object], list[np.ndarray]]:
    """Undoes `pack_question`. Raises a ValueError or KeyError for a question that is not known."""
    arrays = io.BytesIO(values)

    def built(fields: dict[str, int]) -> object:
        if _ARRAY in fields:
            arrays.seek(fields[_ARRAY])
            return np.load(arrays, allow_pickle=False)
        if _CLASS in fields:
            kind: type = Sendable.by_name[str(fields.pop(_CLASS))]
            return _adapter(kind).validate_python([fields])[0]
        return fields

    question, totals = json.loads(text, object_hook=built)
    if not isinstance(question, Question):
        raise ValueError("this is no question")
    return question, totals


def as_json(field: Field) -> pydantic.JsonValue:
    return _adapter(field.annotation).dump_python([field.value], mode="json")[0]


def from_json(empty: object, content: Mapping[str, object]) -> dict[Path, object]:
    """Returns the fields of an answer that are no sums. Raises a ValueError if they do not fit."""
    found = {}
    for field in answers.fields(empty):
        if isinstance(field.rule, answers.Values | answers.Figures | answers.Form):
            value = content.get(field.name)
            if isinstance(field.rule, answers.Values):
                named = _adapter(dict[str, list[str]]).validate_python([value])[0]
                value = {column: dict.fromkeys(each, 1) for column, each in named.items()}
            found[field.path] = _adapter(field.annotation).validate_python([value])[0]
    return found


class Vector(NamedTuple):
    """The sums of an answer. Adding two of them element by element gives those of the total.

    Attributes:
      digits: the integers and float64 values, cut into digits of 32 bits so that nothing is lost.
      floats: the float32 values.
    """

    digits: np.ndarray
    floats: np.ndarray

    @classmethod
    def of(cls, sums: Iterable[Field], like: Iterable[Field]) -> Vector:
        """Flattens the sums. `like` has the empty answer's, which decide their shapes and types."""
        digits, floats = [np.zeros(0, "<u4")], [np.zeros(0, "<f4")]
        for field, empty in zip(sums, like, strict=True):
            for values, wanted in zip(_arrays(field.value), _arrays(empty.value), strict=True):
                if values.shape != wanted.shape:
                    raise ValueError(f"{field.name} has another shape than in the empty answer")
                if wanted.dtype == np.float32:
                    floats.append(values.astype("<f4", copy=False).ravel())
                elif wanted.dtype.kind in "iu":
                    digits.append(values.astype("<i8", casting="same_kind").ravel().view("<u4"))
                else:
                    digits += map(_to_digits, values.ravel().tolist())
        return cls(np.concatenate(digits), np.concatenate(floats))

    def to_bytes(self) -> bytes:
        return b"".join((self.digits.data, self.floats.data))

    def from_bytes(self, values: bytes) -> Vector:
        """Returns a vector of this one's sizes. Raises a ValueError for any other length."""
        if len(values) != self.digits.nbytes + self.floats.nbytes:
            raise ValueError("has the wrong shape")
        digits = np.frombuffer(values, "<u4", len(self.digits))
        return Vector(digits, np.frombuffer(values, "<f4", offset=digits.nbytes))

    def fields(self, like: Iterable[Field]) -> dict[Path, object]:
        """Undoes `of`, also for the sum of several vectors."""
        digits, floats = self.digits.astype(np.uint64), self.floats.astype(np.float32, copy=False)

        def take(wanted: np.ndarray) -> np.ndarray:
            nonlocal digits, floats
            if wanted.dtype == np.float32:
                values, floats = floats[: wanted.size], floats[wanted.size :]
                return values.reshape(wanted.shape)
            width = 2 if wanted.dtype.kind in "iu" else _DIGITS + 1
            rows, digits = digits[: wanted.size * width], digits[wanted.size * width :]
            if width == 2:
                return (
                    (rows[::2] + (rows[1::2] << np.uint64(32))).view(np.int64).reshape(wanted.shape)
                )
            values = np.array(
                [_from_digits(row) for row in rows.reshape(-1, width).tolist()], object
            )
            return values.astype(wanted.dtype).reshape(wanted.shape)

        def rebuilt(empty: object) -> object:
            if isinstance(empty, tuple):
                return tuple(map(rebuilt, empty))
            if isinstance(empty, Summable):
                return empty.from_sums(take(empty.to_sums()))
            values = take(np.asarray(empty))
            return values if isinstance(empty, np.ndarray) else values.item()

        return {field.path: rebuilt(field.value) for field in like}


def sums_of(answer: object, counts_only: bool = False) -> list[Field]:
    """Returns the fields of an answer that are added up."""
    kinds = (answers.Counts,) if counts_only else (answers.Counts, answers.Sums)
    return [field for field in answers.fields(answer) if isinstance(field.rule, kinds)]


def _arrays(value: object) -> Iterator[np.ndarray]:
    for each in value if isinstance(value, tuple) else [value]:
        yield each.to_sums() if isinstance(each, Summable) else np.asarray(each)


def _to_digits(value: float | Fraction) -> np.ndarray:
    is_finite = abs(value) < _MODULUS // _ONE // 2**11  # Up to 2^10 sites' values are added.
    whole = round(Fraction(value) * _ONE) % _MODULUS if is_finite else _MODULUS
    return np.frombuffer(whole.to_bytes(4 * (_DIGITS + 1), "little"), "<u4")


def _from_digits(digits: list[int]) -> Fraction | float:
    if digits[-1]:
        return np.nan
    whole = sum(digit << 32 * place for place, digit in enumerate(digits))
    return Fraction((whole + _MODULUS // 2) % _MODULUS - _MODULUS // 2, _ONE)
