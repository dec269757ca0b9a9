"""The overlap engine's step for several rows on a CPU, without rotations at every example.

What the rows' coordinates leave of an input is a new direction, so it becomes a new column of P.
After a block of examples, Gram–Schmidt folds P back into a triangle. The law stays exact.

Meanwhile the rows lie column by column. So several units share each instruction where there are too
few replicas to fill it. Each number meets the same arithmetic, so the bits do not depend on that.
"""

from collections.abc import Callable, Iterator

import numpy as np

from ...compiler.code import F64, I64, Array, Code, Index, Lanes, fma, sqrt, where
from ...compiler.primitives import Registers, Slots
from .overlap_step import HUGE, OverlapStep, can_lead
from .spec import KernelSpec

_LONGEST_UNROLLED_FOLD = 16  # columns


class AppendingStep(OverlapStep):
    def __init__(
        self,
        code: Code,
        plan: KernelSpec,
        state: Array,
        table: Array,
        constants: Array,
        size: Lanes,
    ) -> None:
        super().__init__(code, plan, state, table, constants, size)
        self.units_at_once = plan.units_at_once(state.width)
        self._work = state + plan.layout.work.start

    def _rows(self, first: Index, count: int = 1) -> Array:
        """Its entry j is column j of `count` rows."""
        width = self.state.width
        return (self._work + first).of(F64, count * width, self.plan.rows * width)

    def _row(self, i: Index) -> tuple[Array, Index]:
        return self._rows(i), self.plan.input_length

    def _groups(self, first: Index = 0) -> Iterator[tuple[Index, int]]:
        """The first row and the size of each group that shares instructions, from about `first`."""
        count = self.units_at_once
        whole, rest = divmod(self.plan.rows, count)
        for group in self.code.loop(first // count, whole):
            yield group * count, count
        if rest:
            yield whole * count, rest

    def before(self, example: Lanes, begin: Lanes) -> None:
        code, plan = self.code, self.plan
        with code.when(example == begin):
            for i in code.rolled(0, plan.rows):
                for j in code.rolled(0, plan.row_length):
                    self._rows(i)[j] = self.state[i * plan.row_length + j]
                for j in code.rolled(plan.row_length, plan.input_length):
                    self._rows(i)[j] = 0.0

    def after(self, example: Lanes, end: Lanes, aside: Callable[[Lanes, int], Array]) -> None:
        code, plan = self.code, self.plan
        with code.when((plan.block_start(example + 1) > example) + (example + 1 == end)):
            self._fold()
        with code.when(example + 1 == end):
            for i in code.rolled(0, plan.rows):
                for j in code.rolled(0, plan.row_length):
                    self.state[i * plan.row_length + j] = self._rows(i)[j]

    def _hold_lengths(self, example: Lanes) -> None:
        with self.code.unrolling(False):  # it runs rarely, and would double the time to compile
            super()._hold_lengths(example)

    def _show_fields(self, slots: Slots, z: Slots) -> None:
        for i, count in self._groups():
            first = self.plan.program.frame.field.start + i
            fields = self._dot(self._rows(i, count), 0, z, 0, self.plan.input_length - 1)
            if isinstance(slots, Registers):
                slots.spread(first, count, fields)  # type: ignore[arg-type]
            else:
                slots.of(F64, fields.width, slots.width)[first] = fields

    def _add(self, slots: Slots, z: Slots, aside: Callable[[int], Slots], example: Lanes) -> None:
        code, plan = self.code, self.plan
        # The directions that no example has taken yet belong to the rest, which takes the next one.
        own, square = plan.row_length + example % plan.appended, z[self._chi_square]
        for j in range(plan.row_length, plan.input_length):
            is_taken = own > j
            square = where(is_taken, square, fma(z[j], z[j], square))
            z[j] = where(is_taken, z[j], 0.0)
        z[own] = sqrt(square)
        for i, count in self._groups():
            first, rows = plan.program.frame.change.start + i, self._rows(i, count)
            if isinstance(slots, Registers):
                f = slots.together(range(first, first + count))  # type: ignore[arg-type]
            else:
                f = slots.of(F64, rows.width, slots.width)[first]
            step = f * self._inverse_size
            for j in code.loop(plan.input_length):
                rows[j] = fma(step, z[j], rows[j])

    def _fold(self) -> None:
        """Modified Gram–Schmidt. The triangle gathers behind the last column, and then moves up."""
        code, plan, basis = self.code, self.plan, self.plan.basis
        length = plan.input_length - basis
        numbers = code.table(np.repeat(np.arange(plan.rows), self.state.width))
        with code.unrolling(length <= _LONGEST_UNROLLED_FOLD):
            for p in code.rolled(0, plan.rows):
                pivot = self._rows(p) + basis
                square = self._dot(pivot, 0, pivot, 0, length)
                leads, root = can_lead(square), sqrt(square)
                if len(plan.rescaling.holds) > 1:  # or a NaN would reach the other learners
                    with code.when((where(square < HUGE, 0.0, 1.0) > 0.0).any()):
                        for j in code.rolled(0, length):
                            pivot[j] = where(leads, pivot[j], 0.0)
                for i, count in self._groups(p + 1):
                    rows = self._rows(i, count) + basis
                    follows = where(leads, numbers.of(I64, rows.width, self.state.width)[i], 0) > p
                    # A true quotient is exactly 1 for a row that equals the pivot.
                    share = where(follows, self._dot(rows, 0, pivot, 0, length) / square, 0.0)
                    rows[length + p] = where(follows, share * root, 0.0)
                    for j in code.loop(length):
                        rows[j] = fma(-share, pivot[j], rows[j])
                pivot[length + p] = root
        for j in code.rolled(0, plan.rows * plan.rows * self.state.width, self._chunk):
            self._flat(basis)[j] = self._flat(plan.input_length)[j]
        for j in code.rolled(0, plan.appended * plan.rows * self.state.width, self._chunk):
            self._flat(plan.row_length)[j] = 0.0

    @property
    def _chunk(self) -> int:
        """A number of numbers that a column is a multiple of."""
        return self.state.width * (self.plan.rows if self.plan.rows <= self.units_at_once else 1)

    def _flat(self, column: int) -> Array:
        return (self._rows(0) + column).of(F64, self._chunk, 1)
