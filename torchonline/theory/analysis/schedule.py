"""Searches for the factor on a rule that gives the least error at a final time."""

import math
from functools import partial

import numpy as np

from ..._support.messages import ProgressBar
from ...dynamics.state import State
from ..averages.base import Moments
from ..averages.method import AveragingMethod
from ..budget import NoTheory
from ..equations import Equations
from ..paths import Path, follow
from .adjoint import Adjoint, Effects, factor_of, log_errors

TOLERANCE = 3e-3  # of the final error
_AIM, _GOOD_ENOUGH = 3e-5, 5e-4  # what is left to gain; the second once progress is slow
_FEWEST_CELLS, _MOST_CELLS = 24, 200
_ROUNDS, _ITERATIONS = 16, 8
_TRUSTED = np.log(6)  # how far a round may move a knot
_LEAST = 1e-6  # of the best constant
_NO_FACTOR = -150.0  # a logarithm
_HARDLY = 3e-3  # a change of ln ε_g


class _Converged(Exception):
    pass


class Optimiser:
    """Its variables are the logarithms of the factor at the knots."""

    def __init__(
        self,
        equations: Equations,
        method: AveragingMethod,
        t_max: float,
        most: float,
        bar: ProgressBar,
    ) -> None:
        self._t_max, self._top, self._bar, self._trials = t_max, np.log(most), bar, 0
        accuracy = (averages := method.build()).accuracy
        accuracy = accuracy._replace(tolerance=max(accuracy.tolerance, 1e-6), is_rough=True)
        self._equations = equations.using(averages, accuracy)
        self._adjoint = Adjoint(equations.using(averages), t_max)

    def trial(self, logs: np.ndarray) -> tuple[float, Path | None]:
        """ln ε_g at the end, which is infinite if the student diverges."""
        equations, factor = self._equations, factor_of(logs, self._t_max)
        self._trials += 1
        self._bar.update(self._trials)

        def pushes(t: float, state: State) -> Moments:
            return equations.averages(t, state).scaled(np.full((1, 1), factor(t)))

        times = 0, self._t_max
        path = follow(
            equations.adjusted(lambda _: pushes), equations.coordinates.start, times, is_dense=True
        )
        if path.stopped_at is not None:
            return np.inf, None
        if equations.blur(path.end) > 1e-5:
            raise NoTheory(
                "the error falls so far that it has too few digits left to compare schedules by; "
                "try a shorter t_max"
            )
        return float(log_errors(equations, State.stack([path.end]))[0]), path

    def best_constant(self) -> float:
        from scipy.optimize import minimize_scalar

        def value(log: float) -> float:
            return min(self.trial(np.array([log]))[0], 1e3)

        # Down from the cap, until the rule hardly acts. A sign rule's error may be flat for long.
        step, idle, logs, values = np.log(3), value(_NO_FACTOR), [self._top], [value(self._top)]
        while len(values) < 4 or np.abs(np.subtract(values[-2:], idle)).max() > _HARDLY:
            is_flat = len(values) > 3 and np.ptp(values[-4:]) < _AIM and values[-1] < 1e3
            if logs[-1] < min(self._top, 0) + np.log(_LEAST) and (
                is_flat or logs[-1] < _NO_FACTOR / 2
            ):
                break
            logs.append(logs[-1] - step)
            values.append(value(logs[-1]))
        if min(values) == 1e3:
            raise NoTheory("the student diverges with every factor that was tried")
        # Where the size of the factor makes no difference, one near 1 is the most convenient.
        ties = [log for log, own in zip(logs, values, strict=True) if own < min(values) + _AIM]
        best = min(ties, key=abs)
        bounds = best - step, min(best + step, self._top)
        found = minimize_scalar(value, bounds=bounds, method="bounded", options={"xatol": 1e-3})
        return float(found.x if found.fun < min(values) - 1e-7 else best)

    def improved(self, logs: np.ndarray) -> np.ndarray:
        """By L-BFGS-B, in rounds that each scale the variables by their curvature anew."""
        from scipy.optimize import minimize

        intervals = len(logs) - 1
        self._cells = intervals * math.ceil(_FEWEST_CELLS / intervals)
        self._best, progress = self._tried(logs), 0.0
        for _ in range(_ROUNDS):
            value, first, effects = self._best
            weights = np.abs(effects.first) / 2 + np.abs(effects.second)
            scales = np.sqrt(weights + 1e-3 * weights.mean() + 1e-12)
            low = np.fmax(first - _TRUSTED, logs.min() + np.log(_LEAST))
            bounds = np.stack([low, np.fmin(first + _TRUSTED, self._top)], 1) * scales[:, None]
            options = {"maxiter": _ITERATIONS, "maxls": 4, "ftol": 1e-12, "gtol": 0}
            try:
                self._stop_if_converged()
                objective = partial(self._objective, scales)
                minimize(
                    objective, first * scales, (), "L-BFGS-B", True, bounds=bounds, options=options
                )
            except _Converged:
                break
            progress, gain = value - self._best[0], self._gain()
            if max(progress, gain) < _GOOD_ENOUGH or (
                progress < _AIM and self._cells > _MOST_CELLS
            ):
                break
            if progress < 0.1 * gain and self._cells <= _MOST_CELLS:  # the gradient is too crude
                self._cells *= 3
                self._best = self._tried(self._best[1])
        if (gain := self._gain()) > TOLERANCE or (gain >= _AIM and progress > TOLERANCE / 3):
            raise NoTheory(
                f"the search does not converge: about {max(gain, progress):.1%} of the error may "
                "be left to gain; try fewer knots or a smaller max_factor"
            )
        return self._best[1]

    def _gain(self) -> float:
        _, logs, effects = self._best
        return effects.gain(np.exp(self._top - logs))

    def _stop_if_converged(self) -> None:
        if self._gain() < _AIM:
            raise _Converged

    def _tried(self, logs: np.ndarray) -> tuple[float, np.ndarray, Effects]:
        value, path = self.trial(logs)
        if path is None:  # steeply uphill, so that the line search turns back
            return self._best[0] + 10, logs, Effects(0 * logs, 0 * logs + 5 / len(logs))
        return value, logs, self._adjoint.effects(path, logs, self._cells)

    def _objective(self, scales: np.ndarray, x: np.ndarray) -> tuple[float, np.ndarray]:
        logs = np.fmin(x / scales, self._top)
        is_known = np.allclose(logs, self._best[1], rtol=0, atol=1e-12)
        value, _, effects = tried = self._best if is_known else self._tried(logs)
        if value < self._best[0]:
            self._best = tried
            self._stop_if_converged()
        return value, (effects.first + 2 * effects.second) / scales
