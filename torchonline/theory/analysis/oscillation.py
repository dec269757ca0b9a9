"""Recognises equations that oscillate, so that the search for a steady state can give up.

The state must come back to itself after one lap, and do so again after it has been perturbed. A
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

# A swing is the largest range of an entry over one lap, as a share of that entry's size.
_LEAST_SWING = 1e-4
_CLOSED, _NEAR, _PUSH = 1e-6, 0.15, 1e-2  # shares of the swing
_TOLERANCE = 1e-9  # of a step, as a share of the swing too
_FEWEST_BATCHES = 50  # in a lap, for an ODE to stand for them


class _Lap(NamedTuple):
    """One lap, up to the time `t` and the `state`."""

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
    lap = _Lap(times[-1], states[-1], times[-1] - times[-1 - found[0]], found[1])
    if lap.period < _FEWEST_BATCHES * equations.period / equations.time_unit:
        return
    legs, count = replace(legs, is_slow=True), 10 + lap.t / lap.period
    while True:  # for as long as each lap halves the gap
        before, left = lap, budget.left
        if (lap := _next_lap(legs, before)).gap < _CLOSED or not lap.gap < before.gap / 2:
            break
    if lap.gap < _CLOSED:
        if _closes_again(legs, lap, int(count)):
            raise NoTheory(
                f"the state oscillates with a period of {lap.period:.4g}; by t = {lap.t:.4g}, "
                "each cycle brings it back to within a millionth of its swing"
            )
    elif max(2 * lap.gap, abs(lap.gap / before.gap - 1)) * budget.left < left - budget.left:
        raise NoTheory(
            f"the state circles with a period of {lap.period:.4g}, and one cycle changes it by "
            f"only {lap.gap:.1g} of its swing, so that following it to its end would pass the cap "
            "on work"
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


def _next_lap(legs: Legs, lap: _Lap) -> _Lap:
    """The lap after this one. Its gap is infinite if the state does not come back."""
    from scipy.optimize import brentq

    coordinates, trail = legs.equations.coordinates, Trail(MOST_STEPS)
    sizes, ends = coordinates.sizes(lap.state), [lap.t, lap.t + 1.2 * lap.period]
    with suppress(NoTheory):
        path = legs.follow(lap.state, ends, trail, _TOLERANCE * lap.swing, is_dense=True)

        def point(t: float) -> np.ndarray:
            return coordinates.pack(path.at(t)) / sizes

        times = [lap.t, *trail.in_order()[0]]
        points = np.array([*map(point, times)])
        if path.stopped_at is None and (found := _first_return(points)):
            (index, swing), start, heading = found, points[0], points[1] - points[0]
            t = brentq(lambda t: (point(t) - start) @ heading, times[index - 1], times[index])
            return _Lap(t, path.at(t), t - lap.t, swing, np.abs(point(t) - start).max() / swing)
    return lap._replace(gap=math.inf)


def _closes_again(legs: Legs, lap: _Lap, count: int) -> bool:
    """Whether a lap closes within `count` laps after a push, which no entry's sign changes."""
    coordinates = legs.equations.coordinates
    y, sizes = coordinates.pack(lap.state), coordinates.sizes(lap.state)
    push = _PUSH * lap.swing * sizes * np.sign(y) * np.random.default_rng(0).random(len(y))
    pushed = replace(coordinates.unpack_change(y + push), scatter=lap.state.scatter)
    lap = lap._replace(state=coordinates.rescaled(pushed))
    for _ in range(count):
        if not _CLOSED <= (lap := _next_lap(legs, lap)).gap < math.inf:
            break
    return lap.gap < _CLOSED
