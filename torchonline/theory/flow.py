"""The mean effect of an example on all rows of a model."""

from collections.abc import Callable, Sequence

import numpy as np

from ..dynamics.layout import Role
from ..dynamics.model import Model
from ..dynamics.state import State, gram
from .averages.base import Averages, Moments
from .averages.between import Between
from .pupil import Pupil

Flow = Callable[[float, State], State]  # gives the derivative of each part of the state


class Pushes:
    """The moments of all learners. They have a row for each unit, and `response` a column for each
    row of the state. Lessons that are taken in turn act as their mean."""

    def __init__(
        self,
        model: Model,
        pupils: Sequence[Pupil],
        averages: Sequence[Averages],
        between: Between | None,
    ) -> None:
        self._model, self._turns = model, list(zip(pupils, averages, strict=True))
        self._between = between

    def __call__(self, t: float, state: State) -> Moments:
        moments = self.apart(t, state)
        if self._between is None:
            return moments
        return moments._replace(noise=self._between(t, state, moments.noise))

    def apart(self, t: float, state: State) -> Moments:
        """Without ⟨f fᵀ⟩ between learners."""
        model, (rows, directions) = self._model, state.coordinates.shape
        if model.is_plain:
            pupil, averages = self._turns[0]
            return pupil.moments(averages, t, state)
        first, units = model.student_rows.start, len(np.r_[model.student_rows])
        shapes = (units, directions), (units, rows), (units, units), model.readouts.stop, units
        drift, response, noise, g, shrinkage = map(np.zeros, shapes)
        for pupil, averages in self._turns:
            own = pupil.moments(averages, t, state)
            at = slice(pupil.rows.start - first, pupil.rows.stop - first)
            drift[at] += pupil.share * own.drift
            response[at] += pupil.share * own.response
            noise[at, at] += pupil.share * own.noise
            shrinkage[at] += pupil.share * own.shrinkage
            if own.scalar_drift.size:
                g[pupil.scalars] += pupil.share * own.scalar_drift
        return Moments(drift, response, noise, g, shrinkage)


def receivers(model: Model, rows: int) -> np.ndarray:
    """`[rows, units]`: 1 for the row that each unit's f xᵀ/N is added to."""
    places: list[int] = []
    for index in range(len(model.learners)):
        parts = ((role, index) for role in (Role.BATCH, Role.VELOCITY, Role.STUDENT))
        places += model.row_places[next(filter(model.row_places.get, parts))]
    return np.eye(rows)[:, places]


def one_at_a_time(model: Model, pushes: Averages, rows: int) -> Flow:
    rates = rates_of_rows(model, rows)
    return lambda t, state: rates(pushes(t, state), state)


def rates_of_rows(model: Model, rows: int) -> Callable[[Moments, State], State]:
    """Without batches. With the coordinates C, the scatter S and the rates K between rows:

    dC/dt = drift + K C − δ C        dS/dt = (response + K) S + transposed + noise + 2δ C Cᵀ
    """
    into, rates = receivers(model, rows), np.zeros((rows, rows))
    for index, learner in enumerate(model.learners):
        student, velocity, average = (
            np.r_[model.rows_of(index, role)]
            for role in (Role.STUDENT, Role.VELOCITY, Role.AVERAGE)
        )
        if learner.beta:
            rates[student, velocity] = model.size * (1 - learner.beta)
            rates[velocity, velocity] = -rates[student, velocity]
        if learner.rate:
            rates[average, student], rates[average, average] = learner.rate, -learner.rate
    students, delta = np.r_[model.student_rows], model.task.drift
    has_rates = bool(rates.any())

    def flow(moments: Moments, state: State) -> State:
        drift, response, noise, g, shrinkage = moments
        if len(students) < rows:
            drift, response, noise = into @ drift, into @ response, into @ noise @ into.T
        C = state.coordinates
        if has_rates or np.count_nonzero(shrinkage):
            K = rates.copy()
            K[students, students] -= shrinkage
            drift, response = drift + K @ C, response + K
        stretch = response @ state.scatter
        spreading = stretch + stretch.mT + noise
        if delta:
            drift, spreading = drift - delta * C, spreading + 2 * delta * gram(C, C)
        return State(drift, spreading, g)

    return flow
