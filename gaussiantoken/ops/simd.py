"""A numba type for 16 float32 lanes in SIMD registers, which LLVM maps to any CPU's vector width.

numba vectorizes only loops, and its run-time checks cost more than a loop over 16 values. The operators +, - and *
take two vectors, or a vector and a float32. numba's cache does not notice changes in this file: after one, delete it.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

intrinsic: Any = extending.intrinsic  # its stub keeps the `typing_context` parameter, which callers do not pass

LANE_COUNT = 16
FLOATS, INTEGERS = ir.VectorType(ir.FloatType(), LANE_COUNT), ir.VectorType(ir.IntType(32), LANE_COUNT)
# Powers of two under 2^-40 become zero: denormal numbers are very slow on some processors.
MIN_EXPONENT = -40.0
# The Taylor series of 2^x, from the highest order, which is accurate to 2e-7 within +-0.5.
EXP2_COEFFICIENTS = [math.log(2) ** order / math.factorial(order) for order in range(6, -1, -1)]
ROUNDING_OFFSET = 1.5 * 2**23  # a float32 of this size holds its nearest integer in its lowest bits
# This allows fused multiply-add. An instruction without flags would get those of its kernel, which allow reassociation.
FUSE = ("contract",)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("float32x16")


VECTOR = VectorType()


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, FLOATS)


def _shuffle_lanes(builder: Any, value: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(value, value, ir.Constant(ir.VectorType(ir.IntType(32), len(indices)), indices))


def _to_vector(builder: Any, value: Any) -> Any:
    if value.type == FLOATS:
        return value
    return _shuffle_lanes(builder, builder.insert_element(FLOATS(None), value, ir.IntType(32)(0)), [0] * LANE_COUNT)


def _get_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, FLOATS.as_pointer()), [index])


def _is_float_array(array: Any) -> bool:
    return array.dtype == types.float32 and array.layout == "C"


@intrinsic
def load_vector(typing_context: Any, array: Any, index: Any) -> Any:
    """Return the `index`th 16 values of a contiguous float32 `array` of any shape. There is no bounds check."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_pointer(context, builder, array, *arguments), align=4)

    return (VECTOR(array, types.int64), generate) if _is_float_array(array) else None


@intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write the values that `load_vector` reads."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _get_pointer(context, builder, array, *arguments[:2]), align=4)

    return (types.none(array, types.int64, VECTOR), generate) if _is_float_array(array) else None


@intrinsic
def make_zero_vector(typing_context: Any) -> Any:
    return VECTOR(), lambda *arguments: FLOATS(None)


@intrinsic
def sum_lanes(typing_context: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (total,) = arguments
        while half := total.type.count // 2:
            halves = (_shuffle_lanes(builder, total, [*range(start, start + half)]) for start in (0, half))
            total = builder.fadd(*halves, flags=FUSE)
        return builder.extract_element(total, cgutils.int32_t(0))

    return types.float32(VECTOR), generate


@intrinsic
def compute_exp2(typing_context: Any, vector: Any) -> Any:
    """Return 2^x for each x of at most 0, as 2^round(x) times a polynomial of the remainder. NaN is propagated."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_negligible = builder.fcmp_ordered("<", arguments[0], FLOATS(MIN_EXPONENT))
        shifted = builder.fadd(arguments[0], FLOATS(ROUNDING_OFFSET), flags=FUSE)
        remainder = builder.fsub(arguments[0], builder.fsub(shifted, FLOATS(ROUNDING_OFFSET), flags=FUSE), flags=FUSE)
        series = FLOATS(EXP2_COEFFICIENTS[0])
        for coefficient in EXP2_COEFFICIENTS[1:]:
            series = builder.fadd(builder.fmul(series, remainder, flags=FUSE), FLOATS(coefficient), flags=FUSE)
        exponent = builder.shl(builder.add(builder.bitcast(shifted, INTEGERS), INTEGERS(127)), INTEGERS(23))
        return builder.select(is_negligible, FLOATS(None), builder.fmul(series, builder.bitcast(exponent, FLOATS)))

    return VECTOR(VECTOR), generate


def _overload_operator(function: Any, instruction: str) -> None:
    @intrinsic
    def apply_instruction(typing_context: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*(_to_vector(builder, value) for value in arguments), flags=FUSE)

        return VECTOR(left, right), generate

    @overload(function)
    def select_implementation(left, right):  # type: ignore[no-untyped-def]
        if VECTOR in (left, right) and {left, right} <= {VECTOR, types.float32}:
            return lambda left, right: apply_instruction(left, right)


for _function, _instruction in ((operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul")):
    _overload_operator(_function, _instruction)
