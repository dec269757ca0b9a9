"""What every method of averaging is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...dynamics.law import Law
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


Averages = Callable[[float, State], Moments]


@dataclass(frozen=True)
class Mesh:
    """How finely a numeric method looks at the rule."""

    tolerance: float
    reach: float  # in standard deviations
    panel: float  # the width of the first panels, where one variable is all there is
    kept: bool = False  # whether the rule's values on it serve other students nearby


class Setting:
    """A law, with its fixed rows in the coordinates of the ODE."""

    def __init__(self, law: Law, budget: Budget) -> None:
        self.law, self.budget = law, budget
        self.moves = law.problem.has_tutor  # then `aim` is called anew for every state

    def aim(self, fixed: np.ndarray, state: State, fixed_scalars: np.ndarray | None = None) -> None:
        """`fixed` is `[fixed rows, directions]`, and `fixed_scalars` a tutor's readout."""
        self.fixed, self.fixed_scalars = fixed, fixed_scalars
        self.shown = self.law.views.of(fixed)  # [views, rows of a view, directions]
        self.distance = Distance(self.law.problem, fixed, state, fixed_scalars)
