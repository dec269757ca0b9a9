"""The overlap engine in torch operations. Replicas are the last axis, where they vectorise."""

import numpy as np
import torch
from torch import Tensor

from ..._support.seeds import next_seed
from ..._support.torch_internals import standard_gamma
from ...dynamics.checks import CheckedRule
from ...dynamics.span import Overlaps
from ..base import Start
from ..reduced import Reduction, basis_size, why_not_reducible
from .graphs import Feed
from .stepper import TorchEngine


class TorchOverlap(TorchEngine):
    name = "overlap"

    @classmethod
    def unsupported(cls, rule: CheckedRule) -> str | None:
        return why_not_reducible(rule)

    @classmethod
    def bytes_per_replica(cls, rule: CheckedRule) -> int:
        units = rule.problem.student.units
        return 8 * (6 * units * (basis_size(rule.problem) + units) + 2 * rule.normals)

    def __init__(self, rule: CheckedRule, start: Start) -> None:
        problem = rule.problem
        self._basis = basis_size(problem)
        gathered = problem.teacher.units * problem.span.size * problem.random_order
        super().__init__(rule, start, self._basis + problem.student.units + 1 + gathered)
        self._reduction = Reduction(problem, start)
        rows = self._reduction.starting_rows.permute(1, 2, 0)
        self._rows = rows.clone(memory_format=torch.contiguous_format)  # [unit, C | P, replica]
        teachers = problem.span.coordinates
        self._factor = self._rows[:, self._basis :]
        self._singles: Tensor | None = None
        self._truth = teachers[problem.truth_rows]
        self._shown = teachers[problem.shown_rows].unflatten(0, (problem.shown_count, -1))

    def _draw_inputs(self, length: int, generator: torch.Generator, shown: Tensor) -> Feed:
        if self._singles is None:  # fresh memory for each block would cost a page fault a page
            shape = (length, *self._rows.shape[1:])
            self._singles = self._rows.new_empty(shape, dtype=torch.float32)
            self._z = self._rows.new_empty(shape)
        z = self._z.copy_(self._singles.normal_(generator=generator))
        chi_square = _chi_square_on_cpu if z.device.type == "cpu" else _chi_square
        squares = chi_square(z[:, 0], self._reduction.degrees_of_freedom, generator)
        c = squares.sqrt_() / self.problem.size  # for the whole block, since a step is short
        inside, teachers = z[:, : self.problem.span.size], self._shown[shown]
        if teachers.shape[1] == 1:  # the replicas share each example's teacher
            fields = (teachers[:, 0] @ inside).mT
        else:
            fields = (teachers * inside.mT[:, :, None]).sum(-1)
        return {"z": z, "c": c, "teacher_field": fields}

    def _step(self, feed: Feed) -> None:
        problem, rows, z = self.problem, self._rows, feed["z"]
        reads = self.rule.reads
        update = self._ask_rule(
            feed,
            field=(rows * z).sum(1).T,
            teacher_field=feed["teacher_field"],
            Q=rows.square().sum(1).T if "Q" in reads else None,
            R=(rows[:, : problem.span.size] * self._truth[..., None]).sum(1).T
            if "R" in reads
            else None,
        )
        if self.rule.shrinks:
            self._students().mul_(self._kept_fraction(update))
        f = update.change.T
        if problem.student.units == 1:
            rows.addcmul_(f, z, value=1 / problem.size)
            self._factor.hypot_(f * feed["c"])
        else:
            g = f / problem.size
            rows[:, : self._basis].addcmul_(g[:, None], z[: self._basis])
            _update_factor(self._factor, g, z[self._basis :], feed["c"] * problem.size)
        if problem.spherical:
            self._students().mul_(self._radii / rows.square().sum(1).sqrt().T[..., None])

    def _students(self) -> Tensor:
        return self._rows.permute(2, 0, 1)

    def _overlaps(self) -> Overlaps:
        return Overlaps.from_coordinates(self.students().cpu().numpy(), self.problem.span.size)

    def weights(self, count: int) -> Tensor:
        return self._reduction.lift(self.students()[:count], self.example)


def _chi_square_on_cpu(like: Tensor, freedom: int, generator: torch.Generator) -> Tensor:
    """NumPy is three times as fast there."""
    numbers = np.random.Generator(np.random.SFC64(next_seed(generator)))
    return torch.from_numpy(numbers.chisquare(freedom, tuple(like.shape)))


def _chi_square(like: Tensor, freedom: int, generator: torch.Generator) -> Tensor:
    return 2 * standard_gamma(torch.full_like(like, freedom / 2), generator)


def _update_factor(P: Tensor, g: Tensor, z: Tensor, c: Tensor) -> None:
    """Make P a triangular factor of [P + g zᵀ, g c], by two sweeps of Givens rotations."""
    spare = torch.zeros_like(g)

    def rotate(j: int, cosine: Tensor, sine: Tensor) -> None:
        column, rest = P[j:, j], spare[j:]
        moved = sine * column
        column.mul_(cosine).addcmul_(sine, rest)
        rest.mul_(cosine).sub_(moved)

    # Turn the frame until the input's part outside the basis lies along the spare column alone.
    lengths = torch.cat([c[None], z.flip(0)]).square().cumsum(0).sqrt().flip(0)
    cosines, sines = lengths[1:] / lengths[:-1], -z / lengths[:-1]
    for j in reversed(range(len(P))):
        rotate(j, cosines[j], sines[j])
    spare.addcmul_(g, lengths[0])
    # Fold the spare column back into P. P starts at 0, hence the guard.
    for j in range(len(P)):
        length = torch.hypot(P[j, j], spare[j])
        is_zero = length == 0
        length += is_zero
        rotate(j, P[j, j] / length + is_zero, spare[j] / length)
