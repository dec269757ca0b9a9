"""The drift of the last rows, for the overlap engine on any device.

They are orthonormal rows E, and become cE + sU for new random orthonormal rows U. U is drawn as an
input is: coordinates along the basis and P's columns, and then a factor of the Gram matrix of the
rest, in as many extra columns as there are drifting rows.
"""

from collections.abc import Callable

from ...compiler.code import Code, Index
from ...compiler.lanes import Lanes, fma, sqrt, where
from ...compiler.primitives import Slots
from .plan import KernelSpec

Dot = Callable[[Slots, Index, Slots, Index, Index], Lanes]  # two arrays, their starts, a length


class Drift:
    """`work` has room for a row of U for each drifting row."""

    def __init__(self, code: Code, plan: KernelSpec, state: Slots, work: Slots, dot: Dot) -> None:
        self.code, self.state, self.work, self.dot = code, state, work, dot
        self.rows, self.length = plan.row_layout.drifting, plan.row_length
        self.count = len(self.rows)
        self.width = self.length + self.count

    def draw(self, a: int, z: Slots, square: Lanes) -> None:
        """Row a of the Gaussian rows. `square` is a χ² that lacks `count` − 1 − a degrees."""
        code, work, first = self.code, self.work, a * self.width
        for j in code.loop(self.length + a):
            work[first + j] = z[j]
        if spare := self.count - 1 - a:
            square = square + self.dot(z, self.length + a, z, self.length + a, spare)
        work[first + self.length + a] = sqrt(square)
        for j in code.loop(spare):
            work[first + self.length + a + 1 + j] = 0.0 * square

    def turn(self, loss: Lanes) -> None:
        """With c = 1 − `loss`, once every row is drawn."""
        code, state, work, width = self.code, self.state, self.work, self.width
        for a in code.loop(self.count):
            for b in code.loop(self.count):
                self._remove(a * width, state, self._start_of(b), self.length)
            self._orthonormalise(a, 0)
        kept, taken = 1.0 - loss, sqrt(loss * (2.0 - loss))
        # Only these rows use the last columns of P, which with the extra ones are folded back.
        shared = self.length - self.count
        for a in code.loop(self.count):
            row, own = self._start_of(a), a * width
            for j in code.loop(self.length):
                work[own + j] = fma(kept, state[row + j], taken * work[own + j])
            for j in code.loop(shared):
                state[row + j] = work[own + j]
            for j in code.loop(self.length, width):
                work[own + j] = taken * work[own + j]
        for a in code.loop(self.count):
            self._orthonormalise(a, shared, into=self._start_of(a) + shared)

    def _start_of(self, a: Index) -> Index:
        return (self.rows.start + a) * self.length

    def _remove(self, first: Index, other: Slots, start: Index, length: int) -> Lanes:
        along = self.dot(self.work, first, other, start, length)
        for j in self.code.loop(length):
            self.work[first + j] = fma(-along, other[start + j], self.work[first + j])
        return along

    def _orthonormalise(self, a: Index, column: int, into: Index | None = None) -> None:
        """Row a against the earlier ones, from `column` on. Its factor goes `into` the state."""
        work, first, length = self.work, a * self.width + column, self.width - column
        for b in self.code.loop(a):
            along = self._remove(first, work, b * self.width + column, length)
            if into is not None:
                self.state[into + b] = along
        norm = sqrt(self.dot(work, first, work, first, length))
        if into is not None:
            self.state[into + a] = norm
        inverse = 1.0 / where(norm > 1e-150, norm, 1.0)
        for j in self.code.loop(length):
            work[first + j] *= inverse
