"""Closed forms of ⟨g(u)⟩ and ⟨g(u) h(v)⟩ for named activations of jointly Gaussian fields.

The names are "sign", "erf" for erf(u/√2), "linear" and "relu".
"""

from typing import NamedTuple

import numpy as np

from ..division import safe_divide
from .adaptive import normal_density

_FAR = 40.0  # standard deviations, beyond which float64 sees no tail


def closed_form(g: str, h: str, uu: np.ndarray, vv: np.ndarray, uv: np.ndarray) -> np.ndarray:
    """⟨g(u) h(v)⟩ for centred fields with the variances `uu` and `vv`, and the covariance `uv`."""
    if g > h:
        g, h, uu, vv = h, g, vv, uu
    if g == h == "relu":
        across = np.sqrt(np.maximum(uu * vv - uv * uv, 0))
        return (across + uv * (np.pi - np.arctan2(across, uv))) / (2 * np.pi)
    # The rest are odd in at least one field, so only relu's odd half, u/2, counts.
    half = 0.5 if "relu" in (g, h) else 1.0
    # erf(u/√2) is the mean of sgn(u + a standard normal).
    u_spread, v_spread = np.sqrt(uu + (g == "erf")), np.sqrt(vv + (h == "erf"))
    u_steps, v_steps = g in ("sign", "erf"), h in ("sign", "erf")
    if u_steps and v_steps:
        value = 2 / np.pi * np.arcsin(np.clip(safe_divide(uv, u_spread * v_spread), -1, 1))
    elif u_steps or v_steps:
        value = half * np.sqrt(2 / np.pi) * safe_divide(uv, u_spread if u_steps else v_spread)
    else:
        value = half * uv
    if h == "sign":  # a field that is always 0 has the sign 1, which leaves the mean of g
        mean = {"relu": np.sqrt(uu / (2 * np.pi)), "sign": uu == 0}.get(g, 0.0)
        value = np.where(vv == 0, mean, value)
    return value


class GaussianField(NamedTuple):
    """The mean and the variance of a field."""

    mean: np.ndarray
    variance: np.ndarray

    def widened(self, name: str) -> "GaussianField":
        """The field whose mean sign is erf(u/√2) if `name` is "erf", or else this field."""
        return GaussianField(self.mean, self.variance + (name == "erf"))

    @property
    def margin(self) -> np.ndarray:
        """The mean in standard deviations, never 0. A field that is always 0 counts as positive."""
        deviation = np.sqrt(self.variance)
        margin = np.where(deviation == 0, np.where(self.mean < 0, -_FAR, _FAR), 0)
        margin = (margin + safe_divide(self.mean, deviation)).clip(-_FAR, _FAR)
        return np.where(np.abs(margin) < 1e-100, 1e-100, margin)


def closed_mean(name: str, u: GaussianField) -> np.ndarray:
    """⟨g(u)⟩, where g is "sign", "erf" or "relu"."""
    from scipy.special import erf, ndtr

    h = u.widened(name).margin
    if name == "relu":
        return u.mean * ndtr(h) + np.sqrt(u.variance) * normal_density(h)
    return erf(h * 0.5**0.5)


def closed_product(
    name: str, u: GaussianField, v: GaussianField, covariance: np.ndarray
) -> np.ndarray:
    """⟨g(u) g(v)⟩, where g is "sign", "erf" or "relu", through Owen's T function."""
    from scipy.special import ndtr, owens_t

    u, v = u.widened(name), v.widened(name)
    h, k, u_spread, v_spread = u.margin, v.margin, np.sqrt(u.variance), np.sqrt(v.variance)
    cosine = safe_divide(covariance, u_spread * v_spread).clip(-1, 1)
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
