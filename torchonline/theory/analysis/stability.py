"""`stability_limit`: follows a steady state along a parameter, to where it loses its stability."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..._support import arguments
from ..._support.messages import ProgressBar
from ...dynamics.config import Config, Students
from ...dynamics.description import Teachers
from ...dynamics.observables import Observable
from ...dynamics.scoring import ErrorFunction
from ...rules import Rule
from ..budget import WORK, Budget, NoTheory
from ..equations import Equations
from ..integration import METHODS
from ..posing import answering, equations_for
from .newton import NEUTRAL, FixedPoint, distance
from .steady import SteadySearch, polished, refuse_time

TOLERANCE = 1e-4  # relative
_WORK = 10 * WORK
_FEWEST_JACOBIANS = 100
_STEPS, _SHORTEST = 32, 2e-6
_SURPRISE = 0.01  # the share by which an eigenvalue may miss where the last three were heading
_FINEST = 1 / 64  # of the longest step. One that short is taken even across a kink or a jump.
_REACH = 0.6  # a steady state that is farther from the last one is on another branch
_NEAR = 0.1  # beyond this distance, an unstable one may be on another branch too
_GENTLE = 0.05  # a rule's own rate
_SPACING = 1.5  # the ratio between the values that a power law is fitted to


def stability_limit(
    student: Students,
    teacher: Teachers,
    rule_at: Callable[[float], Rule | Mapping[str, Rule]],
    low: float,
    high: float,
    *,
    method: str = "auto",
    inputs: Any = "gaussian",
    observe: Mapping[str, Observable] | None = None,
    errors: Mapping[str, ErrorFunction] | None = None,
    batch_size: int = 1,
    learns_from: Mapping[str, str | Sequence[str]] | None = None,
    vote: Sequence[str] | None = None,
) -> float:
    """Where, from `low` towards `high`, the steady state of `rule_at(low)` turns unstable.

    For the largest stable learning rate, pass a rule's class: `rule_at=GradientRule`. The value is
    good to 0.01% or better. Past it, the student need not diverge: it may rest elsewhere.

    It is the first such value that the search meets. Its steps are at most 1/32 of the bracket, and
    shorter wherever the eigenvalues bend. A narrower unstable range is missed if the eigenvalues
    on both sides show no sign of it.

    Args:
        rule_at: makes a rule from a number, or for several learners a dict of rules.
        method, inputs, observe, errors, batch_size, learns_from, vote: as for `solve`.

    Raises:
        NoTheory: a `ValueError` with the reason, if there is no such value or it is not found.
    """
    if not callable(rule_at):
        raise TypeError(
            "rule_at must be a function that makes a rule from a number, such as "
            f"lambda eta: GradientRule(eta); got {rule_at!r}."
        )
    low, high = arguments.number("low", low), arguments.number("high", high)
    if low == high:
        raise ValueError(f"low and high must differ, got {low:g} for both.")
    method, budget = arguments.choice("method", method, METHODS), Budget(_WORK)
    config = Config(
        student, teacher, None, inputs, None, batch_size, learns_from, vote, observe, errors
    )

    def equations_at(x: float) -> Equations:
        return equations_for(replace(config, rule=rule_at(x)), method, budget)

    with answering("stability limit"):
        return _Continuation(equations_at, low, high).limit()


class _Station(NamedTuple):
    """A value of the parameter, with its steady state."""

    x: float
    point: FixedPoint


class _LostBranch(Exception):
    """There is no steady state near the last one."""


class _Continuation:
    def __init__(self, equations_at: Callable[[float], Equations], low: float, high: float) -> None:
        self._equations_at, self._low, self._high = equations_at, low, high
        x, search = self._beginning()
        search.refuse_if_costly(_FEWEST_JACOBIANS)
        steady = search.in_the_end()
        if not steady.point.is_stable:
            raise NoTheory(f"the state at which low={low:g} comes to rest is already unstable")
        self._length_limit, self._passed = steady.limit, [_Station(x, steady.point)]
        self._neutral_modes = int(steady.point.is_neutral.sum())

    def _beginning(self) -> tuple[float, SteadySearch]:
        """`low`, or a value just past it if `low` is a special case, such as a rate of 0."""
        low, x = self._low, self._low + (self._high - self._low) / 100
        first, later = self._equations_at(low), self._equations_at(x)
        at_low, search = SteadySearch(first), SteadySearch(later)
        if (is_idle := at_low.first_rates == 0).any() and search.first_rates[is_idle].any():
            while search.first_rates[is_idle].max() > _GENTLE and abs(x - low) > 1e-30:
                x = low + (x - low) / 4
                search = SteadySearch(self._equations_at(x))
        elif _have_same_variables(first, later):
            return low, at_low
        return x, search

    def _near(self, x: float, check: int = 0) -> FixedPoint | None:
        refuse_time(equations := self._equations_at(x))
        nearest = min(self._passed, key=lambda station: abs(station.x - x)).point
        if not _have_same_variables(equations, nearest.equations):
            raise NoTheory(
                f"at {x:.6g}, rule_at adds or drops Momentum, Averaged, slow variables or the "
                "training of a readout, so that the steady state has other variables; narrow the "
                "bracket"
            )
        found = polished(equations, nearest.state, _REACH, self._length_limit, check)
        return None if found is None else found.point

    def _instability(self, point: FixedPoint) -> float:
        """Eigenvalues that have been 0 from the start are left out, but not one that passes 0."""
        return point.instability(min(self._neutral_modes, int(point.is_neutral.sum())))

    def _scale(self, x: float) -> float:
        return max(abs(x), 1e-3 * min(abs(self._low), abs(self._high - self._low)), 1e-30)

    def limit(self) -> float:
        low, high = self._low, self._high
        step, has_failed = 4 * _FINEST * self._longest_step(), False
        words = "Following the steady state: {l_bar}{bar}| {elapsed}"
        with ProgressBar(None, 1, bar_format=words) as bar:
            while (last := self._passed[-1]).x != high:
                bar.update((last.x - low) / (high - low))
                step = min(step, longest := self._longest_step(), key=abs)
                x = high if abs(step) * 1.01 >= abs(high - last.x) else last.x + step
                found = self._near(x)
                if found and (step / longest <= _FINEST or self._is_foreseen(_Station(x, found))):
                    if self._instability(found) <= 0 or not found.rate:
                        self._passed.append(_Station(x, found))
                        step, has_failed = step if has_failed else 2 * step, False
                        continue
                    if distance(found.equations.coordinates, last.point.state, found.state) < _NEAR:
                        with suppress(_LostBranch):
                            return self._crossing(last, _Station(x, found))
                step, has_failed = (x - last.x) / 2, True
                if abs(step) < _SHORTEST * self._scale(x):
                    return self._where_it_vanishes(x)
        widest = np.abs(np.diff([station.x for station in self._passed])).max()
        raise NoTheory(
            f"the steady state is stable at all {len(self._passed)} values that were tried from "
            f"low={low:g} to high={high:g}, which lie up to {widest:.2g} apart; try a wider "
            "bracket, or a narrower one where an unstable range could hide between them"
        )

    def _longest_step(self) -> float:
        step, x = (self._high - self._low) / _STEPS, self._passed[-1].x
        return min(step, 2 * x, key=abs) if x * step > 0 else step  # for a bracket of many decades

    def _is_foreseen(self, station: _Station) -> bool:
        """Whether the leading eigenvalue is where the last three were heading.

        If it is not, it may have passed 0 on the way. Where it is flat, the sum of all eigenvalues
        shows that sooner.
        """
        if len(earlier := self._passed[-3:]) < 2:
            return True
        *values, own = (
            np.array([self._instability(point), point.eigenvalues.real.sum()])
            for _, point in (*earlier, station)
        )
        places = np.array([x - station.x for x, _ in earlier]) / (earlier[-1].x - station.x)
        expected = np.linalg.solve(np.vander(places), values)[-1]
        blur = NEUTRAL * station.point.rate + 10 * station.point.errors.sum()
        allowed = _SURPRISE * np.fmax(np.abs(own), np.abs(values[-1])) + blur
        return bool((np.abs(own - expected) <= allowed).all())

    def _crossing(self, before: _Station, after: _Station) -> float:
        """The value between these at which the leading eigenvalue passes 0."""
        from scipy.optimize import brentq

        known = dict([before, after])

        def instability(x: float, check: int = 0) -> float:
            if (found := known.get(x) or self._near(x, check)) is None:
                raise _LostBranch
            return self._instability(found)

        limit = brentq(instability, before.x, after.x, xtol=1e-8 * self._scale(after.x))
        # With cruder averages, it must be stable just before the limit and not just after.
        margin = math.copysign(TOLERANCE * self._scale(limit), after.x - before.x)
        if not instability(limit - margin, 1) <= 0 <= instability(limit + margin, 1):
            raise _too_rough(limit)
        return float(limit)

    def _where_it_vanishes(self, beyond: float) -> float:
        """The value at which the steady state runs off to infinity, or meets a saddle.

        Newton's method fails a little earlier. So this is where 1/Q, or else the leading
        eigenvalue, is heading for 0 as a power law.
        """
        for size in (_inverse_Q, self._depth):
            stations = [self._passed[-1]]
            for station in reversed(self._passed):
                if size(station.point) > _SPACING * size(stations[-1].point):
                    stations.append(station)
            if len(stations) < 4:
                continue
            values, last = [(x, size(point)) for x, point in stations], stations[0].x
            roots = [_power_law_root(values[i : i + 3]) for i in range(len(values) - 2)]
            # The last states may have lost digits, and the first are not yet on the power law.
            for best in np.argsort(np.abs(np.diff(roots)))[:4]:
                limit, chosen = roots[best], stations[best : best + 3]
                checks = [(x, size(found)) for x, _ in chosen if (found := self._near(x, 1))]
                errors = np.subtract([roots[best + 1], _power_law_root(checks)], limit)
                is_ahead = (limit - last) * (beyond - last) > 0
                allowed = TOLERANCE * self._scale(limit) / 2
                if np.abs(errors).max() < allowed and (is_ahead or abs(limit - beyond) < allowed):
                    return limit
            raise _too_rough(beyond)
        raise NoTheory(
            f"the search does not converge: at {beyond:.6g} it loses the steady state with no sign "
            "that this turns unstable, as when rule_at jumps or low is too close to the limit"
        )

    def _depth(self, point: FixedPoint) -> float:
        return -self._instability(point)


def _inverse_Q(point: FixedPoint) -> float:
    """1/Q of the longest row whose length is free."""
    coordinates = point.equations.coordinates
    return float(1 / coordinates.seen(point.state).Q[~coordinates.is_held].max(initial=1e-300))


def _have_same_variables(a: Equations, b: Equations) -> bool:
    places = [(x.model.row_places, x.model.scalar_places) for x in (a, b)]
    return places[0] == places[1] and a.coordinates.size == b.coordinates.size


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
