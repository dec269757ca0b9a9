"""How the final error depends on each knot of a schedule.

The velocity is F₀ + a F₁ + a² F₂ in the factor a. So with the adjoint λ of ln ε_g, one trajectory
gives the effect of every knot, and an estimate of how much is left to gain.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ...dynamics.state import State
from ..averages.base import Averages
from ..equations import Equations
from ..paths import Path

_SUBSTEPS = 6
_FEW_ENTRIES = 4
_SIGNS = np.array([0.0, 1.0, -1.0])
_TO_POWERS = np.linalg.inv(np.vander(_SIGNS, increasing=True))


class Effects(NamedTuple):
    """A change of each knot by the factor r changes ln ε_g by first (r − 1) + second (r² − 1)."""

    first: np.ndarray
    second: np.ndarray

    def gain(self, most: np.ndarray) -> float:
        """If each knot took its best r between ½ and 2, and not above `most`."""
        first, second, most = self.first, self.second, np.fmin(most, 2)
        best = np.where(second > 0, -first / np.where(second > 0, 2 * second, 1), 0.5).clip(
            0.5, most
        )
        r = np.stack([best, most])
        return float(-(first * (r - 1) + second * (r * r - 1)).min(0).clip(max=0).sum())


def factor_of(logs: np.ndarray, t_max: float) -> Callable:
    """As `Knots`, from the logarithms of its values, and without torch's cost for each call."""
    places = np.linspace(0, np.log1p(t_max), len(logs))
    return lambda t: np.exp(np.interp(np.log1p(t), places, logs))


def log_errors(equations: Equations, states: State) -> np.ndarray:
    return np.log(equations.coordinates.measure(states)["eps_g"].ravel())


class Adjoint:
    def __init__(self, equations: Equations, t_max: float) -> None:
        self._equations = equations
        self._t_max, self._span = t_max, np.log1p(t_max)

    def effects(self, path: Path, logs: np.ndarray, cells: int) -> Effects:
        """The ODE is linearised at the edges of `cells`, which are evenly spaced in ln(1 + t)."""
        from scipy.interpolate import make_interp_spline

        equations, factor = self._equations, factor_of(logs, self._t_max)
        places = np.linspace(0, self._span, cells + 1)
        places[0] = places[1] / 4  # the start itself may be singular
        basis, sampled, units = self._linearised(path, np.expm1(places), factor)

        edges = np.linspace(0, self._span, _SUBSTEPS * cells + 1)
        middles, lengths = (edges[1:] + edges[:-1]) / 2, np.diff(np.expm1(edges))
        powers = factor(np.expm1(middles))[:, None] ** np.arange(3)
        values = make_interp_spline(places, sampled, 3)(middles)
        values *= (powers * lengths[:, None])[..., None, None]
        stretch = np.diff(make_interp_spline(places, np.log(units), 3)(edges), axis=0)
        # Over a substep: what the adjoint is multiplied by, and the mean of that factor.
        size = basis.shape[1]
        both = np.zeros((len(middles), 2 * size, 2 * size))
        both[:, :size, :size] = values[..., :-1].sum(1) - stretch[:, None] * np.eye(size)
        both[:, :size, size:] = np.eye(size)

        steps, end = 1e-4 * (basis * units[-1]).T, equations.coordinates.pack(path.end)
        ends = log_errors(equations, equations.coordinates.unpack(end + np.vstack([steps, -steps])))
        adjoint, means = np.subtract(*np.split(ends, 2)) / 2e-4, []
        for passing in torch.from_numpy(both).matrix_exp().numpy()[::-1, :size]:
            adjoint, mean = np.split(adjoint @ passing, 2)
            means.append(mean)
        effects = np.einsum("si,ski->ks", means[::-1], values[:, 1:, :, -1])
        knots = np.linspace(0, self._span, len(logs))
        hats = np.array([np.interp(middles, knots, row) for row in np.eye(len(logs))])
        return Effects(*(effects @ hats.T))

    def _linearised(
        self, path: Path, times: np.ndarray, factor: Callable
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A `_basis`; in it each F's Jacobian with F as a last column; and their units."""
        equations, nodes = self._equations, []
        for t in times.clip(0, self._t_max * (1 - 1e-12)):
            state = path.at(t)
            smooth = equations.near(t, state)
            ask = partial(self._terms, smooth.seen_moments, t, factor(t))
            step = (smooth.roughness + equations.blur(state)) ** 0.5
            nodes.append((state, ask, step, ask(equations.coordinates.pack(state)[None])[0]))
        basis, parts = self._basis(np.concatenate([node[-1] for node in nodes]))
        values, units = [], []
        for state, ask, step, here in nodes:
            # In these units the adjoint changes slowly.
            gap = np.sqrt(np.mean(equations.coordinates.gaps(state) ** 2)) + 1e-60
            own = np.array([gap, gap**2, np.abs(state.scalars).max(initial=0) or 1])[parts]
            slopes = (ask(equations.coordinates.pack(state) + step * (basis * own).T) - here) / step
            values.append(np.moveaxis(np.concatenate([slopes, here[None]]) @ basis / own, 0, -1))
            units.append(own)
        return basis, np.array(values), np.array(units)

    def _terms(self, averages: Averages, t: float, factor: float, points: np.ndarray) -> np.ndarray:
        """`[points, 3, entries]`: F₀, F₁ and F₂."""
        equations, states, rates = self._equations, self._equations.coordinates.unpack(points), []
        for state in (states[index] for index in range(len(points))):
            moments = averages(t, state)
            each = (moments.scaled(np.full((1, 1), x)) for x in factor * _SIGNS)
            rates += [
                equations.coordinates.along_spheres(equations.step.rates(own, state), state)
                for own in each
            ]
        values = equations.coordinates.pack(State.stack(rates)).reshape(len(points), 3, -1)
        return _TO_POWERS @ values / factor ** np.arange(3)[:, None]

    def _basis(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Columns that span the velocities, each in one part of the vector; and that part's number.

        By symmetry, an ensemble or many outputs move in far fewer directions than there are.
        """
        equations = self._equations
        parts = equations.coordinates.pack(
            State(*(np.full_like(x, k) for k, x in enumerate(_parts(equations.coordinates.start))))
        )
        if equations.coordinates.size <= _FEW_ENTRIES:
            return np.eye(equations.coordinates.size), parts.astype(int)
        columns, numbers = [], []
        for part in np.unique(parts):
            own = vectors * (parts == part)
            own /= np.linalg.norm(own, axis=1, keepdims=True) + 1e-300
            _, strengths, axes = np.linalg.svd(own, full_matrices=False)
            columns += list(kept := axes[strengths > 1e-4 * strengths[0]])
            numbers += [int(part)] * len(kept)
        return np.reshape(columns, (-1, equations.coordinates.size)).T, np.array(numbers, int)


def _parts(state: State) -> tuple[np.ndarray, ...]:
    return state.coordinates, state.scatter, state.scalars
