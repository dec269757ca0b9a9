"""Averages of any function g of a Gaussian field, and ⟨(g(u) − h(v))²⟩ for two such fields.

A pair's average comes from the two Hermite series where Parseval's identity bounds what they leave
out, and otherwise from `quadrature.py`. Every rule is cut at the edges of the function's mesh. It
is chosen from one entry's own numbers, so no value depends on the rest of its batch.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..messages import warn
from .adaptive import Unresolved
from .mesh import CORE, PanelMesh
from .quadrature import (
    LEAST_SPAN,
    MeshedFunction,
    Quadrature,
    SplitFields,
    chunks,
    cut_panels,
    edges_within,
    gaps_by_quadrature,
    legendre_nodes,
)

_TERMS = 128
_TRUNCATION = 1e-11  # the most that a series may leave out, as a share of the result
_LEAST_SHARE = 1e-4  # a result below this share of the squares that cancel in it needs quadrature
_SPANS = np.array([LEAST_SPAN, 12.5, 20.5, 36.5])  # standard deviations; wider for heavy tails
_NOT_FINITE = "its square is not finite there, or grows too fast to have a mean"
_PROBES = np.arange(-38, 38.1, 0.5)


class CurveMoments:
    """The moments of `curve`'s values, for fields with these means and deviations, each 1-D.

    Attributes:
        mean, variance: of the curve's values. They are NaN, with a warning that names the cause,
            where they cannot be computed.
        series: the coefficients of the normalised Hermite polynomials from degree 1.
    """

    def __init__(self, curve: MeshedFunction, centres: np.ndarray, deviations: np.ndarray) -> None:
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
        self,
        i: np.ndarray,
        other: "CurveMoments",
        j: np.ndarray,
        sides: np.ndarray,
        own: np.ndarray,
    ) -> np.ndarray:
        """⟨(g(u) − h(v))²⟩ for each field u of `i` here and v of `j` in `other`.

        Their correlation is `sides` × (1 − `own`), with `sides` = ±1. In this form a small angle
        keeps its digits.
        """
        gaps = (self._origin[i] - other._origin[j] + (self._shift[i] - other._shift[j])) ** 2
        gaps += self.variance[i] + other.variance[j]
        for part in chunks(np.ones(len(i))):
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
            try:
                pair = [
                    self._split(i[k], reach[0], 1.0, own[k]),
                    other._split(j[k], reach[1], sides[k], own[k]),
                ]
            except Unresolved as error:
                gaps[k] = unknown(str(error))
                continue
            with np.errstate(all="ignore"):
                gaps[k] = gaps_by_quadrature(pair, span)
            if not np.isfinite(gaps[k]).all():
                gaps[k[~np.isfinite(gaps[k])]] = unknown(_NOT_FINITE)
        return gaps

    def _split(self, k: np.ndarray, reach: float, sides: Any, own: np.ndarray) -> SplitFields:
        shared, apart = (self.deviations[k] * np.sqrt(share) for share in (1 - own, own))
        return SplitFields(
            self.curve, self.curve.mesh(reach), self.centres[k], sides * shared, apart
        )


def unknown(cause: str) -> float:
    """Warn that an error cannot be computed for this cause, and return NaN."""
    warn(
        "Errors such as eps_g are NaN where an activation cannot be integrated over the range of "
        f"its fields: {cause}. A Trainer's test_size counts the error instead."
    )
    return np.nan


def _reach(centres: np.ndarray, deviations: np.ndarray, spans: np.ndarray | float) -> np.ndarray:
    """How far the mesh must reach for these fields: a power of 2, in larger steps for huge ones."""
    bits = np.log2(np.maximum(abs(centres) + 1.5 * spans * deviations, CORE))
    steps = np.select([bits < 12, bits < 64], [1, 4], 64)
    return 2.0 ** (np.ceil(bits / steps) * steps)


def mesh_for(curve: MeshedFunction, deviation: float) -> PanelMesh:
    """The mesh for a centred field. Raises `Unresolved` if there is none."""
    return curve.mesh(float(_reach(np.zeros(()), np.array(deviation), LEAST_SPAN)))


def steps_of(curve: MeshedFunction, deviation: float) -> tuple[np.ndarray, np.ndarray]:
    """A step function's jumps, in deviations of a centred field, and its values between them."""
    if not deviation:
        return np.empty(0), curve(np.zeros(1))
    mesh = mesh_for(curve, deviation)
    first, last = np.searchsorted(mesh.edges, deviation * LEAST_SPAN * np.array([-1, 1]))
    return mesh.edges[first:last] / deviation, mesh.values[first - 1 : last]


def _groups(*keys: np.ndarray) -> Iterator[tuple[list[float], np.ndarray]]:
    """Each distinct combination of the keys' values, and the indices at which it occurs."""
    combinations, which = np.unique(np.stack(keys, 1), axis=0, return_inverse=True)
    return (
        (key, np.flatnonzero(which.ravel() == k)) for k, key in enumerate(combinations.tolist())
    )


def _expanded(curve: MeshedFunction, centres: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """A row for each field: its span, the value g₀ at its centre, ⟨(g − g₀)²⟩, and `_series`."""
    table = np.full((len(centres), 3 + _TERMS), np.nan)
    for part in chunks(np.full(len(centres), 10)):
        values = curve(centres[part, None] + deviations[part, None] * _PROBES)
        table[part, 1] = origin = values[:, len(_PROBES) // 2]
        sizes = np.nan_to_num(abs(values - origin[:, None]), posinf=0) * np.exp(-(_PROBES**2) / 4)
        matters = sizes > np.maximum(3e-6 * sizes.max(1, keepdims=True), 1e-120)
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
        counts = edges_within(mesh, centres[group], span * deviations[group])[1]
        for part in (group[k] for k in chunks(counts + len(cuts))):
            rule = legendre_nodes(*cut_panels(mesh, centres[part], deviations[part], cuts))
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


def _series(rule: Quadrature, values: np.ndarray, count: int) -> np.ndarray:
    """The Hermite coefficients of `values`, `[count, terms]`.

    They follow from the recurrence He(n + 1) = z He(n) − n He(n − 1).
    """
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
