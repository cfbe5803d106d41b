"""A register of float32 numbers, as a type that the functions which Numba compiles can use.

The compiler can turn a plain loop into vector code by itself. But it then checks at each entry
whether arrays overlap and what is left over, which takes most of the time of a short loop.

Each operation here is a Numba intrinsic: it is called with the types of its arguments, and gives
its signature and a function that writes its instructions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils, codegen
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature

# These are the features by which Numba keeps its caches apart, so cached code has the same width.
_FEATURES = vars(config)["CPU_FEATURES"]
WIDTH = (
    16 if "+avx512f" in (codegen.get_host_cpu_features() if _FEATURES is None else _FEATURES) else 8
)

_Values: TypeAlias = Sequence[ir.Value]
_Writer: TypeAlias = Callable[[BaseContext, ir.IRBuilder, Signature, _Values], ir.Value | None]


class Vector(types.Type):
    """Numba's type for a register of WIDTH float32 numbers."""


_VECTOR = Vector(f"float32x{WIDTH}")
_REGISTER, _INDEX = ir.VectorType(ir.FloatType(), WIDTH), ir.IntType(32)
extending.register_model(Vector)(
    lambda manager, kind: extending.models.PrimitiveModel(manager, kind, _REGISTER)
)
# These tell mypy what the caller of an operation gets.
_gives_vector = cast(Callable[[object], Callable[..., Vector]], extending.intrinsic)
_gives_two_numbers = cast(Callable[[object], Callable[..., Sequence[float]]], extending.intrinsic)
_gives_nothing = cast(Callable[[object], Callable[..., None]], extending.intrinsic)


@_gives_vector
def load(_: Context, array: types.Array, index: types.UniTuple) -> tuple[Signature, _Writer]:
    """Loads WIDTH numbers from `array[index]` on, which must all lie within the array."""

    def write(context: BaseContext, code: ir.IRBuilder, _: Signature, values: _Values) -> ir.Value:
        return code.load(_address(context, code, array, values), align=4, typ=_REGISTER)

    return _VECTOR(array, index), write


@_gives_nothing
def store(
    _: Context, array: types.Array, index: types.UniTuple, vector: Vector
) -> tuple[Signature, _Writer]:
    def write(context: BaseContext, code: ir.IRBuilder, _: Signature, values: _Values) -> None:
        code.store(values[2], _address(context, code, array, values), align=4)

    return types.void(array, index, _VECTOR), write


@_gives_vector
def repeated(_: Context, number: types.Float) -> tuple[Signature, _Writer]:
    def write(context: BaseContext, code: ir.IRBuilder, _: Signature, values: _Values) -> ir.Value:
        first = code.insert_element(_REGISTER(ir.Undefined), values[0], _INDEX(0))
        return _picked(code, first, first, [0] * WIDTH)

    return _VECTOR(types.float32), write


@_gives_vector
def plus_product(_: Context, total: Vector, a: Vector, b: Vector) -> tuple[Signature, _Writer]:
    """total + a * b"""

    def write(context: BaseContext, code: ir.IRBuilder, _: Signature, values: _Values) -> ir.Value:
        product = code.fmul(values[1], values[2], flags=["contract"])
        return code.fadd(values[0], product, flags=["contract"])

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), write


@_gives_two_numbers
def sums(_: Context, a: Vector, b: Vector) -> tuple[Signature, _Writer]:
    """Returns the sum of each vector's numbers. Two at once take no longer than one."""
    pair = types.UniTuple(types.float32, 2)

    def write(context: BaseContext, code: ir.IRBuilder, _: Signature, values: _Values) -> ir.Value:
        def added(x: ir.Value, y: ir.Value, left: list[int], right: list[int]) -> ir.Value:
            return code.fadd(_picked(code, x, y, left), _picked(code, x, y, right))

        # From here on the even places hold parts of the first sum, and the odd ones of the second.
        halves = [
            [n for k in range(first, first + WIDTH // 2) for n in (k, WIDTH + k)]
            for first in (0, WIDTH // 2)
        ]
        two, width = added(values[0], values[1], *halves), WIDTH
        while (width := width // 2) > 1:
            two = added(two, two, [*range(width)], [*range(width, 2 * width)])
        return context.make_tuple(
            code, pair, [code.extract_element(two, _INDEX(k)) for k in (0, 1)]
        )

    return pair(_VECTOR, _VECTOR), write


def _address(
    context: BaseContext, code: ir.IRBuilder, kind: types.Array, values: _Values
) -> ir.Value:
    """Returns a pointer to the vector at an index of an array, which are the first two `values`."""
    if (kind.dtype, kind.layout) != (types.float32, "C"):
        raise TypeError(f"A vector needs float32 numbers that lie side by side, not {kind}.")
    array = context.make_array(kind)(context, code, values[0])
    first = cgutils.get_item_pointer(
        context, code, kind, array, cgutils.unpack_tuple(code, values[1])
    )
    return code.bitcast(first, _REGISTER.as_pointer())


def _picked(code: ir.IRBuilder, x: ir.Value, y: ir.Value, places: list[int]) -> ir.Value:
    """Returns a vector of the numbers at `places`, which count through `x` and then `y`."""
    return code.shuffle_vector(x, y, ir.Constant(ir.VectorType(_INDEX, len(places)), places))
