"""What a trainer's runs will do from one start: their mean where it can be computed, or no curve.

Where a few directions of the inputs matter, the ODE is solved again with an estimate of the
finite-size terms that it leaves out. The curve ends where the two solutions differ. For linear
descent the estimate is exact, so it is the curve.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...dynamics.mean_errors import integrates_eps_g
from ...dynamics.measures import for_comparing, measure, teacher_coordinates
from ...dynamics.model import Model
from ...dynamics.state import State
from ...dynamics.variables import Values, is_built_in
from ..budget import NoTheory
from ..caveats import caveat, fluctuates, length_fluctuates, unaligned_spikes, uneven_inputs
from ..distance import distances_of, row_gaps
from ..integration import integrate_early_part, unsupported
from ..trajectory import TheoryState, Trajectory
from .cluster_scatter import NoisierCoordinates, errors_with_scatter
from .clusters import KnownScatter, exact_moments, has_exact_moments
from .large_steps import large_steps
from .linear import is_descent_on, is_linear_descent, not_quadratic
from .modes import AcrossModes, FiniteModes, exact_mean, shares_in_teacher

_MOST_GAP = 0.05  # the relative difference in eps_g or Q at which a curve ends
# The scatter along a few axes, as a share of the squared error or length. These were set by finding
# where the mean of runs is about 5% off, for rules, rates, power laws and spikes.
_MOST_SCATTER_IN_ERROR, _MOST_SCATTER_IN_ROOTS = 0.3, 0.05
_RARE = 1e-4  # below this rate of wrong labels, only an absolute difference counts
_STRONG_AXIS, _STRONG_MEAN = 0.005, 0.01  # shares of the inputs' variance that need a check
_EXTRA_TIMES = 24  # at which the scatter along clusters' means is updated
_EXACT = (
    "The theory is the mean of runs at this N, and not the ODE's solution, because a few "
    "directions of the inputs matter. Where runs scatter widely, variables that are not quadratic "
    "in the weights are NaN."
)


class NoConcentration(NoTheory):
    """The order parameters do not concentrate."""


class FiniteSizeState(NamedTuple):
    """Where the solutions with finite-size terms have ended, for the next fit to go on from."""

    ends: tuple[TheoryState, ...]
    means: Tensor | None = None  # the clusters' means
    along_means: np.ndarray | None = None  # the rows' scatter along them


# What the next fit needs besides a `TheoryState`.
ForecastState = FiniteSizeState | KnownScatter | None


@dataclass(frozen=True)
class Forecast:
    """The predicted mean of the runs from one start."""

    trajectory: Trajectory  # with a `note` if it has the first times only
    values: Values
    remark: str | None = None  # a note on a curve that has all the times
    finite_size: ForecastState = None  # what the next fit's forecast goes on from
    is_scattered: bool = False  # whether it ends because the runs do not concentrate

    def until(self, count: int, cause: str, instead: str = "the ODE's solution") -> "Forecast":
        """The forecast for the first `count` times, after which the runs do not concentrate."""
        found = self.trajectory
        note = f"{cause}; theory={found.method!r} gives {instead} all the same"
        if count < 2:
            raise NoConcentration(note)
        found = replace(found, states=found.states[:count], diverged_at=None, note=note)
        return Forecast(found, {k: v[:count] for k, v in self.values.items()}, is_scattered=True)


def forecast(
    model: Model,
    start: TheoryState,
    finite_size: ForecastState,
    times: np.ndarray,
    method: str,
    share: float,
) -> Forecast:
    """The mean of the runs, for as many of the first times as it can be computed.

    Unless `method` is "auto", it is just the ODE's solution. `share` is its part of the cap on
    work.
    """
    if reason := unsupported(model, method):
        raise NoTheory(reason)
    is_alive = bool(start.mean.isfinite().any())
    is_uneven = method == "auto" and is_alive and _has_strong_directions(model)
    if is_uneven and any(lesson.is_sequential for lesson in model.lessons):
        raise NoTheory(
            "a few directions of the inputs are strong, and what they add at this N is not known "
            "for a rule with a memory or with episodes; theory='numeric' gives the ODE's solution"
        )
    with np.errstate(all="ignore"):
        if is_uneven and model.inputs.spectrum is not None and is_linear_descent(model):
            start = finite_size.ends[0] if isinstance(finite_size, FiniteSizeState) else start
            exact = exact_mean(model, start, times, share)
            return _exact(model, exact, measure(model, exact.states))
        known = finite_size if isinstance(finite_size, KnownScatter) else None
        if is_uneven and model.inputs.mixture and has_exact_moments(model, start, known):
            return _exact(model, *exact_moments(model, start, known, times))
        trajectory = integrate_early_part(model, start, times, method, share)
        found = Forecast(trajectory, trajectory.values(model))
        times = times[: len(trajectory.states.scalars)]
        if method != "auto":
            return replace(found, remark=caveat(model, times, trajectory))
        if doubt := large_steps(model, times, trajectory.states):
            times = times[times <= doubt.t]
            found = found.until(len(times), doubt.cause)
        estimate = (
            finite_size if isinstance(finite_size, FiniteSizeState) else FiniteSizeState((start,))
        )
        if model.inputs.spectrum is not None and is_alive:
            is_uneven |= finite_size is not None or bool(unaligned_spikes(model, start).any())
            return _checked_on_modes(model, found, estimate if is_uneven else None, times, share)
        return _checked_on_clusters(model, found, estimate, times, share) if is_uneven else found


def _has_strong_directions(model: Model) -> bool:
    """Whether a few directions of the inputs are strong enough to need finite-size terms."""
    if (spectrum := model.inputs.spectrum) is not None:
        share = float(spectrum.variances.max() / spectrum.variances.sum())
        return share > max(_STRONG_AXIS, 4 / model.size) or uneven_inputs(model) is not None
    if (mixture := model.inputs.mixture) is None:
        return False
    means, (_, priors, variances) = teacher_coordinates(model), mixture.on_host()
    spikes, noise = np.linalg.eigvalsh(means.T * priors @ means), priors @ variances
    # Undamped scatter along a spike acts on the fields in proportion to the spike's square.
    size = model.size
    return spikes.sum() > _STRONG_MEAN * size * noise or spikes @ spikes > 0.05 * size * noise**2


def _exact(
    model: Model, found: Trajectory, values: Values, finite_size: ForecastState = None
) -> Forecast:
    """A forecast from exact second moments. Other variables are NaN where runs scatter widely."""
    is_wide = fluctuates(model, found, found.states.Q, _MOST_SCATTER_IN_ROOTS)
    # An observable or an error function's mean may be any function of the error.
    is_error_wide = is_wide | fluctuates(
        model, found, _gaps(model, found.states) ** 2, _MOST_SCATTER_IN_ROOTS
    )
    for name in not_quadratic(model, values):
        values[name] = values[name].copy()
        values[name][is_wide if is_built_in(name) else is_error_wide] = np.nan
    return Forecast(found, found.with_errors(model, values), _EXACT, finite_size)


def _gaps(model: Model, states: State) -> np.ndarray:
    return row_gaps(model, distances_of(model, teacher_coordinates(model), states[0]), states)


def _checked_on_modes(
    model: Model, found: Forecast, estimate: FiniteSizeState | None, times: np.ndarray, share: float
) -> Forecast:
    """The forecast under a covariance, until its scatter or its finite-size terms are large."""
    own = found.trajectory
    is_off = length_fluctuates(model, own)
    # Only an error that is nearly quadratic in the weights is linear in their scatter.
    if not is_descent_on(model, "linear", "erf", "relu"):
        is_off |= fluctuates(model, own, _gaps(model, own.states) ** 2, _MOST_SCATTER_IN_ERROR)
    if estimate is not None:
        kinds, ends = [FiniteModes, *[AcrossModes] * _has_narrow_teacher(model)], []
        for kind, start in zip(kinds, [*estimate.ends, estimate.ends[0]], strict=False):
            if (count := _leading_count(~is_off)) > 1:
                other = integrate_early_part(model, start, times[:count], "auto", share, kind)
                is_off |= _differ(model, found, for_comparing(model, other.states))
                ends.append(other.end)
        found = replace(found, finite_size=FiniteSizeState(tuple(ends) or estimate.ends))
    cause = "runs differ by chance along a few eigenvectors of the covariance"
    return _ended_where(is_off, found, uneven_inputs(model) or cause)


def _has_narrow_teacher(model: Model) -> bool:
    """Whether much of the noise is along the teacher's own axes, and it matters where it is."""
    assert model.inputs.spectrum is not None
    variances, counts, _ = model.inputs.spectrum.levels
    share = shares_in_teacher(model) @ (variances * counts) / (variances @ counts)
    is_narrow = share > max(_MOST_GAP, 4 / model.size)
    return bool(is_narrow) and not is_descent_on(model, "linear", "relu")


def _checked_on_clusters(
    model: Model, found: Forecast, estimate: FiniteSizeState, times: np.ndarray, share: float
) -> Forecast:
    """The forecast on clusters, until its finite-size terms are large."""
    first = 1 / model.size
    checked = times[0] + np.geomspace(first, max(times[-1] - times[0], first), _EXTRA_TIMES)[:-1]
    checked = np.union1d(checked[checked < times[-1]], times)
    other = integrate_early_part(
        model, estimate.ends[0], checked, "auto", share, NoisierCoordinates
    )
    checked = checked[: _leading_count(np.isfinite(other.states.Q).all(1))]
    states, means = other.states[: len(checked)], model.fixed_rows
    values, last = for_comparing(model, states), None
    is_same = estimate.means is not None and torch.equal(estimate.means.to(means), means)
    if len(checked):
        # The noisier ODE has this scatter too, but outside the means, where it forms more slowly.
        own = model.student_rows
        along_any = estimate.ends[0].scatter[own, own] / model.size
        chance = estimate.along_means if is_same and estimate.along_means is not None else along_any
        values["eps_g"], last = errors_with_scatter(model, checked, states, chance)
    at = np.flatnonzero(np.isin(checked, times))
    is_off = _differ(model, found, {name: x[at] for name, x in values.items()})
    cause = uneven_inputs(model) or "runs differ by chance along the clusters' means"
    return _ended_where(
        is_off, replace(found, finite_size=FiniteSizeState((other.end,), means, last)), cause
    )


def _differ(model: Model, found: Forecast, others: Values) -> np.ndarray:
    """Whether two curves differ too much, at each time. The `others` may have fewer times."""
    values = (
        for_comparing(model, found.trajectory.states) if integrates_eps_g(model) else found.values
    )
    classifies = any(learner.student.is_classifier for learner in model.learners)
    rare = _RARE if classifies and model.inputs.mixture is not None else 1e-12
    return relative_gaps(values, others, rare) > _MOST_GAP


def relative_gaps(values: Values, others: Values, least_error: float = 1e-12) -> np.ndarray:
    """The largest relative difference in eps_g or Q, at each time.

    It is infinite where only the `values` have a number.
    """
    gaps = np.zeros(len(values["Q"]))
    for name, floor in (("eps_g", least_error), ("Q", 1e-300)):
        own, other = values[name].reshape(len(gaps), -1), np.full(values[name].shape, np.nan)
        other[: len(others[name])] = others[name][: len(gaps)]
        apart = np.nan_to_num(np.abs(other.reshape(own.shape) - own) / (own + floor), nan=np.inf)
        gaps = np.maximum(gaps, np.where(np.isnan(own), 0, apart).max(1))
    return gaps


def _leading_count(is_true: np.ndarray) -> int:
    return int(np.logical_and.accumulate(is_true).sum())


def _ended_where(is_off: np.ndarray, found: Forecast, cause: str) -> Forecast:
    """The forecast until the first time that `is_off`."""
    if not is_off.any():
        return found
    cause += ", so the order parameters do not concentrate and the mean of the runs leaves the ODE"
    return found.until(_leading_count(~is_off), cause)
