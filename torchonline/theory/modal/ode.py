"""The ODE under a covariance. Checks have fewer modes, so the error estimate covers the bins."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...dynamics.state import State
from ..averages.base import Accuracy, Averages, Moments
from ..flow import rates_of_rows, receivers
from ..snapshot import TheoryState
from ..trajectory import ODE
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

    def _chart_for(self, start: TheoryState) -> Any:
        return self._chart_type(self.model, start, _DEGREE, self.budget)

    def _chart_for_check(self, start: TheoryState) -> Any:
        return self._chart_type(self.model, start, _CHECKED_DEGREE, self.budget)

    def _rows_on(self, chart: Any, start: State) -> ModalRows:
        return ModalRows(self.model, chart, start)

    def _chance(self, states: State) -> np.ndarray:
        return self._chart.chance(states)

    def _flowing(self, pushes: Averages, accuracy: Accuracy) -> tuple[Averages, Accuracy]:
        accuracy = accuracy._replace(rounding=max(accuracy.rounding, _ROUNDING))
        if not self._chart.is_exact:
            least = _TOLERANCE if self._nudge is None else _CHECKED_TOLERANCE
            accuracy = accuracy._replace(tolerance=max(accuracy.tolerance, least))
        cost = _COST_OF_AN_ENTRY * (self._first.coordinates.size + self._first.scatter.size)

        def pushed(t: float, state: State) -> Moments:
            self.budget.spend(cost)
            return self._chart.pushed(pushes, t, state)

        if self.model.batch_size == 1:  # a batch's own length limits how stiff its ODE can be
            self._stepper = partial(ModalStepper, partial(self._rates, pushes), self.budget)
        return pushed, accuracy

    def _rates(self, pushes: Averages, t: float, seen: State) -> Rates:
        moments, rows = pushes(t, seen), len(seen.scatter)
        resting, each = (
            moments._replace(drift=0 * moments.response),
            replace(seen, coordinates=np.eye(rows)),
        )
        return Rates(
            receivers(self.model, rows) @ moments.response,
            rates_of_rows(self.model, rows)(resting, each).coordinates,
            self._twins.joined(t, each).coordinates,
        )
