"""Checks a cloud of points for what it cannot see, by walking from margin to margin.

A walker starts at a random example, and moves along one variable at a time. The margins cut that
line into pieces, and it jumps into any piece with the same chance, however narrow. Its weight
makes up for that, so weighted means over walkers are still averages over examples.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._support.gaussian.adaptive import Nodes, Unresolved, Values, normal_density, refine, totals
from ..._support.gaussian.roots import even_grid
from ...dynamics.state import State, squares
from ..distance import over, unit_rows
from .many_units import Cloud, SobolAverages
from .sampler import RANDOM, Lines, Points

_REACH = 8.0  # standard deviations
_MOVES = 4
_WALKERS_FOR_A_VARIABLE, _MOST_WALKERS, _LINES_FOR_A_STATE = 96, 4096, 24
_LEAST_POINTS = 20  # that must carry the weight of an average
_UNSEEN = 2.0  # an answer this many times the largest on the cloud counts as unseen
_SPACING = 0.2  # Gauss–Hermite rules of high order see all that a grid of this spacing sees

Visits = list[tuple[float, State]]


class _Move(NamedTuple):
    lines: Lines
    edges: np.ndarray  # [walkers, cuts]
    points: Points  # where the walkers have landed
    weights: np.ndarray


def _walk(cloud: Cloud, visits: Visits, each: int) -> Iterator[_Move]:
    """The moves of `each` walkers for every visit, visit by visit."""
    from scipy.special import ndtr, ndtri

    sampler, generator = cloud.sampler, np.random.default_rng(0)
    count, width = each * len(visits), sampler.width
    times, states = zip(*visits, strict=True)
    held = sampler.held(np.array(times), State.stack(list(states)))
    views = generator.integers(cloud.views, size=len(visits))
    maps = np.stack(
        [cloud.linear_map(state)[view] for state, view in zip(states, views, strict=True)]
    )
    centres = np.stack([cloud.centres(x)[view] for x, view in zip(states, views, strict=True)])
    inverses, visit = np.linalg.pinv(maps, 1e-13), np.repeat(np.arange(len(visits)), each)
    z, weights, walkers = (
        generator.standard_normal((count, width)),
        np.ones(count),
        np.arange(count),
    )

    def variables(z: np.ndarray) -> np.ndarray:
        return np.einsum("vwa,vax->vwx", z.reshape(len(visits), each, -1), maps).reshape(z.shape)

    for move in range(_MOVES):
        # The first move changes its variable fastest. The others leave every other variable alone.
        chosen = generator.integers(width, size=count)
        direction = unit_rows(inverses[visit, chosen] if move else maps[visit, :, chosen])
        z = z - direction * (z * direction).sum(1, keepdims=True)
        origin, step = variables(z) + centres[visit], variables(direction)

        def lines(line: np.ndarray, x: np.ndarray, at: tuple = (origin, step)) -> Points:
            random = sampler.random(
                at[0][line] + x[:, None] * at[1][line], views=views[visit[line]]
            )
            return random | {name: part[visit[line]] for name, part in held.items()}

        cuts = sampler.cuts(RANDOM, lines, count, even_grid(-_REACH, _REACH, 8)).table(
            count, _REACH
        )
        # Half of the walkers may also land close to a cut, as a small disc in two variables needs.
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


def _sizes(answers: np.ndarray) -> np.ndarray:
    """`[kinds, points]`: what each point adds to ⟨f²⟩, and to the size of ⟨λ⟩ and ⟨g⟩."""
    return np.concatenate([squares(answers[:1]), np.abs(answers[1:]).sum(-1)])


def unseen_shares(cloud: SobolAverages, visits: Visits, duration: float) -> np.ndarray:
    """For each visit, the share of the averages that comes from examples too rare for the cloud."""
    sampler, summaries = cloud.sampler, []
    for t, state in visits:
        sizes = _sizes(cloud.on_points(t, state).flatten(1, 2).numpy())
        # Below this rate, nothing moves the student noticeably in all of the time.
        gap = np.minimum(sampler.setting.distance.of_rows(state), np.sqrt(state.Q))
        negligible = 1e-6 * np.r_[squares(gap), np.ones(sampler.extras)] / duration
        largest, mean = sizes.max(1), sizes.mean(1)
        carriers = over(sizes, largest[:, None])
        too_few = carriers.sum(1) ** 2 < _LEAST_POINTS * squares(carriers)
        summaries.append((largest, mean + negligible, np.where(too_few, mean, 0)))
    largest, scale, unsure = (np.stack(part, 1) for part in zip(*summaries, strict=True))
    largest *= _UNSEEN ** np.r_[2, np.ones(sampler.extras)][:, None]

    count = min(_WALKERS_FOR_A_VARIABLE * max(sampler.width, 8), _MOST_WALKERS)
    unseen = np.zeros_like(scale)
    for move in _walk(cloud, visits, count // len(visits)):
        sizes = _sizes(sampler.answers(move.points).numpy()).reshape(*scale.shape, -1)
        added = np.where(sizes > largest[..., None], sizes, 0) * move.weights.reshape(
            len(visits), -1
        )
        unseen = np.maximum(unseen, added.mean(-1))
    return np.nan_to_num(over(unseen + unsure, unseen + scale), nan=1).max(0)


def refuse_narrow_bumps(cloud: Cloud, visits: Visits, tolerance: float) -> None:
    """Compare a plain grid with quadrature that knows the margins, along the walkers' lines."""
    sampler, count = cloud.sampler, _LINES_FOR_A_STATE * len(visits)
    grid = np.arange(-_REACH, _REACH, _SPACING)
    # Close to its teacher, f may be a small difference that has lost digits.
    nearness = [over(np.sqrt(s.Q), sampler.setting.distance.of_rows(s)).max() for _, s in visits]
    tolerance += 1e-13 * max(nearness)

    def columns(lines: Lines, line: np.ndarray, x: np.ndarray) -> np.ndarray:
        answers = sampler.answers(lines(np.repeat(line, x.shape[1]), x.ravel())).numpy()
        both = np.concatenate([answers, answers[:1] ** 2]).swapaxes(1, 2)
        return both.reshape(-1, *x.shape)

    for move in _walk(cloud, visits, _LINES_FOR_A_STATE):

        def integrand(nodes: Nodes, lines: Lines = move.lines) -> Values:
            return Values(columns(lines, nodes.owners, nodes.points))

        edges = np.sort(np.hstack([move.edges, np.tile([-4.0, -2, 0, 2, 4], (count, 1))]))
        nodes, values, *_ = refine(integrand, edges, tolerance / 10)
        on_grid = columns(move.lines, np.arange(count), np.tile(grid, (count, 1)))
        terms = on_grid * _SPACING * normal_density(grid)
        sizes = np.abs(terms).sum(-1)
        allowed = 30 * tolerance * (sizes + sizes.mean(1, keepdims=True))
        if (np.abs(totals(nodes, values, count) - terms.sum(-1)) > allowed).any():
            raise Unresolved("it has a narrow bump")
