"""Learners that start alike and learn alike stay alike, as copies of one student do.

The ODE cannot be left to keep them so. Two sign units that are a rounding error apart disagree on
enough examples to part for good.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from ..dynamics.layout import Role
from ..dynamics.learner import Learner
from ..dynamics.process import Process
from ..dynamics.state import State


class Twins:
    def __init__(self, process: Process, start: State) -> None:
        learners, count = process.learners, len(process.learners)
        first = [
            next(j for j in range(i + 1) if j == i or _alike(process, start, i, j))
            for i in range(count)
        ]
        for _ in learners:  # twins need tutors that are twins
            keys = [
                (first[i], _labels(learner, learners, first)) for i, learner in enumerate(learners)
            ]
            first = [keys.index(key) for key in keys]
        self._exist = first != list(range(count))
        self._rows, self._scalars = np.arange(len(start.scatter)), np.arange(process.scalars)
        for places, index in (
            (process.row_places, self._rows),
            (process.scalar_places, self._scalars),
        ):
            for (role, learner), place in places.items():
                if role is not Role.TEACHER:
                    index[place] = places.get((role, first[learner]), place)

    def joined(self, state: State) -> State:
        """With the first twin's numbers in the place of the others'."""
        if not self._exist:
            return state
        rows = self._rows
        scatter = state.scatter[..., rows[:, None], rows]
        return State(state.coordinates[..., rows, :], scatter, state.scalars[..., self._scalars])


def _alike(process: Process, start: State, i: int, j: int) -> bool:
    a, b = process.learners[i], process.learners[j]
    if _habits(a) != _habits(b):
        return False
    for role in Role:
        ours, theirs = (np.r_[process.rows_of(k, role)] for k in (i, j))
        if role is not Role.TEACHER and len(ours):
            difference = np.eye(len(start.scatter))[ours] - np.eye(len(start.scatter))[theirs]
            apart = start.mixed(difference, start.scalars)
            if (1e-26 * start.Q[ours] + 1e-14 * start.spread[ours] < apart.Q).any():
                return False
        ours, theirs = (start.scalars[process.scalars_of(k, role)] for k in (i, j))
        if not np.allclose(ours, theirs, rtol=1e-13, atol=0):
            return False
    return True


def _habits(learner: Learner) -> tuple[object, ...]:
    laws = [lesson.law for lesson in learner.lessons]
    has_own_noise = any(draw.purpose != "target" for law in laws for draw in law.draws)
    return (
        learner if has_own_noise else None,
        (learner.units, learner.law.scalars, learner.beta, learner.rate, learner.problem.spherical),
        [law.recording.calls for law in laws],
    )


def _labels(learner: Learner, learners: Sequence[Learner], first: list[int]) -> Hashable:
    """Equal for learners that get equal labels. A noisy tutor's are like no other's."""
    return tuple(
        tutor if tutor is None or learners[tutor].problem.student.noise_var else first[tutor]
        for _, tutor in learner.lessons
    )
