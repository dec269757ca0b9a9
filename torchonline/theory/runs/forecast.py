"""What a trainer's runs will do from one start: their mean where that can be had, or no curve.

Where a few directions of the inputs matter, the ODE is solved again with an estimate of what it
leaves out. The curve ends where the two part. For linear descent that estimate is exact, and is
the curve.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...dynamics.measures import measure, teacher_coordinates
from ...dynamics.model import Model
from ...dynamics.observables import Values
from ...dynamics.state import State
from ..budget import NoTheory
from ..caveats import caveat, is_chance, is_length_chance, unaligned_spikes, uneven_inputs
from ..methods import integrate_early_part, unsupported
from ..snapshot import TheoryState
from ..trajectory import Trajectory
from ..velocity import Rows
from . import linear_clusters
from .clusters import NoisierODE, errors_with_chance
from .linear import is_descent_on, is_linear_descent, not_quadratic
from .linear_clusters import AlongMeans
from .linear_modes import linear_modes
from .modes import AcrossODE, FiniteModalODE, shares_in_teacher

_MOST_GAP = 0.05  # of eps_g and Q
# Chance along a few axes, as a share of the squared error or length. These were set by measuring
# where the mean of runs is about 5% off, for rules, rates, power laws and spikes.
_MOST_CHANCE_IN_ERROR, _MOST_CHANCE_IN_ROOTS = 0.3, 0.05
_RARE = 1e-4  # a chance of a wrong label below which only its absolute change counts
_STRONG_AXIS, _STRONG_MEAN = 0.005, 0.01  # shares of the inputs' variance that are worth a look
_LOOKS = 24  # times
_EXACT = (
    "The theory is the mean of runs at this N, and not the ODE's solution, because a few "
    "directions of the inputs matter. Where runs scatter widely, variables that are not quadratic "
    "in the weights are NaN."
)


class Scattered(NoTheory):
    """The order parameters do not concentrate."""


class Estimate(NamedTuple):
    """Where the solutions with an estimate have ended."""

    ends: tuple[TheoryState, ...]
    means: Tensor | None = None  # of clusters
    along_means: np.ndarray | None = None


Carry = Estimate | AlongMeans | None  # what the next fit needs besides a `TheoryState`


@dataclass(frozen=True)
class Forecast:
    trajectory: Trajectory  # with a `note` if it has the first times only
    values: Values
    remark: str | None = None
    carry: Carry = None
    is_scattered: bool = False  # whether that is why it ends

    def until(self, count: int, cause: str, instead: str = "the ODE's solution") -> "Forecast":
        """With this many times, after which the runs scatter."""
        found = self.trajectory
        note = f"{cause}; theory={found.method!r} gives {instead} all the same"
        if count < 2:
            raise Scattered(note)
        found = replace(found, states=found.states[:count], diverged_at=None, note=note)
        return Forecast(found, {k: v[:count] for k, v in self.values.items()}, is_scattered=True)


def forecast(
    model: Model, start: TheoryState, carry: Carry, times: np.ndarray, method: str, share: float
) -> Forecast:
    """As `integrate_early_part`. Only with "auto" is it more than the ODE's solution."""
    if reason := unsupported(model, method):
        raise NoTheory(reason)
    is_alive = bool(start.mean.isfinite().any())
    is_uneven = method == "auto" and is_alive and _has_strong_directions(model)
    with np.errstate(all="ignore"):
        if is_uneven and model.inputs.spectrum is not None and is_linear_descent(model):
            start = carry.ends[0] if isinstance(carry, Estimate) else start
            exact = linear_modes(model, start, times, share)
            return _exact(model, exact, measure(model, exact.states))
        known = carry if isinstance(carry, AlongMeans) else None
        if is_uneven and model.inputs.mixture and linear_clusters.suits(model, start, known):
            return _exact(model, *linear_clusters.exact_moments(model, start, known, times))
        trajectory = integrate_early_part(model, start, times, method, share)
        found = Forecast(trajectory, measure(model, trajectory.states))
        times = times[: len(trajectory.states.scalars)]
        if method != "auto":
            return replace(found, remark=caveat(model, times, trajectory))
        estimate = carry if isinstance(carry, Estimate) else Estimate((start,))
        if model.inputs.spectrum is not None and is_alive:
            is_uneven |= carry is not None or bool(unaligned_spikes(model, start).any())
            return _judged_on_modes(model, found, estimate if is_uneven else None, times, share)
        return _judged_on_clusters(model, found, estimate, times, share) if is_uneven else found


def _has_strong_directions(model: Model) -> bool:
    if (spectrum := model.inputs.spectrum) is not None:
        share = float(spectrum.variances.max() / spectrum.variances.sum())
        return share > max(_STRONG_AXIS, 4 / model.size) or uneven_inputs(model) is not None
    if (mixture := model.inputs.mixture) is None:
        return False
    means, (_, priors, variances) = teacher_coordinates(model), mixture.on_host()
    spikes, noise = np.linalg.eigvalsh(means.T * priors @ means), priors @ variances
    # Without a pull back, the scatter along a spike moves the fields as its square does.
    size = model.size
    return spikes.sum() > _STRONG_MEAN * size * noise or spikes @ spikes > 0.05 * size * noise**2


def _exact(model: Model, found: Trajectory, values: Values, carry: Carry = None) -> Forecast:
    is_wide = is_chance(model, found, found.states.Q, _MOST_CHANCE_IN_ROOTS)
    # An observable may be any function of the error.
    is_error_wide = is_wide | is_chance(
        model, found, _gaps(model, found.states) ** 2, _MOST_CHANCE_IN_ROOTS
    )
    for name in not_quadratic(model, values):
        values[name] = values[name].copy()
        values[name][is_error_wide if name in model.observables else is_wide] = np.nan
    return Forecast(found, values, _EXACT, carry)


def _gaps(model: Model, states: State) -> np.ndarray:
    return Rows(model, teacher_coordinates(model), states[0]).gaps(states)


def _judged_on_modes(
    model: Model, found: Forecast, estimate: Estimate | None, times: np.ndarray, share: float
) -> Forecast:
    own = found.trajectory
    is_off = is_length_chance(model, own)
    # The mean of an angle is not the angle of the mean scatter. That of a square is.
    if not is_descent_on(model, "linear", "erf", "relu"):
        is_off |= is_chance(model, own, _gaps(model, own.states) ** 2, _MOST_CHANCE_IN_ERROR)
    if estimate is not None:
        kinds, ends = [FiniteModalODE, *[AcrossODE] * _has_narrow_teacher(model)], []
        for kind, start in zip(kinds, [*estimate.ends, estimate.ends[0]], strict=False):
            if (count := _leading(~is_off)) > 1:
                other = integrate_early_part(model, start, times[:count], "auto", share, kind)
                is_off |= _differ(model, found.values, measure(model, other.states))
                ends.append(other.end)
        found = replace(found, carry=Estimate(tuple(ends) or estimate.ends))
    cause = "runs differ by chance along a few eigenvectors of the covariance"
    return _unless(is_off, found, uneven_inputs(model) or cause)


def _has_narrow_teacher(model: Model) -> bool:
    """Whether much of the noise is along the teacher's own axes, and it matters where it is."""
    assert model.inputs.spectrum is not None
    variances, counts, _ = model.inputs.spectrum.levels
    share = shares_in_teacher(model) @ (variances * counts) / (variances @ counts)
    is_narrow = share > max(_MOST_GAP, 4 / model.size)
    return bool(is_narrow) and not is_descent_on(model, "linear", "relu")


def _judged_on_clusters(
    model: Model, found: Forecast, estimate: Estimate, times: np.ndarray, share: float
) -> Forecast:
    first = 1 / model.size
    looks = times[0] + np.geomspace(first, max(times[-1] - times[0], first), _LOOKS)[:-1]
    looks = np.union1d(looks[looks < times[-1]], times)
    other = integrate_early_part(model, estimate.ends[0], looks, "auto", share, NoisierODE)
    looks = looks[: _leading(np.isfinite(other.states.Q).all(1))]
    states, means = other.states[: len(looks)], model.fixed_rows
    values, last = measure(model, states), None
    is_same = estimate.means is not None and torch.equal(estimate.means.to(means), means)
    if len(looks):
        # The noisier ODE has this scatter too, but outside the means, where it forms more slowly.
        own = model.student_rows
        along_any = estimate.ends[0].scatter[own, own] / model.size
        chance = estimate.along_means if is_same and estimate.along_means is not None else along_any
        values["eps_g"], last = errors_with_chance(model, looks, states, chance)
    at = np.flatnonzero(np.isin(looks, times))
    is_off = _differ(model, found.values, {name: x[at] for name, x in values.items()})
    cause = uneven_inputs(model) or "runs differ by chance along the clusters' means"
    return _unless(is_off, replace(found, carry=Estimate((other.end,), means, last)), cause)


def _differ(model: Model, values: Values, others: Values) -> np.ndarray:
    """For each time. The `others` may have fewer."""
    is_sign = any(learner.student.sign_outputs for learner in model.learners)
    rare = _RARE if is_sign and model.inputs.mixture is not None else 1e-12
    return relative_gaps(values, others, rare) > _MOST_GAP


def relative_gaps(values: Values, others: Values, least_error: float = 1e-12) -> np.ndarray:
    """The largest of eps_g and Q at each time; infinite where only the `values` have a number."""
    gaps = np.zeros(len(values["Q"]))
    for name, floor in (("eps_g", least_error), ("Q", 1e-300)):
        own, other = values[name].reshape(len(gaps), -1), np.full(values[name].shape, np.nan)
        other[: len(others[name])] = others[name][: len(gaps)]
        apart = np.nan_to_num(np.abs(other.reshape(own.shape) - own) / (own + floor), nan=np.inf)
        gaps = np.maximum(gaps, np.where(np.isnan(own), 0, apart).max(1))
    return gaps


def _leading(is_true: np.ndarray) -> int:
    return int(np.logical_and.accumulate(is_true).sum())


def _unless(is_off: np.ndarray, found: Forecast, cause: str) -> Forecast:
    if not is_off.any():
        return found
    cause += ", so the order parameters do not concentrate and the mean of the runs leaves the ODE"
    return found.until(_leading(~is_off), cause)
