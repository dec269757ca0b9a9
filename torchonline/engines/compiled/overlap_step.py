"""One example for the overlap engine, on any device. `reduced.py` describes the rows [C | P]."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...compiler.code import F64, I64, Array, Code, Index, Lanes, constant, fma, sqrt, where
from ...compiler.primitives import Registers, Slots
from .engine import answer
from .inputs import PickedCluster, fixed_rows_in, freedom
from .lengths import hold_lengths
from .random_numbers import DrawCounts
from .spec import KernelSpec

TINY, HUGE = 1e-290, 1e290


def can_lead(square: Lanes) -> Lanes:
    """Whether later rows may be turned by a row of this squared length: not zero, not diverged."""
    return where(square < HUGE, square, 0.0) >= TINY


def asides(plan: KernelSpec) -> int:
    """How many further draws an example takes: one for each drifting row, or for each later P.

    Members take one for each block, and one for each example after a point inside a block.
    """
    return len(plan.row_layout.drifting) or plan.factors - 1 or 2 * (plan.members > 0)


def aside_freedom(plan: KernelSpec, table: Array, size: Lanes, aside: int) -> Lanes:
    if plan.row_layout.drifting:
        return size - (plan.row_length + len(plan.row_layout.drifting) - 1)
    if plan.members:
        return size - (plan.row_length + 1)
    return freedom(plan, table, size, aside + 1)


def aside_example(example: Lanes, aside: int) -> Lanes:
    """The number whose random words make this draw. No run comes near it."""
    return example + ((aside + 1) << 48)


class _WeightedRow(NamedTuple):
    """A row, with each coordinate times the inputs' variance along it."""

    row: Array
    deviations: Array

    def __getitem__(self, j: Index) -> Lanes:  # type: ignore[override]
        deviation = self.deviations[j]
        return self.row[j] * (deviation * deviation)


class OverlapStep:
    """`state` is the replicas' memory, and `table` an `overlap_table`."""

    units_at_once = 1

    def __init__(
        self,
        code: Code,
        plan: KernelSpec,
        state: Array,
        table: Array,
        constants: Array,
        size: Lanes,
    ) -> None:
        self.code, self.plan, self.state = code, plan, state
        self._table, self.fixed = table, fixed_rows_in(plan, table)
        self._has_spectrum = plan.inputs == "covariance"
        self._constants, self._size = constants, size.to(F64)
        self._inverse_size = 1.0 / self._size
        self._chi_square = 2 * DrawCounts.of(plan).pairs  # its place among the random numbers

    def before(self, example: Lanes, begin: Lanes) -> None:
        """For steps that learn in blocks: before each example of a run from `begin`."""

    def after(self, example: Lanes, end: Lanes, aside: Callable[[Lanes, int], Array]) -> None:
        """After each. At last `state` has the rows at the `end`. `aside(n, k)` is draw n of k."""

    def reach(self, end: Lanes) -> Lanes:
        """How far a run has to go in order to know the state at the `end`."""
        return end

    def __call__(
        self, z: Slots, aside: Callable[[int], Slots], example: Lanes, origin: Lanes
    ) -> None:
        """Train on the example with the random numbers `z`, which it changes, and those `aside`."""
        code, plan = self.code, self.plan
        self._hold_lengths(example)
        slots = self._scratch(plan.layout.slots, self._constants)
        self._give_structure(slots, z)
        self._show(slots, z, example)
        answer(code, plan, slots, self.state, example, origin, self._size, self.units_at_once)
        self._learn(slots, z, aside, example)
        if plan.row_layout.drifting:
            drift = OverlapDrift(
                code, plan, self.state, self._scratch(plan.layout.turns), self._dot
            )
            for a in range(drift.count):
                drift.draw(a, own := aside(a), own[2 * DrawCounts.aside(plan).pairs])
            drift.turn(slots[plan.program.frame.shares[-1]])

    def _hold_lengths(self, example: Lanes) -> None:
        with self.code.when(example % self.plan.rescaling.period == 0):
            hold_lengths(self.code, self.plan, self.state, self._square, self._Q, self._scale)

    def _scratch(self, place: range, constants: Array | None = None) -> Slots:
        return (
            Registers(constants, self.state.width)
            if self.code.unrolls
            else self.state + place.start
        )

    def _row(self, i: Index) -> tuple[Array, Index]:
        """Row i, and how many of its entries can differ from 0."""
        length = self.plan.row_length
        return self.state + i * length, length - self.plan.rows + i + 1

    def _dot(self, a: Slots, first_a: Index, b: Slots, first_b: Index, count: Index) -> Lanes:
        """In two sums, which halves the chain of dependent additions."""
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
        row, count = self._row(i)
        return self._covariance(i, row, 0, count)

    def _covariance(self, i: Index, other: Slots, first: Index, count: Index) -> Lanes:
        """Of the fields of row i and of another row."""
        row = self._row(i)[0]
        seen = _WeightedRow(row, self._table) if self._has_spectrum else row
        return self._dot(other, first, seen, 0, count)

    def _scale(self, i: Index, factor: Lanes) -> None:
        row, count = self._row(i)
        for j in self.code.loop(count):
            row[j] *= factor

    def _chance(self, z: Slots) -> Lanes:
        """The uniform number that picks a random view."""
        return z[self._chi_square + 1 + len(self.plan.program.frame.uniforms)]

    def _give_structure(self, slots: Slots, z: Slots) -> None:
        """Make the white input in `z` into one of the model."""
        code, plan = self.code, self.plan
        if self._has_spectrum:
            for j in code.loop(plan.row_length):
                z[j] *= self._table[j]
        if plan.inputs == "clusters":
            cluster = PickedCluster(code, plan, self._table, self._chance(z))
            cluster.show_labels(slots)
            deviation, mean = cluster.deviation, cluster.number * plan.span
            for j in code.loop(plan.span):
                z[j] = fma(deviation, z[j], self.fixed[mean + j])
            for j in code.loop(plan.span, plan.input_length):
                z[j] *= deviation
            z[self._chi_square] *= deviation * deviation

    def _show(self, slots: Slots, z: Slots, example: Lanes) -> None:
        """The fields, and whatever else the model reads."""
        code, plan, frame, views = self.code, self.plan, self.plan.program.frame, self.plan.views
        uniforms = self._chi_square + 1
        chance = self._chance(z) if views.is_random else None
        first = views.first + self._view(example, chance) * views.width
        last = views.first + (views.count - 1) * views.width  # its length serves for all views
        for i in code.loop(views.width):
            field = self._dot(self.fixed, (first + i) * plan.span, z, 0, self._used_by(last + i))
            slots[frame.fixed_field.start + i] = field
        self._show_fields(slots, z)
        for i in code.loop(plan.rows * ("Q" in plan.reads)):
            slots[frame.Q.start + i] = self._Q(i)
        column = frame.R.start
        for moving, other, length in plan.row_layout.overlaps:
            for i in code.loop(length):
                if plan.row_layout.drifting:
                    where_is = self._row(other + i)[0], 0, self._row(moving + i)[1]
                else:
                    where_is = self.fixed, (other + i) * plan.span, self._used_by(other + i)
                slots[column + i] = self._covariance(moving + i, *where_is)
            column += length
        for target, source in ((frame.normals, plan.input_length), (frame.uniforms, uniforms)):
            for j in code.loop(len(target)):
                slots[target.start + j] = z[source + j]

    def _view(self, example: Lanes, chance: Lanes | None) -> Lanes:
        return self.plan.views.pick(example, chance).to(I64)

    def _show_fields(self, slots: Slots, z: Slots) -> None:
        for i in self.code.loop(self.plan.rows):
            row, length = self._row(i)
            slots[self.plan.program.frame.field.start + i] = self._dot(row, 0, z, 0, length)

    def _used_by(self, fixed_row: Index) -> Index:
        """How many of its coordinates can differ from 0. In one space they are a triangle."""
        return self.plan.span if self._has_spectrum else fixed_row + 1

    def _learn(self, slots: Slots, z: Slots, aside: Callable[[int], Slots], example: Lanes) -> None:
        """W ← (1 − λ/N) W + A W + f xᵀ/N."""
        code, plan, frame = self.code, self.plan, self.plan.program.frame
        for block, sources in plan.row_layout.with_columns():
            for k in code.loop(len(block.rows) * bool(frame.shrinkage or sources)):
                i = block.rows.start + k
                if frame.shrinkage:
                    self._scale(i, 1.0 - slots[frame.shrinkage.start + i] * self._inverse_size)
                for first, column in sources:
                    (source, used), row = self._row(first + k), self._row(i)[0]
                    share = slots[frame.shares.start + column + k]
                    for j in code.loop(used):
                        row[j] = fma(share, source[j], row[j])
        self._add(slots, z, aside, example)
        for block in (block for block in plan.row_layout.blocks if block.is_spherical):
            for i in code.loop(block.rows.start, block.rows.stop):
                self._scale(i, self.state[plan.layout.radii.start + i] / sqrt(self._square(i)))

    def _add(self, slots: Slots, z: Slots, aside: Callable[[int], Slots], example: Lanes) -> None:
        """W += f xᵀ/N."""
        code, plan, frame = self.code, self.plan, self.plan.program.frame
        for i in code.loop(plan.rows):
            row, step = self._row(i)[0], slots[frame.change.start + i] * self._inverse_size
            for j in code.loop(plan.basis):
                row[j] = fma(step, z[j], row[j])
        for k, first in enumerate(range(plan.basis, plan.row_length, plan.rows)):
            square = aside(k - 1)[2 * DrawCounts.aside(plan).pairs] if k else z[self._chi_square]
            if self._has_spectrum:
                square *= self._table[first] * self._table[first]
            if plan.rows == 1:
                row, step = self._row(0)[0], slots[frame.change.start] * self._inverse_size
                self._lengthen(row + first, fma(step, z[first], row[first]), step * step * square)
            else:
                self._update_factor(slots, z, first, square)

    def _lengthen(self, P: Array, along: Lanes, across_squared: Lanes) -> None:
        """A lone row's P, from its parts along its old direction and across it."""
        P[0] = sqrt(fma(along, along, across_squared))

    def _update_factor(self, slots: Slots, z: Slots, first: int, square: Lanes) -> None:
        """Make P a triangular factor of [P + f z'ᵀ/N, f c/N], by two sweeps of Givens rotations.

        P begins at the column `first`, and c² is `square`.
        """
        code, plan, state = self.code, self.plan, self.state
        spare = self._scratch(plan.layout.spare)

        def pairs(j: Index) -> Iterator[tuple[Index, Index]]:
            """Each row that has an entry in column j of P, and that entry's place."""
            return ((i, i * plan.row_length + first + j) for i in code.loop(j, plan.rows))

        def turn(back: Index, square: Lanes, length: Lanes) -> list[Lanes]:
            j = plan.rows - 1 - back
            square = fma(z[first + j], z[first + j], square)
            longer = sqrt(square)
            inverse = 1.0 / longer
            cosine, sine = length * inverse, -z[first + j] * inverse
            for i, place in pairs(j):
                kept, other = state[place], spare[i]
                state[place] = fma(cosine, kept, sine * other)
                spare[i] = fma(cosine, other, -sine * kept)
            return [square, longer]

        for i in code.loop(plan.rows):
            spare[i] = 0.0
        # Turn the frame until the input's part outside the basis lies along the spare column alone.
        square = square + TINY
        _, length = code.accumulate([square, sqrt(square)], plan.rows, turn)
        for i in code.loop(plan.rows):
            f = slots[plan.program.frame.change.start + i]
            spare[i] = fma(f, length * self._inverse_size, spare[i])
        # Fold the spare column back into P.
        for j in code.loop(plan.rows):
            a, b = state[j * plan.row_length + first + j], spare[j]
            leads = can_lead(square := fma(a, a, b * b))
            a, b = where(leads, a, 1.0), where(leads, b, 0.0)
            inverse = 1.0 / sqrt(where(leads, square, 1.0))
            cosine, sine = a * inverse, b * inverse
            for i, place in pairs(j):
                kept, other = state[place], spare[i]
                state[place] = fma(cosine, kept, sine * other)
                # In this form exactly nothing is left of a row that equals row j.
                spare[i] = (a * other - b * kept) * inverse


Dot = Callable[[Slots, Index, Slots, Index, Index], Lanes]  # two arrays, their starts, a length


class OverlapDrift:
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
