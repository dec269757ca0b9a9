"""Where each row and scalar of a process comes from when a fit begins."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from . import layout
from .layout import TEACHER, Part, Places, Role
from .process import Process
from .span import factorised


class Handover(NamedTuple):
    """New row i is row `index[i]` of the old rows followed by `added`, which all replicas share."""

    index: list[int]
    added: Tensor  # a zero row, then any new teacher's


def students_alone(process: Process) -> Places:
    """The places of rows that hold nothing but the learners' weights."""
    return layout.lay_out({(Role.STUDENT, i): x.units for i, x in enumerate(process.learners)})


def hand_over(
    process: Process, old: Places, same_rules: Collection[int] = (), teacher: Tensor | None = None
) -> Handover:
    """A velocity and an average last as long as their rule. `teacher` starts a new path."""
    zero, added = layout.count(old), process.problem.teacher_rows.new_zeros(1, process.size)
    if teacher is not None:
        added = torch.cat([added, factorised(teacher)[1]])

    def source(part: Part, length: int) -> Collection[int]:
        role, learner = part
        if part == TEACHER and teacher is not None:
            return range(zero + 1, zero + 1 + length)
        if part in old and (role not in (Role.VELOCITY, Role.AVERAGE) or learner in same_rules):
            return old[part]
        return old[Role.STUDENT, learner] if role is Role.AVERAGE else [zero] * length

    index = [i for part, rows in process.row_places.items() for i in source(part, len(rows))]
    return Handover(index, added)


def with_readouts(process: Process, readouts: Tensor, earlier: Tensor | None = None) -> Tensor:
    """θ, `[replicas or 1, count]`. An unfinished batch's sums are those of the `earlier` θ."""
    scalars = readouts.new_zeros(1, process.scalars) if earlier is None else earlier.clone()
    scalars[:, process.readouts] = readouts
    return scalars
