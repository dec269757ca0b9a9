"""From the covariance C/N of the equations' vector to each variable's standard deviation."""

import numpy as np

from ...dynamics.state import State
from ...dynamics.variables import Values
from ..distance import over
from ..equations import Equations

SHARE = 0.03  # of a standard deviation: the step for differences
_WIDEST = 0.3  # a standard deviation, over the scale on which the ODE changes
_MOST_BENT = 0.15  # the second-order effect of the widest mode, over the standard deviation
_NUMBERS_AT_ONCE = 2**20


def _measured(equations: Equations, points: np.ndarray) -> Values:
    """At `[times, count, entries]`."""
    each = max(1, _NUMBERS_AT_ONCE // points[0].size)
    parts = [
        equations.coordinates.measure(
            equations.coordinates.unpack(part.reshape(-1, equations.coordinates.size))
        )
        for part in np.split(points, range(each, len(points), each))
    ]
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return {name: x.reshape(*points.shape[:2], *x.shape[1:]) for name, x in joined.items()}


def deviations(equations: Equations, states: State, C: np.ndarray) -> Values:
    """Over the times of `states` and `C`, by differences along the axes of C."""
    scales = np.sqrt(np.abs(C.diagonal(0, 1, 2)))
    inverse = over(1.0, scales)
    variances, axes = np.linalg.eigh(C * inverse[:, None] * inverse[..., None])
    steps = (axes * np.sqrt(variances.clip(0) / equations.model.size)[:, None]).mT * scales[:, None]
    points = equations.coordinates.pack(states)[:, None] + SHARE * np.concatenate(
        [steps, -steps], 1
    )
    found = {}
    for name, values in _measured(equations, points).items():
        up, down = np.split(values, 2, 1)
        changes = np.where(np.abs(up - down) < 1e-14 * np.abs(up), 0, up - down)
        found[name] = np.sqrt((changes**2).sum(1)) / (2 * SHARE)
    return found


def _sizes(equations: Equations, state: State) -> np.ndarray:
    gaps, lengths = (
        equations.coordinates.gaps(state),
        np.sqrt(state.Q[..., equations.coordinates.leaders]),
    )
    return equations.coordinates.entry_sizes(
        np.where(equations.coordinates.is_angle, lengths, gaps), gaps, state
    )


def widest_axis(equations: Equations, state: State, C: np.ndarray) -> np.ndarray:
    """One standard deviation of the vector, in the direction in which it matters most."""
    sizes = _sizes(equations, state)
    inverse = over(1.0, sizes)[..., None]
    variances, axes = np.linalg.eigh(np.nan_to_num(C * inverse.mT * inverse))
    return axes[..., -1] * sizes * np.sqrt(variances[..., -1:].clip(0) / equations.model.size)


def is_too_wide(
    equations: Equations, states: State, C: np.ndarray, shifts: np.ndarray, std: np.ndarray
) -> np.ndarray:
    """For each time, whether runs differ too much for the linear approximation.

    A run that lies z standard deviations along the widest axis has moved by a further z² `shifts`.
    That must be small beside the spread, of eps_g (`std`) and of every entry.
    """
    sizes = _sizes(equations, states)
    spreads = np.sqrt(np.abs(C.diagonal(0, 1, 2)) / equations.model.size)
    axes = widest_axis(equations, states, C)
    z = SHARE * np.array([[1], [-1], [0]])
    points = (
        equations.coordinates.pack(states)[:, None] + z * axes[:, None] + z**2 * shifts[:, None]
    )
    errors = _measured(equations, points)["eps_g"].reshape(len(C), 3)
    bent = np.abs(errors @ [1, 1, -2]) / (2 * SHARE**2)
    least = 0.1 * over(spreads, sizes).max(1, keepdims=True) * sizes
    is_off = (spreads > _WIDEST * sizes) | (np.abs(shifts) > _MOST_BENT * np.fmax(spreads, least))
    return is_off.any(1) | (bent > _MOST_BENT * std + 1e-11 * errors[:, 2])
