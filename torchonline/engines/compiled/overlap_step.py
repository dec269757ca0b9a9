"""One example for the overlap engine, on any device. `reduced.py` describes the rows [C | P]."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from ...compiler.code import Code
from ...compiler.lanes import F64, I64, Array, Index, Lanes, constant, fma, sqrt, where
from ...compiler.primitives import Registers, Slots
from ...dynamics.layout import RowBlock
from ..rescaling import rescale_in_kernel
from ..ties import REJOIN_PERIOD, rejoin_in_kernel
from .engine import call_model, write_overlaps_of_units
from .inputs import PickedCluster, fixed_rows_in, freedom
from .random_numbers import DrawCounts
from .spec import KernelSpec

TINY, HUGE = 1e-290, 1e290


def is_valid_pivot(square: Lanes) -> Lanes:
    """Whether a row of this squared length may rotate later rows: it is not zero or diverged."""
    return where(square < HUGE, square, 0.0) >= TINY


def extra_draw_count(spec: KernelSpec) -> int:
    """How many draws of random numbers an example takes besides its main one.

    There is one for each drifting row, or for each P after the first. `members.py` needs two: one
    at the end of a block, and one for each example after a recorded time inside a block.
    """
    return len(spec.row_layout.drifting) or spec.factors - 1 or 2 * (spec.members > 0)


def extra_freedom(spec: KernelSpec, table: Array, size: Lanes, number: int) -> Lanes:
    """The degrees of freedom of the χ² in the extra draw with this number."""
    if spec.row_layout.drifting:
        return size - (spec.row_length + len(spec.row_layout.drifting) - 1)
    if spec.members:
        return size - (spec.row_length + 1)
    return freedom(spec, table, size, number + 1)


def extra_example(example: Lanes, number: int) -> Lanes:
    """The example number whose random numbers serve an extra draw. No run comes near it."""
    return example + ((number + 1) << 48)


class _WeightedRow(NamedTuple):
    """A row, with each coordinate times the inputs' variance along it."""

    row: Array
    deviations: Array

    def __getitem__(self, j: Index) -> Lanes:  # type: ignore[override]
        deviation = self.deviations[j]
        return self.row[j] * (deviation * deviation)


class _Rotation:
    """The Givens rotation of two columns of P that takes a row's entries (a, b) to (length, 0).

    If that row is zero or has diverged, nothing is rotated.
    """

    def __init__(self, a: Lanes, b: Lanes) -> None:
        is_valid = is_valid_pivot(square := fma(a, a, b * b))
        self._a, self._b = where(is_valid, a, 1.0), where(is_valid, b, 0.0)
        self._inverse = 1.0 / sqrt(where(is_valid, square, 1.0))
        self._cosine, self._sine = self._a * self._inverse, self._b * self._inverse

    def first(self, x: Lanes, y: Lanes) -> Lanes:
        """The new first entry of a row with the entries (x, y)."""
        return fma(self._cosine, x, self._sine * y)

    def second(self, x: Lanes, y: Lanes) -> Lanes:
        """The new second entry. In this form it is exactly 0 for a row with the entries (a, b)."""
        return (self._a * y - self._b * x) * self._inverse


class OverlapStep:
    """Writes the code of one example.

    `state` is the replicas' numbers in the spec's `StateLayout`, and `table` is an `overlap_table`.
    `before`, `after` and `run_end` are hooks for the subclasses that learn in blocks of examples.
    """

    units_at_once = 1

    def __init__(
        self,
        code: Code,
        spec: KernelSpec,
        state: Array,
        table: Array,
        constants: Array,
        size: Lanes,
    ) -> None:
        self.code, self.spec, self.state = code, spec, state
        self._table, self.fixed = table, fixed_rows_in(spec, table)
        self._constants, self._size = constants, size.to(F64)
        self._inverse_size = 1.0 / self._size
        self._chi_square = 2 * DrawCounts.of(spec).pairs  # its place among the random numbers

    def before(self, example: Lanes, begin: Lanes) -> None:
        """Write what precedes each example of a run that starts at the example `begin`."""

    def after(self, example: Lanes, end: Lanes, extra_draw: Callable[[Lanes, int], Array]) -> None:
        """Write what follows each example. After the last, `state` must be that at `end`.

        `extra_draw(n, k)` gives the random numbers of extra draw k for the number n.
        """

    def run_end(self, end: Lanes) -> Lanes:
        """The example at which a run must end in order to know the state at `end`."""
        return end

    def __call__(
        self, z: Slots, extra_draw: Callable[[int], Slots], example: Lanes, origin: Lanes
    ) -> None:
        """Train on one example. Its random numbers are `z`, which this changes, and the extras."""
        code, spec = self.code, self.spec
        self._rescale_rows(example)
        for _ in code.once_if(bool(spec.ties) and example % REJOIN_PERIOD == 0):
            scalars = self.state + spec.layout.scalars.start, len(spec.layout.scalars)
            rejoin_in_kernel(example, spec.ties, self._row, *scalars)
        slots = self._scratch(spec.layout.slots, self._constants)
        self._shape_input(slots, z)
        self._write_signals(slots, z, example)
        call_model(code, spec, slots, self.state, example, origin, self._size, self.units_at_once)
        self._learn(slots, z, extra_draw, example)
        if spec.row_layout.drifting:
            work = self._scratch(spec.layout.drift)
            drift = OverlapDrift(code, spec, self.state, work, self._dot)
            for a in code.in_parts(range(drift.count)):
                drift.draw(a, own := extra_draw(a), own[2 * DrawCounts.extra(spec).pairs])
            drift.turn(slots[spec.program.frame.shares[-1]])

    def _rescale_rows(self, example: Lanes) -> None:
        spec = self.spec
        with self.code.when(example % spec.rescaling.period == 0):
            exponents = self.state + spec.layout.exponents.start
            rescale_in_kernel(
                spec.rescaling, exponents, self._Q, self._square, self._scale, spec.has_covariance
            )

    def _scratch(self, place: range, constants: Array | None = None) -> Slots:
        """Work space: registers in unrolled code, and otherwise this place in the state."""
        return (
            Registers(constants, self.state.width)
            if self.code.unrolls
            else self.state + place.start
        )

    def _row(self, i: Index) -> tuple[Array, Index]:
        """Row i, and how many of its entries can differ from 0."""
        length = self.spec.row_length
        return self.state + i * length, length - self.spec.rows + i + 1

    def _dot(self, a: Slots, first_a: Index, b: Slots, first_b: Index, count: Index) -> Lanes:
        """A dot product, in two sums, which halves the chain of dependent additions."""
        width = max(self.state.width, getattr(a, "width", 1))

        def add(j: Index, total: Lanes) -> Lanes:
            return fma(a[first_a + j], b[first_b + j], total)

        even, odd = self.code.accumulate(
            [constant(self.code, -0.0, F64, width)] * 2,
            count // 2,
            lambda pair, even, odd: [add(2 * pair, even), add(2 * pair + 1, odd)],
        )
        if isinstance(count, Lanes):
            return where(count & 1, add(count - 1, even), even) + odd
        return (add(count - 1, even) if count & 1 else even) + odd

    def _square(self, i: Index) -> Lanes:
        row, count = self._row(i)
        return self._dot(row, 0, row, 0, count)

    def _Q(self, i: Index) -> Lanes:
        return self._covariance_of_rows(i, i)

    def _covariance_of_rows(self, i: Index, j: Index) -> Lanes:
        """The covariance of the fields of the moving rows i and j, where j ≤ i."""
        row, count = self._row(j)
        return self._covariance(i, row, 0, count)

    def _covariance(self, i: Index, other: Slots, first: Index, count: Index) -> Lanes:
        """The covariance of the fields of row i and of the row at `other[first]`."""
        row = self._row(i)[0]
        seen = _WeightedRow(row, self._table) if self.spec.has_covariance else row
        return self._dot(other, first, seen, 0, count)

    def _scale(self, i: Index, factor: Lanes) -> None:
        row, count = self._row(i)
        for j in self.code.loop(count):
            row[j] *= factor

    def _view_uniform(self, z: Slots) -> Lanes:
        """The uniform number that picks a random view."""
        return z[self._chi_square + 1 + len(self.spec.program.frame.uniforms)]

    def _shape_input(self, slots: Slots, z: Slots) -> None:
        """Give the white input in `z` the model's covariance or clusters."""
        code, spec = self.code, self.spec
        if spec.has_covariance:
            for j in code.loop(spec.row_length):
                z[j] *= self._table[j]
        if spec.has_clusters:
            cluster = PickedCluster(code, spec, self._table, self._view_uniform(z))
            cluster.write_labels(slots)
            deviation, mean = cluster.deviation, cluster.number * spec.span
            for j in code.loop(spec.span):
                z[j] = fma(deviation, z[j], self.fixed[mean + j])
            for j in code.loop(spec.span, spec.input_length):
                z[j] *= deviation
            z[self._chi_square] *= deviation * deviation

    def _write_signals(self, slots: Slots, z: Slots, example: Lanes) -> None:
        """Fill the slots with the fields, and with whatever else the model reads."""
        code, spec, frame, views = self.code, self.spec, self.spec.program.frame, self.spec.views
        uniforms = self._chi_square + 1
        pick = self._view_uniform(z) if views.is_random else None
        first = views.first + self._view(example, pick) * views.width
        last = views.first + (views.count - 1) * views.width  # its length serves for all views
        for i in code.loop(views.width):
            field = self._dot(self.fixed, (first + i) * spec.span, z, 0, self._used_by(last + i))
            slots[frame.fixed_field.start + i] = field
        self._write_fields(slots, z)
        for i in code.loop(spec.row_layout.kept_inputs, spec.rows) if "Q" in spec.reads else ():
            slots[frame.Q.start + i] = self._Q(i)
        write_overlaps_of_units(code, spec, slots, self._covariance_of_rows)
        column = frame.R.start
        for moving, other, length in code.in_parts(spec.row_layout.overlaps):
            for i in code.loop(length):
                if spec.row_layout.drifting:
                    where_is = self._row(other + i)[0], 0, self._row(moving + i)[1]
                else:
                    where_is = self.fixed, (other + i) * spec.span, self._used_by(other + i)
                slots[column + i] = self._covariance(moving + i, *where_is)
            column += length
        for target, source in ((frame.normals, spec.input_length), (frame.uniforms, uniforms)):
            for j in code.loop(len(target)):
                slots[target.start + j] = z[source + j]

    def _view(self, example: Lanes, pick: Lanes | None) -> Lanes:
        return self.spec.views.pick(example, pick).to(I64)

    def _write_fields(self, slots: Slots, z: Slots) -> None:
        for i in self.code.loop(self.spec.row_layout.kept_inputs, self.spec.rows):
            row, length = self._row(i)
            slots[self.spec.program.frame.field.start + i] = self._dot(row, 0, z, 0, length)

    def _used_by(self, fixed_row: Index) -> Index:
        """How many of a fixed row's coordinates can differ from 0. White inputs give a triangle."""
        return self.spec.span if self.spec.has_covariance else fixed_row + 1

    def _learn(
        self, slots: Slots, z: Slots, extra_draw: Callable[[int], Slots], example: Lanes
    ) -> None:
        """W ← (1 − λ/N) W + A W + f xᵀ/N."""
        code, spec, frame = self.code, self.spec, self.spec.program.frame
        for block, sources in code.in_parts(spec.row_layout.with_columns()):
            dense = dict(spec.row_layout.dense_columns(block))
            if block.mixes:
                self._mix(slots, block.rows, dense.pop(block.rows))
            shrinks = frame.shrinkage and not block.mixes
            for k in code.loop(len(block.rows) * bool(shrinks or sources or dense)):
                i = block.rows.start + k
                if shrinks:
                    self._scale(i, self._kept_fraction(slots, i))
                for first, column in sources:
                    self._take_share(slots, i, first + k, frame.shares.start + column + k)
                for rows, column in dense.items():
                    shares = frame.shares.start + column + k * len(rows)
                    for n in code.loop(len(rows)):
                        self._take_share(slots, i, rows.start + n, shares + n)
            if block.mixes:
                self._restore_triangle(block, z)
        self._add(slots, z, extra_draw, example)
        for block in code.in_parts(x for x in spec.row_layout.blocks if x.is_spherical):
            for i in code.loop(block.rows.start, block.rows.stop):
                self._scale(i, self.state[spec.layout.radii.start + i] / sqrt(self._square(i)))

    def _kept_fraction(self, slots: Slots, i: Index) -> Lanes:
        """1 − λ/N for row i."""
        return 1.0 - slots[self.spec.program.frame.shrinkage.start + i] * self._inverse_size

    def _take_share(self, slots: Slots, i: Index, earlier: Index, slot: Index) -> None:
        """Add to row i the `earlier` row, times the share in this slot."""
        (source, used), row = self._row(earlier), self._row(i)[0]
        share = slots[slot]
        for j in self.code.loop(used):
            row[j] = fma(share, source[j], row[j])

    def _mix(self, slots: Slots, rows: range, column: int) -> None:
        """W ← (1 − λ/N) W + A W for rows that mix. Their A begins at this column of the shares."""
        code, frame, count = self.code, self.spec.program.frame, len(rows)
        old, zero = self._scratch(self.spec.layout.spare), constant(code, 0, F64, self.state.width)
        for j in code.loop(self._row(rows[-1])[1]):
            for k in code.loop(count):
                old[k] = self._row(rows.start + k)[0][j]
            for k in code.loop(count):
                i, first = rows.start + k, frame.shares.start + column + k * count
                (taken,) = code.accumulate(
                    [zero], count, lambda n, total, at=first: [fma(slots[at + n], old[n], total)]
                )
                kept = self._kept_fraction(slots, i) if frame.shrinkage else 1.0
                self._row(i)[0][j] = fma(kept, old[k], taken)

    def _restore_triangle(self, block: RowBlock, z: Slots) -> None:
        """Rotate the block's own columns of each P, until P is triangular again after mixing.

        The input `z` has coordinates along those columns too, so it turns with them.
        """
        code, spec, stop = self.code, self.spec, block.rows.stop
        for first in range(spec.basis, spec.row_length, spec.rows):
            for i in code.loop(block.rows.start, stop - 1):
                pivot, a = self._row(i)[0], first + i
                for b in code.loop(a + 1, first + stop):
                    rotation = _Rotation(pivot[a], pivot[b])
                    for row in chain((self._row(k)[0] for k in code.loop(i, spec.rows)), [z]):
                        x, y = row[a], row[b]
                        row[a], row[b] = rotation.first(x, y), rotation.second(x, y)
                    pivot[b] = 0.0

    def _add(
        self, slots: Slots, z: Slots, extra_draw: Callable[[int], Slots], example: Lanes
    ) -> None:
        """W += f xᵀ/N."""
        code, spec, frame = self.code, self.spec, self.spec.program.frame
        for i in code.loop(spec.rows):
            row, step = self._row(i)[0], slots[frame.change.start + i] * self._inverse_size
            for j in code.loop(spec.basis):
                row[j] = fma(step, z[j], row[j])
        for k, first in enumerate(range(spec.basis, spec.row_length, spec.rows)):
            square = (
                extra_draw(k - 1)[2 * DrawCounts.extra(spec).pairs] if k else z[self._chi_square]
            )
            if spec.has_covariance:
                square *= self._table[first] * self._table[first]
            if spec.rows == 1:
                row, step = self._row(0)[0], slots[frame.change.start] * self._inverse_size
                self._lengthen(row + first, fma(step, z[first], row[first]), step * step * square)
            else:
                self._update_factor(slots, z, first, square)

    def _lengthen(self, P: Array, along: Lanes, across_squared: Lanes) -> None:
        """Set P of a model with one row, from its new parts along its old direction and across."""
        P[0] = sqrt(fma(along, along, across_squared))

    def _update_factor(self, slots: Slots, z: Slots, first: int, square: Lanes) -> None:
        """Make P a triangular factor of [P + f z'ᵀ/N, f c/N], by two sweeps of Givens rotations.

        P begins at the column `first`, and c² is `square`.
        """
        code, spec, state = self.code, self.spec, self.state
        spare = self._scratch(spec.layout.spare)

        def pairs(j: Index) -> Iterator[tuple[Index, Index]]:
            """Each row that has an entry in column j of P, and that entry's place."""
            return ((i, i * spec.row_length + first + j) for i in code.loop(j, spec.rows))

        def turn(back: Index, square: Lanes, length: Lanes) -> list[Lanes]:
            j = spec.rows - 1 - back
            square = fma(z[first + j], z[first + j], square)
            longer = sqrt(square)
            inverse = 1.0 / longer
            cosine, sine = length * inverse, -z[first + j] * inverse
            for i, place in pairs(j):
                kept, other = state[place], spare[i]
                state[place] = fma(cosine, kept, sine * other)
                spare[i] = fma(cosine, other, -sine * kept)
            return [square, longer]

        for i in code.loop(spec.rows):
            spare[i] = 0.0
        # Turn the frame until the input's part outside the basis lies along the spare column alone.
        square = square + TINY
        _, length = code.accumulate([square, sqrt(square)], spec.rows, turn)
        for i in code.loop(spec.rows):
            f = slots[spec.program.frame.change.start + i]
            spare[i] = fma(f, length * self._inverse_size, spare[i])
        # Fold the spare column back into P.
        for j in code.loop(spec.rows):
            rotation = _Rotation(state[j * spec.row_length + first + j], spare[j])
            for i, place in pairs(j):
                kept, other = state[place], spare[i]
                state[place] = rotation.first(kept, other)
                spare[i] = rotation.second(kept, other)


Dot = Callable[[Slots, Index, Slots, Index, Index], Lanes]  # two arrays, their starts, a length


class OverlapDrift:
    """Writes the code that turns the drifting rows, which are the last ones.

    They are orthonormal rows E, and become cE + sU for new random orthonormal rows U. U is drawn as
    an input is: coordinates along the basis and P's columns, and then a factor of the Gram matrix
    of the rest, in one extra column for each drifting row. `work` has room for U.
    """

    def __init__(self, code: Code, spec: KernelSpec, state: Slots, work: Slots, dot: Dot) -> None:
        self.code, self.state, self.work, self.dot = code, state, work, dot
        self.rows, self.length = spec.row_layout.drifting, spec.row_length
        self.count = len(self.rows)
        self.width = self.length + self.count

    def draw(self, a: int, z: Slots, square: Lanes) -> None:
        """Fill Gaussian row a from `z`. `square` is a χ² that lacks `count` − 1 − a degrees."""
        code, work, first = self.code, self.work, a * self.width
        for j in code.loop(self.length + a):
            work[first + j] = z[j]
        if spare := self.count - 1 - a:
            square = square + self.dot(z, self.length + a, z, self.length + a, spare)
        work[first + self.length + a] = sqrt(square)
        for j in code.loop(spare):
            work[first + self.length + a + 1 + j] = 0.0 * square

    def turn(self, loss: Lanes) -> None:
        """Orthonormalise the drawn rows to U, and set E to cE + sU with c = 1 − `loss`."""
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
        """Subtract from a work row its part along the unit row `other`, and return that part."""
        along = self.dot(self.work, first, other, start, length)
        for j in self.code.loop(length):
            self.work[first + j] = fma(-along, other[start + j], self.work[first + j])
        return along

    def _orthonormalise(self, a: Index, column: int, into: Index | None = None) -> None:
        """Orthonormalise work row a against the earlier ones, from `column` on.

        With `into`, its row of the triangular factor is written to that place in the state.
        """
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
