"""The weights engine on a CPU: one replica at a time, vectorised along N.

Reading rows from the cache takes longer than the arithmetic, so an example's update waits for the
next input, and one pass over a row updates it and takes its field, and those of other rows too.
"""

from functools import lru_cache, partial
from itertools import groupby

import numpy as np
import torch

from ...compiler import cpu
from ...compiler.code import F64, I64, Array, Code, Index, Lanes, LoopVariable, constant, sqrt
from ...compiler.primitives import Registers
from ...dynamics.layout import RowBlock
from ...dynamics.model import Model
from ..base import EngineStart, EngineState
from .engine import KERNELS_KEPT, CpuEngine, ReplicaSlice, answer
from .inputs import INPUTS, InputMemory, PickedCluster, gaussian_input, input_table, wide_room
from .lengths import hold_lengths
from .passes import combine, dot, fill, products, weighted_dot
from .random_numbers import mix, normal_pair, replica_streams, uniform, word
from .spec import KernelSpec

_PAIRS_AT_ONCE = 8


class CompiledWeights(CpuEngine):
    name = "weights"

    @classmethod
    def unsupported(cls, model: Model) -> str | None:
        if model.inputs.kind not in INPUTS:
            return "compiled code cannot call a function for its inputs"
        return model.why_needs_inputs

    def __init__(self, model: Model, start: EngineStart) -> None:
        super().__init__(model, start)
        scratch = wide_room(model.size, 2) + len(model.row_layout.drifting) * model.size
        self._share_out(1, lambda replicas: [(replicas, 1)], int(scratch))  # type: ignore[arg-type]
        self._kernel = _weights_kernel(self._plan)
        self._weight = cpu.aligned_zeros(start.replicas, model.rows, model.size)
        self._fixed = cpu.aligned_zeros(*model.fixed_rows.shape)
        self._fixed[...] = self.form.fixed.numpy()
        data = model.inputs.data
        self._data = (input_table(model, self.form) if data is None else data.double()).numpy()
        self._streams = replica_streams(start.seed, self.name, start.replicas)
        self._begin()

    def _queue(self, stop: int) -> None:
        def train(batch: ReplicaSlice) -> None:
            first = batch.replicas.start
            self._kernel(
                batch.states, self._weight[first:], self._streams[first:], batch.groups,
                batch.scratch, self._fixed, self._data, len(self._data), self.model.size,
                self.start.origin, self.example, stop,
            )  # fmt: skip

        self._run(train, stop)

    def _view(self) -> EngineState:
        return super()._view()._replace(rows=torch.from_numpy(self._weight))

    def restore(self, example: int, snapshot: EngineState) -> None:
        super().restore(example, snapshot)
        self._weight[...] = snapshot.rows.numpy()


def _aside(key: Lanes) -> Lanes:
    """The stream of everything but the input."""
    return mix(key ^ -1)


def _groups(rows: int, fixed: int) -> list[tuple[range, int, int]]:
    """How a block's rows share passes: the groups' first rows, and their moving and fixed counts.

    A pass reads the inputs once for all its rows, but their sums must fit the registers.
    """
    most = 4 if cpu.vector_lanes() > 4 else 1

    def counts(first: int) -> tuple[int, int]:
        return min(most, rows - first), max(0, min(most, min(rows, fixed) - first))

    runs = ((kind, list(firsts)) for kind, firsts in groupby(range(0, rows, most), counts))
    return [(range(firsts[0], firsts[-1] + 1, most), *kind) for kind, firsts in runs]


class _WeightsStep:
    """One replica's part of the kernel."""

    def __init__(
        self, code: Code, plan: KernelSpec, state: Array, weight: Array, fixed: Array, size: Lanes
    ) -> None:
        self.code, self.plan, self.frame, self.size = code, plan, plan.program.frame, size
        self.state, self.weight, self.fixed = state, weight, fixed
        self.slots = state + plan.layout.slots.start

    def catch_up(self, is_waiting: Lanes, last: Array, x: Array, shown: Array) -> None:
        """Make the update for the input `last` if it `is_waiting`, and take the fields of `x`.

        `shown` is the first of the fixed rows that the example shows.
        """
        code, size, width = self.code, self.size, self.plan.views.width
        fields, paired = self.slots + self.frame.fixed_field.start, 0
        for block, sources in self.plan.row_layout.with_columns():
            for firsts, count, fixed_count in _groups(len(block.rows), width - paired):
                for k in code.rolled(firsts.start, firsts.stop, firsts.step):
                    numbers = (paired + k + i for i in range(fixed_count))
                    beside = [(shown + i * size, fields + i) for i in numbers]
                    self._catch_up_rows(block, sources, k, count, is_waiting, last, x, beside)
            paired = min(width, paired + len(block.rows))
        for i in code.rolled(paired, width):
            fields[i] = dot(shown + i * size, x, size)

    def _catch_up_rows(
        self,
        block: RowBlock,
        sources: list[tuple[int, int]],
        first: Lanes,
        count: int,
        is_waiting: Lanes,
        last: Array,
        x: Array,
        beside: list[tuple[Array, Array]],
    ) -> None:
        """`count` rows of the block in one pass. `beside` are fixed rows, with their fields."""
        code, size = self.code, self.size
        numbers = [block.rows.start + first + k for k in range(count)]
        own = [(self.weight + i * size, self.slots + self.frame.field.start + i) for i in numbers]
        rows, fields = zip(*own, *beside, strict=True)
        updates, changes = zip(
            *(self._update(block, sources, first + k, is_waiting) for k in range(count)),
            strict=True,
        )
        moves = is_waiting * sum((step != 0.0) + (kept != 1.0) for kept, step in updates)
        for condition, update in ((moves == 0, ()), (moves, (updates, last))):
            with code.when(condition):
                for field, value in zip(fields, products(rows, x, size, *update), strict=True):
                    field[0] = value
        for i, row, has_changed in zip(numbers, rows, changes, strict=False):
            for _ in code.once_if(block.is_spherical and has_changed):
                radius = self.state[self.plan.layout.radii.start + i]
                self._scale(i, radius / sqrt(dot(row, row, size)), x)

    def _update(
        self, block: RowBlock, sources: list[tuple[int, int]], k: Lanes, is_waiting: Lanes
    ) -> tuple[tuple[Lanes, Lanes], Lanes]:
        """Give row k its shares of others. Returns what is left to do, and whether it moves."""
        code, frame, slots, size = self.code, self.frame, self.slots, self.size
        i = block.rows.start + k
        step, kept = slots[frame.change.start + i] / size, LoopVariable(constant(code, 1, F64))
        if frame.shrinkage:
            kept.value = 1 - slots[frame.shrinkage.start + i] / size
        moves = LoopVariable(is_waiting * ((step != 0.0) + (kept.value != 1.0)))
        for first, column in sources:
            share, other = slots[frame.shares.start + column + k], self.weight + (first + k) * size
            with code.when(is_waiting * (share != 0.0)):
                combine(self.weight + i * size, kept.value, share, other, size)
                kept.value = moves.value = 1
        return (kept.value, step), moves.value

    def hold_lengths(self, source: InputMemory, x: Array) -> None:
        def square(i: Index) -> Lanes:
            return dot(row := self.weight + i * self.size, row, self.size)

        def Q(i: Index) -> Lanes:
            return self._covariance(source, row := self.weight + i * self.size, row)

        with self.code.unrolling(False):
            hold_lengths(self.code, self.plan, self.state, square, Q, partial(self._scale, x=x))

    def drift(self, source: InputMemory, key: Lanes) -> None:
        """Turn the orthonormal last rows towards new ones, which are orthogonal to them all."""
        code, rows, size = self.code, self.plan.row_layout.drifting, self.size
        old, new = self.weight + rows.start * size, source.scratch + wide_room(size, 2)
        for a in code.rolled(0, len(rows)):
            own, normals = new + a * size, gaussian_input(code, source, word(mix(key ^ 1), a), 2)
            fill(own, size, lambda z: z, normals)
            for others, count in ((old, len(rows)), (new, a)):
                for b in code.rolled(0, count):
                    other = others + b * size
                    combine(own, 1.0, -dot(own, other, size), other, size)
            combine(own, 1.0 / sqrt(dot(own, own, size)), 0.0, own, size)
        loss = self.slots[self.frame.shares[-1]]
        for a in code.rolled(0, len(rows)):
            combine(old + a * size, 1.0 - loss, sqrt(loss * (2.0 - loss)), new + a * size, size)

    def _scale(self, i: Index, factor: Lanes, x: Array) -> None:
        (field,) = products([self.weight + i * self.size], x, self.size, [(factor, 0.0)])
        self.slots[self.frame.field.start + i] = field

    def shown_rows(self, key: Lanes, example: Lanes) -> Array:
        views = self.plan.views
        view = views.pick(example, uniform(_aside(key))).to(I64)
        return self.fixed + (views.first + view * views.width) * self.size

    def draw(self, source: InputMemory, key: Lanes, place: Lanes) -> Array:
        """The example's input. A cluster shows its labels at once."""
        draw_input, _ = INPUTS[self.plan.inputs]
        if self.plan.inputs != "clusters":
            return draw_input(self.code, source, key, place)
        cluster = PickedCluster(self.code, self.plan, source.data, uniform(_aside(key)))
        cluster.show_labels(self.slots)
        mean = self.fixed + cluster.number * self.size
        return draw_input(self.code, source, key, place, mean, cluster.deviation)

    def _covariance(self, source: InputMemory, row: Array, other: Array) -> Lanes:
        """Of two rows' fields."""
        if self.plan.inputs == "covariance":
            return weighted_dot(row, other, source.data, self.size)
        return dot(row, other, self.size)

    def ask(self, example: Lanes, origin: Lanes) -> None:
        """Leave the model's update in the slots. In registers, units share each instruction."""
        code, frame = self.code, self.frame
        slots = Registers(self.slots) if code.unrolls else self.slots
        size, together = self.size.to(F64), cpu.vector_lanes()
        answer(code, self.plan, slots, self.state, example, origin, size, together)
        for slot in (*frame.change, *frame.shrinkage, *frame.shares) if code.unrolls else ():
            self.slots[slot] = slots[slot]

    def _draw_normals(self, key: Lanes) -> None:
        """The rule's own. Word k gives numbers 2k and 2k + 1."""
        code, wanted, width = self.code, self.plan.program.frame.normals, _PAIRS_AT_ONCE
        drawn = code.private(len(wanted) + 2 * width)
        numbers = code.table(np.arange(width)).of(I64, width)[0]
        for first in code.rolled(0, (len(wanted) + 1) // 2, width):
            cosines, sines = normal_pair(word(key, numbers + first))
            in_turn = [lane // 2 + lane % 2 * width for lane in range(2 * width)]
            drawn.of(F64, 2 * width, 2)[first] = cosines.shuffled(in_turn, sines)
        for j in code.loop(len(wanted)):
            self.slots[wanted.start + j] = drawn[j]

    def show(self, source: InputMemory, key: Lanes) -> None:
        """Everything but the fields that the model reads."""
        code, plan, frame, slots, size = self.code, self.plan, self.frame, self.slots, self.size
        aside = _aside(key)
        if frame.normals:
            self._draw_normals(aside)
        for j in code.rolled(0, len(frame.uniforms)):
            slots[frame.uniforms.start + j] = uniform(word(aside, len(frame.normals) + j))
        for i in code.rolled(0, plan.rows * ("Q" in plan.reads)):
            row = self.weight + i * size
            slots[frame.Q.start + i] = self._covariance(source, row, row)
        column, others = frame.R.start, self.weight if plan.row_layout.drifting else self.fixed
        for moving, other, length in plan.row_layout.overlaps:
            for i in code.rolled(0, length):
                rows = self.weight + (moving + i) * size, others + (other + i) * size
                slots[column + i] = self._covariance(source, *rows)
            column += length


@lru_cache(KERNELS_KEPT)
def _weights_kernel(plan: KernelSpec) -> cpu.CpuKernel:
    _, kind = INPUTS[plan.inputs]

    def train(
        code: Code,
        states: Array,
        weights: Array,
        streams: Array,
        replicas: Lanes,
        scratch: Array,
        fixed: Array,
        data: Array,
        data_count: Lanes,
        size: Lanes,
        origin: Lanes,
        first: Lanes,
        stop: Lanes,
    ) -> None:
        source = InputMemory(size, scratch, data, data_count)
        for index in code.loop(replicas):
            state, weight = (
                states + index * plan.layout[-1].stop,
                weights + index * plan.rows * size,
            )
            replica, last = (
                _WeightsStep(code, plan, state, weight, fixed, size),
                LoopVariable(scratch.place),
            )
            for example in code.loop(first, stop):
                key = word(streams.of(I64)[index], example)
                x = replica.draw(source, key, example & 1)
                shown = replica.shown_rows(key, example)
                replica.catch_up(example > first, Array.at(last.value, kind), x, shown)
                with code.when(example % plan.rescaling.period == 0):
                    replica.hold_lengths(source, x)
                replica.show(source, key)
                replica.ask(example, origin)
                if plan.row_layout.drifting:
                    replica.drift(source, key)
                last.value = x.place
            with code.when(stop > first):
                final = Array.at(last.value, kind)
                replica.catch_up(stop > first, final, final, fixed)

    return cpu.CpuKernel(train, plan.unrolls(1))
