"""Says whether there is a theory, and computes it. The trainer and `solve` both start here."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ..dynamics.model import Model
from ..dynamics.state import State
from .averages import analytic
from .budget import WORK, Budget, EndsEarly, NoTheory
from .convergence import converge
from .coordinates import Coordinates
from .equations import Equations
from .subgroup import Subgroup, diverged_at_start, spliced
from .trajectory import TheoryState, Trajectory

METHODS = ("auto", "analytic", "numeric")
_MANY_ROWS, _SHARE_FOR_MANY_ROWS = 32, 0.05
_MANY_PARAMETERS = 200  # of a head
_FEWEST_AVERAGES = 24  # one step of each of the two solutions


def unsupported(model: Model, method: str) -> str | None:
    """Why `method` gives no theory for this model, or None if it does."""
    if reason := model.why_no_theory:
        return reason
    for lesson in model.lessons if method == "analytic" else ():
        if analytic.find_entry(lesson) is None:
            return (
                f"{analytic.why_no_entry(lesson)}; 'auto' or 'numeric' integrates the rule itself"
            )
    return None


def integrate(model: Model, start: TheoryState, times: np.ndarray, method: str) -> Trajectory:
    """The states at `times`, of which the first is that of `start`. Call it under `plain_torch`.

    Raises:
        NoTheory: if it is unsupported, or does not converge within a cap on work.
    """
    found = _integrate(model, start, times, method, False, 1.0)
    if found.note is not None:
        raise NoTheory(found.note)
    return found


def integrate_early_part(
    model: Model,
    start: TheoryState,
    times: np.ndarray,
    method: str,
    share: float = 1.0,
    kind: type[Coordinates] | None = None,
) -> Trajectory:
    """The states at as many of the first `times` as can be had. The note says why it ends.

    The solution may take the `share` of the cap on work, in another `kind` of coordinates if one is
    given. With "auto" a wide student gets less work, so that it does not hold up a simulation.
    """
    solve = partial(
        _integrate, model, start, method=method, is_optional=method == "auto", kind=kind
    )
    first: NoTheory | None = None
    for part in (1.0, 0.25, 0.1):
        try:
            found = solve(times, share=share * part)
        except EndsEarly as error:
            first, times = first or error, times[times - times[0] <= (error.t - times[0]) / 2]
            if len(times) < 2:
                break
            continue
        if found.note is not None and len(found.states.Q) < 2:
            raise first or NoTheory(found.note)
        return found if first is None else replace(found, note=str(first))
    raise NoTheory(str(first))


def _integrate(
    model: Model,
    start: TheoryState,
    times: np.ndarray,
    method: str,
    is_optional: bool,
    share: float,
    kind: type[Coordinates] | None = None,
) -> Trajectory:
    if reason := unsupported(model, method):
        raise NoTheory(reason)
    entries = {lesson: analytic.entry_for(lesson, method) for lesson in model.lessons}
    used, times = "analytic" if all(entries.values()) else "numeric", np.asarray(times, np.float64)

    def of_survivors(are_gone: np.ndarray) -> Trajectory:
        survivors = Subgroup(model, ~are_gone)
        own = survivors.part_of(start)
        found = _integrate(survivors.model, own, times, method, is_optional, share, kind)
        return survivors.among_all(found)

    if (are_gone := diverged_at_start(model, start)).all():
        return _already_diverged(model, start, times, used)
    if are_gone.any():
        return of_survivors(are_gone)
    budget = _budget(model, used, is_optional, share)
    equations = Equations(model, start, (times[0], times[-1]), budget, method, kind)
    work = sum(entry.work(lesson) for lesson, entry in entries.items() if entry)
    budget.require(_FEWEST_AVERAGES * work * (len(times) > 1))
    found = converge(equations, start, times)
    if found.diverged_at is None or found.are_gone is None or found.are_gone.all():
        return found
    count = int(np.isfinite(found.states.Q).all(1).sum())
    return spliced(found, of_survivors(found.are_gone), count)


def _budget(model: Model, method: str, is_optional: bool, share: float) -> Budget:
    is_wide = any(
        x.rows > _MANY_ROWS or x.trains_readout * x.student.readout_size > _MANY_PARAMETERS
        for x in model.lessons
    )
    if not (is_optional and is_wide):
        return Budget(share * WORK)
    advice = (
        f". For more than {_MANY_ROWS} units or {_MANY_PARAMETERS} trained parameters "
        f"theory='auto' has {_SHARE_FOR_MANY_ROWS:.0%} of the usual cap, and theory={method!r} "
        "has all of it"
    )
    return Budget(_SHARE_FOR_MANY_ROWS * share * WORK, advice)


def _already_diverged(
    model: Model, start: TheoryState, times: np.ndarray, method: str
) -> Trajectory:
    shapes = (model.rows, model.span.size), (model.rows, model.rows), (model.scalars,)
    coordinates, scatter, scalars = (np.full((len(times), *s), np.nan) for s in shapes)
    end = TheoryState(torch.full_like(start.mean, torch.nan), scatter[0].copy(), scalars[0].copy())
    return Trajectory(State(coordinates, scatter, scalars), float(times[0]), end, method=method)
