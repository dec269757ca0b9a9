"""Averages of any function g of a Gaussian field, and ⟨(g(u) − h(v))²⟩ for two such fields.

A pair comes from its two Hermite series where Parseval's identity bounds what they leave out, and
otherwise from a quadrature. Every rule is cut at the edges of the function's mesh, and is chosen
from one entry's own numbers, so no value depends on its batch.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import scipy  # which loads scipy.special only when that is used

from ..messages import warn
from .adaptive import Unresolved, normal_density
from .cubature import gauss_hermite
from .mesh import CORE, Mesh, ragged

_TERMS = 128
_TRUNCATION = 1e-11  # of a series, as a share of the result
_LEAST_SHARE = 1e-4  # of the squares that cancel in a result from series
_SPANS = np.array([8.5, 12.5, 20.5, 36.5])  # standard deviations, for functions that grow fast
_PROBES = np.arange(-38, 38.1, 0.5)
_PANELS_AT_ONCE = 2**11
_SMOOTH, _VERY_SMOOTH = 5, 30  # a mesh's room in standard deviations, for 32 and for 10 nodes


class Curve(Protocol):
    def __call__(self, fields: np.ndarray) -> np.ndarray: ...

    def mesh(self, reach: float) -> Mesh: ...


class _Rule(NamedTuple):
    """Nodes and weights for standard normals, in rows that each belong to one of the integrals."""

    owners: np.ndarray
    nodes: np.ndarray
    weights: np.ndarray

    def mean(self, values: np.ndarray, count: int) -> np.ndarray:
        return np.bincount(self.owners, np.einsum("pn,pn->p", values, self.weights), count)


class Response:
    """What `curve` makes of fields with these means and deviations, which have one axis.

    Attributes:
        mean, variance: of the curve's values. They are NaN, with a warning that names the cause,
            where they cannot be computed.
        series: the coefficients of the normalised Hermite polynomials from degree 1.
    """

    def __init__(self, curve: Curve, centres: np.ndarray, deviations: np.ndarray) -> None:
        self.curve, self.centres, self.deviations = curve, centres, deviations
        is_finite = np.isfinite(centres + deviations)
        fields, places = np.unique((centres + 1j * deviations)[is_finite], return_inverse=True)
        with np.errstate(all="ignore"):
            found = _expanded(curve, fields.real, fields.imag)
        table = np.full((len(centres), found.shape[1]), np.nan)
        table[is_finite] = found[places]
        self.spans, self._origin, self._square, shift = table.T[:4]
        self.series, self._shift = np.ascontiguousarray(table[:, 4:]), shift
        self.mean, self.variance = self._origin + shift, np.maximum(self._square - shift**2, 0)
        left_out = self.variance - np.einsum("un,un->u", self.series, self.series)
        self._left_out = np.maximum(left_out, 0) + 1e-15 * self._square

    def square_gap(
        self, i: np.ndarray, other: "Response", j: np.ndarray, sides: np.ndarray, own: np.ndarray
    ) -> np.ndarray:
        """⟨(g(u) − h(v))²⟩ for each field u of `i` here and v of `j` in `other`.

        Their correlation is `sides` (1 − `own`), in which form a small angle keeps its digits.
        """
        gaps = (self._origin[i] - other._origin[j] + (self._shift[i] - other._shift[j])) ** 2
        gaps += self.variance[i] + other.variance[j]
        for part in _parts(np.ones(len(i))):
            cosines = np.repeat((sides * (1 - own))[part, None], _TERMS - 1, 1).cumprod(1)
            gaps[part] -= 2 * (self.series[i[part]] * other.series[j[part]] * cosines).sum(1)
        bound = 2 * (1 - own) ** _TERMS * np.sqrt(self._left_out[i]) * np.sqrt(other._left_out[j])
        cancelled = self._square[i] + other._square[j]
        hard = np.flatnonzero((bound > _TRUNCATION * gaps) | (gaps < _LEAST_SHARE * cancelled))
        spans = np.maximum(self.spans[i[hard]], other.spans[j[hard]])
        reaches = [
            _reach(x.centres[k[hard]], x.deviations[k[hard]], spans)
            for x, k in ((self, i), (other, j))
        ]
        for (span, *reach), k in _groups(spans, *reaches):
            k = hard[k]
            shared, apart = np.sqrt(1 - own[k]), np.sqrt(own[k])
            try:
                pair = [
                    _Split(x.curve, x.curve.mesh(far), x.centres[n], sign * shared * s, apart * s)
                    for x, n, far, sign in zip(
                        (self, other), (i[k], j[k]), reach, (1, sides[k]), strict=True
                    )
                    for s in [x.deviations[n]]
                ]
            except Unresolved as error:
                gaps[k] = unknown(str(error))
                continue
            with np.errstate(all="ignore"):
                gaps[k] = _by_quadrature(pair, span)
            if not np.isfinite(gaps[k]).all():
                gaps[k[~np.isfinite(gaps[k])]] = unknown(_NOT_FINITE)
        return gaps


_NOT_FINITE = "its square is not finite there, or grows too fast to have a mean"


def unknown(cause: str) -> float:
    """NaN, with a warning."""
    warn(
        "Errors such as eps_g are NaN where an activation cannot be integrated over the range of "
        f"its fields: {cause}. A Trainer's test_size counts the error instead."
    )
    return np.nan


def _reach(centres: np.ndarray, deviations: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Of the mesh that these fields need: a power of 2, of which few are used for huge fields."""
    bits = np.log2(np.maximum(abs(centres) + 1.5 * spans * deviations, CORE))
    steps = np.select([bits < 12, bits < 64], [1, 4], 64)
    return 2.0 ** (np.ceil(bits / steps) * steps)


def mesh_for(curve: Curve, deviation: float) -> Mesh:
    """The mesh for a centred field. Raises `Unresolved` if there is none."""
    return curve.mesh(float(_reach(np.zeros(()), np.array(deviation), _SPANS[0])))


def steps_of(curve: Curve, deviation: float) -> tuple[np.ndarray, np.ndarray]:
    """For a centred field: where a step function jumps, in deviations, and its values between."""
    if not deviation:
        return np.empty(0), curve(np.zeros(1))
    mesh = mesh_for(curve, deviation)
    first, last = np.searchsorted(mesh.edges, deviation * _SPANS[0] * np.array([-1, 1]))
    return mesh.edges[first:last] / deviation, mesh.values[first - 1 : last]


def _groups(*keys: np.ndarray) -> Iterator[tuple[list[float], np.ndarray]]:
    """Each combination of the keys' values, and its places."""
    combinations, which = np.unique(np.stack(keys, 1), axis=0, return_inverse=True)
    return (
        (key, np.flatnonzero(which.ravel() == k)) for k, key in enumerate(combinations.tolist())
    )


def _parts(panels: np.ndarray) -> list[np.ndarray]:
    """Runs of the entries that have so many panels each, small enough for the cache."""
    ends = np.flatnonzero(np.diff(panels.cumsum() // _PANELS_AT_ONCE)) + 1
    return np.split(np.arange(len(panels)), ends) if len(panels) else []


def _edges_within(mesh: Mesh, centres: np.ndarray, radii: np.ndarray) -> tuple[np.ndarray, ...]:
    """The first one's index, and their count."""
    first = np.searchsorted(mesh.edges, centres - radii)
    return first, np.searchsorted(mesh.edges, centres + radii) - first


def _expanded(curve: Curve, centres: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """For each field: its span, g₀ at its centre, ⟨(g − g₀)²⟩, and the series of g − g₀."""
    table = np.full((len(centres), 3 + _TERMS), np.nan)
    for part in _parts(np.full(len(centres), 10)):
        values = curve(centres[part, None] + deviations[part, None] * _PROBES)
        table[part, 1] = origin = values[:, len(_PROBES) // 2]
        sizes = np.nan_to_num(abs(values - origin[:, None]), posinf=0) * np.exp(-(_PROBES**2) / 4)
        matters = sizes > 3e-6 * sizes.max(1, keepdims=True)
        needed = np.searchsorted(_SPANS, (matters * abs(_PROBES)).max(1), "right")
        table[part, 0] = np.r_[_SPANS, np.nan][needed]
    known, causes = np.flatnonzero(np.isfinite(table[:, 0])), {}
    spans = table[known, 0]
    for (span, reach), group in _groups(spans, _reach(centres[known], deviations[known], spans)):
        group = known[group]
        try:
            mesh = curve.mesh(reach)
        except Unresolved as error:
            causes[str(error)] = group
            continue
        cuts = np.arange(-span, span + 0.5)
        counts = _edges_within(mesh, centres[group], span * deviations[group])[1]
        for part in (group[k] for k in _parts(counts + len(cuts))):
            rule = _legendre(*_pieces(mesh, centres[part], deviations[part], cuts))
            own = part[rule.owners, None]
            values = curve(centres[own] + deviations[own] * rule.nodes) - table[own, 1]
            table[part, 2] = rule._replace(weights=rule.weights * values).mean(values, len(part))
            table[part, 3:] = _series(rule, values, len(part))
    failed = ~np.isfinite(table).all(1)
    table[failed] = np.nan
    for cause, group in causes.items():
        unknown(cause)
        failed[group] = False
    if failed.any():
        unknown(_NOT_FINITE)
    return table


def _series(rule: _Rule, values: np.ndarray, count: int) -> np.ndarray:
    """`[count, terms]`, by the recurrence He(n + 1) = z He(n) − n He(n − 1)."""
    sums = np.empty((_TERMS, count))
    starts = np.searchsorted(rule.owners, np.arange(count)) * rule.nodes.shape[1]
    z, now = rule.nodes.ravel(), (rule.weights * values).ravel()
    before, spare = np.zeros_like(now), np.empty_like(now)
    for n in range(_TERMS):
        sums[n] = np.add.reduceat(now, starts)
        before *= -n
        before += np.multiply(z, now, out=spare)
        before, now = now, before
    return sums.T / np.sqrt(np.r_[1.0, np.arange(1, _TERMS)].cumprod())


def _pieces(
    mesh: Mesh, centres: np.ndarray, deviations: np.ndarray, cuts: np.ndarray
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


def _legendre(owners: np.ndarray, low: np.ndarray, high: np.ndarray) -> _Rule:
    (nodes, weights), half = _sixteen_nodes(), (high - low)[:, None] / 2
    z = low[:, None] + half * (1 + nodes)
    return _Rule(owners, z, half * weights * normal_density(z))


def _two_nodes(owners: np.ndarray, low: np.ndarray, high: np.ndarray) -> _Rule:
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
    return _Rule(owners, nodes, mass[:, None] / (1 + ratio**2))


def _bulk_cuts(span: float) -> np.ndarray:
    upper = np.r_[4.25, np.arange(8.5, span + 1, 2)]
    return np.r_[-upper[::-1], 0, upper]


class _Split(NamedTuple):
    """Fields `centres` + `shared` x + `own` y, where only the normal x is common to a pair."""

    curve: Curve
    mesh: Mesh
    centres: np.ndarray
    shared: np.ndarray
    own: np.ndarray

    def edges(self, part: np.ndarray | slice, span: float) -> tuple[np.ndarray, ...]:
        radii = span * (abs(self.shared[part]) + self.own[part])
        return _edges_within(self.mesh, self.centres[part], radii * (self.shared[part] != 0))

    def cuts(self, part: np.ndarray, steps: np.ndarray, span: float) -> tuple[np.ndarray, ...]:
        """Owners and places in x. The mean over y rounds a sharp edge off over a few `steps`."""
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
        """The mean and the variance over y."""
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
        """The same, from the chance that y takes the field past each jump."""
        jumps, values = self.mesh.edges[1:-1], self.mesh.values
        first, here, last = (np.searchsorted(jumps, centres + k * span * own) for k in (-1, 0, 1))
        origins = np.where(own > 0, values[here], self.curve(centres))
        found, heights, sums = np.empty((2, len(own))), np.diff(values), values[1:] + values[:-1]
        for part in _parts((last - first + 1) / 16):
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
    ) -> Iterator[tuple[np.ndarray, _Rule]]:
        mesh, rest, cuts = self.mesh, np.arange(len(own)), np.array([-span, span])
        if mesh.degree > 1:
            room, cuts = mesh.room(centres) * (_SPANS[0] / span), _bulk_cuts(span)
            orders = np.select([room >= _VERY_SMOOTH * own, room >= _SMOOTH * own], [10, 32], 0)
            for order in (10, 32):
                places = rest[orders == order]
                for part in (places[k] for k in _parts(np.full(len(places), order / 16))):
                    rule = (np.broadcast_to(x, (len(part), order)) for x in gauss_hermite(order))
                    yield part, _Rule(np.arange(len(part)), *rule)
            rest = rest[orders == 0]
        counts = _edges_within(mesh, centres[rest], span * own[rest])[1] + len(cuts) - 1
        for part in (rest[k] for k in _parts(counts / (1 if mesh.degree > 1 else 8))):
            pieces = _pieces(mesh, centres[part], own[part], cuts)
            yield part, _legendre(*pieces) if mesh.degree > 1 else _two_nodes(*pieces)


def _evenly_where_cheaper(rule: _Rule, spacings: np.ndarray, span: float) -> _Rule:
    """The mean over y is smooth whatever the curve is, so evenly spaced nodes are exact too."""
    width = rule.nodes.shape[1]
    rows = np.ceil(2 * span / spacings / width)
    is_even = rows < np.bincount(rule.owners)
    owners, within = ragged(np.where(is_even, rows, 0).astype(int))
    spacing = (2 * span / width / rows)[owners, None]
    x = spacing * (width * within[:, None] + np.arange(width) + 0.5) - span
    even, is_kept = _Rule(owners, x, spacing * normal_density(x)), ~is_even[rule.owners]
    return _Rule(*(np.concatenate([a[is_kept], b]) for a, b in zip(rule, even, strict=True)))


def _by_quadrature(pair: list[_Split], span: float) -> np.ndarray:
    """Given x the two are independent, so the gap is a sum of squares and keeps its digits."""
    ratios = [np.nan_to_num(side.own / abs(side.shared), posinf=span) for side in pair]
    steps, bulk = (4 * np.maximum(*ratios)).clip(1e-100, 4 * span), _bulk_cuts(span)
    counts = sum(side.edges(slice(None), span)[1] for side in pair)
    gaps = np.empty(len(steps))
    for part in _parts(np.minimum(6 * counts, counts + 2 * span / steps) + len(bulk)):
        cuts = [side.cuts(part, steps[part], span) for side in pair]
        cuts.append((np.repeat(np.arange(len(part)), len(bulk)), np.tile(bulk, len(part))))
        owners, places = map(np.concatenate, zip(*cuts, strict=True))
        order = np.lexsort((places, owners))
        owners, places = owners[order], places[order].clip(-span, span)
        is_panel = places[1:] > places[:-1]  # which is never so from one owner to the next
        rule = _legendre(owners[1:][is_panel], places[:-1][is_panel], places[1:][is_panel])
        rule = _evenly_where_cheaper(rule, np.minimum(0.15 * steps[part], 0.5), span)
        entries = np.repeat(part[rule.owners], rule.nodes.shape[1])
        (g, g_variance), (h, h_variance) = (
            x.given(entries, rule.nodes.ravel(), span) for x in pair
        )
        squares = (g - h) ** 2 + np.maximum(g_variance + h_variance, 0)
        gaps[part] = rule.mean(squares.reshape(rule.nodes.shape), len(part))
    return gaps
