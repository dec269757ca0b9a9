"""The weights engine on a CPU: one replica at a time, vectorised along N.

Reading rows from the cache takes longer than the arithmetic, so an example's update waits for the
next input, and one pass over a row updates it and takes its field, and a fixed row's too.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ...compiler import cpu
from ...compiler.code import Array, Code, Variable
from ...compiler.lanes import F64, I64, Lanes, constant, converted, fma, sqrt
from ...dynamics.layout import Block
from ...dynamics.process import Process
from ..base import HOLD_EVERY, Snapshot, Start
from .answer import KERNELS_KEPT, answer, holding_factor
from .engine import Batch, CpuEngine
from .plan import Plan
from .random_numbers import mix, normal_pair, replica_streams, uniform, word
from .weights_inputs import INPUTS, Source, gaussian_input, room

_WIDTH = 16
Terms = Callable[..., list[Lanes]]


class CompiledWeights(CpuEngine):
    name = "weights"

    @classmethod
    def unsupported(cls, process: Process) -> str | None:
        if process.inputs.kind not in INPUTS:
            return "compiled code cannot call a function for its inputs"
        return process.why_needs_inputs

    def __init__(self, process: Process, start: Start) -> None:
        super().__init__(process, start)
        scratch = room(process.size, 3) + len(process.shape.drifting) * process.size
        self._share_out(1, lambda replicas: [(replicas, 1)], int(scratch))  # type: ignore[arg-type]
        self._kernel = _weights_kernel(self._plan, process.inputs.kind)
        self._weight = cpu.aligned_zeros(start.replicas, process.rows, process.size)
        self._fixed = cpu.aligned_zeros(*process.fixed_rows.shape)
        self._fixed[...] = process.fixed_rows.numpy()
        self._data = (
            np.empty(0) if process.inputs.data is None else process.inputs.data.double().numpy()
        )
        self._streams = replica_streams(start.seed, self.name, start.replicas)
        self._begin()

    def _queue(self, stop: int) -> None:
        def train(batch: Batch) -> None:
            first = batch.replicas.start
            self._kernel(
                batch.states, self._weight[first:], self._streams[first:], batch.groups,
                batch.scratch, self._fixed, self._data, len(self._data), self.process.size,
                self.start.origin, self.example, stop,
            )  # fmt: skip

        self._run(train, stop)

    def _view(self) -> Snapshot:
        return super()._view()._replace(rows=torch.from_numpy(self._weight))

    def restore(self, example: int, snapshot: Snapshot) -> None:
        super().restore(example, snapshot)
        self._weight[...] = snapshot.rows.numpy()


def _sums_along(size: Lanes, count: int, terms: Terms) -> list[Lanes]:
    """`totals = terms(j, width, *totals)` along a row. Every pass adds in this one order."""
    code, sums = size.code, []
    whole = size - size % _WIDTH
    for width, first, stop in ((_WIDTH, 0, whole), (1, whole, size)):
        totals = [Variable(constant(code, 0, F64, width)) for _ in range(count)]
        for j in code.rolled(first, stop, width):
            values = terms(j, width, *(total.value for total in totals))
            for total, value in zip(totals, values, strict=True):
                total.value = value
        sums.append([total.value.sum() for total in totals])
    return [wide + rest for wide, rest in zip(*sums, strict=True)]


def _at(array: Array, j: Lanes, width: int) -> Lanes:
    return array.of(array.kind, width, 1)[j]


def _pass(row: Array, x: Array, size: Lanes, update: Any = (), beside: Any = ()) -> Lanes:
    """The row's product with x.

    With `update` = (kept, step, last), first row ← kept · row + step · last. With `beside` =
    (other, field), the same pass leaves the other row's product in `field[0]`.
    """

    def terms(j: Lanes, width: int, *totals: Lanes) -> list[Lanes]:
        weights, shared = (
            [_at(own, j, width) for own in (row, *beside[:1])],
            _at(x, j, width).to(F64),
        )
        if update:
            kept, step, last = update
            row.of(F64, width, 1)[j] = weights[0] = fma(
                _at(last, j, width), step, kept * weights[0]
            )
        return [fma(weight, shared, total) for weight, total in zip(weights, totals, strict=True)]

    field, *others = _sums_along(size, 1 + bool(beside), terms)
    if beside:
        beside[1][0] = others[0]
    return field


# `code.share` compiles each of these once.


def _dot(row: Array, x: Array, size: Lanes, *beside: Array) -> Lanes:
    return _pass(row, x, size, (), beside)


def _update_and_dot(
    row: Array, kept: Lanes, step: Lanes, last: Array, x: Array, size: Lanes, *beside: Array
) -> Lanes:
    return _pass(row, x, size, (kept, step, last), beside)


def _copy(row: Array, x: Array, size: Lanes) -> Lanes:
    def terms(j: Lanes, width: int, total: Lanes) -> list[Lanes]:
        row.of(F64, width, 1)[j] = _at(x, j, width)
        return [total]

    return _sums_along(size, 1, terms)[0]


def _aside(key: Lanes) -> Lanes:
    """The stream of everything but the input."""
    return mix(key ^ -1)


class _Replica:
    """One replica's part of the kernel."""

    def __init__(
        self, code: Code, plan: Plan, state: Array, weight: Array, fixed: Array, size: Lanes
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
        for block, sources in self.plan.shape.with_columns():
            count = min(len(block.rows), width - paired)
            for k in code.rolled(0, count) if count else ():
                beside = shown + (paired + k) * size, fields + paired + k
                self._catch_up_row(block, sources, k, is_waiting, last, x, *beside)
            for k in code.rolled(count, len(block.rows)) if count < len(block.rows) else ():
                self._catch_up_row(block, sources, k, is_waiting, last, x)
            paired += count
        for i in code.rolled(paired, width):
            fields[i] = code.share(_dot, shown + i * size, x, size)

    def _catch_up_row(
        self,
        block: Block,
        sources: list[tuple[int, int]],
        k: Lanes,
        is_waiting: Lanes,
        last: Array,
        x: Array,
        *beside: Array,
    ) -> None:
        code, frame, slots, size = self.code, self.frame, self.slots, self.size
        i = block.rows.start + k
        row, field = self.weight + i * size, frame.field.start + i
        step, kept = slots[frame.change.start + i] / size, Variable(constant(code, 1, F64))
        if frame.shrinkage:
            kept.value = 1 - slots[frame.shrinkage.start + i] / size
        moves = is_waiting * ((step != 0.0) + (kept.value != 1.0))
        rescales = Variable(moves)
        for first, column in sources:
            share, other = slots[frame.shares.start + column + k], (first + k) * size
            with code.when(is_waiting * (share != 0.0)):
                self._combine(row, kept.value, share, self.weight + other)
                kept.value = rescales.value = 1
        with code.when(moves == 0):
            slots[field] = code.share(_dot, row, x, size, *beside)
        with code.when(moves):
            update = kept.value, step, last
            slots[field] = code.share(_update_and_dot, row, *update, x, size, *beside)
        if block.is_spherical:
            with code.when(rescales.value):
                radius = self.state[self.plan.layout.radii.start + i]
                self._scale(i, radius / sqrt(code.share(_dot, row, row, size)), x)

    def hold_lengths(self, x: Array) -> None:
        code = self.code
        for block in (block for block in self.plan.shape.blocks if block.held):
            for k in code.rolled(0, len(block.rows)):
                row = self.weight + (block.rows.start + k) * self.size
                Q = code.share(_dot, row, row, self.size)
                with code.when((factor := holding_factor(self.plan, self.state, Q)) != 1.0):
                    for first in block.held:
                        self._scale(first + k, factor, x)

    def drift(self, source: Source, key: Lanes) -> None:
        """Turn the orthonormal last rows towards new ones, which are orthogonal to them all."""
        code, rows, size = self.code, self.plan.shape.drifting, self.size
        old, new = self.weight + rows.start * size, source.scratch + room(size, 3)
        for a in code.rolled(0, len(rows)):
            own, normals = new + a * size, gaussian_input(code, source, word(mix(key ^ 1), a), 2)
            code.share(_copy, own, normals, size)
            for others, count in ((old, len(rows)), (new, a)):
                for b in code.rolled(0, count):
                    other = others + b * size
                    self._combine(own, 1.0, -code.share(_dot, own, other, size), other)
            self._combine(own, 1.0 / sqrt(code.share(_dot, own, own, size)), 0.0, own)
        loss = self.slots[self.frame.shares[-1]]
        for a in code.rolled(0, len(rows)):
            self._combine(old + a * size, 1.0 - loss, sqrt(loss * (2.0 - loss)), new + a * size)

    def _combine(self, row: Array, kept: Lanes | float, share: Lanes | float, other: Array) -> None:
        factors = (converted(self.code, value, F64, 1) for value in (kept, share))
        self.code.share(_update_and_dot, row, *factors, other, other, self.size)

    def _scale(self, i: Lanes, factor: Lanes, x: Array) -> None:
        row, zero = self.weight + i * self.size, constant(self.code, 0, F64)
        field = self.code.share(_update_and_dot, row, factor, zero, x, x, self.size)
        self.slots[self.frame.field.start + i] = field

    def shown_rows(self, key: Lanes, example: Lanes) -> Array:
        views = self.plan.views
        view = views.pick(example, uniform(_aside(key))).to(I64)
        return self.fixed + (views.first + view * views.width) * self.size

    def show(self, key: Lanes) -> None:
        """Everything but the fields that the process reads."""
        code, plan, frame, slots, size = self.code, self.plan, self.frame, self.slots, self.size
        aside = _aside(key)
        for pair in code.rolled(0, (len(frame.normals) + 1) // 2):
            first, second = normal_pair(word(aside, pair))
            slots[frame.normals.start + 2 * pair] = first
            with code.when(2 * pair + 1 < len(frame.normals)):
                slots[frame.normals.start + 2 * pair + 1] = second
        for j in code.rolled(0, len(frame.uniforms)):
            slots[frame.uniforms.start + j] = uniform(word(aside, len(frame.normals) + j))
        for i in code.rolled(0, plan.rows * ("Q" in plan.reads)):
            row = self.weight + i * size
            slots[frame.Q.start + i] = code.share(_dot, row, row, size)
        column, others = frame.R.start, self.weight if plan.shape.drifting else self.fixed
        for moving, other, length in plan.shape.overlaps:
            for i in code.rolled(0, length):
                rows = self.weight + (moving + i) * size, others + (other + i) * size
                slots[column + i] = code.share(_dot, *rows, size)
            column += length


@lru_cache(KERNELS_KEPT)
def _weights_kernel(plan: Plan, inputs: str) -> cpu.Kernel:
    draw_input, kind = INPUTS[inputs]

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
        source = Source(size, scratch, data, data_count)
        for index in code.loop(replicas):
            state, weight = (
                states + index * plan.layout[-1].stop,
                weights + index * plan.rows * size,
            )
            replica, last = (
                _Replica(code, plan, state, weight, fixed, size),
                Variable(scratch.place),
            )
            for example in code.loop(first, stop):
                key = word(streams.of(I64)[index], example)
                x = draw_input(code, source, key, example & 1)
                shown = replica.shown_rows(key, example)
                replica.catch_up(example > first, Array.at(last.value, kind), x, shown)
                with code.when(example % HOLD_EVERY == 0):
                    replica.hold_lengths(x)
                replica.show(key)
                answer(code, plan, replica.slots, state, example, origin, size.to(F64))
                if plan.shape.drifting:
                    replica.drift(source, key)
                last.value = x.place
            with code.when(stop > first):
                final = Array.at(last.value, kind)
                replica.catch_up(stop > first, final, final, fixed)

    return cpu.Kernel(train, plan.unrolls(1))
