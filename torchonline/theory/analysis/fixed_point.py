"""`fixed_point`: from modules and a rule to their steady state and its eigenvalues."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ..._support import arguments
from ..._support.messages import warn
from ...dynamics.config import Config, Students
from ...dynamics.description import Teachers
from ...dynamics.observables import Observable
from ...dynamics.scoring import ErrorFunction
from ...dynamics.variables import ERROR_SUFFIX, Values, error_variables
from ...results.datasets import to_dataset
from ...rules import Rule
from ..averages.unseen import LEAST_POINTS
from ..budget import WORK, Budget, NoTheory
from ..caveats import uneven_inputs
from ..integration import METHODS
from ..posing import answering, equations_for
from .newton import FixedPoint, mismatch
from .steady import POINTS, FinalState, SteadySearch

_MOST_UNSURE = 0.05  # a share of eps_g
_ROUNDING = 1e-11  # of a Jacobian from differences, relative to its largest eigenvalue
_SINGULAR = 100  # times the rule's own rate
_FEWEST_JACOBIANS = 6


class _Flag(int):
    """True or False as an attribute that netCDF can store. It has no booleans."""

    def __repr__(self) -> str:
        return repr(bool(self))


def fixed_point(
    student: Students,
    teacher: Teachers,
    rule: Rule | Mapping[str, Rule],
    *,
    after: float = math.inf,
    method: str = "auto",
    inputs: Any = "gaussian",
    observe: Mapping[str, Observable] | None = None,
    errors: Mapping[str, ErrorFunction] | None = None,
    batch_size: int = 1,
    learns_from: Mapping[str, str | Sequence[str]] | None = None,
    vote: Sequence[str] | None = None,
) -> xr.Dataset:
    """The state at which the ODE rests, for N → ∞. The modules are not changed.

    Args:
        after: the ODE is followed from the modules until this time, and the nearest state at rest
            is then solved for. A time on a plateau gives that plateau.
        method, inputs, observe, errors, batch_size, learns_from, vote: as for `solve`.

    Returns:
        The variables of `solve`, without `t`; Q is inf or 0 where a sign student's length grows or
        decays for ever. `eigenvalues` are the Jacobian's, the largest real part first, per unit of
        `attrs["time"]`. With batches they are ln μ per unit of time, where one batch multiplies a
        mode by μ. There are also `attrs["stable"]`, `attrs["error_estimate"]` for `eps_g`,
        and `attrs["eigenvalue_error_estimate"]`. `stable` is left out where the eigenvalues' errors
        do not decide it, and overlaps that never settle are NaN; `attrs["note"]` then says so.

    Raises:
        NoTheory: a `ValueError` with the reason, if there is no such state or it is not found. The
            reason says so where the state oscillates or grows for ever.
    """
    after = math.inf if after == math.inf else arguments.number("after", after, 0)
    method = arguments.choice("method", method, METHODS)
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
    with answering("fixed point"):
        equations = equations_for(config, method, Budget(WORK))
        search = SteadySearch(equations)
        search.refuse_if_costly(_FEWEST_JACOBIANS)
        found = search.in_the_end() if after == math.inf else search.near(after)
        checks, values = search.checks_of(found), found.values()
        values |= _numerical_errors(found, values, [x.values() for x in checks])
        eigenvalues, eigenvalue_error, is_stable = _eigenvalues(found.point, checks[0].point)

    notes = []
    if is_stable is None:
        notes.append(
            "There is no attrs['stable'], because an eigenvalue is too near 0 to tell its sign."
        )
    elif after == math.inf and not is_stable:
        notes.append(
            "The ODE stays at an unstable state, because it starts exactly on it or exactly "
            "symmetric. A run leaves it unless it keeps that symmetry; for the steady state, start "
            "from other weights."
        )
    if found.creeping is not None and any(np.isnan(x).any() for x in values.values()):
        notes.append(
            "The student makes no error in the end, but many states do that, and spare units "
            "still move among them. The overlaps that have not settled are NaN."
        )
    for note in notes:
        warn(note)
    if cause := uneven_inputs(equations.model):
        notes.append(f"Runs need not stay near this state, because {cause}.")
    optional = {
        "stable": None if is_stable is None else _Flag(is_stable),
        "note": " ".join(notes) or None,
    }
    power = found.limit.power if found.limit else 0
    return (
        to_dataset(
            {k: v[None] for k, v in values.items()},
            np.zeros(1),
            (),
            equations.model.names,
            equations.model.has_head,
        )
        .isel(t=0, drop=True)
        .assign(eigenvalues=("mode", eigenvalues))
        .assign_coords(mode=np.arange(len(eigenvalues)))
        .assign_attrs(
            {name: value for name, value in optional.items() if value is not None},
            time={0.0: "t", 1.0: "t/l"}.get(power, f"t/l^{power:g}"),
            error_estimate=float(np.max(values["eps_g" + ERROR_SUFFIX])),
            eigenvalue_error_estimate=eigenvalue_error,
        )
    )


def _numerical_errors(found: FinalState, values: Values, checks: list[Values]) -> Values:
    """`eps_g_error` and its like: each mean's own error, and that of the state."""
    equations, errors = found.point.equations, {}
    has_mistakes = any(x.lesson.task.is_classified_by(x.student) for x in equations.model.learners)
    least = max(found.unsettled, 2 * found.unsolved)
    for name in filter(values.__contains__, error_variables(equations.model.errors)):
        sizes, gaps = np.abs(values[name]), np.max([abs(values[name] - x[name]) for x in checks], 0)
        if name == "eps_g" and (gaps > _MOST_UNSURE * sizes + 1e-6).any():
            raise NoTheory(f"the numeric averages leave its eps_g uncertain by {gaps.max():.2g}")
        error = np.maximum(gaps, np.maximum(least, 1e-12 * np.maximum(sizes, 1)))
        if equations.accuracy.is_rough and has_mistakes:
            # Points that hold hardly a mistake cannot tell such an error from 0.
            error = np.maximum(error, sizes * (sizes < LEAST_POINTS / POINTS))
        errors[name + ERROR_SUFFIX] = error + values.get(name + ERROR_SUFFIX, 0.0)
    return errors


def _eigenvalues(point: FixedPoint, check: FixedPoint) -> tuple[np.ndarray, float, bool | None]:
    """The eigenvalues to report, their error, and whether the state is stable."""
    eigenvalues, exponents, period = point.eigenvalues, point.exponents, point.period
    floor = _ROUNDING * np.abs(eigenvalues).max()
    # Two estimates with errors of one size may well be closer to each other than to the truth.
    errors = 2 * np.fmax(mismatch(eigenvalues, check.eigenvalues), point.errors) + floor
    deciding, is_kept = errors.max(), np.ones(len(errors), bool)
    if not point.equations.coordinates.is_exact:
        # Inside a band of eigenvalues, those of a binned spectrum depend on the bins.
        deciding = 2 * max(abs(point.growth[0] - check.growth[0]), point.errors.max()) + floor
        is_kept[1:] = errors[1:] <= 10 * deciding
    # Equal sign units part faster than any exponential, which shorter differences keep showing.
    is_infinite = (point.growth > _SINGULAR * point.rate) & (errors > 0.3 * point.growth)
    error = errors[is_kept & ~is_infinite].max(initial=floor)
    # ln μ is the less certain, the smaller μ is. For an ODE this is 1.
    least_mu = np.abs(1 + period * eigenvalues) - period * error
    is_zero = least_mu <= period * error
    exponents = np.select([is_infinite, is_zero], [np.inf, -np.inf], exponents)
    error /= least_mu[is_kept & ~is_zero].min(initial=1)
    return exponents[is_kept], float(error), point.verdict(deciding)
