"""The time to draw one normal and do nothing else, with each engine's own generator."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch

from torchonline.engines.compiled import native
from torchonline.engines.compiled.kernels.cpu import call
from torchonline.engines.compiled.kernels.weights_inputs import gaussian_input
from torchonline.engines.compiled.kernels.weights_loop import read_job, read_layout
from torchonline.engines.compiled.layouts import BLOCK, Job, Layout, input_room
from torchonline.engines.compiled.team import aligned_zeros

_PAIRS, _SIZE = 7, 2048


def _draw_repeatedly(address: int) -> None:
    job = read_job(address)
    for example in range(job.example):
        if job.draw:
            call(job.draw, address)
        else:
            room = job.scratch + 8 * input_room(_SIZE, 0)
            gaussian_input(job, read_layout(job.layout), np.uint64(example), room)


@cache
def _compiled() -> native.Native:
    return native._load(native._compile(_draw_repeatedly))


def _seconds(repeats: int, draw: int) -> float:
    sizes = {"size": _SIZE, "pairs": _PAIRS, "z_chi_square": 2 * _PAIRS, "freedom": _SIZE}
    layout, scratch = (
        np.array(Layout(**dict.fromkeys(Layout._fields, 0) | sizes)),
        aligned_zeros(4096),
    )
    given = {
        "example": repeats,
        "draw": draw,
        "layout": layout.ctypes.data,
        "scratch": scratch.ctypes.data,
    }
    job, kernel = np.array(Job(**dict.fromkeys(Job._fields, 0) | given)), _compiled()
    began = time.perf_counter()
    kernel.call(job.ctypes.data)
    return time.perf_counter() - began


def overlap_normal(repeats: int = 200_000) -> float:
    return _seconds(repeats, native.draw_block().address) / (repeats * 2 * _PAIRS * BLOCK)


def weights_normal(repeats: int = 100_000) -> float:
    return _seconds(repeats, 0) / (repeats * _SIZE)


def torch_normal(count: int = 2**18, repeats: int = 50) -> float:
    out, began = torch.empty(count), time.perf_counter()
    for _ in range(repeats):
        out.normal_()
    return (time.perf_counter() - began) / (repeats * count)


def on_threads(threads: int) -> float:
    """Threads that share nothing and never wait: the most that this machine's cores give."""
    _compiled()
    with ThreadPoolExecutor(threads) as pool:
        return max(pool.map(overlap_normal, [2_000_000 // threads] * threads)) / threads
