"""⟨g(u) h(v)⟩ for two jointly Gaussian fields, which are centred unless means are given."""

from collections.abc import Callable
from functools import cache

import numpy as np

Function = Callable[[np.ndarray], np.ndarray]
_NODES_AT_ONCE = 2**20


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """top / bottom, and 0 for a field of no variance."""
    return top / np.where(bottom == 0, np.inf, bottom)


def closed_form(g: str, h: str, uu: np.ndarray, vv: np.ndarray, uv: np.ndarray) -> np.ndarray:
    """For "sign", "erf" (erf(u/√2)), "linear" and "relu", from the variances and the covariance."""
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
        value = 2 / np.pi * np.arcsin(np.clip(ratio(uv, u_spread * v_spread), -1, 1))
    elif u_steps or v_steps:
        value = half * np.sqrt(2 / np.pi) * ratio(uv, u_spread if u_steps else v_spread)
    else:
        value = half * uv
    if h == "sign":  # sgn(0) = 1 is not odd: what is left is the mean of g
        mean = {"relu": np.sqrt(uu / (2 * np.pi)), "sign": uu == 0}.get(g, 0.0)
        value = np.where(vv == 0, mean, value)
    return value


@cache
def _polar_rule() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Radii with their Gaussian weights, and Gauss–Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(32)
    nodes, weights = (nodes + 1) / 2, weights / 2
    radii = 8.5 * nodes
    return radii, 8.5 * weights * radii * np.exp(-(radii**2) / 2) / (2 * np.pi), nodes, weights


def quadrature(
    g: Function, h: Function, uu: np.ndarray, vv: np.ndarray, uv: np.ndarray
) -> np.ndarray:
    """For functions that are smooth except at 0, in polar coordinates that are cut there."""
    uu, vv, uv = np.broadcast_arrays(uu, vv, uv)
    radii, radial_weights, nodes, weights = _polar_rule()
    between = np.arctan2(np.sqrt(np.maximum(uu * vv - uv * uv, 0)), uv).reshape(-1, 1)
    u_length, v_length = np.sqrt(uu).reshape(-1, 1), np.sqrt(vv).reshape(-1, 1)
    result = np.empty(len(between))
    batch = _NODES_AT_ONCE // (4 * len(nodes) * len(radii))
    for start in range(0, len(result), batch):
        part = slice(start, start + batch)
        gap, rest = between[part], np.pi - between[part]
        angles = np.concatenate([gap * nodes, gap + rest * nodes], -1)
        arcs = np.concatenate([gap * weights, rest * weights], -1)
        u = (u_length[part] * np.sin(angles))[..., None] * radii
        v = (v_length[part] * np.sin(angles - gap))[..., None] * radii
        values = g(u) * h(v) + g(-u) * h(-v)
        result[part] = ((values * radial_weights).sum(-1) * arcs).sum(-1)
    return result.reshape(uu.shape)


def normal_rule(cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for a standard normal: Gauss–Legendre between the last axis's `cuts`."""
    fixed = np.broadcast_to([-8.5, -3.5, 0, 3.5, 8.5], (*cuts.shape[:-1], 5))
    edges = np.sort(np.concatenate([fixed, cuts.clip(-8.5, 8.5)], -1))
    nodes, weights = _twelve_nodes()
    half_width = np.diff(edges)[..., None] / 2
    x = (edges[..., :-1, None] + half_width * (1 + nodes)).reshape(*cuts.shape[:-1], -1)
    return x, (half_width * weights).reshape(x.shape) * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


@cache
def _twelve_nodes() -> tuple[np.ndarray, np.ndarray]:
    return np.polynomial.legendre.leggauss(12)


def piecewise_quadrature(
    g: Function,
    g_breaks: np.ndarray,
    h: Function,
    h_breaks: np.ndarray,
    *moments: np.ndarray,
    means: tuple[np.ndarray | float, np.ndarray | float] = (0.0, 0.0),
) -> np.ndarray:
    """For functions with kinks or jumps at the given points. The moments are uu, vv and uv."""
    uu, vv, uv, *centres = np.broadcast_arrays(*moments, *means)
    u_mean, v_mean = (centre.reshape(-1, 1) for centre in centres)
    # Less their means, u = length · x and v = along · x + across · y, for standard normals x, y.
    length = np.sqrt(uu).reshape(-1, 1)
    along = ratio(uv.reshape(-1, 1), length)
    across = np.sqrt(np.maximum(vv.reshape(-1, 1) - along * along, 0))
    result = np.empty(len(length))
    batch = _NODES_AT_ONCE // (144 * (4 + len(g_breaks) + 3 * len(h_breaks)) * (4 + len(h_breaks)))
    for start in range(0, len(result), batch):
        a, b, c, m, n = (x[start : start + batch] for x in (length, along, across, u_mean, v_mean))
        # The mean over y rounds each of h's breaks off, over a few times `across`.
        rounded = [ratio(h_breaks - n + side * c, b) for side in (-5, 0, 5)]
        x, x_weights = normal_rule(np.concatenate([ratio(g_breaks - m, a), *rounded], -1))
        y, y_weights = normal_rule(ratio(h_breaks - (n + b * x)[..., None], c[..., None]))
        given_x = (h((n + b * x)[..., None] + c[..., None] * y) * y_weights).sum(-1)
        result[start : start + batch] = (g(m + a * x) * given_x * x_weights).sum(-1)
    return result.reshape(uu.shape)
