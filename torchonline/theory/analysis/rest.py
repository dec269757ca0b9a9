"""Newton's method for a state at rest, and the eigenvalues there.

SciPy's root finders cannot keep the scatter positive semidefinite, and many steady states lie on
that boundary or on a whole line of others.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ...dynamics.state import State, squares
from ..averages.base import Averages
from ..averages.method import ModelAverages
from ..distance import along_and_across, over, unit_rows
from ..velocity import growth
from .system import System, central_differences

NEUTRAL = 1e-6  # of the rule's own rate: an eigenvalue that counts as 0
_NIL, _ROUGH = 1e-8, 1e-4  # of that rate: what a state's own error adds, and a large error
_ITERATIONS = 40
_LEAST_SCATTER = 1e-14  # over Q
_ALL_BUT, _SMALL_ANGLE, _TINY_ANGLE = 1e-5, 1e-3, 1e-11
# The slope at 0 of a s + b s^1.5 + c s², from its values at these s. Sign and ReLU units have such
# terms on the boundary.
_AHEAD = np.array([1.0, 4.0, 16.0])
_SLOPE = np.linalg.inv(_AHEAD[:, None] ** np.array([1, 1.5, 2]))[0]


class Rest(NamedTuple):
    state: State
    eigenvalues: np.ndarray  # the largest real part first
    errors: np.ndarray  # of each, from taking differences
    rate: float  # how fast the rule acts here
    # For a sign student on its teacher, whose eigenvalues may all be 0: d ln θ/dt over the angle θ.
    escape: float | None = None
    beyond: State | None = None  # after one more step, which an angle feels as its square root

    def with_modes(self, eigenvalues: np.ndarray) -> "Rest":
        values, errors = np.r_[self.eigenvalues, eigenvalues], np.r_[self.errors, 0 * eigenvalues]
        order = np.lexsort((-values.imag, -values.real))
        return self._replace(eigenvalues=values[order], errors=errors[order])

    @property
    def is_neutral(self) -> np.ndarray:
        return np.abs(self.eigenvalues) <= NEUTRAL * self.rate + 2 * self.errors

    def instability(self, neutral_modes: int) -> float:
        """Positive if it is unstable, where that many eigenvalues are 0 for every learning rate."""
        others = self.eigenvalues[np.argsort(np.abs(self.eigenvalues))[neutral_modes:]]
        return float(others.real.max()) if len(others) else self.escape or 0.0

    @property
    def is_stable(self) -> bool:
        return self.instability(int(self.is_neutral.sum())) <= NEUTRAL * self.rate

    def verdict(self, error: float) -> bool | None:
        """Whether it is stable, if eigenvalues with this error tell; otherwise None."""
        growth = self.eigenvalues.real
        if (growth > max(error, NEUTRAL * self.rate)).any():
            return False
        # An eigenvalue counts as 0 only if it may be 0, and is known closely.
        is_zero = np.abs(self.eigenvalues) <= error + _NIL * self.rate
        is_zero &= error <= _ROUGH * self.rate
        return self.is_stable if (is_zero | (growth < -error)).all() else None


def mismatch(eigenvalues: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The distance from each to the nearest of the others."""
    return np.abs(eigenvalues[:, None] - others).min(1)


def sizes(system: System, state: State) -> np.ndarray:
    """Of each row. Only for sign units does a student's own length set the scale."""
    lengths = np.sqrt(state.Q[system.rows.leaders])
    teacher = np.sqrt(squares(system.chart.fixed).max())
    return np.where(system.rows.is_angle & (lengths > 0), lengths, np.fmax(lengths, teacher or 1))


def distance(system: System, a: State, b: State) -> float:
    """Relative to the larger state's size."""
    size = np.fmax(sizes(system, a), sizes(system, b))
    apart = np.abs(system.pack(a) - system.pack(b)) / system.entry_sizes(size, size, a)
    widths = np.abs(np.sqrt(a.spread) - np.sqrt(b.spread)) / size * system.rows.is_angle
    return float(max(apart.max(), widths.max()))


def own_rate(system: System, averages: Averages, state: State) -> float:
    """How fast the rule moves a student near this one."""
    size = sizes(system, state)
    aside = State(state.coordinates, state.scatter + np.diag(0.1 * size**2), state.scalars)
    drift, response, noise, _, shrinkage = averages(0.0, aside)
    own = size[system.probe.rows, None]
    parts = drift / own, response, noise / own / own.T, shrinkage, system.model.task.drift
    return system.time_unit * max(float(np.abs(part).max()) for part in parts)


def come_to_rest(
    system: System, averages: ModelAverages, state: State, reach: float = np.inf
) -> Rest | None:
    """Newton's method from `state`. It gives up farther away than `reach`."""
    first = state = system.rescaled(state)
    rate, change = own_rate(system, averages, state), np.inf
    for _ in range(_ITERATIONS):
        state = _on_teacher(system, averages, _tidied(system, state), rate)
        size = sizes(system, state)
        if change > 1e-2:  # later, another cloud's own error would keep it from settling
            smooth, roughness = averages.near(0.0, state)
        y, scales = system.pack(state), system.entry_sizes(size, size, state)
        velocity = system.velocity(smooth, 0.0, y) / scales
        tangents = _tangents(system, state, scales)
        jacobian = partial(_reduced_jacobian, system, smooth, roughness, state, scales, tangents)
        if is_fresh := change > 1e-4 or system.rows.is_angle.any():
            A = jacobian(1)
        if not (np.isfinite(A).all() and np.isfinite(velocity).all()):
            return None
        # A very long implicit step. Unlike Newton's own, it does not slide along a neutral line.
        shift = (0.1 * NEUTRAL * rate or 1.0) * np.eye(len(A))
        step = tangents @ np.linalg.solve(shift - A, tangents.T @ velocity)
        before, change = change, np.abs(step).max()
        is_noise = (
            np.abs(velocity).max() <= (100 if change >= 0.9 * before else 10) * roughness * rate
        )
        is_falling = system.rows.is_angle.any() and change > 0.1 * _least_scatter(state, size)
        if (change < 1e-10 + roughness and not is_falling) or is_noise:
            found, other = map(np.linalg.eigvals, (A if is_fresh else jacobian(1), jacobian(2)))
            beyond = _tidied(system, system.unpack(y + scales * step)) if change < 1e-6 else None
            if beyond and not system.rows.is_angle.any():  # it matters to a tiny error
                state = beyond
            escape = _escape(system, averages, state)
            if (
                escape is not None
                and not state.spread.any()
                and _repels(system, averages, state, rate)
            ):
                return None  # differences are too long to see that, and give false eigenvalues
            rest = Rest(state, found.astype(complex), mismatch(found, other), rate, escape, beyond)
            return rest.with_modes(np.empty(0))
        state = _tidied(system, system.unpack(y + scales * step / max(1, 2 * change)))
        is_stuck = change > 1e-6 and np.abs((system.pack(state) - y) / scales).max() < 1e-3 * change
        if is_stuck or distance(system, first, state) > reach:
            return None
    return None


def _least_scatter(state: State, size: np.ndarray) -> float:
    """Of those that are not 0, over Q."""
    return float(np.where(state.spread > 0, state.spread / size**2, np.inf).min())


def _tidied(system: System, state: State) -> State:
    """With a scatter that has no negative eigenvalue, and with 0 in the place of rounding."""
    size = sizes(system, state)
    values, vectors = np.linalg.eigh(state.scatter / np.outer(size, size))
    scatter = state.scatter
    if values.min() < _LEAST_SCATTER:
        values = np.where(values < _LEAST_SCATTER, 0, values)
        scatter = (vectors * values) @ vectors.T * np.outer(size, size)
    coordinates = state.coordinates * (np.abs(state.coordinates) > 1e-13 * size[:, None])
    coordinates[1e-20 * size**2 > state.Q] = 0  # or rounding would give a vanished unit a direction
    return system.rescaled(State(coordinates, scatter, state.scalars))


def _tangents(system: System, state: State, scales: np.ndarray) -> np.ndarray:
    """Orthonormal columns: the changes, in units of `scales`, that keep every held length."""
    from scipy.linalg import null_space

    held = np.unique(system.rows.leaders[system.is_held])
    if not len(held):
        return np.eye(system.size)
    return null_space(growth(state, system.unpack_change(np.diag(scales)), state.Q)[:, held].T)


def _reduced_jacobian(
    system: System,
    averages: Averages,
    roughness: float,
    state: State,
    scales: np.ndarray,
    tangents: np.ndarray,
    stretch: float,
) -> np.ndarray:
    jacobian = _jacobian(system, averages, roughness, state, stretch)
    return tangents.T @ (jacobian * scales / scales[:, None]) @ tangents


def _jacobian(
    system: System, averages: Averages, roughness: float, state: State, stretch: float
) -> np.ndarray:
    """With steps that are `stretch` times the best ones."""
    velocity, y = partial(system.velocity, averages, 0.0), system.pack(state)
    size, widths = sizes(system, state), np.sqrt(state.spread)
    least = np.where(system.rows.is_angle, _LEAST_SCATTER, 1e-7) ** 0.5 * size
    gaps, is_wide = system.rows.gaps(state), widths > least
    widths = np.where(is_wide, widths, size)
    gaps = np.where(gaps > least, gaps, size)
    scales = system.entry_sizes(gaps, widths, state)
    roughness += 1e-16 * (size / gaps).max() ** (1 if system.rows.is_angle.all() else 2)
    if is_wide.all() and np.linalg.eigvalsh(state.scatter / np.outer(widths, widths)).min() > 0.02:
        return central_differences(velocity, y, min(roughness ** (1 / 3), 3e-3) * stretch * scales)

    # On the boundary the scatter can only grow: S_ij goes up together with S_ii and S_jj.
    units, identity = system.unpack_change(np.eye(system.size)), np.eye(system.count)
    diagonal = identity * (units.scatter * (1 - identity)).sum(-1, keepdims=True)
    steps = system.pack(replace(units, scatter=units.scatter + diagonal))
    steps *= min(roughness**0.4, 1e-3) * stretch * scales
    here = velocity(y)
    slopes = [_SLOPE @ [velocity(y + x * step) - here for x in _AHEAD] for step in steps]
    return np.linalg.solve(steps / scales, np.array(slopes)).T / scales


def _teachers_direction(system: System, state: State) -> np.ndarray | None:
    """Where it is a sign student's too, all but exactly."""
    if not system.rows.is_angle.all() or system.count > system.probe.lesson.rows:
        return None
    truth = unit_rows(system.chart.fixed[system.model.task.truth_rows])
    along, across = along_and_across(state, truth)
    return truth if (across < _ALL_BUT * along).all() else None


def _on_teacher(system: System, averages: Averages, state: State, rate: float) -> State:
    """Newton's method only creeps up on a root where the velocity is a power of the angle."""
    if (truth := _teachers_direction(system, state)) is None:
        return state
    lengths = np.sqrt(state.Q)
    there = State(lengths[:, None] * truth, 0 * state.scatter, state.scalars)
    velocity = system.velocity(averages, 0.0, system.pack(there))
    is_still = np.abs(velocity / system.entry_sizes(lengths, lengths, state)).max() < 1e-12 * rate
    return there if is_still and not _repels(system, averages, there, rate) else state


def _turning(system: System, averages: Averages, state: State, angle: float) -> float:
    """d ln θ/dt at this angle from a student on its teacher."""
    aside = system.rescaled(State(state.coordinates, np.diag(angle**2 * state.Q), state.scalars))
    rates = system.rates(averages(0.0, aside), aside)
    turning = over(rates.scatter.diagonal(), 2 * aside.spread) - growth(aside, rates, aside.Q)
    return float(turning.max())


def _repels(system: System, averages: Averages, state: State, rate: float) -> bool:
    """Whether the noise wins very near the teacher, as that of a perceptron on a sphere does."""
    return _turning(system, averages, state, _TINY_ANGLE) > rate


def _escape(system: System, averages: Averages, state: State) -> float | None:
    if _teachers_direction(system, state) is None:
        return None
    return _turning(system, averages, state, _SMALL_ANGLE) / _SMALL_ANGLE
