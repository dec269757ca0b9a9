"""The overlap engine as native CPU code."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from ...compiler import lower
from ...dynamics.checks import CheckedRule
from ...dynamics.span import Overlaps
from ..base import Start
from ..reduced import Reduction, basis_size, why_not_reducible
from . import native
from .layouts import BLOCK, overlap_layout
from .team import CompiledEngine, why_not_compiled

WIDE, NARROW = 16, 4


class CompiledOverlap(CompiledEngine):
    name = "overlap"

    @classmethod
    def unsupported(cls, rule: CheckedRule) -> str | None:
        return why_not_reducible(rule) or why_not_compiled(rule)

    @classmethod
    def bytes_per_replica(cls, rule: CheckedRule) -> int:
        units = rule.problem.student.units
        return 8 * (len(lower(rule).slots) + 4 * units * (basis_size(rule.problem) + units))

    def __init__(self, rule: CheckedRule, start: Start) -> None:
        super().__init__(rule, start)
        program = lower(rule)
        at = overlap_layout(rule, program, start)
        self._reduction = Reduction(self.problem, start)
        self._draw = native.draw_block()
        scratch = BLOCK * (1 + at.pairs + at.z_end)
        self._form_team(program, at, self.problem.teacher_coordinates, scratch)
        self._write(at.rows, self._reduction.starting_rows)

    def _share_out(self) -> list[list[tuple[int, int, int]]]:
        replicas = self.start.replicas
        quads = -(-replicas // NARROW)
        threads = min(self.start.threads, quads)
        bounds = [min(replicas, quads * k // threads * NARROW) for k in range(threads + 1)]
        return [_squads(first, stop - first) for first, stop in pairwise(bounds)]

    def _load_loop(self, width: int) -> native.Native:
        return native.overlap_loop(
            width, self.problem.student.units == 1, self.problem.random_order
        )

    def advance(self, stops: Sequence[int]) -> Overlaps:
        return Overlaps.from_coordinates(self._rows_at(stops), self.problem.span.size)

    def train(self, stop: int) -> None:
        self._rows_at([stop])

    def _rows_at(self, stops: Sequence[int]) -> np.ndarray:
        rows = np.empty((len(stops), *self._reduction.starting_rows.shape))
        self._run(stops, rows, self._draw.address)
        return rows

    def students(self) -> Tensor:
        rows = self._read(self._layout.rows, self._layout.spare)
        return rows.reshape(self._reduction.starting_rows.shape)

    def weights(self, count: int) -> Tensor:
        return self._reduction.lift(self.students()[:count], self.example)

    def restore(self, example: int, students: Tensor, rule_state: Any) -> None:
        self.example = example
        self._write(self._layout.rows, students)
        self._write(self._layout.state, rule_state)


def _squads(first: int, count: int) -> list[tuple[int, int, int]]:
    """Wide groups, and narrower ones for the rest unless it nearly fills another."""
    squads = []
    for width, worth_a_group in ((WIDE, WIDE - NARROW + 1), (NARROW, 2), (1, 1)):
        taken = count if count % width >= worth_a_group else count - count % width
        if taken:
            squads.append((first, taken, width))
        first, count = first + taken, count - taken
    return squads
