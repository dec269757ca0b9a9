"""One learner's ODE in coordinates without redundancy, so that its Jacobian has a meaning."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...dynamics.divergence import diverged_since
from ...dynamics.model import Model
from ...dynamics.state import State, scaled
from ..averages.base import Accuracy, Averages, Moments
from ..averages.method import AveragingMethod
from ..averages.probe import probes_of
from ..budget import Budget, NoTheory
from ..chart import Chart
from ..distance import over
from ..events import Events
from ..flow import rates_of_rows
from ..snapshot import TheoryState
from ..stepping import Steps, follow
from ..velocity import Rows, Velocity, growth, shrunk

Stop = Callable[[float, State], bool]

_MOST_ENTRIES = 1500


class Path(NamedTuple):
    steps: Steps
    velocity: Velocity

    def at(self, t: float) -> State:
        return self.velocity.unpack(self.steps.at(t))

    @property
    def end(self) -> State:
        """At the last time, or where it was stopped."""
        stop = self.steps.diverged_at
        return self.velocity.unpack(self.steps.vectors[-1]) if stop is None else self.at(stop)

    def visits(self, count: int = 4) -> list[tuple[float, State]]:
        middles = self.steps.middles
        chosen = np.unique(np.linspace(0, len(middles) - 1, count).astype(int))
        return [(middles[i][0], self.velocity.unpack(middles[i][1])) for i in chosen]


def why_no_analysis(model: Model) -> str | None:
    if model.is_group:
        return (
            "fluctuations, steady states and schedules are computed for one student who learns "
            "from the teacher, not for a group"
        )
    if model.batch_size > 1:
        return "fluctuations are computed for one example at a time, not for batches"
    if model.inputs.kind in ("covariance", "clusters"):
        return "fluctuations, steady states and schedules are computed for white inputs only"
    return model.why_no_theory


class System:
    """Its vector holds the coordinates along the teachers, the scatter's upper triangle, and θ."""

    def __init__(
        self, model: Model, start: TheoryState, begin: float, end: float, budget: Budget
    ) -> None:
        if reason := why_no_analysis(model):
            raise NoTheory(reason)
        self.model, self.chart = model, Chart(model, start, teachers_only=True)
        self.start = first = self.chart.start
        self.rows = Rows(model, self.chart.fixed, first)
        (self.probe,) = probes_of(model, self.chart.fixed, first, budget)
        self.events = Events([self.probe], begin, end)
        diverged = diverged_since(model, first)
        self.has_diverged = lambda t, state: bool(diverged(t, state).any())
        self.count, self.directions = first.coordinates.shape
        self._upper = np.triu_indices(self.count)
        self._rates = rates_of_rows(model, self.count)
        self.size = len(self.pack(first))
        if self.size > _MOST_ENTRIES:
            raise NoTheory(
                f"there are {self.size:,} overlaps, and an analysis can take {_MOST_ENTRIES:,}"
            )
        # The rows that are rescaled to keep their student's Q, and the unit of the clock.
        self.is_held, self._radii = self.rows.is_spherical, first.Q[self.rows.leaders]
        self.time_unit = 1.0

    def averaging(
        self, choice: str = "auto", is_fine: bool = False, skipped: Sequence[int] = ()
    ) -> AveragingMethod:
        return AveragingMethod(self.model, [self.probe], self.chart.fixed, choice, is_fine, skipped)

    def at_lengths(self, state: State, time_unit: float) -> "System":
        """For the directions alone: each row is rescaled so that its student keeps this length."""
        other = copy.copy(self)
        other.is_held, other._radii = np.ones(self.count, bool), state.Q[self.rows.leaders]
        other.time_unit = time_unit
        return other

    def pack(self, state: State) -> np.ndarray:
        """Leading axes are a batch."""
        lead = state.scatter.shape[:-2]
        parts = [state.coordinates.reshape(*lead, -1), state.scatter[..., *self._upper]]
        return np.concatenate(parts + [state.scalars] * self.model.trains_readout, -1)

    def unpack_change(self, y: np.ndarray) -> State:
        lead, first = y.shape[:-1], self.count * self.directions
        last = first + len(self._upper[0])
        scatter = np.empty((*lead, self.count, self.count))
        scatter[..., *self._upper] = scatter[..., *self._upper[::-1]] = y[..., first:last]
        moves = self.model.trains_readout
        scalars = y[..., last:] if moves else self.start.scalars + 0 * y[..., :1]
        return State(y[..., :first].reshape(*lead, self.count, -1), scatter, scalars)

    def unpack(self, y: np.ndarray) -> State:
        return self.rescaled(self.unpack_change(y))

    def rescaled(self, state: State) -> State:
        if not self.is_held.any():
            return state
        ratios = np.sqrt(over(self._radii, state.Q[..., self.rows.leaders]))
        return scaled(state, np.where(self.is_held, ratios, 1))

    def along_spheres(self, change: State, state: State) -> State:
        """What rescaling leaves of a small change, or of a batch of them."""
        if not self.is_held.any():
            return change
        rates = growth(state, change, state.Q)[..., self.rows.leaders]
        return shrunk(change, state, rates * self.is_held)

    def free_rates(self, moments: Moments, state: State) -> State:
        """Before any rescaling."""
        rates = self._rates(moments, state)
        parts = rates.coordinates, rates.scatter, rates.scalars
        return rates if self.time_unit == 1 else State(*(self.time_unit * x for x in parts))

    def rates(self, moments: Moments, state: State) -> State:
        return self.along_spheres(self.free_rates(moments, state), state)

    def velocity(self, averages: Averages, t: float, y: np.ndarray) -> np.ndarray:
        state = self.unpack(y)
        return self.pack(self.rates(averages(t, state), state))

    def follow(
        self, pushes: Averages, accuracy: Accuracy, start: State, times: Sequence[float], stop: Stop
    ) -> Path:
        """From the first of two times to the second, or until it must `stop`."""

        def flow(t: float, state: State) -> State:
            return self.rates(pushes(t, state), state)

        velocity = Velocity(self.rows, flow, accuracy, start)
        steps = follow(
            velocity,
            np.array(times, float),
            lambda t, y: stop(t, velocity.unpack(y)),
            self.events,
            self.events.breaks,
            is_dense=True,
        )
        return Path(steps, velocity)

    def entry_sizes(self, along: np.ndarray, across: np.ndarray, state: State) -> np.ndarray:
        """One for each entry, from one for each row's coordinates and one for its scatter."""
        largest = np.abs(state.scalars).max(-1, initial=0, keepdims=True)
        scalars = np.broadcast_to(np.where(largest == 0, 1.0, largest), state.scalars.shape)
        coordinates = np.broadcast_to(along[..., None], state.coordinates.shape)
        return self.pack(State(coordinates, across[..., None] * across[..., None, :], scalars))

    def scales(self, state: State) -> np.ndarray:
        """The change of each entry that would change the error, or the rule's averages, wholly."""
        gaps = np.fmax(self.rows.gaps(state), 1e-60)
        return self.entry_sizes(gaps, np.sqrt(state.spread + 0.01 * gaps**2), state)

    def blur(self, accuracy: Accuracy, state: State) -> float:
        """The share of the averages that is rounding, where the student is close to its teacher."""
        ratio = over(
            np.sqrt(state.Q[self.rows.leaders]), np.fmax(self.rows.gaps(state), 1e-60)
        ).max()
        noise = accuracy.noise_rounding / 100 + accuracy.least_gap**2
        return float(accuracy.rounding * ratio + noise * ratio**2)


def central_differences(
    function: Callable[[np.ndarray], np.ndarray], y: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """The Jacobian, with a step for each entry."""
    return np.stack([function(y + s) - function(y - s) for s in np.diag(steps)], -1) / (2 * steps)
