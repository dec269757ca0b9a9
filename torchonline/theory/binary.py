"""Whether binary inputs give the Gaussian fields that the theory averages over."""

import numpy as np
from torch import Tensor

from ..compiler import CannotCompile, trace
from ..compiler.margins import MarginAnalysis
from ..dynamics import binary
from ..dynamics.binary import WeightedNetwork
from ..dynamics.lesson import Lesson
from ..dynamics.model import Model
from .averages import analytic

# A sparse teacher's field takes its values on a lattice. The curve must hold down to this angle.
_LEAST_ANGLE = 0.05
# A lattice with a spacing below this over N vanishes as N grows, like any effect of finite N.
_DENSE_GRAIN = 4


def why_no_binary_theory(model: Model, rows: Tensor, fluctuations: bool) -> str | None:
    """Why the fields are too far from Gaussian, or None if they are near enough.

    `rows` is `[replicas, rows, N]` at the start. Later examples add only dense weights.
    """
    if not model.inputs.is_binary or model.why_no_theory:
        return None
    task = model.task
    students = [binary.rows_of(model, rows, i) for i in range(len(model.learners))]
    teachers = [binary.truth_of(model, rows), *binary.watched_of(task)]
    is_linear = not model.errors and all(
        binary.is_affine(x.network) for x in (*students, *teachers)
    )
    if is_linear and not fluctuations and all(map(_needs_only_covariances, model.lessons)):
        return None
    shown, grains = task.teacher_weights[task.shown_rows], binary.grains(task)
    members = [
        WeightedNetwork("a member of the ensemble", task.teacher, weights, grain)
        for weights, grain in zip(
            shown.split(task.teacher.units),
            grains[task.shown_rows].reshape(task.shown_count, -1),
            strict=True,
        )
        if task.members
    ]
    pairs = [(x, y) for x in students for y in (*teachers, *members)]
    pairs += [(member, teachers[0]) for member in members]
    pairs += [
        (student, students[turn.tutor])
        for student, learner in zip(students, model.learners, strict=True)
        for turn in learner.turns
        if turn.tutor is not None
    ]
    for ours, theirs in pairs:
        coarse = np.where(theirs.grains * model.size > _DENSE_GRAIN, theirs.grains, 0)
        coarser = theirs._replace(grains=coarse)
        if cause := binary.why_not_normal(ours, coarser, _LEAST_ANGLE, bool(model.errors)):
            return cause
    return None


def _needs_only_covariances(lesson: Lesson) -> bool:
    """Whether the averages of this rule on linear units depend only on the fields' covariances."""
    try:
        degree = MarginAnalysis(trace(lesson), ("field", "fixed_field", "memory")).degree
    except CannotCompile:
        return False
    return degree <= 1 or analytic.find_entry(lesson) is not None
