"""Which curves TensorBoard shows, and under which tags."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..dynamics.observables import Values

MAIN_VARIABLES = ("eps_g", "R_J", "Q", "R")
GAP = "gap_in_standard_errors"
_MOST_UNITS = 10  # the matrices of that many already make 155 charts
_ROUNDING = 1e-6  # replicas that differ by less, relative to their mean, have no scatter

Curves = dict[str, np.ndarray]  # by tag, each over t; masked where it has no point


def theory_curves(values: Values, settings: Mapping[str, Any]) -> Curves:
    """`values` are `[t, ...]`, and `settings` are those of the fit."""
    curves = {name: v for name, v in values.items() if v.ndim == 1}
    if "eps_watch" in values:
        for i, name in enumerate(settings["watch"]):
            curves[f"eps_watch/{name}"] = values["eps_watch"][:, i]
    if settings.get("student.readout") or settings.get("teacher.readout"):  # a committee
        for name in ("R_matrix", "Q_matrix", "readout"):
            shape = values[name].shape[1:] if name in values else (0,)
            for index in np.ndindex(*(min(size, _MOST_UNITS) for size in shape)):
                if name != "Q_matrix" or index[-2] <= index[-1]:  # Q is symmetric
                    curves[f"{name}/{','.join(map(str, index))}"] = values[name][:, *index]
    return curves


def simulation_curves(values: Values, theory: Values, settings: Mapping[str, Any]) -> Curves:
    """The means over replicas, and their gaps to `theory`. `values` are `[t, replica, ...]`.

    A mean is NaN once any replica has diverged, since one over the survivors would mislead.
    """
    curves = theory_curves({name: v.mean(1) for name, v in values.items()}, settings)
    for name in MAIN_VARIABLES:
        if name in curves and name in theory and values[name].shape[1] > 1:
            curves[f"{GAP}/{name}"] = _gap(values[name], theory[name])
    return curves


def _gap(replicas: np.ndarray, theory: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        mean, scatter = replicas.mean(1), replicas.std(1, ddof=1)
        gap = (mean - theory) / scatter * replicas.shape[1] ** 0.5
    return np.ma.masked_where(~np.isfinite(gap) | (scatter <= _ROUNDING * abs(mean)), gap)
