"""The overlap engine on a CPU, with several replicas in the lanes of each instruction."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch

from ..._support.reproducibility import stream_key
from ...compiler import cpu
from ...compiler.code import KERNELS_KEPT, Code, LoopVariable
from ...compiler.lanes import F64, I64, Array, Lanes, where
from ...dynamics.model import Model
from ...dynamics.state import State
from ..base import EngineStart, EngineState, copied
from ..reduced import reduced_form, why_not_reducible
from .appending import AppendingStep
from .delaying import DelayingStep
from .engine import CpuEngine, ReplicaSlice
from .inputs import freedom, overlap_table
from .members import MemberStep, member_table
from .overlap_step import OverlapStep, extra_draw_count, extra_example, extra_freedom
from .random_numbers import (
    BLOCK,
    DrawBuffer,
    DrawCounts,
    block_streams,
    draw_kernel,
    replica_streams,
    scratch_length,
)
from .spec import KernelSpec, in_blocks

_WIDE, _NARROW = 16, 4
_MANY_GROUPS = 30


class CompiledOverlap(CpuEngine):
    """The overlap engine, compiled for a CPU."""

    name = "overlap"
    make_form = reduced_form

    @classmethod
    def unsupported(cls, model: Model) -> str | None:
        return why_not_reducible(model)

    @classmethod
    def _spec_for(cls, model: Model) -> KernelSpec:
        return in_blocks(super()._spec_for(model), model.size)

    def __init__(self, model: Model, start: EngineStart) -> None:
        super().__init__(model, start)
        spec = self._spec
        scratch = _extra_place(spec, extra_draw_count(spec))
        self._divide_replicas(_NARROW, partial(_widths, _widest(spec)), scratch)
        table = (
            member_table(spec, self.form.fixed) if spec.members else overlap_table(model, self.form)
        )
        self._table, self._draw = table.numpy(), draw_kernel()
        # Two fits that share a block of members must not share its random directions.
        seed = stream_key(start.seed, start.example) if spec.members else start.seed
        streams = replica_streams(seed, self.name, start.replicas)
        self._kernels = {part: _overlap_kernel(self._spec, part.width) for part in self._slices}
        self._streams = {part: block_streams(part.in_lanes(streams)) for part in self._slices}
        self._begin()

    def restore(self, example: int, snapshot: EngineState) -> None:
        self._block_start = example
        if place := self._layout.block_start:
            self._block_start, earlier = snapshot.block_start or (example, snapshot)
            super().restore(example, earlier)
            self._write(place, self._read(range(len(place))))
        super().restore(example, snapshot)

    def snapshot(self) -> EngineState:
        now = super().snapshot()
        if self._block_start == self.example:
            return now
        earlier = self._unpacked(self._read(self._layout.block_start))
        return now._replace(block_start=(self._block_start, copied(earlier)))

    def _queue(self, stop: int) -> None:
        self._record([stop])

    def advance(self, stops: Sequence[int]) -> State:
        records = [part.by_replica(record) for part, record in self._record(stops).items()]
        return self._state_of(self._unpacked(torch.from_numpy(np.concatenate(records, 1))))

    def _record(self, stops: Sequence[int]) -> dict[ReplicaSlice, np.ndarray]:
        """Train, and return each slice's states at the stops, `[stop, group, number, lane]`."""
        ends, length = np.array(stops, np.int64), self._layout.exponents.stop
        records = {b: np.empty((len(stops), b.groups, length, b.width)) for b in self._slices}

        def train(part: ReplicaSlice) -> None:
            self._kernels[part](
                part.states, self._streams[part], part.groups, part.scratch, self._draw,
                self._table, self._spec.program.constants, self.model.size, self.start.origin,
                self._block_start, ends, len(stops), records[part],
            )  # fmt: skip

        self._run(train, stops[-1])
        self._block_start = max(self._block_start, self._spec.block_start(stops[-1]))
        return records


def after_one_example(
    spec: KernelSpec,
    states: np.ndarray,
    streams: np.ndarray,
    table: np.ndarray,
    size: int,
    origin: int,
    example: int,
) -> np.ndarray:
    """The `EngineState` part of `states`, `[replica, number]`, after the CPU kernel's `example`."""
    records = np.empty((len(states), spec.layout.exponents.stop))
    _overlap_kernel(spec, 1)(
        states[:, : spec.layout[-1].stop].copy(), block_streams(streams[:, None]), len(states),
        cpu.aligned_zeros(_extra_place(spec, extra_draw_count(spec))), draw_kernel(), table,
        spec.program.constants, size, origin, example, np.array([example + 1]), 1, records,
    )  # fmt: skip
    return records


def _widest(spec: KernelSpec) -> int:
    """The most lanes to use. With blocks, more would overflow the cache or the registers."""
    if spec.appended > 4:
        return cpu.vector_lanes()
    return 2 * cpu.vector_lanes() if spec.appended > 2 or spec.members else _WIDE


def _widths(wide: int, replicas: range) -> list[tuple[range, int]]:
    """The replicas in slices, each with its lanes: wide first, then narrower for what is left."""
    if len(replicas) > _MANY_GROUPS * wide:  # a few idle lanes cost less than a second kernel
        return [(replicas, wide)]
    parts = []
    for width, worth_a_group in ((wide, max(2, wide - _NARROW + 1)), (_NARROW, 2), (1, 1)):
        rest = len(replicas) % width
        taken = len(replicas) - (0 if rest >= worth_a_group else rest)
        if taken:
            parts.append((replicas[:taken], width))
        replicas = replicas[taken:]
    return parts


def _extra_place(spec: KernelSpec, number: int) -> int:
    """Where the scratch space keeps the block of the extra draw with this number."""
    main, extra = DrawCounts.of(spec.within_block), DrawCounts.extra(spec)
    return scratch_length(main) + number * scratch_length(extra)


@lru_cache(KERNELS_KEPT)
def _overlap_kernel(spec: KernelSpec, width: int) -> cpu.CpuKernel:
    """The kernel that trains `groups` groups of `width` replicas, from the example `first`.

    It writes their states at each of the `stops` to `records`. `size` is N, and `origin` is the
    number of the example at t = 0.
    """
    inner, length, recorded = spec.within_block, spec.layout[-1].stop, spec.layout.exponents.stop
    appending = DelayingStep if spec.delays else AppendingStep
    kind = MemberStep if spec.members else appending if spec.appended else OverlapStep

    def train(
        code: Code,
        states: Array,
        streams: Array,
        groups: Lanes,
        scratch: Array,
        draw: Array,
        table: Array,
        constants: Array,
        size: Lanes,
        origin: Lanes,
        first: Lanes,
        stops: Array,
        stop_count: Lanes,
        records: Array,
    ) -> None:
        def run(step: OverlapStep, own: Array, begin: Lanes, end: Lanes) -> None:
            buffer = partial(DrawBuffer, draw, own, width)
            inputs = buffer(scratch, DrawCounts.of(inner), freedom(inner, table, size))
            others = [
                buffer(
                    scratch + _extra_place(spec, k),
                    DrawCounts.extra(spec),
                    extra_freedom(spec, table, size, k),
                )
                for k in range(extra_draw_count(spec))
            ]

            def extra_draw(number: Lanes, k: int) -> Array:
                return others[k].numbers(extra_example(number, k))

            for example in code.loop(begin, step.run_end(end)):
                step.before(example, begin)
                step(inputs.numbers(example), partial(extra_draw, example), example, origin)
                step.after(example, end, extra_draw)

        def copy(target: Array, source: Array) -> None:
            for j in code.rolled(0, recorded):
                target[j] = source[j]

        for group in code.loop(groups):
            state, reached = states.of(F64, width) + group * length, LoopVariable(first)
            step = kind(code, spec, state, table, constants, size)
            kept, has_blocks = state + spec.layout.block_start.start, bool(spec.layout.block_start)
            for index in code.loop(stop_count):
                stop = stops.of(I64)[index]
                last = spec.block_start(stop)
                last = where(last > reached.value, last, reached.value)
                # The first round runs the whole blocks before the stop. If the stop is inside a
                # block, the second runs up to it. That block is replayed after the recording.
                for is_cut in code.rolled(0, 1 + has_blocks):
                    if has_blocks:
                        with code.when(is_cut == 0):
                            copy(state, kept)
                        with code.when(is_cut):
                            copy(kept, state)
                    with code.when(reached.value < (end := where(is_cut, stop, last))):
                        run(step, streams + group * BLOCK, reached.value, end)
                    reached.value = last
                copy(records.of(F64, width) + (index * groups + group) * recorded, state)

    return cpu.CpuKernel(train, inner.unrolls(width))
