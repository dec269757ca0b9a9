"""`optimal_schedule`: the factor on a rule that gives the least error at a final time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._support import arguments
from ..._support.messages import ProgressBar
from ...dynamics.config import Config, Students
from ...dynamics.description import Teachers
from ...dynamics.integrals.means import Sampling
from ...dynamics.mean_errors import integrates_eps_g
from ...dynamics.measures import measure
from ...dynamics.model import Model
from ...dynamics.observables import Observable
from ...dynamics.scoring import ErrorFunction
from ...dynamics.state import State
from ...dynamics.variables import ERROR_SUFFIX, Values, is_built_in, is_per_learner
from ...rules import Rule, Scheduled
from ...rules.knots import Knots
from ..budget import WORK, Budget, EndsEarly, NoTheory
from ..equations import Equations
from ..integration import METHODS, integrate
from ..paths import StatePath, fewest_batches_for_ode
from ..posing import answering, pose, refuse_without_theory
from ..subgroup import Subgroup
from ..trajectory import TheoryState
from .adjoint import Adjoint, Effects, ScheduleProblem

_MOST_KNOTS, _WORK_OF_A_SEARCH = 256, 10 * WORK
# What is left to gain when the search stops, as shares of the tolerance. The second applies once
# progress is slow.
_AIM, _GOOD_ENOUGH = 1 / 100, 1 / 6
_FEWEST_CELLS, _MOST_CELLS = 24, 200
_ROUNDS, _ITERATIONS = 16, 8
_TRUSTED = np.log(6)  # how far one round may move the logarithm of a knot
_LEAST = 1e-6  # the smallest knot, as a share of the best constant
_NO_FACTOR = -150.0  # the logarithm of a factor that has no effect
_NO_EFFECT = 3e-3  # a change of the objective's logarithm that counts as none
_DIVERGED = 1e3  # stands for the objective's logarithm where a learner diverges
_MOST_BLUR = 1e-5
_SAMPLING = Sampling(lines=2**12, tolerance=1e-9)  # of an objective that is integrated
_TILT = 0.2  # the change of the first and last knots' logarithms in the final test
_PARTS = 8  # of a schedule, that are tested one by one where a rule switches


def optimal_schedule(
    student: Students,
    teacher: Teachers,
    rule: Rule | Mapping[str, Rule],
    t_max: float,
    *,
    max_factor: float,
    knots: int = 32,
    tolerance: float = 3e-3,
    objective: str = "eps_g",
    learner: str | None = None,
    method: str = "auto",
    inputs: Any = "gaussian",
    observe: Mapping[str, Observable] | None = None,
    errors: Mapping[str, ErrorFunction] | None = None,
    batch_size: int = 1,
    learns_from: Mapping[str, str | Sequence[str]] | None = None,
    vote: Sequence[str] | None = None,
) -> Scheduled:
    """`rule` with the factor of time that gives the least `objective` at `t_max`, for N → ∞.

    The search starts from the best constant, and finds the nearest optimum.

    Args:
        max_factor: the factor stays between 0 and this. With a rule of η = 1 the factor is η.
        knots: the factor is a power of 1 + t between this many times. 1 gives the best constant.
        tolerance: the share of the objective that may be left to gain, or be uncertain.
        objective: a variable of `solve` that is one positive number, such as "eps_average",
            "eps_vote" or a name in `observe`.
        learner: in a group, whose rule is scheduled and whose variable counts. The others keep
            their rules. With None, one rule that all learners share is scheduled for all, and the
            objective must be a variable of the whole group.
        method, inputs, observe, errors, batch_size, learns_from, vote: as for `solve`.

    Returns:
        A `Scheduled` rule to train or solve with, whose `.factor(t)` is the schedule. In a group
        it is the rule of the `learner`.

    Raises:
        NoTheory: a `ValueError` with the reason, if there is no theory or no convergence.
    """
    t_max, method = arguments.positive("t_max", t_max), arguments.choice("method", method, METHODS)
    if max_factor is None or max_factor == math.inf:
        raise ValueError(
            f"max_factor must be a finite number, got {max_factor!r}. Without a cap, the best "
            "schedule of a sign rule would erase the start with an infinite step."
        )
    most, knots = arguments.positive("max_factor", max_factor), arguments.integer("knots", knots)
    if knots > _MOST_KNOTS:
        raise ValueError(
            f"knots must be at most {_MOST_KNOTS}, got {knots}; 32 are usually enough."
        )
    if not isinstance(objective, str):
        raise TypeError(
            f"objective must be the name of a variable, got {objective!r}. Give a function a name "
            "in observe."
        )
    tolerance = arguments.number("tolerance", tolerance, 1e-4, 0.5)
    config = Config(
        student,
        teacher,
        rule,
        inputs,
        batch_size=batch_size,
        learns_from=learns_from,
        vote=vote,
        observe=observe,
        errors=errors,
    )
    bar = ProgressBar(None, math.inf, bar_format="Searching for a schedule: {n} tried [{elapsed}]")

    with answering("best schedule"), bar:
        whole, start = pose(config)
        refuse_without_theory(whole, start, method)
        goal = _Goal(objective, _checked_learner(whole, rule, learner))
        is_scheduled = goal.are_scheduled(whole)
        own_rule: Any = whole.learners[is_scheduled.argmax()].rule
        model, start = goal.needed_part(whole, start)
        equations = Equations(
            model,
            start,
            (0, t_max),
            Budget(_WORK_OF_A_SEARCH),
            method,
            is_minimal=model.inputs.spectrum is None,
        )
        goal.check(equations)
        if round(t_max * model.size) < model.batch_size > 1:
            raise NoTheory(
                f"the first batch ends at t = {equations.period:g}, so nothing is learned by t_max"
            )
        averaging = equations.averaging()

        def search() -> tuple[np.ndarray, float]:
            averaged = equations.using(averaging.build())
            _refuse_large(averaged, t_max, knots)
            value = partial(goal.value_at, averaged)
            problem = ScheduleProblem(averaged, t_max, goal.are_scheduled(model), value, tolerance)
            return _Optimiser(problem, most, tolerance, bar).best(knots)

        logs, expected = averaging.run(search)
        factor = Knots(t_max, tuple(np.fmin(np.exp(logs), most).tolist()))
        best = Scheduled(own_rule, factor)
        rules = {x.name: best if is_scheduled[i] else x.rule for i, x in enumerate(whole.learners)}
        config = replace(config, rule=rules if whole.names else best)
        _verify(config, goal, method, t_max, expected, tolerance)
    return best


def _checked_learner(model: Model, rule: Any, learner: Any) -> str | None:
    if learner is not None and not model.names:
        raise ValueError("learner names a learner, so student must be a dict of them, by name.")
    if learner is not None:
        return arguments.choice("learner", learner, model.names)
    if len(model.names) == 1:
        return model.names[0]
    if isinstance(rule, Mapping):
        raise ValueError(
            f"Each learner has its own rule, so say whose to schedule: learner={model.names[-1]!r}."
        )
    return None


class _Goal(NamedTuple):
    """What a schedule is for."""

    objective: str
    learner: str | None  # None where all learners are scheduled

    def are_scheduled(self, model: Model) -> np.ndarray:
        return np.array([self.learner in (None, x.name) for x in model.learners])

    def needed_part(self, model: Model, start: TheoryState) -> tuple[Model, TheoryState]:
        """The model and its start, without the learners that the objective does not depend on."""
        if self.learner is None or not is_per_learner(self.objective, model.errors):
            return model, start
        part = Subgroup(model, model.depends_on[model.names.index(self.learner)])
        return part.model, part.part_of(start)

    def check(self, equations: Equations) -> None:
        """Refuse an objective that is not one number."""
        model, coordinates = equations.model, equations.coordinates
        values = coordinates.measure(State.stack([coordinates.start]))
        numbers = [
            name
            for name, value in values.items()
            if value.ndim == 1 + bool(model.names and is_per_learner(name, model.errors))
        ]
        arguments.choice("objective", self.objective, numbers)
        if model.names and self.learner is None and is_per_learner(self.objective, model.errors):
            raise ValueError(
                f"Each learner has its own {self.objective}, so say whose to minimise: "
                f"learner={model.names[-1]!r}. To schedule all learners alike, give an objective "
                "of the whole group, such as 'eps_vote' or a name in observe."
            )

    def value_in(self, model: Model, values: Values) -> float:
        """The objective among the variables at one time."""
        value = values[self.objective][0]
        return float(value[self.are_scheduled(model).argmax()] if value.ndim else value)

    def value_at(self, equations: Equations, state: State) -> float:
        values = equations.coordinates.measure(State.stack([state]), _SAMPLING)
        return self.value_in(equations.model, values)


def _refuse_large(equations: Equations, t_max: float, knots: int) -> None:
    """Refuse at once if a search of the usual length would pass the cap on work."""
    in_a_trial = 100.0
    if equations.period:
        batches = t_max / equations.period
        in_a_trial = min(batches, fewest_batches_for_ode(equations)) * equations.pieces(t_max)
    in_a_gradient = max(knots, _FEWEST_CELLS) * min(equations.coordinates.size, 40)
    evaluations = 20 * in_a_trial + 10 * (in_a_trial + in_a_gradient) * (knots > 1)
    # The final solution restarts at each knot, and has only the usual cap.
    evaluations = max(evaluations, 60 * knots * _WORK_OF_A_SEARCH / WORK)
    budget, left = equations.budget, equations.budget.left
    for slack in (30, 1):  # the first evaluation also builds what later ones reuse
        budget.left = slack * left / evaluations
        try:
            equations.moments(t_max / 2, equations.coordinates.start)
        except EndsEarly:
            raise NoTheory(
                "the model is too large: the search would pass the cap on work; fewer units, "
                "learners, batches or knots would need less"
            ) from None
        finally:
            budget.left = left


def _verify(
    config: Config, goal: _Goal, method: str, t_max: float, expected: float, tolerance: float
) -> None:
    """Solve the scheduled model as `solve` does, and refuse unless it gives what was expected."""
    model, start = goal.needed_part(*pose(config))
    final = integrate(model, start, np.array([0, t_max]), method)
    if final.diverged_at is not None:
        raise NoTheory(
            "its steps make the student so long that it counts as diverged; lower max_factor"
        )
    reached = goal.value_in(model, values := measure(model, final.states[-1:], _SAMPLING))
    error = final.error
    is_integrated = integrates_eps_g(model) or not is_built_in(goal.objective)
    if len(model.learners) > 1 or goal.objective != "eps_g" or is_integrated:
        # That estimate is for other variables, so the objective is compared with the checks'.
        ends = (Equations(model, x, (t_max, t_max), Budget(WORK)) for x in final.end.checks)
        error = max(abs(goal.value_at(x, x.coordinates.start) - reached) for x in ends)
        if (name := goal.objective + ERROR_SUFFIX) in values:
            # All schedules are measured on the same lines, so the lines' error hardly moves the
            # optimum. What that loses is of the second order.
            own = goal._replace(objective=name).value_in(model, values)
            error += own * (own / reached if is_integrated else 1)
    if not (error := max(error, abs(reached - expected))) <= tolerance * reached:
        raise NoTheory(
            f"the search does not converge: the numeric averages leave the final {goal.objective} "
            f"= {reached:.3g} uncertain by {error:.2g}{_advice(error / reached)}"
        )


def _advice(share: float) -> str:
    return f"; tolerance={1.5 * share:.1g} would accept that" if 0 < share < 0.3 else ""


class _Converged(Exception):
    """Stops SciPy's search early."""


class _Tried(NamedTuple):
    """A schedule, the logarithm of its objective, and how its knots change that."""

    logs: np.ndarray
    value: float
    effects: Effects


class _Optimiser:
    """Minimises the objective's logarithm. Its variables are the logarithms of the knots."""

    def __init__(
        self, problem: ScheduleProblem, most: float, tolerance: float, bar: ProgressBar
    ) -> None:
        self._problem, self._top, self._bar, self._trials = problem, np.log(most), bar, 0
        self._tolerance, self._aim = tolerance, _AIM * tolerance

    def best(self, knots: int) -> tuple[np.ndarray, float]:
        """The logarithms of the best knots, and their objective."""
        log, value = self._best_constant(precision=1e-3 if knots == 1 else 0.2)
        logs = np.full(knots, log)
        if knots > 1:
            logs, value, _ = self._improved(logs)
            self._refuse_false_optimum(logs, value)
        return logs, math.exp(value)

    def _trial(self, logs: np.ndarray, times: np.ndarray | None = None) -> tuple[float, StatePath]:
        """The objective's logarithm, and the path to it through these times."""
        problem, self._trials = self._problem, self._trials + 1
        self._bar.update(self._trials)
        path = problem.follow(logs, np.array([0, problem.t_max]) if times is None else times)
        if path.stopped_at is not None:
            return _DIVERGED, path
        if problem.equations.blur(path.end) > _MOST_BLUR:
            raise NoTheory(
                "the error falls so far that it has too few digits left to compare schedules by; "
                "try a shorter t_max"
            )
        if not 0 < (value := problem.objective(path.end)) < math.inf:
            raise NoTheory(
                "the objective must be positive, since schedules are compared by its logarithm, "
                f"but one schedule makes it {value:.3g}"
            )
        return math.log(value), path

    def _best_constant(self, precision: float) -> tuple[float, float]:
        """The logarithms of the best constant factor, to this precision, and of its objective."""
        from scipy.optimize import minimize_scalar

        def value(log: float) -> float:
            return self._trial(np.array([log]))[0]

        # Go down from the cap until the rule hardly acts. A sign rule's error may be flat for long.
        step, idle, logs, values = np.log(3), value(_NO_FACTOR), [self._top], [value(self._top)]
        while len(values) < 4 or np.abs(np.subtract(values[-2:], idle)).max() > _NO_EFFECT:
            is_flat = len(values) > 3 and np.ptp(values[-4:]) < self._aim and values[-1] < _DIVERGED
            is_tiny = logs[-1] < min(self._top, 0) + np.log(_LEAST)
            if is_tiny and (is_flat or logs[-1] < _NO_FACTOR / 2):
                break
            logs.append(logs[-1] - step)
            values.append(value(logs[-1]))
        if min(values) == _DIVERGED:
            raise NoTheory("a student diverges with every factor that was tried")
        # Where the size of the factor makes no difference, one near 1 is the most convenient.
        ties = [
            pair for pair in zip(logs, values, strict=True) if pair[1] < min(values) + self._aim
        ]
        best = min(ties, key=lambda pair: abs(pair[0]))
        bounds = best[0] - step, min(best[0] + step, self._top)
        found = minimize_scalar(
            value, bounds=bounds, method="bounded", options={"xatol": precision}
        )
        return (float(found.x), float(found.fun)) if found.fun < min(values) - 1e-7 else best

    def _improved(self, logs: np.ndarray) -> _Tried:
        """The optimum nearest to `logs`, by rounds of L-BFGS-B that each rescale the variables."""
        from scipy.optimize import minimize

        intervals, tolerance, progress = len(logs) - 1, self._tolerance, 0.0
        self._adjoint = Adjoint(self._problem, intervals * math.ceil(_FEWEST_CELLS / intervals))
        self._best = _Tried(logs, _DIVERGED, Effects(0 * logs, 0 * logs))
        self._best = self._tried(logs)
        for _ in range(_ROUNDS):
            first, value, effects = self._best
            curvatures = np.abs(effects.first) / 2 + np.abs(effects.second)
            scales = np.sqrt(curvatures + 1e-3 * curvatures.mean() + 1e-12)
            low = np.fmax(first - _TRUSTED, logs.min() + np.log(_LEAST))
            bounds = np.stack([low, np.fmin(first + _TRUSTED, self._top)], 1) * scales[:, None]
            options = {"maxiter": _ITERATIONS, "maxls": 4, "ftol": 1e-12, "gtol": 0}
            try:
                self._stop_if_converged()
                function = partial(self._value_and_gradient, scales)
                minimize(
                    function, first * scales, (), "L-BFGS-B", True, bounds=bounds, options=options
                )
            except _Converged:
                break
            progress, gain = value - self._best.value, self._gain()
            is_finest = self._adjoint.cells > _MOST_CELLS
            if max(progress, gain) < _GOOD_ENOUGH * tolerance or (
                progress < self._aim and is_finest
            ):
                break
            if progress < 0.1 * gain and not is_finest:  # the gradient is too crude
                self._adjoint = Adjoint(self._problem, 3 * self._adjoint.cells)
                self._best = self._tried(self._best.logs)
        gain = self._gain()
        self._refuse_unfinished(max(gain, 3 * progress * (gain >= self._aim)))
        return self._best

    def _refuse_false_optimum(self, logs: np.ndarray, value: float) -> None:
        """Test the adjoint's verdict by trying some schedules nearby.

        The adjoint misses an objective that moves in steps, which a tilt of the schedule shows.
        """
        tilt = _TILT * np.linspace(-1, 1, len(logs))
        trials = [
            self._trial(np.fmin(logs + x, self._top), self._adjoint.times) for x in (tilt, -tilt)
        ]
        if any(self._problem.passes_switch(path) for own, path in trials if own < _DIVERGED):
            self._refuse_moving_switch(logs, value)
        self._refuse_unfinished(value - min(own for own, _ in trials))

    def _refuse_moving_switch(self, logs: np.ndarray, value: float) -> None:
        """The adjoint also misses that a schedule moves the time at which a rule switches.

        So each of a few parts of the schedule is tried higher and lower. Parts may gain far
        more together than alone, hence the margin.
        """
        knots, centres = (np.linspace(0, 1, n) for n in (len(logs), min(len(logs), _PARTS)))
        hats = [np.interp(knots, centres, row) for row in np.eye(len(centres))]
        up, down = (
            np.array([self._trial(logs + math.log1p(x) * hat)[0] for hat in hats]) - value
            for x in (_TILT / 2, -_TILT / 2)
        )
        most = np.exp(self._top - np.interp(centres, knots, logs))
        if not Effects.measured(up, down, _TILT / 2).gain(most) <= self._tolerance / 20:
            raise NoTheory(
                "the rule switches on Q, R or the readout, and the search cannot tell how a "
                "schedule moves that switch; knots=1 gives the best constant"
            )

    def _refuse_unfinished(self, gain: float) -> None:
        if not gain <= self._tolerance:
            raise NoTheory(
                f"the search does not converge: about {gain:.1%} of the objective may be left to "
                f"gain; try fewer knots or a smaller max_factor{_advice(gain)}"
            )

    def _gain(self) -> float:
        return self._best.effects.gain(np.exp(self._top - self._best.logs))

    def _stop_if_converged(self) -> None:
        if self._gain() < self._aim:
            raise _Converged

    def _tried(self, logs: np.ndarray) -> _Tried:
        value, path = self._trial(logs, self._adjoint.times)
        if value == _DIVERGED:  # make it steeply uphill, so that the line search turns back
            return _Tried(logs, self._best.value + 10, Effects(0 * logs, 0 * logs + 5 / len(logs)))
        return _Tried(logs, value, self._adjoint.effects(path, logs))

    def _value_and_gradient(self, scales: np.ndarray, x: np.ndarray) -> tuple[float, np.ndarray]:
        logs = np.fmin(x / scales, self._top)
        is_known = np.allclose(logs, self._best.logs, rtol=0, atol=1e-12)
        tried = self._best if is_known else self._tried(logs)
        if tried.value < self._best.value:
            self._best = tried
            self._stop_if_converged()
        return tried.value, tried.effects.gradient / scales
