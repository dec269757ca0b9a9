"""Arithmetic on lanes: Python's operators, and every primitive.

No fast-math flag is set and each fused multiply-add is explicit, so NaN stays NaN and a replica's
bits do not depend on the width. Comparisons give 0.0 or 1.0.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from . import primitives
from .lanes import Lanes, lane_by_lane, widen

_DOUBLE, _INT64 = ir.DoubleType(), ir.IntType(64)


def _define(function: Any, count: int, emit: Callable[..., Any], **by_element: Callable) -> None:
    """`function` of `count` arguments, wherever one is lanes. Plain numbers are repeated."""

    def result_type(*kinds: Any) -> Lanes | None:
        lanes = {kind for kind in kinds if not isinstance(kind, types.Number)}
        return lanes.pop() if len(lanes) == 1 and isinstance(next(iter(lanes)), Lanes) else None

    def implement(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes, pairs = signature.return_type, zip(values, signature.args, strict=True)
        widened = (widen(context, builder, *pair, lanes) for pair in pairs)
        return by_element.get(lanes.element.name, emit)(builder, *widened)

    typers: dict[int, Callable] = {  # Numba reads the number of arguments off the signature
        1: lambda a: result_type(a),
        2: lambda a, b: result_type(a, b),
        3: lambda a, b, c: result_type(a, b, c),
    }
    type_callable(function)(lambda context: typers[count])
    for mask in range(1, 2**count):
        kinds = [Lanes if mask >> place & 1 else types.Number for place in range(count)]
        lower_builtin(function, *kinds)(implement)


def _define_conversion(function: Any, instruction: str, element: Any) -> None:
    def typer(value: Any) -> Lanes | None:
        return Lanes(element, value.width) if isinstance(value, Lanes) else None

    def implement(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(
            values[0], context.get_value_type(signature.return_type)
        )

    type_callable(function)(lambda context: typer)
    lower_builtin(function, Lanes)(implement)


def _instruction(name: str) -> Callable[..., Any]:
    return lambda builder, *values: getattr(builder, name)(*values)


def _constant(like: Any, value: float) -> Any:
    return like.type([value] * like.type.count)


def _llvm(name: str, builder: Any, *values: Any) -> Any:
    vector = values[0].type
    kind = ir.FunctionType(vector, [vector] * len(values))
    suffix = f"v{vector.count}{vector.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.{suffix}")
    return builder.call(function, values)


_fma = partial(_llvm, "fmuladd")


def _libm(name: str, builder: Any, *values: Any) -> Any:
    kind = ir.FunctionType(_DOUBLE, [_DOUBLE] * len(values))
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return lane_by_lane(builder, lambda *scalars: builder.call(function, scalars), *values)


def _exp(builder: Any, x: Any) -> Any:
    """2ⁿ exp(r) with |r| ≤ ln 2 / 2, by Taylor's series: libm would take one lane at a time."""
    for symbol, limit in (("<", -760.0), (">", 720.0)):
        x = builder.select(
            builder.fcmp_ordered(symbol, x, _constant(x, limit)), _constant(x, limit), x
        )
    magic = _constant(x, 1.5 * 2**52)  # adding it leaves the nearest integer in the lowest bits
    shifted = _fma(builder, x, _constant(x, 1 / math.log(2)), magic)
    n = builder.fsub(shifted, magic)
    for part_of_ln2 in (0.6931471803691238, 1.9082149292705877e-10):
        x = _fma(builder, n, _constant(x, -part_of_ln2), x)
    total = _constant(x, 1 / math.factorial(12))
    for order in range(11, -1, -1):
        total = _fma(builder, total, x, _constant(x, 1 / math.factorial(order)))
    # 2ⁿ in two factors, so that overflow and gradual underflow come out right.
    integers = ir.VectorType(_INT64, x.type.count)
    offset = builder.sub(builder.bitcast(shifted, integers), builder.bitcast(magic, integers))
    twice_biased = builder.add(offset, _constant(offset, 2 * 1023))
    half = builder.lshr(twice_biased, _constant(offset, 1))
    for exponent in (half, builder.sub(twice_biased, half)):
        total = builder.fmul(
            total, builder.bitcast(builder.shl(exponent, _constant(offset, 52)), x.type)
        )
    return total


def _compare(symbol: str, builder: Any, a: Any, b: Any) -> Any:
    test = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
    return builder.select(test(symbol, a, b), _constant(a, 1.0), _constant(a, 0.0))


def _where(builder: Any, condition: Any, yes: Any, no: Any) -> Any:
    return builder.select(builder.fcmp_unordered("!=", condition, _constant(yes, 0.0)), yes, no)


for _name in ("add", "sub", "mul"):
    _on_integers = _instruction(_name)
    _define(
        getattr(operator, _name),
        2,
        _instruction("f" + _name),
        int32=_on_integers,
        uint64=_on_integers,
    )
for _name in ("and_", "or_", "xor"):
    _define(getattr(operator, _name), 2, _instruction(_name))
for _name, _symbol in {
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}.items():
    _define(getattr(operator, _name), 2, partial(_compare, _symbol))
_define(operator.rshift, 2, _instruction("lshr"), int32=_instruction("ashr"))
_define(operator.lshift, 2, _instruction("shl"))
_define(operator.truediv, 2, _instruction("fdiv"))
_define(operator.neg, 1, _instruction("fneg"))

for _name in ("sqrt", "fabs", "floor"):
    _define(getattr(primitives, _name), 1, partial(_llvm, _name))
for _name in ("expm1", "log", "log1p", "sin", "cos"):
    _define(getattr(primitives, _name), 1, partial(_libm, _name))
_define(primitives.atan2, 2, partial(_libm, "atan2"))
_define(primitives.fmod, 2, partial(_libm, "fmod"))
_define(primitives.power, 2, partial(_libm, "pow"))
_define(primitives.fma, 3, _fma)
_define(primitives.where, 3, _where)
_define(primitives.exp, 1, _exp)

_define_conversion(primitives.as_single, "sitofp", types.float32)
_define_conversion(primitives.as_double, "fpext", types.float64)
_define_conversion(primitives.low_half, "trunc", types.int32)
_define_conversion(primitives.bits_of, "bitcast", types.int32)
_define_conversion(primitives.single_from_bits, "bitcast", types.float32)
_define_conversion(primitives.double_from_bits, "bitcast", types.float64)
