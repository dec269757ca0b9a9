"""Made-up examples to try a rule on. Checkpoints hold the answers, so they must not change."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...rules import WeightRule
from ...rules.base import AnyRule
from ..example import Example
from ..network import Network
from ..task import Task

_PRIMES = (13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67)


def batch_size(student: Network, task: Task) -> int:
    """A length that no other axis has, so that a forgotten `keepdim` cannot broadcast by luck."""
    widths = (student.units, task.teacher.units, task.size)
    return next(prime for prime in _PRIMES if all(width % prime for width in widths))


def sample_example(
    student: Network, task: Task, rule: AnyRule, generator: torch.Generator, spread: float = 1.0
) -> Example:
    """A batch whose rows all differ. The rule's random numbers are left out."""
    batch, units = batch_size(student, task), student.units

    def draw(distribution: Any, *shape: int) -> Tensor:
        values = distribution(batch, *shape, generator=generator, dtype=torch.float64, device="cpu")
        return values.to(task.device)

    Q = spread * (0.5 + draw(torch.rand, units))
    example = Example(
        field=spread * draw(torch.randn, units),
        fixed_field=spread * draw(torch.randn, task.teacher.units),
        scalars=Q[:, :0],
        t=spread * torch.exp(8 * draw(torch.rand, 1) - 3),
        Q=Q,
        R=(1.2 * draw(torch.rand, units) - 0.3) * Q.sqrt(),
    )
    if isinstance(rule, WeightRule):
        weight = draw(torch.randn, units, task.size) / task.size**0.5
        example = replace(example, weight=weight, x=draw(torch.randn, task.size))
    if student.readout is not None:  # drawn last, so that it leaves the other numbers alone
        example = replace(example, scalars=spread * draw(torch.randn, units))
    if task.has_tutor and task.teacher.readout is not None:
        example = replace(example, fixed_scalars=spread * draw(torch.randn, task.teacher.units))
    teacher = task.teacher
    if teacher.outputs != (teacher.units if teacher.readout is None else 1):
        # The teacher's own code gives other outputs than its activation and readout would.
        example = replace(example, label=draw(torch.randn, teacher.outputs).sign())
    return example


def with_own_scalars(example: Example, student: Network) -> Example:
    """The example with the student's own readout as θ."""
    readout = student.readout
    return (
        example if readout is None else replace(example, scalars=readout.expand_as(example.field))
    )


def at_start(example: Example, student: Network, task: Task, weight: Tensor, t: float) -> Example:
    """The example, moved to the time and the student that the run starts with."""
    weight = task.inputs.seen(weight)
    Q = weight.norm(dim=-1).square().to(example.field).expand_as(example.field)
    R = example.R
    if task.pairs_with(student):
        R = torch.einsum("in,in->i", weight, task.seen_rows[task.truth_rows]).to(Q).expand_as(Q)
    return replace(
        with_own_scalars(example, student),
        field=example.field * Q.sqrt(),
        t=torch.full_like(Q[:, :1], t),
        Q=Q,
        R=R,
    )
