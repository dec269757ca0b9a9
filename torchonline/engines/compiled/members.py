"""The overlap engine's step for one row and a large cyclic ensemble, on a CPU.

A block of examples shows only a few members. So it is learnt in few coordinates: the true teacher's
direction, an orthonormal basis U for the other parts of those members, the direction of the
student's rest r, and a new P. The true teacher lies along the first axis, so U, r and the random
vectors are written without that coordinate.

The direction of that P is uniformly random among all others, and is drawn once, at the block's end.
For a recorded time inside a block, the direction is rotated back from the block's end, example by
example. So the records in one block have their exact joint distribution.
"""

import operator
from collections.abc import Callable, Iterator
from functools import reduce

import torch
from torch import Tensor

from ...compiler.code import Code, LoopVariable
from ...compiler.lanes import F64, Array, Index, Lanes, constant, fma, smaller, sqrt, where
from ...compiler.program import consecutive
from .overlap_step import TINY, OverlapStep, is_valid_pivot
from .random_numbers import DrawCounts
from .spec import KernelSpec

_AT_ONCE = 5  # directions, so that their sums stay in registers; it divides a block's members
_SMALL_REST = 1e-3  # as a share of the row's square; a difference of squares loses its digits


def member_table(spec: KernelSpec, fixed: Tensor) -> Tensor:
    """Each block's numbers: the triangle of its teachers' few coordinates, then U by columns."""
    views = spec.views
    members = torch.arange(-(-views.count // spec.members) * spec.members, device=fixed.device)
    rows = views.first + members.clamp(max=views.count - 1).reshape(-1, spec.members)
    shown = torch.nn.functional.pad(fixed[torch.nn.functional.pad(rows, (1, 0))], (0, 1))
    directions, triangles = torch.linalg.qr(shown[:, 1:, 1:].mT)
    own = torch.cat([shown[..., :1], torch.nn.functional.pad(triangles.mT, (0, 0, 1, 0))], -1)
    return torch.cat([own.flatten(1), directions.flatten(1)], 1).flatten()


class MemberStep(OverlapStep):
    """The step within a block of members. `table` is a `member_table`."""

    def __init__(
        self,
        code: Code,
        spec: KernelSpec,
        state: Array,
        table: Array,
        constants: Array,
        size: Lanes,
    ) -> None:
        super().__init__(code, spec.within_block, state, table, constants, size)
        self._whole, self._span = spec, spec.within_block.span
        self._outside = 2 * DrawCounts.extra(spec).pairs  # the place of a random vector's χ²
        small, shares, turns, saved = (
            state + (spec.layout.work.start + part.start) for part in consecutive(spec.member_work)
        )
        self._small = small  # [along the truth | U's coordinates | along r | P]
        # The row without its first coordinate is r + U `_inside`, and has P at `_last`.
        self._rest, self._last, self._inside = state + 1, spec.basis - 1, shares
        # Coordinates in U pass through memory. In registers they would push out a loop's own sums.
        self._shares, self._inverse = shares + spec.members, shares + 2 * spec.members  # 1/|r|
        self._turns = turns  # for each example, P's parts along its old direction and across it
        self._saved = saved  # the state at a recorded time inside the block

    def _row(self, i: Index) -> tuple[Array, Index]:
        return self._small, self.spec.row_length

    def _view(self, example: Lanes, pick: Lanes | None) -> Lanes:
        return example - self._whole.block_start(example)

    def before(self, example: Lanes, begin: Lanes) -> None:
        whole = self._whole
        self._block = example % whole.views.count // whole.members
        self.fixed = self._table + self._block * (self._span**2 + whole.members * self._last)
        # The teachers' coordinates are a triangle, so U is 0 beyond these.
        self._used = smaller((self._block + 1) * whole.members, self._last)
        self._turn = self._turns + 2 * self._view(example, None)
        with (
            self.code.when((whole.block_start(example) == example) + (example == begin)),
            self.code.unrolling(False),
        ):
            self._begin_block()

    def _lengthen(self, P: Array, along: Lanes, across_squared: Lanes) -> None:
        self._turn[0], self._turn[1] = along, across_squared
        super()._lengthen(P, along, across_squared)

    def run_end(self, end: Lanes) -> Lanes:
        whole, count = self._whole, self._whole.views.count
        first = whole.block_start(end - 1)
        return first + smaller(count - first % count, whole.members)

    def after(self, example: Lanes, end: Lanes, extra_draw: Callable[[Lanes, int], Array]) -> None:
        code, whole, count = self.code, self._whole, self._whole.views.count
        with code.when(example + 1 == end):
            for place, saved in self._places_to_save():
                saved[0] = place[0]
        with code.when(whole.block_start(example + 1) > example):
            block = example // count * -(-count // whole.members) + self._block
            z = extra_draw(block, 0)
            with code.when(example >= end), code.unrolling(False):
                for place, saved in self._places_to_save():
                    place[0] = saved[0]
                self._leave_rest(constant(code, 1, F64))
                self._make_direction(z)
                for back in code.rolled(0, example + 1 - end):
                    self._turn_back(z, extra_draw(block * whole.members + back, 1), back)
            with code.unrolling(False):
                self._end_block(z)

    def _places_to_save(self) -> Iterator[tuple[Array, Array]]:
        layout, length = self._whole.layout, self.spec.row_length
        for j in self.code.rolled(0, length):
            yield self._small + j, self._saved + j
        for j in self.code.rolled(0, layout.exponents.stop - layout.scalars.start):
            yield self.state + (layout.scalars.start + j), self._saved + (length + j)

    def _make_direction(self, z: Array, other: Array | None = None) -> None:
        """Make the random vector `z` a unit vector, orthogonal to U, r and the `other` direction.

        After the row's coordinates, `z` has two more for its part outside them: one along the
        outside part of `other`, and one across that.
        """
        rest, last = self._rest, self._last
        self._in_span(z, self._shares)
        share = self._dot(rest, 0, z, 0, last + 1) * self._inverse[0] * self._inverse[0]
        for j in self.code.rolled(0, last + 1):
            z[j] = fma(-share, rest[j], z[j])
        for k in self.code.rolled(0, self._whole.members):
            self._shares[k] = -self._shares[k]
        self._add_span(z)
        z[last + 2], z[self._outside] = sqrt(z[self._outside]), 0.0
        if other is None:
            self._join_outside(z, z[last + 2])
        else:
            share = self._dot(other, 0, z, 0, last + 2)
            for j in self.code.rolled(0, last + 2):
                z[j] = fma(-share, other[j], z[j])
        inverse = 1.0 / sqrt(self._dot(z, 0, z, 0, last + 3))
        for j in self.code.rolled(0, last + 3):
            z[j] *= inverse

    def _join_outside(self, z: Array, across: Lanes) -> None:
        """Merge the two outside coordinates of `z` into one."""
        last = self._last
        z[last + 1], z[last + 2] = sqrt(fma(z[last + 1], z[last + 1], across * across)), 0.0

    def _turn_back(self, direction: Array, z: Array, back: Lanes) -> None:
        """Rotate P's `direction` back over one example, which is `back` before the block's last."""
        along, across_squared = (self._turn[k - 2 * back] for k in (0, 1))
        # A replica that diverges later in the block must still be finite at the recorded time.
        is_valid = is_valid_pivot(square := fma(along, along, across_squared))
        cosine = where(is_valid, along / sqrt(square), 1.0)
        sine = where(is_valid, sqrt(across_squared / square), 0.0)
        self._make_direction(z, direction)
        for j in self.code.rolled(0, self._last + 2):
            direction[j] = fma(cosine, direction[j], sine * z[j])
        self._join_outside(direction, sine * z[self._last + 2])

    def _parts(self) -> Iterator[tuple[Lanes, list[Array]]]:
        """U's vectors, a few at a time, with the number of the first."""
        count = self._whole.members
        for first in self.code.rolled(0, count, _AT_ONCE):
            start = self.fixed + (first + self._span**2)
            yield first, [(start + k).of(F64, 1, count) for k in range(_AT_ONCE)]

    def _in_span(self, vector: Array, target: Array) -> None:
        """Write the coordinates of `vector` in U to `target`."""
        zeros = [constant(self.code, 0, F64, self.state.width)] * _AT_ONCE
        for first, directions in self._parts():

            def add(j: Lanes, *totals: Lanes, directions: list[Array] = directions) -> list[Lanes]:
                x = vector[j]
                return [fma(x, u[j], total) for u, total in zip(directions, totals, strict=True)]

            for k, total in enumerate(self.code.accumulate(zeros, self._used, add)):
                target[first + k] = total

    def _add_span(self, target: Array) -> None:
        """Add to `target` the vector with the coordinates `_shares` in U."""
        for first, directions in self._parts():
            shares = [self._shares[first + k] for k in range(_AT_ONCE)]
            for j in self.code.rolled(0, self._used):
                total = target[j]
                for share, u in zip(shares, directions, strict=True):
                    total = fma(share, u[j], total)
                target[j] = total

    def _leave_rest(self, is_wanted: Lanes) -> None:
        """Subtract the row's part in U, in the lanes where that is wanted, so that r is left."""
        for k in self.code.rolled(0, self._whole.members):
            self._shares[k] = where(is_wanted, -self._inside[k], 0.0)
            self._inside[k] += self._shares[k]
        self._add_span(self._rest)

    def _products(self, vector: Array, *others: Array) -> list[Lanes]:
        """The products of `vector` with the `others`, in enough sums to keep a processor busy."""
        ways, length = 4 // len(others), self._last + 1
        pairs = [(other, k) for other in others for k in range(ways)]

        def add(part: Lanes, *totals: Lanes) -> list[Lanes]:
            own = [vector[part * ways + k] for k in range(ways)]
            terms = zip(pairs, totals, strict=True)
            return [fma(own[k], other[part * ways + k], total) for (other, k), total in terms]

        zeros = [constant(self.code, 0, F64, self.state.width)] * 4
        sums = self.code.accumulate(zeros, length // ways, add)
        totals = [reduce(operator.add, sums[k : k + ways]) for k in range(0, 4, ways)]
        for j in range(length - length % ways, length):
            totals = [fma(vector[j], x[j], total) for x, total in zip(others, totals, strict=True)]
        return totals

    def _begin_block(self) -> None:
        """Find the row's few coordinates. r is written out only where it is small."""
        code, small, rest, last = self.code, self._small, self._rest, self._last
        count = self._whole.members
        self._in_span(rest, self._inside)
        (whole,) = self._products(rest, rest)
        small[0] = self.state[0]
        for k in code.loop(count):
            small[1 + k] = self._inside[k]
        square = LoopVariable(whole - self._dot(self._inside, 0, self._inside, 0, count))
        with code.when((is_small := square.value <= fma(_SMALL_REST, whole, TINY)).any()):
            self._leave_rest(is_small)
            square.value = where(is_small, self._dot(rest, 0, rest, 0, last + 1), square.value)
        small[1 + count], small[2 + count] = sqrt(square.value), 0.0
        # Without a rest, any direction outside will do.
        is_missing = square.value < TINY
        rest[last] = where(is_missing, 1.0, rest[last])
        self._inverse[0] = 1.0 / sqrt(where(is_missing, 1.0, square.value))

    def _end_block(self, z: Array) -> None:
        """Put the row together again. P points along the random `z`'s part outside U and r."""
        small, rest, last, count = self._small, self._rest, self._last, self._whole.members
        code, inside, shares = self.code, self._inside, self._shares
        self._in_span(z, shares)
        along, square = self._products(z, rest, z)
        outside, inverse = fma(z[last + 1], z[last + 1], z[self._outside]), self._inverse[0]
        along = (along - self._dot(inside, 0, shares, 0, count)) * inverse
        square = square + outside - along * along - self._dot(shares, 0, shares, 0, count)
        step = small[2 + count] / sqrt(square)
        kept = fma(-step, along, small[1 + count]) * inverse
        self.state[0] = small[0]
        for k in code.loop(count):
            shares[k] = fma(-kept, inside[k], fma(-step, shares[k], small[1 + k]))
        for j in code.loop(last + 1):
            rest[j] = fma(kept, rest[j], step * z[j])
        rest[last] = sqrt(fma(rest[last], rest[last], step * step * outside))
        self._add_span(rest)
