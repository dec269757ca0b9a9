"""All that a kernel is compiled for. Fits with equal plans share one kernel.

N, the number of replicas and the rule's numbers are not part of it, but are passed at run time.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ...compiler import CannotCompile, Program, primitives, trace
from ...compiler.program import consecutive
from ...dynamics.law import Law, Views
from ...dynamics.layout import Shape
from ...dynamics.process import Process
from ..reduced import basis_size

_LONGEST_UNROLLED = 1500  # instructions; so many take about half a second to compile
_LONGEST_UNROLLED_WIDE = 300  # with many lanes, longer code no longer fits the registers


class Layout(NamedTuple):
    """Where one replica keeps what. A `Snapshot` is the first three."""

    rows: range  # [C | P], row by row; the weights engine keeps its rows elsewhere
    scalars: range
    memory: range
    radii: range  # the lengths that spherical rows keep
    has_held: range
    slots: range  # the program's, unless they are in registers
    spare: range  # one more column of P, likewise
    turns: range  # room for the drifting rows' new directions, likewise


@dataclass(frozen=True)
class Plan:
    program: Program
    views: Views
    shape: Shape
    reads: frozenset[str]  # of t, counts and Q
    span: int  # the number of a fixed row's coordinates; 0 for the weights engine
    basis: int  # D; likewise

    @property
    def rows(self) -> int:
        return len(self.program.frame.field)

    @property
    def row_length(self) -> int:
        """D + M."""
        return self.basis and self.basis + self.rows

    def unrolls(self, lanes: int) -> bool:
        """Whether to write the step without loops, and with the program's slots in registers."""
        step = self.row_length * (3 * self.rows + self.views.width)
        step += 4 * len(self.shape.drifting) * len(self.layout.turns)
        longest = _LONGEST_UNROLLED if lanes <= 4 else _LONGEST_UNROLLED_WIDE
        return primitives.length(self.program) + step <= longest

    @cached_property
    def layout(self) -> Layout:
        frame = self.program.frame
        sizes = [self.rows * self.row_length, len(frame.scalars), len(frame.memory)]
        sizes += [self.rows * self.shape.is_spherical, 1, len(self.program.constants), self.rows]
        drifting = len(self.shape.drifting) * bool(self.basis)
        sizes.append(drifting * (self.row_length + drifting))
        return Layout(*consecutive(sizes))


def compilable_program(process: Law | Process) -> Program:
    program = trace(process)
    if reason := program.why_not_compiled:
        raise CannotCompile(reason)
    return program


def make_plan(process: Process, reduced: bool) -> Plan:
    sizes = (process.span.size, basis_size(process)) if reduced else (0, 0)
    reads = process.reads & {"t", "counts", "Q"}
    return Plan(compilable_program(process), process.views, process.shape, reads, *sizes)
