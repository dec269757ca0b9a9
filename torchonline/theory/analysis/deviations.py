"""Each variable's standard deviation, when the vector of the equations has the covariance C/N."""

from typing import NamedTuple

import numpy as np

from ..._support.division import safe_divide
from ...dynamics.integrals.means import Sampling
from ...dynamics.mean_errors import integrates_errors
from ...dynamics.state import State
from ...dynamics.variables import Values, is_numerical_error, user_error_variables
from ..convergence import JUDGED
from ..coordinates import Coordinates

# The steps of differences, in standard deviations. An integrated error needs the second, since its
# nodes move abruptly where two jumps meet.
STEP, _LONG_STEP = 0.03, 0.3
_WIDEST = 0.3  # a standard deviation, over the scale on which the ODE changes
_MOST_CURVED = 0.15  # the second-order effect of one mode, over the standard deviation
_ALONG_MEANS = 1.5  # allows for the ODE's own curvature, which is followed on the widest axis only
_LEAST_COSINE_STD = 1e-4  # over √N. A smaller one is judged by its absolute error.
_NUMBERS_AT_ONCE = 2**20
_COST_OF_A_LINE = 60


class Deviations(NamedTuple):
    """The standard deviations at several times. `judged` variables decide whether they hold."""

    values: Values  # [times, ...]
    judged: np.ndarray  # [times, count]: those of the errors and of the cosines between learners
    scales: np.ndarray  # what an error of each of those is compared with
    curvatures: np.ndarray  # the second-order effect of the axes of C on each

    def distance_to(self, other: "Deviations") -> np.ndarray:
        """The largest relative difference of the judged ones, at each time."""
        return safe_divide(np.abs(self.judged - other.judged), self.scales).max(1)


def deviations(
    coordinates: Coordinates, states: State, C: np.ndarray, sampling: Sampling
) -> Deviations:
    """The deviations at the times of `states` and `C`, by differences along the axes of C."""
    size, widths = coordinates.model.size, np.sqrt(np.abs(C.diagonal(0, 1, 2)))
    inverse = safe_divide(1.0, widths)
    variances, axes = np.linalg.eigh(C * inverse[:, None] * inverse[..., None])
    step = _step(coordinates)
    steps = step * (axes * np.sqrt(variances.clip(0) / size)[:, None]).mT * widths[:, None]
    steps = steps[:, -max(1, (variances > 0).sum(1).max()) :]  # the others have no length
    offsets = np.concatenate([steps, -steps, 0 * steps[:, :1]], 1)
    measured = _measured(coordinates, coordinates.pack(states)[:, None] + offsets, sampling)
    values = {}
    for name, each in measured.items():
        up, down = np.split(each[:, :-1], 2, 1)
        changes = np.where(np.abs(up - down) < 1e-14 * np.abs(up), 0, up - down)
        values[name] = np.sqrt((changes**2).sum(1)) / (2 * step)

    floors = {x: np.full_like(values[x], x == "cosine_between") for x in values}
    judged, floor = (_judged(coordinates, x, 1) for x in (values, floors))
    floor *= _LEAST_COSINE_STD / size**0.5
    up, down, here = np.split(_judged(coordinates, measured, 2), [steps.shape[1], -1], 1)
    # A teacher's axis is like any other of the N directions, whose sum the variance of the scatter
    # already holds. The effects along the clusters' means add up.
    each = _curvature(up, down, here, step).clip(0)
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
    coordinates: Coordinates,
    states: State,
    C: np.ndarray,
    shifts: np.ndarray,
    found: Deviations,
    sampling: Sampling,
) -> np.ndarray:
    """Whether runs differ too much for the linear approximation, at each time.

    A run that lies z standard deviations along the widest axis has moved by a further z² `shifts`.
    That must be small beside the deviation of every entry and of every judged variable.
    """
    sizes = _sizes(coordinates, states)
    spreads = np.sqrt(np.abs(C.diagonal(0, 1, 2)) / coordinates.model.size)
    least = 0.1 * safe_divide(spreads, sizes).max(1, keepdims=True) * sizes
    is_shifted = np.abs(shifts) > _MOST_CURVED * np.fmax(spreads, least)

    step = _step(coordinates)
    z, axes = step * np.array([[1], [-1], [0]]), widest_axis(coordinates, states, C)
    points = coordinates.pack(states)[:, None] + z * axes[:, None] + z**2 * shifts[:, None]
    measured = _judged(coordinates, _measured(coordinates, points, sampling), 2)
    up, down, here = measured.swapaxes(0, 1)
    along_widest = _curvature(up, down, here, step)
    is_curved = np.maximum(along_widest, found.curvatures) > _MOST_CURVED * found.scales
    return (is_shifted | (spreads > _WIDEST * sizes)).any(1) | is_curved.any(1)


def _step(coordinates: Coordinates) -> float:
    return _LONG_STEP if integrates_errors(coordinates.model) else STEP


def _curvature(up: np.ndarray, down: np.ndarray, here: np.ndarray, step: float) -> np.ndarray:
    """The second-order change over one standard deviation, less what rounding could explain."""
    return np.abs(up + down - 2 * here) / (2 * step**2) - 1e-11 * np.abs(here)


def _judged(coordinates: Coordinates, values: Values, leading: int) -> np.ndarray:
    """The judged variables side by side after the `leading` axes, with 0 for missing entries."""
    names = *JUDGED, *user_error_variables(coordinates.model.errors)
    parts = [values[name] for name in names if name in values]
    return np.nan_to_num(np.concatenate([x.reshape(*x.shape[:leading], -1) for x in parts], -1))


def _measured(coordinates: Coordinates, points: np.ndarray, sampling: Sampling) -> Values:
    """The variables at the vectors `points`, `[times, count, entries]`."""
    if integrates_errors(model := coordinates.model):
        means = points[..., 0].size * len(model.learners) * max(1, len(model.errors))
        coordinates.budget.spend(_COST_OF_A_LINE * sampling.lines * means)
    each = max(1, _NUMBERS_AT_ONCE // points[0].size)
    parts = [
        coordinates.measure(coordinates.unpack(part.reshape(-1, coordinates.size)), sampling)
        for part in np.split(points, range(each, len(points), each))
    ]
    names = [name for name in parts[0] if not is_numerical_error(name, model.errors)]
    joined = {name: np.concatenate([part[name] for part in parts]) for name in names}
    return {name: x.reshape(*points.shape[:2], *x.shape[1:]) for name, x in joined.items()}


def _sizes(coordinates: Coordinates, state: State) -> np.ndarray:
    """The change of each entry over which the ODE is far from linear."""
    gaps, lengths = coordinates.gaps(state), np.sqrt(state.Q[..., coordinates.leaders])
    return coordinates.entry_sizes(np.where(coordinates.is_angle, lengths, gaps), gaps, state)
