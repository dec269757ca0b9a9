"""eps_g on clusters. In cluster c the fields have the means W m_c and the covariance σ_c² Q."""

import numpy as np

from .._support.gaussian import closed_forms
from .._support.gaussian.closed_forms import GaussianField
from ..models.clusters import Mixture
from .curve_error import angles_between, chance_of_mistake, response, square_gaps
from .network import Network
from .state import State, dot


def cluster_error(
    student: Network, state: State, mixture: Mixture, means: np.ndarray, classifies: bool
) -> np.ndarray:
    """`means` has the clusters' coordinates, in the basis that `state` uses."""
    labels, priors, variances = mixture.on_host()
    Q, total = state.Q, np.zeros(state.scalars.shape[:-1])
    for c in np.flatnonzero(priors):
        fields = GaussianField(dot(state.coordinates, means[c]), variances[c] * Q)
        if classifies and isinstance(student.activation, str):
            from scipy.special import ndtr

            margins = student.gain * fields.margin.take(student.answering_units, -1)
            total += priors[c] * ndtr(-labels[c] * margins).mean(-1)
            continue
        mean, variance = _of_outputs(student, state, fields, variances[c])
        error = 0.5 * ((labels[c] - mean) ** 2 + np.maximum(variance, 0)).sum(-1)
        total += priors[c] * (chance_of_mistake(error, (student, *fields)) if classifies else error)
    return total


def _of_outputs(
    student: Network, state: State, fields: GaussianField, noise: float
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the variance of each output, in a cluster whose variance is `noise`."""
    i, j = np.triu_indices(0 if student.readout is None else student.units, 1)
    if isinstance(student.activation, str):
        covariances = np.ascontiguousarray(noise * state.gram[..., i, j])
        mean, variance, between = _closed(student.activation, fields, i, j, covariances)
    else:
        mean, variance, between = _numeric(student, fields, i, j, state)
    if student.readout is None:
        return mean, variance
    readout = state.scalars
    pairs = np.ascontiguousarray(readout[..., i] * readout[..., j] * between).sum(-1)
    return dot(readout, mean)[..., None], (dot(readout**2, variance) + 2 * pairs)[..., None]


def _closed(
    name: str, fields: GaussianField, i: np.ndarray, j: np.ndarray, covariances: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The means and the variances of the units' activations, and the covariances of the pairs."""
    if name == "linear":
        return *fields, covariances
    mean = closed_forms.closed_mean(name, fields)
    square = closed_forms.closed_product(name, fields, fields, fields.variance)
    u, v = (GaussianField(*(np.ascontiguousarray(part[..., k]) for part in fields)) for k in (i, j))
    between = closed_forms.closed_product(name, u, v, covariances) - mean[..., i] * mean[..., j]
    return mean, square - mean**2, between


def _numeric(
    student: Network, fields: GaussianField, i: np.ndarray, j: np.ndarray, state: State
) -> tuple[np.ndarray, ...]:
    """The same, for any activation."""
    g = response(student, fields.mean, np.sqrt(fields.variance))
    mean, variance = (part.reshape(fields.mean.shape) for part in (g.mean, g.variance))
    between = variance[..., i] + variance[..., j] + (mean[..., i] - mean[..., j]) ** 2
    if len(i):
        between -= square_gaps(g, i, g, j, *angles_between(state, i, j))
    return mean, variance, between / 2
