"""Long steps for an ODE whose rates can be had at many states in one call.

In Python such a call costs little more than one for a single state. So a step is a polynomial of
high degree whose slope meets the rates at 16 nodes (Radau IIA), and Newton's method improves all
nodes at once. The step is implicit, so it also serves where the ODE is stiff.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev, legendre

from .equations import Equations
from .events import Events
from .scaled_vector import ScaledVector
from .stepping import Stepper

# With more entries, Newton's matrices cost more than they save.
_MOST_ENTRIES, _MOST_ENTRIES_FOR_A_ROW = 48, 24
# With fewer nodes, a check errs more than the solution even where both take the same step.
_NODES, _NODES_OF_A_CHECK = 16, 14
_SHORTEST = 0.02  # a time. Shorter steps are left to `Stepper`, which is made for singular starts.
_MOST_FAILURES, _MOST_ITERATIONS, _FEWEST_SHORT_STEPS = 3, 24, 5
_FIRST_MOVE = 0.65
_DIFFERENCE = 300  # the step of a finite difference, in tolerances
_CONVERGED = 0.1  # what Newton's method may leave, in tolerances
_GOOD_CONTRACTION, _WORST_CONTRACTION = 0.2, 0.7  # of its corrections, from one to the next
# The logarithms of what a mode may grow by in one step, and decay by in the first.
_MOST_GROWTH, _MOST_FIRST_DECAY = 5.0, 8.0
_JACOBIAN_ERROR = 1e-6  # a share of its fastest rate


class _Scheme(NamedTuple):
    """The matrices of one step. They act on arrays `[nodes, entries]`."""

    nodes: np.ndarray  # as shares of the step; the last is 1
    integrals: np.ndarray  # from the slopes to the changes since the start, for a step of 1
    terms: np.ndarray  # from those changes to their Chebyshev coefficients
    # The eigenvalues of `integrals`, one of each conjugate pair, and the maps to its eigenvectors.
    values: np.ndarray
    to_modes: np.ndarray
    from_modes: np.ndarray


@cache
def _scheme(count: int) -> _Scheme:
    """The scheme with an even `count` of nodes, whose `integrals` have no real eigenvalue."""
    x = np.append(legendre.legroots([0] * (count - 1) + [-1, 1]).real[:-1], 1)
    slopes = np.linalg.inv(chebyshev.chebvander(x, count - 1))
    integrals = chebyshev.chebvander(x, count) @ chebyshev.chebint(slopes, lbnd=-1) / 2
    terms = np.linalg.inv(chebyshev.chebvander(np.append(-1, x), count))[:, 1:]
    values, vectors = np.linalg.eig(integrals)
    upper = values.imag > 0
    to_modes, from_modes = np.linalg.inv(vectors)[upper], 2 * vectors[:, upper]
    return _Scheme((1 + x) / 2, integrals, terms, values[upper], to_modes, from_modes)


class CollocationStepper:
    """Takes a `Stepper`'s place for rates that do not depend on t.

    It leaves the steps to a `Stepper` while the curve is not smooth enough for long ones, and once
    a row vanishes.
    """

    def __init__(
        self,
        is_check: bool,
        vector: ScaledVector,
        events: Events,
        begin: float,
        end: float,
        y: np.ndarray,
    ) -> None:
        self._scheme = _scheme(_NODES_OF_A_CHECK if is_check else _NODES)
        self._vector, self._events, self._begin, self._end = vector, events, begin, end
        self._t, self._y, self._size = 0.0, y, vector.coordinates.size
        self._tolerances = self._tolerances_at(y)
        self._next_step, self._failures = 0.0, 0
        self._short: Stepper | None = None  # while it takes the steps
        self._short_steps, self._next_try = 0, 0  # in numbers of its steps
        self.waypoints: list[tuple[float, np.ndarray]] = []  # inside the last step

    @staticmethod
    def suits(equations: Equations) -> bool:
        most = min(_MOST_ENTRIES, _MOST_ENTRIES_FOR_A_ROW * equations.coordinates.rows)
        return equations.coordinates.size <= most and not equations.events.depend_on_state

    @property
    def running(self) -> bool:
        return self._t < self._end - self._begin

    @property
    def is_at_event(self) -> bool:
        return not self._t

    def step(self) -> tuple[float, float, np.ndarray]:
        """The times before and after one step, and the vector after it."""
        before = self._t
        if self._short_steps >= self._next_try:
            if not self._vector.needs_scales(self._y) and self._advance():
                self._short = None
                return before, self._t, self._y
            self._next_try, self.waypoints = 2 * self._short_steps + _FEWEST_SHORT_STEPS, []
        if self._short is None:
            arguments = self._vector, self._events, self._begin, self._end, self._y
            self._short = Stepper(*arguments, elapsed=before)
        _, self._t, self._y = self._short.step()
        self._short_steps += 1
        if self._short_steps == self._next_try:
            self._tolerances = self._tolerances_at(self._y)
            self._next_step, self._failures = 4 * (self._t - before), _MOST_FAILURES - 1
        return before, self._t, self._y

    def dense_output(self) -> Any:
        return self._dense if self._short is None else self._short.dense_output()

    def _tolerances_at(self, y: np.ndarray) -> np.ndarray:
        return self._vector.tolerances(y, self._vector.accuracy.tolerance)[: self._size]

    def _slopes(self, changes: np.ndarray) -> np.ndarray:
        return self._vector.slopes(self._begin + self._t, self._y[: self._size] + changes)

    def _advance(self) -> bool:
        """Take one step, and return whether that succeeded."""
        sizes, left = self._tolerances, self._end - self._begin - self._t
        slopes = self._slopes(_DIFFERENCE * sizes * np.eye(self._size + 1, self._size, -1))
        # Both measure each entry in its tolerances.
        slope, jacobian = slopes[0] / sizes, ((slopes[1:] - slopes[0]) / (_DIFFERENCE * sizes)).T
        speed = np.abs(jacobian).sum(1).max()
        if not speed < np.inf:
            return False
        # The first step moves a student by `_FIRST_MOVE` of its distance from its teacher.
        step = self._next_step or _FIRST_MOVE / (self._vector.accuracy.tolerance * abs(slope).max())
        if min(step, left) * speed > _MOST_GROWTH:
            # A longer step would damp an unstable mode that is still below the tolerance.
            rates = np.linalg.eigvals(jacobian)
            fastest = np.abs(rates).max()
            growth = rates.real.max() - _JACOBIAN_ERROR * fastest
            step = min(step, _MOST_GROWTH / growth) if growth > 0 else step
            step = step if self._t else min(step, _MOST_FIRST_DECAY / fastest)
        step = left if 1.4 * step >= left else step
        while self._failures < _MOST_FAILURES and step >= min(_SHORTEST, left):
            step = left if step == left else min(step, left / 2)
            if self._try(step, slope, jacobian):
                self._t = self._end - self._begin if step == left else self._t + step
                self._failures = max(self._failures - 1, 0)
                return True
            step, self._failures = self._next_step, self._failures + 1
        return False

    def _try(self, step: float, slope: np.ndarray, jacobian: np.ndarray) -> bool:
        """Move the vector on by `step`, if that meets the tolerances. Chooses the next step."""
        scheme, sizes, self._next_step = self._scheme, self._tolerances, step / 3
        matrices = np.eye(self._size) - (step * scheme.values)[:, None, None] * jacobian
        inverses, integrals = np.linalg.inv(matrices), step * scheme.integrals
        residuals = np.multiply.outer(step * scheme.nodes, slope)
        changes, errors = np.zeros(residuals.shape), [np.inf]
        weights: np.ndarray | None = None
        for _ in range(_MOST_ITERATIONS):
            modes = inverses @ scheme.to_modes.dot(residuals)[..., None]
            correction = scheme.from_modes.dot(modes[..., 0]).real
            changes += correction
            errors.append(float(np.abs(correction).max()))
            contraction = errors[-1] / errors[-2]
            remaining = min(3 * contraction, 1) if len(errors) > 3 else 1
            if remaining * errors[-1] <= _CONVERGED:
                y = self._y.copy()
                y[: self._size] += changes[-1] * sizes
                if weights is None:  # the tolerances shrink with a vanishing error
                    later = self._tolerances_at(y)
                    weights = np.fmax(sizes / later, 1)
                if remaining * np.abs(correction * weights).max() <= _CONVERGED:
                    break
            elif not contraction < (_WORST_CONTRACTION if len(errors) > 4 else np.inf):
                return False
            residuals = integrals.dot(self._slopes(changes * sizes)) / sizes - changes
        else:
            return False
        terms = scheme.terms.dot(changes)
        error = max(float(np.abs(terms[-2:] * weights).max()), 1e-9)
        contraction = (errors[-1] / errors[1]) ** (1 / (len(errors) - 2)) if errors[2:] else 0
        factor = min(0.8 * error ** (-1 / 12), (_GOOD_CONTRACTION / (contraction + 1e-9)) ** 0.5)
        self._next_step = step * max(factor, 0.3)
        if not error <= 1:
            return False
        self._dense = _polynomial(self._t, step, self._y, terms * sizes)
        inside = self._t + step * scheme.nodes[3:-1:3]
        self.waypoints = list(zip(inside.tolist(), self._dense(inside).T, strict=True))
        self._y, self._tolerances = y, later
        return True


def _polynomial(
    start: float, step: float, y: np.ndarray, terms: np.ndarray
) -> Callable[[Any], np.ndarray]:
    """The vector inside a step, as `[entries, times]`. `terms` has its first entries' changes."""
    every, degrees = np.zeros((len(terms), len(y))), np.arange(len(terms))
    every[:, : terms.shape[1]] = terms

    def interpolated(t: Any) -> np.ndarray:
        # Each polynomial less its value at the start, so that a small change keeps its digits.
        halves = np.multiply.outer(np.arcsin(np.sqrt(np.fmin((t - start) / step, 1))), degrees)
        return (y + (np.sin(halves) ** 2 * (4 * (degrees % 2) - 2)).dot(every)).T

    return interpolated
