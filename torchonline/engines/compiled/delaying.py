"""The overlap engine's step for many rows on a CPU, which reads and writes them only now and then.

For a few examples k = 0, 1, … the rows are kept as c W + Σ s_k x_kᵀ, where s_k is f/N. W is read
once for all their fields, and written once with all their updates. In between, an update changes
only the fields that are yet to come, by s_k x_k · x_l. This changes nothing but rounding.
"""

from collections.abc import Callable
from functools import partial

from ...compiler.cpu import vector_lanes
from ...compiler.lanes import F64, Array, Index, Lanes, constant, fma, smaller, sqrt, where
from ...compiler.primitives import Slots
from .appending import AppendingStep
from .spec import DELAY

# The columns that follow a row's own: its fields, its s_k, its c and its squared length.
_FIELDS, _STEPS, _FACTOR, _SQUARE = 0, DELAY, 2 * DELAY, 2 * DELAY + 1


class DelayingStep(AppendingStep):
    """The step that adds the updates of `DELAY` examples at once.

    Those begin at multiples of `DELAY`, and so do a block, a rescaling and a rejoining of ties.
    """

    @property
    def _panel(self) -> int:
        return min(self.units_at_once, max(1, 2 * vector_lanes() // self.state.width))

    @property
    def _is_scaled(self) -> bool:
        """Whether c can differ from 1."""
        return bool(self.spec.program.frame.shrinkage) or self.spec.row_layout.is_spherical

    @property
    def _keeps_square(self) -> bool:
        return "Q" in self.spec.reads or self.spec.row_layout.is_spherical

    def _kept(self, first: Index, count: int = 1) -> Array:
        """The columns that follow the own ones of these rows."""
        return self._rows(first, count) + (self.spec.input_length + self.spec.rows)

    def _inputs(self, first: Index, count: int = 1) -> Array:
        """`count` of the x_k, as an array whose entry j is their coordinate j."""
        width = self.state.width
        return (self._after_rows + first).of(F64, count * width, DELAY * width)

    def before(self, example: Lanes, begin: Lanes) -> None:
        super().before(example, begin)
        code, length = self.code, self.spec.input_length
        self._turn = example % DELAY
        self._is_first = (self._turn == 0) + (example == begin)
        with code.when(self._is_first), code.unrolling(False):
            for i, count in self._groups():
                rows, kept = self._rows(i, count), self._kept(i, count)
                for k in range(DELAY):
                    kept[_STEPS + k] = 0.0
                kept[_FACTOR] = 1.0
                if self._keeps_square:
                    kept[_SQUARE] = self._dot(rows, 0, rows, 0, length)

    def after(self, example: Lanes, end: Lanes, extra_draw: Callable[[Lanes, int], Array]) -> None:
        code = self.code
        with code.when((self._turn == DELAY - 1) + (example + 1 == end)), code.unrolling(False):
            inputs = [self._inputs(k) for k in range(DELAY)]
            for i, count in self._groups():
                rows, kept = self._rows(i, count), self._kept(i, count)
                steps, factor = [kept[_STEPS + k] for k in range(DELAY)], kept[_FACTOR]
                for j in code.loop(self._own + 1):
                    total = factor * rows[j] if self._is_scaled else rows[j]
                    for step, x in zip(steps, inputs, strict=True):
                        total = fma(step, x[j], total)
                    rows[j] = total
        super().after(example, end, extra_draw)

    def _scale(self, i: Index, factor: Lanes) -> None:
        kept = self._kept(i)
        kept[_SQUARE] = kept[_SQUARE] * factor * factor
        if self._is_scaled:
            for j in range(_SQUARE):
                kept[j] *= factor
        else:  # it is being rescaled, and no update is waiting
            super()._scale(i, factor)

    def _square(self, i: Index) -> Lanes:
        return self._kept(i)[_SQUARE] if self._keeps_square else super()._square(i)

    _Q = _square  # the inputs are white

    def _covariance(self, i: Index, other: Slots, first: Index, count: Index) -> Lanes:
        kept, product = self._kept(i), partial(self._dot, other, first, first_b=0, count=count)
        total = kept[_FACTOR] * product(self._rows(i))
        for k in range(DELAY - 1):
            total = fma(kept[_STEPS + k], product(self._inputs(k)), total)
        return total

    def _write_fields(self, slots: Slots, z: Slots) -> None:
        code, spec, width = self.code, self.spec, self.state.width
        with code.when(self._is_first), code.unrolling(False):
            # The `DrawBuffer` has the numbers of consecutive examples side by side.
            drawn = (z.of(F64, width) + -self._turn).of(F64, DELAY * width, z.stride)
            for j in code.loop(spec.input_length):
                self._inputs(0, DELAY)[j] = drawn[j]
            for i, count in self._groups():
                rows, kept = self._rows(i, count), self._kept(i, count)
                for k, even in enumerate(self._half_fields(rows, 0)):
                    kept[_FIELDS + k] = even  # the registers cannot hold both halves
                for k, odd in enumerate(self._half_fields(rows, 1)):
                    kept[_FIELDS + k] = kept[_FACTOR] * (kept[_FIELDS + k] + odd)
        for i, count in self._groups():
            self._set_fields(slots, i, count, self._kept(i, count)[_FIELDS + self._turn])

    def _half_fields(self, rows: Array, half: int) -> list[Lanes]:
        """W x_k for each k, summed over the even or the odd columns, in the order of `_dot`."""
        inputs = [self._inputs(k) + half for k in range(DELAY)]

        def add(pair: Lanes, *totals: Lanes) -> list[Lanes]:
            column = (rows + half)[2 * pair]
            return [fma(column, x[2 * pair], y) for x, y in zip(inputs, totals, strict=True)]

        used, zero = self._own - self._turn, constant(self.code, -0.0, F64, rows.width)
        return self.code.accumulate([zero] * DELAY, (used + 1) // 2, add)

    def _add(
        self, slots: Slots, z: Slots, extra_draw: Callable[[int], Slots], example: Lanes
    ) -> None:
        code, x, length = self.code, self._inputs(self._turn), self.spec.input_length
        with code.unrolling(False):
            # As in `AppendingStep`, the part of x outside the used columns goes to a new one.
            (square,) = code.accumulate(
                [z[self._chi_square]],
                length - self._own,
                lambda j, total: [fma(x[self._own + j], x[self._own + j], total)],
            )
            x[self._own] = sqrt(square)
            for j in code.loop(self._own + 1, smaller(self._own + DELAY, length)):
                x[j] = 0.0
            together = self._dot(self._inputs(0, DELAY), 0, x, 0, (self._own + 2) & -2)
        products = [together.part(k, self.state.width) for k in range(DELAY)]
        square = products[0]
        for k in range(1, DELAY) if self._keeps_square else ():
            square = where(self._turn == k, products[k], square)
        for i, count in self._groups():
            kept, step = self._kept(i, count), self._steps(slots, i, count)
            if self._keeps_square:
                growth = fma(step, square, 2.0 * kept[_FIELDS + self._turn])
                kept[_SQUARE] = fma(step, growth, kept[_SQUARE])
            kept[_STEPS + self._turn] = step
            for k in range(1, DELAY):
                kept[_FIELDS + k] = fma(step, products[k], kept[_FIELDS + k])
