"""Integrates an ODE: by explicit steps at first, and by SciPy's implicit ones once it turns stiff.

An event is a time at which the rule changes abruptly; see `events.py`. No step crosses one.
"""

import itertools
from bisect import bisect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from .._support.scipy_internals import derivative, next_step_size, radau, take_step
from ..dynamics.state import State
from .budget import NoTheory
from .events import Events, StepPath
from .jacobian import FORWARD, differences
from .scaled_vector import ScaledVector

_STEPS_BETWEEN_STIFFNESS_TESTS = 12
_LOOK_AHEAD = 1e-3  # a time; see `_look_ahead`
_HOP = 1e-6  # a share of the usual step, so short that Euler's method is exact over it
_AT_AN_END = 1e-9  # an event within this share of a step's end does not count as inside the step
_TINY_STEP, _SOON = 1e-11, 1e-4  # shares of the time that has passed
_LARGEST_JACOBIAN, _LARGEST_SPECTRUM = 3000, 1000  # numbers of entries


class Steps(NamedTuple):
    """An ODE's solution at the times that were asked for, and the steps that led there."""

    vectors: np.ndarray  # [times, entries], NaN once diverged
    diverged_at: float | None
    middles: list[tuple[float, np.ndarray]]  # t and the vector, roughly halfway through each step
    ends: list[tuple[float, np.ndarray]]  # t and the vector at each step's end and waypoints
    after_events: list[int]  # the steps that began at the start or at an event
    pieces: list[tuple[float, float, Any]]  # each step's start, time offset and dense output
    at_divergence: np.ndarray | None = None  # the vector at `diverged_at`

    def at(self, t: float) -> np.ndarray:
        """The vector at any time. `take_steps` must have been called with `is_dense`."""
        _, zero, dense = self.pieces[max(0, bisect(self.pieces, t, key=itemgetter(0)) - 1)]
        return dense(t - zero)


def take_steps(
    vector: ScaledVector,
    times: np.ndarray,
    diverged: Callable[[float, np.ndarray], bool],
    events: Events,
    breaks: list[float],
    is_dense: bool = False,
    make_stepper: Callable[..., Any] | None = None,
) -> Steps:
    """Solve the ODE for `times`, or until `diverged(t, y)`.

    `breaks` are the events whose times are known beforehand. The solver restarts at each, and never
    evaluates the rule on its other side.
    """
    states = np.full((len(times), len(vector.start)), np.nan)
    states[0], done, y = vector.start, 1, vector.start
    steps = Steps(states, None, [], [], [], [])
    edges = sorted({times[0], *breaks, times[-1]})
    with np.errstate(all="ignore"):  # a trial step may overflow, and is then rejected
        for begin, end in itertools.pairwise(edges):
            stepper = (make_stepper or Stepper)(vector, events, begin, end, y)
            elapsed = times - begin
            while stepper.running:
                if stepper.is_at_event:
                    steps.after_events.append(len(steps.middles))
                earlier = y
                before, after, y = stepper.step()
                steps.middles.append((begin + (before + after) / 2, (earlier + y) / 2))
                if is_dense:
                    steps.pieces.append((begin + before, begin, stepper.dense_output()))
                stop = None
                if diverged(begin + after, y):
                    dense = stepper.dense_output()
                    for _ in range(50):
                        middle = (before + after) / 2
                        past = diverged(begin + middle, dense(middle))
                        before, after = (before, middle) if past else (middle, after)
                    stop = float(begin + after)
                elif 0 < after - before < _TINY_STEP * after:
                    # Where a length blows up at a finite time, t runs out of digits before the
                    # length reaches the bound for divergence. So the length is extrapolated.
                    soon = y + (y - earlier) * _SOON * after / (after - before)
                    stop = float(begin + after) if diverged(begin + after, soon) else None
                reached = int(elapsed.searchsorted(after, "right"))
                if reached > done:
                    states[done:reached] = stepper.dense_output()(elapsed[done:reached]).T
                    done = reached
                if stop is not None:
                    return steps._replace(
                        diverged_at=stop, at_divergence=stepper.dense_output()(after)
                    )
                steps.ends.extend((begin + t, x) for t, x in (*stepper.waypoints, (after, y)))
    return steps


class _NearSwitch(Exception):
    """A finite difference would cross a jump of the rule.

    That gives a huge false Jacobian, with which an implicit step stalls.
    """


class Stepper:
    """Takes the steps from one break to the next.

    Its times count from `begin`, so that they have the digits to resolve a singular start.
    """

    waypoints: Sequence[tuple[float, np.ndarray]] = ()  # inside the last step, if that is long

    def __init__(
        self,
        vector: ScaledVector,
        events: Events,
        begin: float,
        end: float,
        y: np.ndarray,
        elapsed: float = 0.0,
    ) -> None:
        self._vector, self._accuracy = vector, vector.accuracy
        self._tolerances = vector.tolerances
        self._events, self._begin, self._length = events, begin, end - begin
        self._inside = (begin * (1 + 1e-13), end * (1 - 1e-13))
        self._steps, self._stiff = 0, False
        self._dense: Any = None
        self._growth_rate = 0.0  # the rate of the Jacobian's fastest unstable mode
        self._usual_step = self._accuracy.first_step / vector.coordinates.pace
        self._look_ahead_time = _LOOK_AHEAD / vector.coordinates.pace
        self._time_left: float | None = None  # a bound on the time to a sharp event that is near
        self._restart(elapsed, y, self._length, self._usual_step)
        self._look_ahead()

    @property
    def running(self) -> bool:
        return self._solver.t < self._length

    @property
    def is_at_event(self) -> bool:
        return self._solver.t_old is None or self._solver.status == "finished"

    def step(self) -> tuple[float, float, np.ndarray]:
        """The times before and after one step, and the vector after it."""
        if self._solver.status == "finished":
            self._restart(self._solver.t, self._solver.y, self._length, self._usual_step)
        self._steps += 1
        if (settled := self._vector.settled(self._solver.y)) is not None:
            self._restart(
                self._solver.t, settled, self._solver.t_bound, next_step_size(self._solver)
            )
        if not self._stiff and self._steps % _STEPS_BETWEEN_STIFFNESS_TESTS == 0:
            self._switch_if_stiff()
        before, y = self._solver.t, self._solver.y
        if not self._events.depend_on_state:
            self._advance()
            return before, self._solver.t, self._solver.y
        if self._time_left is None:
            self._usual_step = max(next_step_size(self._solver), 1e-3 * self._usual_step)
        if (left := self._time_to_sharp_event()) is not None and left < self._hop:
            return self._hop_over(left)
        self._advance(np.inf if left is None else 0.97 * left)
        # A step that met an event is taken again: even its dense output may be wrong.
        while (event := self._first_event(before, self._solver.t)) is not None:
            left, is_sharp = event
            if is_sharp and left > self._hop:
                self._restart(before, y, self._length, left / 2)
                self._time_left = 2 * left
            else:
                self._restart(before, y, before + left, left)
            self._advance()
        return before, self._solver.t, self._solver.y

    @property
    def _hop(self) -> float:
        """The longest time that one Euler step may take to cross a sharp event."""
        return max(_HOP * min(self._usual_step, 1.0), 1e-11 * self._solver.t)

    def _time_to_sharp_event(self) -> float | None:
        """The time to the next sharp event at the present dy/dt, or None if none is near.

        A step across a jump of the averages is inexact, so steps stop short of one.
        """
        t, y, slope = self._solver.t, self._solver.y, derivative(self._solver)
        reach, was_near = (
            min(self._time_left or next_step_size(self._solver), self._length - t),
            self._time_left,
        )
        self._time_left, ends = None, self._vector.seen(np.stack([y, y + reach * slope]))
        if not (was_near or self._events.lie_between(self._inside[0] + t, ends)):
            return None
        ray = self._path(t, reach, lambda later: y[:, None] + slope[:, None] * (later - t))
        if (share := self._events.first_sharp_on(ray)) is None:
            return None
        if not was_near or share < 0.5:  # otherwise the state only converges to the switch
            self._time_left = share * reach
        return share * reach

    def _hop_over(self, left: float) -> tuple[float, float, np.ndarray]:
        """Cross the event that is the time `left` away with one Euler step."""
        t, y, slope = self._solver.t, self._solver.y, derivative(self._solver)
        after = min(t + 1.0001 * left + 1e-14 * (1 + t), self._length)
        self._restart(after, y + slope * (after - t), self._length, self._usual_step)
        self._dense = lambda later: (y + np.multiply.outer(later - t, slope)).T
        self._time_left = None
        return t, after, self._solver.y

    def _restart(self, t: float, y: np.ndarray, end: float, step: float) -> None:
        from .._support.runge_kutta import RungeKutta, tableau  # SciPy is slow to import

        arguments, first = (self._rhs, t, y, end), min(step, end - t)
        if self._stiff:
            with suppress(_NearSwitch):
                self._solver = self._implicit(*arguments, first_step=first or None)
                return
        self._stiff = False
        self._solver = RungeKutta(tableau(self._accuracy.is_rough), *arguments, first)

    def _implicit(self, *arguments: Any, first_step: float | None) -> Any:
        return radau(*arguments, jac=self._jacobian, first_step=first_step)

    def _path(self, before: float, length: float, vectors: Callable) -> StepPath:
        def path(shares: np.ndarray) -> tuple[np.ndarray, State]:
            elapsed = before + shares * length
            return (self._begin + elapsed).clip(*self._inside), self._vector.seen(
                vectors(elapsed).T
            )

        return path

    def _first_event(self, before: float, after: float) -> tuple[float, bool] | None:
        """The time from `before` to the last step's first event, and whether that is sharp."""
        length = after - before
        least = max(_AT_AN_END, 1e-12 * (self._begin + after) / length)
        if least > 0.1:
            return None
        event = self._events.first_on(self._path(before, length, self.dense_output()), least)
        return None if event is None else ((event[0] + least / 2) * length, event[1])

    def _advance(self, longest: float = np.inf) -> None:
        solver = self._solver
        # A long implicit step would damp an unstable mode that is still below the tolerance.
        longest_step = min(
            longest, 1 / self._growth_rate if self._stiff and self._growth_rate else np.inf
        )
        # The tolerances are set for each step, so that a vanishing error keeps its digits.
        tolerance = max(self._accuracy.tolerance, self._accuracy.of_steps)
        if self._stiff:  # Radau's error estimate is two orders lower than its result
            tolerance = max(tolerance, 0.1 * tolerance ** (2 / 3))
        tolerances = self._tolerances(solver.y, tolerance)
        if solver.t >= self._horizon and (solver.step_size or 1.0) < self._look_ahead_time / 10:
            self._look_ahead()
        if solver.t < self._horizon:
            tolerances = np.fmax(tolerances, self._tolerances(self._soon, tolerance))
        try:
            has_stepped = take_step(solver, longest_step, tolerances)
        except _NearSwitch:
            self._stiff = False
            self._restart(solver.t, solver.y, solver.t_bound, next_step_size(solver))
            return self._advance(longest)
        if not has_stepped:
            raise NoTheory(
                f"the ODE cannot be followed past t = {self._begin + solver.t:.6g}, where the "
                "rule's averages are singular or not finite"
            )
        self._dense = None
        return None

    def _look_ahead(self) -> None:
        """Predict the state a short time ahead, whose tolerances apply until then.

        From a length or an error near 0, purely relative tolerances would force tiny steps through
        many decades.
        """
        self._horizon, y = self._solver.t + self._look_ahead_time, self._solver.y
        self._soon = y + self._look_ahead_time * self._rhs(self._horizon, y)

    def dense_output(self) -> Any:
        if self._dense is None:
            self._dense = self._solver.dense_output()
        return self._dense

    def _time(self, elapsed: float) -> float:
        """The rule's t, kept strictly between the two breaks."""
        return min(max(self._begin + elapsed, self._inside[0]), self._inside[1])

    def _rhs(self, elapsed: float, y: np.ndarray) -> np.ndarray:
        t, (first, last) = self._begin + elapsed, self._inside
        return self._vector.slope(t if first < t < last else self._time(elapsed), y)

    def _difference_steps(self, y: np.ndarray) -> np.ndarray:
        """Steps for finite differences, well above the averages' own error."""
        relative = self._accuracy.tolerance**0.5
        return self._tolerances(y, relative) + 30 * self._tolerances(y, 0.0)

    def _jacobian(self, elapsed: float, y: np.ndarray) -> np.ndarray:
        here, sizes = self._rhs(elapsed, y), self._difference_steps(y)
        self._refuse_near_switch(elapsed, y, np.diag(sizes))
        changes = differences(partial(self._rhs, elapsed), y, np.diag(sizes), FORWARD, here)
        jacobian = np.nan_to_num(changes.T / sizes, posinf=0, neginf=0)
        balanced = np.nan_to_num(jacobian * sizes / sizes[:, None], posinf=0, neginf=0)
        rates = np.linalg.eigvals(balanced) if len(y) <= _LARGEST_SPECTRUM else np.zeros(1)
        error = 3 * self._accuracy.tolerance**0.5 * np.abs(rates).max()  # of the finite differences
        self._growth_rate = max(rates.real.max() - error, 0.0)
        return jacobian

    def _refuse_near_switch(self, elapsed: float, y: np.ndarray, steps: np.ndarray) -> None:
        if self._events.depend_on_state:
            around = self._vector.seen(y + np.vstack([steps, -steps]))
            if self._events.lie_between(self._begin + elapsed, around):
                raise _NearSwitch

    @property
    def _columns_of_jacobian(self) -> int:
        """The number of finite differences that a Jacobian takes."""
        return len(self._solver.y)

    def _switch_if_stiff(self) -> None:
        solver, size = self._solver, self._columns_of_jacobian
        step, left = solver.step_size or 0.0, self._length - solver.t
        if left < (40 + size) * step or size > _LARGEST_JACOBIAN:
            return
        if step * self._fastest_rate(solver.t, solver.y) < (
            1.5 if self._accuracy.is_rough else 3.0
        ):
            return
        self._stiff = True
        self._restart(solver.t, solver.y, self._length, step)

    def _fastest_rate(self, elapsed: float, y: np.ndarray) -> float:
        """The Jacobian's spectral radius, roughly, by power iteration."""
        here, sizes = self._rhs(elapsed, y), self._difference_steps(y)
        direction, rates = np.cos(np.arange(len(y))), []
        for _ in range(5):
            direction = direction / np.abs(direction).max()
            direction = (self._rhs(elapsed, y + sizes * direction) - here) / sizes
            rates.append(np.abs(direction).max())
            if not 0 < rates[-1] < np.inf:
                return 0.0
        return float(np.sqrt(rates[-1] * rates[-2]))
