"""All that a kernel is compiled for. Fits with equal plans share one kernel.

N, the number of replicas and the rule's numbers are not part of it, but are passed at run time.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ...compiler import CannotCompile, Program, primitives, trace
from ...compiler.cpu import vector_lanes
from ...compiler.program import consecutive
from ...dynamics.layout import RowLayout
from ...dynamics.lesson import Lesson, Views
from ...dynamics.model import Model
from ..reduced import basis_size, factor_freedoms
from ..rescaling import Rescaling, rescaling_for

_LONGEST_UNROLLED = 1500  # instructions; so many take about half a second to compile
_LONGEST_UNROLLED_WIDE = 300  # with many lanes, longer code no longer fits the registers
_MOST_APPENDING = 9  # rows; for more, folding takes longer than rotating at every example
_MOST_APPENDED = 6
_MANY_MEMBERS, _MEMBERS_IN_BLOCK = 40, 10


class StateLayout(NamedTuple):
    """Where one replica keeps what. A `EngineState` is the first four."""

    rows: range  # [C | P], row by row; the weights engine keeps its rows elsewhere
    scalars: range
    memory: range
    exponents: range
    radii: range  # the lengths that spherical rows keep
    slots: range  # the program's, unless they are in registers
    spare: range  # one more column of P, likewise
    turns: range  # room for the drifting rows' new directions, likewise
    block_start: range  # the first four as they were there, if it learns in blocks
    work: range  # the rows in the form that they have during a block


@dataclass(frozen=True)
class KernelSpec:
    program: Program
    views: Views
    row_layout: RowLayout
    rescaling: Rescaling
    reads: frozenset[str]  # of t, counts and Q
    inputs: str  # their kind
    span: int  # the number of a fixed row's coordinates; 0 for the weights engine
    basis: int  # D; likewise
    factors: int  # how many P a row has; likewise
    appended: int = 0  # how many columns P gains before they are folded back; see `appending.py`
    members: int = 0  # how many of a large ensemble a block shows; see `members.py`

    @property
    def rows(self) -> int:
        return len(self.program.frame.field)

    @property
    def row_length(self) -> int:
        """D, and M for each P."""
        return self.basis + self.factors * self.rows

    @property
    def input_length(self) -> int:
        """How many of an input's coordinates are drawn."""
        return self.row_length + self.appended

    def block_start(self, example: Any) -> Any:
        """The last example, up to this one, with which a block begins."""
        if self.members:
            return example - example % self.views.count % self.members
        return example - example % self.appended if self.appended else example

    @cached_property
    def within_block(self) -> "KernelSpec":
        """As one example sees it. Of a large ensemble, only the truth and a few members exist."""
        if not (count := self.members):
            return self
        plan = replace(
            self, views=Views(1, count, 1, False), span=count + 1, basis=count + 2, members=0
        )
        vars(plan)["layout"] = self.layout
        return plan

    def unrolls(self, lanes: int) -> bool:
        """Whether to write the step without loops, and with the program's slots in registers."""
        step: float = self.row_length * (
            3 * self.rows + self.views.width + (self.inputs != "gaussian")
        )
        step += 20 * self.rows**2 * max(0, self.factors - 1)
        step += 4 * len(self.row_layout.drifting) * len(self.layout.turns)
        if self.appended:
            step = self.input_length * (2 * self.rows + self.views.width / 4)
        longest = _LONGEST_UNROLLED if lanes <= 4 or self.appended else _LONGEST_UNROLLED_WIDE
        return primitives.length(self.program) + step <= longest * (
            2 if self.appended and lanes == 1 else 1
        )

    def units_at_once(self, lanes: int) -> int:
        """How many rows of so many replicas share each value, where the rows lie by columns."""
        return min(self.rows, 8, max(1, 4 * vector_lanes() // lanes)) if self.appended else 1

    @cached_property
    def layout(self) -> StateLayout:
        frame = self.program.frame
        sizes = [self.rows * self.row_length, len(frame.scalars), len(frame.memory), self.rows]
        sizes += [self.rows * self.row_layout.is_spherical, len(self.program.constants), self.rows]
        drifting = len(self.row_layout.drifting) * bool(self.basis)
        sizes.append(drifting * (self.row_length + drifting))
        sizes.append(sum(sizes[:4]) * bool(self.appended or self.members))
        work = self.rows * (self.input_length + self.rows) * bool(self.appended)
        sizes.append(sum(self.member_work) if self.members else work)
        return StateLayout(*consecutive(sizes))

    @property
    def member_work(self) -> list[int]:
        """The lengths of the parts of a `MemberStep`'s work space."""
        frame, small = self.program.frame, self.members + 3
        others = len(frame.scalars) + len(frame.memory) + self.rows
        return [small, self.row_length + 1, 2 * self.members, small + others]


def compilable_program(model: Lesson | Model) -> Program:
    program = trace(model)
    if reason := program.why_not_compiled:
        raise CannotCompile(reason)
    return program


def make_plan(model: Model, reduced: bool) -> KernelSpec:
    sizes, kind = (0, 0, 0), model.inputs.kind
    if reduced:
        basis = basis_size(model)
        span = basis if kind == "covariance" else model.span.size
        sizes = span, basis, len(factor_freedoms(model))
    reads = model.reads & {"t", "counts", "Q"}
    program, rescaling = compilable_program(model), rescaling_for(model)
    return KernelSpec(program, model.views, model.row_layout, rescaling, reads, kind, *sizes)


def in_blocks(plan: KernelSpec, size: int) -> KernelSpec:
    """The faster form of an overlap engine's plan for a CPU, where there is one."""
    views, is_white = plan.views, plan.inputs == "gaussian"
    if (
        is_white
        and plan.rows == views.width == 1
        and views.count >= _MANY_MEMBERS
        and not views.is_random
        and size > plan.row_length + 1
    ):
        return replace(plan, members=_MEMBERS_IN_BLOCK)
    if (
        1 < plan.rows <= _MOST_APPENDING
        and plan.inputs != "covariance"
        and not plan.row_layout.drifting
    ):
        appending = replace(plan, appended=min(plan.rows, _MOST_APPENDED))
        return appending if size > appending.input_length else plan
    return plan
