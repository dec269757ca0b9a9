"""Follows the ODE with SciPy's steppers: explicit at first, and implicit once it turns stiff."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .budget import NoTheory
from .velocity import Velocity

_STEPS_BETWEEN_STIFFNESS_TESTS = 12
_MOMENT = 1e-3
_COST_OF_A_VELOCITY = 3e4
_LARGEST_JACOBIAN = 3000


def follow(
    velocity: Velocity,
    times: np.ndarray,
    diverged: Callable[[float, np.ndarray], bool],
    breaks: Sequence[float] = (),
) -> tuple[np.ndarray, float | None]:
    """The vectors at `times`, NaN once diverged, and the time of that.

    No step crosses one of `breaks`, or sees the rule beyond one.
    """
    states = np.full((len(times), len(velocity.start)), np.nan)
    states[0], done, y = velocity.start, 1, velocity.start
    edges = np.unique([times[0], *breaks, times[-1]])
    with np.errstate(all="ignore"):  # a trial step may overflow, and is then rejected
        for begin, end in itertools.pairwise(edges):
            stepper, elapsed = _Stepper(velocity, begin, end, y), times - begin
            while stepper.running:
                before, after, y = stepper.step()
                stop = None
                if diverged(begin + after, y):
                    dense = stepper.dense_output()
                    for _ in range(50):
                        middle = (before + after) / 2
                        past = diverged(begin + middle, dense(middle))
                        before, after = (before, middle) if past else (middle, after)
                    stop = float(begin + after)
                reached = int(np.searchsorted(elapsed, after, side="right"))
                if reached > done:
                    states[done:reached] = stepper.dense_output()(elapsed[done:reached]).T
                    done = reached
                if stop is not None:
                    return states, stop
    return states, None


class _Stepper:
    """One stretch of time. Its clock starts at 0, so that it can resolve a singular start."""

    def __init__(self, velocity: Velocity, begin: float, end: float, y: np.ndarray) -> None:
        from scipy import integrate

        self._unclocked, self._accuracy = velocity, velocity.accuracy
        self._tolerances, self._budget = velocity.tolerances, velocity.setting.budget
        self._begin, self._length = begin, end - begin
        self._inside = (begin * (1 + 1e-14), end * (1 - 1e-14))
        self._steps, self._stiff = 0, False
        self._dense: Any = None
        explicit = integrate.DOP853 if self._accuracy.smooth else integrate.RK45
        self._solver = explicit(
            self._velocity, 0.0, y, self._length, first_step=min(0.05, self._length)
        )
        self._look_ahead()

    @property
    def running(self) -> bool:
        return self._solver.status == "running"

    def step(self) -> tuple[float, float, np.ndarray]:
        self._steps += 1
        if not self._stiff and self._steps % _STEPS_BETWEEN_STIFFNESS_TESTS == 0:
            self._switch_if_stiff()
        solver = self._solver
        # The tolerances follow the student, to keep the digits of a vanishing error or length.
        tolerance = self._accuracy.tolerance
        if self._stiff:  # Radau's error estimate is two orders lower than its result
            tolerance = max(tolerance, 0.1 * tolerance ** (2 / 3))
        solver.rtol, solver.atol = 0.0, self._tolerances(solver.y, tolerance)
        if solver.t >= self._horizon and (solver.step_size or 1.0) < _MOMENT / 10:
            self._look_ahead()
        if solver.t < self._horizon:
            solver.atol = np.fmax(solver.atol, self._tolerances(self._soon, tolerance))
        try:
            solver.step()
        except ValueError as error:
            if "infs or NaNs" not in str(error):
                raise
            solver.status = "failed"
        if solver.status == "failed":
            raise NoTheory(
                f"the ODE cannot be followed past t = {self._begin + solver.t:.6g}, where the "
                "rule's averages are singular or not finite"
            )
        self._dense = None
        return solver.t_old, solver.t, solver.y

    def _look_ahead(self) -> None:
        """For a moment, take tolerances from where the student is heading.

        From a length or an error near 0, purely relative ones would crawl through many decades.
        """
        self._horizon, y = self._solver.t + _MOMENT, self._solver.y
        self._soon = y + _MOMENT * self._velocity(self._horizon, y)

    def dense_output(self) -> Any:
        if self._dense is None:
            self._dense = self._solver.dense_output()
        return self._dense

    def _velocity(self, elapsed: float, y: np.ndarray) -> np.ndarray:
        t = min(max(self._begin + elapsed, self._inside[0]), self._inside[1])
        self._budget.t = t
        self._budget.spend(_COST_OF_A_VELOCITY + self._unclocked.setting.shown.size)
        return self._unclocked(t, y)

    def _nudges(self, y: np.ndarray) -> np.ndarray:
        """Steps for finite differences, well above the averages' own error."""
        relative = self._accuracy.tolerance**0.5
        return self._tolerances(y, relative) + 30 * self._tolerances(y, 0.0)

    def _jacobian(self, elapsed: float, y: np.ndarray) -> np.ndarray:
        here, nudges = self._velocity(elapsed, y), self._nudges(y)
        columns = [self._velocity(elapsed, y + step) - here for step in np.diag(nudges)]
        return np.nan_to_num(np.stack(columns, 1) / nudges, posinf=0, neginf=0)

    def _switch_if_stiff(self) -> None:
        from scipy import integrate

        solver, size = self._solver, len(self._solver.y)
        step, left = solver.step_size, self._length - solver.t
        if left < (40 + size) * step or size > _LARGEST_JACOBIAN:
            return
        if step * self._fastest_rate(solver.t, solver.y) < (3.0 if self._accuracy.smooth else 1.5):
            return
        self._stiff = True
        self._solver = integrate.Radau(
            self._velocity, solver.t, solver.y, self._length, jac=self._jacobian, first_step=step
        )
        self._solver.newton_tol = 0.03

    def _fastest_rate(self, elapsed: float, y: np.ndarray) -> float:
        """The Jacobian's spectral radius, roughly, by power iteration."""
        here, nudges = self._velocity(elapsed, y), self._nudges(y)
        direction, rates = np.cos(np.arange(len(y))), []
        for _ in range(5):
            direction = direction / np.abs(direction).max()
            direction = (self._velocity(elapsed, y + nudges * direction) - here) / nudges
            rates.append(np.abs(direction).max())
            if not 0 < rates[-1] < np.inf:
                return 0.0
        return float(np.sqrt(rates[-1] * rates[-2]))
