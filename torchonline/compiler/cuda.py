"""Compiles a kernel to PTX, and runs it on a GPU. No other code talks to CUDA's driver."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .code import ENTRY, Code
from .cpu import LLVM_LOCK
from .lanes import I32, I64, Lanes
from .program import CannotCompile

_OLDEST_CARD = "sm_70"  # the driver translates PTX for any newer one
_THREADS = 64


class CannotUseDevice(CannotCompile):
    """The GPU cannot run compiled code, through no fault of the rule. The message says why."""


def why_not_installed() -> str | None:
    """What the compiled back end lacks on a GPU, with the command that installs it; or None."""
    if torch.version.hip is not None:
        return "the compiled back end runs only on NVIDIA's GPUs, and this torch is built for AMD's"
    try:
        import cuda.bindings.driver  # noqa: F401

        _maths_library()
    except (ImportError, RuntimeError):
        return (
            "the compiled back end needs cuda-bindings and NVIDIA's libdevice on a GPU; "
            'run pip install ".[cuda]" in your clone of torchonline'
        )
    return None


def thread_number(code: Code) -> Lanes:
    """The number of the thread that runs the kernel, counted over all blocks."""
    block, size, thread = (
        code.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", [], I32).to(I64)
        for name in ("ctaid", "ntid", "tid")
    )
    return block * size + thread


@cache
def _maths_library() -> bytes:
    """NVIDIA's libdevice as LLVM bitcode, from a wheel, from conda or from a CUDA toolkit."""
    from cuda.pathfinder import find_bitcode_lib

    return Path(find_bitcode_lib("device")).read_bytes()


def to_ptx(source: Callable[..., None], unrolls: bool) -> str:
    """The kernel `source` in NVIDIA's portable assembly language."""
    import llvmlite.binding as llvm

    code = Code(unrolls, maths_prefix="__nv_")
    code.define_entry(source, "ptx_kernel")
    with LLVM_LOCK, ExitStack() as opened:  # a module must be freed before its context
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
        machine = target.create_target_machine(cpu=_OLDEST_CARD, opt=3, codemodel="default")
        context = llvm.create_context()
        module = opened.enter_context(llvm.parse_assembly(str(code), context))
        maths = opened.enter_context(llvm.parse_bitcode(_maths_library(), context))
        for part in (module, maths):
            part.triple, part.data_layout = machine.triple, str(machine.target_data)
        module.link_in(maths)
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != ENTRY:
                value.linkage = "internal"  # so that what is not called is dropped
        builder = llvm.create_pass_builder(machine, llvm.PipelineTuningOptions(speed_level=3))
        builder.getModulePassManager().run(module, builder)
        return machine.emit_assembly(module)


class CudaKernel:
    """The function `source`, loaded on a GPU.

    It takes an integer for each `Lanes`, and a tensor on `device` for each `Array`.
    """

    def __init__(self, source: Callable[..., None], unrolls: bool, device: torch.device) -> None:
        self._device = device
        with _context(device) as driver:
            image = to_ptx(source, unrolls).encode() + b"\0"
            module = _checked(driver.cuModuleLoadData(image))
            self._function = _checked(driver.cuModuleGetFunction(module, ENTRY.encode()))

    def __call__(self, threads: int, *arguments: Tensor | int) -> None:
        """Queue at least this many threads on torch's current stream."""
        values = tuple(x.data_ptr() if isinstance(x, Tensor) else int(x) for x in arguments)
        stream = torch.cuda.current_stream(self._device).cuda_stream
        grid, block = (-(-threads // _THREADS), 1, 1), (_THREADS, 1, 1)
        typed = (values, (ctypes.c_int64,) * len(values))
        with _context(self._device) as driver:
            _checked(driver.cuLaunchKernel(self._function, *grid, *block, 0, stream, typed, 0))


@cache
def _primary_context(index: int) -> Any:
    """The device's primary CUDA context, which torch uses too."""
    from cuda.bindings import driver

    _checked(driver.cuInit(0))
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))


@contextmanager
def _context(device: torch.device) -> Iterator[Any]:
    from cuda.bindings import driver

    _checked(driver.cuCtxPushCurrent(_primary_context(device.index)))
    try:
        yield driver
    finally:
        driver.cuCtxPopCurrent()


def _checked(answer: tuple) -> Any:
    """The result of a driver call, which returns a status and then its result. A failure raises."""
    if answer[0]:
        raise RuntimeError(f"CUDA's driver answered {answer[0]!r}")
    return answer[-1]
