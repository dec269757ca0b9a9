"""Whether rounding decides a curve, as it does from a start on an unstable, symmetric state.

No symmetry is looked for. Each check is nudged by about as much as the weights are rounded. If it
then takes another path than the solution, anywhere on the way, the solution's own is chance too.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ..dynamics.measures import teacher_coordinates
from ..dynamics.model import Model
from ..dynamics.state import State, squares
from .averages.base import Averages, Moments
from .snapshot import TheoryState

_NUDGE = 1 / 24  # of the rounding of a length, of which an overlap gets only a part
_LEAST_NUDGE = 1e-14  # the averages' own rounding adds up to this on a plateau
_FAINT = 1e-2  # the share of its usual length below which a row's direction counts for less


def rounding_of(model: Model, start: TheoryState) -> float:
    """The share of a length by which the start or the teachers may be off.

    Float64 weights that were converted from float32 have the rounding of that.
    """
    rows = torch.cat([model.task.teacher_rows, start.mean.to(model.task.teacher_rows)])
    was_single = ((rows == rows.float()).all(1) & (rows != rows.bfloat16()).any(1)).any()
    is_single = was_single or any(x.student.dtype == torch.float32 for x in model.learners)
    return 2 * torch.finfo(torch.float32 if is_single else torch.float64).eps


class Nudge:
    """That of the check with this number."""

    def __init__(self, rounding: float, number: int) -> None:
        self._size, self._number = max(_NUDGE * rounding, _LEAST_NUDGE), number

    def _pattern(self, shape: tuple[int, ...], purpose: int) -> np.ndarray:
        normals = np.random.default_rng([self._number, purpose]).standard_normal(shape)
        return self._size * normals / max(1, shape[-1] ** 0.5 / 4)

    def of_start(self, start: State, Q: np.ndarray, is_trained: np.ndarray) -> State:
        """`Q` is 0 for rows that must stay, and `is_trained` marks the scalars that may move."""
        shift = np.sqrt(Q)[:, None] * self._pattern(start.coordinates.shape, 0)
        scalars = start.scalars * (1 + is_trained * self._pattern(start.scalars.shape, 1))
        return replace(start, coordinates=start.coordinates + shift, scalars=scalars)

    def of_pushes(self, pushes: Averages, shape: tuple[int, int]) -> Averages:
        """It stands for the teachers' rounding, which a start near zero would outgrow."""
        pattern = self._pattern(shape, 2)

        def nudged(t: float, state: State) -> Moments:
            drift = (moments := pushes(t, state)).drift
            return moments._replace(drift=drift + np.sqrt(squares(drift))[:, None] * pattern)

        return nudged


class Route(NamedTuple):
    """The students' overlaps along the way, which do not depend on the chart."""

    times: np.ndarray
    along: np.ndarray  # [t, units, directions of the teachers]
    gram: np.ndarray  # [t, units, units]
    readouts: np.ndarray  # [t, count]

    @staticmethod
    def through(model: Model, times: np.ndarray, seen: State) -> "Route":
        own = seen.part(model.student_rows, model.readouts)
        along = own.coordinates[..., : teacher_coordinates(model).shape[1]]
        return Route(times, along, own.gram, own.scalars)

    def apart_from(self, other: "Route") -> np.ndarray:
        """At each time, the largest difference of a cosine or a size; 0 once one has diverged."""
        longest = np.nan_to_num(self.gram.diagonal(0, 1, 2), posinf=0).max(initial=0)
        faint = _FAINT**2 * min(longest, 1) or 1.0
        with np.errstate(all="ignore"):
            differences = np.abs(self._bearings(faint) - other._bearings(faint))
        return np.nan_to_num(differences, posinf=0).max(1)

    def _bearings(self, faint: float) -> np.ndarray:
        """They are bounded, since a small delay changes the size of what is diverging."""
        lengths = np.sqrt(self.gram.diagonal(0, 1, 2).clip(0) + faint)[..., None]
        readouts = self.readouts / (1 + np.abs(self.readouts).max(1, initial=0, keepdims=True))
        parts = self.along / lengths, self.gram / lengths / lengths.mT, 1 / (1 + lengths), readouts
        return np.hstack([part.reshape(len(self.times), -1) for part in parts])
