"""Evaluates a torch function along many intervals, in machine code where it compiles."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..._support.batches import in_whole_vectors
from ...compiler import Program, cpu, primitives
from ...compiler.checking import check_answers
from ...compiler.code import KERNELS_KEPT, LONGEST_UNROLLED, Code, LoopVariable
from ...compiler.lanes import F64, I64, Array, Lanes, where
from ...compiler.tracer import trace_function

_TORCH_BATCH = 2**12


class LineKernel:
    """Calls `function(own, shared, t)`, whose arguments and answer are `[batch, columns]`.

    Each *item* has its `own` numbers, and takes the `shared` ones from its owner. The samples are
    made-up arguments, in a batch whose length no other axis has.
    """

    def __init__(self, function: Callable[..., Tensor], samples: list[Tensor]) -> None:
        self._function, self._device = function, samples[0].device
        self._columns = function(*samples).shape[1]
        self._compiled: tuple[Program, cpu.CpuKernel] | None = None
        own, shared, t = (x.cpu().numpy() for x in samples)
        given = np.r_[own.T, t.T, np.nan * t.T], shared, np.arange(len(t)), np.zeros(1)
        expected = self(*given)[0]
        try:
            # The three arguments borrow the slots of a rule's inputs, and have other meanings.
            parts = dict(zip(("field", "scalars", "t"), samples, strict=True))
            program = trace_function(function, parts, self._columns)
            self._compiled = program, _kernel(program)
            check_answers(self(*given)[0], expected)
        except Exception:  # whatever stops the compiler, torch can still do it
            self._compiled = None

    def __call__(
        self, items: np.ndarray, shared: np.ndarray, owners: np.ndarray, steps: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The answers at t = start + each step, `[columns, steps, items]`, and the last starts.

        `items` is `[own + 2, items]`, and its last two rows are the start and a tag. Whenever the
        first column equals that tag, the start moves up to t. So halving steps make a bisection.
        `owners` must be sorted.
        """
        count = items.shape[1]
        if self._compiled is None:
            return self._in_torch(items, shared, owners, steps)
        program, kernel = self._compiled
        lanes = _lanes()
        items = np.concatenate([items, np.zeros((len(items), lanes))], 1)
        answers, starts = np.empty((self._columns, len(steps), count + lanes)), items[-2].copy()
        firsts = np.searchsorted(owners, np.arange(len(shared) + 1)).astype(np.int64)
        slots = cpu.aligned_zeros(len(program.constants), lanes)
        slots[:] = program.constants[:, None]
        shared, sizes = np.ascontiguousarray(shared), (len(shared), len(steps), count + lanes)
        kernel(slots, items, shared, firsts, steps, answers, starts, *sizes)
        return answers[..., :count], starts[:count]

    def _in_torch(
        self, items: np.ndarray, shared: np.ndarray, owners: np.ndarray, steps: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        count = items.shape[1]
        answers, starts = np.empty((self._columns, len(steps), count)), items[-2].copy()
        for first in range(0, count, _TORCH_BATCH):
            size = in_whole_vectors(min(_TORCH_BATCH, count - first))
            at = np.minimum(first + np.arange(size), count - 1)
            parts = items[:-2, at].T.copy(), shared[owners[at]]
            own, theirs = (torch.from_numpy(x).to(self._device) for x in parts)
            for j, step in enumerate(steps):
                t = starts[at] + step
                found = self._function(own, theirs, torch.from_numpy(t[:, None]).to(own))
                answers[:, j, at] = found.cpu().numpy().T
                starts[at] = np.where(answers[0, j, at] == items[-1, at], t, starts[at])
        return answers, starts


def _lanes() -> int:
    """Two vectors at once, since each round of a bisection has to wait for the one before."""
    return 2 * cpu.vector_lanes()


@lru_cache(KERNELS_KEPT)
def _kernel(program: Program) -> cpu.CpuKernel:
    frame, lanes = program.frame, _lanes()

    def kernel(
        code: Code,
        memory: Array,
        items: Array,
        shared: Array,
        firsts: Array,
        steps: Array,
        answers: Array,
        starts: Array,
        owners: Lanes,
        count: Lanes,
        length: Lanes,
    ) -> None:
        memory, firsts, own = memory.of(F64, lanes), firsts.of(I64), len(frame.field)
        items, answers, starts = (x.of(F64, lanes, 1) for x in (items, answers, starts))
        for owner in code.rolled(0, owners):
            for k in code.rolled(0, len(frame.scalars)):
                memory[frame.scalars.start + k] = shared[owner * len(frame.scalars) + k]
            # An owner's last lanes hold the next one's items, whose answers are then overwritten.
            for at in code.rolled(firsts[owner], firsts[owner + 1], lanes):
                start = LoopVariable(items[own * length + at])
                for j in code.rolled(0, count):
                    slots = primitives.Registers(memory) if code.unrolls else memory
                    for k in code.loop(own):
                        slots[frame.field.start + k] = items[k * length + at]
                    slots[frame.t.start] = t = start.value + steps[j]
                    primitives.run(code, program, slots)
                    for column, slot in enumerate(frame.change):
                        answers[(column * count + j) * length + at] = slots[slot]
                    is_same = slots[frame.change.start] == items[(own + 1) * length + at]
                    start.value = where(is_same, t, start.value)
                starts[at] = start.value

    return cpu.CpuKernel(kernel, unrolls=primitives.length(program) <= LONGEST_UNROLLED)
