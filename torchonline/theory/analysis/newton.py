"""Newton's method for a fixed point of the equations, and the eigenvalues there.

SciPy's root finders cannot keep the scatter positive semidefinite, and many fixed points lie on
that boundary, or on a whole line of others.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..._support.division import safe_divide
from ...dynamics.layout import Role
from ...dynamics.state import State, squares
from ..coordinates import Coordinates
from ..distance import along_and_across, unit_rows
from ..equations import Equations
from ..jacobian import LEAST_SCATTER, jacobian

NEUTRAL = 1e-6  # an eigenvalue below this share of the rule's own rate counts as 0
# Shares of that rate too: what a state's own error adds to an eigenvalue, and a large error.
_ZERO_EIGENVALUE_SHARE, _ROUGH = 1e-8, 1e-4
_ITERATIONS = 40
_ALIGNED, _SMALL_ANGLE, _TINY_ANGLE = 1e-5, 1e-5, 1e-11  # angles from the teacher
COST_OF_EIGENVALUES = 0.05  # times the cube of their number


@dataclass(frozen=True)
class FixedPoint:
    """A state at which the equations rest, with their linearisation there."""

    equations: Equations
    state: State
    # The eigenvalues a of the Jacobian of `rhs`, by falling `growth`. A map has μ = 1 + period a.
    eigenvalues: np.ndarray
    errors: np.ndarray  # of each eigenvalue, from taking differences
    rate: float  # how fast the rules act here; see `own_rates`
    # For a sign student on its teacher, whose eigenvalues may all be 0: d ln θ/dt over the angle θ.
    escape: float | None = None
    next_state: State | None = None  # after one more step, which an angle feels as its square root

    @property
    def period(self) -> float:
        return self.equations.period / self.equations.time_unit

    @property
    def growth(self) -> np.ndarray:
        """Positive for each mode that grows: Re a, or for a map (|μ| − 1)/period."""
        a, period = self.eigenvalues, self.period
        return (2 * a.real + period * np.abs(a) ** 2) / (1 + np.abs(1 + period * a))

    @property
    def exponents(self) -> np.ndarray:
        """The eigenvalues per unit of time: a, or for a map ln μ/period."""
        a, period = self.eigenvalues, self.period
        if not period:
            return a
        angles = np.angle(1 + period * a)
        return np.log1p(np.fmax(period * self.growth, -1)) / period + 1j * (angles / period)

    def with_modes(self, exponents: np.ndarray) -> "FixedPoint":
        """A copy with further modes, which change at these rates, and with all in their order."""
        period = self.period
        further = np.expm1(period * exponents) / period if period else exponents
        values, errors = np.r_[self.eigenvalues, further], np.r_[self.errors, 0 * exponents]
        order = np.lexsort((-values.imag, -replace(self, eigenvalues=values).growth))
        return replace(self, eigenvalues=values[order], errors=errors[order])

    @property
    def is_neutral(self) -> np.ndarray:
        return np.abs(self.eigenvalues) <= NEUTRAL * self.rate + 2 * self.errors

    def instability(self, neutral_modes: int | None = None) -> float:
        """Positive if the state is unstable. That many of the smallest eigenvalues are left out."""
        count = int(self.is_neutral.sum()) if neutral_modes is None else neutral_modes
        others = self.growth[np.argsort(np.abs(self.eigenvalues))[count:]]
        escapes = [self.escape] if count and self.escape is not None else []
        return float(max([*others, *escapes], default=0.0))

    @property
    def is_stable(self) -> bool:
        return self.instability() <= NEUTRAL * self.rate

    def verdict(self, error: float) -> bool | None:
        """Whether the state is stable, if eigenvalues with this error tell; otherwise None."""
        if (self.growth > max(error, NEUTRAL * self.rate)).any():
            return False
        # An eigenvalue counts as 0 only if it may be 0, and is known closely.
        is_zero = np.abs(self.eigenvalues) <= error + _ZERO_EIGENVALUE_SHARE * self.rate
        is_zero &= error <= _ROUGH * self.rate
        return self.is_stable if (is_zero | (self.growth < -error)).all() else None


def mismatch(eigenvalues: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The distance from each eigenvalue to the nearest of the others."""
    return np.abs(eigenvalues[:, None] - others).min(1)


def distance(coordinates: Coordinates, a: State, b: State) -> float:
    """How far apart two states are, relative to the size of the larger."""
    first, second = coordinates.seen(a), coordinates.seen(b)
    size = np.fmax(coordinates.row_sizes(first), coordinates.row_sizes(second))
    parts = [
        (coordinates.pack(a) - coordinates.pack(b)) / coordinates.entry_sizes(size, size, a),
        # Many modes may each move a little.
        (first.coordinates - second.coordinates) / size[:, None],
        (first.scatter - second.scatter) / np.outer(size, size),
        (np.sqrt(first.spread) - np.sqrt(second.spread)) / size * coordinates.is_angle,
    ]
    return float(np.max([np.abs(part).max() for part in parts]))


def own_rates(equations: Equations, state: State) -> np.ndarray:
    """How fast each learner's rule moves a student near this state."""
    coordinates, model = equations.coordinates, equations.model
    size, variance = coordinates.row_sizes(coordinates.seen(state)), coordinates.mean_variance
    aside = coordinates.seen(coordinates.with_scatter(state, 0.1 * size**2))
    moments, own = equations.seen_moments(0.0, aside), size[model.student_rows]
    parts = (
        variance * np.abs(moments.drift).max(1) / own,
        variance * np.abs(moments.response.diagonal(model.student_rows.start)),
        (variance / own) ** 2 * moments.noise.diagonal(),
        0 * own if moments.mixing is None else np.abs(moments.mixing).max(1),
    )
    rates = np.full(len(model.learners), model.task.drift)
    np.maximum.at(rates, coordinates.owners[model.student_rows], np.max(parts, 0))
    return equations.time_unit * rates


def newton(equations: Equations, state: State, reach: float) -> FixedPoint | None:
    """The fixed point near `state`, or None if there is none within the `distance` `reach`."""
    coordinates, has_angles = equations.coordinates, equations.coordinates.is_angle.any()
    first = state = coordinates.rescaled(state)
    rate, change = float(own_rates(equations, state).max()), np.inf
    for _ in range(_ITERATIONS):
        state = _snapped_to_teacher(equations, _tidied(coordinates, state), rate)
        if change > 1e-2:  # later, the errors of new sample points would keep it from settling
            smooth = equations.near(0.0, state)
        y, scales, roughness = coordinates.pack(state), coordinates.sizes(state), smooth.roughness
        velocity, tangents = smooth.rhs(0.0, y) / scales, _tangents(coordinates, state, scales)
        linearised = partial(_reduced_jacobian, smooth, state, scales, tangents)
        if is_fresh := change > 1e-4 or has_angles:
            A = linearised(1)
        if not (np.isfinite(A).all() and np.isfinite(velocity).all()):
            return None
        rate = rate or float(np.abs(A).max())  # where only scalars move
        # A very long implicit step. Unlike Newton's own, it does not slide along a neutral line.
        shift = (0.1 * NEUTRAL * rate or 1.0) * np.eye(len(A))
        step = tangents @ np.linalg.solve(shift - A, tangents.T @ velocity)
        before, change = change, np.abs(step).max()
        noise = (100 if change >= 0.9 * before else 10) * roughness * rate
        is_falling = has_angles and change > 0.1 * _least_scatter(coordinates, state)
        if (change < 1e-10 + roughness and not is_falling) or np.abs(velocity).max() <= noise:
            both = A if is_fresh else linearised(1), linearised(2)
            beyond = _tidied(coordinates, coordinates.unpack(y + scales * step))
            return _linearised_at(equations, state, beyond if change < 1e-6 else None, both, rate)
        state = _tidied(coordinates, coordinates.unpack(y + scales * step / max(1, 2 * change)))
        moved = np.abs((coordinates.pack(state) - y) / scales).max()
        if (change > 1e-6 and moved < 1e-3 * change) or distance(coordinates, first, state) > reach:
            return None
    return None


def _linearised_at(
    equations: Equations,
    state: State,
    next_state: State | None,
    jacobians: tuple[np.ndarray, np.ndarray],
    rate: float,
) -> FixedPoint | None:
    """The fixed point, from two estimates of its Jacobian."""
    coordinates = equations.coordinates
    equations.budget.spend(2 * COST_OF_EIGENVALUES * len(jacobians[0]) ** 3)
    found, other = map(np.linalg.eigvals, jacobians)
    if next_state is not None and not coordinates.is_angle.any():  # it matters to a tiny error
        state = next_state
    escape = None
    if (aligned := _aligned_rows(coordinates, state)).any():
        is_exact = not coordinates.seen(state).spread[aligned].any()
        if is_exact and _turning(equations, state, aligned, _TINY_ANGLE) > rate:
            return (
                None  # differences are too long to see that it repels, and give false eigenvalues
            )
        # The square of a batch's mean step adds a share of about the angle times the period.
        angle = _SMALL_ANGLE / (1 + equations.period * coordinates.pace)
        escape = _turning(equations, state, aligned, angle) / angle
    errors = mismatch(found, other)
    point = FixedPoint(equations, state, found.astype(complex), errors, rate, escape, next_state)
    return point.with_modes(np.empty(0))


def _least_scatter(coordinates: Coordinates, state: State) -> float:
    """The smallest scatter of a row that is not 0, over the row's squared size."""
    seen = coordinates.seen(state)
    return float(
        np.where(seen.spread > 0, seen.spread / coordinates.row_sizes(seen) ** 2, np.inf).min()
    )


def _tidied(coordinates: Coordinates, state: State) -> State:
    """The state with no negative eigenvalue in a scatter, and with 0 in the place of rounding."""
    sizes = coordinates.unpack_change(coordinates.sizes(state))
    values, vectors = np.linalg.eigh(safe_divide(state.scatter, sizes.scatter))
    scatter = state.scatter
    # A batch's sums, which are 0, account for the first eigenvalues.
    if (values[..., coordinates.packed_rows] < LEAST_SCATTER).any() or values.min() < 0:
        values = np.where(values < LEAST_SCATTER, 0, values)
        scatter = (vectors * values[..., None, :]) @ vectors.mT * sizes.scatter
    along = state.coordinates * (np.abs(state.coordinates) > 1e-13 * sizes.coordinates)
    # Otherwise rounding would give a vanished unit a direction.
    seen = coordinates.seen(state)
    along[1e-20 * coordinates.row_sizes(seen) ** 2 > seen.Q] = 0
    scalars, readouts = state.scalars.copy(), coordinates.model.readout_entries
    scalars[readouts] *= np.abs(scalars[readouts]) > 1e-10 * np.abs(sizes.scalars[readouts])
    return coordinates.rescaled(State(along, scatter, scalars))


def _tangents(coordinates: Coordinates, state: State, scales: np.ndarray) -> np.ndarray:
    """Orthonormal columns: the changes, in units of `scales`, that keep every held length."""
    from scipy.linalg import null_space

    if not len(held := np.unique(coordinates.leaders[coordinates.is_held])):
        return np.eye(coordinates.size)
    growth = coordinates.growth(coordinates.unpack_change(np.diag(scales)), state)
    return null_space(growth[:, held].T)


def _reduced_jacobian(
    equations: Equations, state: State, scales: np.ndarray, tangents: np.ndarray, stretch: float
) -> np.ndarray:
    A = jacobian(equations, 0.0, state, stretch) * scales / scales[:, None]
    return tangents.T @ A @ tangents if equations.coordinates.is_held.any() else A


# A sign student on its teacher. The rates there are powers of the angle, which differences and
# Newton's method resolve badly.


def _aligned_rows(coordinates: Coordinates, state: State) -> np.ndarray:
    """Which rows are sign students that point along the teacher, with no velocity or average."""
    model, seen = coordinates.model, coordinates.seen(state)
    aligned = np.zeros(coordinates.rows, bool)
    for index in np.unique(coordinates.owners[coordinates.is_angle]).tolist():
        if not any((role, index) in model.row_places for role in (Role.VELOCITY, Role.AVERAGE)):
            rows, truth = model.rows_of(index), coordinates.fixed[model.task.truth_rows]
            along, across = along_and_across(seen.part(rows, slice(0)), unit_rows(truth))
            aligned[rows] = (across < _ALIGNED * along).all()
    return aligned


def _snapped_to_teacher(equations: Equations, state: State, rate: float) -> State:
    """The state with its aligned rows exactly on the teacher, if they would stay there."""
    coordinates, truth = equations.coordinates, equations.model.task.truth_rows
    if not (aligned := _aligned_rows(coordinates, state)).any():
        return state
    directions = coordinates.teachers[truth] / np.sqrt(squares(coordinates.fixed[truth]))[:, None]
    along, lengths = state.coordinates.copy(), np.sqrt(coordinates.seen(state).Q[aligned])
    along[aligned] = lengths[:, None] * np.resize(directions, along[aligned].shape)
    there = State(along, state.scatter * np.outer(~aligned, ~aligned), state.scalars)
    there = coordinates.rescaled(there)
    rates = equations.rhs(0.0, coordinates.pack(there)) / coordinates.sizes(there)
    own = coordinates.unpack_change(np.abs(rates))
    fastest = max(own.coordinates[aligned].max(), own.scatter[..., aligned, :].max())
    stays = fastest < 1e-12 * rate and _turning(equations, there, aligned, _TINY_ANGLE) <= rate
    return there if stays else state


def _turning(equations: Equations, state: State, aligned: np.ndarray, angle: float) -> float:
    """The largest d ln θ/dt of the aligned rows, if each is at the angle θ from the teacher.

    At a tiny angle it tells whether the noise wins, as that of a perceptron on a sphere does.
    """
    coordinates = equations.coordinates
    on_teacher = replace(state, scatter=state.scatter * np.outer(~aligned, ~aligned))
    variances = aligned * angle**2 * coordinates.seen(state).Q
    aside = coordinates.rescaled(coordinates.with_scatter(on_teacher, variances))
    rates = equations.rates(0.0, aside)
    spreading = coordinates.euclidean(rates).scatter.diagonal()
    turning = safe_divide(spreading, 2 * coordinates.euclidean(aside).spread)
    return float((turning - coordinates.growth(rates, aside))[aligned].max())
