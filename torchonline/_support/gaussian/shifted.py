"""⟨g(u)⟩ and ⟨g(u) g(v)⟩ for jointly Gaussian fields with means."""

from typing import NamedTuple

import numpy as np

from .adaptive import normal_density
from .correlations import ratio

_FAR = 40.0  # standard deviations, beyond which float64 sees no tail


class Field(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray

    def widened(self, name: str) -> "Field":
        """erf(u/√2) is the mean of sgn(u + a standard normal)."""
        return Field(self.mean, self.variance + (name == "erf"))

    @property
    def margin(self) -> np.ndarray:
        """The mean in standard deviations, never 0. A field that is always 0 counts as positive."""
        deviation = np.sqrt(self.variance)
        margin = np.where(deviation == 0, np.where(self.mean < 0, -_FAR, _FAR), 0)
        margin = (margin + ratio(self.mean, deviation)).clip(-_FAR, _FAR)
        return np.where(np.abs(margin) < 1e-100, 1e-100, margin)


def closed_mean(name: str, u: Field) -> np.ndarray:
    """For "sign", "erf" (erf(u/√2)) and "relu"."""
    from scipy.special import erf, ndtr

    h = u.widened(name).margin
    if name == "relu":
        return u.mean * ndtr(h) + np.sqrt(u.variance) * normal_density(h)
    return erf(h * 0.5**0.5)


def closed_product(name: str, u: Field, v: Field, covariance: np.ndarray) -> np.ndarray:
    """Likewise. Both orthants come from Owen's T function."""
    from scipy.special import ndtr, owens_t

    u, v = u.widened(name), v.widened(name)
    h, k, u_spread, v_spread = u.margin, v.margin, np.sqrt(u.variance), np.sqrt(v.variance)
    cosine = ratio(covariance, u_spread * v_spread).clip(-1, 1)
    # A rounding error in a cosine of 1 would grow to its square root.
    cosine = np.where((covariance == u.variance) & (covariance == v.variance), 1.0, cosine)
    sine = np.maximum(np.sqrt((1 - cosine) * (1 + cosine)), 1e-150)
    k_given_h, h_given_k = (k - cosine * h) / sine, (h - cosine * k) / sine
    # Half of the chance that the two signs differ.
    apart = owens_t(h, k_given_h / h) + owens_t(k, h_given_k / k) + 0.5 * ((h < 0) != (k < 0))
    if name != "relu":
        return 1 - 4 * apart
    both = (ndtr(h) + ndtr(k)) / 2 - apart
    corner = sine * normal_density(h) * normal_density(k_given_h.clip(-_FAR, _FAR))
    return (
        (u.mean * v.mean + covariance) * both
        + u.mean * v_spread * normal_density(k) * ndtr(h_given_k)
        + v.mean * u_spread * normal_density(h) * ndtr(k_given_h)
        + u_spread * v_spread * corner
    )
