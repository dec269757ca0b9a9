"""Where each row and scalar of a model comes from when a fit begins."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from . import layout
from .description import starting_scalars
from .layout import TEACHER, Part, Role
from .model import Model
from .span import factorised


class Handover(NamedTuple):
    """New row i is row `sources[i]` of the old rows followed by the shared rows `added`."""

    sources: list[int]
    added: Tensor  # a zero row, then any new teacher's
    scalar_sources: list[int]  # likewise
    added_scalars: Tensor  # a zero, then any new readouts

    def scalars(self, old: Tensor) -> Tensor:
        """θ, from the old one. Both are `[replicas or 1, count]`."""
        added = self.added_scalars.to(old).expand(len(old), -1)
        return torch.cat([old, added], 1)[:, self.scalar_sources]

    def exponents(self, old: Tensor) -> Tensor:
        """Those of the rows, `[replicas, rows]`. An added row is as it seems."""
        return torch.nn.functional.pad(old, (0, len(self.added)))[:, self.sources]


def starting_readouts(model: Model) -> Tensor:
    """The students' own, one after another."""
    return torch.cat([starting_scalars(learner.student) for learner in model.learners])


def starting_teacher(model: Model) -> Tensor | None:
    """The module's rows, where they are moving rows."""
    task = model.task
    return None if model.teacher_factor is None else task.teacher_rows[task.truth_rows]


def same_rules(model: Model, before: Model | None) -> list[int]:
    """The learners whose rule is the same object, even with a parameter changed in place."""
    pairs = enumerate(zip(model.learners, before.learners if before else (), strict=False))
    return [
        i
        for i, (a, b) in pairs
        if a.rule is b.rule and a.lesson.memory_shape == b.lesson.memory_shape
    ]


def hand_over(
    model: Model, before: Model | None, teacher: Tensor | None, readouts: Tensor | None
) -> Handover:
    """From the state of the model `before`, or else from the students' weights alone.

    `teacher` starts a new path, and `readouts` replace the old ones. A velocity and an average last
    as long as their rule, and an unfinished batch goes on.
    """
    alone = {(Role.STUDENT, index): x.units for index, x in enumerate(model.learners)}
    rows = layout.lay_out(alone) if before is None else before.row_places
    scalars = {} if before is None else before.scalar_places
    zero_row, zero, kept = layout.count(rows), layout.count(scalars), same_rules(model, before)

    def row_sources(part: Part, place: range) -> Iterable[int]:
        role, learner = part
        if part == TEACHER and teacher is not None:
            return range(zero_row + 1, zero_row + 1 + len(place))
        if part in rows and (role not in (Role.VELOCITY, Role.AVERAGE) or learner in kept):
            return rows[part]
        return rows[Role.STUDENT, learner] if role is Role.AVERAGE else [zero_row] * len(place)

    def scalar_sources(part: Part, place: range) -> Collection[int]:
        if part[0] is Role.READOUT and readouts is not None:
            return [zero + 1 + i - model.readouts.start for i in place]
        return scalars.get(part, [zero] * len(place))

    nothing = model.task.teacher_rows.new_zeros(1, model.size)
    return Handover(
        [i for pair in model.row_places.items() for i in row_sources(*pair)],
        nothing if teacher is None else torch.cat([nothing, factorised(teacher)[1]]),
        [i for pair in model.scalar_places.items() for i in scalar_sources(*pair)],
        nothing[0, :1] if readouts is None else torch.cat([nothing[0, :1], readouts]),
    )
