"""The overlap engine as one fused CUDA kernel, with a thread for each replica.

Replica i sees the examples that it sees in the CPU kernel.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from ...compiler import Program, cuda
from ...compiler.code import F64, I64, Array, Code, Lanes, LoopVariable
from ...compiler.primitives import Registers, Slots
from ...dynamics.model import Model
from ..base import EngineStart
from ..reduced import reduced_form, why_not_reducible
from .engine import KERNELS_KEPT, CompiledEngine, answer_samples, check_answers
from .inputs import freedom, overlap_table
from .overlap_step import OverlapStep, extra_example, extra_freedom
from .random_numbers import (
    ChiSquare,
    DrawCounts,
    normal_pair,
    replica_streams,
    uniform,
    word,
    words_of,
)
from .spec import KernelSpec, make_spec


class FusedOverlap(CompiledEngine):
    """The overlap engine, compiled for a GPU."""

    name = "overlap"
    make_form = reduced_form

    @classmethod
    def unsupported(cls, model: Model) -> str | None:
        return why_not_reducible(model) or cuda.why_not_installed()

    @classmethod
    def bytes_per_replica(cls, model: Model) -> int:
        return super().bytes_per_replica(model) + 8 * _most_draws(make_spec(model, True))

    def __init__(self, model: Model, start: EngineStart) -> None:
        super().__init__(model, start)
        spec, device = self._spec, model.device
        check_answers(model, spec.program, self._answer_samples)
        self._kernel = _fused_kernel(spec, device)
        streams = replica_streams(start.seed, self.name, start.replicas).view(np.int64)
        self._streams = torch.from_numpy(streams).to(device)
        self._constants = torch.from_numpy(spec.program.constants).to(device)
        self._table = overlap_table(model, self.form)
        # [number, replica], so that neighbouring threads read neighbouring addresses.
        length = self._layout[-1].stop + _most_draws(spec)
        self._states = self._constants.new_zeros(length, start.replicas)
        self._begin()

    def _answer_samples(self, samples: np.ndarray, count: int) -> None:
        on_device = torch.from_numpy(samples).to(self.model.device)
        _sample_kernel(self._spec.program, self.model.device)(1, on_device, count)
        samples[...] = on_device.cpu().numpy()

    def _write(self, place: range, values: Tensor) -> None:
        self._states[place.start : place.stop] = values.to(self._states.device).T

    def _read(self, place: range) -> Tensor:
        return self._states[place.start : place.stop].T

    def _queue(self, stop: int) -> None:
        model, start = self.model, self.start
        if stop > self.example:
            self._kernel(
                start.replicas, self._states, self._streams, start.replicas,
                self._table, self._constants, model.size, start.origin,
                self.example, stop,
            )  # fmt: skip
            self.example = stop


def _most_draws(spec: KernelSpec) -> int:
    return DrawCounts.of(spec).total + DrawCounts.extra(spec).total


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
            column, stream = (states + replica).of(F64, 1, replicas), streams.of(I64)[replica]
            # A small state is copied to registers. For a large one the driver would reserve
            # private memory for every thread that the card could hold.
            state = code.private(kept) if code.unrolls else column
            copied = range(kept * code.unrolls)
            for j in copied:
                state[j] = column[j]
            step = OverlapStep(code, spec, state, table, constants, size)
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
