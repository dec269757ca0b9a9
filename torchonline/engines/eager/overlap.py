"""The overlap engine in torch operations. Replicas are the last axis, where they vectorise."""

import torch
from torch import Tensor

from ...probe import CheckedRule
from ...span import Overlaps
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
        super().__init__(rule, start, self._basis + problem.student.units + 1)
        self._reduction = Reduction(problem, start)
        rows = self._reduction.starting_rows.permute(1, 2, 0)
        self._rows = rows.clone(memory_format=torch.contiguous_format)  # [unit, C | P, replica]
        teachers = problem.span.coordinates
        self._truth = teachers[problem.truth_rows]
        self._shown = teachers[problem.shown_rows].unflatten(0, (problem.shown_count, -1))

    def _draw_inputs(self, length: int, generator: torch.Generator) -> Feed:
        rows = self._rows
        shape = (length, *rows.shape[1:])
        z = torch.randn(shape, generator=generator, dtype=torch.float32, device=rows.device)
        half = rows.new_full((length, rows.shape[-1]), self._reduction.degrees_of_freedom / 2)
        # The public Gamma distribution cannot be given a generator.
        chi_square = 2 * torch._standard_gamma(half, generator=generator)
        return {"z": z.double(), "c": chi_square.sqrt()}

    def _step(self, feed: Feed) -> None:
        problem, rows, z = self.problem, self._rows, feed["z"]
        shown = self._shown[feed["member"]] if problem.members else self._shown
        inside = z[: problem.span.size]
        teacher_field = (
            (shown[0] @ inside).T if len(shown) == 1 else (shown * inside.T[:, None]).sum(-1)
        )
        reads = self.rule.reads
        update = self._ask_rule(
            feed,
            field=(rows * z).sum(1).T,
            teacher_field=teacher_field,
            Q=rows.square().sum(1).T if "Q" in reads else None,
            R=(rows[:, : len(inside)] * self._truth[..., None]).sum(1).T if "R" in reads else None,
        )
        if self.rule.shrinks:
            self._students().mul_(self._kept_fraction(update))
        g = (update.change / problem.size).T
        if len(rows) == 1:
            rows[0].addcmul_(g, z)
            rows[0, -1].hypot_(g[0] * feed["c"])
        else:
            rows[:, : self._basis].addcmul_(g[:, None], z[: self._basis])
            _update_factor(rows[:, self._basis :], g, z[self._basis :], feed["c"])
        if problem.spherical:
            self._students().mul_(self._radii / rows.square().sum(1).sqrt().T[..., None])

    def _students(self) -> Tensor:
        return self._rows.permute(2, 0, 1)

    def _overlaps(self) -> Overlaps:
        return Overlaps.from_coordinates(self.students().cpu().numpy(), self.problem.span.size)

    def weights(self, count: int) -> Tensor:
        return self._reduction.lift(self.students()[:count], self.example)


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
