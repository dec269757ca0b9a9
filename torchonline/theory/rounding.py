"""Tests whether rounding decides a curve, as it does from an unstable, symmetric start.

No symmetry is looked for. A check is a second, coarser solution, and each is perturbed by about as
much as the weights are rounded. If a check then leaves the solution anywhere on the way, the
solution's own path depends on rounding too.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from ..dynamics.measures import teacher_coordinates
from ..dynamics.model import Model
from ..dynamics.state import State
from .averages.base import Averages, Moments
from .distance import slow_units
from .trajectory import TheoryState

_NUDGE = 1 / 24  # a share of a length's rounding error, of which an overlap gets only a part
_LEAST_NUDGE = 1e-14  # the averages' own rounding adds up to this on a plateau
_SHORT = 1e-2  # below this share of its usual length, a row's direction gets less weight


def rounding_of(model: Model, start: TheoryState) -> float:
    """The relative rounding error of the start and the teachers.

    Float64 weights that were converted from float32 have the rounding of float32.
    """
    is_single = any(x.student.dtype == torch.float32 for x in model.learners)
    if not is_single:
        rows = torch.cat([model.task.teacher_weights, start.mean.to(model.task.teacher_weights)])
        is_single = bool(((rows == rows.float()).all(1) & (rows != rows.bfloat16()).any(1)).any())
    return 2 * torch.finfo(torch.float32 if is_single else torch.float64).eps


@lru_cache(16)
def _normals(number: int, purpose: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng([number, purpose]).standard_normal(shape)


class Nudge:
    """The small random perturbation of one check. The check's `number` seeds it."""

    def __init__(self, rounding: float, number: int) -> None:
        self._size, self._number = max(_NUDGE * rounding, _LEAST_NUDGE), number

    def _pattern(self, shape: tuple[int, ...], purpose: int) -> np.ndarray:
        return self._size * _normals(self._number, purpose, shape) / max(1, shape[-1] ** 0.5 / 4)

    def on_start(self, start: State, Q: np.ndarray, is_trained: np.ndarray) -> State:
        """The perturbed start.

        `Q` is 0 for rows that must stay, and `is_trained` marks the scalars that may move.
        """
        shift = np.sqrt(Q)[:, None] * self._pattern(start.coordinates.shape, 0)
        scalars = start.scalars * (1 + is_trained * self._pattern(start.scalars.shape, 1))
        return replace(start, coordinates=start.coordinates + shift, scalars=scalars)

    def on_averages(self, averages: Averages, shape: tuple[int, int]) -> Averages:
        """The averages with a perturbed drift.

        This stands for the teachers' rounding. Perturbing a start near zero would not be enough,
        because the student soon outgrows it.
        """
        pattern = self._pattern(shape, 2)

        def nudged(t: float, state: State) -> Moments:
            drift, response, noise, g, mixing = averages(t, state)
            shift = np.sqrt(np.vecdot(drift, drift))[..., None] * pattern
            return Moments(drift + shift, response, noise, g, mixing)

        return nudged


class Route(NamedTuple):
    """The students' overlaps along a solution, in a form that is the same in any coordinates."""

    times: np.ndarray
    along: np.ndarray  # [t, units, directions of the teachers]
    gram: np.ndarray  # [t, units, units]
    readouts: np.ndarray  # [t, count]
    slow: np.ndarray  # [t, count]: the slow variables, over their `slow_units`

    @staticmethod
    def through(model: Model, times: np.ndarray, seen: State) -> "Route":
        own = seen.part(model.student_rows, model.own_scalars)
        along = own.coordinates[..., : teacher_coordinates(model).shape[1]]
        slow = own.scalars[..., model.state_entries] / slow_units(model)
        return Route(times, along, own.gram, own.scalars[..., model.readout_entries], slow)

    def apart_from(self, other: "Route") -> np.ndarray:
        """The largest difference of a cosine or a size at each time; 0 once one has diverged."""
        Q = self.gram.diagonal(0, 1, 2)
        longest = Q.max(initial=0, where=np.isfinite(Q))
        short = _SHORT**2 * min(longest, 1) or 1.0
        with np.errstate(all="ignore"):
            differences = np.abs(self._bounded(short) - other._bounded(short))
        return differences.max(1, initial=0, where=np.isfinite(differences))

    def _bounded(self, short: float) -> np.ndarray:
        """The cosines, lengths, readouts and slow variables, mapped into [−1, 1].

        Unbounded sizes would not do, since a small delay changes a diverging length greatly.
        `short` is added to each squared length.
        """
        lengths = np.sqrt(np.maximum(self.gram.diagonal(0, 1, 2), 0) + short)[..., None]
        readouts = self.readouts / (1 + np.abs(self.readouts).max(1, initial=0, keepdims=True))
        parts = self.along / lengths, self.gram / lengths / lengths.mT, 1 / (1 + lengths), readouts
        slow = self.slow / (1 + np.abs(self.slow))
        return np.concatenate([part.reshape(len(self.times), -1) for part in (*parts, slow)], 1)
