"""`fixed_point`, `stability_limit` and `optimal_schedule`: from modules and a rule to an answer."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import xarray as xr

from .._support import arguments
from .._support.messages import ProgressBar, collected_warnings, warn
from .._support.threads import plain_torch
from ..dynamics.config import Config
from ..dynamics.measures import measure
from ..models import EnsembleTeachers, Student, Teacher
from ..results.datasets import to_dataset
from ..rules import Rule, Scheduled
from ..rules.knots import Knots
from .analysis import schedule
from .analysis.rest import mismatch
from .analysis.stability import Continuation
from .analysis.steady import Search, polished
from .analysis.system import System
from .averages.method import AveragingMethod
from .budget import WORK, Budget, NoTheory
from .methods import integrate
from .solve import posed

Teachers = Teacher | EnsembleTeachers

_MOST_KNOTS = 256
_WORK_OF_A_SEARCH = 10 * WORK
_MOST_UNSURE = 0.05  # of eps_g
_ROUNDING = 1e-11  # of a Jacobian from differences


@contextmanager
def _answering(what: str) -> Iterator[None]:
    """A search poses its problem many times, but each warning is given once."""
    try:
        with plain_torch(), np.errstate(all="ignore"), collected_warnings() as warnings:
            yield
    except NoTheory as error:
        raise NoTheory(f"No {what} can be given: {error}.") from None
    for warning in dict.fromkeys(warnings):
        warn(*warning)


def _system(student: Student, teacher: Teachers, rule: Rule, end: float, budget: Budget) -> System:
    return System(*posed(Config(student, teacher, rule)), 0.0, end, budget)


def fixed_point(
    student: Student, teacher: Teachers, rule: Rule, *, after: float = math.inf
) -> xr.Dataset:
    """The state at which the ODE rests, for N → ∞. The modules are not changed.

    Args:
        after: the ODE is followed from the modules until this time, and the nearest state at rest
            is then solved for. A time on a plateau gives that plateau.

    Returns:
        The variables of `solve`, without `t`; Q is inf or 0 where a sign student's length grows or
        decays for ever. `eigenvalues` are the Jacobian's, the largest real part first, per unit of
        `attrs["time"]`. There are also `attrs["stable"]`, `attrs["error_estimate"]` for `eps_g`,
        and `attrs["eigenvalue_error_estimate"]`. `stable` is left out where the eigenvalues' errors
        do not decide it, and overlaps that never settle are NaN; `attrs["note"]` then says so.

    Raises:
        NoTheory: a `ValueError` with the reason, if there is no such state or it is not found.
    """
    after = math.inf if after == math.inf else arguments.number("after", after, 0)
    with _answering("fixed point"):
        system = _system(student, teacher, rule, 0.0, Budget(WORK))
        search = Search(system)
        found = search.in_the_end() if after == math.inf else search.near(after)
        if (check := polished(system, found.rest.state, 0.1, 1, found)) is None:
            raise NoTheory("the search does not converge with the rule's numeric averages")
        values, unsolved = found.values(), 2 * found.unsolved
        error = float(np.abs(values["eps_g"] - check.values()["eps_g"]).max())
        if error > _MOST_UNSURE * values["eps_g"].max() + 1e-6:
            raise NoTheory(f"the numeric averages leave its eps_g uncertain by {error:.2g}")
    eigenvalues, power = found.rest.eigenvalues, found.power
    # Two estimates with errors of one size may well be closer to each other than to the truth.
    apart = 2 * np.fmax(mismatch(eigenvalues, check.rest.eigenvalues), found.rest.errors).max()
    apart += _ROUNDING * np.abs(eigenvalues).max()
    is_stable, notes = found.rest.verdict(apart), []
    if is_stable is None:
        notes.append(
            "There is no attrs['stable'], because an eigenvalue is too near 0 to tell its sign."
        )
    elif after == math.inf and not is_stable:
        notes.append(
            "The ODE stays at an unstable state, because it starts exactly on it or exactly "
            "symmetric. A run will leave it; for the steady state, start from other weights."
        )
    if found.creeping is not None and any(np.isnan(x).any() for x in values.values()):
        notes.append(
            "The student makes no error in the end, but many states do that, and spare units "
            "still move among them. The overlaps that have not settled are NaN."
        )
    for note in notes:
        warn(note)
    optional = {"stable": is_stable, "note": " ".join(notes) or None}
    return (
        to_dataset({k: v[None] for k, v in values.items()}, np.zeros(1), (), system.model.names)
        .isel(t=0, drop=True)
        .assign(eigenvalues=("mode", eigenvalues))
        .assign_attrs(
            {name: value for name, value in optional.items() if value is not None},
            time={0: "t", 1: "t/l"}.get(power, f"t/l^{power:g}"),  # type: ignore[call-overload]
            error_estimate=max(error, found.unsettled, unsolved, 1e-12),
            eigenvalue_error_estimate=float(apart),
        )
    )


def stability_limit(
    student: Student, teacher: Teachers, rule_at: Callable[[float], Rule], low: float, high: float
) -> float:
    """Where, from `low` towards `high`, the steady state of `rule_at(low)` turns unstable.

    For the largest stable learning rate, pass a rule's class: `rule_at=GradientRule`. The value is
    good to 0.01% or better. Past it, the student need not diverge: it may rest elsewhere.

    It is the first such value that the search meets. Its steps are at most 1/32 of the bracket, and
    shorter wherever the eigenvalues bend. A narrower unstable range is missed if the eigenvalues
    on both sides show no sign of it.

    Raises:
        NoTheory: a `ValueError` with the reason, if there is no such value or it is not found.
    """
    if not callable(rule_at):
        raise TypeError(
            "rule_at must be a function that makes a rule from a number, such as "
            f"lambda eta: GradientRule(eta); got {rule_at!r}."
        )
    low, high = arguments.number("low", low), arguments.number("high", high)
    if low == high:
        raise ValueError(f"low and high must differ, got {low:g} for both.")
    budget = Budget(_WORK_OF_A_SEARCH)
    with _answering("stability limit"):
        return Continuation(
            lambda x: _system(student, teacher, rule_at(x), 0.0, budget), low, high
        ).limit()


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

    def search(system: System, method: AveragingMethod) -> tuple[np.ndarray, float]:
        optimiser = schedule.Optimiser(system, method, t_max, most, bar)
        logs = np.full(knots, optimiser.best_constant())
        logs = optimiser.improved(logs) if knots > 1 else logs
        return logs, math.exp(optimiser.trial(logs)[0])

    with _answering("best schedule"), bar:
        system = _system(student, teacher, rule, t_max, Budget(_WORK_OF_A_SEARCH))
        method = system.averaging()
        logs, expected = method.run(partial(search, system, method))
        best = Scheduled(rule, Knots(t_max, tuple(np.fmin(np.exp(logs), most).tolist())))
        model, start = posed(Config(student, teacher, best))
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
