"""Many one-dimensional integrals at once, of functions with jumps and kinks in unknown places."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

_ORDER = 11
_MOST_ROUNDS = 40
_MOST_PANELS = 400  # for each integral, on average, in one round


class Unresolved(ArithmeticError):
    """A method of integration does not suit the function."""


def _lobatto() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1], and the rows that give the three last Legendre coefficients."""
    last = legendre.Legendre.basis(_ORDER - 1)
    nodes = np.concatenate([[-1], np.sort(last.deriv().roots().real), [1]])
    weights = 1 / (_ORDER * (_ORDER - 1) * last(nodes) ** 2)
    tail = np.linalg.inv(legendre.legvander(nodes, _ORDER - 1))[-3:]
    # With nodes at its ends no jump can hide in a panel. Just inside, a jump at a cut costs nothing.
    return ((nodes + 1) / 2).clip(1e-11, 1 - 1e-11), weights, tail


_NODES, _WEIGHTS, _TAIL = _lobatto()


class Nodes(NamedTuple):
    """Points of the integrals, in panels."""

    owners: np.ndarray  # [panels]: the integral that each belongs to
    points: np.ndarray  # [panels, order]
    weights: np.ndarray  # [panels, order], with the standard normal density


class Values(NamedTuple):
    """An integrand's answer."""

    columns: np.ndarray  # [columns, panels, order]
    factors: np.ndarray | float = 1.0  # how much each value matters; the first panels resolve them
    least_scales: np.ndarray | float = 0.0  # for columns in which larger terms have cancelled


def normal_density(z: np.ndarray) -> np.ndarray:
    return np.exp(-0.5 * z * z) / np.sqrt(2 * np.pi)


def refine(
    integrand: Callable[[Nodes], Values], edges: np.ndarray, tolerance: float
) -> tuple[Nodes, np.ndarray, np.ndarray]:
    """Split the panels between `edges`, `[integrals, cuts]`, until the integrand is smooth on each.

    A panel may be wrong by `tolerance` times the scale of its column, which is the sum of all the
    integrals of |value| × factor. Returns the nodes, the values there, and the scales.
    """
    owners = np.repeat(np.arange(len(edges)), edges.shape[1] - 1)
    low, high = edges[:, :-1].ravel(), edges[:, 1:].ravel()
    kept: list[tuple[np.ndarray, ...]] = []
    settled: np.ndarray | float = 0.0
    for _ in range(_MOST_ROUNDS):
        wide = high > low
        owners, low, high = owners[wide], low[wide], high[wide]
        width = (high - low)[:, None]
        points = low[:, None] + width * _NODES
        nodes = Nodes(owners, points, width * _WEIGHTS * normal_density(points))
        values, factors, least_scales = integrand(nodes)
        masses = nodes.weights * factors
        sizes = np.einsum("...n,...n->...", np.abs(values), masses)
        scales = np.maximum(settled + sizes.sum(1), least_scales)
        errors = np.abs(np.einsum("cpn,kn->kcp", values, _TAIL)).sum(0) * masses.sum(-1)
        errors /= np.where(scales > 0, scales, np.inf)[:, None]
        rough = errors.max(0) > tolerance  # NaN is not rough: it passes to the result
        smooth = ~rough
        kept.append((*(part[smooth] for part in nodes), values[:, smooth]))
        if not rough.any():
            *parts, columns = zip(*kept, strict=True)
            return Nodes(*map(np.concatenate, parts)), np.concatenate(columns, 1), scales
        if 4 * rough.sum() > _MOST_PANELS * len(edges):
            break
        settled = settled + sizes[:, smooth].sum(1)
        worst = values[errors[:, rough].argmax(0), np.flatnonzero(rough)]
        cuts = low[rough, None] + width[rough] * _cuts(worst)
        owners, low, high = np.repeat(owners[rough], 4), cuts[:, :-1].ravel(), cuts[:, 1:].ravel()
    raise Unresolved("it has too many jumps, or a singularity")


def _cuts(values: np.ndarray) -> np.ndarray:
    """Four parts of [0, 1]: the gap between nodes that looks like a jump, and the rest halved."""
    gaps = np.diff(_NODES)
    slopes = np.diff(values) / gaps
    padded = np.concatenate([slopes[:, 1:2], slopes, slopes[:, -2:-1]], 1)
    surprise = np.abs(slopes - padded[:, :-2]) * np.abs(slopes - padded[:, 2:]) * gaps**2
    at = surprise.argmax(1)
    left, right = np.where(at == 0, 0, _NODES[at]), np.where(at == _ORDER - 2, 1, _NODES[at + 1])
    middle = np.where(left > 1 - right, left / 2, (1 + right) / 2)
    return np.sort(np.stack([0 * left, left, right, middle, 0 * left + 1], 1))


def totals(nodes: Nodes, values: np.ndarray, count: int) -> np.ndarray:
    """The `count` integrals of each column: `[columns, count]`."""
    panels = np.einsum("cpn,pn->cp", values, nodes.weights)
    return np.stack([np.bincount(nodes.owners, column, count) for column in panels])
