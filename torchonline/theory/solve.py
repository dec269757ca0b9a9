"""`solve`: from modules and a rule to a dataset."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import xarray as xr

from .._support import arguments
from .._support.messages import warn
from .._support.reproducibility import plain_torch
from ..dynamics.config import Config, Students
from ..dynamics.description import Teachers
from ..dynamics.divergence import DivergenceWarning, largest_squares
from ..dynamics.observables import Observable
from ..dynamics.scoring import ErrorFunction
from ..results.datasets import to_dataset
from ..rules import Rule
from .analysis.fluctuations import fluctuations_around, refuse_fluctuations
from .binary import why_no_binary_theory
from .budget import NoTheory
from .caveats import caveat
from .integration import METHODS, integrate
from .posing import pose


def solve(
    student: Students,
    teacher: Teachers,
    rule: Rule | Mapping[str, Rule],
    times: Any,
    *,
    method: str = "auto",
    inputs: Any = "gaussian",
    observe: Mapping[str, Observable] | None = None,
    errors: Mapping[str, ErrorFunction] | None = None,
    batch_size: int = 1,
    learns_from: Mapping[str, str | Sequence[str]] | None = None,
    vote: Sequence[str] | None = None,
    fluctuations: bool = False,
) -> xr.Dataset:
    """The order parameters for N → ∞, starting from the modules' measured overlaps at t = 0.

        dR/dt = ⟨f yᵀ⟩ − λR      dQ/dt = ⟨f uᵀ + u fᵀ + f fᵀ⟩ − λQ − Qλ      dv/dt = ⟨g⟩

    Here u are the student's fields, y any teacher's, and v the student's readout.
    The modules are not changed.

    Args:
        times: increasing times, which need not start at 0.
        method: "analytic" takes closed-form averages, and "numeric" integrates the rule itself.
            "auto" is analytic wherever that is exact.
        inputs, observe, errors, batch_size, learns_from, vote: as for `Trainer`.
        fluctuations: adds `eps_g_std`, `R_std` and so on: one run's standard deviation at the
            modules' N. Where that approximation ends they are NaN, with a warning.

    Returns:
        The variables of `Result.theory`, over `t`. `eps_g_error` estimates the absolute error of
        `eps_g` at each point, and likewise for other errors. `attrs["method"]` is the method used.
        `attrs["error_estimate"]` estimates the largest absolute error of `eps_g`, of the other
        errors and of `cosine_between`. A learner that diverges is NaN from then on, with one
        `DivergenceWarning`. `attrs["note"]` is there where runs need not follow the curve.

    Raises:
        NoTheory: a `ValueError` with the reason, if there is no theory or it does not converge.
    """
    method, times = arguments.choice("method", method, METHODS), arguments.sample_times(times)
    fluctuations = arguments.flag("fluctuations", fluctuations)
    from_zero = np.union1d([0.0], times)
    with plain_torch():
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
        model, start = pose(config)
        try:
            if reason := why_no_binary_theory(model, start.mean[None], fluctuations):
                raise NoTheory(reason)
            if fluctuations:
                refuse_fluctuations(model, start)
            trajectory = integrate(model, start, from_zero, method)
            values = trajectory.values(model)
            values = {name: x[-len(times) :] for name, x in values.items()}
            error_estimate = trajectory.largest_error(values)
            attributes = {"method": trajectory.method, "error_estimate": error_estimate}
            if note := caveat(model, from_zero, trajectory):
                attributes["note"] = note
            if fluctuations:
                spread = fluctuations_around(model, start, from_zero, trajectory, method)
                values |= {name: x[-len(times) :] for name, x in spread.values.items()}
                attributes["std_error_estimate"] = spread.error
                if spread.note is not None:
                    attributes["note"] = spread.note
                    warn(spread.note)
        except NoTheory as error:
            raise NoTheory(f"There is no theory with method={method!r}: {error}.") from None
    if not model.trains_readout:
        values.pop("readout", None)
    if trajectory.diverged_at is not None:
        are_gone = ~np.isfinite(largest_squares(model, trajectory.states[-1]))
        gone = " and ".join(x.title for x in compress(model.learners, are_gone))
        warn(
            f"The theory{f' of {gone}' if model.names else ''} diverges at "
            f"t = {trajectory.diverged_at:.6g}, and is NaN from then on. "
            "A smaller learning rate may be stable.",
            DivergenceWarning,
        )
    return to_dataset(values, times, (), model.names, model.has_head).assign_attrs(attributes)
