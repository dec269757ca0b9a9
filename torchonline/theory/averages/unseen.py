"""Finds examples that matter to a rule's averages, but that a cloud of points misses.

A walker starts at a random example, and moves along one variable at a time. The rule's jumps cut
that line into pieces, and the walker lands in any piece with the same chance, however narrow. Its
weight makes up for that, so weighted means over walkers are still averages over examples.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._support.division import safe_divide
from ..._support.gaussian.adaptive import (
    IntegrandValues,
    PanelNodes,
    Unresolved,
    normal_density,
    refine,
    totals,
)
from ..._support.gaussian.roots import even_grid
from ...dynamics.state import State, dot, squares
from ..distance import unit_rows
from .base import Visits
from .clouds import Cloud, SobolAverages
from .probe import RANDOM, Lines, Points, RuleProbe

_REACH = 8.0  # standard deviations
_MOVES = 4
_WINDOW, _STEP = 0.5, 1e-7  # standard deviations: of the widest window; for a slope
_FEW_WALKERS = 0.1
_WALKERS_FOR_A_VARIABLE, _MOST_WALKERS, _LINES_FOR_A_STATE = 96, 4096, 24
_FEW_MARGINS, _MOST_THINNING = 16, 4
LEAST_POINTS = 20  # that must carry the weight of an average
UNSEEN = 2.0  # an answer this many times the largest on the cloud counts as unseen
_SPACING = 0.2  # Gauss–Hermite rules of high order see all that a grid of this spacing sees


class _Move(NamedTuple):
    """One step of all walkers."""

    lines: Lines
    edges: np.ndarray  # [walkers, cuts]
    points: Points  # where the walkers have landed
    weights: np.ndarray


class _Walkers:
    """The walkers: `each` of them for every visit. A walker's place z is standard normal."""

    def __init__(self, cloud: Cloud, visits: Visits, each: int) -> None:
        self.probe, self.generator = cloud.probe, np.random.default_rng(0)
        self.count, self._visit = each * len(visits), np.repeat(np.arange(len(visits)), each)
        times, states = zip(*visits, strict=True)
        self._held = self.probe.held(np.array(times), State.stack(list(states)))
        self._views = self.generator.integers(cloud.views, size=len(visits))
        maps = map(cloud.affine_map, states, self._views)
        self._maps, self._centres = map(np.stack, zip(*maps, strict=True))
        self._inverses = np.linalg.pinv(self._maps, 1e-13)

    def normals(self) -> np.ndarray:
        return self.generator.standard_normal((self.count, self.probe.width))

    def directions(self, is_alone: bool) -> np.ndarray:
        """A direction for each walker, which changes one variable alone, or else fastest."""
        chosen, visit = self.generator.integers(self.probe.width, size=self.count), self._visit
        return unit_rows(
            self._inverses[visit, chosen] if is_alone else self._maps[visit, :, chosen]
        )

    def lines(self, z: np.ndarray, direction: np.ndarray) -> Lines:
        def variables(z: np.ndarray) -> np.ndarray:
            by_visit = z.reshape(len(self._maps), -1, z.shape[1])
            return np.einsum("vwa,vax->vwx", by_visit, self._maps).reshape(z.shape)

        origin, step = variables(z) + self._centres[self._visit], variables(direction)

        def lines(line: np.ndarray, x: np.ndarray) -> Points:
            visit, fields = self._visit[line], origin[line] + x[:, None] * step[line]
            random = self.probe.random(fields, views=self._views[visit])
            return random | {name: part[visit] for name, part in self._held.items()}

        return lines

    def cuts(self, lines: Lines) -> np.ndarray:
        found = self.probe.cuts(RANDOM, lines, self.count, even_grid(-_REACH, _REACH, 8))
        return found.table(self.count, _REACH)

    def nearest_normals(self, z: np.ndarray, free: np.ndarray) -> np.ndarray:
        """The normal of the jump that is nearest to each walker, within the projections `free`."""
        analysis, every = self.probe.analysis(RANDOM), np.arange(self.count)
        assert analysis is not None

        def margins(z: np.ndarray) -> np.ndarray:
            points = self.lines(z, z)(every, np.zeros(self.count))
            return np.vstack([stage(points) for stage in analysis.stages])

        here = margins(z)
        slopes = np.stack([margins(z + _STEP * axis) - here for axis in np.eye(z.shape[1])], -1)
        slopes = np.einsum("mwa,wab->mwb", np.nan_to_num(slopes, posinf=0, neginf=0), free)
        here -= np.rint(here) * np.array([[margin.period > 0] for margin in analysis.margins])
        nearest = np.nan_to_num(safe_divide(np.sqrt(squares(slopes)), np.abs(here) + 1e-12)).argmax(
            0
        )
        return unit_rows(slopes[nearest, every])


def moves(cloud: Cloud, visits: Visits, each: int) -> Iterator[_Move]:
    """All steps of `each` walkers for every visit."""
    yield from _walk(_Walkers(cloud, visits, each))
    with np.errstate(all="ignore"):
        yield from list(_into_windows(_Walkers(cloud, visits, min(each, _LINES_FOR_A_STATE))))


def _walk(crowd: _Walkers) -> Iterator[_Move]:
    from scipy.special import ndtr, ndtri

    generator, count = crowd.generator, crowd.count
    z, weights, walkers = crowd.normals(), np.ones(count), np.arange(count)
    for move in range(_MOVES):
        direction = crowd.directions(is_alone=move > 0)
        z = z - direction * (z * direction).sum(1, keepdims=True)
        cuts = crowd.cuts(lines := crowd.lines(z, direction))
        # Half of the walkers may also land close to a cut, to find a small disc in two variables.
        near = (
            10 ** generator.uniform(-6, -1, (count, 1)) * (walkers[:, None] % 2) * (cuts < _REACH)
        )
        ends = np.tile([-_REACH, _REACH], (count, 1))
        edges = np.sort(np.hstack([cuts - near, cuts + near, ends]).clip(-_REACH, _REACH))
        is_piece = np.diff(edges) > 1e-12
        piece = (generator.random(is_piece.shape) * is_piece).argmax(1)
        low, high = edges[walkers, piece], edges[walkers, piece + 1]
        side = np.where(low > 0, -1.0, 1.0)  # Φ keeps its digits below 0
        first, last = ndtr(side * low), ndtr(side * high)
        x = side * ndtri(first + generator.random(count) * (last - first))
        z, weights = z + x[:, None] * direction, weights * np.abs(last - first) * is_piece.sum(1)
        yield _Move(lines, edges, lines(walkers, x), weights)


def _into_windows(crowd: _Walkers) -> Iterator[_Move]:
    """Each walker enters a window, and from then on moves only along it, to enter the next one.

    So it reaches what many windows define together, at any angles. A window is a narrow piece
    between two parallel margins. The weights are roughly the chances of what has been entered.
    """
    count, width, walkers = crowd.count, crowd.probe.width, np.arange(crowd.count)
    z, weights, free = crowd.normals(), np.ones(count), np.tile(np.eye(width), (count, 1, 1))
    for move in range(2 * width):
        direction = unit_rows(np.einsum("wab,wb->wa", free, crowd.normals()))
        origin = z - direction * dot(z, direction)[:, None]
        cuts = crowd.cuts(lines := crowd.lines(origin, direction))
        edges = np.sort(np.hstack([cuts, np.tile([-_REACH, _REACH], (count, 1))]))
        widths = np.diff(edges)
        odds = safe_divide(1.0 * ((widths > 1e-12) & (widths < _WINDOW)), widths)
        if not odds.any():
            return
        piece = (odds / crowd.generator.exponential(size=odds.shape)).argmax(1)
        low, gap, chosen = edges[walkers, piece], widths[walkers, piece], odds[walkers, piece]
        normal, other = (
            crowd.nearest_normals(origin + x[:, None] * direction, free) for x in (low, low + gap)
        )
        enters = (chosen > 0) & (np.abs(dot(normal, other)) > 1 - 1e-6)
        if enters.mean() < _FEW_WALKERS:
            return
        x = np.where(enters, low + gap * crowd.generator.random(count), dot(z, direction))
        z = origin + x[:, None] * direction
        chance = normal_density(dot(z, normal)) * gap * np.abs(dot(direction, normal))
        weights = weights * np.where(enters, chance * safe_divide(odds.sum(1), chosen), 1)
        free = free - enters[:, None, None] * normal[:, :, None] * normal[:, None]
        free[np.abs(free) < 1e-9] = 0
        if move:
            yield _Move(lines, edges, lines(walkers, x), weights)


def _sizes(probe: RuleProbe, answers: np.ndarray) -> np.ndarray:
    """What each point adds to ⟨f²⟩, and to the size of ⟨λ⟩ and ⟨g⟩: `[kinds, points]`.

    A readout counts as a whole, as the units do. So a unit of a head may be almost dead.
    """
    lesson, extras = probe.lesson, np.abs(answers[1:]).sum(-1)
    first, count = lesson.shrinks + lesson.rows * lesson.mixes, lesson.student.readout_size
    # A row that also has slow variables is left apart.
    rows = count // lesson.rows if len(lesson.initial_state) else probe.extras
    extras[first : first + rows] = extras[first : first + rows].sum(0)
    return np.concatenate([squares(answers[:1]), extras])


def unseen_shares(cloud: SobolAverages, visits: Visits, duration: float) -> np.ndarray:
    """The share of each visit's averages that comes from examples too rare for the cloud."""
    probe, summaries = cloud.probe, []
    for t, state in visits:
        sizes = _sizes(probe, cloud.on_points(t, state).flatten(1, 2).numpy())
        # Below this rate, nothing moves the student noticeably in all of the time.
        gap = np.minimum(probe.distance.of_rows(state), np.sqrt(state.Q))
        negligible = 1e-6 * np.r_[squares(gap), np.ones(probe.extras)] / duration
        largest, mean = sizes.max(1), sizes.mean(1)
        carriers = safe_divide(sizes, largest[:, None])
        too_few = carriers.sum(1) ** 2 < LEAST_POINTS * squares(carriers)
        summaries.append((largest, mean + negligible, np.where(too_few, mean, 0)))
    largest, scale, unsure = (np.stack(part, 1) for part in zip(*summaries, strict=True))
    largest *= UNSEEN ** np.r_[2, np.ones(probe.extras)][:, None]

    count = min(_WALKERS_FOR_A_VARIABLE * max(probe.width, 8), _MOST_WALKERS)
    # Where each variable has many margins, a walker's work grows as the square of their number.
    few = max(_FEW_MARGINS, 2 * probe.width)
    count //= min(1 + len(probe.margins(RANDOM)) // few, _MOST_THINNING)
    unseen = np.zeros_like(scale)
    for move in moves(cloud, visits, count // len(visits)):
        sizes = _sizes(probe, probe.answers(move.points).numpy()).reshape(*scale.shape, -1)
        added = np.where(sizes > largest[..., None], sizes, 0) * move.weights.reshape(
            len(visits), -1
        )
        unseen = np.maximum(unseen, added.mean(-1))
    return np.nan_to_num(safe_divide(unseen + unsure, unseen + scale), nan=1).max(0)


def refuse_narrow_bumps(cloud: Cloud, visits: Visits, tolerance: float) -> None:
    """Compare a plain grid with quadrature that knows the margins, along the walkers' lines."""
    probe, count = cloud.probe, _LINES_FOR_A_STATE * len(visits)
    grid = np.arange(-_REACH, _REACH, _SPACING)
    # Close to its teacher, f may be a small difference that has lost digits.
    nearness = [safe_divide(np.sqrt(s.Q), probe.distance.of_rows(s)).max() for _, s in visits]
    tolerance += 1e-13 * max(nearness)

    def columns(lines: Lines, line: np.ndarray, x: np.ndarray) -> np.ndarray:
        answers = probe.answers(lines(np.repeat(line, x.shape[1]), x.ravel())).numpy()
        both = np.concatenate([answers, answers[:1] ** 2]).swapaxes(1, 2)
        return both.reshape(-1, *x.shape)

    for move in moves(cloud, visits, _LINES_FOR_A_STATE):

        def integrand(nodes: PanelNodes, lines: Lines = move.lines) -> IntegrandValues:
            return IntegrandValues(columns(lines, nodes.owners, nodes.points))

        edges = np.sort(np.hstack([move.edges, np.tile([-4.0, -2, 0, 2, 4], (count, 1))]))
        nodes, values, *_ = refine(integrand, edges, tolerance / 10)
        on_grid = columns(move.lines, np.arange(count), np.tile(grid, (count, 1)))
        terms = on_grid * _SPACING * normal_density(grid)
        sizes = np.abs(terms).sum(-1)
        allowed = 30 * tolerance * (sizes + sizes.mean(1, keepdims=True))
        if (np.abs(totals(nodes, values, count) - terms.sum(-1)) > allowed).any():
            raise Unresolved("it has a narrow bump")
