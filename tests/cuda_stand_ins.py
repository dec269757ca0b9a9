"""Ways to run or compile the fused kernel without a GPU. Each replaces `launch.launch`."""

import ctypes
import re
from functools import cache
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
import torch
from numba import cuda

H100 = (9, 0)


def _on_host(arguments):
    return [value.numpy() if isinstance(value, torch.Tensor) else value for value in arguments]


def simulate(kernel, memory, *arguments):
    """Numba's simulator: the kernel's Python, with checked indices and a spare thread or two."""
    cuda.jit(kernel)[memory.shape[1] // 2 + 1, 2](*_on_host((memory, *arguments)))


def _signature(arguments):
    from numba.cuda.typing.typeof import typeof

    return tuple(typeof(value) for value in _on_host(arguments))


def pretend_h100(monkeypatch):
    """A device function asks the driver what to compile for."""
    card = SimpleNamespace(compute_capability=H100)
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: card)


def to_ptx(kernel, *arguments):
    return cuda.compile_ptx(kernel, _signature(arguments), cc=H100)[0]


_THREAD_REGISTERS = """
@thread = global i32 0
define i32 @gpu.tid.x() { %t = load i32, ptr @thread  ret i32 %t }
define i32 @gpu.ctaid.x() { ret i32 0 }
define i32 @gpu.ntid.x() { ret i32 1 }
"""


@cache
def _host_code(kernel, signature):
    from numba.cuda import compiler, types

    compiled = compiler.compile_cuda(kernel, types.void, signature, cc=H100, nvvm_options={})
    module = llvm.parse_assembly(_THREAD_REGISTERS)
    for text in compiled.library.llvm_strs:
        text = re.sub(r"^(target |!nvvm).*$", "", text, flags=re.MULTILINE)
        text = text.replace("llvm.nvvm.read.ptx.sreg.", "gpu.").replace("__nv_", "")  # to libm
        module.link_in(llvm.parse_assembly(text))
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    owner = llvm.create_mcjit_compiler(module, machine)
    owner.finalize_object()
    address = owner.get_function_address(compiled.fndesc.llvm_func_name)
    return address, ctypes.c_int32.from_address(owner.get_global_value_address("thread")), owner


def emulate(kernel, memory, *arguments):
    """What numba-cuda's compiler hands to NVVM, run on the CPU: its types, casts and all."""
    address, thread, _ = _host_code(kernel, _signature((memory, *arguments)))
    result = ctypes.c_int64()
    words = [ctypes.addressof(result)]
    for value in _on_host((memory, *arguments)):
        if isinstance(value, np.ndarray):  # Numba passes the fields of an array one by one
            words += [0, 0, value.size, value.itemsize, value.ctypes.data]
            words += [*value.shape, *value.strides]
        else:
            words.append(value)
    function = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * len(words))(address)
    for thread.value in range(memory.shape[1] + 1):
        assert function(*words) in (0, -2)  # Numba's codes for a normal return
