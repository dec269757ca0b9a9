"""The mean effect of examples on all rows and scalars of a model, for N → ∞.

Let the rows change by W ← W + A W + (a part with the mean b that is independent of W). Their
coordinates C and scatter S then change by

    ΔC = b + K C        ΔS = A S + S Aᵀ + A S Aᵀ + noise

A is the rule's `response` plus K. K has the shares that rows take of one another: the model's, and
the rules' shrinkage and mixing. One example at a time, A is of the order 1/N, so A S Aᵀ vanishes
and this is an ODE. A batch applies it twice: once to gather its sums, and once to pass them on to
the students.
"""

import math

import numpy as np

from ..dynamics import layout
from ..dynamics.layout import Role
from ..dynamics.model import Model
from ..dynamics.state import State, gram
from .averages.base import Moments


class MeanStep:
    """Turns the averages over one example into a change of the state, which has `rows` rows."""

    def __init__(self, model: Model, rows: int) -> None:
        self._students, self._drift = model.student_rows, model.task.drift
        self._sums = layout.of_role(model.row_places, Role.BATCH)
        self._readouts = model.own_scalars
        self._readout_sums = layout.of_role(model.scalar_places, Role.READOUT_SUM)
        self._shrinkage_sums = layout.of_role(model.scalar_places, Role.SHRINKAGE_SUM)
        self._mixing_sums = layout.of_role(model.scalar_places, Role.MIXING_SUM)
        owners = model.row_owners[model.student_rows]
        mixes = np.array([learner.mixes for learner in model.learners])[owners]
        in_batches = model.batch_size > 1
        # The entries of the students' mixing that a batch has sums for, in the order of those sums.
        self._mixed = np.nonzero((owners == owners[:, None]) & mixes)
        shares, gains = _passing(model, rows, ends=1)
        # `[rows, units]`: 1 for the first row that takes each unit's f xᵀ/N.
        first = (_passing(model, rows, ends=0)[1] if in_batches else gains).astype(bool).argmax(0)
        self.into = np.eye(rows)[:, first]
        if not in_batches:
            # What a later row gains directly reaches it through that first row instead, which
            # makes no difference for N → ∞. The shares become rates.
            shares = model.size * (shares - (gains - self.into) @ self.into.T @ shares)
        self._shares, self._has_shares = shares, bool(shares.any())

    def rates(self, moments: Moments, state: State) -> State:
        """The ODE of one example at a time, before any row is rescaled."""
        drift, response, noise, g, mixing = moments
        if drift.shape[-2] < len(self.into):
            drift, response, noise = self._received(drift, response, noise)
        if self._has_shares or mixing is not None:
            K = self._coupling(mixing)
            drift, response = drift + K @ state.coordinates, response + K
        spreading = _spreading(response, state.scatter, is_finite=False) + noise
        if delta := self._drift:
            C = state.coordinates
            drift, spreading = drift - delta * C, spreading + 2 * delta * gram(C, C)
        return State(drift, spreading, g)

    def gathered(self, moments: Moments, state: State, duration: float) -> State:
        """The state after a batch's sums have gathered examples for this long."""
        drift, response, noise = self._received(*moments[:3])
        spreading = _spreading(duration * response, state.scatter, is_finite=True)
        scalars = state.scalars.copy()
        scalars[self._readout_sums] += duration * moments.scalar_drift
        if moments.mixing is not None:
            own = np.diag(moments.mixing.diagonal())
            scalars[self._shrinkage_sums] -= duration * own.diagonal()
            scalars[self._mixing_sums] += duration * (moments.mixing - own)[self._mixed]
        scatter = state.scatter + spreading + duration * noise
        return State(state.coordinates + duration * drift, scatter, scalars)

    def passing_on(self, state: State) -> State:
        """The change of the rows and of θ at the end of a batch. The sums are to be `emptied`."""
        mixing = np.diag(-state.scalars[self._shrinkage_sums])
        mixing[self._mixed] += state.scalars[self._mixing_sums]
        K, scalars = self._coupling(mixing), 0 * state.scalars
        scalars[self._readouts] = state.scalars[self._readout_sums]
        spreading = _spreading(K, state.scatter, is_finite=True)
        return State(K @ state.coordinates, spreading, scalars)

    def emptied(self, state: State) -> State:
        """Sets a batch's sums to 0, in place."""
        state.coordinates[self._sums] = 0
        state.scatter[..., self._sums, :] = state.scatter[..., self._sums] = 0
        state.scalars[self._readouts.stop :] = 0
        return state

    def drifting(self, state: State, duration: float) -> State:
        """The change that the teacher's drift makes in this time, in the teacher's frame."""
        C, decay = state.coordinates, self._drift * duration
        lost = -math.expm1(-2 * decay) * gram(C, C)
        return State(math.expm1(-decay) * C, lost, 0 * state.scalars)

    def _received(
        self, drift: np.ndarray, response: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        into = self.into
        return into @ drift, into @ response, into @ noise @ into.T

    def _coupling(self, mixing: np.ndarray | None) -> np.ndarray:
        """K: the model's shares between rows, and what the rules add to them."""
        K = self._shares.copy()
        if mixing is not None:
            K[self._students, self._students] += mixing
        return K


def added(state: State, change: State) -> State:
    return State(
        state.coordinates + change.coordinates,
        state.scatter + change.scatter,
        state.scalars + change.scalars,
    )


def multiplied(change: State, factor: float) -> State:
    return State(factor * change.coordinates, factor * change.scatter, factor * change.scalars)


def _spreading(A: np.ndarray, scatter: np.ndarray, is_finite: bool) -> np.ndarray:
    """A S + S Aᵀ, and A S Aᵀ too for a finite step. The result is exactly symmetric."""
    half = A.dot(scatter) if A.ndim == scatter.ndim == 2 else A @ scatter  # `dot` starts sooner
    if is_finite:
        half = half + half @ A.mT / 2
    return half + half.mT


def _passing(model: Model, rows: int, ends: int) -> tuple[np.ndarray, np.ndarray]:
    """`Learner.passing` as matrices: the change of each row as shares of the rows, and of f xᵀ/N.

    `ends` is 1 for the last example of a batch, and otherwise 0. The shares that pass once in an
    episode are spread over its examples.
    """
    first_unit, places = model.student_rows.start, model.row_places
    shares, gains = np.zeros((rows, rows)), np.zeros((rows, model.student_rows.stop - first_unit))
    for index, learner in enumerate(model.learners):
        length = learner.lesson.length or 1
        passing = learner.passing(ends, model.batch_size * length, in_limit=model.batch_size > 1)
        for role, (kept, sources, gain) in passing.items():
            if place := places.get((role, index)):
                shares[place, place] = (kept - 1) / length
                gains[place, np.subtract(places[Role.STUDENT, index], first_unit)] = gain
                for source, share in sources.items():
                    if (source, index) in places:
                        shares[place, places[source, index]] = share / length
    return shares, gains
