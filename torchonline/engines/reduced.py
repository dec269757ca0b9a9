"""The overlap engine's picture of a student: a few coordinates in place of N weights.

Row i of a student is `[C_i | P_i]`. C holds its coordinates in a fixed orthonormal basis of D
vectors: the teachers' span, then the student's own rows at the start of the fit. P is a lower
triangular factor of the Gram matrix of all the rest, whose direction is uniformly random.
"""

import torch
from torch import Tensor

from .._support.seeds import keyed_generator
from ..dynamics.checks import CheckedRule
from ..dynamics.problem import Problem
from ..dynamics.span import Span
from ..rules import WeightRule
from .base import Start


def basis_size(problem: Problem) -> int:
    """D."""
    return len(problem.teacher_rows) + problem.student.units


def why_not_reducible(rule: CheckedRule) -> str | None:
    problem = rule.problem
    if isinstance(rule.rule, WeightRule):
        return "a WeightRule needs the weights themselves"
    if problem.inputs.kind != "gaussian":
        return f"overlaps are exact for Gaussian inputs only, not for {problem.inputs.kind} inputs"
    if problem.custom_teacher is not None:
        return problem.why_not_gaussian
    needed = basis_size(problem) + problem.student.units
    if problem.size <= needed:
        return f"these teachers and units need in_features above {needed}, got {problem.size}"
    return None


class Reduction:
    """Takes the students of `start` to rows `[C | P]`, and such rows back to weights."""

    def __init__(self, problem: Problem, start: Start) -> None:
        self._problem, self._seed = problem, start.seed
        turned, size = problem.span.to_basis(start.weight), problem.span.size
        # Without the starting rows in the basis, w(t) would forget its overlap with w(0).
        self._own = Span(turned[..., size:])
        coordinates = self._own.coordinates
        rows = torch.cat([turned[..., :size], coordinates, torch.zeros_like(coordinates)], -1)
        self.starting_rows = rows.expand(start.replicas, -1, -1)
        self.degrees_of_freedom = problem.size - rows.shape[-1]

    def lift(self, rows: Tensor, example: int) -> Tensor:
        """Weights for the first replicas, with the right law jointly with any fixed vector."""
        problem = self._problem
        size, basis, units = problem.span.size, basis_size(problem), problem.student.units
        normals = rows.new_empty(len(rows), units, problem.size - basis)
        for replica, block in enumerate(normals):
            block.normal_(
                generator=keyed_generator(rows.device, self._seed, "lift", replica, example)
            )
        frame, triangle = torch.linalg.qr(normals.mT)
        factor = rows[..., basis:] * triangle.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-2)
        rest = torch.cat([rows[..., size:basis], factor @ frame.mT], -1)
        rest = self._own.first(len(rows)).from_basis(rest)
        return problem.span.from_basis(torch.cat([rows[..., :size], rest], -1))
