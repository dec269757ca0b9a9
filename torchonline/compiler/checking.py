"""Compares machine code with torch on made-up examples. No kernel is used before it has passed."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch

from . import cpu, primitives
from .code import KERNELS_KEPT, Code
from .lanes import Array, Lanes
from .program import CannotCompile, Program
from .tracer import Traceable, given_parts


def check_answers(found: np.ndarray, expected: np.ndarray) -> None:
    """Raise unless `found` is torch's `expected`. Numbers along the last axis have one scale."""
    if (found == expected).all():
        return
    scales = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(-1, keepdims=True)
    # The user's code may call a function in float32, which torch computes less exactly.
    if not np.allclose(found, expected, 1e-5, 1e-6 * scales + 1e-14, equal_nan=True):
        raise CannotCompile("its compiled code does not give the answers that PyTorch gives")


def sample_slots(lesson: Traceable, program: Program) -> np.ndarray:
    """The program's slots, `[examples, slots]`, with the sample examples and torch's answers."""
    slots = program.constants[None].repeat(len(lesson.sample.field), 0)
    parts = *given_parts(lesson).values(), *lesson.sample_update
    for place, part in zip(program.frame, parts, strict=True):
        if place:
            numbers = torch.as_tensor(part, dtype=torch.float64).cpu().numpy()
            numbers = numbers.reshape(len(slots), -1) if numbers.ndim > 2 else numbers
            slots[:, place.start : place.stop] = numbers
    return slots


def check_program(lesson: Traceable, program: Program, run: Callable[[np.ndarray], None]) -> None:
    """Raise unless `run` fills in torch's answers, given the `sample_slots` without them."""
    expected, frame = sample_slots(lesson, program), program.frame
    found = expected.copy()
    found[:, frame.outputs] = 0
    run(found)
    for place in filter(None, frame[-len(lesson.sample_update) :]):
        check_answers(found[:, place].ravel(), expected[:, place].ravel())


def answer_samples(code: Code, program: Program, samples: Array, count: Lanes) -> None:
    """Write code that runs `program` on each of `count` rows of slots."""
    for row in code.rolled(0, count):
        primitives.run(code, program, samples + row * len(program.constants))


@lru_cache(KERNELS_KEPT)
def run_alone(program: Program) -> Callable[[np.ndarray], None]:
    """A `run` for `check_program`, for a kernel that cannot be asked about single examples."""

    def source(code: Code, samples: Array, count: Lanes) -> None:
        answer_samples(code, program, samples, count)

    kernel = cpu.CpuKernel(source, unrolls=False)
    return lambda slots: kernel(slots, len(slots))
