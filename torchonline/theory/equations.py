"""A model's equations for N → ∞. `solve`, the trainer and every analysis use these.

One example at a time gives an ODE. Batches give a map, with a `period`.
"""

import copy
import math
from bisect import bisect, bisect_left
from collections.abc import Callable
from itertools import pairwise
from typing import Self

import numpy as np

from .._support.division import safe_divide
from ..dynamics.divergence import diverged_since
from ..dynamics.model import Model
from ..dynamics.state import State
from .averages.base import Accuracy, Averages, Moments
from .averages.method import AveragingMethod, ModelAverages, probes_of
from .budget import Budget
from .coordinates import Coordinates, WhiteCoordinates
from .events import Events
from .modal.coordinates import ModeCoordinates
from .rounding import rounding_of
from .step import MeanStep, added, multiplied
from .trajectory import TheoryState
from .twins import Twins

_PIECE = 0.01  # of a batch, as a share of the time in which the teacher or a schedule changes


class Equations:
    """The equations from `start`, for the times in `time_range`.

    They can be evaluated once they have averages: `using(averaging().build())`. That method, and
    the others that return `Equations`, make cheap copies.

    Args:
        method: "auto", "analytic" or "numeric", as for `solve`.
        kind: the form of the coordinates, if it is not the one that the inputs call for.
        is_minimal: see `Coordinates`.
    """

    averages: ModelAverages
    seen_moments: Averages  # `averages`, as `adjusted` and `near` have changed them
    accuracy: Accuracy
    roughness: float  # the relative noise of the averages, once they are taken `near` a state
    time_unit = 1.0  # the rates are per this much of t

    def __init__(
        self,
        model: Model,
        start: TheoryState,
        time_range: tuple[float, float],
        budget: Budget,
        method: str = "auto",
        kind: type[Coordinates] | None = None,
        is_minimal: bool = False,
    ) -> None:
        self.model, self.budget, self.method = model, budget, method
        kind = kind or (WhiteCoordinates if model.inputs.spectrum is None else ModeCoordinates)
        self.coordinates = coordinates = kind(model, start, budget, is_minimal)
        self.step = MeanStep(model, coordinates.rows)
        self.period = model.batch_size / model.size if model.batch_size > 1 else 0.0
        seen = coordinates.seen(coordinates.start)
        self.probes = probes_of(model, coordinates.fixed, seen, budget)
        self.events = Events(self.probes, *time_range)
        # No rule jumps in t between these.
        self.edges = [time_range[0], *self.events.breaks, time_range[1]]
        self.rounding = rounding_of(model, start)
        first = coordinates.euclidean(coordinates.start)
        self.twins = Twins(model, first, self.rounding, self.edges)
        self._diverged = diverged_since(model, seen)
        self._adjust: Callable[[Averages], Averages] = lambda averages: averages

    # Copies.

    def averaging(self, is_fine: bool = False, skipped: tuple[int, ...] = ()) -> AveragingMethod:
        fixed = self.coordinates.fixed
        return AveragingMethod(self.model, self.probes, fixed, self.method, is_fine, skipped)

    def using(self, averages: ModelAverages, accuracy: Accuracy | None = None) -> Self:
        """The equations with these averages, to be followed as closely as those hold."""
        other = copy.copy(self)
        other.averages, other.seen_moments = averages, self._adjust(averages)
        other.accuracy = self.coordinates.accuracy(accuracy or averages.accuracy)
        return other

    def adjusted(self, adjust: Callable[[Averages], Averages]) -> Self:
        """The equations with `adjust(averages)` in the place of their averages."""
        other = copy.copy(self)
        other._adjust = lambda averages: adjust(self._adjust(averages))
        other.seen_moments = adjust(self.seen_moments)
        return other

    def near(self, t: float, state: State) -> Self:
        """The equations with averages that are smooth around this state, for differences."""
        other = copy.copy(self)
        smooth, other.roughness = self.averages.near(t, self.coordinates.seen(state))
        other.seen_moments = self._adjust(smooth)
        return other

    def on(self, coordinates: Coordinates, time_unit: float = 1.0) -> Self:
        """The equations in other coordinates for the same teachers."""
        other = copy.copy(self)
        other.coordinates, other.time_unit = coordinates, time_unit
        return other

    # The right-hand side.

    def moments(self, t: float, state: State) -> Moments:
        return self.coordinates.moments(self.seen_moments, t, state)

    def free_rates(self, t: float, state: State) -> State:
        """`rates`, before the held rows are rescaled."""
        if self.period:
            return multiplied(self._free_change(t, state), self.time_unit / self.period)
        rates = self.step.rates(self.moments(t, state), state)
        return rates if self.time_unit == 1 else multiplied(rates, self.time_unit)

    def rates(self, t: float, state: State) -> State:
        """The state's derivative. With batches, its change in one batch over the `period`."""
        if self.period:
            return multiplied(self.batch_change(t, state), self.time_unit / self.period)
        return self.coordinates.along_spheres(self.free_rates(t, state), state)

    def rhs(self, t: float, y: np.ndarray) -> np.ndarray:
        """`rates` for the flat vector."""
        return self.coordinates.pack(self.rates(t, self.coordinates.unpack(y)))

    def length_rates(self, t: float, state: State) -> np.ndarray:
        """How fast the logarithm of each row's length would grow if it were not held."""
        if not self.period:
            return self.coordinates.growth(self.free_rates(t, state), state)
        growth = self.coordinates.growth(self._free_change(t, state), state, is_finite=True)
        return growth * self.time_unit / self.period

    # The map of batches. The weights stand still while a batch's sums gather, and then jump.

    def pieces(self, t: float, is_check: bool = False) -> int:
        """How many pieces a batch is cut into at this time. A check takes coarser ones."""
        rate = self.model.task.drift + ("t" in self.model.reads) / (1 + t)
        return math.ceil(self.period * rate / _PIECE) * (1 if is_check else 2) or 1

    def gathered(self, t: float, state: State, duration: float, pieces: int | None = None) -> State:
        """The state after the examples from `t` on for this duration, all of one batch."""
        step, pieces, drifts = self.step, pieces or self.pieces(t), bool(self.model.task.drift)
        breaks = self.events.breaks
        if pieces == 1 and not (drifts or breaks):
            return step.gathered(self.moments(t + duration / 2, state), state, duration)
        inside = breaks[bisect(breaks, t) : bisect_left(breaks, t + duration)]
        edges = sorted(
            {*(duration * (k / pieces) for k in range(pieces + 1)), *(x - t for x in inside)}
        )
        for first, last in pairwise(edges):
            half = (last - first) / 2
            state = added(state, step.drifting(state, half)) if drifts else state
            state = step.gathered(self.moments(t + first + half, state), state, 2 * half)
            state = added(state, step.drifting(state, half)) if drifts else state
        return state

    def after_batch(
        self, t: float, state: State, pieces: int | None = None, duration: float | None = None
    ) -> State:
        """The map. A batch that had begun before `t` has a shorter `duration` left."""
        full = self.gathered(t, state, duration or self.period, pieces)
        return self.coordinates.rescaled(self.step.emptied(added(full, self.step.passing_on(full))))

    def batch_change(self, t: float, state: State, pieces: int | None = None) -> State:
        """`after_batch` minus the state, with all its digits however small it is."""
        change = self._free_change(t, state, pieces)
        return self.coordinates.along_spheres(change, state, is_finite=True)

    def _free_change(self, t: float, state: State, pieces: int | None = None) -> State:
        full = self.gathered(t, state, self.period, pieces)
        change = self.step.emptied(self.step.passing_on(full))
        if not self.model.task.drift:
            return change
        return added(change, self.step.drifting(state, self.period))

    # Where the equations cease to be of use.

    def diverged(self, t: float, state: State) -> np.ndarray:
        """Which learners have diverged."""
        return self._diverged(t, self.coordinates.seen(state))

    def has_diverged(self, t: float, state: State) -> bool:
        return bool(self.diverged(t, state).any())

    def blur(self, state: State) -> float:
        """The share of the averages that is rounding, where a student is close to its teacher."""
        coordinates, accuracy, seen = self.coordinates, self.accuracy, self.coordinates.seen(state)
        gaps = np.fmax(coordinates.gaps(seen), 1e-60)
        ratio = safe_divide(np.sqrt(seen.Q[coordinates.leaders]), gaps).max()
        noise = accuracy.noise_rounding / 100 + accuracy.least_gap**2
        return float(accuracy.rounding * ratio + noise * ratio**2)
