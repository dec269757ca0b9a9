"""An error function along lines through the fields, and the pieces between its jumps.

A line has the fields origin + s × slope, where s is a standard normal. Its *place* q runs from −1
to 1 while s covers all that float64 can weigh.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .jumps import JumpReader, bounded
from .kernel import LineKernel

MOST_HALVINGS = 46  # of a cell, which leaves a jump's place open by about 10⁻¹⁵
_STRETCH, _REACH = 2.5, 37.0  # s at small q over q, and s at q = 1
_FAR = 81.0  # a squared distance, in standard deviations, that no run would ever meet
_SAMPLES = 53
_MOST_JUMPS_IN_A_CELL = 16

# From the fields and some other numbers to the scores `[batch]`, and the outputs and the targets.
Scorer = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Lines(NamedTuple):
    """Some lines. Those of one owner, such as a state, are parallel."""

    origins: np.ndarray  # [fields + 1, lines]: the last row has the squared distance of each
    owners: np.ndarray  # [lines], sorted
    shared: np.ndarray  # [owners, numbers]: the slope, and then the scorer's other numbers


class Gaussians(NamedTuple):
    """One part of a mixture, at several states. Its fields are `centres` + `axes` × normals."""

    weight: float
    centres: np.ndarray  # [states, fields]
    axes: np.ndarray  # [states, fields, fields]; the lines follow the first
    numbers: np.ndarray  # [states, count]: for the scorer

    def lines(self, states: np.ndarray, points: np.ndarray) -> Lines:
        """Lines for each of the `states`, through the same `points` or through its own.

        The points are `[..., fields, lines]`: the other normals, and then their squared distance.
        """
        origins = np.empty((len(self.centres.T) + 1, len(states), points.shape[-1]))
        across = self.axes[states, :, 1:] @ points[..., :-1, :]
        np.add(across, self.centres[states, :, None], out=origins[:-1].swapaxes(0, 1))
        origins[-1] = points[..., -1, :]
        shared = np.concatenate([self.axes[states, :, 0], self.numbers[states]], 1)
        owners = np.arange(len(states)).repeat(points.shape[-1])
        return Lines(origins.reshape(len(origins), -1), owners, shared)


class Pieces(NamedTuple):
    """Intervals of places, sorted by their lines."""

    lines: np.ndarray
    lows: np.ndarray
    widths: np.ndarray


def turned(factor: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Other axes for the same covariance, of which the first is `factor` @ ±`direction`."""
    mirror = direction / np.sqrt((direction**2).sum(-1, keepdims=True))
    mirror[..., 0] += np.where(mirror[..., 0] < 0, -1, 1)
    images = np.einsum("...ij,...j->...i", factor, mirror) / abs(mirror[..., :1])
    return factor - images[..., None] * mirror[..., None, :]


def normal_at(places: Any) -> tuple[Any, Any]:
    """The standard normal s at these places, and the density of the places."""
    library, end = torch if isinstance(places, Tensor) else np, 1 + (_STRETCH / _REACH) ** 2
    gain = _STRETCH / library.sqrt(end - places * places)
    s, factor = places * gain, end / _STRETCH**2 / math.sqrt(2 * math.pi)
    return s, library.exp(-0.5 * s * s) * (gain * gain * gain * factor)


class LineIntegrand:
    """A `Scorer` of so many `fields`, on lines. `numbers` is a sample of its other numbers.

    With `for_quadrature`, kinks count as jumps, and `values` has a second column that changes
    wherever an output or a target does. Otherwise its steps crowd towards the ends of each piece.
    """

    def __init__(self, scorer: Scorer, fields: int, numbers: Tensor, for_quadrature: bool) -> None:
        self._scorer, self.fields, self._for_quadrature = scorer, fields, for_quadrature
        random = np.random.default_rng(0)
        own = np.c_[random.normal(size=(_SAMPLES, fields)), [[0.0, -0.4, 0.8]] * _SAMPLES]
        parts = own, np.full((_SAMPLES, fields), 0.5), random.random((_SAMPLES, 1))
        samples = [torch.from_numpy(part).to(numbers) for part in parts]
        samples[1] = torch.cat([samples[1], numbers.expand(_SAMPLES, -1)], 1)
        self.has_jumps = self._read(*samples)[0].has_jumps
        self._tags = LineKernel(self._tag, samples) if self.has_jumps else None
        self._values = LineKernel(self._value, samples)

    def _read(self, own: Tensor, shared: Tensor, t: Tensor) -> tuple[JumpReader, Tensor, Tensor]:
        """The jumps, and the scores and the gauge of `quadrature.py`, each times the density.

        `own` has a line's origin and distance, and a piece's low end and width. `shared` is as in
        `Lines`, and `t` is a share of that width.
        """
        origin, (distance, low, width) = own[:, :-3], own[:, -3:].unbind(1)
        s, density = normal_at(low + width * t[:, 0])
        fields = origin + s[:, None] * shared[:, : self.fields]
        with JumpReader(fields, self._for_quadrature) as reader:
            scores, answers = self._scorer(fields, shared[:, self.fields :])
        # Far out, rounding may turn a chance into 0 and its logarithm into inf.
        is_lost = (scores - scores != 0) & (distance + s * s > _FAR)
        answers = bounded(answers) if reader.bends else answers  # large ones would hide the steps
        gauge = reader.generic_sum([answers, *reader.bends], 100)
        gauge = (gauge + reader.tag()).nan_to_num(0, 0, 0)
        return reader, torch.where(is_lost, 0.0, scores) * density, gauge * density

    def _tag(self, own: Tensor, shared: Tensor, t: Tensor) -> Tensor:
        return self._read(own, shared, t)[0].tag().nan_to_num(0, 0, 0)[:, None]

    def _value(self, own: Tensor, shared: Tensor, t: Tensor) -> Tensor:
        if self._for_quadrature:
            return torch.stack(self._read(own, shared, t)[1:], 1)
        if not self.has_jumps:
            return self._read(own, shared, t)[1][:, None]
        crowded, slope = t * t * t * (10 + t * (6 * t - 15)), 30 * (t * (1 - t)).square()
        return self._read(own, shared, crowded)[1][:, None] * slope

    def values(self, lines: Lines, pieces: Pieces, steps: np.ndarray, starts: Any) -> np.ndarray:
        """The score times the density, `[columns, steps, pieces]`.

        It is taken at the shares `starts` + `steps` of each piece's width.
        """
        return _call(self._values, lines, pieces, steps, starts, np.nan)[0]

    def jumps(self, lines: Lines, cells: int, halvings: int) -> tuple[np.ndarray, ...]:
        """Each jump's cell, counted through all lines, its place, and its change of the tag.

        Those of one cell come in their order. Two jumps that undo each other there are missed.
        """
        found: list[tuple[np.ndarray, ...]] = [(np.empty(0, int), np.empty(0), np.empty(0))]
        if self._tags is None:
            return found[0]
        count, edges = len(lines.owners), np.linspace(0, 1, cells + 1)
        whole = Pieces(np.arange(count), np.full(count, -1.0), np.full(count, 2.0))
        tags = _call(self._tags, lines, whole, edges, 0.0, np.nan)[0][0]
        line, cell = np.nonzero((tags[1:] != tags[:-1]).T)
        low, high = 2 * edges[cell] - 1, 2 * edges[cell + 1] - 1
        before, last, cell = tags[cell, line], tags[cell + 1, line], line * cells + cell
        steps = 0.5 ** np.r_[1 : halvings + 1, halvings]  # the last looks just past the jump
        for _ in range(_MOST_JUMPS_IN_A_CELL):
            if not len(cell):
                break
            rest = Pieces(cell // cells, low, high - low)
            answers, shares = _call(self._tags, lines, rest, steps, 0.0, before)
            after, place = answers[0, -1], low + rest.widths * (shares + steps[-1] / 2)
            found.append((cell, place, after - before))
            more = np.flatnonzero(after != last)
            low = np.minimum(low + rest.widths * (shares + steps[-1]), high)
            cell, before, last = cell[more], after[more], last[more]
            low, high = low[more], high[more]
        return tuple(map(np.concatenate, zip(*found, strict=True)))

    def pieces(self, lines: Lines, cells: int, halvings: int) -> Pieces:
        """The lines, cut at their jumps. For quadrature they are also cut into their cells."""
        firsts = np.arange(0, len(lines.owners) * cells, 1 if self._for_quadrature else cells)
        cell, place, _ = self.jumps(lines, cells, halvings)
        cell = np.concatenate([firsts, cell])
        order = np.argsort(cell, kind="stable")
        lows = np.concatenate([firsts % cells * (2 / cells) - 1, place])[order]
        highs = np.append(lows[1:], -1.0)
        line = cell[order] // cells
        highs[np.append(line[1:] != line[:-1], True)] = 1
        return Pieces(line, lows, highs - lows)


def _call(
    kernel: LineKernel, lines: Lines, pieces: Pieces, steps: np.ndarray, starts: Any, tags: Any
) -> tuple[np.ndarray, np.ndarray]:
    items = np.empty((len(lines.origins) + 4, len(pieces.lines)))
    lines.origins.take(pieces.lines, 1, items[:-4], "clip")
    items[-4], items[-3], items[-2], items[-1] = pieces.lows, pieces.widths, starts, tags
    return kernel(items, lines.shared, lines.owners[pieces.lines], steps)
