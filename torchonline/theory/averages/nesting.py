"""Where to cut the two integrals of a rule over a plane, so that neither misses a window."""

from collections.abc import Callable

import numpy as np

from ..._support.gaussian.roots import Cuts, Functions, even_grid, find_cuts, joined
from ...compiler.analysis import BEND
from .sampler import Lines, Points, Sampler

_HEIGHTS = np.array([-5.03, 0.31, 4.97])  # of the inner variable, at which the outer is searched
_REACH = 8.5
_MOST_CURVES = 24
CROSSING = -3  # in `Cuts.functions`

Planes = Callable[[np.ndarray, np.ndarray, np.ndarray], Points]  # (planes, outer, inner variable)


def inner_cuts(
    sampler: Sampler, varying: tuple[str, ...], lines: Lines, count: int, reach: float, least: float
) -> Cuts:
    analysis = sampler.analysis(varying)
    is_straight = analysis is None or all(margin.is_straight for margin in analysis.margins)
    return sampler.cuts(
        varying, lines, count, even_grid(-reach, reach, 1 if is_straight else 12), least
    )


def outer_cuts(
    sampler: Sampler,
    planes: Planes,
    count: int,
    grid: np.ndarray,
    outer: tuple[str, ...],
    inner: tuple[str, ...],
    least: float = 1e-15,
) -> Cuts:
    """The places at which the inner integral may change abruptly, on each of `count` planes.

    Each margin is 0 on a curve. These are the places where a curve runs along the inner variable,
    and where two curves cross. `outer` and `inner` name the parts that each variable changes.
    """
    heights = _HEIGHTS if inner else _HEIGHTS[:1]

    def lines(line: np.ndarray, x: np.ndarray) -> Points:
        return planes(line // len(heights), x, heights[line % len(heights)])

    cuts = sampler.cuts(outer, lines, count * len(heights), grid, 1e-16 * grid[-1])
    cuts = cuts._replace(lines=cuts.lines // len(heights))
    if not inner:
        return cuts
    # A steep curve is within reach only between its cuts, so the search for crossings needs them.
    closer = np.unique(np.r_[grid[::2], grid[-1], cuts.places * (1 + 1e-9)].clip(grid[0], grid[-1]))
    return joined([cuts, _crossings(sampler, planes, count, closer, inner, least)])


def _crossings(
    sampler: Sampler,
    planes: Planes,
    count: int,
    grid: np.ndarray,
    inner: tuple[str, ...],
    least: float,
) -> Cuts:
    """Two narrow strips overlap in a small patch, which starts and ends where their edges cross."""
    analysis = sampler.analysis(inner)
    margins = [] if analysis is None else analysis.margins
    curves = [i for i, margin in enumerate(margins) if margin.kind != BEND][:_MOST_CURVES]
    if len(curves) < 2:
        return joined([])
    first, second = np.triu_indices(2 * len(curves), 1)

    def gaps(plane: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Between the lowest and highest roots of the margins, in every pairing."""
        cuts = inner_cuts(
            sampler, inner, lambda i, z: planes(plane[i], x[i], z), len(x), _REACH, least
        )
        lowest, highest = np.full(
            (2, len(margins) + 2, len(x)), np.nan
        )  # dips land in the last two
        np.fmin.at(lowest, (cuts.functions, cuts.lines), cuts.places)
        np.fmax.at(highest, (cuts.functions, cuts.lines), cuts.places)
        roots = np.concatenate(
            [lowest[curves], np.where(highest > lowest, highest, np.nan)[curves]]
        )
        gap = roots[first] - roots[second]
        return np.where(np.abs(gap) < 1e-12 + 100 * least, 0, gap)  # two margins may share a curve

    never = np.zeros(len(first), bool)
    cuts = find_cuts([Functions(gaps, never, never)], grid, count, 1e-11 * grid[-1])
    return cuts._replace(functions=np.full_like(cuts.functions, CROSSING))
