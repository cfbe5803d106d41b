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
# A sum along a row runs in a group of eight places, so that its rounding is the same at any width.
GROUP = 8
GROUPS = WIDTH // GROUP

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
_gives_numbers = cast(Callable[[object], Callable[..., Sequence[float]]], extending.intrinsic)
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


@_gives_vector
def load_of_rows(
    _: Context, array: types.Array, index: types.UniTuple
) -> tuple[Signature, _Writer]:
    """Loads a group from `array[index]` on, and each further group from the next row."""

    def write(context: BaseContext, code: ir.IRBuilder, _: Signature, values: _Values) -> ir.Value:
        row = code.extract_value(values[1], 0)
        below = code.insert_value(values[1], code.add(row, row.type(GROUPS - 1)), 0)
        a, b = (_load_group(context, code, array, [values[0], at]) for at in (values[1], below))
        return _picked(code, a, b, [*range(WIDTH)])

    return _VECTOR(array, index), write


@_gives_vector
def load_in_each_group(
    _: Context, array: types.Array, index: types.UniTuple
) -> tuple[Signature, _Writer]:
    def write(context: BaseContext, code: ir.IRBuilder, _: Signature, values: _Values) -> ir.Value:
        group = _load_group(context, code, array, values)
        return _picked(code, group, group, [*range(GROUP)] * GROUPS)

    return _VECTOR(array, index), write


@_gives_numbers
def sums(_: Context, a: Vector, b: Vector) -> tuple[Signature, _Writer]:
    """Returns the sum of each group of `a`, and then that of each group of `b`."""
    numbers = types.UniTuple(types.float32, 2 * GROUPS)

    def write(context: BaseContext, code: ir.IRBuilder, _: Signature, values: _Values) -> ir.Value:
        def added(x: ir.Value, y: ir.Value, places: list[int], distance: int) -> ir.Value:
            partners = [place + distance for place in places]
            return code.fadd(_picked(code, x, y, places), _picked(code, x, y, partners))

        # Each group shrinks to four numbers, to two, and to one.
        fours = added(values[0], values[1], [n for n in range(2 * WIDTH) if n % 4 < 2], 2)
        twos = added(fours, fours, [n for n in range(WIDTH) if n % 4 < 2], 2)
        ones = added(twos, twos, [*range(0, WIDTH // 2, 2)], 1)
        each = [code.extract_element(ones, _INDEX(k)) for k in range(len(numbers))]
        return context.make_tuple(code, numbers, each)

    return numbers(_VECTOR, _VECTOR), write


def _load_group(
    context: BaseContext, code: ir.IRBuilder, kind: types.Array, values: _Values
) -> ir.Value:
    group = ir.VectorType(ir.FloatType(), GROUP)
    return code.load(
        code.bitcast(_address(context, code, kind, values), group.as_pointer()), align=4, typ=group
    )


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
