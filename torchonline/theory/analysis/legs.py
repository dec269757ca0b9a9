"""Follows the equations over one *leg*: a span of time in the search for a steady state.

`steady.py` follows ever longer legs, and after each asks whether the state has come to rest.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...dynamics.state import State, squares
from ..averages.method import AveragingMethod
from ..budget import NoTheory
from ..equations import Equations
from ..paths import StatePath, follow

MOST_STEPS = 1000  # that a trail keeps
_ESCAPED = 1e12  # times the starting length
_LONG = 1e3  # Q over that of the teacher
_TOLERANCE = 1e-8  # of a step
_CLOSED_FORMS = 1e-16  # a tolerance that gives the differences of closed forms all their digits


class Trail:
    """The times and states after the latest steps. Step number `most` raises `NoTheory`."""

    def __init__(self, most: int | None = None) -> None:
        self.steps: deque[tuple[float, State]] = deque(maxlen=MOST_STEPS)
        self._most = most

    def add(self, t: float, state: State) -> None:
        self.steps.append((t, replace(state, exponents=None)))
        if len(self.steps) == self._most:
            raise NoTheory(f"the ODE needs too many steps at t = {t:.4g}")

    def in_order(self) -> tuple[np.ndarray, State]:
        times = sorted(states := dict(self.steps))
        return np.array(times), State.stack([states[t] for t in times])


@dataclass(frozen=True)
class Legs:
    """Follows legs of the `equations`. With `is_slow`, an ODE stands for their batches."""

    equations: Equations
    averaging: AveragingMethod
    is_slow: bool = False

    def follow(
        self,
        state: State,
        times: Sequence[float],
        trail: Trail,
        tolerance: float | None = None,
        is_dense: bool = False,
    ) -> StatePath:
        """The path until a learner diverges. A sign unit's length may go decades further.

        `tolerance` is that of a step, if it is not to be the one that suits the averages.
        """
        equations, averaging = self.equations, self.averaging
        coordinates, model = equations.coordinates, equations.model
        is_sign = coordinates.is_sign[model.student_rows]
        is_other = np.isin(range(len(model.learners)), coordinates.owners[~coordinates.is_sign])
        first = coordinates.leading_Q(state)[model.student_rows][is_sign]
        first[first == 0] = 1
        least, most = np.fmin(first, 1) / _ESCAPED**2, np.fmax(first, 1) * _ESCAPED**2
        Q = coordinates.seen(state).Q[~coordinates.is_sign]
        is_long = Q.max(initial=0) > _LONG * max(squares(coordinates.fixed).max(), 1)

        def has_left(t: float, state: State) -> bool:
            trail.add(t, state)
            if is_other.any() and equations.diverged(t, state)[is_other].any():
                return True
            Q = coordinates.leading_Q(state)[model.student_rows][is_sign]
            return bool(((Q > 0) & (least > Q)).any() or not (most > Q).all())

        def job() -> StatePath:
            trail.steps.clear()
            averages = averaging.build()
            own = averages.accuracy
            of_steps = tolerance or max(own.tolerance, _TOLERANCE)
            of_differences = min(own.tolerance, of_steps) if tolerance else of_steps
            # Long units that cancel have a slow mode, which only short differences resolve.
            if averaging.is_analytic and not own.is_rough and (tolerance or is_long):
                of_differences = _CLOSED_FORMS
            accuracy = own._replace(tolerance=of_differences, of_steps=of_steps)
            averaged = equations.using(averages, accuracy)
            options = {"joins_twins": True, "is_slow": self.is_slow, "is_dense": is_dense}
            path = follow(averaged, state, times, has_left, **options)
            if times[0] == 0:
                averages.refuse_unseen(path.visits, times[-1] * equations.time_unit)
            return path

        return averaging.run(job)
