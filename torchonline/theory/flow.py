"""The mean effect of an example on all rows of a model."""

from collections.abc import Callable

import numpy as np

from ..dynamics.layout import Role
from ..dynamics.model import Model
from ..dynamics.state import State, gram
from .averages.base import Averages, Moments

Flow = Callable[[float, State], State]  # gives the derivative of each part of the state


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
