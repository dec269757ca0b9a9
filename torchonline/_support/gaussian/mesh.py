"""Cuts a function of one variable into intervals, or *panels*, on which polynomials fit it.

Samples alone can miss a narrow window. So the cuts start from the function's *margins*:
intermediate values of its computation, at whose levels it may jump, kink or turn. Each margin is a
polynomial between the cuts of the earlier ones, so all its crossings can be found.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from .adaptive import Unresolved

Function = Callable[[np.ndarray], np.ndarray]

_DEGREE = 23
_NODES = -np.cos(np.pi * np.arange(_DEGREE + 1) / _DEGREE)
_FIT = np.linalg.inv(chebyshev.chebvander(_NODES, _DEGREE)).T
_EPS = 2.0**-52
# The relative noise of the values and of the fields. The last is for a function in float32.
_PRECISIONS = ((1e-13, 256 * _EPS), (1e-10, 256 * _EPS), (1e-6, 3e-7))
_MOST_PANELS = 2**16
_BLIND_PANELS = 2**13
_TOO_ROUGH = f"it has more than {_MOST_PANELS:,} jumps, kinks or waves there"
CORE = 16.0  # every mesh covers at least the fields between ± this


class MarginValues(NamedTuple):
    """One margin at some fields, and the levels at which the function may not be smooth."""

    values: np.ndarray  # [columns, fields]
    levels: np.ndarray | None  # sorted; None stands for every whole number


Margins = Callable[[np.ndarray], Sequence[MarginValues]]


class PanelMesh(NamedTuple):
    """The panels of a function, and how smooth it is on them."""

    edges: np.ndarray  # [panels + 1]
    values: np.ndarray  # [panels]: in the middle of each
    degree: int  # the highest of any panel's polynomial
    rooms: np.ndarray  # [panels + 1]: `room` at each edge
    finest: float  # the least width over which the function changes; 0 if it jumps
    is_blind: bool = False  # whether it may have missed a narrow window

    def room(self, fields: np.ndarray) -> np.ndarray:
        """The width over which the function is smooth at each field.

        That is at most half the distance to the nearest jump or kink.
        """
        right = np.searchsorted(self.edges, fields).clip(1, len(self.edges) - 1)
        left, right = (self.rooms[k] + abs(fields - self.edges[k]) / 2 for k in (right - 1, right))
        return np.minimum(left, right)


def make_mesh(
    function: Function,
    margins: Margins,
    reach: float,
    is_blind: bool,
) -> PanelMesh:
    """The mesh of `function` between ±`reach`, which is a power of 2.

    `is_blind` says that the margins may not show every jump, so the cuts start from a fine grid.

    Raises:
        Unresolved: with the cause.
    """
    octaves = 2.0 ** np.arange(round(np.log2(reach)) + 1)
    start = np.r_[-octaves, 0, octaves]
    if is_blind:
        start = np.r_[start, np.outer([CORE, reach], np.linspace(-1, 1, _BLIND_PANELS + 1)).ravel()]
    with np.errstate(all="ignore"):
        edges = np.unique(start)
        for stage, (_, levels) in enumerate(margins(edges)):
            edges = _cut_at_levels(partial(_margin_values, margins, stage), levels, edges)
        fit, edges, _ = _resolved(lambda x: function(x)[None], edges)
        edges = _merged(fit, edges)
        _refuse_poles(function, fit, edges)
        mesh = _described(fit, _with_jumps_located(function, edges, 100 * fit.rounding))
        return mesh._replace(is_blind=is_blind)


def _margin_values(margins: Margins, stage: int, fields: np.ndarray) -> np.ndarray:
    return margins(fields)[stage].values


class _FittedPanels(NamedTuple):
    """A function's values and its polynomials, on each of some panels."""

    nodes: np.ndarray  # [panels, nodes]
    values: np.ndarray  # [columns, panels, nodes]
    terms: np.ndarray  # the same, as Chebyshev coefficients
    noise: np.ndarray  # [columns, panels]: what rounding the fields does to the values
    allowed: np.ndarray  # [columns, panels]: the misfit that counts as none

    @property
    def is_rough(self) -> np.ndarray:
        """Whether the polynomial misses the function. NaN is not rough, and reaches the result."""
        return (abs(self.terms[..., -3:]).sum(-1) > self.allowed).any(0)


class _PolynomialFitter:
    """Fits polynomials to a function with several columns of values."""

    def __init__(
        self, function: Function, edges: np.ndarray, tolerance: float, rounding: float
    ) -> None:
        self._function, self.tolerance, self.rounding = function, tolerance, rounding
        # Errors are relative, except in values that are small beside the function's own size.
        self.size = 0.0
        sizes = abs(self(edges[:-1], edges[1:]).values)
        self.size = float(np.clip(sizes[np.isfinite(sizes)].max(initial=0), 1e-290, 1))

    def __call__(self, low: np.ndarray, high: np.ndarray) -> _FittedPanels:
        width, far = high - low, np.maximum(abs(low), abs(high))
        # The end nodes show any jump in the panel. They stay clear of a cut's rounding error.
        clear = np.minimum(32 * _EPS * far, 1e-3 * width)
        nodes = low[:, None] + width[:, None] * (1 + _NODES) / 2
        nodes = nodes.clip((low + clear)[:, None], (high - clear)[:, None])
        values = self._function(nodes.ravel())
        values = values.reshape(len(values), *nodes.shape)
        noise = self.rounding * far / width * np.ptp(values, axis=-1)
        allowed = self.tolerance * np.maximum(abs(values).max(-1), self.size) + noise
        return _FittedPanels(nodes, values, values @ _FIT, noise, allowed)


def _is_sliver(low: np.ndarray, high: np.ndarray, share: float = 5e-13) -> np.ndarray:
    """Whether a panel is narrower than this share of its distance from 0."""
    return high - low < share * np.maximum(np.maximum(abs(low), abs(high)), 1e-8)


_Test = Callable[[_PolynomialFitter, _FittedPanels], np.ndarray]


def _resolved(
    function: Function, edges: np.ndarray, is_unclear: _Test | None = None
) -> tuple[_PolynomialFitter, np.ndarray, np.ndarray]:
    """The fitter and the answer of `_refined`, at the best precision that the function allows."""
    for precision in _PRECISIONS:
        with suppress(Unresolved):
            fit = _PolynomialFitter(function, edges, *precision)
            return fit, *_refined(fit, edges, is_unclear)
    raise Unresolved(_TOO_ROUGH)


def _refined(
    fit: _PolynomialFitter, edges: np.ndarray, is_unclear: _Test | None
) -> tuple[np.ndarray, np.ndarray]:
    """Halve the panels that are rough or unclear. Returns the edges and the Chebyshev terms."""
    low, high, terms = edges[:-1], edges[1:], []
    lows: list[np.ndarray] = []
    while len(low):
        if len(low) + sum(map(len, lows)) > _MOST_PANELS:
            raise Unresolved(_TOO_ROUGH)
        panels = fit(low, high)
        split = panels.is_rough | (False if is_unclear is None else is_unclear(fit, panels))
        split &= ~_is_sliver(low, high)
        lows.append(low[~split])
        terms.append(panels.terms[:, ~split])
        middle = (low + high)[split] / 2
        low, high = np.r_[low[split], middle], np.r_[middle, high[split]]
    order = np.argsort(low := np.concatenate(lows))
    return np.r_[low[order], edges[-1]], np.concatenate(terms, 1)[:, order]


def _cut_at_levels(margin: Function, levels: np.ndarray | None, edges: np.ndarray) -> np.ndarray:
    """`edges`, with a new one wherever `margin` crosses one of its `levels`."""

    def rank(values: np.ndarray) -> np.ndarray:
        return np.ceil(values) if levels is None else np.searchsorted(levels, values)

    def may_cross_twice(fit: _PolynomialFitter, panels: _FittedPanels) -> np.ndarray:
        centre, swing = panels.terms[..., 0], abs(panels.terms[..., 1:]).sum(-1)
        slopes = abs(chebyshev.chebder(panels.terms, axis=-1))
        turns = slopes[..., 0] * (1 + 1e-9) < slopes[..., 1:].sum(-1)
        rounding = fit.tolerance * np.maximum(abs(centre), 1e-3 * fit.size) + panels.noise
        return (turns & (swing > rounding) & (rank(centre - swing) < rank(centre + swing))).any(0)

    _, edges, terms = _resolved(margin, edges, may_cross_twice)
    panel, terms = np.tile(np.arange(len(edges) - 1), len(terms)), terms.reshape(-1, _DEGREE + 1)
    left, right = chebyshev.chebval(-1, terms.T), chebyshev.chebval(1, terms.T)
    first, last = rank(np.minimum(left, right)), rank(np.maximum(left, right))
    varies = abs(right - left) > 1e-13 * abs(left)
    counts = np.where(varies & np.isfinite(left + right), last - first, 0)
    if counts.sum() > _MOST_PANELS:
        raise Unresolved(_TOO_ROUGH)
    row, within = ragged(counts.astype(int))
    crossed = first[row] + within if levels is None else levels[first[row] + within]
    rises, place = np.sign(right - left)[row], np.zeros(len(row))
    polynomial = partial(chebyshev.chebval, c=np.ascontiguousarray(terms[row].T), tensor=False)
    for step in 0.5 ** np.arange(1, 55 if len(row) else 0):
        place += step * rises * np.sign(crossed - polynomial(place))
    inside = abs(place) < 1 - 1e-14
    low, high = edges[panel[row[inside]]], edges[panel[row[inside]] + 1]
    return np.union1d(edges, low + (high - low) * (1 + place[inside]) / 2)


def ragged(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's list and its place in that list, for lists of these lengths laid end to end."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _merged(fit: _PolynomialFitter, edges: np.ndarray) -> np.ndarray:
    """`edges`, without those across which one polynomial gives the values on both sides."""
    is_untried = np.r_[False, np.ones(len(edges) - 2, bool), False]
    while is_untried.any():
        k = np.flatnonzero(is_untried)
        k = k[k % 2 == k[0] % 2]  # no two neighbours at once
        is_untried[k] = False
        whole = fit(edges[k - 1], edges[k + 1])
        k, terms = k[~whole.is_rough], whole.terms[0, ~whole.is_rough].T[..., None]
        if not len(k):
            continue
        low, high, fits = edges[k - 1, None], edges[k + 1, None], np.ones(len(k), bool)
        for side in (fit(edges[k - 1], edges[k]), fit(edges[k], edges[k + 1])):
            joint = chebyshev.chebval(2 * (side.nodes - low) / (high - low) - 1, terms, False)
            fits &= abs(joint - side.values[0]).max(-1) <= 4 * side.allowed[0]
        is_untried[np.r_[k[fits] - 1, k[fits] + 1]] = True
        is_untried[[0, -1]] = False
        edges, is_untried = np.delete(edges, k[fits]), np.delete(is_untried, k[fits])
    return edges


def _refuse_poles(function: Function, fit: _PolynomialFitter, edges: np.ndarray) -> None:
    """Raise `Unresolved` for tiny panels with values so large that they affect the integrals."""
    is_tiny = _is_sliver(edges[:-1], edges[1:], 100 * fit.rounding)
    if is_tiny.any():
        low, high = edges[:-1][is_tiny], edges[1:][is_tiny]
        heights = abs(fit(low, high).values[0]).max(-1)
        around = abs(function(low + np.outer([-1e-3, 1e-3], abs(low) + 1e-8))).max(0)
        if ((heights > 100 * around) & (heights**2 * (high - low) > 1e-4 * fit.size**2)).any():
            raise Unresolved("it has a pole there")


def _with_jumps_located(function: Function, edges: np.ndarray, share: float) -> np.ndarray:
    """`edges`, with each run of slivers replaced by one edge at the jump that caused them."""
    is_sliver = _is_sliver(edges[:-1], edges[1:], share)
    low, high = edges[~np.r_[False, is_sliver]], edges[~np.r_[is_sliver, False]]
    is_apart = np.sign(low) * np.sign(high) > 0
    located = np.where(is_apart, low, 0.0)
    if (runs := (low < high) & is_apart).any():
        low, high = low[runs], high[runs]
        left, right = function(low - 64 * _EPS * abs(low)), function(high + 64 * _EPS * abs(high))
        for _ in range(45):
            values = function(middle := (low + high) / 2)
            is_left = abs(values - left) < abs(values - right)
            low, high = np.where(is_left, middle, low), np.where(is_left, high, middle)
        located[runs] = high
    return located


def _described(fit: _PolynomialFitter, edges: np.ndarray) -> PanelMesh:
    """The mesh with these edges."""
    panels = fit(edges[:-1], edges[1:])
    values, allowed, terms = panels.values[0], panels.allowed[0], panels.terms[0]
    degree = np.flatnonzero(~(abs(terms) <= allowed[:, None]).all(0)).max(initial=0)

    widths, inner = np.diff(edges), edges[1:-1]
    rooms = np.minimum(np.r_[widths, np.inf], np.r_[np.inf, widths])
    finest = float(widths.min())
    if len(inner):
        rooms[1:-1][fit(inner - rooms[1:-1] / 4, inner + rooms[1:-1] / 4).is_rough] = 0
        if (abs(values[1:, 0] - values[:-1, -1]) > 1e3 * (allowed[1:] + allowed[:-1])).any():
            finest = 0.0
    for k in range(1, len(rooms)):  # a narrow place also limits the room of those near it
        rooms[k] = min(rooms[k], rooms[k - 1] + widths[k - 1] / 2)
    for k in range(len(widths) - 1, -1, -1):
        rooms[k] = min(rooms[k], rooms[k + 1] + widths[k] / 2)
    return PanelMesh(edges, values[:, _DEGREE // 2], int(degree), rooms, finest)
