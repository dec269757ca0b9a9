"""The machine code of each primitive, and of a program made of them."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from .code import Code
from .lanes import (
    F32,
    F64,
    I64,
    Array,
    Index,
    Lanes,
    constant,
    fma,
    intrinsic,
    library,
    matched,
    side_by_side,
    smaller,
    where,
)
from .program import CannotCompile, Instruction, Program

# P in erfc(x) = (1 + x P(x))⁻³², by least squares on 0 ≤ x ≤ 6. It gives erf to a relative 10⁻¹⁵.
_ERF = (
    4.055394565935108e-14, -1.4701967157099655e-12, 2.4643489669373987e-11, -2.530995463736299e-10,
    1.7749644313202952e-09, -8.919853962455661e-09, 3.240854329763233e-08, -8.113756927412145e-08,
    1.0797599606200277e-07, 1.061538970681398e-07, -9.177940956301986e-07, 1.847996814902467e-06,
    1.3422177529796934e-06, -1.8144763287158855e-05, 4.9382508305447066e-05, 4.539862873514829e-05,
    -0.0002741898078389407, 0.003920463467874815, 0.020516066882935474, 0.03526184897173478,
)  # fmt: skip
_TANH_NEAR_ZERO = (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)
_EXP_NEAR_ZERO = tuple(1 / math.factorial(order) for order in range(12, -1, -1))
# (1 + 2x) erfcx(x) is nearly constant, and smooth in y = (x − c)/(x + c) over all x ≥ 0.
_ERFCX_CENTRE = 3.75

fabs = partial(intrinsic, "fabs")


def polynomial(x: Lanes, coefficients: tuple[float, ...]) -> Lanes:
    """A polynomial by Horner's rule. The coefficient of the highest power comes first."""
    total = fma(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        total = fma(total, x, coefficient)
    return total


def exp(x: Lanes) -> Lanes:
    """exp(x) as 2ⁿ exp(r) with |r| ≤ ln 2 / 2, by Taylor's series.

    The maths library would take one lane at a time.
    """
    x = where(x < -760.0, -760.0, x)
    x = where(x > 720.0, 720.0, x)
    magic = 1.5 * 2**52  # adding it leaves the nearest integer in the lowest bits
    shifted = fma(x, 1 / math.log(2), magic)
    n = shifted - magic
    for part_of_ln2 in (0.6931471803691238, 1.9082149292705877e-10):
        x = fma(n, -part_of_ln2, x)
    # 2ⁿ in two factors, so that overflow and gradual underflow come out right.
    twice_biased = shifted.bits_as(I64) + (2 * 1023 - int(np.float64(magic).view(np.int64)))
    half = twice_biased >> 1
    first, second = ((exponent << 52).bits_as(F64) for exponent in (half, twice_biased - half))
    return polynomial(x, _EXP_NEAR_ZERO) * first * second


def tanh(x: Lanes) -> Lanes:
    decay = exp(-2.0 * fabs(x))
    size = (1.0 - decay) / (1.0 + decay)
    near_zero = x * polynomial(x * x, _TANH_NEAR_ZERO)
    return where(fabs(x) < 0.03, near_zero, where(x < 0.0, -size, size))


@cache
def _erfcx_series() -> tuple[float, ...]:
    def scaled(y: Any) -> Any:
        x = _ERFCX_CENTRE * (1 + y) / (1 - y)
        return (1 + 2 * x) * torch.special.erfcx(torch.from_numpy(x)).numpy()

    chebyshev = np.polynomial.chebyshev
    return tuple(chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled, 21))[::-1].tolist())


def _erfcx_of_size(x: Lanes) -> Lanes:
    """erfcx(|x|)."""
    size = fabs(x)
    y = 1.0 - 2 * _ERFCX_CENTRE / (size + _ERFCX_CENTRE)
    return polynomial(y, _erfcx_series()) / fma(size, 2.0, 1.0)


def erfcx(x: Lanes) -> Lanes:
    tail = _erfcx_of_size(x)
    return where(x < 0.0, 2.0 * exp(x * x) - tail, tail)


def erfc(x: Lanes) -> Lanes:
    tail = exp(-x * x) * _erfcx_of_size(x)
    return where(x < 0.0, 2.0 - tail, where(x == 0.0, 1.0, tail))


def erf(x: Lanes) -> Lanes:
    size = where(fabs(x) > 6.0, 6.0, fabs(x))
    square = size * size  # two short chains of products take less time than one long one
    excess = fma(square, polynomial(square, _ERF[::2]), size * polynomial(square, _ERF[1::2]))
    for _ in range(5):  # 1/erfc − 1 keeps its digits near 0
        excess = excess * (excess + 2.0)
    return intrinsic("copysign", excess / (excess + 1.0), x)


def log_ndtr(x: Lanes) -> Lanes:
    tail, exponent = 0.5 * _erfcx_of_size(0.7071067811865476 * x), -0.5 * x * x
    return where(x < 0.0, library("log", tail) + exponent, library("log1p", -tail * exp(exponent)))


def _to_bits(x: Lanes) -> Lanes:
    return where(fabs(x) < 2.0**63, x, -(2.0**63)).to(I64).bits_as(F64)


def _on_bits(function: Callable[[Lanes, Lanes], Lanes]) -> Callable[..., Lanes]:
    """`function` of two integers, for slots that hold the bits of an int64."""

    def apply(a: Lanes, b: Lanes) -> Lanes:
        result = function(*matched(a.bits_as(I64), b.bits_as(I64)))
        return result.bits_as(F64) if result.kind == I64 else result

    return apply


def _quotient(a: Lanes, b: Lanes) -> Lanes:
    """a / b, rounded towards 0. Dividing by 0 or −1 can crash, so both are handled apart."""
    divided = a.like(f"sdiv {a}, {where((b == 0) + (b == -1), 1, b).name}")
    return where(b == 0, -(2**63), where(b == -1, -a, divided))


_SERIES = (exp, tanh, erf, erfc, erfcx, log_ndtr)
_OPERATORS = "add sub mul truediv neg lt le eq ne"
_ALSO_ON_BITS = "add sub mul lt le eq ne maximum minimum"
_INTRINSICS = "sqrt fabs floor ceil trunc rint copysign"
_FROM_LIBRARY = "exp2 expm1 log log1p log2 log10 pow fmod hypot"
_FROM_LIBRARY += " sin cos tan asin acos atan atan2 sinh cosh atanh"

PRIMITIVES: dict[str, Callable[..., Lanes]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: partial(intrinsic, name) for name in _INTRINSICS.split()},
    **{name: partial(library, name) for name in _FROM_LIBRARY.split()},
    **{function.__name__: function for function in _SERIES},
    "where": where,
    "maximum": lambda a, b: where(a > b, a, where(a != a, a, b)),  # NaN if either is, as in torch
    "minimum": lambda a, b: where(a < b, a, where(a != a, a, b)),
    "single": lambda x: x.to(F32).to(F64),  # rounded to float32
    "copy": lambda x: x,
    "to_bits": _to_bits,
    "from_bits": lambda x: x.bits_as(I64).to(F64),
    "int_truediv": _on_bits(_quotient),
}
PRIMITIVES |= {f"int_{name}": _on_bits(PRIMITIVES[name]) for name in _ALSO_ON_BITS.split()}


class Registers(dict[int, Any]):
    """A program's slots as values without memory, for unrolled code.

    A slot that has not been written is read from `constants`. Each has `width` lanes, or one lane
    that stands for all.
    """

    def __init__(self, constants: Array | None = None, width: int = 1) -> None:
        self._constants, self._width = constants, width
        self._joined: dict[tuple[int, ...], Lanes] = {}

    def together(self, slots: Sequence[int]) -> Lanes:
        """One wide value whose parts are these slots."""
        if len(set(slots)) == 1:
            return self[slots[0]]
        if (key := tuple(slots)) not in self._joined:
            self._joined[key] = side_by_side([self[slot] for slot in slots], self._width)
        return self._joined[key]

    def spread(self, first: int, count: int, value: Lanes) -> None:
        """Set `count` slots from `first` on to the parts of `value`. A slot is set only once."""
        self.update((first + k, value.part(k, self._width)) for k in range(count))
        self._joined[tuple(range(first, first + count))] = value

    def __missing__(self, slot: int) -> Lanes:
        assert self._constants is not None
        return self._constants[slot]


Slots = Any  # Registers or an Array


def length(program: Program) -> int:
    """Roughly how many instructions the program has when it is unrolled."""
    longer = {*_FROM_LIBRARY.split(), *(function.__name__ for function in _SERIES)}
    return sum(
        np.size(step.operands[0])
        if step.is_fold
        else len(step.results) * (30 if step.primitive in longer else 1)
        for step in program.instructions
    )


def run(code: Code, program: Program, slots: Slots, together: int = 1) -> None:
    """Write the code of `program`, which fills the update's slots from the example's.

    Up to `together` results of an operation are computed as one wide value.
    """
    if reason := program.why_not_compiled:
        raise CannotCompile(reason)
    for step in code.in_parts(program.instructions):
        function = PRIMITIVES[str(step.primitive)]
        if together > 1 and isinstance(slots, Registers) and not step.is_fold:
            for first in range(0, len(step.results), together):
                results = step.results[first : first + together]
                operands = (
                    constant(code, x, F64)
                    if isinstance(x, float)
                    else slots.together(x[first : first + together].tolist())
                    for x in step.operands
                )
                slots.spread(results.start, len(results), function(*operands))
            continue
        if together > 1 and _is_consecutive(step):
            _run_consecutive(code, function, step, slots, min(together, len(step.results)))
            continue
        for j in code.loop(len(step.results)):
            if step.is_fold:
                result = _fold(code, function, step, slots, j)
            else:
                result = function(*(_operand(code, x, slots, j) for x in step.operands))
            slots[step.results.start + j] = result


def _is_consecutive(step: Instruction) -> bool:
    """Whether each operand of an elementwise operation is one slot, or consecutive slots."""
    return not step.is_fold and all(set(np.diff(x)) in ({0}, {1}) for x in step.reads)


def _run_consecutive(
    code: Code, function: Callable, step: Instruction, slots: Array, together: int
) -> None:
    """Compute `together` results at once. The last round may repeat some, to fill its lanes."""
    count, wide = len(step.results), slots.of(F64, together * slots.width, slots.width)
    for part in code.loop(-(-count // together)):
        j = smaller(part * together, count - together) if count > together else 0
        operands = (
            constant(code, x, F64)
            if isinstance(x, float)
            else (slots[int(x[0])] if x[0] == x[-1] else wide[int(x[0]) + j])
            for x in step.operands
        )
        wide[step.results.start + j] = function(*operands)


def _operand(code: Code, operand: np.ndarray | float, slots: Slots, j: Index) -> Lanes:
    if isinstance(operand, float):
        return constant(code, operand, F64)
    return slots[_slot(code, operand[:, None], j, 0)]


def _fold(code: Code, function: Callable, step: Instruction, slots: Slots, j: Index) -> Lanes:
    terms = np.asarray(step.operands[0])
    (total,) = code.accumulate(
        [slots[_slot(code, terms[:, :1], j, 0)]],
        terms.shape[1] - 1,
        lambda k, total: [function(total, slots[_slot(code, terms[:, 1:], j, k)])],
    )
    return total


def _slot(code: Code, table: np.ndarray, j: Index, k: Index) -> Index:
    """`table[j, k]`: computed where the table is linear, and otherwise looked up."""
    if isinstance(j, int) and isinstance(k, int):
        return int(table[j, k])
    (rows, columns), first = table.shape, int(table[0, 0])
    by_j, by_k = int(table[min(1, rows - 1), 0]) - first, int(table[0, min(1, columns - 1)]) - first
    if (table == first + by_j * np.arange(rows)[:, None] + by_k * np.arange(columns)).all():
        return first + by_j * j + by_k * k
    return code.table(table)[j * columns + k]
