"""`solve`: from modules and a rule to a dataset."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from .._support import arguments
from .._support.messages import warn
from .._support.threads import plain_torch
from ..dynamics.arrangement import Arrangement, Students, check
from ..dynamics.checks.advice import mismeasured_classifiers
from ..dynamics.measures import measure
from ..dynamics.observables import DivergenceWarning
from ..dynamics.observe import Observable
from ..dynamics.starting import hand_over, starting_readouts, starting_teacher
from ..models import EnsembleTeachers, Teacher
from ..results.datasets import to_dataset
from ..rules import Rule
from .budget import NoTheory
from .methods import METHODS, integrate
from .snapshot import Snapshot


def solve(
    student: Students,
    teacher: Teacher | EnsembleTeachers,
    rule: Rule | Mapping[str, Rule],
    times: Any,
    *,
    method: str = "auto",
    observe: Mapping[str, Observable] | None = None,
    batch_size: int = 1,
    learns_from: Mapping[str, str | Sequence[str]] | None = None,
    vote: Sequence[str] | None = None,
) -> xr.Dataset:
    """The order parameters for N → ∞, starting from the modules' measured overlaps at t = 0.

        dR/dt = ⟨f yᵀ⟩ − λR      dQ/dt = ⟨f uᵀ + u fᵀ + f fᵀ⟩ − λQ − Qλ      dv/dt = ⟨g⟩

    Here u are the student's fields, y any teacher's, and v the student's readout.
    The modules are not changed.

    Args:
        times: increasing times, which need not start at 0.
        method: "analytic" takes closed-form averages, and "numeric" integrates the rule itself.
            "auto" is analytic wherever that is exact.
        observe, batch_size, learns_from, vote: as for `Trainer`.

    Returns:
        The variables of `Result.theory`, over `t`. `attrs["method"]` is the method used, and
        `attrs["error_estimate"]` estimates the largest absolute error of `eps_g`, of the other
        errors and of `cosine_between`. A curve that diverges is NaN from then on, with one
        `DivergenceWarning`.

    Raises:
        NoTheory: a `ValueError` with the reason, if there is no theory or it does not converge.
    """
    method, times = arguments.choice("method", method, METHODS), arguments.sample_times(times)
    from_zero = np.union1d([0.0], times)
    with plain_torch():
        given = Arrangement(
            student, teacher, rule, "gaussian", None, batch_size, learns_from, vote, observe
        )
        process = check(given)
        handover = hand_over(process, None, starting_teacher(process), starting_readouts(process))
        start = Snapshot.of(given.starting_weight()[None]).handed_over(handover)
        try:
            trajectory = integrate(process, start, from_zero, method)
        except NoTheory as error:
            raise NoTheory(f"There is no theory with method={method!r}: {error}.") from None
        values = measure(process, trajectory.states[-len(times) :])
        slips = (
            x for learner in process.learners for x in mismeasured_classifiers(learner.problem)
        )
        for message in dict.fromkeys(slips):
            warn(message)
    if not process.trains_readout:
        values.pop("readout", None)
    if trajectory.diverged_at is not None:
        warnings.warn(
            f"The theory diverges at t = {trajectory.diverged_at:.6g}, and is NaN from then on. "
            "A smaller learning rate may be stable.",
            DivergenceWarning,
            stacklevel=2,
        )
    return to_dataset(values, times, learners=process.names).assign_attrs(
        method=trajectory.method, error_estimate=trajectory.error
    )
