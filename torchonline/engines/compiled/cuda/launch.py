"""The only code that talks to a real device through Numba."""

import importlib.util
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

_THREADS = 64
_FEWEST_BLOCKS = 128  # Numba warns of smaller grids; a spare block returns at once
_lock = threading.Lock()  # a first launch compiles, and the fits of a sweep may share a kernel


def why_not_launchable() -> str | None:
    if importlib.util.find_spec("numba_cuda") is None:
        return (
            "the compiled back end needs numba-cuda on a GPU; "
            'run pip install ".[cuda]" in your clone of torchonline'
        )
    return None


@cache
def _compiled(kernel: Callable, device: torch.device) -> Any:
    """For each device, since cards may differ in architecture."""
    from .device_functions import cuda

    return cuda.jit(kernel, lto=False)  # through PTX, which is what the tests read


def launch(kernel: Callable, memory: Tensor, *arguments: Tensor | int) -> None:
    """Queue a thread for each column of `memory`, on torch's current stream of its device."""
    from .device_functions import cuda

    device = memory.device
    blocks = max(_FEWEST_BLOCKS, -(-memory.shape[1] // _THREADS))
    with _lock, torch.cuda.device(device), cuda.gpus[device.index]:
        handle = torch.cuda.current_stream(device).cuda_stream
        stream = cuda.external_stream(handle) if handle else 0  # 0 is the default stream in both
        given = [
            cuda.as_cuda_array(value, sync=False) if isinstance(value, Tensor) else value
            for value in (memory, *arguments)
        ]
        _compiled(kernel, device)[blocks, _THREADS, stream](*given)
