"""One run's standard deviation at finite N, in the linear-noise approximation.

The equations' vector has the covariance C/N, where dC/dt = A C + C Aᵀ + D. A is the Jacobian of
its velocity, and D the covariance of one example's effect.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from ...dynamics.measures import beside_teachers
from ...dynamics.model import Model
from ...dynamics.state import State
from ...dynamics.variables import SPREAD_SUFFIX, Values
from ..averages.method import AveragingMethod
from ..budget import WORK, Budget, NoTheory
from ..distance import over
from ..equations import Equations
from ..jacobian import CENTRAL, differences, refuse_large_jacobian
from ..paths import follow
from ..snapshot import TheoryState
from ..trajectory import Trajectory
from .covariance import Coefficients, fewest_calls, panels
from .deviations import SHARE, deviations, is_too_wide, widest_axis
from .increments import Increments, turning

# How the runs start: alike, turned at random, at these states, or with this covariance C.
Origin = Literal["alike", "random"] | State | np.ndarray

_FIRST_COUNT, _CHEAP_CLOUD, _LARGEST_CLOUD = 2**14, 2**20, 2**22  # points; numbers
_AIM, _LIMIT = 2.5e-3, 5e-2  # relative errors of a standard deviation
_MOST_BLUR = 1e-5
_FEWEST_EXAMPLES = 100  # before so many, a start of no size has not yet formed its scale
_SIDES = np.array([-1, 1])


@dataclass(frozen=True)
class Spread:
    values: Values = field(default_factory=dict)  # each [t, ...], and NaN once it has ended
    error: float = 0.0  # an estimate of the largest relative error of eps_g_std
    note: str | None = None  # where and why it ends
    last: np.ndarray | None = None  # C at the last time


def why_no_fluctuations(model: Model) -> str | None:
    if model.is_group:
        return (
            "fluctuations are computed for one student who learns from the teacher, not for a group"
        )
    if model.batch_size > 1:
        return "fluctuations are computed for one example at a time, not for batches"
    if model.inputs.spectrum is not None or model.inputs.mixture is not None:
        return "fluctuations are computed for white inputs only"
    return model.why_no_theory


def refuse_taken_names(model: Model) -> None:
    for name in model.observables:
        if name + SPREAD_SUFFIX in model.observables:
            raise ValueError(
                f"With fluctuations=True, {name + SPREAD_SUFFIX!r} is the standard deviation of "
                f"the observable {name!r}. Give that entry of observe another name."
            )


def spread_around(
    model: Model,
    start: TheoryState,
    times: np.ndarray,
    mean: Trajectory,
    origin: Origin,
) -> Spread:
    """At `times`, around the `mean` that was found for them."""
    count = int(np.isfinite(mean.states.Q).all(1).sum())
    if not count:
        return Spread()
    equations = Equations(
        model, start, (times[0], times[count - 1]), Budget(WORK), mean.method, is_minimal=True
    )
    refuse_large_jacobian(equations)
    job = partial(
        _refined, equations, times, count, _first_covariance(equations, origin), mean.points
    )
    with np.errstate(all="ignore"):
        method = equations.averaging(skipped=mean.skipped)
        return method.run(partial(job, method))


def _first_covariance(equations: Equations, origin: Origin) -> np.ndarray:
    if isinstance(origin, np.ndarray):
        return origin
    if isinstance(origin, State):
        aligned = beside_teachers(equations.model, origin)[0]
        vectors = equations.coordinates.pack(
            aligned.part(slice(equations.coordinates.rows), slice(None))
        )
        return equations.model.size * np.atleast_2d(np.cov(vectors.T))
    return turning(equations, equations.coordinates.start) * (origin == "random")


def _refined(
    equations: Equations,
    times: np.ndarray,
    count: int,
    first: np.ndarray,
    points: int,
    method: AveragingMethod,
) -> Spread:
    """Sample points are added until the error is small, as long as that is cheap."""
    pass_, size = _Pass(equations, method, points, times[:count]), _FIRST_COUNT
    budget = equations.budget
    while True:
        before = budget.left
        spread, error = pass_.run(first, size, len(times))
        size *= 4
        if budget.left < before - budget.left:  # another pass would not reach as far
            return spread
        most = _LARGEST_CLOUD if error > _LIMIT else _CHEAP_CLOUD
        if error <= _AIM or size * equations.probes[0].width > most:
            return spread


class _Ended(Exception):
    """Why the approximation holds no further."""


class _Pass:
    """Along the mean path, up to where it is clear beforehand that the approximation ends."""

    def __init__(
        self, equations: Equations, method: AveragingMethod, points: int, times: np.ndarray
    ) -> None:
        self._times = times
        self._missed = 0.0  # the largest share of ⟨f²⟩ that the sample points got wrong
        self._both = [equations.using(method.build(points, check)) for check in (0, 1)]
        self._equations = equations = self._both[0]
        self._breaks, self._end, self._cause = list(equations.events.breaks), times[-1], ""
        if len(times) > 1:
            self._path = follow(
                equations, equations.coordinates.start, times[[0, -1]], self._is_lost, is_dense=True
            )
            if (stop := self._path.stopped_at) is not None:
                self._end, self._cause = stop, "the error or the length has too few digits left"
            self._end_at_switch()

    def _is_lost(self, t: float, state: State) -> bool:
        Q = state.Q[self._equations.probes[0].rows]
        if not (Q < 1e120).all() or ((Q > 0) & (Q < 1e-120)).any():
            return True
        return t > self._times[0] + 1 and self._equations.blur(state) > _MOST_BLUR

    def _end_at_switch(self) -> None:
        """At the first jump of the velocity on Q, R or θ."""
        equations, steps = self._equations, self._path.steps
        assert steps is not None
        for t in (steps.pieces[i][0] for i in steps.after_events[1:]):
            if t in equations.events.breaks or t - self._times[0] < 1 / equations.model.size:
                continue
            self._breaks = sorted([*self._breaks, t])
            sides = [(x, self._path.at(x)) for x in t + 1e-5 * min(t - self._times[0], 1) * _SIDES]
            rates = [equations.coordinates.pack(equations.rates(*side)) for side in sides]
            before, after = rates / equations.coordinates.scales(sides[0][1])
            if np.abs(after - before).max() > 1e-3 * np.abs([before, after]).max():
                self._end = t
                self._cause = (
                    "the rule switches on Q, R or the readout, in each run at another time"
                )
                return

    def _state(self, t: float) -> State:
        return self._equations.coordinates.start if t == self._times[0] else self._path.at(t)

    def _has_formed(self, t: Any) -> Any:
        return (t - self._times[0]) * self._equations.model.size >= _FEWEST_EXAMPLES

    def _coefficients(self, t: float, is_check: bool) -> Coefficients:
        equations, state = self._equations, self._equations.coordinates.rescaled(self._state(t))
        D, powers = self._increments[is_check](t, state)
        if not is_check and (t - self._times[0]) * equations.model.size >= 1:
            known = equations.moments(t, state).noise.diagonal()
            self._missed = max(self._missed, over(np.abs(powers - known), powers + known).max())
        smooth = self._both[is_check].near(t, state)
        roughness = min(smooth.roughness + equations.blur(state), _MOST_BLUR)
        velocity, y, scales = (
            partial(smooth.rhs, t),
            equations.coordinates.pack(state),
            equations.coordinates.scales(state),
        )
        steps = (1 + is_check) * roughness ** (1 / 3) * scales
        A = differences(velocity, y, np.diag(steps), CENTRAL).T / steps

        def bend(C: np.ndarray) -> np.ndarray:
            if not self._has_formed(t):
                return 0 * y
            step = SHARE * widest_axis(equations, state, C)
            return (velocity(y + step) + velocity(y - step) - 2 * velocity(y)) / (2 * SHARE**2)

        return Coefficients(A, D, scales, bend)

    def _end_if_too_costly(self) -> None:
        """Each Jacobian takes two velocities for every entry."""
        equations, budget = self._equations, self._equations.budget
        before = budget.left
        equations.moments(self._times[0], equations.coordinates.start)
        calls = 2 * equations.coordinates.size * fewest_calls(self._end - self._times[0])
        if calls * (before - budget.left) > budget.left:
            raise _Ended(
                f"following the covariance of {equations.coordinates.size:,} overlaps until "
                f"t = {self._end:.4g} would pass the cap on work; fewer units or a shorter time "
                "would need less"
            )

    def run(self, first: np.ndarray, points: int, rows: int) -> tuple[Spread, float]:
        """With `rows` times in all. Also gives the largest error, that past the end included."""
        equations, times = self._equations, self._times
        self._increments = [Increments(equations, points, seed) for seed in (points, points + 1)]
        self._missed, worst, error, last, note = 0.0, 0.0, 0.0, first, None
        found, reached = (
            [deviations(equations, State.stack([equations.coordinates.start]), first[None])],
            times[0],
        )
        try:
            self._end_if_too_costly()
            until = np.union1d(times[times < self._end], [self._end])
            for at, both, shifts in panels(self._coefficients, first, until, self._breaks):
                if not (np.isfinite(both).all() and np.isfinite(shifts).all()):
                    raise _Ended("the rule's averages have no finite derivative")
                states = State.stack([self._state(t) for t in at])
                values, checked = (deviations(equations, states, both[:, k]) for k in (0, 1))
                std, other = values["eps_g"].ravel(), checked["eps_g"].ravel()
                errors = np.fmax(over(np.abs(std - other), std), self._missed)
                errors *= (at - times[0]) * equations.model.size >= 1
                worst = max(worst, errors.max())
                is_wide = self._has_formed(at) & is_too_wide(
                    equations, states, both[:, 0], shifts, std
                )
                for index, t in enumerate(at):
                    if is_wide[index]:
                        raise _Ended(
                            f"at N = {equations.model.size:,} the runs then differ too much for a "
                            "linear approximation, as they do on a plateau"
                        )
                    if errors[index] > _LIMIT:
                        raise _Ended(f"sample points leave them uncertain by {errors[index]:.0%}")
                    reached, last, error = t, both[index, 0], max(error, errors[index])
                    if t in times:
                        found.append({name: value[[index]] for name, value in values.items()})
            if self._cause:
                raise _Ended(self._cause)
        except (_Ended, NoTheory) as cause:
            note = f"The predicted fluctuations end at t = {reached:.4g}: {cause}."
        padding = np.full(rows - len(found), np.nan)
        values = {
            name + SPREAD_SUFFIX: np.concatenate(
                [*(part[name] for part in found), np.multiply.outer(padding, value[0])]
            )
            for name, value in found[0].items()
        }
        return Spread(values, float(error), note, last if len(found) == rows else None), worst
