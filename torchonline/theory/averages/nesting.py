"""Tools for nested integrals of a rule: where to cut them, and a cache of the rule's values.

A *margin* is a value inside the rule that crosses 0 where the rule jumps, kinks or bends.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch

from ..._support.gaussian.adaptive import Unresolved
from ..._support.gaussian.roots import Cuts, LineFunctions, even_grid, find_cuts, joined
from ...compiler.margins import BEND, FACTOR
from .probe import Lines, Points, RuleProbe

_HEIGHTS = np.array([-5.03, 0.31, 4.97])  # the inner variable while the outer one is searched
_REACH = 8.5
_AROUND = np.outer(
    [-1, 1], np.geomspace(1e-8, 1e-2, 5)
).ravel()  # shares of the outer variable's range
_NARROW, _MOST_NARROW = 0.02, 4  # a window's width; how many of them a line may have
_MOST_CURVES = 24
_WINDOW, _UNEVEN = 0.5, 10  # the widest window; how much a change of its width adds to that
CROSSING = -3  # in `Cuts.functions`
_KEPT = 4  # tables; more than one, since the stages of a step do not move in one direction
_COMPARED_WITHIN = 2  # radii
_SLACK = 10  # tolerances

Table = TypeVar("Table")
Planes = Callable[[np.ndarray, np.ndarray, np.ndarray], Points]  # (planes, outer, inner variable)


def inner_cuts(
    probe: RuleProbe, varying: tuple[str, ...], lines: Lines, count: int, reach: float, least: float
) -> Cuts:
    """Where the rule jumps on `count` lines, within `reach` standard deviations."""
    is_straight = all(margin.is_straight for margin in probe.margins(varying))
    return probe.cuts(
        varying, lines, count, even_grid(-reach, reach, 1 if is_straight else 12), least
    )


def outer_cuts(
    probe: RuleProbe,
    planes: Planes,
    count: int,
    grid: np.ndarray,
    outer: tuple[str, ...],
    inner: tuple[str, ...],
    least: float = 1e-15,
    first: Sequence[int] = (),
) -> Cuts:
    """The places at which the inner integral may change abruptly, on each of `count` planes.

    Each margin is 0 on a curve. These are the places where a curve runs along the inner variable,
    and where two curves cross. `outer` and `inner` name the parts that each variable changes.
    Only so many curves are followed, beginning with those of the inner margins `first`.
    """
    heights = _HEIGHTS if inner else _HEIGHTS[:1]

    def lines(line: np.ndarray, x: np.ndarray) -> Points:
        return planes(line // len(heights), x, heights[line % len(heights)])

    cuts = probe.cuts(outer, lines, count * len(heights), grid, 1e-16 * grid[-1])
    cuts = cuts._replace(lines=cuts.lines // len(heights))
    if not inner:
        return cuts
    # A steep curve is within reach only between its cuts, so the search for crossings needs them.
    closer = np.unique(np.r_[grid[::2], grid[-1], cuts.places * (1 + 1e-9)].clip(grid[0], grid[-1]))
    margins = probe.margins(inner)
    chosen = [i for i in dict.fromkeys([*first, *range(len(margins))]) if margins[i].kind != BEND]
    curves = _MarginCurves(probe, planes, inner, least, chosen[:_MOST_CURVES])
    return joined([cuts, curves.crossings(count, closer), curves.cuts_beside(outer, count, closer)])


def window_edges(
    probe: RuleProbe, planes: Planes, count: int, places: np.ndarray, inner: tuple[str, ...]
) -> list[int]:
    """The inner margins that bound a narrow window at any of the outer variable's `places`.

    A window lies between two curves that are close, and about as close on all `count` planes.
    """
    every = list(range(len(probe.margins(inner))))
    curves = _MarginCurves(probe, planes, inner, 1e-10, every)
    heights = curves.heights(np.tile(np.arange(count), len(places)), places.repeat(count))
    there = np.flatnonzero(np.isfinite(heights).any(1))
    heights = heights[there].reshape(len(there), len(places), count)
    gaps = np.abs(heights[:, None] - heights)
    least, most = np.fmin.reduce(gaps, -1), np.fmax.reduce(gaps, -1)
    is_window = (most > 1e-9) & (least + _UNEVEN * (most - least) < _WINDOW)
    is_window &= np.isfinite(gaps).sum(-1) > 1
    return (there[is_window.any((1, 2))] % len(every)).tolist()


class _MarginCurves:
    """Where margins are 0, as the lowest and the highest inner variable for each outer one."""

    def __init__(
        self,
        probe: RuleProbe,
        planes: Planes,
        inner: tuple[str, ...],
        least: float,
        chosen: list[int],
    ) -> None:
        self._probe, self._planes, self._inner, self._least = probe, planes, inner, least
        self._margins, self._chosen = probe.margins(inner), chosen

    def heights(self, plane: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The inner variable on each curve, `[curves, points]`; NaN where it is out of reach."""

        def lines(line: np.ndarray, z: np.ndarray) -> Points:
            return self._planes(plane[line], x[line], z)

        cuts = inner_cuts(self._probe, self._inner, lines, len(x), _REACH, self._least)
        if sum(margin.period > 0 for margin in self._margins) > 1:
            # Only the outermost two of a margin's curves are followed, so inner crossings are lost.
            gaps = np.diff(cuts.table(len(x), _REACH))
            if ((gaps > 1e-9) & (gaps < _NARROW)).sum(1).mean() > _MOST_NARROW:
                raise Unresolved("it has two narrow windows that repeat")
        # Cuts that are not a margin's root have negative numbers, and land in two spare rows.
        lowest, highest = np.full((2, len(self._margins) + 2, len(x)), np.nan)
        np.fmin.at(lowest, (cuts.functions, cuts.lines), cuts.places)
        np.fmax.at(highest, (cuts.functions, cuts.lines), cuts.places)
        highest[highest == lowest] = np.nan
        return np.concatenate([lowest[self._chosen], highest[self._chosen]])

    def crossings(self, count: int, grid: np.ndarray) -> Cuts:
        """Where two curves cross. That bounds the small patch in which two windows overlap."""
        if len(self._chosen) < 2:
            return joined([])
        first, second = np.triu_indices(2 * len(self._chosen), 1)

        def gaps(plane: np.ndarray, x: np.ndarray) -> np.ndarray:
            heights = self.heights(plane, x)
            gap = heights[first] - heights[second]
            return np.where(np.abs(gap) < 1e-12 + 100 * self._least, 0, gap)  # on a shared curve

        never = np.zeros(len(first), bool)
        cuts = find_cuts([LineFunctions(gaps, never, never)], grid, count, 1e-11 * grid[-1])
        # Where the ridges of two smooth bumps cross, nothing else tells the size of the patch.
        is_ridge = np.array([self._margins[i].kind == FACTOR for i in self._chosen] * 2)
        is_ridge &= any(margin.kind == BEND for margin in self._margins)
        at = (is_ridge[first] & is_ridge[second])[cuts.functions]
        around = (cuts.places[at, None] + grid[-1] * _AROUND).clip(grid[0], grid[-1])
        lines = np.r_[cuts.lines, np.repeat(cuts.lines[at], len(_AROUND))]
        return Cuts(lines, np.r_[cuts.places, around.ravel()], np.full(len(lines), CROSSING))

    def cuts_beside(self, outer: tuple[str, ...], count: int, grid: np.ndarray) -> Cuts:
        """The roots of gated margins, sought along both sides of every curve.

        Such a margin, as in `where(window, target, 0) > 1`, shows only inside the window.
        """
        margins = self._probe.margins(outer)
        gated = [i for i, margin in enumerate(margins) if not margin.gates.isdisjoint(self._inner)]
        if not (gated and self._chosen):
            return joined([])
        each, aside = 4 * len(self._chosen), 1e-9 + 1e3 * self._least

        def lines(line: np.ndarray, x: np.ndarray) -> Points:
            plane, curve = np.divmod(line, each)
            distinct, places = np.unique(plane + 1j * x, return_inverse=True)
            z = self.heights(distinct.real.astype(int), distinct.imag)[curve // 2, places]
            return self._planes(plane, x, z + aside * (-1) ** curve)

        cuts = self._probe.cuts(outer, lines, count * each, grid, 1e-13 * grid[-1])
        kept = np.isin(cuts.functions, gated)
        return Cuts(cuts.lines[kept] // each, cuts.places[kept], np.full(kept.sum(), CROSSING))


class TableCache(Generic[Table]):
    """The last few tables of a rule's values. Each serves the states near its own, reweighted.

    It has room for the tables of so many `learners`, which may be 0.
    """

    def __init__(self, learners: int) -> None:
        self._kept: deque[tuple[np.ndarray, np.ndarray, Table]] = deque(maxlen=_KEPT * learners)

    def moments(
        self,
        place: np.ndarray,
        radius: np.ndarray,
        make: Callable[[], Table],
        weigh: Callable[[Table], np.ndarray],
        tolerance: float,
    ) -> np.ndarray:
        """`weigh` a table that holds at `place`, or a new one, which holds within `radius` of it.

        `weigh` gives two rows that are linear in f, then ⟨f²⟩ and any ⟨λ⟩ and ⟨g⟩.

        Raises:
            Unresolved: if a new table disagrees with its neighbour. One of them has then missed a
                feature of the rule, and reusing its values would hide that error.
        """

        def tables_within(radii: float) -> Iterator[Table]:
            for centre, within, table in self._kept:
                if centre.shape == place.shape and (abs(place - centre) <= radii * within).all():
                    yield table

        for table in tables_within(1):
            return weigh(table)
        neighbours = list(tables_within(_COMPARED_WITHIN))
        table = make()
        self._kept.appendleft((place, radius, table))
        moments = weigh(table)
        for neighbour in neighbours[-1:]:
            sizes = np.abs(moments).max(1, keepdims=True)
            sizes[:2] = np.maximum(sizes[:2], np.sqrt(sizes[2]))
            if (np.abs(weigh(neighbour) - moments) > _SLACK * tolerance * sizes).any():
                raise Unresolved("its meshes disagree")
        return moments


def reweighted(
    z: np.ndarray, stretch: np.ndarray | float, shift: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """The points `stretch z + shift`, and the factors that carry normal weights over to them."""
    moved = stretch * z + shift
    # Torch's exp uses vector instructions on every processor, and NumPy's only on some.
    factors = torch.from_numpy((z - moved) * (z + moved)).mul_(0.5).exp_().numpy()
    return moved, stretch * factors
