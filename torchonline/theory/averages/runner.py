"""Asks a rule about many chains of examples side by side, in machine code where it compiles."""

from contextlib import suppress
from functools import lru_cache

import numpy as np
import torch

from ...compiler import Program, cpu, primitives, trace
from ...compiler.checking import check_program
from ...compiler.code import KERNELS_KEPT, Code
from ...compiler.lanes import F64, Array, Lanes
from ...compiler.program import INPUT_PARTS, ProgramFrame
from ...dynamics.example import Example
from ...dynamics.lesson import Lesson
from ..budget import Budget

OUTPUT_PARTS = ProgramFrame._fields[len(INPUT_PARTS) :]  # in the order of an `Update`
LONGEST = 4000  # instructions. More take long to compile.
_COST_OF_A_RUN, _COST_OF_A_TORCH_CALL = 3e3, 2e4
_COST_OF_A_COMPILED_NUMBER = 0.15

# Parts of a program's inputs or outputs, by their names in its frame: `[width, steps, chains]`.
Parts = dict[str, np.ndarray]


class RuleRunner:
    """Runs one lesson along chains. In each chain the memory passes from one step to the next.

    A step is one call of the rule, so for an `EpisodeRule` it is a whole episode.
    """

    def __init__(self, lesson: Lesson, budget: Budget) -> None:
        self._lesson, self._budget, self._program = lesson, budget, trace(lesson)
        self.frame = frame = self._program.frame
        self._numbers = sum(map(len, (frame.field, frame.fixed_field, frame.normals)))
        self._numbers += len(frame.uniforms) + len(frame.memory) + len(frame.change)
        self._kernel = self._checked_kernel()

    @property
    def is_compiled(self) -> bool:
        return self._kernel is not None

    def inputs(self, parts: Parts) -> np.ndarray:
        """The parts in one array, `[slots, steps, chains]`. They may have axes of length 1."""
        shape = np.broadcast_shapes(*(part.shape[1:] for part in parts.values()))
        inputs = np.empty((self.frame.memory.start, *shape))  # the rule reads no other part
        for name, part in parts.items():
            if slots := getattr(self.frame, name):
                inputs[slots.start : slots.stop] = part
        return inputs

    def __call__(self, inputs: np.ndarray, memory: np.ndarray) -> Parts:
        """The rule's answers at each step. The chains start from `memory`, `[size, chains]`."""
        _, steps, chains = inputs.shape
        if self._kernel is None:
            self._budget.spend(steps * (_COST_OF_A_TORCH_CALL + chains * self._numbers))
            outputs = self._in_torch(inputs, memory)
        else:
            numbers = steps * chains * self._numbers
            self._budget.spend(_COST_OF_A_RUN + _COST_OF_A_COMPILED_NUMBER * numbers)
            outputs = self._compiled(self._kernel, inputs, memory)
        ends = np.cumsum([len(getattr(self.frame, name)) for name in OUTPUT_PARTS])
        return dict(zip(OUTPUT_PARTS, np.split(outputs, ends[:-1]), strict=True))

    def _in_torch(self, inputs: np.ndarray, memory: np.ndarray) -> np.ndarray:
        lesson, frame, (_, steps, chains) = self._lesson, self.frame, inputs.shape
        outputs = np.empty((len(frame.outputs), steps, chains))

        def as_tensor(values: np.ndarray, like: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(values.T.copy()).reshape(chains, *like.shape[1:]).to(like)

        samples = {k: v for k, v in vars(lesson.sample).items() if v is not None}
        for step in range(steps):
            parts = {
                name: as_tensor(inputs[getattr(frame, name), step], like)
                for name, like in samples.items()
                if name in INPUT_PARTS
            }
            state = as_tensor(memory, lesson.sample_memory) if frame.memory else None
            update = lesson(Example(**parts), state)
            for name, part in zip(OUTPUT_PARTS, update, strict=True):
                if slots := getattr(frame, name):
                    values = torch.as_tensor(part, dtype=torch.float64).cpu()
                    values = values.flatten(1) if values.ndim > 2 else values
                    at = np.subtract(slots, frame.change.start)
                    outputs[at, step] = values.expand(chains, len(slots)).numpy().T
            memory = outputs[np.array(frame.next_memory, int) - frame.change.start, step]
        return outputs

    def _compiled(
        self, kernel: cpu.CpuKernel, inputs: np.ndarray, memory: np.ndarray
    ) -> np.ndarray:
        lanes, (_, steps, chains) = cpu.vector_lanes(), inputs.shape
        if spare := -chains % lanes:
            inputs = np.pad(inputs, ((0, 0), (0, 0), (0, spare)), "edge")
        memories = np.zeros((len(memory), chains + spare))
        memories[:, :chains] = memory
        outputs = np.empty((len(self.frame.outputs), steps, chains + spare))
        constants = np.repeat(self._program.constants[:, None], lanes, 1)
        groups = (chains + spare) // lanes
        kernel(np.ascontiguousarray(inputs), steps, groups, constants, memories, outputs)
        return outputs[..., :chains]

    def _checked_kernel(self) -> cpu.CpuKernel | None:
        """The kernel, if there is one and it gives torch's answers to the sample examples."""
        program, frame = self._program, self.frame

        def run(slots: np.ndarray) -> None:
            inputs, memory = slots.T[: frame.memory.start, None], slots.T[frame.memory]
            slots.T[frame.outputs] = self._compiled(_kernel(program), inputs, memory)[:, 0]

        if primitives.length(program) <= LONGEST:
            with suppress(Exception):  # whatever stops the compiler, torch can still ask the rule
                check_program(self._lesson, program, run)
                return _kernel(program)
        return None


@lru_cache(KERNELS_KEPT)
def _kernel(program: Program) -> cpu.CpuKernel:
    frame = program.frame

    def kernel(
        code: Code,
        inputs: Array,
        steps: Lanes,
        groups: Lanes,
        constants: Array,
        memory: Array,
        outputs: Array,
    ) -> None:
        inputs, constants, memory, outputs = (
            array.of(F64, cpu.vector_lanes()) for array in (inputs, constants, memory, outputs)
        )
        plane = steps * groups
        for step in code.rolled(0, steps):
            for group in code.rolled(0, groups):
                at, slots = step * groups + group, primitives.Registers(constants)
                slots.update((k, inputs[k * plane + at]) for k in range(frame.memory.start))
                slots.update((s, memory[k * groups + group]) for k, s in enumerate(frame.memory))
                primitives.run(code, program, slots)
                for k, slot in enumerate(frame.outputs):
                    outputs[k * plane + at] = slots[slot]
                for k, slot in enumerate(frame.next_memory):
                    memory[k * groups + group] = slots[slot]

    return cpu.CpuKernel(kernel, unrolls=True)
