"""The model inside a kernel, and the check that its machine code gives PyTorch's answers."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch

from ...compiler import CannotCompile, Program, cpu, primitives
from ...compiler.code import Array, Code
from ...compiler.lanes import F64, Lanes, fma
from ...compiler.primitives import Slots
from ...compiler.tracer import given_parts
from ...dynamics.model import Model
from .plan import KernelSpec

KERNELS_KEPT = 256


def answer(
    code: Code,
    plan: KernelSpec,
    slots: Slots,
    state: Array,
    example: Lanes,
    origin: Lanes,
    size: Lanes,
    together: int = 1,
) -> None:
    """Ask the model, whose fields and noise are in `slots`, and move θ and the memory.

    `origin` is the number of the example at t = 0, and `size` is N as a float. `together` is as in
    `primitives.run`.
    """
    frame, at = plan.program.frame, plan.layout
    if "t" in plan.reads:
        slots[frame.t.start] = (example - origin) / size
    if "counts" in plan.reads:
        slots[frame.counts.start] = example.to(F64)
        slots[frame.counts.start + 1] = (example - origin).to(F64)
    for source, target in ((at.scalars, frame.scalars), (at.memory, frame.memory)):
        for j in code.loop(len(target)):
            slots[target.start + j] = state[source.start + j]
    primitives.run(code, plan.program, slots, together)
    for j in code.loop(len(frame.scalar_change)):
        g = slots[frame.scalar_change.start + j]
        state[at.scalars.start + j] = fma(g, 1.0 / size, state[at.scalars.start + j])
    for j in code.loop(len(frame.memory)):
        state[at.memory.start + j] = slots[frame.next_memory.start + j]


def answer_samples(code: Code, program: Program, samples: Array, count: Lanes) -> None:
    for row in code.rolled(0, count):
        primitives.run(code, program, samples + row * len(program.constants))


@lru_cache(KERNELS_KEPT)
def sample_kernel(program: Program) -> cpu.Kernel:
    def kernel(code: Code, samples: Array, count: Lanes) -> None:
        answer_samples(code, program, samples, count)

    return cpu.Kernel(kernel, unrolls=False)


def check_answers(model: Model, program: Program, run: Callable[[np.ndarray, int], None]) -> None:
    """Raise unless `run(samples, count)`, which fills in `[count, slots]`, agrees with PyTorch."""
    given = torch.cat([part.flatten(1) for part in given_parts(model).values()], 1).cpu().numpy()
    samples = np.tile(program.constants, (len(given), 1))
    samples[:, : given.shape[1]] = given
    run(samples, len(samples))
    update = model.sample_update
    for slots, part in zip(program.frame[-len(update) :], update, strict=True):
        if slots:
            expected = torch.as_tensor(part).cpu().double().numpy()
            expected = expected.reshape(len(expected), -1) if expected.ndim > 2 else expected
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            # A rule may call a function in float32, which torch computes less exactly.
            if not np.allclose(samples[:, slots], expected, 1e-5, 1e-6 * scale + 1e-14, True):
                raise CannotCompile(
                    "its compiled code does not give the answers that PyTorch gives"
                )
