"""All that a kernel is compiled for, and where it keeps each replica's numbers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ...compiler import CannotCompile, Program, primitives, trace
from ...compiler.code import LONGEST_UNROLLED
from ...compiler.cpu import vector_lanes
from ...compiler.program import consecutive
from ...dynamics.layout import RowLayout
from ...dynamics.lesson import Lesson, Views
from ...dynamics.model import Model
from ..reduced import basis_size, factor_freedoms
from ..rescaling import Rescaling, rescaling_for

_LONGEST_UNROLLED_WIDE = 300  # with many lanes, longer code no longer fits the registers
_MOST_APPENDING = 9  # rows; for more, folding takes longer than rotating at every example
_MOST_APPENDED = 6
_FEWEST_DELAYING = 8  # rows
_MOST_APPENDED_WITH_DELAY = 64
DELAY = 4  # examples whose updates `delaying.py` adds at once; it divides `REJOIN_PERIOD`
_MOST_UNITS_AT_ONCE = 16
CACHE_LINE = 8  # numbers
_MANY_MEMBERS, _MEMBERS_IN_BLOCK = 40, 10


class StateLayout(NamedTuple):
    """Each part's place among one replica's numbers. The first four are an `EngineState`."""

    rows: range  # [C | P], row by row; the weights engine keeps its rows elsewhere
    scalars: range
    memory: range
    exponents: range
    radii: range  # the lengths that spherical rows keep
    slots: range  # the program's, unless they are in registers
    spare: range  # one more column of P, unless it is in registers
    drift: range  # the drifting rows' new directions, unless they are in registers
    block_start: range  # the first four parts at the start of the block, if there are blocks
    work: range  # the rows in the form that they have during a block


class SetSpec(NamedTuple):
    """What a kernel must know of a finite set. Its size is passed at run time."""

    order: str
    is_float32: bool  # whether the rows of data are
    has_labels: bool
    # The columns of `Example.normals` and `Example.uniforms` that a training set keeps fixed.
    normals: range
    uniforms: range

    @staticmethod
    def of(model: Model) -> "SetSpec | None":
        if not (inputs := model.inputs).set_size:
            return None
        is_float32 = inputs.data is not None and inputs.data.dtype == torch.float32
        noise = map(model.noise.of_labels, ("normal", "uniform"))
        return SetSpec(inputs.order, is_float32, inputs.labels is not None, *noise)


@dataclass(frozen=True)
class KernelSpec:
    """All that a kernel's code depends on. Fits with equal specs share one kernel.

    N, the number of replicas and the rule's numbers are passed at run time. `reduced.py` defines D,
    M and P. The weights engine has 0 for `span`, `basis` and `factors`.
    """

    program: Program
    views: Views
    row_layout: RowLayout
    rescaling: Rescaling
    reads: frozenset[str]  # which of t, counts and Q the model reads
    inputs: str  # the kind of input
    span: int  # the number of a fixed row's coordinates
    basis: int  # D
    factors: int  # how many P a row has
    finite_set: SetSpec | None = None
    appended: int = 0  # how many columns P gains before they are folded back; see `appending.py`
    delays: bool = False  # whether several examples' updates are added at once; see `delaying.py`
    members: int = 0  # how many of a large ensemble a block shows; see `members.py`
    ties: tuple[tuple[int, int], ...] = ()  # the rows that the kernel rejoins; see `ties.py`

    @property
    def has_covariance(self) -> bool:
        return self.inputs == "covariance"

    @property
    def has_clusters(self) -> bool:
        return self.inputs == "clusters"

    @property
    def rows(self) -> int:
        return len(self.program.frame.field)

    @property
    def row_length(self) -> int:
        """How many numbers a row has: D, and M for each P."""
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
        """The spec of one example's step. In a block of members, only those and the truth exist."""
        if not (count := self.members):
            return self
        spec = replace(
            self, views=Views(1, count, 1, False), span=count + 1, basis=count + 2, members=0
        )
        vars(spec)["layout"] = self.layout
        return spec

    def unrolls(self, lanes: int) -> bool:
        """Whether to write the step without loops, and with the program's slots in registers."""
        step: float = self.row_length * (
            3 * self.rows + self.views.width + (self.inputs != "gaussian")
        )
        step += 20 * self.rows**2 * max(0, self.factors - 1)
        step += 4 * len(self.row_layout.drifting) * len(self.layout.drift)
        if self.appended:
            step = self.input_length * (2 * self.rows + self.views.width / 4)
        step += self._dense_work
        longest = LONGEST_UNROLLED if lanes <= 4 or self.appended else _LONGEST_UNROLLED_WIDE
        return primitives.length(self.program) + step <= longest * (
            2 if self.appended and lanes == 1 else 1
        )

    @property
    def _dense_work(self) -> int:
        """Roughly how many instructions the dense shares and `Q_matrix` take in an overlap step."""
        blocks, frame = self.row_layout.blocks, self.program.frame
        products = sum(len(x.rows) * sum(map(len, x.dense_sources)) for x in blocks)
        rotations = sum(len(x.rows) * (len(x.rows) - 1) // 2 for x in blocks if x.mixes)
        rotations *= 0 if self.appended else self.factors
        return (products + len(frame.Q_matrix) // 2) * self.input_length + rotations * (
            20 + 4 * self.rows
        )

    def units_at_once(self, lanes: int) -> int:
        """How many rows share each instruction, with this many replicas in its lanes."""
        most = min(power_of_two(self.rows), _MOST_UNITS_AT_ONCE)
        return min(most, max(1, 4 * vector_lanes() // lanes)) if self.appended else 1

    @cached_property
    def layout(self) -> StateLayout:
        frame = self.program.frame
        sizes = [self.rows * self.row_length, len(frame.scalars), len(frame.memory), self.rows]
        sizes += [self.rows * self.row_layout.is_spherical, len(self.program.constants), self.rows]
        drifting = len(self.row_layout.drifting) * bool(self.basis)
        sizes.append(drifting * (self.row_length + drifting))
        sizes.append(sum(sizes[:4]) * bool(self.appended or self.members))
        if self.appended:  # the work space begins and ends on a cache line
            work = self.padded_rows * self.work_columns
            work += DELAY * (self.input_length + 1) * self.delays
            sizes.append(
                rounded_up(sum(sizes), CACHE_LINE) - sum(sizes) + rounded_up(work, CACHE_LINE)
            )
        else:
            sizes.append(sum(self.member_work) if self.members else 0)
        return StateLayout(*consecutive(sizes))

    @property
    def padded_rows(self) -> int:
        """How many rows an `AppendingStep` has room for, in groups of any width."""
        return rounded_up(self.rows, self.units_at_once(1))

    @property
    def work_columns(self) -> int:
        """An `AppendingStep`'s columns: a row's own, a new triangle's and those for the delay."""
        return self.input_length + self.rows + (2 * DELAY + 2) * self.delays

    @property
    def member_work(self) -> list[int]:
        """The lengths of the parts of a `MemberStep`'s work space."""
        frame, small = self.program.frame, self.members + 3
        others = len(frame.scalars) + len(frame.memory) + self.rows
        return [small, 2 * self.members + 1, 2 * self.members, small + others]


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def compilable_program(model: Lesson | Model) -> Program:
    """The model's program. Raises `CannotCompile` unless all of it has machine code."""
    program = trace(model)
    if reason := program.why_not_compiled:
        raise CannotCompile(reason)
    return program


def make_spec(model: Model, reduced: bool) -> KernelSpec:
    """The spec for the overlap engine if `reduced`, and otherwise for the weights engine."""
    sizes, kind = (0, 0, 0), model.inputs.kind
    if reduced:
        basis = basis_size(model)
        span = basis if kind == "covariance" else model.span_size
        sizes = span, basis, len(factor_freedoms(model))
    reads = model.reads & {"t", "counts", "Q"}
    program, rescaling = compilable_program(model), rescaling_for(model)
    return KernelSpec(
        program, model.views, model.row_layout, rescaling, reads, kind, *sizes, SetSpec.of(model)
    )


def in_blocks(spec: KernelSpec, size: int) -> KernelSpec:
    """An overlap engine's spec with blocks of examples, where those are faster on a CPU."""
    views, is_white = spec.views, spec.inputs == "gaussian"
    if (
        is_white
        and spec.rows == views.width == 1
        and views.count >= _MANY_MEMBERS
        and not views.is_random
        and size > spec.row_length + 1
    ):
        return replace(spec, members=_MEMBERS_IN_BLOCK)
    if spec.has_covariance or spec.row_layout.drifting:
        return spec
    room, frame = size - spec.row_length - 1, spec.program.frame
    needs_rows = frame.shares or frame.Q_matrix or spec.rescaling.period % DELAY
    if is_white and not needs_rows and spec.rows >= _FEWEST_DELAYING and room >= 2 * DELAY:
        count = min(max(2 * DELAY, spec.rows), _MOST_APPENDED_WITH_DELAY, room)
        return replace(spec, appended=count - count % DELAY, delays=True)
    count = min(spec.rows, _MOST_APPENDED)
    return (
        replace(spec, appended=count)
        if 1 < spec.rows <= _MOST_APPENDING and room >= count
        else spec
    )
