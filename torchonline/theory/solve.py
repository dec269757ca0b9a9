"""`solve`: from modules and a rule to a dataset."""

import warnings
from typing import Any

import numpy as np
import xarray as xr

from .._support import arguments
from .._support.messages import warn
from .._support.threads import plain_torch
from ..dynamics import checks
from ..dynamics.checks.advice import mismeasured_classifiers
from ..dynamics.observables import DivergenceWarning, order_parameters
from ..dynamics.problem import describe, starting_scalars, starting_weight
from ..models import EnsembleTeachers, Student, Teacher
from ..results.datasets import to_dataset
from ..rules import Rule
from .budget import NoTheory
from .methods import METHODS, integrate
from .trajectory import Snapshot


def solve(
    student: Student,
    teacher: Teacher | EnsembleTeachers,
    rule: Rule,
    times: Any,
    *,
    method: str = "auto",
) -> xr.Dataset:
    """The order parameters for N → ∞, starting from the modules' measured overlaps at t = 0.

        dR/dt = ⟨f yᵀ⟩ − λR      dQ/dt = ⟨f uᵀ + u fᵀ + f fᵀ⟩ − λQ − Qλ      dv/dt = ⟨g⟩

    Here u are the student's fields, y any teacher's, and v the student's readout.
    The modules are not changed.

    Args:
        times: increasing times, which need not start at 0.
        method: "analytic" takes closed-form averages, and "numeric" integrates the rule itself.
            "auto" is analytic wherever that is exact.

    Returns:
        The variables of `Result.theory`, over `t`. `attrs["method"]` is the method used, and
        `attrs["error_estimate"]` estimates the largest absolute error of `eps_g`. A curve that
        diverges is NaN from then on, with one `DivergenceWarning`.

    Raises:
        NoTheory: a `ValueError` with the reason, if there is no theory or it does not converge.
    """
    method, times = arguments.choice("method", method, METHODS), arguments.sample_times(times)
    from_zero = np.union1d([0.0], times)
    with plain_torch():
        problem, weight = describe(student, teacher), starting_weight(student)
        law = checks.check(problem, rule, weight)
        start = Snapshot.of(weight, starting_scalars(problem))
        try:
            trajectory = integrate(law, start, from_zero, method)
        except NoTheory as error:
            raise NoTheory(f"There is no theory with method={method!r}: {error}.") from None
        values = order_parameters(problem, trajectory.states[-len(times) :])
        for message in mismeasured_classifiers(problem):
            warn(message)
    if not law.moves_scalars:
        values.pop("readout", None)
    if trajectory.diverged_at is not None:
        warnings.warn(
            f"The theory diverges at t = {trajectory.diverged_at:.6g}, and is NaN from then on. "
            "A smaller learning rate may be stable.",
            DivergenceWarning,
            stacklevel=2,
        )
    return to_dataset(values, times).assign_attrs(
        method=trajectory.method, error_estimate=trajectory.error
    )
