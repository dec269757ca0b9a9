"""The overlap engine as one fused CUDA kernel, with a thread for each replica.

Replica i sees the examples that it sees in the CPU kernel.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from ...compiler import Program, cuda
from ...compiler.checking import answer_samples, check_program
from ...compiler.code import KERNELS_KEPT, Code, LoopVariable
from ...compiler.lanes import F64, I64, Array, Lanes
from ...compiler.primitives import Registers, Slots
from ...dynamics.model import Model
from ..base import EngineStart
from ..hashing import word
from ..reduced import reduced_form, why_not_reducible
from .engine import CompiledEngine
from .inputs import freedom, overlap_table
from .overlap import after_one_example
from .overlap_step import OverlapStep, extra_example, extra_freedom
from .random_numbers import (
    ChiSquare,
    DrawCounts,
    normal_pair,
    replica_streams,
    uniform,
    words_of,
)
from .spec import KernelSpec

_WARP = 32  # threads that run in step
_MOST_IN_REGISTERS = 80  # numbers of a replica's state; a thread has registers for 127
_TRIAL_WARPS, _TRIAL_EXAMPLES = 3, 16


class FusedOverlap(CompiledEngine):
    """The overlap engine, compiled for a GPU."""

    name = "overlap"
    make_form = reduced_form

    @classmethod
    def unsupported(cls, model: Model) -> str | None:
        return why_not_reducible(model)

    @classmethod
    def bytes_per_replica(cls, model: Model) -> int:
        spec = cls._spec_for(model)
        return 8 * (_state_length(spec) + 4 * spec.layout.exponents.stop)

    def __init__(self, model: Model, start: EngineStart) -> None:
        super().__init__(model, start)
        spec, device = self._spec, model.device
        check_program(model, spec.program, self._answer_samples)
        self._kernel = _fused_kernel(spec, device)
        self._streams = self._on_device(replica_streams(start.seed, self.name, start.replicas))
        self._constants = torch.from_numpy(spec.program.constants).to(device)
        self._table = overlap_table(model, self.form)
        # [warp, number, thread]: neighbouring threads read neighbouring addresses, and a number's
        # offset is a constant, which takes no register.
        warps = -(-start.replicas // _WARP)
        self._states = self._constants.new_zeros(warps, _state_length(spec), _WARP)
        self._begin()
        self._try_against_cpu()

    def _on_device(self, streams: np.ndarray) -> Tensor:
        return torch.from_numpy(streams.view(np.int64)).to(self.model.device)

    def _try_against_cpu(self) -> None:
        """Raise unless the kernel follows the CPU's on a short run, with copies of some replicas.

        The CPU takes each example from the GPU's state, so that chaos cannot magnify rounding. One
        launch for all the examples must then give the bits of a launch for each.
        """
        model, start, length = self.model, self.start, self._layout.exponents.stop
        streams = replica_streams(start.seed, "trial", _TRIAL_WARPS * _WARP)
        own, table = self._on_device(streams), self._table.cpu().numpy()
        stepped, whole = (self._states[:1].repeat(_TRIAL_WARPS, 1, 1) for _ in range(2))
        examples = range(start.example, start.example + _TRIAL_EXAMPLES)

        def on_host(states: Tensor) -> np.ndarray:
            return states.mT.flatten(0, 1).cpu().numpy().copy()

        path, expected = [on_host(stepped)], []
        for example in examples:
            where = table, model.size, start.origin, example
            expected.append(after_one_example(self._spec, path[-1], streams, *where))
            self._launch(stepped, own, example, example + 1)
            path.append(on_host(stepped))
        self._launch(whole, own, examples.start, examples.stop)
        got = np.array(path)[..., :length]
        is_whole = np.array_equal(on_host(whole)[:, :length], got[-1], equal_nan=True)
        # Rounding may tip a rule with a jump to its other side, but hardly twice.
        if not is_whole or _steps_apart(self._spec, got[:-1], got[1:], np.array(expected)) > 1:
            raise cuda.CannotUseDevice(
                f"the fused kernel did not follow the CPU kernel in a short trial on {model.device}"
                "; please report that, with the last lines of make gpu-check"
            )

    def _answer_samples(self, samples: np.ndarray) -> None:
        on_device = torch.from_numpy(samples).to(self.model.device)
        _sample_kernel(self._spec.program, self.model.device)(1, on_device, len(samples))
        samples[...] = on_device.cpu().numpy()

    def _write(self, place: range, values: Tensor) -> None:
        own = self._states[:, place.start : place.stop].mT
        replicas = torch.arange(len(own) * _WARP, device=own.device)  # spare threads repeat some
        own.copy_(values.to(own.device)[replicas.reshape(-1, _WARP) % len(values)])

    def _read(self, place: range) -> Tensor:
        return self._states[:, place.start : place.stop].mT.flatten(0, 1)[: self.start.replicas]

    def _queue(self, stop: int) -> None:
        if stop > self.example:
            self._launch(self._states, self._streams, self.example, stop)
            self.example = stop

    def _launch(self, states: Tensor, streams: Tensor, first: int, stop: int) -> None:
        self._kernel(
            len(streams), states, streams, len(streams), self._table, self._constants,
            self.model.size, self.start.origin, first, stop,
        )  # fmt: skip


def _steps_apart(
    spec: KernelSpec, before: np.ndarray, got: np.ndarray, expected: np.ndarray
) -> int:
    """How many steps differ by more than rounding. Each array is `[example, replica, number]`."""

    def rows_of(numbers: np.ndarray) -> np.ndarray:
        at = spec.layout[0]
        return numbers[..., at.start : at.stop].reshape(*numbers.shape[:2], spec.rows, -1)

    # Where P is singular, rounding chooses among the factors of one Gram matrix. Drifting rows then
    # turn along the chosen factor, and so agree only in law until P has its full rank.
    is_compared = np.ones((*before.shape[:2], spec.rows, 1), bool)
    if drifting := spec.row_layout.drifting:
        finite = np.nan_to_num(rows_of(before)[..., spec.basis :], posinf=0, neginf=0)
        sizes = np.linalg.svdvals(finite)
        is_compared[sizes[..., -1] <= 1e-7 * sizes[..., 0], drifting.start :] = False

    def parts(numbers: np.ndarray) -> list[np.ndarray]:
        rows = np.where(is_compared, rows_of(numbers), 0)
        others = (numbers[..., at.start : at.stop] for at in spec.layout[1:4])
        P = rows[..., spec.basis :]
        return [rows[..., : spec.basis], P @ P.mT, *others]

    def largest(values: np.ndarray) -> float:
        return np.abs(values[np.isfinite(values)]).max(initial=0)

    is_apart = np.zeros(before.shape[:2], bool)
    with np.errstate(all="ignore"):
        for old, new, right in zip(parts(before), parts(got), parts(expected), strict=True):
            # The normals are float32, and a CPU without fused multiply-add rounds them otherwise.
            tolerance = 1e-5 * largest(right - old) + 1e-12 * largest(right)
            is_close = np.isclose(new, right, 0, tolerance, equal_nan=True)
            is_apart |= ~is_close.all(tuple(range(2, new.ndim)))
    return int(is_apart.sum())


def _state_length(spec: KernelSpec) -> int:
    """How many numbers a replica has: those of its layout, and room for its random numbers."""
    return spec.layout[-1].stop + DrawCounts.of(spec).total + DrawCounts.extra(spec).total


class _StepInMemory(OverlapStep):
    """The step for a state that is too large for registers."""

    def _learn(
        self, slots: Slots, z: Slots, extra_draw: Callable[[int], Slots], example: Lanes
    ) -> None:
        # The compilers cannot know that this offset is 0, so they read the rows again. Otherwise
        # they would keep what they had read for the fields, and spill it.
        state, self.state = self.state, self.state + (example >> 63)
        super()._learn(slots, z, extra_draw, example)
        self.state = state


def _draw(code: Code, room: Array, draws: DrawCounts, chi_square: ChiSquare, key: Lanes) -> Slots:
    """One example's random numbers, from the words that the CPU's blocks use."""
    z: Slots = Registers() if code.unrolls else room
    pairs = draws.pairs
    for pair, bits in words_of(code, key, pairs):
        z[pair], z[pairs + pair] = (x.to(F64) for x in normal_pair(bits))
    for j in code.loop(draws.uniforms):
        z[2 * pairs + 1 + j] = uniform(word(key, pairs + j))
    square = LoopVariable(chi_square.attempt(z[2 * pairs - 1], key))
    with code.when(square.value < 0.0):
        square.value = chi_square.exactly(code, z[2 * pairs - 1], key)
    z[2 * pairs] = square.value
    return z


def fused_source(spec: KernelSpec) -> Callable[..., None]:
    """The kernel in which each thread trains one replica."""
    kept, length = spec.layout.slots.start, spec.layout[-1].stop

    def train(
        code: Code,
        states: Array,
        streams: Array,
        replicas: Lanes,
        table: Array,
        constants: Array,
        size: Lanes,
        origin: Lanes,
        first: Lanes,
        stop: Lanes,
    ) -> None:
        replica = cuda.thread_number(code)
        with code.when(replica < replicas):
            place = replica // _WARP * (_WARP * _state_length(spec)) + replica % _WARP
            column, stream = (states + place).of(F64, 1, _WARP), streams.of(I64)[replica]
            # A small state is copied to registers.
            copied = range(kept if code.unrolls and kept <= _MOST_IN_REGISTERS else 0)
            state = code.private(kept) if copied else column
            for j in copied:
                state[j] = column[j]
            step = (OverlapStep if copied else _StepInMemory)(
                code, spec, state, table, constants, size
            )
            chi_square = ChiSquare(freedom(spec, table, size))

            def extra_draw(example: Lanes, k: int) -> Slots:
                room = column + (length + DrawCounts.of(spec).total)
                own = ChiSquare(extra_freedom(spec, table, size, k))
                key = word(stream, extra_example(example, k))
                return _draw(code, room, DrawCounts.extra(spec), own, key)

            for example in code.loop(first, stop):
                z = _draw(
                    code, column + length, DrawCounts.of(spec), chi_square, word(stream, example)
                )
                step(z, partial(extra_draw, example), example, origin)
            for j in copied:
                column[j] = state[j]

    return train


@lru_cache(KERNELS_KEPT)
def _fused_kernel(spec: KernelSpec, device: torch.device) -> cuda.CudaKernel:
    return cuda.CudaKernel(fused_source(spec), spec.unrolls(1), device)


@lru_cache(KERNELS_KEPT)
def _sample_kernel(program: Program, device: torch.device) -> cuda.CudaKernel:
    def kernel(code: Code, samples: Array, count: Lanes) -> None:
        with code.when(cuda.thread_number(code) == 0):
            answer_samples(code, program, samples, count)

    return cuda.CudaKernel(kernel, False, device)
