"""One start and its sample times: from weights to the ODE's coordinates, and back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..dynamics.law import Law
from ..dynamics.observables import divergence_bound, order_parameters
from ..dynamics.problem import starting_scalars
from ..dynamics.span import Span
from ..dynamics.state import State, split_coordinates
from .equations import Accuracy, Equations
from .flow import Averages, Position, Setting, along_and_across, unit_rows
from .stepping import Budget, follow

_FLOAT64_ANGLE = 1e-13
_WORK = 3e9


class Trajectory(NamedTuple):
    overlaps: State
    eps_g: np.ndarray
    diverged_at: float | None
    end: Position


class Course:
    """The fixed directions span the teachers, and then what they leave of the starting rows."""

    def __init__(self, rule: Law, mean: Tensor, scatter: np.ndarray, times: np.ndarray) -> None:
        self.problem = problem = rule.problem
        self.times, self.budget = times, Budget(_WORK)
        turned, size = problem.span.to_basis(mean.to(problem.device)), problem.span.size
        self._rest = Span(turned[:, size:]) if size < problem.size else None
        parts = [turned[:, :size], *([] if self._rest is None else [self._rest.coordinates])]
        self.start = Position(torch.cat(parts, 1).cpu().numpy(), scatter)

        directions = self.start.coordinates.shape[1]
        teachers = np.pad(problem.teacher_coordinates, ((0, 0), (0, directions - size)))
        shown = teachers[problem.shown_rows].reshape(problem.shown_count, -1, directions)
        self.setting = Setting(rule, teachers[problem.truth_rows], shown, self._least_angle(shown))

    def _least_angle(self, shown: np.ndarray) -> float:
        if not (self.problem.teacher.sign_outputs and self.problem.paired):
            return 0.0
        rounding = max(2 * torch.finfo(self.problem.dtype).eps, _FLOAT64_ANGLE)
        along, across = along_and_across(self.start, unit_rows(shown))
        return rounding if (across < rounding * np.abs(along)).any() else _FLOAT64_ANGLE

    def run(
        self, averages: Averages, accuracy: Accuracy, breaks: Sequence[float] = ()
    ) -> Trajectory:
        equations, Q = Equations(self.setting, averages, accuracy, self.start), self.start.Q
        # The bound grows as (1 + t)², and is needed after every step.
        bound = float(divergence_bound(self.problem, float(Q.max()), 0.0))
        states, diverged_at = follow(
            equations,
            self.times,
            lambda t: bound * (1 + t) ** 2,
            self.budget,
            breaks,
        )
        coordinates, scatter = equations.unpack(states)
        if self.problem.spherical:  # the ODE keeps the lengths only to its tolerance
            scale = np.sqrt(Q / ((coordinates**2).sum(-1) + scatter.diagonal(0, 1, 2)))
            coordinates = coordinates * scale[..., None]
            scatter = scatter * (scale[..., None] * scale[:, None])
        inside, outside = split_coordinates(coordinates, self.problem.span.size)
        scalars = np.tile(starting_scalars(self.problem).cpu().numpy(), (len(inside), 1))
        overlaps = State(inside, outside + scatter, scalars)
        eps_g = order_parameters(self.problem, overlaps)["eps_g"]
        return Trajectory(overlaps, eps_g, diverged_at, Position(coordinates[-1], scatter[-1]))

    def weight(self, coordinates: np.ndarray) -> Tensor:
        """The rows with these coordinates, in N dimensions."""
        span, given = self.problem.span, torch.tensor(coordinates, device=self.problem.device)
        turned = given.new_zeros(len(given), self.problem.size)
        turned[:, : given.shape[1]] = given
        if self._rest is not None:
            turned[:, span.size :] = self._rest.from_basis(turned[:, span.size :])
        return span.from_basis(turned).contiguous()


def deviation(first: Trajectory, second: Trajectory) -> np.ndarray:
    """How far eps_g differs at each time; 0 once either has diverged."""
    return np.nan_to_num(np.abs(first.eps_g - second.eps_g))
