"""Many one-dimensional Gaussian integrals at once, for functions with jumps in unknown places.

Each integral is cut into *panels*: intervals with a Gauss–Lobatto rule of their own. A panel is
*rough* if a polynomial does not fit the function there, and rough panels are split.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

_ORDER = 11
_CLEARANCE = 4e-13
_MOST_ROUNDS, _MOST_PANELS = 100, 1e6
_MOST_ROUGH_PANELS = 100  # for each integral, on average, in one round


class Unresolved(ArithmeticError):
    """A method of integration does not suit the function."""


def _lobatto() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1], and the rows that give the three last Legendre coefficients."""
    last = legendre.Legendre.basis(_ORDER - 1)
    nodes = np.concatenate([[-1], np.sort(last.deriv().roots().real), [1]])
    weights = 1 / (_ORDER * (_ORDER - 1) * last(nodes) ** 2)
    tail = np.linalg.inv(legendre.legvander(nodes, _ORDER - 1))[-3:]
    # The end nodes show a jump anywhere in the panel. They lie just inside it, so that a jump
    # exactly at its end does not make it rough.
    return ((nodes + 1) / 2).clip(1e-11, 1 - 1e-11), weights, tail


_NODES, _WEIGHTS, _TAIL = _lobatto()
_GAPS = np.diff(_NODES)
_GAP_ENDS = np.stack([np.r_[0, _NODES[1:-1]], np.r_[_NODES[1:-1], 1]], 1)


class PanelNodes(NamedTuple):
    """The quadrature nodes of several integrals, panel by panel."""

    owners: np.ndarray  # [panels]: the integral that each belongs to
    points: np.ndarray  # [panels, order]
    weights: np.ndarray  # [panels, order], with the standard normal density


class IntegrandValues(NamedTuple):
    """What an integrand returns at some `PanelNodes`. Each column is one function to integrate."""

    columns: np.ndarray  # [columns, panels, order]
    factors: np.ndarray | float = 1.0  # the weight of each value's error; it must be smooth
    least_scales: np.ndarray | float = 0.0  # for columns in which larger terms have cancelled


def normal_density(z: np.ndarray) -> np.ndarray:
    return np.exp(-0.5 * z * z) / np.sqrt(2 * np.pi)


class RefinedPanels(NamedTuple):
    """The panels on which `refine` has settled, with the integrand's values there."""

    nodes: PanelNodes
    values: np.ndarray  # [columns, panels, order]
    scales: np.ndarray  # [columns]: the sum of all the integrals of |value| × factor
    chosen: np.ndarray  # for each panel that the integrand was given, in order: whether it is kept


def refine(
    integrand: Callable[[PanelNodes], IntegrandValues], edges: np.ndarray, tolerance: float
) -> RefinedPanels:
    """Split the panels between `edges`, `[integrals, cuts]`, until the integrand is smooth on each.

    A rough panel shrinks to the gap between its nodes that looks most like a jump, again and again,
    until its error is below `tolerance` times the scale of each column. The intervals that it has
    left on either side then become new panels.
    """
    if edges.size > _MOST_PANELS:
        raise Unresolved("it has too many jumps")
    owners = np.repeat(np.arange(len(edges)), edges.shape[1] - 1)
    low, high = edges[:, :-1].ravel(), edges[:, 1:].ravel()
    panels = np.stack([low, low, high, high], 1)  # its ends, between its first ends
    kept: list[tuple[np.ndarray, ...]] = []
    chosen: list[np.ndarray] = []
    settled = scales = np.zeros(1)
    for _ in range(_MOST_ROUNDS):
        wide = panels[:, 2] > panels[:, 1]
        owners, panels = owners[wide], panels[wide]
        low, width = panels[:, 1:2], panels[:, 2:3] - panels[:, 1:2]
        points = low + width * _NODES
        # A cut has a rounding error, so the end nodes stay further than that from it.
        clear = np.minimum(_CLEARANCE * (np.abs(low) + 0.01), 1e-3 * width)
        points = points.clip(low + clear, low + width - clear)
        nodes = PanelNodes(owners, points, width * _WEIGHTS * normal_density(points))
        values, factors, least_scales = integrand(nodes)
        masses = nodes.weights * factors
        sizes = np.einsum("...n,...n->...", np.abs(values), masses)
        # The sums lack the sides of shrinking panels for some rounds, so a scale never falls.
        scales = np.maximum(np.maximum(settled + sizes.sum(1), least_scales), scales)
        errors = np.abs(np.einsum("cpn,kn->kcp", values, _TAIL)).sum(0) * masses.sum(-1)
        errors /= np.where(scales > 0, scales, np.inf)[:, None]
        rough = errors.max(0) > tolerance  # NaN is not rough: it passes to the result
        smooth = ~rough
        closed = smooth & ((panels[:, 0] < panels[:, 1]) | (panels[:, 2] < panels[:, 3]))
        kept.append((*(part[smooth] for part in nodes), values[:, smooth]))
        chosen.append(smooth)
        if not (rough.any() or closed.any()):
            *parts, columns = zip(*kept, strict=True)
            nodes = PanelNodes(*map(np.concatenate, parts))
            values = np.concatenate(columns, 1)
            return RefinedPanels(nodes, values, scales, np.concatenate(chosen))
        if rough.sum() > _MOST_ROUGH_PANELS * len(edges):
            break
        settled = settled + sizes[:, smooth].sum(1)
        worst = values[errors[:, rough].argmax(0), np.flatnonzero(rough)]
        shrunk = panels[rough]
        shrunk[:, 1:3] = low[rough] + width[rough] * _suspect_gap(worst)
        owners = np.concatenate([owners[rough], np.repeat(owners[closed], 3)])
        panels = np.concatenate([shrunk, _sides(panels[closed])])
    raise Unresolved("it has too many jumps, or a singularity")


def _suspect_gap(values: np.ndarray) -> np.ndarray:
    """The ends, in [0, 1], of the gap whose slope is least like both of its neighbours'."""
    slopes = (values[:, 1:] - values[:, :-1]) / _GAPS
    bends = np.abs(slopes[:, 1:] - slopes[:, :-1])
    bends = np.concatenate([bends[:, :1], bends, bends[:, -1:]], 1)
    return _GAP_ENDS[(bends[:, 1:] * bends[:, :-1] * _GAPS**2).argmax(1)]


def _sides(panels: np.ndarray) -> np.ndarray:
    """Three panels that cover both sides of each shrunk one. The longer side is halved."""
    start, low, high, end = panels.T
    left = low - start > end - high
    middle = np.where(left, start + low, high + end) / 2
    lows = np.stack([start, middle, high], 1).ravel()
    highs = np.where(left, [middle, low, end], [low, end, middle]).T.ravel()
    return np.stack([lows, lows, highs, highs], 1)


def totals(nodes: PanelNodes, values: np.ndarray, count: int) -> np.ndarray:
    """The `count` integrals of each column: `[columns, count]`."""
    panels = np.einsum("cpn,pn->cp", values, nodes.weights)
    return np.stack([np.bincount(nodes.owners, column, count) for column in panels])
