"""Made-up examples to try a rule on. Checkpoints hold the answers, so they must not change."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ..._support.batches import unlike_length
from ...models.heads import ModuleHead
from ...rules import GradientRule, WeightRule
from ...rules.base import AnyRule
from ...rules.wrappers import innermost
from ..example import Example
from ..network import Network
from ..task import Task


def sample_example(
    student: Network,
    task: Task,
    rule: AnyRule,
    state: Tensor,
    length: int | None,
    spread: float = 1.0,
) -> Example:
    """A batch whose rows all differ. The rule's random numbers are left out.

    `state` has the rule's slow variables at the start, and `length` is that of an episode.
    """
    units, teacher = student.units, task.teacher
    heads = [x.head for x in (student, teacher) if isinstance(x.head, ModuleHead)]
    widths = [x for head in heads for x in (head.outputs, *head.widths)] + [student.readout_size]
    batch = unlike_length(13, [units, teacher.units, task.size, len(state), length or 0, *widths])
    leading = (batch,) if length is None else (batch, length)

    basics, generator_state = _basic_parts(leading, units, teacher.units, spread)
    parts = {name: part.to(task.device, copy=True) for name, part in basics.items()}
    generator = torch.Generator().set_state(generator_state)

    def draw(distribution: Any, *shape: int) -> Tensor:
        return _drawn(generator, leading, distribution, *shape).to(task.device)

    def readout(network: Network) -> Tensor:
        normals = draw(torch.randn, network.readout_size)
        if not network.has_head:
            return spread * normals
        return spread * 0.3 * normals  # so that a deep head does not saturate

    # What not every rule has is drawn last, so that it leaves the other numbers alone.
    if isinstance(rule, WeightRule):
        parts["weight"] = draw(torch.randn, units, task.size) / task.size**0.5
        parts["x"] = draw(torch.randn, task.size)
    if student.readout is not None:
        parts["scalars"] = readout(student)
    if task.has_tutor and teacher.readout is not None:
        parts["fixed_scalars"] = readout(teacher)
    if teacher.outputs != teacher.head.outputs:
        # The teacher's own code gives other outputs than its head would.
        parts["label"] = draw(torch.randn, teacher.outputs).sign()
    if len(state):  # with the signs of its start, since a rule may take a root of it
        varied = torch.where(state == 0, 0.5, state) * (0.5 + draw(torch.rand, len(state)))
        parts["scalars"] = torch.cat([parts["scalars"], varied], -1)
    # A loss may need real labels, such as 0 and 1. Checkpoints hold the answers to normal ones
    # for the other runs on clusters.
    has_loss = isinstance(inner := innermost(rule), GradientRule) and inner.loss is not None
    takes_labels = has_loss or student.activation is None or not task.is_labelled_by_clusters
    if takes_labels and task.has_given_labels and (labels := task.inputs.labels) is not None:
        parts["fixed_field"] = labels[(len(labels) * draw(torch.rand)).long()].double()
    return Example(**parts)


def _drawn(generator: torch.Generator, leading: tuple, distribution: Any, *shape: int) -> Tensor:
    return distribution(*leading, *shape, generator=generator, dtype=torch.float64, device="cpu")


@lru_cache(64)
def _basic_parts(
    leading: tuple[int, ...], units: int, teacher_units: int, spread: float
) -> tuple[dict[str, Tensor], Tensor]:
    """The parts that every example has, to be copied; and the generator's state after them."""
    generator = torch.Generator().manual_seed(int(spread != 1))
    draw = partial(_drawn, generator, leading)
    Q = spread * (0.5 + draw(torch.rand, units))
    parts = {
        "field": spread * draw(torch.randn, units),
        "fixed_field": spread * draw(torch.randn, teacher_units),
        "scalars": Q[..., :0],
        "t": spread * torch.exp(8 * draw(torch.rand, 1) - 3),
        "Q": Q,
        "R": (1.2 * draw(torch.rand, units) - 0.3) * Q.sqrt(),
    }
    return parts, generator.get_state()


def with_overlaps_of_units(example: Example) -> Example:
    """The example with a `Q_matrix`, which is made only for rules that read it, since it is large.

    The fields serve as its random numbers: a cosine between two units is a product of theirs.
    """
    Q, factors = example.Q, 0.7 * example.field.tanh()
    assert Q is not None
    cosines = (factors[..., None] * factors[..., None, :]).diagonal_scatter(Q / Q, 0, -2, -1)
    return replace(
        example, Q_matrix=(cosines * (Q[..., None] * Q[..., None, :]).sqrt()).flatten(-2)
    )


def with_added_parts(example: Example, other: Example) -> Example:
    """The example with the random numbers and any `Q_matrix` that a rule's check gave `other`."""
    example = replace(example, normals=other.normals, uniforms=other.uniforms)
    return example if other.Q_matrix is None else with_overlaps_of_units(example)


def with_own_scalars(example: Example, student: Network) -> Example:
    """The example with the student's own readout."""
    if student.readout is None:
        return example
    own = student.readout.expand(*example.field.shape[:-1], -1)
    return replace(example, scalars=torch.cat([own, example.scalars[..., own.shape[-1] :]], -1))


def at_start(
    example: Example, student: Network, task: Task, weight: Tensor, state: Tensor, t: float
) -> Example:
    """The example, moved to the time, the student and the slow variables that a run starts with."""
    weight, leading = task.inputs.seen(weight), example.field.shape[:-1]
    Q = (weight * weight).sum(-1).expand_as(example.field)
    R = example.R
    if task.pairs_with(student):
        R = (weight * task.seen_rows[task.truth_rows]).sum(-1).expand_as(Q)
    readout = state[:0] if student.readout is None else student.readout
    if example.Q_matrix is not None:
        example = replace(
            example, Q_matrix=(weight @ weight.T).to(Q).flatten().expand(*leading, -1)
        )
    return replace(
        example,
        field=example.field * Q.sqrt(),
        scalars=torch.cat([readout, state]).expand(*leading, -1),
        t=Q.new_full((*leading, 1), t),
        Q=Q,
        R=R,
    )
