"""Integrates dC/dt = A C + C Aᵀ + D, for costly A and D that may be stiff and span decades.

Time is cut into *panels*. On each, A and D are polynomials through their values at five nodes, and
C is carried through short substeps by matrix exponentials.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

_NODES = legendre.leggauss(5)[0]
_FIT = np.linalg.inv(legendre.legvander(_NODES, len(_NODES) - 1))
_MIDDLE = len(_NODES) // 2
_SUBSTEPS, _TERMS = 24, 6
_TOLERANCE = 3e-3  # for a polynomial of a lower degree than the one that is used
_SHORTEST, _FIRST, _LONGER = 1e-7, 0.25, 4  # lengths of a panel, and the most that they grow by
_NARROWEST, _LOOSER = 1e-11, 3  # an axis's share of the variance; its factor on the tolerance
_NUMBERS_AT_ONCE = 2**19


class Coefficients(NamedTuple):
    """The terms of the equation at one time."""

    A: np.ndarray
    D: np.ndarray
    scales: np.ndarray  # of the entries; in these units A, D and C change slowly
    curvature: Callable[[np.ndarray], np.ndarray]  # the second-order rates, given C


class CovariancePanel(NamedTuple):
    """The solution on one panel."""

    times: np.ndarray  # the wanted times that lie in it, and its end
    covariances: np.ndarray  # [times, 2, entries, entries]: the solution, and a cruder check
    shifts: np.ndarray  # [times, entries]: the second-order shift b; db/dt = A b + curvature(C)


def fewest_calls(duration: float) -> int:
    """How often the coefficients are needed, if every panel is as long as it may be."""
    count = math.log(1 + (_LONGER - 1) * duration / (1.2 * _FIRST), _LONGER)
    return (len(_NODES) + 1) * math.ceil(count)


def panels(
    coefficients: Callable[[float, bool], Coefficients],
    first: np.ndarray,
    times: np.ndarray,
    breaks: list[float],
    has_differences: bool,
) -> Iterator[CovariancePanel]:
    """The solution that is `first` at `times[0]`, panel by panel.

    `coefficients(t, is_check)` may jump at the `breaks`. With `has_differences`, the narrow axes of
    C are resolved too: where learners grow alike, their cosine depends on those alone.
    """
    last, length = CovariancePanel(times[:1], np.stack([first] * 2)[None], 0 * first[:1]), _FIRST
    for end in [*(x for x in breaks if times[0] < x < times[-1]), times[-1]]:
        while (t := last.times[-1]) < end:
            shortest = _SHORTEST + 1e-3 * (t - times[0])
            length = max(length, shortest)
            stop = end if t + 1.2 * length >= end else t + length
            wanted = np.union1d(times[(times > t) & (times < stop)], [stop])
            found, excess = _panel(coefficients, last, wanted, length == shortest, has_differences)
            length = (stop - t) * np.clip(0.8 * (excess + 1e-9) ** -0.25, 0.2, _LONGER)
            if found is not None:
                yield (last := found)


def _panel(
    coefficients: Callable[[float, bool], Coefficients],
    last: CovariancePanel,
    wanted: np.ndarray,
    is_shortest: bool,
    has_differences: bool,
) -> tuple[CovariancePanel | None, float]:
    """The panel after `last`, or None if it must be shorter; and its error over the tolerance."""
    begin, first = last.times[-1], last.covariances[-1]
    half = (wanted[-1] - begin) / 2
    nodes = [coefficients(begin + half * (1 + x), False) for x in _NODES]
    check = coefficients(begin + half, True)
    unmoved = CovariancePanel(wanted, *(np.stack([part[-1]] * len(wanted)) for part in last[1:]))
    if not (first.any() or any(node.D.any() for node in nodes)):
        return unmoved, 0.0

    # The units change exponentially over the panel, which adds a constant to A.
    middle = nodes[_MIDDLE].scales
    slopes = np.log(nodes[-1].scales / nodes[0].scales) / (2 * _NODES[-1])

    def units(x: np.ndarray | float) -> np.ndarray:
        return middle * np.exp(np.multiply.outer(x, slopes))

    def in_units(node: Coefficients, x: float) -> np.ndarray:
        own = units(x)
        A = node.A * own / own[:, None] - np.diag(slopes / half)
        return half * np.stack([A, node.D / own / own[:, None]])

    values = np.stack([in_units(*pair) for pair in zip(nodes, _NODES, strict=True)])
    series = np.stack([np.tensordot(_FIT, values, 1)] * 3, 1)  # solution, check, lower degree
    series[0, 1] += in_units(check, 0.0) - values[_MIDDLE]
    series[-1, 2] = 0
    if not np.isfinite(series).all():
        return unmoved._replace(shifts=np.nan * unmoved.shifts) if is_shortest else None, 1e9

    ends = (wanted - begin) / half - 1
    edges = np.union1d(np.linspace(-1, 1, _SUBSTEPS + 1)[:-1], ends)
    if np.abs(values[:, 0].diagonal(0, 1, 2)).max() > _SUBSTEPS / 8:
        # A fast variable remembers only the last substep, so that one must be short.
        edges = np.union1d(edges, (ends[:, None] - 4.0 ** -np.arange(1, 3) / _SUBSTEPS).clip(-1))
    C = first[[0, 1, 0]] / units(-1.0) / units(-1.0)[:, None]
    axes = np.linalg.eigh(C[0])[1][:, : len(middle) * (has_differences and first.any())]
    kept, variances, passings, at_nodes = [], [], [], []
    is_wanted, near_nodes = np.isin(edges[1:], ends), np.searchsorted(edges[1:], _NODES)
    for index, (passing, mean, added) in enumerate(_substeps(series, edges)):
        C = passing @ C @ passing.mT + added
        turned = (units(edges[index + 1]) / units(-1.0))[:, None] * axes
        variances.append(np.hstack([C.diagonal(0, 1, 2), (turned * (C @ turned)).sum(1)]))
        passings.append((passing[0].copy(), mean))
        kept += [C[:2]] * int(is_wanted[index])
        at_nodes += [C[0]] * int((near_nodes == index).sum())
    fine, checked, crude = np.stack(variances, 1)
    is_axis, largest = np.arange(fine.shape[1]) >= len(middle), np.abs(fine[:, : len(middle)]).max()
    sizes = np.abs(fine) + np.abs(fine[-1]) + np.where(is_axis, _NARROWEST, 1e-6) * largest + 1e-300
    sizes[:, is_axis] *= _LOOSER
    # Coefficients that are known only roughly cannot be followed any closer.
    allowed = _TOLERANCE + (np.abs(checked - fine - (checked - fine)[0]) / sizes).max()
    excess = np.nan_to_num((np.abs(crude - fine) / sizes).max() / allowed, nan=1e9, posinf=1e9)
    if excess > 1 and not is_shortest:
        return None, float(excess)

    curvatures = [
        half * node.curvature(C * np.outer(own, own)) / own
        for node, C, own in zip(nodes, at_nodes, units(_NODES), strict=True)
    ]
    forcings = legendre.legvander((edges[1:] + edges[:-1]) / 2, len(_NODES) - 1) @ _FIT @ curvatures
    shifts = [last.shifts[-1] / units(-1.0)]
    for (passing, mean), forcing in zip(passings, forcings * np.diff(edges)[:, None], strict=True):
        shifts.append(passing @ shifts[-1] + mean @ forcing)
    scales = units(ends)
    covariances = np.stack(kept) * scales[:, None, None] * scales[:, None, :, None]
    moved = np.array(shifts[1:])[is_wanted] * scales
    return CovariancePanel(wanted, covariances, moved), float(excess)


def _substeps(series: np.ndarray, edges: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Each substep's exp(A h), its mean, and what D adds, with A and D taken in the middle."""
    powers = legendre.legvander((edges[1:] + edges[:-1]) / 2, len(series) - 1)
    powers *= np.diff(edges)[:, None]
    size = max(1, _NUMBERS_AT_ONCE // series[0].size)
    for part in np.split(powers, range(size, len(powers), size)):
        values = np.tensordot(part, series, 1)
        doublings = max(0, math.ceil(math.log2(4 * np.abs(values[:, :, 0]).sum(-1).max() + 1e-9)))
        A, D = np.moveaxis(values, 2, 0) / 2.0**doublings
        # exp(A h) − 1 keeps the slow variables' digits through many doublings.
        growth, added, identity = A / _TERMS, D, np.eye(A.shape[-1])
        for order in range(_TERMS, 1, -1):
            mean = identity + growth
            growth = A @ mean / (order - 1)
            added = D + ((moved := A @ added) + moved.mT) / order
        for _ in range(doublings):
            added = added + (identity + growth) @ added @ (identity + growth).mT
            mean, growth = mean + growth @ mean / 2, growth @ growth + 2 * growth
        yield from zip(identity + growth, mean[:, 0].copy(), added, strict=True)
