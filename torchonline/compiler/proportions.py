"""Proves from programs that one value is a multiple of another, whatever the inputs are.

Each value is written as a number times a product of *atoms*: numbered symbols for an input, or for
an operation that is not a product. Equal computations get the same atom, and a number is moved out
of every homogeneous operation. So `c * x <= 0` is the same atom as `x <= 0` for any positive c.
Different atoms prove nothing, since their values may still be equal.
"""

import heapq
import math
from collections import ChainMap, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from .._support.switches import STEPS
from .program import INPUT_PARTS, Instruction, Program, evaluate

_ROUNDING = 1e-14  # the relative error in a product of a few of the rule's numbers
_LONGEST_EXPANDED = 256  # terms; expanding longer sums would take the square of their length
_MOST_PROVED = 32  # programs whose proofs are kept
_ODD = ("erf", "tanh", "sin", "tan", "sinh", "asin", "atan", "atanh")

Term = tuple[tuple[int, int], ...]  # atoms with their powers; empty for a constant


class Monomial(NamedTuple):
    """`factor` times a product of atoms."""

    factor: float
    term: Term = ()

    def times(self, number: float) -> "Monomial":
        return Monomial(self.factor * number, self.term) if self.factor * number else Monomial(0.0)


class ProportionProver:
    """Numbers the atoms. Monomials can be compared only if they come from the same prover."""

    def __init__(self) -> None:
        self._atoms: dict[Hashable, list[tuple[list[float], int]]] = {}
        self._sums: dict[Term, list[Monomial]] = {}
        self._count = 0

    def atom(
        self, label: Hashable, operands: Sequence[Monomial] = (), unit: float = 1.0
    ) -> Monomial:
        """The atom for the operation `label` on the operands, each divided by `unit`."""
        known = self._atoms.setdefault((label, *(x.term for x in operands)), [])
        factors = [x.factor / unit for x in operands]
        for others, atom in known:
            if all(
                math.isclose(*pair, rel_tol=_ROUNDING) for pair in zip(factors, others, strict=True)
            ):
                return Monomial(1.0, ((atom, 1),))
        self._count += 1
        known.append((factors, self._count))
        return Monomial(1.0, ((self._count, 1),))

    def run(
        self,
        program: Program,
        inputs: Mapping[str, Sequence[Monomial]],
        t: float | None,
        source: Hashable,
        unknown: Sequence[int] = (),
    ) -> list[Monomial]:
        """The monomial of every slot, given those of the `inputs`.

        With `t`, each comparison or rounding that depends on the time alone takes its value at that
        time. An operation that is not a primitive gets the same atom only in programs with an equal
        `source`. The constants in the `unknown` slots may have any value.
        """
        values = [Monomial(number) for number in program.constants.tolist()]
        for slot in unknown:
            values[slot] = self.atom(slot)
        for name, given in inputs.items():
            for slot, value in zip(getattr(program.frame, name), given, strict=False):
                values[slot] = value
        now = {} if t is None else dict.fromkeys(program.frame.t, t)  # slots that depend on t alone
        for place, step in enumerate(program.instructions):
            for j, result in enumerate(step.results):
                values[result] = self.result(step, j, values, now, (source, place))
        return values

    def result(
        self, step: Instruction, j: int, values: Any, now: dict[int, float], label: Hashable
    ) -> Monomial:
        """The monomial of result j of `step`. `label` names the step, if it is no primitive."""
        slots = step.operands_of(j)
        operands, numbers = [], []
        for slot in slots:
            operands.append(x := Monomial(slot) if isinstance(slot, float) else values[slot])
            numbers.append(now.get(slot) if x.term else x.factor)
        if None not in numbers and (step.primitive or step.replay):
            now[step.results[j]] = number = _computed(step, numbers)
            if step.primitive in STEPS or not any(x.term for x in operands):
                return Monomial(number)
        if step.primitive is None:
            return self.atom(label, operands)
        return self.applied(step.primitive, operands)

    def applied(self, name: str, operands: list[Monomial]) -> Monomial:
        """The monomial of the primitive operation `name` on the operands."""
        first, last = operands[0], operands[-1]
        size, sign = abs(first.factor), math.copysign(1, first.factor)
        match name:
            case "copy" | "single":
                return first
            case "neg":
                return first.times(-1)
            case "add":
                return self._sum(operands)
            case "sub":
                return self._sum([first, last.times(-1)])
            case "mul":
                return _product(operands)
            case "truediv" if last.factor:
                inverse = tuple((atom, -power) for atom, power in last.term)
                return _product([first, Monomial(1 / last.factor, inverse)])
            case "lt" | "le" | "eq" | "ne":
                difference = self._sum([first, last.times(-1)])
                return self.atom(name, [difference], abs(difference.factor) or 1.0)
            case "where" if not first.term:
                return operands[1] if first.factor else last
            case "where":
                unit = _leading(operands[1:])
                return self.atom((name, first.term), operands[1:], unit).times(unit)
            case "maximum" | "minimum" | "hypot":
                unit = abs(_leading(operands := sorted(operands, key=lambda x: x.term)))
                return self.atom(name, operands, unit).times(unit)
            case "fabs":
                return self.atom(name, operands, first.factor).times(size)
            case "sqrt":
                return self.atom(name, operands, size).times(size**0.5)
            case "pow" if not last.term:
                with np.errstate(all="ignore"):
                    scale = float(np.power(size, last.factor))
                return self.atom((name, last.factor), [first], size).times(scale)
            case _ if name in _ODD:
                return self.atom(name, operands, sign).times(sign)
        # A constant may hold an integer's bits, so constants are compared exactly.
        constants = np.array([x.factor for x in operands if not x.term]).tobytes()
        return self.atom((name, constants), operands)

    def _sum(self, operands: list[Monomial]) -> Monomial:
        factors: dict[Term, float] = {}
        for operand in operands:
            for part in self._sums.get(operand.term, [Monomial(1.0, operand.term)]):
                factors[part.term] = factors.get(part.term, 0.0) + operand.factor * part.factor
        parts = [Monomial(factor, term) for term, factor in sorted(factors.items()) if factor]
        if len(parts) < 2:
            return parts[0] if parts else Monomial(0.0)
        unit = _leading(parts)
        total = self.atom("add", parts, unit)
        if len(parts) <= _LONGEST_EXPANDED:
            self._sums.setdefault(total.term, [part.times(1 / unit) for part in parts])
        return total.times(unit)


class Scaling(NamedTuple):
    """A claim that these factors on input slots give these on output slots, and 1 on all others."""

    inputs: tuple[tuple[int, float], ...]
    outputs: tuple[tuple[int, float], ...]


def prove_scalings(program: Program, claims: Sequence[Scaling]) -> tuple[bool, ...]:
    """Which of the claims can be proved.

    The proofs use no free number unless it is 0 or not finite, so a sweep's points share them.
    """
    general = [1.0 if x and math.isfinite(x) else x for x in program.free_numbers]
    program = program.with_free_numbers(general)
    return _proved(program, tuple(claims), (program.instructions, program.constants.tobytes()))


@lru_cache(_MOST_PROVED)
def _proved(program: Program, claims: tuple[Scaling, ...], key: Hashable) -> tuple[bool, ...]:
    """`key` has what the equality of programs leaves out."""
    prover = _ScalingProver(program)
    return tuple(prover.follows(*map(dict, claim)) for claim in claims)


class _ScalingProver:
    """Each proof visits only the values that its scaling changes."""

    def __init__(self, program: Program) -> None:
        self._program, self._prover = program, (prover := ProportionProver())
        parts = zip(INPUT_PARTS, program.frame, strict=False)
        inputs = {name: [prover.atom(slot) for slot in slots] for name, slots in parts}
        unknown = [slot for slot in program.free_slots if program.constants[slot] == 1]
        self._values = dict(enumerate(prover.run(program, inputs, None, None, unknown)))
        self._readers: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for place, step in enumerate(program.instructions):
            for j in range(len(step.results)):
                for slot in (x for x in step.operands_of(j) if not isinstance(x, float)):
                    self._readers[slot].append((place, j))

    def follows(self, inputs: Mapping[int, float], outputs: Mapping[int, float]) -> bool:
        before, frame = self._values, self._program.frame
        changed = {slot: before[slot].times(factor) for slot, factor in inputs.items()}
        values, due = ChainMap(changed, before), {x for slot in inputs for x in self._readers[slot]}
        queue = sorted(due)
        while queue:
            place, j = heapq.heappop(queue)
            step = self._program.instructions[place]
            value = self._prover.result(step, j, values, {}, (None, place))
            if value != before[slot := step.results[j]]:
                changed[slot] = value
                for reader in set(self._readers[slot]) - due:
                    due.add(reader)
                    heapq.heappush(queue, reader)
        same = partial(self._prover.atom, "output")
        return all(
            same([values[slot]], outputs.get(slot, 1.0)) == same([before[slot]])
            for slot in (*outputs, *changed)
            if slot in frame.outputs
        )


def _leading(values: Sequence[Monomial]) -> float:
    """The first factor that can be divided out."""
    return next((x.factor for x in values if x.factor and math.isfinite(x.factor)), 1.0)


def _product(operands: Sequence[Monomial]) -> Monomial:
    factor, powers = 1.0, dict[int, int]()
    for operand in operands:
        factor *= operand.factor
        for atom, power in operand.term:
            powers[atom] = powers.get(atom, 0) + power
    term = tuple(sorted([pair for pair in powers.items() if pair[1]]))
    return Monomial(factor, term) if factor else Monomial(0.0)


def _computed(step: Instruction, numbers: list) -> float:
    """One result of `step`, for operands that are these numbers."""
    places, slots = np.arange(len(numbers)), np.array([*numbers, 0.0])[:, None]
    operands = (places[None],) if step.is_fold else tuple(places[:, None])
    evaluate([replace(step, results=range(len(numbers), len(slots)), operands=operands)], slots)
    return slots[-1].item()
