"""Chooses between analytic and numeric averages. The trainer and `solve` both start here."""

from dataclasses import replace

import numpy as np
import torch

from .._support.messages import warn
from ..dynamics.law import Law
from ..dynamics.state import State
from .averages import analytic, numeric
from .averages.sampler import RANDOM
from .budget import Budget, NoTheory
from .trajectory import ODE, Snapshot, Trajectory
from .velocity import Accuracy

METHODS = ("auto", "analytic", "numeric")
_WORK = 3e9
_MANY_ROWS, _SHARE_FOR_MANY_ROWS = 32, 0.05
_FEWEST_AVERAGES = 24  # one step of each of the two solutions


def unsupported(law: Law, method: str) -> str | None:
    """Why `method` gives no theory for this law, or None if it does."""
    if reason := law.why_no_theory:
        return reason
    if method == "analytic" and analytic.find_entry(law) is None:
        return f"{analytic.why_no_entry(law)}; 'auto' or 'numeric' integrates the rule itself"
    return None


def integrate(
    law: Law, start: Snapshot, times: np.ndarray, method: str, is_optional: bool = False
) -> Trajectory:
    """The states at `times`, of which the first is that of `start`. Call it under `plain_torch`.

    An optional theory of a wide student gets less work, so that it does not hold up a simulation.

    Raises:
        NoTheory: if it is unsupported, or does not converge within a cap on work.
    """
    if reason := unsupported(law, method):
        raise NoTheory(reason)
    entry = None if method == "numeric" else analytic.find_entry(law)
    used, times = "numeric" if entry is None else "analytic", np.asarray(times, dtype=np.float64)
    parts = start.scatter, start.scalars
    if not (start.mean.isfinite().all() and all(np.isfinite(part).all() for part in parts)):
        return replace(_already_diverged(law, start, times), method=used)
    ode = ODE(law, start, times, _budget(law, used, is_optional))
    found = numeric.converge(ode) if entry is None else _analytic(ode, entry)
    varying = (*(RANDOM if entry is None else ()), *ode.sampler.changing)
    if (entry is None or "t" in varying) and (reason := ode.sampler.why_jumps_hide(varying)):
        warn(
            f"The theory cannot locate the jumps of {law.name}: {reason}. If the rule has a narrow "
            "window, the curve and its error_estimate may miss it; compare with the simulation."
        )
    return replace(found, method=used)


def _budget(law: Law, method: str, is_optional: bool) -> Budget:
    if not is_optional or law.rows <= _MANY_ROWS:
        return Budget(_WORK)
    advice = (
        f". For more than {_MANY_ROWS} units theory='auto' has {_SHARE_FOR_MANY_ROWS:.0%} of the "
        f"usual cap, and theory={method!r} has all of it"
    )
    return Budget(_SHARE_FOR_MANY_ROWS * _WORK, advice)


def _analytic(ode: ODE, entry: analytic.Entry) -> Trajectory:
    if len(ode.times) > 1:
        ode.setting.budget.require(_FEWEST_AVERAGES * entry.work(ode.law.problem))
    averages = analytic.averages(entry, ode.setting, ode.start.scalars)
    fine, coarse = (
        ode.solve(averages, Accuracy(tolerance, noise_rounding=entry.noise_rounding))
        for tolerance in (1e-10, 1e-8)
    )
    return replace(fine, error=float(fine.deviation(coarse).max()))


def _already_diverged(law: Law, start: Snapshot, times: np.ndarray) -> Trajectory:
    shapes = (law.rows, law.span.size), (law.rows, law.rows), (law.scalars,), ()
    coordinates, scatter, scalars, eps_g = (np.full((len(times), *s), np.nan) for s in shapes)
    end = Snapshot(torch.full_like(start.mean, torch.nan), scatter[0].copy(), scalars[0].copy())
    return Trajectory(State(coordinates, scatter, scalars), eps_g, float(times[0]), end)
