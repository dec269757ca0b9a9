"""The overlap engine on a CPU, with several replicas in the lanes of each instruction."""

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
import torch

from ...compiler import cpu
from ...compiler.code import Array, Code, Variable
from ...compiler.lanes import F64, I64, Lanes
from ...dynamics.process import Process
from ...dynamics.state import State
from ..base import Start
from ..reduced import Reduction, why_not_reducible
from .answer import KERNELS_KEPT
from .engine import Batch, CpuEngine
from .overlap_step import Draws, OverlapStep, drift_example, drift_freedom
from .plan import Plan
from .random_numbers import GOLDEN, ChiSquare, normal_pair, replica_streams, uniform, word

BLOCK = 64  # examples × replicas whose random numbers are drawn together
_WIDE, _NARROW = 16, 4
_LANES_DRAWN = 32


class CompiledOverlap(CpuEngine):
    name = "overlap"
    form_type = Reduction

    @classmethod
    def unsupported(cls, process: Process) -> str | None:
        return why_not_reducible(process)

    def __init__(self, process: Process, start: Start) -> None:
        super().__init__(process, start)
        self._share_out(_NARROW, _widths, _drift_place(self._plan, len(process.shape.drifting)))
        self._fixed, self._draw = process.span.coordinates.numpy(), draw_kernel()
        streams = replica_streams(start.seed, self.name, start.replicas)
        self._kernels = {batch: _overlap_kernel(self._plan, batch.width) for batch in self._batches}
        self._streams = {batch: _block_streams(batch.in_lanes(streams)) for batch in self._batches}
        self._begin()

    def _queue(self, stop: int) -> None:
        self._record([stop])

    def advance(self, stops: Sequence[int]) -> State:
        records = [batch.by_replica(record) for batch, record in self._record(stops).items()]
        return self._state_of(self._unpacked(torch.from_numpy(np.concatenate(records, 1))))

    def _record(self, stops: Sequence[int]) -> dict[Batch, np.ndarray]:
        """Each batch's snapshots at the stops, `[stop, group, number, lane]`."""
        table, length = np.array(stops, np.int64), self._layout.memory.stop
        records = {b: np.empty((len(stops), b.groups, length, b.width)) for b in self._batches}

        def train(batch: Batch) -> None:
            self._kernels[batch](
                batch.states, self._streams[batch], batch.groups, batch.scratch, self._draw,
                self._fixed, self._plan.program.constants, self.process.size, self.start.origin,
                self.example, table, len(stops), records[batch],
            )  # fmt: skip

        self._run(train, stops[-1])
        return records


def _widths(replicas: range) -> list[tuple[range, int]]:
    """Wide groups, and narrower ones for the rest unless it nearly fills another."""
    batches = []
    for width, worth_a_group in ((_WIDE, _WIDE - _NARROW + 1), (_NARROW, 2), (1, 1)):
        rest = len(replicas) % width
        taken = len(replicas) - (0 if rest >= worth_a_group else rest)
        if taken:
            batches.append((replicas[:taken], width))
        replicas = replicas[taken:]
    return batches


def _block_streams(streams: np.ndarray) -> np.ndarray:
    """`[group, BLOCK]`: each group's streams, then the same one example further on, and so on."""
    ahead = np.arange(BLOCK // streams.shape[1], dtype=np.uint64)[:, None] * np.uint64(GOLDEN)
    return (streams[:, None] + ahead).reshape(-1, BLOCK)


def scratch_length(draws: Draws) -> int:
    """The random numbers of a block, then its keys and words."""
    return BLOCK * (draws.total + 1 + draws.pairs)


def _drift_place(plan: Plan, row: int) -> int:
    """Where the scratch space keeps the block of this drifting row."""
    return scratch_length(Draws.of(plan)) + row * scratch_length(Draws.for_drift(plan))


def _draw_block(
    code: Code,
    scratch: Array,
    streams: Array,
    example: Lanes,
    pairs: Lanes,
    uniforms: Lanes,
    freedom: Lanes,
) -> None:
    """Random number j of stream k at `example` lands at j * BLOCK + k."""
    chi_square, last_normal, count = ChiSquare(freedom), 2 * pairs - 1, 2 * pairs + 1 + uniforms
    for first in code.rolled(0, BLOCK, _LANES_DRAWN):
        z = (scratch + first).of(F64, _LANES_DRAWN, BLOCK)
        words = (z + count).of(I64, _LANES_DRAWN, BLOCK)
        words[0] = keys = word((streams + first).of(I64, _LANES_DRAWN)[0], example)
        # Two loops, because one would hold more values than there are registers.
        for pair in code.loop(pairs):
            words[1 + pair] = word(keys, pair)
        for pair in code.loop(pairs):
            z[pair], z[pairs + pair] = normal_pair(words[1 + pair])
        for j in code.loop(uniforms):
            z[2 * pairs + 1 + j] = uniform(word(words[0], pairs + j))

        z[2 * pairs] = squares = chi_square.attempt(z[last_normal], words[0])
        with code.when((squares < 0.0).any()):
            for lane in code.rolled(0, _LANES_DRAWN):
                own = (scratch + first + lane).of(F64, 1, BLOCK)
                with code.when(own[2 * pairs] < 0.0):
                    key = own.of(I64, 1, BLOCK)[count]
                    own[2 * pairs] = chi_square.exactly(code, own[last_normal], key)


@cache
def draw_kernel() -> cpu.Kernel:
    """It serves every plan, so it is compiled on its own."""
    return cpu.Kernel(_draw_block, unrolls=False)


@lru_cache(KERNELS_KEPT)
def _overlap_kernel(plan: Plan, width: int) -> cpu.Kernel:
    draws, length, recorded = Draws.of(plan), plan.layout[-1].stop, plan.layout.memory.stop
    places = [_drift_place(plan, row) for row in range(len(plan.shape.drifting))]

    def train(
        code: Code,
        states: Array,
        streams: Array,
        groups: Lanes,
        scratch: Array,
        draw: Array,
        fixed: Array,
        constants: Array,
        size: Lanes,
        origin: Lanes,
        first: Lanes,
        stops: Array,
        stop_count: Lanes,
        records: Array,
    ) -> None:
        freedom = size - plan.row_length
        for group in code.loop(groups):
            state, reached = states.of(F64, width) + group * length, Variable(first)
            step = OverlapStep(code, plan, state, fixed, constants, size)
            for stop in code.loop(stop_count):
                for example in code.loop(reached.value, stops.of(I64)[stop]):
                    used = (example - first) % (BLOCK // width)
                    with code.when(used == 0):
                        own = streams + group * BLOCK
                        code.call_kernel(draw, scratch, own, example, *draws, freedom)
                        for row, place in enumerate(places):
                            drawn = (*Draws.for_drift(plan), drift_freedom(plan, size))
                            code.call_kernel(
                                draw, scratch + place, own, drift_example(example, row), *drawn
                            )
                    z, *drift_z = (
                        (scratch + used * width + place).of(F64, width, BLOCK)
                        for place in (0, *places)
                    )
                    step(z, drift_z.__getitem__, example, origin)
                reached.value = stops.of(I64)[stop]
                record = records.of(F64, width) + (stop * groups + group) * recorded
                for j in code.rolled(0, recorded):
                    record[j] = state[j]

    return cpu.Kernel(train, plan.unrolls(width))
