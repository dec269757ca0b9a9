"""The overlap engine on a CPU, with several replicas in the lanes of each instruction."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch

from ..._support.seeds import stream_key
from ...compiler import cpu
from ...compiler.code import F64, I64, Array, Code, Lanes, LoopVariable, where
from ...dynamics.model import Model
from ...dynamics.state import State
from ..base import EngineStart, EngineState, copied
from ..reduced import reduced_form, why_not_reducible
from .appending import AppendingStep
from .engine import KERNELS_KEPT, CpuEngine, ReplicaSlice
from .inputs import freedom, overlap_table
from .members import MemberStep, member_table
from .overlap_step import OverlapStep, aside_example, aside_freedom, asides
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


class CompiledOverlap(CpuEngine):
    name = "overlap"
    make_form = reduced_form

    @classmethod
    def unsupported(cls, model: Model) -> str | None:
        return why_not_reducible(model)

    @classmethod
    def _plan_for(cls, model: Model) -> KernelSpec:
        return in_blocks(super()._plan_for(model), model.size)

    def __init__(self, model: Model, start: EngineStart) -> None:
        super().__init__(model, start)
        plan = self._plan
        self._share_out(_NARROW, partial(_widths, _widest(plan)), _aside_place(plan, asides(plan)))
        table = (
            member_table(plan, self.form.fixed) if plan.members else overlap_table(model, self.form)
        )
        self._table, self._draw = table.numpy(), draw_kernel()
        # Two fits that share a block of members must not share its random directions.
        seed = stream_key(start.seed, start.example) if plan.members else start.seed
        streams = replica_streams(seed, self.name, start.replicas)
        self._kernels = {batch: _overlap_kernel(self._plan, batch.width) for batch in self._batches}
        self._streams = {batch: block_streams(batch.in_lanes(streams)) for batch in self._batches}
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
        records = [batch.by_replica(record) for batch, record in self._record(stops).items()]
        return self._state_of(self._unpacked(torch.from_numpy(np.concatenate(records, 1))))

    def _record(self, stops: Sequence[int]) -> dict[ReplicaSlice, np.ndarray]:
        """Each batch's snapshots at the stops, `[stop, group, number, lane]`."""
        ends, length = np.array(stops, np.int64), self._layout.exponents.stop
        records = {b: np.empty((len(stops), b.groups, length, b.width)) for b in self._batches}

        def train(batch: ReplicaSlice) -> None:
            self._kernels[batch](
                batch.states, self._streams[batch], batch.groups, batch.scratch, self._draw,
                self._table, self._plan.program.constants, self.model.size, self.start.origin,
                self._block_start, ends, len(stops), records[batch],
            )  # fmt: skip

        self._run(train, stops[-1])
        self._block_start = max(self._block_start, self._plan.block_start(stops[-1]))
        return records


def _widest(plan: KernelSpec) -> int:
    """Blocks at the full width would overflow the first-level cache, or the registers."""
    if plan.appended > 4:
        return cpu.vector_lanes()
    return 2 * cpu.vector_lanes() if plan.appended > 2 or plan.members else _WIDE


def _widths(wide: int, replicas: range) -> list[tuple[range, int]]:
    """Wide groups, and narrower ones for the rest unless it nearly fills another."""
    batches = []
    for width, worth_a_group in ((wide, max(2, wide - _NARROW + 1)), (_NARROW, 2), (1, 1)):
        rest = len(replicas) % width
        taken = len(replicas) - (0 if rest >= worth_a_group else rest)
        if taken:
            batches.append((replicas[:taken], width))
        replicas = replicas[taken:]
    return batches


def _aside_place(plan: KernelSpec, aside: int) -> int:
    """Where the scratch space keeps the block of this further draw."""
    return scratch_length(DrawCounts.of(plan.within_block)) + aside * scratch_length(
        DrawCounts.aside(plan)
    )


@lru_cache(KERNELS_KEPT)
def _overlap_kernel(plan: KernelSpec, width: int) -> cpu.CpuKernel:
    inner, length, recorded = plan.within_block, plan.layout[-1].stop, plan.layout.exponents.stop
    kind = MemberStep if plan.members else AppendingStep if plan.appended else OverlapStep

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
            feed = partial(DrawBuffer, draw, own, width)
            inputs = feed(scratch, DrawCounts.of(inner), freedom(inner, table, size))
            others = [
                feed(
                    scratch + _aside_place(plan, k),
                    DrawCounts.aside(plan),
                    aside_freedom(plan, table, size, k),
                )
                for k in range(asides(plan))
            ]

            def aside(number: Lanes, k: int) -> Array:
                return others[k].numbers(aside_example(number, k))

            for example in code.loop(begin, step.reach(end)):
                step.before(example, begin)
                step(inputs.numbers(example), partial(aside, example), example, origin)
                step.after(example, end, aside)

        def copy(target: Array, source: Array) -> None:
            for j in code.rolled(0, recorded):
                target[j] = source[j]

        for group in code.loop(groups):
            state, reached = states.of(F64, width) + group * length, LoopVariable(first)
            step = kind(code, plan, state, table, constants, size)
            kept, has_blocks = state + plan.layout.block_start.start, bool(plan.layout.block_start)
            for index in code.loop(stop_count):
                stop = stops.of(I64)[index]
                last = plan.block_start(stop)
                last = where(last > reached.value, last, reached.value)
                # Whole blocks first. One that the stop cuts short is shown, and later run again.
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
