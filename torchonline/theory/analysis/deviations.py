"""From the covariance C/N of a `System`'s vector to each variable's standard deviation."""

import numpy as np

from ...dynamics.state import State
from ...dynamics.variables import Values
from ..distance import over
from .system import System

SHARE = 0.03  # of a standard deviation: the step for differences
_WIDEST = 0.3  # a standard deviation, over the scale on which the ODE changes
_MOST_BENT = 0.15  # the second-order effect of the widest mode, over the standard deviation
_NUMBERS_AT_ONCE = 2**20


def _measured(system: System, points: np.ndarray) -> Values:
    """At `[times, count, entries]`."""
    each = max(1, _NUMBERS_AT_ONCE // points[0].size)
    parts = [
        system.chart.measured(system.unpack(part.reshape(-1, system.size)))
        for part in np.split(points, range(each, len(points), each))
    ]
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return {name: x.reshape(*points.shape[:2], *x.shape[1:]) for name, x in joined.items()}


def deviations(system: System, states: State, C: np.ndarray) -> Values:
    """Over the times of `states` and `C`, by differences along the axes of C."""
    scales = np.sqrt(np.abs(C.diagonal(0, 1, 2)))
    inverse = over(1.0, scales)
    variances, axes = np.linalg.eigh(C * inverse[:, None] * inverse[..., None])
    steps = (axes * np.sqrt(variances.clip(0) / system.model.size)[:, None]).mT * scales[:, None]
    points = system.pack(states)[:, None] + SHARE * np.concatenate([steps, -steps], 1)
    found = {}
    for name, values in _measured(system, points).items():
        up, down = np.split(values, 2, 1)
        changes = np.where(np.abs(up - down) < 1e-14 * np.abs(up), 0, up - down)
        found[name] = np.sqrt((changes**2).sum(1)) / (2 * SHARE)
    return found


def _sizes(system: System, state: State) -> np.ndarray:
    gaps, lengths = system.rows.gaps(state), np.sqrt(state.Q[..., system.rows.leaders])
    return system.entry_sizes(np.where(system.rows.is_angle, lengths, gaps), gaps, state)


def widest_axis(system: System, state: State, C: np.ndarray) -> np.ndarray:
    """One standard deviation of the vector, in the direction in which it matters most."""
    sizes = _sizes(system, state)
    inverse = over(1.0, sizes)[..., None]
    variances, axes = np.linalg.eigh(np.nan_to_num(C * inverse.mT * inverse))
    return axes[..., -1] * sizes * np.sqrt(variances[..., -1:].clip(0) / system.model.size)


def is_too_wide(
    system: System, states: State, C: np.ndarray, shifts: np.ndarray, std: np.ndarray
) -> np.ndarray:
    """For each time, whether runs differ too much for the linear approximation.

    A run that lies z standard deviations along the widest axis has moved by a further z² `shifts`.
    That must be small beside the spread, of eps_g (`std`) and of every entry.
    """
    sizes = _sizes(system, states)
    spreads = np.sqrt(np.abs(C.diagonal(0, 1, 2)) / system.model.size)
    axes = widest_axis(system, states, C)
    z = SHARE * np.array([[1], [-1], [0]])
    points = system.pack(states)[:, None] + z * axes[:, None] + z**2 * shifts[:, None]
    errors = _measured(system, points)["eps_g"].reshape(len(C), 3)
    bent = np.abs(errors @ [1, 1, -2]) / (2 * SHARE**2)
    least = 0.1 * over(spreads, sizes).max(1, keepdims=True) * sizes
    is_off = (spreads > _WIDEST * sizes) | (np.abs(shifts) > _MOST_BENT * np.fmax(spreads, least))
    return is_off.any(1) | (bent > _MOST_BENT * std + 1e-11 * errors[:, 2])
