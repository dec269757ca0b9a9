"""One run's standard deviation at finite N, in the linear-noise approximation.

The vector of the equations has the covariance C/N, where dC/dt = A C + C Aᵀ + D. A is the Jacobian
of its rates, and D the covariance of one example's effect.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from ..._support.division import safe_divide
from ...dynamics.integrals.means import Sampling
from ...dynamics.mean_errors import integrates_errors
from ...dynamics.measures import in_teachers_basis
from ...dynamics.model import Model
from ...dynamics.state import State
from ...dynamics.variables import STD_SUFFIX, Values
from ..averages.base import Averages
from ..averages.method import AveragingMethod
from ..budget import WORK, Budget, NoTheory
from ..caveats import uneven_inputs
from ..coordinates import Coordinates
from ..equations import Equations
from ..jacobian import jacobian, refuse_large_jacobian
from ..paths import follow
from ..trajectory import TheoryState, Trajectory
from .covariance import Coefficients, fewest_calls, panels
from .deviations import STEP, deviations, is_too_wide, widest_axis
from .increments import Increments, random_start_covariance

# How the runs start: alike, turned at random, at these states, or with this covariance C.
Origin = Literal["alike", "random"] | State | np.ndarray

_FIRST_POINTS, _FIRST_LINES = 2**14, 2**11
_CHEAP_CLOUD, _LARGEST_CLOUD = 2**20, 2**22  # numbers
_AIM, _LIMIT = 2.5e-3, 5e-2  # relative errors of a standard deviation
_STAIRCASE = 1e-6  # averages as rough as this need a long step for a second difference
_MOST_BLUR, _MOST_FORGOTTEN = 1e-5, 0.05
_FEWEST_EXAMPLES = 100  # before so many, a start at zero has no scale to compare a deviation with
_COST_OF_A_CUBE = 1.0  # the matrix products for one value of A, over the cube of its size


@dataclass(frozen=True)
class Fluctuations:
    """The predicted standard deviations of one run's variables."""

    values: Values = field(default_factory=dict)  # each [t, ...], and NaN once they have ended
    error: float = 0.0  # an estimate of the largest relative error of the errors' and cosines'
    note: str | None = None  # where and why they end
    last: np.ndarray | None = None  # C at the last time, if they reach it


def why_no_fluctuations(model: Model) -> str | None:
    if model.batch_size > 1:
        return "fluctuations are computed for one example at a time, not for batches"
    if model.inputs.spectrum is not None:
        return (
            "fluctuations are not computed under a covariance, where each eigenspace would have "
            "its own"
        )
    if any(lesson.is_sequential for lesson in model.lessons):
        return "fluctuations are not computed for a rule with a memory or with episodes"
    return model.why_no_theory


def refuse_fluctuations(model: Model, start: TheoryState) -> None:
    """Refuse a model that has none or is too large for them, before any work is done."""
    refuse_taken_names(model)
    if reason := why_no_fluctuations(model):
        raise NoTheory(f"{reason}; leave fluctuations at False")
    refuse_large_jacobian(Equations(model, start, (0, 0), Budget(WORK), is_minimal=True))


def refuse_taken_names(model: Model) -> None:
    """Refuse an observable that is named like the standard deviation of another."""
    for name in model.observables:
        if name + STD_SUFFIX in model.observables:
            raise ValueError(
                f"With fluctuations=True, {name + STD_SUFFIX!r} is the standard deviation of "
                f"the observable {name!r}. Give that entry of observe another name."
            )


def fluctuations_around(
    model: Model,
    start: TheoryState,
    times: np.ndarray,
    mean: Trajectory,
    method: str,
    origin: Origin = "alike",
) -> Fluctuations:
    """The fluctuations at `times`, around the `mean` that `method` has found for them."""
    count = int(np.isfinite(mean.states.Q).all(1).sum())
    if not count:
        return Fluctuations()
    span = times[0], times[count - 1]
    equations = Equations(model, start, span, Budget(WORK), method, is_minimal=True)
    refuse_large_jacobian(equations)
    first = _first_covariance(equations.coordinates, origin)
    averaging = equations.averaging(skipped=mean.skipped)
    has_survivors = np.isfinite(mean.states.Q[count:, model.student_rows]).any()

    def job() -> Fluctuations:
        path = _MeanPath(equations, averaging, mean.points, times, count)
        if has_survivors and path.cause is None:
            path.cause = "one of the learners then diverges"
        return path.refined(first)

    with np.errstate(all="ignore"):
        return averaging.run(job)


def _first_covariance(coordinates: Coordinates, origin: Origin) -> np.ndarray:
    if isinstance(origin, np.ndarray):
        return origin
    if isinstance(origin, State):
        aligned = in_teachers_basis(coordinates.model, origin)[0]
        vectors = coordinates.pack(aligned.part(slice(coordinates.rows), slice(None)))
        return coordinates.model.size * np.atleast_2d(np.cov(vectors.T))
    if origin == "random":
        return random_start_covariance(coordinates)
    return np.zeros((coordinates.size, coordinates.size))


class _MeanPath:
    """The ODE's solution through the first `count` of `times`, along which C is integrated.

    It has a `cause` if it ends sooner, where the approximation is known beforehand to fail.
    """

    def __init__(
        self,
        equations: Equations,
        averaging: AveragingMethod,
        points: int,
        times: np.ndarray,
        count: int,
    ) -> None:
        self._times, self._begin, self._end = times, times[0], times[count - 1]
        self._coordinates, self._size = equations.coordinates, equations.model.size

        def with_twins_joined(averages: Averages) -> Averages:
            # Twins stay parallel in every run, and a rule with jumps has no derivative across them.
            return lambda t, state: averages(t, equations.twins.joined(t, state))

        # The equations with the solution's averages, and with those of a cruder check.
        self._equations, self._check = (
            equations.using(averaging.build(points, check)).adjusted(with_twins_joined)
            for check in (0, 1)
        )
        self._breaks = list(equations.events.breaks)
        # The slow variables' entries. Their variance is too small by half the share that one
        # step forgets of them.
        model, places = equations.model, self._coordinates.slots.scalars
        self._slow = places[model.state_entries[model.moving_scalars[model.state_entries]]]
        self._fastest = _MOST_FORGOTTEN * self._size / max(x.length or 1 for x in model.lessons)
        self._missed = 0.0  # the largest share of ⟨f²⟩ that the sample points got wrong
        # The path itself may be costly, so the work for the shortest time is counted first.
        self.cause = uneven_inputs(equations.model) or self._too_much_work(0.1)
        if self.cause is not None:
            self._end = self._begin
        if self._end > self._begin:
            start, span = self._coordinates.start, [self._begin, self._end]
            self._path = follow(
                self._equations, start, span, self._lacks_digits, is_dense=True, joins_twins=True
            )
            if (stop := self._path.stopped_at) is not None:
                self._end, self.cause = stop, "the error or the length has too few digits left"
            self._end_at_switch()
            if cause := self._too_much_work(np.inf):
                self._end, self.cause = self._begin, cause

    def _too_much_work(self, longest: float) -> str | None:
        """Why even the fewest Jacobians for the path, or for its `longest` part, do not fit."""
        budget, size = self._equations.budget, self._coordinates.size
        before = budget.left
        self._equations.moments(self._begin, self._coordinates.start)
        each = 2 * size * (before - budget.left) + _COST_OF_A_CUBE * size**3
        if fewest_calls(min(self._end - self._begin, longest)) * each <= budget.left:
            return None
        return (
            f"following the covariance of {size:,} overlaps until t = {self._end:.4g} would pass "
            "the cap on work; fewer units or a shorter time would need less"
        )

    def _lacks_digits(self, t: float, state: State) -> bool:
        Q = state.Q[self._equations.model.student_rows]
        if not (Q < 1e120).all() or ((Q > 0) & (Q < 1e-120)).any():
            return True
        return t > self._begin + 1 and self._equations.blur(state) > _MOST_BLUR

    def _end_at_switch(self) -> None:
        """End the path where the rates first jump because of Q, R or θ."""
        equations, coordinates, steps = self._equations, self._coordinates, self._path.steps
        assert steps is not None
        for t in (steps.pieces[i][0] for i in steps.after_events[1:]):
            if t in equations.events.breaks or t - self._begin < 1 / self._size:
                continue
            self._breaks = sorted([*self._breaks, t])
            gap = 1e-5 * min(t - self._begin, 1)
            sides = [(x, self._path.at(x)) for x in (t - gap, t + gap)]
            rates = [coordinates.pack(equations.rates(*side)) for side in sides]
            before, after = rates / coordinates.scales(sides[0][1])
            if np.abs(after - before).max() > 1e-3 * np.abs([before, after]).max():
                self._end = t
                self.cause = (
                    "the rule switches on Q, R, the readout or its state, in each run at "
                    "another time"
                )
                return

    def _state(self, t: float) -> State:
        return self._coordinates.start if t == self._begin else self._path.at(t)

    def _examples(self, t: Any) -> Any:
        """The number of examples from the start until `t`."""
        return (t - self._begin) * self._size

    def refined(self, first: np.ndarray) -> Fluctuations:
        """The fluctuations from the covariance `first`. Points are added while that is cheap."""
        budget, points, lines = self._equations.budget, _FIRST_POINTS, _FIRST_LINES
        # Integrated errors are measured along every axis of C, which is never cheap.
        aim = _LIMIT if integrates_errors(self._equations.model) else _AIM
        while True:
            before = budget.left
            increments = [Increments(self._equations, points, points + k) for k in (0, 1)]
            found, error = self._integrated(first, increments, lines)
            points, lines = 4 * points, 4 * lines
            if budget.left < before - budget.left:  # another pass would not reach as far
                return found
            most = _LARGEST_CLOUD if error > _LIMIT else _CHEAP_CLOUD
            if error <= aim or points * increments[0].width > most:
                return found

    def _integrated(
        self, first: np.ndarray, increments: list[Increments], lines: int
    ) -> tuple[Fluctuations, float]:
        """The fluctuations, and their largest error, including any for which they have ended."""
        coordinates, times = self._coordinates, self._times
        self._missed, worst, error, last, note = 0.0, 0.0, 0.0, first, None
        samplings = [Sampling(lines, seed, 1e-9) for seed in (0, 1)]
        start = State.stack([coordinates.start])
        found = [deviations(coordinates, start, first[None], samplings[0]).values]
        reached, until = self._begin, np.union1d(times[times < self._end], [self._end])
        try:
            is_group = len(self._equations.model.learners) > 1
            coefficients = partial(self._coefficients, increments)
            for at, both, shifts in panels(coefficients, first, until, self._breaks, is_group):
                if not (np.isfinite(both).all() and np.isfinite(shifts).all()):
                    raise NoTheory("the rule's averages have no finite derivative")
                states = State.stack([self._state(t) for t in at])
                own, checked = (
                    deviations(coordinates, states, both[:, k], samplings[k]) for k in (0, 1)
                )
                errors = np.fmax(own.distance_to(checked), self._missed) * (self._examples(at) >= 1)
                worst = max(worst, errors.max())
                is_wide = is_too_wide(coordinates, states, both[:, 0], shifts, own, samplings[0])
                for index, t in enumerate(at):
                    if is_wide[index] and self._examples(t) >= _FEWEST_EXAMPLES:
                        raise NoTheory(
                            f"at N = {self._size:,} the runs then differ too much for a linear "
                            "approximation, as they do on a plateau"
                        )
                    if errors[index] > _LIMIT:
                        raise NoTheory(f"sample points leave them uncertain by {errors[index]:.0%}")
                    reached, last, error = t, both[index, 0], max(error, errors[index])
                    if t in times:
                        found.append({name: value[[index]] for name, value in own.values.items()})
            if self.cause:
                raise NoTheory(self.cause)
        except NoTheory as cause:
            note = f"The predicted fluctuations end at t = {reached:.4g}: {cause}."
        padding = np.full(len(times) - len(found), np.nan)
        values = {
            name + STD_SUFFIX: np.concatenate(
                [*(part[name] for part in found), np.multiply.outer(padding, value[0])]
            )
            for name, value in found[0].items()
        }
        return Fluctuations(values, float(error), note, None if len(padding) else last), worst

    def _coefficients(self, increments: list[Increments], t: float, is_check: bool) -> Coefficients:
        equations, coordinates = self._check if is_check else self._equations, self._coordinates
        state = coordinates.rescaled(self._state(t))
        equations.budget.spend(_COST_OF_A_CUBE * coordinates.size**3)
        D, powers = increments[is_check](t, state)
        if not is_check and self._examples(t) >= 1:
            known = equations.averages.apart(t, state).noise.diagonal()
            missed = safe_divide(np.abs(powers - known), powers + known)
            self._missed = max(self._missed, missed.max())
        smooth, y = equations.near(t, state), coordinates.pack(state)

        def curvature(C: np.ndarray) -> np.ndarray:
            if self._examples(t) < _FEWEST_EXAMPLES:
                return 0 * y
            share = STEP if smooth.roughness < _STAIRCASE else 1.0
            step = share * widest_axis(coordinates, state, C)
            up, down, here = (smooth.rhs(t, x) for x in (y + step, y - step, y))
            return (up + down - 2 * here) / (2 * share**2)

        A = jacobian(smooth, t, state, 1 + is_check)
        of_slow = np.nan_to_num(A[np.ix_(self._slow, self._slow)], posinf=0, neginf=0)
        if (np.abs(np.linalg.eigvals(of_slow)) > self._fastest).any():
            raise NoTheory("one example changes the rule's state too much, as in a StatefulRule")
        return Coefficients(A, D, coordinates.scales(state), curvature)
