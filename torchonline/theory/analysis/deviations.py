"""Each variable's standard deviation, when the vector of the equations has the covariance C/N."""

from typing import NamedTuple

import numpy as np

from ...dynamics.state import State
from ...dynamics.variables import Values, is_numerical_error
from ..convergence import JUDGED
from ..coordinates import Coordinates
from ..distance import safe_divide

STEP = 0.03  # for differences, in standard deviations
_WIDEST = 0.3  # a standard deviation, over the scale on which the ODE changes
_MOST_CURVED = 0.15  # the second-order effect of one mode, over the standard deviation
_ALONG_MEANS = 1.5  # allows for the ODE's own curvature, which is followed on the widest axis only
_LEAST_COSINE_STD = 1e-4  # over √N. A smaller one is judged by its absolute error.
_NUMBERS_AT_ONCE = 2**20


class Deviations(NamedTuple):
    """The standard deviations at several times. `judged` variables decide whether they hold."""

    values: Values  # [times, ...]
    judged: np.ndarray  # [times, count]: those of the errors and of the cosines between learners
    scales: np.ndarray  # what an error of each of those is compared with
    curvatures: np.ndarray  # the second-order effect of the axes of C on each

    def distance_to(self, other: "Deviations") -> np.ndarray:
        """The largest relative difference of the judged ones, at each time."""
        return safe_divide(np.abs(self.judged - other.judged), self.scales).max(1)


def deviations(coordinates: Coordinates, states: State, C: np.ndarray) -> Deviations:
    """The deviations at the times of `states` and `C`, by differences along the axes of C."""
    size, widths = coordinates.model.size, np.sqrt(np.abs(C.diagonal(0, 1, 2)))
    inverse = safe_divide(1.0, widths)
    variances, axes = np.linalg.eigh(C * inverse[:, None] * inverse[..., None])
    steps = STEP * (axes * np.sqrt(variances.clip(0) / size)[:, None]).mT * widths[:, None]
    steps = steps[:, -max(1, (variances > 0).sum(1).max()) :]  # the others have no length
    offsets = np.concatenate([steps, -steps, 0 * steps[:, :1]], 1)
    measured = _measured(coordinates, coordinates.pack(states)[:, None] + offsets)
    values = {}
    for name, each in measured.items():
        up, down = np.split(each[:, :-1], 2, 1)
        changes = np.where(np.abs(up - down) < 1e-14 * np.abs(up), 0, up - down)
        values[name] = np.sqrt((changes**2).sum(1)) / (2 * STEP)

    floors = {x: np.full_like(values[x], x == "cosine_between") for x in JUDGED if x in values}
    judged, floor = _judged(values, 1), _LEAST_COSINE_STD / size**0.5 * _judged(floors, 1)
    up, down, here = np.split(_judged(measured, 2), [steps.shape[1], -1], 1)
    # A teacher's axis is like any other of the N directions, whose sum the variance of the scatter
    # already holds. The effects along the clusters' means add up.
    each = _curvature(up, down, here).clip(0)
    is_white = coordinates.model.inputs.mixture is None
    curvatures = each.max(1) if is_white else _ALONG_MEANS * np.linalg.norm(each, axis=1)
    return Deviations(values, judged, judged + floor, curvatures)


def widest_axis(coordinates: Coordinates, state: State, C: np.ndarray) -> np.ndarray:
    """One standard deviation of the vector, in the direction in which it matters most."""
    sizes = _sizes(coordinates, state)
    inverse = safe_divide(1.0, sizes)[..., None]
    variances, axes = np.linalg.eigh(np.nan_to_num(C * inverse.mT * inverse))
    return axes[..., -1] * sizes * np.sqrt(variances[..., -1:].clip(0) / coordinates.model.size)


def is_too_wide(
    coordinates: Coordinates, states: State, C: np.ndarray, shifts: np.ndarray, found: Deviations
) -> np.ndarray:
    """Whether runs differ too much for the linear approximation, at each time.

    A run that lies z standard deviations along the widest axis has moved by a further z² `shifts`.
    That must be small beside the deviation of every entry and of every judged variable.
    """
    sizes = _sizes(coordinates, states)
    spreads = np.sqrt(np.abs(C.diagonal(0, 1, 2)) / coordinates.model.size)
    least = 0.1 * safe_divide(spreads, sizes).max(1, keepdims=True) * sizes
    is_shifted = np.abs(shifts) > _MOST_CURVED * np.fmax(spreads, least)

    z, axes = STEP * np.array([[1], [-1], [0]]), widest_axis(coordinates, states, C)
    points = coordinates.pack(states)[:, None] + z * axes[:, None] + z**2 * shifts[:, None]
    along_widest = _curvature(*_judged(_measured(coordinates, points), 2).swapaxes(0, 1))
    is_curved = np.maximum(along_widest, found.curvatures) > _MOST_CURVED * found.scales
    return (is_shifted | (spreads > _WIDEST * sizes)).any(1) | is_curved.any(1)


def _curvature(up: np.ndarray, down: np.ndarray, here: np.ndarray) -> np.ndarray:
    """The second-order change over one standard deviation, less what rounding could explain."""
    return np.abs(up + down - 2 * here) / (2 * STEP**2) - 1e-11 * np.abs(here)


def _judged(values: Values, leading: int) -> np.ndarray:
    """The judged variables side by side after the `leading` axes, with 0 for missing entries."""
    parts = [values[name] for name in JUDGED if name in values]
    return np.nan_to_num(np.concatenate([x.reshape(*x.shape[:leading], -1) for x in parts], -1))


def _measured(coordinates: Coordinates, points: np.ndarray) -> Values:
    """The variables at the vectors `points`, `[times, count, entries]`."""
    each = max(1, _NUMBERS_AT_ONCE // points[0].size)
    parts = [
        coordinates.measure(coordinates.unpack(part.reshape(-1, coordinates.size)))
        for part in np.split(points, range(each, len(points), each))
    ]
    names = [name for name in parts[0] if not is_numerical_error(name, coordinates.model.errors)]
    joined = {name: np.concatenate([part[name] for part in parts]) for name in names}
    return {name: x.reshape(*points.shape[:2], *x.shape[1:]) for name, x in joined.items()}


def _sizes(coordinates: Coordinates, state: State) -> np.ndarray:
    """The change of each entry over which the ODE is far from linear."""
    gaps, lengths = coordinates.gaps(state), np.sqrt(state.Q[..., coordinates.leaders])
    return coordinates.entry_sizes(np.where(coordinates.is_angle, lengths, gaps), gaps, state)
