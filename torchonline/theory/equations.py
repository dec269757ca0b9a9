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
_SCALE_OF_ZERO = 1e-6


@dataclass(frozen=True)
class Accuracy:
    """How closely to follow the ODE. There is no point in asking more than the averages hold."""

    tolerance: float  # for one step, relative to the student's distance from its teacher
    rounding: float = 1e-15  # of the drift, relative to the student's length
    noise_rounding: float = 0.0  # of ⟨f fᵀ⟩, relative to Q
    smooth: bool = True  # whether the averages are smooth enough for a high order


class Equations:
    def __init__(self, setting: Setting, averages: Averages, accuracy: Accuracy) -> None:
        self.setting, self.accuracy, self._averages = setting, accuracy, averages
        problem = setting.problem
        self._units = units = problem.student.units
        self._upper = np.triu_indices(units)
        self._split = units * setting.truth.shape[1]
        self._slots = np.empty((units, units), dtype=int)
        self._slots[self._upper] = self._slots.T[self._upper] = np.arange(len(self._upper[0]))
        self._directions = unit_rows(setting.truth)
        self._readout = output_matrix(problem.student)
        self._aim = output_matrix(problem.teacher) @ setting.truth

    def pack(self, position: Position) -> np.ndarray:
        return np.concatenate([position.coordinates.ravel(), position.scatter[self._upper]])

    def unpack(self, y: np.ndarray) -> Position:
        """Leading axes of `y` are a batch."""
        coordinates = y[..., : self._split].reshape(*y.shape[:-1], self._units, -1)
        return Position(coordinates, y[..., self._split :][..., self._slots])

    def velocity(self, t: float, y: np.ndarray) -> np.ndarray:
        if not np.isfinite(y).all():
            return np.full_like(y, np.nan)
        position = self.unpack(y)
        drift, response, noise = self._constrained(position, self._averages(t, position))
        stretch = response @ position.scatter
        return self.pack(Position(drift, stretch + stretch.T + noise))

    def _constrained(self, position: Position, flow: Flow) -> Flow:
        Q, spherical = position.Q, self.setting.problem.spherical
        if not spherical and Q.min() > 1e16 * LEAST_Q:
            return flow
        growth = (flow.drift * position.coordinates).sum(1) + flow.noise.diagonal() / 2
        rates = over(growth + (flow.response * position.scatter).sum(1), Q)
        if not spherical:
            rates = np.minimum(rates, 0) * LEAST_Q / (LEAST_Q + Q)
        return flow.shrunk(position, rates)

    def tolerances(self, y: np.ndarray, relative: float) -> np.ndarray:
        """The change of each entry of `y` that moves eps_g or Q by the share `relative`."""
        position = self.unpack(y)
        lengths = np.sqrt(position.Q)
        rounding = self.accuracy.rounding * lengths
        gaps = np.minimum(self._gaps(position), lengths) + rounding
        gaps = np.where(lengths == 0, _SCALE_OF_ZERO, gaps)
        errors = relative * gaps + rounding
        scatter = np.outer(errors, gaps) + relative * np.abs(position.scatter)
        scatter += self.accuracy.noise_rounding * np.outer(lengths, lengths)
        coordinates = np.broadcast_to(errors[:, None], position.coordinates.shape)
        return self.pack(Position(coordinates, (scatter + scatter.T) / 2))

    def _gaps(self, position: Position) -> np.ndarray:
        """How far each unit is from making no error."""
        student, teacher = self.setting.problem.student, self.setting.problem.teacher
        if student.sign_outputs and teacher.sign_outputs:
            return along_and_across(position, self._directions)[1]
        if student.activation == teacher.activation == "linear":
            readout = self._readout
            inside = squares(self._aim - readout @ position.coordinates).sum()
            outside = max(np.trace(readout @ position.scatter @ readout.T), 0)
            return np.full(self._units, np.sqrt(over(inside + outside, squares(readout).sum())))
        nearest = squares(position.coordinates[:, None] - self.setting.truth).min(1)
        return np.sqrt(nearest + position.spread)
