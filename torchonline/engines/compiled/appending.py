"""The overlap engine's step for several rows on a CPU, without rotations at every example.

The part of an input outside the rows' coordinates is a new direction, so it is appended to P as a
new column. After a block of examples, Gram–Schmidt *folds* P back into a triangle. This is exact.

During a block the rows are stored column by column. So several units can share each instruction
where there are too few replicas to fill it. Each number goes through the same arithmetic either
way, so its bits do not depend on the number of replicas.
"""

from collections.abc import Callable, Iterator

import numpy as np

from ...compiler.code import F64, I64, Array, Code, Index, Lanes, fma, sqrt, where
from ...compiler.primitives import Registers, Slots
from ...dynamics.layout import RowBlock
from .overlap_step import HUGE, OverlapStep, is_valid_pivot
from .spec import KernelSpec

_LONGEST_UNROLLED_FOLD = 16  # columns


class AppendingStep(OverlapStep):
    """The step that appends a column to P, and folds P at the end of each block."""

    def __init__(
        self,
        code: Code,
        spec: KernelSpec,
        state: Array,
        table: Array,
        constants: Array,
        size: Lanes,
    ) -> None:
        super().__init__(code, spec, state, table, constants, size)
        self.units_at_once = spec.units_at_once(state.width)
        self._work = state + spec.layout.work.start

    def _rows(self, first: Index, count: int = 1) -> Array:
        """`count` rows from `first` on, as an array whose entry j is their column j."""
        width = self.state.width
        return (self._work + first).of(F64, count * width, self.spec.rows * width)

    def _row(self, i: Index) -> tuple[Array, Index]:
        return self._rows(i), self.spec.input_length

    def _groups(self, first: Index = 0) -> Iterator[tuple[Index, int]]:
        """The first row and size of each group that shares instructions, from that of `first`."""
        count = self.units_at_once
        whole, rest = divmod(self.spec.rows, count)
        for group in self.code.loop(first // count, whole):
            yield group * count, count
        if rest:
            yield whole * count, rest

    def before(self, example: Lanes, begin: Lanes) -> None:
        code, spec = self.code, self.spec
        with code.when(example == begin):
            for i in code.rolled(0, spec.rows):
                for j in code.rolled(0, spec.row_length):
                    self._rows(i)[j] = self.state[i * spec.row_length + j]
                for j in code.rolled(spec.row_length, spec.input_length):
                    self._rows(i)[j] = 0.0

    def after(self, example: Lanes, end: Lanes, extra_draw: Callable[[Lanes, int], Array]) -> None:
        code, spec = self.code, self.spec
        with code.when((spec.block_start(example + 1) > example) + (example + 1 == end)):
            self._fold()
        with code.when(example + 1 == end):
            for i in code.rolled(0, spec.rows):
                for j in code.rolled(0, spec.row_length):
                    self.state[i * spec.row_length + j] = self._rows(i)[j]

    def _rescale_rows(self, example: Lanes) -> None:
        with self.code.unrolling(False):  # it runs rarely, and would double the time to compile
            super()._rescale_rows(example)

    def _write_fields(self, slots: Slots, z: Slots) -> None:
        for i, count in self._groups():
            first = self.spec.program.frame.field.start + i
            fields = self._dot(self._rows(i, count), 0, z, 0, self.spec.input_length - 1)
            if isinstance(slots, Registers):
                slots.spread(first, count, fields)  # type: ignore[arg-type]
            else:
                slots.of(F64, fields.width, slots.width)[first] = fields

    def _restore_triangle(self, block: RowBlock, z: Slots) -> None:
        """Leave P as it is after mixing, since `_fold` takes a P of any form."""

    def _add(
        self, slots: Slots, z: Slots, extra_draw: Callable[[int], Slots], example: Lanes
    ) -> None:
        code, spec = self.code, self.spec
        # Columns that no example has used yet count as outside. All of that part goes to `own`.
        own, square = spec.row_length + example % spec.appended, z[self._chi_square]
        for j in range(spec.row_length, spec.input_length):
            is_taken = own > j
            square = where(is_taken, square, fma(z[j], z[j], square))
            z[j] = where(is_taken, z[j], 0.0)
        z[own] = sqrt(square)
        for i, count in self._groups():
            first, rows = spec.program.frame.change.start + i, self._rows(i, count)
            if isinstance(slots, Registers):
                f = slots.together(range(first, first + count))  # type: ignore[arg-type]
            else:
                f = slots.of(F64, rows.width, slots.width)[first]
            step = f * self._inverse_size
            for j in code.loop(spec.input_length):
                rows[j] = fma(step, z[j], rows[j])

    def _fold(self) -> None:
        """Make P a triangle again, by modified Gram–Schmidt.

        The triangle is built after the last column, and then copied to P's place.
        """
        code, spec, basis = self.code, self.spec, self.spec.basis
        length = spec.input_length - basis
        numbers = code.table(np.repeat(np.arange(spec.rows), self.state.width))
        with code.unrolling(length <= _LONGEST_UNROLLED_FOLD):
            for p in code.rolled(0, spec.rows):
                pivot = self._rows(p) + basis
                square = self._dot(pivot, 0, pivot, 0, length)
                is_valid, root = is_valid_pivot(square), sqrt(square)
                if len(spec.rescaling.learners) > 1:  # or a NaN would reach the other learners
                    with code.when((where(square < HUGE, 0.0, 1.0) > 0.0).any()):
                        for j in code.rolled(0, length):
                            pivot[j] = where(is_valid, pivot[j], 0.0)
                for i, count in self._groups(p + 1):
                    rows = self._rows(i, count) + basis
                    follows = (
                        where(is_valid, numbers.of(I64, rows.width, self.state.width)[i], 0) > p
                    )
                    # Dividing gives exactly 1 for a row equal to the pivot. A reciprocal would not.
                    share = where(follows, self._dot(rows, 0, pivot, 0, length) / square, 0.0)
                    rows[length + p] = where(follows, share * root, 0.0)
                    for j in code.loop(length):
                        rows[j] = fma(-share, pivot[j], rows[j])
                pivot[length + p] = root
        for j in code.rolled(0, spec.rows * spec.rows * self.state.width, self._chunk):
            self._flat(basis)[j] = self._flat(spec.input_length)[j]
        for j in code.rolled(0, spec.appended * spec.rows * self.state.width, self._chunk):
            self._flat(spec.row_length)[j] = 0.0

    @property
    def _chunk(self) -> int:
        """How many numbers to copy at once. A column's length is a multiple of it."""
        return self.state.width * (self.spec.rows if self.spec.rows <= self.units_at_once else 1)

    def _flat(self, column: int) -> Array:
        return (self._rows(0) + column).of(F64, self._chunk, 1)
