"""The mean over replicas that start from different weights.

The starts are sorted into classes, within which the overlaps differ no more than those of random
weights do. Each class gets a curve of its own, and the curves are averaged.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...dynamics.model import Model
from ...dynamics.starting import Carry
from ...dynamics.variables import ERROR_SUFFIX, STD_SUFFIX, Values, error_variables
from ...models.covariance import Spectrum
from ..analysis.fluctuations import Fluctuations, Origin, fluctuations_around
from ..trajectory import TheoryState
from .forecast import FiniteSizeState, Forecast, ForecastState, forecast, relative_gaps

_MOST_GAP = 0.03  # the relative error in eps_g or Q at which the curve ends
_MOST_CLASSES = 16
_ROUNDING = 1e-6  # a share of a row's length, above the rounding of float32


class ReplicaClass(NamedTuple):
    """Some replicas, and the start that stands for them.

    `weight` is its share in the mean. Where the replicas of a class still differ, fewer and coarser
    classes show how much that matters. The estimated error is the sum of all curves, each times its
    `error_weight`.
    """

    members: np.ndarray
    start: TheoryState
    weight: float = 1.0
    error_weight: float = 0.0
    finite_size: ForecastState = None

    def handed_over(self, carry: Carry) -> "ReplicaClass":
        finite_size = self.finite_size
        if isinstance(finite_size, FiniteSizeState):
            finite_size = finite_size._replace(
                ends=tuple(x.handed_over(carry) for x in finite_size.ends)
            )
        return self._replace(start=self.start.handed_over(carry), finite_size=finite_size)

    def under(self, old: Spectrum | None, new: Spectrum | None) -> "ReplicaClass":
        """The class for inputs with another covariance; see `TheoryState.under`."""
        finite_size = self.finite_size
        if isinstance(finite_size, FiniteSizeState):
            finite_size = finite_size._replace(
                ends=tuple(x.under(old, new) for x in finite_size.ends)
            )
        return self._replace(start=self.start.under(old, new), finite_size=finite_size)


class MeanForecast(NamedTuple):
    """The forecast for each class of replicas, and their mean."""

    classes: list[ReplicaClass]
    parts: list[Forecast]  # one for each class
    whole: Forecast  # its values are the mean, and its states those of any one part

    def at_end(self) -> list[ReplicaClass]:
        """The classes, with the starts from which the next fit goes on."""
        pairs = zip(self.classes, self.parts, strict=True)
        return [
            x._replace(start=own.trajectory.end, finite_size=own.finite_size) for x, own in pairs
        ]


def mean_of(
    model: Model, classes: list[ReplicaClass], times: np.ndarray, method: str
) -> MeanForecast:
    """The mean of the classes' forecasts. With "auto" it ends where its error is too large."""
    parts = []
    for replicas in classes:
        parts.append(
            forecast(model, replicas.start, replicas.finite_size, times, method, 1 / len(classes))
        )
        times = times[: len(parts[-1].trajectory.states.scalars)]
    if len(parts) == 1:
        return MeanForecast(classes, parts, parts[0])
    shortest = min(parts, key=lambda part: len(part.trajectory.states.scalars))
    each = [{name: x[: len(times)] for name, x in part.values.items()} for part in parts]
    values = _weighted(each, [x.weight for x in classes])
    cruder = _weighted(each, [x.weight + x.error_weight for x in classes])
    found = [
        part.trajectory for part, replicas in zip(parts, classes, strict=True) if replicas.weight
    ]
    ends = [
        x.diverged_at for x in found if x.diverged_at is not None and x.diverged_at <= times[-1]
    ]
    with np.errstate(all="ignore"):
        count = int(np.logical_and.accumulate(relative_gaps(values, cruder) <= _MOST_GAP).sum())
    for name in filter(values.__contains__, error_variables(model.errors)):
        values[name + ERROR_SUFFIX] += np.abs(values[name] - cruder[name])
    trajectory = replace(
        shortest.trajectory,
        error=max(x.error for x in found),
        diverged_at=min(ends, default=None),
    )
    whole = replace(shortest, trajectory=trajectory, values=values)
    if count < len(times) and method == "auto":
        cause = (
            f"the starts differ too much in their overlaps for {len(found)} curves to cover them"
        )
        whole = whole.until(count, cause, "their mean")
    return MeanForecast(classes, parts, whole)


def _weighted(each: list[Values], weights: list[float]) -> Values:
    pairs = [pair for pair in zip(weights, each, strict=True) if pair[0]]
    return {name: np.sum([w * own[name] for w, own in pairs], 0) for name in each[0]}


def fluctuations_of(
    model: Model, mean: MeanForecast, times: np.ndarray, method: str, origins: list[Origin]
) -> tuple[Fluctuations, list[np.ndarray] | None]:
    """The runs' standard deviations, from within and between the classes.

    It also returns each class's last covariance, if all have one.
    """
    spreads, squares, weights, count = [], [], [], len(times)
    for replicas, part, origin in zip(mean.classes, mean.parts, origins, strict=True):
        if not replicas.weight:  # it only serves the estimate of the error
            spreads.append(Fluctuations(last=np.empty(0)))
            continue
        own = replace(part.trajectory, states=part.trajectory.states[:count])
        spreads.append(
            spread := fluctuations_around(model, replicas.start, times, own, method, origin)
        )
        offsets = {k + STD_SUFFIX: x[:count] - mean.whole.values[k] for k, x in part.values.items()}
        squares.append({name: x**2 + offsets[name] ** 2 for name, x in spread.values.items()})
        weights.append(replicas.weight)
    lasts = [spread.last for spread in spreads if spread.last is not None]
    covariances = lasts if len(lasts) == len(spreads) else None
    if len(spreads) == 1:
        return spreads[0], covariances
    if not all(squares):
        return Fluctuations(), None
    values = {name: np.sqrt(x) for name, x in _weighted(squares, weights).items()}
    first = max(spreads, key=lambda x: np.isnan(x.values.get("eps_g" + STD_SUFFIX, 0)).sum())
    return Fluctuations(values, max(x.error for x in spreads), first.note), covariances


class _ScoredClass(NamedTuple):
    """A class of replicas that may still be cut in two."""

    members: np.ndarray
    scores: np.ndarray  # [members, overlaps]: see `_scores`


def classes_of(
    model: Model, weight: Tensor, scalars: np.ndarray, directions: Tensor | None = None
) -> list[ReplicaClass]:
    """Sort the starts `weight`, `[replicas, rows, N]`, into classes. Replica 0 is in the first.

    Independent draws of random weights stay one class. Otherwise the class that differs most is cut
    in two, again and again. `scalars` has each replica's θ. With orthonormal `directions`, `weight`
    has the coordinates along them, and then along directions that no two replicas share.
    """
    spectrum = model.inputs.spectrum
    rows = torch.cat([weight[:, model.student_rows], weight[:, model.teacher_rows]], 1)
    fixed = (
        model.task.teacher_weights
        if directions is None
        else model.task.teacher_weights @ directions.T
    )
    metrics, shared = [rows.new_ones(rows.shape[-1])], fixed.shape[-1]
    if spectrum is not None:
        rows, fixed = spectrum.to_axes(rows), spectrum.to_axes(fixed)
        metrics.append(spectrum.variances)

    def of(members: np.ndarray, every: Tensor) -> Tensor:
        return every if len(members) == len(every) else every[torch.from_numpy(members)]

    def scored(members: np.ndarray) -> _ScoredClass:
        scores = [_scores(of(members, rows), fixed, metric, model.size) for metric in metrics]
        if scalars.any():
            # Examples that are new to each replica scatter θ by about 1/√N of its size.
            unit = (np.square(scalars).mean() / model.size) ** 0.5
            scores.append(_beyond_chance(scalars[members] / unit))
        return _ScoredClass(members, np.hstack(scores))

    def start_of(members: np.ndarray) -> TheoryState:
        own = of(members, weight)
        start = TheoryState.of(own[..., :shared], spectrum)
        if directions is not None:
            private = (own[..., shared:] @ own[..., shared:].mT).mean(0).cpu().numpy()
            start = TheoryState(start.mean @ directions, start.scatter + private)
        return replace(start, scalars=scalars[members].mean(0))

    classes = coarser = [first := scored(np.arange(len(weight)))]
    while len(classes) < _MOST_CLASSES:
        worst = max(classes, key=lambda x: len(x.members) * _excess(x.scores))
        if not worst.scores.size:
            break
        classes = [*(x for x in classes if x is not worst), *map(scored, _halves(worst))]
        coarser = classes if len(classes) <= _MOST_CLASSES // 2 else coarser

    gain = 0.0
    if any(x.scores.size for x in classes):
        # The error of a class is about proportional to the variance of its overlaps.
        fine, coarse = (
            sum(len(x.members) * first.scores[x.members].var(0).sum() for x in each)
            for each in (classes, coarser)
        )
        gain = max(1.0, fine / max(coarse - fine, 1e-3 * fine, 1e-300))
    classes.sort(key=lambda x: x.members[0])
    found = []
    for own in [*classes, *(x for x in coarser if gain and not _is_among(x, classes))]:
        share, is_fine = len(own.members) / len(weight), _is_among(own, classes)
        error_weight = gain * share * (_is_among(own, coarser) - is_fine)
        found.append(
            ReplicaClass(own.members, start_of(own.members), share * is_fine, error_weight)
        )
    return found


def _is_among(own: _ScoredClass, classes: list[_ScoredClass]) -> bool:
    return any(x is own for x in classes)


def _scores(rows: Tensor, fixed: Tensor, metric: Tensor, size: int) -> np.ndarray:
    """The overlaps that differ between the replicas by more than chance, in standard deviations.

    They are those of each row's deviation from the mean: with the mean, with `fixed`, and with the
    other deviations. Chance is what a uniformly random direction of the same length would give.
    Coordinates that `fixed` does not have are private to each replica, and so have no mean.
    """
    units, shared = rows.shape[1], fixed.shape[-1]
    rest, mean = rows.clone(), rows[..., :shared].mean(0)
    rest[..., :shared] -= mean
    spreads = rest.square().sum(-1).mean(0).sqrt()
    spreads = torch.where(spreads > _ROUNDING * mean.norm(dim=1), spreads, torch.inf)
    rest /= spreads[:, None]
    directions = torch.nn.functional.normalize(
        torch.cat([fixed, mean]) * metric[:shared], eps=1e-300
    )
    along = (rest[..., :shared] @ directions.T).flatten(1) * size**0.5
    i, j = torch.triu_indices(units, units)
    among = (rest * metric @ rest.mT)[:, i, j] * (size / 2 / metric.square().mean()).sqrt()
    return _beyond_chance(torch.cat([along, among], 1).cpu().numpy())


def _beyond_chance(scores: np.ndarray) -> np.ndarray:
    """The centred columns of `scores` that vary more than standard normals would."""
    scores = scores - scores.mean(0)
    return scores[:, scores.std(0) > max(2, 1 + 4 / len(scores) ** 0.5)]


def _excess(scores: np.ndarray) -> float:
    return float(np.square(scores).mean(0).sum())


def _halves(own: _ScoredClass) -> list[np.ndarray]:
    """Cut a class across the widest axis of its scores, where that leaves the least variance."""
    places = own.scores @ np.linalg.svd(own.scores, full_matrices=False)[2][0]
    order, sizes = places.argsort(kind="stable"), np.arange(1, len(places))
    cut = (np.cumsum(places[order])[:-1] ** 2 / (sizes * sizes[::-1])).argmax() + 1
    return [np.sort(own.members[part]) for part in np.split(order, [cut])]
