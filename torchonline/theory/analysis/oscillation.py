"""Recognises equations that oscillate, so that the search for a steady state can give up.

The state must come back to itself after one turn, and do so again after it has been perturbed. A
spiral fails the first test, and an oscillation that a growing mode will end fails the second.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...dynamics.state import State
from ..budget import NoTheory
from .legs import MOST_STEPS, Legs, Trail

# A swing is the largest range of an entry over one turn, as a share of that entry's size.
_LEAST_SWING = 1e-4
_CLOSED, _NEAR, _PUSH = 1e-6, 0.15, 1e-2  # shares of the swing
_TOLERANCE = 1e-9  # of a step, as a share of the swing too
_FEWEST_BATCHES = 50  # in a turn, for an ODE to stand for them


class _Turn(NamedTuple):
    """One turn, up to the time `t` and the `state`."""

    t: float
    state: State
    period: float
    swing: float
    gap: float = math.inf  # between its start and its end, as a share of the swing


def refuse_oscillation(legs: Legs, trail: Trail) -> None:
    """Refuse if the state at the end of the trail oscillates, or circles too long to follow."""
    if not trail.steps:
        return
    equations, (times, states) = legs.equations, trail.in_order()
    coordinates, budget = equations.coordinates, equations.budget
    points = coordinates.pack(states) / coordinates.sizes(states[-1])
    if (found := _first_return(points[::-1])) is None:
        return
    turn = _Turn(times[-1], states[-1], times[-1] - times[-1 - found[0]], found[1])
    if turn.period < _FEWEST_BATCHES * equations.period / equations.time_unit:
        return
    legs, count = replace(legs, is_slow=True), 10 + turn.t / turn.period
    while True:  # for as long as each turn halves the gap
        before, left = turn, budget.left
        if (turn := _next_turn(legs, before)).gap < _CLOSED or not turn.gap < before.gap / 2:
            break
    if turn.gap < _CLOSED:
        if _closes_again(legs, turn, int(count)):
            raise NoTheory(
                f"the state oscillates with a period of {turn.period:.4g}; by t = {turn.t:.4g}, "
                "each turn brings it back to within a millionth of its swing"
            )
    elif max(2 * turn.gap, abs(turn.gap / before.gap - 1)) * budget.left < left - budget.left:
        raise NoTheory(
            f"the state circles with a period of {turn.period:.4g}, and a turn changes it by only "
            f"{turn.gap:.1g} of its swing, so that following it to its end would pass the cap on "
            "work"
        )


def _first_return(points: np.ndarray) -> tuple[int, float] | None:
    """The first of the `points` that has passed the start again, and the swing until then."""
    if len(points) < 4:
        return None
    offsets = points - points[0]
    ahead = offsets @ offsets[1]
    for index in np.flatnonzero((ahead[:-1] < 0) & (ahead[1:] >= 0)) + 1:
        share = ahead[index] / (ahead[index] - ahead[index - 1])
        miss = np.abs(share * offsets[index - 1] + (1 - share) * offsets[index]).max()
        if miss < _NEAR * (swing := np.ptp(offsets[:index], axis=0).max()) and swing > _LEAST_SWING:
            return int(index), float(swing)
    return None


def _next_turn(legs: Legs, turn: _Turn) -> _Turn:
    """The turn after this one. Its gap is infinite if the state does not come back."""
    from scipy.optimize import brentq

    coordinates, trail = legs.equations.coordinates, Trail(MOST_STEPS)
    sizes, ends = coordinates.sizes(turn.state), [turn.t, turn.t + 1.2 * turn.period]
    with suppress(NoTheory):
        path = legs.follow(turn.state, ends, trail, _TOLERANCE * turn.swing, is_dense=True)

        def point(t: float) -> np.ndarray:
            return coordinates.pack(path.at(t)) / sizes

        times = [turn.t, *trail.in_order()[0]]
        points = np.array([*map(point, times)])
        if path.stopped_at is None and (found := _first_return(points)):
            (index, swing), start, heading = found, points[0], points[1] - points[0]
            t = brentq(lambda t: (point(t) - start) @ heading, times[index - 1], times[index])
            return _Turn(t, path.at(t), t - turn.t, swing, np.abs(point(t) - start).max() / swing)
    return turn._replace(gap=math.inf)


def _closes_again(legs: Legs, turn: _Turn, count: int) -> bool:
    """Whether a turn closes within `count` turns after a push, which no entry's sign changes."""
    coordinates = legs.equations.coordinates
    y, sizes = coordinates.pack(turn.state), coordinates.sizes(turn.state)
    push = _PUSH * turn.swing * sizes * np.sign(y) * np.random.default_rng(0).random(len(y))
    pushed = replace(coordinates.unpack_change(y + push), scatter=turn.state.scatter)
    turn = turn._replace(state=coordinates.rescaled(pushed))
    for _ in range(count):
        if not _CLOSED <= (turn := _next_turn(legs, turn)).gap < math.inf:
            break
    return turn.gap < _CLOSED
