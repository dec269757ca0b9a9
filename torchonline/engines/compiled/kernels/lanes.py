"""A Numba type for one number in each of several replicas, and pointers to runs of them.

Kernels read like scalar code and compile to vector instructions at any width, which LLVM's own
vectoriser does not do reliably. `lane_operations.py` has their arithmetic.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class Lanes(types.Type):
    def __init__(self, element: Any, width: int) -> None:
        self.element, self.width = element, width
        super().__init__(f"Lanes({element}, {width})")


class LanePointer(types.Type):
    """`pointer[i]` is the lanes that start `i * stride` numbers in."""

    def __init__(self, lanes: Lanes, stride: int) -> None:
        self.lanes, self.stride = lanes, stride
        super().__init__(f"LanePointer({lanes}, {stride})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.element).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.width))


@register_model(LanePointer)
class _LanePointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: LanePointer) -> None:
        element = manager.lookup(pointer.lanes.element).get_value_type()
        super().__init__(manager, pointer, element.as_pointer())


def widen(context: Any, builder: Any, value: Any, kind: Any, lanes: Lanes) -> Any:
    """`value` as it is if it is lanes already, and otherwise repeated in each."""
    if isinstance(kind, Lanes):
        return value
    nothing, scalar = (
        context.get_value_type(lanes)(None),
        context.cast(builder, value, kind, lanes.element),
    )
    first = builder.insert_element(nothing, scalar, _INT32(0))
    return builder.shuffle_vector(first, nothing, ir.VectorType(_INT32, lanes.width)(None))


def lane_by_lane(builder: Any, compute: Callable[..., Any], *values: Any) -> Any:
    result = values[0].type(None)
    for lane in map(_INT32, range(result.type.count)):
        scalar = compute(*(builder.extract_element(value, lane) for value in values))
        result = builder.insert_element(result, scalar, lane)
    return result


@type_callable(operator.getitem)
def _type_load(context: Any) -> Any:
    def typer(pointer: Any, index: Any) -> Any:
        if isinstance(pointer, LanePointer) and isinstance(index, types.Integer):
            return pointer.lanes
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
    return builder.bitcast(address, context.get_value_type(pointer.lanes).as_pointer())


@lower_builtin(operator.getitem, LanePointer, types.Integer)
def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load(_address(context, builder, signature, values), align=4)


@lower_builtin(operator.getitem, types.CPointer, Lanes)
def _gather(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    def fetch(index: Any) -> Any:
        return builder.load(builder.gep(values[0], [builder.fptosi(index, _INT64)]))

    return lane_by_lane(builder, fetch, values[1])


@lower_builtin(operator.setitem, LanePointer, types.Integer, types.Any)
def _store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = widen(context, builder, values[2], signature.args[2], signature.args[0].lanes)
    builder.store(value, _address(context, builder, signature, values), align=4)
    return context.get_dummy_value()
