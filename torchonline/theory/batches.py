"""The theory of batches, a map: the weights stand still while a batch adds up, and then jump."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from ..dynamics.layout import Role
from ..dynamics.state import State, gram, scaled
from .averages.base import Averages
from .flow import Flow, receivers
from .velocity import HELD_BELOW, LEAST_Q, Rows

_PIECE = 0.01  # of the time in which the teacher or a schedule changes
# The slope of a curve from its next two or three differences.
_SLOPES = {2: np.array([3, -1]) / 2, 3: np.array([11, -7, 2]) / 6}


class Batches:
    """A check takes coarser pieces and a lower order, so that it errs more than a solution."""

    def __init__(self, rows: Rows, pushes: Averages, breaks: list[float], is_check: bool) -> None:
        self._rows, self._pushes, self._breaks = rows, pushes, np.array(breaks)
        self._model = model = rows.model
        self._is_check, self.order = is_check, 2 if is_check else 3
        self.duration = model.batch_size / model.size  # α
        count = len(rows.leaders)
        self._into, self._passing = receivers(model, count), np.eye(count)
        for (role, index), place in model.row_places.items():
            if role is not Role.TEACHER:
                learner = model.learners[index]
                kept, shares, _ = learner.passing(1, model.batch_size, in_limit=True)[role]
                self._passing[place, place] = kept
                for source, share in shares.items():
                    if (source, index) in model.row_places:
                        self._passing[place, model.row_places[source, index]] = share
        # θ has the readouts, then their sums, then the sums of the shrinkages.
        self._readouts = model.readouts.stop
        self._students = np.r_[model.student_rows]

    def pieces(self, t: float) -> int:
        """How many a batch is cut into, at this time."""
        rate = self._model.task.drift + ("t" in self._model.reads) / (1 + t)
        return math.ceil(self.duration * rate / _PIECE) * (1 if self._is_check else 2) or 1

    def added_up(self, state: State, begin: float, end: float, pieces: int) -> State:
        """After the examples between these times, which are all of one batch."""
        inside = self._breaks[slice(*np.searchsorted(self._breaks, [begin, end]))]
        for first, last in pairwise(sorted({*np.linspace(begin, end, pieces + 1), *inside})):
            length = last - first
            state = self._drifted(state, length / 2)
            drift, response, noise, g, shrinkage = self._pushes(first + length / 2, state)
            into, linear = self._into, np.eye(len(self._into)) + length * self._into @ response
            state = State(
                state.coordinates + length * into @ drift,
                linear @ state.scatter @ linear.mT + length * into @ noise @ into.T,
                state.scalars + length * np.concatenate([0 * g, g, shrinkage]),
            )
            state = self._drifted(state, length / 2)
        return state

    def _drifted(self, state: State, duration: float) -> State:
        if not (decay := self._model.task.drift * duration):
            return state
        C = state.coordinates
        lost = -math.expm1(-2 * decay) * gram(C, C)
        return State(math.exp(-decay) * C, state.scatter + lost, state.scalars)

    def ended(self, state: State) -> State:
        """Once the batch's sums have been passed on."""
        count, passing, scalars = self._readouts, self._passing.copy(), np.zeros_like(state.scalars)
        passing[self._students, self._students] -= state.scalars[2 * count :]
        scalars[:count] = state.scalars[:count] + state.scalars[count : 2 * count]
        moved = State(passing @ state.coordinates, passing @ state.scatter @ passing.T, scalars)
        return self._rows.on_spheres(moved)

    def held(self, state: State, exponents: Any) -> State:
        """With a row that vanishes kept at `LEAST_Q`. It had the `exponents` before the batch."""
        Q = self._rows.longest_Q(state)
        if Q.min() >= HELD_BELOW:
            return replace(state, exponents=np.zeros_like(Q))
        exponents = np.where((Q > 0) & (Q < HELD_BELOW), exponents, 0)
        held = np.minimum(exponents + np.log(np.where(Q > 0, Q, 1) / LEAST_Q) / 2, 0)
        return replace(scaled(state, np.exp(exponents - held)), exponents=held)

    def ahead(self, t: float, state: State, count: int, pieces: int = 1) -> State:
        """`[1 + count, ...]`: the state, and the ends of the batches that follow it."""
        states = [state]
        for first, last in pairwise(t + self.duration * np.arange(count + 1)):
            states.append(self.ended(self.added_up(states[-1], first, last, pieces)))
        return State.stack(states)

    def flow(self, pieces: int) -> Flow:
        """The ODE whose solution passes through the ends of the batches, up to α^order."""

        def flow(t: float, state: State) -> State:
            path = self.ahead(t, state, self.order, pieces)
            weights = _SLOPES[self.order] / self.duration
            parts = path.coordinates, path.scatter, path.scalars
            return State(*(np.einsum("k,k...->...", weights, np.diff(x, axis=0)) for x in parts))

        return flow
