"""The theory of a checked rule from a given state: what the trainer and `solve` both call."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..dynamics.law import Law
from ..dynamics.state import State
from . import analytic, numeric
from .course import Course, Trajectory, deviation
from .equations import Accuracy
from .flow import Flow, NoTheory, Position

__all__ = ["METHODS", "Curve", "NoTheory", "TheoryState", "integrate", "unsupported"]

METHODS = ("auto", "analytic", "numeric")


@dataclass(frozen=True)
class TheoryState:
    """The student is `mean`, plus a part that is orthogonal to every fixed vector.

    That is all that a later teacher can see of it, so the theory runs on across a switch.
    """

    mean: Tensor  # float64 [units, N]
    scatter: np.ndarray  # [units, units]: the Gram matrix of the other part
    scalars: np.ndarray  # θ


@dataclass(frozen=True)
class Curve:
    overlaps: State  # [t, ...] in the problem's span; NaN once diverged
    method: str  # "analytic" or "numeric"
    error: float  # an estimate of the largest absolute error of eps_g
    diverged_at: float | None
    end: TheoryState


def unsupported(rule: Law, method: str) -> str | None:
    """Why `method` gives no theory for this rule and problem, or None if it does."""
    if reason := rule.why_no_theory:
        return reason
    if method == "analytic" and analytic.find_entry(rule) is None:
        return f"{analytic.why_no_entry(rule)}; 'auto' or 'numeric' integrates the rule itself"
    return None


def integrate(rule: Law, start: TheoryState, times: np.ndarray, method: str) -> Curve:
    """The curve at `times`, of which the first is that of `start`. Call it under `plain_torch`.

    Raises:
        NoTheory: if it is unsupported, or does not converge within a cap on work.
    """
    if reason := unsupported(rule, method):
        raise NoTheory(reason)
    entry = None if method == "numeric" else analytic.find_entry(rule)
    used, times = "numeric" if entry is None else "analytic", np.asarray(times, dtype=np.float64)
    if not (start.mean.isfinite().all() and np.isfinite(start.scatter).all()):
        return _already_diverged(rule, start, times, used)
    course = Course(rule, start.mean, start.scatter, times)
    found, error = numeric.converge(course) if entry is None else _analytic(course, entry)
    end = TheoryState(course.weight(found.end.coordinates), found.end.scatter.copy(), start.scalars)
    return Curve(found.overlaps, used, error, found.diverged_at, end)


def _analytic(course: Course, entry: analytic.Entry) -> tuple[Trajectory, float]:
    exact, work = entry.build(course.setting.rule.rule, course.setting), entry.work(course.problem)

    def averages(t: float, position: Position) -> Flow:
        course.budget.spend(work)
        return exact(t, position)

    fine, coarse = (
        course.run(averages, Accuracy(tolerance, noise_rounding=entry.noise_rounding))
        for tolerance in (1e-10, 1e-8)
    )
    return fine, float(deviation(fine, coarse).max())


def _already_diverged(rule: Law, start: TheoryState, times: np.ndarray, used: str) -> Curve:
    units = len(start.scatter)
    inside = np.full((len(times), units, rule.problem.span.size), np.nan)
    outside = np.full((len(times), units, units), np.nan)
    end = TheoryState(torch.full_like(start.mean, torch.nan), outside[0].copy(), start.scalars)
    return Curve(
        State(inside, outside, np.full((len(times), rule.scalars), np.nan)),
        used,
        0.0,
        float(times[0]),
        end,
    )
