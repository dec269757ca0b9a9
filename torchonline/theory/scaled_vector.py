"""The vector that the ODE solver works on, in which a vanishing row keeps its digits."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .._support.division import safe_divide
from ..dynamics.state import State, scaled, squares
from .averages.base import Accuracy
from .coordinates import LEAST_Q, shrunk
from .equations import Equations

HELD_BELOW = 1e-190  # a row that is pushed above this Q has forgotten how short it was
_WEAKEST = -60.0  # the log of a held unit's length over that of its committee's longest
_SHORT = 1e-3  # of the usual Q
_Q_OF_ZERO = 1e-60
_FASTEST_GROWTH = 1e12


class ScaledVector:
    """The packed state with each row divided by a scale, and then the scales' logarithms.

    A scale stays near 1 until its row has lost most of its length, and then takes over the change
    of length. So an exponential decay is a straight line, which takes few steps. Below `LEAST_Q`
    the rest of a logarithm is the row's exponent, as in `State`.

    Its `slope` comes from `free_rates`: the state's rates before any row is rescaled.
    """

    def __init__(
        self,
        equations: Equations,
        start: State,
        free_rates: Callable[[float, State], State],
        accuracy: Accuracy,
    ) -> None:
        self.equations, self.free_rates, self.accuracy = equations, free_rates, accuracy
        self.coordinates = coordinates = equations.coordinates
        self._count = coordinates.rows
        # A long row that comes to rest on its teacher must not get a scale, whose rounding would
        # swamp its error.
        teacher_Q = squares(equations.model.task.teacher_coordinates).max(initial=0) or np.inf
        most = np.where(coordinates.is_sign, np.inf, teacher_Q)
        self._usual_Q = Q = np.minimum(coordinates.leading_Q(start), most)
        Q[Q == 0] = _Q_OF_ZERO
        self._short_Q = _SHORT * Q * coordinates.may_vanish
        logs = np.zeros(self._count) if start.exponents is None else start.exponents
        self._least_logs = np.where(logs < 0, 0, np.log(np.minimum(LEAST_Q / Q, 1)) / 2)
        self.start = self.pack(start, logs, None)
        self._zeros = np.zeros(self._count)
        self._uses_scales = self.needs_scales(self.start)

    def pack(self, state: State, logs: np.ndarray, scales: np.ndarray | None) -> np.ndarray:
        if scales is not None:
            column = scales[:, None]
            scatter = state.scatter / (column * scales)
            state = State(state.coordinates / column, scatter, state.scalars)
        return self.coordinates.pack(state, logs)

    def unpack(self, y: np.ndarray) -> State:
        """The state, without its exponents. Leading axes of `y` are a batch."""
        state, scales = self.coordinates.unpack_change(y), self._scales_if_any(y)
        return state if scales is None else scaled(state, scales)

    def seen(self, y: np.ndarray) -> State:
        return self.coordinates.seen(self.unpack(y))

    def with_exponents(self, y: np.ndarray) -> State:
        """`unpack`, with the exponents that give the rows their true lengths."""
        state, exponents = self.unpack(y), self._exponents(y[..., -self._count :])
        if np.count_nonzero(exponents):
            exponents = np.where(self.coordinates.longest_Q(state) < HELD_BELOW, exponents, 0)
        return replace(state, exponents=exponents)

    def scales(self, y: np.ndarray) -> np.ndarray:
        logs = y[..., -self._count :]
        return np.exp(logs - self._exponents(logs))

    def _scales_if_any(self, y: np.ndarray) -> np.ndarray | None:
        """None while the scales are all 1, as they are on most curves."""
        return self.scales(y) if np.count_nonzero(y[..., -self._count :]) else None

    def _exponents(self, logs: np.ndarray) -> np.ndarray:
        """The units of a committee keep their relative lengths, as far as those matter."""
        below = logs - self._least_logs
        if not np.count_nonzero(below < 0):
            return np.zeros(logs.shape)
        longest = np.where(self.coordinates.share_output, below[..., None, :], -np.inf).max(-1)
        return np.minimum(np.minimum(longest, 0), below - _WEAKEST)

    def needs_scales(self, y: np.ndarray) -> bool:
        """Whether a row is short or has been. On most curves none ever is."""
        if np.count_nonzero(y[-self._count :]):
            return True
        Q = self.coordinates.leading_Q(self.coordinates.unpack_change(y))
        return bool(np.count_nonzero(self._short_Q > Q))

    def settled(self, y: np.ndarray) -> np.ndarray | None:
        """The vector from which the solver must start again, if dy/dt changes its form at `y`.

        Call it before each step. That happens where the scales come into use, and where a row that
        has an exponent has grown long again.
        """
        did_use, self._uses_scales = self._uses_scales, self.needs_scales(y)
        if not (did_use and self._uses_scales):
            return y if self._uses_scales else None
        if not np.count_nonzero(exponents := self._exponents(logs := y[-self._count :])):
            return None
        Q = self.coordinates.longest_Q(state := self.unpack(y))
        if not (is_free := (exponents < 0) & (Q >= HELD_BELOW)).any():
            return None
        logs = np.where(is_free, np.log(np.minimum(Q / self._usual_Q, 1)) / 2, logs)
        return self.pack(state, logs, self.scales(logs))

    def slope(self, t: float, y: np.ndarray) -> np.ndarray:
        """dy/dt."""
        coordinates = self.coordinates
        state = coordinates.unpack_change(y)
        scales = self._scales_if_any(y) if self._uses_scales else None
        state = state if scales is None else scaled(state, scales)
        is_finite = scales is None and y.dot(y) < np.inf  # which is quicker to ask than Q
        if not (is_finite or coordinates.euclidean(state).Q.sum() < np.inf):
            return np.full_like(y, np.nan)
        rates = coordinates.along_spheres(self.free_rates(t, state), state)
        if not self._uses_scales:
            return coordinates.pack(rates, self._zeros)
        logs, exponents = self._zeros, self._exponents(y[-self._count :])
        is_short = coordinates.leading_Q(state) < self._short_Q
        if np.count_nonzero(is_short) or np.count_nonzero(exponents):
            longest = coordinates.longest_Q(state)
            rate = coordinates.growth(rates, state)[coordinates.leaders]
            # The scale takes over with many derivatives, which a method of high order needs.
            share = (1 - safe_divide(longest, self._short_Q)).clip(0) ** 8 * (self._short_Q > 0)
            logs = rate * share
            # Fast growth is left to the coordinates, in which it is not singular.
            logs /= 1 + logs.clip(0) ** 2
            # A row's own growth goes into its exponent. A push from outside is far faster.
            own = np.where((longest < HELD_BELOW) & (rate < _FASTEST_GROWTH), rate, 0)
            logs = np.where(exponents < 0, own, logs)
            rates = shrunk(rates, state, logs)
        return self.pack(rates, logs, scales)

    def slopes(self, t: float, packed: np.ndarray) -> np.ndarray:
        """`slope` without the scales, for many packed states. The rates must be vectorised."""
        coordinates = self.coordinates
        state = coordinates.unpack_change(packed)
        return coordinates.pack(coordinates.along_spheres(self.free_rates(t, state), state))

    def tolerances(self, y: np.ndarray, relative: float) -> np.ndarray:
        """The change of each entry of `y` that moves eps_g or Q by the share `relative`."""
        state, scales = self.coordinates.unpack_change(y), self._scales_if_any(y)
        logs = self._zeros + (relative + self.accuracy.rounding)
        if scales is not None:
            state, logs = scaled(state, scales), logs * (1 - self._exponents(y[-self._count :]))
        return self.pack(self.coordinates.tolerances(state, self.accuracy, relative), logs, scales)
