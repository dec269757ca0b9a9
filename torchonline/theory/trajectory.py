"""A solution of the equations at the times that were asked for."""

from dataclasses import dataclass

import numpy as np

from ..dynamics.state import State
from .snapshot import TheoryState


@dataclass(frozen=True)
class Trajectory:
    states: State  # [t, ...] in the span of the fixed rows; NaN once diverged
    diverged_at: float | None
    end: TheoryState  # from which a later fit goes on
    are_gone: np.ndarray | None = None  # which learners have diverged by `diverged_at`
    method: str = ""  # "analytic" or "numeric"
    error: float = 0.0  # an estimate of the largest absolute error of eps_g and its like
    skipped: tuple[int, ...] = ()  # see `AveragingMethod`
    points: int = 0  # the number of Sobol points, where any are used
    note: str | None = None  # why it has states for the first times only; then `end` is not theirs
    chance: np.ndarray | None = None  # [t, rows]: see `Coordinates.chance`
