"""The time to draw one normal and do nothing else, with each engine's own generator."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch

from torchonline.compiler.code import Array, Code, Lanes
from torchonline.compiler.cpu import CpuKernel, aligned_zeros
from torchonline.engines.compiled.inputs import InputMemory, gaussian_input
from torchonline.engines.compiled.random_numbers import BLOCK, draw_kernel

_PAIRS, _SIZE = 7, 2048


def _draw_blocks(code: Code, repeats: Lanes, scratch: Array, draw: Array, streams: Array) -> None:
    for example in code.loop(repeats):
        code.call_kernel(draw, scratch, streams, BLOCK, example, _PAIRS, 0, _SIZE)


def _draw_inputs(code: Code, repeats: Lanes, scratch: Array, size: Lanes) -> None:
    for example in code.loop(repeats):
        gaussian_input(code, InputMemory(size, scratch, scratch, size), example, 0)


@cache
def _compiled() -> tuple[CpuKernel, CpuKernel]:
    return CpuKernel(_draw_blocks, unrolls=False), CpuKernel(_draw_inputs, unrolls=False)


def _seconds(kernel: CpuKernel, repeats: int, *arguments: np.ndarray | CpuKernel | int) -> float:
    scratch, began = aligned_zeros(4096), time.perf_counter()
    kernel(repeats, scratch, *arguments)
    return time.perf_counter() - began


def overlap_normal(repeats: int = 200_000) -> float:
    seconds = _seconds(_compiled()[0], repeats, draw_kernel(), np.arange(BLOCK))
    return seconds / (repeats * 2 * _PAIRS * BLOCK)


def weights_normal(repeats: int = 100_000) -> float:
    return _seconds(_compiled()[1], repeats, _SIZE) / (repeats * _SIZE)


def torch_normal(count: int = 2**18, repeats: int = 50) -> float:
    out, began = torch.empty(count), time.perf_counter()
    for _ in range(repeats):
        out.normal_()
    return (time.perf_counter() - began) / (repeats * count)


def on_threads(threads: int) -> float:
    """Threads that share nothing and never wait: the most that this machine's cores give."""
    overlap_normal(1)  # compiles
    with ThreadPoolExecutor(threads) as pool:
        return max(pool.map(overlap_normal, [2_000_000 // threads] * threads)) / threads
