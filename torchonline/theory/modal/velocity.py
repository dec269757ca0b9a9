"""The modes' ODE as a function of one flat vector."""

import numpy as np

from ...dynamics.model import Model
from ...dynamics.state import State
from ..velocity import Rows, Velocity
from .chart import ModalChart

_FAINTEST = 1e-30  # a variance below this share of the largest gets the tolerance of that one


class ModalRows(Rows):
    def __init__(self, model: Model, chart: ModalChart, start: State) -> None:
        assert model.inputs.spectrum is not None
        variances, self.chart = model.inputs.spectrum.variances, chart
        self.pace = max(1.0, float(variances.max() / variances.mean().clamp(max=1)))
        super().__init__(model, chart.fixed, start)

    def seen(self, state: State) -> State:
        return self.chart.seen(state)

    def whole(self, state: State) -> State:
        return State(state.coordinates, state.scatter.sum(-3), state.scalars)


class ModalVelocity(Velocity):
    rows: ModalRows

    def _tolerances(self, state: State, relative: float) -> State:
        """A mode may move the seen state by its tolerance, and no row by a larger share of its own
        length: what is faint now is all that is left later."""
        chart, accuracy = self.rows.chart, self.accuracy
        seen = super()._tolerances(chart.seen(state), relative)
        variances, of_nodes = (
            np.maximum(x, _FAINTEST * x.max()) for x in (chart.variances, chart.node_variances)
        )
        lengths = np.sqrt(self.rows.whole(state).Q)[self.rows.leaders]
        lengths[lengths == 0] = np.inf
        share = relative + max(accuracy.rounding, accuracy.noise_rounding)
        coordinates = seen.coordinates.min(1, keepdims=True) / np.sqrt(variances)
        scatter = seen.scatter / of_nodes[:, None, None]
        return State(
            np.minimum(coordinates, share * lengths[:, None])
            + accuracy.rounding * np.abs(state.coordinates),
            np.minimum(scatter, (share + accuracy.between) * np.outer(lengths, lengths)),
            seen.scalars,
        )
