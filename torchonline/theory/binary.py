"""Whether binary inputs give the Gaussian fields that the theory averages over."""

import numpy as np
from torch import Tensor

from ..compiler import CannotCompile, trace
from ..compiler.analysis import Analysis
from ..dynamics import binary
from ..dynamics.binary import WeightedNetwork
from ..dynamics.law import Law
from ..dynamics.process import Process
from .averages import analytic

_LEAST_ANGLE = 0.05  # down to which a curve must hold on a sparse teacher's lattice
_DENSE_GRAIN = 4  # over N. A finer lattice vanishes as N grows, like any other effect of finite N.


def why_no_binary_theory(process: Process, rows: Tensor, fluctuations: bool) -> str | None:
    """`rows` is `[replicas, rows, N]`, at the start. Examples add only dense weights."""
    if process.inputs.kind != "binary" or process.why_no_theory:
        return None
    problem = process.problem
    students = [binary.rows_of(process, rows, i) for i in range(len(process.learners))]
    teachers = [binary.truth_of(process, rows), *binary.watched_of(problem)]
    is_linear = all(binary.is_affine(x.network) for x in (*students, *teachers))
    if is_linear and not fluctuations and all(map(_needs_only_covariances, process.laws)):
        return None
    shown, grains = problem.teacher_rows[problem.shown_rows], binary.grains(problem)
    members = [
        WeightedNetwork("a member of the ensemble", problem.teacher, weights, grain)
        for weights, grain in zip(
            shown.split(problem.teacher.units),
            grains[problem.shown_rows].reshape(problem.shown_count, -1),
            strict=True,
        )
        if problem.members
    ]
    pairs = [(x, y) for x in students for y in (*teachers, *members)]
    pairs += [(member, teachers[0]) for member in members]
    pairs += [
        (student, students[lesson.tutor])
        for student, learner in zip(students, process.learners, strict=True)
        for lesson in learner.lessons
        if lesson.tutor is not None
    ]
    for ours, theirs in pairs:
        coarse = np.where(theirs.grains * process.size > _DENSE_GRAIN, theirs.grains, 0)
        if cause := binary.why_not_normal(ours, theirs._replace(grains=coarse), _LEAST_ANGLE):
            return cause
    return None


def _needs_only_covariances(law: Law) -> bool:
    """For linear units: whether the rule's averages hold for any fields with those."""
    try:
        degree = Analysis(trace(law), ("field", "fixed_field")).degree
    except CannotCompile:
        return False
    return degree <= 1 or analytic.find_entry(law) is not None
