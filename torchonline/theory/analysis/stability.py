"""`stability_limit`: follows a steady state along a parameter, to where it loses its stability."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..._support import arguments
from ..._support.messages import ProgressBar
from ...dynamics.config import Config, Students
from ...dynamics.description import Teachers
from ...dynamics.observables import Observable
from ...dynamics.scoring import ErrorFunction
from ...rules import Rule
from ..budget import WORK, Budget, EndsEarly, NoTheory
from ..equations import Equations
from ..integration import METHODS
from ..posing import answering, equations_for
from .newton import NEUTRAL, FixedPoint, distance, mismatch
from .steady import POINTS, SteadySearch, polished, refuse_time

_LEAST_TOLERANCE, _MOST_TOLERANCE = 1e-6, 0.5
_LOOSER = [float(f"{digit}e{power}") for power in range(-6, 0) for digit in (1, 2, 3, 5)]
_LEAST_ERROR_OF_ESCAPE = 2e-5  # relative; see `FixedPoint.escape`
_WORK = 10 * WORK
_FEWEST_JACOBIANS = 100
_STEPS = 32
# Steps, relative to the parameter: the shortest, the shortest with noisy averages, and one below
# which a limit that is known closely ends the search.
_SHORTEST, _SHORTEST_NOISY, _SHORT = 2e-6, 2e-3, 1e-4
# The share by which an eigenvalue may miss where the last three were heading.
_SURPRISE, _SURPRISE_NOISY = 0.01, 0.3
_FINEST = 1 / 64  # of the longest step. One that short is taken even across a kink or a jump.
_REACH = 0.6  # a steady state that is farther from the last one is on another branch
_NEAR = 0.1  # beyond this distance, an unstable one may be on another branch too
_GENTLE = 0.05  # a rule's own rate
_SPACING, _SPACING_NOISY = 1.5, 3  # the ratio between the values that a power law is fitted to


def stability_limit(
    student: Students,
    teacher: Teachers,
    rule_at: Callable[[float], Rule | Mapping[str, Rule]],
    low: float,
    high: float,
    *,
    tolerance: float = 1e-4,
    method: str = "auto",
    inputs: Any = "gaussian",
    observe: Mapping[str, Observable] | None = None,
    errors: Mapping[str, ErrorFunction] | None = None,
    batch_size: int = 1,
    learns_from: Mapping[str, str | Sequence[str]] | None = None,
    vote: Sequence[str] | None = None,
) -> float:
    """Where, from `low` towards `high`, the steady state of `rule_at(low)` turns unstable.

    For the largest stable learning rate, pass a rule's class: `rule_at=GradientRule`. Past the
    value, the student need not diverge: it may rest elsewhere.

    It is the first such value that the search meets. Its steps are at most 1/32 of the bracket, and
    shorter wherever the eigenvalues bend. A narrower unstable range is missed if the eigenvalues
    on both sides show no sign of it.

    Args:
        rule_at: makes a rule from a number, or for several learners a dict of rules.
        tolerance: the value's largest relative error. Where the averages are too rough for it, the
            refusal names one that they meet.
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
    tolerance = arguments.number("tolerance", tolerance, _LEAST_TOLERANCE, _MOST_TOLERANCE)
    method, budget = arguments.choice("method", method, METHODS), Budget(_WORK)
    config = Config(
        student,
        teacher,
        None,
        inputs,
        batch_size=batch_size,
        learns_from=learns_from,
        vote=vote,
        observe=observe,
        errors=errors,
    )

    def equations_at(x: float) -> Equations:
        return equations_for(replace(config, rule=rule_at(x)), method, budget)

    with answering("stability limit"):
        try:
            limit, error = _Continuation(equations_at, low, high, tolerance).limit()
        except EndsEarly:
            raise NoTheory(
                "following the steady state would pass the cap on work; a narrower bracket, a "
                "smoother rule or fewer units would need less"
            ) from None
        if not error <= tolerance:
            advice = next((f"; tolerance={x:g} would accept it" for x in _LOOSER if x >= error), "")
            raise NoTheory(
                f"the search does not converge: the averages are too rough to place the limit, "
                f"near {limit:.3g}, to within {100 * tolerance:.2g}%{advice}"
            )
    return float(limit)


class _Station(NamedTuple):
    """A value of the parameter, with its steady state."""

    x: float
    point: FixedPoint


class _Limit(NamedTuple):
    """A value of the parameter at which the steady state ends, and its relative error."""

    x: float
    error: float


class _StaysStable(NoTheory):
    """The bracket has no limit."""


class _LostBranch(Exception):
    """There is no steady state near the last one."""


class _Continuation:
    """Follows the steady state along the parameter, in steps that no tolerance changes."""

    def __init__(
        self, equations_at: Callable[[float], Equations], low: float, high: float, tolerance: float
    ) -> None:
        self._equations_at, self._low, self._high = equations_at, low, high
        self._tolerance, self._check = tolerance, 0  # the check whose averages are followed
        self._is_noisy: bool | None = None  # None until a state needs sample points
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
        points = 4 * POINTS if self._check else POINTS  # of which a check takes a quarter
        check = check or self._check
        found = polished(equations, nearest.state, _REACH, self._length_limit, check, points)
        return None if found is None else found.point

    def _instability(self, point: FixedPoint) -> float:
        """Eigenvalues that have been 0 from the start are left out, but not one that passes 0."""
        return point.instability(min(self._neutral_modes, int(point.is_neutral.sum())))

    def _scale(self, x: float) -> float:
        return max(abs(x), 1e-3 * min(abs(self._low), abs(self._high - self._low)), 1e-30)

    def limit(self) -> _Limit:
        end, error = self._end()
        if not self._is_noisy:
            found = self._extrapolated(end) if error is None else _Limit(end, error)
            if found.error <= _SHORT or not self._passed[-1].point.equations.accuracy.is_rough:
                return found
        return _Limit(end, self._error_of_sample_points(end, has_crossed=error is not None))

    def _measure_noise(self) -> None:
        """Check the first state from sample points, which are exact for some rules."""
        x, point = self._passed[-1]
        if self._is_noisy is None and point.equations.accuracy.is_rough:
            check, a = self._near(x, 1), point.eigenvalues
            self._is_noisy = (
                not check or mismatch(a, check.eigenvalues).max() > _SURPRISE * abs(a).max()
            )

    def _end(self) -> tuple[float, float | None]:
        """Where the stable state is lost, with an error if an eigenvalue has passed 0 there."""
        low, high = self._low, self._high
        step, has_failed = 4 * _FINEST * self._longest_step(), False
        ahead: list[_Station] = []  # states that were found too early, the nearest last
        words = "Following the steady state: {l_bar}{bar}| {elapsed}"
        with ProgressBar(None, 1, bar_format=words) as bar:
            while (last := self._passed[-1]).x != high:
                bar.update((last.x - low) / (high - low))
                self._measure_noise()
                longest, to_runaway = self._longest_step(), self._step_to_runaway()
                step = min(step, longest, to_runaway, key=abs)
                if (has_failed or step == to_runaway) and abs(step) < self._shortest_step():
                    return last.x + 2 * step, None
                x = high if abs(step) * 1.01 >= abs(high - last.x) else last.x + step
                is_known = bool(ahead) and abs(step) * 1.01 >= abs(ahead[-1].x - last.x)
                x, found = ahead.pop() if is_known else (x, self._near(x))
                if found and (step / longest <= _FINEST or self._is_foreseen(_Station(x, found))):
                    if self._instability(found) <= 0 or not found.rate:
                        self._passed.append(_Station(x, found))
                        step, has_failed = step if has_failed else 2 * step, False
                        continue
                    if _are_near(last.point, found):
                        with suppress(_LostBranch):
                            return self._crossing(last, _Station(x, found))
                elif found and _are_near(last.point, found):
                    ahead.append(_Station(x, found))
                step, has_failed = (x - last.x) / 2, True
        widest = np.abs(np.diff([station.x for station in self._passed])).max()
        raise _StaysStable(
            f"the steady state is stable at all {len(self._passed)} values that were tried from "
            f"low={low:g} to high={high:g}, which lie up to {widest:.2g} apart; try a wider "
            "bracket, or a narrower one where an unstable range could hide between them"
        )

    def _longest_step(self) -> float:
        step, x = (self._high - self._low) / _STEPS, self._passed[-1].x
        return min(step, 2 * x, key=abs) if x * step > 0 else step  # for a bracket of many decades

    def _step_to_runaway(self) -> float:
        """About half the way to where Q is heading for infinity, if it is."""
        points = [(x, _inverse_Q(point)) for x, point in self._passed[:-4:-1]]
        is_rising = all(earlier > 1.05 * later for (_, later), (_, earlier) in pairwise(points))
        root = _power_law_root(points) if is_rising else math.nan
        return math.inf if math.isnan(root) else 0.55 * (root - points[0][0])

    def _shortest_step(self) -> float:
        x = self._passed[-1].x
        if self._is_noisy:
            return _SHORTEST_NOISY * self._scale(x)
        has_power_law = len(self._spaced(_inverse_Q)) > 6 and self._tolerance >= _SHORT
        return (_SHORT if has_power_law else _SHORTEST) * self._scale(x)

    def _is_foreseen(self, station: _Station) -> bool:
        """Whether the leading eigenvalue is where the last three were heading.

        If it is not, it may have passed 0 on the way. Where it is flat, the sum of all eigenvalues
        shows that sooner. Where another one takes the lead, `_log_product` stays smooth.
        """
        if len(earlier := self._passed[-3:]) < 2:
            return True
        *values, own = (
            np.array([self._instability(x), x.eigenvalues.real.sum(), self._log_product(x)])
            for _, x in (*earlier, station)
        )
        places = np.array([x - station.x for x, _ in earlier]) / (earlier[-1].x - station.x)
        misses = np.abs(own - np.linalg.solve(np.vander(places), values)[-1])
        point = station.point
        surprise = _SURPRISE_NOISY if self._is_noisy else _SURPRISE
        blur = NEUTRAL * point.rate + 10 * point.errors.sum()
        leading, total, _ = misses <= surprise * np.fmax(np.abs(own), np.abs(values[-1])) + blur
        return bool(total and (leading or misses[2] <= surprise))

    def _log_product(self, point: FixedPoint) -> float:
        """ln |∏ (a + b)| over pairs of eigenvalues. The product is 0 wherever stability ends."""
        if point.escape is not None:
            return math.nan
        a = point.eigenvalues[np.argsort(np.abs(point.eigenvalues))[self._neutral_modes :]]
        sums = a[:, None] + a + point.period * a[:, None] * a
        return float(np.log(np.abs(sums[np.triu_indices(len(a))])).sum())

    def _instability_at(self, x: float, check: int = 0) -> float:
        if (found := self._near(x, check)) is None:
            raise _LostBranch
        return self._instability(found)

    def _crossing(self, before: _Station, after: _Station) -> _Limit:
        """The value between these at which the leading eigenvalue passes 0."""
        from scipy.optimize import brentq

        known = {x: self._instability(point) for x, point in (before, after)}
        limit = brentq(
            lambda x: known[x] if x in known else self._instability_at(x),
            before.x,
            after.x,
            xtol=(_SHORT if self._is_noisy else 1e-8) * self._scale(after.x),
        )
        return _Limit(limit, _SHORT if self._is_noisy else self._error_of_crossing(limit))

    def _error_of_crossing(self, limit: float) -> float:
        """The least margin at which cruder averages are stable before the limit, and not after."""
        low, high, (_, point) = self._passed[0].x, self._high, self._passed[-1]
        least = 0 if point.escape is None else _LEAST_ERROR_OF_ESCAPE
        least = max(least, min(self._tolerance, _SHORT))
        for error in sorted(x for x in {self._tolerance, *_LOOSER} if x >= least):
            margin = math.copysign(error * self._scale(limit), high - low)
            before, after = np.clip(limit + np.r_[-margin, margin], min(low, high), max(low, high))
            if self._instability_at(before, 1) <= 0 <= self._instability_at(after, 1):
                return error
        return math.inf

    def _extrapolated(self, beyond: float) -> _Limit:
        """The value at which the steady state runs off to infinity, or meets a saddle.

        Newton's method fails a little earlier. So this is where 1/Q, or else the leading
        eigenvalue, is heading for 0 as a power law.
        """
        size = self._vanishing_size(beyond)
        stations, best = self._spaced(size), _Limit(beyond, math.inf)
        roots = _roots(stations, size)
        # The last states may have lost digits, and the first are not yet on the power law.
        for index in np.argsort(np.abs(np.diff(roots)))[:4]:
            limit, chosen = roots[index], stations[index : index + 3]
            checks = [(x, size(found)) for x, _ in chosen if (found := self._near(x, 1))]
            is_ahead = (limit - stations[0].x) * (beyond - stations[0].x) > 0
            others = [roots[index + 1], _power_law_root(checks), limit if is_ahead else beyond]
            error = 2 * np.abs(np.subtract(others, limit)).max() / self._scale(limit)
            best = _Limit(limit, error) if error < best.error else best
            if best.error <= min(self._tolerance, _SHORT):
                break
        return best

    def _vanishing_size(self, beyond: float) -> Callable[[FixedPoint], float]:
        for size in (_inverse_Q, self._depth):
            if len(self._spaced(size)) >= 4:
                return size
        raise NoTheory(
            f"the search does not converge: at {beyond:.6g} it loses the steady state with no sign "
            "that this turns unstable, as when rule_at jumps or low is too close to the limit"
        )

    def _spaced(
        self, size: Callable[[FixedPoint], float], spacing: float = _SPACING
    ) -> list[_Station]:
        """Stations from the last one backwards, whose sizes have at least this ratio."""
        stations = [self._passed[-1]]
        for station in reversed(self._passed):
            if size(station.point) > spacing * size(stations[-1].point):
                stations.append(station)
        return stations

    def _error_of_sample_points(self, end: float, has_crossed: bool) -> float:
        """The error from where three other sets of points lose the state."""
        error = 2 * max(abs(self._end_of_check(check) - end) for check in (1, 2, 3))
        if not has_crossed:
            self._vanishing_size(end)  # which refuses if nothing shows that stability ends
            error += 2 * self._shortest_step()
        # Every set of points fails on a long student, so Q itself must be heading for infinity.
        if roots := _roots(self._spaced(_inverse_Q, _SPACING_NOISY), _inverse_Q):
            error = max(
                error, np.median(np.nan_to_num(np.abs(np.subtract(roots, end)), nan=np.inf))
            )
        return error / self._scale(end) + _SHORT

    def _end_of_check(self, check: int) -> float:
        """Where a check loses the stable state, from a late value at which it has one."""
        other = copy.copy(self)
        other._check = check
        for x, _ in self._passed[::-4]:
            if (found := other._near(x)) and self._instability(found) <= 0:
                other._passed = [_Station(x, found)]
                with suppress(_StaysStable):
                    return other._end()[0]
                break
        return math.inf

    def _depth(self, point: FixedPoint) -> float:
        return -self._instability(point)


def _are_near(a: FixedPoint, b: FixedPoint) -> bool:
    return distance(b.equations.coordinates, a.state, b.state) < _NEAR


def _inverse_Q(point: FixedPoint) -> float:
    """1/Q of the longest row whose length is free."""
    coordinates = point.equations.coordinates
    return float(1 / coordinates.seen(point.state).Q[~coordinates.is_held].max(initial=1e-300))


def _have_same_variables(a: Equations, b: Equations) -> bool:
    places = [(x.model.row_places, x.model.scalar_places) for x in (a, b)]
    return places[0] == places[1] and a.coordinates.size == b.coordinates.size


def _roots(stations: list[_Station], size: Callable[[FixedPoint], float]) -> list[float]:
    """Where the size is heading for 0, by each three stations in a row."""
    values = [(x, size(point)) for x, point in stations]
    return [_power_law_root(values[i : i + 3]) for i in range(len(values) - 2)]


def _power_law_root(points: list[tuple[float, float]]) -> float:
    """The c for which y ∝ |c − x|^a passes through three points, the nearest to c first; or NaN."""
    from scipy.optimize import brentq

    if len(points) < 3 or min(y for _, y in points) <= 0:
        return math.nan
    (x0, y0), (x1, y1), (x2, y2) = points

    def residual(gap: float) -> float:
        first, second = (math.log1p(abs(x - x0) / gap) for x in (x1, x2))
        return first * math.log(y2 / y0) - second * math.log(y1 / y0)

    ends = 1e-6 * abs(x1 - x0), 1e3 * abs(x1 - x0)
    if residual(ends[0]) * residual(ends[1]) > 0:
        return math.nan
    return x0 + math.copysign(brentq(residual, *ends, xtol=1e-3 * ends[0]), x0 - x1)
