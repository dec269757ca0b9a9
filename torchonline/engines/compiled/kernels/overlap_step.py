"""One example for the overlap engine, on any device. `reduced.py` describes the rows [C | P].

`m` holds the rule's slots and the student's rows. `z` holds the example's random numbers:
the input's D + M coordinates first.
"""

from ..layouts import Layout
from .primitives import Slots, Value, fma, sqrt, where

_TINY = 1e-290


def dot(a: Slots, first_a: Value, b: Slots, first_b: int, count: int) -> Value:
    """In two sums, which halves the chain of dependent additions."""
    even = a[first_a] * b[first_b]
    if count == 1:
        return even
    odd = a[first_a + 1] * b[first_b + 1]
    for pair in range(1, count >> 1):
        even = fma(a[first_a + 2 * pair], b[first_b + 2 * pair], even)
        odd = fma(a[first_a + 2 * pair + 1], b[first_b + 2 * pair + 1], odd)
    if count & 1:
        even = fma(a[first_a + count - 1], b[first_b + count - 1], even)
    return even + odd


def show_teacher(m: Slots, z: Slots, at: Layout, teachers: Slots, row: Value, reach: int) -> None:
    """The fields of the teacher that starts at `row`, whose first unit has `reach` coordinates."""
    for unit in range(at.teacher_units):
        m[at.teacher_field + unit] = dot(teachers, (row + unit) * at.span, z, 0, reach + unit)


def show_student(m: Slots, z: Slots, at: Layout, teachers: Slots, units: int) -> None:
    """The student's fields, and whatever else the rule reads."""
    for i in range(units):
        row, count = at.rows + i * (at.basis + units), at.basis + i + 1
        m[at.field + i] = dot(m, row, z, 0, count)
        if at.reads_Q:
            m[at.Q + i] = dot(m, row, m, row, count)
        if at.reads_R:
            m[at.R + i] = dot(teachers, i * at.span, m, row, i + 1)
    for j in range(at.normal_count):
        m[at.normals + j] = z[at.basis + units + j]
    for j in range(at.uniform_count):
        m[at.uniforms + j] = z[at.z_uniforms + j]


def scale_row(m: Slots, row: int, count: int, factor: Value) -> None:
    for j in range(count):
        m[row + j] = m[row + j] * factor


def learn(m: Slots, z: Slots, at: Layout, units: int) -> None:
    """W ← (1 − λ/N) W + f xᵀ/N."""
    width, step = at.basis + units, 1.0 / at.size
    for i in range(units):
        row = at.rows + i * width
        if at.shrinks:
            scale_row(m, row, at.basis + i + 1, 1.0 - m[at.shrinkage + i] * step)
        g = m[at.f + i] * step
        for j in range(at.basis):
            m[row + j] = fma(g, z[j], m[row + j])

    if units == 1:
        g = m[at.f] * step
        along = fma(g, z[at.basis], m[at.rows + at.basis])
        m[at.rows + at.basis] = sqrt(fma(along, along, g * g * z[at.z_chi_square]))
    else:
        update_factor(m, z, at, units)
    if at.spherical:
        for i in range(units):
            row, count = at.rows + i * width, at.basis + i + 1
            scale_row(m, row, count, m[at.radii + i] / sqrt(dot(m, row, m, row, count)))


def rotate(m: Slots, at: Layout, units: int, j: int, cosine: Value, sine: Value) -> None:
    """Turn column j of P against the spare column."""
    for i in range(j, units):
        slot = at.rows + i * (at.basis + units) + at.basis + j
        kept, spare = m[slot], m[at.spare + i]
        m[slot] = fma(cosine, kept, sine * spare)
        m[at.spare + i] = fma(cosine, spare, -sine * kept)


def update_factor(m: Slots, z: Slots, at: Layout, units: int) -> None:
    """Make P a triangular factor of [P + f z'ᵀ/N, f c/N], by two sweeps of Givens rotations."""
    for i in range(units):
        m[at.spare + i] = 0.0
    # Turn the frame until the input's part outside the basis lies along the spare column alone.
    square = z[at.z_chi_square] + _TINY
    length = sqrt(square)
    for back in range(units):
        j = units - 1 - back
        square = fma(z[at.basis + j], z[at.basis + j], square)
        longer = sqrt(square)
        inverse = 1.0 / longer
        rotate(m, at, units, j, length * inverse, -z[at.basis + j] * inverse)
        length = longer
    for i in range(units):
        m[at.spare + i] = fma(m[at.f + i], length * (1.0 / at.size), m[at.spare + i])
    # Fold the spare column back into P. P starts at 0, hence the guard.
    for j in range(units):
        kept, spare = m[at.rows + j * (at.basis + units) + at.basis + j], m[at.spare + j]
        square = fma(kept, kept, spare * spare)
        is_zero = square < _TINY
        inverse = 1.0 / sqrt(where(is_zero, 1.0, square))
        rotate(
            m,
            at,
            units,
            j,
            where(is_zero, 1.0, kept * inverse),
            where(is_zero, 0.0, spare * inverse),
        )
