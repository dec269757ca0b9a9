"""The ODE as a function of one flat vector, and the scale on which each entry has to be right."""

from dataclasses import dataclass

import numpy as np

from ..dynamics.state import LEAST_Q, State
from .averages.base import Averages, Moments, Setting
from .distance import over

_SHORT = 1e-3  # of the starting Q
_SCALE_OF_ZERO = 1e-6


@dataclass(frozen=True)
class Accuracy:
    """How closely to follow the ODE. There is no point in asking more than the averages hold."""

    tolerance: float  # for one step, relative to the student's distance from its teacher
    rounding: float = 1e-15  # of the drift, relative to the student's length
    noise_rounding: float = 0.0  # of ⟨f fᵀ⟩, relative to Q
    least_gap: float = 0.0  # the distance, over the length, below which the averages see nothing
    smooth: bool = True  # whether the averages are smooth enough for a high order


class Velocity:
    """dy/dt. y holds the coordinates, the scatter's upper triangle, θ if it moves, and log scales.

    Each row is stored divided by its scale. The scale stays near 1 until the row has lost most of
    its length, and then takes over the change of length. So an exponential decay is a straight
    line, which takes few steps.
    """

    def __init__(
        self, setting: Setting, averages: Averages, accuracy: Accuracy, start: State
    ) -> None:
        self.setting, self.accuracy, self._averages = setting, accuracy, averages
        self._rows = rows = setting.law.rows
        self._upper = np.triu_indices(rows)
        self._split = start.coordinates.size
        slots = np.empty((rows, rows), dtype=int)
        slots[self._upper] = slots.T[self._upper] = np.arange(len(self._upper[0]))
        self._slots = self._split + slots
        self._short_Q = _SHORT * start.Q
        self._frozen = None if setting.law.moves_scalars else start.scalars
        moving = start.scalars if self._frozen is None else np.empty(0)
        self.start = self._pack(
            start.coordinates, start.scatter, moving, np.zeros(rows), np.ones(rows)
        )

    def _pack(
        self,
        coordinates: np.ndarray,
        scatter: np.ndarray,
        scalars: np.ndarray,
        logs: np.ndarray,
        scales: np.ndarray,
    ) -> np.ndarray:
        column = scales[:, None]
        rows = (coordinates / column).ravel(), (scatter / (column * scales))[self._upper]
        return np.concatenate([*rows, scalars, logs])

    def _scales(self, y: np.ndarray) -> np.ndarray:
        return np.exp(y[..., -self._rows :])

    def unpack(self, y: np.ndarray) -> State:
        """Leading axes of `y` are a batch."""
        coordinates = y[..., : self._split].reshape(*y.shape[:-1], self._rows, -1)
        column = self._scales(y)[..., None]
        if self._frozen is None:
            scalars = y[..., self._slots[-1, -1] + 1 : -self._rows]
        else:
            scalars = self._frozen if y.ndim == 1 else self._frozen + 0 * y[..., :1]
        return State(column * coordinates, column * column.mT * y[..., self._slots], scalars)

    def __call__(self, t: float, y: np.ndarray) -> np.ndarray:
        state = self.unpack(y)
        Q = state.Q
        if not Q.max() < np.inf:
            return np.full_like(y, np.nan)
        moments, logs = self._averages(t, state), np.zeros(self._rows)
        if self.setting.law.spherical:
            moments = moments.shrunk(state, _growth(state, moments, Q))
        elif np.less(Q, self._short_Q).any():
            # The scale takes over with many derivatives, which a method of high order needs.
            logs = _growth(state, moments, Q) * (1 - over(Q, self._short_Q)).clip(0) ** 8
            # Fast growth is left to the coordinates, in which it is not singular.
            logs *= (self._short_Q > 0) / (1 + logs.clip(0) ** 2)
            moments = moments.shrunk(state, logs)
            logs = np.where(logs < 0, logs * over(Q, Q + LEAST_Q), logs)
        stretch = moments.response @ state.scatter
        spreading = stretch + stretch.T + moments.noise
        return self._pack(moments.drift, spreading, moments.scalar_drift, logs, self._scales(y))

    def tolerances(self, y: np.ndarray, relative: float) -> np.ndarray:
        """The change of each entry of `y` that moves eps_g or Q by the share `relative`."""
        state, accuracy, distance = self.unpack(y), self.accuracy, self.setting.distance
        lengths, roundoff = np.sqrt(state.Q), max(accuracy.rounding, accuracy.noise_rounding)
        gaps = np.minimum(distance.of_rows(state), lengths)
        gaps += (roundoff + accuracy.least_gap) * lengths
        gaps = np.where(lengths == 0, _SCALE_OF_ZERO, gaps)
        errors = relative * gaps + roundoff * lengths
        scatter = np.outer(errors, gaps) + relative * np.abs(state.scatter)
        scatter += accuracy.noise_rounding * np.outer(lengths, lengths)
        # An angle does not depend on the row's length.
        coordinates = errors[:, None] + distance.is_angle * relative * np.abs(state.coordinates)
        scalars = np.empty(0)
        if self._frozen is None:
            size = np.abs(state.scalars).max()
            gap = distance.of_scalars(state) if size else _SCALE_OF_ZERO
            scalars = np.full_like(state.scalars, relative * gap + roundoff * size)
        logs = np.full(self._rows, relative + accuracy.rounding)
        return self._pack(coordinates, (scatter + scatter.T) / 2, scalars, logs, self._scales(y))


def _growth(state: State, moments: Moments, Q: np.ndarray) -> np.ndarray:
    """d log l/dt of each row."""
    inside = (moments.drift * state.coordinates).sum(1)
    outside = (moments.response * state.scatter).sum(1) + moments.noise.diagonal() / 2
    return over(inside + outside, Q)
