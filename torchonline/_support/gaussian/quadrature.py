"""Quadrature for Gaussian fields, with rules that are cut at the edges of a function's mesh.

`gaps_by_quadrature` gives ⟨(g(u) − h(v))²⟩ for fields that are too nearly parallel for the series
of `responses.py`. A *span* is the number of standard deviations that a rule covers on each side.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import scipy  # which loads scipy.special only when that is used

from .adaptive import normal_density
from .cubature import gauss_hermite
from .mesh import PanelMesh, ragged

LEAST_SPAN = 8.5  # standard deviations
_PANELS_AT_ONCE = 2**11
_SMOOTH, _VERY_SMOOTH = 5, 30  # a mesh's room in standard deviations, for 32 and for 10 nodes


class MeshedFunction(Protocol):
    """A function of a field, which can make its own mesh between ±`reach`."""

    def __call__(self, fields: np.ndarray) -> np.ndarray: ...

    def mesh(self, reach: float) -> PanelMesh: ...


class Quadrature(NamedTuple):
    """Nodes and weights for standard normals. Row i belongs to the integral `owners[i]`."""

    owners: np.ndarray
    nodes: np.ndarray
    weights: np.ndarray

    def mean(self, values: np.ndarray, count: int) -> np.ndarray:
        return np.bincount(self.owners, np.einsum("pn,pn->p", values, self.weights), count)


def chunks(panels: np.ndarray) -> list[np.ndarray]:
    """The indices of entries with so many `panels` each, in runs that fit the processor's cache."""
    ends = np.flatnonzero(np.diff(panels.cumsum() // _PANELS_AT_ONCE)) + 1
    return np.split(np.arange(len(panels)), ends) if len(panels) else []


def edges_within(mesh: PanelMesh, centres: np.ndarray, radii: np.ndarray) -> tuple[np.ndarray, ...]:
    """The index of the mesh's first edge within each radius of its centre, and their count."""
    first = np.searchsorted(mesh.edges, centres - radii)
    return first, np.searchsorted(mesh.edges, centres + radii) - first


def cut_panels(
    mesh: PanelMesh, centres: np.ndarray, deviations: np.ndarray, cuts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The panels between `cuts` and the mesh's edges, for fields of these centres and deviations.

    Returns the field that each panel belongs to, and its two ends in standard deviations.
    """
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
    """A Gauss–Legendre rule of 16 nodes on each panel."""
    (nodes, weights), half = _sixteen_nodes(), (high - low)[:, None] / 2
    z = low[:, None] + half * (1 + nodes)
    return Quadrature(owners, z, half * weights * normal_density(z))


def two_nodes(owners: np.ndarray, low: np.ndarray, high: np.ndarray) -> Quadrature:
    """A rule that is exact for a function that is straight on each panel, and for its square."""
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


class SplitFields(NamedTuple):
    """The fields u or v of some pairs, as `centres` + `shared` x + `own` y.

    x and y are standard normals. The two fields of a pair have the same x, and independent y.
    """

    curve: MeshedFunction
    mesh: PanelMesh
    centres: np.ndarray
    shared: np.ndarray
    own: np.ndarray

    def edges(self, part: np.ndarray | slice, span: float) -> tuple[np.ndarray, ...]:
        radii = span * (abs(self.shared[part]) + self.own[part])
        return edges_within(self.mesh, self.centres[part], radii * (self.shared[part] != 0))

    def cuts(self, part: np.ndarray, steps: np.ndarray, span: float) -> tuple[np.ndarray, ...]:
        """Where to cut the integrals over x: the entry of `part` that each cut is for, and its x.

        The mean over y smooths a sharp edge over a few `steps`, so several cuts go around it.
        """
        first, counts = self.edges(part, span)
        owners, within = ragged(counts)
        k, entry = first[owners] + within, part[owners]
        places = (self.mesh.edges[k] - self.centres[entry]) / self.shared[entry]
        is_sharp = self.mesh.rooms[k] < _SMOOTH * self.own[entry]
        # On a lattice, so that edges which lie close together share their cuts.
        step = steps[owners[is_sharp], None]
        around = (np.floor(places[is_sharp, None] / step) + np.arange(-2, 4)) * step
        owners = np.r_[owners[~is_sharp], np.repeat(owners[is_sharp], around.shape[1])]
        return owners, np.r_[places[~is_sharp], around.ravel()]

    def given(self, entries: np.ndarray, x: np.ndarray, span: float) -> np.ndarray:
        """The mean and the variance of the curve's value over y, at each x."""
        centres, own = self.centres[entries] + self.shared[entries] * x, self.own[entries]
        if not self.mesh.degree:
            return self._of_steps(centres, own, span)
        found = np.empty((2, len(x)))
        for part, rule in self._rules(centres, own, span):
            at = part[rule.owners, None]
            values = self.curve(centres[at] + own[at] * rule.nodes)
            origin = self.curve(centres[part])  # so that a small variance keeps its digits
            values -= origin[rule.owners, None]
            shift = rule.mean(values, len(part))
            found[:, part] = origin + shift, rule.mean(values * values, len(part)) - shift**2
        return found

    def _of_steps(self, centres: np.ndarray, own: np.ndarray, span: float) -> np.ndarray:
        """`given` for a step function, from the chance that y takes the field past each jump."""
        jumps, values = self.mesh.edges[1:-1], self.mesh.values
        first, here, last = (np.searchsorted(jumps, centres + k * span * own) for k in (-1, 0, 1))
        origins = np.where(own > 0, values[here], self.curve(centres))
        found, heights, sums = np.empty((2, len(own))), np.diff(values), values[1:] + values[:-1]
        for part in chunks((last - first + 1) / 16):
            owners, k = ragged(last[part] - first[part])
            at = part[owners]
            k += first[at]
            margins = (jumps[k] - centres[at]) / own[at]
            changes = heights[k] * np.copysign(scipy.special.ndtr(-abs(margins)), margins)
            shift = np.bincount(owners, changes, len(part))
            square = np.bincount(owners, changes * (sums[k] - 2 * origins[at]), len(part))
            found[:, part] = origins[part] + shift, square - shift**2
        return found

    def _rules(
        self, centres: np.ndarray, own: np.ndarray, span: float
    ) -> Iterator[tuple[np.ndarray, Quadrature]]:
        """The cheapest exact rule over y for each entry, as runs of entries with their rule."""
        mesh, rest, cuts = self.mesh, np.arange(len(own)), np.array([-span, span])
        if mesh.degree > 1:
            room, cuts = mesh.room(centres) * (LEAST_SPAN / span), _bulk_cuts(span)
            orders = np.select([room >= _VERY_SMOOTH * own, room >= _SMOOTH * own], [10, 32], 0)
            for order in (10, 32):
                places = rest[orders == order]
                for part in (places[k] for k in chunks(np.full(len(places), order / 16))):
                    rule = (np.broadcast_to(x, (len(part), order)) for x in gauss_hermite(order))
                    yield part, Quadrature(np.arange(len(part)), *rule)
            rest = rest[orders == 0]
        counts = edges_within(mesh, centres[rest], span * own[rest])[1] + len(cuts) - 1
        for part in (rest[k] for k in chunks(counts / (1 if mesh.degree > 1 else 8))):
            pieces = cut_panels(mesh, centres[part], own[part], cuts)
            yield part, legendre_nodes(*pieces) if mesh.degree > 1 else two_nodes(*pieces)


def gaps_by_quadrature(pair: list[SplitFields], span: float) -> np.ndarray:
    """⟨(g(u) − h(v))²⟩ for the fields u and v of `pair`.

    Given x the two are independent, so the result is a sum of squares, and keeps its digits.
    """
    ratios = [np.nan_to_num(side.own / abs(side.shared), posinf=span) for side in pair]
    steps, bulk = (4 * np.maximum(*ratios)).clip(1e-100, 4 * span), _bulk_cuts(span)
    counts = sum(side.edges(slice(None), span)[1] for side in pair)
    gaps = np.empty(len(steps))
    for part in chunks(np.minimum(6 * counts, counts + 2 * span / steps) + len(bulk)):
        cuts = [side.cuts(part, steps[part], span) for side in pair]
        cuts.append((np.repeat(np.arange(len(part)), len(bulk)), np.tile(bulk, len(part))))
        owners, places = map(np.concatenate, zip(*cuts, strict=True))
        order = np.lexsort((places, owners))
        owners, places = owners[order], places[order].clip(-span, span)
        is_panel = places[1:] > places[:-1]  # which is never so from one owner to the next
        rule = legendre_nodes(owners[1:][is_panel], places[:-1][is_panel], places[1:][is_panel])
        rule = _evenly_where_cheaper(rule, np.minimum(0.15 * steps[part], 0.5), span)
        entries = np.repeat(part[rule.owners], rule.nodes.shape[1])
        (g, g_variance), (h, h_variance) = (
            x.given(entries, rule.nodes.ravel(), span) for x in pair
        )
        squares = (g - h) ** 2 + np.maximum(g_variance + h_variance, 0)
        gaps[part] = rule.mean(squares.reshape(rule.nodes.shape), len(part))
    return gaps


def _bulk_cuts(span: float) -> np.ndarray:
    upper = np.r_[4.25, np.arange(8.5, span + 1, 2)]
    return np.r_[-upper[::-1], 0, upper]


def _evenly_where_cheaper(rule: Quadrature, spacings: np.ndarray, span: float) -> Quadrature:
    """`rule`, with evenly spaced nodes for each integral that needs fewer of those.

    The mean over y is smooth whatever the curve is, so evenly spaced nodes are exact too.
    """
    width = rule.nodes.shape[1]
    rows = np.ceil(2 * span / spacings / width)
    is_even = rows < np.bincount(rule.owners)
    owners, within = ragged(np.where(is_even, rows, 0).astype(int))
    spacing = (2 * span / width / rows)[owners, None]
    x = spacing * (width * within[:, None] + np.arange(width) + 0.5) - span
    even, is_kept = Quadrature(owners, x, spacing * normal_density(x)), ~is_even[rule.owners]
    return Quadrature(*(np.concatenate([a[is_kept], b]) for a, b in zip(rule, even, strict=True)))
