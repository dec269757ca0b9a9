"""The modes of a covariance at a finite N.

The ODE gives a mode of the variance λ the noise λ⟨f²⟩/N, as if f did not depend on the input along
that mode. It does, through the fields. By Gaussian fourth moments, a linear rule with the slope A
adds 2 (λ A w)²/N for the weight w there. For other rules that is the size of what is left out.
"""

from dataclasses import replace

import numpy as np

from ...dynamics.model import Model
from ...dynamics.state import State
from ..averages.base import Averages, Moments
from ..budget import Budget
from ..caveats import unaligned_spikes
from ..distance import over
from ..modal.chart import ModalChart
from ..modal.ode import ModalODE
from ..snapshot import TheoryState
from .linear import is_linear_descent

_WIDER, _MOST_VARIATION = 1.2, 100


class FiniteChart(ModalChart):
    def __init__(self, model: Model, start: TheoryState, degree: int, budget: Budget) -> None:
        super().__init__(model, start, degree, budget)
        # One half of the term is the square of the mean step. The map of batches has that already,
        # and momentum spreads a step over many examples.
        beta = min(learner.beta for learner in model.learners)
        halves = 1 if model.batch_size > 1 else 2 / (1 + beta)
        self.feedback = halves / model.size
        self._to_nodes = self._nodes.weights_for(self._modes)
        is_sign = any(learner.student.sign_outputs for learner in model.learners)
        self._has_slopes = not (is_sign or is_linear_descent(model))
        # The members' differences feed back as a scatter does.
        members = model.views.of(self._teachers)
        apart = np.square(members - members.mean(0)).mean((0, 1))
        self._members = (self._to_nodes @ apart)[:, None, None]

    def _kept_noise(self, model: Model, start: TheoryState) -> np.ndarray:
        kept = super()._kept_noise(model, start)
        return kept | is_linear_descent(model) | unaligned_spikes(model, start)

    def squares(self, rows: np.ndarray) -> np.ndarray:
        """`[nodes, rows, rows]`: the Gram matrix of `[rows, modes]`, as a scatter."""
        return np.einsum("nd,dij->nij", self._to_nodes, np.einsum("id,jd->dij", rows, rows))

    def pushed(self, pushes: Averages, t: float, state: State) -> Moments:
        moments = super().pushed(pushes, t, state)
        steps = self.squares(moments.drift) + moments.response @ state.scatter @ moments.response.mT
        if self._has_slopes:
            steps += self._members * (moments.response @ moments.response.mT)
            steps *= self._variation(pushes, t, self.seen(state))
        # Nothing else would damp what rounding leaves unsymmetric.
        return moments._replace(noise=moments.noise + self.feedback * (steps + steps.mT) / 2)

    def _variation(self, pushes: Averages, t: float, seen: State) -> float:
        """⟨A²⟩/⟨A⟩², from how the noise grows with the scatter. For a ReLU it is about 2."""
        here, wider = (pushes(t, replace(seen, scatter=x * seen.scatter)) for x in (1, _WIDER))
        expected = (_WIDER - 1) * np.trace(here.response @ seen.scatter @ here.response.T)
        return float(
            np.clip(over(np.trace(wider.noise - here.noise), expected), 1, _MOST_VARIATION)
        )


class FiniteModalODE(ModalODE):
    _chart_type = FiniteChart


class _AcrossChart(ModalChart):
    """The averages take all scatter to be across the teacher. This leaves out what is along it."""

    def _kept_noise(self, model: Model, start: TheoryState) -> np.ndarray:
        return super()._kept_noise(model, start) * (1 - shares_in_teacher(model))


class AcrossODE(ModalODE):
    _chart_type = _AcrossChart


def shares_in_teacher(model: Model) -> np.ndarray:
    """For each level, the mean share of one of its axes in the variance of a teacher's field."""
    spectrum, task = model.inputs.spectrum, model.task
    assert spectrum is not None
    rows = spectrum.to_axes(task.teacher_rows[task.truth_rows])
    parts, levels = (rows.square() * spectrum.variances).cpu().numpy(), spectrum.levels
    return np.bincount(levels.of_axis, over(parts, parts.sum(1)[:, None]).max(0)) / levels.counts
