"""Sorts given starts into classes whose overlaps differ by no more than chance.

Independent draws of random weights are one class. Otherwise the class that differs most is cut in
two, again and again.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...dynamics.model import Model
from ..snapshot import TheoryState
from .mixing import Course

_MOST_CLASSES = 16
_ROUNDING = 1e-6  # of a row's length; above that of float32


class _Class(NamedTuple):
    members: np.ndarray
    scores: np.ndarray  # [members, overlaps]: those beyond chance, in its standard deviations


def classes_of(model: Model, weight: Tensor, whole: Course) -> list[Course]:
    """`weight` is `[replicas, rows, N]`, and `whole` stands for all. Replica 0 is in the first."""
    spectrum = model.inputs.spectrum
    rows, fixed = weight[:, model.student_rows], model.task.teacher_rows
    metrics = [rows.new_ones(model.size)]
    if spectrum is not None:
        rows, fixed = spectrum.to_axes(rows), spectrum.to_axes(fixed)
        metrics.append(spectrum.variances)

    def scored(members: np.ndarray) -> _Class:
        own = rows if len(members) == len(rows) else rows[torch.from_numpy(members)]
        return _Class(members, np.hstack([_scores(own, fixed, metric) for metric in metrics]))

    classes = coarser = [first := scored(whole.members)]
    while len(classes) < _MOST_CLASSES:
        worst = max(classes, key=lambda x: len(x.members) * _excess(x.scores))
        if not worst.scores.size:
            break
        classes = [*(x for x in classes if x is not worst), *map(scored, _halves(worst))]
        coarser = classes if len(classes) <= _MOST_CLASSES // 2 else coarser
    if len(classes) == 1:
        return [whole]

    gain = 0.0
    if any(x.scores.size for x in classes):
        # The error of a class is about proportional to the variance of its overlaps.
        fine, coarse = (
            sum(len(x.members) * first.scores[x.members].var(0).sum() for x in each)
            for each in (classes, coarser)
        )
        gain = max(1.0, fine / max(coarse - fine, 1e-3 * fine, 1e-300))
    classes.sort(key=lambda x: x.members[0])
    courses = []
    for own in [*classes, *(x for x in coarser if gain and not _is_among(x, classes))]:
        share, is_fine = len(own.members) / len(weight), _is_among(own, classes)
        start = TheoryState.of(weight[torch.from_numpy(own.members)], spectrum)
        start = replace(start, scalars=whole.start.scalars)
        in_error = gain * share * (_is_among(own, coarser) - is_fine)
        courses.append(Course(own.members, start, share * is_fine, in_error))
    return courses


def _is_among(own: _Class, classes: list[_Class]) -> bool:
    return any(x is own for x in classes)


def _scores(rows: Tensor, fixed: Tensor, metric: Tensor) -> np.ndarray:
    """The overlaps of what the mean leaves of the rows: with the mean, `fixed` and itself.

    Chance is what a uniformly random direction of the same length would give.
    """
    count, units, size = rows.shape
    rest = rows - (mean := rows.mean(0))
    spreads = rest.square().sum(-1).mean(0).sqrt()
    spreads = torch.where(spreads > _ROUNDING * mean.norm(dim=1), spreads, torch.inf)
    rest /= spreads[:, None]
    directions = torch.nn.functional.normalize(torch.cat([fixed, mean]) * metric, eps=1e-300)
    along = (rest @ directions.T).flatten(1) * size**0.5
    i, j = torch.triu_indices(units, units)
    among = (rest * metric @ rest.mT)[:, i, j] * size / (2**0.5 * metric.norm())
    scores = torch.cat([along, among], 1).cpu().numpy()
    scores -= scores.mean(0)
    return scores[:, scores.std(0) > max(2, 1 + 4 / count**0.5)]


def _excess(scores: np.ndarray) -> float:
    return float(np.square(scores).mean(0).sum())


def _halves(own: _Class) -> list[np.ndarray]:
    """Cut across the widest axis of the scores, where that leaves the least variance."""
    places = own.scores @ np.linalg.svd(own.scores, full_matrices=False)[2][0]
    order, sizes = places.argsort(kind="stable"), np.arange(1, len(places))
    cut = (np.cumsum(places[order])[:-1] ** 2 / (sizes * sizes[::-1])).argmax() + 1
    return [np.sort(own.members[part]) for part in np.split(order, [cut])]
