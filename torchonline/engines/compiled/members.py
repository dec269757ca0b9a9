"""The overlap engine's step for one row and a large cyclic ensemble, on a CPU.

A block of examples shows only a few members. So it is learnt in the span U of those and the truth,
with one more coordinate for the rest r of the student, and a new P. The direction of that P is
uniformly random among all others, and is drawn once, at the block's end. The law stays exact.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...compiler.code import Array, Code, Index, smaller
from ...compiler.lanes import F64, Lanes, constant, fma, sqrt, where
from .overlap_step import TINY, Draws, OverlapStep
from .plan import Plan

_AT_ONCE = 6  # directions, so that their sums stay in registers


def member_table(plan: Plan, fixed: Tensor) -> Tensor:
    """For each block: the triangle of its teachers' coordinates in U, and then U by columns."""
    views = plan.views
    members = torch.arange(-(-views.count // plan.members) * plan.members, device=fixed.device)
    rows = views.first + members.clamp(max=views.count - 1).reshape(-1, plan.members)
    shown = torch.nn.functional.pad(fixed[torch.nn.functional.pad(rows, (1, 0))], (0, 1))
    directions, triangles = torch.linalg.qr(shown.mT)
    return torch.cat([triangles.mT.flatten(1), directions.flatten(1)], 1).flatten()


class MemberStep(OverlapStep):
    """`table` is a `member_table`."""

    def __init__(
        self, code: Code, plan: Plan, state: Array, table: Array, constants: Array, size: Lanes
    ) -> None:
        super().__init__(code, plan.within_block, state, table, constants, size)
        self._whole, self._span = plan, plan.within_block.span
        self._small = state + plan.layout.work.start  # [U's coordinates | along r | P]
        self._rest = self._small + self.plan.row_length  # r, as [C | P], and then 1/|r|

    def _row(self, i: Index) -> tuple[Array, Index]:
        return self._small, self.plan.row_length

    def _view(self, example: Lanes, chance: Lanes | None) -> Lanes:
        return example - self._whole.block_start(example)

    def before(self, example: Lanes, begin: Lanes) -> None:
        whole = self._whole
        self._block = example % whole.views.count // whole.members
        self.fixed = self._table + self._block * (self._span * (self._span + whole.basis))
        # The teachers' coordinates are a triangle, so U is 0 beyond these.
        self._used = smaller(whole.views.first + (self._block + 1) * whole.members, whole.basis)
        with self.code.when((whole.block_start(example) == example) + (example == begin)):
            self._enter()

    def after(self, example: Lanes, end: Lanes, aside: Callable[[Lanes], Array]) -> None:
        whole, count = self._whole, self._whole.views.count
        with self.code.when((whole.block_start(example + 1) > example) + (example + 1 == end)):
            self._leave(aside(example // count * -(-count // whole.members) + self._block))

    def _direction(self, k: int, j: Lanes) -> Lanes:
        return (self.fixed + j * self._span)[self._span**2 + k]

    def _parts(self) -> Iterator[range]:
        return (range(k, min(k + _AT_ONCE, self._span)) for k in range(0, self._span, _AT_ONCE))

    def _in_span(self, vector: Array) -> list[Lanes]:
        """U times the vector."""
        found, zero = [], constant(self.code, 0, F64, self.state.width)
        for part in self._parts():

            def add(j: Lanes, *totals: Lanes, part: range = part) -> list[Lanes]:
                x = vector[j]
                return [fma(x, self._direction(k, j), totals[k - part.start]) for k in part]

            found += self.code.accumulate([zero] * len(part), self._used, add)
        return found

    def _add_span(
        self, target: Array, first: Callable[[Lanes], Lanes], shares: list[Lanes]
    ) -> None:
        """Entry j becomes `first(j)` plus that of Uᵀ times the shares."""
        for part in self._parts():
            for j in self.code.rolled(0, self._used):
                total = target[j] if part.start else first(j)
                for k in part:
                    total = fma(shares[k], self._direction(k, j), total)
                target[j] = total
        for j in self.code.rolled(self._used, self._whole.basis):
            target[j] = first(j)

    def _enter(self) -> None:
        row, small, rest, last = self.state, self._small, self._rest, self._whole.basis
        with self.code.unrolling(False):
            inside = self._in_span(row)
            self._add_span(rest, row.__getitem__, [-x for x in inside])
            rest[last] = row[last]
            square = self._dot(rest, 0, rest, 0, last + 1)
        for k, x in enumerate([*inside, sqrt(square), 0.0]):
            small[k] = x
        # Without a rest, any direction outside will do.
        rest[last] = where(square < TINY, 1.0, row[last])
        rest[last + 1] = 1.0 / sqrt(where(square < TINY, 1.0, square))

    def _leave(self, z: Array) -> None:
        """P turns along what U and r leave of the random vector `z`."""
        row, small, rest, last = self.state, self._small, self._rest, self._whole.basis
        outside, inverse = z[2 * Draws.aside(self._whole).pairs], rest[last + 1]
        with self.code.unrolling(False):
            inside = self._in_span(z)
            along = self._dot(rest, 0, z, 0, last + 1) * inverse
            square = self._dot(z, 0, z, 0, last + 1) + outside - along * along
            for x in inside:
                square = fma(-x, x, square)
            step = small[self._span + 1] / sqrt(square)
            kept = fma(-step, along, small[self._span]) * inverse

            def moved(j: Index) -> Lanes:
                return fma(kept, rest[j], step * z[j])

            self._add_span(row, moved, [fma(-step, x, small[k]) for k, x in enumerate(inside)])
        row[last] = sqrt(fma(moved(last), moved(last), step * step * outside))
