"""`optimal_schedule`: from modules and a rule to an answer."""

import math
from functools import partial

import numpy as np

from .._support import arguments
from .._support.messages import ProgressBar
from ..dynamics.config import Config
from ..dynamics.measures import measure
from ..models import EnsembleTeachers, Student, Teacher
from ..rules import Rule, Scheduled
from ..rules.knots import Knots
from .analysis import schedule
from .averages.method import AveragingMethod
from .budget import WORK, Budget, NoTheory
from .equations import Equations
from .methods import integrate
from .posing import answering, equations_for, pose

Teachers = Teacher | EnsembleTeachers

_MOST_KNOTS = 256
_WORK_OF_A_SEARCH = 10 * WORK


def optimal_schedule(
    student: Student,
    teacher: Teachers,
    rule: Rule,
    t_max: float,
    *,
    max_factor: float,
    knots: int = 32,
) -> Scheduled:
    """`rule` with the factor of time that gives the least `eps_g` at `t_max`, for N → ∞.

    The search starts from the best constant, and ends within 0.3% of the nearest optimum.

    Args:
        max_factor: the factor stays between 0 and this. With a rule of η = 1 the factor is η.
        knots: the factor is a power of 1 + t between this many times. 1 gives the best constant.

    Returns:
        A rule to train or solve with. `.factor(t)` gives its factor.

    Raises:
        NoTheory: a `ValueError` with the reason, if there is no theory or no convergence.
    """
    t_max = arguments.positive("t_max", t_max)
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
    bar = ProgressBar(None, math.inf, bar_format="Searching for a schedule: {n} tried [{elapsed}]")

    def search(equations: Equations, method: AveragingMethod) -> tuple[np.ndarray, float]:
        optimiser = schedule.Optimiser(equations, method, t_max, most, bar)
        logs = np.full(knots, optimiser.best_constant())
        logs = optimiser.improved(logs) if knots > 1 else logs
        return logs, math.exp(optimiser.trial(logs)[0])

    with answering("best schedule"), bar:
        config = Config(student, teacher, rule)
        equations = equations_for(config, "auto", Budget(_WORK_OF_A_SEARCH), end=t_max)
        if equations.model.is_group or equations.model.inputs.mixture is not None:
            raise NoTheory("schedules are computed on white inputs only, and not for a group")
        method = equations.averaging()
        logs, expected = method.run(partial(search, equations, method))
        best = Scheduled(rule, Knots(t_max, tuple(np.fmin(np.exp(logs), most).tolist())))
        model, start = pose(Config(student, teacher, best))
        final = integrate(model, start, np.array([0, t_max]), "auto")
        if final.diverged_at is not None:
            raise NoTheory(
                "its steps make the student so long that it counts as diverged; lower max_factor"
            )
        reached = measure(model, final.states[-1:])["eps_g"].item()
        if not (error := max(abs(reached - expected), final.error)) <= schedule.TOLERANCE * reached:
            raise NoTheory(
                f"the search does not converge: the numeric averages leave the final eps_g = "
                f"{reached:.3g} uncertain by {error:.2g}"
            )
    return best
