"""The error of each point of a theory's curves, from their distance to the checks' curves."""

import numpy as np

from ..dynamics.model import Model
from ..dynamics.variables import ONE_NETWORK_ERRORS, Values, error_variables

_ROUNDING = 1e-13  # of a formula whose terms are about 1, or of a field
_LOST = 0.1  # a point that differs from a check by this share has lost its digits


def point_errors(
    model: Model, values: Values, checks: list[Values], least_share: float, least_error: float
) -> Values:
    """The absolute error of each error variable, `[t, ...]`.

    Two solutions that take the same steps agree far better than either is known to be right. So
    after the start, an error is at least `least_share` of its value plus `least_error`.
    """
    networks = (model.task.teacher, *(x.student for x in model.learners))
    is_linear = all(network.activation == "linear" for network in networks)
    found = {}
    for name in filter(values.__contains__, error_variables(model.errors)):
        with np.errstate(all="ignore"):
            sizes = np.fmax(np.abs(values[name]), 0)
            gaps = np.fmax.reduce([np.abs(values[name] - x[name]) for x in checks], initial=0)
            shares = np.fmin(gaps / (sizes + 1e-300), 1)
        # A check may cross the curve, or round as it does. So the points nearby count too, and
        # twice, up to the largest distance on the whole curve.
        near_shares, near_gaps, near_lost = _nearby([shares, gaps, gaps * (shares > _LOST)])
        errors = np.maximum(np.minimum(sizes * near_shares, near_gaps), near_lost)
        errors = np.minimum(2 * errors, gaps.max(0))
        errors[0] = gaps[0]
        errors[1:] += least_share * sizes[1:] + least_error
        # Between linear networks the formula squares a difference, and so keeps its digits.
        keeps_digits = is_linear and name in ONE_NETWORK_ERRORS
        found[name] = errors + _ROUNDING * (np.sqrt(sizes) + _ROUNDING if keeps_digits else 1)
    return found


def _nearby(curves: list[np.ndarray]) -> np.ndarray:
    """The largest value of each curve within a tenth of the times on either side."""
    largest, covered = np.array(curves), 0
    reach = min(1 + largest.shape[1] // 10, 50)
    while shift := min(covered + 1, reach - covered):
        later, earlier = largest[:, shift:], largest[:, :-shift]
        np.maximum(later, earlier, out=later)
        np.maximum(earlier, later, out=earlier)
        covered += shift
    return largest
