"""eps_g on clusters. In cluster c the fields have the means W m_c and the covariance σ_c² Q."""

import numpy as np

from .._support.gaussian import shifted
from .._support.gaussian.shifted import Field
from ..models.clusters import Mixture
from .problem import Network
from .state import State, dot


def cluster_error(
    student: Network, state: State, mixture: Mixture, means: np.ndarray
) -> np.ndarray:
    """`means` has the clusters' coordinates, in the basis that `state` uses."""
    labels, priors, variances = mixture.on_host()
    Q, products, total = state.Q, state.gram, np.zeros(state.scalars.shape[:-1])
    for c in np.flatnonzero(priors):
        fields = Field(dot(state.coordinates, means[c]), variances[c] * Q)
        if student.sign_outputs:
            from scipy.special import ndtr

            total += priors[c] * ndtr(-labels[c] * fields.margin).mean(-1)
            continue
        mean, variance = _of_units(student, fields)
        if student.readout is not None:
            mean, variance = _of_sum(
                student, state, fields, variances[c] * products, mean, variance
            )
        total += priors[c] * 0.5 * ((labels[c] - mean) ** 2 + np.maximum(variance, 0)).sum(-1)
    return total


def _of_units(student: Network, u: Field) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the variance of each unit's activation."""
    name = student.activation
    if name == "linear":
        return u
    if isinstance(name, str):
        mean, square = shifted.closed_mean(name, u), shifted.closed_product(name, u, u, u.variance)
    else:
        mean, square = shifted.numeric_powers(student.on_arrays, student.breakpoints, u)
    return mean, square - mean**2


def _of_sum(
    student: Network,
    state: State,
    fields: Field,
    covariances: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The same of the one output, from those of the units."""
    name, readout, (i, j) = student.activation, state.scalars, np.triu_indices(student.units, 1)
    u, v = (Field(*(np.ascontiguousarray(part[..., k]) for part in fields)) for k in (i, j))
    between = np.ascontiguousarray(covariances[..., i, j])
    if name != "linear":
        if isinstance(name, str):
            between = shifted.closed_product(name, u, v, between)
        else:
            between = shifted.numeric_product(student.on_arrays, student.breakpoints, u, v, between)
        between = between - mean[..., i] * mean[..., j]
    pairs = np.ascontiguousarray(readout[..., i] * readout[..., j] * between).sum(-1)
    return dot(readout, mean)[..., None], (dot(readout**2, variance) + 2 * pairs)[..., None]
