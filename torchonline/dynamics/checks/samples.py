"""Made-up examples to try a rule on."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...rules import WeightRule
from ...rules.base import AnyRule
from ..example import Example
from ..problem import Problem

_PRIMES = (13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67)


def batch_size(problem: Problem) -> int:
    """Unlike any other axis, so that a forgotten `keepdim` cannot broadcast by luck."""
    widths = (problem.student.units, problem.teacher.units, problem.size)
    return next(prime for prime in _PRIMES if all(width % prime for width in widths))


def sample_example(
    problem: Problem, rule: AnyRule, generator: torch.Generator, spread: float = 1.0
) -> Example:
    """Signals that differ in every row. The rule's random numbers are left out."""
    batch, units = batch_size(problem), problem.student.units

    def draw(law: Any, *shape: int) -> Tensor:
        values = law(batch, *shape, generator=generator, dtype=torch.float64, device="cpu")
        return values.to(problem.device)

    Q = spread * (0.5 + draw(torch.rand, units))
    example = Example(
        field=spread * draw(torch.randn, units),
        fixed_field=spread * draw(torch.randn, problem.teacher.units),
        scalars=Q[:, :0],
        t=spread * torch.exp(8 * draw(torch.rand, 1) - 3),
        Q=Q,
        R=(1.2 * draw(torch.rand, units) - 0.3) * Q.sqrt(),
    )
    if isinstance(rule, WeightRule):
        weight = draw(torch.randn, units, problem.size) / problem.size**0.5
        example = replace(example, weight=weight, x=draw(torch.randn, problem.size))
    if problem.student.readout is not None:  # last, so that the others are as stored runs know them
        example = replace(example, scalars=spread * draw(torch.randn, units))
    if problem.has_tutor and problem.teacher.readout is not None:
        example = replace(example, fixed_scalars=spread * draw(torch.randn, problem.teacher.units))
    teacher = problem.teacher
    if teacher.outputs != (teacher.units if teacher.readout is None else 1):
        # Its own code gives other outputs than its activation and readout would.
        example = replace(example, label=draw(torch.randn, teacher.outputs).sign())
    return example


def with_own_scalars(example: Example, problem: Problem) -> Example:
    """`example`, with θ as the student has it."""
    readout = problem.student.readout
    return (
        example if readout is None else replace(example, scalars=readout.expand_as(example.field))
    )


def at_start(example: Example, problem: Problem, weight: Tensor, t: float) -> Example:
    """`example`, moved to the time and the student that the run starts with."""
    weight = problem.inputs.seen(weight)
    Q = weight.norm(dim=-1).square().to(example.field).expand_as(example.field)
    R = example.R
    if problem.paired:
        R = (
            torch.einsum("in,in->i", weight, problem.seen_rows[problem.truth_rows])
            .to(Q)
            .expand_as(Q)
        )
    return replace(
        with_own_scalars(example, problem),
        field=example.field * Q.sqrt(),
        t=torch.full_like(Q[:, :1], t),
        Q=Q,
        R=R,
    )
