"""A traced rule as a list of simple operations, and a way to run it in NumPy.

A *slot* is a numbered place for one float64 of one replica. A *primitive* is an elementwise
operation that `primitives.py` has machine code for.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

COMPARISONS = ("lt", "le", "eq", "ne")  # the primitives whose result is 0 or 1
# The primitives that have another name in NumPy.
_RENAMED = {"sub": "subtract", "mul": "multiply", "truediv": "divide", "neg": "negative"}
_RENAMED |= {"lt": "less", "le": "less_equal", "eq": "equal", "ne": "not_equal", "pow": "power"}
_RENAMED |= {name: "arc" + name[1:] for name in ("asin", "acos", "atan", "atan2", "atanh")}


class CannotCompile(Exception):
    """There is no correct machine code for this rule. The message says why."""


def consecutive(lengths: list[int]) -> list[range]:
    """Ranges of these lengths, one after another from 0."""
    return [range(*ends) for ends in pairwise(accumulate(lengths, initial=0))]


class ProgramFrame(NamedTuple):
    """The slots of a program's inputs, an `Example` and the memory, and then of its `Update`."""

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
    Q_matrix: range
    memory: range
    change: range
    shrinkage: range
    next_memory: range
    scalar_change: range
    shares: range

    @property
    def outputs(self) -> range:
        return range(self.change.start, self.shares.stop)


INPUT_PARTS = ProgramFrame._fields[: ProgramFrame._fields.index("change")]


@dataclass(frozen=True, eq=False)
class Instruction:
    """One primitive, applied to several slots at once.

    Slot `results[j]` becomes `primitive` of each operand's slot j. An operand that is a float
    stands for itself. In a *fold* the one operand is `[count, terms]`, and `primitive` combines the
    terms of each row, as a sum does.
    """

    primitive: str | None  # None: an operation that cannot be compiled
    results: range
    operands: tuple[np.ndarray | float, ...]
    source: str  # the ATen operation that it is a part of
    is_fold: bool = False
    # An elementwise operation without a primitive can still be computed by this function. Any other
    # operation without one has no `replay`, and its one operand lists the slots that it reads.
    replay: Callable[..., np.ndarray] | None = None

    @property
    def reads(self) -> list[np.ndarray]:
        """The operands that are slots."""
        return [operand for operand in self.operands if not isinstance(operand, float)]

    def operands_of(self, j: int) -> list:
        """The operands of result j: slots, and floats that stand for themselves."""
        if self.is_fold or (self.primitive is None and self.replay is None):
            return np.atleast_2d(self.operands[0])[j].tolist()
        return [x if isinstance(x, float) else x.item(j) for x in self.operands]


def operand_key(operand: np.ndarray | float) -> Hashable:
    """A value that only equal operands share. The number 0.0 has the same bytes as the slot 0."""
    return repr(operand) if isinstance(operand, float) else (operand.ndim, operand.tobytes())


def needed_instructions(
    instructions: Sequence[Instruction], needed: np.ndarray
) -> list[Instruction]:
    """The instructions on which the slots marked in `needed` depend.

    Afterwards `needed` marks the slots that they read and do not compute.
    """
    kept = []
    for step in reversed(instructions):
        if needed[step.results.start : step.results.stop].any():
            kept.append(step)
            needed[step.results.start : step.results.stop] = False
            for operand in step.reads:
                needed[operand] = True
    return kept[::-1]


@dataclass(frozen=True, eq=False)
class Program:
    """The instructions that take one example to its update.

    Only `constants` holds the rule's numbers. Programs that differ only there are equal, so they
    share their machine code.
    """

    frame: ProgramFrame
    instructions: tuple[Instruction, ...]  # only those that the update needs
    constants: np.ndarray  # the value of each slot that is neither given nor computed
    free_slots: tuple[int, ...] = ()  # those of the free numbers; see `forms.py`

    def with_free_numbers(self, numbers: Sequence[float]) -> "Program":
        other = copy.copy(self)  # with its `_structure`
        vars(other)["constants"] = constants = self.constants.copy()
        constants[list(self.free_slots)] = numbers
        return other

    @property
    def free_numbers(self) -> list[float]:
        return [self.constants.item(slot) for slot in self.free_slots]

    @property
    def why_not_compiled(self) -> str | None:
        missing = next((step for step in self.instructions if step.primitive is None), None)
        return None if missing is None else f"the operation {missing.source} cannot be compiled"

    @cached_property
    def _structure(self) -> tuple:
        steps = (
            (step.primitive, step.results, step.is_fold, *map(operand_key, step.operands))
            for step in self.instructions
        )
        return (self.frame, len(self.constants), *steps)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._structure == other._structure

    def __hash__(self) -> int:
        return hash(self._structure)


@cache
def _function(primitive: str) -> Callable:
    """The NumPy function that computes a primitive."""
    if primitive in ("erf", "erfc", "erfcx", "log_ndtr"):
        special = getattr(torch.special, primitive)
        return lambda x: special(torch.from_numpy(x)).numpy()
    if primitive == "single":
        return lambda x: x.astype(np.float32)
    if primitive == "to_bits":
        return lambda x: np.where(abs(x) < 2.0**63, x, -(2.0**63)).astype(np.int64).view(float)
    if primitive == "from_bits":
        return lambda x: x.view(np.int64)
    if primitive == "int_truediv":
        return lambda a, b: np.where(b == 0, -(2**63), (a - np.fmod(a, b)) // b)
    primitive = primitive.removeprefix("int_")
    return getattr(np, _RENAMED.get(primitive, primitive))


def evaluate(instructions: Sequence[Instruction], slots: np.ndarray) -> None:
    """Fill the results in `slots`, `[slots, examples]`. What cannot be computed becomes NaN."""
    with np.errstate(all="ignore"):
        for step in instructions:
            operands = [x if isinstance(x, float) else slots[x] for x in step.operands]
            if on_bits := str(step.primitive).startswith("int_"):
                operands = [np.asarray(x).view(np.int64) for x in operands]
            if step.primitive is None:
                result: Any = np.nan if step.replay is None else step.replay(*operands)
            elif step.is_fold:
                result = _function(step.primitive).reduce(operands[0], 1)  # type: ignore[attr-defined]
            else:
                result = _function(step.primitive)(*operands)
            if on_bits and result.dtype == np.int64:
                result = result.view(float)
            slots[step.results.start : step.results.stop] = result
