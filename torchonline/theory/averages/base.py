"""What every method of averaging is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...dynamics.lesson import Lesson
from ...dynamics.state import State
from ..budget import Budget
from ..distance import Distance


class Moments(NamedTuple):
    """The averages over one example.

    ⟨f xᵀ⟩ is `drift` along the fixed directions, and across them `response` times the rows.
    """

    drift: np.ndarray  # [rows, directions]
    response: np.ndarray  # [rows, rows]: ⟨∂f/∂field⟩
    noise: np.ndarray  # [rows, rows]: ⟨f fᵀ⟩
    scalar_drift: np.ndarray = np.empty(0)  # ⟨g⟩, and empty where θ stays
    shrinkage: np.ndarray | float = 0.0  # ⟨λ⟩, which the others leave out

    def scaled(self, factor: np.ndarray) -> "Moments":
        """Under a schedule. `factor` is a column, with one number or one for each row."""
        drift, response, noise, g, shrinkage = self
        g = factor[:, 0] * g if g.size else g
        return Moments(factor * drift, factor * response, factor * factor.T * noise, g, shrinkage)


Averages = Callable[[float, State], Moments]


@dataclass(frozen=True)
class Mesh:
    """How finely a numeric method looks at the rule."""

    tolerance: float
    reach: float  # in standard deviations
    panel: float  # the width of the first panels, where one variable is all there is
    kept: bool = False  # whether the rule's values on it serve other students nearby


class Clusters(NamedTuple):
    labels: np.ndarray  # [clusters, outputs]
    means: np.ndarray  # [clusters, directions]
    priors: np.ndarray
    variances: np.ndarray


class Setting:
    """A law, with its fixed rows in the coordinates of the ODE."""

    def __init__(self, lesson: Lesson, budget: Budget, start: State) -> None:
        self.lesson, self.budget, self.start = lesson, budget, start
        self.has_clusters = lesson.task.is_labelled_by_clusters
        self.moves = lesson.task.has_tutor  # then `aim` is called anew for every state

    def aim(self, fixed: np.ndarray, state: State, fixed_scalars: np.ndarray | None = None) -> None:
        """`fixed` is `[fixed rows, directions]`, and `fixed_scalars` a tutor's readout."""
        self.fixed, self.fixed_scalars = fixed, fixed_scalars
        self.shown = self.lesson.views.of(fixed)  # [views, rows of a view, directions]
        self.distance = Distance(self.lesson.student, self.lesson.task, fixed, state, fixed_scalars)
        if (mixture := self.lesson.task.inputs.mixture) is not None:
            labels, *rest = mixture.on_host()
            self.clusters = Clusters(labels, fixed, *rest)
