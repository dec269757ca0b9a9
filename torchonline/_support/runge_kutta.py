"""Explicit Runge–Kutta steps, with the coefficients of SciPy's `RK45` and `DOP853`.

They are the steps that SciPy would take, in fewer array operations. With SciPy's own classes, a
theory in closed form takes a third longer.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.integrate import OdeSolver

from .scipy_internals import coefficients

_SAFETY, _LEAST_FACTOR, _MOST_FACTOR = 0.9, 0.2, 10.0


class Tableau(NamedTuple):
    """A method's coefficients. Each row of a matrix weighs the slopes of the stages."""

    times: list[float]  # of the stages, as shares of the step
    stages: np.ndarray
    last: int  # the stage at the step's end. Later ones only serve the interpolation.
    errors: np.ndarray  # an estimate of the error, and one of lower order that tempers it
    order: int  # the power of the step size in the error
    # Row k is the coefficient of a product of k + 1 factors. For the share x of the step, each is
    # x, or 1 − x where `mirrored` is 1.
    interpolation: np.ndarray
    mirrored: np.ndarray


@cache
def tableau(is_rough: bool) -> Tableau:
    """Dormand and Prince's method of order 5 for rough rates, and otherwise that of order 8."""
    names = "A B C E P" if is_rough else "A B C E5 E3 D A_EXTRA C_EXTRA"
    A, B, C, error, *more = coefficients("RK45" if is_rough else "DOP853", names.split())
    times, last = [*C.tolist(), 1.0, *([] if is_rough else more[-1].tolist())], len(B)
    stages = np.zeros((len(times), len(times)))
    stages[:last, : A.shape[1]], stages[last, :last] = A, B
    if is_rough:
        return Tableau(times, stages, last, np.array([error, 0 * error]), 5, more[0].T, np.zeros(4))
    lower, higher_terms, stages[last + 1 :], _ = more
    change, (start, end) = stages[last], np.eye(len(times))[[0, last]]
    terms = np.vstack([change, start - change, 2 * change - start - end, higher_terms])
    return Tableau(times, stages, last, np.array([error, lower / 10]), 8, terms, np.arange(7.0) % 2)


class RungeKutta(OdeSolver):
    """An explicit solver for increasing times, with an absolute tolerance for each entry.

    It names its attributes as SciPy's `Radau` does, so that `take_step` serves both.
    """

    t: float
    y: np.ndarray
    max_step, rtol, atol = math.inf, 0.0, np.empty(0)

    def __init__(
        self,
        method: Tableau,
        rates: Callable[[float, np.ndarray], np.ndarray],
        t: float,
        y: np.ndarray,
        end: float,
        first_step: float,
    ) -> None:
        super().__init__(rates, t, y, end, vectorized=False)
        self._method, self._rates = method, rates
        self.f, self.h_abs = rates(t, y), first_step
        self._slopes = np.empty((len(method.times), len(y)))

    def _step_impl(self) -> tuple[bool, None]:
        method, t, slopes = self._method, float(self.t), self._slopes
        shortest, most_factor = 10 * math.ulp(t), _MOST_FACTOR
        step, slopes[0] = float(min(max(self.h_abs, shortest), self.max_step)), self.f
        while step >= shortest:
            end = min(t + step, float(self.t_bound))
            self._start = t, self.y, (step := end - t)
            y = self._take_stages(1, method.last + 1)
            errors = method.errors.dot(slopes[: method.last + 1]) / self.atol
            own, lower = np.vecdot(errors, errors).tolist()
            error = own and step * own / math.sqrt((own + lower) * len(y))
            factor = _SAFETY * error ** (-1 / method.order) if error else math.inf
            if error < 1:
                self.t, self.y, self.f = end, y, slopes[method.last].copy()
                self.h_abs = step * min(factor, most_factor)
                return True, None
            step, most_factor = step * max(_LEAST_FACTOR, factor), 1.0  # `factor` may be NaN
        return False, None

    def _take_stages(self, first: int, stop: int) -> np.ndarray:
        """Compute the slopes of these stages, and return the vector at the last of them."""
        (t, y, step), slopes, rates = self._start, self._slopes, self._rates
        weights, times, point = step * self._method.stages, self._method.times, y
        for stage in range(first, stop):
            point = y + weights[stage, :stage].dot(slopes[:stage])
            slopes[stage] = rates(t + times[stage] * step, point)
        return point

    def _dense_output_impl(self) -> Callable[[np.ndarray | float], np.ndarray]:
        method, (start, y, step) = self._method, self._start
        self._take_stages(method.last + 1, len(method.times))
        terms = step * method.interpolation.dot(self._slopes)
        signs = (1 - 2 * method.mirrored) / step

        def interpolated(t: np.ndarray | float) -> np.ndarray:
            factors = np.multiply.outer(t - start, signs) + method.mirrored
            return (y + factors.cumprod(-1).dot(terms)).T

        return interpolated
