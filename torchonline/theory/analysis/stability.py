"""Follows a steady state along a parameter, to where it loses its stability."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ..._support.messages import ProgressBar
from ..budget import NoTheory
from .rest import NEUTRAL, distance
from .steady import Search, Steady, polished, refuse_time
from .system import System

TOLERANCE = 1e-4  # relative
_STEPS, _SHORTEST = 32, 2e-6
_SURPRISE = 0.01  # of an eigenvalue: how far it may be from where the last three were heading
_FINEST = 1 / 64  # of the longest step. One that short is taken even across a kink or a jump.
_REACH = 0.6  # a steady state that is farther from the last one is of another branch
_NEAR = 0.1  # and so may an unstable one be, beyond this
_GENTLE = 0.05  # a rule's own rate
_SPACING = 1.5  # between the values that a power law is fitted to


class _Point(NamedTuple):
    x: float
    steady: Steady


class _Lost(Exception):
    pass


class Continuation:
    def __init__(self, system_at: Callable[[float], System], low: float, high: float) -> None:
        self._system_at, self._low, self._high, x = system_at, low, high, low
        if not Search(system_at(low)).first_rate:  # a rate of 0 leaves every state at rest
            x = low + (high - low) / 100
            while Search(system_at(x)).first_rate > _GENTLE and abs(x - low) > 1e-30:
                x = low + (x - low) / 4
        steady = Search(system_at(x)).in_the_end()
        if not steady.rest.is_stable:
            raise NoTheory(f"the state at which low={low:g} comes to rest is already unstable")
        self._neutral_modes, self._passed = int(steady.rest.is_neutral.sum()), [_Point(x, steady)]

    def _near(self, x: float, check: int = 0) -> Steady | None:
        refuse_time(system := self._system_at(x))
        nearest = min(self._passed, key=lambda point: abs(point.x - x)).steady
        return polished(system, nearest.rest.state, _REACH, check, nearest)

    def _instability(self, steady: Steady) -> float:
        return steady.rest.instability(self._neutral_modes)

    def _scale(self, x: float) -> float:
        return max(abs(x), 1e-3 * min(abs(self._low), abs(self._high - self._low)), 1e-30)

    def limit(self) -> float:
        low, high = self._low, self._high
        step, has_failed = 4 * _FINEST * self._longest_step(), False
        with ProgressBar(
            None, 1, bar_format="Following the steady state: {l_bar}{bar}| {elapsed}"
        ) as bar:
            while (last := self._passed[-1]).x != high:
                bar.update((last.x - low) / (high - low))
                step = min(step, longest := self._longest_step(), key=abs)
                x = high if abs(step) * 1.01 >= abs(high - last.x) else last.x + step
                found = self._near(x)
                if found and (step / longest <= _FINEST or self._is_foreseen(_Point(x, found))):
                    if self._instability(found) <= 0 or not found.rest.rate:
                        self._passed.append(_Point(x, found))
                        step, has_failed = step if has_failed else 2 * step, False
                        continue
                    if distance(found.system, last.steady.rest.state, found.rest.state) < _NEAR:
                        with suppress(_Lost):
                            return self._crossing(last, _Point(x, found))
                step, has_failed = (x - last.x) / 2, True
                if abs(step) < _SHORTEST * self._scale(x):
                    return self._where_it_vanishes(x)
        widest = np.abs(np.diff([point.x for point in self._passed])).max()
        raise NoTheory(
            f"the steady state is stable at all {len(self._passed)} values that were tried from "
            f"low={low:g} to high={high:g}, which lie up to {widest:.2g} apart; try a wider "
            "bracket, or a narrower one where an unstable range could hide between them"
        )

    def _longest_step(self) -> float:
        step, x = (self._high - self._low) / _STEPS, self._passed[-1].x
        return min(step, 2 * x, key=abs) if x * step > 0 else step  # for a bracket of many decades

    def _is_foreseen(self, point: _Point) -> bool:
        """Whether the leading eigenvalue is where the last points were heading. If it is not,
        it may have passed 0 on the way. The sum of all shows that sooner where it is flat."""
        if len(earlier := self._passed[-3:]) < 2:
            return True
        *values, own = (
            np.array([self._instability(steady), steady.rest.eigenvalues.real.sum()])
            for _, steady in (*earlier, point)
        )
        places = np.array([x - point.x for x, _ in earlier]) / (earlier[-1].x - point.x)
        expected = np.linalg.solve(np.vander(places), values)[-1]
        rest = point.steady.rest
        blur = NEUTRAL * rest.rate + 10 * rest.errors.sum()
        allowed = _SURPRISE * np.fmax(np.abs(own), np.abs(values[-1])) + blur
        return bool((np.abs(own - expected) <= allowed).all())

    def _crossing(self, before: _Point, after: _Point) -> float:
        from scipy.optimize import brentq

        known = dict([before, after])

        def instability(x: float, check: int = 0) -> float:
            if (found := known.get(x) or self._near(x, check)) is None:
                raise _Lost
            return self._instability(found)

        limit = brentq(instability, before.x, after.x, xtol=1e-8 * self._scale(after.x))
        # With cruder averages, it must be stable just before the limit and not just after.
        margin = math.copysign(TOLERANCE * self._scale(limit), after.x - before.x)
        if not instability(limit - margin, 1) <= 0 <= instability(limit + margin, 1):
            raise _too_rough(limit)
        return float(limit)

    def _where_it_vanishes(self, beyond: float) -> float:
        """It runs off to infinity, or meets a saddle. Newton's method fails a little earlier, so
        the limit is where 1/Q, or else the eigenvalue, is heading for 0 as a power law."""
        for size in (lambda steady: 1 / steady.rest.state.Q.max(), self._depth):
            points = [self._passed[-1]]
            for point in reversed(self._passed):
                if size(point.steady) > _SPACING * size(points[-1].steady):
                    points.append(point)
            if len(points) < 4:
                continue
            values = [(x, size(steady)) for x, steady in points]
            roots = [_power_law_root(values[i : i + 3]) for i in range(len(values) - 2)]
            # The last states may have lost digits, and the first are not yet on the power law.
            for best in np.argsort(np.abs(np.diff(roots)))[:4]:
                limit, chosen = roots[best], points[best : best + 3]
                checks = [(x, size(found)) for x, _ in chosen if (found := self._near(x, 1))]
                errors = np.subtract([roots[best + 1], _power_law_root(checks)], limit)
                is_ahead = (limit - points[0].x) * (beyond - points[0].x) > 0
                allowed = TOLERANCE * self._scale(limit) / 2
                if np.abs(errors).max() < allowed and (is_ahead or abs(limit - beyond) < allowed):
                    return limit
            raise _too_rough(beyond)
        raise NoTheory(
            f"the search does not converge: at {beyond:.6g} it loses the steady state with no sign "
            "that this turns unstable, as when rule_at jumps or low is too close to the limit"
        )

    def _depth(self, steady: Steady) -> float:
        return -self._instability(steady)


def _too_rough(x: float) -> NoTheory:
    return NoTheory(
        f"the search does not converge: the averages are too rough to place the limit, near "
        f"{x:.3g}, to within {TOLERANCE:.2%}"
    )


def _power_law_root(points: list[tuple[float, float]]) -> float:
    """The c for which y ∝ |c − x|^a passes through three points, the nearest to c first; or NaN."""
    from scipy.optimize import brentq

    if len(points) < 3 or min(y for _, y in points) <= 0:
        return math.nan
    (x0, y0), (x1, y1), (x2, y2) = points

    def mismatch(gap: float) -> float:
        first, second = (math.log1p(abs(x - x0) / gap) for x in (x1, x2))
        return first * math.log(y2 / y0) - second * math.log(y1 / y0)

    ends = 1e-6 * abs(x1 - x0), 1e3 * abs(x1 - x0)
    if mismatch(ends[0]) * mismatch(ends[1]) > 0:
        return math.nan
    return x0 + math.copysign(brentq(mismatch, *ends, xtol=1e-3 * ends[0]), x0 - x1)
