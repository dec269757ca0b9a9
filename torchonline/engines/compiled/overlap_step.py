"""One example for the overlap engine, on any device. `reduced.py` describes the rows [C | P]."""

from collections.abc import Callable
from typing import NamedTuple

from ...compiler.code import Array, Code, Index
from ...compiler.lanes import F64, I64, Lanes, constant, fma, sqrt, where
from ...compiler.primitives import Registers, Slots
from ..base import HOLD_EVERY
from .answer import answer, holding_factor
from .overlap_drift import Drift
from .plan import Plan

_TINY = 1e-290


class Draws(NamedTuple):
    """How many random numbers an example takes. They are kept in this order, with χ² between."""

    pairs: int  # of normals: D + M for the input, then the rule's, and the last makes χ²
    uniforms: int  # the rule's, then one that picks a random view

    @staticmethod
    def of(plan: Plan) -> "Draws":
        frame = plan.program.frame
        pairs = (plan.row_length + len(frame.normals) + 2) // 2
        return Draws(pairs, len(frame.uniforms) + plan.views.is_random)

    @staticmethod
    def for_drift(plan: Plan) -> "Draws":
        """For each drifting row. Its χ² has `drift_freedom`."""
        return Draws((plan.row_length + len(plan.shape.drifting) + 1) // 2, 0)

    @property
    def total(self) -> int:
        return 2 * self.pairs + 1 + self.uniforms


def drift_freedom(plan: Plan, size: Lanes) -> Lanes:
    return size - (plan.row_length + len(plan.shape.drifting) - 1)


def drift_example(example: Lanes, row: int) -> Lanes:
    """The number whose random words turn this drifting row. No run comes near it."""
    return example + ((row + 1) << 48)


class OverlapStep:
    """`state` is the replicas' memory, and `fixed` has the fixed rows' coordinates."""

    def __init__(
        self, code: Code, plan: Plan, state: Array, fixed: Array, constants: Array, size: Lanes
    ) -> None:
        self.code, self.plan, self.state, self.fixed = code, plan, state, fixed
        self._constants, self._size = constants, size.to(F64)
        self._inverse_size = 1.0 / self._size
        self._chi_square = 2 * Draws.of(plan).pairs  # its place among the random numbers

    def __call__(
        self, z: Slots, drift_z: Callable[[int], Slots], example: Lanes, origin: Lanes
    ) -> None:
        """Train on the example with the random numbers `z`, and `drift_z` for each drifting row."""
        code, plan = self.code, self.plan
        for block in (block for block in plan.shape.blocks if block.held):
            with code.when(example % HOLD_EVERY == 0):
                for i in code.loop(len(block.rows)):
                    factor = holding_factor(plan, self.state, self._square(block.rows.start + i))
                    for first in block.held:
                        self._scale(first + i, factor)
        slots = self._scratch(plan.layout.slots, self._constants)
        self._show(slots, z, example)
        answer(code, plan, slots, self.state, example, origin, self._size)
        self._learn(slots, z)
        if plan.shape.drifting:
            drift = Drift(code, plan, self.state, self._scratch(plan.layout.turns), self._dot)
            for a in range(drift.count):
                drift.draw(a, own := drift_z(a), own[2 * Draws.for_drift(plan).pairs])
            drift.turn(slots[plan.program.frame.shares[-1]])

    def _scratch(self, place: range, constants: Array | None = None) -> Slots:
        return Registers(constants) if self.code.unrolls else self.state + place.start

    def _row(self, i: Index) -> tuple[Index, Index]:
        """Where row i starts, and how many of its entries can differ from 0."""
        return i * self.plan.row_length, self.plan.basis + i + 1

    def _dot(self, a: Slots, first_a: Index, b: Slots, first_b: Index, count: Index) -> Lanes:
        """In two sums, which halves the chain of dependent additions."""

        def add(j: Index, total: Lanes) -> Lanes:
            return fma(a[first_a + j], b[first_b + j], total)

        even, odd = self.code.accumulate(
            [constant(self.code, -0.0, F64, self.state.width)] * 2,
            count // 2,
            lambda pair, even, odd: [add(2 * pair, even), add(2 * pair + 1, odd)],
        )
        if isinstance(count, Lanes):
            return where(count & 1, add(count - 1, even), even) + odd
        return (add(count - 1, even) if count & 1 else even) + odd

    def _square(self, i: Index) -> Lanes:
        row, count = self._row(i)
        return self._dot(self.state, row, self.state, row, count)

    def _scale(self, i: Index, factor: Lanes) -> None:
        row, count = self._row(i)
        for j in self.code.loop(count):
            self.state[row + j] *= factor

    def _show(self, slots: Slots, z: Slots, example: Lanes) -> None:
        """The fields, and whatever else the process reads."""
        code, plan, frame, views = self.code, self.plan, self.plan.program.frame, self.plan.views
        uniforms = self._chi_square + 1
        chance = z[uniforms + len(frame.uniforms)] if views.is_random else None
        first = views.first + views.pick(example, chance).to(I64) * views.width
        # The coordinates are lower triangular, so the last view's count serves for all.
        count = views.first + (views.count - 1) * views.width + 1
        for i in code.loop(views.width):
            field = self._dot(self.fixed, (first + i) * plan.span, z, 0, count + i)
            slots[frame.fixed_field.start + i] = field
        for i in code.loop(plan.rows):
            row, length = self._row(i)
            slots[frame.field.start + i] = self._dot(self.state, row, z, 0, length)
            if "Q" in plan.reads:
                slots[frame.Q.start + i] = self._square(i)
        column = frame.R.start
        for moving, other, length in plan.shape.overlaps:
            for i in code.loop(length):
                row, used = self._row(moving + i)
                if plan.shape.drifting:
                    others, start = self.state, self._row(other + i)[0]
                else:
                    others, start, used = self.fixed, (other + i) * plan.span, other + i + 1
                slots[column + i] = self._dot(others, start, self.state, row, used)
            column += length
        for target, source in ((frame.normals, plan.row_length), (frame.uniforms, uniforms)):
            for j in code.loop(len(target)):
                slots[target.start + j] = z[source + j]

    def _learn(self, slots: Slots, z: Slots) -> None:
        """W ← (1 − λ/N) W + A W + f xᵀ/N."""
        code, plan, frame, state = self.code, self.plan, self.plan.program.frame, self.state
        for block, sources in plan.shape.with_columns():
            for k in code.loop(len(block.rows)):
                i = block.rows.start + k
                row, step = self._row(i)[0], slots[frame.change.start + i] * self._inverse_size
                if frame.shrinkage:
                    self._scale(i, 1.0 - slots[frame.shrinkage.start + i] * self._inverse_size)
                for first, column in sources:
                    source, used = self._row(first + k)
                    share = slots[frame.shares.start + column + k]
                    for j in code.loop(used):
                        state[row + j] = fma(share, state[source + j], state[row + j])
                for j in code.loop(plan.basis):
                    state[row + j] = fma(step, z[j], state[row + j])

        if plan.rows == 1:
            step = slots[frame.change.start] * self._inverse_size
            along = fma(step, z[plan.basis], state[plan.basis])
            state[plan.basis] = sqrt(fma(along, along, step * step * z[self._chi_square]))
        else:
            self._update_factor(slots, z)
        for block in (block for block in plan.shape.blocks if block.is_spherical):
            for i in code.loop(block.rows.start, block.rows.stop):
                self._scale(i, state[plan.layout.radii.start + i] / sqrt(self._square(i)))

    def _update_factor(self, slots: Slots, z: Slots) -> None:
        """Make P a triangular factor of [P + f z'ᵀ/N, f c/N], by two sweeps of Givens rotations."""
        code, plan, state = self.code, self.plan, self.state
        spare = self._scratch(plan.layout.spare)

        def rotate(j: Index, cosine: Lanes, sine: Lanes) -> None:
            """Turn column j of P against the spare column."""
            for i in code.loop(j, plan.rows):
                place = i * plan.row_length + plan.basis + j
                kept, other = state[place], spare[i]
                state[place] = fma(cosine, kept, sine * other)
                spare[i] = fma(cosine, other, -sine * kept)

        def turn(back: Index, square: Lanes, length: Lanes) -> list[Lanes]:
            j = plan.rows - 1 - back
            square = fma(z[plan.basis + j], z[plan.basis + j], square)
            longer = sqrt(square)
            inverse = 1.0 / longer
            rotate(j, length * inverse, -z[plan.basis + j] * inverse)
            return [square, longer]

        for i in code.loop(plan.rows):
            spare[i] = 0.0
        # Turn the frame until the input's part outside the basis lies along the spare column alone.
        square = z[self._chi_square] + _TINY
        _, length = code.accumulate([square, sqrt(square)], plan.rows, turn)
        for i in code.loop(plan.rows):
            f = slots[plan.program.frame.change.start + i]
            spare[i] = fma(f, length * self._inverse_size, spare[i])
        # Fold the spare column back into P. P starts at 0, hence the guard.
        for j in code.loop(plan.rows):
            kept, other = state[j * plan.row_length + plan.basis + j], spare[j]
            square = fma(kept, kept, other * other)
            is_zero = square < _TINY
            inverse = 1.0 / sqrt(where(is_zero, 1.0, square))
            rotate(j, where(is_zero, 1.0, kept * inverse), where(is_zero, 0.0, other * inverse))
