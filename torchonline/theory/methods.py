"""Chooses between analytic and numeric averages. The trainer and `solve` both start here."""

from dataclasses import replace

import numpy as np
import torch

from ..dynamics.law import Law
from ..dynamics.state import State
from .averages import analytic, numeric
from .budget import Budget, NoTheory
from .schedule import find_breaks
from .trajectory import ODE, Snapshot, Trajectory
from .velocity import Accuracy

METHODS = ("auto", "analytic", "numeric")
_WORK = 3e9


def unsupported(law: Law, method: str) -> str | None:
    """Why `method` gives no theory for this law, or None if it does."""
    if reason := law.why_no_theory:
        return reason
    if method == "analytic" and analytic.find_entry(law) is None:
        return f"{analytic.why_no_entry(law)}; 'auto' or 'numeric' integrates the rule itself"
    return None


def integrate(law: Law, start: Snapshot, times: np.ndarray, method: str) -> Trajectory:
    """The states at `times`, of which the first is that of `start`. Call it under `plain_torch`.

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
    ode = ODE(law, start, times, Budget(_WORK))
    breaks = find_breaks(ode.setting, ode.start, times[0], times[-1])
    if entry is None:
        return replace(numeric.converge(ode, breaks), method=used)
    averages = analytic.averages(entry, ode.setting, start.scalars)
    fine, coarse = (
        ode.solve(averages, Accuracy(tolerance, noise_rounding=entry.noise_rounding), breaks)
        for tolerance in (1e-10, 1e-8)
    )
    return replace(fine, method=used, error=float(fine.deviation(coarse).max()))


def _already_diverged(law: Law, start: Snapshot, times: np.ndarray) -> Trajectory:
    shapes = (law.rows, law.span.size), (law.rows, law.rows), (law.scalars,), ()
    coordinates, scatter, scalars, eps_g = (np.full((len(times), *s), np.nan) for s in shapes)
    end = Snapshot(torch.full_like(start.mean, torch.nan), scatter[0].copy(), scalars[0].copy())
    return Trajectory(State(coordinates, scatter, scalars), eps_g, float(times[0]), end)
