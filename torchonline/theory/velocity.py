"""The ODE as a function of one flat vector, and the scale on which each entry has to be right."""

from dataclasses import replace

import numpy as np

from ..dynamics.layout import Role
from ..dynamics.measures import learner_state
from ..dynamics.model import Model
from ..dynamics.state import State, dot, scaled
from .averages.base import Accuracy
from .distance import Distance, over
from .flow import Flow

# A row that shrinks without end is held near this squared length, and its exponent has the rest.
LEAST_Q = 1e-200
HELD_BELOW = 1e-190  # a row that is pushed above this has forgotten how short it was
_WEAKEST = -60.0  # the log of a held unit's length over that of its committee's longest
_SHORT = 1e-3  # of the starting Q
_Q_OF_ZERO = 1e-60
_FASTEST_GROWTH = 1e12
_SCALE_OF_ZERO = 1e-6


class Rows:
    """What each row of the ODE is to the learners. A velocity or an average follows its student."""

    pace = 1.0  # how much faster than under white inputs they may move

    def __init__(self, model: Model, fixed: np.ndarray, start: State) -> None:
        self.model, count, seen = model, len(start.coordinates), self.seen(start)
        self.distances = [
            Distance(learner.student, model.task, fixed, learner_state(model, seen, index))
            for index, learner in enumerate(model.learners)
        ]
        self.leaders, self.owners = np.arange(count), np.full(count, -1)
        self.is_angle, self.is_spherical, self.may_vanish = np.zeros((3, count), bool)
        # Units of one committee, of which one ceases to matter as it vanishes.
        self.share_output = np.eye(count, dtype=bool)
        for (role, index), rows in model.row_places.items():
            if role is not Role.TEACHER:
                network = model.learners[index].student
                if network.readout is not None and network.activation in ("linear", "erf", "relu"):
                    self.share_output[np.ix_(rows, rows)] = True
                self.leaders[rows], self.owners[rows] = (
                    model.row_places[Role.STUDENT, index],
                    index,
                )
                self.is_angle[rows] = self.distances[index].is_angle
                is_spherical = model.learners[index].student.spherical
                self.is_spherical[rows] = is_spherical and role is Role.STUDENT
                self.may_vanish[rows] = not is_spherical
        self._starting_Q = self.whole(start).Q

    def seen(self, state: State) -> State:
        """A state of the ODE as the inputs see it. Only a covariance makes a difference."""
        return state

    def whole(self, state: State) -> State:
        """Likewise, with its Euclidean overlaps."""
        return state

    def gaps(self, state: State) -> np.ndarray:
        """How far each row's student is from making no error, and never more than its length."""
        gaps = np.sqrt(state.Q)
        for index, distance in enumerate(self.distances):
            rows, own = self.model.rows_of(index), learner_state(self.model, state, index)
            gaps[..., rows] = np.minimum(distance.of_rows(own), gaps[..., rows])
        return gaps[..., self.leaders]

    def longest_Q(self, state: State) -> np.ndarray:
        """For each row, that of its student unit, or of the longest in that unit's committee."""
        return (self.share_output * self.whole(state).Q[..., None, self.leaders]).max(-1)

    def on_spheres(self, state: State) -> State:
        """With spherical students at their starting lengths."""
        if not self.is_spherical.any():
            return state
        ratios = np.sqrt(over(self._starting_Q, self.whole(state).Q))
        moved = scaled(state, np.where(self.is_spherical, ratios, 1))
        return replace(moved, exponents=state.exponents)


class Velocity:
    """dy/dt. y holds the coordinates, the scatter's upper triangle, θ if it moves, and log scales.

    Each row is stored divided by its scale. The scale stays near 1 until the row has lost most of
    its length, and then takes over the change of length. So an exponential decay is a straight
    line, which takes few steps. Below `LEAST_Q` the rest of a log scale is the row's exponent.
    """

    def __init__(self, rows: Rows, flow: Flow, accuracy: Accuracy, start: State) -> None:
        self.accuracy, self.rows, self.flow = accuracy, rows, flow
        self._count = count = len(start.coordinates)
        self.upper = np.triu_indices(count)
        self._split = start.coordinates.size
        slots = np.empty((count, count), dtype=int)
        slots[self.upper] = slots.T[self.upper] = np.arange(len(self.upper[0]))
        nodes = np.arange(start.scatter.size // count**2).reshape(*start.scatter.shape[:-2], 1, 1)
        self._slots = self._split + slots + nodes * len(self.upper[0])
        self._usual_Q = Q = rows.whole(start).Q[rows.leaders]
        Q[Q == 0] = _Q_OF_ZERO
        self._short_Q = _SHORT * Q * rows.may_vanish
        logs = np.zeros(count) if start.exponents is None else start.exponents
        self._least_logs = np.where(logs < 0, 0, np.log(np.minimum(LEAST_Q / Q, 1)) / 2)
        self._has_spheres = bool(rows.is_spherical.any())
        owners = rows.owners[:, None]
        self._between = accuracy.between * (
            (owners != owners.T) & (np.minimum(owners, owners.T) >= 0)
        )
        self._frozen = None if rows.model.trains_readout else start.scalars
        self.start = self.pack(start, logs, None)

    def pack(self, state: State, logs: np.ndarray, scales: np.ndarray | None) -> np.ndarray:
        coordinates, scatter = state.coordinates, state.scatter
        if scales is not None:
            column = scales[:, None]
            coordinates, scatter = coordinates / column, scatter / (column * scales)
        rows = coordinates.ravel(), scatter[..., *self.upper].ravel()
        return np.concatenate([*rows, state.scalars if self._frozen is None else [], logs])

    def scales(self, y: np.ndarray) -> np.ndarray:
        logs = y[..., -self._count :]
        return np.exp(logs - self._exponents(logs))

    def _exponents(self, logs: np.ndarray) -> np.ndarray:
        """The units of a committee keep their relative lengths, as far as those matter."""
        below = logs - self._least_logs
        if not np.count_nonzero(below < 0):
            return np.zeros_like(logs)
        longest = np.where(self.rows.share_output, below[..., None, :], -np.inf).max(-1)
        return np.minimum(np.minimum(longest, 0), below - _WEAKEST)

    def with_exponents(self, y: np.ndarray) -> State:
        """`unpack`, with the rows' true lengths."""
        state, exponents = self.unpack(y), self._exponents(y[..., -self._count :])
        is_held = self.rows.longest_Q(state) < HELD_BELOW
        return replace(state, exponents=np.where(is_held, exponents, 0))

    def settled(self, y: np.ndarray) -> np.ndarray | None:
        """The same state with new scales, if a row that has an exponent is no longer held."""
        if not (exponents := self._exponents(logs := y[-self._count :])).any():
            return None
        Q = self.rows.longest_Q(state := self.unpack(y))
        if not (is_free := (exponents < 0) & (Q >= HELD_BELOW)).any():
            return None
        logs = np.where(is_free, np.log(np.minimum(Q / self._usual_Q, 1)) / 2, logs)
        return self.pack(state, logs, self.scales(logs))

    def _scales_if_any(self, y: np.ndarray) -> np.ndarray | None:
        """None while they are all 1, as they are on most curves."""
        return self.scales(y) if np.count_nonzero(y[..., -self._count :]) else None

    def unpack(self, y: np.ndarray) -> State:
        """Leading axes of `y` are a batch."""
        coordinates = y[..., : self._split].reshape(*y.shape[:-1], self._count, -1)
        if self._frozen is None:
            scalars = y[..., self._slots.flat[-1] + 1 : -self._count]
        else:
            scalars = self._frozen if y.ndim == 1 else self._frozen + 0 * y[..., :1]
        state, scales = (
            State(coordinates.copy(), y[..., self._slots], scalars),
            self._scales_if_any(y),
        )
        return state if scales is None else scaled(state, scales)

    def seen(self, y: np.ndarray) -> State:
        return self.rows.seen(self.unpack(y))

    def __call__(self, t: float, y: np.ndarray) -> np.ndarray:
        state, leaders = self.unpack(y), self.rows.leaders
        whole = self.rows.whole
        Q = (own := whole(state)).Q
        if np.count_nonzero(np.inf > Q) < Q.size:
            return np.full_like(y, np.nan)
        rates, logs = self.flow(t, state), np.zeros(self._count)
        if self._has_spheres:
            rates = shrunk(rates, state, growth(own, whole(rates), Q) * self.rows.is_spherical)
        exponents = self._exponents(y[-self._count :])
        if np.count_nonzero(Q[leaders] < self._short_Q) or np.count_nonzero(exponents):
            led, rate = self.rows.longest_Q(state), growth(own, whole(rates), Q)[leaders]
            # The scale takes over with many derivatives, which a method of high order needs.
            logs = rate * (1 - over(led, self._short_Q)).clip(0) ** 8 * (self._short_Q > 0)
            # Fast growth is left to the coordinates, in which it is not singular.
            logs /= 1 + logs.clip(0) ** 2
            # A held row's own growth repays its exponent. A push from outside is far faster.
            repaid = np.where((led < HELD_BELOW) & (rate < _FASTEST_GROWTH), rate, 0)
            logs = np.where(exponents < 0, repaid, logs)
            rates = shrunk(rates, state, logs)
        return self.pack(rates, logs, self._scales_if_any(y))

    def tolerances(self, y: np.ndarray, relative: float) -> np.ndarray:
        """The change of each entry of `y` that moves eps_g or Q by the share `relative`."""
        logs = (relative + self.accuracy.rounding) * (1 - self._exponents(y[-self._count :]))
        return self.pack(self._tolerances(self.unpack(y), relative), logs, self.scales(y))

    def _tolerances(self, state: State, relative: float) -> State:
        accuracy, rows = self.accuracy, self.rows
        lengths = np.sqrt(state.Q)[rows.leaders]
        roundoff = max(accuracy.rounding, accuracy.noise_rounding)
        gaps = rows.gaps(state) + (roundoff + accuracy.least_gap) * lengths
        gaps = np.where(lengths == 0, _SCALE_OF_ZERO, gaps)
        # A unit that vanishes still meets the rounding of its committee's whole output.
        lengths = (rows.share_output * lengths).max(1)
        errors, spreads = relative * gaps + roundoff * lengths, np.sqrt(state.spread)
        scatter = np.outer(errors, gaps) + relative * np.abs(state.scatter)
        scatter += accuracy.noise_rounding * np.outer(lengths, lengths)
        scatter += self._between * np.outer(gaps + spreads, gaps + spreads)
        # An angle does not depend on the row's length.
        coordinates = errors[:, None] + relative * rows.is_angle[:, None] * np.abs(
            state.coordinates
        )
        scalars = np.ones_like(state.scalars)  # a batch's sums are 0 all along the ODE
        for index, distance in enumerate(rows.distances if self._frozen is None else ()):
            own = learner_state(rows.model, state, index)
            size = np.abs(own.scalars).max(initial=0)
            gap = distance.of_scalars(own) if size else _SCALE_OF_ZERO
            scalars[rows.model.scalars_of(index)] = relative * gap + roundoff * size
        return State(coordinates, (scatter + scatter.T) / 2, scalars)


def growth(state: State, rates: State, Q: np.ndarray) -> np.ndarray:
    """d log l/dt of each row."""
    spreading = rates.scatter.diagonal(0, -2, -1)
    return over(dot(rates.coordinates, state.coordinates) + spreading / 2, Q)


def shrunk(rates: State, state: State, shrinkage: np.ndarray) -> State:
    """The rates, if each row also shrinks at this one."""
    column = shrinkage[..., None]
    scatter = rates.scatter - (column + column.mT) * state.scatter
    return State(rates.coordinates - column * state.coordinates, scatter, rates.scalars)
