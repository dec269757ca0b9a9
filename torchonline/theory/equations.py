"""The ODE as a function of one flat vector, and the scale on which each entry has to be right."""

from dataclasses import dataclass

import numpy as np

from .flow import (
    Averages,
    Flow,
    Position,
    Setting,
    along_and_across,
    output_matrix,
    over,
    squares,
    unit_rows,
)

# A shrinking student is held near this Q, so that its direction never underflows.
LEAST_Q = 1e-120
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


class Equations:
    """The vector holds the coordinates, the scatter's upper triangle, and each unit's log scale.

    The scale stays near 1 until a unit has lost most of its length, and then takes over the
    change of length. So an exponential decay is a straight line, which takes few steps.
    """

    def __init__(
        self, setting: Setting, averages: Averages, accuracy: Accuracy, start: Position
    ) -> None:
        self.setting, self.accuracy, self._averages = setting, accuracy, averages
        problem = setting.problem
        self._units = units = problem.student.units
        self._upper = np.triu_indices(units)
        self._split = start.coordinates.size
        slots = np.empty((units, units), dtype=int)
        slots[self._upper] = slots.T[self._upper] = np.arange(len(self._upper[0]))
        self._slots = self._split + slots
        self._short_Q = _SHORT * start.Q
        self._signs = problem.student.sign_outputs and problem.teacher.sign_outputs
        self._directions = unit_rows(setting.truth)
        self._readout = output_matrix(problem.student)
        self._aim = output_matrix(problem.teacher) @ setting.truth
        self.start = self._pack(*start, np.zeros(units), np.ones(units))

    def _pack(
        self, coordinates: np.ndarray, scatter: np.ndarray, logs: np.ndarray, scales: np.ndarray
    ) -> np.ndarray:
        column = scales[:, None]
        parts = (coordinates / column).ravel(), (scatter / (column * scales))[self._upper], logs
        return np.concatenate(parts)

    def _scales(self, y: np.ndarray) -> np.ndarray:
        return np.exp(y[..., -self._units :])

    def unpack(self, y: np.ndarray) -> Position:
        """Leading axes of `y` are a batch."""
        coordinates = y[..., : self._split].reshape(*y.shape[:-1], self._units, -1)
        column = self._scales(y)[..., None]
        return Position(column * coordinates, column * column.mT * y[..., self._slots])

    def velocity(self, t: float, y: np.ndarray) -> np.ndarray:
        position = self.unpack(y)
        Q = position.Q
        if not Q.max() < np.inf:
            return np.full_like(y, np.nan)
        flow, logs = self._averages(t, position), np.zeros(self._units)
        if self.setting.problem.spherical:
            flow = flow.shrunk(position, _growth(position, flow, Q))
        elif np.less(Q, self._short_Q).any():
            # Fades in with many derivatives, which a method of high order needs.
            logs = _growth(position, flow, Q) * (1 - over(Q, self._short_Q)).clip(0) ** 8
            logs *= (self._short_Q > 0) / (1 + logs.clip(0) ** 2)  # sudden growth is not its job
            flow = flow.shrunk(position, logs)
            logs = np.where(logs < 0, logs * over(Q, Q + LEAST_Q), logs)
        stretch = flow.response @ position.scatter
        return self._pack(flow.drift, stretch + stretch.T + flow.noise, logs, self._scales(y))

    def tolerances(self, y: np.ndarray, relative: float) -> np.ndarray:
        """The change of each entry of `y` that moves eps_g or Q by the share `relative`."""
        position, accuracy = self.unpack(y), self.accuracy
        lengths = np.sqrt(position.Q)
        rounding = max(accuracy.rounding, accuracy.noise_rounding) * lengths
        gaps = np.minimum(self._gaps(position), lengths) + rounding + accuracy.least_gap * lengths
        gaps = np.where(lengths == 0, _SCALE_OF_ZERO, gaps)
        errors = relative * gaps + rounding
        scatter = np.outer(errors, gaps) + relative * np.abs(position.scatter)
        scatter += accuracy.noise_rounding * np.outer(lengths, lengths)
        # A sign unit's error does not depend on its length.
        coordinates = errors[:, None] + self._signs * relative * np.abs(position.coordinates)
        logs = np.full(self._units, relative + accuracy.rounding)
        return self._pack(coordinates, (scatter + scatter.T) / 2, logs, self._scales(y))

    def _gaps(self, position: Position) -> np.ndarray:
        """How far each unit is from making no error."""
        student, teacher = self.setting.problem.student, self.setting.problem.teacher
        if self._signs:
            return along_and_across(position, self._directions)[1]
        if student.activation == teacher.activation == "linear":
            readout = self._readout
            inside = squares(self._aim - readout @ position.coordinates).sum()
            outside = max(np.trace(readout @ position.scatter @ readout.T), 0)
            return np.full(self._units, np.sqrt(over(inside + outside, squares(readout).sum())))
        nearest = squares(position.coordinates[:, None] - self.setting.truth).min(1)
        return np.sqrt(nearest + position.spread)


def _growth(position: Position, flow: Flow, Q: np.ndarray) -> np.ndarray:
    """d log l/dt of each unit."""
    fixed = (flow.drift * position.coordinates).sum(1)
    return over(fixed + (flow.response * position.scatter).sum(1) + flow.noise.diagonal() / 2, Q)
