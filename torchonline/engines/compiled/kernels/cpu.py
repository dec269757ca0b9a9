"""How kernels become machine code on a CPU. They take one address, and need no Numba runtime."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload, register_jitable

from . import functions, lane_operations, overlap_step, primitives, random_numbers  # noqa: F401
from .lanes import LanePointer, Lanes

_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "forceinline": True,
}


def inlined(function: Callable) -> Callable:
    """Let kernels call `function`."""
    return register_jitable(no_cfunc_wrapper=True, **_OPTIONS)(function)


def own_functions(module: ModuleType) -> dict[str, Callable]:
    members = inspect.getmembers(module, inspect.isfunction)
    return {name: value for name, value in members if value.__module__ == module.__name__}


def _on_plain_numbers(function: Callable) -> Callable:
    return lambda *kinds: None if any(isinstance(kind, Lanes) for kind in kinds) else function


for _module in (functions, overlap_step, random_numbers):
    for _function in own_functions(_module).values():
        inlined(_function)
for _function in own_functions(primitives).values():
    overload(_function, jit_options=cast(Any, _OPTIONS), strict=False)(_on_plain_numbers(_function))


def _pointer_from_address(kind: Any) -> Callable:
    @intrinsic
    def pointer_at(typing_context: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(kind))

        return kind(types.int64), emit

    return pointer_at


floats_at = _pointer_from_address(types.CPointer(types.float64))
singles_at = _pointer_from_address(types.CPointer(types.float32))
integers_at = _pointer_from_address(types.CPointer(types.int64))
words_at = _pointer_from_address(types.CPointer(types.uint64))


def lane_pointer(width: int, stride: int, element: Any = types.float64) -> Callable:
    return _pointer_from_address(LanePointer(Lanes(element, width), stride))


def reader(layout: Any) -> Callable:
    """A function that reads a named tuple of integers from an address."""
    kind = types.NamedUniTuple(types.int64, len(layout._fields), layout)

    @intrinsic
    def read(typing_context: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.load(
                builder.inttoptr(values[0], context.get_value_type(kind).as_pointer())
            )

        return kind(types.int64), emit

    return read


def _call(typing_context: Any, function: Any, address: Any) -> Any:
    """Call the compiled function at `function` with `address`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [values[1].type])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [values[1]])
        return context.get_dummy_value()

    return types.none(types.int64, types.int64), emit


def _any_negative(typing_context: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        negative = builder.fcmp_ordered("<", values[0], values[0].type(None))
        mask = builder.bitcast(negative, ir.IntType(lanes.width))
        return builder.icmp_unsigned("!=", mask, mask.type(0))

    return types.boolean(lanes), emit


def _zeros(typing_context: Any, pointer: Any) -> Any:
    """Lanes of the kind that `pointer` holds."""
    return pointer.lanes(pointer), lambda context, *_: context.get_value_type(pointer.lanes)(None)


def _lane_sum(typing_context: Any, lanes: Any) -> Any:
    """Pairwise, in a fixed order."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        terms = [builder.extract_element(values[0], ir.IntType(32)(k)) for k in range(lanes.width)]
        while half := len(terms) // 2:
            terms = list(map(builder.fadd, terms[:half], terms[half:]))
        return terms[0]

    return lanes.element(lanes), emit


zeros: Callable = intrinsic(_zeros)
lane_sum: Callable = intrinsic(_lane_sum)
call: Callable = intrinsic(_call)
any_negative: Callable = intrinsic(_any_negative)


def rule_entry(source: str, width: int) -> Callable[[int], None]:
    """A lowered rule, for `width` replicas at once."""
    scope: dict[str, Any] = {"np": np, **own_functions(primitives), **own_functions(functions)}
    exec(source, scope)
    rule, slots_at = inlined(scope["rule"]), lane_pointer(width, width)
    return lambda address: rule(slots_at(address))


def compile_entry(entry: Callable[[int], None]) -> tuple[str, str]:
    """Optimised LLVM IR for `entry`, and the name of its C function in there."""
    compiled = numba.cfunc(types.void(types.int64), **_OPTIONS)(entry)
    return compiled.inspect_llvm(), compiled.native_name
