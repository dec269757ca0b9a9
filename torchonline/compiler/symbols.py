"""Arrays of slots with NumPy's arithmetic. Computing with them writes a program."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .program import (
    COMPARISONS,
    Instruction,
    Program,
    ProgramFrame,
    needed_instructions,
    operand_key,
)

_LARGEST_EXACT = 2.0**53 - 1
_FEW_SLOTS = 64  # so few are compared faster in Python than in NumPy
_ARITHMETIC = ("add", "sub", "mul", "truediv", "maximum", "minimum")


def primitive(name: str) -> Callable[..., "Symbol"]:
    """The elementwise operation of this name in `primitives.py`, with broadcasting."""

    def apply(*operands: "Symbol | float") -> "Symbol":
        return next(x for x in operands if isinstance(x, Symbol)).build.apply(name, *operands)

    return apply


where, trunc, rint, fmod = map(primitive, ("where", "trunc", "rint", "fmod"))
copysign, single = map(primitive, ("copysign", "single"))


def _reflected(name: str) -> Callable[..., "Symbol"]:
    return lambda self, other: primitive(name)(other, self)


class Symbol:
    """A traced tensor: the slot that holds each of its elements. Truth values are 0 and 1."""

    def __init__(
        self,
        build: "ProgramBuilder | IntegerBuilder",
        slots: np.ndarray,
        literal: float | None = None,
    ) -> None:
        self.build, self.slots = build, slots
        self.literal = literal  # the value of a Python number, for choosing a formula

    def __getitem__(self, index: Any) -> "Symbol":
        return Symbol(self.build, self.slots[index])

    def moved(self, source: Any, destination: Any) -> "Symbol":
        return Symbol(self.build, np.moveaxis(self.slots, source, destination))

    def reshaped(self, *shape: int) -> "Symbol":
        return Symbol(self.build, self.slots.reshape(shape))

    def fold(self, name: str) -> "Symbol":
        """Combine the last axis by a primitive of two arguments."""
        return self.build.fold(name, self)

    def __mod__(self, other: "Symbol") -> "Symbol":
        """The remainder with the divisor's sign. a − b floor(a/b) is below 0 for 0.5 % 0.1."""
        rest = fmod(self, other)
        return where(_has_other_sign(rest, other), rest + other, rest)

    def __floordiv__(self, other: "Symbol") -> "Symbol":
        rest, quotient = fmod(self, other), self / other
        whole = rint((self - rest) / other - _has_other_sign(rest, other))
        return where(other == 0.0, quotient, where(whole == 0.0, copysign(0.0, quotient), whole))

    __add__, __radd__ = primitive("add"), _reflected("add")
    __sub__, __rsub__ = primitive("sub"), _reflected("sub")
    __mul__, __rmul__ = primitive("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = primitive("truediv"), _reflected("truediv")
    __lt__, __gt__ = primitive("lt"), _reflected("lt")
    __le__, __ge__ = primitive("le"), _reflected("le")
    __eq__: Any = primitive("eq")
    __ne__: Any = primitive("ne")
    __neg__, __abs__ = primitive("neg"), primitive("fabs")


Symbols = Callable[[Any], Symbol]  # gives the symbol of a tensor or a number


def _has_other_sign(rest: Symbol, divisor: Symbol) -> Symbol:
    return (rest != 0.0) * ((rest < 0.0) != (divisor < 0.0))


class ProgramBuilder:
    """Collects the instructions and constants of a program, and hands out its slots."""

    def __init__(self, frame: ProgramFrame) -> None:
        self.frame = frame
        self.source = ""  # the ATen operation that is being traced
        self._constants = [0.0] * frame[-1].stop
        self._instructions: list[Instruction] = []
        self._known: dict[tuple, range] = {}  # the results of each instruction

    def constant(self, values: Any) -> Symbol:
        numbers = np.asarray(values, dtype=float)
        start = len(self._constants)
        self._constants += numbers.ravel().tolist()
        slots = np.arange(start, len(self._constants)).reshape(numbers.shape)
        return Symbol(self, slots, float(values) if isinstance(values, int | float) else None)

    def apply(
        self, name: str | None, *operands: Symbol | float, replay: Callable | None = None
    ) -> Symbol:
        slots = [x.slots for x in operands if isinstance(x, Symbol)]
        table = np.empty((*np.broadcast(*slots).shape, len(slots)), int)
        for column, part in enumerate(slots):
            table[..., column] = part
        rows, places = _distinct_rows(table)
        columns = iter(rows.T)
        given = tuple(next(columns) if isinstance(x, Symbol) else float(x) for x in operands)
        return Symbol(self, self._first_result(name, given, len(rows), replay=replay) + places)

    def fold(self, name: str, terms: Symbol) -> Symbol:
        rows, places = _distinct_rows(terms.slots)
        return Symbol(self, self._first_result(name, (rows,), len(rows), is_fold=True) + places)

    def _first_result(self, name: str | None, operands: tuple, count: int, **options: Any) -> int:
        """Add an instruction, unless it is there already, as a head's forward pass often is."""
        key = (name, self.source, count, options.get("replay"), *map(operand_key, operands))
        if key not in self._known:
            self._known[key] = results = self._new_slots(count)
            self._instructions.append(Instruction(name, results, operands, self.source, **options))
        return self._known[key].start

    def unknown(self, *operands: Symbol) -> Symbol:
        """A value that cannot be computed. That matters only if the update needs it."""
        read = np.unique(np.concatenate([x.slots.ravel() for x in operands]))
        results = self._new_slots(1)
        self._instructions.append(Instruction(None, results, (read,), self.source))
        return Symbol(self, np.array(results.start))

    def _new_slots(self, count: int) -> range:
        self._constants += [0.0] * count
        return range(len(self._constants) - count, len(self._constants))

    def finish(self, results: dict[range, np.ndarray]) -> Program:
        """The program that copies each value of `results`, some slots, to the slots of its key."""
        copies = [Instruction("copy", to, (slots,), "") for to, slots in results.items() if to]
        needed = np.zeros(len(self._constants), dtype=bool)
        for slots in results.values():
            needed[slots] = True
        steps = (*needed_instructions(self._instructions, needed), *reversed(copies))
        return Program(self.frame, steps, np.array(self._constants))


def _distinct_rows(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of `table`, and each row's index among them.

    Every example of a batch uses the same slots, so this removes the batch axis wherever it is.
    """
    rows = table
    for axis in range(table.ndim - 1):
        if rows.size > _FEW_SLOTS and (rows == (first := rows.take([0], axis))).all():
            rows = first
    distinct: dict[tuple[int, ...], int] = {}
    listed = rows.reshape(-1, table.shape[-1]).tolist()
    places = np.array([distinct.setdefault(tuple(row), len(distinct)) for row in listed], int)
    places = places.reshape(rows.shape[:-1])
    return (
        np.array(list(distinct), dtype=int).reshape(-1, table.shape[-1]),
        places if rows is table else np.broadcast_to(places, table.shape[:-1]),
    )


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


class IntegerBuilder:
    """Stands in for a `ProgramBuilder`, so that the same formulas compute with exact int64s.

    Sums and products wrap around, and a quotient is rounded towards 0.

    An integer's slot holds the nearest float64, which is all that a cast to floats needs. Where the
    integer may have more digits than that, a second slot holds its 64 bits, and the `int_`
    primitives compute with those. Integers that are known to stay small, such as 2 (x > 0) − 1,
    need neither.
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
        return (value - least) % self.constant(period) + least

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
