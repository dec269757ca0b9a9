"""What the ODE asks of the averages over one example, and what it gives them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..dynamics.law import Law
from ..dynamics.problem import Network, Problem


class NoTheory(ValueError):
    """There is no theory for this problem and rule, or it could not be computed reliably."""


class Position(NamedTuple):
    """The student: coordinates along fixed directions, and the Gram matrix of the rest."""

    coordinates: np.ndarray  # [units, directions]
    scatter: np.ndarray  # [units, units]

    @property
    def Q(self) -> np.ndarray:
        return squares(self.coordinates) + self.spread

    @property
    def spread(self) -> np.ndarray:
        """The scatter's diagonal, which a trial step may have pushed below 0."""
        return np.maximum(self.scatter.diagonal(), 0)

    @property
    def gram(self) -> np.ndarray:
        return gram(self.coordinates, self.coordinates) + self.scatter


class Flow(NamedTuple):
    """d coordinates/dt = drift, and d scatter/dt = response scatter + its transpose + noise."""

    drift: np.ndarray  # [units, directions]: ⟨f xᵀ⟩ along the fixed directions
    response: np.ndarray  # [units, units]: ⟨∂f/∂field⟩
    noise: np.ndarray  # [units, units]: ⟨f fᵀ⟩

    def shrunk(self, position: Position, rates: np.ndarray) -> "Flow":
        drift = self.drift - rates[:, None] * position.coordinates
        return Flow(drift, self.response - np.diag(rates), self.noise)


Averages = Callable[[float, Position], Flow]


@dataclass(frozen=True, eq=False)
class Setting:
    """A rule and its teachers, in the student's coordinates."""

    rule: Law
    truth: np.ndarray  # [teacher units, directions]
    shown: np.ndarray  # [members, teacher units, directions]
    # A smaller angle to a sign teacher is rounding, and counts as 0. Otherwise the perceptron rule
    # would leave its teacher at once, where a simulation never meets a mistake.
    least_angle: float

    @property
    def problem(self) -> Problem:
        return self.rule.problem

    @property
    def resolution(self) -> float:
        """The least distance from a teacher that sampling the rule is meant to see, over l.

        Only for sign and linear units does eps_g keep digits below 10⁻¹⁶.
        """
        student, teacher = self.problem.student, self.problem.teacher
        linear = student.activation == teacher.activation == "linear"
        return 1e-14 if linear or teacher.sign_outputs else 2e-8


def squares(rows: np.ndarray) -> np.ndarray:
    return np.einsum("...d,...d->...", rows, rows)


def gram(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Without BLAS, whose rounding can depend on its thread count."""
    return np.einsum("...id,...jd->...ij", a, b)


def over(top: np.ndarray | float, bottom: np.ndarray) -> np.ndarray:
    """top / bottom, and 0 where bottom is 0."""
    return top / np.where(bottom == 0, np.inf, bottom)


def unit_rows(rows: np.ndarray) -> np.ndarray:
    return over(rows, np.sqrt(squares(rows))[..., None])


def along_and_across(
    position: Position, directions: np.ndarray, least_angle: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's component along its own one of `directions`, and its distance from that line."""
    along = np.einsum("id,...id->...i", position.coordinates, directions)
    aside = position.coordinates - along[..., None] * directions
    across = np.sqrt(squares(aside) + position.spread)
    return along, np.where(across <= least_angle * np.abs(along), 0.0, across)


def output_matrix(network: Network) -> np.ndarray:
    """Outputs by units."""
    return np.eye(network.units) if network.readout is None else network.readout.cpu().numpy()[None]
