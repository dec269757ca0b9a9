"""Arrays of slots with NumPy's arithmetic. Computing with them writes a program."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .program import Instruction, Program, ProgramFrame, needed_instructions

if TYPE_CHECKING:
    from .integers import IntegerBuilder


def primitive(name: str) -> Callable[..., "Symbol"]:
    """The elementwise operation of this name in `primitives.py`, with broadcasting."""

    def apply(*operands: "Symbol | float") -> "Symbol":
        return next(x for x in operands if isinstance(x, Symbol)).build.apply(name, *operands)

    return apply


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

    def fold(self, name: str) -> "Symbol":
        """Combine the last axis by a primitive of two arguments."""
        return self.build.fold(name, self)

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


class ProgramBuilder:
    """Collects the instructions and constants of a program, and hands out its slots."""

    def __init__(self, frame: ProgramFrame) -> None:
        self.frame = frame
        self.source = ""  # the ATen operation that is being traced
        self._constants = [0.0] * frame[-1].stop
        self._instructions: list[Instruction] = []

    def constant(self, values: Any) -> Symbol:
        numbers = np.asarray(values, dtype=float)
        start = len(self._constants)
        self._constants += numbers.ravel().tolist()
        slots = np.arange(start, len(self._constants)).reshape(numbers.shape)
        return Symbol(self, slots, float(values) if isinstance(values, int | float) else None)

    def apply(
        self, name: str | None, *operands: Symbol | float, replay: Callable | None = None
    ) -> Symbol:
        slots = np.broadcast_arrays(*(x.slots for x in operands if isinstance(x, Symbol)))
        rows, places = _distinct_rows(np.stack(slots, -1))
        columns = iter(rows.T)
        given = tuple(next(columns) if isinstance(x, Symbol) else float(x) for x in operands)
        results = self._new_slots(len(rows))
        self._instructions.append(Instruction(name, results, given, self.source, replay=replay))
        return Symbol(self, results.start + places)

    def fold(self, name: str, terms: Symbol) -> Symbol:
        rows, places = _distinct_rows(terms.slots)
        results = self._new_slots(len(rows))
        self._instructions.append(Instruction(name, results, (rows,), self.source, is_fold=True))
        return Symbol(self, results.start + places)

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
        if (rows == rows.take([0], axis)).all():
            rows = rows.take([0], axis)
    distinct: dict[tuple[int, ...], int] = {}
    listed = rows.reshape(-1, table.shape[-1]).tolist()
    places = np.array([distinct.setdefault(tuple(row), len(distinct)) for row in listed], int)
    return (
        np.array(list(distinct), dtype=int).reshape(-1, table.shape[-1]),
        np.broadcast_to(places.reshape(rows.shape[:-1]), table.shape[:-1]),
    )
