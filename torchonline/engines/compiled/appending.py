"""The overlap engine's step for several rows on a CPU, without rotations at every example.

The part of an input outside the rows' coordinates is a new direction, so it is appended to P as a
new column. After a block of examples, Gram–Schmidt *folds* P back into a triangle. This is exact.

During a block the rows are stored in *panels* of a few, column by column. So several units can
share each instruction where there are too few replicas to fill it. Each number goes through the
same arithmetic either way, so its bits do not depend on the number of replicas.
"""

from collections.abc import Callable, Iterator

import numpy as np

from ...compiler.code import Code
from ...compiler.lanes import F64, I64, Array, Index, Lanes, constant, fma, sqrt, where
from ...compiler.primitives import Registers, Slots
from ...dynamics.layout import RowBlock
from .overlap_step import HUGE, OverlapStep, is_valid_pivot
from .spec import CACHE_LINE, KernelSpec, power_of_two, rounded_up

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
        self._work = state + rounded_up(spec.layout.work.start, CACHE_LINE)
        self._after_rows = self._work + spec.padded_rows * spec.work_columns

    @property
    def _panel(self) -> int:
        """How many rows a panel has."""
        return self.units_at_once

    def _rows(self, first: Index, count: int = 1) -> Array:
        """`count` rows from `first` on, as an array whose entry j is their column j.

        Rows of zeros fill them up to a power of two, since LLVM shuffles vectors of other lengths.
        """
        width, panel = self.state.width, self._panel
        start = self._work + (first // panel * (panel * self.spec.work_columns) + first % panel)
        return start.of(F64, power_of_two(count) * width, panel * width)

    def _row(self, i: Index) -> tuple[Array, Index]:
        return self._rows(i), self.spec.input_length

    def _groups(self, first: Index = 0) -> Iterator[tuple[Index, int]]:
        """The first row and the size of each panel, from that of the row `first`."""
        whole, rest = divmod(self.spec.rows, count := self._panel)
        for group in self.code.loop(first // count, whole):
            yield group * count, count
        if rest:
            yield whole * count, rest

    def before(self, example: Lanes, begin: Lanes) -> None:
        code, spec = self.code, self.spec
        self._own = spec.row_length + example % spec.appended  # the column that it appends
        with code.when(example == begin):
            for j in code.rolled(spec.layout.work.start, spec.layout.work.stop):
                self.state[j] = 0.0
            for i in code.rolled(0, spec.rows):
                for j in code.rolled(0, spec.row_length):
                    self._rows(i)[j] = self.state[i * spec.row_length + j]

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
            fields = self._dot(self._rows(i, count), 0, z, 0, self.spec.input_length - 1)
            self._set_fields(slots, i, count, fields)

    def _set_fields(self, slots: Slots, i: Index, count: int, fields: Lanes) -> None:
        """Write the `fields` of `count` rows from row i on to their slots."""
        first, width = self.spec.program.frame.field.start + i, self.state.width
        fields = fields.part(0, count * width)
        if isinstance(slots, Registers):
            slots.spread(first, count, fields)  # type: ignore[arg-type]
        else:
            slots.of(F64, count * width, width)[first] = fields

    def _steps(self, slots: Slots, i: Index, count: int) -> Lanes:
        """f/N for `_rows(i, count)`."""
        first, width = self.spec.program.frame.change.start + i, self.state.width
        if isinstance(slots, Registers):
            f = slots.together(range(first, first + count))  # type: ignore[arg-type]
        else:
            f = slots.of(F64, count * width, width)[first]
        if count < (padded := power_of_two(count)):
            lanes = [min(lane, f.width) for lane in range(padded * width)]
            f = f.shuffled(lanes, constant(self.code, 0, F64, f.width))
        return f * self._inverse_size

    def _restore_triangle(self, block: RowBlock, z: Slots) -> None:
        """Leave P as it is after mixing, since `_fold` takes a P of any form."""

    def _add(
        self, slots: Slots, z: Slots, extra_draw: Callable[[int], Slots], example: Lanes
    ) -> None:
        code, spec = self.code, self.spec
        # Columns that no example has used yet count as outside. All of that part goes to `own`.
        own, square = self._own, z[self._chi_square]
        for j in range(spec.row_length, spec.input_length):
            is_taken = own > j
            square = where(is_taken, square, fma(z[j], z[j], square))
            z[j] = where(is_taken, z[j], 0.0)
        z[own] = sqrt(square)
        for i, count in self._groups():
            rows, step = self._rows(i, count), self._steps(slots, i, count)
            for j in code.loop(spec.input_length):
                rows[j] = fma(step, z[j], rows[j])

    def _fold(self) -> None:
        """Make P a triangle again, by modified Gram–Schmidt.

        The triangle is built after the last column, and then copied to P's place.
        """
        code, spec, basis = self.code, self.spec, self.spec.basis
        length = spec.input_length - basis
        numbers = code.table(np.repeat(np.arange(spec.padded_rows), self.state.width))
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
        with code.unrolling(False):
            for i, count in self._groups():
                rows = self._rows(i, count)
                for j in code.loop(spec.rows):
                    rows[basis + j] = rows[spec.input_length + j]
                for j in code.loop(spec.row_length, spec.input_length):
                    rows[j] = 0.0
