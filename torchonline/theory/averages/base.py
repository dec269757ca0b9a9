"""What every method of averaging is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...dynamics.law import Law
from ...dynamics.state import State
from ..budget import Budget
from ..distance import Distance


class Moments(NamedTuple):
    """The averages over one example. With the coordinates C, the scatter S and the scalars θ:

    dC/dt = drift        dS/dt = response S + S responseᵀ + noise        dθ/dt = scalar_drift
    """

    drift: np.ndarray  # [rows, directions]: ⟨f xᵀ⟩ along the fixed directions
    response: np.ndarray  # [rows, rows]: ⟨∂f/∂field⟩
    noise: np.ndarray  # [rows, rows]: ⟨f fᵀ⟩
    scalar_drift: np.ndarray = np.empty(0)  # ⟨g⟩, and empty where θ stays

    def shrunk(self, state: State, rates: np.ndarray) -> "Moments":
        """With the shrinkage λ = `rates` added, one for each row."""
        drift = self.drift - rates[:, None] * state.coordinates
        return Moments(drift, self.response - np.diag(rates), self.noise, self.scalar_drift)


Averages = Callable[[float, State], Moments]


@dataclass(frozen=True)
class Mesh:
    """How finely a numeric method looks at the rule."""

    tolerance: float
    reach: float  # in standard deviations
    panel: float  # the width of the first panels, where one variable is all there is
    kept: bool = False  # whether the rule's values on it serve other students nearby


@dataclass(frozen=True, eq=False)
class Setting:
    """A law, with its fixed rows in the coordinates of the ODE."""

    law: Law
    fixed: np.ndarray  # [fixed rows, directions]
    distance: Distance
    budget: Budget

    @cached_property
    def shown(self) -> np.ndarray:
        """`[views, rows of a view, directions]`: the fixed rows that an example can show."""
        return self.law.views.of(self.fixed)
