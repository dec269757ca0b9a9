"""The mean of a score over many fields, from lines through scrambled Sobol points.

Each piece of a line has evenly spaced nodes with a random shift. So the mean is unbiased wherever
the lines are cut, and the scatter between the scrambles gives its error.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy  # which loads scipy.special only when that is used
import torch

from .lines import MOST_HALVINGS, LineIntegrand, Lines

AIM = 0.01  # the error, as a share of the mean size of the score
_SCRAMBLES, _STANDARD_ERRORS = 16, 4
# These count lines. The second is for a score that has been 0 on all of them.
_FIRST_LINES, _LINES_FOR_ZERO, _FEWEST_LINES, _MOST_LINES = 2**8, 2**13, 2**11, 2**19
_LINES_AT_ONCE, _MOST_NUMBERS = 2**12, 2**23
_CELLS, _CELLS_FOR_CURVES = 6, 96
_FEWEST_NODES, _FIXED_NODES, _MOST_NODES = 8, 24, 256
_DIRECTIONS = 32
_MOST_NOISE = 0.01  # the variance that a line's nodes may add, over its mean square
_WIDER = 0.0


class LineRule(NamedTuple):
    """How finely each line is integrated."""

    cells: int  # in which jumps are looked for
    halvings: int = MOST_HALVINGS
    nodes: int = _FIXED_NODES  # in each piece


class Component(NamedTuple):
    """One Gaussian of a mixture. Its fields are `centre` plus `axes` times standard normals."""

    weight: float
    centre: np.ndarray
    axes: np.ndarray  # the lines follow axis 0
    numbers: np.ndarray

    def lines(self, points: np.ndarray) -> Lines:
        """The lines through standard normal points, whose last row is their squared distance."""
        origins = np.empty((len(self.centre) + 1, points.shape[1]))
        origins[:-1], origins[-1] = self.axes[:, 1:] @ points[:-1], points[-1]
        origins[:-1] += self.centre[:, None]
        shared = np.concatenate([self.axes[:, 0], self.numbers])[None]
        return Lines(origins, np.zeros(points.shape[1], int), shared)


def turned(factor: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Other axes for the same covariance, of which the first is `factor` @ ±`direction`."""
    mirror = direction / np.sqrt((direction**2).sum(-1, keepdims=True))
    mirror[..., 0] += np.where(mirror[..., 0] < 0, -1, 1)
    images = np.einsum("...ij,...j->...i", factor, mirror) / abs(mirror[..., :1])
    return factor - images[..., None] * mirror[..., None, :]


def best_direction(
    integrand: LineIntegrand, factor: np.ndarray, count: int, numbers: np.ndarray
) -> tuple[np.ndarray, int]:
    """A direction among the first `count` normals, and the cells that lines along it need.

    It crosses every kind of jump as steeply as may be. A line that runs beside a jump would miss
    the mistakes there, or else lie wholly among them.
    """
    directions = np.random.default_rng(0).standard_normal((_DIRECTIONS, len(factor)))
    directions[:, count:] = 0
    points = _points(len(factor), 0, _FIRST_LINES, 0)[:-2]
    each = [
        Component(1, np.zeros(len(factor)), turned(factor, x), numbers).lines(points)
        for x in directions
    ]
    changes = []
    for lines in each:
        _, places, change = integrand.jumps(lines, _CELLS_FOR_CURVES, 20)
        changes.append(abs(change[abs(places) < 0.5]).round(9))
    kinds = np.unique(np.concatenate(changes))
    crossings = np.array([np.bincount(kinds.searchsorted(x), None, len(kinds)) for x in changes])
    best = (crossings.mean(0) ** 2 / (crossings + 0.1)).sum(1).argmin()
    few, many = (
        sum((abs(integrand.jumps(x, cells, 20)[1]) < 0.9).sum() for x in each[:8])
        for cells in (_CELLS, _CELLS_FOR_CURVES)
    )
    return directions[best] / np.linalg.norm(directions[best]), (
        _CELLS if few == many else _CELLS_FOR_CURVES
    )


def by_sampling(
    integrand: LineIntegrand, mixture: list[Component], cells: int | None, lines: int, seed: int
) -> tuple[float, float, float]:
    """The mean of the score, the mean of its size, and the error.

    It takes so many `lines`, or with 0 as many as the `AIM` needs.
    """
    rule, most = LineRule(cells or _CELLS), lines
    if not lines:
        rule, lines = _fitted_rule(integrand, mixture, rule), _FEWEST_LINES
        most = min(_MOST_LINES, max(lines, _MOST_NUMBERS // integrand.fields))
    sums, size, largest, done = np.zeros(_SCRAMBLES), 0.0, 0.0, 0
    while True:
        for first in range(done, lines, count := min(lines - done, _LINES_AT_ONCE)):
            points = _points(integrand.fields, first, count, seed)
            values = sum(_along_lines(integrand, x, points, rule).sum(0) for x in mixture)
            sums += np.reshape(values, (-1, _SCRAMBLES)).sum(0)
            size, largest = size + np.abs(values).sum(), max(largest, np.abs(values).max())
        scatter = _STANDARD_ERRORS * sums.std(ddof=1) * _SCRAMBLES**0.5
        # A region that few lines have met, or none, does not show in the scatter.
        error = np.hypot(scatter, 3 * largest if size else 1 / rule.nodes)
        if not error > AIM * size or 2 * lines > (most if size else min(most, _LINES_FOR_ZERO)):
            return sums.sum() / lines, size / lines, error / lines
        done, lines = lines, 2 * lines


def _fitted_rule(integrand: LineIntegrand, mixture: list[Component], rule: LineRule) -> LineRule:
    """A rule whose own noise is small beside the scatter between the lines."""
    points = _points(integrand.fields, 0, _FIRST_LINES, 0)
    if integrand.has_jumps:
        widths = np.concatenate(
            [integrand.pieces(x.lines(points[:-2]), *rule[:2]).widths for x in mixture]
        )
        thin = np.partition(widths, len(widths) // 10)[len(widths) // 10]
        rule = rule._replace(halvings=int(np.clip(2 - np.log2(thin + 1e-20), 10, MOST_HALVINGS)))
    rule = rule._replace(nodes=_FEWEST_NODES)
    while rule.nodes < _MOST_NODES:
        # Every other node makes a rule of its own, so twice the nodes show the noise of this one.
        twice = rule._replace(nodes=2 * rule.nodes)
        even, odd = sum(_along_lines(integrand, x, points, twice) for x in mixture)  # type: ignore[misc]
        if not np.square(even - odd).sum() > _MOST_NOISE * np.square(even + odd).sum():
            break
        rule = twice
    return rule


def _along_lines(
    integrand: LineIntegrand, component: Component, points: np.ndarray, rule: LineRule
) -> np.ndarray:
    """Each line's share in the mean, from its even and from its odd nodes: `[2, lines]`."""
    lines, (shifts, weights) = component.lines(points[:-2]), points[-2:]
    pieces, steps = integrand.pieces(lines, *rule[:2]), np.arange(rule.nodes) / rule.nodes
    (values,) = integrand.values(lines, pieces, steps, shifts[pieces.lines] / rule.nodes)
    halves = [np.bincount(pieces.lines, values[k::2].sum(0) * pieces.widths) for k in (0, 1)]
    return np.array(halves) * (weights * (component.weight / rule.nodes))


@lru_cache(2 * _MOST_LINES // _LINES_AT_ONCE)
def _points(fields: int, first: int, count: int, seed: int) -> np.ndarray:
    """For each line: its normals, their squared distance, the shift of its nodes, and its weight.

    The scrambles take turns. The normals are drawn too wide, so that more lines meet the tails.
    """
    parts = []
    for scramble in range(_SCRAMBLES):
        engine = torch.quasirandom.SobolEngine(fields, True, seed * _SCRAMBLES + scramble)
        engine.fast_forward(first // _SCRAMBLES)
        parts.append(engine.draw(count // _SCRAMBLES, dtype=torch.float64).cpu().numpy())
    uniforms = np.stack(parts, 1).reshape(count, fields).T.clip(2.0**-31, 1 - 2.0**-31)
    variance = 1 + _WIDER / (fields - 1)
    normals = np.sqrt(variance) * scipy.special.ndtri(uniforms[:-1])
    distances = np.square(normals).sum(0)
    weights = variance ** (len(normals) / 2) * np.exp(distances * (1 / variance - 1) / 2)
    return np.ascontiguousarray(np.vstack([normals, distances, uniforms[-1], weights]))
