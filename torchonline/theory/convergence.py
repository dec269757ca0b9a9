"""Solves the equations for a learning curve, and estimates the error of that solution.

The estimate comes from *checks*: further solutions with cruder averages, steps and coordinates,
which are also nudged by about the rounding of the weights.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..dynamics.integrals.means import COMPARING
from ..dynamics.mean_errors import integrates_errors
from ..dynamics.measures import measure
from ..dynamics.state import State
from ..dynamics.variables import OTHER_ERRORS, Values
from .averages.base import Visits
from .averages.method import FIRST_POINTS, ModelAverages
from .budget import Doubt, EndsEarly
from .coordinates import Coordinates
from .equations import Equations
from .fast_states import fast_state_doubts
from .paths import follow
from .point_errors import point_errors
from .proofs import held_row_doubts
from .rounding import Nudge, Route
from .trajectory import TheoryState, Trajectory

# A curve is refined for these, and ends where one is uncertain by a share of its size. A user's
# error may pass through 0 or stay there, so it only gets its numerical error, from `point_errors`.
JUDGED = ("eps_g", *OTHER_ERRORS, "cosine_between")
# Shares of eps_g. Sampling goes on towards the first while it is cheap; past the second it fails.
_AIM, _LIMIT = 1e-3, 5e-2
# How far a check's route may be from the solution's: before more are tried, and at most.
_SENSITIVE, _PARTED, _PARTED_BY_SAMPLES = 3e-4, 0.02, 0.15
_AIM_OF_OVERLAPS = 1e-2
_CHECKS = 3
# Below these an error has lost its digits. Closed forms take it from terms of order 1.
_LEAST_ERROR, _LEAST_CLOSED_ERROR = 1e-12, 1e-7
_UNSTABLE = (
    ", as it does from a start on an unstable state, such as a committee's with R = 0. A run "
    "leaves such a state by chance, the later the larger N is; start from overlaps that break the "
    "symmetry, or try a shorter time"
)
_CHEAP_WORK = 3e8
_LARGEST_CLOUD, _LARGEST_CLOUD_FOR_RARE_EXAMPLES = 2**24, 2**21  # numbers


def converge(equations: Equations, start: TheoryState, times: np.ndarray) -> Trajectory:
    """The trajectory from `start`, with its method and an estimate of its error.

    It ends before the first of `times` at which it cannot be trusted, and its note says why.
    """
    solver = _CurveSolver(equations, start, times)
    solution, errors = solver.averaging.run(solver.refined)
    found = solution.trajectory
    if doubts := [*solution.doubts, *solver.unsure_errors(solution, errors)]:
        count = int(np.searchsorted(times, min(doubt.t for doubt in doubts), "right"))
        # The first doubt names the cause, of which the others are effects.
        found = replace(found, states=found.states[:count], diverged_at=None, note=doubts[0].cause)
        errors = errors[:count]
    return replace(
        found,
        method="analytic" if solver.averaging.is_analytic else "numeric",
        error=found.error + float(errors.max(initial=0)),
        skipped=solver.averaging.skipped,
    )


class _Solution(NamedTuple):
    """The solution or one check, with all that they are compared by."""

    trajectory: Trajectory
    route: Route  # at the times that were asked for, and between them
    curves: np.ndarray  # [t, count]: the variables in `JUDGED`
    names: tuple[str, ...]  # of the curves
    values: Values
    lengths: np.ndarray  # [t, learners]
    seen: State  # at the times that were asked for, as the averages take it
    visits: Visits
    doubts: tuple[Doubt, ...]
    apart: np.ndarray  # a check's distance from the solution, at each time of the route


def _apart(checks: list[_Solution]) -> np.ndarray:
    """The distance of the furthest check, at each time of the route."""
    return np.maximum.reduce([check.apart for check in checks])


class _CurveSolver:
    def __init__(self, equations: Equations, start: TheoryState, times: np.ndarray) -> None:
        self._equations, self._start, self._times = equations, start, times
        self.averaging = equations.averaging()
        self._starts = {0: (equations.coordinates, _first_state(equations.coordinates, start))}

    def refined(self) -> tuple[_Solution, np.ndarray]:
        """The solution and its curves' errors. Sobol points are added until those are small."""
        times, budget, count = self._times, self._equations.budget, FIRST_POINTS
        coordinates, duration = self._equations.coordinates, times[-1] - times[0]
        widths = self.averaging.sampled_widths
        visits = [(times[0], coordinates.seen(coordinates.start))] if duration else []
        while True:
            averages, before = self.averaging.build(count), budget.left
            # Testing the points where the last solution went saves solving with too few.
            if (unseen := averages.unseen(visits, duration, with_products=False)).max() <= _LIMIT:
                found = self._solved(averages)
                visits = found.visits
                unseen = averages.unseen(visits, duration)
            if unseen.max() > _LIMIT:
                count *= 4
                if count * max(widths) > _LARGEST_CLOUD_FOR_RARE_EXAMPLES:
                    t = visits[(unseen > _LIMIT).argmax()][0]
                    raise EndsEarly(
                        f"near t = {t:.3g} the update comes from examples "
                        f"that are too rare for {count // 4} sample points, as with a narrow "
                        "window or very few mistakes",
                        t,
                    )
                continue
            averages.refuse_narrow_bumps(visits)
            checks = self._checks(found, count)
            errors = _errors(found, checks, averages.accuracy.tolerance, unseen.max())
            trusted = times <= min((doubt.t for doubt in found.doubts), default=np.inf)
            overlaps = self._overlap_errors(found, checks) * trusted
            share = max(
                _shares(found, errors, self._least_error)[trusted].max(),
                overlaps.max() * _AIM / _AIM_OF_OVERLAPS,
            )
            next_cost = 5 * (before - budget.left)
            doubts = [*self._parting(found, checks), *self._unsure_overlaps(overlaps)]
            if doubts := [doubt for doubt in doubts if doubt.t < times[trusted][-1]]:
                found, share = found._replace(doubts=(*found.doubts, *doubts)), np.inf
            affordable = min(budget.left, np.inf if share > _LIMIT else _CHEAP_WORK)
            is_done = not widths or share <= _AIM or next_cost > affordable
            if is_done or 4 * count * max(widths) > _LARGEST_CLOUD:
                own = found.trajectory
                end = replace(own.end, checks=tuple(x.trajectory.end for x in checks))
                error, others = averages.accuracy.least_error, [x.values for x in checks]
                least_share = averages.accuracy.tolerance + unseen.max()
                each = point_errors(self._equations.model, found.values, others, least_share, error)
                if (memory := averages.mean_memories(times, found.seen)) is not None:
                    own = replace(own, states=replace(own.states, memory=memory))
                own = replace(own, end=end, points=count, error=error, point_errors=each)
                return found._replace(trajectory=own), errors
            count *= 4

    def _solved(
        self, averages: ModelAverages, check: int = 0, beside: Route | None = None
    ) -> _Solution:
        """The solution, or a check from 1 on, at the times of the route that it is `beside`."""
        model, (coordinates, first) = self._equations.model, self._start_of(check)
        equations = self._equations.on(coordinates).using(averages)
        if check:
            shape = coordinates.seen(first).coordinates[model.student_rows].shape
            nudge = Nudge(equations.rounding, check)
            equations = equations.adjusted(partial(nudge.on_averages, shape=shape))
        diverged: list[np.ndarray] = []

        def stop(t: float, state: State) -> bool:
            if count := np.count_nonzero(flags := equations.diverged(t, state)):
                diverged.append(flags)
            return bool(count)

        times = self._times if beside is None else np.union1d(self._times, beside.times)
        path = follow(
            equations,
            first,
            times,
            stop,
            joins_twins=True,
            has_waypoints=not check,
            is_check=check > 0,
            is_vectorised=self.averaging.is_vectorised,
        )
        asked = path.states[np.searchsorted(path.times, self._times)]
        states, end = coordinates.read(asked)
        exponents = _resized(asked.exponents, model.rows)
        states, end = replace(states, exponents=exponents), replace(end, exponents=exponents[-1])
        values = measure(model, states, COMPARING)
        trajectory = Trajectory(
            states,
            path.stopped_at,
            end,
            None if path.stopped_at is None else diverged[-1],
            chance=coordinates.chance(asked),
            measured=None if integrates_errors(model) else (states, values),
        )
        doubts: list[Doubt] = []
        if not check:
            probes, along = equations.probes, (path.times, path.states)
            doubts += equations.twins.doubts(coordinates, probes, averages, *along)
            doubts += held_row_doubts(model, equations.edges, *along)
            doubts += fast_state_doubts(equations, *along)
        curves = {x: values[x].reshape(len(self._times), -1) for x in JUDGED if x in values}
        route = Route.through(model, path.times, coordinates.seen(path.states))
        return _Solution(
            trajectory,
            route,
            np.hstack([*curves.values()]),
            tuple(name for name, part in curves.items() for _ in part.T),
            values,
            values["l"].reshape(len(self._times), -1),
            coordinates.seen(asked),
            path.visits,
            tuple(doubts),
            np.zeros(len(path.times)) if beside is None else beside.apart_from(route),
        )

    def _start_of(self, check: int) -> tuple[Coordinates, State]:
        """A check starts where that of the fit before has ended, or else beside the solution."""
        if check not in self._starts:
            equations, model = self._equations, self._equations.model
            earlier = self._start.checks or (self._start,)
            start = earlier[(check - 1) % len(earlier)]
            if not (start.mean.isfinite().all() and np.isfinite(start.scatter).all()):
                start = self._start  # that check has diverged a moment before the solution
            coordinates = equations.coordinates.for_check(start)
            first = _first_state(coordinates, start)
            if check > len(self._start.checks):
                Q = coordinates.euclidean(first).Q * (coordinates.owners >= 0)
                nudge = Nudge(equations.rounding, check)
                first = nudge.on_start(first, Q, model.moving_scalars)
            self._starts[check] = coordinates, first
        return self._starts[check]

    def _checks(self, found: _Solution, count: int) -> list[_Solution]:
        """One check is enough, unless the curve is so sensitive that it may agree by chance."""

        def check(number: int) -> _Solution:
            return self._solved(self.averaging.build(count, number), number, found.route)

        checks, earlier = [check(1)], len(self._start.checks)
        is_sampled = bool(self.averaging.sampled_widths)
        is_sensitive = checks[0].apart.max() > _SENSITIVE
        checks += map(check, range(2, 1 + (_CHECKS if is_sampled or is_sensitive else earlier)))
        # With closed forms the others take finer steps, whose own errors break a symmetry less.
        is_closed = self.averaging.is_analytic and not is_sampled
        return checks[1:] if is_closed and is_sensitive and earlier < _CHECKS else checks

    def _parting(self, found: _Solution, checks: list[_Solution]) -> Iterator[Doubt]:
        """The first time at which a check takes another route than the solution.

        The curves alone would not show that, if all have come to rest again by the next time.
        """
        is_sampled = bool(self.averaging.sampled_widths)
        most = _PARTED_BY_SAMPLES if is_sampled else _PARTED
        for at in np.flatnonzero(_apart(checks) > most)[:1]:
            t = found.route.times[max(at - 1, 0)]
            what = "the error of the sample points" if is_sampled else "rounding"
            yield Doubt(t, f"{what} decides the curve by t = {t:.3g}{_UNSTABLE}")

    def _overlap_errors(self, found: _Solution, checks: list[_Solution]) -> np.ndarray:
        """The error that sample points leave in the cosines, the readouts and Q at each time.

        They may be far less certain than eps_g, which need not depend on them. A Q that has changed
        by many decades is judged by its logarithm.
        """
        if not self.averaging.sampled_widths:
            return np.zeros(len(self._times))
        apart = _apart(checks)[np.searchsorted(found.route.times, self._times)]
        with np.errstate(all="ignore"):
            own, *others = (2 * np.log(x.lengths) for x in (found, *checks))
            shares = np.abs(np.array(others) - own) / np.maximum(np.abs(own) / 10, 1)
        return np.maximum(apart, np.nan_to_num(shares, posinf=0).max((0, 2)))

    @property
    def _least_error(self) -> float:
        """The eps_g below which it has no digits to be judged by."""
        floor = _LEAST_CLOSED_ERROR if self.averaging.is_analytic else _LEAST_ERROR
        if self._equations.coordinates.is_angle.any():
            # An angle changes by the rounding itself, and not by its square.
            floor = max(floor, self._equations.rounding)
        return floor

    def unsure_errors(self, found: _Solution, errors: np.ndarray) -> Iterator[Doubt]:
        for at, curve in np.argwhere(_shares(found, errors, self._least_error) > _LIMIT)[:1]:
            cause = (
                f"the solution does not converge: at t = {self._times[at]:.6g}, "
                f"{found.names[curve]} = {found.curves[at, curve]:.3g} is uncertain by "
                f"{errors[at, curve]:.2g}; try a shorter time"
            )
            yield Doubt(self._times[max(at - 1, 0)], cause)

    def _unsure_overlaps(self, shares: np.ndarray) -> Iterator[Doubt]:
        for at in np.flatnonzero(shares > _LIMIT)[:1]:
            cause = (
                f"the sample points leave R, Q, the readout or the rule's state uncertain by "
                f"{shares[at]:.0%} at t = {self._times[at]:.6g}; try a shorter time"
            )
            yield Doubt(self._times[max(at - 1, 0)], cause)


def _errors(
    found: _Solution, checks: list[_Solution], tolerance: float, unseen: float
) -> np.ndarray:
    """`[t, curves]`. Where the solution or a check has diverged, they count as equal."""
    errors = np.max([np.nan_to_num(np.abs(found.curves - x.curves)) for x in checks], 0)
    sizes = np.abs(np.nan_to_num(found.curves[1:]))
    # Two solutions that take the same steps agree far better than either is known to be right.
    errors[1:] = np.fmax(errors[1:], tolerance * sizes) + unseen * sizes
    return errors


def _shares(found: _Solution, errors: np.ndarray, least_error: float) -> np.ndarray:
    """The errors as shares of the curves. That of a cosine counts as it is."""
    is_cosine = np.array(found.names) == "cosine_between"
    return errors / np.where(is_cosine, 1, np.nan_to_num(found.curves) + least_error)


def _first_state(coordinates: Coordinates, start: TheoryState) -> State:
    return replace(coordinates.start, exponents=_resized(start.exponents, coordinates.rows))


def _resized(exponents: np.ndarray | None, count: int) -> np.ndarray:
    """The exponents of `count` rows. A state and its model share the learners' rows, the first."""
    if exponents is None:
        return np.zeros(count)
    return np.concatenate([exponents, np.zeros((*exponents.shape[:-1], count))], -1)[..., :count]
