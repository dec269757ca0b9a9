"""How far the student is from making no error, which sets how precisely the ODE must be solved."""

import numpy as np
import torch

from ..dynamics.observables import output_matrix
from ..dynamics.problem import Problem
from ..dynamics.state import State, dot, squares

_FLOAT64_ANGLE = 1e-13


def over(top: np.ndarray | float, bottom: np.ndarray) -> np.ndarray:
    """top / bottom, and 0 where bottom is 0."""
    return top / np.where(bottom == 0, np.inf, bottom)


def unit_rows(rows: np.ndarray) -> np.ndarray:
    return over(rows, np.sqrt(squares(rows))[..., None])


def along_and_across(
    state: State, directions: np.ndarray, least_angle: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """The component of row i along `directions[..., i, :]`, and its distance from that line."""
    along = dot(state.coordinates, directions)
    aside = state.coordinates - along[..., None] * directions
    across = np.sqrt(squares(aside) + state.spread)
    return along, np.where(across <= least_angle * np.abs(along), 0.0, across)


class Distance:
    """The distance that eps_g measures. `fixed` holds the coordinates of the fixed rows."""

    def __init__(self, problem: Problem, fixed: np.ndarray, start: State) -> None:
        student, teacher = problem.student, problem.teacher
        self._student, self._truth = student, fixed[problem.truth_rows]
        self._directions, self._aim = unit_rows(self._truth), output_matrix(teacher) @ self._truth
        self._is_linear = student.activation == teacher.activation == "linear"
        self.is_angle = student.sign_outputs and teacher.sign_outputs
        # The least distance, over the length, that numeric averages have to resolve. Only for sign
        # and linear units does eps_g keep digits below 10⁻¹⁶.
        self.resolution = 1e-14 if self._is_linear or teacher.sign_outputs else 2e-8
        # A smaller angle to a sign teacher is rounding, and counts as 0. Otherwise the perceptron
        # rule would leave its teacher at once, where a simulation never meets a mistake.
        self.least_angle = 0.0
        if teacher.sign_outputs and problem.paired:
            shown = fixed[problem.shown_rows].reshape(-1, *self._truth.shape)
            along, across = along_and_across(start, unit_rows(shown))
            rounding = max(2 * torch.finfo(problem.dtype).eps, _FLOAT64_ANGLE)
            starts_there = (across < rounding * np.abs(along)).any()
            self.least_angle = rounding if starts_there else _FLOAT64_ANGLE

    def of_rows(self, state: State) -> np.ndarray:
        """How far each row would have to move to make no error."""
        if self.is_angle:
            return along_and_across(state, self._directions)[1]
        if self._is_linear:
            readout = output_matrix(self._student, state.scalars)
            gap = np.sqrt(self._linear_error(state) / max(squares(readout).sum(), 1e-150))
            return np.full(len(state.scatter), gap)
        nearest = squares(state.coordinates[:, None] - self._truth).min(1)
        return np.sqrt(nearest + state.spread)

    def of_scalars(self, state: State) -> float:
        """The same for θ, where that is known, and never more than the size of θ."""
        size = np.abs(state.scalars).max()
        if not self._is_linear:
            return size
        return min(size, np.sqrt(self._linear_error(state) / max(state.Q.sum(), 1e-150)))

    def _linear_error(self, state: State) -> float:
        readout = output_matrix(self._student, state.scalars)
        inside = squares(self._aim - readout @ state.coordinates).sum()
        return inside + max(np.trace(readout @ state.scatter @ readout.T), 0)
