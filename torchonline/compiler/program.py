"""A lowered rule: a list of small loops over numbered slots of one array, and their source."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class CannotLower(Exception):
    """The rule does something that the compiled back end has no code for."""


class Frame(NamedTuple):
    """The first slot of everything that an engine gives to the rule or takes from it."""

    field: int
    teacher_field: int
    t: int
    Q: int
    R: int
    normals: int
    uniforms: int
    state: int
    f: int
    shrinkage: int
    end: int


@dataclass(frozen=True, eq=False)
class Instruction:
    """Slot `start + j` becomes `fold` over k of `template`, filled with `operands[:, j, k]`."""

    template: str
    start: int
    operands: np.ndarray
    fold: str | None = None
    missing: str | None = None  # the operation, where it has no template


@dataclass(frozen=True, eq=False)
class Program:
    """`source` defines `rule(m)`. It holds no parameter of the rule: those are in `slots`."""

    frame: Frame
    source: str
    slots: np.ndarray  # the initial value of every slot


class Builder:
    """Collects instructions. It stands for each element of a tensor by the slot that holds it."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self._values = [0.0] * frame.end
        self._instructions: list[Instruction] = []

    def constants(self, values: np.ndarray) -> np.ndarray:
        start = len(self._values)
        self._values += values.ravel().tolist()
        return np.arange(start, len(self._values)).reshape(values.shape)

    def apply(self, template: str, *operands: np.ndarray) -> np.ndarray:
        """An elementwise operation, with broadcasting."""
        return self._add(template, np.stack(np.broadcast_arrays(*operands))[..., None], None)

    def fold(self, fold: str, template: str, *operands: np.ndarray) -> np.ndarray:
        """The same, reduced over the last axis."""
        return self._add(template, np.stack(np.broadcast_arrays(*operands)), fold)

    def missing(self, operation: str, shape: tuple[int, ...]) -> np.ndarray:
        """A value that cannot be computed. That matters only if the rule's answer needs it."""
        slot = self.constants(np.zeros(()))
        nothing = np.zeros((0, 1, 1), dtype=int)
        self._instructions.append(Instruction("", int(slot), nothing, missing=operation))
        return np.broadcast_to(slot, shape)

    def _add(self, template: str, operands: np.ndarray, fold: str | None) -> np.ndarray:
        count, *shape, inner = operands.shape
        rows = np.moveaxis(operands, 0, -2).reshape(-1, count * inner).tolist()
        # The rows of a batch name the same slots, so this removes the batch axis wherever it is.
        distinct: dict[tuple[int, ...], int] = {}
        places = [distinct.setdefault(tuple(row), len(distinct)) for row in rows]
        start = len(self._values)
        self._values += [0.0] * len(distinct)
        table = np.array(list(distinct), dtype=int).reshape(-1, count, inner).swapaxes(0, 1)
        self._instructions.append(Instruction(template, start, table, fold))
        return start + np.array(places, dtype=int).reshape(shape)

    def finish(self, results: dict[int, np.ndarray]) -> Program:
        """`results` maps the first slot of each destination to the slots to copy there."""
        live = [Instruction("{0}", start, slots[None, :, None]) for start, slots in results.items()]
        needed = np.zeros(len(self._values), dtype=bool)
        for slots in results.values():
            needed[slots] = True
        for step in reversed(self._instructions):
            if needed[step.start : step.start + step.operands.shape[1]].any():
                if step.missing:
                    raise CannotLower(f"the operation {step.missing} cannot be compiled")
                needed[step.operands] = True
                live.insert(0, step)
        return Program(self.frame, _source(live), np.array(self._values))


def _source(instructions: list[Instruction]) -> str:
    table: list[int] = []
    lines = [line for step in instructions for line in _lines(step, table)]
    header = f"TABLE = np.array({table})\n\n" if table else ""
    return header + "def rule(m):\n" + "".join(f"    {line}\n" for line in lines)


def _lines(step: Instruction, table: list[int]) -> list[str]:
    _, count, inner = step.operands.shape

    def value(operands: np.ndarray) -> str:
        return step.template.format(*(f"m[{_index(slots, table)}]" for slots in operands))

    target = f"m[{step.start}{' + j' * (count > 1)}]"
    if step.fold is None or inner == 1:
        body = [f"{target} = {value(step.operands)}"]
    else:
        body = [
            f"total = {value(step.operands[:, :, :1])}",
            f"for k in range({inner - 1}):",
            f"    total = {step.fold.format('total', f'({value(step.operands[:, :, 1:])})')}",
            f"{target} = total",
        ]
    return body if count == 1 else [f"for j in range({count}):", *(f"    {line}" for line in body)]


def _index(slots: np.ndarray, table: list[int]) -> str:
    """An expression in j and k for `slots[j, k]`: linear where it can be, else a look-up."""
    count, inner = slots.shape
    first = int(slots[0, 0])
    by_j, by_k = int(slots[min(1, count - 1), 0]) - first, int(slots[0, min(1, inner - 1)]) - first
    is_linear = (slots == first + by_j * np.arange(count)[:, None] + by_k * np.arange(inner)).all()
    if not is_linear:
        first, by_j, by_k = len(table), inner * (count > 1), int(inner > 1)
        table += slots.ravel().tolist()
    terms = [name if by == 1 else f"{by} * {name}" for name, by in (("j", by_j), ("k", by_k)) if by]
    index = " + ".join([str(first), *terms])
    return index if is_linear else f"TABLE[{index}]"
