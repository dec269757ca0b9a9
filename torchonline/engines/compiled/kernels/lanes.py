"""A Numba type for one float64 in each of several replicas, and pointers to runs of them.

Kernels read like scalar code and compile to vector instructions at any width. No fast-math flag
is set and every fused multiply-add is explicit, so a replica's bits do not depend on the width.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from . import primitives

_DOUBLE, _INT32, _INT64 = ir.DoubleType(), ir.IntType(32), ir.IntType(64)


class Lanes(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Lanes({width})")


class LanePointer(types.Type):
    """`pointer[i]` is the `width` numbers that start `i * stride` numbers in."""

    def __init__(self, width: int, stride: int) -> None:
        self.width, self.stride = width, stride
        super().__init__(f"LanePointer({width}, {stride})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(_DOUBLE, lanes.width))


@register_model(LanePointer)
class _LanePointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: LanePointer) -> None:
        super().__init__(manager, pointer, _DOUBLE.as_pointer())


def _widen(context: Any, builder: Any, value: Any, kind: Any, width: int) -> Any:
    if isinstance(kind, Lanes):
        return value
    vector = ir.VectorType(_DOUBLE, width)
    first = builder.insert_element(
        vector(None), context.cast(builder, value, kind, types.float64), _INT32(0)
    )
    return builder.shuffle_vector(first, vector(None), ir.VectorType(_INT32, width)(None))


def _on_lanes(function: Any, emit: Callable[..., Any]) -> None:
    """Define `function` wherever an argument is lanes; plain numbers among them are repeated."""

    def result_type(kinds: Any) -> Lanes | None:
        kinds = [kind for kind in kinds if kind is not None]
        if all(isinstance(kind, Lanes | types.Number | types.Boolean) for kind in kinds):
            return next((kind for kind in kinds if isinstance(kind, Lanes)), None)
        return None

    def implement(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        width = signature.return_type.width
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_widen(context, builder, *pair, width) for pair in pairs))

    count = emit.__code__.co_argcount - 1
    typers: dict[int, Callable] = {
        1: lambda a: result_type([a]),
        2: lambda a, b: result_type([a, b]),
        3: lambda a, b, c: result_type([a, b, c]),
    }
    type_callable(function)(lambda context: typers[count])
    for mask in range(1, 2**count):
        kinds = [Lanes if mask >> place & 1 else types.Number for place in range(count)]
        lower_builtin(function, *kinds)(implement)


def _constant(like: Any, value: float) -> Any:
    return like.type([value] * like.type.count)


def _llvm(builder: Any, name: str, *values: Any) -> Any:
    vector = values[0].type
    kind = ir.FunctionType(vector, [vector] * len(values))
    function = cgutils.get_or_insert_function(
        builder.module, kind, f"llvm.{name}.v{vector.count}f64"
    )
    return builder.call(function, values)


def _lane_by_lane(builder: Any, compute: Callable[..., Any], *values: Any) -> Any:
    result = values[0].type(None)
    for lane in map(_INT32, range(result.type.count)):
        scalar = compute(*(builder.extract_element(value, lane) for value in values))
        result = builder.insert_element(result, scalar, lane)
    return result


def _libm(builder: Any, name: str, *values: Any) -> Any:
    kind = ir.FunctionType(_DOUBLE, [_DOUBLE] * len(values))
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return _lane_by_lane(builder, lambda *scalars: builder.call(function, scalars), *values)


def _compare(builder: Any, symbol: str, a: Any, b: Any) -> Any:
    test = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
    return builder.select(test(symbol, a, b), _constant(a, 1.0), _constant(a, 0.0))


def _exp(builder: Any, x: Any) -> Any:
    """2ⁿ exp(r) with |r| ≤ ln 2 / 2, by Taylor's series: libm would take one lane at a time."""
    for symbol, limit in (("<", -760.0), (">", 720.0)):
        x = builder.select(
            builder.fcmp_ordered(symbol, x, _constant(x, limit)), _constant(x, limit), x
        )
    magic = _constant(x, 1.5 * 2**52)  # adding it leaves the nearest integer in the lowest bits
    shifted = _llvm(builder, "fmuladd", x, _constant(x, 1 / math.log(2)), magic)
    n = builder.fsub(shifted, magic)
    for part_of_ln2 in (0.6931471803691238, 1.9082149292705877e-10):
        x = _llvm(builder, "fmuladd", n, _constant(x, -part_of_ln2), x)
    total = _constant(x, 1 / math.factorial(12))
    for order in range(11, -1, -1):
        total = _llvm(builder, "fmuladd", total, x, _constant(x, 1 / math.factorial(order)))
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


def _binary(emit: Callable[..., Any], name: str) -> Callable[..., Any]:
    return lambda builder, a, b: emit(builder, name, a, b)


def _unary(emit: Callable[..., Any], name: str) -> Callable[..., Any]:
    return lambda builder, a: emit(builder, name, a)


def _instruction(builder: Any, name: str, *values: Any) -> Any:
    return getattr(builder, name)(*values)


def _where(builder: Any, condition: Any, yes: Any, no: Any) -> Any:
    return builder.select(builder.fcmp_unordered("!=", condition, _constant(yes, 0.0)), yes, no)


for _name, _code in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _on_lanes(getattr(operator, _name), _binary(_instruction, _code))
for _name, _code in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _on_lanes(getattr(operator, _name), _binary(_compare, _code))
for _name in ("sqrt", "fabs", "floor"):
    _on_lanes(getattr(primitives, _name), _unary(_llvm, _name))
for _name in ("expm1", "log", "log1p", "sin", "cos"):
    _on_lanes(getattr(primitives, _name), _unary(_libm, _name))
_on_lanes(primitives.atan2, _binary(_libm, "atan2"))
_on_lanes(primitives.power, _binary(_libm, "pow"))
_on_lanes(primitives.fma, lambda builder, a, b, c: _llvm(builder, "fmuladd", a, b, c))
_on_lanes(primitives.where, _where)
_on_lanes(primitives.exp, _exp)
_on_lanes(operator.neg, _unary(_instruction, "fneg"))


@type_callable(operator.getitem)
def _type_load(context: Any) -> Any:
    def typer(pointer: Any, index: Any) -> Any:
        if isinstance(pointer, LanePointer) and isinstance(index, types.Integer):
            return Lanes(pointer.width)
        is_gather = pointer == types.CPointer(types.float64) and isinstance(index, Lanes)
        return index if is_gather else None

    return typer


@type_callable(operator.setitem)
def _type_store(context: Any) -> Any:
    return lambda pointer, index, value: types.none if isinstance(pointer, LanePointer) else None


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer = signature.args[0]
    index = context.cast(builder, values[1], signature.args[1], types.int64)
    address = builder.gep(values[0], [builder.mul(index, _INT64(pointer.stride))])
    return builder.bitcast(address, ir.VectorType(_DOUBLE, pointer.width).as_pointer())


@lower_builtin(operator.getitem, LanePointer, types.Integer)
def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load(_address(context, builder, signature, values), align=8)


@lower_builtin(operator.getitem, types.CPointer, Lanes)
def _gather(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    def fetch(index: Any) -> Any:
        return builder.load(builder.gep(values[0], [builder.fptosi(index, _INT64)]))

    return _lane_by_lane(builder, fetch, values[1])


@lower_builtin(operator.setitem, LanePointer, types.Integer, types.Any)
def _store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = _widen(context, builder, values[2], signature.args[2], signature.args[0].width)
    builder.store(value, _address(context, builder, signature, values), align=8)
    return context.get_dummy_value()
