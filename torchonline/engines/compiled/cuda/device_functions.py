"""The CPU kernel's own Python functions, and a lowered rule, as CUDA device functions."""

import dis
import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import numba.cuda
import numpy as np

from ..kernels import functions, overlap_step, primitives, random_numbers

# Numba's own annotations describe neither numba-cuda nor code inside a kernel.
cuda: Any = numba.cuda
_SIMULATED = bool(vars(numba.config)["ENABLE_CUDASIM"])
_SHARED = (primitives, functions, random_numbers, overlap_step)


def inlined(function: Callable) -> Callable:
    """Only inlined code sees the sizes as constants, and so keeps the slots in registers."""
    if _SIMULATED:  # the simulator calls plain Python
        return function
    return cuda.jit(device=True, forceinline=True)(function)


@cache
def shared(function: Any) -> Callable:
    """A copy of `function` that calls device functions where the original calls Python ones."""
    if function is primitives.floor and not _SIMULATED:
        from numba.cuda import libdevice

        return libdevice.floor  # x // 1.0 would call fmod, and be NaN at infinity
    scope = dict(function.__globals__)
    for name in {op.argval for op in dis.get_instructions(function) if op.opname == "LOAD_GLOBAL"}:
        if inspect.isfunction(scope.get(name)) and inspect.getmodule(scope[name]) in _SHARED:
            scope[name] = shared(scope[name])
    return inlined(FunctionType(function.__code__, scope, None, function.__defaults__))


def from_source(source: str, name: str, **more: Any) -> Callable:
    """The function `name` of `source`, which may call whatever a lowered rule may."""
    scope: dict[str, Any] = {"np": np, **more}
    for module in (primitives, functions):
        for key, value in inspect.getmembers(module, inspect.isfunction):
            if inspect.getmodule(value) in _SHARED:
                scope[key] = shared(value)
    exec(source, scope)
    return inlined(scope[name])
