"""A traced law: a list of primitive operations on the numbered slots of one replica."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np


class CannotCompile(Exception):
    """There is no correct machine code for this law. The message says why."""


def consecutive(lengths: list[int]) -> list[range]:
    """Ranges of these lengths, one after another from 0."""
    return [range(*ends) for ends in pairwise(accumulate(lengths, initial=0))]


class Frame(NamedTuple):
    """The slots of an `Example` and the memory, which are read, and then those of an `Update`."""

    field: range
    fixed_field: range
    scalars: range
    t: range
    Q: range
    R: range
    normals: range
    uniforms: range
    fixed_scalars: range
    counts: range
    memory: range
    change: range
    shrinkage: range
    next_memory: range
    scalar_change: range
    shares: range


@dataclass(frozen=True, eq=False)
class Instruction:
    """Slot `results[j]` becomes `primitive` of each operand's slot j. A float stands for itself.

    In a fold the one operand is `[count, terms]`, and `primitive` combines the terms of each row.
    """

    primitive: str | None  # None: an operation that cannot be compiled
    results: range
    operands: tuple[np.ndarray | float, ...]
    source: str  # the ATen operation that it is a part of
    is_fold: bool = False
    # Where `primitive` is None: an elementwise operation on arrays of the operands' values. For any
    # other operation this is None too, and the one operand lists the slots that it reads.
    replay: Callable[..., np.ndarray] | None = None


@dataclass(frozen=True, eq=False)
class Program:
    """Only `constants` holds the rule's numbers. Programs that differ only there are equal."""

    frame: Frame
    instructions: tuple[Instruction, ...]  # only those that the update needs
    constants: np.ndarray  # the value of each slot that is neither given nor computed

    @property
    def why_not_compiled(self) -> str | None:
        missing = next((step for step in self.instructions if step.primitive is None), None)
        return None if missing is None else f"the operation {missing.source} cannot be compiled"

    @cached_property
    def _structure(self) -> tuple:
        steps = (
            (
                step.primitive,
                step.results,
                step.is_fold,
                *(np.asarray(x).tobytes() for x in step.operands),
            )
            for step in self.instructions
        )
        return (self.frame, len(self.constants), *steps)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._structure == other._structure

    def __hash__(self) -> int:
        return hash(self._structure)
