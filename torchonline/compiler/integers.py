"""Exact int64 arithmetic in a program whose slots are float64.

An integer's slot holds the nearest float64, which is all that a cast to floats needs. Where the
integer may have more digits than that, a second slot holds its 64 bits, and the `int_` primitives
compute with those. Integers that are known to stay small, such as 2 (x > 0) − 1, need neither.
"""

import math
from typing import Any

import numpy as np
import torch

from .operations import remainder, single, trunc, where
from .program import COMPARISONS
from .symbols import ProgramBuilder, Symbol

_LARGEST_EXACT = 2.0**53 - 1
_ARITHMETIC = ("add", "sub", "mul", "truediv", "maximum", "minimum")


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


class IntegerBuilder:
    """Stands in for a `ProgramBuilder`, so that the same formulas compute with int64s.

    Sums and products wrap around, and a quotient is rounded towards 0.
    """

    def __init__(self, floats: ProgramBuilder) -> None:
        self._floats = floats
        self._bits: dict[int, int] = {}  # from a slot that may be rounded to that of its bits
        self._bounds: dict[int, float] = {}  # from a slot to a bound on its absolute value

    def of(self, value: Symbol, bound: Any = math.inf) -> Symbol:
        """`value` as a symbol with integer arithmetic. It holds whole numbers up to `bound`."""
        bounds = np.minimum(self._bound(value), bound)
        self._bounds.update(zip(value.slots.ravel().tolist(), np.ravel(bounds), strict=True))
        return Symbol(self, value.slots, value.literal)

    def constant(self, values: Any) -> Symbol:
        sizes = np.abs(np.asarray(values, float))
        if not (sizes > _LARGEST_EXACT).any():
            return self.of(self._floats.constant(values), np.nan_to_num(sizes))
        high, low = map(self.constant, np.divmod(values, 2**32))
        return high * 2.0**32 + low

    def apply(self, name: str, *operands: Symbol | float) -> Symbol:
        given = [x if isinstance(x, Symbol) else self.constant(x) for x in operands]
        if name in ("floor", "ceil", "trunc", "rint"):
            return given[0]
        bound = _bound_of(name, np.broadcast_arrays(*map(self._bound, given)))
        if self._needs_bits(name, given, bound):
            return self.of(self._exactly(name, *given), bound)
        result = self._floats.apply(name, *operands)
        if name in ("mul", "truediv", "neg", "fmod", "copysign"):
            result = (trunc(result) if name == "truediv" else result) + 0.0  # no −0
        return self.of(result, bound)

    def fold(self, name: str, terms: Symbol) -> Symbol:
        bound = _bound_of(name, np.moveaxis(self._bound(terms), -1, 0))
        if self._needs_bits(name, [terms], bound):
            return self.of(self.from_bits(self.bits(terms).fold(f"int_{name}")), bound)
        return self.of(self._floats.fold(name, terms) + 0.0, bound)

    def bits(self, value: Symbol) -> Symbol:
        """The slots that hold the 64 bits of `value`."""
        converted = self._floats.apply("to_bits", value).slots
        exact = np.vectorize(self._bits.get, [int])(value.slots, converted)
        return Symbol(self._floats, exact)

    def from_bits(self, bits: Symbol) -> Symbol:
        value = self._floats.apply("from_bits", bits)
        self._bits.update(
            zip(value.slots.ravel().tolist(), bits.slots.ravel().tolist(), strict=True)
        )
        return Symbol(self, value.slots)

    def cast(self, value: Symbol, source: torch.dtype, dtype: torch.dtype) -> Symbol:
        """`value`, converted from the dtype `source` to `dtype` as torch would."""
        if not is_integer(dtype):
            value = Symbol(self._floats, value.slots, value.literal)
            if dtype in (source, torch.float64) or source == torch.bool:
                return value
            return value != 0.0 if dtype == torch.bool else single(value)
        if source.is_floating_point:  # out of range, and for NaN, as an x86 processor does it
            limit = 2.0**63 if dtype in (torch.int64, torch.uint8) else 2.0**31
            value = where(abs(value) < limit, trunc(value) + 0.0, -limit)
            source = torch.int64
        value = self.of(value, 1 if source == torch.bool else 2.0 ** torch.iinfo(source).bits)
        least, period = torch.iinfo(dtype).min, 2.0 ** torch.iinfo(dtype).bits
        if dtype in (source, torch.int64) or (self._bound(value) < -least).all():
            return value
        return remainder(value - least, self.constant(period)) + least

    def _bound(self, value: Symbol) -> np.ndarray:
        return np.vectorize(self._bounds.get, [float])(value.slots, math.inf)

    def _needs_bits(self, name: str, operands: list[Symbol], bound: np.ndarray) -> bool:
        if name in ("pow", "copysign"):  # the formulas use them only where they are exact
            return False
        if any(self._bits.keys() & set(x.slots.ravel().tolist()) for x in operands):
            return True
        return name in ("add", "sub", "mul", "truediv", "neg", "fabs") and not np.all(
            bound <= _LARGEST_EXACT
        )

    def _exactly(self, name: str, a: Symbol, *others: Symbol) -> Symbol:
        if name == "where":
            return self.from_bits(self._floats.apply(name, a, *map(self.bits, others)))
        if name in ("neg", "fabs"):
            return 0.0 - a if name == "neg" else where(a < 0.0, 0.0 - a, a)
        if name == "fmod":
            return a - a / others[0] * others[0]
        assert name in (*COMPARISONS, *_ARITHMETIC), name
        result = self._floats.apply(f"int_{name}", *map(self.bits, (a, *others)))
        return result if name in COMPARISONS else self.from_bits(result)


def _bound_of(name: str, bounds: Any) -> np.ndarray:
    """A bound on the absolute value of a result, from `bounds` on those of its operands."""
    with np.errstate(all="ignore"):
        if name in ("add", "sub"):
            return np.sum(bounds, 0)
        if name == "mul":
            return np.prod(np.maximum(bounds, 1), 0)
    if name in COMPARISONS:
        return np.ones_like(bounds[0])
    if name == "fmod":
        return np.min(bounds, 0)
    if name == "pow":
        return np.where(bounds[0] <= 1, 1, math.inf)
    return np.max(bounds[1:] if name == "where" else bounds, 0)
