"""The mean over classes of replicas, each of which has a curve of its own."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...dynamics.model import Model
from ...dynamics.observables import Values
from ...dynamics.starting import Handover
from ...dynamics.variables import SPREAD_SUFFIX
from ..analysis.fluctuations import Origin, Spread, spread_around
from ..snapshot import TheoryState
from .forecast import Carry, Estimate, Forecast, forecast, relative_gaps

_MOST_GAP = 0.03  # of eps_g and Q


class Course(NamedTuple):
    """Some replicas, and the start that stands for them.

    Where the replicas of a class still differ, fewer and coarser classes show how much that
    matters. The estimate of the error is the sum of the curves with the weights `in_error`.
    """

    members: np.ndarray
    start: TheoryState
    weight: float = 1.0
    in_error: float = 0.0
    carry: Carry = None

    def handed_over(self, handover: Handover) -> "Course":
        carry = self.carry
        if isinstance(carry, Estimate):
            carry = carry._replace(ends=tuple(x.handed_over(handover) for x in carry.ends))
        return self._replace(start=self.start.handed_over(handover), carry=carry)


class Mean(NamedTuple):
    courses: list[Course]
    parts: list[Forecast]  # of each
    whole: Forecast  # its values are the mean, and its states those of any one part

    def at_end(self) -> list[Course]:
        pairs = zip(self.courses, self.parts, strict=True)
        return [x._replace(start=own.trajectory.end, carry=own.carry) for x, own in pairs]


def mean_of(model: Model, courses: list[Course], times: np.ndarray, method: str) -> Mean:
    parts = []
    for course in courses:
        parts.append(forecast(model, course.start, course.carry, times, method, 1 / len(courses)))
        times = times[: len(parts[-1].trajectory.states.scalars)]
    if len(parts) == 1:
        return Mean(courses, parts, parts[0])
    shortest = min(parts, key=lambda part: len(part.trajectory.states.scalars))
    each = [{name: x[: len(times)] for name, x in part.values.items()} for part in parts]
    values = _weighted(each, [course.weight for course in courses])
    cruder = _weighted(each, [course.weight + course.in_error for course in courses])
    found = [part.trajectory for part, course in zip(parts, courses, strict=True) if course.weight]
    ends = [
        x.diverged_at for x in found if x.diverged_at is not None and x.diverged_at <= times[-1]
    ]
    with np.errstate(all="ignore"):
        count = int(np.logical_and.accumulate(relative_gaps(values, cruder) <= _MOST_GAP).sum())
    error = np.nanmax(np.abs(values["eps_g"] - cruder["eps_g"])[:count], initial=0)
    trajectory = replace(
        shortest.trajectory,
        error=float(error) + max(x.error for x in found),
        diverged_at=min(ends, default=None),
    )
    whole = replace(shortest, trajectory=trajectory, values=values)
    if count < len(times):
        cause = (
            f"the starts differ too much in their overlaps for {len(found)} curves to cover them"
        )
        whole = whole.until(count, cause, "the curve from their mean overlaps")
    return Mean(courses, parts, whole)


def _weighted(each: list[Values], weights: list[float]) -> Values:
    pairs = [pair for pair in zip(weights, each, strict=True) if pair[0]]
    return {name: np.sum([w * own[name] for w, own in pairs], 0) for name in each[0]}


def spread_of(
    model: Model, mean: Mean, times: np.ndarray, origins: list[Origin]
) -> tuple[Spread, list[np.ndarray] | None]:
    """Within and between the classes; and each one's last covariance, if all have one."""
    spreads, squares, weights, count = [], [], [], len(times)
    for course, part, origin in zip(mean.courses, mean.parts, origins, strict=True):
        if not course.weight:  # it only serves the estimate of the error
            spreads.append(Spread(last=np.empty(0)))
            continue
        own = replace(part.trajectory, states=part.trajectory.states[:count])
        spreads.append(spread := spread_around(model, course.start, times, own, origin))
        offsets = {
            k + SPREAD_SUFFIX: x[:count] - mean.whole.values[k] for k, x in part.values.items()
        }
        squares.append({name: x**2 + offsets[name] ** 2 for name, x in spread.values.items()})
        weights.append(course.weight)
    lasts = [spread.last for spread in spreads if spread.last is not None]
    covariances = lasts if len(lasts) == len(spreads) else None
    if len(spreads) == 1:
        return spreads[0], covariances
    if not all(squares):
        return Spread(), None
    values = {name: np.sqrt(x) for name, x in _weighted(squares, weights).items()}
    first = max(spreads, key=lambda x: np.isnan(x.values.get("eps_g" + SPREAD_SUFFIX, 0)).sum())
    return Spread(values, max(x.error for x in spreads), first.note), covariances
