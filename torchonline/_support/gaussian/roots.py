"""Where functions cross zero or come close to it, along many lines at once.

A *dip* is a place where a function turns back before it reaches zero. A *cell* is the interval
between two neighbouring points of a line's grid.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .adaptive import Unresolved

_ROUNDING = 2e-14
_MOST_ROOTS_ON_A_LINE, _MOST_ROOTS = 2e5, 2e6
_ROUNDS = 60
_DEPTH = 0.1  # a dip is followed until it varies by less than this share of its distance from 0
_BESIDE = np.array([-1e-5, -1e-9, 1e-9, 1e-5])  # of a line's length; such points show the slope
_AROUND = np.array([-3e-2, -1e-4, -1e-8, 1e-8, 1e-4, 3e-2])  # of a bracket, around its estimate
_QUARTERS = np.arange(5) / 4

DIP, FLANK = -1, -2  # in `Cuts.functions`: a dip's bottom, and where its height has doubled


class LineFunctions(NamedTuple):
    """Functions of the place on a line, which are evaluated together."""

    at: Callable[[np.ndarray, np.ndarray], np.ndarray]  # (lines, places) → [functions, points]
    is_periodic: np.ndarray  # for each: whether every whole number counts as a zero
    may_dip: np.ndarray  # for each: whether it can turn round between two points of the grid


class Cuts(NamedTuple):
    """Places on numbered lines at which a function has a zero or a dip."""

    lines: np.ndarray
    places: np.ndarray
    functions: np.ndarray  # the number of the function that is zero there, over all stages

    def table(self, count: int, fill: float) -> np.ndarray:
        """`[count, most]`: each line's places in order, padded with `fill`."""
        order = np.lexsort((self.places, self.lines))
        lines = self.lines[order]
        columns = np.arange(len(lines)) - np.searchsorted(lines, lines)
        width = columns.max(initial=-1) + 1
        if count * width > _MOST_ROOTS:
            raise Unresolved("it has too many jumps or turns")
        table = np.full((count, width), fill)
        table[lines, columns] = self.places[order]
        return table


def joined(parts: Sequence[Cuts]) -> Cuts:
    nothing = Cuts(np.empty(0, int), np.empty(0), np.empty(0, int))
    return Cuts(*map(np.concatenate, zip(nothing, *parts, strict=True)))


def even_grid(low: float, high: float, cells: int) -> np.ndarray:
    """An even grid whose inner points avoid round numbers, where a function could be exactly 0."""
    return low + (high - low) * np.r_[0, (np.arange(cells) + 0.4142135623) / cells, 1]


def find_cuts(stages: Sequence[LineFunctions], grid: np.ndarray, count: int, least: float) -> Cuts:
    """The zeros and dips on `count` lines, between the ends of `grid`, to within about `least`.

    A stage's functions need only be continuous between the zeros of the stages before it. Those
    zeros join the grid, so |x − 1| − 10⁻⁹ is found to be negative at the zero of x − 1.
    """
    low, high = grid[0], grid[-1]
    beside = (high - low) * _BESIDE if any(s.may_dip.any() for s in stages) else _BESIDE[:0]
    grid = np.sort(np.r_[grid, low + beside[2:], high + beside[:2]])
    lines, places = np.repeat(np.arange(count), len(grid)), np.tile(grid, count)

    def insert(new_lines: np.ndarray, new_places: np.ndarray) -> None:
        nonlocal lines, places
        lines, places = np.r_[lines, new_lines], np.r_[places, new_places.clip(low, high)]
        order = np.lexsort((places, lines))
        lines, places = lines[order], places[order]

    found, first = list[Cuts](), 0
    with np.errstate(all="ignore"):
        for stage in stages:
            values = stage.at(lines, places)
            if stage.may_dip.any():
                bottoms, dips = _dips(stage, lines, places, values, least)
                if len(bottoms.lines):
                    found.append(dips._replace(places=dips.places.clip(low, high)))
                    insert(bottoms.lines, bottoms.places)
                    values = stage.at(lines, places)
            roots = _roots(stage, lines, places, values, least)
            found.append(roots._replace(functions=roots.functions + first))
            first += len(values)
            if len(roots.lines) and stage is not stages[-1]:
                at = roots.places[:, None]
                sides = np.hstack([at + _blur(at, least) * [-2, 2], at + beside])
                insert(np.repeat(roots.lines, sides.shape[1]), sides.ravel())
    return joined(found)


def _blur(places: np.ndarray, least: float) -> np.ndarray:
    """How far from each place rounding may put a root."""
    return _ROUNDING * np.abs(places) + least


def _is_wide(lines: np.ndarray, places: np.ndarray, least: float) -> np.ndarray:
    """Whether each cell lies on one line, and is more than the two sides of a root."""
    return (lines[1:] == lines[:-1]) & (np.diff(places) > 5 * _blur(places[1:], least))


def _own_values(
    stage: LineFunctions, functions: np.ndarray, lines: np.ndarray, trials: np.ndarray
) -> np.ndarray:
    """The values of function `functions[i]` on the line `lines[i]`, at the places `trials[i]`."""
    values = stage.at(np.repeat(lines, trials.shape[1]), trials.ravel())
    return values.reshape(-1, *trials.shape)[functions, np.arange(len(trials))]


def _crossings(
    stage: LineFunctions, wide: np.ndarray, values: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The function, the cell and the level of each crossing."""
    below, above = (
        np.minimum(values[:, :-1], values[:, 1:]),
        np.maximum(values[:, :-1], values[:, 1:]),
    )
    counts = (below < 0) & (above > 0)
    if stage.is_periodic.any():
        counts = np.where(stage.is_periodic[:, None], np.ceil(above) - np.floor(below) - 1, counts)
    functions, cells = np.nonzero((counts > 0) & wide)
    counts = counts[functions, cells]
    if counts.sum() > min(_MOST_ROOTS_ON_A_LINE * count, _MOST_ROOTS):
        raise Unresolved("it has too many jumps or turns")
    counts = counts.astype(int)
    functions, cells = np.repeat(functions, counts), np.repeat(cells, counts)
    ranks = np.arange(len(cells)) - np.repeat(np.cumsum(counts) - counts, counts)
    levels = np.where(
        stage.is_periodic[functions], np.floor(below[functions, cells]) + 1 + ranks, 0
    )
    return functions, cells, levels


def _roots(
    stage: LineFunctions, lines: np.ndarray, places: np.ndarray, values: np.ndarray, least: float
) -> Cuts:
    """The roots between the grid's points, from brackets narrowed around the secant's zero."""
    wide = _is_wide(lines, places, least)
    functions, cells, levels = _crossings(stage, wide, values, lines[-1] + 1)
    both, lines = cells[:, None] + [0, 1], lines[cells]
    ends, heights = places[both], values[functions[:, None], both] - levels[:, None]
    signs, open_ = np.sign(heights[:, :1]), np.arange(len(cells))
    for attempt in range(_ROUNDS):
        if not len(open_):
            break
        low, high = ends[open_, :1], ends[open_, 1:]
        share = heights[open_, :1] / (heights[open_, :1] - heights[open_, 1:])
        guess = low + (high - low) * np.where(np.isfinite(share), share, 0.5)
        trials = guess + _blur(guess, least) * [-0.9, 0.9]
        if attempt:
            others = guess + (high - low) * _AROUND, low + (high - low) * _QUARTERS[1:-1]
            trials = np.sort(np.hstack([trials, *others]))
        trials = trials.clip(low, high)
        inner = _own_values(stage, functions[open_], lines[open_], trials) - levels[open_, None]
        at = np.hstack([low, trials, high])
        seen = np.hstack([heights[open_, :1], inner, heights[open_, 1:]])
        chosen = np.arange(len(at))[:, None], (seen * signs[open_] > 0).argmin(1)[:, None] + [-1, 0]
        ends[open_], heights[open_] = at[chosen], seen[chosen]
        open_ = open_[np.diff(ends[open_])[:, 0] > 2 * _blur(ends[open_, 1], least)]
    return Cuts(lines, ends.mean(1), functions)


def _dips(
    stage: LineFunctions, lines: np.ndarray, places: np.ndarray, values: np.ndarray, least: float
) -> tuple[Cuts, Cuts]:
    """Follow each turn towards 0. Returns the lowest points, and cuts for the dips among them."""
    wide, slopes = _is_wide(lines, places, least), np.sign(np.diff(values))
    turns = (slopes[:, :-1] * slopes[:, 1:] < 0) & wide[:-1] & wide[1:] & stage.may_dip[:, None]
    functions, cells = np.nonzero(turns)
    three, signs = cells[:, None] + np.arange(3), slopes[functions, cells + 1][:, None]
    heights = signs * values[functions[:, None], three]
    levels = np.where(stage.is_periodic[functions, None], np.floor(heights[:, 1:2]), 0)
    heights, at, lines = heights - levels, places[three], lines[cells]

    def is_open(rows: np.ndarray) -> np.ndarray:
        bottom, is_wide = heights[rows, 1], np.ptp(at[rows], axis=1) > 8 * _blur(at[rows, 1], least)
        return (bottom > 0) & (heights[rows].max(1) > (1 + _DEPTH) * bottom) & is_wide

    deep = open_ = np.flatnonzero(is_open(np.arange(len(cells))))
    for _ in range(_ROUNDS):
        if not len(open_):
            break
        low, middle, high = np.hsplit(at[open_], 3)
        trials = np.hstack(
            [low + (middle - low) * _QUARTERS, middle + (high - middle) * _QUARTERS[1:]]
        )
        seen = (
            signs[open_] * _own_values(stage, functions[open_], lines[open_], trials)
            - levels[open_]
        )
        chosen = np.arange(len(seen))[:, None], seen[:, 1:-1].argmin(1)[:, None] + [0, 1, 2]
        at[open_], heights[open_] = trials[chosen], seen[chosen]
        open_ = open_[is_open(open_)]

    above = deep[heights[deep, 1] > 0]
    bottom = heights[above, 1]
    width = np.ptp(at[above], axis=1) / 2 * np.sqrt(bottom / (heights[above].max(1) - bottom))
    around = at[above, 1:2] + np.where(np.isfinite(width), width, 0)[:, None] * [-1, 0, 1]
    dips = Cuts(
        np.repeat(lines[above], 3), around.ravel(), np.tile([FLANK, DIP, FLANK], len(above))
    )
    return Cuts(lines[deep], at[deep, 1], functions[deep]), dips
