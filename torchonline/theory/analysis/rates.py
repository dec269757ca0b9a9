"""`rates`: how fast each variable changes at the modules' overlaps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ..._support import arguments
from ...dynamics.config import Config, Students
from ...dynamics.description import Teachers
from ...dynamics.integrals.means import Sampling
from ...dynamics.mean_errors import integrates_eps_g, integrates_errors
from ...dynamics.observables import Observable
from ...dynamics.scoring import ErrorFunction
from ...dynamics.state import State
from ...dynamics.variables import ERROR_SUFFIX, Values, error_variables, is_numerical_error
from ...results.datasets import to_dataset
from ...rules import Rule
from ..averages.method import FIRST_POINTS
from ..budget import WORK, Budget, NoTheory
from ..equations import Equations
from ..fast_states import refuse_fast_states
from ..integration import METHODS
from ..posing import answering, equations_for

_POINTS, _LINES = 4 * FIRST_POINTS, 2**13
# The steps for differences, as shares of the state's size. A small error needs the short ones.
_SHRINK = 3.0
_STEPS = 0.03 / _SHRINK ** np.arange(36)
_STEPS_FOR_HEADS = 22  # shorter ones would be costly, and below the digits of their errors
_ORDER = 4  # of the extrapolation to a step of 0
_TOLERANCE, _NEGLIGIBLE, _ROUNDING = 1e-4, 1e-8, 1e-15


def rates(
    student: Students,
    teacher: Teachers,
    rule: Rule | Mapping[str, Rule],
    t: float = 0.0,
    *,
    method: str = "auto",
    inputs: Any = "gaussian",
    observe: Mapping[str, Observable] | None = None,
    errors: Mapping[str, ErrorFunction] | None = None,
    batch_size: int = 1,
    learns_from: Mapping[str, str | Sequence[str]] | None = None,
    vote: Sequence[str] | None = None,
) -> xr.Dataset:
    """The right-hand side of the ODE: d/dt of each variable at the modules' overlaps, for N → ∞.

    With batches it is the change that one batch makes, over that batch's time B/N. The modules are
    not changed.

    Args:
        t: the time that the rule reads.
        method, inputs, observe, errors, batch_size, learns_from, vote: as for `solve`.

    Returns:
        The variables of `solve`, without `t`. `attrs["method"]` is the method used, and
        `attrs["error_estimate"]` estimates the absolute error of the rate of `eps_g`. So do
        `eps_g_error` and its like, for each learner and each of the `errors`. A variable
        without a finite rate is NaN, as `l` is for a zero student, and `attrs["note"]` names it.

    Raises:
        NoTheory: a `ValueError` with the reason, if there is no theory.
    """
    t, method = arguments.number("t", t, 0), arguments.choice("method", method, METHODS)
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
    with answering("rates"):
        equations = equations_for(config, method, Budget(WORK), t, None, is_minimal=False)
        coordinates, averaging = equations.coordinates, equations.averaging(is_fine=True)
        refuse_fast_states(equations, t, coordinates.start, 1.0)

        def job() -> list[tuple[Values, Values]]:
            # One check with other sample points may agree by chance.
            is_sampled = averaging.sampled_widths or integrates_errors(equations.model)
            each = [averaging.build(_POINTS, n) for n in range(4 if is_sampled else 2)]
            each[0].refuse_unseen([(t, coordinates.seen(coordinates.start))], 1.0)
            return [
                _rates_of_variables(
                    equations.using(averages), t, Sampling(_LINES, n, 1e-11 * 10**n)
                )
                for n, averages in enumerate(each)
            ]

        (values, own), *checks = averaging.run(job)
        at_start = coordinates.measure(State.stack([coordinates.start]))
    rated = [name for name in values if not is_numerical_error(name, equations.model.errors)]
    for name in filter(values.__contains__, error_variables(equations.model.errors)):
        # Two estimates with errors of one size may well be closer to each other than to the truth.
        gaps = [abs(values[name] - x[name]) for x, _ in checks]
        values[name + ERROR_SUFFIX] = error = own[name] + 2 * np.max(gaps, 0)
        values[name] = np.where(np.isnan(error), np.nan, values[name])
    attributes: dict[str, Any] = {
        "method": "analytic" if averaging.is_analytic else "numeric",
        "error_estimate": float(np.fmax.reduce(values["eps_g" + ERROR_SUFFIX], None)),
    }
    if lost := [
        name for name in rated if (np.isnan(values[name]) & ~np.isnan(at_start[name])).any()
    ]:
        attributes["note"] = (
            f"These have no finite rate here, or too few digits to find it, and are NaN: "
            f"{', '.join(lost)}. That is so for the direction of a zero student, for example."
        )
    dataset = to_dataset(values, np.zeros(1), (), equations.model.names, equations.model.has_head)
    return dataset.isel(t=0, drop=True).assign_attrs(attributes)


def _rates_of_variables(
    equations: Equations, t: float, sampling: Sampling
) -> tuple[Values, Values]:
    """Each variable's rate `[1, ...]`, and the error that the differences add to it."""
    coordinates = equations.coordinates
    y = coordinates.pack(start := coordinates.start)
    if not np.isfinite(velocity := equations.rhs(t, y)).all():
        raise NoTheory("the rule's averages are singular or not finite at these overlaps")
    if period := equations.period:
        both = coordinates.measure(
            coordinates.unpack(np.stack([y, y + period * velocity])), sampling
        )
        changes = {name: np.diff(x, axis=0) / period for name, x in both.items()}
        return changes, {name: _ROUNDING * (1 + np.abs(x[:1])) / period for name, x in both.items()}
    # Only steps forward are sure to keep the scatter positive.
    steps = _STEPS[: _STEPS_FOR_HEADS if integrates_eps_g(equations.model) else None]
    steps = steps / (np.abs(velocity / coordinates.sizes(start)).max() or 1)
    along = coordinates.measure(
        coordinates.unpack(y + np.outer(np.r_[0, steps], velocity)), sampling
    )
    found = {name: _first_slope(values, steps) for name, values in along.items()}
    return {k: x[0] for k, x in found.items()}, {k: x[1] for k, x in found.items()}


def _first_slope(values: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slope at 0 and its error, from the values at 0 and at the falling `steps`.

    It is NaN where Richardson's extrapolation settles for no length of step.
    """
    steps = steps.reshape(-1, *[1] * (values.ndim - 1))
    slopes, size = (values[1:] - values[0]) / steps, np.fmax.reduce(np.abs(values))
    for order in range(1, _ORDER):
        slopes = slopes[1:] + np.diff(slopes, axis=0) / (_SHRINK**order - 1)
    jumps, slopes = np.abs(np.diff(slopes, axis=0)), slopes[1:-1]
    errors = np.maximum(jumps[1:], jumps[:-1]) + _ROUNDING * size / steps[_ORDER:-1]
    is_settled = errors <= _TOLERANCE * np.abs(slopes) + _NEGLIGIBLE * size / steps[0]
    # Long steps may have passed a kink, so they must agree with the shortest that has settled.
    last = len(slopes) - 1 - is_settled[::-1].argmax(0, keepdims=True)
    shortest, its_error = (np.take_along_axis(x, last, 0) for x in (slopes, errors))
    is_settled &= np.abs(slopes - shortest) <= 10 * (errors + its_error)
    best = np.where(is_settled, errors, np.inf).argmin(0, keepdims=True)
    slope, error = (np.take_along_axis(x, best, 0) for x in (slopes, errors))
    return np.where(is_settled.any(0), slope, np.nan), error
