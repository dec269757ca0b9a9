"""The ODE under a covariance. Checks have fewer modes, so the error estimate covers the bins."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...dynamics.process import Process
from ...dynamics.state import State
from ..averages.base import Averages, Moments
from ..budget import Budget
from ..flow import rates_of_rows, receivers
from ..snapshot import Snapshot
from ..trajectory import ODE, Trajectory
from ..velocity import Accuracy
from .chart import ModalChart
from .stiffness import ModalStepper, Rates
from .velocity import ModalRows, ModalVelocity

_DEGREE, _CHECKED_DEGREE = 6, 4
_TOLERANCE, _CHECKED_TOLERANCE = 1e-8, 1e-6  # a binned spectrum is worth no finer steps
_ROUNDING = 1e-13  # of a sum over the modes
_COST_OF_AN_ENTRY = 5


class ModalODE(ODE):
    _chart: Any
    _velocity = ModalVelocity
    _chart_type = ModalChart

    def __init__(
        self, process: Process, start: Snapshot, times: np.ndarray, budget: Budget
    ) -> None:
        super().__init__(process, start, times, budget)
        self._is_binned = not self._chart.is_exact
        self.checked_end: Snapshot | None = None
        self._check = copy.copy(self)
        cruder = self._chart_type(process, start.check or start, _CHECKED_DEGREE, budget)
        self._check._begin_on(cruder)

    def _chart_for(self, start: Snapshot) -> Any:
        return self._chart_type(self.process, start, _DEGREE, self.budget)

    def _rows_on(self, chart: Any, start: State) -> ModalRows:
        return ModalRows(self.process, chart, start)

    def _chance(self, states: State) -> np.ndarray:
        return self._chart.chance(states)

    def solve(self, pushes: Averages, accuracy: Accuracy, is_check: bool) -> Trajectory:
        accuracy = accuracy._replace(rounding=max(accuracy.rounding, _ROUNDING))
        if self._is_binned:
            least = _CHECKED_TOLERANCE if is_check else _TOLERANCE
            accuracy = accuracy._replace(tolerance=max(accuracy.tolerance, least))
        found = (self._check if is_check else self)._solve(pushes, accuracy, is_check)
        if is_check:
            self.checked_end = found.end
        return found

    def _solve(self, pushes: Averages, accuracy: Accuracy, is_check: bool) -> Trajectory:
        cost = _COST_OF_AN_ENTRY * (self._first.coordinates.size + self._first.scatter.size)

        def pushed(t: float, state: State) -> Moments:
            self.budget.spend(cost)
            return self._chart.pushed(pushes, t, state)

        if self.process.batch_size == 1:  # a batch's own length limits how stiff its ODE can be
            self._stepper = partial(ModalStepper, partial(self._rates, pushes), self.budget)
        return super().solve(pushed, accuracy, is_check)

    def _rates(self, pushes: Averages, t: float, seen: State) -> Rates:
        moments, rows = pushes(t, seen), len(seen.scatter)
        resting, each = (
            moments._replace(drift=0 * moments.response),
            replace(seen, coordinates=np.eye(rows)),
        )
        return Rates(
            receivers(self.process, rows) @ moments.response,
            rates_of_rows(self.process, rows)(resting, each).coordinates,
            self._twins.joined(each).coordinates,
        )
