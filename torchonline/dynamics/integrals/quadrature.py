"""The mean of a score over one or two fields, by adaptive quadrature along lines and across them.

Each integral is refined by its own numbers alone, so no value depends on the rest of its batch.
"""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import legendre

from .lines import MOST_HALVINGS, Gaussians, LineIntegrand, Lines, Pieces, normal_at

_ORDER, _CELLS = 15, 6
_STATES_AT_ONCE, _LINES_AT_ONCE = 64, 1024
_MOST_ROUNDS, _MOST_ROUGH = 40, 64  # the second counts the panels of one integral in one round
_CLEARANCE = 1e-14  # between a panel and the jump at its end
_NEGLIGIBLE = 1e-28  # the square of a rounding error
_GAUGE_TOLERANCE = 1e-5


def _nodes_and_weights() -> tuple[np.ndarray, np.ndarray]:
    """Nodes in [0, 1], and the weights that take a function's values there to five numbers.

    They are its Gauss–Lobatto integral, its two last Legendre coefficients, and two third
    differences over nodes so close together that only the function's noise is left.
    """
    last = legendre.Legendre.basis(_ORDER - 1)
    nodes = np.concatenate([[-1], np.sort(last.deriv().roots().real), [1]])
    weights = np.zeros((5, _ORDER + 5))
    weights[0, :_ORDER] = 1 / (_ORDER * (_ORDER - 1) * last(nodes) ** 2)
    weights[1:3, :_ORDER] = np.linalg.inv(legendre.legvander(nodes, _ORDER - 1))[-2:]
    weights[3, _ORDER:-1] = weights[4, _ORDER + 1 :] = 1, -3, 3, -1
    return np.r_[(nodes + 1) / 2, 0.4137 + 3e-5 * np.arange(5)], weights


_NODES, _WEIGHTS = _nodes_and_weights()


def by_quadrature(integrand: LineIntegrand, gaussians: Gaussians, tolerance: float) -> np.ndarray:
    """For each state: the mean of the score, the mean of its size, and the error. `[3, states]`."""

    def along(states: np.ndarray, points: np.ndarray) -> np.ndarray:
        together = _LINES_AT_ONCE // points.shape[-1]
        parts = (slice(k, k + together) for k in range(0, len(states), together))
        each = (gaussians.lines(states[at], points[at]) for at in parts)
        return np.hstack([_along_lines(integrand, lines, tolerance / 10) for lines in each])

    def across(states: np.ndarray) -> np.ndarray:
        def values(panels: Pieces) -> np.ndarray:
            z, density = normal_at(panels.lows[:, None] + panels.widths[:, None] * _NODES)
            found = along(states[panels.lines], np.stack([z, z * z], 1))
            return (found.reshape(-1, *z.shape) * density).mT

        edges = np.arange(len(states) * _CELLS)
        lows, widths = edges % _CELLS * (2 / _CELLS) - 1, np.full(len(edges), 2 / _CELLS)
        found = _refined(values, Pieces(edges // _CELLS, lows, widths), len(states), tolerance)
        mean, _, _, error_across, size, error_along = found
        return np.stack([mean, size, error_across + error_along])

    states = np.arange(count := len(gaussians.centres))
    if integrand.fields == 1:
        found = along(states, np.zeros((count, 1, 1)))[[0, 2, 3]]
    else:
        found = np.hstack([across(x) for x in np.split(states, states[::_STATES_AT_ONCE][1:])])
    found[2] += _NEGLIGIBLE + 100 * _CLEARANCE * (found[1] + integrand.has_jumps)
    return gaussians.weight * found


def _along_lines(integrand: LineIntegrand, lines: Lines, tolerance: float) -> np.ndarray:
    line, lows, widths = integrand.pieces(lines, _CELLS, MOST_HALVINGS)
    widths = np.maximum(widths - 2 * _CLEARANCE, 0)
    return _refined(
        lambda panels: integrand.values(lines, panels, _NODES, 0.0),
        Pieces(line, lows + _CLEARANCE, widths),
        len(lines.owners),
        tolerance,
    )


def _refined(
    function: Callable[[Pieces], np.ndarray], panels: Pieces, count: int, tolerance: float
) -> np.ndarray:
    """Halve the panels of `count` integrals until polynomials fit the function on each.

    The function gives `[columns, nodes, panels]`. Column 0 is the score. Column 1 is the *gauge*,
    which has a step wherever the score has a peak that may lie between the nodes.

    The `lines` of the panels number the integrals, also where those go across the lines.

    Returns the integrals of the two columns, of the score's size and of its error, and then those
    of any further columns.
    """
    totals, scales = np.zeros((1, count)), np.zeros((2, count))
    for rounds_left in reversed(range(_MOST_ROUNDS)):
        line, lows, widths = panels
        sums = np.einsum("kn,cnp->kcp", _WEIGHTS, function(panels)) * widths
        sizes, errors, noises = (abs(sums[k, :2]).sum(0) for k in ([0], [1, 2], [3, 4]))
        known = scales + _by_line(line, sizes, count)
        allowed = known[:, line] * [[tolerance], [_GAUGE_TOLERANCE]] + 2 * noises + _NEGLIGIBLE
        is_rough = (errors > allowed).any(0) & (widths > _CLEARANCE) & (rounds_left > 0)
        is_rough &= np.bincount(line, is_rough, count)[line] <= _MOST_ROUGH
        parts = np.where(is_rough, 0, [*sums[0, :2], sizes[0], errors[0], *sums[0, 2:]])
        totals = totals + _by_line(line, parts, count)
        scales += _by_line(line, sizes * ~is_rough, count)
        if not is_rough.any():
            break
        line, lows, widths = (x[is_rough].repeat(2) for x in (line, lows, widths / 2))
        lows[1::2] += widths[1::2]
        panels = Pieces(line, lows, widths)
    return totals


def _by_line(line: np.ndarray, columns: np.ndarray, count: int) -> np.ndarray:
    return np.array([np.bincount(line, column, count) for column in columns])
