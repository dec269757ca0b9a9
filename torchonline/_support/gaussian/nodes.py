"""Quadrature rules for many standard normals at once, each cut at the edges of a mesh."""

from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import scipy  # which loads scipy.special only when that is used

from .adaptive import normal_density
from .mesh import PanelMesh, ragged

LEAST_SPAN = 8.5  # standard deviations
_PANELS_AT_ONCE = 2**11


class Integrand(Protocol):
    def __call__(self, fields: np.ndarray) -> np.ndarray: ...

    def mesh(self, reach: float) -> PanelMesh: ...


class Quadrature(NamedTuple):
    """Nodes and weights for standard normals, in rows that each belong to one of the integrals."""

    owners: np.ndarray
    nodes: np.ndarray
    weights: np.ndarray

    def mean(self, values: np.ndarray, count: int) -> np.ndarray:
        return np.bincount(self.owners, np.einsum("pn,pn->p", values, self.weights), count)


def chunks(panels: np.ndarray) -> list[np.ndarray]:
    """Runs of the entries that have so many panels each, small enough for the cache."""
    ends = np.flatnonzero(np.diff(panels.cumsum() // _PANELS_AT_ONCE)) + 1
    return np.split(np.arange(len(panels)), ends) if len(panels) else []


def edges_within(mesh: PanelMesh, centres: np.ndarray, radii: np.ndarray) -> tuple[np.ndarray, ...]:
    """The first one's index, and their count."""
    first = np.searchsorted(mesh.edges, centres - radii)
    return first, np.searchsorted(mesh.edges, centres + radii) - first


def cut_panels(
    mesh: PanelMesh, centres: np.ndarray, deviations: np.ndarray, cuts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The owners and ends of the panels between `cuts` and the edges, in standard deviations."""
    edges = np.r_[-np.inf, mesh.edges[1:-1], np.inf]
    ranks = np.searchsorted(edges, centres[:, None] + deviations[:, None] * cuts)
    cells, within = ragged(np.diff(ranks).ravel() + 1)
    (owners, cell), above = divmod(cells, len(cuts) - 1), ranks[:, :-1].ravel()[cells] + within
    centre, deviation = centres[owners], np.maximum(deviations, 1e-300)[owners]
    is_last = above == ranks[:, 1:].ravel()[cells]
    low = np.where(within == 0, cuts[cell], (edges[above - 1] - centre) / deviation)
    high = np.where(is_last, cuts[cell + 1], (edges[above] - centre) / deviation)
    return owners, *(end.clip(cuts[cell], cuts[cell + 1]) for end in (low, high))  # type: ignore[return-value]


@cache
def _sixteen_nodes() -> tuple[np.ndarray, np.ndarray]:
    return np.polynomial.legendre.leggauss(16)


def legendre_nodes(owners: np.ndarray, low: np.ndarray, high: np.ndarray) -> Quadrature:
    (nodes, weights), half = _sixteen_nodes(), (high - low)[:, None] / 2
    z = low[:, None] + half * (1 + nodes)
    return Quadrature(owners, z, half * weights * normal_density(z))


def two_nodes(owners: np.ndarray, low: np.ndarray, high: np.ndarray) -> Quadrature:
    """Exact for a function that is straight on each panel, and for its square."""
    side, middle, width = np.where(low > 0, -1.0, 1.0), (low + high) / 2, high - low
    mass = abs(scipy.special.ndtr(side * high) - scipy.special.ndtr(side * low))
    at_low, at_high = normal_density(low) / mass, normal_density(high) / mass
    mean, is_narrow = at_low - at_high, width < 3e-3  # where these differences lose their digits
    variance = np.where(is_narrow, width**2 / 12, 1 + low * at_low - high * at_high - mean**2)
    mean = np.where(is_narrow, middle * (1 - variance), mean)
    # Two nodes with that mean and variance, placed so that both lie inside the panel.
    ratio = np.sqrt(np.where(is_narrow, 1, (mean - low) / (high - mean)))[:, None] ** [1, -1]
    nodes = mean[:, None] + np.sqrt(variance)[:, None] * ratio * [-1, 1]
    return Quadrature(owners, nodes, mass[:, None] / (1 + ratio**2))
