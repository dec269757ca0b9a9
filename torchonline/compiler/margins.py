"""Reads from a program where its answer can jump, kink or change quickly.

A *margin* is a value inside the program that crosses 0 at such a place. For `a < b` it is a − b,
and for `abs(a)` it is a. Sampling the answer can miss a narrow window, but the margins at the
window's edges are plain functions whose roots can be found.

A margin may itself jump at the roots of another. So margins are sorted into *stages*, and each is
continuous between the roots of the earlier stages.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from .._support.switches import STEPS, SWITCHES, Switch
from .program import INPUT_PARTS, Instruction, Program, evaluate, needed_instructions

# The kinds of margin. A switch is a jump or a kink. A bend is where a smooth function turns, as
# tanh(a) does at a = ±1. A factor is one factor of a product that leads to a switch or a bend: the
# product's roots may lie close together, and are easier to find in its factors.
SWITCH, FACTOR, BEND = "switch", "factor", "bend"

_LINEAR = ("add", "sub", "neg", "copy", "single", "where")
_EXTREMES = ("maximum", "minimum")
_BENDS: dict[str | None, tuple[float, ...]] = {"log1p": (-1.0,)}
_BENDS |= dict.fromkeys(("sqrt", "log", "log2", "log10", "hypot"), (0.0,))
_BENDS |= dict.fromkeys(("pow", None), (-1.0, 0.0, 1.0))
_POSITIVE = ("exp", "exp2", "erfc", "erfcx")
_USUAL_BENDS = (-1.0, 1.0)
# Operations that are known to have no jump or kink. If their formulas compare values, as softmax
# does to avoid overflow, those places are only bends.
_SMOOTH_NAMES = """
    acosh asinh digamma erfinv i0 lgamma logit polygamma sinc special_i0e special_i1 special_i1e
    special_ndtri xlogy deg2rad rad2deg igamma igammac logaddexp2 logit_backward mvlgamma
    special_xlog1py special_bessel_j0 special_bessel_j1 special_entr special_zeta ldexp
    special_hermite_polynomial_h special_hermite_polynomial_he _linalg_det _linalg_solve_ex
    convolution convolution_backward _trilinear linalg_cholesky_ex linalg_cross linalg_inv_ex
    linalg_matrix_exp linalg_solve_triangular logcumsumexp mse_loss nansum std_mean var_mean
    binary_cross_entropy_with_logits _softmax _log_softmax logsumexp logaddexp log_sigmoid_forward
"""
_SMOOTH = {f"aten.{name}" for name in _SMOOTH_NAMES.split()}


class TracedMargin(NamedTuple):
    """The margin (value of `slot` − `level`) / `period`.

    With a period, every whole number counts as a root.
    """

    kind: str
    slot: int
    level: float
    period: float  # 0 for none
    inputs: frozenset[str]  # the parts of the frame that it depends on
    gates: frozenset[str]  # those of them that reach it through a comparison or a rounding
    is_straight: bool  # whether it is linear between the roots of earlier stages


class _SlotFacts(NamedTuple):
    """How one slot depends on the inputs. `inputs` and `gates` are as in `TracedMargin`."""

    inputs: frozenset[str] = frozenset()
    gates: frozenset[str] = frozenset()
    degree: float = 0  # as a polynomial in the varying inputs; inf if it is none
    piece_degree: float = 0  # the same between the roots of switches
    stage: int = 0  # how many margins lie on the longest path to it
    unknown: str = ""  # an operation on the way to it that cannot be computed here
    is_positive: bool = False  # like exp(a): dividing by it needs no margin beyond those of a


class MarginStage:
    """The margins of one stage, with the instructions that compute them."""

    def __init__(
        self,
        margins: list[TracedMargin],
        instructions: Sequence[Instruction],
        program: Program,
        size: int,
    ) -> None:
        self.margins, self.size = margins, size
        self._slots = np.array([margin.slot for margin in margins])
        self._levels = np.array([[margin.level] for margin in margins])
        self._periods = np.array([[margin.period or 1.0] for margin in margins])
        needed = np.zeros(size, bool)
        needed[self._slots] = True
        self._instructions = needed_instructions(instructions, needed)
        parts = zip(INPUT_PARTS, program.frame, strict=False)
        self._given = {name: slice(s.start, s.stop) for name, s in parts if needed[s].any()}
        self._fixed = np.flatnonzero(needed)
        self.work = len(margins) + sum(len(step.results) for step in self._instructions)
        self._constants = program.constants[self._fixed, None]

    def __call__(self, example: Mapping[str, np.ndarray]) -> np.ndarray:
        """The margins, `[margins, points]`, from inputs that are each `[points or 1, width]`."""
        slots = np.empty((self.size, max(map(len, example.values()))))
        slots[self._fixed] = self._constants
        for name, place in self._given.items():
            slots[place] = example[name].T
        evaluate(self._instructions, slots)
        return (slots[self._slots] - self._levels) / self._periods


class MarginAnalysis:
    """How a program depends on the inputs named in `varying`, while the others stay fixed.

    Attributes:
        degree: the update's degree as a polynomial, or inf. Uniforms count as functions of normals.
        margins: all margins, in the order of `stages`.
        unread: the name of an operation whose jumps are not among the margins, if there is one.
    """

    def __init__(self, program: Program, varying: Sequence[str]) -> None:
        self._facts = [_SlotFacts()] * len(program.constants)
        for name, slots in zip(INPUT_PARTS, program.frame, strict=False):
            moves = int(name in varying)
            degree = math.inf if moves and name == "uniforms" else moves
            self._facts[slots.start : slots.stop] = [
                _SlotFacts(frozenset([name]), frozenset(), degree, moves)
            ] * len(slots)
        self._instructions = list(program.instructions)
        self._pairs: dict[tuple, int] = {}
        self._found: dict[tuple, TracedMargin] = {}
        self.unread: str | None = None
        feeding = _feeding_slots(program)
        for step in program.instructions:
            for j, result in enumerate(step.results):
                self._facts[result] = self._follow(step, step.operands_of(j), feeding[result])

        self.degree = max(self._facts[slot].degree for slot in program.frame.outputs)
        self.margins = sorted(self._found.values(), key=self._stage_of)
        instructions = [*self._instructions, *self._pair_instructions(len(program.constants))]
        self.stages = [
            MarginStage(list(margins), instructions, program, len(self._facts))
            for _, margins in itertools.groupby(self.margins, self._stage_of)
        ]

    @property
    def is_smooth(self) -> bool:
        return self.unread is None and all(margin.kind != SWITCH for margin in self.margins)

    def piece_degree(self, slot: int) -> float:
        """The degree of a slot as a polynomial between the roots of switches, or inf."""
        return self._facts[slot].piece_degree

    def _stage_of(self, margin: TracedMargin) -> int:
        return self._facts[margin.slot].stage

    def _of(self, operand: float) -> _SlotFacts:
        """The facts of an operand, which is a slot or a float that stands for itself."""
        return _SlotFacts() if isinstance(operand, float) else self._facts[operand]

    def _follow(self, step: Instruction, operands: list, feeds: bool) -> _SlotFacts:
        """The facts of one result of `step`. This also notes the margins that it has."""
        name, given = step.primitive, [self._of(operand) for operand in operands]
        inputs, gates, degree, piece_degree, stage, unknown, _ = _joined(given)
        is_step = name in STEPS
        if name is None and step.replay is None:
            unknown = step.source
        known = partial(_SlotFacts, inputs, inputs if is_step else gates, unknown=unknown)
        if name is None and piece_degree and step.source not in _SMOOTH:
            self.unread = self.unread or step.source
        if not degree:
            return known()
        if piece_degree:
            for kind, slot, level, period in self._margins(name, operands, feeds):
                kind = BEND if kind == SWITCH and step.source in _SMOOTH else kind
                if (facts := self._of(slot)).piece_degree:
                    if facts.unknown and kind != FACTOR:
                        self.unread = self.unread or facts.unknown
                    stage = max(stage, facts.stage + 1)
                    is_straight = facts.piece_degree == 1
                    margin = TracedMargin(kind, slot, level, period, *facts[:2], is_straight)
                    if kind == SWITCH or (slot, level, period) not in self._found:
                        self._found[slot, level, period] = margin

        if name == "mul":
            degrees = sum(x.degree for x in given), sum(x.piece_degree for x in given)
            return known(*degrees, stage)
        if name == "where":
            branches = _joined(given[1:])
            degree = math.inf if given[0].degree else branches.degree
            return known(degree, branches.piece_degree, stage)
        if name in _LINEAR or (name == "truediv" and not given[1].degree):
            return known(degree, piece_degree, stage)
        if is_step:
            return known(math.inf, 0, stage)
        keeps_degree = name in ("fabs", "copysign", *_EXTREMES) or not piece_degree
        if keeps_degree or (name in ("truediv", "fmod") and not given[1].piece_degree):
            return known(math.inf, piece_degree, stage)
        return known(math.inf, math.inf, stage, is_positive=name in _POSITIVE)

    def _margins(
        self, name: str | None, operands: list, feeds: bool
    ) -> Iterator[tuple[str, int, float, float]]:
        """The kind, slot, level and period of each margin that an operation may have."""
        if name in SWITCHES:
            # A fold may take the extreme of any number of operands.
            for given in itertools.combinations(operands, 2) if name in _EXTREMES else [operands]:
                for switch in SWITCHES[name](*given):
                    yield from self._margin_of(switch)
        elif name in ("sin", "cos", "tan"):
            yield BEND, operands[0], 0.0, math.pi / 2
        elif name == "truediv":
            if not self._of(operands[1]).is_positive:
                yield BEND, operands[1], 0.0, 0.0
        elif name == "mul":
            if feeds and sum(self._of(slot).piece_degree > 0 for slot in operands) > 1:
                yield from ((FACTOR, slot, 0.0, 0.0) for slot in operands)
        elif name not in _LINEAR:
            levels = _BENDS.get(name, _USUAL_BENDS)
            yield from ((BEND, slot, level, 0.0) for slot in operands for level in levels)

    def _margin_of(self, switch: Switch) -> Iterator[tuple[str, int, float, float]]:
        """The margin of a switch whose parts are slots or floats, if it can be crossed."""
        slot, level, period = switch
        if period is not None and not isinstance(period, float):
            slot, period = self._pair("truediv", slot, period), 1.0
        elif isinstance(slot, float):
            slot, level = level, slot
        elif not isinstance(level, float):
            if slot == level:
                return
            slot, level = self._pair("sub", min(slot, level), max(slot, level)), 0.0
        if math.isfinite(level):
            yield SWITCH, slot, level, period or 0.0

    def _pair(self, name: str, a: int, b: int) -> int:
        """A new slot for a difference or a quotient that the program itself does not compute."""
        if (name, a, b) not in self._pairs:
            facts = _joined([self._facts[a], self._facts[b]])
            if name == "truediv" and self._facts[b].piece_degree:
                facts = facts._replace(piece_degree=math.inf)
            self._pairs[name, a, b] = len(self._facts)
            self._facts.append(facts)
        return self._pairs[name, a, b]

    def _pair_instructions(self, first: int) -> Iterator[Instruction]:
        for name, run in itertools.groupby(self._pairs, lambda pair: pair[0]):
            left, right = np.array([pair[1:] for pair in run]).T
            yield Instruction(name, range(first, first := first + len(left)), (left, right), "")


def _joined(given: list[_SlotFacts]) -> _SlotFacts:
    inputs, gates, *numbers, _ = zip(*given, strict=True)
    return _SlotFacts(frozenset().union(*inputs), frozenset().union(*gates), *map(max, numbers))


def _feeding_slots(program: Program) -> np.ndarray:
    """Which slots lead to an operation that is not a sum or a product."""
    feeds = np.zeros(len(program.constants), bool)
    for step in reversed(program.instructions):
        is_plain = step.primitive in (*_LINEAR, "mul")
        if not is_plain or feeds[step.results.start : step.results.stop].any():
            for operand in step.reads:
                feeds[operand] = True
    return feeds
