"""The mean of a score over many fields, from lines through scrambled Sobol points.

Each piece of a line has evenly spaced nodes with a random shift. So the mean is unbiased wherever
the lines are cut, and the scatter between the scrambles gives its error.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy  # which loads scipy.special only when that is used
import torch

from .lines import MOST_HALVINGS, Gaussians, LineIntegrand, turned

# Errors, as shares of the mean size of the score. The second leaves room for a state's neighbours.
_AIM, _AIM_OF_FIRST = 0.01, 0.009
UNSURE, NEGLIGIBLE = 0.1, 2e-4  # an error is large if it is past this share and this number
_SCRAMBLES, STANDARD_ERRORS = 16, 4
_FEWEST_LINES, _FEWEST_ALONE, _MOST_LINES = 2**9, 2**11, 2**18
_TRIAL_LINES, _LINES_AT_ONCE, _MOST_NUMBERS = 2**8, 2**13, 2**23
_CELLS, _CELLS_FOR_CURVES = 5, 95
_FEWEST_NODES, _FIXED_NODES, _MOST_NODES = 8, 16, 256
_MOST_NOISE = 0.01  # the variance that a line's nodes may add, over its mean square
_MOST_RATIO = 3.0  # between the means of states that are taken as neighbours
_DIRECTIONS = 32
# A line's normals are drawn with this much more variance in all, to meet the tails more often.
_WIDER = 0.7
_FEWEST_THAT_COUNT = 64  # if `_lines_that_count` is below this, wider normals are tried
_GRAZED = 0.01  # the share of a thin region along a curved jump that cells and nodes may miss


class LineGrid(NamedTuple):
    """How finely each line is integrated."""

    cells: int = _CELLS  # in which jumps are looked for
    halvings: int = MOST_HALVINGS
    nodes: int = _FIXED_NODES  # in each piece
    variance: float = 1.0  # of the normals that are drawn for it, apart from `_WIDER`


def best_lines(
    integrand: LineIntegrand, factor: np.ndarray, count: int, numbers: np.ndarray
) -> tuple[np.ndarray, LineGrid]:
    """A direction among the first `count` normals of `factor`, and the grid for lines along it.

    It crosses every kind of jump as steeply as may be. A line that runs beside a jump would miss
    the mistakes there, or else lie wholly among them.
    """
    directions = np.random.default_rng(0).standard_normal((_DIRECTIONS, len(factor)))
    directions[:, count:] = 0
    axes, numbers = turned(factor, directions), np.tile(numbers, (_DIRECTIONS, 1))
    points = _points(len(factor), 0, _TRIAL_LINES, 0)[:-1]
    lines = Gaussians(1.0, 0 * directions, axes, numbers).lines(np.arange(_DIRECTIONS), points)
    cell, places, changes = integrand.jumps(lines, _CELLS_FOR_CURVES, 20)
    is_near = abs(places) < 0.5
    kinds, kind = np.unique(abs(changes[is_near]).round(9), return_inverse=True)
    crossings = np.zeros((_DIRECTIONS, len(kinds)))
    np.add.at(crossings, (lines.owners[cell[is_near] // _CELLS_FOR_CURVES], kind), 1)
    best = directions[(crossings.mean(0) ** 2 / (crossings + 0.1)).sum(1).argmin()]
    # A line may graze a curved jump, and then crosses it twice within one wide cell.
    found = integrand.jumps(lines, _CELLS, 20)[1]
    is_curved = (abs(found) < 0.9).sum() < (abs(places) < 0.9).sum() - 2
    return best / np.linalg.norm(best), LineGrid(_CELLS_FOR_CURVES if is_curved else _CELLS)


class LineSampler(NamedTuple):
    """Takes means over the sum of its `parts`: one for each cluster, or else a single one.

    Each result is `[3, states]`: the mean, the size and the error. The size is the mean of the
    lines' absolute values.
    """

    integrand: LineIntegrand
    parts: list[Gaussians]
    grid: LineGrid
    seed: int

    def on_lines(self, states: np.ndarray, lines: int) -> np.ndarray:
        """The means over so many lines."""
        sums, sizes = self._sums(states, 0, lines)
        return self._stated(sums / lines, sizes / lines, lines)

    def to_one_percent(self, states: np.ndarray) -> np.ndarray:
        """The means, each over as many lines as it needs.

        Few lines give the difference between two neighbouring states, since they err alike for
        both. So the first state takes many, and then corrects the others.
        """
        sampler, others = self._replace(grid=self._fitted_grid(states[:1])), states[1:]
        first, stages = sampler._refined(states[:1], _AIM_OF_FIRST, _FEWEST_ALONE, {})
        corrections = {
            k: np.nan_to_num(stages[max(stages)] - x, posinf=0, neginf=0) for k, x in stages.items()
        }
        sizes = sampler._sums(states, 0, _TRIAL_LINES // 4)[1] + 1e-300
        is_near = (sizes[1:] < _MOST_RATIO * sizes[0]) & (sizes[0] < _MOST_RATIO * sizes[1:])
        found = np.zeros((3, len(others)))
        found[:, is_near] = sampler._refined(others[is_near], _AIM, _FEWEST_LINES, corrections)[0]
        if sampler.grid.cells == _CELLS_FOR_CURVES:
            for part in (first, found):
                part[2] += _GRAZED * part[1]
        if not is_near.all():
            found[:, ~is_near] = self.to_one_percent(others[~is_near])
        return np.hstack([first, found])

    def _refined(
        self, states: np.ndarray, aim: float, fewest: int, corrections: dict[int, np.ndarray]
    ) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """Double the lines until the errors are small. It also returns each count's means."""
        most = min(_MOST_LINES, _MOST_NUMBERS // self.integrand.fields)
        sums, sizes = np.zeros((len(states), _SCRAMBLES)), np.zeros(len(states))
        found, stages, at = np.empty((3, len(states))), {}, np.arange(len(states))
        done, lines = 0, _FEWEST_LINES
        while len(at):
            for total, part in zip((sums, sizes), self._sums(states[at], done, lines), strict=True):
                total[at] += part
            stages[lines] = means = sums[at] / lines + corrections.get(lines, 0)
            found[:, at] = _, size, error = self._stated(means, sizes[at] / lines, lines)
            # A tiny mean that the most lines would not resolve either is left with its error.
            is_futile = (error * lines / most > aim * size) & (error < NEGLIGIBLE / 3)
            is_done = ~(error > aim * size) | is_futile | (2 * lines > most)
            at = at[~is_done | (lines < fewest)]
            done, lines = lines, 2 * lines
        return found, stages

    def _stated(self, means: np.ndarray, sizes: np.ndarray, lines: int) -> np.ndarray:
        """The result, from each scramble's share of the mean."""
        errors = STANDARD_ERRORS * means.std(1, ddof=1) * _SCRAMBLES**0.5
        # A region that no line has met does not show in the scatter. It may be like those that few
        # have met.
        errors += (errors >= 3 * UNSURE * sizes) / (lines * self.grid.nodes)
        return np.array([means.sum(1), sizes, errors])

    def _sums(self, states: np.ndarray, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The sums over these lines: of each scramble's values, and of all absolute values."""
        sums, sizes = np.zeros((len(states), _SCRAMBLES)), np.zeros(len(states))
        count = min(stop - first, _LINES_AT_ONCE)
        for start in range(first, stop, count):
            points = _points(self.integrand.fields, start, count, self.seed)
            for k in range(0, len(states), together := _LINES_AT_ONCE // count):
                at = slice(k, k + together)
                values = self._along_lines(states[at], points).sum(0)
                sums[at] += values.reshape(len(values), -1, _SCRAMBLES).sum(1)
                sizes[at] += np.abs(values).sum(1)
        return sums, sizes

    def _along_lines(self, states: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Each line's value, from its even and from its odd nodes: `[2, states, lines]`."""
        (cells, halvings, nodes, variance), count = self.grid, len(points) - 2
        variance += _WIDER / count
        weights = variance ** (count / 2) * np.exp(points[-2] * (1 - variance) / 2) / nodes
        shifts = np.tile(points[-1] / nodes, len(states))
        found = np.zeros((2, len(states), len(weights)))
        points = points[:-1] * np.r_[[variance**0.5] * count, variance][:, None]
        for gaussians in self.parts:
            lines = gaussians.lines(states, points)
            pieces, steps = self.integrand.pieces(lines, cells, halvings), np.arange(nodes) / nodes
            (values,) = self.integrand.values(lines, pieces, steps, shifts[pieces.lines])
            for k, half in enumerate(found):
                sums = np.bincount(pieces.lines, values[k::2].sum(0) * pieces.widths)
                half += gaussians.weight * sums.reshape(half.shape)
        return found * weights

    def _fitted_grid(self, state: np.ndarray) -> LineGrid:
        """A grid whose own noise is small beside the scatter between the lines of this state."""
        points, grid = _points(self.integrand.fields, 0, _TRIAL_LINES, self.seed), self.grid
        lines = (x.lines(state, points[:-1]) for x in self.parts)
        each = (self.integrand.pieces(x, grid.cells, grid.halvings) for x in lines)
        widths = np.sort(np.concatenate([pieces.widths for pieces in each]))
        # Place the jumps to an eighth of the width of the thin pieces.
        halvings = int(np.clip(3 - np.log2(widths[len(widths) // 10] + 1e-20), 10, MOST_HALVINGS))
        # The nodes meet a wide region that the cells have missed, so only a thin one needs many.
        grid = LineGrid(min(grid.cells, _CELLS * 2 ** (halvings - 10)), halvings, _FEWEST_NODES)
        if (counting := self._replace(grid=grid)._lines_that_count(state)) < _FEWEST_THAT_COUNT:
            for wider in (grid._replace(variance=x) for x in (2.0, 4.0, 8.0)):
                if (more := self._replace(grid=wider)._lines_that_count(state)) > 1.5 * counting:
                    grid, counting = wider, more
        while grid.nodes < _MOST_NODES:
            # Every other node makes a grid of its own, so twice the nodes show this one's noise.
            twice = grid._replace(nodes=2 * grid.nodes)
            even, odd = self._replace(grid=twice)._along_lines(state, points)
            if not np.square(even - odd).sum() > _MOST_NOISE * np.square(even + odd).sum():
                break
            grid = twice
        return grid

    def _lines_that_count(self, state: np.ndarray) -> float:
        """How many lines of equal values would give as sure a mean as 1,024 lines do."""
        points = _points(self.integrand.fields, 0, 2**10, self.seed)
        values = self._along_lines(state, points).sum(0)
        return np.abs(values).sum() ** 2 / (np.square(values).sum() + 1e-300)


@lru_cache(2 * _MOST_LINES // _LINES_AT_ONCE)
def _points(fields: int, first: int, count: int, seed: int) -> np.ndarray:
    """For each line: its normals, their squared distance, and the shift of its nodes.

    The scrambles take turns.
    """
    parts = []
    for scramble in range(_SCRAMBLES):
        engine = torch.quasirandom.SobolEngine(fields, True, seed * _SCRAMBLES + scramble)
        engine.fast_forward(first // _SCRAMBLES)
        parts.append(engine.draw(count // _SCRAMBLES, dtype=torch.float64).cpu().numpy())
    uniforms = np.stack(parts, 1).reshape(count, fields).T.clip(2.0**-31, 1 - 2.0**-31)
    normals = scipy.special.ndtri(uniforms[:-1])
    return np.ascontiguousarray(np.vstack([normals, np.square(normals).sum(0), uniforms[-1]]))
