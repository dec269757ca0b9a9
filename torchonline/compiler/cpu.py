"""Compiles a kernel for this processor. The machine code is kept in memory only."""

import ctypes
import inspect
import math
import os
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from .._support.reproducibility import fork_safe_lock
from .code import ENTRY, Code

LLVM_LOCK = fork_safe_lock()  # the fits of a sweep compile side by side


class CpuKernel:
    """The machine code of the function `source`. Calling it releases the GIL.

    It takes an integer for each `Lanes`, and a NumPy array or another kernel for each `Array`.
    """

    def __init__(self, source: Callable[..., None], unrolls: bool) -> None:
        import llvmlite.binding as llvm

        code = Code(unrolls)
        code.define_entry(source)
        with LLVM_LOCK:
            machine, context, owner = _machine(), llvm.create_context(), None
            for text in code.modules():  # Ctrl-C is answered between them
                module = _closed_with(self, llvm.parse_assembly(text, context))
                module.triple, module.data_layout = machine.triple, str(machine.target_data)
                _promote_variables(module, machine)
                if owner is None:
                    owner = _closed_with(self, llvm.create_mcjit_compiler(module, machine))
                else:
                    owner.add_module(module)
                owner.finalize_object()
            assert owner is not None
            self.address = owner.get_function_address(ENTRY)
        count = len(inspect.signature(source).parameters) - 1
        self._call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)(self.address)

    def __call__(self, *arguments: "np.ndarray | CpuKernel | int") -> None:
        self._call(*map(_as_integer, arguments))


def _promote_variables(module: Any, machine: Any) -> None:
    """Turn variables into registers. Kernels are written as they should run, so that is enough."""
    import llvmlite.binding as llvm

    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))


def _closed_with(kernel: CpuKernel, part: Any) -> Any:
    """Close an LLVM object when its kernel is freed.

    The cycle collector could free it after its LLVM context, which would crash.
    """
    weakref.finalize(kernel, part.close).atexit = False
    return part


def _as_integer(value: "np.ndarray | CpuKernel | int") -> int:
    if isinstance(value, np.ndarray):
        assert value.flags.c_contiguous
        return value.ctypes.data
    return value.address if isinstance(value, CpuKernel) else int(value)


@cache
def processor() -> tuple[str, str]:
    """The name and the features of the processor to compile for."""
    import llvmlite.binding as llvm

    if name := os.environ.get("TORCHONLINE_CPU"):
        return name, ""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def vector_lanes() -> int:
    """How many float64 one instruction is taken to work on."""
    return 8 if "+avx512f" in processor()[1] else 4


def _machine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=name, features=features, opt=2, jit=True)


def aligned_zeros(*shape: int) -> np.ndarray:
    """Float64 zeros that start on a cache line, and share no line with other threads' memory."""
    size = math.prod(shape)
    spacious = np.zeros(size + 32)
    start = -spacious.ctypes.data // 8 % 8 + 8
    return spacious[start : start + size].reshape(shape)
