"""What the methods of averaging return, and how precisely they work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...dynamics.state import State


class Moments(NamedTuple):
    """The averages over one example.

    ⟨f xᵀ⟩ is `drift` along the fixed directions, and across them `response` times the rows.
    """

    drift: np.ndarray  # [units, directions]
    response: np.ndarray  # [units, rows]: ⟨∂f/∂field⟩
    noise: np.ndarray  # [units, units]: ⟨f fᵀ⟩
    scalar_drift: np.ndarray = np.empty(0)  # ⟨g⟩, and empty where θ stays
    # [units, units]: ⟨A⟩ with ⟨λ⟩ taken from its diagonal, or None for 0. The others leave it out.
    mixing: np.ndarray | None = None

    def scaled(self, factor: np.ndarray) -> "Moments":
        """The moments when f and g are multiplied by a column of one number, or one per unit."""
        drift, response, noise, g, mixing = self
        g = factor[:, 0] * g if g.size else g
        return Moments(factor * drift, factor * response, factor * factor.T * noise, g, mixing)


Averages = Callable[[float, State], Moments]  # the moments at a time and a state
Visits = list[tuple[float, State]]  # some times and states that a solution has passed through


class Accuracy(NamedTuple):
    """How closely to follow the ODE. There is no point in asking more than the averages hold."""

    tolerance: float  # for one step, relative to the student's distance from its teacher
    rounding: float = 1e-15  # of the drift, relative to the student's length
    noise_rounding: float = 0.0  # of ⟨f fᵀ⟩, relative to Q
    least_gap: float = 0.0  # the distance, over the length, below which the averages see nothing
    is_rough: bool = False  # whether the averages are too rough for a high order
    between: float = 0.0  # a further tolerance for the overlaps of different learners
    least_error: float = 0.0  # of eps_g, which the averages cannot resolve
    first_step: float = 0.05  # the length of the step that is tried first
    of_steps: float = 0.0  # a looser tolerance for the steps alone, and not for differences


@dataclass(frozen=True)
class QuadratureSpec:
    """How finely a quadrature looks at the rule."""

    tolerance: float
    reach: float  # in standard deviations
    panel: float  # the width of the first panels, in an integral over a single variable
    reuses_values: bool = False  # whether the rule's values on a mesh serve nearby students too


class ClusterTable(NamedTuple):
    """The clusters as arrays, with their means in the coordinates of the ODE."""

    labels: np.ndarray  # [clusters, outputs]
    means: np.ndarray  # [clusters, directions]
    priors: np.ndarray
    variances: np.ndarray
